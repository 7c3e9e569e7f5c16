"""Hyperparameter search with Optuna's TPE sampler, pruned by successive halving over the folds.

Trials run in batches of a fixed size, so the search is the same on any number of threads or
workers. An interrupted search therefore resumes by replaying it against the stored fold results.
"""

import importlib.util
import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
lazy import optuna

from kodachi.data import Dataset
from kodachi.errors import LimitError, PluginError, SettingError
from kodachi.limits import MAX_CANDIDATES
from kodachi.model_selection.racing import Race
from kodachi.plugins import describe_component, replace_param_paths
from kodachi.protocols import Model, Tunable

_TRIALS_PER_BATCH = 4
_RANDOM_TRIALS = 8
# Each stage doubles the folds and keeps the better half of the trials.
_FIRST_STAGE_FOLDS = _REDUCTION_FACTOR = 2
_SIGNIFICANT_DIGITS = 3  # keeps the leaderboard's names short


class _Dimension(NamedTuple):
    distribution: Any
    choices: list[object] | None = None
    """The values that a categorical distribution indexes, since Optuna takes only primitives."""


def run_search(
    race: Race,
    model: Model[Any],
    space: Mapping[str, object] | None,
    data: Dataset,
    n_trials: int,
    seed: int,
) -> None:
    """Cross-validate `model` as it is, then `n_trials` variants. `race` records the results."""
    check_search_available(n_trials)
    if space is None:
        space = model.get_search_space(data) if isinstance(model, Tunable) else {}
    if not (isinstance(space, Mapping) and space):
        raise SettingError(
            f"{describe_component(model)} has no parameters to tune. Pass them as `space`, such as "
            "{'max_depth': (2, 12)}."
        )
    dimensions = {path: _parse_dimension(path, values) for path, values in space.items()}
    _validate_dimensions(model, dimensions)
    # The first time-ordered folds have few training rows, and would favor simple variants.
    fold_order = range(len(race.folds))[:: 1 if data.time is None else -1]
    search = _Search(race, model, dimensions, fold_order, seed)
    for n_finished in range(0, n_trials, _TRIALS_PER_BATCH):
        if race.is_expired:
            break
        search.run_batch(min(_TRIALS_PER_BATCH, n_trials - n_finished))


def check_search_available(n_trials: object) -> None:
    """Raise unless Optuna is installed and `n_trials` is valid."""
    if importlib.util.find_spec("optuna") is None:
        raise PluginError("Tuning needs Optuna. Install kodachi's `tune` extra.")
    if not isinstance(n_trials, Integral) or int(n_trials) < 1:
        raise SettingError(f"n_trials must be an integer of at least 1; got {n_trials!r}.")
    if int(n_trials) > MAX_CANDIDATES:
        raise LimitError(f"n_trials is {n_trials:,}; the limit is {MAX_CANDIDATES:,}.")


