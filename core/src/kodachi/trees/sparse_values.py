"""Node values for many classes, where each leaf stores only the classes that it holds.

An *entry* is the weight sum of one class in one leaf. Entries are in depth-first order, so each
node is a range of them, and its class fractions are their sums over its weight sum.

Smoothing mixes those fractions with the fractions of every ancestor. The result is dense, so it is
computed on demand: an entry's coefficient depends only on the deepest node of the path that
contains it, and a step to a child fixes the coefficient of all entries of its sibling.
"""

from typing import NamedTuple

import numpy as np

from kodachi.arrays import AnyArray, Codes, Floats, Indices, as_read_only
from kodachi.compiling import inline, kernel
from kodachi.trees.radix_sort import UInt32Array


class SparseValues(NamedTuple):
    """The class fractions of the nodes of a `Trees`, in memory independent of the class count.

    Args:
        ranges: Per node, the start and stop of its entries, of shape (n_nodes, 2). A split's range
            is its left child's followed by its right child's.
        classes: Per entry, the class code.
        weights: Per entry, the weight sum of that class in its leaf.
        smoothing: Per tree, the strength of hierarchical shrinkage. A split with weight sum `w`
            retains `w / (w + smoothing)` of the difference between a child and itself.
        n_classes: The number of classes.

    Examples:
        >>> frame = pl.DataFrame({"x": range(40), "y": [f"class {i // 2}" for i in range(40)]})
        >>> values = kd.fit("tree", frame, target="y").predictor.trees.stored_values
        >>> values.n_classes, len(values.classes)
        (20, 20)
    """

    ranges: Indices
    classes: Codes
    weights: Floats
    smoothing: Floats
    n_classes: int


def make_read_only(values: SparseValues) -> SparseValues:
    return SparseValues(
        as_read_only(np.asarray(values.ranges, np.int64)),
        as_read_only(np.asarray(values.classes, np.int32)),
        as_read_only(np.asarray(values.weights, np.float64)),
        as_read_only(np.asarray(values.smoothing, np.float64)),
        int(values.n_classes),
    )


def slice_values(values: SparseValues, trees: slice, nodes: slice) -> SparseValues:
    """Return the values of consecutive `trees`, which consist of `nodes`."""
    ranges = values.ranges[nodes]
    entries = slice(ranges.min(), ranges.max()) if len(ranges) else slice(0, 0)
    return SparseValues(
        ranges - entries.start,
        values.classes[entries],
        values.weights[entries],
        values.smoothing[trees],
        values.n_classes,
    )


def build_sparse_values(
    records: AnyArray, left: Codes, row_ranges: tuple[UInt32Array, UInt32Array], n_classes: int
) -> tuple[Floats, SparseValues]:
    """Return the weight sums and values of one tree, whose nodes are ranges of `records`."""
    weight_sums, n_rows = np.zeros(len(left)), len(records)
    values = SparseValues(
        np.empty((len(left), 2), np.int64),
        np.empty(n_rows, np.int32),
        np.empty(n_rows),
        np.zeros(1),
        n_classes,
    )
    leaf_by_start, last_entry = np.empty(n_rows, np.uint32), np.full(n_classes, -1)
    count = _write_entries(
        records, left, row_ranges, leaf_by_start, last_entry, values, weight_sums
    )
    return weight_sums, values._replace(
        classes=values.classes[:count].copy(), weights=values.weights[:count].copy()
    )


@kernel(allocates=False)
def _write_entries(
    records: AnyArray,
    left: Codes,
    row_ranges: tuple[UInt32Array, UInt32Array],
    leaf_by_start: UInt32Array,
    last_entry: Indices,
    values: SparseValues,
    weight_sums: Floats,
) -> int:
    """Sum each leaf's records by class, and return the entry count."""
    starts, stops = row_ranges
    for node in range(len(left)):  # the leaf is the last node with its start
        leaf_by_start[starts[node]] = node
    count = position = 0
    while position < len(records):
        leaf, first_entry = leaf_by_start[position], count
        while position < stops[leaf]:
            code, weight = np.uint32(records[position].target), records[position].weight
            if last_entry[code] < first_entry:
                last_entry[code], values.classes[count], values.weights[count] = count, code, 0.0
                count += 1
            values.weights[last_entry[code]] += weight
            weight_sums[leaf] += weight
            position += 1
        values.ranges[leaf, 0], values.ranges[leaf, 1] = first_entry, count
    for node in range(len(left) - 1, -1, -1):
        child = left[node]
        if child:
            weight_sums[node] = weight_sums[child] + weight_sums[child + 1]
            values.ranges[node, 0] = values.ranges[child, 0]
            values.ranges[node, 1] = values.ranges[child + 1, 1]
    return count


