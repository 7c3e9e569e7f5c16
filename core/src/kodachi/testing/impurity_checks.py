"""Conformance checks for an `Impurity`, which call its compiled functions on sampled rows."""

from collections.abc import Iterator
from typing import Any
from unittest import SkipTest

import numpy as np

from kodachi.arrays import AnyArray, Floats, Indices
from kodachi.compiling import compile_function
from kodachi.data import Dataset
from kodachi.errors import DataError, SettingError
from kodachi.protocols import Criterion, Impurity, ReadsAuxiliary, Totals
from kodachi.testing.check import fail, is_close, require
from kodachi.testing.datasets import get_problems, make_dataset
from kodachi.testing.model_checks import make_host_estimator

_GUARD_CELLS = 64
_N_SPLITS = 200


class CompiledCriterion:
    """A criterion's compiled functions, callable from Python."""

    def __init__(self, criterion: Criterion, data: Dataset) -> None:
        self.criterion = criterion
        self.data = data
        self._parameters = np.array(criterion.parameters, np.float64, ndmin=1)
        self._auxiliary = np.zeros((data.n_rows, len(criterion.auxiliary)))
        for index, name in enumerate(criterion.auxiliary):
            if data.auxiliary is None:
                fail(f"The criterion reads {name!r}", "List it in `auxiliary_columns` too")
            self._auxiliary[:, index] = data.auxiliary.column(data.auxiliary.index(name))
        self._add, self._value, self._order, self._admits = (
            _compile_wrapper(function)
            for function in (criterion.add, criterion.value, criterion.order, criterion.admits)
        )
        self._impurity_or_gain = _compile_wrapper(criterion.impurity or criterion.gain)

    def compute_totals(
        self, rows: Indices, sample_weight: Floats | None = None, center: float = 0.0
    ) -> Totals:
        width = self.criterion.width
        sample_weight = np.ones(len(rows)) if sample_weight is None else sample_weight
        padded = np.zeros(width + _GUARD_CELLS)
        for row, weight in zip(rows, sample_weight, strict=True):
            self._add(padded[:width], weight, self.data.y[row] - center, self._auxiliary[row])
        require(not padded[width:].any(), f"`add` writes past {width} sums", "Increase `width`")
        return Totals(padded[:width], float(sample_weight.sum()), center)

    def admits(self, child: Totals) -> bool:
        return bool(self._admits(self._parameters, child))

    def compute_value(self, node: Totals) -> Floats:
        out = np.zeros(self.data.target.n_outputs + _GUARD_CELLS)[: self.data.target.n_outputs]
        self._value(self._parameters, node, out)
        return out

    def compute_order(self, category: Totals, node: Totals) -> float:
        return float(self._order(self._parameters, category, node))

    def compute_gain(self, left: Totals, right: Totals) -> float:
        if self.criterion.gain is not None:
            return float(self._impurity_or_gain(self._parameters, left, right))
        costs = [
            node.mass * self._impurity_or_gain(self._parameters, node)
            for node in (_merge_totals(left, right), left, right)
        ]
        return float(costs[0] - costs[1] - costs[2])

    def generate_splits(self) -> Iterator[tuple[Totals, Totals]]:
        """Yield admissible splits of small random nodes, with varying target separation."""
        rng = np.random.default_rng(0)
        for _ in range(_N_SPLITS):
            rows = rng.choice(self.data.n_rows, rng.integers(2, 30), replace=False)
            rows = rows[np.argsort(self.data.y[rows] + rng.normal(0, rng.uniform(0, 2), len(rows)))]
            center = float(self.data.y[rows].mean()) if self.criterion.centred else 0.0
            children = np.split(rows, [rng.integers(1, len(rows))])
            left, right = (self.compute_totals(child, center=center) for child in children)
            if self.admits(left) and self.admits(right):
                yield left, right


def _compile_wrapper(function: Any) -> Any:
    """Compile a wrapper, since `function` may be callable only from kernels."""
    inlined = compile_function(function, inline=True)

    def call_inlined(*arguments: Any) -> Any:
        return inlined(*arguments)

    return compile_function(call_inlined)


