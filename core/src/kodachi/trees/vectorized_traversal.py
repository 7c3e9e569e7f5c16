"""SIMD prediction that evaluates every split on every row, for many small trees.

Row state and tested values are single bytes, so one instruction processes dozens of rows.

Each row has a *label* for its node in the current tree, 0 at the root. Split `n` is a *step*: among
the rows with its node's label, it assigns label `n + 1` to those that go opposite to missing
values. After the last step, each label identifies a leaf.

A step tests a *plane* of one byte per row. For a numeric column, the byte is the count of
thresholds below the value, and many thresholds need several planes. For a categorical column, it
has one bit for each of the column's next eight steps, and is then reloaded from a lookup table.
"""

from typing import NamedTuple

import numpy as np

from kodachi.arrays import AnyArray, Booleans, Bytes, Codes, Floats, Indices
from kodachi.compiling import allocate_stack_array, inline, kernel
from kodachi.data import ColumnTable, Features, copy_column
from kodachi.trees.tree_arrays import TreeArrays

MAX_BLOCK_ROWS = 1 << 14

_MAX_SPLITS_PER_TREE = 255
_MISSING = 255
_EDGES_PER_PLANE = 254
_TILE_ROWS = 1024
# A row is relabeled if it has `source_label` and `low <= byte & mask <= high`. `table` is the
# offset of the lookup table from which to reload the plane, or -1.
_STEP = np.dtype(
    [
        ("table", "i8"),
        ("plane", "u4"),
        ("source_label", "u1"),
        ("mask", "u1"),
        ("low", "u1"),
        ("high", "u1"),
    ],
    align=True,
)
_MAX_TABLE_BYTES = 1 << 26


class VectorizedTrees(NamedTuple):
    """Trees as steps over planes. Categorical planes precede numeric planes."""

    steps: AnyArray
    step_starts: Indices
    first_output: Codes
    leaf_values: Floats
    """Shape (n_values, n_leaves). Label `m` of tree `t` is leaf `step_starts[t] + t + m`."""
    plane_columns: Indices
    table_lengths: Indices
    """Per categorical plane. A table's last entry is 0, for all other codes."""
    tables: Bytes
    edge_starts: Indices
    edges: Floats
    """Per numeric plane, its thresholds in Eytzinger layout, padded with infinity: the root is
    at index 1, and the children of `n` are at `2n` and `2n + 1`.
    """


def vectorize_trees(trees: TreeArrays) -> VectorizedTrees | None:
    """Return the vectorized form of `trees`, or None if they exceed the label or table limit."""
    step_starts = (trees.starts - np.arange(trees.n_trees + 1)) // 2
    if np.diff(step_starts).max(initial=0) > _MAX_SPLITS_PER_TREE:
        return None
    splits = np.flatnonzero(trees.column >= 0)
    is_categorical = np.diff(trees.category_starts)[splits] > 0
    steps = np.zeros(len(splits), _STEP)
    by_category = _build_categorical_steps(trees, splits[is_categorical])
    if by_category is None:
        return None
    steps[is_categorical], category_columns, table_lengths, tables = by_category
    steps[~is_categorical], numeric_columns, edge_starts, edges = _build_numeric_steps(
        trees, splits[~is_categorical]
    )
    steps["plane"][~is_categorical] += len(category_columns)
    leaves = np.empty(trees.n_leaves, np.int64)
    _assign_labels(
        trees.starts,
        trees.column,
        trees.left,
        trees.missing_left,
        steps,
        leaves,
        np.zeros(2 * _MAX_SPLITS_PER_TREE + 1, np.uint8),
    )
    return VectorizedTrees(
        steps,
        step_starts,
        trees.first_output,
        np.ascontiguousarray(trees.value[leaves].T),
        np.concatenate([category_columns, numeric_columns], dtype=np.int64),
        table_lengths,
        tables,
        edge_starts,
        edges,
    )


def _index_within_runs(sorted_keys: AnyArray) -> Indices:
    return np.arange(len(sorted_keys)) - np.searchsorted(sorted_keys, sorted_keys)


def _compute_offsets(lengths: Indices) -> Indices:
    return np.concatenate([[0], np.cumsum(lengths)])


