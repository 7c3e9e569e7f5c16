"""The interface between format readers and type inference: a header and blocks of rows."""

from collections.abc import Callable, Iterable, Iterator

import attrs
import numpy as np
import polars as pl
from numpy.typing import NDArray

from kodachi.errors import LimitError
from kodachi.limits import MAX_COLUMNS


@attrs.frozen(eq=False)
class Block:
    """Consecutive rows of a file.

    Attributes:
        cells: The values, with columns named by `make_column_keys`, because Polars would
            interpret a column name such as `*` or `^x.*$` as a pattern.
        lines: 1-based line number at which each row starts.
        ragged_rows: Cell count by line number, for rows with too few or too many cells.
        is_normalized: True if the text is known to need no Unicode normalization.
    """

    cells: pl.DataFrame
    lines: NDArray[np.int64]
    ragged_rows: dict[int, int] = attrs.Factory(dict)
    is_normalized: bool = False

    @classmethod
    def from_frame(cls, frame: pl.DataFrame, first_line: int = 1) -> Block:
        """Wrap `frame`, numbering its rows consecutively from `first_line`."""
        cells = frame.clone()
        cells.columns = make_column_keys(frame.width)
        return cls(cells, np.arange(first_line, first_line + frame.height))

    @classmethod
    def concat(cls, row_blocks: Iterable[Block]) -> Block:
        """Concatenate one or more blocks."""
        block_list = list(row_blocks)
        return cls(
            pl.concat(block.cells for block in block_list),
            np.concatenate([block.lines for block in block_list]),
            {line: width for block in block_list for line, width in block.ragged_rows.items()},
            all(block.is_normalized for block in block_list),
        )

    def insert_null_rows(self, lines: NDArray[np.int64]) -> Block:
        """Return this block with a row of nulls at each of `lines`."""
        if not len(lines):
            return self
        merged = Block.concat([self, Block(self.cells.clear(len(lines)), lines)])
        return merged[np.argsort(merged.lines)]

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> Block:
        return attrs.evolve(self, cells=self.cells[rows], lines=self.lines[rows])


@attrs.frozen
class Source:
    """An opened file.

    Attributes:
        header: Raw column names, including blank and duplicate ones.
        iter_blocks: Iterates over the rows from the start. Yields at least one block.
        read_all: Reads all rows at once, where that is faster than concatenating blocks.
        notes: Messages on how the file was read. `iter_blocks` may append to them.
        row_label: "line" or "row", for messages.
        has_header: False if the file has no column names.
        stores_dtypes: True if the format has a schema, so strings need no type inference.
        separator: Field delimiter of a CSV file.
    """

    header: list[str]
    iter_blocks: Callable[[], Iterator[Block]]
    notes: list[str]
    has_header: bool = True
    row_label: str = "line"
    read_all: Callable[[], Block] | None = None
    stores_dtypes: bool = False
    separator: str | None = None


def make_column_keys(width: int) -> list[str]:
    """Return the positional column names of a `Block`: "0", "1" and so on."""
    if width > MAX_COLUMNS:
        raise LimitError(f"The file has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")
    return [str(index) for index in range(width)]
