"""Scores with confidence intervals for each subgroup of the predicted rows."""

import math
from collections.abc import Mapping, Sequence

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import Indices
from kodachi.data import Target
from kodachi.errors import LimitError, SettingError, capture_warnings, format_names, warn
from kodachi.limits import MAX_SUBGROUPS
from kodachi.model_selection.candidates import KeyedComponent
from kodachi.model_selection.holdout import compute_test_scores
from kodachi.model_selection.records import (
    SCORE_SCHEMA,
    HoldoutEvaluation,
    HoldoutPredictions,
    Score,
    build_score_frame,
)
from kodachi.protocols import Metric
from kodachi.runtime import Context
from kodachi.scoring.scores import group_row_indices
from kodachi.text import format_count

MIN_SUBGROUP_ROWS = 20


def score_subgroups(
    target: Target | HoldoutEvaluation,
    predictions: HoldoutPredictions,
    keys: Mapping[str, pl.Series],
    metrics: Sequence[KeyedComponent[Metric]],
    context: Context,
    count_name: str = "",
) -> pl.DataFrame:
    """Return the sorted `keys`, the row counts if `count_name` is set, and the scores."""
    for name in {*SCORE_SCHEMA, count_name or "metric"}.intersection(keys):
        raise SettingError(f"The `by` column {name!r} collides with a result column. Rename it.")
    groups = group_row_indices(list(keys.values()))
    if groups.height > MAX_SUBGROUPS:
        raise LimitError(
            f"{format_names(keys)} gives {groups.height:,} subgroups; the limit is "
            f"{MAX_SUBGROUPS:,}. Bin the values, or choose another column for `by`."
        )
    row_indices = [rows.to_numpy() for rows in groups.drop_in_place("row_indices")]

    def score_subgroup(rows: Indices) -> list[Score]:
        subset = predictions.take(rows)
        scores = compute_test_scores(target, subset, metrics, context, "in this subgroup")
        return [_remove_unreliable_interval(score, len(rows)) for score in scores]

    with capture_warnings():  # each is the `reason` of a score
        results = context.run_interruptibly(lambda: list(map(score_subgroup, row_indices)))
    scores = [score for result in results for score in result]
    if undefined := dict.fromkeys(score.metric for score in scores if math.isnan(score.value)):
        warn(f"In some subgroups, {format_names(undefined)} is undefined. `reason` says why.")
    columns = dict(zip(keys, groups, strict=True))
    if count_name:
        columns[count_name] = pl.Series(map(len, row_indices))
    group_by_score = np.repeat(np.arange(groups.height), len(results[0]))
    return pl.DataFrame(columns)[group_by_score].hstack(build_score_frame(scores))


def format_keys(keys: pl.Series) -> pl.Series:
    """Return a column of subgroup keys as text, in which null is visible."""
    labels = ["(missing)" if key is None else str(key) for key in keys.to_list()]
    return pl.Series(keys.name, labels, pl.String)


def _remove_unreliable_interval(score: Score, row_count: int) -> Score:
    if row_count >= MIN_SUBGROUP_ROWS or math.isnan(score.value):
        return score
    reason = (
        f"The subgroup has only {format_count(row_count, 'row')}; "
        f"an interval requires {MIN_SUBGROUP_ROWS}."
    )
    return attrs.evolve(score, low=None, high=None, method=None, reason=reason)
