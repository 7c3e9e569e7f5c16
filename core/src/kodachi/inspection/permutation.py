"""Permutation importance."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Floats
from kodachi.data import Target
from kodachi.data.dataset import normalize_weights
from kodachi.data.exposure import apply_exposure
from kodachi.data.frames import FrameLike, as_frame, get_column
from kodachi.data.roles import ColumnRoles
from kodachi.errors import DataError, SettingError
from kodachi.fitting.fitted_model import Fitted
from kodachi.fitting.outputs import as_outcomes, predict_outputs
from kodachi.inspection.perturbation import check_count, predict_with_columns, subsample_rows
from kodachi.plugins import describe_component, registry, resolve_component
from kodachi.protocols import Metric
from kodachi.runtime import Context
from kodachi.scoring import score_outcomes

type _Trial = Callable[[Sequence[int], int], float]
"""The loss increase when the given columns are shuffled by the given repeat's permutation."""

_SCREENING_ROUNDS, _SCREENING_GROUPS = 3, 50


def permutation_importance(
    fitted: Fitted[Any],
    frame: FrameLike,
    metric: Metric | str | None = None,
    *,
    weight: str | None = None,
    repeats: int = 5,
    max_rows: int | None = None,
    max_columns: int | None = None,
    seed: int = 0,
) -> pl.DataFrame:
    """Compute how much the score degrades when each feature is shuffled.

    Args:
        fitted: The fitted model.
        frame: Rows with the features and the target, preferably not used for training.
        metric: A metric or its name. Defaults to log loss, RMSE, or Poisson deviance for a
            model with exposure.
        weight: A column of sample weights.
        repeats: The number of shuffles per feature.
        max_rows: Subsample `frame` to this many rows. None uses all rows.
        max_columns: Return only this many features, screened by shuffling groups of them. The
            number of predictions then stays fixed, however wide `frame` is. None returns all.
        seed: The random seed.

    Returns:
        The columns `column`, `importance` and `std_error` (of the mean over `repeats`), by
            descending importance.

    Examples:
        >>> fitted = kd.fit("baseline", penguins, target="species")
        >>> kd.permutation_importance(fitted, penguins).columns
        ['column', 'importance', 'std_error']
    """
    check_count("repeats", repeats, 1)
    if max_columns is not None:
        check_count("max_columns", max_columns, 1)
    target, context = fitted.schema.target, Context(seed)
    scorer = _resolve_metric(target, metric)
    roles = ColumnRoles(target.name, weight=weight, exposure=target.exposure)
    rows = subsample_rows(roles.select_usable_rows(as_frame(frame)), max_rows, context)
    features, truth = fitted.encode(rows), _encode_target(target, rows)
    weights, exposure = normalize_weights(roles.get_weights(rows)), target.get_exposure(rows)

    def compute_loss(outputs: Floats, where: str | None = None) -> float:
        outputs = apply_exposure(outputs, exposure)
        outcomes = as_outcomes(target, truth, outputs, weights, scorer.needs, fitted.threshold)
        return score_outcomes(scorer, outcomes, where) * (-1 if scorer.better == "higher" else 1)

    reference_loss = compute_loss(
        predict_outputs(fitted.predictor, features, target, context), where=""
    )
    permutations = [
        context.child(repeat).rng().permutation(rows.height) for repeat in range(repeats)
    ]

    def compute_increase(indices: Sequence[int], repeat: int) -> float:
        shuffled = features.select(indices).take(permutations[repeat % repeats])
        outputs = predict_with_columns(fitted, features, indices, shuffled, context)
        return compute_loss(outputs) - reference_loss

    def measure_columns() -> tuple[list[int], Floats]:
        indices = _screen_columns(compute_increase, features.n_columns, max_columns, context)
        trials = [([index], repeat) for index in indices for repeat in range(repeats)]
        return indices, _run_trials(compute_increase, trials, context).reshape(-1, repeats)

    indices, increases = context.run_interruptibly(measure_columns)
    table = {
        "column": [features.columns[index].name for index in indices],
        "importance": increases.mean(axis=1),
        "std_error": increases.std(axis=1, ddof=1) / np.sqrt(repeats) if repeats > 1 else None,
    }
    return pl.DataFrame(table).sort("importance", descending=True, maintain_order=True)


def _screen_columns(
    compute_increase: _Trial, n_columns: int, max_columns: int | None, context: Context
) -> list[int]:
    """Return the `max_columns` columns that can matter most, from a fixed number of predictions.

    Each round shuffles random groups of columns together. As in a count-min sketch, a column's
    effect is bounded by the smallest effect of any group that holds it.
    """
    if max_columns is None or n_columns <= max_columns:
        return list(range(n_columns))
    n_groups = min(_SCREENING_GROUPS, n_columns)
    groups = np.tile(np.arange(n_columns) % n_groups, (_SCREENING_ROUNDS, 1))
    groups = context.rng().permuted(groups, axis=1)
    trials = [
        (np.flatnonzero(round_groups == group).tolist(), round_index)
        for round_index, round_groups in enumerate(groups)
        for group in range(n_groups)
    ]
    increases = _run_trials(compute_increase, trials, context).reshape(-1, n_groups)
    bounds = np.take_along_axis(increases, groups, axis=1).min(axis=0)
    return sorted(np.argsort(-bounds, kind="stable")[:max_columns].tolist())


def _run_trials(
    compute_increase: _Trial, trials: Sequence[tuple[list[int], int]], context: Context
) -> Floats:
    with context.progress("permutations", len(trials)) as advance:

        def run_trial(trial: tuple[list[int], int]) -> float:
            increase = compute_increase(*trial)
            advance(1)
            return increase

        return np.array(context.map(run_trial, trials))


def _resolve_metric(target: Target, metric: Metric | str | None) -> Metric:
    regression_loss = "rmse" if target.exposure is None else "poisson_deviance"
    resolved = resolve_component(
        registry().metrics, metric or ("log_loss" if target.classes else regression_loss)
    )
    if (resolved.needs == "values") != (target.task == "regression"):
        raise SettingError(
            f"The metric {describe_component(resolved)} does not score {target.task}."
        )
    return resolved


def _encode_target(target: Target, rows: pl.DataFrame) -> AnyArray:
    labels = get_column(rows, target.name)
    truth = target.encode(labels)
    if target.classes and truth.min() < 0:
        raise DataError(
            f"The target {target.name!r} holds {labels[int(truth.argmin())]!r}, which is not one "
            "of the model's classes. Drop those rows."
        )
    return truth
