"""Metric evaluation on columns, on the groups of a frame, and on `Outcomes`."""

import math
import reprlib
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from kodachi.data import Label
from kodachi.data.frames import FrameLike, as_frame, get_column
from kodachi.errors import PluginError, SettingError, UndefinedScoreError, warn
from kodachi.plugins import describe_component, registry, resolve_component
from kodachi.plugins.messages import format_unknown_parameter
from kodachi.protocols import Metric, Outcomes
from kodachi.scoring.function_metric import FunctionMetric
from kodachi.scoring.inputs import (
    Prediction,
    Values,
    build_outcomes,
    build_unvalidated_outcomes,
    select_scored_rows,
)
from kodachi.settings import get_params, replace_params


def score(
    metric: Metric | str,
    truth: Values,
    prediction: Prediction,
    *,
    positive: Label | None = None,
    weight: Values | None = None,
    **settings: object,
) -> float:
    """Evaluate a metric on a prediction.

    Args:
        metric: A metric, its registered name, or a specification such as "fbeta(beta=2)".
        truth: The true labels or values.
        prediction: Labels, values, probabilities of the positive class, or the frame from
            `predict_proba`.
        positive: The positive class. The default is as for `fit`, or the greater of two labels
            for a bare array of probabilities.
        weight: Sample weights.
        **settings: Parameters of the metric, such as `average`.

    Returns:
        The score. An undefined score is NaN, with a warning that gives the reason.

    Examples:
        >>> kd.score("accuracy", ["a", "a", "b", "b"], ["a", "b", "b", "b"])
        0.75
    """
    scorer = resolve_component(registry().metrics, metric)
    if settings:
        scorer = _apply_params(scorer, settings)
    if getattr(scorer, "spreads_nan", False) and positive is None and weight is None:
        unvalidated = build_unvalidated_outcomes(truth, prediction)
        if unvalidated and math.isfinite(value := score_outcomes(scorer, unvalidated, None)):
            return value
    try:
        outcomes = build_outcomes(
            select_scored_rows(truth, prediction, weight), scorer.needs, positive
        )
    except UndefinedScoreError as reason:
        return _warn_undefined(scorer, "", reason)
    return score_outcomes(scorer, outcomes)


def _apply_params(metric: Metric, params: Mapping[str, object]) -> Metric:
    current_params = metric.keywords if isinstance(metric, FunctionMetric) else get_params(metric)
    for name in sorted(params.keys() - current_params.keys()):
        raise SettingError(
            format_unknown_parameter(describe_component(metric), name, current_params)
        )
    if isinstance(metric, FunctionMetric):
        return metric(**params)
    return replace_params(metric, params)


def score_outcomes(metric: Metric, outcomes: Outcomes, location: str | None = "") -> float:
    """Return the score of `outcomes`, or NaN with a warning if it is undefined.

    Args:
        metric: The metric to evaluate.
        outcomes: The encoded truth and prediction.
        location: A phrase for the warning, such as "on fold 3". None suppresses the warning.

    Examples:
        >>> from kodachi.protocols import Outcomes
        >>> from kodachi.scoring import score_outcomes
        >>> score_outcomes(kd.registry().metrics.make("mae"), Outcomes(np.zeros(2), np.ones(2)))
        1.0
    """
    try:
        result = metric.score(outcomes)
    except UndefinedScoreError as reason:
        return _warn_undefined(metric, location, reason)
    try:
        value = float(result)
    except TypeError, ValueError:
        raise PluginError(
            f"{describe_component(metric)} must return a number; got {reprlib.repr(result)}."
        ) from None
    return (
        _warn_undefined(metric, location, "the metric returned NaN") if math.isnan(value) else value
    )


def score_by(
    metric: Metric | str | Sequence[Metric | str],
    frame: FrameLike,
    truth: str,
    prediction: str | Sequence[str],
    *,
    by: str | Sequence[str],
    positive: Label | None = None,
    weight: str | None = None,
) -> pl.DataFrame:
    """Evaluate metrics on each group of a frame.

    The classes and the positive class come from the whole frame, so all groups share them.

    Args:
        metric: One metric or several, as for `score`.
        frame: The table that holds the named columns.
        truth: The name of the column of true labels or values.
        prediction: The name of the prediction column, or those of all the class probability
            columns.
        by: The names of the grouping columns.
        positive: The positive class. The default is as for `fit`, or the greater of two labels
            for a bare array of probabilities.
        weight: The name of the sample weight column.

    Returns:
        One row per group, sorted by key: the keys, the row count `rows`, and each score.

    Examples:
        >>> frame = pl.DataFrame({"site": ["a", "b"], "y": [1, 2], "predicted": [1, 5]})
        >>> kd.score_by("mae", frame, "y", "predicted", by="site").rows()
        [('a', 1, 0.0), ('b', 1, 3.0)]
    """
    table = as_frame(frame)
    if not isinstance(truth, str):
        raise SettingError("`score_by` takes column names. For Series, call `score`.")
    specs: Sequence[Metric | str] = [metric] if isinstance(metric, str | Metric) else metric
    resolved = [resolve_component(registry().metrics, spec) for spec in specs]
    metrics = {describe_component(scorer): scorer for scorer in resolved}
    key_names = [by] if isinstance(by, str) else list(by)
    for name in {"rows", *metrics}.intersection(key_names):
        raise SettingError(f"The `by` column {name!r} collides with a result column. Rename it.")
    scored = select_scored_rows(
        get_column(table, truth),
        _get_prediction_columns(table, prediction),
        None if weight is None else get_column(table, weight),
    )
    keys = [get_column(table, name) for name in key_names]
    groups = group_row_indices(keys if scored.rows is None else [key[scored.rows] for key in keys])
    row_indices = [rows.to_numpy() for rows in groups.drop_in_place("row_indices")]
    locations = [f"for the group {', '.join(map(repr, key))}" for key in groups.iter_rows()]
    result = dict(zip(key_names, groups, strict=True)) | {"rows": pl.Series(map(len, row_indices))}
    for name, scorer in metrics.items():
        try:
            outcomes = build_outcomes(scored, scorer.needs, positive)
        except UndefinedScoreError as reason:
            result[name] = pl.Series([_warn_undefined(scorer, "", reason)] * len(row_indices))
            continue
        result[name] = pl.Series(
            score_outcomes(scorer, outcomes.take(rows), location)
            for rows, location in zip(row_indices, locations, strict=True)
        )
    return pl.DataFrame(result)


def _get_prediction_columns(
    table: pl.DataFrame, names: str | Sequence[str]
) -> pl.Series | pl.DataFrame:
    if isinstance(names, str):
        return get_column(table, names).alias(names)
    return pl.DataFrame({name: get_column(table, name) for name in names})


def group_row_indices(keys: Sequence[pl.Series]) -> pl.DataFrame:
    """Return the sorted distinct keys, with each group's row indices as the last column."""
    if not keys:
        raise SettingError("`by` is empty. Pass at least one column name, or call `score`.")
    table = pl.DataFrame({f"key {index}": key for index, key in enumerate(keys)})
    indexed = table.with_columns(row_indices=np.arange(table.height))
    return indexed.group_by(table.columns).agg("row_indices").sort(table.columns, nulls_last=True)


def _warn_undefined(metric: Metric, location: str | None, reason: object) -> float:
    """Return NaN, and warn with `reason` unless `location` is None."""
    if location is not None:
        suffix = f" {location}" if location else ""
        warn(f"{describe_component(metric)} is undefined{suffix}: {str(reason).rstrip('.')}.")
    return math.nan
