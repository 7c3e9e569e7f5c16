"""The wrapped model, and its out-of-fold predictions within one fit."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from kodachi.arrays import Floats, Indices
from kodachi.data import Dataset, Task
from kodachi.errors import PluginError, SettingError, capture_warnings
from kodachi.plugins import describe_component, registry, resolve_component
from kodachi.protocols import Fold, Model
from kodachi.resampling import make_folds
from kodachi.runtime import Context
from kodachi.settings import Validator

# More calibration rows than this barely change the result, so the remaining folds are skipped.
_SUFFICIENT_ROWS = 30_000


def resolve_model(model: Model[Any] | str) -> Model[Any]:
    return resolve_component(registry().models, model)


def supports_task(task: Task) -> Validator:
    """Return an attrs validator for a model, or its spec, that must support `task`."""

    def validate_model(instance: object, field: attrs.Attribute[Any], value: Any) -> None:
        if task not in (model := resolve_model(value)).tasks:
            raise SettingError(
                f"`{field.name}` must support {task}, but {describe_component(model)} does not."
            )

    return validate_model


def select_folds(data: Dataset, n_folds: int, seed: int) -> list[Fold]:
    """Return the last folds that together hold out enough rows, or none if there is no split."""
    folds = make_folds(data, n_folds, seed)
    # With rare classes, the rows outside the majority class are what limits a calibrator.
    is_counted = np.ones(data.n_rows, np.bool_)
    if data.target.classes:
        is_counted = data.y != np.bincount(data.y).argmax()
    row_counts = np.cumsum([is_counted[fold.held_out].sum() for fold in reversed(folds)])
    return folds[-1 - int(np.searchsorted(row_counts, _SUFFICIENT_ROWS)) :]


def get_held_out_rows(folds: Sequence[Fold]) -> Indices:
    return np.concatenate([fold.held_out for fold in folds])


def predict_out_of_fold(
    model: Model[Any], data: Dataset, folds: Sequence[Fold], context: Context
) -> Floats:
    """Return the outputs for the rows of `get_held_out_rows(folds)`."""
    outputs: dict[int, Floats] = {}
    with context.progress("Calibration folds", len(folds)) as advance:

        def save_outputs(index: int, fold_outputs: Floats) -> None:
            outputs[index] = fold_outputs
            advance(1)

        context.distribute(_predict_fold, (model, data, folds), range(len(folds)), save_outputs)
    return np.concatenate([outputs[index] for index in range(len(folds))])


def _predict_fold(
    shared: tuple[Model[Any], Dataset, Sequence[Fold]], index: int, context: Context
) -> Floats:
    model, data, folds = shared
    train_rows, held_out_rows = folds[index]
    with capture_warnings(include_third_party=True):  # the fit on all rows emits those that matter
        predictor = model.fit(data.take(train_rows), context)
        outputs: Floats = predictor.predict(data.features.take(held_out_rows), context)
    context.raise_if_cancelled()  # a cancelled kernel returns a partial result
    if not np.isfinite(outputs).all():
        raise PluginError(f"The predictions of {describe_component(model)} are not all finite.")
    return outputs
