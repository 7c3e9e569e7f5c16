"""Ranking metrics: ROC AUC and average precision."""

import abc
import itertools
from typing import ClassVar, Literal

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.compiling import kernel
from kodachi.errors import SettingError, UndefinedScoreError
from kodachi.protocols import Needs, Outcomes
from kodachi.scoring import ThresholdCounts, threshold_counts
from kodachi.settings import one_of
from kodachi_metrics.averaging import AveragedMetric


@attrs.frozen(kw_only=True)
class _RankingMetric(AveragedMetric, abc.ABC):
    """An average of per-class curve areas, over the classes that occur in the truth."""

    needs: ClassVar[Needs] = "probabilities"

    @abc.abstractmethod
    def _score_curve(self, counts: ThresholdCounts) -> float: ...

    def score(self, outcomes: Outcomes) -> float:
        match self.resolve_average(outcomes):
            case "binary":
                return self._score_curve(threshold_counts(outcomes))
            case "micro":
                return self._score_curve(threshold_counts(_binarize_outcomes(outcomes)))
        support = _compute_support(outcomes)
        weights = self.compute_class_weights(outcomes, support, support)
        codes = np.flatnonzero(weights)
        scores = [self._score_curve(threshold_counts(outcomes, int(code))) for code in codes]
        return float(np.average(scores, weights=weights[codes]))


@attrs.frozen(kw_only=True)
class RocAuc(_RankingMetric):
    """The area under the ROC curve.

    It is the probability that a positive row scores above a negative one, with ties counting half.

    Args:
        average: "binary", "macro", "micro" or "weighted". None means "binary" if there is a
            positive class, and otherwise "macro".
        multi_class: "ovr" for one-vs-rest, or "ovo" for one-vs-one on the rows of each class pair.

    Examples:
        >>> kd.score("roc_auc", [0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
        0.75
    """

    stored_name: ClassVar[str] = "kodachi_metrics.RocAuc"
    multi_class: Literal["ovr", "ovo"] = attrs.field(default="ovr", validator=one_of("ovr", "ovo"))

    def __attrs_post_init__(self) -> None:
        if self.multi_class == "ovo" and self.average in ("binary", "micro"):
            raise SettingError("With multi_class='ovo', average must be 'macro' or 'weighted'.")

    def _score_curve(self, counts: ThresholdCounts) -> float:
        if not (counts.positives and counts.negatives):
            absent = "negative" if counts.positives else "positive"
            raise UndefinedScoreError(f"no row is {absent}")
        return min(1.0, _integrate_roc_curve(counts.true_positives, counts.false_positives))

    def score(self, outcomes: Outcomes) -> float:
        return (
            super().score(outcomes)
            if self.multi_class == "ovr"
            else self._score_one_vs_one(outcomes)
        )

    def _score_one_vs_one(self, outcomes: Outcomes) -> float:
        support = _compute_support(outcomes)
        rows_by_class = {
            int(code): np.flatnonzero(outcomes.truth == code) for code in np.flatnonzero(support)
        }
        scores, weights = [], []
        for first, second in itertools.combinations(rows_by_class, 2):
            pair = outcomes.take(np.concatenate([rows_by_class[first], rows_by_class[second]]))
            scores += [self._score_curve(threshold_counts(pair, code)) for code in (first, second)]
            weights += [support[first] + support[second] if self.average == "weighted" else 1] * 2
        if not scores:
            raise UndefinedScoreError("the truth has only one class")
        return float(np.average(scores, weights=weights))


@attrs.frozen(kw_only=True)
class AveragePrecision(_RankingMetric):
    """Average precision: the mean, over positive rows, of the precision at each row's score.

    Args:
        average: "binary", "macro", "micro" or "weighted". None means "binary" if there is a
            positive class, and otherwise "macro".

    Examples:
        >>> kd.score("average_precision", [0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
        0.833...
    """

    stored_name: ClassVar[str] = "kodachi_metrics.AveragePrecision"

    def _score_curve(self, counts: ThresholdCounts) -> float:
        if not counts.positives:
            raise UndefinedScoreError("no row is positive")
        return min(1.0, _compute_average_precision(counts.true_positives, counts.false_positives))


def _compute_support(outcomes: Outcomes) -> Floats:
    return np.bincount(outcomes.truth, outcomes.weights, outcomes.n_classes).astype(np.float64)


def _binarize_outcomes(outcomes: Outcomes) -> Outcomes:
    """Return one binary outcome per (row, class) pair, for micro-averaging."""
    is_true_class = outcomes.truth == np.arange(outcomes.n_classes)[:, np.newaxis]
    weights = None if outcomes.weights is None else np.tile(outcomes.weights, outcomes.n_classes)
    scores = outcomes.predicted.T.reshape(-1, 1)
    return Outcomes((~is_true_class).ravel().astype(np.int32), scores, weights, 2, positive=0)


@kernel(fastmath=("reassoc",), allocates=False)
def _integrate_roc_curve(true_positives: Floats, false_positives: Floats) -> float:
    """Apply the trapezoidal rule from the origin, with both axes normalized to end at 1."""
    twice_area = false_positives[0] * true_positives[0]
    for index in range(1, len(true_positives)):
        width = false_positives[index] - false_positives[index - 1]
        twice_area += width * (true_positives[index] + true_positives[index - 1])
    return float(twice_area / (2 * true_positives[-1] * false_positives[-1]))


@kernel(fastmath=("reassoc",), allocates=False)
def _compute_average_precision(true_positives: Floats, false_positives: Floats) -> float:
    total = true_positives[0] ** 2 / (true_positives[0] + false_positives[0])
    for index in range(1, len(true_positives)):
        precision = true_positives[index] / (true_positives[index] + false_positives[index])
        total += (true_positives[index] - true_positives[index - 1]) * precision
    return float(total / true_positives[-1])
