"""Path-dependent TreeSHAP: exact Shapley values, with absent features averaged out by cover.

On the path to a leaf, let `cover` be the fraction of the sample weight that passes one column's
splits, and let `follows` be 1 if the row passes them all, otherwise 0. With

    factor(t) = cover * (1 - t) + follows * t

the leaf contributes to that column its value times the integral over `t` in [0, 1] of

    (follows - cover) / factor(t) * (the product of the factors of all columns).

The integrand's degree is less than the number of columns on the path, so Gauss-Legendre quadrature
with half as many points is exact. Products are built on descent and leaves are summed on ascent, so
an edge costs one pass over the points, vectorized over rows.

A *level* is a depth on the current path: a node and its incoming edge.
"""

import functools
from typing import NamedTuple

import numpy as np

from kodachi.arrays import AnyArray, Booleans, Bytes, Codes, Floats, Indices
from kodachi.compiling import inline, kernel
from kodachi.data import Features
from kodachi.errors import LimitError
from kodachi.limits import MAX_TREE_SHAP_PATH_CELLS
from kodachi.runtime import Context
from kodachi.trees.traversal import PackedTrees, build_key_tile, find_child
from kodachi.trees.tree_arrays import TreeArrays

_MAX_BLOCK_ROWS = 128
_SCRATCH_CELLS = 1 << 22
# A row's status relative to the path's splits on one edge's column.
_DIVERGED_EARLIER, _DIVERGES, _FOLLOWS = 0, 1, 2


class TreeShapTables(NamedTuple):
    """The row-independent tables of a set of trees."""

    column: Codes
    left: Codes
    cover_fractions: Floats
    """Each node's fraction of its parent's weight sum."""
    expected: Floats
    """The weighted mean leaf value, of shape (n_trees, n_values)."""
    rules: Indices
    """Per tree, the start and stop of its quadrature rule in `points` and `weights`."""
    points: Floats
    weights: Floats
    n_levels: int
    max_points: int


class _PathState(NamedTuple):
    """The current path. The first axis is the level (except in `last_level`), the last the row."""

    node: Indices
    children_seen: Indices
    cover: Floats
    previous_level: Indices
    """The level of the previous edge on the same column, or 0."""
    last_level: Indices
    """Per column, the deepest level that splits on it, or 0."""
    goes_right: Bytes
    status: Indices
    product: Floats
    """Per quadrature point, the product of the factors."""
    total: Floats
    """Per value and point, the sum of value times product over the visited leaves below."""
    has_total: Booleans
    """Per value, whether any visited leaf is nonzero. Most forest leaves have one class."""


def build_shap_tables(trees: TreeArrays, packed: PackedTrees) -> TreeShapTables:
    max_depths = np.maximum.reduceat(trees.depths, packed.starts[:-1])
    counts = (np.clip(max_depths, 1, max(len(packed.columns), 1)) + 1) // 2
    n_levels, max_points = int(max_depths.max(initial=0)) + 1, int(counts.max(initial=1))
    if n_levels * max_points * packed.value.shape[1] > MAX_TREE_SHAP_PATH_CELLS:
        raise LimitError(
            f"A tree of depth {n_levels - 1:,} over {len(packed.columns):,} columns is too deep to "
            "explain. Fit it with a `max_depth`."
        )
    distinct, rule = np.unique(np.append(counts, 1), return_inverse=True)
    stops = np.cumsum(distinct, dtype=np.int64)
    rules = np.column_stack([stops - distinct, stops])[rule[:-1]]
    points, weights = np.concatenate(
        [_compute_quadrature(int(count)) for count in distinct], axis=1
    )
    cover_fractions, expected = (
        np.ones(trees.n_nodes),
        np.zeros((trees.n_trees, trees.value.shape[1])),
    )
    tables = TreeShapTables(
        trees.column,
        trees.left,
        cover_fractions,
        expected,
        rules,
        points,
        weights,
        n_levels,
        max_points,
    )
    _compute_cover_fractions(packed, tables, trees.mass, np.ones(trees.n_nodes))
    return tables


@functools.cache
def _compute_quadrature(count: int) -> Floats:
    points, weights = np.polynomial.legendre.leggauss(count)
    return np.array([(points + 1) / 2, weights / 2])


