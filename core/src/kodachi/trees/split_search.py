"""Split search within one node: the functions that a Splitter calls from compiled code.

Each `try_` function scores splits with the tree's criterion, enforces `min_samples_leaf`, and
chooses the direction of missing values.
"""

import numpy as np

from kodachi.arrays import Floats, Indices
from kodachi.compiling import (
    inline,
    load_element,
    prefetch,
    slice_unchecked,
    to_int64,
)
from kodachi.data.features import read_cell, read_value_at
from kodachi.protocols import HEAVIER, LEFT, RIGHT, Node, Split
from kodachi.trees.binning import FeatureRanks, compute_midpoint
from kodachi.trees.column_search import (
    RankSplit,
    RankSummary,
    fill_buckets,
    find_best_split,
    sweep_missing_directions,
)
from kodachi.trees.radix_sort import (
    UInt32Array,
)

_NO_RANK = 2**32 - 1
_PURE_GAIN_FRACTION = 1 - 2.0**-48  # allows for rounding
_SPARSE_NODE_RATIO = 12  # below 1/12 of all rows, a node's rows rarely share a cache line


@inline
def uniform(seed: int, index: int) -> float:
    """Return a counter-based random number in [0, 1).

    Args:
        seed: The seed of the stream, usually `Node.seed`.
        index: The index within the stream.

    Examples:
        >>> from kodachi.compiling import kernel
        >>> from kodachi.trees import uniform
        >>> 0 <= kernel(lambda seed: uniform(seed, 0))(7) < 1
        True
    """
    return np.float64(to_int64(splitmix64(seed, index) >> np.uint64(11))) * 2.0**-53


@inline
def splitmix64(seed: int, index: int) -> np.uint64:
    """Return element `index` of the SplitMix64 stream of `seed`, in constant time."""
    bits = np.uint64(seed) + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline(allocates=True)  # Numba requires this to return an array
def read_values(node: Node, column: int) -> Floats:
    """Return a column's value for each of `node.rows`, in a buffer that the next call reuses.

    Args:
        node: The node being searched.
        column: The column index.

    Examples:
        >>> from kodachi.protocols import NO_SPLIT
        >>> from kodachi.trees import read_values, try_threshold
        >>> def find(state, node, columns):
        ...     values = read_values(node, columns[0])
        ...     return try_threshold(node, columns[0], values, values.mean(), NO_SPLIT)
    """
    values: Floats = slice_unchecked(node.workspace.values, 0, len(node.rows))
    address, is_float32 = (
        node.workspace.table.addresses[column],
        node.workspace.table.is_float32[column],
    )
    for position in range(len(values)):
        values[position] = read_value_at(address, is_float32, node.rows[position])
    return values


@inline
def try_threshold(node: Node, column: int, values: Floats, threshold: float, best: Split) -> Split:
    """Return the better of `best` and the split `values <= threshold`.

    Args:
        node: The node being searched.
        column: The column index.
        values: The result of `read_values`. To try a subset of categories, first replace their
            codes with any numbers.
        threshold: The maximum value in the left child.
        best: The best split so far.

    Examples:
        >>> from kodachi.protocols import NO_SPLIT
        >>> from kodachi.trees import read_values, try_threshold
        >>> def find(state, node, columns):
        ...     best = NO_SPLIT
        ...     for column in columns:
        ...         best = try_threshold(node, column, read_values(node, column), 0.0, best)
        ...     return best
    """
    workspace = node.workspace
    ranks = slice_unchecked(workspace.ranks, 0, len(node.rows))
    for position in range(len(ranks)):
        ranks[position] = (values[position] <= threshold) + 2 * (values[position] > threshold)
    keys = slice_unchecked(workspace.keys, 0, fill_buckets(node.statistics, workspace, ranks, 2))
    candidate = sweep_missing_directions(node.statistics, workspace, keys, best.gain)
    if not candidate.last_left:
        return best
    split = Split(
        candidate.gain, column, threshold if candidate.last_left == 1 else np.inf, candidate.missing
    )
    return _assign_by_rank(node, ranks, candidate.last_left, split)


@inline
def try_all_cuts(node: Node, columns: Indices, table: FeatureRanks, best: Split) -> Split:
    """Return the better of `best` and the best split between adjacent ranks of any of `columns`.

    This is exhaustive split search. Categories are first sorted by `Criterion.order`.

    Args:
        node: The node being searched.
        columns: The column indices to search.
        table: The result of `ranked` or `binned`.
        best: The best split so far.

    Examples:
        >>> from kodachi.protocols import NO_SPLIT
        >>> from kodachi.trees import try_all_cuts
        >>> def find(state, node, columns):
        ...     return try_all_cuts(node, columns, state, NO_SPLIT)
    """
    workspace, n_rows, stop = node.workspace, len(node.rows), node.start + len(node.rows)
    candidate, best_column, best_offset, buffer_offset = RankSplit(best.gain, 0, HEAVIER), 0, 0, 0
    # No later column can beat a split into pure children.
    max_gain = node.statistics.cost * _PURE_GAIN_FRACTION if workspace.min_impurity >= 0 else np.inf
    max_rows_to_prefetch = 0 if len(table.by_row) else workspace.limits.max_rows_to_prefetch
    for index in range(len(columns)):
        column, ranks = (
            np.uint64(columns[index]),
            slice_unchecked(workspace.ranks, buffer_offset, n_rows),
        )
        constant_range, address = workspace.constant_range[column], table.addresses[column]
        if workspace.stop_flag[0] or (
            constant_range.start <= node.start
            and stop <= constant_range.stop
            and constant_range.address == address
        ):
            continue
        if n_rows <= max_rows_to_prefetch and index + 1 < len(columns):
            _prefetch_ranks(table, np.uint64(columns[index + 1]), node.rows)
        summary = _read_ranks(table, column, node.rows, ranks)
        if summary.max_rank == 0:
            constant_range.start, constant_range.stop, constant_range.address = (
                node.start,
                stop,
                address,
            )
            continue
        column_split = find_best_split(
            node.statistics, workspace, ranks, summary, node.is_category[column], candidate.gain
        )
        if column_split.last_left:  # keep these ranks; switch to the buffer's other half
            candidate, best_column, best_offset, buffer_offset = (
                column_split,
                to_int64(column),
                summary.offset,
                n_rows - buffer_offset,
            )
            if candidate.gain >= max_gain:
                break
    if not candidate.last_left:
        return best
    ranks, threshold = slice_unchecked(workspace.ranks, n_rows - buffer_offset, n_rows), np.nan
    if not node.is_category[best_column]:
        threshold = _compute_threshold(
            node, best_column, table, best_offset, ranks, candidate.last_left
        )
    return _assign_by_rank(
        node,
        ranks,
        candidate.last_left,
        Split(candidate.gain, best_column, threshold, candidate.missing),
    )


