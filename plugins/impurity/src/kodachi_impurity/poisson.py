"""Half the Poisson deviance, as a full implementation of the Impurity protocol."""

import math
from typing import ClassVar

import attrs

import kodachi as kd
from kodachi.arrays import Floats
from kodachi.errors import DataError
from kodachi.protocols import Criterion, Totals

_SUM, _POSITIVE_ROWS = 0, 1


@attrs.frozen(kw_only=True)
class Poisson:
    """The Poisson criterion, for counts and rates.

    No leaf predicts 0, which would have infinite deviance on a positive target.

    Examples:
        >>> model = kd.model("tree", impurity="poisson")
    """

    stored_name: ClassVar[str] = "kodachi_impurity.Poisson"
    tasks: ClassVar[tuple[kd.Task, ...]] = ("regression",)

    def criterion(self, data: kd.Dataset) -> Criterion:
        if data.y.min() < 0 or data.y.max() == 0:
            raise DataError(
                f"The poisson impurity needs a target that is never negative and not always 0, but "
                f"{data.target.name!r} ranges from {data.y.min():g} to {data.y.max():g}. Use 'mse'."
            )
        return Criterion(
            width=2,
            add=_add_row,
            gain=_compute_gain,
            admits=_is_valid_child,
            value=_write_mean,
            order=_get_mean,
        )


def _add_row(sums: Floats, weight: float, target: float, auxiliary: Floats) -> None:
    sums[_SUM] += weight * target
    sums[_POSITIVE_ROWS] += target > 0.0  # exact under subtraction, unlike weighted sums


def _is_valid_child(parameters: Floats, child: Totals) -> bool:
    return bool(child.sums[_POSITIVE_ROWS] > 0.0 and child.sums[_SUM] > 0.0)


def _compute_gain(parameters: Floats, left: Totals, right: Totals) -> float:
    mean = (left.sums[_SUM] + right.sums[_SUM]) / (left.mass + right.mass)
    return _compute_half_deviance(left, mean) + _compute_half_deviance(right, mean)


def _compute_half_deviance(child: Totals, mean: float) -> float:
    """Return w (m log(m / μ) − m + μ) for child weight sum w, child mean m and parent mean μ."""
    ratio = float(child.sums[_SUM]) / (child.mass * mean)
    return child.mass * mean * max(ratio * math.log(ratio) - (ratio - 1.0), 0.0)


def _write_mean(parameters: Floats, node: Totals, out: Floats) -> None:
    out[0] = node.sums[_SUM] / node.mass


def _get_mean(parameters: Floats, category: Totals, node: Totals) -> float:
    return float(category.sums[_SUM]) / category.mass
