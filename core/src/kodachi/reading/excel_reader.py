"""Excel and OpenDocument worksheet reader."""

import re
import zipfile
from datetime import date, datetime
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import polars as pl
lazy import python_calamine as calamine

from kodachi.errors import ReadError, format_names, format_unknown_name
from kodachi.reading.options import ReadOptions
from kodachi.reading.source import Block, Source
from kodachi.reading.table_detection import HEAD_ROWS, Row, detect_layout, filter_data_rows
from kodachi.reading.value_parsers import TEXT_NA_TOKENS

_FORMULA = re.compile(rb'<c r="([A-Z]+(\d+))"([^>]*)><f\b[^>]*(?:/>|>[^<]*</f>)(?:<v>([^<]*))?')
_MAX_EXACT_FLOAT_INTEGER = 2**53


def open_excel(path: Path, options: ReadOptions) -> Source:
    """Open a worksheet: detect the table in its cells as strings, then restore their types."""
    has_merges = path.suffix.lower() != ".ods" and not options.legacy_rules
    try:
        with calamine.load_workbook(path) as workbook:
            sheet = _select_sheet(workbook, options.sheet, has_merges)
    except calamine.CalamineError as error:
        raise ReadError(f"This is not a readable workbook ({error}). Save it again.") from error
    grid = sheet.to_python(skip_empty_area=False, empty_as_none=True)
    columns = list(map(list, zip(*grid, strict=True)))
    used_columns = columns[-sheet.width :]
    strings = pl.DataFrame([pl.Series(map(_format_cell, c), dtype=pl.String) for c in used_columns])
    rows = strings.head((options.header or 0) + HEAD_ROWS).fill_null("").iter_rows()
    head = [Row(line, line, list(map(str.strip, row))) for line, row in enumerate(rows, start=1)]
    layout = detect_layout(head, options, "row")
    notes = [f"Sheet {sheet.name!r} of a workbook.", *layout.notes]
    body = Block.from_frame(strings)[layout.first_line - 1 :]
    (block,) = filter_data_rows([body], layout.header, options, notes, "row")
    if len(block) and not options.legacy_rules:
        _check_formulas(path, sheet.name, range(block.lines[0], block.lines[-1] + 1))
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
        if layout.first_line <= top + 1 <= len(grid) and left < len(columns):
            columns[left][top : bottom + 1] = [columns[left][top]] * (bottom + 1 - top)
    indices = (block.lines - 1).tolist()
    typed = [_build_column([column[i] for i in indices]) for column in used_columns]
    block = Block(Block.from_frame(pl.DataFrame(typed)).cells, block.lines)
    return Source(layout.header, lambda: iter([block]), notes, layout.has_header, row_label="row")


def _select_sheet(
    workbook: calamine.CalamineWorkbook, name: str | None, merges: bool
) -> calamine.CalamineSheet:
    """Return sheet `name`, or else the only visible sheet with a table."""
    if name is not None and name not in workbook.sheet_names:
        raise ReadError(format_unknown_name("sheet", name, workbook.sheet_names))
    visible = calamine.SheetVisibleEnum.Visible
    names = [name] if name else [s.name for s in workbook.sheets_metadata if s.visible == visible]
    sheets = [workbook.get_sheet_by_name(title, load_merged_cells=merges) for title in names]
    tables = [sheet for sheet in sheets if min(sheet.height, sheet.width) > 1]
    if not (tables := tables or [sheet for sheet in sheets if sheet.width]):
        raise ReadError("The file is empty.")
    if len(tables) > 1:
        titles = format_names(sheet.name for sheet in tables)
        raise ReadError(f"Several sheets hold a table. Set the `sheet` option to one of {titles}.")
    return tables[0]


def _format_cell(value: object) -> str | None:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, bool):
        return str(value).lower()
    return None if value in (None, "") else str(value)


def _build_column(values: list[Any]) -> pl.Series:
    """Return `values` typed if they have one type, or else as strings for type inference."""
    present = [None if value in TEXT_NA_TOKENS else value for value in values]
    types = set(map(type, present)) - {type(None)}
    if types and types <= {int, float}:
        column = pl.Series(present, dtype=pl.Float64)
        is_integer = (column == column.round()) & (column.abs() <= _MAX_EXACT_FLOAT_INTEGER)
        return column.cast(pl.Int64) if is_integer.all() else column
    if (len(types) == 1 and str not in types) or types == {date, datetime}:
        return pl.Series(present, dtype=pl.Datetime("us") if datetime in types else None)
    return pl.Series(map(_format_cell, values), dtype=pl.String)


def _check_formulas(path: Path, sheet: str, rows: range) -> None:
    """Reject xlsx formulas that were never computed, which calamine reports as empty cells."""
    if path.suffix.lower() not in (".xlsx", ".xlsm") or not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        workbook_xml = archive.read("xl/workbook.xml")
        nodes = ElementTree.fromstring(workbook_xml).iterfind(".//{*}sheet")
        attributes = next(node.attrib for node in nodes if node.get("name") == sheet)
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        link_id = next(value for key, value in attributes.items() if key.endswith("}id"))
        target = next(node.attrib["Target"] for node in links if node.get("Id") == link_id)
        sheet_xml = archive.read("xl/" + target.removeprefix("/").removeprefix("xl/"))
    formulas = _FORMULA.findall(sheet_xml) if b"</f>" in sheet_xml else []
    # XlsxWriter stores 0 for every formula, and requests a recalculation.
    are_placeholders = b"fullCalcOnLoad" in workbook_xml and {f[-1] for f in formulas} == {b"0"}
    for cell, row, cell_type, value in formulas:
        if int(row) in rows and (are_placeholders or not (value or b't="str"' in cell_type)):
            raise ReadError(
                f"Cell {cell.decode()} has a formula with no saved value. Open the workbook in a"
                " spreadsheet program, recalculate it and save it."
            )
