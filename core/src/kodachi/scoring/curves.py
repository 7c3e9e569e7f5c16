"""The confusion matrix and the ROC, precision-recall and calibration curves, as frames."""

from numbers import Integral

import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Floats
from kodachi.data import Label
from kodachi.errors import SettingError, UndefinedScoreError, warn
from kodachi.protocols import Outcomes
from kodachi.scoring.counts import confusion_counts, threshold_counts
from kodachi.scoring.inputs import (
    Prediction,
    Values,
    parse_outcomes,
    to_predicted_labels,
    validate_probabilities,
)

_MAX_CALIBRATION_BINS = 10_000


def confusion_matrix(
    truth: Values | Outcomes, prediction: Prediction | None = None, *, weight: Values | None = None
) -> pl.DataFrame:
    """Compute the confusion matrix.

    Args:
        truth: The true labels, or an `Outcomes` that replaces `prediction` and `weight`.
        prediction: Predicted labels, or the frame from `predict_proba`.
        weight: Sample weights. With them, each cell is a weight sum instead of a row count.

    Returns:
        One row per true class, named in the first column, and one column per predicted class.

    Examples:
        >>> kd.confusion_matrix(["a", "a", "b"], ["a", "b", "b"]).rows()
        [('a', 1, 1), ('b', 0, 1)]
    """
    outcomes = parse_outcomes(truth, prediction, "labels", None, weight)
    if outcomes.predicted.ndim == 2:
        outcomes = to_predicted_labels(outcomes)
    classes = outcomes.classes or tuple(range(outcomes.n_classes))
    names = [str(label) for label in classes]
    truth_column = "truth"
    while truth_column in names:
        truth_column += "_"
    cells = _cast_counts(confusion_counts(outcomes), outcomes).T
    return pl.DataFrame(
        {truth_column: pl.Series(classes, strict=False), **dict(zip(names, cells, strict=True))}
    )


def roc_curve(
    truth: Values | Outcomes,
    prediction: Prediction | None = None,
    *,
    positive: Label | None = None,
    weight: Values | None = None,
) -> pl.DataFrame:
    """Compute the receiver operating characteristic (ROC) curve.

    A row is predicted positive if its score is at least the threshold.

    Args:
        truth: The true labels, or an `Outcomes` that replaces `prediction`, `positive` and
            `weight`.
        prediction: Probabilities of the positive class, or the frame from `predict_proba`.
        positive: The positive class. The default is as for `fit`, or the greater of two labels
            for a bare array of probabilities.
        weight: Sample weights.

    Returns:
        The columns `threshold`, `false_positive_rate` and `true_positive_rate`, from (0, 0) to (1,
        1). The first threshold is infinite.

    Examples:
        >>> kd.roc_curve([0, 1], [0.2, 0.9]).rows()
        [(inf, 0.0, 0.0), (0.9, 0.0, 1.0), (0.2, 1.0, 1.0)]
    """
    counts = threshold_counts(_parse_one_vs_rest(truth, prediction, positive, weight))
    false_positive_rate = _compute_rates(
        counts.false_positives, "The false positive rate", "negative"
    )
    true_positive_rate = _compute_rates(counts.true_positives, "The true positive rate", "positive")
    return pl.DataFrame(
        {
            "threshold": np.append(np.inf, counts.thresholds),
            "false_positive_rate": np.append(0.0, false_positive_rate),
            "true_positive_rate": np.append(0.0, true_positive_rate),
        }
    )


def precision_recall_curve(
    truth: Values | Outcomes,
    prediction: Prediction | None = None,
    *,
    positive: Label | None = None,
    weight: Values | None = None,
) -> pl.DataFrame:
    """Compute the precision-recall curve.

    Args:
        truth: The true labels, or an `Outcomes` that replaces `prediction`, `positive` and
            `weight`.
        prediction: Probabilities of the positive class, or the frame from `predict_proba`.
        positive: The positive class. The default is as for `fit`, or the greater of two labels
            for a bare array of probabilities.
        weight: Sample weights.

    Returns:
        The columns `threshold`, `precision` and `recall` for each distinct score, in descending
        order.

    Examples:
        >>> kd.precision_recall_curve([0, 1], [0.2, 0.9]).rows()
        [(0.9, 1.0, 1.0), (0.2, 0.5, 1.0)]
    """
    counts = threshold_counts(_parse_one_vs_rest(truth, prediction, positive, weight))
    return pl.DataFrame(
        {
            "threshold": counts.thresholds,
            "precision": counts.true_positives / (counts.true_positives + counts.false_positives),
            "recall": _compute_rates(counts.true_positives, "Recall", "positive"),
        }
    )


