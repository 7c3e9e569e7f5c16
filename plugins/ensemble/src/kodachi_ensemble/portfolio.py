"""The candidates of each preset, chosen by the table's size and column types.

Models and transforms are reached by their registered names, and left out if they are absent.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np

import kodachi as kd
from kodachi.data import Dataset
from kodachi.errors import CancelledError, capture_warnings
from kodachi.plugins import describe_component, dump, registry, suggest_candidates
from kodachi.protocols import Model
from kodachi.runtime import Context
from kodachi.settings import get_params, replace_params

type Preset = Literal["fast", "default", "best"]

_BUDGETS: Mapping[Preset, float] = {"fast": 1.7, "default": 4, "best": 40}
_MIN_GAINS: Mapping[Preset, float] = {"fast": 0.01, "default": 0.0025, "best": 0.0001}
_MIN_RACING_ROWS: Mapping[Preset, int] = {"fast": 30, "default": 150, "best": 150}
_TREE_COUNTS: Mapping[Preset, int] = {"fast": 10, "default": 50, "best": 200}
# The number of rows that one network trains on, summed over its epochs.
_MLP_SAMPLE_COUNTS: Mapping[Preset, int] = {"fast": 60_000, "default": 400_000, "best": 1_000_000}
_MIN_MLP_EPOCHS = 2
_MIN_ROWS_FOR_FAST_VARIANTS = 2_500
_MIN_CATEGORIES_FOR_TEXT = 20
_MAX_PROBE_ROWS = 100

# Large, extremely randomized trees suit targets with little noise and many interactions.
_DEEP_TREE_PARAMS = {
    "max_leaf_nodes": 64,
    "min_samples_leaf": 3,
    "max_features": 0.7,
    "random_cuts": 1.0,
}
_BUILT_IN_NAMES = (
    *("baseline", "boosting", "mlp", "logistic", "linear", "glm"),
    *("tree", "forest", "extra_trees", "knn"),
)


class Candidate(NamedTuple):
    model: Model[Any]
    cost: float = 0.0
    """Its typical fit time, as a multiple of boosting's. With 0, only its scores can stop it."""
    is_blendable: Callable[[], bool] = lambda: True
    """If False, it is a member only as the best single model. Called after its first fit."""


class Portfolio(NamedTuple):
    candidates: Mapping[str, Candidate]
    """By name. The first is the one to use where nothing can be validated."""
    budget: float = 0.0
    """The maximum total cost of the candidates that complete every fold."""
    min_gain: float = 0.0
    """The relative decrease of the ensemble's loss, per cost, that keeps a candidate running."""
    min_rows: int = _MIN_RACING_ROWS["default"]
    """The number of validation rows before any candidate is stopped."""


type _NamedCandidates = Iterator[tuple[str, Candidate]]


def build_portfolio(preset: Preset, data: Dataset, context: Context) -> Portfolio:
    """Return the built-in candidates of `preset`, and all that other plugins suggest."""
    grids = {name: grid for name, grid in suggest_candidates(data).items() if grid}
    builder = _PortfolioBuilder(preset, data, grids)
    built_in = dict(
        (
            *builder.iter_boosting_models(),
            *builder.iter_networks(),
            *builder.iter_linear_models(),
            *builder.iter_textbook_models(),
        )
    )
    third_party = [
        Candidate(model, is_blendable=cache(partial(_is_savable, model, data, context)))
        for name, grid in grids.items()
        if name not in _BUILT_IN_NAMES
        for model in grid
    ]
    candidates = _add_by_description(built_in, third_party)
    return Portfolio(candidates, _BUDGETS[preset], _MIN_GAINS[preset], _MIN_RACING_ROWS[preset])


def build_custom_portfolio(models: Sequence[Model[Any]], data: Dataset) -> Portfolio:
    candidates = [Candidate(model) for model in models if data.task in model.tasks]
    return Portfolio(_add_by_description({}, candidates))


