"""Order-preserving integer encodings of features: one-byte bins and exact dense ranks.

Bin 0 holds missing values. A column with at most `max_bins` distinct values has one bin per value,
in ascending order. Otherwise numeric values get equal-frequency bins, with an edge in each wide gap
between values, and the rarest categories go to the missing bin.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from kodachi.arrays import AnyArray, Bytes, Codes, Floats, Indices, as_read_only
from kodachi.compiling import allocate_stack_array, inline, kernel
from kodachi.data import ColumnTable, Features, copy_column
from kodachi.runtime import Context
from kodachi.trees.radix_sort import SortKeys, UInt32Array

MISSING_BIN = 0
MAX_BINS = 255
"""The maximum number of bins per column, excluding `MISSING_BIN`."""

_SAMPLE_ROWS = 2**16
_BIN_CELLS_PER_TASK = 2**17
_MIN_SAMPLE_VALUES_PER_BIN = 4
_TILE_ROWS = 256
# A gap is wide if it exceeds twice the median width of this many ranges of equally many values.
_GAP_REFERENCE_RANGES = 16
_MIN_BINS_PER_WIDE_GAP = 8

_RANK_CELLS_PER_TASK = 2**16
_MIN_ROWS_TO_HASH = 1_000
_SLOT_BITS = 14
_MAX_HASHED_VALUES = 2**_SLOT_BITS // 4
_FIBONACCI_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@attrs.frozen(eq=False)
class Bins:
    """Binned features. Every array is read-only.

    Args:
        by_column: Bin indices, of shape (n_columns, n_rows).
        n_bins: The bin count of each column, including `MISSING_BIN` even if it is empty.
        edges: Upper bin edges, of shape (n_columns, 256). `0 < bin <= b` is equivalent to `value <=
            edges[column, b]`, and the last edge is infinity. For a categorical column, the category
            code of bin `b`.

    Examples:
        >>> from kodachi.data import Column, Features
        >>> from kodachi.trees import bin_features
        >>> features = Features([Column("x")], [np.array([3.0, np.nan, 1.0])])
        >>> bin_features(features, kd.Context()).n_bins.tolist()
        [3]
    """

    by_column: Bytes
    n_bins: Codes
    edges: Floats


def bin_features(features: Features, context: Context, max_bins: int = MAX_BINS) -> Bins:
    """Return the quantile bins of `features`, cached for all models that share them.

    Args:
        features: The feature columns.
        context: The thread pool to use.
        max_bins: The maximum number of bins per column, excluding `MISSING_BIN`.

    Examples:
        >>> from kodachi.data import Column, Features
        >>> from kodachi.trees import bin_features
        >>> features = Features([Column("x")], [np.array([3.0, np.nan, 1.0])])
        >>> bin_features(features, kd.Context()).by_column.tolist()
        [[2, 0, 1]]
    """
    return features.shared((Bins, max_bins), lambda: _compute_bins(features, context, max_bins))


def _compute_bins(features: Features, context: Context, max_bins: int) -> Bins:
    by_column = np.empty((features.n_columns, features.n_rows), np.uint8)
    n_bins = np.empty(features.n_columns, np.int32)
    edges = np.full((features.n_columns, MAX_BINS + 1), np.inf)
    edges[:, MISSING_BIN] = -np.inf

    def bin_columns(start: int, stop: int) -> None:
        for index in range(start, stop):
            values, column = features.get_stored_column(index), features.columns[index]
            if column.is_category:
                binned_codes = _bin_categories(
                    values, len(column.categories), max_bins, by_column[index]
                )
                n_bins[index] = len(binned_codes) + 1
                edges[index, 1 : len(binned_codes) + 1] = binned_codes
            else:
                distinct, counts = _count_values(values, max_bins)
                wide_gaps = _find_wide_gaps(distinct, counts, max_bins)
                n_bins[index] = _compute_edges(distinct, counts, wide_gaps, max_bins, edges[index])
                _bin_numbers(features.table, index, edges[index], by_column[index])

    columns_per_task = max(1, _BIN_CELLS_PER_TASK // max(features.n_rows, 1))
    context.map_blocks(bin_columns, features.n_columns, columns_per_task)
    return Bins(as_read_only(by_column), as_read_only(n_bins), as_read_only(edges))


def _bin_categories(codes: AnyArray, n_categories: int, max_bins: int, out: Bytes) -> Indices:
    """Assign a bin to each of the `max_bins` most frequent categories; return their sorted
    codes.
    """
    filled_codes = np.fmin(codes, n_categories).astype(np.intp)  # NaN becomes n_categories
    counts = np.bincount(filled_codes, minlength=n_categories)[:n_categories]
    top_codes = np.argsort(-counts, kind="stable")[:max_bins]
    binned_codes = np.sort(top_codes[counts[top_codes] > 0])
    code_to_bin = np.full(n_categories + 1, MISSING_BIN, np.uint8)
    code_to_bin[binned_codes] = np.arange(1, len(binned_codes) + 1)
    code_to_bin.take(filled_codes, out=out, mode="clip")
    return binned_codes


def _count_values(values: AnyArray, max_bins: int) -> tuple[Floats, Indices]:
    """Return distinct values and counts, from a sample if it has far more than `max_bins`."""
    if len(values) > _SAMPLE_ROWS:
        # The extremes reveal a gap before outlying values that are too rare to be sampled.
        extremes = np.fmin.reduce(values), np.fmax.reduce(values)
        distinct, counts = _count_all_values(np.append(values[_sample_rows(len(values))], extremes))
        if len(distinct) > _MIN_SAMPLE_VALUES_PER_BIN * max_bins:
            return distinct, counts
    return _count_all_values(values)


@functools.lru_cache(maxsize=1)
def _sample_rows(n_rows: int) -> Indices:
    """Sample one row from each equal range, which avoids aliasing with periodic data."""
    bounds = np.arange(_SAMPLE_ROWS + 1) * n_rows // _SAMPLE_ROWS
    return np.random.default_rng(0).integers(bounds[:-1], bounds[1:])


def _count_all_values(values: AnyArray) -> tuple[Floats, Indices]:
    sorted_values = np.asarray(np.sort(values), np.float64)
    counts = np.empty(len(sorted_values), np.int64)
    n_distinct = _collapse_runs(sorted_values, counts)
    return sorted_values[:n_distinct], counts[:n_distinct]


@kernel(allocates=False)
def _collapse_runs(sorted_values: Floats, counts: Indices) -> int:
    """Move the distinct values to the front, and return how many there are. NaNs sort last."""
    n_distinct = run_start = 0
    for position in range(len(sorted_values)):
        value = sorted_values[position]
        if np.isnan(value):
            break
        if position + 1 == len(sorted_values) or sorted_values[position + 1] != value:
            sorted_values[n_distinct] = value
            counts[n_distinct] = position + 1 - run_start
            n_distinct += 1
            run_start = position + 1
    return n_distinct


def _find_wide_gaps(distinct: Floats, counts: Indices, max_bins: int) -> Indices:
    """Return the ascending indices of the `distinct` values that a wide gap follows."""
    max_gaps = max_bins // _MIN_BINS_PER_WIDE_GAP
    if len(distinct) <= max_bins or not max_gaps:
        return np.empty(0, np.int64)
    with np.errstate(over="ignore"):
        bounds = distinct[:: max(1, len(distinct) // _GAP_REFERENCE_RANGES)]
        widths, gaps = np.sort(bounds[1:] - bounds[:-1]), distinct[1:] - distinct[:-1]
        indices = np.flatnonzero(gaps > 2 * widths[len(widths) // 2])
        if len(indices) <= max_gaps:
            return indices
        # A gap matters in proportion to the rows that it separates from the majority.
        rows_below = counts.cumsum()[indices]
        priorities = gaps[indices] * np.minimum(rows_below, counts.sum() - rows_below)
    return np.sort(indices[np.argsort(-priorities, kind="stable")[:max_gaps]])


@kernel(allocates=False)
def _compute_edges(
    distinct: Floats, counts: Indices, wide_gaps: Indices, max_bins: int, edges: Floats
) -> int:
    """Write equal-frequency bin edges, including one per wide gap, and return the bin count."""
    if len(distinct) == 0:
        return 1
    capacity = _compute_bin_capacity(counts, max_bins)
    remaining, bin_size, bin_index, n_gaps = capacity * max_bins, 0.0, 1, len(wide_gaps)
    for index in range(len(distinct) - 1):
        is_gap = n_gaps > 0 and wide_gaps[-n_gaps] == index
        n_gaps -= is_gap
        bins_after = max_bins - bin_index - n_gaps  # one is reserved for each later gap
        if bins_after == 0:
            continue
        bin_size += min(counts[index], capacity)
        next_count = min(counts[index + 1], capacity)
        is_full = bin_size + next_count / 2 > remaining / (bins_after + 1)
        is_heavy = counts[index] >= capacity or next_count >= capacity
        if is_gap or is_full or is_heavy or len(distinct) - 1 - index <= bins_after + n_gaps:
            edges[bin_index] = compute_midpoint(distinct[index], distinct[index + 1])
            remaining -= bin_size
            bin_size = 0.0
            bin_index += 1
    return bin_index + 1


@inline
def _compute_bin_capacity(counts: Indices, max_bins: int) -> float:
    """Return the target rows per bin, given that a more frequent value still takes one bin."""
    if len(counts) <= max_bins:
        return 1.0
    size = np.inf
    while True:
        n_heavy = light_rows = 0
        for index in range(len(counts)):
            n_heavy += counts[index] >= size
            light_rows += counts[index] * (counts[index] < size)
        next_size = light_rows / (max_bins - n_heavy)
        if not next_size < size:
            return size
        size = next_size


@inline
def compute_midpoint(low: float, high: float) -> float:
    midpoint = low / 2 + high / 2
    return midpoint if low <= midpoint < high else low


@kernel(allocates=False)
def _bin_numbers(table: ColumnTable, column: int, edges: Floats, out: Bytes) -> None:
    tile, lower_bin = (
        allocate_stack_array(_TILE_ROWS, np.float64),
        allocate_stack_array(_TILE_ROWS, np.uint64),
    )
    for start in range(0, len(out), _TILE_ROWS):
        bins = out[start : start + _TILE_ROWS]
        copy_column(table, column, start, len(bins), tile)
        # Binary search for all rows in lockstep, so that their loads overlap.
        for row in range(len(bins)):
            lower_bin[row] = 128 * (edges[128] < tile[row])
        for depth in range(7):
            step = np.uint64(64 >> depth)
            for row in range(len(bins)):
                lower_bin[row] += step * np.uint64(edges[lower_bin[row] + step] < tile[row])
        for row in range(len(bins)):
            bins[row] = MISSING_BIN if np.isnan(tile[row]) else lower_bin[row] + np.uint64(1)


class FeatureRanks(NamedTuple):
    """The dense rank of each cell: 0 if it is missing, otherwise from 1 in value order.

    It holds raw addresses, so it is valid only while its `Features` is alive.

    Args:
        addresses: The address of each column's rank array.
        item_sizes: The bytes per rank of each column.
        edges: As in `Bins`. Empty if each rank is one distinct value.
        by_row: A row-major copy of the one-byte columns, which a small node reads in fewer cache
            lines. May be empty.

    Examples:
        >>> from kodachi.data import Column, Features
        >>> from kodachi.trees import ranked
        >>> features = Features([Column("x")], [np.array([3.0, np.nan, 1.0])])
        >>> ranked(features, kd.Context()).item_sizes.tolist()
        [1]
    """

    addresses: NDArray[np.uint64]
    item_sizes: Bytes
    edges: Floats
    by_row: Bytes


def ranked(features: Features, context: Context) -> FeatureRanks:
    """Return a rank per distinct value, cached for all trees that share `features`.

    Args:
        features: The feature columns.
        context: The thread pool to use.

    Examples:
        >>> from kodachi.data import Column, Features
        >>> from kodachi.trees import ranked
        >>> features = Features([Column("x")], [np.array([3.0, np.nan, 1.0])])
        >>> ranked(features, kd.Context()) is ranked(features, kd.Context())
        True
    """

    def compute_table() -> tuple[FeatureRanks, object]:
        ranks = _compute_dense_ranks(features, range(features.n_columns), context)
        return _build_rank_table(ranks, np.zeros((0, 0)), np.zeros((0, 0), np.uint8))

    return features.shared(ranked, compute_table)[0]


def binned(features: Features, context: Context, max_bins: int = MAX_BINS) -> FeatureRanks:
    """Return a rank per numeric bin and per category. Categories are never merged.

    Args:
        features: The feature columns.
        context: The thread pool to use.
        max_bins: The maximum number of bins per numeric column.

    Examples:
        >>> from kodachi.data import Column, Features
        >>> from kodachi.trees import binned
        >>> features = Features([Column("x")], [np.array([3.0, np.nan, 1.0])])
        >>> binned(features, kd.Context()).by_row.tolist()
        [[2], [0], [1]]
    """

    def compute_table() -> tuple[FeatureRanks, object]:
        bins = bin_features(features, context, max_bins)
        arrays = list(bins.by_column)
        high_cardinality = [
            i for i, c in enumerate(features.columns) if len(c.categories) > max_bins
        ]
        for index, ranks in zip(
            high_cardinality, _compute_dense_ranks(features, high_cardinality, context), strict=True
        ):
            arrays[index] = ranks
        by_row = np.empty(bins.by_column.shape[::-1], np.uint8)

        def transpose_block(start: int, stop: int) -> None:
            by_row[start:stop] = bins.by_column[:, start:stop].T

        context.map_blocks(transpose_block, len(by_row), _RANK_CELLS_PER_TASK // 8)
        return _build_rank_table(arrays, bins.edges, by_row)

    return features.shared((binned, max_bins), compute_table)[0]


def _build_rank_table(
    arrays: Sequence[AnyArray], edges: Floats, by_row: Bytes
) -> tuple[FeatureRanks, object]:
    """Return the table of `arrays`, and the references that keep its addresses valid."""
    addresses = np.array([array.ctypes.data for array in arrays], np.uint64)
    item_sizes = np.array([array.itemsize for array in arrays], np.uint8)
    return FeatureRanks(addresses, item_sizes, as_read_only(edges), by_row), arrays


def _compute_dense_ranks(
    features: Features, columns: Sequence[int], context: Context
) -> list[AnyArray]:
    """Return dense ranks in the smallest dtype per column, to reduce cache misses."""
    # One large allocation gets huge pages, which speed up random access.
    block = np.empty((len(columns), features.n_rows), np.min_scalar_type(features.n_rows))

    def rank_columns(start: int, stop: int) -> list[AnyArray]:
        ranks, arrays = np.empty(features.n_rows, np.uint32), []
        for index in range(start, stop):
            max_rank = _rank_column(features.column(columns[index]), ranks)
            arrays.append(block[index].view(np.min_scalar_type(max_rank))[: len(ranks)])
            arrays[-1][:] = ranks
        return arrays

    per_task = max(1, _RANK_CELLS_PER_TASK // max(features.n_rows, 1))
    return [
        array
        for block_arrays in context.map_blocks(rank_columns, len(columns), per_task)
        for array in block_arrays
    ]


def _rank_column(values: Floats, ranks: UInt32Array) -> int:
    """Fill `ranks` and return the maximum. Low-cardinality values are hashed before sorting."""
    if len(values) >= _MIN_ROWS_TO_HASH:
        distinct = np.empty(min(len(values) // 8, _MAX_HASHED_VALUES))
        count = _factorize_values(
            values.view(np.uint64),
            np.zeros(2**_SLOT_BITS, np.uint16),
            distinct.view(np.uint64),
            ranks,
        )
        if count:
            code_to_rank = np.empty(count, np.uint32)
            max_rank = _rank_by_sorting(as_read_only(distinct[:count]), code_to_rank)
            _map_codes(code_to_rank, ranks)
            return max_rank
    return _rank_by_sorting(values, ranks)


def _rank_by_sorting(values: Floats, ranks: UInt32Array) -> int:
    # NumPy disables its SIMD sort if the input contains NaN.
    return _rank_in_order(values, np.fmin(values, np.inf).argsort(), ranks)


@kernel(allocates=False)
def _rank_in_order(values: Floats, order: Indices, ranks: UInt32Array) -> int:
    rank, previous = 0, np.nan
    for position in range(len(order)):
        row = np.uint64(order[position])
        if np.isnan(values[row]):
            ranks[row] = 0
        else:
            rank += values[row] != previous
            previous = values[row]
            ranks[row] = rank
    return rank


@kernel(allocates=False)
def _factorize_values(
    values: SortKeys, slots: NDArray[np.uint16], distinct: SortKeys, codes: UInt32Array
) -> int:
    """Encode values by first appearance. Return their count, or 0 if `distinct` overflows."""
    count, mask = 0, np.uint64(len(slots) - 1)
    for row in range(len(values)):
        bits = values[row]
        slot = ((bits ^ (bits >> np.uint64(32))) * _FIBONACCI_HASH_MULTIPLIER) >> np.uint64(
            64 - _SLOT_BITS
        )
        while slots[slot] and distinct[np.uint64(slots[slot] - 1)] != bits:
            slot = (slot + np.uint64(1)) & mask
        if not slots[slot]:
            if count == len(distinct):
                return 0
            distinct[count] = bits
            count += 1
            slots[slot] = count
        codes[row] = slots[slot] - 1
    return count


@kernel(allocates=False)
def _map_codes(table: UInt32Array, codes: UInt32Array) -> None:
    for row in range(len(codes)):
        codes[row] = table[codes[row]]
