"""The actual and the expected mean of the target, in bins of the prediction or of a column."""

import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Floats, Indices
from kodachi.data.frames import is_missing
from kodachi.errors import DataError, SettingError
from kodachi.model_selection.confidence_intervals import compute_wilson_interval
from kodachi.protocols import Outcomes

MAX_LEVELS = 12
"""A column with at most this many distinct values needs no binning."""

_BIN_COUNT_BOUNDS = (3, 10)
_ROWS_PER_BIN = 30


def has_single_response(outcomes: Outcomes) -> bool:
    """Return whether each row has one number to average: a value, or the positive class's."""
    return not outcomes.n_classes or outcomes.positive is not None


def compute_lift(outcomes: Outcomes, exposure: Floats | None) -> pl.DataFrame:
    """Return `actual`, `expected` and `weight` in bins of ascending prediction or rate."""
    _, expected, weights = responses = _get_responses(outcomes, exposure)
    # Rounded, because dividing by the exposure separates equal rates.
    return _average_by_bin(_assign_quantile_bins(expected.astype(np.float32), weights), *responses)


def compute_actual_and_expected(
    values: pl.Series, outcomes: Outcomes, exposure: Floats | None
) -> pl.DataFrame:
    """Return `value`, `actual`, `expected`, `weight` and `std_error` for rows that have a value.

    Numbers and times are binned, and `value` is each bin's median. Of other types, the most
    frequent values are kept.
    """
    if len(values) != len(outcomes.truth):
        raise DataError(f"`values` has {len(values):,} rows; expected {len(outcomes.truth):,}.")
    rows = np.flatnonzero(~is_missing(values).to_numpy())
    values = values.alias("value").gather(rows)
    actual, expected, weights = (each[rows] for each in _get_responses(outcomes, exposure))
    is_continuous = values.dtype.is_numeric() or values.dtype.is_temporal()
    values = values if is_continuous else values.cast(pl.String)
    bins = values.rank("dense").to_numpy().astype(np.int64) - 1
    if is_continuous and bins.max(initial=0) >= MAX_LEVELS:
        bins = _assign_quantile_bins(bins, weights)
    counts = np.bincount(bins)
    medians = values.sort().gather(np.cumsum(counts) - counts // 2 - 1)
    table = _average_by_bin(bins, actual, expected, weights).insert_column(0, medians)
    # Residuals are not centered, so that a bin of few rows does not appear precise.
    root_sums = np.sqrt(np.bincount(bins, (weights * (actual - expected)) ** 2))
    table = table.with_columns(std_error=pl.Series(root_sums) / table["weight"])
    return table.sort("weight", descending=True, maintain_order=True)[:MAX_LEVELS].sort("value")


def compute_coverage_by_width(outcomes: Outcomes, bounds: pl.DataFrame) -> pl.DataFrame:
    """Return the mean `width`, `coverage` and its Wilson interval, in bins of ascending width."""
    truth, _, weights = _get_responses(outcomes, None)
    lower, upper = bounds.to_numpy().T
    widths, is_covered = upper - lower, (lower <= truth) & (truth <= upper)
    bins = _assign_quantile_bins(widths.astype(np.float32), weights)
    table = _average_by_bin(bins, is_covered, widths, weights)
    row_counts = np.ceil(table["weight"].to_numpy() ** 2 / np.bincount(bins, weights**2))  # Kish
    low, high = zip(
        *map(compute_wilson_interval, table["actual"], row_counts, strict=True), strict=True
    )
    return pl.DataFrame(
        {"width": table["expected"], "coverage": table["actual"], "low": low, "high": high}
    )


def _get_responses(outcomes: Outcomes, exposure: Floats | None) -> tuple[Floats, Floats, Floats]:
    """Return each row's actual and expected response, per unit of any exposure, and its weight."""
    if not has_single_response(outcomes):
        raise SettingError("This plot requires a regression target or a `positive` class.")
    actual, expected = outcomes.truth, outcomes.predicted
    if outcomes.n_classes:
        actual, expected = actual == outcomes.positive, expected[:, outcomes.positive]
    weights = np.ones(len(actual)) if outcomes.weights is None else outcomes.weights
    if exposure is None:
        return actual, expected, weights
    return actual / exposure, expected / exposure, weights * exposure


def _assign_quantile_bins(values: AnyArray, weights: Floats) -> Indices:
    """Return dense bin codes of about equal weight. Equal values share a bin."""
    bin_count = int(np.clip(len(values) // _ROWS_PER_BIN, *_BIN_COUNT_BOUNDS))
    codes = np.unique(values, return_inverse=True)[1]
    weight_sums = np.bincount(codes, weights)
    # A dominant value, such as 0 in a sparse column, leaves the other bins to the rest.
    weight_sums = np.minimum(weight_sums, weight_sums.sum() / bin_count)
    midpoints = (np.cumsum(weight_sums) - weight_sums / 2) / weight_sums.sum()
    bins = np.unique(np.floor(midpoints * bin_count), return_inverse=True)[1]
    return bins[codes].astype(np.int64)


def _average_by_bin(
    bins: Indices, actual: AnyArray, expected: Floats, weights: Floats
) -> pl.DataFrame:
    weight_sums = np.bincount(bins, weights)
    return pl.DataFrame(
        {
            "actual": np.bincount(bins, weights * actual) / weight_sums,
            "expected": np.bincount(bins, weights * expected) / weight_sums,
            "weight": weight_sums,
        }
    )
