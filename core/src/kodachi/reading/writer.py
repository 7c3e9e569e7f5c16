"""Batch writers for each output format, with protection against formula injection."""

import errno
import io
import itertools
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import IO, Any

import polars as pl
lazy import xlsxwriter

from kodachi.errors import DataError, LimitError, SettingError, format_names, warn
from kodachi.runtime.files import write_atomically
from kodachi.text import escape_control_characters, format_count

type Batches = Iterable[pl.DataFrame]

_FORMULA_START = r"^\s*[-=+@\uff0d\uff1d\uff0b\uff20]|^[\t\r]"
_SIGNED_NUMBER = r"^ *[-+][0-9.,]*([eE][-+]?[0-9]+)?%? *$"

_MAX_SHEET_ROWS = 2**20
_MAX_SHEET_COLUMNS = 2**14
_MAX_CELL_CHARACTERS = 2**15 - 1
_MAX_SHEET_DIGITS = 15
_CELL_FORMATS = {
    pl.Date: "yyyy-mm-dd",
    pl.Datetime: "yyyy-mm-dd hh:mm:ss",
    pl.Time: "hh:mm:ss",
    pl.Duration: "[h]:mm:ss",
}


def write_batches(batches: Batches, path: str | os.PathLike[str] | None = None) -> int:
    """Write `batches` to `path` atomically, and return the number of rows.

    Args:
        batches: One or more frames of one schema.
        path: Output file, whose suffix selects the format. None writes CSV to standard output.
    """
    row_counts = []

    def count_batches() -> Iterator[pl.DataFrame]:
        for batch in batches:
            row_counts.append(batch.height)
            yield batch
        if not row_counts:
            raise DataError("`batches` is empty. Pass at least one frame.")

    if path is None:
        sys.stdout.flush()
        _write_csv(count_batches(), sys.stdout.buffer, is_terminal=sys.stdout.isatty())
        sys.stdout.buffer.flush()
        return sum(row_counts)
    write_file = _WRITERS.get(Path(path).suffix.lower())
    if write_file is None:
        raise SettingError(f"{path}: The file suffix must be one of {format_names(_WRITERS)}.")
    if not Path(path).parent.is_dir():
        raise SettingError(f"{path}: The parent directory does not exist. Create it first.")
    try:
        with write_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            write_file(count_batches(), file)
    except Exception as error:
        # Polars and XlsxWriter wrap the operating system's error in their own types.
        if re.search(rf"(os error|Errno) {errno.ENOSPC}\b", str(error)):
            raise OSError(errno.ENOSPC, "The disk is full", str(path)) from error
        raise
    return sum(row_counts)


def _write_csv(
    batches: Batches, file: IO[bytes], separator: str = ",", is_terminal: bool = False
) -> None:
    escaped_count = 0
    for index, batch in enumerate(batches):
        # Write the header as a data row, since escaping may make two names equal.
        for frame in [batch] if index else [pl.DataFrame([batch.columns], orient="row"), batch]:
            columns = []
            for column in map(_prepare_csv_column, _iter_scalar_columns(frame)):
                if column.dtype == pl.String:
                    column, count = _escape_cells(column, is_terminal)
                    escaped_count += count
                columns.append(column)
            content = pl.DataFrame(columns).write_csv(include_header=False, separator=separator)
            file.write(content.encode())
    if escaped_count:
        warn(
            f"Put an apostrophe before {format_count(escaped_count, 'cell')} that a spreadsheet"
            " would run as a formula. Write Parquet to keep every cell unchanged."
        )


def _write_ndjson(batches: Batches, file: IO[bytes]) -> None:
    file.writelines(batch.write_ndjson().encode() for batch in batches)


def _iter_scalar_columns(batch: pl.DataFrame) -> Iterator[pl.Series]:
    for index, column in enumerate(batch):
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
            raise DataError(
                f"Column {column.name!r} holds {column.dtype.base_type()} values, which do not"
                " fit in a cell. Write Parquet instead."
            )
        yield column.alias(str(index))


