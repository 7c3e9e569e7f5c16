"""The `Ensemble` model: a weighted combination of any models."""

import math
from collections.abc import Collection, Iterable, Sequence
from numbers import Real
from typing import Any, ClassVar, Literal

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.data import Dataset, Task
from kodachi.errors import SettingError
from kodachi.limits import MAX_CANDIDATES, MAX_FOLDS
from kodachi.plugins import describe_component, get_nested_search_space, registry, resolve_component
from kodachi.protocols import Dimension, Model, Predictor, SearchSpace
from kodachi.resampling import make_folds
from kodachi.runtime import Context
from kodachi.settings import make_validator, one_of, whole
from kodachi_ensemble.combiner import build_average, build_stack
from kodachi_ensemble.cross_validation import DatasetValidator
from kodachi_ensemble.out_of_fold import OutOfFold, compute_prior
from kodachi_ensemble.predictor import EnsemblePredictor, build_predictor
from kodachi_ensemble.weights import fit_greedy_weights, fit_stack_weights

COMPLEXITY_RANK = 7


def convert_to_tuple(value: Any) -> Any:
    """Convert a list or an array, and leave anything else to the validator."""
    return tuple(value) if isinstance(value, list | np.ndarray) else value


def is_model_list(value: object) -> bool:
    return isinstance(value, tuple) and 0 < len(value) <= MAX_CANDIDATES


MODEL_LIST_DESCRIPTION = f"a list of 1 to {MAX_CANDIDATES:,} models"


def _is_weight_list(value: object) -> bool:
    return isinstance(value, tuple) and all(
        isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in value
    )


def resolve_models(specs: Iterable[Model[Any] | str]) -> list[Model[Any]]:
    return [resolve_component(registry().models, spec) for spec in specs]


@attrs.frozen(kw_only=True)
class Ensemble:
    """A weighted combination of models, with weights fitted to their out-of-fold predictions.

    The members with a positive weight are then refitted on all rows. Weights minimize log loss,
    or squared error for regression.

    Args:
        models: The members, as objects or specs.
        method: "greedy" averages with weights from forward selection. "mean" averages with equal
            weights, and needs no cross-validation. "stacking" fits non-negative weights of any
            sum, to log probabilities for classification, and so calibrates them too.
        weights: A fixed weight for each member, which replaces the cross-validation.
        cv: The number of cross-validation folds.

    Raises:
        SettingError: If a member is unknown, or the members have no task in common.

    Examples:
        >>> model = kd.model("ensemble", models=["logistic", "tree(max_depth=2)"])
        >>> kd.fit(model, penguins, target="species").predict(penguins)[0]
        'Adelie'
    """

    stored_name: ClassVar[str] = "kodachi_ensemble.Ensemble"
    models: tuple[Model[Any] | str, ...] = attrs.field(
        default=("boosting", "extra_trees"),
        converter=convert_to_tuple,
        validator=make_validator(is_model_list, MODEL_LIST_DESCRIPTION),
    )
    method: Literal["greedy", "mean", "stacking"] = attrs.field(
        default="greedy", validator=one_of("greedy", "mean", "stacking")
    )
    weights: tuple[float, ...] | None = attrs.field(
        default=None,
        converter=convert_to_tuple,
        validator=make_validator(
            _is_weight_list, "a list of finite numbers of at least 0", or_none=True
        ),
    )
    cv: int = attrs.field(default=5, validator=whole(2, at_most=MAX_FOLDS))

    def __attrs_post_init__(self) -> None:
        if not self.tasks:
            raise SettingError("`models` mixes classifiers and regressors. Keep those of one task.")
        if self.weights is not None and len(self.weights) != len(self.models):
            raise SettingError(
                f"`weights` has length {len(self.weights):,}, but `models` has length "
                f"{len(self.models):,}. They must be equal."
            )
        if self.weights is not None and self.method != "stacking" and not any(self.weights):
            raise SettingError(f"With method={self.method!r}, `weights` must not all be 0.")

    @property
    def tasks(self) -> Collection[Task]:
        first, *others = resolve_models(self.models)
        return tuple(task for task in first.tasks if all(task in other.tasks for other in others))

    def fit(self, data: Dataset, context: Context) -> EnsemblePredictor:
        data, models = data.drawn(), resolve_models(self.models)
        weights = self._fit_weights(models, data, context)
        members = [model for model, weight in zip(models, weights, strict=True) if weight > 0]
        weights = weights[weights > 0]
        if self.method == "stacking":
            combiner = build_stack(weights, compute_prior(data))
        else:
            combiner = build_average(weights, data)
        names = [describe_component(member) for member in members]
        return build_predictor(_fit_members(members, data, context), names, combiner)

    def get_search_space(self, data: Dataset) -> SearchSpace:
        space: dict[str, Dimension] = {}
        for index, model in enumerate(resolve_models(self.models)):
            space |= get_nested_search_space(f"models__{index}", model, data)
        return space

    def complexity(self) -> tuple[float, ...]:
        return COMPLEXITY_RANK, len(self.models)

    def candidates(self, data: Dataset) -> Sequence[Model[Predictor]]:
        """Return no candidates: the default comparison builds its own ensemble."""
        return ()

    def _fit_weights(self, models: Sequence[Model[Any]], data: Dataset, context: Context) -> Floats:
        if self.weights is not None:
            return np.array(self.weights, np.float64)
        folds = [] if self.method == "mean" else make_folds(data, self.cv, context.seed)
        if not folds:
            return np.full(len(models), 1 / len(models))
        validator = DatasetValidator(data, folds, context)
        named_models = {str(index): model for index, model in enumerate(models)}
        outputs = validator.predict_folds(named_models, range(len(folds)))
        for error in validator.errors.values():
            raise error
        row_indices = np.concatenate([fold.held_out for fold in folds])
        predictions = OutOfFold.from_folds(data, row_indices, outputs.values())
        if self.method == "greedy":
            return fit_greedy_weights(predictions, context)
        return fit_stack_weights(predictions, compute_prior(data), context).weights


def _fit_members(models: Sequence[Model[Any]], data: Dataset, context: Context) -> list[Predictor]:
    predictors: dict[int, Predictor] = {}
    with context.progress("Members", len(models)) as advance:

        def save_predictor(index: int, predictor: Predictor) -> None:
            predictors[index] = predictor
            advance(1)

        context.distribute(_fit_member, (models, data), range(len(models)), save_predictor)
    return [predictors[index] for index in range(len(models))]


def _fit_member(
    shared: tuple[Sequence[Model[Any]], Dataset], index: int, context: Context
) -> Predictor:
    models, data = shared
    predictor: Predictor = models[index].fit(data, context)
    return predictor
