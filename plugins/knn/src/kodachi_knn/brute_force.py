"""Exact brute-force search: a float32 filter over all pairs, then float64 refinement.

Each point has a bound on its float32 rounding error, which gives each pair a lower and an upper
bound on its distance. A row whose lower bound exceeds the query's k-th smallest upper bound cannot
be a neighbor. The remaining candidates get their exact distance in float64.

Points are packed into panels of shape (n_fields, n_lanes), so that one vector load reads a field of
many points. The fields are `_BIAS`, `_ERROR_BOUND`, `_ONE_HOT_SCALE`, the category codes from
`_FIRST_CODE`, and then the numeric columns. A tile holds the estimates for one query panel against
one training panel.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import attrs
import numpy as np
from numpy.typing import NDArray
lazy from llvmlite import ir
lazy from numba import types
lazy from numba.core import cgutils

from kodachi.arrays import Bytes, Floats, Indices
from kodachi.compiling import broadcast_scalar, inline, intrinsic, kernel
from kodachi.runtime import Context
from kodachi_knn.distance import Points, compute_numeric_term, compute_reduced_distance
from kodachi_knn.simd import (
    allocate_aligned,
    emit_vector_pointer,
    make_threshold_mask,
    pop_lowest_bit,
)
from kodachi_knn.top_k import NeighborHeaps, push_neighbor, sort_heaps

type _Floats32 = NDArray[np.float32]

_BIAS, _ERROR_BOUND, _ONE_HOT_SCALE, _FIRST_CODE = range(4)
# A 6 × 64 tile fills 24 of the 32 AVX-512 registers. Other CPUs compute it 16 lanes at a time.
_TILE_QUERIES, _TILE_ROWS, _NARROW_LANES = 6, 64, 16

_SAMPLE_ROWS = 31
_MAX_SCALE_EXPONENT = 450
_FLOAT32_EPSILON = 2.0**-23
_UNDERFLOW_ERROR = 1e-30
_MAX_MAGNITUDE = 1e30
_INVERSE_GOLDEN_RATIO = 0.618

# A large batch of queries amortizes packing, so it packs a large table in chunks and keeps none.
_MAX_CHUNK_CELLS, _MIN_QUERIES_TO_REPACK = 2**22, 256
_CELLS_PER_PACKING_TASK = 2**19
_MAX_QUERIES_PER_TASK = 768
_CACHE_CELLS = 2**17
_MIN_OPERATIONS_PER_TASK, _MAX_OPERATIONS_PER_TASK = 2**22, 2**34

_mask_tile_row = make_threshold_mask(_TILE_ROWS)


class _Normalization(NamedTuple):
    """Centers and scales points to minimize float32 rounding error."""

    center: Floats
    scale: float
    """A power of two. A tile estimates the reduced distance times `scale² / 2`."""


class _Candidates(NamedTuple):
    """The filter's state for each query of one task."""

    upper_bounds: NeighborHeaps
    """The k smallest upper bounds so far."""
    thresholds: _Floats32
    """The k-th smallest upper bound minus the query's bias, which the tiles omit."""
    lower_bounds: Floats
    rows: Indices
    counts: Indices


class _Chunk(NamedTuple):
    """Packed training rows."""

    rows: Indices
    """The training row index of each lane of `panels`."""
    panels: _Floats32


