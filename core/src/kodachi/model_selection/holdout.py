"""Evaluate a model on the test set and record each evaluation. No other module reads those rows."""

import datetime as dt
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Codes, Floats, Indices
from kodachi.data import Target
from kodachi.data.dataset import normalize_weights
from kodachi.data.exposure import apply_exposure
from kodachi.data.frames import get_column
from kodachi.data.roles import ColumnRoles
from kodachi.errors import StudyError, capture_warnings, format_names, warn
from kodachi.fitting.fitted_model import Fitted
from kodachi.fitting.outputs import choose_classes, predict_bounds, predict_outputs
from kodachi.model_selection.candidates import KeyedComponent
from kodachi.model_selection.confidence_intervals import (
    Interval,
    compute_confidence_interval,
    compute_gain_interval,
)
from kodachi.model_selection.cross_validation import TrainingSet
from kodachi.model_selection.prediction_intervals import compute_interval_scores
from kodachi.model_selection.records import (
    ComponentKey,
    HoldoutEvaluation,
    HoldoutPredictions,
    Score,
    Threshold,
)
from kodachi.model_selection.run_store import RunStore
from kodachi.protocols import IntervalPredictor, Metric, Needs, Outcomes, Rows
from kodachi.runtime import Context
from kodachi.scoring import score_outcomes

_TEST_SET_LOCATION = "on the test set"


class EvaluationRequest(NamedTuple):
    model: ComponentKey
    threshold: Threshold | None
    reopen_reason: str | None
    board_number: int | None
    coverage: float | None = None


class RefitResult(NamedTuple):
    """The inputs of a test set evaluation, all computed from the training set alone."""

    fitted: Fitted[Any]
    baseline_outputs: Floats
    metrics: Sequence[KeyedComponent[Metric]]
    notes: Sequence[str]
    baseline_bounds: Floats | None = None