def calibration_curve(
    truth: Values | Outcomes,
    prediction: Prediction | None = None,
    *,
    positive: Label | None = None,
    weight: Values | None = None,
    n_bins: int = 10,
    strategy: str = "uniform",
) -> pl.DataFrame:
    """Compute the calibration curve (reliability diagram).

    Args:
        truth: The true labels, or an `Outcomes` that replaces `prediction`, `positive` and
            `weight`.
        prediction: Probabilities of the positive class, or the frame from `predict_proba`.
        positive: The positive class. The default is as for `fit`, or the greater of two labels
            for a bare array of probabilities.
        weight: Sample weights.
        n_bins: The number of probability bins. Each includes its upper edge.
        strategy: "uniform" for bins of equal width, or "quantile" for bins of equal row count.

    Returns:
        For each nonempty bin: its edges `low` and `high`, the mean probability `predicted`, the
        fraction of positives `observed`, and the row count `rows`.

    Examples:
        >>> kd.calibration_curve([0, 1], [0.25, 0.75], n_bins=2).rows()
        [(0.0, 0.5, 0.25, 0.0, 1), (0.5, 1.0, 0.75, 1.0, 1)]
    """
    if not (isinstance(n_bins, Integral) and 1 <= n_bins <= _MAX_CALIBRATION_BINS):
        raise SettingError(f"n_bins must be from 1 to {_MAX_CALIBRATION_BINS:,}; got {n_bins!r}.")
    if strategy not in ("uniform", "quantile"):
        raise SettingError(f"strategy must be 'uniform' or 'quantile'; got {strategy!r}.")
    outcomes = _parse_one_vs_rest(truth, prediction, positive, weight)
    probabilities = validate_probabilities(outcomes.predicted)[:, outcomes.positive]
    edges = np.linspace(0.0, 1.0, n_bins + 1)
    if strategy == "quantile":
        edges = np.quantile(probabilities, edges)
    bin_indices = edges[1:-1].searchsorted(probabilities)
    weights = np.ones(len(probabilities)) if outcomes.weights is None else outcomes.weights
    row_counts = np.bincount(bin_indices)
    nonempty_bins = np.flatnonzero(row_counts)

    def average_by_bin(values: AnyArray) -> AnyArray:
        means: Floats = (
            np.bincount(bin_indices, values * weights)[nonempty_bins]
            / np.bincount(bin_indices, weights)[nonempty_bins]
        )
        return means

    return pl.DataFrame(
        {
            "low": edges[nonempty_bins],
            "high": edges[nonempty_bins + 1],
            "predicted": average_by_bin(probabilities),
            "observed": average_by_bin(outcomes.truth == outcomes.positive),
            "rows": row_counts[nonempty_bins],
        }
    )


def _parse_one_vs_rest(
    truth: Values | Outcomes,
    prediction: Prediction | None,
    positive: Label | None,
    weight: Values | None,
) -> Outcomes:
    try:
        outcomes = parse_outcomes(truth, prediction, "probabilities", positive, weight)
    except UndefinedScoreError:
        outcomes = None
    if outcomes is None or outcomes.positive is None:
        raise SettingError("A one-vs-rest curve needs a positive class. Set `positive`.")
    return outcomes


def _cast_counts(sums: Floats, outcomes: Outcomes) -> AnyArray:
    return sums.astype(np.int64) if outcomes.weights is None else sums


def _compute_rates(cumulative_counts: Floats, rate_name: str, class_name: str) -> Floats:
    if not cumulative_counts[-1]:
        warn(f"{rate_name} is undefined: no row is {class_name}.")
        return np.full(len(cumulative_counts), np.nan)
    return cumulative_counts / float(cumulative_counts[-1])
