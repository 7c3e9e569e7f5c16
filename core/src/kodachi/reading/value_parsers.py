"""Parsers for string cells: missing values, numbers, dates, times and durations."""

import enum
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from kodachi.reading.options import DATE_ORDERS, DECIMAL_MARKS

TEXT_NA_TOKENS = frozenset(
    {"", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "NaN", "nan", "\\N"}
)
"""Missing in any column. "None" and "-" are excluded, since they are common categories."""

_NA_WORDS = ("na", "n/a", "n.a.", "nan", "-nan", "nat", "null", "none", "nil", "missing")
VALUE_NA_TOKENS = TEXT_NA_TOKENS.union(
    {"-", "--", "–", "—", ".", "..", "...", "NaT"},
    {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"},
    *({word, word.upper(), word.title()} for word in _NA_WORDS),
)
"""Missing in numeric, temporal and Boolean columns."""

# No-break space, and the combining accents, Hangul jamo and kana marks of NFD text (macOS).
_UNNORMALIZED_CHARACTER = "[\u00a0\u0300-\u036f\u1161-\u11c2\u3099\u309a]"
_UNNORMALIZED_LEAD_BYTES = b"\xc2\xcc\xcd\xe1\xe3"
_NEEDS_CLEANING = re.compile(
    rf"^\s|\s$|{_UNNORMALIZED_CHARACTER}|^({'|'.join(map(re.escape, TEXT_NA_TOKENS))})$"
)
_SHORT_CODE = "^[A-Z]{2,4}$"

_CURRENCY = "[$€£¥₹₩₽₺₪₫₱฿₦₴]"
_DIGITS = r"[.,]?\d[\d.,'\u2019\uff0e\s]*([eE][-+]?\d+)?"
_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212\ufe63"
_DIRECTION_MARKS = "\u061c\u200e\u200f"
_SIGN = rf"([-+({_DASHES}\uff0b\uff0d{_DIRECTION_MARKS}]\s*){{0,3}}"

_NUMBER_PATTERN = re.compile(
    rf"('(?=[-+]))?{_SIGN}({_CURRENCY}\s*{_SIGN})?{_DIGITS}\s*(%|{_CURRENCY})?\s?[-)\u2212]?"
    r"|[-+]?(?i:inf|infinity)"
)
"""Matches cells intended as numbers, including malformed ones such as 12..5."""

_FULL_WIDTH = {chr(ord(character) + 0xFEE0): character for character in "0123456789.,+-%"}
_ASCII_EQUIVALENTS = {"\u2019": "'", "\u202f": " ", "\u2009": " ", **_FULL_WIDTH}
_ASCII_EQUIVALENTS |= dict.fromkeys(_DASHES, "-") | dict.fromkeys(_DIRECTION_MARKS, "")

_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]{0,6}"
_CLOCK = r"\d\d?:\d\d(?P<seconds>:\d\d(\.\d+)?)?(?P<meridiem> ?[AaPp][Mm])?"
# Date patterns with the strptime directives of their fields. None defers to `date_order`.
_DATE_LAYOUTS = (
    (r"(\d{4})([-/.])(\d\d?)([-/.])(\d\d?)", "Ymd"),
    (r"(\d\d?)([-/.])(\d\d?)([-/.])(\d{4})", None),
    (r"(\d\d?)([-/])(\d\d?)([-/])(\d\d)", None),
    (r"(\d\d)(\.)(\d\d)(\.)(\d\d)", None),
    (rf"(\d\d?)(\.? |[-/]|)({_MONTH})(,? |[-/]|)(\d{{4}}|\d\d)", "dBY"),
    (rf"({_MONTH})(\.? |[-/])(\d\d?)(,? |[-/])(\d{{4}}|\d\d)", "BdY"),
)
_TIME_SUFFIX = rf"((?P<time_separator>T|,? ){_CLOCK}(?P<zone>Z| UTC| ?[-+]\d\d(:?\d\d)?)?)?"
_DATETIME_PATTERNS = [(re.compile(date + _TIME_SUFFIX), fields) for date, fields in _DATE_LAYOUTS]
_FORMAT_SAMPLE_SIZE = 20
_MAX_DATE_FORMATS = 12
_MIN_FULL_YEAR = 100

