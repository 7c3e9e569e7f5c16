import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import calibration, metrics

import kodachi as kd
from kodachi.errors import DataError, SettingError
from kodachi.protocols import Outcomes
from kodachi.scoring import confusion_counts

given_seed = given(seed=st.integers(0, 2**32))


def make_sample(seed):
    rng = np.random.default_rng(seed)
    truth = np.append([0, 1], rng.integers(0, 2, rng.integers(1, 200)))
    weights = rng.random(len(truth)) + 0.1 if seed % 2 else None
    return truth, rng.random(len(truth)).round(rng.integers(1, 4)), weights


@given_seed
def test_roc_curve_matches_sklearn(seed):
    truth, probabilities, weights = make_sample(seed)
    *rates, thresholds = metrics.roc_curve(
        truth, probabilities, sample_weight=weights, drop_intermediate=False
    )
    curve = kd.roc_curve(truth, probabilities, weight=weights)
    assert curve.columns == ["threshold", "false_positive_rate", "true_positive_rate"]
    np.testing.assert_allclose(curve.to_numpy().T, [thresholds, *rates])


@given_seed
def test_precision_recall_curve_matches_sklearn(seed):
    truth, probabilities, weights = make_sample(seed)
    precision, recall, thresholds = metrics.precision_recall_curve(
        truth, probabilities, sample_weight=weights
    )
    curve = kd.precision_recall_curve(truth, probabilities, weight=weights).reverse()
    assert curve.columns == ["threshold", "precision", "recall"]
    np.testing.assert_allclose(curve.to_numpy().T, [thresholds, precision[:-1], recall[:-1]])


@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
@given_seed
def test_calibration_curve_matches_sklearn(strategy, seed):
    truth, probabilities, _ = make_sample(seed)
    expected = calibration.calibration_curve(truth, probabilities, n_bins=4, strategy=strategy)
    curve = kd.calibration_curve(truth, probabilities, n_bins=4, strategy=strategy)
    np.testing.assert_allclose([curve["observed"], curve["predicted"]], expected)
    assert curve["rows"].sum() == len(truth)


def test_calibration_curve_uses_sample_weights():
    curve = kd.calibration_curve([0, 1], [0.2, 0.4], weight=[3, 1], n_bins=2)
    assert curve.rows() == [pytest.approx((0, 0.5, 0.25, 0.25, 2))]


@given_seed
def test_confusion_matrix_matches_sklearn(seed):
    truth, probabilities, weights = make_sample(seed)
    predicted = (probabilities * 3).astype(int)
    expected = metrics.confusion_matrix(truth, predicted, sample_weight=weights)
    matrix = kd.confusion_matrix(truth, predicted, weight=weights)
    np.testing.assert_allclose(matrix.drop("truth").to_numpy(), expected)


def test_confusion_matrix_avoids_column_name_collision():
    matrix = kd.confusion_matrix(["truth", "lie", "lie"], ["truth", "truth", "lie"])
    assert matrix.to_dict(as_series=False) == {
        "truth_": ["lie", "truth"],
        "lie": [1, 0],
        "truth": [1, 1],
    }


@pytest.mark.parametrize(
    "compute_table",
    [kd.roc_curve, kd.precision_recall_curve, kd.calibration_curve, kd.confusion_matrix],
)
def test_curves_accept_outcomes(compute_table):
    truth, probabilities, _ = make_sample(0)
    predicted = np.column_stack([1 - probabilities, probabilities])
    outcomes = Outcomes(truth.astype(np.int32), predicted, None, 2, 1, ("no", "yes"))
    labels, frame = np.array(["no", "yes"])[truth], pl.DataFrame(predicted, ["no", "yes"])
    assert compute_table(outcomes).equals(compute_table(labels, frame))


def test_roc_curve_requires_positive_class():
    frame = pl.DataFrame(np.eye(3), ["a", "b", "c"])
    with pytest.raises(SettingError, match="Set `positive`"):
        kd.roc_curve(["a", "b", "c"], frame)
    assert kd.roc_curve(["a", "b", "c"], frame, positive="b").row(1) == (1, 0, 1)


def test_roc_curve_warns_on_undefined_rate():
    with pytest.warns(kd.KodachiWarning, match="no row is negative"):
        curve = kd.roc_curve([1, 1], [0.2, 0.4])
    assert curve["false_positive_rate"][1:].is_nan().all()


def test_outcomes_reject_out_of_bounds_input():
    codes = np.array([0, 2], np.int32)
    with pytest.raises(DataError, match="for each row"):
        Outcomes(codes, codes[:1])
    with pytest.raises(DataError, match="from 0 to 1"):
        confusion_counts(Outcomes(codes, codes, None, 2))
