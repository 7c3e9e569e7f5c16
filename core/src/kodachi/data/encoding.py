"""Encoding of frames as floats, using the schema inferred at fit."""

import itertools
import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Floats
from kodachi.data.columns import SECONDS_PER_DAY, Column, ColumnKind, infer_column_kind
from kodachi.data.features import Features
from kodachi.data.frames import SMALL_FRAME_MAX_ROWS, get_column, get_distinct_values, is_text
from kodachi.errors import DataError, format_names, warn
from kodachi.runtime import Context

_MAX_EXACT_INTEGER = 2**53
_MAX_UNSEEN_EXAMPLES, _MAX_EXAMPLE_LENGTH = 3, 40
# In a small frame, the overhead of one Polars call per column exceeds the cost of a copy.
_MAX_BULK_COPY_ROWS = 2_000
# Numeric columns need at most a cast, so multithreading helps only with more rows.
_MIN_PARALLEL_TEXT_ROWS = 8_000
_MIN_PARALLEL_NUMERIC_ROWS = 64_000
# From this size, `fill_null` is faster than `to_numpy`, which branches on every row's null bit.
_MIN_FILL_NULL_ROWS = 40_000
# The supertype of any of these dtypes represents each value as exactly as float64 does.
_CAST_ONLY_DTYPES = frozenset(
    {pl.Float64, pl.Float32, pl.Int64, pl.Int32, pl.Int16, pl.Int8, pl.UInt32, pl.UInt16, pl.UInt8}
)
_NON_NUMPY_DTYPES = frozenset({pl.Decimal, pl.Int128, pl.UInt128})
_TICKS_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}
_COMPATIBLE_KINDS: dict[ColumnKind, tuple[ColumnKind, ...]] = {
    "number": ("boolean",),
    "boolean": ("number",),
    "category": ("number", "boolean", "date", "datetime", "time"),
    "date": ("datetime",),
    "datetime": ("date",),
}


class EncodedFrame(NamedTuple):
    features: Features
    unseen: dict[str, int]
    """For each column that had any, the number of rows whose category was not seen at fit."""


def encode_frame(
    frame: pl.DataFrame, columns: tuple[Column, ...], context: Context | None = None
) -> EncodedFrame:
    """Encode `columns` of `frame`. With a `context`, a large frame is encoded in parallel."""
    unseen: dict[str, int] = {}
    dtypes = dict(zip(frame.columns, map(type, frame.dtypes), strict=True))
    cast_only = {
        c.name for c in columns if c.kind == "number" and dtypes.get(c.name) in _CAST_ONLY_DTYPES
    }

    def encode_feature(column: Column) -> AnyArray:
        if column.name in cast_only:
            return as_floats(frame.get_column(column.name))
        series = get_column(frame, column.name)
        encoded = encode_column(series, column)
        if column.is_category:
            unseen[column.name] = _count_unseen(series, encoded)
        return encoded

    values: Sequence[AnyArray] | AnyArray
    if frame.height <= _MAX_BULK_COPY_ROWS:
        values = np.empty((len(columns), frame.height))
        for index in _copy_numeric_columns(frame, columns, cast_only, values):
            values[index] = encode_feature(columns[index])
    elif context is not None and _should_parallelize(frame.height, columns):
        values = context.map(encode_feature, columns)
    else:
        values = [encode_feature(column) for column in columns]
    unseen_names = [column.name for column in columns if unseen.get(column.name)] if unseen else []
    raw_columns = {
        index: extract_raw_strings(get_column(frame, column.name), values[index])
        for index, column in enumerate(columns)
        if column.is_raw_only or unseen.get(column.name)
    }
    return EncodedFrame(
        Features(columns, values, frame.height, raw_columns),
        {name: unseen[name] for name in unseen_names},
    )


def extract_raw_strings(values: pl.Series, encoded: AnyArray) -> pl.Series:
    """Return `values` as strings in the rows where `encoded` is NaN, and null in the others."""
    strings, is_encoded = _cast_to_strings(values), ~np.isnan(encoded)
    return strings.set(pl.Series(is_encoded), None) if is_encoded.any() else strings


def _cast_to_strings(values: pl.Series) -> pl.Series:
    if values.dtype.is_float():
        return values.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return values.cast(pl.String)


def _should_parallelize(n_rows: int, columns: Sequence[Column]) -> bool:
    has_text = any(column.is_category for column in columns)
    return n_rows >= (_MIN_PARALLEL_TEXT_ROWS if has_text else _MIN_PARALLEL_NUMERIC_ROWS)


def _copy_numeric_columns(
    frame: pl.DataFrame, columns: Sequence[Column], cast_only: Container[str], out: Floats
) -> list[int]:
    """Copy the `cast_only` columns to `out` in one call, and return the other columns' indices."""
    copied = [index for index, column in enumerate(columns) if column.name in cast_only]
    remaining = [index for index, column in enumerate(columns) if column.name not in cast_only]
    if copied:
        names = [columns[index].name for index in copied]
        selected = frame if names == frame.columns else frame[:, names]
        out[copied if remaining else slice(None)] = selected.to_numpy().T
    return remaining


def get_unseen_examples(features: Features) -> dict[str, list[str]]:
    """Return a few unseen values of each categorical column that has any, by column name."""
    return {
        features.columns[index].name: raw.drop_nulls()
        .unique(maintain_order=True)
        .head(_MAX_UNSEEN_EXAMPLES)
        .to_list()
        for index, raw in features.raw_columns.items()
        if features.columns[index].is_category
    }


def warn_unseen_categories(unseen: Mapping[str, int], examples: Mapping[str, list[str]]) -> None:
    """Warn of the `unseen` row count of each column, quoting its `examples`."""
    if unseen:
        counts = ", ".join(
            f"{count:,} in {name!r} "
            f"({format_names([value[:_MAX_EXAMPLE_LENGTH] for value in examples[name]])})"
            for name, count in unseen.items()
        )
        warn(f"Categories that were unseen at fit are treated as missing: {counts}.")