def _merge_totals(left: Totals, right: Totals) -> Totals:
    return Totals(left.sums + right.sums, left.mass + right.mass, left.centre)


def _compile_criteria(impurity: Impurity) -> list[CompiledCriterion]:
    auxiliary = impurity.auxiliary_columns if isinstance(impurity, ReadsAuxiliary) else ()
    datasets = [make_dataset(problem, auxiliary) for problem in get_problems(impurity.tasks)]
    criteria: list[CompiledCriterion] = []
    for data in datasets:
        # An impurity may reject some problems, such as 3 classes, but not all.
        try:
            criteria.append(CompiledCriterion(impurity.criterion(data), data))
        except DataError, SettingError:
            if data is datasets[-1] and not criteria:
                raise
    return criteria


def _format_array(sums: AnyArray) -> str:
    return np.array2string(sums, precision=3, separator=", ")


def check_finite_gain(impurity: Impurity) -> None:
    for compiled in _compile_criteria(impurity):
        for left, right in compiled.generate_splits():
            gain = compiled.compute_gain(left, right)
            order = compiled.compute_order(left, _merge_totals(left, right))
            require(
                np.isfinite([gain, order]).all(),
                "The gain or order is not finite for children with sums "
                f"{_format_array(left.sums)} and {_format_array(right.sums)}",
                "Guard each logarithm and division, also where a class fraction is 0",
            )


def check_concavity(impurity: Impurity) -> None:
    for compiled in _compile_criteria(impurity):
        if compiled.criterion.gain is not None:
            raise SkipTest("The criterion defines its own gain, which need not be concave.")
        splits = list(compiled.generate_splits())
        gains = np.nan_to_num([compiled.compute_gain(left, right) for left, right in splits])
        left, right = splits[gains.argmin()]
        require(
            gains.min() >= -1e-7 * abs(gains).max(),
            f"The split into children with sums {_format_array(left.sums)} and "
            f"{_format_array(right.sums)} has the negative gain {gains.min():.3g}",
            "Make the impurity concave and minimal for a pure node; its sign may be reversed",
        )
        require(
            gains.max() > 1e-12,
            "No split has a positive gain",
            "Make the impurity depend on the targets",
        )


def check_sample_weights(impurity: Impurity) -> None:
    for compiled in _compile_criteria(impurity):
        children = np.split(np.argsort(compiled.data.y, kind="stable"), [compiled.data.n_rows // 3])
        repeats = [1 + rows % 3 for rows in children]
        pairs = list(zip(children, repeats, strict=True))
        weighted = [
            compiled.compute_totals(rows, counts.astype(np.float64)) for rows, counts in pairs
        ]
        repeated = [compiled.compute_totals(np.repeat(rows, counts)) for rows, counts in pairs]
        require(
            is_close(compiled.compute_gain(*weighted), compiled.compute_gain(*repeated))
            and is_close(compiled.compute_value(weighted[1]), compiled.compute_value(repeated[1])),
            "A row of weight 2 does not count as two rows",
            "Multiply each statistic by `mass` in `add`",
        )


def check_leaf_values(impurity: Impurity) -> None:
    for compiled in _compile_criteria(impurity):
        for left, _ in compiled.generate_splits():
            value = compiled.compute_value(left)
            are_probabilities = value.min() >= 0 and is_close(value.sum(), 1.0)
            require(
                np.isfinite(value).all()
                and (are_probabilities or compiled.data.task == "regression"),
                f"A leaf with sums {_format_array(left.sums)} predicts {_format_array(value)}",
                "Write one finite value, or the class probabilities, for every admissible child",
            )


def check_tree_growth(impurity: Impurity) -> None:
    for case in make_host_estimator("tree", impurity=impurity, max_depth=3).cases:
        require(
            case.fitted.n_leaves > 1,
            f"A tree with this impurity makes no split ({case.problem})",
            "Check that `admits` accepts ordinary children and a good split has positive gain",
        )


CHECKS = {
    "finite": check_finite_gain,
    "prefers_purity": check_concavity,
    "weights": check_sample_weights,
    "leaf_values": check_leaf_values,
    "grows": check_tree_growth,
}