def add_shap_values(
    packed: PackedTrees,
    tables: TreeShapTables,
    features: Features,
    values: Floats,
    context: Context,
) -> None:
    """Add the trees' SHAP values to `values`, of shape (n_outputs, n_columns, n_rows)."""
    levels, points, width = tables.n_levels, tables.max_points, packed.value.shape[1]

    def explain_block(start: int, stop: int) -> None:
        rows = stop - start
        path = _PathState(
            node=np.zeros(levels, np.int64),
            children_seen=np.zeros(levels, np.int64),
            cover=np.ones(levels),
            previous_level=np.zeros(levels, np.int64),
            last_level=np.zeros(features.n_columns, np.int64),
            goes_right=np.empty((levels, rows), np.uint8),
            status=np.full((levels, rows), _FOLLOWS),
            product=np.ones((levels, points, rows)),
            total=np.empty((levels, width, points, rows)),
            has_total=np.zeros((levels, width), np.bool_),
        )
        tile = build_key_tile(packed, features, start, rows)
        _accumulate_shap_values(packed, tables, path, tile, start, values, context.stop_flag)

    # No sum spans rows, so results do not depend on the block size.
    rows_per_thread = -(-features.n_rows // context.threads)
    block = min(_MAX_BLOCK_ROWS, rows_per_thread, _SCRATCH_CELLS // (levels * points * (width + 1)))
    context.map_blocks(explain_block, features.n_rows, max(block, 1))
    context.raise_if_cancelled()


@kernel(allocates=False)
def _compute_cover_fractions(
    packed: PackedTrees, tables: TreeShapTables, weight_sums: Floats, reach_probability: Floats
) -> None:
    cover_fractions, expected = tables.cover_fractions, tables.expected
    for tree in range(len(expected)):
        for index in range(packed.starts[tree], packed.starts[tree + 1]):
            if tables.column[index] >= 0:
                left = packed.starts[tree] + tables.left[index]
                total_weight = weight_sums[left] + weight_sums[left + 1]
                for child in range(left, left + 2):
                    cover_fractions[child] = (
                        weight_sums[child] / total_weight if total_weight > 0 else 0.5
                    )
                    reach_probability[child] = reach_probability[index] * cover_fractions[child]
            else:
                for output in range(expected.shape[1]):
                    expected[tree, output] += reach_probability[index] * packed.value[index, output]


@inline
def _extend_path(
    tables: TreeShapTables, path: _PathState, tree: int, level: int, column: int, side: int
) -> None:
    """Initialize `level` from its parent level. `path.node[level]` is already set."""
    previous_level = path.last_level[column]
    edge_cover, previous_cover = (
        tables.cover_fractions[path.node[level]],
        path.cover[previous_level],
    )
    cover = previous_cover * edge_cover
    path.previous_level[level], path.last_level[column], path.cover[level] = (
        previous_level,
        level,
        cover,
    )
    path.children_seen[level] = 0
    status, previous_status, directions = (
        path.status[level],
        path.status[previous_level],
        path.goes_right[level - 1],
    )
    for row in range(len(status)):
        status[row] = (previous_status[row] == _FOLLOWS) * (_DIVERGES + (directions[row] == side))
    first = tables.rules[tree, 0]
    for point in range(tables.rules[tree, 1] - first):
        t = tables.points[first + point]
        inverse_factor = 1 / (previous_cover * (1 - t) + t)
        if_diverges, if_follows = (
            cover * (1 - t) * inverse_factor,
            (cover * (1 - t) + t) * inverse_factor,
        )
        parent_values, products = path.product[level - 1, point], path.product[level, point]
        for row in range(len(products)):
            products[row] = parent_values[row] * _select_by_status(
                status[row], edge_cover, if_diverges, if_follows
            )


@inline
def _select_by_status(
    status: int, if_earlier: float, if_diverges: float, if_follows: float
) -> float:
    if_followed = if_follows if status == _FOLLOWS else if_diverges
    return if_earlier if status == _DIVERGED_EARLIER else if_followed


@inline
def _unwind_path(
    tables: TreeShapTables,
    path: _PathState,
    tree: int,
    level: int,
    output: int,
    scale: float,
    shap_values: Floats,
) -> None:
    """Add the subtree's contribution to the edge's column, and its total to the parent level.

    The previous edge on this column counts these leaves again, so its term is subtracted here.
    `scale` is the value of a leaf, whose total is its product times `scale`, and 0 for a split.
    """
    cover, previous_cover = path.cover[level], path.cover[path.previous_level[level]]
    status, accumulates = path.status[level], path.has_total[level - 1, output]
    path.has_total[level - 1, output] = True
    first = tables.rules[tree, 0]
    for point in range(tables.rules[tree, 1] - first):
        t, weight = tables.points[first + point], tables.weights[first + point]
        previous_term = (1 - previous_cover) / (previous_cover * (1 - t) + t)
        if_diverges = weight * (-1 / (1 - t) - previous_term)
        if_follows = weight * ((1 - cover) / (cover * (1 - t) + t) - previous_term)
        child_values = path.product[level, point] if scale else path.total[level, output, point]
        parent_values, multiplier = path.total[level - 1, output, point], scale if scale else 1.0
        for row in range(len(parent_values)):
            total = child_values[row] * multiplier
            shap_values[row] += total * _select_by_status(status[row], 0.0, if_diverges, if_follows)
            parent_values[row] = parent_values[row] + total if accumulates else total


@kernel(allocates=False)
def _accumulate_shap_values(
    packed: PackedTrees,
    tables: TreeShapTables,
    path: _PathState,
    tile: AnyArray,
    start: int,
    values: Floats,
    stop_flag: Bytes,
) -> None:
    for tree in range(len(packed.first_output)):
        level = 0
        path.node[0], path.children_seen[0] = packed.starts[tree], 0
        while not stop_flag[0]:
            index, side = path.node[level], path.children_seen[level]
            is_split = tables.column[index] >= 0
            if is_split and side < 2:
                left = packed.starts[tree] + tables.left[index]
                if side == 0:
                    _enter_split(packed, path, level, left, tile)
                path.children_seen[level] += 1
                level += 1
                path.node[level] = left + side
                _extend_path(tables, path, tree, level, tables.column[index], side)
                continue
            if level == 0:
                break
            column = tables.column[path.node[level - 1]]
            for output in range(packed.value.shape[1]):
                scale = 0.0 if is_split else packed.value[index, output]
                if scale or (is_split and path.has_total[level, output]):
                    shap_values = values[packed.first_output[tree] + output, column, start:]
                    _unwind_path(tables, path, tree, level, output, scale, shap_values)
            path.last_level[column] = path.previous_level[level]
            level -= 1


@inline
def _enter_split(
    packed: PackedTrees, path: _PathState, level: int, left: int, tile: AnyArray
) -> None:
    index = np.uint64(path.node[level])
    for row in range(len(tile)):
        path.goes_right[level, row] = find_child(packed, index, tile, np.uint64(row)) != left
    for output in range(path.has_total.shape[1]):
        path.has_total[level, output] = False
