"""Detection of total and subtotal rows: a label, and a number that sums the rows above."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from kodachi.reading.options import DECIMAL_MARKS
from kodachi.reading.source import Block
from kodachi.reading.value_parsers import parse_numbers, strip_number_symbols

TOTAL_LABEL = (
    r"(?i)\b((sub|sous|grand)[- ]?)?"
    r"(total(s|e|es)?|(zwischen|gesamt)?summe|suma?|gesamt|totaal|итого|[合小][計计])\b"
)
_SUBTOTAL_LABEL = r"(?i)^\W*((sub|sous)[- ]?total|zwischensumme|小[計计])\b"
_MAX_SUMMED_COLUMNS = 50
_MAX_EXCESS_MISMATCHES = 20
_RELATIVE_TOLERANCE = 0.005  # Totals may be rounded.


def find_total_lines(block: Block, previous: Block | None, last_total: int) -> NDArray[np.int64]:
    """Return the lines of the totals in `block`, given the data and last total line before it."""
    keys = block.cells.columns[:_MAX_SUMMED_COLUMNS]
    first_cell, second_cell = pl.coalesce(keys), pl.col(keys[:2][-1])
    has_label = first_cell.str.contains(TOTAL_LABEL) | second_cell.str.contains(TOTAL_LABEL)
    if not block.cells.select(has_label.any()).item():
        return block.lines[:0]
    rows = block if previous is None else Block.concat([previous, block])
    candidates = rows.cells.select(has_label).to_series().arg_true().to_list()
    # A subtotal with empty cells is no data row, even if its sum is out of date.
    is_sparse = pl.any_horizontal(pl.col(keys).is_null())
    is_subtotal = rows.cells.select(first_cell.str.contains(_SUBTOTAL_LABEL) & is_sparse)[:, 0]
    values = parse_amounts(rows.cells)
    sums, maxima = np.cumsum(values, axis=0) - values, np.maximum.accumulate(values)
    totals: list[int] = []
    counted_twice = np.zeros_like(values[0])
    for index, row in enumerate(candidates):
        start = totals[-1] + 1 if totals else min(row, rows.lines.searchsorted(last_total))
        subtotal, total = sums[row] - sums[start], sums[row] - counted_twice
        matches = np.isclose([subtotal, total], values[row], _RELATIVE_TOLERANCE, 0).any(axis=0)
        if previous is not None:  # Only a part of a sum over earlier blocks is known.
            matches |= (values[row] >= subtotal) & (values[row] > 2 * maxima[row - 1])
        matches = matches[values[row] != 0]
        if is_subtotal[row] or (matches.any() and (row - start != 1 or matches.all())):
            totals.append(row)
            counted_twice += values[row]
        elif index > 2 * len(totals) + _MAX_EXCESS_MISMATCHES:
            break
    if 2 * len(totals) < len(candidates):  # The label is a category, and matches are by chance.
        totals = [row for row in totals if row == len(rows) - 1]
    return np.intersect1d(rows.lines[totals], block.lines)


def parse_amounts(cells: pl.DataFrame) -> NDArray[np.float64]:
    """Parse the first columns once per decimal mark. A cell that is no finite number gives 0."""
    columns = cells[:, :_MAX_SUMMED_COLUMNS].select(pl.all().str.strip_chars())
    stripped = map(strip_number_symbols, columns)
    parses = [parse_numbers(column, mark) for column in stripped for mark in DECIMAL_MARKS]
    values = np.column_stack([column.cast(pl.Float64).to_numpy() for column in parses])
    return np.where(np.isfinite(values), values, 0)
