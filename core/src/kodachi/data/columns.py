"""The type and categories of a feature column, inferred at fit."""

import datetime as dt
import functools
import math
from typing import Literal

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import AnyArray
from kodachi.data.frames import get_distinct_values, is_text
from kodachi.data.spellings import SpellingIndex
from kodachi.errors import DataError, LimitError
from kodachi.limits import MAX_CATEGORIES

type ColumnKind = Literal[
    "number",
    "boolean",
    "category",
    "text",
    "identifier",
    "date",
    "datetime",
    "time",
    "duration",
    "empty",
]

SECONDS_PER_DAY = 86_400

# A string column with fewer distinct values is always categorical.
_MIN_TEXT_DISTINCT_VALUES = 20
# The fraction of rows whose value occurs once estimates how often a new row's value is unseen.
_MIN_SHORT_SINGLETON_FRACTION, _MIN_SENTENCE_SINGLETON_FRACTION = 0.9, 0.5
_MIN_SENTENCE_BYTES = 30
_IDENTIFIER_PATTERN = r"^[[:word:]#./-]*[0-9][[:word:]#./-]*$"
_MIN_IDENTIFIER_MATCH_FRACTION = 0.9
_EPOCH = dt.datetime(1970, 1, 1)
_DTYPES: dict[ColumnKind, pl.DataType] = {
    "boolean": pl.Boolean(),
    "date": pl.Date(),
    "datetime": pl.Datetime(),
    "time": pl.Time(),
    "duration": pl.Duration(),
    "number": pl.Float64(),
    "category": pl.String(),
    "text": pl.String(),
    "identifier": pl.String(),
    "empty": pl.String(),
}


@attrs.frozen(slots=False)
class Column:
    """A feature column and its numeric encoding. NaN always encodes a missing value.

    | kind | encoded as |
    |---|---|
    | number | itself |
    | boolean | 0 or 1 |
    | category | its index in `categories` |
    | text, identifier | NaN: these strings rarely repeat. See `Features.get_raw_column` |
    | date | days since 1970 |
    | datetime, time, duration | seconds: since 1970 (UTC, if zoned), since midnight, or elapsed |
    | empty | NaN, because every training value was missing |

    Args:
        name: The column's name in the frame.
        kind: The column's type, from the table above.
        categories: The categories of a categorical feature, sorted by text.
        time_zone: The time zone of a datetime column, if it has one.

    Examples:
        >>> from kodachi.data import Column
        >>> Column("size", "category", ("large", "small")).format_value(1)
        'small'
    """

    name: str
    kind: ColumnKind = "number"
    categories: tuple[str, ...] = attrs.field(default=(), repr=False)
    time_zone: str | None = None

    @property
    def is_category(self) -> bool:
        """Whether this is a categorical feature."""
        return self.kind == "category"

    @property
    def is_raw_only(self) -> bool:
        """Whether this is free text or an identifier, whose encoded values are all NaN."""
        return self.kind in ("text", "identifier")

    @property
    def dtype(self) -> pl.DataType:
        """The Polars dtype to which a file's text is parsed for this column."""
        return pl.Datetime("us", self.time_zone) if self.time_zone else _DTYPES[self.kind]

    @functools.cached_property
    def codes(self) -> dict[str, int]:
        """The code of each category."""
        return {category: code for code, category in enumerate(self.categories)}

    def find_code(self, category: str) -> float:
        """Return the code of the one category that a string can mean, or else NaN.

        Args:
            category: A category, possibly in another spelling, such as "ROME " or "1.0" for "1".
        """
        code = self.codes.get(category)
        if code is None:
            code = self._spelling_index.find_code(category)
        return math.nan if code is None else code

    @functools.cached_property
    def _spelling_index(self) -> SpellingIndex:
        return SpellingIndex(self.categories)

    def decode(self, values: AnyArray) -> pl.Series:
        """Return encoded values in the column's `dtype`, with null for NaN.

        Args:
            values: Encoded values. Times are rounded to microseconds.
        """
        numbers = pl.Series(np.asarray(values, np.float64), nan_to_null=True)
        match self.kind:
            case "category":
                numbers = pl.Series(self.categories, dtype=pl.String).gather(
                    numbers.cast(pl.UInt32)
                )
            case "date":
                numbers = numbers.floor().cast(pl.Int32)
            case "datetime" | "time" | "duration":
                # Scale the fraction separately: the product of the whole value would be rounded.
                seconds = numbers.floor()
                fraction = ((numbers - seconds) * 10**6).round()
                microseconds = seconds.cast(pl.Int64) * 10**6 + fraction.cast(pl.Int64)
                is_time = self.kind == "time"  # Polars stores a time in nanoseconds
                numbers = (
                    microseconds.clip(0, SECONDS_PER_DAY * 10**6 - 1) * 1000
                    if is_time
                    else microseconds
                )
        return numbers.cast(self.dtype).alias(self.name)

    def format_value(self, value: float) -> str:
        """Return an encoded value formatted in the column's original type.

        Args:
            value: An encoded value, or a split threshold between two.
        """
        if math.isnan(value):
            return "missing"
        if self.kind == "category":
            return self.categories[int(value)]
        if self.kind == "boolean":
            return str(value >= 1)
        try:
            return self._format_quantity(value)
        except OverflowError:  # infinite, or outside the range of `datetime`
            return repr(float(value))

    def _format_quantity(self, value: float) -> str:
        match self.kind:
            case "date":
                return str(_EPOCH.date() + dt.timedelta(days=math.floor(value)))
            case "datetime":
                return f"{_EPOCH + dt.timedelta(seconds=value)}{' UTC' if self.time_zone else ''}"
            case "time":
                return str((_EPOCH + dt.timedelta(seconds=value)).time())
            case "duration":
                return str(dt.timedelta(seconds=value))
            case _:
                return f"{value:.15g}"


