"""Out-of-fold predictions, and the rules that select a decision threshold from them."""

import bisect
import math
from collections.abc import Sequence
from numbers import Real
from typing import Protocol, Self, runtime_checkable

import attrs
import numpy as np
import polars as pl
lazy from scipy.special import betainc

from kodachi.arrays import Floats, Indices
from kodachi.data import Target
from kodachi.data.frames import get_column
from kodachi.errors import SettingError, StudyError
from kodachi.fitting.outputs import choose_classes
from kodachi.model_selection.cross_validation import TrainingSet
from kodachi.model_selection.records import FoldResult, Threshold
from kodachi.protocols import Outcomes
from kodachi.scoring import threshold_counts
from kodachi.settings import real

_RELATIVE_TOLERANCE = 1e-12


@attrs.frozen(eq=False)
class ThresholdCurve:
    """Confusion counts at each threshold, from no row predicted positive to all rows.

    Each threshold is the midpoint of two adjacent scores, which maximizes its margin to both.
    """

    thresholds: Floats
    true_positives: Floats
    false_positives: Floats
    n_effective_positives: float
    """Kish's effective sample size, with the positives of a group perfectly correlated."""
    train_positive_scores: Sequence[Floats] = ()
    """For each fold's model, the scores of the positives in its own training sample."""

    @classmethod
    def from_outcomes(
        cls,
        outcomes: Outcomes,
        groups: Indices | None = None,
        train_positive_scores: Sequence[Floats] = (),
    ) -> Self:
        scores, true_positives, false_positives = threshold_counts(outcomes)
        if not (true_positives[-1] and false_positives[-1]):
            raise StudyError(
                "A threshold requires validation rows of both classes. Use more folds."
            )
        midpoints = np.maximum((scores[:-1] + scores[1:]) / 2, np.nextafter(scores[1:], np.inf))
        is_positive = outcomes.truth == outcomes.positive
        weights = np.ones(len(is_positive)) if outcomes.weights is None else outcomes.weights
        positive_weights = weights[is_positive]
        if groups is not None:
            positive_weights = np.bincount(groups[is_positive], positive_weights).astype(np.float64)
        return cls(
            np.concatenate([[np.nextafter(max(1.0, scores[0]), np.inf)], midpoints, [0.0]]),
            np.append(0.0, true_positives),
            np.append(0.0, false_positives),
            float(positive_weights.sum() ** 2 / (positive_weights**2).sum()),
            [fold_scores for fold_scores in train_positive_scores if len(fold_scores)],
        )

    @property
    def recall(self) -> Floats:
        return self.true_positives / float(self.true_positives[-1])

    @property
    def precision(self) -> Floats:
        """NaN at the first threshold, where no row is predicted positive."""
        predicted_positives = self.true_positives[1:] + self.false_positives[1:]
        return np.append(np.nan, self.true_positives[1:] / predicted_positives)

    @property
    def false_negatives(self) -> Floats:
        return float(self.true_positives[-1]) - self.true_positives

    def to_frame(self) -> pl.DataFrame:
        columns = {
            "threshold": self.thresholds,
            "precision": self.precision,
            "recall": self.recall,
            "false_alarms": self.false_positives,
            "misses": self.false_negatives,
        }
        return pl.DataFrame(columns)[1:]

    def build_threshold(self, index: int, rule_description: str) -> Threshold:
        return Threshold(
            value=float(self.thresholds[index]),
            rule=rule_description,
            recall=float(self.recall[index]),
            precision=float(self.precision[index]),
            false_alarms=float(self.false_positives[index]),
            negatives=float(self.false_positives[-1]),
        )

    def estimate_refit_variance(self, index: int) -> float:
        """Return the variance between fits of the recall at threshold `index`, large for a tree.

        The fold models are compared on their own training positives, which mostly overlap. The
        sampling variance due to the rows that do not overlap is subtracted.
        """
        fold_scores = self.train_positive_scores
        if len(fold_scores) < 2:
            return 0.0
        recalls = np.array([np.mean(scores >= self.thresholds[index]) for scores in fold_scores])
        sample_size = np.mean([len(scores) for scores in fold_scores])
        finite_population_factor = max(0.0, 1 / sample_size - 1 / self.true_positives[-1])
        sampling_variance = recalls.mean() * (1 - recalls.mean()) * finite_population_factor
        return max(0.0, float(recalls.var(ddof=1) - sampling_variance))

    def find_recall_index(self, min_recall: float) -> int:
        """Return the index of the highest threshold whose recall is at least `min_recall`."""
        return int(np.searchsorted(self.recall, min_recall * (1 - _RELATIVE_TOLERANCE)))


