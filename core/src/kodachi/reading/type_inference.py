"""Column type inference, and conversion to the dtypes of a model's schema."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date

import attrs
import polars as pl
from polars.datatypes import IntegerType

from kodachi.errors import ReadError
from kodachi.reading import notations
from kodachi.reading import value_parsers as parsers
from kodachi.reading.options import DATE_ORDERS, DECIMAL_MARKS, ReadOptions, ValueFormats
from kodachi.reading.source import Block, Source
from kodachi.reading.value_parsers import CellType, PlainFormat, infer_cell_type, select_columns

_FORMATS_BY_OPTION = {"decimal": DECIMAL_MARKS, "date_order": DATE_ORDERS}

type RequestedDtypes = Mapping[str, pl.DataType | None]
"""The dtype for each column key of a block, or None to infer it from the cells."""

_SAMPLE_ROWS = 50
_PREVIEW_LENGTH = 80
_MAX_FUTURE_YEARS = 5
_BIRTH_NAME = re.compile(r"(?i)birth|born|dob\b|geb[uo]|naiss|nacim|nasc|生")
_FUTURE_NAME = re.compile(r"(?i)expir|matur|due|until|deadline|forecast|(\b|_)(end|exp|to)(\b|_)")
_BOOLEAN_TOKENS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True)
_BOOLEAN_TOKENS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False)
_CELL_TYPES_BY_DTYPE: dict[type[pl.DataType], CellType] = {
    pl.Boolean: CellType.BOOLEAN,
    pl.Date: CellType.DATE,
    pl.Datetime: CellType.DATE,
    pl.Time: CellType.TIME,
    pl.Duration: CellType.DURATION,
}

_MAX_TYPO_FRACTION = 0.1
MAX_ORDINAL_CATEGORIES = 12
_MAX_PLACEHOLDERS = 3
_INVALID_SAMPLE_SIZE = 100


class AmbiguityError(ReadError):
    """A column parses under several values of `option`, and no cell so far decides."""

    def __init__(self, message: str, option: str) -> None:
        super().__init__(message)
        self.option = option


@attrs.frozen
class CandidateParses:
    """A column's values under each best-fitting value of `option`: 1,234 has two parses."""

    option: str
    parses: Mapping[str, pl.Series]

    @property
    def default_values(self) -> pl.Series:
        """The values under the most conventional format."""
        return next(iter(self.parses.values()))

    def find_conflicting_rows(self) -> pl.Series:
        """Return the indices of the rows whose value depends on the format."""
        is_conflict = pl.any_horizontal(pl.all().ne_missing(pl.first()))
        return pl.DataFrame(dict(self.parses)).select(is_conflict.arg_true()).to_series()


