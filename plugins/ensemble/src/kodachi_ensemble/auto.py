"""The `Auto` model: races a portfolio of candidates and stacks the best."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar, get_args

import attrs

from kodachi.data import Dataset, Task
from kodachi.errors import SettingError
from kodachi.protocols import Blend, CrossValidator, Fold, Model, Predictor
from kodachi.resampling import make_folds
from kodachi.runtime import Context
from kodachi.settings import make_validator, one_of
from kodachi_ensemble.blending import blend_candidates
from kodachi_ensemble.cross_validation import DatasetValidator
from kodachi_ensemble.ensemble import (
    COMPLEXITY_RANK,
    MODEL_LIST_DESCRIPTION,
    Ensemble,
    convert_to_tuple,
    is_model_list,
    resolve_models,
)
from kodachi_ensemble.portfolio import Portfolio, Preset, build_custom_portfolio, build_portfolio
from kodachi_ensemble.predictor import EnsemblePredictor
from kodachi_ensemble.racing import race_candidates

_N_FOLDS = 5
# A large table needs only its first folds to fit a few weights. One fold would allow no racing.
_MIN_FOLDS, _MIN_VALIDATION_ROWS = 2, 10_000


@attrs.frozen(kw_only=True)
class Auto:
    """Automatic model selection: the procedure of the default comparison, as one model.

    It races candidates that suit the table over cross-validation folds, stacks those that finish,
    and refits the members of the stack on all rows. A candidate that fails is left out.

    Args:
        preset: The amount of work: "fast", "default" or "best".
        models: Candidates, as objects or specs, that replace the preset's portfolio.

    Examples:
        >>> fitted = kd.fit(kd.model("auto", preset="fast"), penguins, target="species")
        >>> fitted.predict(penguins)[0]
        'Adelie'
        >>> fitted.predictor.table.columns
        ['model', 'weight']
    """

    stored_name: ClassVar[str] = "kodachi_ensemble.Auto"
    preset: Preset = attrs.field(default="default", validator=one_of(*get_args(Preset.__value__)))
    models: tuple[Model[Any] | str, ...] | None = attrs.field(
        default=None,
        converter=convert_to_tuple,
        validator=make_validator(is_model_list, MODEL_LIST_DESCRIPTION, or_none=True),
    )

    def __attrs_post_init__(self) -> None:
        resolve_models(self.models or ())

    @property
    def tasks(self) -> Collection[Task]:
        if self.models is None:
            return "classification", "regression"
        return tuple(
            sorted({task for model in resolve_models(self.models) for task in model.tasks})
        )

    def fit(self, data: Dataset, context: Context) -> EnsemblePredictor:
        data = data.drawn()
        folds = _select_folds(make_folds(data, _N_FOLDS, context.seed))
        if not folds:  # no candidate can be validated, as in a table of one row or one group
            name, candidate = next(iter(self._build_portfolio(data, context).candidates.items()))
            return _fit_named(
                Ensemble(models=(candidate.model,), method="mean"), [name], data, context
            )
        validator = DatasetValidator(data, folds, context)
        if (blend := self.select_models(data, validator, context)) is None:
            raise next(iter(validator.errors.values()))
        names = [name for name, weight in blend.weights.items() if weight]
        return _fit_named(blend.model, names, data, context)

    def select_models(
        self, data: Dataset, validator: CrossValidator, context: Context
    ) -> Blend | None:
        """Race the candidates, and return the stack of those that finish, or None if none does.

        Args:
            data: The training set.
            validator: Fits the candidates on folds of `data`.
            context: The execution context.
        """
        portfolio = self._build_portfolio(data, context)
        if not (outputs := race_candidates(portfolio, data, validator, context)):
            return None
        return blend_candidates(portfolio.candidates, outputs, data, validator.folds, context)

    def complexity(self) -> tuple[float, ...]:
        return (COMPLEXITY_RANK + 1,)

    def candidates(self, data: Dataset) -> Sequence[Model[Predictor]]:
        """Return no candidates: the default comparison is this procedure."""
        return ()

    def _build_portfolio(self, data: Dataset, context: Context) -> Portfolio:
        if self.models is None:
            portfolio = build_portfolio(self.preset, data, context)
        else:
            portfolio = build_custom_portfolio(resolve_models(self.models), data)
        if not portfolio.candidates:
            raise SettingError(f"No installed model does {data.task}. Install a model plugin.")
        return portfolio


def _select_folds(folds: list[Fold]) -> list[Fold]:
    """Drop the first folds, which train on the fewest rows if they are time-ordered."""
    while (
        len(folds) > _MIN_FOLDS
        and sum(len(fold.held_out) for fold in folds[1:]) >= _MIN_VALIDATION_ROWS
    ):
        folds = folds[1:]
    return folds


def _fit_named(
    ensemble: Model[Any], names: Sequence[str], data: Dataset, context: Context
) -> EnsemblePredictor:
    predictor: EnsemblePredictor = ensemble.fit(data, context)
    return attrs.evolve(predictor, names=tuple(names))
