"""A k-d tree with median splits, searched by branch and bound on its bounding boxes.

The tree is implicit. Node 1 is the root, node `n` has the children `2n` and `2n + 1`, and the nodes
from `n_leaves` up are leaves. Rows fill the leaves from the left, so the last ones may be empty.
Only numeric columns are split. Categories only add distance, so the lower bounds stay valid.
"""

from typing import NamedTuple, Self

import attrs
import numpy as np

from kodachi.arrays import Bytes, Floats, Indices
from kodachi.compiling import inline, kernel
from kodachi.runtime import Context
from kodachi_knn.distance import Points, compute_categorical_term, compute_numeric_term
from kodachi_knn.simd import allocate_aligned, make_threshold_mask, pop_lowest_bit
from kodachi_knn.top_k import NeighborHeaps, push_neighbor, sort_heaps

_LEAF_SIZE = 32
_SAMPLE_ROWS = 32
_ROWS_PER_TASK = 2**14
_QUERIES_PER_TASK = 512
_MAX_OPERATIONS_PER_TASK = 2**32
_NEIGHBORS_PER_SORT_TASK = 2**15
_MAX_DEPTH = 64

_mask_leaf_rows = make_threshold_mask(_LEAF_SIZE)


class _TreeArrays(NamedTuple):
    rows: Indices
    """The training row indices, in leaf order."""
    leaf_values: Floats
    """The numeric coordinates, with shape (n_nonempty_leaves, n_columns, _LEAF_SIZE)."""
    boxes: Floats
    """The bounding boxes as (minimum, maximum), with shape (n_nodes, n_columns, 2)."""
    split_columns: Indices
    thresholds: Floats
    """With `split_columns`, the split of each internal node. Its length is `n_leaves`."""


