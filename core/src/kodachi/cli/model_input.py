"""Reads a file in batches, as a model's training file was read."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

lazy import polars as pl

from kodachi.cli.runs import uses_legacy_rules
lazy from kodachi.fitting.fitted_model import Fitted
lazy from kodachi.reading import ReadOptions, ValueFormats, read_batches


def get_feature_dtypes(fitted: Fitted[Any]) -> dict[str, pl.DataType]:
    """Return the dtype of each column that a prediction needs."""
    dtypes = {
        column.name: pl.Enum(column.categories) if column.is_category else column.dtype
        for column in fitted.schema.columns
    }
    exposure = fitted.schema.target.exposure
    return dtypes if exposure is None else dtypes | {exposure: pl.Float64()}


def read_model_batches(
    model_path: Path,
    fitted: Fitted[Any],
    file: Path,
    read_options: Mapping[str, Any],
    dtypes: Mapping[str, pl.DataType],
    kept_names: Sequence[str],
    notes: list[str],
) -> Iterator[pl.DataFrame]:
    """Yield batches under the model's read options and `read_options`, and append to `notes`."""
    stored_options = dict(fitted.read_options)
    na_tokens = [*stored_options.pop("missing", ()), *read_options.get("missing", ())]
    merged = {**read_options, "missing": na_tokens, "legacy_rules": uses_legacy_rules(model_path)}
    formats = ValueFormats(**stored_options)
    return read_batches(file, ReadOptions(**merged), dtypes, kept_names, formats, notes.append)
