"""Prediction intervals in a study: their calibration on out-of-fold rows, and their test scores."""

from typing import Any, NamedTuple

import attrs
import numpy as np

from kodachi.arrays import Floats, Indices
from kodachi.data import Dataset, Target
from kodachi.errors import PluginError, SettingError
from kodachi.fitting.fitted_model import Fitted
from kodachi.fitting.outputs import scale_bounds
from kodachi.fitting.summarization import add_baseline_bounds
from kodachi.model_selection.confidence_intervals import compute_confidence_interval
from kodachi.model_selection.records import HoldoutPredictions, Score
from kodachi.plugins import registry
from kodachi.protocols import Better, CalibratesIntervals, Needs, Outcomes, Rows
from kodachi.runtime import Context

_CALIBRATOR_NAME = "conformal"


class IntervalCalibration(NamedTuple):
    """A model's out-of-fold `outputs`, and the `calibrator` that turns them into intervals."""

    calibrator: CalibratesIntervals
    row_indices: Indices
    outputs: Floats

    def add_intervals(self, fitted: Fitted[Any], data: Dataset, context: Context) -> Fitted[Any]:
        """Return `fitted` with intervals. It was fitted on `data`, which `row_indices` index."""
        predictor = self.calibrator.calibrate_intervals(
            fitted.predictor, data.take(self.row_indices), self.outputs, context
        )
        context.raise_if_cancelled()  # a cancelled kernel returns an incomplete result
        return add_baseline_bounds(attrs.evolve(fitted, predictor=predictor), data)


def make_interval_calibrator(coverage: float, target: Target) -> CalibratesIntervals:
    if target.classes:
        raise SettingError(
            f"`coverage` requires a regression target, but {target.name!r} has classes. For "
            "reliable probabilities, use the model 'calibrated'."
        )
    calibrator = registry().models.make(_CALIBRATOR_NAME, coverage=coverage)
    if not isinstance(calibrator, CalibratesIntervals):
        raise PluginError(f"The model {_CALIBRATOR_NAME!r} has no `calibrate_intervals` method.")
    return calibrator


@attrs.frozen
class _Mean:
    """The metric that averages `predicted`, so that a mean gets a confidence interval."""

    better: Better
    is_proportion: bool
    needs: Needs = "values"

    def score(self, outcomes: Outcomes) -> float:
        return float(np.average(outcomes.predicted, weights=outcomes.weights))

    def trials(self, outcomes: Outcomes) -> int | None:
        return len(outcomes.truth) if self.is_proportion and outcomes.weights is None else None


def compute_interval_scores(predictions: HoldoutPredictions, context: Context) -> list[Score]:
    """Return the scores `coverage` and `mean_width`, or none if the model has no intervals."""
    if predictions.bounds is None or predictions.baseline_bounds is None:
        return []
    truth = predictions.truth
    rows = Rows(len(truth), None, predictions.groups, predictions.time)
    baseline_bounds = np.tile(predictions.baseline_bounds, (len(truth), 1))
    lower, upper = np.stack(
        [predictions.bounds, scale_bounds(baseline_bounds, predictions.exposure)]
    ).transpose(2, 0, 1)
    is_covered = (lower <= truth) & (truth <= upper)
    scores = []
    for name, metric, row_values in (
        ("coverage", _Mean("higher", is_proportion=True), is_covered.astype(np.float64)),
        ("mean_width", _Mean("lower", is_proportion=False), upper - lower),
    ):
        outcomes, baseline = (Outcomes(truth, values, predictions.weights) for values in row_values)
        value = metric.score(outcomes)
        low, high, method, reason = compute_confidence_interval(
            metric, outcomes, value, rows, context
        )
        if metric.is_proportion and high is not None:
            high = min(high, 1.0)
        scores.append(
            Score(name, value, low, high, metric.score(baseline), method, reason, metric.better)
        )
    return scores
