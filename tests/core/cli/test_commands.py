import io
import json
import shutil
import subprocess
import sys
import warnings
from datetime import date
from typing import NamedTuple

import polars as pl
import pytest

import kodachi as kd
from kodachi.cli import main

FAST_OPTIONS = ["--model", "tree(max_depth=3)", "--cv", "3"]


class Result(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(capfd, monkeypatch, tmp_path, penguins_csv):
    """Return a function that runs the CLI in-process, in a directory with penguins.csv."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(penguins_csv, "penguins.csv")

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["kodachi", *map(str, arguments)])
        with warnings.catch_warnings(action="default"), pytest.raises(SystemExit) as exit_info:
            main()
        return Result(exit_info.value.code, *capfd.readouterr())

    return run_command


def test_help_imports_no_heavy_library():
    program = "import sys, kodachi.cli; print({'numpy', 'polars', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_compare_prints_leaderboard_and_test_score(run_cli):
    exit_code, stdout, stderr = run_cli(
        "compare", "penguins.csv", "--target", "SPECIES", "--finalize", "--preset", "fast"
    )
    assert exit_code == 0
    assert "344 rows and 8 columns" in stderr
    assert "Columns of text: 'species', 'island', 'sex'." in stderr
    for word in ("Classification of species", "boosting", "forest", "knn", "logistic", "tree"):
        assert word in stdout
    assert stdout.count("baseline") >= 2
    assert "clearly better" in stdout


def test_compare_names_candidates(run_cli):
    command = "compare", "penguins.csv", "--target", "species", *FAST_OPTIONS, "--json"
    rows = json.loads(run_cli(*command, "--model", "stump = tree(max_depth=1)").stdout)
    assert {row["model"] for row in rows["leaderboard"]} == {
        "baseline",
        "stump",
        "tree(max_depth=3)",
    }
    assert "Two models" in run_cli(*command, "--model", "a=tree", "--model", "a=knn").stderr
    assert "not both" in run_cli(*command, "--preset", "fast").stderr


def test_compare_json_matches_python_api(run_cli):
    result = run_cli(
        "compare", "penguins.csv", "--target", "species", *FAST_OPTIONS, "--finalize", "--json"
    )
    payload = json.loads(result.stdout)
    study = kd.Study(kd.read("penguins.csv"), "species", cv=3)
    board = study.compare(["tree(max_depth=3)"])
    assert [row["mean"] for row in payload["leaderboard"]] == board.table["mean"].to_list()
    assert payload["test"] == study.finalize().scores.to_dicts()


def run_workflow(run_cli, file, target, *options):
    for arguments in (
        ["compare", file, "--target", target, *options, "--out", "run"],
        ["finalize", "run"],
        ["predict", "run/model.kodachi", file, "-o", "scored.parquet", "--keep", target],
        ["report", "run"],
    ):
        exit_code, _, stderr = run_cli(*arguments)
        assert exit_code == 0, stderr
    scored = pl.read_parquet("scored.parquet")
    with warnings.catch_warnings(action="ignore"):
        expected = kd.load("run/model.kodachi").predict(kd.read(file))
    assert scored["prediction"].to_list() == expected.to_list()
    assert scored.columns[:2] == [target, "prediction"]


@pytest.mark.parametrize("target", ["sex", "species", "body_mass_g"])
def test_workflow_writes_predictions_and_report(run_cli, tmp_path, target):
    run_workflow(run_cli, "penguins.csv", target, *FAST_OPTIONS)
    assert f"predicts {target}" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "target"),
    [("adult", "income"), ("satellite", "classes"), ("california_housing", "median_house_value")],
)
def test_workflow_runs_on_public_data(run_cli, tmp_path, data_directory, name, target):
    options = ["--model", "boosting(n_estimators=30)", "--validation", "0.1"]
    run_workflow(run_cli, data_directory / f"{name}.parquet", target, *options)
    assert (tmp_path / "run" / "report.html").stat().st_size < 2e6


def test_finalize_requires_reopen_across_commands(run_cli):
    run_cli("compare", "penguins.csv", "--target", "sex", *FAST_OPTIONS, "--out", "run")
    first = run_cli("finalize", "run", "--recall", "0.9", "--json")
    assert kd.load("run/model.kodachi").threshold == json.loads(first.stdout)["threshold"]["value"]
    assert run_cli("finalize", "run", "--recall", "0.9", "--json").stdout == first.stdout
    rejected = run_cli("finalize", "run")
    assert rejected.exit_code == 1
    assert "reopen" in rejected.stderr
    assert "no threshold" in run_cli("finalize", "run", "--reopen", "no threshold").stdout


def test_compare_cv_none_finalizes_one_model(run_cli):
    arguments = ["compare", "penguins.csv", "--target", "species", "--cv", "none", "--json"]
    assert "one --model and --finalize" in run_cli(*arguments).stderr
    payload = json.loads(run_cli(*arguments, "--model", "tree", "--finalize").stdout)
    assert payload["model"] == "tree"
    assert "leaderboard" not in payload


def test_commands_do_not_overwrite_by_default(run_cli, tmp_path):
    run_cli(
        "compare",
        "penguins.csv",
        "--target",
        "species",
        *FAST_OPTIONS,
        "--out",
        "run",
        "--finalize",
    )
    other = run_cli("compare", "penguins.csv", "--target", "island", *FAST_OPTIONS, "--out", "run")
    assert "holds a run with target='species'" in other.stderr
    (tmp_path / "scored.csv").write_text("mine")
    arguments = ["predict", "run", "penguins.csv", "-o", "scored.csv"]
    assert "--force" in run_cli(*arguments).stderr
    assert (tmp_path / "scored.csv").read_text() == "mine"
    assert run_cli(*arguments, "--force").stdout == "Wrote 344 rows to scored.csv\n"


def test_finalize_requires_moved_data_and_rejects_changed_data(run_cli, tmp_path):
    run_cli("compare", "penguins.csv", "--target", "species", *FAST_OPTIONS, "--out", "run")
    moved = (tmp_path / "penguins.csv").rename(tmp_path / "moved.csv")
    assert "--data" in run_cli("finalize", "run").stderr
    (tmp_path / "edited.csv").write_text(moved.read_text().replace("39.1", "39.2"))
    assert "has changed" in run_cli("finalize", "run", "--data", "edited.csv").stderr
    assert run_cli("finalize", "run", "--data", "moved.csv").exit_code == 0


def test_predict_uses_model_dtypes(run_cli, tmp_path):
    frame = pl.DataFrame({"code": ["01", "1", "x"], "size": [1.0] * 3, "y": ["=a", "b", "b"]})
    kd.fit("tree", pl.concat([frame] * 5), "y").save("model.kodachi")
    (tmp_path / "new.csv").write_text("size;code\n;01\n;1\n;7\n")
    exit_code, stdout, stderr = run_cli("predict", "model.kodachi", "new.csv", "--keep", "code")
    assert exit_code == 0
    assert [line.split(",")[:2] for line in stdout.splitlines()[1:3]] == [["01", "'=a"], ["1", "b"]]
    assert "1 in 'code'" in stderr


def test_compare_cv_none_reports_leakage_and_parses_positive_class(run_cli, penguins):
    is_adelie = pl.col("species") == "Adelie"
    penguins.select(y=is_adelie, copy=is_adelie).write_csv("leak.csv")
    options = ["--model", "baseline", "--cv", "none", "--finalize", "--positive", "false"]
    stdout = run_cli("compare", "leak.csv", "--target", "y", *options).stdout
    assert "positive: False" in stdout
    assert "'copy' alone predicts" in stdout


@pytest.mark.parametrize("model", ["run", "run/model.kodachi"])
def test_predict_reuses_na_tokens_and_reports_skipped_rows(run_cli, tmp_path, model):
    (tmp_path / "old.csv").write_text("x,y\n" + "".join(f"{n},{n}.5\n" for n in range(30)))
    options = ["--model", "linear", "--cv", "none", "--finalize", "--missing", "-200"]
    run_cli("compare", "old.csv", "--target", "y", *options, "--out", "run")
    (tmp_path / "new.csv").write_text("x,id\n-200,a\n\n-999,b\n,c\n")
    _, stdout, stderr = run_cli("predict", model, "new.csv", "--missing", "-999")
    assert len(set(stdout.splitlines()[1:])) == 1
    assert "Left out 1 blank row." in stderr


def test_predict_keeps_empty_row_and_checks_training_unit(run_cli, tmp_path):
    (tmp_path / "old.csv").write_text("x,y\n" + "".join(f"{n} kg,{n}.5\n" for n in range(30)))
    options = ["--model", "linear", "--cv", "none", "--finalize", "--out", "run"]
    run_cli("compare", "old.csv", "--target", "y", *options)
    (tmp_path / "new.csv").write_text("x,id\n5 kg,@a\n,\n25kg,c\n10,d\n")
    _, stdout, stderr = run_cli("predict", "run", "new.csv", "--keep", "id")
    scored = pl.read_csv(stdout.encode())
    assert scored["id"].to_list() == ["'@a", None, "c", "d"]
    assert scored["prediction"].gather([0, 2, 3]).to_list() == pytest.approx(
        [5.5, 25.5, 10.5], abs=1
    )
    assert "apostrophe before 1 cell" in stderr
    (tmp_path / "new.csv").write_text("x,id\n11 lb,a\n")
    assert "not a number in 'kg'" in run_cli("predict", "run", "new.csv").stderr


def test_finalize_reads_data_of_old_run_with_legacy_rules(run_cli, tmp_path):
    rows = [(f"{n % 3} kg", 20210101 + n % 20, n + 0.5) for n in range(30)]
    rows.insert(10, ("Subtotal", None, 50.0))
    frame = pl.DataFrame(rows, schema=["x", "date", "y"], orient="row")
    frame.write_csv("old.csv")
    source = {"file": str(tmp_path / "old.csv"), "reading": {}, "spelling": {}}
    kd.Study(frame, "y", folder="run", source=source).compare(["baseline"])
    assert kd.read("old.csv").height == 30
    exit_code, _, stderr = run_cli("finalize", "run")
    assert exit_code == 0, stderr


def test_predict_keeps_century_of_old_run(run_cli, tmp_path):
    frame = pl.DataFrame({"born": [date(2035 + n, 4, 25) for n in range(30)], "y": range(30)})
    frame = frame.with_columns(pl.col("y") + 0.5)
    frame.write_csv("old.csv", date_format="%d-%b-%y")
    source = {"file": str(tmp_path / "old.csv"), "reading": {}, "spelling": {}}
    kd.Study(frame, "y", folder="run", source=source).finalize("linear")
    scored = pl.read_csv(run_cli("predict", "run", "old.csv").stdout.encode())
    expected = kd.load("run/model.kodachi").predict(frame)
    assert scored["prediction"].to_list() == pytest.approx(expected.to_list())


def test_compare_fails_when_every_model_fails(run_cli):
    models = ["--model", "knn(n_neighbors=900)", "--model", "knn(n_neighbors=800)"]
    exit_code, stdout, stderr = run_cli(
        "compare", "penguins.csv", "--target", "sex", "--cv", "2", *models
    )
    assert exit_code == 1
    assert stdout.count("n_neighbors is") == 1
    assert "Only the baseline finished" in stderr


def test_stdout_escapes_unencodable_names(run_cli, penguins, monkeypatch):
    penguins.rename({"species": "種"}).write_parquet("odd.parquet")
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert run_cli("compare", "odd.parquet", "--target", "種", *FAST_OPTIONS).exit_code == 0
    pipe.flush()
    assert b"Classification of \\u7a2e" in pipe.buffer.getvalue()


def test_output_escapes_markup_and_control_codes(run_cli, penguins):
    name = "[red]\x1b[2J"
    penguins.rename({"species": name}).write_parquet("odd.parquet")
    _, stdout, stderr = run_cli(
        "compare", "odd.parquet", "--target", name, *FAST_OPTIONS, "--finalize"
    )
    assert "[red]\\x1b[2J" in stdout
    assert "\x1b" not in stdout + stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare absent.csv --target y", "absent.csv"),
        ("compare penguins.csv --target specis", "Did you mean 'species'"),
        ("compare penguins.csv --target species --model forst", "Did you mean 'forest'"),
        ("compare penguins.csv --target species --metric rmse", "does not score classification"),
        ("compare penguins.csv --target species --encoding klingon", "--encoding option"),
        ("finalize .", "not a run "),
        ("finalize . --recall 0.9 --precision 0.9", "Give one of"),
        ("finalize . --precision 0.9 --confidence 0.99", "Only --recall"),
        ("report . -o absent/page.html", "an existing directory"),
        ("predict penguins.csv penguins.csv", "model file"),
    ],
)
def test_main_prints_one_line_error(run_cli, arguments, message):
    exit_code, stdout, stderr = run_cli(*arguments.split())
    assert (exit_code, stdout) == (1, "")
    assert stderr.splitlines()[-1].startswith("error: ")
    assert message in stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "is_detected"),
    [([], True), (["--detect", "copies"], True), (["--detect", "none"], False)],
)
def test_compare_detects_copies_unless_overridden(run_cli, penguins, options, is_detected):
    pl.concat([penguins] * 3).write_csv("copies.csv")
    result = run_cli("compare", "copies.csv", "--target", "species", *FAST_OPTIONS, *options)
    assert result.exit_code == 0
    assert ("with the copies of a row on one side" in result.stdout) == is_detected
    assert "--detect" in result.stdout


def test_predict_uses_refitted_model_and_writes_intervals(run_cli):
    frame = pl.DataFrame({"x": range(200)}).select(
        x=pl.col("x") * 7 % 11, years=pl.col("x") % 3 + 1.0, y=pl.col("x") * 5 % 13
    )
    frame.write_csv("claims.csv")
    options = "--target", "y", "--exposure", "years", *FAST_OPTIONS, "--out", "run"
    assert run_cli("compare", "claims.csv", *options).exit_code == 0
    run_cli("finalize", "run", "--model", "tree(max_depth=3)")
    scores = json.loads(run_cli("finalize", "run", "--coverage", "0.8", "--json").stdout)["test"]
    assert [score["metric"] for score in scores[-2:]] == ["coverage", "mean_width"]
    before = run_cli("predict", "run", "claims.csv").stdout
    assert "on all rows" in run_cli("finalize", "run", "--refit").stderr
    after = run_cli("predict", "run", "claims.csv").stdout
    fitted = kd.load("run/model.kodachi")
    assert after != before
    assert fitted.test_scores.to_dicts() == scores
    expected = fitted.predict_interval(frame).insert_column(0, fitted.predict(frame))
    assert pl.read_csv(io.StringIO(after)).equals(expected.rename({"y": "prediction"}))


def test_finalize_refit_keeps_threshold(run_cli):
    run_cli("compare", "penguins.csv", "--target", "sex", *FAST_OPTIONS, "--out", "run")
    run_cli("finalize", "run", "--threshold", "0.3")
    assert run_cli("finalize", "run", "--refit").exit_code == 0
    fitted = kd.load("run/model.kodachi")
    assert (fitted.threshold, fitted.test_scores["metric"][-1]) == (0.3, "precision")