@attrs.frozen(eq=False, repr=False)
class HoldoutSet:
    """The test set. No result is returned before its evaluation is recorded in the store."""

    _table: pl.DataFrame
    _test_indices: Indices
    _roles: ColumnRoles
    _store: RunStore

    @property
    def n_rows(self) -> int:
        return len(self._test_indices)

    def extend_training_set(self, training: TrainingSet) -> TrainingSet:
        """Return a training set of every row in table order, for a refit after the evaluation."""
        labels = get_column(self._table, training.target.name)
        with capture_warnings():  # the evaluation has already reported the test set's new classes
            target = add_unseen_classes(training.target, labels)
        return attrs.evolve(training, rows=self._table, target=target, folds=())

    def get_evaluated_column(self, name: str) -> pl.Series:
        """Return a column, for describing an evaluation that is already recorded."""
        return get_column(self._table, name).gather(self._test_indices).alias(name)

    def evaluate_model(
        self, request: EvaluationRequest, refit_model: Callable[[], RefitResult], context: Context
    ) -> HoldoutEvaluation:
        """Return the stored evaluation for `request`, or else evaluate on the test set."""
        evaluation = predictions = refit = None
        while True:  # repeats only if another process or thread saved an evaluation first
            previous = self._store.load_evaluations()
            same_predictions = _find_evaluations(request, previous)
            if (stored_evaluation := self._match_coverage(request, same_predictions)) is not None:
                return stored_evaluation
            # Another coverage leaves the predictions unchanged, so it cannot bias their scores.
            is_reopening = bool(previous) and not same_predictions
            if is_reopening:
                _check_reopen_reason(request, previous[-1])
            if evaluation is None or predictions is None or refit is None:
                refit = refit_model()
                evaluation, predictions = self._compute_evaluation(request, refit, context)
            reason = request.reopen_reason if is_reopening else None
            evaluation = attrs.evolve(evaluation, number=len(previous) + 1, reason=reason)
            if self._store.save_evaluation(evaluation, predictions, refit.fitted):
                return evaluation

    def _match_coverage(
        self, request: EvaluationRequest, evaluations: Sequence[HoldoutEvaluation]
    ) -> HoldoutEvaluation | None:
        """Return the evaluation with the requested coverage. None keeps the current intervals."""
        if request.coverage is not None:
            return next((each for each in evaluations if each.coverage == request.coverage), None)
        selected_number = self._store.load_selected_number()
        return max(
            evaluations,
            key=lambda each: (each.number == selected_number, each.number),
            default=None,
        )

    def _compute_evaluation(
        self, request: EvaluationRequest, refit: RefitResult, context: Context
    ) -> tuple[HoldoutEvaluation, HoldoutPredictions]:
        with capture_warnings() as warning_messages:
            train_target = refit.fitted.schema.target
            rows = self._table[self._test_indices]
            target = add_unseen_classes(train_target, get_column(rows, train_target.name))
            predictions = self._predict_test_set(rows, refit, target, context)
            evaluation = HoldoutEvaluation(
                number=0,  # assigned, with `reason`, when the evaluation is saved
                time=dt.datetime.now(dt.UTC).isoformat(timespec="seconds"),
                model=request.model,
                threshold=request.threshold,
                reason=None,
                board_number=request.board_number,
                classes=target.classes,
                positive=target.positive,
                scores=(),
                notes=(),
                coverage=request.coverage,
            )
            scores = compute_test_scores(evaluation, predictions, refit.metrics, context)
        notes = (*refit.notes, *warning_messages)
        return attrs.evolve(evaluation, scores=scores, notes=notes), predictions

    def _predict_test_set(
        self, rows: pl.DataFrame, refit: RefitResult, target: Target, context: Context
    ) -> HoldoutPredictions:
        fitted, train_target = refit.fitted, refit.fitted.schema.target
        features, exposure, bounds = fitted.encode(rows), train_target.get_exposure(rows), None
        outputs = predict_outputs(fitted.predictor, features, train_target, context)
        outputs = apply_exposure(outputs, exposure)
        if isinstance(fitted.predictor, IntervalPredictor):
            bounds = predict_bounds(fitted.predictor, features, exposure, context)
        context.raise_if_cancelled()
        predictions = build_holdout_predictions(
            fitted, target, rows, self._roles, outputs, refit.baseline_outputs
        )
        return attrs.evolve(predictions, bounds=bounds, baseline_bounds=refit.baseline_bounds)


def build_holdout_predictions(
    fitted: Fitted[Any],
    target: Target,
    rows: pl.DataFrame,
    roles: ColumnRoles,
    outputs: Floats,
    baseline_outputs: Floats,
) -> HoldoutPredictions:
    """Return predictions over the classes of `target`, a superset of the model's classes."""
    train_target = fitted.schema.target
    codes = np.array([target.classes.index(label) for label in train_target.classes], np.int32)
    labels = None
    if target.classes:
        labels = codes[choose_classes(outputs, train_target, fitted.threshold)]
    return HoldoutPredictions(
        truth=target.encode(get_column(rows, target.name)),
        outputs=_expand_outputs(outputs, codes, target),
        baseline_outputs=_expand_outputs(baseline_outputs[np.newaxis], codes, target)[0],
        labels=labels,
        weights=normalize_weights(roles.get_weights(rows)),
        groups=roles.get_groups(rows),
        time=roles.get_times(rows),
        exposure=train_target.get_exposure(rows),
    )


def build_holdout_outcomes(
    evaluation: HoldoutEvaluation | Target,
    predictions: HoldoutPredictions,
    needs: Needs | None = None,
) -> Outcomes:
    """Return the test targets with probabilities or values, or with labels if `needs` says so."""
    classes = evaluation.classes
    predicted: AnyArray = predictions.outputs if classes else predictions.outputs[:, 0]
    if needs == "labels" and predictions.labels is not None:
        predicted = predictions.labels
    truth, weights = predictions.truth, predictions.weights
    return Outcomes(truth, predicted, weights, len(classes), evaluation.positive, classes)


