"""Calendar features of date, datetime and time columns."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import attrs
import numpy as np

from kodachi.arrays import AnyArray, Floats
from kodachi.data import Column, ColumnKind, Dataset, Features, Schema
from kodachi.graph import Expression, concatenate, where
from kodachi.protocols import State
from kodachi.runtime import Context
from kodachi_preprocess.calendars import (
    SECONDS_PER_DAY,
    DateFields,
    compute_date_fields,
    convert_to_local_time,
    lower_date_fields,
)
from kodachi_preprocess.feature_generation import AppendingTransformer, FeatureGenerator, Source

_DAYS_PER_YEAR = 365.2425
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0
_SATURDAY = 5
_MAX_SUBTRACTED_COLUMNS = 5


class _Calendar:
    """The fields of local times, as arrays or as the `Expression`s of an export graph."""

    def __init__(self, days: Any, second: Any) -> None:
        self.days, self.second = days, second
        self.weekday = (days + _EPOCH_WEEKDAY) % 7
        self.hour = second // 3600

    @functools.cached_property
    def date(self) -> DateFields:
        is_symbolic = isinstance(self.days, Expression)
        return lower_date_fields(self.days) if is_symbolic else compute_date_fields(self.days)

    @property
    def day_angle(self) -> Any:
        return self.second * (math.tau / SECONDS_PER_DAY)

    @property
    def year_angle(self) -> Any:
        return self.date.day_of_year * (math.tau / _DAYS_PER_YEAR)


class _ArrayCalendar(_Calendar):
    """Rows with a missing value hold the fields of the epoch."""

    def __init__(self, features: Features, index: int) -> None:
        if features.columns[index].time_zone:
            local_times = features.get_raw_column(index).dt.replace_time_zone(None)
            seconds = local_times.to_physical().to_numpy() / 10**6
        else:
            seconds = _get_seconds(features, index)
        self.is_missing = ~np.isfinite(seconds)
        super().__init__(*np.divmod(np.where(self.is_missing, 0, seconds), SECONDS_PER_DAY))


class _Field(NamedTuple):
    """A generated column. Its name is stored in model files, so its definition cannot change."""

    min_span_days: int
    """Over a shorter span the cycle is confounded with the trend, and would extrapolate wrongly."""
    compute: Callable[[_Calendar], Any]
    kind: ColumnKind = "number"
    categories: tuple[str, ...] = ()


def _format_range(start: int, stop: int) -> tuple[str, ...]:
    return tuple(f"{number:02}" for number in range(start, stop))


_HOURS = _format_range(0, 24)
_WEEKDAYS = ("1 Mon", "2 Tue", "3 Wed", "4 Thu", "5 Fri", "6 Sat", "7 Sun")
HOURS_BY_DAY_TYPE = tuple(f"{day} {hour}" for day in ("Mon-Fri", "Sat-Sun") for hour in _HOURS)

# Trees split the numbers, linear models fit the categories, and networks use the sinusoids.
_FIELDS = {
    "minute": _Field(0, lambda time: time.second // 60 % 60),
    "time of day": _Field(0, lambda time: time.second / 3600),
    "hour": _Field(0, lambda time: time.hour, "category", _HOURS),
    "day sine": _Field(0, lambda time: np.sin(time.day_angle)),
    "day cosine": _Field(0, lambda time: np.cos(time.day_angle)),
    "day of week": _Field(6, lambda time: time.weekday + 1),
    "weekday": _Field(6, lambda time: time.weekday, "category", _WEEKDAYS),
    "is weekend": _Field(6, lambda time: time.weekday >= _SATURDAY, "boolean"),
    "hour of week": _Field(6, lambda time: 24 * time.weekday + time.second / 3600),
    "hour by day type": _Field(
        6, lambda time: time.hour + 24 * (time.weekday >= _SATURDAY), "category", HOURS_BY_DAY_TYPE
    ),
    "day of month": _Field(58, lambda time: time.date.day_of_month),
    "days to month end": _Field(58, lambda time: time.date.days_to_month_end),
    "day of year": _Field(364, lambda time: time.date.day_of_year),
    "month": _Field(364, lambda time: time.date.month, "category", _format_range(1, 13)),
    "year sine": _Field(364, lambda time: np.sin(time.year_angle)),
    "year cosine": _Field(364, lambda time: np.cos(time.year_angle)),
}
_FIELD_NAMES = tuple(_FIELDS)
# Without an hour that varies, these would duplicate the weekday.
_HOURLY_FIELD_NAMES = ("hour of week", "hour by day type")


@attrs.frozen(eq=False, slots=False)
class DatetimeEncoder(AppendingTransformer):
    """A fitted `DatetimeFeatures`."""

    kind: ClassVar[str] = "datetime_features"
    version: ClassVar[int] = 1

    fields: dict[int, tuple[str, ...]]
    """The names of the generated fields, by input column index."""
    differences: tuple[tuple[int, int], ...]
    """The (start, end) column indices of each elapsed time."""

    def iter_generated_columns(self) -> Iterator[tuple[Column, Source]]:
        names = [column.name for column in self.input_columns]
        for index, field_names in self.fields.items():
            for name in field_names:
                field = _FIELDS[name]
                yield Column(f"{names[index]} {name}", field.kind, field.categories), index
        for start, end in self.differences:
            yield Column(f"days from {names[start]} to {names[end]}"), (start, end)

    def generate_values(self, features: Features, context: Context) -> list[AnyArray]:
        values: list[AnyArray] = []
        for index, field_names in self.fields.items():
            context.raise_if_cancelled()
            calendar = _ArrayCalendar(features, index)
            matrix = np.array([_FIELDS[name].compute(calendar) for name in field_names], np.float32)
            matrix[:, calendar.is_missing] = np.nan
            values.extend(matrix)
        for start, end in self.differences:
            elapsed = _get_seconds(features, end) - _get_seconds(features, start)
            values.append(elapsed / SECONDS_PER_DAY)
        return values

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        seconds = [
            values * SECONDS_PER_DAY if column.kind == "date" else values
            for values, column in zip(inputs, columns, strict=True)
        ]
        outputs = [inputs]
        for index, field_names in self.fields.items():
            local, zone = seconds[index].fill_missing(0), columns[index].time_zone
            local = convert_to_local_time(local, zone) if zone else local
            calendar = _Calendar(local // SECONDS_PER_DAY, local % SECONDS_PER_DAY)
            values = concatenate(_FIELDS[name].compute(calendar) for name in field_names)
            outputs.append(where(np.isnan(inputs[index]), np.nan, values.round_to_float32()))
        for start, end in self.differences:
            outputs.append((seconds[end] - seconds[start]) / SECONDS_PER_DAY)
        return concatenate(outputs)

    def to_state(self) -> State:
        is_used = np.zeros((len(self.input_columns), len(_FIELDS)), np.bool_)
        for index, field_names in self.fields.items():
            is_used[index] = [name in field_names for name in _FIELDS]
        differences = np.array(self.differences, np.int64).reshape(-1, 2)
        arrays: dict[str, AnyArray] = {"is_used": is_used, "differences": differences}
        return State(self.kind, self.version, {"fields": list(_FIELDS)}, arrays)

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        names = state.value("fields", list)
        state.require(all(name in _FIELD_NAMES for name in names), "'fields' has an unknown name")
        is_used = state.array("is_used", np.bool_, len(schema.columns), len(names))
        fields = {
            index: tuple(itertools.compress(names, flags))
            for index, flags in enumerate(is_used)
            if flags.any()
        }
        differences = state.array("differences", np.int64, None, 2)
        state.require(
            {*fields, *differences.flat} <= {*_find_temporal_columns(schema.columns)},
            "it refers to a column that is not a date, datetime or time",
        )
        return cls(schema.columns, fields, tuple(map(tuple, differences.tolist())))


@attrs.frozen
class DatetimeFeatures(FeatureGenerator):
    """Append the time of day, weekday and season of each date, datetime and time column.

    Fields are in the column's own time zone. One that is constant, or whose cycle the training rows
    do not span, is omitted. The original column remains as the trend, and each pair of the first
    five date or datetime columns also gets its difference in days.

    Examples:
        >>> from datetime import date
        >>> from kodachi_preprocess import DatetimeFeatures
        >>> days = pl.date_range(date(2025, 1, 1), date(2025, 1, 31), eager=True)
        >>> frame = pl.DataFrame({"day": days, "sales": days.dt.weekday() * 1.5})
        >>> fitted = kd.fit(kd.pipeline(DatetimeFeatures(), "linear"), frame, target="sales")
        >>> [column.name for column in fitted.predictor.transformers[0].columns]
        ['day', 'day day of week', 'day weekday', 'day is weekend']
    """

    stored_name: ClassVar[str] = "kodachi_preprocess.DatetimeFeatures"

    def _fit(self, data: Dataset, context: Context) -> tuple[DatetimeEncoder, list[AnyArray]]:
        features = data.features
        indices = _find_temporal_columns(features.columns)
        selected = context.map(
            lambda index: _select_fields(_ArrayCalendar(features, index)), indices
        )
        fields = {index: names for index, names in zip(indices, selected, strict=True) if names}
        dated = [index for index in indices if features.columns[index].kind != "time"]
        differences = tuple(itertools.combinations(dated[:_MAX_SUBTRACTED_COLUMNS], 2))
        encoder = DatetimeEncoder(features.columns, fields, differences)
        return encoder, encoder.generate_values(features, context)


def _find_temporal_columns(columns: Sequence[Column]) -> list[int]:
    kinds = ("date", "datetime", "time")
    return [index for index, column in enumerate(columns) if column.kind in kinds]


def _get_seconds(features: Features, index: int) -> Floats:
    unit = SECONDS_PER_DAY if features.columns[index].kind == "date" else 1
    return features.column(index) * unit


def _select_fields(calendar: _ArrayCalendar) -> tuple[str, ...]:
    """Return the names of the fields that vary and whose cycle the rows span."""
    is_present = ~calendar.is_missing
    if not is_present.any():
        return ()
    span_days = np.ptp(calendar.days[is_present])
    names = [
        name
        for name, field in _FIELDS.items()
        if span_days >= field.min_span_days
        and np.ptp(field.compute(calendar)[is_present].astype(np.float32)) > 0
    ]
    return tuple(name for name in names if name not in _HOURLY_FIELD_NAMES or "hour" in names)