_SECONDS = r"\d+(?:\.\d+)?"
_ISO_DURATION = "(-?)P(?:(N)D)?(?:T(?:(N)H)?(?:(N)M)?(?:(N)S)?)?".replace("N", _SECONDS)
_CLOCK_DURATION = rf"()(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d):({_SECONDS})"

_TIME_PATTERN = re.compile(_CLOCK)
_DURATION_PATTERN = re.compile(rf"(?=-?PT?\d+[DHMS.]){_ISO_DURATION}|{_CLOCK_DURATION}")

_MAX_VALUE_CHARACTERS = 400
_MIN_CODE_DIGITS = 4

_UNSIGNED_INTEGER = "0|[1-9][0-9]{0,17}"
_INTEGER_LINES = re.compile(rf"(?:-?(?:{_UNSIGNED_INTEGER})\n)+")
_FLOAT_LINES = {
    mark: re.compile(
        rf"(?:-?(?:[0-9]+[{mark}][0-9]+(?:[eE][0-9]+)?|{_UNSIGNED_INTEGER})(?:[eE][-+]\d\d?)?\n)+"
    )
    for mark in DECIMAL_MARKS
}
_MAYBE_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")
_TRUE_TOKENS = ["true", "True", "TRUE"]
_FALSE_TOKENS = ["false", "False", "FALSE"]


def is_normalized_utf8(data: bytes) -> bool:
    """Return True if no cell can need normalization. Much faster than checking each cell."""
    return not any(byte in data for byte in _UNNORMALIZED_LEAD_BYTES)


