"""Conformance checks for a `Model`."""

import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any
from unittest import SkipTest

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.data import Dataset
from kodachi.data.dataset import normalize_weights
from kodachi.fitting.baseline import Baseline
from kodachi.fitting.fit import fit_predictor
from kodachi.fitting.fitted_model import Fitted, load
from kodachi.fitting.outputs import predict_outputs
from kodachi.plugins import registry
from kodachi.protocols import Explainable, Model, RowPredictor, SharesWork
from kodachi.runtime import Context
from kodachi.testing import estimator_checks
from kodachi.testing.check import is_close, is_identical, require, skip_if_rejected
from kodachi.testing.datasets import Problem, get_problems
from kodachi.testing.estimator_checks import EstimatorAdapter, FitCase

_WEIGHT_RATIO = 9
_MIN_PREDICTION_SHIFT = 0.01


class ModelAdapter(EstimatorAdapter):
    component: Model[Any]

    @property
    def problems(self) -> Collection[Problem]:
        return get_problems(self.component.tasks)

    def fit(self, data: Dataset, context: Context) -> Any:
        return fit_predictor(self.component, data, context)

    def compute_outputs(self, fitted: Any, data: Dataset, context: Context) -> Floats:
        outputs = predict_outputs(fitted, data.features, data.target, context)
        require(
            outputs.dtype == np.float64 and np.isfinite(outputs).all(),
            "The predictions are not all finite float64",
            "Handle NaN, which marks a missing value in any feature",
        )
        require(
            data.task == "regression"
            or (outputs.min() >= 0 and is_close(outputs.sum(axis=1), np.ones(data.n_rows))),
            "The classification outputs are not probabilities",
            "Return values from 0 to 1 that sum to 1 in each row",
        )
        return outputs

    def save_and_load(self, fitted: Any, data: Dataset) -> Any:
        with tempfile.TemporaryDirectory() as directory:
            Fitted(fitted, data.schema, "checked").save(Path(directory, "model.kodachi"))
            return load(Path(directory, "model.kodachi")).predictor


def make_host_estimator(name: str, **params: object) -> ModelAdapter:
    """Return the model that runs an impurity, a splitter or a loss, which cannot run alone."""
    if name not in registry().models:
        raise SkipTest(f"This check runs inside the model {name!r}, which is not installed.")
    return ModelAdapter(registry().models.make(name, **params))


def _compute_error(outputs: Floats, data: Dataset) -> float:
    """Return the mean squared error of predicted values or probabilities."""
    truth = np.eye(outputs.shape[1])[data.y] if data.target.classes else data.y[:, np.newaxis]
    return _compute_squared_distance(outputs, truth)


def _compute_squared_distance(first: Floats, second: Floats) -> float:
    return float(((first - second) ** 2).sum(axis=1).mean())


def check_beats_baseline(estimator: EstimatorAdapter) -> None:
    if isinstance(estimator.component, Baseline):
        raise SkipTest("The component is the baseline.")
    for case in estimator.cases:
        error = _compute_error(case.outputs, case.query)
        baseline_error = _compute_error(
            ModelAdapter(Baseline()).fit_apply(case.data, case.query), case.query
        )
        require(
            error < baseline_error * (1 - 1e-6),
            f"On an easy problem ({case.problem}) the squared error is {error:.3g}, "
            f"and the baseline's is {baseline_error:.3g}",
            "Check the signs, and that output column k is for the class with code k",
        )


def check_sample_weights(estimator: EstimatorAdapter) -> None:
    with skip_if_rejected():
        _require_weight_effect(
            estimator,
            "weights",
            lambda sample_weight: normalize_weights(sample_weight.astype(np.float64)),
        )


def check_sample_counts(estimator: EstimatorAdapter) -> None:
    _require_weight_effect(
        estimator, "counts", lambda sample_weight: sample_weight.astype(np.int32)
    )


