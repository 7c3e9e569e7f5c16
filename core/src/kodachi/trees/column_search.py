"""Finds the best split of one column's ranks. Every strategy ends in one sweep over sorted keys:

| column | strategy |
|---|---|
| few ranks for the node's size | one bucket per rank, without sorting |
| many ranks, large node | coarse buckets; only those that may contain the best split are sorted |
| many ranks, small node | the rows are sorted |
| categorical | one bucket per category, sorted by `Criterion.order` |

A numeric column's *floor* is its lowest rank in the node: 0 if a value is missing, otherwise 1.
If many rows have it, as in a sparse column, they are omitted from these steps and form one bucket.
"""

from typing import NamedTuple

import numpy as np

from kodachi.arrays import AnyArray, Bytes, Floats
from kodachi.compiling import (
    call_address,
    get_bit_length,
    inline,
    slice_unchecked,
    to_int64,
)
from kodachi.data import ColumnTable
from kodachi.protocols import HEAVIER, LEFT, RIGHT
from kodachi.trees.criterion_kernels import (
    BUCKET_EXTRA_CELLS,
    BUCKET_POSITION_OFFSET,
    MIN_BUCKET_CELLS,
    CriterionKernels,
    NodeStatistics,
    get_bucket_index,
)
from kodachi.trees.radix_sort import (
    MAX_SHORT_RANK,
    SortKeys,
    UInt32Array,
    get_key_position,
    get_key_rank,
    make_key,
    sort_ranks,
)

# Bucketing is faster than sorting up to this many cleared and scanned cells per row.
_BUCKET_CELLS_PER_ROW, _INCREMENTAL_BUCKET_CELLS_PER_ROW = 64, 16
_CELLS_PER_VISIT = 12
_MIN_ROWS_TO_SCREEN, _INCREMENTAL_ROWS_PER_CLASS_TO_SCREEN = 64, 64
_MIN_OMITTED_ROWS, _MAX_ROWS_PER_OMITTED_ROW = 6, 3
_MIN_ROWS_PER_BUCKET = 5
_BUCKETS_PER_SQRT_ROWS = 3
# On noise, a numeric feature gains about as much as one with this many categories.
_UNPENALIZED_CATEGORIES = 4

CONSTANT_RANGE = np.dtype([("start", np.uint32), ("stop", np.uint32), ("address", np.uint64)])

_SINGLE_BUCKET_SHIFT = 32
# In a table that exceeds the L2 cache, a small node has too few rows to overlap their misses.
_CACHED_CELLS, _MAX_ROWS_TO_PREFETCH = 2**19, 512


class StrategyLimits(NamedTuple):
    """The sizes at which split search changes strategy."""

    max_buckets: int
    min_rows_per_rank: float
    """With at least this many rows per rank, each rank gets a bucket."""
    min_rows_to_screen: int
    max_rows_to_prefetch: int


def choose_strategy_limits(width: int, is_incremental: bool, n_cells: int) -> StrategyLimits:
    """An incremental sweep makes rows cheaper than buckets, so it sorts more often."""
    stride = width + BUCKET_EXTRA_CELLS
    cells_per_row = _INCREMENTAL_BUCKET_CELLS_PER_ROW if is_incremental else _BUCKET_CELLS_PER_ROW
    return StrategyLimits(
        MIN_BUCKET_CELLS // stride,
        (stride + _CELLS_PER_VISIT) / cells_per_row,
        _INCREMENTAL_ROWS_PER_CLASS_TO_SCREEN * width if is_incremental else _MIN_ROWS_TO_SCREEN,
        _MAX_ROWS_TO_PREFETCH if n_cells > _CACHED_CELLS else 0,
    )


class SplitWorkspace(NamedTuple):
    """One thread's buffers and constants for split search."""

    table: ColumnTable
    kernels: CriterionKernels
    limits: StrategyLimits
    min_impurity: float
    """-inf for a criterion with a custom gain, which has no known bound."""
    category_penalty: float
    stop_flag: Bytes
    assigned_split: Floats
    """The column, threshold and missing direction that `Node.goes_left` currently reflects."""
    constant_range: AnyArray
    """Per column, a row range in which the column is known to be constant."""
    counters: UInt32Array

    # One element per row, and two in `ranks`.
    ranks: UInt32Array
    values: Floats
    keys: SortKeys
    scratch_keys: SortKeys
    open_ranks: UInt32Array
    open_positions: UInt32Array

    # One element per bucket.
    nonempty: UInt32Array
    bucket_floats: Floats
    bucket_integers: UInt32Array


