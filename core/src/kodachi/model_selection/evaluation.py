"""Scores a fitted model on a labeled table, overall and by subgroup."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import Booleans, Floats
from kodachi.data import Target
from kodachi.data.encoding import encode_frame, get_unseen_examples, warn_unseen_categories
from kodachi.data.exposure import apply_exposure, read_exposure
from kodachi.data.frames import FrameLike, as_frame, get_column, is_missing, is_text
from kodachi.data.roles import ColumnRoles
from kodachi.data.summary import (
    append_target,
    count_bins,
    count_effective_rows,
    list_summarized_columns,
)
from kodachi.errors import DataError, format_names, warn
from kodachi.fitting.fitted_model import Fitted
from kodachi.fitting.outputs import predict_bounds, predict_outputs
from kodachi.model_selection.candidates import (
    ComponentCache,
    KeyedComponent,
    MetricLike,
    get_default_metrics,
    resolve_metrics,
)
from kodachi.model_selection.drift import Drift, detect_drift
from kodachi.model_selection.holdout import (
    add_unseen_classes,
    build_holdout_predictions,
    compute_test_scores,
)
from kodachi.model_selection.key_detection import encode_key
from kodachi.model_selection.records import (
    HoldoutPredictions,
    Structure,
    StructureCodes,
    build_score_frame,
)
from kodachi.model_selection.series_detection import parse_text_times
from kodachi.model_selection.structure import apply_structure
from kodachi.model_selection.subgroups import score_subgroups
from kodachi.protocols import IntervalPredictor, Metric
from kodachi.runtime import Context

_BATCH_CELLS = 2**23
_MAX_DESCRIBED_DRIFTS = 5
_CONSEQUENCES_BY_ROLE = {
    "weight": "all rows have the same weight",
    "group": "the intervals treat the rows as independent",
    "time": "the intervals treat the rows as independent",
}


def evaluate(
    fitted: Fitted[Any],
    frame: FrameLike,
    *,
    by: str | Sequence[str] | None = None,
    metric: MetricLike | Sequence[MetricLike] | None = None,
    weight: str | None = None,
    group: str | None = None,
    time: str | None = None,
    seed: int = 0,
) -> pl.DataFrame:
    """Score a fitted model on labeled rows, with 95% confidence intervals and the baseline.

    A warning names the columns whose distribution has moved far from that of the training data.

    Args:
        fitted: The fitted model. Its threshold and exposure apply, and prediction intervals add
            the metrics `coverage` and `mean_width`.
        frame: A table with the features and the target. A LazyFrame is predicted in batches.
        by: The columns whose values define subgroups. None scores all rows together.
        metric: One or several metrics. Defaults to those of a study, and recall and precision
            for a model with a threshold.
        weight: A column of sample weights. Defaults to the one that was used in training.
        group: A column whose groups the bootstrap resamples whole. Defaults likewise.
        time: A column of times, by which the bootstrap resamples blocks. Defaults likewise.
        seed: The random seed of the bootstrap.

    Returns:
        The columns of `by`, and then those of `Final.scores`. If a subgroup is too small, `low`
            and `high` are null, and `reason` says so.

    Raises:
        DataError: If a column is missing or invalid.

    Examples:
        >>> fitted = kd.fit("logistic", penguins[::2], target="species")
        >>> kd.evaluate(fitted, penguins[1::2], by="sex", metric="accuracy").columns
        ['sex', 'metric', 'value', 'low', 'high', 'baseline', 'method', 'reason']
    """
    key_names = list(dict.fromkeys([by] if isinstance(by, str) else by or ()))
    if not isinstance(frame, pl.LazyFrame):
        names = {name for name in getattr(frame, "columns", ()) if isinstance(name, str)}
        categorical = {column.name for column in fitted.schema.columns if column.is_category}
        frame = as_frame(frame, names - categorical)
    roles = resolve_roles(fitted, frame.collect_schema(), weight=weight, group=group, time=time)
    metrics = resolve_evaluation_metrics(fitted, metric)
    needed_names = {column.name for column in fitted.schema.columns}
    batches = _iter_batches(frame, needed_names.union(list_role_columns(roles), key_names))
    context = Context(seed)
    evaluation = predict_labeled_batches(fitted, batches, roles, key_names, context)
    if key_names:
        return evaluation.score_subgroups(metrics, context)
    return evaluation.score_overall(metrics, context)


class Evaluation(NamedTuple):
    """The predictions for the usable rows of a labeled table, and its drifted columns."""

    target: Target
    predictions: HoldoutPredictions
    keys: dict[str, pl.Series]
    drifts: list[Drift]

    def score_overall(
        self, metrics: Sequence[KeyedComponent[Metric]], context: Context
    ) -> pl.DataFrame:
        """Return the scores of all rows together."""
        scores = context.run_interruptibly(
            lambda: compute_test_scores(self.target, self.predictions, metrics, context, "")
        )
        return self._mask_unknown_baseline(build_score_frame(scores))

    def score_subgroups(
        self, metrics: Sequence[KeyedComponent[Metric]], context: Context, count_name: str = ""
    ) -> pl.DataFrame:
        """Return the scores by `keys`, with the row counts if `count_name` names their column."""
        scores = score_subgroups(
            self.target, self.predictions, self.keys, metrics, context, count_name
        )
        return self._mask_unknown_baseline(scores)

    def _mask_unknown_baseline(self, scores: pl.DataFrame) -> pl.DataFrame:
        if np.isnan(self.predictions.baseline_outputs).any():
            return scores.with_columns(baseline=pl.lit(None, pl.Float64))
        return scores


def resolve_evaluation_metrics(
    fitted: Fitted[Any], metric: MetricLike | Sequence[MetricLike] | None
) -> list[KeyedComponent[Metric]]:
    """Return the metrics that `metric` specifies, or the defaults for `fitted` if it is None."""
    target = fitted.schema.target
    if metric is None and fitted.threshold is not None:
        metric = [*get_default_metrics(target), "recall", "precision"]
    return resolve_metrics(ComponentCache(), metric, target)


def resolve_roles(
    fitted: Fitted[Any], column_names: Collection[str], **names_by_role: str | None
) -> ColumnRoles:
    """Return the roles. Each None is replaced by the training column, if the table has it."""
    summary, target = fitted.training_summary, fitted.schema.target
    roles: dict[str, Any] = dict(names_by_role)
    for role, consequence in _CONSEQUENCES_BY_ROLE.items():
        name = summary and getattr(summary.value, role)
        if name is None or roles[role] is not None:
            continue
        if name in column_names:
            roles[role] = name
        else:
            warn(f"The table lacks the model's {role} column {name!r}, so {consequence}.")
    return ColumnRoles(target.name, exposure=target.exposure, **roles)


def list_role_columns(roles: ColumnRoles) -> list[str]:
    """Return the names of the columns that scoring reads."""
    names = roles.target, roles.weight, roles.exposure, roles.group, roles.time
    return [name for name in names if name is not None]


def predict_labeled_batches(
    fitted: Fitted[Any],
    batches: Iterable[pl.DataFrame],
    roles: ColumnRoles,
    key_names: Sequence[str],
    context: Context,
) -> Evaluation:
    """Predict each batch, and warn of drift. Only the columns in `roles` and the keys are kept."""
    accumulator = _BatchAccumulator(fitted, roles, [*list_role_columns(roles), *key_names])
    with context.progress("rows scored") as advance:
        for batch in batches:
            accumulator.add_batch(batch, context)
            advance(batch.height)
    if not accumulator.row_count:
        raise DataError("The table has no rows to evaluate.")
    rows = roles.select_usable_rows(pl.concat(accumulator.frames, how="vertical_relaxed"))
    warn_unseen_categories(accumulator.unseen_counts, accumulator.unseen_examples)
    train_target = fitted.schema.target
    target = _extend_target(train_target, get_column(rows, train_target.name))
    summary = fitted.training_summary.value if fitted.training_summary else None
    baseline = summary.baseline_outputs if summary else np.full(train_target.n_outputs, math.nan)
    outputs = np.concatenate(accumulator.outputs)
    predictions = build_holdout_predictions(
        fitted, target, *_encode_split_roles(rows, roles), outputs, baseline
    )
    if accumulator.bounds:
        baseline_bounds = summary.baseline_bounds if summary else None
        predictions = attrs.evolve(
            predictions,
            bounds=np.concatenate(accumulator.bounds),
            baseline_bounds=np.full(2, math.nan) if baseline_bounds is None else baseline_bounds,
        )
    drifts = []
    if summary is None:
        warn(
            "This model has no summary of its training data, as in a file from kodachi 0.1. So "
            "`baseline` is null, drift is not checked, and the weight, group and time columns "
            "apply only if you name them. Fit the model again to add the summary."
        )
    else:
        columns = list_summarized_columns(fitted.schema.columns, train_target)
        effective_rows = count_effective_rows(rows.height, predictions.groups)
        drifts = detect_drift(columns, summary, accumulator.counts, effective_rows)
        _warn_drifts(drifts)
    keys = {name: get_column(rows, name) for name in key_names}
    return Evaluation(target, predictions, keys, drifts)


@attrs.define
class _BatchAccumulator:
    """The kept columns of all rows so far, and the outputs and histograms of the usable ones."""

    fitted: Fitted[Any]
    roles: ColumnRoles
    kept_names: list[str]
    row_count: int = 0
    frames: list[pl.DataFrame] = attrs.Factory(list)
    outputs: list[Floats] = attrs.Factory(list)
    bounds: list[Floats] = attrs.Factory(list)
    counts: Any = 0
    unseen_counts: Counter[str] = attrs.Factory(Counter)
    unseen_examples: dict[str, list[str]] = attrs.Factory(dict)

    def add_batch(self, batch: pl.DataFrame, context: Context) -> None:
        fitted, target = self.fitted, self.fitted.schema.target
        self.frames.append(pl.DataFrame({key: get_column(batch, key) for key in self.kept_names}))
        is_usable, exposure = self._find_usable_rows(batch), None
        if target.exposure is not None:
            exposure = read_exposure(batch, target.exposure, is_usable, self.row_count)[is_usable]
        self.row_count += batch.height
        if not is_usable.any():
            return
        rows = batch if is_usable.all() else batch.filter(pl.Series(is_usable))
        features, unseen_counts = encode_frame(rows, fitted.schema.columns, context)
        self.unseen_counts.update(unseen_counts)
        self.unseen_examples = get_unseen_examples(features) | self.unseen_examples
        outputs = predict_outputs(fitted.predictor, features, target, context)
        self.outputs.append(apply_exposure(outputs, exposure))
        if isinstance(fitted.predictor, IntervalPredictor):
            self.bounds.append(predict_bounds(fitted.predictor, features, exposure, context))
        if fitted.training_summary is not None:
            y = target.encode(get_column(rows, target.name))
            columns = append_target(features, target, y if exposure is None else y / exposure)
            self.counts += count_bins(columns, fitted.training_summary.value.keys)

    def _find_usable_rows(self, batch: pl.DataFrame) -> Booleans:
        """Mask as `select_usable_rows` does, which validates the whole table's rows later."""
        is_usable = ~is_missing(get_column(batch, self.roles.target))
        if self.roles.weight is not None:
            weights = get_column(batch, self.roles.weight)
            is_usable &= weights.cast(pl.Float64, strict=False).ne_missing(0)
        return is_usable.to_numpy()


