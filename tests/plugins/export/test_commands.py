"""`kodachi export`, and the example that scores a CSV file without kodachi."""

import io
import json
import runpy
import subprocess
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

import kodachi as kd
from kodachi.cli import app
from kodachi.errors import SettingError
from support import export_engines as engines

EXAMPLE = Path(__file__).parents[3] / "examples" / "onnx"


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_export_command_selects_columns_of_predict(penguins, tmp_path):
    model, query, rows = (tmp_path / name for name in ("m.kodachi", "m.sql", "rows.parquet"))
    kd.fit("logistic", penguins, "species").save(model)
    penguins.write_parquet(rows)
    arguments = ("export", model, "-o", query, "--dialect=duckdb", "--table=t", "--keep=year")
    assert json.loads(run_command(*arguments, "--json"))["bytes"] == query.stat().st_size
    run_command("predict", model, rows, "--keep=year", "-o", tmp_path / "expected.parquet")
    engines.assert_equal_predictions(
        engines.run_sql("duckdb", query.read_text(), penguins, "t"),
        pl.read_parquet(tmp_path / "expected.parquet"),
        1e-9,
    )
    with pytest.raises(SettingError, match="--force"):
        run_command(*arguments)


@pytest.mark.skipif(not engines.ONNXRUNTIME_PYTHON, reason="`nox -s engines` runs onnxruntime")
def test_example_scores_csv_in_onnxruntime(penguins, penguins_csv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted = runpy.run_path(EXAMPLE / "train.py")["fitted"]
    python = [engines.ONNXRUNTIME_PYTHON, "-I"]
    assert subprocess.run([*python, "-c", "import kodachi"], capture_output=True).returncode
    output = subprocess.check_output([*python, EXAMPLE / "score.py", "penguins.onnx", penguins_csv])
    expected = engines.predict_natively(fitted, penguins)
    engines.assert_equal_predictions(pl.read_csv(io.BytesIO(output)), expected, 1e-9)