class RankSummary(NamedTuple):
    """One column's ranks in a node."""

    offset: int
    """The amount subtracted from each nonzero rank, so that they start at 1."""
    max_rank: int
    """0 if the column is constant."""
    floor: int
    n_floor_rows: int


class RankSplit(NamedTuple):
    gain: float
    last_left: int
    """The maximum rank in the left child, or 0 if no split exceeds `best_gain`."""
    missing: int


@inline
def find_best_split(
    statistics: NodeStatistics,
    workspace: SplitWorkspace,
    ranks: UInt32Array,
    summary: RankSummary,
    is_category: bool,
    best_gain: float,
) -> RankSplit:
    """Return one column's best split. Category `ranks` are renumbered if it beats `best_gain`."""
    max_rank, floor, limits = summary.max_rank, 0, workspace.limits
    min_omitted_rows = max(_MIN_OMITTED_ROWS, len(ranks) // _MAX_ROWS_PER_OMITTED_ROW)
    omits_floor = (summary.n_floor_rows >= min_omitted_rows) & (not is_category)
    if omits_floor:
        floor = summary.floor
        ranks = slice_unchecked(workspace.open_ranks, 0, _omit_floor_rows(workspace, ranks, floor))
    n_keys = len(ranks)
    has_few_ranks = (max_rank * limits.min_rows_per_rank <= n_keys) & (
        max_rank < limits.max_buckets
    )
    can_screen = n_keys >= limits.min_rows_to_screen and workspace.min_impurity > -np.inf
    if can_screen and not (has_few_ranks or is_category):
        n_keys = _screen_buckets(statistics, workspace, ranks, max_rank, floor, best_gain)
    else:
        row_keys = slice_unchecked(workspace.keys, omits_floor, n_keys)
        if not has_few_ranks:
            sort_ranks(ranks, max_rank, row_keys, workspace.scratch_keys, workspace.counters)
        if is_category and not has_few_ranks:
            max_rank = _compact_ranks(row_keys, ranks)
        if is_category or has_few_ranks:
            n_keys = fill_buckets(statistics, workspace, ranks, max_rank)
        elif omits_floor:
            _call_fill_buckets(statistics, workspace, ranks, max_rank, _SINGLE_BUCKET_SHIFT)
            for index in range(n_keys):
                position = workspace.open_positions[get_key_position(row_keys[index])]
                row_keys[index] = make_key(get_key_rank(row_keys[index]), position)
            n_keys += 1
    if omits_floor:
        workspace.keys[0] = make_key(floor, BUCKET_POSITION_OFFSET)
    keys = slice_unchecked(workspace.keys, 0, n_keys)
    cardinality_penalty = (
        _compute_cardinality_penalty(statistics, workspace, n_keys) if is_category else 0.0
    )
    if is_category:
        if cardinality_penalty and statistics.cost - cardinality_penalty <= best_gain:
            return RankSplit(best_gain, 0, HEAVIER)
        _order_categories(statistics, workspace, keys)
    candidate = sweep_missing_directions(
        statistics, workspace, keys, best_gain + cardinality_penalty
    )
    candidate = RankSplit(
        candidate.gain - cardinality_penalty, candidate.last_left, candidate.missing
    )
    if is_category and candidate.last_left:
        return _renumber_categories(workspace, keys, ranks, candidate)
    return candidate


@inline
def _omit_floor_rows(workspace: SplitWorkspace, ranks: UInt32Array, floor: int) -> int:
    """Write the ranks above `floor` and their positions to the open rows; return their count."""
    count = np.uint64(0)
    for position in range(len(ranks)):
        rank = ranks[position]
        workspace.open_ranks[count], workspace.open_positions[count] = rank, position
        count += np.uint64(rank > floor)
    return to_int64(count)


@inline
def _call_fill_buckets(
    statistics: NodeStatistics,
    workspace: SplitWorkspace,
    ranks: UInt32Array,
    max_rank: int,
    shift: int,
) -> int:
    arguments = statistics, ranks, workspace.open_positions, max_rank, shift, workspace.nonempty
    n_nonempty: int = call_address(workspace.kernels.fill_buckets, arguments, 0)
    return n_nonempty


@inline
def _compute_cardinality_penalty(
    statistics: NodeStatistics, workspace: SplitWorkspace, n_categories: int
) -> float:
    """Return the expected gain on noise: `cost / n_rows` per category, as in adjusted R²."""
    if not (workspace.category_penalty and statistics.cost > 0.0):
        return 0.0
    fraction = max(n_categories - _UNPENALIZED_CATEGORIES, 0) / len(statistics.records)
    return workspace.category_penalty * fraction * statistics.cost


@inline
def fill_buckets(
    statistics: NodeStatistics, workspace: SplitWorkspace, ranks: UInt32Array, max_rank: int
) -> int:
    """Accumulate rows by rank, write a key per nonempty bucket, and return the key count."""
    n_nonempty = _call_fill_buckets(statistics, workspace, ranks, max_rank, 0)
    for index in range(n_nonempty):
        workspace.keys[index] = make_key(
            workspace.nonempty[index], BUCKET_POSITION_OFFSET + workspace.nonempty[index]
        )
    return n_nonempty


@inline
def sweep_missing_directions(
    statistics: NodeStatistics, workspace: SplitWorkspace, keys: SortKeys, best_gain: float
) -> RankSplit:
    """Try missing values on each side. They sort first, so skipping them leaves them right."""
    n_missing = 0
    while n_missing < len(keys) and get_key_rank(keys[n_missing]) == 0:
        n_missing += 1
    best = RankSplit(best_gain, 0, HEAVIER)
    for direction in range(2 if n_missing else 1):
        skipped = 0 if direction else n_missing
        swept = slice_unchecked(keys, skipped, len(keys) - skipped)
        gain, last = call_address(workspace.kernels.sweep, (statistics, swept, best.gain), (0.0, 0))
        # Only missing values on the left would mirror the first direction's last split.
        if last >= 0 and get_key_rank(swept[last]) > 0:
            missing = LEFT if direction else RIGHT if n_missing else HEAVIER
            best = RankSplit(gain, to_int64(get_key_rank(swept[last])), missing)
    return best


@inline
def _screen_buckets(
    statistics: NodeStatistics,
    workspace: SplitWorkspace,
    ranks: UInt32Array,
    max_rank: int,
    floor: int,
    best_gain: float,
) -> int:
    """Write a key per row of each open bucket and one per closed bucket; return the key count.

    This is branch and bound: a bucket is open if its upper bound reaches `best_gain`.
    """
    n_buckets = min(
        len(ranks) // _MIN_ROWS_PER_BUCKET, int(_BUCKETS_PER_SQRT_ROWS * np.sqrt(len(ranks)))
    )
    shift = get_bit_length(max_rank // min(n_buckets, len(workspace.nonempty) - 2))
    n_nonempty = _call_fill_buckets(statistics, workspace, ranks, max_rank, shift)
    nonempty, bounds, is_open = (
        slice_unchecked(workspace.nonempty, 0, n_nonempty),
        workspace.bucket_floats,
        workspace.bucket_integers,
    )
    for index in range(n_nonempty):
        bounds[index] = -np.inf
    for skipped in range(2 if nonempty[0] == 0 and floor == 0 else 1):
        swept, swept_bounds = (
            slice_unchecked(nonempty, skipped, n_nonempty - skipped),
            slice_unchecked(bounds, skipped, n_nonempty - skipped),
        )
        best_gain = max(
            best_gain,
            call_address(
                workspace.kernels.bound_buckets,
                (statistics, swept, workspace.min_impurity, swept_bounds),
                0.0,
            ),
        )
    n_open = 0
    for index in range(n_nonempty):
        is_open[nonempty[index]] = (bounds[index] >= best_gain) & (nonempty[index] > 0)
        n_open += is_open[nonempty[index]]
    if n_open == 0 and not (floor and bounds[0] >= best_gain):  # a split can follow the floor
        return 0
    n_rows, omits_floor = np.uint64(0), len(ranks) < len(statistics.records)
    for index in range(len(ranks)):  # in place, if `omits_floor`
        rank = ranks[index]
        position = workspace.open_positions[index] if omits_floor else np.uint32(index)
        workspace.open_ranks[n_rows], workspace.open_positions[n_rows] = rank, position
        n_rows += np.uint64(is_open[np.uint64(get_bucket_index(rank, shift))])
    open_ranks = slice_unchecked(workspace.open_ranks, 0, n_rows)
    sort_ranks(open_ranks, max_rank, workspace.keys, workspace.scratch_keys, workspace.counters)
    n_keys: int = len(open_ranks) + n_nonempty - n_open
    _insert_closed_buckets(workspace, nonempty, shift, max_rank, len(open_ranks), n_keys)
    return n_keys


@inline
def _insert_closed_buckets(
    workspace: SplitWorkspace,
    nonempty: UInt32Array,
    shift: int,
    max_rank: int,
    n_rows: int,
    n_keys: int,
) -> None:
    """Merge backward. A closed bucket takes the next key's rank, so no split follows it."""
    keys, rank = workspace.keys, max_rank
    for index in range(len(nonempty) - 1, -1, -1):
        bucket = nonempty[index]
        if not workspace.bucket_integers[bucket]:
            n_keys -= 1
            keys[np.uint64(n_keys)] = make_key(
                rank if bucket else 0, BUCKET_POSITION_OFFSET + bucket
            )
            continue
        while (
            n_rows and get_bucket_index(get_key_rank(keys[np.uint64(n_rows - 1)]), shift) == bucket
        ):
            n_rows, n_keys = n_rows - 1, n_keys - 1
            key = keys[np.uint64(n_rows)]
            rank = to_int64(get_key_rank(key))
            keys[np.uint64(n_keys)] = make_key(
                rank, workspace.open_positions[get_key_position(key)]
            )


@inline
def _compact_ranks(keys: SortKeys, ranks: UInt32Array) -> int:
    """Renumber `ranks` consecutively and return the maximum."""
    max_rank, previous = 0, np.uint32(0)
    for index in range(len(keys)):
        max_rank += get_key_rank(keys[index]) != previous
        previous = get_key_rank(keys[index])
        ranks[get_key_position(keys[index])] = max_rank
    return max_rank


@inline
def _order_categories(
    statistics: NodeStatistics, workspace: SplitWorkspace, keys: SortKeys
) -> None:
    """Sort the nonempty buckets' keys by `Criterion.order`, with missing as one more category.

    Sort values are quantized to 2⁻²⁵ of their range, so that `sort_ranks` can sort them.
    """
    count, sort_values = len(keys), workspace.bucket_floats
    nonempty, ranks = (
        slice_unchecked(workspace.nonempty, 0, count),
        slice_unchecked(workspace.bucket_integers, 0, count),
    )
    call_address(workspace.kernels.order_buckets, (statistics, nonempty, sort_values), 0)
    low, high = np.inf, -np.inf
    for index in range(count):
        low, high = min(low, sort_values[index]), max(high, sort_values[index])
    for index in range(count):
        fraction = (sort_values[index] - low) / (high - low)
        ranks[index] = fraction * MAX_SHORT_RANK if fraction > 0.0 else 0.0
    sort_ranks(ranks, MAX_SHORT_RANK, keys, workspace.scratch_keys, workspace.counters)
    for index in range(count):
        keys[index] = make_key(
            index + 1, BUCKET_POSITION_OFFSET + nonempty[get_key_position(keys[index])]
        )


@inline
def _renumber_categories(
    workspace: SplitWorkspace, keys: SortKeys, ranks: UInt32Array, candidate: RankSplit
) -> RankSplit:
    """Replace each rank with its category's sorted index, and set the missing direction."""
    category_order = workspace.bucket_integers
    for index in range(len(keys)):
        category_order[np.uint32(get_key_position(keys[index]) - BUCKET_POSITION_OFFSET)] = (
            index + 1
        )
    for position in range(len(ranks)):
        ranks[position] = category_order[ranks[position]]
    if workspace.nonempty[0] > 0:
        return candidate
    return RankSplit(
        candidate.gain,
        candidate.last_left,
        LEFT if category_order[0] <= candidate.last_left else RIGHT,
    )
