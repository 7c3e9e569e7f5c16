"""Checks the training set for ID columns, target leakage, copies and sentinel targets."""

import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Floats
from kodachi.data import Column, Dataset
from kodachi.data.frames import get_column
from kodachi.model_selection.copy_detection import find_copies
from kodachi.model_selection.key_detection import is_row_identifier
from kodachi.model_selection.series_detection import has_time_name
from kodachi.model_selection.target_agreement import TargetAgreement
from kodachi.text import format_count

_MIN_ROWS = 20
_TYPICAL_TRAIN_FRACTION = 0.8

_MAX_LEAK_DISAGREEMENT_RATIO = {"classification": 0.03, "regression": 0.01}
_LEAK_SAMPLE_CELLS = 2_000_000
_LEAK_SAMPLE_ROW_BOUNDS = (2_000, 50_000)
# A numeric column with more ties between adjacent sorted values is treated as categorical.
_MAX_CONTINUOUS_TIE_FRACTION = 0.9
_MIN_CATEGORICAL_TIE_FRACTION = 0.5
_MIN_EXPECTED_DISAGREEMENTS = 9

_SENTINEL_PATTERN = re.compile(r"-?9{2,}(\.9+)?")
_MIN_SENTINEL_OTHER_VALUES = 4
# The gap to the other values, relative to their range, and to their median step if it is negative.
_MIN_SENTINEL_GAP_RATIO = 3
_MIN_SENTINEL_STEPS = 10


class Finding(NamedTuple):
    """A property of the training set that may make the scores misleading.

    Args:
        kind: "id" for an ID-like column, "leak" for target leakage, "duplicates", or "sentinel"
            for a target value that looks like a code for a missing value.
        column: The column name, or None for duplicate rows.
        message: The problem and its remedy.

    Examples:
        >>> frame = penguins.with_columns(is_male=pl.col("sex") == "male")
        >>> [(finding.kind, finding.column) for finding in kd.Study(frame, "sex").findings]
        [('leak', 'is_male')]
    """

    kind: Literal["id", "leak", "duplicates", "sentinel"]
    column: str | None
    message: str

    def __str__(self) -> str:
        return self.message


def run_data_checks(rows: pl.DataFrame, data: Dataset) -> tuple[Finding, ...]:
    """Return the findings for the training frame `rows`, whose encoded form is `data`."""
    if data.n_rows < _MIN_ROWS:
        return ()
    columns = {column.name: get_column(rows, column.name) for column in data.features.columns}
    return (
        *_find_id_columns(columns),
        *_find_target_leaks(data),
        *_find_duplicate_rows(columns, data),
        *(() if data.target.classes else find_sentinel_targets(data.target.name, data.y)),
    )


def find_sentinel_targets(name: str, truth: Floats) -> Iterator[Finding]:
    """Find an extreme value of a regression target that looks like a code for a missing value."""
    values, counts = np.unique(truth, return_counts=True)
    inner = values[1:-1]
    if len(inner) < _MIN_SENTINEL_OTHER_VALUES:
        return
    for index, gap in ((0, inner[0] - values[0]), (-1, values[-1] - inner[-1])):
        value, count = float(values[index]), int(counts[index])
        is_distant = gap > _MIN_SENTINEL_GAP_RATIO * np.ptp(inner)
        is_only_negative = value < 0 <= inner[0] and gap > _MIN_SENTINEL_STEPS * np.median(
            np.diff(inner)
        )
        is_conventional = bool(_SENTINEL_PATTERN.fullmatch(f"{value:.15g}"))
        is_code = is_conventional or (count > 1 and value.is_integer() and value != 0)
        if is_code and (is_distant or is_only_negative):
            yield Finding(
                "sentinel",
                name,
                f"The target {name!r} is {value:.15g} in {format_count(count, 'row')}, far from "
                "its other values. If that is a code for a missing value, the scores are "
                f"meaningless: read the file with `missing` set to {value:.15g}.",
            )


