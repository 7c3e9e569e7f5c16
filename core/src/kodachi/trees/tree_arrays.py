"""The flat node arrays of fitted trees, their stored names, and validation on load.

Kernels do no bounds checking, so arrays from a model file are validated first.
"""

import functools
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from kodachi.arrays import AnyArray, Booleans, Codes, Floats, Indices, as_read_only
from kodachi.compiling import kernel
from kodachi.data import Schema
from kodachi.protocols import State
from kodachi.trees.sparse_values import SparseValues, TreeStructure, add_node_values, make_read_only

LEAF = -1
_MAX_FLOAT = float(np.finfo(float).max)


def _as_indices(values: ArrayLike) -> Indices:
    return as_read_only(np.asarray(values, np.int64))


def _as_codes(values: ArrayLike) -> Codes:
    return as_read_only(np.asarray(values, np.int32))


def _as_floats(values: ArrayLike) -> Floats:
    return as_read_only(np.asarray(values, np.float64))


def _as_node_values(values: ArrayLike | SparseValues) -> Floats | SparseValues:
    return make_read_only(values) if isinstance(values, SparseValues) else _as_floats(values)


def _as_booleans(values: ArrayLike) -> Booleans:
    return as_read_only(np.asarray(values, np.bool_))


@attrs.frozen(eq=False, slots=False, repr=False)
class TreeArrays:
    """The node arrays of `kodachi.trees.Trees`, which documents each field."""

    starts: Indices = attrs.field(converter=_as_indices)
    first_output: Codes = attrs.field(converter=_as_codes)
    column: Codes = attrs.field(converter=_as_codes)
    left: Codes = attrs.field(converter=_as_codes)
    threshold: Floats = attrs.field(converter=_as_floats)
    missing_left: Booleans = attrs.field(converter=_as_booleans)
    category_starts: Indices = attrs.field(converter=_as_indices)
    categories: Codes = attrs.field(converter=_as_codes)
    mass: Floats = attrs.field(converter=_as_floats)
    stored_values: Floats | SparseValues = attrs.field(converter=_as_node_values, alias="value")

    @functools.cached_property
    def value(self) -> Floats:
        """Each node's value, of shape (n_nodes, n_values). Sparse values are expanded once."""
        if isinstance(self.stored_values, SparseValues):
            return as_read_only(self.take_values(np.arange(self.n_nodes)))
        return self.stored_values

    def take_values(self, nodes: Indices) -> Floats:
        """Return `value[nodes]`, without expanding the sparse values of other nodes.

        Args:
            nodes: The node indices.
        """
        if not isinstance(self.stored_values, SparseValues):
            return self.stored_values.take(nodes, axis=0)
        nodes, values = np.asarray(nodes, np.int64), np.zeros((len(nodes), self.n_values))
        rows = nodes.argsort()
        add_node_values(self.stored_values, self._structure, nodes[rows], rows, values)
        return values

    @property
    def n_values(self) -> int:
        """The number of values per node."""
        values = self.stored_values
        return values.n_classes if isinstance(values, SparseValues) else int(values.shape[1])

    @property
    def n_trees(self) -> int:
        """The number of trees."""
        return len(self.first_output)

    @property
    def n_nodes(self) -> int:
        """The total number of nodes."""
        return len(self.column)

    @property
    def n_leaves(self) -> int:
        """The total number of leaves."""
        return (self.n_nodes + self.n_trees) // 2

    @functools.cached_property
    def n_outputs(self) -> int:
        """The minimum number of outputs that the trees write to."""
        return int(self.first_output.max(initial=0) + self.n_values)

    @functools.cached_property
    def depths(self) -> Codes:
        """The depth of each node, 0 for a root."""
        depths = np.zeros(self.n_nodes, np.int32)
        _compute_depths(self.starts, self.column, self.left, depths)
        return as_read_only(depths)

    @functools.cached_property
    def _structure(self) -> TreeStructure:
        return TreeStructure(self.starts, self.left, self.mass, int(self.depths.max(initial=0)))


@kernel(allocates=False)
def _compute_depths(starts: Indices, column: Codes, left: Codes, depths: Codes) -> None:
    for tree in range(len(starts) - 1):
        for index in range(starts[tree], starts[tree + 1]):
            if column[index] != LEAF:
                child = starts[tree] + left[index]
                depths[child] = depths[child + 1] = depths[index] + 1


def write_arrays(trees: TreeArrays) -> dict[str, AnyArray]:
    """Return the arrays by stored name. The keys are part of the model file format."""
    return {
        "starts": trees.starts,
        "first_output": trees.first_output,
        "column": trees.column,
        "left": trees.left,
        "threshold": trees.threshold,
        "missing_left": trees.missing_left,
        "category_starts": trees.category_starts,
        "categories": trees.categories,
        "mass": trees.mass,
        **_write_values(trees.stored_values),
    }


def _write_values(values: Floats | SparseValues) -> dict[str, AnyArray]:
    if not isinstance(values, SparseValues):
        return {"value": values}
    return {
        "entry_ranges": values.ranges,
        "entry_classes": values.classes,
        "entry_weights": values.weights,
        "smoothing": values.smoothing,
    }