class FormatResolver:
    """Resolves the decimal mark and date order from the options and the cells read so far."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._column_formats: dict[tuple[str, str], str] = {}
        self.observed: dict[str, set[str]] = {option: set() for option in _FORMATS_BY_OPTION}

    def get_candidates(self, option: str, key: str) -> tuple[str, ...]:
        """Return the formats still possible for column `key`. A choice persists across blocks."""
        fixed_format = getattr(self._options, option) or self._column_formats.get((option, key))
        return (fixed_format,) if fixed_format else _FORMATS_BY_OPTION[option]

    def set_format(self, option: str, key: str, choice: str, is_unambiguous: bool) -> None:
        """Fix the format of column `key`. If `is_unambiguous`, it is evidence for the others."""
        self._column_formats[option, key] = choice
        if is_unambiguous:
            self.observed[option].add(choice)

    def select_best_parses(
        self, option: str, key: str, parses: Mapping[str, pl.Series]
    ) -> CandidateParses:
        """Keep the parses with the fewest nulls. A unique best parse fixes the format."""
        min_nulls = min(values.null_count() for values in parses.values())
        best = {name: values for name, values in parses.items() if values.null_count() == min_nulls}
        if len(best) == 1 < len(parses):
            self.set_format(option, key, next(iter(best)), is_unambiguous=True)
        return CandidateParses(option, best)

    def apply_defaults(self, formats: ValueFormats) -> None:
        """Use `formats` for each option for which this file has given no evidence."""
        for option in _FORMATS_BY_OPTION:
            if (choice := getattr(formats, option)) and not self.observed[option]:
                self.observed[option].add(choice)

    @property
    def value_formats(self) -> ValueFormats:
        """The formats that were set as options, or that all columns share."""
        return ValueFormats(self._get_file_format("decimal"), self._get_file_format("date_order"))

    def _get_file_format(self, option: str) -> str | None:
        chosen = {choice for (name, _), choice in self._column_formats.items() if name == option}
        return getattr(self._options, option) or (chosen.pop() if len(chosen) == 1 else None)


class ColumnTypeInferrer:
    """Converts the blocks of one file to typed columns, keeping formats consistent across them.

    Attributes:
        training_formats: Formats of the training file, which override the default assumptions.
        resolver: The decimal marks and date orders found so far.
        na_tokens: The strings that were read as missing values.
        units: The unit that was removed from the cells, by column name.
        text_fallback_columns: Columns that resemble numbers or dates but were read as String.
    """

    def __init__(
        self,
        source: Source,
        names: Sequence[str],
        options: ReadOptions,
        training_formats: ValueFormats | None = None,
    ) -> None:
        self.training_formats = training_formats or ValueFormats()
        self._source = source
        self._names = names
        self._missing, self._legacy_rules = options.missing, options.legacy_rules
        self.resolver = FormatResolver(options)
        self.na_tokens: set[str] = set()
        self.units: dict[str, str] = {}
        self.text_fallback_columns: list[str] = []

    def convert_block(self, block: Block, dtypes: RequestedDtypes) -> dict[str, pl.Series]:
        """Return the columns of `block` in `dtypes`, converted."""
        columns, unparsed = {}, []
        for key, dtype in dtypes.items():
            column = block.cells.get_column(key)
            if self._has_usable_dtype(column, dtype):
                columns[key] = column
            else:
                unparsed.append(self._cast_to_string(column))
        cells = pl.DataFrame(unparsed)
        if self._missing:
            is_missing = pl.all().str.strip_chars().is_in(self._missing)
            cells = cells.select(pl.when(~is_missing).then(pl.all()))
        columns |= self._parse_columns(cells, dtypes, block)
        return {key: self._finalize_column(columns[key], dtype) for key, dtype in dtypes.items()}

    def _has_usable_dtype(self, column: pl.Series, dtype: pl.DataType | None) -> bool:
        """Return whether the file format already gave `column` a dtype that needs no parsing."""
        may_be_date = dtype is None and column.dtype.is_integer() and self._may_be_date(column)
        if (column.dtype == pl.String or may_be_date) and not self._source.stores_dtypes:
            return False
        if dtype is None or column.dtype in (dtype, pl.Null):
            return True
        if dtype.is_float() and column.dtype == pl.Boolean:
            return True
        return _get_cell_type(dtype) is _get_cell_type(column.dtype) and not dtype.is_integer()

    def _may_be_date(self, column: pl.Series) -> bool:
        """Return whether a numeric column may hold dates such as 20210101."""
        if self._legacy_rules or not notations.is_date_name(self._get_name(column)):
            return False
        sample = column.drop_nulls().head(_SAMPLE_ROWS).cast(pl.String)
        return sample.str.contains(r"^[\d.]{6,14}$").any()

    def _cast_to_string(self, column: pl.Series) -> pl.Series:
        if column.dtype == pl.String:
            return column
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
            raise ReadError(
                f"Column {self._get_name(column)!r} holds {column.dtype.base_type()} values."
                " Save it with one number, date or text in each row."
            )
        return column.dt.to_string() if column.dtype == pl.Duration else column.cast(pl.String)

    def _finalize_column(self, column: pl.Series, dtype: pl.DataType | None) -> pl.Series:
        if self._missing and (column.dtype.is_integer() or column.dtype.is_float()):
            # Compare as floats, so that -200 also matches -200.0 and natively stored numbers.
            sentinels = pl.Series(self._missing).cast(pl.Float64, strict=False).drop_nulls()
            column = column.set(column.cast(pl.Float64).is_in(sentinels.to_list()), None)
        elif self._missing and column.dtype == pl.String:
            column = column.set(column.is_in(self._missing), None)
        dtype = pl.String() if isinstance(dtype, pl.Enum) else dtype
        if dtype is None or dtype == column.dtype:
            return column
        column_zone, time_zone = _get_time_zone(column.dtype), _get_time_zone(dtype)
        if column_zone and not time_zone:
            raise ReadError(
                f"Column {self._get_name(column)!r} has times with a zone, but the model was"
                " trained on naive times. Save them as local times of the training data."
            )
        if time_zone and column.dtype.is_temporal() and not column_zone:
            if time_zone == "UTC" and column.count():
                raise ReadError(
                    f"Column {self._get_name(column)!r} has times without a UTC offset, but the"
                    " model was trained on times with one. Add the offset, such as +09:00 or Z."
                )
            column = column.cast(pl.Datetime).dt.replace_time_zone(time_zone, ambiguous="earliest")
        return column.cast(dtype)

    def _parse_columns(
        self, cells: pl.DataFrame, dtypes: RequestedDtypes, block: Block
    ) -> dict[str, pl.Series]:
        """Classify the columns by a sample, so that only irregular ones take the slow path."""
        text_keys, formats, samples = [], {}, {}
        for column in _sample_rows(cells):
            key, dtype = column.name, dtypes[column.name]
            samples[key] = sample = [
                cell for cell in column.to_list() if cell and cell not in parsers.VALUE_NA_TOKENS
            ]
            cell_type = None if dtype is None else _get_cell_type(dtype)
            may_be_date = dtype is None and self._may_be_date(column)
            plain = None if may_be_date else parsers.detect_plain_format(sample)
            if plain and (dtype is None or cell_type is _get_cell_type(plain.dtype)):
                formats[key] = plain
            elif cell_type is CellType.TEXT or (cell_type is None and _is_text_sample(sample)):
                text_keys.append(key)
        classified_keys = {*text_keys, *formats}
        other_keys = [key for key in cells.columns if key not in classified_keys]

        # Irregular columns go first: a decimal comma in one makes 1.234 ambiguous in the rest.
        parsed = self._parse_each_column(select_columns(cells, other_keys), dtypes, block)
        columns = self._cast_plain_columns(cells, formats, dtypes)
        fallback_keys = [key for key in formats if key not in columns]
        parsed |= self._parse_each_column(select_columns(cells, fallback_keys), dtypes, block)
        for key, result in parsed.items():
            if result is None:
                text_keys.append(key)
            elif isinstance(result, CandidateParses):
                columns[key] = self._resolve_ambiguity(result, cells.get_column(key), block)
                if result.option == "date_order" and not self._legacy_rules:
                    columns[key] = self._resolve_century(columns[key], cells[key], block)
            else:
                columns[key] = result
        clean_keys = parsers.find_clean_columns(cells, {key: samples[key] for key in text_keys})
        columns |= select_columns(cells, clean_keys).to_dict()
        dirty_keys = [key for key in text_keys if key not in columns]
        return columns | self._clean_text_columns(select_columns(cells, dirty_keys), dtypes, block)

    def _cast_plain_columns(
        self, cells: pl.DataFrame, formats: Mapping[str, PlainFormat], dtypes: RequestedDtypes
    ) -> dict[str, pl.Series]:
        """Cast the plain columns whose decimal mark is certain."""
        has_commas = any(plain.decimal == "," for plain in formats.values())
        default_mark = "." if self._defaults_to_decimal_point() and not has_commas else None
        safe_formats = {}
        for key, plain in formats.items():
            marks = self.resolver.get_candidates("decimal", key)
            is_certain = plain.is_unambiguous or len(marks) == 1 or plain.decimal == default_mark
            is_allowed = plain.decimal in marks and not isinstance(dtypes[key], IntegerType)
            if not plain.decimal or (is_allowed and is_certain):
                safe_formats[key] = plain
        columns, tokens = parsers.cast_plain_columns(cells, safe_formats)
        self.na_tokens |= tokens
        for key in columns:
            if mark := formats[key].decimal:
                self.resolver.set_format("decimal", key, mark, formats[key].is_unambiguous)
        return columns

    def _defaults_to_decimal_point(self) -> bool:
        """Return whether 1.234 defaults to a decimal point. Semicolons suggest decimal commas."""
        marks = {self.training_formats.decimal, *self.resolver.observed["decimal"]}
        return self._source.separator != ";" and "," not in marks

    def _clean_text_columns(
        self, cells: pl.DataFrame, dtypes: RequestedDtypes, block: Block
    ) -> dict[str, pl.Series]:
        if not cells.width:
            return {}
        normalized = parsers.normalize_cells(cells, block.is_normalized)
        tokens = parsers.find_na_tokens(normalized, parsers.TEXT_NA_TOKENS)
        for key, column_tokens in tokens.items():
            if isinstance(dtype := dtypes[key], pl.Enum):
                column_tokens -= set(dtype.categories.filter(dtype.categories.is_in(column_tokens)))
            elif "NA" in column_tokens and parsers.has_short_codes(normalized.get_column(key)):
                column_tokens.remove("NA")
            self.na_tokens |= column_tokens
        columns = parsers.mask_tokens(normalized, tokens).to_dict()
        for key, column in columns.items():
            if isinstance(dtype := dtypes[key], pl.Enum):
                # A model fitted on a DataFrame may have categories that are not normalized.
                raw_cells = cells.get_column(key)
                is_known = raw_cells.is_in(dtype.categories.implode()).fill_null(False)
                columns[key] = raw_cells.zip_with(is_known, column)
        return columns

    def _parse_each_column(
        self, cells: pl.DataFrame, dtypes: RequestedDtypes, block: Block
    ) -> dict[str, pl.Series | CandidateParses | None]:
        """Return each column's values, its candidate parses, or None if it is text."""
        if not cells.width:
            return {}
        normalized = parsers.normalize_cells(cells, block.is_normalized)
        tokens = parsers.find_na_tokens(normalized, parsers.VALUE_NA_TOKENS)
        parsed = {}
        for column in parsers.mask_tokens(normalized, tokens):
            parsed[column.name] = self._parse_column(column, dtypes[column.name], block)
            if parsed[column.name] is not None:
                self.na_tokens |= tokens.get(column.name, set())
        return parsed

    def _parse_column(
        self, cells: pl.Series, dtype: pl.DataType | None, block: Block
    ) -> pl.Series | CandidateParses | None:
        if cells.null_count() == len(cells):
            return cells if dtype is None else cells.cast(pl.Null)
        name, sample = self._get_name(cells), _sample_rows(cells.drop_nulls().to_frame())[:, 0]
        expected = None if dtype is None else _get_cell_type(dtype)
        training_unit = self.training_formats.units.get(name)
        unit = self.units.get(name) or training_unit or notations.detect_unit(sample.to_list())
        is_legacy = self._legacy_rules
        rewritten = not is_legacy and notations.rewrite_cells(cells, sample, name, expected, unit)
        plain_cells, cell_type = rewritten or (cells, expected or _infer_column_type(sample))
        if cell_type is CellType.TEXT or (dtype is not None and expected is None):
            return None
        if cell_type is CellType.NUMBER:
            typo_fraction = 0 if is_legacy else _MAX_TYPO_FRACTION
            if dtype is None and parsers.is_identifier_column(plain_cells, typo_fraction):
                self.text_fallback_columns.append(name)
                return None
            if unit and (rewritten or training_unit):
                self.units[name] = unit

        result = self._parse_values(plain_cells, cell_type, dtype)
        values = result.default_values if isinstance(result, CandidateParses) else result
        if values.null_count() == cells.null_count():
            return result
        is_invalid = values.is_null() & cells.is_not_null()
        if dtype is None and _is_text_column(cells, is_invalid, cell_type):
            if 2 * values.count() >= cells.count():
                self.text_fallback_columns.append(name)
                self.units.pop(name, None)
            return None
        invalid = Block(cells.to_frame(), block.lines)[is_invalid.arg_true().to_numpy()]
        raise self._make_invalid_cell_error(invalid, cell_type, dtype, is_invalid[0])

    def _parse_values(
        self, cells: pl.Series, cell_type: CellType, dtype: pl.DataType | None
    ) -> pl.Series | CandidateParses:
        key = cells.name
        match cell_type:
            case CellType.NUMBER:
                stripped = parsers.strip_number_symbols(cells)
                marks = self.resolver.get_candidates("decimal", key)
                as_integer = isinstance(dtype, IntegerType)
                candidates = {
                    mark: parsers.parse_numbers(stripped, mark, as_integer) for mark in marks
                }
                return self.resolver.select_best_parses("decimal", key, candidates)
            case CellType.DATE:
                orders = self.resolver.get_candidates("date_order", key)
                training_order = self.training_formats.date_order
                dates = parsers.parse_date_candidates(
                    cells, orders, _get_time_zone(dtype), training_order
                )
                return self.resolver.select_best_parses("date_order", key, dates)
            case CellType.TIME:
                times = parsers.parse_times(cells)
                # A column with 26:00:00 in it holds durations.
                if dtype is not None or times.count() == cells.count():
                    return times
                return min(times, parsers.parse_durations(cells), key=pl.Series.null_count)
            case CellType.DURATION:
                return parsers.parse_durations(cells)
            case _:
                tokens = {"true": True, "false": False} if dtype is None else _BOOLEAN_TOKENS
                return cells.str.to_lowercase().replace_strict(tokens, default=None)

    def _resolve_ambiguity(
        self, candidates: CandidateParses, cells: pl.Series, block: Block
    ) -> pl.Series:
        """Return the parse that the other columns support, or raise `AmbiguityError`."""
        option, parses = candidates.option, candidates.parses
        if len(parses) == 1 or (rows := candidates.find_conflicting_rows()).is_empty():
            return candidates.default_values
        supported_formats = self.resolver.observed[option] & set(parses)
        prefers_point = option == "decimal" and self._defaults_to_decimal_point()
        if prefers_point and not cells.str.contains(",").any():
            supported_formats = {"."}
        if len(supported_formats) == 1:
            choice = supported_formats.pop()
            self.resolver.set_format(option, cells.name, choice, is_unambiguous=False)
            return parses[choice]
        row = rows[0]
        remedy = " or ".join(f"to {key!r} for {values[row]}" for key, values in parses.items())
        cell = self._describe_cell(cells, row, block)
        raise AmbiguityError(f"{cell} is ambiguous. Set the `{option}` option {remedy}.", option)

    def _resolve_century(self, dates: pl.Series, cells: pl.Series, block: Block) -> pl.Series:
        """Move two-digit years that lie too far in the future to the previous century.

        The limit depends on the column name only, so a row has the same date in any file.
        """
        name, years = self._get_name(cells), dates.dt.year()
        is_birth = bool(_BIRTH_NAME.search(name))
        max_year = date.today().year + (0 if is_birth else _MAX_FUTURE_YEARS)
        if not (years > max_year).any() or (_FUTURE_NAME.search(name) and not is_birth):
            return dates
        years = years.set(cells.str.contains(r"^[^:]*\d{4}"), None)
        is_late = (years > max_year).fill_null(False)
        if not is_birth and is_late.any() and years.is_between(max_year - 1, max_year).any():
            raise ReadError(
                f"{self._describe_cell(cells, is_late.arg_true()[0], block)} may be in either"
                " century. Save years with four digits, or list the column in the `text` option."
            )
        return dates.dt.offset_by("-100y").zip_with(is_late, dates)

    def _make_invalid_cell_error(
        self, invalid: Block, cell_type: CellType, dtype: pl.DataType | None, is_first_row: bool
    ) -> ReadError:
        cells = invalid.cells.to_series()
        description = "an integer" if isinstance(dtype, IntegerType) else cell_type.value
        if unit := self.units.get(self._get_name(cells)):
            description += f" in {unit!r}"
        reason = "unlike the rest of the column" if dtype is None else "which the model requires"
        details = f" It is the first of {len(cells):,}." if len(cells) > 1 else ""
        option = {CellType.NUMBER: "decimal", CellType.DATE: "date_order"}.get(cell_type)
        if option and len(choices := self.resolver.get_candidates(option, cells.name)) == 1:
            details += f" The column was read with `{option}` as {choices[0]!r}."
        remedies = "Correct it, or list it in the `missing` option"
        if dtype is None:
            remedies += ", or list the column in the `text` option"
        if not self._source.has_header and is_first_row:
            remedies += f". If it is a column name, set the `header` option to {invalid.lines[0]}"
        cell = self._describe_cell(cells, 0, invalid)
        return ReadError(f"{cell} is not {description}, {reason}.{details} {remedies}.")

    def _describe_cell(self, cells: pl.Series, row: int, block: Block) -> str:
        location = f"{self._source.row_label.capitalize()} {block.lines[row]}"
        return f"{location}, column {self._get_name(cells)!r}: {cells[row][:_PREVIEW_LENGTH]!r}"

    def _get_name(self, column: pl.Series) -> str:
        return self._names[int(column.name)]


