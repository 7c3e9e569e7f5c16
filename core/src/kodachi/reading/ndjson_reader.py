"""JSON Lines (NDJSON) reader: one object per line, whose keys are the columns."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import polars as pl

from kodachi.errors import ReadError
from kodachi.reading.csv_reader import count_character, iter_line_blocks
from kodachi.reading.options import ReadOptions
from kodachi.reading.source import Block, Source

_MAX_PREVIEW_CHARACTERS = 60


def open_ndjson(path: Path, options: ReadOptions) -> Source:
    """Open a JSON Lines file. A first pass collects the schema, since any line may extend it."""
    empty_frames: list[pl.DataFrame] = []
    single_block = None
    for frame, lines in _iter_frames(path, options):
        single_block = None if empty_frames else (frame, lines)
        empty_frames.append(frame.clear())
    if not empty_frames:
        raise ReadError("The file is empty.")
    schema_frame = pl.concat(empty_frames, how="diagonal_relaxed")

    def iter_blocks() -> Iterator[Block]:
        for frame, lines in [single_block] if single_block else _iter_frames(path, options):
            widened = pl.concat([schema_frame, frame], how="diagonal_relaxed")
            yield Block(Block.from_frame(widened).cells, lines.to_numpy())

    return Source(header=schema_frame.columns, iter_blocks=iter_blocks, notes=["JSON Lines."])


def _iter_frames(path: Path, options: ReadOptions) -> Iterator[tuple[pl.DataFrame, pl.Series]]:
    """Yield each block as a frame, with the line number of each row."""
    line = 1
    for block in iter_line_blocks(path, options.encoding, quote=""):
        line_count = count_character(block, "\n")
        frame = _parse_with_polars(block)
        if frame is not None and frame.height == line_count:
            yield frame, pl.int_range(line, line + line_count, eager=True)
        elif objects := _parse_with_json_module(block, line):
            yield _build_frame(list(objects.values())), pl.Series(list(objects))
        line += line_count


def _parse_with_polars(block: bytes) -> pl.DataFrame | None:
    with suppress(pl.exceptions.PolarsError):
        return pl.read_ndjson(block, infer_schema_length=None) if block.startswith(b"{") else None
    return None


def _build_frame(objects: list[dict[str, object]]) -> pl.DataFrame:
    if (frame := _parse_with_polars("\n".join(map(json.dumps, objects)).encode())) is not None:
        return frame
    # Polars rejects Booleans among numbers. As strings, type inference reports their line.
    for record in objects:
        record |= {key: json.dumps(value) for key, value in record.items() if type(value) is bool}
    return pl.read_ndjson("\n".join(map(json.dumps, objects)).encode(), infer_schema_length=None)


def _parse_with_json_module(block: bytes, first_line: int) -> dict[int, dict[str, object]]:
    """Return the objects by line number. The non-standard NaN and Infinity become strings."""
    objects = {}
    for line, content in enumerate(io.StringIO(block.decode()), start=first_line):
        if content.isspace():
            continue
        try:
            objects[line] = json.loads(content, parse_constant=str)
        except ValueError, RecursionError:
            objects[line] = None
        if not isinstance(objects[line], dict):
            raise ReadError(
                f"Line {line} is not one JSON object:"
                f" {content.strip()[:_MAX_PREVIEW_CHARACTERS]!r}. Save the file as JSON Lines:"
                " one object per line, with no array around them and no commas between them."
            )
    return objects