class _Search:
    def __init__(
        self,
        race: Race,
        model: Model[Any],
        dimensions: Mapping[str, _Dimension],
        fold_order: range,
        seed: int,
    ) -> None:
        self._race, self._model, self._dimensions = race, model, dimensions
        self._fold_order = fold_order
        self._study = _create_optuna_study(seed)
        self._stages = [len(race.folds)]
        n_folds = _FIRST_STAGE_FOLDS
        while n_folds * _REDUCTION_FACTOR <= len(race.folds):
            self._stages.insert(-1, n_folds)
            n_folds *= _REDUCTION_FACTOR
        # By description, because the sampler can propose the same variant again.
        self._fold_losses: dict[str, list[float]] = {}
        self._evaluate_variants({describe_component(model): model}, len(race.folds))

    def run_batch(self, n_trials: int) -> None:
        distributions = {path: each.distribution for path, each in self._dimensions.items()}
        trials = [self._study.ask(distributions) for _ in range(n_trials)]
        variants = {trial: self._build_variant(trial.params) for trial in trials}
        names = {trial: describe_component(variant) for trial, variant in variants.items()}
        for n_folds in self._stages:
            self._evaluate_variants({names[trial]: variants[trial] for trial in trials}, n_folds)
            trials = [trial for trial in trials if self._report_loss(trial, names[trial], n_folds)]

    def _build_variant(self, sampled: Mapping[str, Any]) -> Model[Any]:
        changes = {path: _decode_value(self._dimensions[path], sampled[path]) for path in sampled}
        return replace_param_paths(self._model, changes)

    def _evaluate_variants(self, variants: Mapping[str, Model[Any]], n_folds: int) -> None:
        pending = {
            name: variant
            for name, variant in variants.items()
            if len(self._fold_losses.get(name, ())) < n_folds
        }
        if not pending:
            return
        fold_indices = self._fold_order[:n_folds]
        sorted_indices = sorted(fold_indices)  # the leaderboard needs the results in fold order
        for name, outputs in self._race.predict_folds(pending, sorted_indices).items():
            outputs_by_fold = dict(zip(sorted_indices, outputs, strict=True))
            self._fold_losses[name] = [
                self._race.compute_loss(index, outputs_by_fold[index]) for index in fold_indices
            ]

    def _report_loss(self, trial: Any, name: str, n_folds: int) -> bool:
        """Report the trial's mean loss on the first `n_folds`, and return whether it continues."""
        losses, states = self._fold_losses.get(name, [])[:n_folds], optuna.trial.TrialState
        if len(losses) < n_folds or not math.isfinite(loss := float(np.mean(losses))):
            self._study.tell(trial, state=states.FAIL)
            return False
        if n_folds == self._stages[-1]:
            self._study.tell(trial, loss)
            return False
        trial.report(loss, n_folds)
        if is_pruned := trial.should_prune():
            self._study.tell(trial, state=states.PRUNED)
        return not is_pruned


def _create_optuna_study(seed: int) -> Any:
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed % 2**32)
    pruner = optuna.pruners.SuccessiveHalvingPruner(
        min_resource=_FIRST_STAGE_FOLDS, reduction_factor=_REDUCTION_FACTOR
    )
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # it logs each new study
    try:
        return optuna.create_study(sampler=sampler, pruner=pruner, direction="minimize")
    finally:
        optuna.logging.set_verbosity(verbosity)


def _parse_dimension(path: str, values: Any) -> _Dimension:
    distributions = optuna.distributions
    match values:
        case distributions.CategoricalDistribution():
            return _parse_dimension(path, list(values.choices))
        case distributions.BaseDistribution():
            return _Dimension(values)
        case list() | range() | np.ndarray() if len(values):
            choices = values.tolist() if isinstance(values, np.ndarray) else list(values)
            return _Dimension(distributions.CategoricalDistribution(range(len(choices))), choices)
        case tuple((Real() as low, Real() as high, *scale)) if scale in ([], ["log"]):
            is_integer = isinstance(low, Integral) and isinstance(high, Integral)
            kind: Any = (
                distributions.IntDistribution if is_integer else distributions.FloatDistribution
            )
            try:
                return _Dimension(kind(low, high, log=bool(scale)))
            except ValueError as error:
                raise SettingError(f"The range {values!r} of {path} is invalid: {error}") from None
    raise SettingError(
        f"The `space` of {path} must be (low, high), (low, high, 'log') or a list of choices; "
        f"got {values!r}."
    )


def _validate_dimensions(model: Model[Any], dimensions: Mapping[str, _Dimension]) -> None:
    """Build variants at every bound and choice, so that a mistake raises before any fit."""
    extremes = {
        path: choices or [distribution.low, distribution.high]
        for path, (distribution, choices) in dimensions.items()
    }
    first_values = {path: values[0] for path, values in extremes.items()}
    for path, values in extremes.items():
        for value in values:
            replace_param_paths(model, first_values | {path: value})


def _decode_value(dimension: _Dimension, sampled: Any) -> object:
    distribution, choices = dimension
    if choices is not None:
        return choices[sampled]
    if isinstance(sampled, float) and distribution.step is None:
        # Round relative to the range, which may be narrow and far from 0.
        scale = min(abs(sampled), distribution.high - distribution.low) or 1.0
        rounded = round(sampled, _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(scale)))
        return min(max(rounded, distribution.low), distribution.high)
    return sampled
