"""Gregorian dates and time zones, for arrays and for export graphs."""

import datetime as dt
import functools
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Indices
from kodachi.graph import Expression, count_edges

SECONDS_PER_DAY = 86_400
# Outside these years, a zone keeps the UTC offset of the nearest one.
_FIRST_ZONE_YEAR, _LAST_ZONE_YEAR = 1800, 2200
_YEARS_PER_ERA = 400  # the period of the Gregorian calendar
_ONE_MONTH = np.timedelta64(1, "M")


class DateFields(NamedTuple):
    """Arrays or `Expression`s. `month` counts from 0, and the days of a month or year from 1."""

    month: Any
    day_of_month: Any
    days_to_month_end: Any
    day_of_year: Any


def compute_date_fields(days: AnyArray) -> DateFields:
    """Return the fields of `days` since 1970."""
    dates = days.astype(np.int64).astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    return DateFields(
        months.astype(np.int64) % 12,
        (dates - months).astype(np.int64) + 1,
        (months + _ONE_MONTH - dates).astype(np.int64) - 1,
        (dates - dates.astype("datetime64[Y]")).astype(np.int64) + 1,
    )


def lower_date_fields(days: Expression) -> DateFields:
    """Return the symbolic fields of `days` since 1970, from a table of two years."""
    years = np.arange(_YEARS_PER_ERA + 1).astype("datetime64[Y]")
    year_starts = years.astype("datetime64[D]").astype(np.int64)
    day_of_era = days % year_starts[-1]
    is_leap = np.diff(year_starts) == 366
    # Each date maps to the same day of 1971 or, in a leap year, of 1972.
    shifts = np.where(is_leap, 365, 0) - year_starts[:-1]
    index = day_of_era + count_edges(day_of_era, year_starts[1:-1]).lookup(shifts)
    table = np.column_stack(compute_date_fields(np.arange(year_starts[1], year_starts[3])))
    return DateFields(*index.lookup(table))


def convert_to_local_time(seconds: Expression, time_zone: str) -> Expression:
    """Return the wall-clock seconds since 1970 for UTC `seconds`."""
    transitions, offsets = _find_zone_transitions(time_zone)
    return seconds + count_edges(seconds, transitions).lookup(offsets)


@functools.cache
def _find_zone_transitions(time_zone: str) -> tuple[Indices, Indices]:
    """Return the instants at which the UTC offset changes, and the offsets between them.

    They are probed through Polars, so that they come from the same database as in `predict`.
    """

    def compute_offsets(seconds: Indices) -> Indices:
        instants = pl.Series(seconds * 1000).cast(pl.Datetime("ms", time_zone))
        local: Indices = instants.dt.replace_time_zone(None).dt.epoch("s").to_numpy()
        return local - seconds

    first, last = (
        int(dt.datetime(year, 1, 1, tzinfo=dt.UTC).timestamp())
        for year in (_FIRST_ZONE_YEAR, _LAST_ZONE_YEAR + 1)
    )
    days = np.arange(first, last, SECONDS_PER_DAY)
    offsets = compute_offsets(days)
    changes = np.flatnonzero(np.diff(offsets))
    before, after = days[changes], days[changes + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        is_before = compute_offsets(middle) == offsets[changes]
        before, after = np.where(is_before, middle, before), np.where(is_before, after, middle)
    return after, offsets[[0, *(changes + 1)]]
