"""Proper scoring rules for predicted probabilities."""

from typing import ClassVar

import attrs
import numpy as np

from kodachi.arrays import Codes, Floats, as_read_only
from kodachi.compiling import kernel
from kodachi.protocols import Better, Needs, Outcomes
from kodachi.scoring import validate_probabilities
from kodachi_metrics.reduction import RowBlock, compute_weighted_means

_MIN_PROBABILITY = 1e-15


@attrs.frozen
class LogLoss:
    """Log loss (cross-entropy), with probabilities clipped at 1e-15.

    Examples:
        >>> kd.score("log_loss", [0, 1], [0.5, 0.5])
        0.693...
    """

    stored_name: ClassVar[str] = "kodachi_metrics.LogLoss"
    needs: ClassVar[Needs] = "probabilities"
    better: ClassVar[Better] = "lower"

    def score(self, outcomes: Outcomes) -> float:
        return compute_weighted_means(_sum_log_losses, outcomes)[0]


@attrs.frozen
class Brier:
    """The Brier score: the mean squared error of the probabilities.

    It covers one class in binary classification, and otherwise is summed over the classes.

    Examples:
        >>> kd.score("brier", [0, 1], [0.5, 0.5])
        0.25
    """

    stored_name: ClassVar[str] = "kodachi_metrics.Brier"
    needs: ClassVar[Needs] = "probabilities"
    better: ClassVar[Better] = "lower"

    def score(self, outcomes: Outcomes) -> float:
        (summed_over_classes,) = compute_weighted_means(
            lambda block: _sum_squared_errors(*_get_kernel_inputs(block)), outcomes
        )
        return summed_over_classes / (2 if outcomes.n_classes == 2 else 1)


def _get_kernel_inputs(block: RowBlock) -> tuple[Codes, Floats, Floats | None]:
    truth = as_read_only(np.asarray(block.truth, np.int32))
    return truth, validate_probabilities(block.predicted), block.weights


def _sum_log_losses(block: RowBlock) -> tuple[float, float]:
    """Return the weight sum and the loss sum, using NumPy's vectorized logarithm."""
    truth, probabilities, weights = _get_kernel_inputs(block)
    log_probabilities = np.empty(len(truth))
    _gather_true_probabilities(truth, probabilities, log_probabilities)
    np.log(log_probabilities, out=log_probabilities)
    if weights is None:
        return len(log_probabilities), abs(float(log_probabilities.sum()))
    return float(weights.sum()), abs(float((log_probabilities * weights).sum()))


@kernel(allocates=False)
def _gather_true_probabilities(truth: Codes, probabilities: Floats, out: Floats) -> None:
    """Write each row's clipped probability of its true class to `out`."""
    for row in range(len(truth)):
        code = np.uint32(truth[row])
        probability = probabilities[row, code] if code < probabilities.shape[1] else np.nan
        out[row] = np.minimum(np.maximum(probability, _MIN_PROBABILITY), 1.0)


@kernel(allocates=False)
def _sum_squared_errors(
    truth: Codes, probabilities: Floats, weights: Floats | None
) -> tuple[float, float]:
    weight_sum = total = 0.0
    for row in range(len(truth)):
        weight, error = 1.0 if weights is None else weights[row], 0.0
        for code in range(probabilities.shape[1]):
            error += (probabilities[row, code] - (truth[row] == code)) ** 2
        weight_sum += weight
        total += weight * error
    return weight_sum, total