@attrs.frozen(eq=False)
class BruteForceIndex:
    train: Points
    rows: Indices
    normalization: _Normalization
    _whole_table: list[_Chunk] = attrs.field(init=False, factory=list)

    @classmethod
    def build(cls, train: Points, rows: Indices, context: Context) -> Self:
        return cls(train, rows, _fit_normalization(train, rows))

    def search(self, queries: Points, k: int, context: Context) -> NeighborHeaps:
        heaps, upper_bounds = (NeighborHeaps.allocate(queries.n_rows, k) for _ in range(2))
        thresholds = np.full(queries.n_rows, np.inf, np.float32)

        def search_block(chunk: _Chunk, is_last: bool, start: int, stop: int) -> None:
            shape, block_heaps = (
                (stop - start, 3 * k + 2 * _TILE_ROWS),
                heaps.slice_queries(start, stop),
            )
            candidates = _Candidates(
                upper_bounds.slice_queries(start, stop),
                thresholds[start:stop],
                np.empty(shape),
                np.empty(shape, np.int64),
                np.zeros(stop - start, np.int64),
            )
            self._scan_chunk(
                chunk, queries.slice_rows(start, stop), candidates, block_heaps, context.stop_flag
            )
            if is_last:
                sort_heaps(block_heaps)

        n_chunks = self._choose_chunk_count(queries.n_rows)
        for index in range(n_chunks):
            chunk = self._get_chunk(index, n_chunks, context)
            context.map_blocks(
                functools.partial(search_block, chunk, index + 1 == n_chunks),
                queries.n_rows,
                _choose_block_size(chunk.panels, queries.n_rows, k, context.threads),
            )
            del chunk  # before the next one is allocated
        return heaps

    def _choose_chunk_count(self, n_queries: int) -> int:
        if self._whole_table or n_queries < _MIN_QUERIES_TO_REPACK:
            return 1
        n_cells = len(self.rows) * (_FIRST_CODE + self.train.n_columns)
        return min(-(-n_cells // _MAX_CHUNK_CELLS), len(self.rows))

    def _get_chunk(self, index: int, n_chunks: int, context: Context) -> _Chunk:
        """Return every `n_chunks`-th row, so that each chunk of a sorted table spans its range."""
        if n_chunks > 1:
            return self._pack_rows(self.rows[index::n_chunks].copy(), context)
        if not self._whole_table:
            self._whole_table[:] = [self._pack_rows(self.rows, context)]
        return self._whole_table[0]

    def _pack_rows(self, rows: Indices, context: Context) -> _Chunk:
        panels = _allocate_panels(self.train, len(rows), _TILE_ROWS)
        context.map_blocks(
            lambda start, stop: _pack_panels(
                self.train,
                rows[start * _TILE_ROWS : stop * _TILE_ROWS],
                self.normalization,
                panels[start:stop],
            ),
            len(panels),
            max(1, _CELLS_PER_PACKING_TASK // panels[0].size),
        )
        return _Chunk(rows, panels)

    def _scan_chunk(
        self,
        chunk: _Chunk,
        queries: Points,
        candidates: _Candidates,
        heaps: NeighborHeaps,
        stop_flag: Bytes,
    ) -> None:
        query_panels = _allocate_panels(queries, queries.n_rows, _TILE_QUERIES)
        _pack_panels(queries, np.arange(queries.n_rows), self.normalization, query_panels)
        tile = allocate_aligned((_TILE_QUERIES, _TILE_ROWS), np.float32)
        index = self.train, chunk.rows, chunk.panels, _choose_coprime_stride(len(chunk.panels))
        _scan_panels(*index, queries, query_panels, tile, candidates, heaps, stop_flag)


def _choose_block_size(panels: _Floats32, n_queries: int, k: int, n_threads: int) -> int:
    """Return a query count that amortizes reading the panels, while its state fits in cache."""
    operations_per_query = panels.size
    max_size = min(
        _MAX_QUERIES_PER_TASK,
        _CACHE_CELLS // (panels.shape[1] + 8 * k) * 2,
        _MAX_OPERATIONS_PER_TASK // operations_per_query,
    )
    min_size = min(max_size, _MIN_OPERATIONS_PER_TASK / operations_per_query)
    n_tasks = math.ceil(n_queries / max(max_size, _TILE_QUERIES) / n_threads) * n_threads
    return math.ceil(max(n_queries / n_tasks, min_size, 1) / _TILE_QUERIES) * _TILE_QUERIES


def _fit_normalization(train: Points, rows: Indices) -> _Normalization:
    """Use a sample's median and interquartile range, so an outlier affects only its own pairs."""
    sample = rows[:: max(1, len(rows) // _SAMPLE_ROWS)]
    sorted_values = np.sort(train.numeric[sample], axis=0)
    quartile = len(sample) // 4
    spread = float((sorted_values[-1 - quartile] - sorted_values[quartile]).max(initial=0))
    spread = spread or float((sorted_values[-1] - sorted_values[0]).max(initial=0))
    one_hot_scale = train.one_hot_scales[sample].max() if train.codes.size else 0.0
    magnitude = max(math.sqrt(spread) if train.is_manhattan else spread, one_hot_scale)
    scale = 2.0 ** min(-math.frexp(magnitude)[1], _MAX_SCALE_EXPONENT)
    return _Normalization(sorted_values[len(sample) // 2].copy(), scale)


def _allocate_panels(points: Points, n_rows: int, n_lanes: int) -> _Floats32:
    shape = -(-n_rows // n_lanes), _FIRST_CODE + points.n_columns, n_lanes
    return allocate_aligned(shape, np.float32)


def _choose_coprime_stride(n_panels: int) -> int:
    """Return a stride that visits each panel once, in scattered order.

    In sequential order, sorted training rows would update the heaps at every panel.
    """
    stride = int(n_panels * _INVERSE_GOLDEN_RATIO) + 1
    while math.gcd(stride, n_panels) > 1:
        stride += 1
    return stride


@kernel(fastmath=("reassoc",), allocates=False)
def _pack_panels(
    points: Points, rows: Indices, normalization: _Normalization, panels: _Floats32
) -> None:
    """Write `rows` to `panels`, each with its bias and error bound.

    Half the squared Euclidean distance is |x|²/2 + |y|²/2 - x·y. A point's bias is its own term,
    minus its error bound. Each float32 operation has an error of at most half an epsilon times the
    magnitudes of the two points. A point too large for float32 gets a NaN bias, which passes every
    threshold.
    """
    n_categorical, n_numeric = points.codes.shape[1], points.numeric.shape[1]
    n_lanes, (center, scale) = panels.shape[2], normalization
    numeric_scale = scale**2 / 2 if points.is_manhattan else scale
    for index in range(len(rows)):
        row, panel, lane = rows[index], panels[index // n_lanes], index % n_lanes
        magnitude = 0.0
        for column in range(n_numeric):
            value = _normalize_value(points.numeric[row, column], center[column], numeric_scale)
            panel[_FIRST_CODE + n_categorical + column, lane] = value
            magnitude += compute_numeric_term(value, points.is_manhattan)
        bias = 0.0 if points.is_manhattan else magnitude / 2
        for column in range(n_categorical):
            panel[_FIRST_CODE + column, lane] = points.codes[row, column]
            panel[_ONE_HOT_SCALE, lane] = points.one_hot_scales[row] * scale
            magnitude += (points.one_hot_scales[row] * scale) ** 2
        error_bound = (n_numeric + 12) * (_FLOAT32_EPSILON / 1.9 * magnitude + _UNDERFLOW_ERROR)
        panel[_ERROR_BOUND, lane] = error_bound
        panel[_BIAS, lane] = bias - error_bound if magnitude < _MAX_MAGNITUDE else np.nan


@inline
def _normalize_value(value: float, center: float, scale: float) -> float:
    """Separate from `_pack_panels`, whose `reassoc` flag must not apply to this subtraction."""
    return (value - center) * scale


@kernel(allocates=False)
def _scan_panels(
    train: Points,
    rows: Indices,
    panels: _Floats32,
    stride: int,
    queries: Points,
    query_panels: _Floats32,
    tile: _Floats32,
    candidates: _Candidates,
    heaps: NeighborHeaps,
    stop_flag: Bytes,
) -> None:
    first_numeric, n_queries = _FIRST_CODE + train.codes.shape[1], len(candidates.counts)
    for step in range(len(panels)):
        if stop_flag[0]:
            return
        panel_index = step * stride % len(panels)
        panel, panel_rows = panels[panel_index], rows[panel_index * _TILE_ROWS :]
        for query_panel_index in range(len(query_panels)):
            query_panel = query_panels[query_panel_index]
            first_query = query_panel_index * _TILE_QUERIES
            if train.is_manhattan:
                _fill_manhattan_tile(panel, query_panel, tile, first_numeric)
            else:
                _fill_euclidean_tile(panel, query_panel, tile, first_numeric)
            for lane in range(min(_TILE_QUERIES, n_queries - first_query)):
                query = first_query + lane
                mask = _mask_tile_row(tile[lane], candidates.thresholds[query])
                if mask:
                    bias = np.float64(query_panel[_BIAS, lane])
                    query_terms = bias, np.float64(query_panel[_ERROR_BOUND, lane])
                    error_bounds = panel[_ERROR_BOUND]
                    _add_candidates(
                        mask, tile[lane], error_bounds, panel_rows, query_terms, query, candidates
                    )
                    if candidates.counts[query] > candidates.rows.shape[1] - _TILE_ROWS:
                        _refine_candidates(train, queries, query, candidates, heaps)
    for query in range(n_queries):
        _refine_candidates(train, queries, query, candidates, heaps)


@inline
def _add_candidates(
    mask: np.uint64,
    estimates: _Floats32,
    error_bounds: _Floats32,
    rows: Indices,
    query_terms: tuple[float, float],
    query: int,
    candidates: _Candidates,
) -> None:
    """Append the panel's rows in `mask` whose lower bound is within the k-th upper bound."""
    (query_bias, query_error_bound), count = query_terms, candidates.counts[query]
    while mask:
        lane, mask = pop_lowest_bit(mask)
        lower_bound = estimates[lane] + query_bias
        if lane < len(rows) and not lower_bound > candidates.upper_bounds.distances[query, 0]:
            upper_bound = lower_bound + 2 * (query_error_bound + error_bounds[lane])
            push_neighbor(candidates.upper_bounds, query, upper_bound, rows[lane])
            candidates.lower_bounds[query, count] = lower_bound
            candidates.rows[query, count] = rows[lane]
            count += 1
    candidates.counts[query] = count
    candidates.thresholds[query] = candidates.upper_bounds.distances[query, 0] - query_bias


@inline
def _refine_candidates(
    train: Points, queries: Points, query: int, candidates: _Candidates, heaps: NeighborHeaps
) -> None:
    """Push the exact distances of the candidates that still pass the filter, and clear the list."""
    kth_upper_bound = candidates.upper_bounds.distances[query, 0]
    for index in range(candidates.counts[query]):
        if not candidates.lower_bounds[query, index] > kth_upper_bound:
            row = candidates.rows[query, index]
            push_neighbor(heaps, query, compute_reduced_distance(queries, query, train, row), row)
    candidates.counts[query] = 0


# The tile microkernel, in LLVM IR because LLVM does not derive its register blocking from loops.


def _emit_mismatch_count(builder: Any, total: Any, query: Any, rows: Any) -> Any:
    incremented = builder.fadd(total, total.type([1.0] * total.type.count))
    return builder.select(builder.fcmp_ordered("==", query, rows), total, incremented)


def _emit_subtract_product(builder: Any, total: Any, query: Any, rows: Any) -> Any:
    return builder.fsub(total, builder.fmul(query, rows, flags=["contract"]), flags=["contract"])


def _emit_add_absolute_difference(builder: Any, total: Any, query: Any, rows: Any) -> Any:
    signature, name = ir.FunctionType(total.type, [total.type]), f"llvm.fabs.v{total.type.count}f32"
    fabs = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.fadd(total, builder.call(fabs, [builder.fsub(query, rows)]))


def _emit_tile_lanes(builder: Any, emit_term: Callable[..., Any], start: Any, n_lanes: int) -> None:
    """Emit the tile columns `start:start + n_lanes`, with all accumulators in registers."""
    panel, query_panel, tile, first_numeric, n_fields = builder.function.args
    index = first_numeric.type

    def emit_pointer(data: Any, row: Any) -> Any:
        offset = builder.add(builder.mul(row, index(_TILE_ROWS)), start)
        return emit_vector_pointer(builder, data, offset, n_lanes)

    def accumulate_field(field: Any, emit_update: Callable[..., Any]) -> None:
        rows = builder.load(emit_pointer(panel, field), align=4)
        for lane, total in enumerate(totals):
            offset = builder.add(builder.mul(field, index(_TILE_QUERIES)), index(lane))
            value = builder.load(builder.gep(query_panel, [offset]))
            query = broadcast_scalar(builder, value, n_lanes)
            builder.store(emit_update(builder, builder.load(total), query, rows), total)

    def emit_categorical_term(builder: Any, n_mismatches: Any, query: Any, rows: Any) -> Any:
        return builder.fadd(biases, builder.fmul(builder.fmul(n_mismatches, query), rows))

    zeros = ir.VectorType(ir.FloatType(), n_lanes)(None)
    totals = [cgutils.alloca_once_value(builder, zeros) for _ in range(_TILE_QUERIES)]
    biases = builder.load(emit_pointer(panel, index(_BIAS)), align=4)
    has_codes = builder.icmp_signed(">", first_numeric, index(_FIRST_CODE))
    with builder.if_else(has_codes) as (then_branch, else_branch):
        with then_branch:
            with cgutils.for_range(builder, first_numeric, start=index(_FIRST_CODE)) as loop:
                accumulate_field(loop.index, _emit_mismatch_count)
            accumulate_field(index(_ONE_HOT_SCALE), emit_categorical_term)
        with else_branch:
            for total in totals:
                builder.store(biases, total)
    with cgutils.for_range(builder, n_fields, start=first_numeric) as loop:
        accumulate_field(loop.index, emit_term)
    for lane, total in enumerate(totals):
        builder.store(builder.load(total), emit_pointer(tile, index(lane)), align=4)


def _define_tile_function(
    module: Any, arguments: list[Any], emit_term: Callable[..., Any], n_lanes: int
) -> Any:
    """Define the microkernel as a function: inlined or unrolled, its accumulators would spill."""
    function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    function = ir.Function(module, function_type, module.get_unique_name("fill_tile"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    function.attributes.add("optsize")
    builder, index = ir.IRBuilder(function.append_basic_block()), arguments[-1].type
    with cgutils.for_range_slice(builder, index(0), index(_TILE_ROWS), index(n_lanes)) as (
        start,
        _,
    ):
        _emit_tile_lanes(builder, emit_term, start, n_lanes)
    builder.ret_void()
    return function


def _make_tile_intrinsic(emit_term: Callable[..., Any]) -> Callable[..., None]:
    """Return the intrinsic `fill_tile(panel, query_panel, tile, first_numeric)`.

    It sets `tile[query, row]` to the row's bias, plus the category mismatches times both one-hot
    scales, plus one `emit_term` per numeric column.
    """

    @intrinsic
    def fill_tile(
        typing_context: Any, panel: Any, query_panel: Any, tile: Any, first_numeric: Any
    ) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
            arrays = [
                context.make_array(array_type)(context, builder, value)
                for array_type, value in zip(signature.args[:3], values, strict=False)
            ]
            n_fields = builder.extract_value(arrays[0].shape, 0)
            arguments = [*(array.data for array in arrays), values[3], n_fields]
            has_avx512 = "+avx512f" in context.codegen().magic_tuple()[2]
            n_lanes = _TILE_ROWS if has_avx512 else _NARROW_LANES
            function = _define_tile_function(builder.module, arguments, emit_term, n_lanes)
            builder.call(function, arguments)

        return types.none(panel, query_panel, tile, types.intp), generate_code

    return fill_tile


_fill_euclidean_tile = _make_tile_intrinsic(_emit_subtract_product)
_fill_manhattan_tile = _make_tile_intrinsic(_emit_add_absolute_difference)