def encode_column(values: pl.Series, column: Column) -> AnyArray:
    """Return `values` as float64, or float32 if lossless. Floats without nulls are not copied."""
    if column.kind == "category" and type(values.dtype) is pl.String:  # the most common case
        return _encode_categories(values, column)
    if column.kind == "empty" or values.null_count() == len(values):
        return np.full(len(values), np.nan, np.float32)
    kind = infer_column_kind(column.name, values.dtype)
    if column.is_raw_only and kind != "duration":  # Polars casts every other kind to strings
        return np.full(len(values), np.nan, np.float32)
    if kind != column.kind and kind not in _COMPATIBLE_KINDS.get(column.kind, ()):
        raise DataError(
            f"Column {column.name!r} was a {column.kind} at fit but is {values.dtype} here "
            f"(first value: {values.drop_nulls()[0]!r}). Cast it to {column.dtype}."
        )
    if column.is_category:
        return _encode_categories(values, column)
    if kind in ("number", "boolean"):
        return as_floats(values)
    if bool(getattr(values.dtype, "time_zone", None)) != bool(column.time_zone):
        raise DataError(
            f"Column {column.name!r} had time zone {column.time_zone} at fit but is {values.dtype} "
            "here. Set or remove the zone with `dt.replace_time_zone`."
        )
    return _convert_to_seconds(values) / (SECONDS_PER_DAY if column.kind == "date" else 1)


def as_floats(values: pl.Series) -> AnyArray:
    """Return numeric `values` as float64, or float32 if lossless, with NaN for null."""
    dtype = type(values.dtype)
    if dtype is pl.Float64 or dtype is pl.Float32:
        if len(values) >= _MIN_FILL_NULL_ROWS and values.null_count():
            values = values.alias("").fill_null(math.nan)
        return values.to_numpy()
    if values.null_count() or dtype in _NON_NUMPY_DTYPES:
        return as_floats(values.cast(pl.Float64))
    array = values.to_numpy()
    return array.astype(np.promote_types(array.dtype, np.float32))


def check_lossless_encoding(values: pl.Series, encoded: AnyArray, name: str) -> None:
    """Raise `DataError` if two distinct `values` are encoded as the same float64."""
    if encoded.itemsize == 4 or (dtype := values.dtype).is_float():  # float32 is only used if exact
        return
    if dtype.is_integer():
        may_lose_precision = np.fmax.reduce(np.abs(encoded), initial=0) >= _MAX_EXACT_INTEGER
    else:
        may_lose_precision = isinstance(dtype, pl.Decimal | pl.Datetime | pl.Duration)
    if not may_lose_precision:
        return
    if values.alias("").drop_nulls().n_unique() > len(np.unique(encoded[~np.isnan(encoded)])):
        raise DataError(
            f"Column {name!r} has values that differ only beyond the 16 digits of a float. "
            "Subtract its smallest value, round it, or exclude it with `ignore`."
        )


def _encode_categories(values: pl.Series, column: Column) -> AnyArray:
    codes = _encode_exact_categories(values, column)
    if not _count_unseen(values, codes):
        return codes
    rows, codes = np.flatnonzero(np.isnan(codes)), codes.copy()
    strings = _cast_to_strings(values.alias("").gather(rows))
    code_by_string = {string: column.find_code(string) for string in get_distinct_values(strings)}
    codes[rows] = [code_by_string.get(string, math.nan) for string in strings.to_list()]
    return codes


def _encode_exact_categories(values: pl.Series, column: Column) -> AnyArray:
    dtype, text = values.dtype, values
    if not is_text(dtype):
        text = _cast_to_strings(values)
    elif isinstance(dtype, pl.Enum) and len(values) > SMALL_FRAME_MAX_ROWS + len(dtype.categories):
        # Look up each Enum category once. The last entry of the lookup table is for null.
        code_lookup = np.append(
            _encode_exact_categories(dtype.categories, column), np.float32("nan")
        )
        physical_codes = values.to_physical().cast(pl.UInt32).fill_null(len(dtype.categories))
        return code_lookup.take(physical_codes.to_numpy())
    # Building an Enum takes time proportional to the number of categories.
    if len(text) < SMALL_FRAME_MAX_ROWS + len(column.categories):
        code_iterator = map(column.codes.get, text.to_list(), itertools.repeat(math.nan))
        return np.fromiter(code_iterator, np.float32, len(text))
    codes = text.cast(pl.Enum(column.categories), strict=False).to_physical()
    return codes.cast(pl.Float32).to_numpy()


def _count_unseen(series: pl.Series, codes: AnyArray) -> int:
    if not (nan_count := int(np.count_nonzero(np.isnan(codes)))):
        return 0
    return nan_count - (series.fill_nan(None) if series.dtype.is_float() else series).null_count()


def _convert_to_seconds(values: pl.Series) -> Floats:
    has_nulls, integers = values.null_count() > 0, values.cast(pl.Int64)
    ticks = (integers.fill_null(0) if has_nulls else integers).to_numpy()
    if isinstance(values.dtype, pl.Date):
        seconds = ticks * float(SECONDS_PER_DAY)
    else:
        # Divide as integers first, so that an instant has the same float in every time unit.
        ticks_per_second = _TICKS_PER_SECOND[getattr(values.dtype, "time_unit", "ns")]
        whole_seconds, remainder = np.divmod(ticks, ticks_per_second)
        seconds = whole_seconds + remainder / ticks_per_second
    return np.where(values.is_null().to_numpy(), np.nan, seconds) if has_nulls else seconds
