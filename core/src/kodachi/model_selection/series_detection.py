"""Finds the column that orders a time series, as opposed to a date that is only an attribute."""

import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Indices
from kodachi.data.frames import is_missing, is_text
from kodachi.model_selection.key_detection import (
    MIN_UNIQUE_FRACTION,
    is_discrete,
    sample_rows,
)
from kodachi.model_selection.target_agreement import TargetAgreement, sort_with_random_ties

_TIME_NAME_PATTERN = re.compile(r"(?i)t|time|timestamp|date|day|week|month|year|period|step")
_ATTRIBUTE_NAME_PATTERN = re.compile(r"(?i)birth|born|(^|[\W_])(dob|hired?)($|[\W_])")
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d.*)?")
_CALENDAR_FIELDS = ("year", "month", "day", "hour", "minute")

_MIN_TIMES = 8
_MAX_MISSING_FRACTION = 0.2
_MAX_SERIES_ROWS = 100_000
_MIN_REGULAR_FRACTION = 0.75
_STEP_TOLERANCE = 0.15  # months have 28 to 31 days
# Upper limits on the disagreement of consecutive rows, relative to random and to distant rows.
_MAX_RATIO_TO_RANDOM = 0.8
_MAX_RATIO_TO_DISTANT = 0.5
_DISTANT_LAG_FRACTION = 0.1
_MIN_STANDARD_ERRORS = 4

_MIN_ROWS_PER_SERIES = 5
_MAX_PANEL_COLUMNS = 6
_MAX_PANEL_KEYS = 3


class TimeAxis(NamedTuple):
    columns: tuple[str, ...]
    times: AnyArray
    """A number for each row. Rows without a time are the earliest, so they are never held out."""


def has_time_name(name: str) -> bool:
    return bool(_TIME_NAME_PATTERN.fullmatch(name))


def parse_text_times(values: pl.Series) -> pl.Series:
    """Return ISO 8601 text, which a plain `read_csv` leaves unparsed, as datetimes.

    Any other column is returned unchanged.
    """
    if not (is_text(values.dtype) and values.count()):
        return values
    if _ISO_DATE_PATTERN.fullmatch(values.drop_nulls()[0]):
        with suppress(pl.exceptions.ComputeError):  # no format matches
            return values.cast(pl.String).str.to_datetime(time_zone="UTC", strict=False)
    return values


def find_time_axis(
    columns: Mapping[str, pl.Series], target: TargetAgreement, rows: Indices
) -> TimeAxis | None:
    """Return the first time axis along which the target of `rows` is autocorrelated."""
    for names, values in _iter_time_candidates(columns):
        is_present = ~is_missing(values).to_numpy()
        if np.mean(~is_present) > _MAX_MISSING_FRACTION:
            continue
        times = values.to_physical().cast(pl.Float64).to_numpy()
        times = np.where(is_present, times, times[is_present].min())
        dated_rows = rows[is_present[rows]]
        other_columns = [each[dated_rows] for name, each in columns.items() if name not in names]
        is_date = values.dtype.is_temporal()
        if _is_series(times[dated_rows], other_columns, target.take(dated_rows), is_date=is_date):
            return TimeAxis(names, times)
    return None


def _iter_time_candidates(
    columns: Mapping[str, pl.Series],
) -> Iterator[tuple[tuple[str, ...], pl.Series]]:
    """Yield dates and datetimes, then year-month-day columns, then numbers named like a time."""
    for name, column in columns.items():
        values = parse_text_times(column)
        is_date = isinstance(values.dtype, pl.Date | pl.Datetime)
        if is_date and not _ATTRIBUTE_NAME_PATTERN.search(name):
            yield (name,), values
    numeric_names = {
        name.lower(): name for name, each in columns.items() if each.dtype.is_numeric()
    }
    fields = list(itertools.takewhile(numeric_names.__contains__, _CALENDAR_FIELDS))
    if len(fields) > 1:
        names = tuple(numeric_names[field] for field in fields)
        frame = pl.DataFrame({field: columns[numeric_names[field]] for field in fields})
        parts = [pl.col(field).cast(pl.Int32, strict=False) for field in fields]
        parts += [pl.lit(default) for default in (0, 1, 1, 0, 0)[len(fields) :]]
        text = pl.format("{}-{}-{} {}:{}", *parts)  # parsing gives null for an invalid date
        yield names, frame.select(text.str.to_datetime("%Y-%m-%d %H:%M", strict=False)).to_series()
    for name in filter(has_time_name, numeric_names.values()):
        if is_discrete(columns[name]):
            yield (name,), columns[name]


