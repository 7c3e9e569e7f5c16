"""The Tweedie deviance and its derivatives, which models, losses and metrics share."""

from kodachi.compiling.kernels import inline
from kodachi.compiling.simd import exp, log


@inline
def evaluate_tweedie(y: float, score: float, power: float) -> tuple[float, float, float]:
    """Return half the unit deviance, and its first and second derivatives by `score`.

    Args:
        y: The target: at least 0, and above 0 if `power` is 2.
        score: The logarithm of the predicted mean.
        power: The variance power, from 1 (Poisson) to 2 (Gamma).

    Examples:
        >>> from kodachi.compiling import evaluate_tweedie, kernel
        >>> kernel(lambda y: evaluate_tweedie(y, 0.0, 1.5))(0.0)
        (2.0, 1.0, 0.5)
    """
    mean, log_y = exp(score), log(y if y > 0 else 1.0)
    if power == 1:
        return mean - y + y * (log_y - score), mean - y, mean
    factor = exp((1 - power) * score)
    if power == 2:
        value = y * factor - 1 - (log_y - score)
    else:
        y_term = exp((2 - power) * log_y) / ((1 - power) * (2 - power)) if y > 0 else 0.0
        value = y_term + factor * (mean / (2 - power) + y / (power - 1))
    return value, (mean - y) * factor, ((2 - power) * mean + (power - 1) * y) * factor