@runtime_checkable
class ThresholdRule(Protocol):
    """A rule that selects a decision threshold from out-of-fold predictions.

    Examples:
        >>> from kodachi.model_selection import ThresholdRule
        >>> isinstance(kd.BestFBeta(), ThresholdRule)
        True
    """

    def select_threshold(self, curve: ThresholdCurve) -> Threshold:
        """Return one of the thresholds of `curve`.

        Args:
            curve: The out-of-fold confusion counts at each threshold.

        Raises:
            StudyError: No threshold satisfies the rule.
        """
        ...


@attrs.frozen
class BestFBeta:
    """Selects the threshold that maximizes the F-beta score.

    Args:
        beta: The weight of recall relative to precision.

    Examples:
        >>> board = kd.Study(penguins, "sex", cv=2).compare(["logistic"])
        >>> board.threshold(kd.BestFBeta(beta=2)).rule
        'best F2'
    """

    beta: float = attrs.field(default=1.0, validator=real(above=0, below=1e100))

    def select_threshold(self, curve: ThresholdCurve) -> Threshold:
        """Return the threshold with the highest F-beta score.

        Args:
            curve: The out-of-fold confusion counts at each threshold.
        """
        numerator = (1 + self.beta**2) * curve.true_positives
        denominator = numerator + self.beta**2 * curve.false_negatives + curve.false_positives
        return curve.build_threshold(
            int((numerator / denominator).argmax()), f"best F{self.beta:g}"
        )


@attrs.frozen(kw_only=True)
class LowestCost:
    """Selects the threshold that minimizes the total misclassification cost.

    Args:
        miss: The cost of one false negative.
        false_alarm: The cost of one false positive.

    Examples:
        >>> board = kd.Study(penguins, "sex", cv=2).compare(["logistic"])
        >>> board.threshold(kd.LowestCost(miss=20)).value < 0.5
        True
    """

    miss: float = attrs.field(validator=real(above=0))
    false_alarm: float = attrs.field(default=1.0, validator=real(above=0))

    def select_threshold(self, curve: ThresholdCurve) -> Threshold:
        """Return the threshold with the lowest total cost.

        Args:
            curve: The out-of-fold confusion counts at each threshold.
        """
        costs = self.miss * curve.false_negatives + self.false_alarm * curve.false_positives
        description = f"lowest cost, at {self.miss:g} a miss and {self.false_alarm:g} a false alarm"
        return curve.build_threshold(int(costs.argmin()), description)


@attrs.frozen
class PrecisionAtLeast:
    """Selects the threshold that maximizes recall, subject to a minimum precision.

    Args:
        precision: The minimum out-of-fold precision. No confidence margin is added.

    Examples:
        >>> board = kd.Study(penguins, "sex", cv=2).compare(["logistic"])
        >>> board.threshold(kd.PrecisionAtLeast(0.95)).precision >= 0.95
        True
    """

    precision: float = attrs.field(validator=real(above=0, at_most=1))

    def select_threshold(self, curve: ThresholdCurve) -> Threshold:
        """Return the threshold with the highest recall among those that reach `precision`.

        Args:
            curve: The out-of-fold confusion counts at each threshold.

        Raises:
            StudyError: No threshold reaches `precision`.
        """
        feasible = np.flatnonzero(curve.precision >= self.precision * (1 - _RELATIVE_TOLERANCE))
        if not len(feasible):
            raise StudyError(
                f"No threshold reaches a precision of {self.precision:g}; the highest is "
                f"{np.nanmax(curve.precision):.3g}. Lower the precision, or use a better model."
            )
        index = feasible[curve.true_positives[feasible].argmax()]
        return curve.build_threshold(int(index), f"precision at least {self.precision:g}")


