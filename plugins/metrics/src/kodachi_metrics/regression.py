"""Regression metrics."""

import math
from collections.abc import Callable
from typing import ClassVar

import attrs
import numpy as np

from kodachi.arrays import Floats, as_read_only
from kodachi.compiling import evaluate_tweedie, inline, kernel, log
from kodachi.errors import UndefinedScoreError
from kodachi.protocols import Better, Needs, Outcomes
from kodachi.settings import real
from kodachi_metrics.reduction import RowBlock, compute_weighted_means

_MIN_SAFE_SQUARE = 1e-280
_MAX_CANCELLATION_FRACTION = 0.99


def _get_kernel_inputs(block: RowBlock) -> tuple[Floats, Floats, Floats | None]:
    truth, predicted = (as_read_only(np.asarray(column, np.float64)) for column in block[:2])
    return truth, predicted, block.weights


def _make_mean_loss(loss: Callable[[float, float, float], float]) -> Callable[..., float]:
    """Turn `loss(truth, predicted, parameter)` into its weighted mean, in one vectorized pass."""

    @kernel(fastmath=("reassoc",), allocates=False)
    def sum_losses(
        truth: Floats, predicted: Floats, weights: Floats | None, parameter: float
    ) -> tuple[float, float]:
        weight_sum = total = 0.0
        for row in range(len(truth)):
            weight = 1.0 if weights is None else weights[row]
            weight_sum += weight
            total += weight * loss(truth[row], predicted[row], parameter)
        return weight_sum, total

    def compute_mean_loss(outcomes: Outcomes, parameter: float = 0.0) -> float:
        return compute_weighted_means(
            lambda block: sum_losses(*_get_kernel_inputs(block), parameter), outcomes
        )[0]

    return compute_mean_loss


@_make_mean_loss
@inline
def _compute_squared_error(truth: float, predicted: float, _: float) -> float:
    return (truth - predicted) ** 2


@_make_mean_loss
@inline
def _compute_relative_error(truth: float, predicted: float, _: float) -> float:
    return abs((truth - predicted) / truth)


@_make_mean_loss
@inline
def _compute_pinball_loss(truth: float, predicted: float, alpha: float) -> float:
    error = truth - predicted
    return error * (alpha if error > 0 else alpha - 1)


@_make_mean_loss
@inline
def _compute_poisson_deviance(truth: float, predicted: float, _: float) -> float:
    """Return NaN outside the domain. The compiled `log(0)` is finite, so `truth=0` cancels it."""
    deviance = 2 * (truth * log(truth / predicted) - (truth - predicted))
    return deviance if (truth >= 0) & (predicted > 0) else np.nan


@_make_mean_loss
@inline
def _compute_tweedie_deviance(truth: float, predicted: float, power: float) -> float:
    """Return NaN outside the domain, and for an infinity, whose compiled `log` is finite."""
    deviance = 2 * evaluate_tweedie(truth, log(predicted), power)[0]
    is_truth_valid = (truth > 0) | ((truth == 0) & (power < 2))
    is_finite = (truth < np.inf) & (predicted < np.inf)
    return deviance if is_truth_valid & (predicted > 0) & is_finite else np.nan


def _check_deviance(deviance: float, outcomes: Outcomes, *, allows_zero: bool = True) -> float:
    """Return `deviance`, or raise `UndefinedScoreError` if it is NaN because of a value's sign."""
    if math.isnan(deviance):
        if (outcomes.truth < 0).any():
            raise UndefinedScoreError("a true value is negative")
        if not (allows_zero or outcomes.truth.all()):
            raise UndefinedScoreError("a true value is 0")
        if (outcomes.predicted <= 0).any():
            raise UndefinedScoreError("a predicted value is not positive")
    return deviance


@inline
def _subtract(first: float, second: float) -> float:
    """Subtract outside the kernels, so that their `reassoc` flag cannot reorder the operation."""
    return first - second


@kernel(fastmath=("reassoc",), allocates=False)
def _sum_shifted_moments(
    truth: Floats, predicted: Floats, weights: Floats | None, center: float
) -> tuple[float, float, float, float]:
    """Return sums of weights, of `truth - center`, of its square, and of the squared error."""
    weight_sum = deviation_sum = square_sum = squared_error_sum = 0.0
    for row in range(len(truth)):
        weight = 1.0 if weights is None else weights[row]
        deviation = _subtract(truth[row], center)
        weight_sum += weight
        deviation_sum += weight * deviation
        square_sum += weight * deviation**2
        squared_error_sum += weight * _subtract(truth[row], predicted[row]) ** 2
    return weight_sum, deviation_sum, square_sum, squared_error_sum


def _compute_variance_and_mse(outcomes: Outcomes) -> tuple[float, float]:
    """Return the variance of the truth and the MSE, by the shifted-data algorithm.

    Shifting by the first true value gives a constant truth a variance of exactly 0. A second pass,
    shifted by the mean, runs only if the first suffered catastrophic cancellation.
    """

    def compute_moments(center: float) -> list[float]:
        return compute_weighted_means(
            lambda block: _sum_shifted_moments(*_get_kernel_inputs(block), center), outcomes
        )

    first = float(outcomes.truth[0])
    shift, mean_square, error = compute_moments(first)
    if shift * shift > _MAX_CANCELLATION_FRACTION * mean_square:
        shift, mean_square, error = compute_moments(first + shift)
    return mean_square - shift * shift, error


def _is_safe_square(mean_square: float) -> bool:
    return _MIN_SAFE_SQUARE < mean_square < math.inf


