"""Exposure: a model fits the target per unit of exposure, and its rates are scaled back here."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from kodachi.arrays import Booleans, Floats
from kodachi.data.encoding import as_floats
from kodachi.data.frames import get_column
from kodachi.errors import DataError

MIN_RATE = 1e-30
"""The lower bound of a predicted rate, so that the deviance of any model is finite."""


def read_exposure(
    frame: pl.DataFrame, name: str, is_used: Booleans | bool = True, first_row: int = 0
) -> Floats:
    """Return the column `name`, which must be positive and finite wherever `is_used`."""
    if name not in frame.columns:
        raise DataError(
            f"The table has no exposure column {name!r}. Add it, with the value 1 to predict rates."
        )
    values = get_column(frame, name)
    if not (values.dtype.is_numeric() or values.null_count() == len(values)):
        raise DataError(
            f"The exposure column {name!r} is {values.dtype}. Convert it to numbers, such as years."
        )
    exposure = np.asarray(as_floats(values.cast(pl.Float64)), np.float64)
    invalid_rows = np.flatnonzero(~((exposure > 0) & (exposure < math.inf)) & is_used)
    if len(invalid_rows):
        value = exposure[invalid_rows[0]]
        problem = "is missing" if math.isnan(value) else f"holds {value:g}"
        raise DataError(
            f"The exposure column {name!r} {problem} at row {first_row + invalid_rows[0]}. "
            "An exposure must be present, finite and above 0. Correct or drop such rows."
        )
    return exposure


def read_row_exposure(row: Mapping[str, Any], name: str) -> Floats:
    """Return one row's exposure as an array of length 1. A valid float builds no frame."""
    value = row.get(name)
    if type(value) in (float, int) and value is not None and 0 < value < math.inf:
        return np.array([value], np.float64)
    return read_exposure(pl.DataFrame({name: [value]} if name in row else {}), name)


def check_counts(values: pl.Series, name: str, is_used: Booleans) -> None:
    """Raise `DataError` unless the target `values` are non-negative numbers wherever `is_used`."""
    if not (values.dtype.is_numeric() or values.dtype == pl.Boolean):
        raise DataError(
            f"With `exposure`, the target must be a count or an amount, but {name!r} is "
            f"{values.dtype}. Convert it to numbers."
        )
    for row in np.flatnonzero((as_floats(values) < 0) & is_used)[:1]:
        raise DataError(
            f"The target {name!r} holds {values[int(row)]} at row {row}. With `exposure`, it is a "
            "count or an amount, and must not be negative. Correct or drop such rows."
        )


def apply_exposure(outputs: Floats, exposure: Floats | None) -> Floats:
    """Return the expected totals for the rates `outputs`, or `outputs` if `exposure` is None."""
    if exposure is None:
        return outputs
    return np.maximum(outputs, MIN_RATE) * exposure[:, np.newaxis]
