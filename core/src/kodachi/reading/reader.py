"""Entry points: read a whole file with inferred dtypes, or in batches with given dtypes."""

import csv
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from compression import zstd
from contextlib import contextmanager, suppress
from pathlib import Path

import attrs
import polars as pl
from polars.exceptions import PanicException, PolarsError

from kodachi.errors import DataError, ReadError, capture_warnings, warn
from kodachi.reading.column_names import deduplicate_names, find_columns
from kodachi.reading.columnar_reader import open_arrow, open_parquet
from kodachi.reading.csv_reader import DECOMPRESSORS, open_csv
from kodachi.reading.diagnostics import check_categories, describe_columns
from kodachi.reading.excel_reader import open_excel
from kodachi.reading.ndjson_reader import open_ndjson
from kodachi.reading.options import ReadOptions, ValueFormats
from kodachi.reading.source import Block, Source, make_column_keys
from kodachi.reading.type_inference import AmbiguityError, ColumnTypeInferrer, RequestedDtypes
from kodachi.runtime.forking import raise_if_forked
from kodachi.text import format_count

# Names that pandas and R give to a row index after a save and load.
_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_0__|\.\.\.1")

_RAW_NAME = "{} (as in the file)"
_CONTEXT_BYTES = 12

_OPENERS: dict[str, Callable[[Path, ReadOptions], Source]] = {
    **dict.fromkeys((".parquet", ".pq"), open_parquet),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), open_arrow),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), open_ndjson),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), open_excel),
}
_ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", ".tar", ".tgz")
_CORRUPT_FILE_ERRORS = (EOFError, csv.Error, lzma.LZMAError, zlib.error, zstd.ZstdError)


@attrs.frozen
class Table:
    """The result of `read_table`.

    Args:
        frame: The typed rows.
        notes: Messages on how the file was read.
        spelling: The file's value formats: decimal mark, date order and units.
    """

    frame: pl.DataFrame
    notes: tuple[str, ...]
    spelling: ValueFormats


def read(
    path: str | os.PathLike[str],
    *,
    encoding: str = "utf-8",
    separator: str | None = None,
    quote: str | None = None,
    header: int | None = None,
    footer: int | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    missing: Iterable[str | float] | float = (),
    text: Iterable[str] = (),
    sheet: str | None = None,
) -> pl.DataFrame:
    """Read a CSV, TSV, Parquet, Arrow, JSON Lines or Excel file, detecting options left at None.

    Args:
        path: A local file. Its suffix selects the format.
        encoding: Encoding of a text file.
        separator: Field delimiter: one character, "tab", or "space" for any run of spaces.
        quote: Quote character, or "" to disable quoting.
        header: 1-based line number of the column names, or 0 if there is no header.
        footer: Number of non-blank rows to skip at the end of the file.
        decimal: Decimal mark, "." or ",".
        date_order: "dmy", "mdy" or "ymd", for dates such as 01/02/2024.
        missing: Additional strings or numbers to read as missing values.
        text: Columns to read as String, without type inference.
        sheet: Name of the worksheet to read.

    Returns:
        The data rows, with typed columns.

    Raises:
        ReadError: The file is malformed or ambiguous. The message names the option to set.

    Examples:
        >>> kd.read("examples/data/penguins.csv").shape
        (344, 8)
    """
    arguments = locals()
    return read_table(arguments.pop("path"), ReadOptions(**arguments)).frame


def read_table(path: str | os.PathLike[str], options: ReadOptions | None = None) -> Table:
    """Read `path` like `read`, and also return notes and the detected value formats."""
    options = options or ReadOptions()
    with open_source(Path(path), options) as source:
        names = deduplicate_names(source.header)
        text_indices = set(find_columns(options.text, names).values())
        keys = make_column_keys(len(names))
        dtypes = {key: pl.String() if int(key) in text_indices else None for key in keys}
        inferrer = ColumnTypeInferrer(source, names, options)
        rows = source.read_all() if source.read_all else Block.concat(source.iter_blocks())
        columns = list(inferrer.convert_block(rows, dtypes).values())

    dropped_indices = _find_droppable_columns(source, columns, text_indices, options)
    by_name = {name: columns[i] for i, name in enumerate(names) if i not in dropped_indices}
    notes = [*source.notes, *describe_columns(source.header, names, inferrer)]
    if not source.stores_dtypes:
        text_names = {names[index] for index in text_indices}
        notes += check_categories({n: by_name[n] for n in by_name if n not in text_names})
    formats = attrs.evolve(inferrer.resolver.value_formats, units=inferrer.units)
    return Table(pl.DataFrame(by_name), tuple(notes), formats)


def _find_droppable_columns(
    source: Source, columns: Sequence[pl.Series], text_indices: set[int], options: ReadOptions
) -> set[int]:
    """Return the indices of the unnamed columns that are empty or hold a row index."""
    unnamed_indices = [index for index, name in enumerate(source.header) if not name]
    null_indices = {i for i in unnamed_indices if columns[i].null_count() == len(columns[i])}
    empty_indices = null_indices - text_indices
    if not source.has_header:
        # Without a header, only an empty last column (a trailing separator) is safe to drop.
        empty_indices &= {len(columns) - 1}
    if empty_indices:
        count = format_count(len(empty_indices), "unnamed, empty column")
        source.notes.append(f"Left out {count}.")
    candidates = {i for i, name in enumerate(source.header) if _INDEX_NAME.fullmatch(name)}
    first_index = next((index for index in range(len(columns)) if index not in empty_indices), None)
    if source.has_header and first_index in unnamed_indices:
        candidates.add(first_index)
    candidates = candidates - text_indices if len(columns) > 1 else set()
    any_start = source.stores_dtypes or options.legacy_rules
    row_index_columns = {index for index in candidates if _is_row_index(columns[index], any_start)}
    if row_index_columns:
        source.notes.append("Left out the unnamed row index.")
    for index in row_index_columns:
        name = deduplicate_names(source.header)[index]
        if columns[index].dtype == pl.String or not columns[index].is_unique().all():
            warn(
                f"The unnamed column that starts with {columns[index][0]!r} was skipped as a row"
                f" index. To keep it, name it, or list {name!r} in the `text` option."
            )
    return empty_indices | row_index_columns


