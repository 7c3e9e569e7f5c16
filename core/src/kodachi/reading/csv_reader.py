"""CSV reader: line blocks, dialect detection and parsing into String columns.

Polars parses regular blocks. It pads short rows and mishandles stray quotes, so a block that may
have either falls back to the slower `csv` module, which reports the line and width of each row.
"""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO

import attrs
import numpy as np
import polars as pl

from kodachi.errors import LimitError, ReadError
from kodachi.limits import MAX_COMPRESSION_RATIO, MAX_LINE_BYTES, MAX_OVERCOMPRESSED_BYTES
from kodachi.reading.options import ReadOptions
from kodachi.reading.source import Block, Source, make_column_keys
from kodachi.reading.table_detection import (
    HEAD_ROWS,
    Row,
    detect_layout,
    filter_data_rows,
    find_modal_width,
)
from kodachi.reading.value_parsers import is_normalized_utf8, is_typed_value

BLOCK_BYTES = 8 * 2**20
_CPU_CACHE_BYTES = 2**17
_READ_AHEAD_BYTES = 2**18  # Upper bound on the input that a decompressor buffers.

DECOMPRESSORS: dict[str, Callable[[BinaryIO], BufferedIOBase]] = {
    ".gz": gzip.open,
    ".bz2": bz2.BZ2File,
    ".xz": lzma.LZMAFile,
    ".zst": zstd.ZstdFile,
}

_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_EXCEL_HINT = re.compile(r'"?sep=([^\w"])"?\s*', re.ASCII)
_SINGLE_QUOTED = re.compile(r"""^(?:[^"]*?[,;\t|] ?)??'[^']*'(?:[,;\t|]|\s*$)""")
_SCORED_COLUMNS = 50
_SCORED_ROWS = 10
_MIN_VALUE_FRACTION_FOR_SPACES = 0.25

_HEAD_BYTES = 2**17
_MIN_HEAD_LINES = 10
_MAX_LINES_PER_CELL = 1_000


def iter_line_blocks(
    path: Path, encoding: str, quote: str, block_bytes: int | None = None
) -> Generator[bytes]:
    """Yield the file as UTF-8 blocks of about `block_bytes`, each ending with a newline.

    UTF-8 input is not validated here, since the parser of each block decodes it anyway.
    """
    chunks = _iter_chunks(path, block_bytes or BLOCK_BYTES)
    if codecs.lookup(encoding).name != "utf-8":
        chunks = map(str.encode, codecs.iterdecode(chunks, encoding))
    partial_line = bytearray()
    for index, chunk in enumerate(chunks):
        data = chunk if index else chunk.removeprefix(codecs.BOM_UTF8)
        # A final \r may be the first half of \r\n, so no block ends there.
        end = 1 + (data.rfind(b"\n") if b"\n" in data else data.rfind(b"\r", 0, -1))
        if len(partial_line) + (data.find(b"\n") if end else len(data)) > MAX_LINE_BYTES:
            raise LimitError(f"{path}: A line exceeds the limit of {MAX_LINE_BYTES:,} bytes.")
        if end:
            yield _standardize_block(b"".join([partial_line, memoryview(data)[:end]]), quote)
            partial_line.clear()
        partial_line += data[end:]
    if partial_line:
        yield _standardize_block(bytes(partial_line) + b"\n", quote)


def _iter_chunks(path: Path, size: int) -> Iterator[bytes]:
    """Yield decompressed chunks, withholding them while the compression ratio is implausible."""
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    with path.open("rb") as raw, decompress(raw) if decompress else raw as file:
        withheld: list[bytes] = []
        while chunk := file.read(size):
            withheld.append(chunk)
            max_bytes = MAX_COMPRESSION_RATIO * (raw.tell() - _READ_AHEAD_BYTES)
            if not decompress or file.tell() <= max_bytes:
                yield from withheld
                withheld.clear()
            elif len(withheld) * size > MAX_OVERCOMPRESSED_BYTES:
                raise LimitError(
                    f"{path}: The file expands by more than the limit of {MAX_COMPRESSION_RATIO}"
                    " times. If that is expected, decompress it first."
                )
        yield from withheld