def _build_numeric_steps(
    trees: TreeArrays, nodes: Indices
) -> tuple[AnyArray, Codes, Indices, Floats]:
    thresholds, threshold_indices = np.unique(trees.threshold[nodes], return_inverse=True)
    keys = trees.column[nodes].astype(np.int64) * len(thresholds) + threshold_indices
    distinct, edge_indices = np.unique(keys, return_inverse=True)
    columns, edge_thresholds = np.divmod(distinct, max(len(thresholds), 1))
    edge_rank = _index_within_runs(columns) % _EDGES_PER_PLANE
    plane = np.cumsum(edge_rank == 0) - 1
    sizes = 1 << np.frexp(np.bincount(plane))[1].astype(np.int64)
    edge_starts = _compute_offsets(sizes)
    edges = np.full(edge_starts[-1], np.inf)
    # The lowest set bit of a 1-based rank determines its height in the search tree.
    heap_index = (sizes[plane] + edge_rank + 1) // (2 * ((edge_rank + 1) & -(edge_rank + 1)))
    edges[edge_starts[plane] + heap_index] = thresholds[edge_thresholds]

    steps, moves_right = np.zeros(len(nodes), _STEP), trees.missing_left[nodes]
    steps["table"], steps["plane"], steps["mask"] = -1, plane[edge_indices], 0xFF
    steps["low"] = np.where(moves_right, edge_rank[edge_indices] + 1, 0)
    steps["high"] = np.where(moves_right, _EDGES_PER_PLANE, edge_rank[edge_indices])
    return steps, columns[edge_rank == 0], edge_starts, edges


