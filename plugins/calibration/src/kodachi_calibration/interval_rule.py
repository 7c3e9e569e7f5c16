"""The formula from a prediction and its dispersion to an interval, and its conformal fit."""

import math
from typing import NamedTuple

import numpy as np

from kodachi.arrays import Floats
from kodachi.errors import DataError
from kodachi.graph import Expression, concatenate, where

MIN_DISPERSION = 0.05
"""The floor of a predicted dispersion, whose mean is 1, so that no scale is 0."""
MAX_EXPONENT = 3.0

_EXPONENTS = np.linspace(0, MAX_EXPONENT, 13)
_LOWER_TAIL_FRACTIONS = np.linspace(0, 0.9, 7)
# With fewer rows expected outside, a center that is fitted to them would lower the coverage.
_MIN_TAIL_ROWS = 30
_MIN_LIMIT_ROWS, _MIN_LIMIT_FRACTION = 5, 0.005


class IntervalRule(NamedTuple):
    """bound = prediction + factor × max(dispersion, `MIN_DISPERSION`) ** `exponent`.

    A bound stops at `minimum` or `maximum`, unless the prediction itself is beyond that limit.
    """

    exponent: float
    lower_factor: float
    upper_factor: float
    minimum: float
    maximum: float

    def compute_bounds(self, predictions: Floats, dispersions: Floats) -> Floats:
        """Return the lower and upper bounds, with shape (n_rows, 2)."""
        scales = _compute_scales(dispersions, self.exponent)
        lower = predictions + self.lower_factor * scales
        upper = predictions + self.upper_factor * scales
        np.maximum(lower, self.minimum, out=lower, where=predictions >= self.minimum)
        np.minimum(upper, self.maximum, out=upper, where=predictions <= self.maximum)
        return np.column_stack([lower, upper])

    def bounds_to_graph(self, prediction: Expression, dispersion: Expression) -> Expression:
        """Return the symbolic result of `compute_bounds`."""
        scale: Expression = np.exp(np.log(dispersion.clip(MIN_DISPERSION)) * self.exponent)
        lower, upper = prediction + scale * [self.lower_factor, self.upper_factor]
        lower = where(prediction >= self.minimum, lower.clip(minimum=self.minimum), lower)
        upper = where(prediction <= self.maximum, upper.clip(maximum=self.maximum), upper)
        return concatenate([lower, upper])


def fit_interval_rule(
    y: Floats, predictions: Floats, dispersions: Floats, sample_weight: Floats, coverage: float
) -> IntervalRule:
    """Return the narrowest rule that covers `coverage` of rows, given out-of-fold inputs."""
    residuals = y - predictions
    exponent = _select_exponent(np.abs(residuals), dispersions, sample_weight, coverage)
    scores = residuals / _compute_scales(dispersions, exponent)
    centers = [0.0]
    if count_effective_rows(sample_weight) * (1 - coverage) >= _MIN_TAIL_ROWS:
        lower_levels = _LOWER_TAIL_FRACTIONS * (1 - coverage)
        levels = np.stack([lower_levels, lower_levels + coverage])
        centers += _compute_quantiles(scores, sample_weight, levels).mean(axis=0).tolist()
    limits = -_find_upper_limit(-y), _find_upper_limit(y)

    def build_rule(center: float) -> IntervalRule:
        radius = compute_conformal_quantile(np.abs(scores - center), sample_weight, coverage)
        # The interval always contains the prediction.
        return IntervalRule(exponent, min(center - radius, 0), max(center + radius, 0), *limits)

    def sum_widths(rule: IntervalRule) -> float:
        widths = np.diff(rule.compute_bounds(predictions, dispersions))[:, 0]
        return float((sample_weight * widths).sum())

    return min(map(build_rule, centers), key=sum_widths)


def compute_conformal_quantile(scores: Floats, sample_weight: Floats, coverage: float) -> float:
    """Return the score of rank ⌈(n + 1) × coverage⌉, generalized to weighted rows."""
    level = coverage * (1 + 1 / count_effective_rows(sample_weight))
    # The subtraction keeps a rank that is a whole number from being rounded up.
    return float(_compute_quantiles(scores, sample_weight, np.array(min(level - 1e-12, 1))))


def count_effective_rows(sample_weight: Floats) -> float:
    """Return Kish's effective sample size."""
    return float(sample_weight.sum() ** 2 / (np.square(sample_weight).sum() or 1))


def count_required_rows(coverage: float) -> int:
    """Return the smallest n for which the rank ⌈(n + 1) × coverage⌉ is at most n."""
    return max(math.ceil(coverage / (1 - coverage) * (1 - 1e-9)), 1)


def check_row_count(sample_weight: Floats, coverage: float) -> None:
    """Raise `DataError` if the calibration rows are too few for `coverage`."""
    n_rows = math.floor(count_effective_rows(sample_weight) + 1e-9)
    if n_rows < (required_rows := count_required_rows(coverage)):
        weighting = "" if n_rows == len(sample_weight) else " after weighting"
        remedy = f", or lower `coverage` to {n_rows / (n_rows + 1):.6g} or less" if n_rows else ""
        raise DataError(
            f"coverage={coverage} needs at least {required_rows:,} held-out calibration rows, but "
            f"there are {n_rows:,}{weighting}. Add rows{remedy}."
        )


def _compute_scales(dispersions: Floats, exponent: float) -> Floats:
    return np.maximum(dispersions, MIN_DISPERSION) ** exponent


def _compute_quantiles(values: Floats, sample_weight: Floats, levels: Floats) -> Floats:
    levels = levels.clip(0, 1)
    return np.asarray(np.quantile(values, levels, weights=sample_weight, method="inverted_cdf"))


def _select_exponent(
    errors: Floats, dispersions: Floats, sample_weight: Floats, coverage: float
) -> float:
    """Minimize the pinball loss, so that narrow and wide intervals have the same coverage."""

    def compute_loss(exponent: float) -> float:
        scales = _compute_scales(dispersions, exponent)
        radius = _compute_quantiles(errors / scales, sample_weight, np.array(coverage))
        excess = errors - radius * scales
        return float((sample_weight * excess * (coverage - (excess < 0))).sum())

    return float(min(_EXPONENTS, key=compute_loss))


def _find_upper_limit(y: Floats) -> float:
    """Return the maximum if it recurs, as a cap does, and infinity otherwise."""
    n_rows = np.count_nonzero(y == y.max())
    is_limit = n_rows >= max(_MIN_LIMIT_ROWS, _MIN_LIMIT_FRACTION * len(y))
    return float(y.max()) if is_limit else math.inf
