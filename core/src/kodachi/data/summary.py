"""What a model file records about its training data: the baseline and a histogram per column."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from kodachi.arrays import AnyArray, Floats, Indices
from kodachi.data.columns import Column
from kodachi.data.features import Features
from kodachi.data.target import Target

MAX_KEYS = 20
"""The maximum number of bin edges, or of categories with their own bin, in a histogram."""
OTHER_BIN, MISSING_BIN = MAX_KEYS, MAX_KEYS + 1
BIN_COUNT = MAX_KEYS + 2

_MAX_QUANTILE_BINS = MAX_KEYS // 2
_MIN_BIN_ROWS = 10
_FLOAT32_TOLERANCE = 2.0**-22


@attrs.frozen(eq=False)
class TrainingSummary:
    """The summary of a model's training data. It has marginal counts only, and no rows.

    Args:
        baseline_outputs: The baseline's prediction: class frequencies, or the mean value or rate.
        keys: One row per feature, and a last one for the target: ascending bin edges or category
            codes, padded with infinity to `MAX_KEYS`.
        counts: The `BIN_COUNT` row counts of each histogram, in a sample of the training rows.
        effective_rows: The size of that sample, with each group counted as one row.
        weight: The name of the sample weight column, if any.
        group: The name of the group column, if any.
        time: The name of the time column, if any.
        baseline_bounds: The baseline's prediction interval, if the model has intervals.
    """

    baseline_outputs: Floats
    keys: Floats
    counts: Indices
    effective_rows: float
    weight: str | None = None
    group: str | None = None
    time: str | None = None
    baseline_bounds: Floats | None = None


class LazySummary:
    """A `TrainingSummary` that is computed on first use, so that a fit does not wait for it."""

    def __init__(self, source: TrainingSummary | Callable[[], TrainingSummary]) -> None:
        self._source = source

    @property
    def value(self) -> TrainingSummary:
        """The summary. Computing it releases the training rows that `source` refers to."""
        source = self._source
        self._source = summary = source if isinstance(source, TrainingSummary) else source()
        return summary

    def __reduce__(self) -> tuple[Any, ...]:
        return LazySummary, (self.value,)


def append_target(features: Features, target: Target, y: AnyArray) -> Features:
    """Return `features` with the encoded target `y` as the last column."""
    values = [*map(features.get_stored_column, range(features.n_columns)), y]
    columns = list_summarized_columns(features.columns, target)
    return Features(columns, values, features.n_rows, features.raw_columns)


def list_summarized_columns(columns: Sequence[Column], target: Target) -> list[Column]:
    """Return the column that each histogram describes."""
    kind: Any = "category" if target.classes else "number"
    return [*columns, Column(target.name, kind, tuple(map(str, target.classes)))]


def select_keys(features: Features) -> Floats:
    """Return the `TrainingSummary.keys` of a training sample."""
    keys = np.full((features.n_columns, MAX_KEYS), math.inf)
    for index, column in enumerate(features.columns):
        values = features.column(index)
        select = _select_categories if column.is_category else _select_edges
        selected = select(values[np.isfinite(values)])
        keys[index, : len(selected)] = selected
    return keys


def count_bins(features: Features, keys: Floats) -> Indices:
    """Return each column's histogram. A string without a code is in `OTHER_BIN`, not missing."""
    counts = np.empty((features.n_columns, BIN_COUNT), np.int64)
    for index, column in enumerate(features.columns):
        values = features.column(index)
        bins = np.searchsorted(keys[index], values)
        if column.is_category:
            bins[keys[index].take(bins, mode="clip") != values] = OTHER_BIN
        bins[np.isnan(values)] = MISSING_BIN
        if (strings := features.raw_columns.get(index)) is not None:
            bins[strings.is_not_null().to_numpy()] = OTHER_BIN
        counts[index] = np.bincount(bins, minlength=BIN_COUNT)
    return counts


def count_effective_rows(row_count: int, groups: Indices | None) -> float:
    """Return Kish's effective sample size if the rows of a group are perfectly correlated."""
    if groups is None:
        return float(row_count)
    return row_count**2 / float(np.square(np.bincount(groups), dtype=np.float64).sum())


def _select_categories(codes: Floats) -> Floats:
    distinct, counts = np.unique(codes, return_counts=True)
    top_categories = np.argsort(-counts, kind="stable")[:MAX_KEYS]
    return np.sort(distinct[top_categories[counts[top_categories] >= _MIN_BIN_ROWS]])


def _select_edges(values: Floats) -> Floats:
    """Return edges at the deciles: between two distinct values, or around a repeated one."""
    bin_count = min(_MAX_QUANTILE_BINS, len(values) // _MIN_BIN_ROWS)
    if bin_count < 2:
        return values[:0]
    halves = np.sort(values) / 2  # so that no sum or difference overflows
    positions = np.arange(1, bin_count) * len(values) // bin_count
    is_tie = halves[positions - 1] == halves[positions]
    edges = halves[positions - 1] + halves[positions]
    # The margin keeps a repeated value in its bin if one table has it as float32.
    gaps = np.diff(halves)
    margins = np.minimum(np.abs(edges) * _FLOAT32_TOLERANCE, gaps[gaps > 0].min(initial=math.inf))
    lower_edges = np.nextafter(edges - margins, -math.inf)[is_tie]
    return np.unique(np.concatenate([lower_edges, edges + margins * is_tie]))