def _build_categorical_steps(
    trees: TreeArrays, nodes: Indices
) -> tuple[AnyArray, Codes, Indices, Bytes] | None:
    steps = np.zeros(len(nodes), _STEP)
    columns, plane = np.unique(trees.column[nodes], return_inverse=True)
    set_sizes = trees.category_starts[nodes + 1] - trees.category_starts[nodes]
    lengths = np.zeros(len(columns), np.int64)
    np.maximum.at(lengths, plane, trees.categories[trees.category_starts[nodes + 1] - 1] + 2)
    table_starts = _compute_offsets(-(-np.bincount(plane) // 8) * lengths)
    if table_starts[-1] > _MAX_TABLE_BYTES:
        return None
    order, step_rank = np.argsort(plane, kind="stable"), np.empty(len(nodes), np.int64)
    step_rank[order] = _index_within_runs(plane[order])
    table = table_starts[plane] + step_rank // 8 * lengths[plane]
    steps["table"], steps["plane"] = np.where(step_rank % 8, -1, table), plane
    steps["mask"] = steps["low"] = steps["high"] = 1 << step_rank % 8
    tables = np.zeros(table_starts[-1], np.uint8)
    np.add.at(tables, table.repeat(set_sizes) + trees.categories, steps["mask"].repeat(set_sizes))
    return steps, columns, lengths, tables


@kernel(allocates=False)
def _assign_labels(
    starts: Indices,
    column: Codes,
    left: Codes,
    missing_left: Booleans,
    steps: AnyArray,
    leaves: Indices,
    labels: Bytes,
) -> None:
    """Write the source label of each step, and the leaf index of each final label."""
    step = 0
    for tree in range(len(starts) - 1):
        first_step, labels[0] = step, 0
        for node in range(starts[tree], starts[tree + 1]):
            label = labels[node - starts[tree]]
            if column[node] < 0:
                leaves[first_step + tree + label] = node
                continue
            steps[step].source_label = label
            step += 1
            labels[left[node] + 1 - missing_left[node]] = label
            labels[left[node] + missing_left[node]] = step - first_step


class _Scratch(NamedTuple):
    """Per-thread buffers, whose last axis is the row."""

    values: Floats
    codes: AnyArray
    planes: Bytes
    labels: Bytes
    sums: Floats


def add_leaf_values(
    vectorized: VectorizedTrees, features: Features, start: int, sums: Floats
) -> None:
    """Add each tree's leaf value to `sums`, whose first row is row `start` of `features`."""
    rows = min(_TILE_ROWS, len(sums))
    scratch = _Scratch(
        values=np.empty(rows),
        codes=np.empty((len(vectorized.table_lengths), rows), np.uint32),
        planes=np.empty((len(vectorized.plane_columns), rows), np.uint8),
        labels=np.empty(rows, np.uint8),
        sums=np.empty((sums.shape[1], rows)),
    )
    _add_leaf_values(vectorized, features.table, start, sums, scratch)


@inline
def _count_edges_below(edges: Floats, count: int, scratch: _Scratch, plane: Bytes) -> None:
    """Run a branchless binary search for all rows in lockstep."""
    values, heap_indices = scratch.values, allocate_stack_array(_TILE_ROWS, np.uint64)
    root_edge, size = edges[1], np.uint64(len(edges))
    for row in range(count):
        heap_indices[row] = 2 + (root_edge < values[row])
    level_size = 2
    while level_size < len(edges):
        level_size *= 2
        for row in range(count):
            index = heap_indices[row]
            heap_indices[row] = index + index + np.uint64(edges[index] < values[row])
    for row in range(count):
        plane[row] = heap_indices[row] - size if values[row] == values[row] else np.uint64(_MISSING)


@inline
def _read_planes(
    vectorized: VectorizedTrees, table: ColumnTable, start: int, count: int, scratch: _Scratch
) -> None:
    n_categorical, values = len(vectorized.table_lengths), scratch.values
    for plane in range(len(vectorized.plane_columns)):
        copy_column(table, vectorized.plane_columns[plane], start, count, values)
        if plane < n_categorical:
            codes, unknown_code = (
                scratch.codes[plane],
                np.float64(vectorized.table_lengths[plane] - 1),
            )
            for row in range(count):
                value = values[row]
                codes[row] = np.int32(
                    value if (value >= 0) & (value < unknown_code) else unknown_code
                )
        else:
            first, stop = (
                vectorized.edge_starts[plane - n_categorical],
                vectorized.edge_starts[plane - n_categorical + 1],
            )
            _count_edges_below(vectorized.edges[first:stop], count, scratch, scratch.planes[plane])


@inline
def _label_rows(vectorized: VectorizedTrees, tree: int, count: int, scratch: _Scratch) -> None:
    labels, first = scratch.labels, vectorized.step_starts[tree]
    for row in range(count):
        labels[row] = 0
    for index in range(first, vectorized.step_starts[tree + 1]):
        step = vectorized.steps[index]
        plane = scratch.planes[step.plane]
        if step.table >= 0:
            codes, table = scratch.codes[step.plane], vectorized.tables[step.table :]
            for row in range(count):
                plane[row] = table[codes[row]]
        source_label, mask, low, span = (
            step.source_label,
            step.mask,
            step.low,
            np.uint8(step.high - step.low),
        )
        new_label = np.uint8(index - first + 1)
        for row in range(count):
            label = labels[row]
            moves = (label == source_label) & (np.uint8((plane[row] & mask) - low) <= span)
            labels[row] = new_label if moves else label


@kernel(allocates=False)
def _add_leaf_values(
    vectorized: VectorizedTrees, table: ColumnTable, start: int, sums: Floats, scratch: _Scratch
) -> None:
    for tile_start in range(0, len(sums), _TILE_ROWS):
        count = min(_TILE_ROWS, len(sums) - tile_start)
        block = sums[tile_start:]
        _read_planes(vectorized, table, start + tile_start, count, scratch)
        for output in range(sums.shape[1]):
            for row in range(count):
                scratch.sums[output, row] = block[row, output]
        for tree in range(len(vectorized.first_output)):
            _label_rows(vectorized, tree, count, scratch)
            for offset in range(len(vectorized.leaf_values)):
                values = vectorized.leaf_values[offset, vectorized.step_starts[tree] + tree :]
                total = scratch.sums[vectorized.first_output[tree] + offset]
                for row in range(count):
                    total[row] += values[scratch.labels[row]]
        for output in range(sums.shape[1]):
            for row in range(count):
                block[row, output] = scratch.sums[output, row]
