"""Row subsampling, and prediction with feature columns replaced."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from kodachi.arrays import Floats
from kodachi.data import Features
from kodachi.errors import SettingError
from kodachi.fitting.fitted_model import Fitted
from kodachi.fitting.outputs import predict_outputs
from kodachi.runtime import Context


def check_count(name: str, count: object, minimum: int) -> None:
    if not (isinstance(count, Integral) and int(count) >= minimum):
        raise SettingError(f"{name} must be an integer of at least {minimum}; got {count!r}.")


def subsample_rows(frame: pl.DataFrame, max_rows: int | None, context: Context) -> pl.DataFrame:
    if max_rows is None:
        return frame
    check_count("max_rows", max_rows, 1)
    if frame.height <= max_rows:
        return frame
    return frame[np.sort(context.rng().choice(frame.height, max_rows, replace=False))]


def predict_with_columns(
    fitted: Fitted[Any],
    features: Features,
    indices: Sequence[int],
    replacements: Features,
    context: Context,
) -> Floats:
    """Return the outputs for `features` with the columns at `indices` set to `replacements`."""
    values = list(map(features.get_stored_column, range(features.n_columns)))
    raw_columns = dict(features.raw_columns)
    for position, index in enumerate(indices):
        values[index] = replacements.get_stored_column(position)
        raw_columns.pop(index, None)
        if position in replacements.raw_columns:
            raw_columns[index] = replacements.raw_columns[position]
    perturbed = Features(features.columns, values, features.n_rows, raw_columns)
    return predict_outputs(fitted.predictor, perturbed, fitted.schema.target, context)
