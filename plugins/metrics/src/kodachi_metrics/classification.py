"""Classification metrics of predicted labels."""

import abc
import math
from typing import ClassVar

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.errors import UndefinedScoreError
from kodachi.protocols import Better, Needs, Outcomes
from kodachi.scoring import ClassCounts, class_counts, confusion_counts
from kodachi.settings import real
from kodachi_metrics.averaging import AveragedMetric


@attrs.frozen
class Accuracy:
    """The fraction of rows that are classified correctly.

    Examples:
        >>> kd.score("accuracy", [0, 0, 1, 1], [0, 1, 1, 1])
        0.75
    """

    stored_name: ClassVar[str] = "kodachi_metrics.Accuracy"
    needs: ClassVar[Needs] = "labels"
    better: ClassVar[Better] = "higher"

    def score(self, outcomes: Outcomes) -> float:
        if outcomes.weights is None:
            return np.count_nonzero(outcomes.truth == outcomes.predicted) / len(outcomes.truth)
        counts = class_counts(outcomes)
        return float(counts.true_positives.sum() / counts.support.sum())

    def trials(self, outcomes: Outcomes) -> int | None:
        return len(outcomes.truth) if outcomes.weights is None else None


@attrs.frozen
class BalancedAccuracy:
    """The mean recall over the classes that occur in the truth.

    Examples:
        >>> kd.score("balanced_accuracy", [0, 0, 0, 1], [0, 0, 0, 0])
        0.5
    """

    stored_name: ClassVar[str] = "kodachi_metrics.BalancedAccuracy"
    needs: ClassVar[Needs] = "labels"
    better: ClassVar[Better] = "higher"

    def score(self, outcomes: Outcomes) -> float:
        counts = class_counts(outcomes)
        present = np.flatnonzero(counts.support)
        if len(present) < 2:
            raise UndefinedScoreError("the truth has only one class")
        return float(
            (counts.true_positives[present] / counts.support[present]).sum() / len(present)
        )


@attrs.frozen
class MatthewsCorrelation:
    """The Matthews correlation coefficient (MCC), from -1 to 1.

    Examples:
        >>> kd.score("matthews_corrcoef", [0, 1], [1, 0])
        -1.0
    """

    stored_name: ClassVar[str] = "kodachi_metrics.MatthewsCorrelation"
    needs: ClassVar[Needs] = "labels"
    better: ClassVar[Better] = "higher"

    def score(self, outcomes: Outcomes) -> float:
        counts = confusion_counts(outcomes)
        joint = counts / counts.sum()
        true_marginal, predicted_marginal = joint.sum(axis=1), joint.sum(axis=0)
        for marginal, name in ((true_marginal, "truth"), (predicted_marginal, "prediction")):
            if np.count_nonzero(marginal) < 2:
                raise UndefinedScoreError(f"the {name} has only one class")
        covariance = (joint.diagonal() - true_marginal * predicted_marginal).sum()
        variance_product = (true_marginal * (1 - true_marginal)).sum() * (
            predicted_marginal * (1 - predicted_marginal)
        ).sum()
        return min(1.0, max(-1.0, float(covariance / math.sqrt(variance_product))))


@attrs.frozen(kw_only=True)
class _RatioMetric(AveragedMetric, abc.ABC):
    """An average of per-class count ratios, over the classes in the truth or the prediction."""

    needs: ClassVar[Needs] = "labels"
    _undefined_reason: ClassVar[str]

    @abc.abstractmethod
    def _compute_ratio(self, counts: ClassCounts) -> tuple[Floats, Floats]:
        """Return the numerator and the denominator of each class."""

    def score(self, outcomes: Outcomes) -> float:
        counts = class_counts(outcomes)
        numerators, denominators = self._compute_ratio(counts)
        weights = self.compute_class_weights(
            outcomes, counts.support, counts.support + counts.predicted
        )
        included = np.flatnonzero(weights)
        numerators, denominators = numerators[included], denominators[included]
        if self.average == "micro" and denominators.any():
            return float(numerators.sum() / denominators.sum())
        for code in included[denominators == 0]:
            raise UndefinedScoreError(self._undefined_reason.format(outcomes.format_value(code)))
        return float((numerators / denominators * weights[included]).sum() / weights.sum())


