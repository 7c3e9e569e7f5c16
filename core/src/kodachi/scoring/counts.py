"""Confusion and threshold counts, which classification metrics and curves are computed from.

Each count is a sum of sample weights, which without weights is a row count.
"""

from typing import NamedTuple

import numpy as np

from kodachi.arrays import AnyArray, Codes, Floats, as_read_only
from kodachi.compiling import kernel
from kodachi.errors import DataError, UndefinedScoreError
from kodachi.protocols import Outcomes
from kodachi.runtime import Context

_MIN_PARALLEL_SORT_ROWS = 50_000


class ClassCounts(NamedTuple):
    """One-vs-rest counts, each an array indexed by class code.

    Args:
        true_positives: Rows of the class that are predicted correctly.
        support: Rows whose true label is the class.
        predicted: Rows whose predicted label is the class.

    Examples:
        >>> from kodachi.scoring import ClassCounts
        >>> counts = ClassCounts(np.array([1.0, 2.0]), np.array([2.0, 2.0]), np.array([1.0, 3.0]))
        >>> counts.true_positives / counts.support
        array([0.5, 1. ])
    """

    true_positives: Floats
    support: Floats
    predicted: Floats


class ThresholdCounts(NamedTuple):
    """Cumulative counts of a binary classifier at each decision threshold.

    Args:
        thresholds: The distinct scores, in descending order.
        true_positives: Positive rows with a score of at least the threshold.
        false_positives: Negative rows with a score of at least the threshold.

    Examples:
        >>> from kodachi.scoring import ThresholdCounts
        >>> counts = ThresholdCounts(np.array([0.9, 0.2]), np.ones(2), np.array([0.0, 3.0]))
        >>> counts.positives, counts.negatives
        (1.0, 3.0)
    """

    thresholds: Floats
    true_positives: Floats
    false_positives: Floats

    @property
    def positives(self) -> float:
        """The weight sum of all positive rows."""
        return float(self.true_positives[-1])

    @property
    def negatives(self) -> float:
        """The weight sum of all negative rows."""
        return float(self.false_positives[-1])


def confusion_counts(outcomes: Outcomes) -> Floats:
    """Return the confusion matrix as an array of true classes by predicted classes.

    Args:
        outcomes: True and predicted class codes.

    Raises:
        DataError: A class code is outside `range(outcomes.n_classes)`.

    Examples:
        >>> from kodachi.protocols import Outcomes
        >>> from kodachi.scoring import confusion_counts
        >>> outcomes = Outcomes(np.array([0, 1, 1]), np.array([0, 0, 1]), n_classes=2)
        >>> confusion_counts(outcomes).tolist()
        [[1.0, 0.0], [1.0, 1.0]]
    """
    counts = np.zeros((outcomes.n_classes, outcomes.n_classes))
    truth, predicted = _to_class_codes(outcomes.truth), _to_class_codes(outcomes.predicted)
    if not _count_pairs(truth, predicted, outcomes.weights, counts):
        raise DataError(f"Class codes must be from 0 to {outcomes.n_classes - 1}.")
    return counts


def class_counts(outcomes: Outcomes) -> ClassCounts:
    """Return the true positives, support and predicted count of each class.

    Args:
        outcomes: True and predicted class codes.

    Examples:
        >>> from kodachi.protocols import Outcomes
        >>> from kodachi.scoring import class_counts
        >>> outcomes = Outcomes(np.array([0, 1, 1]), np.array([0, 0, 1]), n_classes=2)
        >>> class_counts(outcomes).support
        array([1., 2.])
    """
    counts = confusion_counts(outcomes)
    return ClassCounts(counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0))


