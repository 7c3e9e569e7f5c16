"""The default comparison: racing, the ensemble row, presets and named candidates."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import SettingError
from kodachi.plugins import configure
from support.study_models import FaultyModel, Ridge, make_table

FAST = {"preset": "fast"}
HANGING_MODEL = """
class HangingModel:
    tasks = ALL_TASKS
    def fit(self, data, context):
        return FaultyModel("hangs").fit(data, context)
"""


@pytest.fixture
def install_models(tmp_path):
    """Return a function that installs a third-party plugin with the given models."""

    def install_plugin(**expressions):
        items = ", ".join(f"{name!r}: lambda: {code}" for name, code in expressions.items())
        path = tmp_path / "extra.py"
        path.write_text(
            f"import kodachi as kd\nfrom support.study_models import *\n{HANGING_MODEL}"
            f"@kd.hookimpl\ndef kodachi_models():\n    return {{{items}}}\n"
        )
        configure(files=[path])

    yield install_plugin
    configure()


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    frame, directory = make_table(500), tmp_path_factory.mktemp("raced")
    frame.write_parquet(directory / "frame.parquet")
    study = kd.Study(frame, "y", cv=4, folder=directory / "run")
    return study, study.compare(**FAST)


def get_row(board, name):
    return board.table.row(by_predicate=pl.col("model") == name, named=True)


def test_default_comparison_lists_textbook_models_and_ensemble(raced):
    _, board = raced
    expected = {"baseline", "tree", "forest", "logistic", "knn", "boosting", "ensemble"}
    assert set(board.table["model"]) >= expected
    assert board.table["error"].is_null().all()
    assert board.table["mean"].is_finite().all()
    assert "× logistic" in board.notes[0]


def test_stopped_candidate_is_marked_and_never_selected(raced):
    _, board = raced
    stopped = board.table.drop_nulls("stopped_after")
    assert "tree" in stopped["model"]
    assert stopped["stopped_after"].max() <= 2
    assert stopped["tied"].is_null().all()
    assert not {board.table["model"][0], *board.simplicity} & set(stopped["model"])
    assert "stopped_after" in repr(board)


def test_stopped_candidate_is_completed_on_demand(raced):
    study, board = raced
    predictions, row = board.out_of_fold("tree"), get_row(board, "tree")
    assert predictions.height == study.train.height
    explicit = kd.Study(make_table(500), "y", cv=4).compare([board.model("tree")])
    scores = explicit.fold_scores.filter(pl.col("model") != "baseline")["score"]
    assert row["mean"] == pytest.approx(scores[: row["stopped_after"]].mean())


def test_resumed_comparison_reuses_fits_and_stops_same_candidates(raced):
    study, board = raced
    resumed = kd.Study(make_table(500), "y", cv=4, folder=study.folder)
    assert resumed.board.table.equals(board.table)
    assert resumed.compare(**FAST).table.equals(board.table)


@pytest.mark.parametrize("options", ["executor", "time_budget"])
def test_race_is_identical_on_executor_and_within_time_budget(raced, options):
    with ThreadPoolExecutor(2) as executor:
        arguments = {"executor": executor} if options == "executor" else {"time_budget": 600}
        board = kd.Study(make_table(500), "y", cv=4).compare(**FAST, **arguments)
    assert board.table.drop("seconds").equals(raced[1].table.drop("seconds"))


FINALIZE_ENSEMBLE = """
import sys, polars as pl, kodachi as kd
study = kd.Study.open(f"{sys.argv[1]}/run", pl.read_parquet(f"{sys.argv[1]}/frame.parquet"))
study.finalize("ensemble", threshold=kd.RecallAtLeast(0.9))
"""


def test_ensemble_row_finalizes_in_another_process(raced):
    study, board = raced
    subprocess.run([sys.executable, "-c", FINALIZE_ENSEMBLE, study.folder.parent], check=True)
    final = study.final
    assert final.name == "ensemble"
    assert final.threshold == board.threshold(kd.RecallAtLeast(0.9), "ensemble")
    expected = kd.fit(board.model("ensemble"), study.train, "y").outputs(study.train)
    assert np.array_equal(kd.load(study.folder / "model.kodachi").outputs(study.train), expected)
    final.report(study.folder.parent / "report.html")
    assert "ensemble" in (study.folder.parent / "report.html").read_text("utf-8")


def test_default_comparison_is_independent_of_test_set():
    frame = make_table(100, classes=0).with_row_index("row")
    study = kd.Study(frame, "y", cv=2, ignore="row")
    is_training = pl.col("row").is_in(study.train["row"].implode())
    changed = frame.with_columns(
        pl.when(is_training).then(name).otherwise(pl.col(name) * -1e3) for name in "abcy"
    )
    boards = study.compare(), kd.Study(changed, "y", cv=2, ignore="row").compare()
    assert boards[0].table.drop("seconds").equals(boards[1].table.drop("seconds"))
    assert boards[0].model("ensemble") == boards[1].model("ensemble")


@pytest.mark.parametrize("params", [{"validation": 0.3}, {"cv": 4, "time": "row"}], ids=str)
def test_default_comparison_supports_other_splits(params):
    frame = make_table(300, classes=0).with_row_index("row")
    frame = frame if "time" in params else frame.drop("row")
    board = kd.Study(frame, "y", **params).compare(**FAST)
    assert get_row(board, "ensemble")["mean"] < 0.7 * get_row(board, "baseline")["mean"]


def test_time_budget_ranks_candidates_that_completed(install_models):
    install_models(hanging="HangingModel()")
    study = kd.Study(make_table(100), "y", cv=4)
    study.compare(["logistic"])  # cached, so that the outcome does not depend on the clock
    board = study.compare(**FAST, time_budget=0.5)
    assert "time budget" in get_row(board, "HangingModel")["error"]
    assert get_row(board, "logistic")["std_error"] > 0
    assert board.best() != kd.model("baseline")


def test_third_party_models_enter_and_may_fail(install_models, tmp_path):
    install_models(ridge="Ridge(300.0)", faulty="FaultyModel()")
    study = kd.Study(make_table(classes=0), "y", cv=2)
    board = study.compare(**FAST)
    assert get_row(board, "Ridge(l2=300.0)")["mean"] > 0
    assert "injected failure" in get_row(board, "FaultyModel")["error"]
    study.finalize("ensemble").fitted.save(tmp_path / "model")  # a `Ridge` cannot be saved


def test_default_comparison_works_without_ensemble_plugin():
    configure(block=["ensemble", "bagging", "boosting", "mlp"])
    try:
        study = kd.Study(make_table(60), "y", cv=2)
        assert {"baseline", "logistic"} <= set(study.compare().table["model"])
        with pytest.raises(SettingError, match="auto"):
            study.compare(**FAST)
    finally:
        configure()


def test_compare_names_candidates_by_mapping_keys():
    study = kd.Study(make_table(), "y", cv=2)
    board = study.compare({"weak": Ridge(1e4), "strong": Ridge(), "broken": FaultyModel()})
    assert board.table["model"].to_list() == ["strong", "weak", "baseline", "broken"]
    assert board.model("weak") == board.model("Ridge(l2=10000.0)") == Ridge(1e4)
    assert study.finalize().name == "strong"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": {"baseline": Ridge()}}, "reserved"),
        ({"models": {1: Ridge()}}, "non-empty string"),
        ({"models": {}}, "empty"),
        ({"preset": "quick"}, "preset must be one of"),
        ({"models": ["tree"], "preset": "fast"}, "not both"),
    ],
)
def test_compare_rejects_invalid_arguments(arguments, message):
    with pytest.raises(SettingError, match=message):
        kd.Study(make_table(), "y", cv=2).compare(**arguments)