def _get_cell_type(dtype: pl.DataType) -> CellType | None:
    if dtype.is_numeric():
        return CellType.NUMBER
    is_string = dtype in (pl.String, pl.Categorical, pl.Enum)
    return CellType.TEXT if is_string else _CELL_TYPES_BY_DTYPE.get(type(dtype))


def _get_time_zone(dtype: pl.DataType | None) -> str | None:
    return dtype.time_zone if isinstance(dtype, pl.Datetime) else None


def _sample_rows(cells: pl.DataFrame) -> pl.DataFrame:
    step = max(1, cells.height // _SAMPLE_ROWS)
    return cells[list(range(0, cells.height, step))] if cells.width else cells


def _is_text_sample(sample: Sequence[str]) -> bool:
    distinct = {cell.strip() for cell in sample}
    has_values = any(map(parsers.is_typed_value, distinct)) or notations.may_have_notation(sample)
    return any(map(parsers.is_text, distinct)) and not has_values


def _infer_column_type(sample: pl.Series) -> CellType:
    """Return the most common non-text cell type in a sample, or TEXT if there is none."""
    type_counts = Counter(map(infer_cell_type, sample))
    del type_counts[CellType.TEXT]
    return type_counts.most_common(1)[0][0] if type_counts else CellType.TEXT


def _is_text_column(cells: pl.Series, is_invalid: pl.Series, cell_type: CellType) -> bool:
    """Return whether a column is text, given which cells are invalid as `cell_type`.

    Otherwise those cells are data errors, and reading on would turn numbers into categories.
    """
    if cell_type is CellType.BOOLEAN:
        return True
    invalid_cells, valid_cells = cells.filter(is_invalid), cells.filter(~is_invalid).drop_nulls()
    invalid_fraction = len(invalid_cells) / cells.count()
    n_invalid, n_valid = invalid_cells.n_unique(), valid_cells.n_unique()  # distinct values
    if n_invalid <= _MAX_PLACEHOLDERS and n_valid > MAX_ORDINAL_CATEGORIES:
        return False  # Measurements with placeholders such as "unknown" or "<0.1".
    if invalid_fraction > 0.5:
        return True
    if all(infer_cell_type(cell) is cell_type for cell in invalid_cells.head(_INVALID_SAMPLE_SIZE)):
        return False  # Typos, or two formats in one column.
    if cell_type is CellType.NUMBER and valid_cells.str.contains("[.,]").any():
        return False
    if n_invalid + n_valid <= MAX_ORDINAL_CATEGORIES and len(invalid_cells) > n_invalid:
        return True  # An ordinal scale, such as 1, 2, 3 and "4+".
    # Identifiers, such as 113803 and "PC 17599".
    return n_invalid > _MAX_PLACEHOLDERS and invalid_fraction > _MAX_TYPO_FRACTION