def _is_series(
    times: AnyArray, other_columns: list[pl.Series], target: TargetAgreement, *, is_date: bool
) -> bool:
    distinct_times, counts = np.unique(times, return_counts=True)
    if len(distinct_times) < _MIN_TIMES:
        return False
    is_sorted = bool((times[1:] >= times[:-1]).all() or (times[1:] <= times[:-1]).all())
    is_regular = _is_regular(np.diff(distinct_times)) and _is_regular(counts)
    # A repeated number such as `month` or `day` may be cyclic, unless the file is in its order.
    if not (is_date or is_sorted or (is_regular and len(distinct_times) ** 2 > len(times))):
        return False
    return any(
        _is_autocorrelated(times, series, target, is_sampled_in_time=is_sorted or is_regular)
        for series in _iter_series_codes(times, other_columns)
    )


def _is_regular(values: AnyArray) -> bool:
    median = np.median(values)
    return bool(
        np.mean(np.abs(values - median) <= _STEP_TOLERANCE * median) >= _MIN_REGULAR_FRACTION
    )


def _iter_series_codes(times: AnyArray, columns: list[pl.Series]) -> Iterator[AnyArray]:
    """Yield one series of all rows, then the keys that may divide a panel into several."""
    yield np.zeros(len(times), np.uint64)
    sample = sample_rows(len(times))
    cardinalities = {
        index: n_values
        for index, values in enumerate(columns)
        if is_discrete(sampled := values[sample])
        and (n_values := sampled.n_unique()) > 1
        and (n_values < MIN_UNIQUE_FRACTION * len(sample))
    }
    indices = sorted(cardinalities, key=cardinalities.__getitem__)
    time_hashes = pl.Series(times[sample]).hash(len(columns)).to_numpy()

    def hash_key(key: tuple[int, ...], rows: Indices | slice) -> AnyArray:
        hashes: AnyArray = np.sum([columns[i][rows].hash(i).to_numpy() for i in key], axis=0)
        return hashes

    def has_one_row_per_time(key: tuple[int, ...]) -> bool:
        n_unique = pl.Series(hash_key(key, sample) + time_hashes).n_unique()
        return n_unique >= MIN_UNIQUE_FRACTION * len(sample)

    for keys in (zip(indices), itertools.combinations(indices[:_MAX_PANEL_COLUMNS], 2)):
        for key in itertools.islice(filter(has_one_row_per_time, keys), _MAX_PANEL_KEYS):
            yield hash_key(key, slice(None))


def _is_autocorrelated(
    times: AnyArray, series: AnyArray, target: TargetAgreement, *, is_sampled_in_time: bool
) -> bool:
    """Compare the targets of consecutive rows with those of other rows of the same series.

    A trend is evidence only if the rows were sampled in time, because the effect of an attribute
    is a trend too. Otherwise consecutive rows must also agree more than distant ones.
    """
    rows = _sample_series(series)
    order = rows[sort_with_random_ties(times[rows])]
    order = order[np.argsort(series[order], kind="stable")]
    _, starts, sizes = np.unique(series[order], return_index=True, return_counts=True)
    starts, sizes = np.repeat(starts, sizes), np.repeat(sizes, sizes)
    offsets = np.arange(len(order)) - starts

    def compute_disagreement(lags: Indices) -> float:
        (first,) = np.nonzero((offsets + lags < sizes) & (sizes >= _MIN_ROWS_PER_SERIES))
        first_rows, second_rows = order[first], order[first + lags[first]]
        is_kept = is_sampled_in_time | (times[first_rows] != times[second_rows])
        return target.compute_disagreement(first_rows[is_kept], second_rows[is_kept])

    is_long = sizes >= _MIN_ROWS_PER_SERIES
    if np.mean(is_long) < 1 - _MAX_MISSING_FRACTION:
        return False
    if is_sampled_in_time:
        shifts = np.random.default_rng(0).integers(1, np.maximum(sizes, 2))
        partners = (starts + (offsets + shifts) % sizes).astype(np.int64)
        reference = target.compute_disagreement(order[is_long], order[partners[is_long]])
        max_ratio = _MAX_RATIO_TO_RANDOM
    else:
        lags = np.maximum(_MIN_ROWS_PER_SERIES - 1, _DISTANT_LAG_FRACTION * sizes)
        reference, max_ratio = compute_disagreement(lags.astype(np.int64)), _MAX_RATIO_TO_DISTANT
    if not reference > 0:
        return False
    n_informative_pairs = len(order) * (min(1, 2 * reference) if target.is_classification else 1)
    max_ratio = min(max_ratio, 1 - _MIN_STANDARD_ERRORS / np.sqrt(n_informative_pairs))
    return bool(compute_disagreement(np.ones_like(sizes)) <= max_ratio * reference)


def _sample_series(series: AnyArray) -> Indices:
    """Return the rows of whole series, about `_MAX_SERIES_ROWS` of them, given their hashes."""
    if len(series) <= _MAX_SERIES_ROWS:
        return np.arange(len(series))
    return np.flatnonzero(series <= np.partition(series, _MAX_SERIES_ROWS)[_MAX_SERIES_ROWS])