def read_arrays(state: State, n_outputs: int) -> dict[str, Any]:
    """Return the stored arrays by field name, after checking their dtypes and shapes."""
    first_output = state.array("first_output", np.int32, None)
    column = state.array("column", np.int32, None)
    n_nodes = len(column)
    return {
        "starts": state.array("starts", np.int64, len(first_output) + 1),
        "first_output": first_output,
        "column": column,
        "left": state.array("left", np.int32, n_nodes),
        "threshold": state.array("threshold", np.float64, n_nodes),
        "missing_left": state.array("missing_left", np.bool_, n_nodes),
        "category_starts": state.array("category_starts", np.int64, n_nodes + 1),
        "categories": state.array("categories", np.int32, None),
        "mass": state.array("mass", np.float64, n_nodes),
        "value": _read_values(state, len(first_output), n_nodes, n_outputs),
    }


def _read_values(state: State, n_trees: int, n_nodes: int, n_outputs: int) -> Floats | SparseValues:
    if "entry_ranges" not in state.arrays:
        return state.array("value", np.float64, n_nodes, None)
    classes = state.array("entry_classes", np.int32, None)
    return SparseValues(
        state.array("entry_ranges", np.int64, n_nodes, 2),
        classes,
        state.array("entry_weights", np.float64, len(classes)),
        state.array("smoothing", np.float64, n_trees),
        n_outputs,
    )


def validate_trees(trees: TreeArrays, state: State, schema: Schema, n_outputs: int) -> None:
    _check_structure(trees, state)
    _check_splits(trees, state, schema)
    width = trees.n_values
    state.require(
        1 <= width <= n_outputs and _is_in_range(trees.first_output, 0, n_outputs - width),
        "a tree adds to an output that does not exist",
    )
    state.require(
        _is_in_range(trees.mass, 0, _MAX_FLOAT),
        "a node's weight sum (mass) is out of range",
    )
    if isinstance(trees.stored_values, SparseValues):
        _check_sparse_values(trees, trees.stored_values, state)
    else:
        state.require(np.isfinite(trees.value).all(), "a node's value is not finite")


def _check_sparse_values(trees: TreeArrays, values: SparseValues, state: State) -> None:
    """Require the roots to partition the entries, and each split's children to partition its."""
    (starts, stops), roots = values.ranges.T, trees.starts[:-1]
    splits = np.flatnonzero(trees.column >= 0)
    left = np.repeat(roots, np.diff(trees.starts))[splits] + trees.left[splits]
    state.require(
        (starts < stops).all()
        and np.array_equal(np.append(starts[roots], len(values.classes)), [0, *stops[roots]])
        and np.array_equal(starts[splits], starts[left])
        and np.array_equal(stops[left], starts[left + 1])
        and np.array_equal(stops[left + 1], stops[splits]),
        "the ranges in entry_ranges do not partition the entries",
    )
    state.require(
        _is_in_range(values.classes, 0, values.n_classes - 1),
        "a leaf lists a class that does not exist",
    )
    state.require(
        _is_in_range(values.weights, 0, _MAX_FLOAT) and trees.mass.all(),
        "a leaf's class weight or weight sum (mass) is out of range",
    )
    state.require(_is_in_range(values.smoothing, 0, _MAX_FLOAT), "smoothing is out of range")


def _check_structure(trees: TreeArrays, state: State) -> None:
    """Require each non-root node to have exactly one parent, earlier in the same tree."""
    state.require(
        _is_valid_offsets(trees.starts, trees.n_nodes) and np.diff(trees.starts).all(),
        "the tree offsets in starts do not partition the nodes",
    )
    sizes = np.diff(trees.starts)
    splits = np.flatnonzero(trees.column >= 0)
    tree = np.repeat(np.arange(trees.n_trees), sizes)[splits]
    left = trees.starts[tree] + trees.left[splits]
    state.require(
        ((splits < left) & (left + 1 < trees.starts[tree + 1])).all(),
        "a child index is out of range",
    )
    is_reached = np.zeros(trees.n_nodes, np.bool_)
    is_reached[left] = is_reached[left + 1] = is_reached[trees.starts[:-1]] = True
    state.require(
        2 * len(splits) + trees.n_trees == trees.n_nodes and is_reached.all(),
        "a node has no parent, or two",
    )


def _check_splits(trees: TreeArrays, state: State, schema: Schema) -> None:
    state.require(
        _is_in_range(trees.column, -1, len(schema.columns) - 1),
        "a node splits on a column that does not exist",
    )
    state.require(not np.isnan(trees.threshold).any(), "a threshold is NaN")
    state.require(
        _is_valid_offsets(trees.category_starts, len(trees.categories)),
        "the offsets in category_starts do not partition the categories",
    )
    set_sizes = np.diff(trees.category_starts)
    categorical_nodes = np.flatnonzero(set_sizes)
    owner = np.repeat(categorical_nodes, set_sizes[categorical_nodes])
    # The trailing 0 is for leaves, whose column index is -1.
    n_categories = np.array([len(column.categories) for column in schema.columns] + [0])
    state.require(
        ((trees.categories >= 0) & (trees.categories < n_categories[trees.column[owner]])).all(),
        "a node lists a category that does not exist",
    )
    state.require(
        ((np.diff(trees.categories) > 0) | (np.diff(owner) > 0)).all(),
        "a node's categories are out of order",
    )


def _is_in_range(values: AnyArray, minimum: float, maximum: float) -> bool:
    return values.size == 0 or bool(minimum <= values.min() and values.max() <= maximum)


def _is_valid_offsets(starts: Indices, total: int) -> bool:
    return bool(starts[0] == 0 and starts[-1] == total and (starts[:-1] <= starts[1:]).all())
