"""The Impurity protocol: the statistics that a tree sums over rows, and how it scores them."""

from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol, runtime_checkable

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.compiling import inline
from kodachi.data import Dataset, Task
from kodachi.errors import PluginError


class Totals(NamedTuple):
    """The sufficient statistics of a node, one side of a split, or one category.

    Args:
        sums: The sums of the statistics that `Criterion.add` accumulates.
        mass: The sum of the sample weights. Always positive.
        centre: The offset subtracted from each target. 0 unless the criterion is `centred`.

    Examples:
        >>> from kodachi.protocols import Totals
        >>> node = Totals(sums=np.array([3.0, 1.0]), mass=4.0, centre=0.0)
        >>> node.sums / node.mass
        array([0.75, 0.25])
    """

    sums: Floats
    mass: float
    centre: float


@inline
def _admit_any_child(parameters: Floats, child: Totals) -> bool:
    return True


@attrs.frozen(kw_only=True, eq=False)
class Criterion:
    """The split criterion of an impurity for one dataset: functions that Numba can compile.

    Unless `gain` is given, the gain of a split is the node's `mass × impurity` minus that of each
    child, where `mass` is the sum of the sample weights.

    Args:
        width: The number of statistics.
        add: `add(sums, mass, target, auxiliary)` adds one row's statistics to `sums`. `mass` is its
            sample weight, `target` its value or class code, and `auxiliary` its auxiliary values.
        value: `value(parameters, node, out)` writes a leaf's class probabilities or its one value.
        order: `order(parameters, category, node)` returns the sort key of a category. A split
            divides the sorted categories in two.
        impurity: `impurity(parameters, node)` is a concave function of `sums / mass`, so no split
            increases its weighted mean. Split search relies on that to prune candidates.
        gain: `gain(parameters, left, right)` replaces `impurity`, in units of sample weight. It
            need not be concave. A split with negative gain is never made.
        admits: `admits(parameters, child)` returns whether a split may create this child.
        centred: Whether each node subtracts its mean from the targets first, which avoids
            catastrophic cancellation.
        counts_classes: Whether statistic `k` is the weight sum of class `k`, which lets split
            search prune more candidates.
        parameters: Values passed to the functions. Unlike constants, new values do not recompile.
        auxiliary: The columns that `add` reads. The impurity also lists them in
            `auxiliary_columns`.

    Examples:
        >>> from kodachi.protocols import Criterion
        >>> def add_row(sums, mass, target, auxiliary):
        ...     sums[0] += mass * target
        >>> def write_mean(parameters, node, out):
        ...     out[0] = node.sums[0] / node.mass
        >>> squared_error = Criterion(
        ...     width=1,
        ...     add=add_row,
        ...     value=write_mean,
        ...     order=lambda parameters, category, node: category.sums[0] / category.mass,
        ...     impurity=lambda parameters, node: -((node.sums[0] / node.mass) ** 2),
        ... )
    """

    width: int
    add: Callable[[Floats, float, float, Floats], None]
    value: Callable[[Floats, Totals, Floats], None]
    order: Callable[[Floats, Totals, Totals], float]
    impurity: Callable[[Floats, Totals], float] | None = None
    gain: Callable[[Floats, Totals, Totals], float] | None = None
    admits: Callable[[Floats, Totals], bool] = _admit_any_child
    centred: bool = False
    counts_classes: bool = False
    parameters: Floats = attrs.field(factory=lambda: np.zeros(0))
    auxiliary: tuple[str, ...] = ()

    def __attrs_post_init__(self) -> None:
        if (self.impurity is None) == (self.gain is None):
            raise PluginError("A Criterion requires exactly one of `impurity` and `gain`.")
        if self.width < 1:
            raise PluginError(f"Criterion.width must be at least 1; got {self.width}.")


@runtime_checkable
class Impurity(Protocol):
    """An immutable component that scores tree splits. `@kodachi.impurity` builds one.

    Examples:
        >>> isinstance(kd.registry().impurities.make("gini"), kd.Impurity)
        True
    """

    @property
    def tasks(self) -> Collection[Task]:
        """The supported tasks: "classification", "regression" or both."""
        ...

    def criterion(self, data: Dataset) -> Criterion:
        """Return the split criterion for a dataset.

        Args:
            data: The training set.

        Raises:
            DataError: If the impurity does not support `data`.
        """
        ...
