"""The `Calibrated` model: any classifier, with its probabilities calibrated out of fold."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, cast

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.data import Column, Dataset, Features, Schema, Task
from kodachi.errors import DataError
from kodachi.graph import Expression
from kodachi.limits import MAX_FOLDS
from kodachi.plugins import dump, get_nested_search_space, restore
from kodachi.protocols import Model, Predictor, RowPredictor, SearchSpace, State, build_graph
from kodachi.resampling import make_folds
from kodachi.runtime import Context
from kodachi.settings import one_of, whole
from kodachi_calibration.calibrators import CALIBRATORS, Calibrator, IdentityCalibrator, Method
from kodachi_calibration.out_of_fold import (
    get_held_out_rows,
    predict_out_of_fold,
    resolve_model,
    select_folds,
    supports_task,
)

_SELECTION_FOLDS = 5
# The gain that changing the probabilities at all requires, so that it rarely does harm.
_IDENTITY_STANDARD_ERRORS = 2
_MIN_PROBABILITY = 1e-15  # as in the `log_loss` metric


@attrs.frozen(kw_only=True)
class Calibrated:
    """A classifier whose probabilities are calibrated on its out-of-fold predictions.

    The classifier is then refitted on all rows. The folds respect groups and time.

    Args:
        model: The classifier, as an object or a spec.
        method: "temperature", "sigmoid" or "isotonic". "auto" selects one by cross-validated log
            loss, and leaves the probabilities unchanged unless it gains two standard errors.
        cv: The number of cross-validation folds.

    Raises:
        SettingError: If `model` is not a classifier.

    Examples:
        >>> model = kd.model("calibrated", model="tree", method="sigmoid")
        >>> kd.fit(model, penguins, target="sex").predictor.method
        'sigmoid'
    """

    stored_name: ClassVar[str] = "kodachi_calibration.Calibrated"
    model: Model[Any] | str = attrs.field(
        default="boosting", validator=supports_task("classification")
    )
    method: Literal["auto", "temperature", "sigmoid", "isotonic"] = attrs.field(
        default="auto", validator=one_of("auto", "temperature", "sigmoid", "isotonic")
    )
    cv: int = attrs.field(default=5, validator=whole(2, at_most=MAX_FOLDS))

    @property
    def tasks(self) -> tuple[Task, ...]:
        return ("classification",)

    def fit(self, data: Dataset, context: Context) -> CalibratedPredictor:
        data, model = data.drawn(), resolve_model(self.model)
        calibrator = self._fit_calibrator(model, data, context)
        return _build_predictor(model.fit(data, context), calibrator)

    def get_search_space(self, data: Dataset) -> SearchSpace:
        return get_nested_search_space("model", resolve_model(self.model), data)

    def candidates(self, data: Dataset) -> Sequence[Model[Predictor]]:
        """Return no candidates: a wrapper stays out of the default comparison."""
        return ()

    def _fit_calibrator(self, model: Model[Any], data: Dataset, context: Context) -> Calibrator:
        folds = select_folds(data, self.cv, context.seed)
        if not folds and self.method == "auto":
            return IdentityCalibrator()
        if not folds:
            raise DataError(
                f"method={self.method!r} needs held-out rows, but the training set cannot be "
                "split. Add rows, groups or times."
            )
        probabilities = predict_out_of_fold(model, data, folds, context)
        held_out = data.take(get_held_out_rows(folds))
        method = self.method
        calibrator_class = (
            _select_calibrator(probabilities, held_out, context)
            if method == "auto"
            else CALIBRATORS[method]
        )
        return calibrator_class.fit(probabilities, held_out.y, held_out.mass)


def _select_calibrator(probabilities: Floats, data: Dataset, context: Context) -> type[Calibrator]:
    """Return the best method, where one with more parameters must gain beyond noise."""
    if not (folds := make_folds(data, _SELECTION_FOLDS, context.seed)):
        return IdentityCalibrator
    rows = get_held_out_rows(folds)

    def compute_losses(calibrator_class: type[Calibrator]) -> Floats:
        outputs = []
        for train, held_out in folds:
            context.raise_if_cancelled()
            calibrator = calibrator_class.fit(probabilities[train], data.y[train], data.mass[train])
            calibrated = calibrator.transform(probabilities[held_out])
            outputs.append(calibrated[np.arange(len(held_out)), data.y[held_out]])
        return -np.log(np.maximum(np.concatenate(outputs), _MIN_PROBABILITY))

    sample_weight = data.mass[rows]
    clusters = np.arange(len(rows)) if data.groups is None else data.groups[rows]
    identity_class, *other_classes = CALIBRATORS.values()
    # A true class with probability 0 has infinite log loss, so any method is an improvement.
    is_loss_finite = probabilities[np.arange(data.n_rows), data.y].all()
    best_class = identity_class if is_loss_finite else other_classes.pop(0)
    best_losses = compute_losses(best_class)
    for calibrator_class in other_classes:
        losses = compute_losses(calibrator_class)
        gains = best_losses - losses
        deviations = sample_weight * (gains - np.average(gains, weights=sample_weight))
        standard_error = np.sqrt(np.square(np.bincount(clusters, deviations)).sum())
        margin = _IDENTITY_STANDARD_ERRORS if best_class is identity_class else 1
        if (sample_weight * gains).sum() > margin * standard_error:
            best_class, best_losses = calibrator_class, losses
    return best_class


@attrs.frozen(eq=False)
class CalibratedPredictor:
    """A fitted `Calibrated`: a classifier, and a monotone map of its probabilities.

    Args:
        predictor: The fitted classifier.
        calibrator: The map, whose `transform` takes and returns probabilities.

    Examples:
        >>> fitted = kd.fit("calibrated(model='logistic')", penguins, target="sex")
        >>> type(fitted.predictor.predictor).__module__
        'kodachi_logistic.predictors'
    """

    kind: ClassVar[str] = "calibrated"
    version: ClassVar[int] = 1

    predictor: Predictor
    calibrator: Calibrator

    @property
    def method(self) -> Method:
        """The method in use: "identity", "temperature", "sigmoid" or "isotonic"."""
        return self.calibrator.method

    def predict(self, features: Features, context: Context) -> Floats:
        return self.calibrator.transform(self.predictor.predict(features, context))

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        return self.calibrator.transform_expression(build_graph(self.predictor, inputs, columns))

    def to_state(self) -> State:
        arrays, parts = self.calibrator.get_arrays(), [dump(self.predictor)]
        return State(self.kind, self.version, {"method": self.method}, arrays, parts)

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> CalibratedPredictor:
        method = state.value("method", str)
        state.require(method in CALIBRATORS, f"'method' must be one of {list(CALIBRATORS)}")
        state.require(len(state.parts) == 1, "it must hold one predictor")
        state.require(schema.target.classes, "its target must have classes")
        calibrator = CALIBRATORS[method].from_state(state, schema.target.n_outputs)
        return _build_predictor(restore(state.parts[0], schema, Predictor), calibrator)


@attrs.frozen(eq=False)
class _RowCalibratedPredictor(CalibratedPredictor):
    def predict_row(self, values: Floats) -> Floats:
        return self.calibrator.transform(cast("RowPredictor", self.predictor).predict_row(values))


def _build_predictor(predictor: Predictor, calibrator: Calibrator) -> CalibratedPredictor:
    """Return a calibrated predictor that is a `RowPredictor` if `predictor` is one."""
    has_row_path = isinstance(predictor, RowPredictor)
    return (_RowCalibratedPredictor if has_row_path else CalibratedPredictor)(predictor, calibrator)
