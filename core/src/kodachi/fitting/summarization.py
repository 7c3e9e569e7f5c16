"""Builds the summary of a model's training data."""

import functools
from typing import Any

import attrs
import numpy as np

from kodachi.arrays import Floats, Indices
from kodachi.data import Dataset, Features
from kodachi.data.roles import ColumnRoles
from kodachi.data.summary import (
    LazySummary,
    TrainingSummary,
    append_target,
    count_bins,
    count_effective_rows,
    select_keys,
)
from kodachi.fitting.baseline import Baseline
from kodachi.fitting.fitted_model import Fitted
from kodachi.protocols import Predictor
from kodachi.runtime import Context

# The sample's cumulative fractions are within about 0.02 of the table's, or 0.04 if it is wide.
_SAMPLE_ROW_BOUNDS = (1_000, 4_000)
_SAMPLE_CELL_BUDGET = 200_000


def summarize_lazily(data: Dataset, roles: ColumnRoles) -> LazySummary:
    """Return the summary of `data`. Until it is used, it retains the target and a sample."""
    min_rows, max_rows = _SAMPLE_ROW_BOUNDS
    sample_size = max(min_rows, min(_SAMPLE_CELL_BUDGET // data.features.n_columns, max_rows))
    if data.n_rows <= sample_size:
        return LazySummary(functools.partial(_summarize, data, data.features, slice(None), roles))
    # Not evenly spaced rows, which would alias with a periodic column.
    rows = np.sort(np.random.default_rng(0).choice(data.n_rows, sample_size, replace=False))
    targets = attrs.evolve(data, features=data.features.select([]), auxiliary=None)
    return LazySummary(
        functools.partial(_summarize, targets, data.features.take(rows), rows, roles)
    )


def add_baseline_bounds[PredictorT: Predictor](
    fitted: Fitted[PredictorT], data: Dataset
) -> Fitted[PredictorT]:
    """Return `fitted` with the baseline's prediction interval, if it has intervals of its own."""
    # The attribute test first, because `coverage` runs a slow runtime protocol check.
    coverage = fitted.coverage if hasattr(fitted.predictor, "predict_interval") else None
    if coverage is None:
        return fitted
    return update_summary(fitted, baseline_bounds=compute_baseline_bounds(data, coverage))


def update_summary[PredictorT: Predictor](
    fitted: Fitted[PredictorT], **changes: Any
) -> Fitted[PredictorT]:
    """Return `fitted` with some fields of its `TrainingSummary` replaced."""
    if fitted.training_summary is None:
        return fitted
    summary = attrs.evolve(fitted.training_summary.value, **changes)
    return attrs.evolve(fitted, training_summary=LazySummary(summary))


def compute_baseline_bounds(data: Dataset, coverage: float) -> Floats:
    """Return the central quantile range of the target: an interval that ignores the features."""
    weights = data.mass if data.exposure is None else data.mass / data.exposure
    levels = [(1 - coverage) / 2, (1 + coverage) / 2]
    return np.asarray(np.quantile(data.y, levels, weights=weights, method="inverted_cdf"))


def _summarize(
    data: Dataset, sample: Features, rows: Indices | slice, roles: ColumnRoles
) -> TrainingSummary:
    columns = append_target(sample, data.target, data.y[rows])
    keys = select_keys(columns)
    groups = None if data.groups is None else data.groups[rows]
    return TrainingSummary(
        Baseline().fit(data, Context()).outputs,
        keys,
        count_bins(columns, keys),
        count_effective_rows(sample.n_rows, groups),
        roles.weight,
        roles.group,
        roles.time,
    )
