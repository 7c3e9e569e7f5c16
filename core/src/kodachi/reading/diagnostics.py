"""Notes and warnings about column names and inferred types."""

import re
from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from kodachi.errors import format_names, warn
from kodachi.reading.column_names import normalize_name
from kodachi.reading.type_inference import MAX_ORDINAL_CATEGORIES, ColumnTypeInferrer
from kodachi.reading.value_parsers import is_text

_DATE_ORDER_LABELS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_VALUE_LIKE_PATTERN = re.compile(r"(\W{0,3}|[A-Z]{3} )\d+([,.' ]\d{3})*([.,]\d+)? ?[^\d\s]{0,6}")
_SAMPLE_ROWS = 1_000
_MAX_CATEGORY_CHARACTERS = 100


def describe_columns(
    header: Sequence[str], names: Sequence[str], inferrer: ColumnTypeInferrer
) -> Iterator[str]:
    """Yield notes on renamed columns, value formats, NA tokens and columns read as text."""
    if renamed := [new for old, new in zip(header, names, strict=True) if old and old != new]:
        yield f"Numbered the repeated column names: {format_names(renamed)}."
    formats = inferrer.resolver.value_formats
    if formats.decimal == ",":
        yield "Numbers have a decimal comma."
    if formats.date_order:
        yield f"Dates are {_DATE_ORDER_LABELS[formats.date_order]}."
    for name, unit in inferrer.units.items():
        yield f"Column {name!r} is in {unit!r}."
    if tokens := sorted(inferrer.na_tokens - {""}):
        yield f"Read as missing: {format_names(tokens)}."
    if text_columns := inferrer.text_fallback_columns:
        yield f"Read as text, since not all are plain values: {format_names(text_columns)}."


def check_categories(columns: Mapping[str, pl.Series]) -> list[str]:
    """Warn about numbers with no common scale (5 kg, 80 g, <5), and note one case variant."""
    notes: list[str] = []
    examples = {}
    for name, column in columns.items():
        cells = dict.fromkeys(column.head(_SAMPLE_ROWS) if column.dtype == pl.String else ())
        categories = [cell for cell in cells if cell and len(cell) <= _MAX_CATEGORY_CHARACTERS]
        variants: dict[str, str] = {}
        for category in categories if not notes else ():
            other = variants.setdefault(normalize_name(category).removesuffix("."), category)
            if other != category:
                notes.append(f"Column {name!r} has both {other!r} and {category!r}.")
        match_count = sum(bool(_VALUE_LIKE_PATTERN.fullmatch(cell)) for cell in categories)
        is_numeric = match_count > max(MAX_ORDINAL_CATEGORIES, len(categories) / 2)
        if is_numeric and (example := next(filter(is_text, categories), None)):
            examples[name] = example
    if examples:
        warn(
            f"Read as categories, though they look like numbers: {format_names(examples)}, with"
            f" cells such as {next(iter(examples.values()))!r}. Save them as plain values, or list"
            " them in the `text` option to confirm it."
        )
    return notes[:1]
