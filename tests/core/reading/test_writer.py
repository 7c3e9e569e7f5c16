import csv
import sys
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from kodachi.errors import KodachiWarning, LimitError, ReadError, SettingError
from kodachi.reading import read, write_batches, writer

SUFFIXES = ["csv", "tsv", "parquet", "arrow", "jsonl", "xlsx"]
FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@A1", "\t=1", "\r=1", " =1", "{=1}", "<r><f>1</f></r>"]
FRAME = pl.DataFrame(
    {
        "*": ["a,b", 'say "hi"', "年齢"],
        "^x.*$": [-1.5, None, 1e-9],
        "count": [1, -2, 3],
        "flag": [True, None, False],
        "day": [date(2024, 1, 2), None, date(1999, 12, 31)],
        "moment": [datetime(2024, 1, 2, 3, 4, 5)] * 3,
        "clock": [time(3, 4, 5)] * 3,
        "span": [timedelta(hours=36)] * 3,
    }
)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_batches_round_trips(tmp_path, suffix):
    path = tmp_path / f"out [1].{suffix}"
    assert write_batches([FRAME[:0], FRAME[:2], FRAME[2:]], path) == 3
    assert read(path).to_dict(as_series=False) == FRAME.to_dict(as_series=False)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_batches_failure_preserves_existing_file(write_file, tmp_path, suffix):
    def yield_then_fail():
        yield FRAME
        raise ReadError("late")

    path = write_file("old", f"out.{suffix}")
    with pytest.raises(ReadError, match="late"):
        write_batches(yield_then_fail(), path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_write_csv_escapes_formulas_but_not_numbers(tmp_path, dtype):
    texts = [*FORMULAS[:-2], "-5", "-1.5e-3", "a=b"]
    frame = pl.DataFrame({"=h": pl.Series(texts, dtype=dtype), "'=h": -1.5})
    with pytest.warns(KodachiWarning, match="8 cells .* Parquet"):
        write_batches([frame], tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=h", "'=h"]
    assert rows == [["'" * (text in FORMULAS) + text, "-1.5"] for text in texts]


def test_write_excel_stores_formulas_as_unchanged_text(tmp_path):
    frame = pl.DataFrame({"=h": [text for text in FORMULAS if text == text.strip()]})
    write_batches([frame], tmp_path / "out.xlsx")
    with zipfile.ZipFile(tmp_path / "out.xlsx") as archive:
        assert b"<f>" not in archive.read("xl/worksheets/sheet1.xml")
    assert_frame_equal(read(tmp_path / "out.xlsx"), frame)


def test_write_excel_keeps_digits_and_enforces_limits(tmp_path, monkeypatch):
    path = tmp_path / "out.xlsx"
    frame = pl.DataFrame({"id": [2**62 + 1] * 2, "x": [float("inf"), float("nan")]})
    write_batches([frame], path)
    assert read(path).rows() == [(2**62 + 1, float("inf")), (2**62 + 1, None)]
    with pytest.raises(LimitError, match="characters"):
        write_batches([pl.DataFrame({"x": ["😀" * 20_000]})], path)
    monkeypatch.setattr(writer, "_MAX_SHEET_ROWS", 4)
    with pytest.raises(LimitError, match="3 rows"):
        write_batches([frame, frame], path)


def test_write_batches_defaults_to_csv_on_stdout(capsys):
    write_batches([pl.DataFrame({"x": ["é"]}), pl.DataFrame({"x": ["b"]})])
    assert capsys.readouterr().out == "x\né\nb\n"


def test_write_batches_lists_supported_suffixes(tmp_path):
    with pytest.raises(SettingError, match=r"'\.parquet'"):
        write_batches([FRAME], tmp_path / "out.pdf")


def test_write_batches_reports_missing_directory(tmp_path):
    with pytest.raises(SettingError, match="parent directory does not exist"):
        write_batches([FRAME], tmp_path / "absent" / "out.csv")


def test_write_excel_stores_long_decimals_as_text(tmp_path):
    identifiers = ["12345678901234567890", "12345678901234567891"]
    write_batches([pl.DataFrame({"id": list(map(Decimal, identifiers))})], tmp_path / "out.xlsx")
    assert read(tmp_path / "out.xlsx")["id"].to_list() == identifiers


def test_write_batches_escapes_control_codes_only_for_terminal(capsys, monkeypatch):
    frame = pl.DataFrame({"\x1b[2J": ["a\x1b[31m", None]})
    write_batches([frame])
    assert capsys.readouterr().out == "\x1b[2J\na\x1b[31m\n\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    write_batches([frame])
    assert capsys.readouterr().out == "\\x1b[2J\na\\x1b[31m\n\n"


@pytest.mark.skipif(sys.platform != "linux", reason="/dev/full simulates a full disk")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_batches_reports_full_disk(tmp_path, suffix):
    open_path = Path.open

    def open_full_device(path, *arguments, **options):
        path.symlink_to("/dev/full")
        return open_path(path, *arguments, **options)

    with (
        patch.object(Path, "open", open_full_device),
        pytest.raises(OSError, match="The disk is full"),
    ):
        write_batches([pl.DataFrame({"x": range(5_000)})], tmp_path / f"out.{suffix}")
    assert not list(tmp_path.iterdir())
