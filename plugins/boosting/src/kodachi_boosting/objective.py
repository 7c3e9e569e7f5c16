"""The training objective: a loss bound to a target, its initial score and its inverse link."""

import math
from typing import Self

import attrs
import numpy as np

from kodachi.arrays import Bytes, Floats, Indices, as_read_only
from kodachi.compiling import exp, kernel
from kodachi.data import Dataset
from kodachi.errors import DataError, SettingError
from kodachi.plugins import describe_component
from kodachi.protocols import LINKS, Link, Loss, LossTile, evaluate_loss

# Row roles. The first two also index the columns of an array of losses.
TRAIN, VALIDATION, UNUSED = range(3)

SCORE_SCALES: dict[Link, str] = {
    "identity": "value",
    "log": "log value",
    "logit": "log odds",
    "softmax": "softmax score",
}

_MAX_SAMPLE_ROWS = 4096
# An outlier's distance from the median exceeds this multiple of the 90th percentile distance.
_OUTLIER_DISTANCE_FACTOR = 1e4
# The prior weight of a class with no rows, as a fraction of the mean sample weight.
_ABSENT_CLASS_WEIGHT = 0.01
_MAX_NEWTON_ITERATIONS = 30
_NEWTON_TOLERANCE = 1e-6


@attrs.frozen(eq=False)
class BoostingObjective:
    """A loss with the target and sample weights that it is minimized on."""

    loss: Loss
    parameters: Floats
    y: Floats
    sample_weight: Floats
    is_weighted: bool
    n_classes: int
    has_zero_init: bool
    outlier_rows: Indices
    """Rows whose target would dominate the loss. They are trained on, but affect neither the
    initial score nor early stopping."""

    @classmethod
    def from_dataset(cls, data: Dataset, loss: Loss, has_zero_init: bool) -> Self:
        n_classes = len(data.target.classes)
        if loss.link not in LINKS[data.task]:
            raise SettingError(
                f"The loss {describe_component(loss)} does not support {data.task}, which is the "
                f"task for {data.target.name!r}. Choose another `loss`, or set `task`."
            )
        if loss.link == "logit" and n_classes > 2:
            raise SettingError(
                f"The loss {describe_component(loss)} requires two classes, but "
                f"{data.target.name!r} has {n_classes:,}. Use 'softmax', or a loss with that link."
            )
        y = as_read_only(np.asarray(data.y, np.float64))
        return cls(
            loss=loss,
            parameters=np.array(loss.parameters_for(y, data.mass), np.float64),
            y=y,
            sample_weight=data.mass,
            is_weighted=data.weights is not None or data.counts is not None,
            n_classes=n_classes,
            has_zero_init=has_zero_init,
            outlier_rows=np.empty(0, np.int64) if n_classes else _find_outliers(y, data.mass),
        )

    @property
    def max_delta_step(self) -> float:
        """The largest change of a score in one round.

        With a logarithmic link, a Newton step on a rare group can overshoot by orders of magnitude.
        """
        return np.inf if self.loss.link == "identity" else 1.0

    def compute_init_score(self, row_roles: Bytes) -> Floats:
        """Return the score of each output before the first round, from the training rows."""
        if self.has_zero_init:
            return np.zeros(self.n_classes if self.loss.link == "softmax" else 1)
        is_included = row_roles == TRAIN
        is_included[self.outlier_rows] = False
        rows = slice(None) if is_included.all() else is_included
        return self._fit_constant(self.y[rows], self.sample_weight[rows])

    def compute_normalizers(self, init_score: Floats) -> tuple[float, float]:
        """Return the factors that scale the initial mean |gradient| and mean Hessian to about 1."""
        if self.n_classes:
            return 1.0, 1.0
        y, weights = _sample_targets(self.y, self.sample_weight)
        tile = self._evaluate_constant(y, init_score[0])
        gradient = float(np.average(np.abs(tile.gradient[0]), weights=weights))
        hessian = float(np.average(tile.hessian[0], weights=weights))
        return 1 / gradient if gradient > 0 else 1.0, 1 / hessian if hessian > 0 else 1.0

    def _fit_constant(self, y: Floats, sample_weight: Floats) -> Floats:
        """Estimate the best constant scores from the link. Newton's method refines a single one."""
        if self.n_classes:
            class_weights = np.bincount(y.astype(np.intp), sample_weight, self.n_classes)
            absent_weight = _ABSENT_CLASS_WEIGHT * sample_weight.mean()
            log_priors: Floats = np.log(np.where(class_weights > 0, class_weights, absent_weight))
            if self.loss.link == "softmax":
                return log_priors - float(log_priors.max())
            estimate = log_priors[1] - log_priors[0]
            if not class_weights.all():
                return np.array([estimate])
        elif self.loss.leaf_quantile is not None:
            return np.array([compute_weighted_quantile(y, sample_weight, self.loss.leaf_quantile)])
        else:
            estimate = np.average(y, weights=sample_weight)
        if self.loss.link == "log":
            if not estimate > 0:
                raise DataError(
                    "A loss with a log link requires a target whose mean is positive, not "
                    f"{estimate:g}. Choose another `loss`."
                )
            estimate = np.log(estimate)
        return np.array([self._refine_constant(y, sample_weight, float(estimate))])

    def _refine_constant(self, y: Floats, sample_weight: Floats, score: float) -> float:
        def sum_weighted(values: Floats) -> float:
            # Not BLAS, whose summation order is not deterministic.
            return float(np.einsum("i,i", values.ravel(), sample_weight))

        current = self._evaluate_constant(y, score)
        for _ in range(_MAX_NEWTON_ITERATIONS):
            gradient, hessian = sum_weighted(current.gradient), sum_weighted(current.hessian)
            tolerance = _NEWTON_TOLERANCE * sum_weighted(np.abs(current.gradient))
            if not (abs(gradient) > tolerance and hessian > 0):
                break
            candidate = self._evaluate_constant(y, score - gradient / hessian)
            if not sum_weighted(candidate.value) < sum_weighted(current.value):
                break
            score, current = score - gradient / hessian, candidate
        return score

    def _evaluate_constant(self, y: Floats, score: float) -> LossTile:
        return evaluate_loss(self.loss, self.parameters, y, np.full((1, len(y)), score))


