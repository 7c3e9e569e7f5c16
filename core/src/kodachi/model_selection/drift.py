"""Detects the columns whose distribution has moved far from that of the training data."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kodachi.arrays import Booleans, Floats, Indices
from kodachi.data import Column
from kodachi.data.summary import BIN_COUNT, MISSING_BIN, OTHER_BIN, TrainingSummary
from kodachi.errors import format_names

# A normal distribution that shifts by 0.4 standard deviations has this distance.
_MIN_DISTANCE = 0.15
_FALSE_ALARM_PROBABILITY = 0.001  # for all columns together
_MAX_NAMED_CATEGORIES = 3


class Drift(NamedTuple):
    """The `values` of a column whose fraction of the rows has changed most since training."""

    column: str
    values: str
    training_fraction: float
    fraction: float

    def __str__(self) -> str:
        return (
            f"{self.column!r} is {self.values} in {self.fraction:.0%} of rows, "
            f"against {self.training_fraction:.0%} in training"
        )


def detect_drift(
    columns: Sequence[Column], summary: TrainingSummary, counts: Indices, effective_rows: float
) -> list[Drift]:
    """Return the columns whose histogram in `counts` is far from that in `summary`, worst first.

    The distance is the largest change in the fraction of rows in any range of bins (Kuiper), or in
    any set of categories (total variation). It must exceed both `_MIN_DISTANCE` and Hoeffding's
    bound on sampling error, which holds at any sample size.
    """
    variance = 1 / summary.effective_rows + 1 / effective_rows
    drifts = []
    for column, keys, expected_counts, observed_counts in zip(
        columns, summary.keys, summary.counts, counts, strict=True
    ):
        expected, observed = (each / each.sum() for each in (expected_counts, observed_counts))
        keys = keys[np.isfinite(keys)]
        bin_count, changes = len(keys) + 2, observed - expected
        if column.is_category or column.is_raw_only:
            is_selected, comparison_count = changes > 0, 2**bin_count
        else:
            is_selected, comparison_count = _select_range(changes), bin_count**2
        log_odds = math.log(comparison_count * len(columns) / _FALSE_ALARM_PROBABILITY)
        if abs(changes[is_selected].sum()) > max(_MIN_DISTANCE, math.sqrt(log_odds * variance / 2)):
            if abs(changes[MISSING_BIN]) > _MIN_DISTANCE:
                is_selected = np.arange(BIN_COUNT) == MISSING_BIN
            fractions = (float(each[is_selected].sum()) for each in (expected, observed))
            drifts.append(Drift(column.name, _describe_bins(column, keys, is_selected), *fractions))
    return sorted(drifts, key=lambda drift: -abs(drift.fraction - drift.training_fraction))


def _select_range(changes: Floats) -> Booleans:
    """Return the consecutive bins of values with the largest absolute sum of `changes`."""
    cumulative = np.concatenate([[0], np.cumsum(changes[:MISSING_BIN])])
    start, stop = sorted([cumulative.argmin(), cumulative.argmax()])
    return np.isin(np.arange(BIN_COUNT), np.flatnonzero(changes[start:stop]) + start)


def _describe_bins(column: Column, keys: Floats, is_selected: Booleans) -> str:
    bins = np.flatnonzero(is_selected)
    if column.is_category or column.is_raw_only or is_selected[MISSING_BIN]:
        labels = [column.format_value(keys[index]) for index in bins if index < len(keys)]
        parts = (
            format_names(labels[:_MAX_NAMED_CATEGORIES]),
            len(labels) > _MAX_NAMED_CATEGORIES and f"{len(labels) - _MAX_NAMED_CATEGORIES} others",
            is_selected[OTHER_BIN] and "a rare or new value",
            is_selected[MISSING_BIN] and "missing",
        )
        return " or ".join(part for part in parts if part and isinstance(part, str))
    edges = [-math.inf, *keys, *[math.inf] * BIN_COUNT]
    return _describe_range(column, edges[bins[0]], edges[bins[-1] + 1])


def _describe_range(column: Column, low: float, high: float) -> str:
    """Describe the values above `low` and up to `high`."""
    if column.kind == "boolean":
        return " or ".join(str(value) for value in (False, True) if low < value <= high)
    if column.kind == "number":
        # An edge next to a repeated value rounds to that value, which may be on either side.
        start, end = (float(f"{x:.6g}") if abs(x) > sys.float_info.min else 0 for x in (low, high))
        if low < start == end <= high:
            return f"{start:g}"
        low_text = f"{'at least' if start > low else 'above'} {start:g}"
        high_text = f"{'at most' if end <= high else 'below'} {end:g}"
    else:
        low_text, high_text = (
            f"after {column.format_value(low)}",
            f"up to {column.format_value(high)}",
        )
    bounds = (low, low_text), (high, high_text)
    return " and ".join(text for edge, text in bounds if math.isfinite(edge)) or "present"