def infer_column_kind(name: str, dtype: pl.DataType) -> ColumnKind:
    if dtype.is_numeric():
        return "number"
    if is_text(dtype):
        return "category"
    for kind, kind_dtype in _DTYPES.items():
        if type(dtype) is type(kind_dtype):
            return kind
    if isinstance(dtype, pl.Null):
        return "empty"
    raise DataError(
        f"Column {name!r} has type {dtype}, which cannot be a feature. "
        "Cast it to numbers or text, or exclude it with `ignore`."
    )


def infer_column(name: str, values: pl.Series, *, detect_text: bool = True) -> Column:
    """Infer the `Column` of the training `values`."""
    dtype = values.dtype
    kind = infer_column_kind(name, dtype)
    if values.null_count() == len(values):
        return Column(name, "empty")
    if kind != "category":
        return Column(name, kind, time_zone=getattr(dtype, "time_zone", None))
    categories = get_distinct_values(values)
    if detect_text and (raw_kind := _infer_raw_only_kind(values, len(categories))):
        return Column(name, raw_kind)
    if len(categories) > MAX_CATEGORIES:
        raise LimitError(
            f"Column {name!r} has {len(categories):,} categories; the limit is {MAX_CATEGORIES:,}. "
            "It looks like an ID: exclude it with `ignore`."
        )
    return Column(name, kind, tuple(sorted(categories)))


def _infer_raw_only_kind(values: pl.Series, distinct_count: int) -> ColumnKind | None:
    """Return "text" or "identifier" if the strings repeat too rarely to be categories."""
    row_count = values.count()
    if distinct_count < max(
        _MIN_TEXT_DISTINCT_VALUES, _MIN_SENTENCE_SINGLETON_FRACTION * row_count
    ):
        return None
    strings = values.alias("").drop_nulls().cast(pl.String)
    identifier_count = strings.str.contains(_IDENTIFIER_PATTERN).sum()
    is_identifier = identifier_count >= _MIN_IDENTIFIER_MATCH_FRACTION * row_count
    byte_count = strings.str.len_bytes().cast(pl.Int64).sum()
    has_sentences = not is_identifier and byte_count >= _MIN_SENTENCE_BYTES * row_count
    min_fraction = (
        _MIN_SENTENCE_SINGLETON_FRACTION if has_sentences else _MIN_SHORT_SINGLETON_FRACTION
    )
    if strings.is_unique().sum() < min_fraction * row_count:
        return None
    return "identifier" if is_identifier else "text"
