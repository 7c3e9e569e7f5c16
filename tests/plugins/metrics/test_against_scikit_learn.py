"""Every metric against scikit-learn's, on inputs with ties and weights."""

import math
import warnings
from functools import partial

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import kodachi as kd

given_seed = given(seed=st.integers(0, 2**32))
LABEL_SETS = (np.array([0, 1, 2, 3]), np.array([-7, 2, 90, 10**12]), np.array(["a", "b", "c", "d"]))
AVERAGES = ["binary", "macro", "micro", "weighted"]


def make_sample(seed, n_classes):
    """Return labels, a truth that contains every class, probabilities with ties, and weights."""
    rng = np.random.default_rng(seed)
    n_rows = int(2 ** rng.uniform(3, 11))
    codes = rng.permutation(np.append(range(n_classes), rng.integers(0, n_classes, n_rows)))
    raw_scores = rng.integers(1, rng.choice([3, 10**6]), (len(codes), n_classes))
    weights = rng.random(len(codes)) + 0.01 if rng.random() < 0.5 else None
    labels = LABEL_SETS[rng.integers(len(LABEL_SETS))][:n_classes]
    return labels, labels[codes], raw_scores / raw_scores.sum(axis=1, keepdims=True), weights


def build_probability_frame(labels, probabilities):
    """Return the columns in reverse order, to test that they are matched by name."""
    return pl.DataFrame(dict(zip(map(str, labels[::-1]), probabilities.T[::-1], strict=True)))


def assert_close(actual, expected):
    assert actual == pytest.approx(expected, rel=1e-10, abs=1e-12)


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize(
    ("name", "params"), [("precision", {}), ("recall", {}), ("f1", {}), ("fbeta", {"beta": 2.5})]
)
@given_seed
def test_averaged_label_metric_matches_sklearn(name, params, average, seed):
    labels, truth, probabilities, weights = make_sample(
        seed, 2 if average == "binary" else 2 + seed % 3
    )
    predicted = labels[probabilities.argmax(axis=1)]
    positive = labels[seed % 2].item() if average == "binary" else None
    reference = partial(getattr(metrics, f"{name}_score"), truth, predicted, sample_weight=weights)
    options = params | {"average": average, "pos_label": 1 if positive is None else positive}
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        actual = kd.score(
            name, truth, predicted, weight=weights, positive=positive, average=average, **params
        )

    if reference(zero_division=0, **options) != reference(zero_division=1, **options):
        assert math.isnan(actual)
        assert "is undefined: no row has the predicted label" in str(caught_warnings[0].message)
    else:
        assert_close(actual, reference(zero_division=0, **options))


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("accuracy", metrics.accuracy_score),
        ("balanced_accuracy", metrics.balanced_accuracy_score),
        ("matthews_corrcoef", metrics.matthews_corrcoef),
    ],
)
@given_seed
def test_label_metric_matches_sklearn(name, reference, seed):
    labels, truth, probabilities, weights = make_sample(seed, 2 + seed % 3)
    predicted = np.append(labels[:2], labels[probabilities.argmax(axis=1)][2:])
    expected = reference(truth, predicted, sample_weight=weights)
    assert_close(kd.score(name, truth, predicted, weight=weights), expected)


@pytest.mark.parametrize("average", AVERAGES)
@given_seed
def test_specificity_matches_sklearn_confusion_matrix(average, seed):
    labels, truth, probabilities, weights = make_sample(seed, 2 if average == "binary" else 4)
    predicted = labels[probabilities.argmax(axis=1)]
    tables = metrics.multilabel_confusion_matrix(truth, predicted, sample_weight=weights)
    true_negatives, negatives = tables[:, 0, 0], tables[:, 0].sum(axis=1)
    class_weights = {"binary": [0, 1], "micro": negatives, "weighted": tables[:, 1].sum(axis=1)}
    expected = np.average(true_negatives / negatives, weights=class_weights.get(average))
    positive = labels[1].item() if average == "binary" else None
    assert_close(
        kd.score(
            "specificity", truth, predicted, weight=weights, average=average, positive=positive
        ),
        expected,
    )


