"""Creates the `Node`s that a Splitter searches, for a plugin that implements a tree grower.

A tree has one list of rows, and each node is a contiguous range of it.
"""

import mmap
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from kodachi.arrays import AnyArray, Booleans, Codes, Floats
from kodachi.compiling import call_address, inline, kernel, slice_unchecked, to_int64
from kodachi.data import Dataset
from kodachi.errors import LimitError, PluginError
from kodachi.limits import MAX_TREE_ROWS
from kodachi.protocols import Criterion, Node
from kodachi.runtime import Context
from kodachi.trees.column_search import CONSTANT_RANGE, SplitWorkspace, choose_strategy_limits
from kodachi.trees.criterion_kernels import (
    BUCKET_EXTRA_CELLS,
    MIN_BUCKET_CELLS,
    ROW_RECORD,
    NodeStatistics,
    compile_criterion,
    has_incremental_sweep,
)
from kodachi.trees.impurity_decorator import write_class_fractions
from kodachi.trees.radix_sort import RADIX_COUNTER_COUNT, UInt32Array
from kodachi.trees.sparse_values import SparseValues, build_sparse_values
from kodachi.trees.split_search import splitmix64
from kodachi.trees.tree_arrays import LEAF

# `try_threshold` uses one bucket each for missing values, the left child and the right child.
_MIN_BUCKETS = 3
_MAX_DENSE_CLASSES = 8
_MIN_MAPPED_BYTES = 2**21


def allocate_scratch(length: int, dtype: DTypeLike) -> AnyArray:
    """Return an uninitialized array that occupies only the pages in use, and only until deleted.

    A large `np.empty` gets huge pages, and `malloc` retains it in the arena of each thread.

    Args:
        length: The number of elements.
        dtype: The element type.

    Examples:
        >>> from kodachi.trees import allocate_scratch
        >>> allocate_scratch(10**7, np.uint32).shape
        (10000000,)
    """
    n_bytes = length * np.dtype(dtype).itemsize
    if n_bytes < _MIN_MAPPED_BYTES:
        return np.empty(length, dtype)
    return np.frombuffer(mmap.mmap(-1, n_bytes, access=mmap.ACCESS_COPY), dtype)


class _Buffers(NamedTuple):
    statistics: NodeStatistics
    workspace: SplitWorkspace
    seed: int
    is_category: Booleans
    goes_left: Booleans
    scratch: Floats
    moved_records: AnyArray


type NodeBuffers = _Buffers
"""One thread's opaque buffers, from `NodeFactory.allocate_buffers`."""