@attrs.frozen
class RecallAtLeast:
    """Selects the threshold that minimizes false positives, subject to a minimum recall.

    The bound is distribution-free: the fraction of all positives that score below the k-th lowest
    of n sampled positives follows Beta(k, n - k + 1).

    Args:
        recall: The minimum recall on new data.
        confidence: The probability that new data reaches `recall`. With None, `recall` is met only
            on the out-of-fold predictions, with no margin.

    Examples:
        >>> board = kd.Study(penguins, "sex", cv=2).compare(["logistic"])
        >>> board.threshold(kd.RecallAtLeast(0.9, confidence=0.95)).recall > 0.9
        True
    """

    recall: float = attrs.field(validator=real(above=0, at_most=1))
    confidence: float | None = attrs.field(
        default=0.95, validator=real(above=0, below=1, or_none=True)
    )

    def select_threshold(self, curve: ThresholdCurve) -> Threshold:
        """Return the highest threshold that reaches `recall` with `confidence`.

        Args:
            curve: The out-of-fold confusion counts at each threshold.

        Raises:
            StudyError: There are too few positives for `recall` at `confidence`.
        """
        description = f"recall at least {self.recall:g}"
        empirical_index = curve.find_recall_index(self.recall)
        if self.confidence is None:
            threshold = curve.build_threshold(empirical_index, description)
            return attrs.evolve(threshold, min_recall=float(self.recall))
        n_positives = curve.n_effective_positives
        self._check_sample_size(n_positives, self.confidence)
        index = max(empirical_index, self._find_bound_index(curve, n_positives, self.confidence))
        # Refitting adds variance, which is modeled as a smaller effective sample size.
        variance = max(map(curve.estimate_refit_variance, (empirical_index, index)))
        n_positives = 1 / (1 / n_positives + variance / (self.recall * (1 - self.recall)))
        index = max(index, self._find_bound_index(curve, n_positives, self.confidence))
        description += f", with {100 * self.confidence:g}% confidence"
        added_false_positives = (
            curve.false_positives[index] - curve.false_positives[empirical_index]
        )
        threshold = curve.build_threshold(index, description)
        return attrs.evolve(
            threshold, price=float(added_false_positives), min_recall=float(self.recall)
        )

    def _find_bound_index(
        self, curve: ThresholdCurve, n_positives: float, confidence: float
    ) -> int:
        """Return the first index at which the Clopper-Pearson lower bound reaches `recall`."""

        def violates_bound(n_missed: int) -> bool:
            return bool(betainc(n_missed + 1, n_positives - n_missed, 1 - self.recall) < confidence)

        counts = range(math.ceil(n_positives))
        max_false_negatives = max(bisect.bisect_left(counts, True, key=violates_bound) - 1, 0)
        return curve.find_recall_index(1 - max_false_negatives / n_positives)

    def _check_sample_size(self, n_positives: float, confidence: float) -> None:
        if 1 - self.recall**n_positives >= confidence:
            return
        if self.recall == 1:
            raise StudyError(
                "No sample can guarantee a recall of 1. Lower it, to 0.99 for example."
            )
        n_required = math.ceil(math.log(1 - confidence) / math.log(self.recall))
        raise StudyError(
            f"A recall of {self.recall:g} with {100 * confidence:g}% confidence requires "
            f"{n_required:,} independent positives among the validation rows, but there are "
            f"{int(n_positives):,}. Lower the recall or the confidence, or add positive rows."
        )


