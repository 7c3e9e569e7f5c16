"""Gradient histograms and row partitioning on binned features.

The caller packs a row's statistics into one int64, its packed gradient. A histogram update is then
one integer addition, and sums are deterministic for any order and thread count.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from llvmlite import ir
lazy from numba import types
lazy from numba.core import cgutils

from kodachi.arrays import Bytes, Indices, as_read_only
from kodachi.compiling import inline, intrinsic, kernel
from kodachi.compiling.intrinsics import emit_prefetch
from kodachi.runtime import Context

type PackedGradients = NDArray[np.int64]

CELLS_PER_COLUMN = 264
"""256 bins plus one cache line of padding, to avoid cache set conflicts between columns."""

_MAX_PANEL_COLUMNS = 32
# The histograms of a narrow panel fit in a 32 KiB L1 cache. With more rows than stay in the outer
# caches, it matters more that a wide panel holds a row in fewer cache lines.
_MAX_NARROW_PANEL_COLUMNS, _MAX_NARROW_PANEL_ROWS = 16, 150_000
_PREFETCH_ROWS = 24
_ROWS_PER_TASK = 2**16
_TILE_ROWS = 512

type RowIndices = NDArray[np.uint32]


def arrange_in_panels(by_column: Bytes, columns: Indices, context: Context) -> Bytes:
    """Return the bins of `columns` in row-major panels, of shape (n_panels, n_rows, width).

    A panel's row is contiguous and its histograms fit in cache. The last panel may have padding.

    Args:
        by_column: Bin indices, as in `Bins.by_column`.
        columns: The column indices to include.
        context: The thread pool to use.

    Examples:
        >>> from kodachi.trees import arrange_in_panels
        >>> arrange_in_panels(np.ones((2, 5), np.uint8), np.arange(2), kd.Context()).shape
        (1, 5, 2)
    """
    n_rows = by_column.shape[1]
    is_narrow = n_rows <= _MAX_NARROW_PANEL_ROWS
    max_width = _MAX_NARROW_PANEL_COLUMNS if is_narrow else _MAX_PANEL_COLUMNS
    n_panels = max(1, -(-len(columns) // max_width))
    panels = np.empty((n_panels, n_rows, max(1, -(-len(columns) // n_panels))), np.uint8)
    context.map_blocks(
        lambda start, stop: _transpose_bins(by_column, columns, start, stop, panels),
        n_rows,
        _ROWS_PER_TASK,
    )
    return as_read_only(panels)


@kernel(allocates=False)
def _transpose_bins(
    by_column: Bytes, columns: Indices, start: int, stop: int, panels: Bytes
) -> None:
    width = panels.shape[2]
    for first in range(start, stop, _TILE_ROWS):
        for index in range(len(columns)):
            source = by_column[columns[index], first : min(first + _TILE_ROWS, stop)]
            target = panels[index // width, first:, index % width]
            for offset in range(len(source)):
                target[offset] = source[offset]


@inline
def add_rows(
    panel: Bytes,
    first: int | np.int64,
    rows: RowIndices,
    gradients: PackedGradients,
    histograms: PackedGradients,
) -> None:
    """Accumulate the packed gradients of `rows` into one histogram per column.

    Args:
        panel: One panel from `arrange_in_panels`.
        first: The panel column of the first histogram.
        rows: The row indices to add.
        gradients: The packed gradient of every row.
        histograms: The output, of shape (n_columns, `CELLS_PER_COLUMN`).

    Examples:
        >>> from kodachi.compiling import kernel
        >>> from kodachi.trees import CELLS_PER_COLUMN, add_rows
        >>> histograms = np.zeros((1, CELLS_PER_COLUMN), np.int64)
        >>> panel, rows = np.ones((2, 1), np.uint8), np.arange(2, dtype=np.uint32)
        >>> kernel(lambda *args: add_rows(*args))(panel, 0, rows, np.array([3, 4]), histograms)
        >>> histograms[0, :2].tolist()
        [0, 7]
    """
    zero, n_early = np.int64(0), max(len(rows) - _PREFETCH_ROWS, 0)
    row_ranges = (zero, n_early, np.int64(_PREFETCH_ROWS)), (n_early, len(rows), zero)
    for column in range(0, len(histograms), _MAX_PANEL_COLUMNS):
        cells = histograms[column : column + _MAX_PANEL_COLUMNS]
        # The last rows have none to prefetch.
        for start, stop, distance in row_ranges:
            _add_rows_unrolled(panel, first + column, rows[start:stop], distance, gradients, cells)


@intrinsic
def _add_rows_unrolled(
    typing_context: Any,
    panel: Any,
    first: Any,
    rows: Any,
    distance: Any,
    gradients: Any,
    histograms: Any,
) -> Any:
    """`add_rows` for up to `_MAX_PANEL_COLUMNS`, prefetching `distance` rows ahead."""
    if any(array.layout != "C" for array in (panel, rows, gradients, histograms)):
        return None

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        panel_array, row_array, gradient_array, cell_array = (
            context.make_array(signature.args[index])(context, builder, args[index])
            for index in (0, 2, 4, 5)
        )
        int64, width = ir.IntType(64), builder.extract_value(panel_array.shape, 1)
        first_bins = builder.gep(panel_array.data, [args[1]])
        n_columns = builder.extract_value(cell_array.shape, 0)
        last_column = builder.sub(n_columns, int64(1))

        def emit_row_pointers(position: Any) -> tuple[Any, Any]:
            row = builder.zext(builder.load(builder.gep(row_array.data, [position])), int64)
            bins = builder.gep(first_bins, [builder.mul(row, width)])
            return bins, builder.gep(gradient_array.data, [row])

        with cgutils.for_range(builder, row_array.nitems) as loop:
            bins, gradient = emit_row_pointers(builder.add(loop.index, args[3]))
            for pointer in (bins, builder.gep(bins, [last_column]), gradient):
                emit_prefetch(builder, pointer)
            bins, gradient = emit_row_pointers(loop.index)
            _emit_row_update(builder, bins, builder.load(gradient), cell_array.data, n_columns)
        return context.get_dummy_value()

    return types.void(panel, types.int64, rows, types.int64, gradients, histograms), generate_code


def _emit_row_update(builder: Any, bins: Any, gradient: Any, cells: Any, n_columns: Any) -> None:
    """Emit the addition of `gradient` to one cell in each of `n_columns` histograms.

    The loop over the columns is unrolled, and entered through a jump table (Duff's device), so one
    copy serves every column count. Bins are loaded in little-endian pairs, which saves loads.
    """
    int64 = ir.IntType(64)
    blocks = [builder.append_basic_block() for _ in range(_MAX_PANEL_COLUMNS + 1)]
    switch = builder.switch(n_columns, builder.append_basic_block())
    with builder.goto_block(switch.default):
        builder.unreachable()
    for stop in range(1, _MAX_PANEL_COLUMNS + 1):
        start = (stop - 1) // 2 * 2
        switch.add_case(int64(stop), blocks[stop])
        builder.position_at_end(blocks[stop])
        pointer_type = ir.IntType(8 * (stop - start)).as_pointer()
        pointer = builder.bitcast(builder.gep(bins, [int64(start)]), pointer_type)
        pair = builder.zext(builder.load(pointer, align=1), int64)
        for column in range(start, stop):
            bin_index = builder.and_(builder.lshr(pair, int64(8 * (column - start))), int64(0xFF))
            cell = builder.gep(cells, [builder.add(bin_index, int64(column * CELLS_PER_COLUMN))])
            builder.store(builder.add(builder.load(cell), gradient), cell)
        builder.branch(blocks[start])
    builder.position_at_end(blocks[0])


@inline
def cumulate(cells: PackedGradients) -> None:
    """Replace a histogram with its prefix sums: the left child's total for each threshold.

    Args:
        cells: The histogram, modified in place.

    Examples:
        >>> from kodachi.compiling import kernel
        >>> from kodachi.trees import cumulate
        >>> cells = np.array([1, 2, 3])
        >>> kernel(lambda cells: cumulate(cells))(cells)
        >>> cells.tolist()
        [1, 3, 6]
    """
    total = 0
    for index in range(len(cells)):
        total += cells[index]
        cells[index] = total


@inline
def partition_by_bin(rows: RowIndices, bins: Bytes, goes_left: Bytes, scratch: RowIndices) -> int:
    """Stably partition `rows` in place, with the left child's rows first.

    Args:
        rows: The node's row indices.
        bins: The split column's bin index for every row.
        goes_left: Per bin, 1 if it goes to the left child and otherwise 0.
        scratch: A buffer at least as long as `rows`.

    Returns:
        The row count of the left child.

    Examples:
        >>> from kodachi.compiling import kernel
        >>> from kodachi.trees import partition_by_bin
        >>> rows, bins = np.arange(3, dtype=np.uint32), np.uint8([0, 1, 0])
        >>> partition = kernel(lambda *args: partition_by_bin(*args))
        >>> partition(rows, bins, np.uint8([0, 1]), rows.copy()), rows.tolist()
        (1, [1, 0, 2])
    """
    n_left, n_unrolled = np.uint64(0), np.uint64(len(rows) // 4 * 4)
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)
    for start in range(np.uint64(0), n_unrolled, np.uint64(4)):
        # Four rows are loaded first, because a load may wait for an earlier store's address.
        batch = rows[start], rows[start + one], rows[start + two], rows[start + three]
        is_left = (
            goes_left[bins[batch[0]]],
            goes_left[bins[batch[1]]],
            goes_left[bins[batch[2]]],
            goes_left[bins[batch[3]]],
        )
        for index in range(np.uint64(4)):
            # Write to both sides and advance one, because a branch here is unpredictable.
            rows[n_left] = scratch[start + index - n_left] = batch[index]
            n_left += is_left[index]
    for position in range(n_unrolled, np.uint64(len(rows))):
        rows[n_left] = scratch[position - n_left] = row = rows[position]
        n_left += goes_left[bins[row]]
    for index in range(np.uint64(len(rows)) - n_left):
        rows[n_left + index] = scratch[index]
    return np.int64(n_left)  # type: ignore[return-value]