class NodeFactory:
    """The row list and compiled criterion of one tree, shared by the threads that grow it.

    Args:
        data: The training set. Rows with a sample weight of 0 are excluded.
        criterion: The split criterion.
        context: The seed and cancellation flag.
        min_samples_leaf: The minimum row count of a child.
        category_penalty: A categorical split's gain is reduced by this multiple of its expected
            gain on noise.

    Raises:
        LimitError: If `data` has more than `MAX_TREE_ROWS` rows.

    Examples:
        >>> from kodachi.data import Column, Features, Target
        >>> from kodachi.trees import NodeFactory
        >>> from kodachi_impurity import mse
        >>> values = np.array([1.0, 2.0, 3.0])
        >>> data = kd.Dataset(Features([Column("x")], [values]), Target("y"), values)
        >>> NodeFactory(data, mse.criterion(data), kd.Context(), 1, 0.0).rows.tolist()
        [0, 1, 2]
    """

    def __init__(
        self,
        data: Dataset,
        criterion: Criterion,
        context: Context,
        min_samples_leaf: int,
        category_penalty: float,
    ) -> None:
        self._data, self._context = data, context
        self._width, self._category_penalty = criterion.width, category_penalty
        self._is_sparse = (
            criterion.value is write_class_fractions and criterion.width > _MAX_DENSE_CLASSES
        )
        self._statistics = _build_root_statistics(data, criterion, min_samples_leaf)
        self._limits = choose_strategy_limits(
            criterion.width, has_incremental_sweep(criterion), data.n_rows * data.features.n_columns
        )
        self._kernels = compile_criterion(criterion, self._is_sparse)
        self._min_impurity = _call_min_impurity(self._kernels.min_impurity, self._statistics)

    @property
    def rows(self) -> UInt32Array:
        """The tree's row indices, which `partition_node` reorders in place."""
        return self._statistics.rows

    def allocate_buffers(self, n_rows: int, n_scratch: int) -> NodeBuffers:
        """Return the buffers with which one thread grows a subtree.

        Args:
            n_rows: The row count of the subtree's root.
            n_scratch: The length of `Node.scratch`.
        """
        features, stride = self._data.features, self._width + BUCKET_EXTRA_CELLS
        is_category, max_categories = features.shared(NodeFactory, self._describe_categories)
        n_buckets = max(MIN_BUCKET_CELLS // stride, min(max_categories, n_rows) + 1, _MIN_BUCKETS)
        keys = allocate_scratch(2 * max(n_rows, _MIN_BUCKETS), np.uint64).reshape(2, -1)
        workspace = SplitWorkspace(
            table=features.table,
            kernels=self._kernels,
            limits=self._limits,
            min_impurity=self._min_impurity,
            category_penalty=self._category_penalty,
            stop_flag=self._context.stop_flag,
            assigned_split=np.empty(3),
            constant_range=np.zeros(features.n_columns, CONSTANT_RANGE),
            ranks=allocate_scratch(2 * n_rows, np.uint32),
            open_ranks=allocate_scratch(n_rows + 1, np.uint32),
            open_positions=allocate_scratch(n_rows + 1, np.uint32),
            values=allocate_scratch(n_rows, np.float64),
            keys=keys[0],
            scratch_keys=keys[1],
            counters=np.empty(RADIX_COUNTER_COUNT, np.uint32),
            nonempty=np.empty(n_buckets, np.uint32),
            bucket_floats=np.empty(n_buckets),
            bucket_integers=np.empty(n_buckets, np.uint32),
        )
        return _Buffers(
            statistics=self._statistics._replace(buckets=np.empty((n_buckets + 1) * stride)),
            workspace=workspace,
            seed=self._context.seed % 2**63,
            is_category=is_category,
            goes_left=np.empty(n_rows, np.bool_),
            scratch=np.zeros(n_scratch),
            moved_records=keys.reshape(-1).view(ROW_RECORD),  # keys are dead after split search
        )

    def compute_node_values(
        self, left: Codes, starts: UInt32Array, stops: UInt32Array
    ) -> tuple[Floats, Floats | SparseValues]:
        """Return the `mass` and `value` arrays of the grown tree, as in `Trees`.

        Args:
            left: Per node, the left child's index, or 0 in a leaf.
            starts: Per node, the start of its range in `rows`.
            stops: Per node, the end of that range, exclusive.
        """
        n_outputs = self._data.target.n_outputs
        if self._is_sparse:
            return build_sparse_values(self._statistics.records, left, (starts, stops), n_outputs)
        weight_sums = np.zeros(len(left))
        values = np.zeros((len(left), max(self._width, n_outputs)))
        _call_write_values(
            self._kernels.write_values,
            self._statistics,
            left,
            (starts, stops),
            values,
            weight_sums,
            n_outputs,
        )
        return weight_sums, values[:, :n_outputs]

    def _describe_categories(self) -> tuple[Booleans, int]:
        columns = self._data.features.columns
        max_categories = max((len(column.categories) for column in columns), default=0)
        return np.array([column.is_category for column in columns], np.bool_), max_categories


def _build_root_statistics(
    data: Dataset, criterion: Criterion, min_samples_leaf: int
) -> NodeStatistics:
    if data.n_rows > MAX_TREE_ROWS:
        raise LimitError(f"A tree takes up to {MAX_TREE_ROWS:,} rows; got {data.n_rows:,}.")
    n_rows = int(np.count_nonzero(data.mass))
    rows, records = (
        allocate_scratch(n_rows + 1, np.uint32),
        allocate_scratch(n_rows + 1, ROW_RECORD),
    )
    _copy_weighted_rows(data.mass, data.y, rows, records)
    auxiliary = np.empty((data.n_rows, len(criterion.auxiliary)))
    for index, name in enumerate(criterion.auxiliary):
        if data.auxiliary is None:
            raise PluginError(f"The impurity reads {name!r}. List it in `auxiliary_columns` too.")
        auxiliary[:, index] = data.auxiliary.get_stored_column(data.auxiliary.index(name))
    parameters = np.array(criterion.parameters, np.float64, ndmin=1)
    return NodeStatistics(
        records[:-1], rows[:-1], auxiliary, parameters, np.empty(0), min_samples_leaf, 0.0, 0.0
    )


@kernel(allocates=False)
def _copy_weighted_rows(weights: Floats, y: AnyArray, rows: UInt32Array, records: AnyArray) -> None:
    """Copy the rows of positive weight. The outputs have one extra element, to avoid a branch."""
    count = np.uint64(0)
    for row in range(len(weights)):
        rows[count], records[count].weight, records[count].target = row, weights[row], y[row]
        count += np.uint64(weights[row] > 0.0)


@kernel(allocates=False)
def _call_min_impurity(address: int, statistics: NodeStatistics) -> float:
    return np.float64(call_address(address, (statistics,), 0.0))


@kernel(allocates=False)
def _call_write_values(
    address: int,
    statistics: NodeStatistics,
    left: Codes,
    row_ranges: tuple[UInt32Array, UInt32Array],
    values: Floats,
    weight_sums: Floats,
    n_outputs: int,
) -> None:
    call_address(address, (statistics, left, row_ranges, values, weight_sums, n_outputs), 0)


@inline
def has_constant_target(buffers: NodeBuffers, start: int, stop: int) -> bool:
    """Return whether all rows in a range have the same target. For compiled code.

    Args:
        buffers: The thread's buffers.
        start: The start of the range in `NodeFactory.rows`.
        stop: The end of the range, exclusive.

    Examples:
        >>> from kodachi.trees import has_constant_target
        >>> def can_split(buffers, start, stop):
        ...     return stop - start >= 2 and not has_constant_target(buffers, start, stop)
    """
    records, position = buffers.statistics.records, start + 1
    while position < stop and records[position].target == records[start].target:
        position += 1
    return position >= stop


@inline
def create_node(buffers: NodeBuffers, start: int, stop: int) -> Node:
    """Return the node of a row range, valid until the next call. For compiled code.

    Args:
        buffers: The thread's buffers.
        start: The start of the range in `NodeFactory.rows`.
        stop: The end of the range, exclusive.

    Examples:
        >>> from kodachi.trees import create_node
        >>> def count_rows(buffers, start, stop):
        ...     return len(create_node(buffers, start, stop).rows)
    """
    tree = buffers.statistics
    rows = slice_unchecked(tree.rows, start, stop - start)
    arrays = (
        slice_unchecked(tree.records, start, len(rows)),
        rows,
        tree.auxiliary,
        tree.parameters,
        tree.buckets,
    )
    statistics = NodeStatistics(*arrays, tree.min_samples_leaf, 0.0, 0.0)
    center, cost = call_address(buffers.workspace.kernels.sum_node, (statistics,), (0.0, 0.0))
    statistics = NodeStatistics(*arrays, tree.min_samples_leaf, center, cost)
    buffers.workspace.assigned_split[0] = LEAF
    seed = to_int64(splitmix64(to_int64(splitmix64(buffers.seed, start)), stop))
    goes_left = slice_unchecked(buffers.goes_left, 0, len(rows))
    return Node(
        rows,
        start,
        seed,
        buffers.is_category,
        buffers.scratch,
        goes_left,
        statistics,
        buffers.workspace,
    )


@inline
def partition_node(buffers: NodeBuffers, node: Node, n_left: int) -> None:
    """Stably partition a node's rows by `node.goes_left`, without branches. For compiled code.

    Args:
        buffers: The thread's buffers.
        node: The node, after `assign_children`.
        n_left: The row count of the left child.

    Examples:
        >>> from kodachi.trees import assign_children, partition_node
        >>> def apply_split(buffers, node, split):
        ...     assign_children(node, split)
        ...     partition_node(buffers, node, node.goes_left.sum())
    """
    rows, records = node.rows, node.statistics.records
    moved_rows, moved_records = buffers.workspace.ranks, buffers.moved_records
    next_left, next_right = np.uint64(0), np.uint64(n_left)
    for position in range(len(rows)):
        is_left = np.uint64(node.goes_left[position])
        destination = next_right + (next_left - next_right) * is_left
        moved_rows[destination], moved_records[destination] = rows[position], records[position]
        next_left += is_left
        next_right += np.uint64(1) - is_left
    for position in range(len(rows)):
        rows[position] = moved_rows[position]
    for position in range(len(rows)):
        records[position] = moved_records[position]
