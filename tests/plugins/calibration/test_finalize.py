"""`finalize(coverage=)` and `refit`."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import kodachi as kd
from kodachi.errors import DataError, SettingError, StudyError
from support.rules import call_without_warnings


def make_frame(n_rows=120, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n_rows)
    return pl.DataFrame({"x": x, "y": 3 * x + rng.normal(size=n_rows)})


def make_study(frame, **options):
    return kd.Study(frame, "y", **{"cv": 3, "detect": False} | options)


def test_finalize_scores_coverage_and_width():
    frame = make_frame().with_columns(w=pl.int_range(pl.len()) % 3 + 1)
    study = make_study(frame, weight="w")
    final, test = study.finalize("linear", coverage=0.8), frame.join(study.train, "x", "anti")
    bounds = final.fitted.predict_interval(test)
    assert_frame_equal(final.bounds, bounds)
    scores = dict(final.scores.select("metric", "value").iter_rows())
    assert scores["coverage"] == pytest.approx(
        np.average(test["y"].is_between(*bounds), weights=test["w"])
    )
    assert scores["mean_width"] == pytest.approx(
        np.average(bounds["upper"] - bounds["lower"], weights=test["w"])
    )
    assert final.scores["baseline"][-1] > 2 * scores["mean_width"]


def test_finalize_calibrates_on_out_of_fold_errors():
    study = make_study(make_frame())
    errors = (
        study.compare(["linear"])
        .out_of_fold("linear")
        .select(pl.col("truth") - pl.col("prediction"))
    )
    expected = errors.to_series().abs().sort()[78 - 1]  # the rank is ceil((96 + 1) * 0.8)
    bounds = study.finalize("linear", coverage=0.8).bounds
    np.testing.assert_allclose(bounds["upper"] - bounds["lower"], 2 * expected)


def test_changing_coverage_needs_no_reopen(tmp_path):
    frame = make_frame()
    study = make_study(frame, folder=tmp_path)
    assert study.finalize("linear").bounds is None
    for coverage in (0.9, 0.5, 0.9):
        final = study.finalize("linear", coverage=coverage)
        assert (final.fitted.coverage, len(final.openings)) == (coverage, 1)
    reopened = kd.Study.open(tmp_path, frame).finalize("linear")
    assert_frame_equal(reopened.bounds, final.bounds)
    assert_frame_equal(reopened.scores, final.scores)
    with pytest.raises(StudyError, match="already evaluated"):
        study.finalize("baseline", coverage=0.9)


def test_finalize_scores_intervals_of_conformal_model():
    final = make_study(make_frame(), cv=None).finalize("conformal(model='linear', coverage=0.8)")
    assert final.scores["metric"].to_list()[-2:] == ["coverage", "mean_width"]
    assert final.refit().coverage == 0.8


def test_invalid_coverage_leaves_test_set_unevaluated():
    study = make_study(make_frame())
    with pytest.raises(DataError, match="needs at least 999"):
        study.finalize("linear", coverage=0.999)
    with pytest.raises(SettingError, match="coverage"):
        study.finalize("linear", coverage=90)
    assert study.final is None
    with pytest.raises(StudyError, match="calibrate prediction intervals"):
        make_study(make_frame(), cv=None).finalize("linear", coverage=0.9)
    with pytest.raises(SettingError, match="requires a regression target"):
        make_study(make_frame().with_columns(pl.col("y") > 0)).finalize("logistic", coverage=0.9)


def test_refit_trains_on_all_rows_and_keeps_scores_and_intervals(tmp_path):
    frame = make_frame(300)
    study = make_study(frame, folder=tmp_path)
    final = study.finalize("linear", coverage=0.9)
    final.refit()
    study.finalize("linear")  # returns the stored result, and keeps the refitted model file
    refitted = kd.load(tmp_path / "model.kodachi")
    assert refitted.predict(frame).equals(kd.fit("linear", frame, "y").predict(frame))
    assert not refitted.predict(frame).equals(
        kd.Study.open(tmp_path, frame).final.fitted.predict(frame)
    )
    assert_frame_equal(refitted.test_scores, final.scores, check_exact=True)
    assert refitted.predictor.rule == final.fitted.predictor.rule


def test_refit_keeps_threshold_and_positive_class():
    frame = make_frame().with_columns(
        y=pl.when(pl.col("y") > 0).then(pl.lit("a")).otherwise(pl.lit("b"))
    )
    refitted = make_study(frame, positive="b").finalize("logistic", threshold=0.2).refit()
    assert (refitted.threshold, refitted.schema.target.positive) == (0.2, 1)
    assert refitted.with_threshold(0.5).test_scores is None


def test_refit_learns_categories_and_classes_of_test_set():
    frame = pl.DataFrame({"t": range(100), "x": [*"bc"] * 45 + ["a"] * 10})
    frame = frame.with_columns(y=pl.col("x").str.to_uppercase())
    study = call_without_warnings(make_study, frame, time="t", ignore=["t"])
    refitted = call_without_warnings(study.finalize, "tree").refit()
    assert refitted.predict(frame).equals(frame["y"])
