"""Conversion between a `Schema` and its records. Deserialization validates every invariant."""

import itertools
from collections.abc import Sequence
from typing import Any

import polars as pl

from kodachi.data import Column, Schema, Target
from kodachi.limits import MAX_CATEGORIES, MAX_CLASSES, MAX_COLUMNS
from kodachi.serialization.container import make_corruption_error
from kodachi.serialization.document import ColumnRecord, DtypeRecord, TargetRecord

_DTYPES_BY_NAME: dict[str, Any] = {
    dtype.__name__: dtype
    for dtype in (
        *(pl.String, pl.Boolean, pl.Float16, pl.Float32, pl.Float64),
        *(pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.Int128),
        *(pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64, pl.UInt128),
    )
}
_CONVERSION_ERRORS = (LookupError, TypeError, ValueError, OverflowError, pl.exceptions.PolarsError)


def serialize_column(column: Column) -> ColumnRecord:
    return ColumnRecord(column.name, column.kind, list(column.categories), column.time_zone)


def serialize_target(target: Target) -> TargetRecord:
    dtype, arguments = target.dtype, []
    if isinstance(dtype, pl.Enum):
        arguments = dtype.categories.to_list()
    elif isinstance(dtype, pl.Categorical):
        categories = dtype.categories
        arguments = [categories.name(), categories.namespace(), str(categories.physical())]
    dtype_record = DtypeRecord(dtype.base_type().__name__, arguments)
    return TargetRecord(
        target.name,
        target.task,
        list(target.classes),
        dtype_record,
        target.positive,
        target.exposure,
    )


def deserialize_schema(columns: Sequence[ColumnRecord], target: TargetRecord) -> Schema:
    if not 0 < len(columns) <= MAX_COLUMNS:
        raise make_corruption_error("it has no columns, or too many")
    if len({column.name for column in columns}) < len(columns):
        raise make_corruption_error("it has duplicate column names")
    return Schema(tuple(map(_deserialize_column, columns)), _deserialize_target(target))


def _deserialize_column(record: ColumnRecord) -> Column:
    categories = record.categories
    matches_kind = bool(categories) == (record.kind == "category")
    if not (
        matches_kind and len(categories) <= MAX_CATEGORIES and _is_strictly_increasing(categories)
    ):
        raise make_corruption_error(f"the categories of {record.name!r} are invalid or not sorted")
    if record.time_zone is not None and not (
        record.kind == "datetime" and _is_time_zone(record.time_zone)
    ):
        raise make_corruption_error(f"the time zone of {record.name!r} is unknown")
    return Column(record.name, record.kind, tuple(categories), record.time_zone)


def _is_time_zone(name: str) -> bool:
    try:
        return pl.Series([0]).cast(pl.Datetime("us", name)).dt.hour().len() == 1
    except _CONVERSION_ERRORS:
        return False


def _deserialize_target(record: TargetRecord) -> Target:
    if record.task == "regression":
        target = Target(record.name, exposure=record.exposure)
        if record != serialize_target(target):
            raise make_corruption_error("its regression target has classes")
        return target
    if record.exposure is not None:
        raise make_corruption_error("its classification target has an exposure")
    classes = record.classes
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise make_corruption_error(
            f"it has {len(classes):,} classes; expected 2 to {MAX_CLASSES:,}"
        )
    if record.positive is not None and not 0 <= record.positive < len(classes):
        raise make_corruption_error("its positive class does not exist")
    return Target(
        record.name, record.task, tuple(classes), _validate_label_dtype(record), record.positive
    )


def _validate_label_dtype(record: TargetRecord) -> pl.DataType:
    try:
        dtype = _deserialize_dtype(record.dtype)
        has_one_scalar_type = {type(label) for label in record.classes} in (
            {str},
            {int},
            {float},
            {bool},
        )
        if has_one_scalar_type and _is_strictly_increasing(record.classes):
            round_tripped = pl.Series(record.classes, dtype=dtype).to_list()
            if repr(round_tripped) == repr(record.classes):
                return dtype
    except _CONVERSION_ERRORS as error:
        raise make_corruption_error(
            "the dtype of its labels is unknown, or cannot represent them"
        ) from error
    raise make_corruption_error("its labels are not sorted, or do not match their dtype")


def _deserialize_dtype(record: DtypeRecord) -> pl.DataType:
    if record.name == "Enum":
        return pl.Enum(record.arguments)
    if record.name == "Categorical":
        name, namespace, code_type = record.arguments
        return pl.Categorical(pl.Categories(name, namespace, _DTYPES_BY_NAME[code_type]))
    dtype: pl.DataType = _DTYPES_BY_NAME[record.name]()
    return dtype


def _is_strictly_increasing(values: Sequence[Any]) -> bool:
    return all(first < second for first, second in itertools.pairwise(values))