def compute_weighted_quantile(values: Floats, weights: Floats, quantile: float) -> float:
    return float(np.quantile(values, quantile, weights=weights, method="inverted_cdf"))


def _sample_targets(y: Floats, sample_weight: Floats) -> tuple[Floats, Floats]:
    """Return targets and weights that represent all rows, at most `_MAX_SAMPLE_ROWS` of each."""
    if len(y) <= _MAX_SAMPLE_ROWS:
        return y, sample_weight
    # One random row from each range of equal weight. A fixed stride would alias with periodic data.
    positions = np.arange(_MAX_SAMPLE_ROWS) + np.random.default_rng(0).random(_MAX_SAMPLE_ROWS)
    cumulative = sample_weight.cumsum()
    rows = cumulative.searchsorted(positions * (cumulative[-1] / _MAX_SAMPLE_ROWS))
    return y[rows], np.ones(_MAX_SAMPLE_ROWS)


def _find_outliers(y: Floats, sample_weight: Floats) -> Indices:
    sample, weights = _sample_targets(y, sample_weight)
    median = compute_weighted_quantile(sample, weights, 0.5)
    distances = np.abs(sample - median)
    is_counted = (distances > 0) & (weights > 0)
    if not is_counted.any():
        return np.empty(0, np.int64)
    spread = compute_weighted_quantile(distances[is_counted], weights[is_counted], 0.9)
    max_distance = _OUTLIER_DISTANCE_FACTOR * spread
    return np.flatnonzero((y < median - max_distance) | (y > median + max_distance))


def apply_inverse_link(link: Link, scores: Floats) -> Floats:
    """Convert raw `scores`, which may be overwritten, to predictions with one row each."""
    if link == "identity":
        return scores
    if link == "logit":
        probabilities = np.empty((len(scores), 2))
        _apply_sigmoid(scores, probabilities)
        return probabilities
    _apply_exp(scores, link == "softmax")
    return scores


@kernel(allocates=False)
def _apply_sigmoid(scores: Floats, probabilities: Floats) -> None:
    for row in range(len(scores)):
        odds = exp(scores[row, 0])
        probabilities[row, 0], probabilities[row, 1] = 1 / (1 + odds), odds / (1 + odds)


@kernel(allocates=False)
def _apply_exp(scores: Floats, normalize: bool) -> None:
    """Exponentiate `scores` in place. With `normalize`, the result is the softmax of each row."""
    for row in range(len(scores)):
        max_score, total = -math.inf if normalize else 0.0, 0.0
        for output in range(scores.shape[1] if normalize else 0):
            max_score = max(max_score, scores[row, output])
        for output in range(scores.shape[1]):
            scores[row, output] = exp(scores[row, output] - max_score)
        for output in range(scores.shape[1] if normalize else 0):
            total += scores[row, output]
        for output in range(scores.shape[1] if normalize else 0):
            scores[row, output] /= total