def prefetch_blocks(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield `blocks`, reading each on a background thread while the previous one is parsed."""
    with ThreadPoolExecutor(1) as executor:
        next_block = executor.submit(next, blocks, b"")
        while block := next_block.result():
            next_block = executor.submit(next, blocks, b"")
            yield block


def count_character(block: bytes, character: str) -> int:
    """Count the occurrences of an ASCII character. Several times faster than `bytes.count`."""
    if not character or character.encode() not in block:
        return 0
    chunks = np.array_split(np.frombuffer(block, np.uint8), 1 + len(block) // _CPU_CACHE_BYTES)
    return sum(int(np.count_nonzero(chunk == ord(character))) for chunk in chunks)


def _standardize_block(block: bytes, quote: str) -> bytes:
    """Convert what no parser accepts: CR as a line end, and backslash-escaped quotes."""
    mark = quote.encode()
    has_escapes = mark and b"\\" in block and b"\\" + mark in block
    if not has_escapes and not (b"\r" in block and re.search(rb"\r(?!\n)", block)):
        return block
    if not mark or mark not in block:
        return re.sub(rb"\r\r?\n|\r", b"\n", block)

    def convert_token(match: re.Match[bytes]) -> bytes:
        return match[1] or (match[2] or b"\n").replace(b"\\" + mark, mark + mark)

    # A cell that is valid with doubled quotes stays as it is, including its line ends.
    cell = r"(?<![^,;|\s])(Q(?:[^Q{}]++|{})*+Q)(?= *[,;|\t\r\n])"
    tokens = "|".join([cell.format("", "QQ"), cell.format(r"\\", r"\\."), r"\r\r?\n|\r"])
    return re.sub(tokens.replace("Q", re.escape(quote)).encode(), convert_token, block)


@attrs.frozen
class Dialect:
    """The field delimiter and quote character of a CSV file."""

    separator: str
    quote: str

    def parse_rows(
        self, lines: Iterable[str], first_line: int = 1, strict: bool = False
    ) -> Iterator[Row]:
        """Parse rows, ignoring spaces around quotes. If `strict`, bad quotes raise `csv.Error`."""
        if self.separator == " ":
            lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
        elif self.quote:
            quote, separator = re.escape(self.quote), re.escape(self.separator)
            quote_end = f"(?<={quote})(?<![^{separator}]{quote}{quote})"
            padding = re.compile(f"{quote_end} +(?={separator}|\r?$)")
            lines = (padding.sub("", line) if self.quote + " " in line else line for line in lines)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )
        line = first_line
        for cells in reader:
            yield Row(line, first_line + reader.line_num - 1, cells)
            line = first_line + reader.line_num


def detect_dialect(lines: Sequence[str], options: ReadOptions) -> Dialect:
    """Return the dialect that parses `lines` into the most regular table."""
    hint = _EXCEL_HINT.fullmatch(lines[0]) if lines else None
    separator = options.separator or (hint and hint[1])
    lines = lines[max(0, (options.header or 0) - 1) :]
    quotes = ['"' if options.quote is None else options.quote]
    quoted_count = sum(bool(_SINGLE_QUOTED.search(line)) for line in lines)
    if options.quote is None and quoted_count:
        # The first wins a tie. A few cells in apostrophes may just be quotations.
        quotes = ["'", '"'] if 2 * quoted_count >= len(lines) else ['"', "'"]
    dialects = [Dialect(separator or _detect_separator(lines, quote), quote) for quote in quotes]
    return max(dialects, key=lambda dialect: len(quotes) > 1 and _score_dialect(dialect, lines)[0])


def _detect_separator(lines: Sequence[str], quote: str) -> str:
    non_blank_lines = [line.strip() for line in lines if line.strip()]
    has_single_name = len(non_blank_lines) > 1 and not re.search("[,;\t|]", non_blank_lines[0])
    if has_single_name and all(map(_is_single_value, non_blank_lines[1:])):
        return ";" if any("," in line for line in non_blank_lines) else ","

    candidates = (mark for mark in _SEPARATOR_NAMES if any(mark in line for line in lines))
    scores = {mark: _score_dialect(Dialect(mark, quote), lines) for mark in candidates}
    best = max(scores, key=scores.__getitem__, default=",")
    if best in scores and scores[best][0] > 0:
        return best
    # Free text has spaces too, so they delimit only a fully regular table with typed values.
    regularity, value_fraction, _ = _score_dialect(Dialect(" ", quote), lines)
    return " " if regularity == 1 and value_fraction > _MIN_VALUE_FRACTION_FOR_SPACES else ","


def _is_single_value(line: str) -> bool:
    """Return whether `line` is one value, as in a single column with decimal commas."""
    return is_typed_value(line) and not re.search(r"\s|\..*,.*\.|,.*,|\.\d{0,2},", line)


def _score_dialect(dialect: Dialect, lines: Sequence[str]) -> tuple[float, float, int]:
    """Return the fraction of rows of modal width, their fraction of values, and that width."""
    try:
        rows = [row.cells for row in dialect.parse_rows(lines) if any(map(str.strip, row.cells))]
    except csv.Error:  # A carriage return that is quoted only in another dialect.
        rows = []
    width = find_modal_width(rows)
    if len(make_column_keys(width)) == 1:  # Also enforces the column limit early.
        return 0, 0, 1
    regular = [cells for cells in rows if len(cells) == width]
    sample = [cell.strip() for cells in regular[-_SCORED_ROWS:] for cell in cells[:_SCORED_COLUMNS]]
    return len(regular) / len(rows), sum(map(is_typed_value, sample)) / len(sample), width


def open_csv(path: Path, options: ReadOptions) -> Source:
    """Open a CSV file, detecting its dialect and layout from the first lines."""
    lines = _read_head_lines(path, options)
    dialect = detect_dialect(lines, options)
    raw_rows = dialect.parse_rows(lines)
    head = [row._replace(cells=[cell.strip() for cell in row.cells]) for row in raw_rows]
    layout = detect_layout(head, options, "line")
    name = (_SEPARATOR_NAMES | {" ": "spaces"}).get(dialect.separator, repr(dialect.separator))
    notes = [f"Text, separated by {name}.", *layout.notes]
    parser = _BlockParser(dialect, len(layout.header), "".join(lines))

    def iter_blocks() -> Iterator[Block]:
        text_blocks = prefetch_blocks(iter_line_blocks(path, options.encoding, dialect.quote))
        rows = parser.parse_blocks(text_blocks, layout.first_line)
        return filter_data_rows(rows, layout.header, options, notes, "line")

    return Source(layout.header, iter_blocks, notes, layout.has_header, separator=dialect.separator)


def _read_head_lines(path: Path, options: ReadOptions) -> list[str]:
    skipped_lines = options.header or 0
    lines: list[str] = []
    quote = '"' if options.quote is None else options.quote
    with closing(iter_line_blocks(path, options.encoding, quote, _HEAD_BYTES)) as blocks:
        for block in blocks:
            lines += io.StringIO(block.decode())
            head = lines[skipped_lines:]
            if len(head) >= HEAD_ROWS or sum(map(bool, map(str.strip, head))) >= _MIN_HEAD_LINES:
                break
    if lines and 4 * lines[0].count("\0") > len(lines[0]):
        raise ReadError("This is not UTF-8 text. If it is UTF-16, set the `encoding` option.")
    return lines[: skipped_lines + HEAD_ROWS]


class _BlockParser:
    """Parses blocks of lines into blocks of `width` String columns."""

    def __init__(self, dialect: Dialect, width: int, head: str) -> None:
        self._dialect = dialect
        self._keys = make_column_keys(width)
        separator, quote = re.escape(dialect.separator), re.escape(dialect.quote)
        self._has_padded_quotes = bool(
            quote and re.search(f"(?m)(^|{separator}) +{quote}[^{quote}]", head)
        )

    def parse_blocks(self, blocks: Iterator[bytes], first_line: int) -> Iterator[Block]:
        """Yield the rows from `first_line` on."""
        line, partial_row = 1, b""
        rows = None
        for block in blocks:
            data = partial_row + block
            if line < first_line:
                *skipped, data = data.split(b"\n", first_line - line)
                line += len(skipped)
            if not data:
                continue
            end, is_balanced = self._find_last_row_end(data)
            complete_rows, partial_row = data[:end], data[end:]
            line_count = count_character(complete_rows, "\n")
            rows = self._parse_with_polars(complete_rows, line, line_count) if is_balanced else None
            if rows is None:
                rows, line_count = self._parse_with_csv_module(data, line)
                partial_row = data.split(b"\n", line_count)[-1]
            yield rows
            line += line_count
        if partial_row or rows is None:
            rows, line_count = self._parse_with_csv_module(partial_row, line)
            if line_count < partial_row.count(b"\n"):
                raise _make_unclosed_quote_error(line + line_count)
            yield rows

    def _find_last_row_end(self, data: bytes) -> tuple[int, bool]:
        """Return the offset after the last unquoted newline, and whether there is one."""
        end, quote_count = len(data), count_character(data, self._dialect.quote)
        for _ in range(_MAX_LINES_PER_CELL):
            if quote_count % 2 == 0:
                return end, end > 0
            start = data.rfind(b"\n", 0, end - 1) + 1
            quote_count -= data.count(self._dialect.quote.encode(), start, end)
            end = start
        return end, False

    def _parse_with_polars(self, data: bytes, line: int, line_count: int) -> Block | None:
        """Parse on the fast path. Return None unless every row is blank or complete."""
        separator, quote = self._dialect.separator, self._dialect.quote
        if separator == " " or (self._has_padded_quotes and quote.encode() in data):
            return None
        try:
            schema = dict.fromkeys(self._keys, pl.String)
            frame = pl.read_csv(
                data, has_header=False, separator=separator, quote_char=quote or None, schema=schema
            )
        except pl.exceptions.PolarsError, OSError:  # Polars takes the prefix "x^" for zlib.
            return None
        block = Block(frame, line + np.arange(frame.height), {}, is_normalized_utf8(data))
        is_regular = frame.height == line_count and not frame[self._keys[-1]].has_nulls()
        return block if is_regular else self._verify_rows(block, data, line)

    def _verify_rows(self, block: Block, data: bytes, line: int) -> Block | None:
        """Return `block` with its line numbers and blank lines, or None if a row is too short."""
        characters = np.frombuffer(data, np.uint8)
        is_separator = characters == ord(self._dialect.separator)
        ends = np.flatnonzero(characters == ord("\n"))
        last_lines = np.arange(len(ends))
        if self._dialect.quote and self._dialect.quote.encode() in data:
            is_quoted = np.logical_xor.accumulate(characters == ord(self._dialect.quote))
            # Polars reads on after a closing quote, which would merge two rows.
            closing = np.flatnonzero(is_quoted[:-1] & ~is_quoted[1:]) + 1
            delimiters = f"{self._dialect.separator}{self._dialect.quote}\r\n".encode()
            if not np.isin(characters[closing + 1], list(delimiters)).all():
                return None
            is_separator &= ~is_quoted
            last_lines = last_lines[~is_quoted[ends]]
        ends = ends[last_lines]
        is_blank = np.diff(ends, prepend=-1) == 1 + (characters[ends - 1] == ord("\r"))
        # Polars has rejected any long row, so none can offset a short one in this total.
        expected_separators = np.count_nonzero(~is_blank) * (len(self._keys) - 1)
        if np.count_nonzero(is_separator) != expected_separators or len(ends) != len(block):
            return None
        lines = line + np.concatenate([[0], last_lines[:-1] + 1])
        ragged_rows = dict.fromkeys(lines[is_blank].tolist(), 0)
        return attrs.evolve(block, lines=lines, ragged_rows=ragged_rows)

    def _parse_with_csv_module(self, data: bytes, line: int) -> tuple[Block, int]:
        """Return the rows and their line count, up to a quoted cell left open by `data`."""
        rows: list[Row] = []
        try:
            rows.extend(self._dialect.parse_rows(io.StringIO(data.decode()), line, strict=True))
        except csv.Error as error:
            if "end of data" not in str(error):
                raise _make_unclosed_quote_error(rows[-1].last_line + 1 if rows else line) from None
        width = len(self._keys)
        flat_cells: list[str] = []
        ragged_rows = {}
        for row in rows:
            missing_count = width - len(row.cells)
            flat_cells += row.cells[:width] + [""] * missing_count if missing_count else row.cells
            # Blank cells past the last column are only trailing separators.
            if missing_count > 0 or (missing_count and "".join(row.cells[width:]).strip()):
                ragged_rows[row.line] = len(row.cells)
        cells = pl.Series(flat_cells, dtype=pl.String).replace("", None)
        starts = np.arange(len(rows)) * width
        frame = pl.DataFrame({key: cells.gather(starts + int(key)) for key in self._keys})
        lines = np.array([row.line for row in rows], np.int64)
        block = Block(frame, lines, ragged_rows, is_normalized_utf8(data))
        return block, rows[-1].last_line + 1 - line if rows else 0


def _make_unclosed_quote_error(line: int) -> ReadError:
    return ReadError(
        f"Line {line} has a quoted cell with no closing quote. Correct it,"
        " or set the `quote` option to '' if the file does not quote its cells."
    )