def _rescale_outcomes(outcomes: Outcomes) -> tuple[Outcomes, float]:
    """Divide by a power of two so that squares stay in range. Return the result and the divisor."""
    max_magnitude = max(np.abs(outcomes.truth).max(), np.abs(outcomes.predicted).max())
    scale = math.ldexp(0.5, math.frexp(max_magnitude)[1]) if math.isfinite(max_magnitude) else 1.0
    truth, predicted = outcomes.truth / scale, outcomes.predicted / scale
    return attrs.evolve(outcomes, truth=truth, predicted=predicted), scale


class _RegressionLoss:
    needs: ClassVar[Needs] = "values"
    better: ClassVar[Better] = "lower"
    spreads_nan: ClassVar[bool] = True


@attrs.frozen
class MSE(_RegressionLoss):
    """The mean squared error.

    Examples:
        >>> kd.score("mse", [1, 2], [1, 4])
        2.0
    """

    stored_name: ClassVar[str] = "kodachi_metrics.MSE"

    def score(self, outcomes: Outcomes) -> float:
        return _compute_squared_error(outcomes)


@attrs.frozen
class RMSE(_RegressionLoss):
    """The root mean squared error.

    Examples:
        >>> kd.score("rmse", [1, 2], [1, 4])
        1.414...
    """

    stored_name: ClassVar[str] = "kodachi_metrics.RMSE"

    def score(self, outcomes: Outcomes) -> float:
        if _is_safe_square(mean_square := _compute_squared_error(outcomes)):
            return math.sqrt(mean_square)
        scaled, scale = _rescale_outcomes(outcomes)
        return math.sqrt(_compute_squared_error(scaled)) * scale


@attrs.frozen
class MAE(_RegressionLoss):
    """The mean absolute error.

    Examples:
        >>> kd.score("mae", [1, 2], [1, 4])
        1.0
    """

    stored_name: ClassVar[str] = "kodachi_metrics.MAE"

    def score(self, outcomes: Outcomes) -> float:
        return 2 * _compute_pinball_loss(outcomes, 0.5)


@attrs.frozen
class MAPE(_RegressionLoss):
    """The mean absolute percentage error, as a fraction: 0.1 is 10%.

    Examples:
        >>> kd.score("mape", [1, 2], [1, 4])
        0.5
    """

    stored_name: ClassVar[str] = "kodachi_metrics.MAPE"

    def score(self, outcomes: Outcomes) -> float:
        error = _compute_relative_error(outcomes)
        if not math.isfinite(error) and not outcomes.truth.all():
            raise UndefinedScoreError("a true value is 0")
        return error


@attrs.frozen(kw_only=True)
class Pinball(_RegressionLoss):
    """The mean pinball (quantile) loss.

    Args:
        alpha: The quantile that minimizes the loss, from 0 to 1.

    Examples:
        >>> kd.score("pinball", [1, 2], [1, 4], alpha=0.75)
        0.25
    """

    stored_name: ClassVar[str] = "kodachi_metrics.Pinball"
    alpha: float = attrs.field(default=0.5, validator=real(at_least=0, at_most=1))

    def score(self, outcomes: Outcomes) -> float:
        return _compute_pinball_loss(outcomes, float(self.alpha))


@attrs.frozen
class PoissonDeviance(_RegressionLoss):
    """The mean Poisson deviance: 2 (y log(y / p) - y + p), for counts y and predicted rates p.

    Examples:
        >>> kd.score("poisson_deviance", [0, 0], [1, 1])
        2.0
    """

    stored_name: ClassVar[str] = "kodachi_metrics.PoissonDeviance"

    def score(self, outcomes: Outcomes) -> float:
        return _check_deviance(_compute_poisson_deviance(outcomes), outcomes)


@attrs.frozen
class GammaDeviance(_RegressionLoss):
    """The mean Gamma deviance: 2 (log(p / y) + y / p - 1), for amounts y and predictions p.

    Examples:
        >>> kd.score("gamma_deviance", [2, 2], [1, 1])
        0.613...
    """

    stored_name: ClassVar[str] = "kodachi_metrics.GammaDeviance"

    def score(self, outcomes: Outcomes) -> float:
        deviance = _compute_tweedie_deviance(outcomes, 2.0)
        return _check_deviance(deviance, outcomes, allows_zero=False)


@attrs.frozen(kw_only=True)
class TweedieDeviance(_RegressionLoss):
    """The mean Tweedie deviance, for amounts that can be 0.

    Args:
        power: The variance power, strictly between 1 (Poisson) and 2 (Gamma).

    Examples:
        >>> kd.score("tweedie_deviance", [0, 0], [1, 1], power=1.5)
        4.0
    """

    stored_name: ClassVar[str] = "kodachi_metrics.TweedieDeviance"
    power: float = attrs.field(default=1.5, validator=real(above=1, below=2))

    def score(self, outcomes: Outcomes) -> float:
        return _check_deviance(_compute_tweedie_deviance(outcomes, float(self.power)), outcomes)


@attrs.frozen
class R2:
    """The coefficient of determination: 1 - MSE / variance of the truth. It can be negative.

    Examples:
        >>> kd.score("r2", [0, 2], [0, 1])
        0.5
    """

    stored_name: ClassVar[str] = "kodachi_metrics.R2"
    needs: ClassVar[Needs] = "values"
    better: ClassVar[Better] = "higher"
    spreads_nan: ClassVar[bool] = True

    def score(self, outcomes: Outcomes) -> float:
        variance, error = _compute_variance_and_mse(outcomes)
        if not _is_safe_square(variance):
            variance, error = _compute_variance_and_mse(_rescale_outcomes(outcomes)[0])
        if variance <= 0:
            raise UndefinedScoreError("the truth is constant")
        return 1 - error / variance
