"""Checks the claims of the scripts in examples/."""

import runpy
from pathlib import Path

import polars as pl

EXAMPLES = Path(__file__).parents[3] / "examples"


def run_example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_screening_example_has_high_baseline_accuracy():
    study = run_example("screening")["study"]
    accuracy = study.final.scores.row(by_predicate=pl.col("metric") == "accuracy", named=True)
    assert accuracy["baseline"] == 0.999
    assert study.board.table["tied"].to_list() == [True, False]
    assert study.final.threshold.price > 0


def test_selection_bias_example_scores_like_baseline_on_test_set():
    study = run_example("lucky_winner")["study"]
    (score,) = study.final.scores.rows(named=True)
    assert score["low"] < 0.5 < score["high"] < study.board.table["mean"][0]
    assert any("does not significantly beat the baseline" in note for note in study.board.notes)


def test_forest_oob_example_error_decreases_with_tree_count():
    errors = run_example("forest_oob")["curve"]["error"]
    assert errors[-1] < errors[:3].mean()
