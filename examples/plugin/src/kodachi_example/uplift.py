"""An Impurity in the full form: it reads an extra column, and has a gain of its own."""

from typing import ClassVar

import attrs
import numpy as np

import kodachi as kd
from kodachi.arrays import Floats
from kodachi.errors import DataError
from kodachi.protocols import Criterion, Totals
from kodachi.settings import whole

# The statistics: these three for the control rows, then the same three for the treated.
_ROWS, _WEIGHT, _OUTCOME = range(3)
_CONTROL, _TREATED = 0, 3


@attrs.frozen(kw_only=True)
class Uplift:
    """A leaf predicts the effect of a randomized treatment: treated mean minus control mean.

    The column `treatment` holds 0 or 1. It is not a feature, and prediction does not need it.
    """

    tasks: ClassVar[tuple[kd.Task, ...]] = ("regression",)

    treatment: str = "treated"
    min_samples_arm: int = attrs.field(default=10, validator=whole(1))

    @property
    def auxiliary_columns(self) -> tuple[str]:
        return (self.treatment,)

    def criterion(self, data: kd.Dataset) -> Criterion:
        assert data.auxiliary is not None
        index = data.auxiliary.index(self.treatment)
        arms = set(data.auxiliary.column(index)[data.mass > 0])
        if arms != {0, 1} or data.auxiliary.columns[index].is_category:
            raise DataError(f"Column {self.treatment!r} must hold both 0 and 1, and nothing else.")
        return Criterion(
            width=6,
            add=_add_row,
            gain=_compute_gain,
            admits=_is_valid_child,
            value=_compute_leaf_value,
            order=_rank_category,
            parameters=np.array([self.min_samples_arm], np.float64),
            auxiliary=self.auxiliary_columns,
        )


def _add_row(sums: Floats, weight: float, target: float, auxiliary: Floats) -> None:
    arm = _TREATED if auxiliary[0] else _CONTROL
    sums[arm + _ROWS] += 1
    sums[arm + _WEIGHT] += weight
    sums[arm + _OUTCOME] += weight * target


def _compute_mean(node: Totals, arm: int) -> float:
    weight = float(node.sums[arm + _WEIGHT])
    return float(node.sums[arm + _OUTCOME]) / weight if weight > 0 else 0.0


def _compute_effect(node: Totals) -> float:
    return _compute_mean(node, _TREATED) - _compute_mean(node, _CONTROL)


def _compute_gain(parameters: Floats, left: Totals, right: Totals) -> float:
    """The variance of the effect between the two children, times their weight sum."""
    return (
        left.mass
        * right.mass
        / (left.mass + right.mass)
        * (_compute_effect(left) - _compute_effect(right)) ** 2
    )


def _is_valid_child(parameters: Floats, child: Totals) -> bool:
    return bool(min(child.sums[_CONTROL + _ROWS], child.sums[_TREATED + _ROWS]) >= parameters[0])


def _compute_leaf_value(parameters: Floats, node: Totals, out: Floats) -> None:
    out[0] = _compute_effect(node)


def _rank_category(parameters: Floats, category: Totals, node: Totals) -> float:
    return _compute_effect(category)
