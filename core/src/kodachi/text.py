"""Formats values and tables as plain text."""

import io
import math
import re
from collections.abc import Iterable

lazy import polars as pl
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ufffe\uffff]"
)
_UNWRAPPED_WIDTH = 100_000


def escape_control_characters(text: str) -> str:
    r"""Return `text` with control characters escaped, so that no terminal interprets them.

    Args:
        text: Any text, such as a column name from a file.

    Examples:
        >>> from kodachi.text import escape_control_characters
        >>> print(escape_control_characters("a\x1b[2Jb"))
        a\x1b[2Jb
    """
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_cell(value: object) -> str:
    """Return a table cell's text. A float gets four decimals: fewer if large, more if small.

    Args:
        value: The cell's value. None is blank, and NaN is "undefined".

    Examples:
        >>> from kodachi.text import format_cell
        >>> format_cell(0.123456), format_cell(12345.6)
        ('0.1235', '12,346')
    """
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return "undefined"
    magnitude = abs(value)
    if magnitude >= 1e15 or 0 < magnitude < 1e-3:
        return f"{value:.3g}"
    return f"{value:,.{4 if magnitude < 10 else 2 if magnitude < 1000 else 0}f}"


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun, pluralized.

    Args:
        count: The number of items.
        noun: A singular noun whose plural adds "s".

    Examples:
        >>> from kodachi.text import format_count
        >>> format_count(1, "row"), format_count(1200, "row")
        ('1 row', '1,200 rows')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def get_non_null_columns(table: pl.DataFrame) -> list[pl.Series]:
    """Return the columns that have at least one value.

    Args:
        table: Any frame.

    Examples:
        >>> from kodachi.text import get_non_null_columns
        >>> len(get_non_null_columns(pl.DataFrame({"a": [1], "b": [None]})))
        1
    """
    return [column for column in table if column.null_count() < len(column)]


def format_table(table: pl.DataFrame, max_width: int | None = None) -> str:
    """Return the non-null columns as aligned text, with control characters escaped.

    Args:
        table: Any frame.
        max_width: The line width at which text columns wrap. None never wraps.

    Examples:
        >>> from kodachi.text import format_table
        >>> print(format_table(pl.DataFrame({"model": ["tree"], "loss": [0.25]})))
        model    loss
        tree   0.2500
    """
    columns = get_non_null_columns(table)
    grid = Table(box=None, pad_edge=False, header_style=None)
    for column in columns:
        header = Text(escape_control_characters(column.name))
        if column.dtype.is_numeric():
            grid.add_column(header, justify="right", no_wrap=True)
        else:
            grid.add_column(header, overflow="fold")
    for row in zip(*columns, strict=True):
        grid.add_row(*(Text(escape_control_characters(format_cell(cell))) for cell in row))
    output = io.StringIO()
    width = max_width or _UNWRAPPED_WIDTH
    Console(file=output, width=width, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def format_summary(heading: str, table: pl.DataFrame, notes: Iterable[object]) -> str:
    """Return a table between a heading and a list of notes.

    Args:
        heading: The first line.
        table: Any frame.
        notes: Objects to list below the table, one on each line.

    Examples:
        >>> from kodachi.text import format_summary
        >>> print(format_summary("Scores", pl.DataFrame({"rmse": [1.5]}), ["5 folds"]))
        Scores
          rmse
        1.5000
        - 5 folds
    """
    note_lines = (f"- {escape_control_characters(str(note))}" for note in notes)
    return "\n".join([escape_control_characters(heading), format_table(table), *note_lines])
