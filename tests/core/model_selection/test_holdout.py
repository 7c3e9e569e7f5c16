import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from sklearn import metrics

import kodachi as kd
from kodachi.errors import KodachiWarning, SettingError, StudyError
from support.study_models import FaultyModel, Ridge, drain_fit_log, make_table


@pytest.fixture
def study():
    return kd.Study(make_table(), "y", cv=3)


def test_finalize_scores_match_sklearn_on_test_set():
    frame = make_table(400).with_columns(row=pl.int_range(pl.len()))
    study = kd.Study(frame, "y", ignore="row", cv=3)
    final = study.finalize(study.compare([Ridge()], ["roc_auc", "accuracy"]).best())
    fitted = kd.fit(Ridge(), study.train, "y", ignore="row")
    test = frame.join(study.train, on="row", how="anti", maintain_order="left")
    auc = metrics.roc_auc_score(test["y"], fitted.predict_proba(test)["q"])
    accuracy = metrics.accuracy_score(test["y"], fitted.predict(test))
    assert final.scores.columns[:5] == ["metric", "value", "low", "high", "baseline"]
    assert final.scores["value"].to_list() == pytest.approx([auc, accuracy])
    assert final.scores["baseline"].to_list() == [0.5, 0.5]
    assert final.scores["method"].to_list() == ["BCa bootstrap by row", "Wilson"]
    assert final.scores.select(pl.col("value").is_between("low", "high").all()).item()
    assert np.array_equal(final.outcomes.predicted, fitted.outputs(test))
    expected = metrics.confusion_matrix(test["y"], fitted.predict(test))
    assert np.array_equal(kd.confusion_matrix(final.decisions)[:, 1:], expected)


def test_finalize_returns_stored_result_for_same_model(study):
    first = study.finalize(Ridge(2.0))
    drain_fit_log()
    repeated = study.finalize(Ridge(l2=2.0), reopen="not needed")
    assert (drain_fit_log(), repeated.openings, repeated.fitted) == (
        [],
        first.openings,
        first.fitted,
    )
    assert repeated.scores.equals(first.scores)


def test_finalize_computes_new_metrics_from_stored_predictions(study):
    study.finalize(Ridge())
    drain_fit_log()
    repeated = study.finalize(Ridge(), metric="fbeta(beta=2)")
    assert repeated.scores["metric"].to_list() == ["fbeta(beta=2)"]
    assert (drain_fit_log(), len(repeated.openings)) == ([], 1)


@pytest.mark.parametrize("arguments", [{"model": Ridge(2.0)}, {"model": Ridge(), "threshold": 0.4}])
def test_finalize_requires_reason_for_second_evaluation(study, arguments):
    first = study.finalize(Ridge())
    with pytest.raises(StudyError, match=r"already evaluated for Ridge.*`reopen`"):
        study.finalize(**arguments)
    for reason in (True, " "):
        with pytest.raises(SettingError, match="reason"):
            study.finalize(**arguments, reopen=reason)
    second = study.finalize(**arguments, reopen="a unit was wrong")
    assert [opening.reason for opening in second.openings] == [None, "a unit was wrong"]
    assert "a unit was wrong" in repr(second)
    restored = study.finalize(Ridge())
    assert (restored.opening, len(restored.openings)) == (first.opening, 2)
    assert study.final.opening == first.opening


def test_failed_finalize_records_no_evaluation(study):
    with pytest.raises(ZeroDivisionError):
        study.finalize(FaultyModel())
    with pytest.raises(StudyError, match="positives"):
        study.finalize(Ridge(), threshold=kd.RecallAtLeast(0.999))
    assert study.final is None
    assert len(study.finalize(Ridge()).openings) == 1


def test_compare_notes_earlier_evaluation(study):
    study.finalize(Ridge())
    assert any("already been evaluated" in note for note in study.compare([Ridge()]).notes)


def test_concurrent_threads_record_one_evaluation(study):
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(study.finalize, Ridge(l2)) for l2 in range(1, 5)]
    errors = [future.exception() for future in futures]
    assert sorted(type(error).__name__ for error in errors) == ["NoneType", *["StudyError"] * 3]


def test_finalize_counts_unseen_class_as_misclassified():
    frame = make_table(200).with_columns(
        day=pl.int_range(pl.len()),
        y=pl.when(pl.int_range(pl.len()) >= 190).then(pl.lit("a")).otherwise("y"),
    )
    study = kd.Study(frame, "y", time="day", cv=None)
    with pytest.warns(KodachiWarning, match="not in the training set.*'a'"):
        final = study.finalize(Ridge(), metric=["accuracy", "log_loss"])
    assert (final.fitted.classes, final.outcomes.classes) == (("p", "q"), ("a", "p", "q"))
    expected = (final.fitted.predict(frame[160:]) == frame["y"][160:]).mean()
    assert final.scores["value"][0] == pytest.approx(expected)
    assert math.isfinite(final.scores["value"][1])


def test_undefined_test_score_is_nan_with_reason():
    frame = make_table(200).with_columns(day=pl.int_range(pl.len()), y=pl.int_range(pl.len()) < 50)
    with pytest.warns(KodachiWarning, match="roc_auc is undefined on the test set") as records:
        final = kd.Study(frame, "y", time="day", cv=None).finalize(Ridge(), metric="roc_auc")
    (score,) = final.scores.rows(named=True)
    assert (math.isnan(score["value"]), score["low"], len(records)) == (True, None, 1)
    assert "undefined" in score["reason"]
