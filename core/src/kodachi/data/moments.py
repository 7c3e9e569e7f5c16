"""Weighted means, standard deviations and category weight sums, by the shifted-data algorithm."""

import math
from typing import NamedTuple

import numpy as np

from kodachi.arrays import Floats, Indices
from kodachi.compiling import inline, kernel
from kodachi.data.features import ColumnTable, read_cell, read_value_at

# Differences in this range can be squared. Others are first rescaled by a power of two.
_MIN_MAGNITUDE = 1e-120
_MAX_MAGNITUDE = 1e120
_RESCALE_FACTOR = 2.0**600
# Above this ratio of (mean - pivot)² to variance, cancellation loses three digits of the variance.
_MAX_SHIFT_VARIANCE_RATIO = 1e3


class CyclicWeights(NamedTuple):
    """Sample weights as `cycle[row % len(cycle)]`, so that uniform weights need no full array."""

    cycle: Floats
    n_rows: int


class Moments(NamedTuple):
    """The output of `compute_moments`. A column with an infinite value has deviation NaN."""

    means: Floats
    deviations: Floats
    offsets: Indices
    """Column `j` has `category_weights[offsets[j]:offsets[j + 1]]`, which is empty if numeric."""
    category_weights: Floats


@kernel(allocates=False)
def compute_moments(
    table: ColumnTable, weights: CyclicWeights, start: int, stop: int, out: Moments
) -> None:
    for column in range(start, stop):
        missing_index = out.offsets[column + 1] - 1
        if missing_index < out.offsets[column]:
            out.means[column], out.deviations[column] = _compute_mean_and_std(
                table, column, weights
            )
            continue
        for block_start in range(0, weights.n_rows, len(weights.cycle)):
            for row in range(min(len(weights.cycle), weights.n_rows - block_start)):
                code = read_cell(table, column, block_start + row)
                category_index = (
                    missing_index if math.isnan(code) else out.offsets[column] + np.int64(code)
                )
                out.category_weights[category_index] += weights.cycle[row]


@inline
def _compute_mean_and_std(
    table: ColumnTable, column: int, weights: CyclicWeights
) -> tuple[float, float]:
    """Sum differences from a value of the column, so that a constant has deviation exactly 0."""
    pivot, scale, row = np.nan, 1.0, 0
    while math.isnan(pivot):
        if row == weights.n_rows:
            return 0.0, 0.0
        if weights.cycle[row % len(weights.cycle)] > 0:
            pivot = read_cell(table, column, row)
        row += 1
    is_centered = False
    while True:
        absolute_sum, shift, mean_square = _sum_differences(table, column, weights, scale, pivot)
        variance = max(mean_square - shift * shift, 0.0)
        if scale == 1 and absolute_sum != 0 and not _MIN_MAGNITUDE < absolute_sum < _MAX_MAGNITUDE:
            scale = _RESCALE_FACTOR if absolute_sum <= _MIN_MAGNITUDE else 1 / _RESCALE_FACTOR
            pivot *= scale
        elif not math.isfinite(absolute_sum):
            return 0.0, np.nan
        elif not is_centered and shift * shift > _MAX_SHIFT_VARIANCE_RATIO * variance:
            pivot, is_centered = pivot + shift, True
        else:
            return (pivot + shift) / scale, math.sqrt(variance) / scale


@inline(fastmath=("reassoc", "contract"))
def _sum_differences(
    table: ColumnTable, column: int, weights: CyclicWeights, scale: float, pivot: float
) -> tuple[float, float, float]:
    """Return the absolute sum, weighted mean and mean square of the differences from `pivot`."""
    absolute_sum = weight_sum = weighted_sum = squared_sum = 0.0
    address, is_float32 = table.addresses[column], table.is_float32[column]
    for block_start in range(0, weights.n_rows, len(weights.cycle)):
        for row in range(min(len(weights.cycle), weights.n_rows - block_start)):
            value, weight = (
                read_value_at(address, is_float32, block_start + row),
                weights.cycle[row],
            )
            weight = 0.0 if math.isnan(value) else weight
            difference = _subtract_pivot(value, scale, pivot) if weight > 0 else 0.0
            absolute_sum += abs(difference)
            weight_sum += weight
            weighted_sum += weight * difference
            squared_sum += weight * difference * difference
    return absolute_sum, weighted_sum / weight_sum, squared_sum / weight_sum


@inline
def _subtract_pivot(value: float, scale: float, pivot: float) -> float:
    # A separate function: the caller's fastmath flags could move this subtraction after the sum.
    return value * scale - pivot
