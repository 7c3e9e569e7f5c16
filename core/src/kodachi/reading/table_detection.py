"""Detection of the header, the data rows and the footer in a CSV file or worksheet."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np
import polars as pl

from kodachi.errors import ReadError, warn
from kodachi.reading.column_names import normalize_name
from kodachi.reading.options import ReadOptions
from kodachi.reading.source import Block
from kodachi.reading.totals import TOTAL_LABEL, find_total_lines, parse_amounts
from kodachi.reading.value_parsers import CellType, infer_cell_type, is_text, is_typed_value
from kodachi.text import format_count

HEAD_ROWS = 200  # Leading rows that `detect_layout` needs.
TAIL_ROWS = 40  # Trailing rows that `count_footer_rows` needs.

_PROFILE_ROWS = 12
_MAX_UNIT_ROWS = 3
_MAX_PROFILED_COLUMNS = 300
_YEAR = re.compile(r"(19|20)\d\d")
_UNIT = re.compile(r"[^\w?.]*|\(.*\)|\[.*\]")
_MAX_PREVIEW_CHARACTERS = 60
_SINGLE_CELL_WEIGHT = 0.49
_MAX_INT64_DIGITS = 18

_MIN_SUMMARIZED_ROWS = 5
_MIN_TOTAL_RATIO = 0.99  # Tolerates rounded totals.
_NOTE_LABEL = re.compile(r"(sources?|notes?) ?:", re.IGNORECASE)
_NOTE_PREFIX = re.compile(r"[#*(©]|```")
_TOTAL_LABEL = re.compile(TOTAL_LABEL + ":?")
_AVERAGE_LABEL = re.compile(r"(average|avg|mean|median|mittelwert|moyenne|平均):?", re.IGNORECASE)


class Row(NamedTuple):
    """The stripped cells of a row, with its first and last line number."""

    line: int
    last_line: int
    cells: list[str]

    @property
    def filled_count(self) -> int:
        """The number of non-empty cells."""
        return len(self.cells) - self.cells.count("")

    def get_cell(self, index: int) -> str:
        """Return the cell at `index`, or "" past the end of the row."""
        return self.cells[index] if index < len(self.cells) else ""

    def warn_not_data(self, row_label: str, interpretation: str, remedy: str) -> None:
        """Warn that this row, which could be data, was interpreted as something else."""
        text = ", ".join(filter(None, self.cells))[:_MAX_PREVIEW_CHARACTERS]
        location = f"{row_label.capitalize()} {self.line}"
        warn(f"{location} was interpreted as {interpretation}: {text!r}. {remedy}.")


@attrs.frozen
class Layout:
    """Where the data starts. `header` has one name, possibly blank, per column."""

    header: list[str]
    has_header: bool
    first_line: int
    notes: list[str]


class _DataProfile:
    """The width and column types of the data, sampled well below any title."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.width = find_modal_width([row.cells for row in rows])
        regular_rows = [row for row in rows if len(row.cells) == self.width]
        # The last row may be a footer, and the first rows may be a preamble.
        self.rows = regular_rows[len(regular_rows) // 2 : -1][-_PROFILE_ROWS:] or regular_rows[-1:]
        self.columns = list(zip(*(row.cells for row in self.rows), strict=True))
        self.used_column_count = sum(map(any, self.columns))
        profiled_indices = range(min(self.width, _MAX_PROFILED_COLUMNS))
        self.value_columns = [i for i in profiled_indices if _is_value_column(self.columns[i])]
        self.text_columns = sorted({*profiled_indices} - {*self.value_columns})

    def is_mostly_filled(self, row: Row) -> bool:
        return 2 * row.filled_count > self.used_column_count

    def count_text_cells(self, row: Row) -> int:
        """Count the text cells of `row` in columns that hold typed values."""
        return sum(is_text(row.get_cell(index)) for index in self.value_columns)

    def is_data(self, row: Row) -> bool:
        has_values = (is_typed_value(row.get_cell(index)) for index in self.value_columns)
        return self.is_mostly_filled(row) and any(has_values)

    def is_header(self, row: Row) -> bool:
        """Return whether `row` has text, or else years or dates, above columns of other values."""
        if self.count_text_cells(row):
            return True
        is_period_label = [
            _is_period(row.get_cell(index)) and not any(map(_is_period, self.columns[index]))
            for index in self.value_columns
            if row.get_cell(index)
        ]
        return sum(is_period_label) > (0 if self.text_columns else 1) and all(is_period_label)


def find_modal_width(rows: Sequence[Sequence[str]]) -> int:
    """Return the most common cell count. Single cells, often titles, weigh just under half."""
    widths = Counter(map(len, rows))
    weights = {width: 1 if width > 1 else _SINGLE_CELL_WEIGHT for width in widths}
    return max(widths, key=lambda width: widths[width] * weights[width], default=1)


def detect_layout(head: Sequence[Row], options: ReadOptions, row_label: str) -> Layout:
    """Detect the header and the first data row in `head`, the leading rows of a file."""
    header_line = options.header
    rows = [row for row in head if row.filled_count and row.line >= (header_line or 0)]
    if header_line and (not rows or rows[0].line != header_line):
        raise ReadError(f"The `header` option points to {row_label} {header_line}, which is empty.")
    if not rows:
        raise ReadError("The file is empty.")
    profile = _DataProfile(rows)
    if header_line is not None:
        start, has_header = 0, bool(header_line)
    elif (index := _find_named_header(rows, profile, options.expected_columns)) is not None:
        start, has_header = index, True
        _warn_ambiguous_start(rows[:start], None, profile, row_label)
    else:
        start, has_header = _find_table_start(rows, profile, row_label)
        _warn_ambiguous_start(rows[:start], rows[start] if has_header else None, profile, row_label)

    first_row = rows[start]
    notes = [f"Left out {format_count(start, row_label)} above the table."] if start else []
    if not has_header:
        notes.insert(0, "No header: the columns are named column_1, column_2 and so on.")
        return Layout([""] * profile.width, has_header, first_row.line, notes)
    notes.insert(0, f"Header on {row_label} {first_row.line}.")
    rows_below = rows[start + 1 :]
    candidates = rows_below[:-1][:_MAX_UNIT_ROWS]
    unit_rows = list(itertools.takewhile(lambda row: _is_unit_row(row, profile), candidates))
    notes += [f"Left out {row_label} {row.line}, which holds units or names." for row in unit_rows]
    header = _align_header(first_row.cells, rows_below[len(unit_rows) :], profile.width)
    return Layout(header, has_header, [first_row, *unit_rows][-1].last_line + 1, notes)


def _find_named_header(
    rows: Sequence[Row], profile: _DataProfile, names: Sequence[str]
) -> int | None:
    """Return the index of the first row that contains all of `names`, if there are any."""
    expected = set(map(normalize_name, names))
    for index, row in enumerate(rows if expected else ()):
        if profile.is_mostly_filled(row) and expected.issubset(map(normalize_name, row.cells)):
            return index
    return None


def _find_table_start(
    rows: Sequence[Row], profile: _DataProfile, row_label: str
) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    candidates = []
    paragraph = 0
    for index, row in enumerate(rows):
        paragraph += index > 0 and row.line > rows[index - 1].last_line + 1
        if _is_preamble(row, profile):
            continue
        if profile.is_header(row):
            # Prefer the most names, then the later paragraph: export metadata comes first.
            cells = row.cells[:_MAX_PROFILED_COLUMNS]
            names = {cell for cell in cells if is_text(cell) or _is_period(cell)}
            candidates.append((len(names), paragraph, -index))
        elif len(row.cells) == profile.width and profile.is_data(row):
            break
    if candidates:
        return -max(candidates)[-1], True

    start = next((i for i, row in enumerate(rows) if not _is_preamble(row, profile)), 0)
    if not profile.value_columns:
        return _find_text_table_start(rows, start, profile, row_label)
    is_under_title = start > 0 and rows[start].line == rows[start - 1].last_line + 1
    is_uncommented = is_under_title and not rows[0].get_cell(0).startswith("#")
    if is_uncommented or _has_sequential_values(rows[start], profile):
        raise _make_ambiguous_header_error(rows[start - is_under_title], row_label)
    return start, _is_default_header(rows[start], profile)


def _find_text_table_start(
    rows: Sequence[Row], start: int, profile: _DataProfile, row_label: str
) -> tuple[int, bool]:
    """In an all-text table, the first full row is the header unless its cells recur below."""
    for index in range(start, len(rows) - 1):
        row, next_row = rows[index : index + 2]
        is_adjacent = next_row.line == row.last_line + 1
        is_ragged = is_adjacent and len(row.cells) != profile.width and row.filled_count > 1
        if is_ragged or row.filled_count + (not row.get_cell(0)) >= profile.used_column_count:
            start = index
            break
        if is_adjacent and row.filled_count > 1:
            raise _make_ambiguous_header_error(row, row_label)  # Blank names, or group labels?
    first_row = rows[start]
    rows_below = [row for row in rows[start:] if row.cells != first_row.cells]
    recurring_count = sum(
        any(row.get_cell(index) == cell for row in rows_below)
        for index, cell in enumerate(first_row.cells)
        if cell
    )
    return start, 2 * recurring_count <= first_row.filled_count


def _warn_ambiguous_start(
    rows_above: Sequence[Row], header: Row | None, profile: _DataProfile, row_label: str
) -> None:
    """Warn if a skipped row or the header has typed values in the data's value columns."""
    remedy = f"Set the `header` option to the {row_label} of the names, or to 0 if there are none"
    for row in rows_above:
        if profile.is_data(row) and not _is_preamble(row, profile):
            return row.warn_not_data(row_label, "a title and skipped", remedy)
    if header is not None:
        cells = (header.get_cell(index) for index in profile.value_columns)
        values = [cell for cell in cells if is_typed_value(cell) and not _is_period(cell)]
        is_numbering = _is_arithmetic_sequence(values)
        if len(values) >= max(1, profile.count_text_cells(header)) and not is_numbering:
            header.warn_not_data(row_label, "the column names", remedy)
    return None


def _make_ambiguous_header_error(row: Row, row_label: str) -> ReadError:
    return ReadError(
        f"It is unclear whether {row_label} {row.line} holds the column names. Set the `header`"
        f" option to the {row_label} that does, or to 0 if none does."
    )


def _is_preamble(row: Row, profile: _DataProfile) -> bool:
    """Return whether `row` is a title or a comment."""
    first_cell = row.get_cell(0)
    if first_cell.startswith(("#", "```")) and len(row.cells) != profile.width:
        return True
    if first_cell.endswith(":") and row.filled_count == 2 and not row.get_cell(1).endswith(":"):
        return True
    if row.filled_count > 1 or profile.used_column_count == 1:
        return False
    is_beside_index = profile.width == len(row.cells) == 2 and not first_cell
    return not is_beside_index and is_text(max(row.cells))


def _is_unit_row(row: Row, profile: _DataProfile) -> bool:
    """Return whether a row below the header holds units or labels, and no possible data."""
    if not profile.value_columns or any(map(is_typed_value, row.cells)):
        return False
    if all(map(_UNIT.fullmatch, row.cells)):
        return True
    cells = map(row.get_cell, profile.text_columns)
    return profile.count_text_cells(row) > (0 if profile.text_columns else 1) and all(
        map(_UNIT.fullmatch, cells)
    )


def _is_default_header(row: Row, profile: _DataProfile) -> bool:
    """Return whether `row` is the 0, 1, 2 that pandas writes for unnamed columns."""
    names = row.cells[1:] if not row.get_cell(0) else row.cells
    is_range = len(names) > 1 and names == [str(index) for index in range(len(names))]
    return is_range and (names != row.cells or not all(map(_are_integers, profile.columns)))


def _has_sequential_values(row: Row, profile: _DataProfile) -> bool:
    """Return whether `row` increases in equal steps, like 400, 402, 404: header or data."""
    cells = [row.get_cell(index) for index in profile.value_columns]
    is_sequence = len(cells) > 2 and _is_arithmetic_sequence(cells)
    return is_sequence and not _is_default_header(row, profile)


def _is_arithmetic_sequence(cells: Sequence[str]) -> bool:
    numbers = map(int, filter(None, cells)) if _are_integers(cells) else ()
    steps = {high - low for low, high in itertools.pairwise(numbers)}
    return len(steps) == 1 and min(steps) > 0


def _align_header(header: list[str], data_sample: Sequence[Row], width: int) -> list[str]:
    """Match `header` to `width` if they differ only by trailing blanks or a row index."""
    labels = [row.get_cell(0) for row in data_sample]
    row_numbers = list(map(str, range(1, len(labels) + 1)))
    if len(header) == width - 1 and len(labels) > 2 and labels == row_numbers:
        return ["", *header]  # R writes no header cell for its row names.
    while len(header) > width and not header[-1]:
        header = header[:-1]
    return header


def _is_value_column(cells: Sequence[str]) -> bool:
    values = sum(map(is_typed_value, cells))
    return values == len(cells) or (values > 0 and values >= sum(map(is_text, cells)))


def _are_integers(cells: Sequence[str]) -> bool:
    return all(cell.isdecimal() and len(cell) <= _MAX_INT64_DIGITS for cell in cells if cell)


def _is_period(cell: str) -> bool:
    return bool(_YEAR.fullmatch(cell)) or infer_cell_type(cell) is CellType.DATE


def count_footer_rows(block: Block, row_label: str) -> int:
    """Count the trailing rows that are notes, totals or averages."""
    width = block.cells.width
    if len(block) < 2:
        return 0
    rows = _extract_rows(block[-(TAIL_ROWS if width <= _MAX_PROFILED_COLUMNS else _PROFILE_ROWS) :])
    profile = _DataProfile(rows[: len(rows) // 2 + 1])
    end = len(rows)
    while end > 1 and _may_be_note(rows[end - 1], profile, width):
        end -= 1
    while end < len(rows) and not _is_first_note(rows[end:], rows[:end], width):
        end += 1
    while end > 2 and _is_summary(rows[end - 1], rows[: end - 1], row_label):
        end -= 1
    if end < len(rows):
        _warn_ambiguous_footer(rows[end - 1], rows[end:], row_label)
    return len(rows) - end


def _warn_ambiguous_footer(last_row: Row, footer: Sequence[Row], row_label: str) -> None:
    """Warn unless every row of `footer`, which follows `last_row`, is clearly a note."""
    follows_blank_line = footer[0].line > last_row.last_line + 1
    for row in footer:
        text = next(filter(None, row.cells))
        is_sentence = follows_blank_line and row.filled_count == 1 and _is_prose(row)
        if not (_NOTE_LABEL.match(text) or text == "```" or is_sentence):
            remedy = f"Set the `footer` option to {len(footer)} to confirm it, or to 0 to keep it"
            return row.warn_not_data(row_label, "a footer and skipped", remedy)
    return None


def _extract_rows(block: Block) -> list[Row]:
    rows = []
    for line, padded in zip(block.lines.tolist(), block.cells.rows(), strict=True):
        cells = [cell or "" for cell in padded[: block.ragged_rows.get(line)]]
        rows.append(Row(line, line + "".join(cells).count("\n"), [cell.strip() for cell in cells]))
    return rows


def _may_be_note(row: Row, profile: _DataProfile, width: int) -> bool:
    if len(row.cells) != width or row.filled_count == 1 or row.cells[0].endswith(":"):
        return True
    return not (profile.is_data(row) if profile.value_columns else profile.is_mostly_filled(row))


def _is_first_note(rows: Sequence[Row], rows_above: Sequence[Row], width: int) -> bool:
    """Return whether `rows` start with a note, and not with truncated or mostly missing data."""
    row = rows[0]
    index, text = next((index, cell) for index, cell in enumerate(row.cells) if cell)
    column = [other_row.get_cell(index) for other_row in rows_above]
    is_value_column = any(map(is_typed_value, column)) and not any(map(is_text, column))
    mismatches_columns = len(row.cells) < width or (is_value_column and is_text(text))
    is_labeled = bool(_NOTE_LABEL.match(text)) and not any(map(_NOTE_LABEL.match, column))
    if width == 1:
        return mismatches_columns and (is_labeled or bool(_NOTE_PREFIX.match(text)))
    is_dense_above = all(other_row.filled_count > 1 for other_row in rows_above)
    follows_blank_line = is_dense_above and row.line > rows_above[-1].last_line + 1
    is_key = text.endswith(":") and not any(cell.endswith(":") for cell in column)
    if row.filled_count > 1:
        is_text_row = len(rows) > 1 and not any(map(is_typed_value, row.cells))
        is_odd = is_text_row or len(row.cells) < width
        return is_labeled or is_key or (follows_blank_line and is_odd and _is_prose(row))
    is_text_block = len(rows) > 1 and is_text(text) and mismatches_columns
    support = follows_blank_line + mismatches_columns + _is_prose(row) + is_text_block
    return is_labeled or (support >= 2 and (is_text(text) or len(rows) > 1))


def _is_prose(row: Row) -> bool:
    words = " ".join(row.cells).split()
    return len(words) > 2 or bool(_NOTE_PREFIX.match(words[0]))


def _is_summary(row: Row, rows_above: Sequence[Row], row_label: str) -> bool:
    index, label = next((index, cell) for index, cell in enumerate(row.cells) if cell)
    value_indices = [index for index, cell in enumerate(row.cells) if is_typed_value(cell)]
    labels = [other_row.get_cell(index) for other_row in rows_above]
    if _AVERAGE_LABEL.fullmatch(label):  # Among repeating labels, "Average" could be a rating.
        is_unique = len({*labels, label}) > len(labels) > _MIN_SUMMARIZED_ROWS
        return is_unique and bool(value_indices)
    is_unlabeled = index > 0 and len(value_indices) == row.filled_count
    is_labeled = _TOTAL_LABEL.fullmatch(label) and sum(map(is_text, row.cells)) == 1
    if not value_indices or not (is_unlabeled or (is_labeled and label not in labels)):
        return False
    cells = {str(i): [other.get_cell(i) for other in (*rows_above, row)] for i in value_indices}
    above, values = np.split(np.abs(parse_amounts(pl.DataFrame(cells))), [-1])
    if is_unlabeled:  # Sums, below a complete first column.
        is_complete = all(other_row.get_cell(0) for other_row in rows_above)
        are_sums = (values > _MIN_TOTAL_RATIO * above.sum(axis=0)).reshape(-1, 2).any(axis=1).all()
        return is_complete and len(rows_above) >= _MIN_SUMMARIZED_ROWS and bool(are_sums)
    # `find_total_lines` found no sum. With ordinary values, this is a name, as of a company.
    if row.filled_count >= rows_above[-1].filled_count and np.all(values <= 2 * above.max(axis=0)):
        return False
    raise ReadError(
        f"{row_label.capitalize()} {row.line} is labeled {label!r}, but is not the sum of the rows"
        " above. Set the `footer` option to the number of rows to skip at the end, or to 0."
    )


def filter_data_rows(
    blocks: Iterable[Block],
    header: Sequence[str],
    options: ReadOptions,
    notes: list[str],
    row_label: str,
) -> Iterator[Block]:
    """Drop blank rows, repeated headers, totals and the footer, and reject ragged rows."""
    pending: Block | None = None
    footer, last_total, skipped = options.footer, 0, Counter[str]()
    empty_lines = np.empty(0, np.int64)  # Rows of empty cells that are yet to be restored.

    def finish_block(block: Block, end: int) -> Block:
        nonlocal empty_lines
        restored, empty_lines = empty_lines[empty_lines <= end], empty_lines[empty_lines > end]
        skipped["blank row"] -= len(restored)
        return _check_row_widths(block, row_label).insert_null_rows(restored)

    for raw_block in blocks:
        non_blank = _drop_blank_rows(raw_block)
        block = _drop_repeated_headers(non_blank, header)
        skipped["blank row"] += len(raw_block) - len(non_blank)
        skipped["repeated header"] += len(non_blank) - len(block)
        if options.keep_empty_rows and len(non_blank) < len(raw_block):
            # A blank line is a row only in a table of one column.
            lines = raw_block.lines[~np.isin(raw_block.lines, non_blank.lines)]
            blank_lines = list(raw_block.ragged_rows) if len(header) > 1 else []
            empty_lines = np.append(empty_lines, np.setdiff1d(lines, blank_lines))
        if footer is None and len(total_lines := find_total_lines(block, pending, last_total)):
            block = block[np.flatnonzero(~np.isin(block.lines, total_lines))]
            skipped["total row"] += len(total_lines)
            last_total = total_lines[-1]
        # Buffer each block until it is known not to overlap the footer.
        if pending is not None and len(block) < max(TAIL_ROWS, footer or 0):
            block = Block.concat([pending, block])
        elif pending is not None:
            yield finish_block(pending, block.lines[0])
        pending = block
    assert pending is not None
    footer = min(len(pending), count_footer_rows(pending, row_label) if footer is None else footer)
    data = pending[:-footer] if footer else pending
    last_line = data.lines[-1] if len(data) else 0
    # Several empty rows at the end are left over from a spreadsheet, and shift no other row.
    is_last = len(header) > 1 and not footer and last_total <= last_line
    if is_last and np.count_nonzero(empty_lines > last_line) == 1:
        last_line = empty_lines[-1]
    data = finish_block(data, last_line)
    notes += [f"Left out {format_count(count, kind)}." for kind, count in skipped.items() if count]
    if footer:
        start = f"{row_label} {pending.lines[-footer]}"
        notes.append(f"Left out a footer of {format_count(footer, 'row')}, from {start}.")
    yield data


def _drop_blank_rows(block: Block) -> Block:
    # Only a cell that is empty or starts with white space sorts before "!".
    candidate_rows = (block.cells.to_series() < "!").fill_null(True).arg_true()
    return _drop_matching_rows(block, [""] * block.cells.width, candidate_rows)


def _drop_repeated_headers(block: Block, header: Sequence[str]) -> Block:
    """Drop the header rows of concatenated files. With one column, a match may be data."""
    text_indices = (index for index, name in enumerate(header) if is_text(name))
    if len(header) == 1 or (index := next(text_indices, None)) is None:
        return block
    candidate_rows = (block.cells.to_series(index) == header[index]).arg_true()
    return _drop_matching_rows(block, header, candidate_rows)


def _drop_matching_rows(block: Block, cells: Sequence[str], candidate_rows: pl.Series) -> Block:
    """Drop those of `candidate_rows` whose stripped cells equal `cells`."""
    for column, cell in zip(block.cells, cells, strict=True):
        if candidate_rows.is_empty():
            return block
        stripped = column.gather(candidate_rows).str.strip_chars().fill_null("")
        candidate_rows = candidate_rows.filter(stripped == cell)
    return block[np.delete(np.arange(len(block)), candidate_rows.to_numpy())]


def _check_row_widths(block: Block, row_label: str) -> Block:
    ragged_lines = block.lines[np.isin(block.lines, list(block.ragged_rows))]
    if not len(ragged_lines):
        return block
    cell_count, width = block.ragged_rows[ragged_lines[0]], block.cells.width
    remedy = (
        "Quote any cell that contains the separator"
        if cell_count > width
        else "Complete it, or count it in the `footer` option if it ends the file"
    )
    raise ReadError(
        f"{row_label.capitalize()} {ragged_lines[0]} has {format_count(cell_count, 'cell')}, but"
        f" the table has {format_count(width, 'column')}. {remedy}. If the layout was misdetected,"
        " set the `separator` or `header` option."
    )
