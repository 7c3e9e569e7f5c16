"""Undefined scores, extreme values and binomial trial counts."""

import math

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import DataError, SettingError
from kodachi.plugins import describe_component
from kodachi.protocols import Outcomes, Proportion
from kodachi.scoring import score_outcomes

THREE_CLASSES = pl.DataFrame({"a": [0.8, 0.1, 0.3], "b": [0.2, 0.9, 0.7], "c": [0.0, 0.0, 0.0]})


@pytest.mark.parametrize(
    ("name", "truth", "prediction", "expected"),
    [
        ("roc_auc", [1, 0, 1, 0], [0.5, 0.5, 0.9, 0.1], 0.875),
        ("roc_auc", [0, 1, 0], [0, 1e-12, 0], 1),
        ("roc_auc", [0, 1, 0], [-3.0, 1e300, 7.0], 1),
        ("roc_auc", [0, 1], [0.0, -0.0], 0.5),
        ("roc_auc", ["a", "b", "a"], THREE_CLASSES, 1),
        ("f1", [1, 0], [0, 1], 0),
        ("mse", pl.Series([0], dtype=pl.UInt8), pl.Series([20], dtype=pl.UInt8), 400),
        ("r2", [1e9, 1e9 + 1], [1e9, 1e9 + 0.5], 0.5),
        ("r2", [0, 2e-200], [0, 1e-200], 0.5),
        ("r2", [0, 2e200], [0, 1e200], 0.5),
        ("rmse", [0.0], [3e-200], 3e-200),
        ("rmse", [0.0], [3e200], 3e200),
        ("log_loss", ["c", "b", "a"], THREE_CLASSES, -math.log(1e-15 * 0.9 * 0.3) / 3),
        ("log_loss", [1, 1], [0.5, 0.5], math.log(2)),
        ("brier", [False], [0.25], 0.0625),
    ],
)
def test_metric_matches_closed_form_value(name, truth, prediction, expected):
    assert kd.score(name, truth, prediction) == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("name", "truth", "prediction", "reason"),
    [
        ("roc_auc", [1, 1], [0.2, 0.7], "no row is negative"),
        ("roc_auc", ["a", "a"], [0.2, 0.7], "one class"),
        ("average_precision", [0, 0], [0.2, 0.7], "no row is positive"),
        ("precision", [1, 0], [0, 0], "no row has the predicted label 1"),
        ("precision", ["a", "b", "c"], ["a", "b", "b"], "no row has the predicted label 'c'"),
        ("precision", ["a"], ["a"], "there is no positive class"),
        ("recall", [0, 0], [0, 1], "no row has the true label 1"),
        ("specificity", [1, 1], [0, 1], "every row has the true label 1"),
        ("f1", [0, 0], [0, 0], "no row has the true or predicted label 1"),
        ("mcc", [0, 1], [1, 1], "the prediction has only one class"),
        ("balanced_accuracy", [1, 1], [0, 1], "the truth has only one class"),
        ("r2", [0.1] * 3, [0.1, 0.2, 0.3], "the truth is constant"),
        ("mape", [0, 1], [1, 1], "a true value is 0"),
        ("mape", [0, 1], [0, 1], "a true value is 0"),
        ("poisson_deviance", [0, 1], [0, 1], "not positive"),
        ("poisson_deviance", [-1, 1], [1, 1], "negative"),
        ("gamma_deviance", [0, 1], [1, 1], "is 0"),
        ("tweedie_deviance", [0, 1], [0, 1], "not positive"),
    ],
)
def test_undefined_score_is_nan_with_warning(name, truth, prediction, reason):
    with pytest.warns(kd.KodachiWarning, match=f"is undefined: .*{reason}"):
        assert math.isnan(kd.score(name, truth, prediction))


@pytest.mark.parametrize("name", ["roc_auc", "average_precision", "log_loss", "brier"])
@pytest.mark.parametrize("weights", [None, np.array([1.0, 2.0, 3.0])])
@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_metric_propagates_nan_prediction(name, weights, nan):
    predicted = np.array([[0.5, 0.5], [nan, nan], [0.2, 0.8]])
    outcomes = Outcomes(np.array([0, 1, 1], np.int32), predicted, weights, 2, 1)
    assert math.isnan(score_outcomes(kd.registry().metrics.make(name), outcomes, None))


@pytest.mark.parametrize("name", ["log_loss", "brier"])
def test_scoring_rule_rejects_invalid_probabilities(name):
    with pytest.raises(DataError, match="from 0 to 1"):
        kd.score(name, [0, 1], [-0.3, 2.0])
    with pytest.raises(DataError, match="sum to 1"):
        kd.score(name, [0, 1], pl.DataFrame({"0": [1.0, 1.0], "1": [1.0, 1.0]}))


@pytest.mark.parametrize("name", ["roc_auc", "mcc", "f1", "brier", "r2"])
@pytest.mark.parametrize("scale", [1e-300, 1e-6, 1e307])
def test_metric_is_invariant_to_weight_scale(name, scale):
    truth, predicted, weights = [0, 1, 1, 0, 1], [0, 1, 0, 1, 1], np.array([9.0, 2, 3, 4, 5])
    expected = kd.score(name, truth, predicted, weight=weights)
    assert kd.score(name, truth, predicted, weight=weights * scale) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "expected"), [("accuracy", 5), ("precision", 1), ("recall", 3), ("specificity", 2)]
)
def test_proportion_metric_reports_trial_count(name, expected):
    truth, predicted = np.array([[1, 1, 1, 0, 0], [1, 0, 0, 0, 0]], np.int32)
    metric = kd.registry().metrics.make(name)
    assert metric.trials(Outcomes(truth, predicted, None, 2, 1)) == expected
    assert metric.trials(Outcomes(truth, predicted, np.arange(1.0, 6), 2, 1)) is None


def test_averaged_metric_has_no_trial_count():
    make, codes = kd.registry().metrics.make, np.array([0, 1, 2], np.int32)
    assert make("recall").trials(Outcomes(codes, codes, None, 3)) is None
    assert not isinstance(make("f1"), Proportion)


def test_alias_is_described_by_canonical_name():
    make = kd.registry().metrics.make
    described = [
        describe_component(make(name)) for name in ("mcc", "mean_squared_error", "f1_macro")
    ]
    assert described == ["matthews_corrcoef", "mse", "f1(average='macro')"]


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("f1", {"average": "mean"}),
        ("fbeta", {"beta": 0}),
        ("pinball", {"alpha": 2}),
        ("roc_auc", {"multi_class": "ovo", "average": "micro"}),
        ("mse", {"squared": False}),
    ],
)
def test_metric_rejects_invalid_parameters(name, params):
    with pytest.raises(SettingError, match=next(iter(params))):
        kd.score(name, [0, 1], [0, 1], **params)