@attrs.frozen(eq=False)
class KDTreeIndex:
    train: Points
    nodes: _TreeArrays

    @classmethod
    def build(cls, train: Points, rows: Indices, context: Context) -> Self:
        """Return the index of `rows`, which it reorders in place."""
        n_nonempty_leaves, n_columns = -(-len(rows) // _LEAF_SIZE), train.numeric.shape[1]
        n_leaves = 1 << (n_nonempty_leaves - 1).bit_length()
        nodes = _TreeArrays(
            rows,
            allocate_aligned((n_nonempty_leaves, n_columns, _LEAF_SIZE), np.float64),
            np.empty((2 * n_leaves, n_columns, 2)),
            np.zeros(n_leaves, np.int64),
            np.full(n_leaves, np.inf),
        )
        keys = np.empty(len(rows))
        n_tasks = max(1, n_leaves * _LEAF_SIZE // _ROWS_PER_TASK)

        def split_subtree(node: int, n_levels: int = 1) -> None:
            _split_nodes(train.numeric, nodes, keys, node, n_levels)

        def build_subtree(node: int) -> None:
            n_levels = (n_leaves // n_tasks).bit_length()
            split_subtree(node, n_levels - 1)
            _compute_bounding_boxes(train.numeric, nodes, node, n_levels)

        for level in range(n_tasks.bit_length() - 1):
            context.map(split_subtree, range(1 << level, 2 << level))
        context.map(build_subtree, range(n_tasks, 2 * n_tasks))
        _compute_bounding_boxes(train.numeric, nodes, 1, n_tasks.bit_length() - 1)
        return cls(train, nodes)

    def search(self, queries: Points, k: int, context: Context) -> NeighborHeaps:
        heaps = NeighborHeaps.allocate(queries.n_rows, k)
        query_leaves = np.empty(queries.n_rows, np.int64)
        _find_leaves(queries.numeric, self.nodes, query_leaves)
        order = query_leaves.argsort()  # for cache locality between consecutive queries

        def search_block(start: int, stop: int) -> None:
            scratch = np.empty(_LEAF_SIZE), np.empty(_MAX_DEPTH, np.int64), np.empty(_MAX_DEPTH)
            query_indices = order[start:stop]
            _search_tree(
                self.train, self.nodes, queries, query_indices, scratch, heaps, context.stop_flag
            )

        operations_per_query = len(self.nodes.rows) * max(1, self.train.n_columns)
        block_size = min(
            _QUERIES_PER_TASK, max(1, _MAX_OPERATIONS_PER_TASK // operations_per_query)
        )
        context.map_blocks(search_block, queries.n_rows, block_size)
        context.map_blocks(
            lambda start, stop: sort_heaps(heaps.slice_queries(start, stop)),
            queries.n_rows,
            max(1, _NEIGHBORS_PER_SORT_TASK // k),
        )
        return heaps


@kernel(allocates=False)
def _split_nodes(
    numeric: Floats, nodes: _TreeArrays, keys: Floats, root: int, n_levels: int
) -> None:
    """Partition the rows of each node in the top `n_levels` levels of the subtree at `root`."""
    for level in range(n_levels):
        first_node, capacity = 1, len(nodes.thresholds) * _LEAF_SIZE
        while 2 * first_node <= root << level:
            first_node, capacity = 2 * first_node, capacity // 2
        for node in range(root << level, (root + 1) << level):
            start = (node - first_node) * capacity
            rows, node_keys = nodes.rows[start : start + capacity], keys[start : start + capacity]
            if len(rows) > capacity // 2:
                column = _find_widest_column(numeric, rows)
                for index in range(len(rows)):
                    node_keys[index] = numeric[np.uint64(rows[index]), np.uint64(column)]
                _select_nth(node_keys, rows, capacity // 2)
                nodes.split_columns[node], nodes.thresholds[node] = column, node_keys[capacity // 2]


@inline
def _find_widest_column(numeric: Floats, rows: Indices) -> int:
    widest_column, max_spread, step = 0, 0.0, max(1, len(rows) // _SAMPLE_ROWS)
    for column in range(numeric.shape[1]):
        low, high = np.inf, -np.inf
        for index in range(0, len(rows), step):
            value = numeric[np.uint64(rows[np.uint64(index)]), column]
            low, high = min(low, value), max(high, value)
        if high - low > max_spread:
            widest_column, max_spread = column, high - low
    return widest_column


@inline
def _select_nth(keys: Floats, rows: Indices, rank: int) -> None:
    """Quickselect: reorder so that `keys[:rank] <= keys[rank] <= keys[rank + 1:]`."""
    start, stop, random_state = 0, len(keys), len(keys)
    while stop - start > 1:
        # Median of three at an offset from an LCG, because sorted and periodic columns are common.
        random_state = (random_state * 1_103_515_245 + 12_345) & 0x7FFFFFFF
        third = (stop - start) // 3
        index = start + (random_state * max(third, 1) >> 31)
        first, second, last = keys[index], keys[index + third], keys[index + 2 * third]
        pivot = max(min(first, second), min(max(first, second), last))
        middle = _partition_keys(keys, rows, start, stop, pivot)
        if rank < middle:
            stop = middle
        elif middle > start:
            start = middle
        else:  # the pivot is the minimum, so split off the keys equal to it
            start = _partition_keys(keys, rows, start, stop, np.nextafter(pivot, np.inf))
            if rank < start:
                return


@inline
def _partition_keys(keys: Floats, rows: Indices, start: int, stop: int, pivot: float) -> int:
    """Move the keys below `pivot` to the front (branchless Lomuto), and return their end index."""
    boundary = np.uint64(start)
    for index in range(np.uint64(start), np.uint64(stop)):
        key, row = keys[index], rows[index]
        keys[index], rows[index] = keys[boundary], rows[boundary]
        keys[boundary], rows[boundary] = key, row
        boundary += np.uint64(key < pivot)
    return int(np.int64(boundary))


@kernel(allocates=False)
def _compute_bounding_boxes(numeric: Floats, nodes: _TreeArrays, root: int, n_levels: int) -> None:
    """Fill the boxes and leaf values of the top `n_levels` levels at `root`, bottom-up."""
    n_leaves, boxes = len(nodes.thresholds), nodes.boxes
    for level in range(n_levels - 1, -1, -1):
        for node in range(root << level, (root + 1) << level):
            leaf = node - n_leaves
            for column in range(numeric.shape[1]):
                low, high = np.inf, -np.inf
                if leaf < 0:
                    low = min(boxes[2 * node, column, 0], boxes[2 * node + 1, column, 0])
                    high = max(boxes[2 * node, column, 1], boxes[2 * node + 1, column, 1])
                else:
                    for lane in range(min(_LEAF_SIZE, len(nodes.rows) - leaf * _LEAF_SIZE)):
                        value = numeric[nodes.rows[leaf * _LEAF_SIZE + lane], column]
                        nodes.leaf_values[leaf, column, lane] = value
                        low, high = min(low, value), max(high, value)
                boxes[node, column, 0], boxes[node, column, 1] = low, high


@kernel(allocates=False)
def _find_leaves(numeric: Floats, nodes: _TreeArrays, query_leaves: Indices) -> None:
    for query in range(len(query_leaves)):
        node = 1
        while node < len(nodes.thresholds):
            node = 2 * node + (numeric[query, nodes.split_columns[node]] > nodes.thresholds[node])
        query_leaves[query] = node


@kernel(allocates=False)
def _search_tree(
    train: Points,
    nodes: _TreeArrays,
    queries: Points,
    query_indices: Indices,
    scratch: tuple[Floats, Indices, Floats],
    heaps: NeighborHeaps,
    stop_flag: Bytes,
) -> None:
    """Search depth-first, nearer child first. A box at exactly the k-th distance may win a tie."""
    leaf_distances, node_stack, bound_stack = scratch
    n_leaves = len(nodes.thresholds)
    for query in query_indices:
        if stop_flag[0]:
            return
        point, heap_distances = queries.numeric[query], heaps.distances[query]
        node_stack[0], bound_stack[0], stack_size = 1, 0.0, 1
        while stack_size:
            stack_size -= 1
            node, bound = node_stack[stack_size], bound_stack[stack_size]
            while node < n_leaves and bound <= heap_distances[0]:
                left, right = _compute_child_bounds(point, nodes.boxes, node, train.is_manhattan)
                node, bound = 2 * node + (right < left), min(left, right)
                node_stack[stack_size], bound_stack[stack_size] = node ^ 1, max(left, right)
                stack_size += max(left, right) <= heap_distances[0]
            if bound <= heap_distances[0] and node - n_leaves < len(nodes.leaf_values):
                _search_leaf(train, nodes, node - n_leaves, queries, query, leaf_distances, heaps)


@inline
def _compute_child_bounds(
    point: Floats, boxes: Floats, node: int, is_manhattan: bool
) -> tuple[float, float]:
    """Return lower bounds on the reduced distance from `point` to both children.

    Rounding is monotonic, so a sum in column order never exceeds the distance to a row in the box.
    """
    left_box, right_box = (boxes[np.uint64(2 * node)], boxes[np.uint64(2 * node + 1)])
    left = right = 0.0
    for column in range(len(point)):
        left += compute_numeric_term(
            _clip_difference(point[column], left_box[column]), is_manhattan
        )
        right += compute_numeric_term(
            _clip_difference(point[column], right_box[column]), is_manhattan
        )
    return left, right


@inline
def _clip_difference(value: float, interval: Floats) -> float:
    """Return the distance from `value` to `interval`, which is 0 inside it."""
    below, above = interval[0] - value, value - interval[1]
    distance = below if below > above else above
    return float(distance if distance > 0 else 0.0)


@inline
def _search_leaf(
    train: Points,
    nodes: _TreeArrays,
    leaf: int,
    queries: Points,
    query: int,
    leaf_distances: Floats,
    heaps: NeighborHeaps,
) -> None:
    for lane in range(_LEAF_SIZE):
        leaf_distances[lane] = 0.0
    for column in range(train.numeric.shape[1]):
        value, values = queries.numeric[query, column], nodes.leaf_values[leaf, column]
        for lane in range(_LEAF_SIZE):
            leaf_distances[lane] += compute_numeric_term(value - values[lane], train.is_manhattan)
    rows = nodes.rows[leaf * _LEAF_SIZE :]
    mask = _mask_leaf_rows(leaf_distances, heaps.distances[query, 0])
    while mask:
        lane, mask = pop_lowest_bit(mask)
        if lane < len(rows):
            row = rows[lane]
            push_neighbor(
                heaps,
                query,
                leaf_distances[lane] + compute_categorical_term(queries, query, train, row),
                row,
            )