def threshold_counts(outcomes: Outcomes, positive: int | None = None) -> ThresholdCounts:
    """Return the one-vs-rest true and false positives at each distinct score.

    Args:
        outcomes: True class codes and predicted probabilities.
        positive: The code of the positive class. The default is `outcomes.positive`.

    Raises:
        UndefinedScoreError: There is no positive class, or a score is NaN.

    Examples:
        >>> from kodachi.protocols import Outcomes
        >>> from kodachi.scoring import threshold_counts
        >>> outcomes = Outcomes(np.array([0, 1]), np.array([[0.8, 0.2], [0.1, 0.9]]), n_classes=2)
        >>> threshold_counts(outcomes, positive=1).false_positives
        array([0., 1.])
    """
    code = outcomes.positive if positive is None else positive
    if code is None:
        raise UndefinedScoreError("there is no positive class; set `positive`")
    scores = np.empty(len(outcomes.truth))
    weights = None if outcomes.weights is None else np.empty_like(scores)
    class_scores = as_read_only(np.asarray(outcomes.predicted[:, code], np.float64))
    n_positives = _partition_by_class(
        _to_class_codes(outcomes.truth), code, class_scores, outcomes.weights, scores, weights
    )
    _sort_runs(scores, weights, (slice(n_positives), slice(n_positives, None)))
    if np.isnan(scores[n_positives - 1]) or np.isnan(scores[-1]):  # sorting puts NaN last
        raise UndefinedScoreError("a prediction is NaN")
    counts = np.empty((3, len(scores)))
    n_distinct = _merge_descending(scores, weights, n_positives, counts)
    return ThresholdCounts(*counts[:, :n_distinct])


def _to_class_codes(labels: AnyArray) -> Codes:
    return as_read_only(np.asarray(labels, np.int32))


def _sort_runs(scores: Floats, weights: Floats | None, runs: tuple[slice, ...]) -> None:
    def sort_run(run: slice) -> None:
        if weights is None:
            scores[run].sort()
        else:
            order = scores[run].argsort()
            for values in (scores[run], weights[run]):
                values[:] = values.take(order)

    if len(scores) >= _MIN_PARALLEL_SORT_ROWS:
        Context().map(sort_run, runs)
    else:
        for run in runs:
            sort_run(run)


@kernel(allocates=False)
def _count_pairs(truth: Codes, predicted: Codes, weights: Floats | None, counts: Floats) -> bool:
    """Accumulate the confusion matrix in `counts`. Return False if a code is out of range."""
    n_classes = np.uint32(len(counts))
    for row in range(len(truth)):
        true_code, predicted_code = np.uint32(truth[row]), np.uint32(predicted[row])
        if max(true_code, predicted_code) >= n_classes:
            return False
        counts[true_code, predicted_code] += 1.0 if weights is None else weights[row]
    return True


@kernel(allocates=False)
def _partition_by_class(
    truth: Codes,
    positive: int,
    scores: Floats,
    weights: Floats | None,
    out_scores: Floats,
    out_weights: Floats | None,
) -> int:
    """Copy positive rows to the front and the rest to the back. Return the positive count."""
    n_positives = 0
    for row in range(len(truth)):
        is_positive = truth[row] == positive
        index = np.uint64(n_positives if is_positive else len(truth) - 1 - row + n_positives)
        out_scores[index] = scores[row]
        if weights is not None and out_weights is not None:
            out_weights[index] = weights[row]
        n_positives += is_positive
    return n_positives


@kernel(allocates=False)
def _merge_descending(
    scores: Floats, weights: Floats | None, n_positives: int, counts: Floats
) -> int:
    """Merge the two sorted runs of `scores` into `counts`. Return the number of distinct scores.

    The loop is branchless, because the run that holds the next score is unpredictable.
    """
    positive_index, negative_index = n_positives - 1, len(scores) - 1
    true_positives = false_positives = 0.0
    n_distinct, previous_score = 0, np.nan
    for _ in range(len(scores)):
        positive_score, negative_score = (
            scores[np.uint64(max(positive_index, 0))],
            scores[np.uint64(negative_index)],
        )
        is_positive = (positive_index >= 0) & (
            (negative_index < n_positives) | (positive_score >= negative_score)
        )
        score = positive_score if is_positive else negative_score
        weight = (
            1.0
            if weights is None
            else weights[np.uint64(positive_index if is_positive else negative_index)]
        )
        true_positives += weight * is_positive
        false_positives += weight * (1 - is_positive)
        positive_index -= is_positive
        negative_index -= 1 - is_positive
        n_distinct += score != previous_score
        previous_score, index = score, np.uint64(n_distinct - 1)
        counts[0, index] = score
        counts[1, index] = true_positives
        counts[2, index] = false_positives
    return n_distinct
