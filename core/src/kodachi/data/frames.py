"""Conversion to and from Polars frames, and access to their columns."""

import contextlib
import sys
from collections.abc import Container, Sequence
from typing import Any, Protocol, cast

import polars as pl

from kodachi.arrays import AnyArray
from kodachi.errors import DataError, format_unknown_name
from kodachi.runtime.forking import raise_if_forked


class ArrowStream(Protocol):
    """An object with the Arrow C stream interface, such as a pandas DataFrame or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


type FrameLike = pl.DataFrame | pl.LazyFrame | ArrowStream

# Below this row count, a Python loop is faster than the overhead of a Polars query.
SMALL_FRAME_MAX_ROWS = 1_000
_MAX_SERIES_LENGTH = 2**31
_CONVERSION_ERRORS = (TypeError, ValueError, OverflowError, pl.exceptions.PolarsError)


def as_frame(table: FrameLike, decoded_columns: Container[str] = ()) -> pl.DataFrame:
    """Return a table as a Polars DataFrame.

    Args:
        table: A Polars DataFrame or LazyFrame, or a pandas or Arrow table.
        decoded_columns: The pandas categoricals that keep their values' type. Others become text.

    Examples:
        >>> from kodachi.data import as_frame
        >>> as_frame(penguins.lazy()).equals(penguins)
        True
    """
    raise_if_forked()
    if isinstance(table, pl.DataFrame):
        return table
    if isinstance(table, pl.LazyFrame):
        return table.collect()
    if is_pandas(table, "DataFrame"):
        return _convert_pandas_frame(table, decoded_columns)
    if not hasattr(table, "__arrow_c_stream__"):
        raise DataError(
            f"Expected a Polars, pandas or Arrow table; got {type(table).__name__}. "
            "Wrap it in polars.DataFrame, or open a file with kodachi.read."
        )
    try:
        return pl.DataFrame(table)
    except (ImportError, *_CONVERSION_ERRORS) as error:
        raise DataError(f"Polars cannot convert this table: {error}") from error


def is_pandas(value: object, class_name: str) -> bool:
    """Return whether `value` is of the pandas class `class_name`, without importing pandas."""
    return isinstance(value, getattr(sys.modules.get("pandas"), class_name, ()))


def _convert_pandas_frame(table: Any, decoded_columns: Container[str]) -> pl.DataFrame:
    columns = {}
    for key, values in table.items():
        if (name := str(key)) in columns:
            raise DataError(f"The table has two columns called {name!r}. Rename one.")
        columns[name] = convert_pandas_series(values, decode=name in decoded_columns)
    return pl.DataFrame(columns)


def convert_pandas_series(values: Any, *, decode: bool = True) -> pl.Series:
    """Convert any pandas Series. Unless `decode` is set, a categorical's values become text."""
    if values.dtype.name == "category":
        categories = convert_pandas_series(values.cat.categories.to_series())
        if not decode or categories.dtype.is_nested() or categories.dtype.is_object():
            categories = pl.Series(map(str, values.cat.categories), dtype=pl.String)
        return categories.gather(pl.Series(values.cat.codes.to_numpy()).replace(-1, None))
    if values.dtype != object:
        with contextlib.suppress(ImportError, *_CONVERSION_ERRORS):  # some dtypes need pyarrow
            return cast("pl.Series", pl.from_pandas(values.rename("")))
    objects = values.astype(object).where(values.notna(), None).tolist()
    with contextlib.suppress(*_CONVERSION_ERRORS):
        converted = pl.Series(objects, strict=False)
        if converted.null_count() == values.isna().sum():
            return converted
    return pl.Series(objects, dtype=pl.Object)  # an error only if it is used as a feature


def build_frame(by_column: AnyArray, names: Sequence[str]) -> pl.DataFrame:
    """Return a Polars frame of the columns in a matrix.

    Args:
        by_column: An array of shape (n_columns, n_rows).
        names: The column names.

    Examples:
        >>> from kodachi.data import build_frame
        >>> build_frame(np.zeros((2, 5)), ["a", "b"]).shape
        (5, 2)
    """
    if by_column.size > _MAX_SERIES_LENGTH:
        return pl.DataFrame(dict(zip(names, by_column, strict=True)))
    # Slice one Series: constructing one per column takes longer than a small prediction.
    cells, height = pl.Series(by_column.ravel()), by_column.shape[1]
    first, *rest = (
        cells.slice(index * height, height).alias(name) for index, name in enumerate(names)
    )
    return first.to_frame().hstack(rest)


def get_column(frame: pl.DataFrame, name: str) -> pl.Series:
    """Return a column with an empty name, since Polars parses a name like `^x.*$` as a regex."""
    try:
        return frame.get_column(name).alias("")
    except pl.exceptions.ColumnNotFoundError, TypeError:
        raise DataError(format_unknown_name("column", name, frame.columns)) from None


def get_distinct_values(values: pl.Series) -> set[Any]:
    """Return the distinct non-null values."""
    candidates = values if len(values) < SMALL_FRAME_MAX_ROWS else values.alias("").unique()
    return set(candidates.to_list()) - {None}


def is_text(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.String | pl.Categorical | pl.Enum)


def is_missing(values: pl.Series) -> pl.Series:
    """Return the mask of missing values: null or NaN."""
    if not values.dtype.is_float():
        return values.is_null()
    return values.is_nan() | values.is_null() if values.has_nulls() else values.is_nan()