class TreeStructure(NamedTuple):
    """The arrays of `Trees` that smoothing depends on."""

    starts: Indices
    left: Codes
    weight_sums: Floats
    max_depth: int


_LEVEL = np.dtype([("node", np.int64), ("coefficient", np.float64), ("retained", np.float64)])


def add_node_values(
    values: SparseValues, structure: TreeStructure, nodes: Indices, rows: Indices, sums: Floats
) -> None:
    """Add the value of each of `nodes` to its row of `sums`, in tree order.

    `nodes` lists an ancestor before its descendants. A value does not depend on the other `nodes`.
    """
    preorder, n_levels = values.ranges[nodes, 0].argsort(kind="stable"), structure.max_depth + 1
    path, partial_values = np.empty(n_levels, _LEVEL), np.empty((n_levels + 1, values.n_classes))
    _add_node_values(values, structure, nodes[preorder], rows[preorder], path, partial_values, sums)


@kernel(allocates=False)
def _add_node_values(
    values: SparseValues,
    structure: TreeStructure,
    nodes: Indices,
    rows: Indices,
    path: AnyArray,
    partial_values: Floats,
    sums: Floats,
) -> None:
    """Visit `nodes` in preorder. `path` is a stack of the splits whose right child is pending.

    A level's partial value sums the entries outside its node. Its coefficient is that of the
    entries inside, from the ancestors alone, and `retained` is that of its parent.
    """
    ranges, node_value, tree, level = values.ranges, partial_values[-1], -1, -1
    for index in range(len(nodes)):
        target = nodes[index]
        while level >= 0 and ranges[path[level].node, 1] <= ranges[target, 0]:
            level -= 1
        if level < 0:
            while structure.starts[tree + 1] <= target:
                tree += 1
            level = 0
            path[0].node, path[0].coefficient, path[0].retained = structure.starts[tree], 0.0, 1.0
            for code in range(len(node_value)):
                partial_values[0, code] = 0.0
        while path[level].node != target:
            weight_sum = structure.weight_sums[path[level].node]
            retained = weight_sum / (weight_sum + values.smoothing[tree])
            coefficient = path[level].coefficient + (path[level].retained - retained) / weight_sum
            left = structure.starts[tree] + structure.left[path[level].node]
            goes_left = ranges[target, 0] < ranges[left, 1]
            if goes_left:
                _copy_values(partial_values[level], partial_values[level + 1])
                level += 1
            if coefficient:
                _add_entries(values, left + goes_left, 1.0, coefficient, partial_values[level])
            path[level].node = left + 1 - goes_left
            path[level].coefficient, path[level].retained = coefficient, retained
        weight_sum, row_sums = structure.weight_sums[target], sums[rows[index]]
        if index == 0 or nodes[index - 1] != target:
            _copy_values(partial_values[level], node_value)
            own_share = path[level].coefficient * weight_sum + path[level].retained
            _add_entries(values, target, weight_sum, own_share, node_value)
        for code in range(len(node_value)):
            row_sums[code] += node_value[code]


@inline
def _copy_values(source: Floats, destination: Floats) -> None:
    for code in range(len(source)):
        destination[code] = source[code]


@inline
def _add_entries(
    values: SparseValues, node: int, divisor: float, factor: float, class_values: Floats
) -> None:
    """Divide before multiplying, so that a pure leaf has a fraction of exactly 1."""
    for entry in range(np.uint64(values.ranges[node, 0]), np.uint64(values.ranges[node, 1])):
        class_values[np.uint32(values.classes[entry])] += values.weights[entry] / divisor * factor