def find_clean_columns(cells: pl.DataFrame, samples: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the keys of the low-cardinality columns that need no cleaning.

    A lookup among the clean categories of a sample costs a third of cleaning the cell.
    """
    predicates = []
    for key, sample in samples.items():
        categories = {cell for cell in sample if not _NEEDS_CLEANING.search(cell)}
        if 0 < 2 * len(categories) <= len(sample):
            unseen = pl.col(key).filter(~pl.col(key).is_in(list(categories)))
            predicates.append(~unseen.str.contains(_NEEDS_CLEANING.pattern).any())
    return [result.name for result in cells.select(predicates) if result.item()]


def normalize_cells(cells: pl.DataFrame, is_normalized: bool) -> pl.DataFrame:
    """Strip whitespace, apply NFC normalization and replace no-break spaces."""
    stripped = cells.select(pl.all().str.strip_chars())
    needs_normalizing = pl.all().str.contains(_UNNORMALIZED_CHARACTER).any()
    keys = [] if is_normalized else _find_matching_columns(stripped, needs_normalizing)
    normalized = pl.col(keys).str.normalize("NFC").str.replace_all("\u00a0", " ", literal=True)
    return stripped.with_columns(normalized) if keys else stripped


def find_na_tokens(cells: pl.DataFrame, tokens: Collection[str]) -> dict[str, set[str]]:
    """Return the `tokens` that occur in each column, omitting columns that have none."""
    is_token = pl.all().is_in(list(tokens))
    matching_columns = select_columns(cells, _find_matching_columns(cells, is_token.any()))
    return {
        key: set(matching_columns[key].filter(matches).unique())
        for key, matches in matching_columns.select(is_token).to_dict().items()
    }


def has_short_codes(cells: pl.Series) -> bool:
    """Return whether "NA" may be a code like the other cells, as for Namibia or North America."""
    present_cells = cells.filter(~cells.is_in(list(TEXT_NA_TOKENS)))
    return present_cells.is_empty() or present_cells.str.contains(_SHORT_CODE).any()


def mask_tokens(cells: pl.DataFrame, tokens: Mapping[str, Collection[str]]) -> pl.DataFrame:
    """Replace each column's `tokens` with null."""
    return cells.with_columns(
        pl.when(~pl.col(key).is_in(list(tokens[key]))).then(key) for key in tokens if tokens[key]
    )


def select_columns(cells: pl.DataFrame, keys: Iterable[str]) -> pl.DataFrame:
    """Return the columns in `keys`, possibly none. Much faster than `select` on a wide frame."""
    return pl.DataFrame([cells.get_column(key) for key in keys])


def _find_matching_columns(cells: pl.DataFrame, predicate: pl.Expr) -> list[str]:
    """Return the columns for which `predicate`, an aggregate over `pl.all()`, is true."""
    return [result.name for result in cells.select(predicate) if result.item()]


def strip_number_symbols(cells: pl.Series) -> pl.Series:
    """Convert to ASCII digits with a leading sign, and remove currency and percent symbols."""
    if not cells.str.contains(r"[^0-9.,eE+-]|-$").any():
        return cells
    cells = cells.str.replace_many(_ASCII_EQUIVALENTS)
    # Strip only the first currency, so that a column of mixed currencies is rejected.
    for symbol in cells.str.extract(_CURRENCY, 0).drop_nulls().head(1):
        cells = cells.str.replace(f" *[{symbol}] *", "")
    cells = cells.str.replace(r"^\( *(.+?) *\)$|^(.+?) *-$|^- +", "-${1}${2}")
    # Accounting formats show zero as "$ -", and exports guard a sign with an apostrophe.
    cells = cells.str.replace(r"^'?\+ *|^'(-)", "${1}").replace("-", "0")
    if 2 * cells.str.ends_with("%").sum() >= cells.count():
        # Among percentages, 12 could mean 12% or 1200%, so only 0 may omit the symbol.
        cells = cells.str.extract("^(.*%|0)$").str.replace(" ?%$", "e-2")
    return cells


def parse_numbers(cells: pl.Series, decimal: str, as_integer: bool = False) -> pl.Series:
    """Parse stripped cells as Int64 if possible or `as_integer`, else Float64. Null if invalid."""
    grouping = "[, ']" if decimal == "." else "[. ']"
    if cells.str.contains(grouping).any():
        thousands = rf"[1-9]\d{{0,2}}({grouping}\d{{3}})+"
        lakhs = rf"[1-9]\d?({grouping}\d\d)+{grouping}\d{{3}}"
        digits = rf"[-+]?({thousands}|{lakhs}|\d*)"
        valid_pattern = rf"^({digits}([{decimal}]\d*)?([eE][-+]?\d+)?|[-+]?(?i:inf|infinity))$"
        cells = cells.set(~cells.str.contains(valid_pattern), None).str.replace_all(grouping, "")
    if decimal == ",":
        cells = cells.str.replace(",", ".", literal=True)
    if as_integer:
        return cells.str.replace(r"\.0*$", "").cast(pl.Int64, strict=False)
    floats = cells.cast(pl.Float64, strict=False).fill_nan(None)
    integers = cells.cast(pl.Int64, strict=False)
    return integers if integers.null_count() == floats.null_count() else floats


def is_identifier_column(cells: pl.Series, max_typo_fraction: float) -> bool:
    """Return whether cells that parse as numbers are codes: 007, a 20-digit ID or 12E345."""
    suspects = cells.filter(cells.str.contains(r"^0\d|^[-+]?\d{19,}$|^\d+[eE][-+]?\d+$"))
    if suspects.is_empty() or cells.str.contains(r"[.,]").any():
        return False
    magnitudes = suspects.cast(pl.Float64, strict=False).abs()
    is_scientific = suspects.str.contains("^[1-9]e|[eE][-+]") & magnitudes.is_finite()
    overflows = suspects.cast(pl.Int64, strict=False).is_null() & (magnitudes >= 2.0**63)
    underflows = (magnitudes == 0) & suspects.str.contains("^[1-9]")
    padded_count = suspects.str.contains("^0[0-9]").sum()
    # A rare leading zero is a typo among short amounts, but not among postal codes.
    is_typo = padded_count <= max_typo_fraction * cells.count() and (
        (cells.str.len_bytes() < _MIN_CODE_DIGITS).any()
        and not suspects.str.contains(f"^0.{{{_MIN_CODE_DIGITS}}}").any()
    )
    return (overflows & ~is_scientific | underflows).any() or (padded_count > 0 and not is_typo)


def count_parsable_cells(cells: pl.Series, cell_type: CellType) -> int:
    """Count the cells that parse as `cell_type` under the best decimal mark or date order."""
    if cell_type is CellType.NUMBER:
        stripped = strip_number_symbols(cells)
        return max(parse_numbers(stripped, mark).count() for mark in DECIMAL_MARKS)
    if cell_type is CellType.DATE:
        return max(map(pl.Series.count, parse_date_candidates(cells, DATE_ORDERS).values()))
    return (parse_times if cell_type is CellType.TIME else parse_durations)(cells).count()


def parse_date_candidates(
    cells: pl.Series,
    orders: Sequence[str],
    time_zone: str | None = None,
    training_order: str | None = None,
) -> dict[str, pl.Series]:
    """Parse under each of `orders`, dropping an implausible "ymd" unless it is `training_order`."""
    if len(orders) > 1 and not cells.str.contains(r"^\d\d?[-/.]\d").any():
        orders = orders[:1]
    candidates = {order: _parse_dates(cells, order, time_zone) for order in orders}
    if {"dmy", "ymd"} <= candidates.keys() and training_order != "ymd":
        # Most dates like 25/04/24 also parse year first, but then spread over 31 years.
        days = pl.DataFrame(candidates).select("dmy", "ymd").cast(pl.Date).cast(pl.Int32)
        dmy_days, ymd_days = days.select(pl.all().max() - pl.all().min()).fill_null(0).row(0)
        is_monthly = (candidates["ymd"].dt.day() == 1).all()
        if 0 < dmy_days < ymd_days and not is_monthly:
            del candidates["ymd"]
    return candidates


def _parse_dates(cells: pl.Series, order: str, time_zone: str | None) -> pl.Series:
    """Parse as Date or, if any cell has a time, as Datetime. Null if invalid.

    Naive times are in `time_zone`, but stay naive if that is UTC. If it is None and any cell has an
    offset, they are in UTC.
    """
    datetimes = pl.Series(cells.name, dtype=pl.Datetime("us")).extend_constant(None, len(cells))
    formats: list[str] = []
    # Polars takes one format per call, so each iteration infers one from the unparsed cells.
    while format_string := _infer_next_format(cells.filter(datetimes.is_null()), order, formats):
        formats.append(format_string)
        parsed = _parse_format(cells, format_string, time_zone or "UTC")
        datetimes = datetimes.zip_with(datetimes.is_not_null(), parsed)
    if time_zone == "UTC" and not all(map(_has_time_zone, formats)):
        return datetimes  # the caller rejects it: training times in UTC may have had any offset
    if time_zone is None and any(map(_has_time_zone, formats)):
        time_zone = "UTC"
    if time_zone is not None:
        return datetimes.dt.replace_time_zone(time_zone, ambiguous="earliest", non_existent="null")
    return datetimes if "%M" in " ".join(formats) else datetimes.cast(pl.Date)


def parse_times(cells: pl.Series) -> pl.Series:
    """Parse times of day. Null if invalid."""
    formats = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p")
    candidates = (pl.first().str.to_time(format_string, strict=False) for format_string in formats)
    return cells.to_frame().select(pl.coalesce(candidates)).to_series()


def parse_durations(cells: pl.Series) -> pl.Series:
    """Parse durations such as `P1DT2H`, `1 days 02:00:00` and `26:00:00`. Null if invalid."""
    groups = cells.str.extract_groups(f"^(?:{_ISO_DURATION}|{_CLOCK_DURATION})$").struct.unnest()
    sign, *fields = (pl.coalesce(pl.nth(group, group + 5)) for group in range(5))
    days, hours, minutes, seconds = (field.cast(pl.Float64).fill_null(0) for field in fields)
    microseconds = (((days * 24 + hours) * 60 + minutes) * 60 + seconds) * 1e6
    signed = sign.replace_strict({"-": -1, "": 1}, default=None) * microseconds
    durations = signed.round().cast(pl.Int64, strict=False).cast(pl.Duration("us"))
    return groups.select(durations.alias(cells.name)).to_series()


def _parse_format(cells: pl.Series, format_string: str, time_zone: str) -> pl.Series:
    """Parse the cells that match `format_string` as naive local times in `time_zone`."""
    if "%B" in format_string:
        cells = cells.str.replace(r"(?i)sept\b", "sep")
    datetimes = cells.str.to_datetime(format_string, time_unit="us", strict=False)
    if _has_time_zone(format_string):
        datetimes = datetimes.dt.convert_time_zone(time_zone).dt.replace_time_zone(None)
    # %Y parses the 24 of 1/2/24 as the year 24.
    if (is_first_century := datetimes.dt.year() < _MIN_FULL_YEAR).any():
        return datetimes.set(is_first_century & ~cells.str.contains(r"\d{4}"), None)
    return datetimes


def _has_time_zone(format_string: str) -> bool:
    return format_string.endswith(("%#z", "UTC"))


def _infer_next_format(unparsed: pl.Series, order: str, tried_formats: list[str]) -> str | None:
    if len(tried_formats) == _MAX_DATE_FORMATS:
        return None
    unparsed = unparsed.drop_nulls()
    examples = unparsed.gather_every(max(1, len(unparsed) // _FORMAT_SAMPLE_SIZE))
    formats = (_infer_date_format(cell, order) for cell in examples)
    return next((name for name in formats if name and name not in tried_formats), None)


def _infer_date_format(cell: str, order: str) -> str | None:
    for pattern, fixed_directives in _DATETIME_PATTERNS:
        if match := pattern.fullmatch(cell):
            directives = fixed_directives or order.replace("y", "Y")
            first, separator, second, next_separator, third = match.groups()[:5]
            if len((first, second, third)[directives.index("Y")]) != 4:
                directives = directives.replace("Y", "y")
            date = f"%{directives[0]}{separator}%{directives[1]}{next_separator}%{directives[2]}"
            return date + _infer_time_format(match)
    return None


def _infer_time_format(match: re.Match[str]) -> str:
    if not match["time_separator"]:
        return ""
    seconds = ":%S%.f" if match["seconds"] else ""
    clock = f"%I:%M{seconds} %p" if match["meridiem"] else f"%H:%M{seconds}"
    time_zone = {None: "", " UTC": " UTC"}.get(match["zone"], "%#z")
    return match["time_separator"] + clock + time_zone


class CellType(enum.Enum):
    """The type of one cell. The enum value is its description in error messages."""

    MISSING = "missing"
    TEXT = "text"
    BOOLEAN = "true or false"
    NUMBER = "a number"
    DATE = "a date"
    TIME = "a time of day"
    DURATION = "a duration"


def infer_cell_type(cell: str) -> CellType:
    """Return the type of a stripped cell. Too slow for whole columns: use it on samples."""
    if cell in VALUE_NA_TOKENS:
        return CellType.MISSING
    if len(cell) > _MAX_VALUE_CHARACTERS:
        return CellType.TEXT
    if cell.lower() in ("true", "false"):
        return CellType.BOOLEAN
    # Check dates first, because 31.01.2024 also matches the number pattern.
    if any(pattern.fullmatch(cell) for pattern, _ in _DATETIME_PATTERNS):
        return CellType.DATE
    if _NUMBER_PATTERN.fullmatch(cell):
        return CellType.NUMBER
    if _TIME_PATTERN.fullmatch(cell):
        return CellType.TIME
    return CellType.DURATION if _DURATION_PATTERN.fullmatch(cell) else CellType.TEXT


def is_typed_value(cell: str) -> bool:
    """Return whether `cell` is a number, Boolean, date, time or duration."""
    is_plain_number = cell.lstrip("-").replace(".", "", 1).isdecimal()
    return is_plain_number or infer_cell_type(cell) not in (CellType.MISSING, CellType.TEXT)


def is_text(cell: str) -> bool:
    """Return whether `cell` is neither a typed value nor missing."""
    return infer_cell_type(cell) is CellType.TEXT


class PlainFormat(NamedTuple):
    """Format of a column that Polars can cast directly: the fast path for most large files.

    `is_unambiguous` is True if `decimal` cannot be a thousands separator.
    """

    dtype: pl.DataType
    decimal: str | None = None
    is_unambiguous: bool = False


def detect_plain_format(sample: Sequence[str]) -> PlainFormat | None:
    """Return the format of `sample` if it has only plain numbers or Booleans, else None."""
    lines = "\n".join(sample) + "\n"
    if _INTEGER_LINES.fullmatch(lines):
        return PlainFormat(pl.Int64())
    for mark, pattern in _FLOAT_LINES.items():
        if pattern.fullmatch(lines):
            decisive = (mark in cell and not _MAYBE_THOUSANDS.fullmatch(cell) for cell in sample)
            return PlainFormat(pl.Float64(), mark, any(decisive))
    is_boolean = sample and {*_TRUE_TOKENS, *_FALSE_TOKENS}.issuperset(sample)
    return PlainFormat(pl.Boolean()) if is_boolean else None


def cast_plain_columns(
    cells: pl.DataFrame, formats: Mapping[str, PlainFormat]
) -> tuple[dict[str, pl.Series], set[str]]:
    """Return the columns in which every cell is plain, cast, and the NA tokens found in them."""
    casts = (_build_cast_expression(pl.col(key), plain) for key, plain in formats.items())
    converted = select_columns(cells, formats).select(casts).to_dict()
    integer_keys = [key for key, plain in formats.items() if plain.dtype == pl.Int64]
    leading_zero = pl.all().str.starts_with("0") & (pl.all().str.len_bytes() > 1)
    for key in _find_matching_columns(select_columns(cells, integer_keys), leading_zero.any()):
        del converted[key]

    tokens: set[str] = set()
    for key, values in list(converted.items()):
        if formats[key].decimal and math.isnan(values.sum()):
            converted[key] = values = values.fill_nan(None)
        column = cells.get_column(key)
        if values.null_count() > column.null_count():
            unparsed = column.filter(values.is_null()).unique().drop_nulls()
            if len(unparsed) <= len(VALUE_NA_TOKENS) and VALUE_NA_TOKENS.issuperset(unparsed):
                tokens.update(unparsed)
            else:
                del converted[key]
    return converted, tokens


def _build_cast_expression(cells: pl.Expr, plain: PlainFormat) -> pl.Expr:
    if plain.dtype == pl.Boolean:
        return pl.when(cells.is_in(_TRUE_TOKENS + _FALSE_TOKENS)).then(cells.is_in(_TRUE_TOKENS))
    if plain.decimal == ",":
        # A point would be a thousands separator, which needs the full parser.
        without_points = pl.when(~cells.str.contains(".", literal=True)).then(cells)
        cells = without_points.str.replace(",", ".", literal=True)
    return cells.cast(plain.dtype, strict=False)
