"""Low-latency encoding of single rows, without building a frame."""

import datetime as dt
import math
import operator
import struct
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from kodachi.arrays import Floats
from kodachi.data.columns import SECONDS_PER_DAY, Column
from kodachi.data.encoding import encode_column, extract_raw_strings
from kodachi.data.features import Features
from kodachi.data.frames import get_column
from kodachi.errors import DataError, format_unknown_name

_NUMERIC_TYPES = frozenset({float, int, bool, np.float64, np.float32, np.int64})
_NAN_CAPABLE_TYPES = (float, np.floating, np.datetime64, np.timedelta64)
_PANDAS_MISSING_TYPES = frozenset({"NAType", "NaTType"})  # by name, since pandas is optional
_EPOCH = dt.datetime(1970, 1, 1)
_ZONED_EPOCH, _EPOCH_DAY = _EPOCH.replace(tzinfo=dt.UTC), _EPOCH.toordinal()


class RowEncoder:
    """Encodes one row to the same values and unseen-category counts as `encode_frame`."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        # Repeat the first name, so that `itemgetter` returns a tuple even for one column.
        self._get_values = operator.itemgetter(*(column.name for column in [*columns, columns[0]]))
        self._struct_format = f"{len(columns)}d"
        self._categorical_columns = [
            (index, column, column.codes)
            for index, column in enumerate(columns)
            if column.is_category
        ]
        self._other_columns = [
            (index, column)
            for index, column in enumerate(columns)
            if column.kind not in ("number", "boolean", "category")
        ]

    def __call__(
        self, row: Mapping[str, Any], frame: pl.DataFrame | None = None
    ) -> tuple[Floats, dict[str, int]]:
        """Encode `row`. Its one-row source `frame`, if any, preserves nanoseconds and dtypes."""
        try:
            *values, _ = self._get_values(row)
        except KeyError as error:
            raise DataError(format_unknown_name("column", error.args[0], map(str, row))) from None
        unseen = {}
        for index, column, codes in self._categorical_columns:
            raw_value = values[index]
            if type(raw_value) is str:
                values[index] = code = (
                    codes[raw_value] if raw_value in codes else column.find_code(raw_value)
                )
            else:
                values[index] = code = _encode_value(raw_value, column, frame)
            if code != code and not _is_missing(raw_value):
                unseen[column.name] = 1
        for index, column in self._other_columns:
            values[index] = _encode_value(values[index], column, frame)
        if not _NUMERIC_TYPES.issuperset(map(type, values)):
            values = [
                value if type(value) in _NUMERIC_TYPES else _encode_value(value, column, frame)
                for value, column in zip(values, self._columns, strict=True)
            ]
        encoded = np.empty(len(values))
        struct.pack_into(self._struct_format, encoded.data, 0, *values)  # 3x faster than NumPy
        return encoded, unseen

    def build_features(
        self, row: Mapping[str, Any], encoded: Floats, unseen: Container[str]
    ) -> Features:
        """Return the one-row `Features` of `row`, given the results of encoding it."""
        values = encoded[:, np.newaxis]
        raw_columns = {
            index: extract_raw_strings(pl.Series([row[column.name]]), values[index])
            for index, column in enumerate(self._columns)
            if (column.is_raw_only or column.name in unseen) and not _is_missing(row[column.name])
        }
        return Features(self._columns, values, 1, raw_columns)


def _is_missing(value: object) -> bool:
    if value is None or type(value).__name__ in _PANDAS_MISSING_TYPES:
        return True
    return isinstance(value, _NAN_CAPABLE_TYPES) and bool(value != value)


def _encode_value(value: object, column: Column, frame: pl.DataFrame | None) -> float:
    if _is_missing(value) or column.kind == "empty" or (column.is_raw_only and type(value) is str):
        return math.nan
    if type(value) is dt.date and column.kind == "date":
        return value.toordinal() - _EPOCH_DAY
    if frame is not None:
        return float(encode_column(get_column(frame, column.name), column)[0])
    is_datetime = type(value) is dt.datetime and column.kind == "datetime"
    if (
        is_datetime
        and isinstance(value, dt.datetime)
        and bool(value.tzinfo) == bool(column.time_zone)
    ):
        elapsed = value - (_ZONED_EPOCH if column.time_zone else _EPOCH)
        return elapsed.days * SECONDS_PER_DAY + elapsed.seconds + elapsed.microseconds / 10**6
    return float(encode_column(pl.Series([value]), column)[0])
