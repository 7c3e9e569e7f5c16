"""Parquet and Arrow readers. Both formats store their schema."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import polars as pl

from kodachi.reading.options import ReadOptions
from kodachi.reading.source import Block, Source

BLOCK_CELLS = 2**22
_MIN_BLOCK_ROWS = 1_000

type BatchIterator = Callable[[pl.LazyFrame, int], Iterable[pl.DataFrame]]


def open_parquet(path: Path, options: ReadOptions) -> Source:
    """Open a Parquet file."""
    scan = pl.scan_parquet(path.absolute(), glob=False)
    return _build_source(scan, lambda _, size: scan.collect_batches(chunk_size=size), "Parquet.")


def open_arrow(path: Path, options: ReadOptions) -> Source:
    """Open an Arrow IPC file (Feather), or load an Arrow IPC stream into memory."""
    with path.open("rb") as file:
        is_ipc_file = file.read(6) == b"ARROW1"
    if is_ipc_file:
        return _build_source(pl.scan_ipc(path.absolute(), glob=False), _iter_slices, "Arrow.")
    frame = pl.read_ipc_stream(path.read_bytes())
    return _build_source(frame.lazy(), _iter_slices, "Arrow stream.")


def _build_source(scan: pl.LazyFrame, iter_batches: BatchIterator, note: str) -> Source:
    header = scan.collect_schema().names()

    def iter_blocks() -> Iterator[Block]:
        line = 1
        for frame in iter_batches(scan, max(_MIN_BLOCK_ROWS, BLOCK_CELLS // max(1, len(header)))):
            yield Block.from_frame(frame, line)
            line += frame.height
        if line == 1:
            yield Block.from_frame(scan.clear().collect())

    return Source(
        header=header,
        iter_blocks=iter_blocks,
        read_all=lambda: Block.from_frame(scan.collect()),
        notes=[note],
        row_label="row",
        stores_dtypes=True,
    )


def _iter_slices(scan: pl.LazyFrame, batch_size: int) -> Iterator[pl.DataFrame]:
    """Yield slices, because Polars' streaming engine loads a whole Arrow file into memory."""
    for start in range(0, scan.select(pl.len()).collect().item(), batch_size):
        yield scan.slice(start, batch_size).collect()