def _find_id_columns(columns: Mapping[str, pl.Series]) -> Iterator[Finding]:
    for name, values in columns.items():
        if not has_time_name(name) and is_row_identifier(name, values, _TYPICAL_TRAIN_FRACTION):
            yield Finding(
                "id",
                name,
                f"Column {name!r} is unique in nearly every row, like an ID. "
                "If it is one, exclude it with `ignore`.",
            )


def _find_target_leaks(data: Dataset) -> Iterator[Finding]:
    """Find columns such that, sorted by the column, adjacent rows have nearly equal targets."""
    row_budget = _LEAK_SAMPLE_CELLS // data.features.n_columns
    sample_size = min(data.n_rows, int(np.clip(row_budget, *_LEAK_SAMPLE_ROW_BOUNDS)))
    # Shuffle, so that a file sorted by target does not make the targets of tied rows agree.
    sample = np.random.default_rng(0).choice(data.n_rows, sample_size, replace=False)
    if data.groups is not None:  # a group's constant attributes predict only its own rows
        first_indices = np.unique(data.groups[sample], return_index=True)[1]
        if len(first_indices) >= _MIN_ROWS:
            sample, sample_size = sample[np.sort(first_indices)], len(first_indices)
    y = data.y[sample]
    if data.task == "regression":
        y = np.searchsorted(np.sort(y), y) / sample_size  # ranks are robust to outliers
    for index, column in enumerate(data.features.columns):
        values = np.nan_to_num(data.features.get_stored_column(index)[sample], nan=np.inf)
        ratio = _compute_disagreement_ratio(values, y, column, data)
        if ratio <= _MAX_LEAK_DISAGREEMENT_RATIO[data.task]:
            yield Finding(
                "leak",
                column.name,
                f"Column {column.name!r} alone predicts {data.target.name!r} almost perfectly. "
                "If it is unavailable at prediction time, exclude it with `ignore`.",
            )


def _compute_disagreement_ratio(
    values: Floats, y: AnyArray, column: Column, data: Dataset
) -> float:
    """Return the target disagreement of rows adjacent in `values`, relative to random pairs."""
    order = np.argsort(values, kind="stable")
    values, y = values[order], y[order]
    is_tie = values[1:] == values[:-1]
    # The order of categories is arbitrary, so only rows with equal values are compared.
    is_categorical = column.is_category or is_tie.mean() > _MAX_CONTINUOUS_TIE_FRACTION
    if is_categorical and is_tie.mean() < _MIN_CATEGORICAL_TIE_FRACTION:
        return np.inf
    differences = np.diff(y)[is_tie] if is_categorical else np.diff(y)
    if data.task == "regression":
        observed, expected = (differences**2).sum(), 2 * y.var() * len(differences)
        return float(observed / expected) if expected else np.inf
    class_fractions = np.bincount(y) / len(y)
    expected = (1 - (class_fractions**2).sum()) * len(differences)
    if expected < _MIN_EXPECTED_DISAGREEMENTS:
        return np.inf
    # Even perfectly separated classes disagree once at each class boundary.
    n_boundaries = 0 if is_categorical else np.count_nonzero(class_fractions) - 1
    return float((np.count_nonzero(differences) - n_boundaries) / expected)


def _find_duplicate_rows(columns: Mapping[str, pl.Series], data: Dataset) -> Iterator[Finding]:
    target = TargetAgreement.from_truth(data.y, is_classification=bool(data.target.classes))
    copies = find_copies(columns, target)
    if copies is not None and copies.spans_groups(data.groups):
        n_copies = data.n_rows - len(np.unique(copies.originals))
        yield Finding(
            "duplicates",
            None,
            f"{n_copies:,} of {data.n_rows:,} training rows are copies of another row, so the "
            "scores are optimistic. Drop them, or keep them together with `detect` or `group`.",
        )
