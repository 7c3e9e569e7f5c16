"""Metrics through `kd.score`, from Polars Series. The "loss" is the score itself."""

import functools

import numpy as np
import polars as pl

import kodachi as kd
from benchmarks.harness import Case, Contender

LABELS = {
    "accuracy": "accuracy_score",
    "balanced_accuracy": "balanced_accuracy_score",
    "precision": "precision_score",
    "recall": "recall_score",
    "f1": "f1_score",
    "matthews_corrcoef": "matthews_corrcoef",
}
PROBABILITIES = {
    "roc_auc": "roc_auc_score",
    "average_precision": "average_precision_score",
    "log_loss": "log_loss",
    "brier": "brier_score_loss",
}
VALUES = {
    "mse": "mean_squared_error",
    "rmse": "root_mean_squared_error",
    "mae": "mean_absolute_error",
    "mape": "mean_absolute_percentage_error",
    "r2": "r2_score",
    "pinball": "mean_pinball_loss",
    "poisson_deviance": "mean_poisson_deviance",
}


def generate_classification(name, rows, labels, n_classes, rng):
    """The truth, the prediction, and the options that scikit-learn needs for them."""
    codes = rng.integers(0, n_classes, rows)
    probabilities = np.exp(
        rng.standard_normal((rows, n_classes)) + (codes[:, None] == range(n_classes))
    )
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    names = np.arange(n_classes)
    if labels == "text":
        names = np.array([f"class {code:02}" for code in names])
    if name in LABELS:
        options = {"average": "macro"} if n_classes > 2 else {"pos_label": names[1]}
        is_averaged = name in ("precision", "recall", "f1")
        return names[codes], names[probabilities.argmax(axis=1)], options if is_averaged else {}
    if n_classes > 2:
        return names[codes], probabilities, {"multi_class": "ovr"} if name == "roc_auc" else {}
    options = {"pos_label": names[1]} if name in ("average_precision", "brier") else {}
    return names[codes], probabilities[:, 1].copy(), options


def build_contenders(name, rows, labels="integer", n_classes=2, *, weighted=False, tied=False):
    from sklearn import metrics

    rng = np.random.default_rng(0)
    if name in VALUES:
        truth, predicted, options = rng.poisson(3, rows) + 1.0, rng.gamma(4, size=rows), {}
    else:
        truth, predicted, options = generate_classification(name, rows, labels, n_classes, rng)
    if tied:
        predicted = predicted.round(1)
    weights = rng.random(rows) if weighted else None
    inputs = pl.Series(truth), pl.Series(predicted)
    if predicted.ndim == 2:
        inputs = inputs[0], pl.DataFrame(predicted, [str(label) for label in np.unique(truth)])
    weight = pl.Series(weights) if weighted else None
    peer = getattr(metrics, (LABELS | PROBABILITIES | VALUES)[name])
    return {
        "kodachi": Contender(lambda: kd.score(name, *inputs, weight=weight), float),
        "scikit-learn": Contender(
            lambda: peer(truth, predicted, sample_weight=weights, **options), float
        ),
    }


def make_case(name, variant="", rows=1_000_000, *, long=False, **shape):
    title = ", ".join(
        filter(None, [name, "1M rows" if rows == 10**6 else f"{rows:,} rows", variant])
    )
    target = 1 if rows < 10**6 else 10 if name == "roc_auc" else 5
    return Case(title, functools.partial(build_contenders, name, rows, **shape), target, long)


def list_cases():
    for name in LABELS | PROBABILITIES | VALUES:
        yield make_case(name, long=name in ("recall", "rmse"))
    for name in LABELS | PROBABILITIES:
        yield make_case(
            name, "text labels", labels="text", long=name not in ("accuracy", "roc_auc")
        )
    yield make_case("roc_auc", "weighted", weighted=True)
    yield make_case("roc_auc", "heavy ties", tied=True)
    yield make_case("mse", "weighted", weighted=True, long=True)
    for name in ("f1", "log_loss", "roc_auc"):
        yield make_case(name, "10 classes", n_classes=10, long=name != "f1")
    for name in ("accuracy", "roc_auc", "mse"):
        yield make_case(name, rows=150)
        yield make_case(name, rows=10_000, long=name != "roc_auc")
    yield make_case("roc_auc", "100 classes", rows=10_000, n_classes=100, long=True)