@attrs.frozen(kw_only=True)
class _ProportionMetric(_RatioMetric):
    """A ratio that is a binomial proportion for one class of unweighted rows."""

    def trials(self, outcomes: Outcomes) -> int | None:
        is_binary = self.average in (None, "binary") and outcomes.positive is not None
        if not is_binary or outcomes.weights is not None:
            return None
        _, denominators = self._compute_ratio(class_counts(outcomes))
        return int(denominators[outcomes.positive])


@attrs.frozen(kw_only=True)
class Precision(_ProportionMetric):
    """Precision: TP / (TP + FP).

    Args:
        average: "binary", "macro", "micro" or "weighted". None means "binary" if there is a
            positive class, and otherwise "macro".

    Examples:
        >>> kd.score("precision", [0, 1], [1, 1])
        0.5
    """

    stored_name: ClassVar[str] = "kodachi_metrics.Precision"
    _undefined_reason: ClassVar[str] = "no row has the predicted label {}"

    def _compute_ratio(self, counts: ClassCounts) -> tuple[Floats, Floats]:
        return counts.true_positives, counts.predicted


@attrs.frozen(kw_only=True)
class Recall(_ProportionMetric):
    """Recall, or sensitivity: TP / (TP + FN).

    Args:
        average: "binary", "macro", "micro" or "weighted". None means "binary" if there is a
            positive class, and otherwise "macro".

    Examples:
        >>> kd.score("recall", [0, 0, 1, 1], [0, 1, 1, 1])
        1.0
    """

    stored_name: ClassVar[str] = "kodachi_metrics.Recall"
    _undefined_reason: ClassVar[str] = "no row has the true label {}"

    def _compute_ratio(self, counts: ClassCounts) -> tuple[Floats, Floats]:
        return counts.true_positives, counts.support


@attrs.frozen(kw_only=True)
class Specificity(_ProportionMetric):
    """Specificity, or true negative rate: TN / (TN + FP).

    Args:
        average: "binary", "macro", "micro" or "weighted". None means "binary" if there is a
            positive class, and otherwise "macro".

    Examples:
        >>> kd.score("specificity", [0, 0, 1, 1], [0, 1, 1, 1])
        0.5
    """

    stored_name: ClassVar[str] = "kodachi_metrics.Specificity"
    _undefined_reason: ClassVar[str] = "every row has the true label {}"

    def _compute_ratio(self, counts: ClassCounts) -> tuple[Floats, Floats]:
        negatives = counts.support.sum() - counts.support
        return np.maximum(negatives - (counts.predicted - counts.true_positives), 0.0), negatives


@attrs.frozen(kw_only=True)
class F1(_RatioMetric):
    """The F1 score: the harmonic mean of precision and recall.

    Args:
        average: "binary", "macro", "micro" or "weighted". None means "binary" if there is a
            positive class, and otherwise "macro".

    Examples:
        >>> kd.score("f1", [0, 0, 1, 1], [0, 1, 1, 1])
        0.8
    """

    stored_name: ClassVar[str] = "kodachi_metrics.F1"
    _undefined_reason: ClassVar[str] = "no row has the true or predicted label {}"

    def _compute_ratio(self, counts: ClassCounts) -> tuple[Floats, Floats]:
        return _compute_f_ratio(counts, 1.0)


@attrs.frozen(kw_only=True)
class FBeta(_RatioMetric):
    """The F-beta score: a weighted harmonic mean of precision and recall.

    Args:
        average: "binary", "macro", "micro" or "weighted". None means "binary" if there is a
            positive class, and otherwise "macro".
        beta: The importance of recall relative to precision.

    Examples:
        >>> kd.score("fbeta", [0, 0, 1, 1], [0, 1, 1, 1], beta=2)
        0.909...
    """

    stored_name: ClassVar[str] = "kodachi_metrics.FBeta"
    _undefined_reason: ClassVar[str] = F1._undefined_reason

    beta: float = attrs.field(default=1.0, validator=real(above=0))

    def _compute_ratio(self, counts: ClassCounts) -> tuple[Floats, Floats]:
        return _compute_f_ratio(counts, self.beta)


def _compute_f_ratio(counts: ClassCounts, beta: float) -> tuple[Floats, Floats]:
    return (1 + beta**2) * counts.true_positives, beta**2 * counts.support + counts.predicted
