"""`kodachi predict` reads a new file as the training file was read."""

import shutil

import polars as pl
import pytest

import kodachi as kd
from kodachi.cli import app
from kodachi.cli.runs import build_source_record
from kodachi.reading import ReadOptions, read_table


def predict_text(model_path, text):
    rows, output = model_path.with_name("rows.csv"), model_path.with_name("out.csv")
    rows.write_text(text)
    app(
        ["predict", str(model_path), str(rows), "-o", str(output), "--force"], standalone_mode=False
    )
    return pl.read_csv(output)["prediction"].to_list()


def test_copied_model_file_applies_its_read_options(tmp_path):
    train, options = tmp_path / "train.csv", {"missing": ["-200"]}
    train.write_text("x,y\n" + "".join(f"{x},{3 * x + 0.5}\n" for x in range(40)) + "-200,60\n")
    table = read_table(train, ReadOptions(**options))
    source = build_source_record(train, options, table)
    kd.Study(table.frame, "y", cv=None, folder=tmp_path / "run", source=source).finalize("linear")
    shutil.copy(tmp_path / "run" / "model.kodachi", tmp_path / "copy.kodachi")

    expected = kd.load(tmp_path / "copy.kodachi").predict_row({"x": None})
    assert predict_text(tmp_path / "copy.kodachi", "x\n-200\n1\n")[0] == pytest.approx(expected)


def test_predict_matches_category_spellings_and_quotes_unseen(tmp_path):
    frame = pl.DataFrame({"x": ["Rome", "1"] * 10, "y": [0.5, 1.5] * 10})
    kd.fit("tree", frame, "y").save(tmp_path / "model")
    with pytest.warns(kd.KodachiWarning, match=r"1 in 'x' \('Oslo'\)"):
        assert predict_text(tmp_path / "model", "x\nROME\n1.0\nOslo\n")[:2] == [0.5, 1.5]


@pytest.mark.parametrize("bare", ["2024-01-01 10:00", "2024-01-01T10:00:00", "2024-01-01"])
def test_predict_rejects_time_without_offset(tmp_path, bare):
    lines = "".join(f"2024-01-01T{hour:02}:00:00+09:00,{hour}.5\n" for hour in range(24))
    (tmp_path / "train.csv").write_text(f"when,y\n{lines}")
    kd.fit("tree", kd.read(tmp_path / "train.csv"), "y").save(tmp_path / "model")

    assert predict_text(tmp_path / "model", "when\n2024-01-01T10:00:00+09:00\n") == [10.5]
    with pytest.raises(kd.errors.ReadError, match="'when' has times without a UTC offset"):
        predict_text(tmp_path / "model", f"when\n{bare}\n")