def _require_weight_effect(
    estimator: EstimatorAdapter, field: str, convert: Callable[[Any], Any]
) -> None:
    """Duplicate each row with opposite targets, and require a shift toward the heavier copy."""
    for case in estimator.cases:
        low, high = case.data.y.min(), case.data.y.max()
        duplicated = case.data.take(np.repeat(np.arange(case.data.n_rows), 2))
        is_high = np.arange(duplicated.n_rows) % 2 == 1
        duplicated = attrs.evolve(duplicated, y=np.where(is_high, high, low))
        low_mean, high_mean = (
            estimator.fit_apply(
                attrs.evolve(duplicated, **{field: convert(sample_weight)}), case.query
            )[:, -1].mean()
            for sample_weight in (
                np.where(is_high, 1, _WEIGHT_RATIO),
                np.where(is_high, _WEIGHT_RATIO, 1),
            )
        )
        require(
            high_mean - low_mean > _MIN_PREDICTION_SHIFT,
            f"The model ignores `data.{field}` ({case.problem}): rows with {_WEIGHT_RATIO} times "
            "the weight of others do not shift its predictions",
            "Weight each row by `data.mass`, which is its weight times its count",
        )


def check_column_order_invariance(estimator: EstimatorAdapter) -> None:
    def reverse_columns(data: Dataset) -> Dataset:
        return attrs.evolve(
            data, features=data.features.select(range(data.features.n_columns)[::-1])
        )

    for case in estimator.cases:
        outputs = estimator.fit_apply(reverse_columns(case.data), reverse_columns(case.query))
        # Tie-breaking and sampling may change, which has about the effect of a different seed.
        seed_distance = _compute_squared_distance(
            estimator.fit_apply(case.data, case.query, seed=1), case.outputs
        )
        error = min(_compute_error(outputs, case.query), _compute_error(case.outputs, case.query))
        require(
            _compute_squared_distance(outputs, case.outputs) <= 4 * seed_distance + error / 2,
            f"The predictions depend on the column order ({case.problem})",
            "Treat every column alike, or find one by name with `features.index(name)`",
        )


def check_predict_row(estimator: EstimatorAdapter) -> None:
    for case in _get_cases_implementing(estimator, RowPredictor):
        for values, outputs in zip(case.query.features.matrix()[:20], case.outputs, strict=False):
            require(
                is_identical(case.fitted.predict_row(values.copy()), outputs),
                "`predict_row` and `predict` are not bit-identical",
                "Do the same arithmetic in the same order in both, or drop `predict_row`",
            )


def _compute_softmax(scores: Floats) -> Floats:
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
    probabilities: Floats = exponentials / exponentials.sum(axis=1, keepdims=True)
    return probabilities


_INVERSE_LINKS: dict[str, Callable[[Floats], Floats]] = {
    "value": lambda sums: sums,
    "probability": lambda sums: sums,
    "log odds": lambda sums: 1 / (1 + np.exp(-sums)),
    "log value": np.exp,
    "softmax score": _compute_softmax,
}


def check_contributions_additivity(estimator: EstimatorAdapter) -> None:
    for case in _get_cases_implementing(estimator, Explainable):
        values, base, scale = case.fitted.contributions(case.query.features, Context())
        require(
            scale in _INVERSE_LINKS, f"`scale` is {scale!r}", f"Use one of {list(_INVERSE_LINKS)}"
        )
        require(
            values.shape[2:] == (case.query.features.n_columns,)
            and is_close(
                _INVERSE_LINKS[scale](base + values.sum(axis=2)),
                case.outputs[:, -values.shape[1] :],
            ),
            f"The contributions do not sum to the predictions, as {scale} ({case.problem})",
            "Return an array of rows by outputs by columns, and the remainder as the base value",
        )


def _get_cases_implementing(estimator: EstimatorAdapter, protocol: type) -> list[FitCase]:
    if cases := [case for case in estimator.cases if isinstance(case.fitted, protocol)]:
        return cases
    raise SkipTest(f"The predictor does not implement the optional {protocol.__name__} protocol.")


def check_predict_together(estimator: EstimatorAdapter) -> None:
    model = estimator.component
    if not isinstance(model, SharesWork):
        raise SkipTest("The model does not implement the optional SharesWork protocol.")
    for case in estimator.cases:
        results = model.predict_together([model] * 2, case.data, [case.query.features], Context())
        require(
            len(results) == 2 and all(is_identical(result[0], case.outputs) for result in results),
            "`predict_together` differs from a separate fit",
            "For each variant and query, return outputs bit-identical to those of a separate fit",
        )


CHECKS = {
    **estimator_checks.CHECKS,
    "learns": check_beats_baseline,
    "weights": check_sample_weights,
    "counts": check_sample_counts,
    "column_order": check_column_order_invariance,
    "one_row": check_predict_row,
    "contributions": check_contributions_additivity,
    "shared_work": check_predict_together,
}