@attrs.frozen
class _PortfolioBuilder:
    """Derives the built-in candidates from the grid that each model suggests for the table."""

    preset: Preset
    data: Dataset
    grids: Mapping[str, Sequence[Model[Any]]]

    def iter_boosting_models(self) -> _NamedCandidates:
        if "boosting" not in self.grids:
            return
        base = self.grids["boosting"][0]
        has_fixed_rounds = get_params(base)["n_estimators"] is not None
        is_small = self.data.n_rows < _MIN_ROWS_FOR_FAST_VARIANTS
        if self.preset == "fast" and not has_fixed_rounds:
            base = replace_params(base, {"learning_rate": 0.15 if is_small else 0.25})
        elif self.preset == "best":
            base = kd.model("boosting", learning_rate=None if has_fixed_rounds else 0.03)
        learning_rate = {"fast": 0.2, "default": 0.15 if has_fixed_rounds else 0.1, "best": 0.05}
        deep = replace_params(
            base, _DEEP_TREE_PARAMS | {"learning_rate": learning_rate[self.preset]}
        )
        cost = 1.5 if self.data.target.n_outputs > 2 else 1
        yield "boosting", Candidate(self._add_features(base), cost)
        if not (self.preset == "fast" and is_small):
            yield "deep_boosting", Candidate(self._add_features(deep), 1.2 * cost)
        if self.preset != "fast" and self._has_interactions:
            yield "interaction_boosting", Candidate(self._add_interactions(base), 1.8 * cost)
        if self.preset == "best":
            shallow = replace_params(base, {"max_leaf_nodes": 4, "learning_rate": 0.08})
            yield "shallow_boosting", Candidate(self._add_features(shallow), cost)
            if self._has_interactions:
                yield "interaction_deep_boosting", Candidate(self._add_interactions(deep), 2 * cost)

    def iter_networks(self) -> _NamedCandidates:
        if "mlp" not in self.grids or self.data.exposure is not None:  # a rate must be positive
            return
        n_epochs = max(
            _MIN_MLP_EPOCHS, math.ceil(_MLP_SAMPLE_COUNTS[self.preset] / self.data.n_rows)
        )
        if self.preset == "fast":
            small = kd.model("mlp", width=64, depth=2, epochs=min(n_epochs, 25), n_networks=1)
            yield "mlp", Candidate(self._add_features(small), 0.5)
        elif self.preset == "default":
            network = kd.model("mlp", epochs=min(n_epochs, 50), n_networks=1)
            yield "mlp", Candidate(self._add_features(network), 1.8)
        else:
            network = kd.model("mlp", epochs=min(n_epochs, 200), n_networks=3)
            regularized = kd.model("mlp", epochs=min(n_epochs, 60), n_networks=3, dropout=0.2)
            yield "mlp", Candidate(self._add_features(network), 10)
            yield "dropout_mlp", Candidate(self._add_features(regularized), 5)

    def iter_linear_models(self) -> _NamedCandidates:
        name = next((name for name in ("logistic", "glm", "linear") if name in self.grids), None)
        if name is None:
            return
        model, *regularized = self.grids[name]
        yield name, Candidate(model)
        if regularized:
            yield f"regularized_{name}", Candidate(regularized[-1])
        if self._feature_transforms:
            yield f"feature_{name}", Candidate(self._add_features(model))
        if self.preset != "fast" and self._has_interactions:
            yield f"interaction_{name}", Candidate(self._add_interactions(model), 0.5)

    def iter_textbook_models(self) -> _NamedCandidates:
        if "tree" in self.grids:
            yield "tree", Candidate(self.grids["tree"][-1])
        for name in ("forest",) if self.preset == "fast" else ("forest", "extra_trees"):
            if name in self.grids:
                params = {"n_estimators": _TREE_COUNTS[self.preset]}
                yield name, Candidate(replace_params(self.grids[name][0], params), 1)
        if grid := self.grids.get("knn"):
            # As a member, it would put the training rows in the model file.
            yield "knn", Candidate(grid[len(grid) // 2], is_blendable=lambda: False)

    @property
    def _feature_transforms(self) -> list[str]:
        """The installed transforms that may apply to the table's timestamps and strings."""
        columns, names = self.data.features.columns, []
        if any(column.kind in ("date", "datetime", "time") for column in columns):
            names.append("datetime_features")
        if any(
            column.kind == "text" or len(column.categories) >= _MIN_CATEGORIES_FOR_TEXT
            for column in columns
        ):
            names.append("text_features")
        return [name for name in names if name in registry().transforms]

    @property
    def _has_interactions(self) -> bool:
        n_columns = sum(not column.is_raw_only for column in self.data.features.columns)
        return n_columns > 1 and "interaction_features" in registry().transforms

    def _add_features(self, model: Model[Any]) -> Model[Any]:
        transforms = self._feature_transforms
        return kd.pipeline(*transforms, model) if transforms else model

    def _add_interactions(self, model: Model[Any]) -> Model[Any]:
        return kd.pipeline(*self._feature_transforms, "interaction_features", model)


def _add_by_description(
    named: Mapping[str, Candidate], candidates: Sequence[Candidate]
) -> dict[str, Candidate]:
    """Return `named`, and `candidates` by their descriptions, which are numbered if taken."""
    result = dict(named)
    for candidate in candidates:
        name = describe_component(candidate.model)
        result[f"{name} #{len(result)}" if name in result else name] = candidate
    return result


def _is_savable(model: Model[Any], data: Dataset, context: Context) -> bool:
    """Return whether a fit to a few rows can be saved. If not, neither could its ensemble."""
    sample = data.take(np.sort(context.rng().permutation(data.n_rows)[:_MAX_PROBE_ROWS]))
    try:
        with capture_warnings(include_third_party=True):
            dump(model.fit(sample, context))
    except CancelledError:
        raise
    except Exception:  # noqa: BLE001 - its cross-validation reports any failure
        return False
    return True