@attrs.frozen(eq=False)
class OutOfFoldPredictions:
    """One candidate's predictions, sorted by row index. Repeated folds repeat a row."""

    training: TrainingSet
    row_indices: Indices
    fold_indices: Indices
    outputs: Floats
    fold_results: Sequence[FoldResult]

    @classmethod
    def from_fold_results(cls, training: TrainingSet, results: Sequence[FoldResult]) -> Self:
        row_indices = np.concatenate([fold.held_out for fold in training.folds])
        fold_sizes = [len(result.validation_outputs) for result in results]
        fold_indices = np.repeat(np.arange(len(results)), fold_sizes)
        outputs = np.concatenate([result.validation_outputs for result in results])
        order = np.argsort(row_indices, kind="stable")
        return cls(
            training, row_indices[order], fold_indices[order], outputs.take(order, axis=0), results
        )

    def to_frame(self) -> pl.DataFrame:
        target = self.training.target
        columns = {
            "row": self.row_indices,
            "fold": self.fold_indices + 1,
            "truth": get_column(self.training.rows, target.name).gather(self.row_indices),
        }
        if not target.classes:
            # The outcomes are scaled by any exposure, as `truth` is.
            outcomes = self.training.build_outcomes(self.row_indices, self.outputs)
            return pl.DataFrame(columns | {"prediction": outcomes.predicted})
        columns["prediction"] = target.decode(choose_classes(self.outputs, target, None))
        names = [f"probability_{label}" for label in target.classes]
        return pl.DataFrame(columns | dict(zip(names, self.outputs.T, strict=True)))

    def build_outcomes(self) -> Outcomes:
        """Use each row's first prediction: a mean over repeats has less variance than one model."""
        indices = self._find_first_occurrences()
        return self.training.build_outcomes(self.row_indices[indices], self.outputs[indices])

    def build_threshold_curve(self) -> ThresholdCurve:
        training = self.training
        check_binary_target(training.target)
        groups, positive = training.row_metadata.groups, training.target.positive
        if groups is not None:
            groups = groups[self.row_indices[self._find_first_occurrences()]]
        train_positive_scores = []
        for fold, result in zip(training.folds, self.fold_results, strict=True):
            truth = training.truth[fold.train[training.sample_train_indices(fold)]]
            train_positive_scores.append(result.train_outputs[truth == positive, positive])
        return ThresholdCurve.from_outcomes(self.build_outcomes(), groups, train_positive_scores)

    def resolve_threshold(self, rule: ThresholdRule | float) -> Threshold:
        """Return the threshold for a rule or a fixed probability, with its statistics."""
        if isinstance(rule, ThresholdRule):
            return rule.select_threshold(self.build_threshold_curve())
        fixed = make_fixed_threshold(rule, self.training.target)
        curve, outcomes = self.build_threshold_curve(), self.build_outcomes()
        scores = np.unique(outcomes.predicted[:, outcomes.positive])
        index = int(np.count_nonzero(scores >= fixed.value))
        return attrs.evolve(curve.build_threshold(index, fixed.rule), value=fixed.value)

    def _find_first_occurrences(self) -> Indices:
        return np.flatnonzero(np.diff(self.row_indices, prepend=-1))


def check_binary_target(target: Target) -> None:
    if len(target.classes) != 2:
        raise SettingError(
            f"A threshold requires a target with two classes, but {target.name!r} is not binary. "
            "Omit the threshold."
        )


def make_fixed_threshold(value: object, target: Target) -> Threshold:
    check_binary_target(target)
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise SettingError(
            "threshold must be a probability from 0 to 1, or a rule such as RecallAtLeast(0.9); "
            f"got {value!r}."
        )
    return Threshold(float(value), "given")
