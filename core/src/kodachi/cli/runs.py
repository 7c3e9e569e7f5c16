"""Record a run's data file in its run directory, and reopen the run or its model."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
lazy import polars as pl

from kodachi.errors import ReadError, StudyError, capture_warnings
lazy from kodachi.fitting.fitted_model import Fitted, load
lazy from kodachi.model_selection import Study
lazy from kodachi.model_selection.run_store import MODEL_FILE, DirectoryRunStore
lazy from kodachi.model_selection.source_record import (
    DATE_ORDER_KEY,
    DECIMAL_KEY,
    FILE_KEY,
    READ_OPTIONS_KEY,
    UNITS_KEY,
    VALUE_FORMATS_KEY,
    as_source_record,
    get_model_read_options,
)
lazy from kodachi.reading import ReadOptions, Table, read, read_table

_MAX_LEGACY_FOOTER_ROWS = 5


def build_source_record(file: Path, read_options: dict[str, Any], table: Table) -> dict[str, Any]:
    """Return the record of how `file` was read, to store as the study's `source`."""
    return {
        FILE_KEY: str(file.resolve()),
        READ_OPTIONS_KEY: read_options,
        VALUE_FORMATS_KEY: {
            DECIMAL_KEY: table.spelling.decimal,
            DATE_ORDER_KEY: table.spelling.date_order,
            UNITS_KEY: dict(table.spelling.units),
        },
    }


def _load_source_record(run_directory: Path) -> dict[str, Any]:
    """Return the stored source record, or {} if the study was created in Python."""
    return as_source_record(Study.source_of(run_directory))


def uses_legacy_rules(path: Path) -> bool:
    """Return whether `path` is a run directory, or its model, whose file version 0.1 read."""
    run_directory = path.parent if path.name == MODEL_FILE else path
    is_run = run_directory.is_dir() and DirectoryRunStore(run_directory).is_started
    source = _load_source_record(run_directory) if is_run else {}
    return bool(source) and UNITS_KEY not in source.get(VALUE_FORMATS_KEY, {})


def open_study(run_directory: Path, data_path: Path | None) -> Study:
    """Reopen the study, reading its data from `data_path` or else from the recorded file."""
    source = _load_source_record(run_directory)
    file = data_path or source.get(FILE_KEY)
    if file is None or not Path(file).exists():
        problem = f"is no longer at {file}" if file else "was passed from Python"
        raise ReadError(f"The data of {run_directory} {problem}. Name its file with --data.")
    with capture_warnings():  # `compare` already printed them, and `Study.open` verifies the data
        if uses_legacy_rules(run_directory):
            # Version 0.1 kept subtotals, as `footer` does, so search for the footer it skipped.
            for footer in (None, *range(_MAX_LEGACY_FOOTER_ROWS + 1)):
                options = {"quote": '"', "footer": footer, **source[READ_OPTIONS_KEY]}
                with suppress(ReadError, StudyError):
                    return Study.open(run_directory, _read_legacy(file, options))
        frame = read(file, **source.get(READ_OPTIONS_KEY, {}))
    return Study.open(run_directory, frame)


def _read_legacy(file: Path, options: dict[str, Any]) -> pl.DataFrame:
    """Read `file` as version 0.1 did, which also converted the line ends inside CSV cells."""
    table = read_table(file, ReadOptions(**options, legacy_rules=True))
    is_csv = table.notes[0].startswith("Text")
    converted = pl.col(pl.String).str.replace_all(r"\r\n?", "\n")
    return table.frame.with_columns(converted) if is_csv else table.frame


def open_model(model: Path) -> Fitted[Any]:
    """Load a model file, or the model of a run directory."""
    if model.name == MODEL_FILE and DirectoryRunStore(model.parent).is_started:
        model = model.parent
    if not model.is_dir():
        return load(model)
    source = _load_source_record(model)
    if not (model / MODEL_FILE).exists():
        raise StudyError(f"{model} holds no model file. Run: kodachi finalize {model}")
    # A model file of format 1 has no read options of its own.
    return attrs.evolve(load(model / MODEL_FILE), read_options=get_model_read_options(source))