def _prepare_csv_column(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Duration:
        column = column.dt.to_string()
    return column.cast(pl.String) if column.dtype in (pl.Categorical, pl.Enum) else column


def _escape_cells(strings: pl.Series, is_terminal: bool) -> tuple[pl.Series, int]:
    """Escape formulas with an apostrophe, and count them. For a terminal, escape control codes."""
    if is_terminal:
        strings = strings.map_elements(escape_control_characters, pl.String)
    is_formula = strings.str.contains(_FORMULA_START)
    if not is_formula.any():
        return strings, 0
    is_formula &= ~strings.str.contains(_SIGNED_NUMBER)
    return ("'" + strings).zip_with(is_formula, strings).alias(strings.name), int(is_formula.sum())


def _write_columnar(
    batches: Batches, file: IO[bytes], sink: Callable[[pl.LazyFrame, IO[bytes]], object]
) -> None:
    """Spool the batches to disk next to `file`, since Polars cannot append to these formats."""
    with tempfile.TemporaryDirectory(prefix=".parts-", dir=Path(file.name).parent) as directory:
        part_paths = []
        for index, batch in enumerate(batches):
            part_paths.append(Path(directory, f"{index}.parquet").absolute())
            batch.write_parquet(part_paths[-1], compression="lz4", statistics=False)
        sink(pl.scan_parquet(part_paths, glob=False), file)


def _write_workbook(batches: Batches, file: IO[bytes]) -> None:
    content = io.BytesIO()  # XlsxWriter would leave its archive open after a failed write.
    with (
        tempfile.TemporaryDirectory() as tmp,
        closing(xlsxwriter.Workbook(content, {"constant_memory": True, "tmpdir": tmp})) as workbook,
    ):
        sheet = workbook.add_worksheet()
        styles = {k: workbook.add_format({"num_format": v}) for k, v in _CELL_FORMATS.items()}
        row_index = 0
        for batch in batches:
            rows = pl.DataFrame(_iter_scalar_columns(batch))
            # Worksheets have no time zones, so these become strings with an offset.
            rows = rows.with_columns(pl.selectors.datetime(time_zone="*").dt.to_string())
            if max(row_index, 1) + rows.height > _MAX_SHEET_ROWS or rows.width > _MAX_SHEET_COLUMNS:
                raise LimitError(
                    f"A sheet holds at most {_MAX_SHEET_ROWS - 1:,} rows and"
                    f" {_MAX_SHEET_COLUMNS:,} columns. Write CSV or Parquet instead."
                )
            column_styles = [styles.get(dtype.base_type()) for dtype in rows.dtypes]
            for values in itertools.chain([] if row_index else [batch.columns], rows.iter_rows()):
                for index, value in enumerate(values):
                    _write_cell(sheet, row_index, index, value, column_styles[index])
                row_index += 1
    file.write(content.getbuffer())


def _write_cell(sheet: Any, row: int, column: int, value: object, style: object) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        value = None if math.isnan(value) else str(value)
    elif isinstance(value, int | Decimal):
        is_exact = Decimal(f"{float(value):.{_MAX_SHEET_DIGITS}g}") == value
        value = value if is_exact and abs(value) < 10**_MAX_SHEET_DIGITS else f"{Decimal(value):f}"
    if not isinstance(value, str):
        sheet.write(row, column, value, style)
    elif (length := len(value.encode("utf-16-le")) // 2) > _MAX_CELL_CHARACTERS:
        raise LimitError(
            f"Row {row + 1} has a string of {length:,} UTF-16 characters, and a cell holds"
            f" {_MAX_CELL_CHARACTERS:,} at most. Write CSV or Parquet instead."
        )
    elif value.startswith("<r>"):
        # XlsxWriter copies such a string as raw XML, but escapes rich string fragments.
        sheet.write_rich_string(row, column, value[0], value[1], value[2:])
    else:
        sheet.write_string(row, column, value)


_write_arrow = partial(_write_columnar, sink=pl.LazyFrame.sink_ipc)
_WRITERS: dict[str, Callable[[Batches, IO[bytes]], None]] = {
    ".csv": _write_csv,
    ".tsv": partial(_write_csv, separator="\t"),
    ".parquet": partial(_write_columnar, sink=pl.LazyFrame.sink_parquet),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), _write_arrow),
    **dict.fromkeys((".jsonl", ".ndjson"), _write_ndjson),
    ".xlsx": _write_workbook,
}