def _is_row_index(column: pl.Series, any_start: bool) -> bool:
    """Return whether `column` holds row names, or row numbers: not years, which start higher."""
    if column.has_nulls() or not column.dtype.is_integer():
        return column.dtype == pl.String and not column.has_nulls() and column.is_unique().all()
    max_start = len(column) if column.is_unique().all() else 1
    return any_start or column.is_empty() or (column <= max_start).any()


def read_batches(
    path: str | os.PathLike[str],
    options: ReadOptions,
    dtypes: Mapping[str, pl.DataType | type[pl.DataType]],
    keep: Sequence[str] = (),
    spelling: ValueFormats | None = None,
    on_note: Callable[[str], object] = lambda _: None,
) -> Iterator[pl.DataFrame]:
    """Yield the rows of a file in order, in one or more batches of bounded size.

    Args:
        path: A file in any format that `read` supports.
        options: The read options.
        dtypes: The columns to read, with their dtypes. An Enum is returned as String, and its
            categories are exempt from normalization and from NA tokens.
        keep: Columns to pass through unparsed. `kept_columns` extracts them from a batch.
        spelling: Value formats of the training file, used where this file is ambiguous.
        on_note: Called with each note on how the file was read, after the last batch.
    """
    options = attrs.evolve(options, expected_columns=dtypes, keep_empty_rows=True)
    with open_source(Path(path), options) as source:
        names = deduplicate_names(source.header)
        feature_keys = {name: str(index) for name, index in find_columns(dtypes, names).items()}
        kept_keys = {
            _RAW_NAME.format(name) if name in dtypes else name: str(index)
            for name, index in find_columns(keep, names).items()
        }
        requested_dtypes = {
            feature_keys[name]: dtype() if isinstance(dtype, type) else dtype
            for name, dtype in dtypes.items()
        }
        inferrer = ColumnTypeInferrer(source, names, options, spelling)
        for block in source.iter_blocks():
            try:
                typed_columns = inferrer.convert_block(block, requested_dtypes)
            except AmbiguityError as error:
                _scan_for_format(source, inferrer, requested_dtypes, error.option)
                inferrer.resolver.apply_defaults(inferrer.training_formats)
                typed_columns = inferrer.convert_block(block, requested_dtypes)
            columns = {name: typed_columns[key] for name, key in feature_keys.items()}
            columns |= {name: block.cells.get_column(key) for name, key in kept_keys.items()}
            yield pl.DataFrame(columns or None, height=len(block))
    notes = list(describe_columns(source.header, names, inferrer))
    for note in dict.fromkeys(source.notes + notes):  # `_scan_for_format` repeats some notes.
        on_note(note)


def kept_columns(batch: pl.DataFrame, keep: Sequence[str]) -> pl.DataFrame:
    """Return the unparsed `keep` columns of `batch`, including those that are also features."""
    columns = batch.to_dict()
    return pl.DataFrame({name: columns.get(_RAW_NAME.format(name), columns[name]) for name in keep})


def _scan_for_format(
    source: Source, inferrer: ColumnTypeInferrer, requested_dtypes: RequestedDtypes, option: str
) -> None:
    """Scan the file until a cell determines `option`, as reading it whole would."""
    with capture_warnings():  # The main pass emits the same warnings.
        for block in source.iter_blocks():
            with suppress(AmbiguityError):
                inferrer.convert_block(block, requested_dtypes)
            if inferrer.resolver.observed[option]:
                return


@contextmanager
def open_source(path: Path, options: ReadOptions) -> Iterator[Source]:
    """Open `path` by its suffix. Any failure to read it becomes a `ReadError` with the path."""
    raise_if_forked()
    uncompressed_path = path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path
    try:
        # Pipes are unsupported, because the first lines are read twice.
        if not path.is_file():
            raise ReadError("This is not a file." if path.exists() else "There is no such file.")
        if path.stat().st_size == 0:
            raise ReadError("The file is empty.")
        if uncompressed_path.suffix.lower() in _ARCHIVE_SUFFIXES:
            raise ReadError("This is an archive. Extract it first.")
        yield _OPENERS.get(uncompressed_path.suffix.lower(), open_csv)(path, options)
    except DataError as error:
        raise ReadError(f"{path}: {error}") from None
    except UnicodeError as error:
        raise ReadError(f"{path}: {_describe_decode_error(error, options.encoding)}") from None
    except (OSError, PanicException, PolarsError, *_CORRUPT_FILE_ERRORS) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise ReadError(f"{path}: The file cannot be read ({reason}).") from error


def _describe_decode_error(error: UnicodeError, encoding: str) -> str:
    location = ""
    if isinstance(error, UnicodeDecodeError):
        context = error.object[max(0, error.start - _CONTEXT_BYTES) : error.end + _CONTEXT_BYTES]
        location = f", near {context.decode(encoding, 'replace')!r}"
    return (
        f"The file is not {encoding} text{location}. Set the `encoding` option to its encoding,"
        " such as 'cp1252', 'cp932' or 'utf-16'."
    )
