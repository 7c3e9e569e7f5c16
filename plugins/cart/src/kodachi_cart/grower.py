"""The CART tree grower: finds each node's split with a Search and partitions its rows.

A node is a range of the tree's row list, and a *split ID* is an index in a table of equal length.
A subtree uses only IDs inside its range: its root takes the index at which it partitions the rows,
and the others are consecutive, which keeps most of the table's pages untouched. Threads therefore
write disjoint subtrees to one table, and the result is deterministic for any thread count.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from kodachi.arrays import AnyArray, Bytes, Indices
from kodachi.compiling import (
    compile_function,
    inline,
    to_int64,
)
from kodachi.data import Dataset
from kodachi.errors import PluginError
from kodachi.protocols import Criterion, Node, Search, Split
from kodachi.runtime import Context
from kodachi.trees import (
    LEAF,
    NodeBuffers,
    NodeFactory,
    RowIndices,
    Trees,
    allocate_scratch,
    assign_children,
    create_node,
    has_constant_target,
    partition_node,
)
from kodachi_cart.pruning import NO_SPLIT_ID, SPLIT_RECORD, build_pruned_tree

_MIN_PARALLEL_CELLS = 2**14
_SUBTREES_PER_THREAD = 8


class StoppingCriteria(NamedTuple):
    """Stopping criteria. Sizes are row counts, and gains are multiplied by the weight sum."""

    max_depth: int
    min_samples_split: int
    min_samples_leaf: int
    min_gain: float
    max_leaf_nodes: int
    """0 for no limit. Otherwise the tree grows best-first."""
    ccp_alpha: float
    """If positive, subtrees that gain at most this much per added leaf are pruned."""
    category_penalty: float = 0.0
    """A categorical split's gain is reduced by this multiple of its expected gain on noise."""


class _RowRange(NamedTuple):
    start: int
    stop: int
    depth: int


class _SubtreeTask(NamedTuple):
    """The inputs and buffers with which one thread grows a subtree."""

    buffers: NodeBuffers
    splits: AnyArray
    stopping: StoppingCriteria
    columns: Indices
    stop_flag: Bytes
    frontier: RowIndices


def grow_tree(
    data: Dataset,
    criterion: Criterion,
    search: Search,
    stopping: StoppingCriteria,
    context: Context,
) -> Trees:
    """Grow and prune one tree."""
    if criterion.gain is None and stopping.min_gain == 0:
        # A concave impurity has negative gain only through rounding, and zero gain is allowed.
        stopping = stopping._replace(min_gain=-np.inf)
    factory = NodeFactory(
        data, criterion, context, stopping.min_samples_leaf, stopping.category_penalty
    )
    grow_subtree = _compile_subtree_kernel(
        *(
            compile_function(function, inline=True)
            for function in (search.find, search.follow or _ignore_split)
        )
    )
    splits = allocate_scratch(len(factory.rows), SPLIT_RECORD)
    root = _TreeGrower(data, factory, search, grow_subtree, stopping, context, splits).grow_root()
    context.raise_if_cancelled()
    return build_pruned_tree(data, factory, splits, root, stopping.ccp_alpha)


