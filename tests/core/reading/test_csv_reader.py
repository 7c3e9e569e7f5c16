"""Property tests: tables written by Python's `csv` module round-trip in every dialect."""

import bz2
import csv
import gzip
import io
import lzma
from compression import zstd
from contextlib import suppress
from datetime import date, datetime
from unittest.mock import patch

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kodachi.errors import LimitError, ReadError, capture_warnings
from kodachi.reading import ReadOptions, csv_reader, read, read_batches

WORDS = st.text(" ,;|\t\n\"'=é年ab", max_size=8).map(lambda middle: f"w{middle}d")
VALUES = {
    pl.String: WORDS,
    pl.Int64: st.integers(-(2**63), 2**63 - 1),
    pl.Float64: st.floats(allow_nan=False),
    pl.Boolean: st.booleans(),
    pl.Date: st.dates(date(1000, 1, 1)),
    pl.Datetime: st.datetimes(datetime(1000, 1, 1)),
}


@st.composite
def draw_table(draw):
    """Draw an ID column, then nullable columns of any dtype whose first row is not null."""
    height = draw(st.integers(1, 60))
    columns = {"id": pl.Series(range(height))}
    for index, dtype in enumerate(
        draw(st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=4))
    ):
        remaining_values = st.lists(
            st.none() | VALUES[dtype], min_size=height - 1, max_size=height - 1
        )
        columns[f"field {index}"] = pl.Series(
            [draw(VALUES[dtype]), *draw(remaining_values)], dtype=dtype
        )
    return pl.DataFrame(columns)


@settings(max_examples=80)
@given(
    table=draw_table(),
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from(["", "\ufeff", "A title\n\n"]),
    block_bytes=st.sampled_from([7, 200, 2**20]),
)
def test_read_round_trips_any_table_in_any_dialect(
    tmp_path_factory, table, separator, decimal, line_end, quoting, title, block_bytes
):
    def format_value(value):
        return repr(value).replace(".", decimal) if isinstance(value, float) else value

    content = io.StringIO()
    writer = csv.writer(content, delimiter=separator, lineterminator=line_end, quoting=quoting)
    writer.writerows([table.columns, *(map(format_value, row) for row in table.rows())])
    path = tmp_path_factory.mktemp("trip") / "table.csv"
    path.write_bytes((title.replace("\n", line_end) + content.getvalue()).encode())

    with patch.object(csv_reader, "BLOCK_BYTES", block_bytes):
        whole_frame = read(path, decimal=decimal)
        batches = pl.concat(read_batches(path, ReadOptions(decimal=decimal), table.schema))
    for frame in (whole_frame, batches):
        assert frame.schema == table.schema
        assert frame.rows() == table.rows()


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*',,,;\t\n\n\n\r" .-:%(a10\0', "Total", "NA", "1/2/2024"])))
def test_read_returns_table_or_read_error_for_any_text(tmp_path_factory, tokens):
    path = tmp_path_factory.getbasetemp() / "noise.csv"
    path.write_bytes("".join(tokens).encode())
    with suppress(ReadError), capture_warnings():
        assert read(path).height <= len(path.read_bytes().splitlines())


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("padding_rows", [0, 300])
@pytest.mark.parametrize(
    "dialect",
    [
        {"quoting": csv.QUOTE_STRINGS},
        {"quoting": csv.QUOTE_STRINGS, "doublequote": False, "escapechar": "\\"},
    ],
)
def test_read_preserves_quoted_cells(write_file, dialect, padding_rows, line_end):
    cells = ["plain"] * padding_rows + [
        '5"',
        'say "hi", twice',
        'pipe 6"',
        "a\r\nb",
        "c\rd",
        "e\nf",
    ]
    if "escapechar" not in dialect:
        cells += ["C:\\", 'g\\"', "h"]
    content = io.StringIO()
    csv.writer(content, lineterminator=line_end, **dialect).writerows(
        [("n", "x"), *enumerate(cells)]
    )
    assert read(write_file(content.getvalue()))["x"].to_list() == cells


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_STRINGS, csv.QUOTE_ALL])
def test_read_detects_single_quotes(write_file, quoting):
    rows = [("Lee, Ann", 1), ("Bob", 2), ("O'Neil", 3), ("Eve", 4)]
    content = io.StringIO()
    csv.writer(content, quotechar="'", quoting=quoting).writerows([("name", "n"), *rows])
    assert read(write_file(content.getvalue())).rows() == rows


def test_read_keeps_occasional_apostrophes(write_file):
    cells = ["'Til Death", "Up", "'Salem'", "Jaws", "Heat"]
    assert (
        read(write_file("n,x\n" + "".join(f"1,{cell}\n" for cell in cells)))["x"].to_list() == cells
    )


@pytest.mark.parametrize(
    ("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)]
)
def test_read_decompresses_up_to_the_ratio_limit(write_file, monkeypatch, suffix, module):
    path = write_file(module.compress(b"x,y\n" + b"1,2\n" * 100_000), f"t.csv.{suffix}")
    assert read(path).shape == (100_000, 2)
    monkeypatch.setattr(csv_reader, "MAX_OVERCOMPRESSED_BYTES", 200_000)
    with pytest.raises(LimitError, match="decompress it first"):
        read(path)


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
@pytest.mark.parametrize("end", [b"", b"\n"])
def test_read_rejects_long_line(write_file, name, end):
    with pytest.raises(LimitError, match="line exceeds the limit of 16,777,216 bytes"):
        read(write_file(b"a" * 20_000_000 + end, name))
