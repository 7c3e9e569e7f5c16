"""`kodachi evaluate`."""

import json

import attrs
import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.cli import app


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200).round(3)
    columns = {"x": x, "w": rng.integers(1, 4, 200), "site": np.where(np.arange(200) < 5, 10, 2)}
    return pl.DataFrame({**columns, "y": (x + rng.normal(size=200) > 0).astype(int)})


def run_evaluate(fitted, frame, tmp_path, *arguments, **csv_options):
    fitted.save(tmp_path / "model")
    frame.write_csv(tmp_path / "rows.csv", **csv_options)
    paths = [str(tmp_path / name) for name in ("model", "rows.csv")]
    app(["evaluate", *paths, *arguments], standalone_mode=False)


@pytest.mark.parametrize("dtype", [pl.Int8, pl.Boolean, pl.String, pl.Float64])
def test_evaluate_json_matches_python(frame, dtype, tmp_path, capsys):
    frame = frame.with_columns(pl.col("y").cast(dtype))
    fitted = kd.fit("logistic", frame, "y", weight="w", ignore="site", task="classification")
    renamed = frame.rename(str.upper)
    run_evaluate(fitted, renamed, tmp_path, "--by", "site", "--metric", "log_loss", "--json")
    result = json.loads(capsys.readouterr().out)
    assert result["scores"] == kd.evaluate(fitted, frame, metric="log_loss").to_dicts()
    assert [group.pop("rows") for group in result["subgroups"]] == [195, 5]
    expected = kd.evaluate(fitted, frame, by="site", metric="log_loss")
    assert result["subgroups"] == expected.to_dicts()
    assert result["drift"] == result["notes"] == []


def test_evaluate_applies_read_options_and_prints_drift(frame, tmp_path, capsys):
    fitted = kd.fit("logistic", frame, "y", weight="w", ignore="site")
    fitted = attrs.evolve(fitted, read_options={"missing": ["-200"]})
    rows = frame.drop("w").with_columns(
        x=pl.when(pl.row_index() % 2 == 0).then("x").otherwise(-200),
        site=pl.when(pl.col("site") == 2).then(pl.lit("[red]\x1b")),
    )
    run_evaluate(
        fitted,
        rows,
        tmp_path,
        "--by",
        "site",
        "--metric",
        "accuracy",
        separator=";",
        decimal_comma=True,
    )
    output = capsys.readouterr().out
    assert "'x' is missing in 50% of rows, against 0% in training" in output
    assert "lacks the model's weight column 'w'" in output
    assert "[red]\\x1b" in output
    assert "only 5 rows" in output.partition("(missing)")[2]


def test_evaluate_reads_exposure_group_and_time(frame, tmp_path, capsys):
    day = pl.row_index().cast(pl.Int32).cast(pl.Date)
    frame = frame.with_columns(day=day, site=pl.format("s{}", pl.row_index() % 25))
    roles = {"exposure": "w", "group": "site", "time": "day", "ignore": "day"}
    fitted = kd.fit("glm", frame, "y", **roles)
    run_evaluate(fitted, frame, tmp_path, "--metric", "poisson_deviance", "--json")
    scores = json.loads(capsys.readouterr().out)["scores"]
    assert scores == kd.evaluate(fitted, frame, metric="poisson_deviance").to_dicts()
    assert scores[0]["method"] == "BCa bootstrap by group and by time block"