def _iter_batches(frame: pl.DataFrame | pl.LazyFrame, names: set[str]) -> Iterator[pl.DataFrame]:
    batch_size = max(1, _BATCH_CELLS // len(names))
    if isinstance(frame, pl.DataFrame):
        return frame.iter_slices(batch_size)
    schema = frame.collect_schema()
    # If a column is missing, all are read, so that the error can suggest a similar name.
    if names <= schema.keys():
        frame = frame.select(pl.nth([index for index, name in enumerate(schema) if name in names]))
    return frame.collect_batches(chunk_size=batch_size)


def _encode_split_roles(rows: pl.DataFrame, roles: ColumnRoles) -> tuple[pl.DataFrame, ColumnRoles]:
    """Accept the groups and times that structure detection does: with gaps, or as ISO text."""
    groups = None if roles.group is None else encode_key(get_column(rows, roles.group))
    times = None
    if roles.time is not None:
        values = parse_text_times(get_column(rows, roles.time))
        times = None if is_text(values.dtype) else encode_key(values)  # `get_times` rejects text
    return apply_structure(rows, roles, Structure(), StructureCodes(groups, times))


def _extend_target(target: Target, labels: pl.Series) -> Target:
    """Return `target` with any new classes, unless the labels are encoded in another way."""
    if target.classes and (unknown := target.find_unknown_labels(labels)):
        if type(unknown[0]) is not type(target.classes[0]) or (target.encode(labels) < 0).all():
            raise DataError(
                f"The target {target.name!r} holds {format_names(unknown)}, but the model's "
                f"classes are {format_names(target.classes)}. Convert the labels to those."
            )
        if target.dtype.is_numeric():  # the training dtype may be too narrow for a new class
            target = attrs.evolve(target, dtype=pl.Series([*target.classes, *unknown]).dtype)
    return add_unseen_classes(target, labels)


def _warn_drifts(drifts: Sequence[Drift]) -> None:
    if not drifts:
        return
    described, others = drifts[:_MAX_DESCRIBED_DRIFTS], drifts[_MAX_DESCRIBED_DRIFTS:]
    suffix = f". So have {format_names(drift.column for drift in others)}" if others else ""
    warn(
        "The distributions of these columns have moved far from training: "
        f"{'; '.join(map(str, described))}{suffix}."
    )