@attrs.frozen
class _TreeGrower:
    data: Dataset
    factory: NodeFactory
    search: Search
    grow_subtree: Callable[[Any, _SubtreeTask, _RowRange], int]
    stopping: StoppingCriteria
    context: Context
    splits: AnyArray

    def grow_root(self) -> int:
        """Return the root's split ID. Large nodes are split singly to create parallel subtrees."""
        n_rows, threads = len(self.factory.rows), self.context.threads
        root_range = _RowRange(0, n_rows, 0)
        min_rows = _MIN_PARALLEL_CELLS // max(self.data.features.n_columns, 1)
        if threads == 1 or self.stopping.max_leaf_nodes or n_rows <= min_rows:
            return self._grow_range(root_range, self.stopping.max_depth)
        max_subtree_rows = max(n_rows // (threads * _SUBTREES_PER_THREAD), min_rows)
        return self._grow_in_parallel(root_range, max_subtree_rows)

    def _grow_in_parallel(self, root_range: _RowRange, max_subtree_rows: int) -> int:
        max_depth = self.stopping.max_depth
        split_ids: dict[_RowRange, int] = {}
        parents: dict[int, tuple[_RowRange, _RowRange]] = {}
        frontier = [root_range]

        def expand_range(row_range: _RowRange) -> None:
            is_large = row_range.stop - row_range.start > max_subtree_rows
            split_ids[row_range] = self._grow_range(
                row_range, min(row_range.depth + 1, max_depth) if is_large else max_depth
            )

        while frontier:
            frontier.sort(key=lambda row_range: row_range.start - row_range.stop)
            batch = [
                row_range
                for row_range in frontier
                if row_range.stop - row_range.start > max_subtree_rows
            ]
            batch, frontier = batch or frontier, frontier[len(batch) :] if batch else []
            self.context.map(expand_range, batch)
            for start, stop, depth in batch:
                split_id = split_ids[_RowRange(start, stop, depth)]
                if split_id != NO_SPLIT_ID and stop - start > max_subtree_rows:
                    parents[split_id] = (
                        _RowRange(start, split_id, depth + 1),
                        _RowRange(split_id, stop, depth + 1),
                    )
                    frontier += parents[split_id]
        for split_id, children in parents.items():
            self.splits[split_id]["left"], self.splits[split_id]["right"] = map(
                split_ids.get, children
            )
        return split_ids[root_range]

    def _grow_range(self, row_range: _RowRange, max_depth: int) -> int:
        task = self._create_task(
            row_range.stop - row_range.start, self.stopping._replace(max_depth=max_depth)
        )
        return int(self.grow_subtree(self.search.state, task, row_range))

    def _create_task(self, n_rows: int, stopping: StoppingCriteria) -> _SubtreeTask:
        return _SubtreeTask(
            buffers=self.factory.allocate_buffers(n_rows, self.search.scratch),
            splits=self.splits,
            stopping=stopping,
            columns=np.arange(self.data.features.n_columns),
            stop_flag=self.context.stop_flag,
            frontier=allocate_scratch(n_rows, np.uint32),
        )


@inline
def _ignore_split(state: object, node: Node, split: Split) -> None:
    pass


@functools.cache
def _compile_subtree_kernel(
    find: Any, follow: Any
) -> Callable[[Any, _SubtreeTask, _RowRange], int]:
    def grow_subtree(state: Any, task: _SubtreeTask, root_range: _RowRange) -> int:
        """Return the ID of the subtree's first split, or `NO_SPLIT_ID`.

        A node is searched and partitioned on creation. Its split becomes final, and its children
        are searched, when it is popped from the frontier.
        """
        splits, stopping = task.splits, task.stopping
        start, stop, depth = root_range
        root = parent = NO_SPLIT_ID
        frontier_size, n_leaves, next_id = 0, 1, start + 1
        while not task.stop_flag[0]:
            for side in range(1 if parent == NO_SPLIT_ID else 2):
                if parent != NO_SPLIT_ID:
                    start = to_int64(splits[parent].middle if side else splits[parent].start)
                    stop = to_int64(splits[parent].stop if side else splits[parent].middle)
                    depth = splits[parent].depth + 1
                if not _can_split(task.buffers, start, stop, depth, stopping):
                    continue
                node = create_node(task.buffers, start, stop)
                split = find(state, node, task.columns)
                if split.column < 0 or split.gain < stopping.min_gain:
                    continue
                next_id += next_id == root
                split_id = _record_split(task, node, split, depth, parent, side, next_id)
                next_id += parent != NO_SPLIT_ID
                follow(state, node, split)
                partition_node(task.buffers, node, splits[split_id].middle - start)
                _push_frontier(
                    task.frontier, frontier_size, split_id, splits, stopping.max_leaf_nodes > 0
                )
                frontier_size += 1
                root = root or split_id
            if frontier_size == 0:
                break
            frontier_size -= 1
            parent = _pop_frontier(
                task.frontier, frontier_size, splits, stopping.max_leaf_nodes > 0
            )
            n_leaves += 1
            if n_leaves == stopping.max_leaf_nodes:
                break
        for index in range(frontier_size):
            splits[task.frontier[index]].column = LEAF
        return root

    return compile_function(grow_subtree, allocates=False)


@inline
def _can_split(
    buffers: NodeBuffers, start: int, stop: int, depth: int, stopping: StoppingCriteria
) -> bool:
    if depth >= stopping.max_depth or stop - start < max(
        stopping.min_samples_split, 2 * stopping.min_samples_leaf
    ):
        return False
    return not has_constant_target(buffers, start, stop)


@inline
def _record_split(
    task: _SubtreeTask, node: Node, split: Split, depth: int, parent: int, side: int, next_id: int
) -> int:
    """Validate `split`, write it to the split table, and return its ID."""
    if split.column >= len(task.columns):
        raise PluginError(
            "The splitter returned a Split.column that is not less than the column count. "
            "Return NO_SPLIT, or a split on one of the columns passed to find."
        )
    missing = assign_children(node, split)
    n_left = 0
    for position in range(len(node.rows)):
        n_left += node.goes_left[position]
    if min(n_left, len(node.rows) - n_left) < task.stopping.min_samples_leaf:
        raise PluginError(
            "The splitter returned a split with fewer than min_samples_leaf rows in a child. "
            "Return NO_SPLIT, or the result of try_threshold or try_all_cuts for this node."
        )
    split_id = node.start + n_left if parent == NO_SPLIT_ID else next_id
    entry = task.splits[split_id]
    entry.gain, entry.column, entry.threshold = split.gain, split.column, split.threshold
    entry.missing, entry.depth = missing, depth
    entry.start, entry.middle, entry.stop = (
        node.start,
        node.start + n_left,
        node.start + len(node.rows),
    )
    entry.left = entry.right = NO_SPLIT_ID
    if side:
        task.splits[parent].right = split_id
    elif parent != NO_SPLIT_ID:
        task.splits[parent].left = split_id
    return split_id


@inline
def _push_frontier(
    frontier: RowIndices, count: int, split_id: int, splits: AnyArray, best_first: bool
) -> None:
    """Push onto a stack or, if `best_first`, onto a binary max-heap of gains."""
    while best_first and count and splits[frontier[(count - 1) // 2]].gain < splits[split_id].gain:
        frontier[count] = frontier[(count - 1) // 2]
        count = (count - 1) // 2
    frontier[count] = split_id


@inline
def _pop_frontier(
    frontier: RowIndices, n_remaining: int, splits: AnyArray, best_first: bool
) -> int:
    last = frontier[n_remaining]
    if not best_first:
        return to_int64(last)
    first, hole = frontier[0], 0
    while 2 * hole + 1 < n_remaining:
        left_child, right_child = 2 * hole + 1, min(2 * hole + 2, n_remaining - 1)
        child = (
            right_child
            if splits[frontier[right_child]].gain > splits[frontier[left_child]].gain
            else left_child
        )
        if splits[frontier[child]].gain <= splits[last].gain:
            break
        frontier[hole], hole = frontier[child], child
    frontier[hole] = last
    return to_int64(first)