def compute_test_scores(
    evaluation: HoldoutEvaluation | Target,
    predictions: HoldoutPredictions,
    metrics: Sequence[KeyedComponent[Metric]],
    context: Context,
    location: str = _TEST_SET_LOCATION,
) -> tuple[Score, ...]:
    """Return each metric's test score, with its confidence interval and the baseline's score.

    `location` is a phrase for warnings. Only the test set gets the verdict's gain interval.
    """
    n_rows = len(predictions.truth)
    outputs = apply_exposure(
        np.tile(predictions.baseline_outputs, (n_rows, 1)), predictions.exposure
    )
    labels = None if predictions.labels is None else outputs.argmax(axis=1).astype(np.int32)
    baseline_predictions = attrs.evolve(predictions, outputs=outputs, labels=labels)
    rows = Rows(n_rows, None, predictions.groups, predictions.time)
    has_baseline = not np.isnan(predictions.baseline_outputs).any()
    scores: list[Score] = []
    for keyed_metric in metrics:
        context.raise_if_cancelled()
        name, metric = keyed_metric.key.name, keyed_metric.component
        outcomes = build_holdout_outcomes(evaluation, predictions, metric.needs)
        with capture_warnings() as warning_messages:
            value = score_outcomes(metric, outcomes, location)
        for message in warning_messages:
            warn(message)
        if math.isfinite(value):
            interval = compute_confidence_interval(metric, outcomes, value, rows, context)
        else:
            interval = Interval(reason=next(iter(warning_messages), "The score is not finite."))
        baseline_outcomes = build_holdout_outcomes(evaluation, baseline_predictions, metric.needs)
        baseline = score_outcomes(metric, baseline_outcomes, None) if has_baseline else math.nan
        gain = Interval()
        if keyed_metric is metrics[0] and location == _TEST_SET_LOCATION:
            gain = compute_gain_interval(metric, outcomes, baseline_outcomes, rows, context)
        low, high, method, reason = interval
        scores.append(
            Score(
                name, value, low, high, baseline, method, reason, metric.better, gain.low, gain.high
            )
        )
    return (*scores, *compute_interval_scores(predictions, context))


def _find_evaluations(
    request: EvaluationRequest, evaluations: Sequence[HoldoutEvaluation]
) -> list[HoldoutEvaluation]:
    """Return the evaluations with the same model hash and threshold value as `request`."""

    def make_key(item: EvaluationRequest | HoldoutEvaluation) -> tuple[str, float | None]:
        return item.model.component_hash, item.threshold.value if item.threshold else None

    return [each for each in evaluations if make_key(each) == make_key(request)]


def _check_reopen_reason(request: EvaluationRequest, latest: HoldoutEvaluation) -> None:
    if request.reopen_reason is not None:
        return
    threshold_text = f" at threshold {latest.threshold.value:.4g}" if latest.threshold else ""
    is_modified = (
        latest.model.description == request.model.description
        and latest.model.component_hash != request.model.component_hash
    )
    hint = " This model has the same name but different code or parameters." if is_modified else ""
    raise StudyError(
        f"The test set was already evaluated for {latest.model.name}{threshold_text}.{hint} "
        "Selecting another model or threshold after seeing the test score biases that score. To "
        "proceed anyway, pass a reason as `reopen`; it is recorded and shown in the report."
    )


def add_unseen_classes(target: Target, test_labels: pl.Series) -> Target:
    """Return `target` with the classes that occur only in the test set added."""
    if not target.classes:
        return target
    unseen_classes = target.find_unknown_labels(test_labels)
    if not unseen_classes:
        return target
    warn(
        "The test set has classes that are not in the training set, so their rows count as "
        f"misclassified: {format_names(unseen_classes)}."
    )
    classes = tuple(sorted((*target.classes, *unseen_classes)))
    positive = None if target.positive is None else classes.index(target.classes[target.positive])
    return attrs.evolve(target, classes=classes, positive=positive)


def _expand_outputs(outputs: Floats, class_codes: Codes, target: Target) -> Floats:
    """Return `outputs` with a column of zeros for each class that is not in `class_codes`."""
    expanded = np.zeros((len(outputs), target.n_outputs))
    expanded[:, class_codes if target.classes else [0]] = outputs
    return expanded