@pytest.mark.parametrize("name", ["roc_auc", "average_precision", "log_loss", "brier"])
@given_seed
def test_binary_probability_metric_matches_sklearn(name, seed):
    labels, truth, probabilities, weights = make_sample(seed, 2)
    reference = {"log_loss": "log_loss", "brier": "brier_score_loss"}.get(name, f"{name}_score")
    positive_code = seed % 2
    expected = getattr(metrics, reference)(
        truth == labels[positive_code], probabilities[:, positive_code], sample_weight=weights
    )
    for prediction in (
        probabilities[:, positive_code],
        build_probability_frame(labels, probabilities),
    ):
        assert_close(
            kd.score(
                name, truth, prediction, weight=weights, positive=labels[positive_code].item()
            ),
            expected,
        )


@pytest.mark.parametrize("average", AVERAGES[1:])
@pytest.mark.parametrize("name", ["roc_auc", "average_precision"])
@given_seed
def test_one_vs_rest_metric_matches_sklearn(name, average, seed):
    labels, truth, probabilities, weights = make_sample(seed, 2 + seed % 3)
    expected = getattr(metrics, f"{name}_score")(
        truth[:, None] == labels, probabilities, average=average, sample_weight=weights
    )
    frame = build_probability_frame(labels, probabilities)
    assert_close(kd.score(name, truth, frame, weight=weights, average=average), expected)


@pytest.mark.parametrize("average", ["macro", "weighted"])
@given_seed
def test_one_vs_one_roc_auc_matches_sklearn(average, seed):
    labels, truth, probabilities, _ = make_sample(seed, 4)
    params = {"average": average, "multi_class": "ovo"}
    expected = metrics.roc_auc_score(truth, probabilities, **params)
    assert_close(
        kd.score("roc_auc", truth, build_probability_frame(labels, probabilities), **params),
        expected,
    )


@pytest.mark.parametrize("name", ["log_loss", "brier_score_loss"])
@given_seed
def test_multiclass_loss_matches_sklearn(name, seed):
    labels, truth, probabilities, weights = make_sample(seed, 4)
    expected = getattr(metrics, name)(truth, probabilities, sample_weight=weights)
    assert_close(
        kd.score(name, truth, build_probability_frame(labels, probabilities), weight=weights),
        expected,
    )


@pytest.mark.parametrize(
    ("name", "reference", "params"),
    [
        ("mse", "mean_squared_error", {}),
        ("rmse", "root_mean_squared_error", {}),
        ("mae", "mean_absolute_error", {}),
        ("mape", "mean_absolute_percentage_error", {}),
        ("r2", "r2_score", {}),
        ("pinball", "mean_pinball_loss", {"alpha": 0.9}),
        ("poisson_deviance", "mean_poisson_deviance", {}),
        ("gamma_deviance", "mean_gamma_deviance", {}),
        ("tweedie_deviance", "mean_tweedie_deviance", {"power": 1.3}),
    ],
)
@given_seed
def test_regression_metric_matches_sklearn(name, reference, params, seed):
    rng = np.random.default_rng(seed)
    n_rows = int(2 ** rng.uniform(2, 12))
    truth = np.append([1, 9], rng.poisson(2, n_rows)) + (name in ("mape", "gamma_deviance"))
    predicted = rng.integers(1, 12, len(truth)) / 2
    weights = rng.random(len(truth)) if seed % 2 else None
    expected = getattr(metrics, reference)(truth, predicted, sample_weight=weights, **params)
    for alias in (name, reference.removesuffix("_score")):
        assert_close(kd.score(alias, truth, predicted, weight=weights, **params), expected)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_parallel_metric_is_deterministic_and_matches_sklearn(is_weighted, monkeypatch):
    rng = np.random.default_rng(0)
    truth = rng.integers(0, 2, 300_001)
    # Half of the scores differ only in their last bits, which a sort by leading bits would miss.
    probabilities = np.where(truth ^ (rng.random(len(truth)) < 0.4), 0.5, rng.random(len(truth)))
    probabilities *= 1 - rng.integers(0, 1000, len(truth)) * 2.0**-52
    weights = rng.random(len(truth)) if is_weighted else None
    for name in ("roc_auc", "average_precision", "log_loss", "brier_score_loss", "r2"):
        reference = getattr(metrics, name if name.endswith("loss") else f"{name}_score")
        scores = set()
        for threads in "13":
            monkeypatch.setenv("KODACHI_THREADS", threads)
            scores.add(kd.score(name, truth, probabilities, weight=weights))
        assert len(scores) == 1
        assert_close(scores.pop(), reference(truth, probabilities, sample_weight=weights))