@inline
def assign_children(node: Node, split: Split) -> int:
    """Set `node.goes_left` for `split`, unless a `try_` function already has.

    Args:
        node: The node to split.
        split: The split to apply. Its column must exist.

    Returns:
        The direction of missing values: `LEFT`, `RIGHT` or `HEAVIER`.

    Examples:
        >>> from kodachi.trees import assign_children
        >>> def count_left_rows(node, split):
        ...     assign_children(node, split)
        ...     return node.goes_left.sum()
    """
    assigned_split = node.workspace.assigned_split
    is_same_split = assigned_split[1] == split.threshold and assigned_split[2] == split.missing
    if assigned_split[0] == split.column and (is_same_split or node.is_category[split.column]):
        return int(assigned_split[2])
    has_missing = False
    for position in range(len(node.rows)):
        value = read_cell(node.workspace.table, split.column, node.rows[position])
        has_missing |= np.isnan(value)
        node.goes_left[position] = (
            split.missing == LEFT if np.isnan(value) else value <= split.threshold
        )
    return RIGHT if has_missing and split.missing != LEFT else split.missing


@inline
def _prefetch_ranks(table: FeatureRanks, column: np.uint64, rows: UInt32Array) -> None:
    address, item_size = table.addresses[column], table.item_sizes[column]
    for position in range(len(rows)):
        prefetch(address, rows[position] * item_size)


@inline
def _read_ranks(
    table: FeatureRanks, column: np.uint64, rows: UInt32Array, ranks: UInt32Array
) -> RankSummary:
    """Gather the ranks of `rows`, minus an offset so that they start at 1."""
    address = table.addresses[column]
    if table.item_sizes[column] == 1 and len(rows) * _SPARSE_NODE_RATIO < len(table.by_row):
        for position in range(len(rows)):
            ranks[position] = table.by_row[rows[position], column]
    elif table.item_sizes[column] == 1:
        for position in range(len(rows)):
            ranks[position] = load_element(address, rows[position], np.uint8)
    elif table.item_sizes[column] == 2:
        for position in range(len(rows)):
            ranks[position] = load_element(address, rows[position], np.uint16)
    else:
        for position in range(len(rows)):
            ranks[position] = load_element(address, rows[position], np.uint32)
    offset = lowest = np.uint32(_NO_RANK)
    highest = np.uint32(0)
    for position in range(len(rows)):
        offset = min(offset, np.uint32(ranks[position] - 1))  # missing wraps to the maximum
        lowest, highest = min(lowest, ranks[position]), max(highest, ranks[position])
    if lowest == highest:
        return RankSummary(0, 0, 0, 0)
    n_floor_rows = np.uint32(0)
    for position in range(len(rows)):
        n_floor_rows = np.uint32(n_floor_rows + (ranks[position] == lowest))
        ranks[position] = max(ranks[position], offset) - offset
    max_rank = to_int64(highest) - to_int64(offset)
    return RankSummary(to_int64(offset), max_rank, to_int64(lowest > 0), to_int64(n_floor_rows))


@inline
def _compute_threshold(
    node: Node, column: int, table: FeatureRanks, offset: int, ranks: UInt32Array, last_left: int
) -> float:
    """Return the midpoint between rank `last_left` and the next rank in the node."""
    rank_distance = np.uint32(_NO_RANK)
    for position in range(len(ranks)):
        # lower ranks wrap around
        rank_distance = min(rank_distance, np.uint32(ranks[position] - last_left - 1))
    first_right = last_left + 1 + to_int64(rank_distance)
    if first_right > _NO_RANK:
        return np.inf
    if len(table.edges):
        return np.float64(table.edges[column, offset + last_left + rank_distance // 2])
    low, high = (
        node.rows[_find_first_position(ranks, last_left)],
        node.rows[_find_first_position(ranks, first_right)],
    )
    return compute_midpoint(
        read_cell(node.workspace.table, column, low), read_cell(node.workspace.table, column, high)
    )


@inline
def _find_first_position(ranks: UInt32Array, rank: int) -> int:
    position = 0
    while ranks[position] != rank:
        position += 1
    return position


@inline
def _assign_by_rank(node: Node, ranks: UInt32Array, last_left: int, split: Split) -> Split:
    first_left = np.uint32(split.missing != LEFT)
    for position in range(len(ranks)):
        rank = ranks[position]
        node.goes_left[position] = (first_left <= rank) & (rank <= np.uint32(last_left))
    assigned_split = node.workspace.assigned_split
    assigned_split[0], assigned_split[1], assigned_split[2] = (
        split.column,
        split.threshold,
        split.missing,
    )
    return split
