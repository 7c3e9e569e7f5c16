"""The `GradientBoosting` model and its hyperparameters."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal

import attrs

from kodachi.arrays import Bytes
from kodachi.data import Dataset, Task
from kodachi.errors import SettingError
from kodachi.limits import MAX_BOOSTED_LEAVES, MAX_BOOSTING_ROUNDS
from kodachi.plugins import describe_component, get_nested_search_space, registry
from kodachi.protocols import LINKS, Loss, Model, SearchSpace
from kodachi.runtime import Context
from kodachi.settings import MaxFeatures, make_validator, one_of, real, validate_max_features, whole
from kodachi.trees import MAX_BINS
from kodachi_boosting.config import BoostingConfig, make_default_config
from kodachi_boosting.early_stopping import train_booster
from kodachi_boosting.generic_booster import GenericBooster
from kodachi_boosting.histogram_booster import ROW_OVERHEAD_CELLS, HistogramBooster
from kodachi_boosting.objective import BoostingObjective
from kodachi_boosting.predictors import BoostedMembers, BoostedTrees

# Histogram additions per round from which the default comparison uses a cheaper candidate.
_MIN_CELLS_FOR_HIGHER_RATE, _MIN_CELLS_FOR_FIXED_ROUNDS = 400_000, 2_000_000

_COMMON_PARAMS = ("learning_rate", "subsample")
_TREE_PARAMS = (
    "max_leaf_nodes",
    "max_depth",
    "min_samples_leaf",
    "max_features",
    "max_bins",
    "random_cuts",
    "l1",
    "l2",
    "vector_leaves",
)


def _is_constraint_mapping(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and direction in (-1, 0, 1) for name, direction in value.items()
    )


@attrs.frozen(kw_only=True)
class GradientBoosting:
    """Gradient boosting of histogram-based trees, or of any regression model.

    A hyperparameter left at None gets a default that depends on the size of the table.

    Args:
        loss: A loss or its name. By default "squared", "log_loss" or "softmax", by the target,
            and "poisson" for a target with exposure.
        n_estimators: The exact number of boosting rounds. By default, early stopping chooses it.
        learning_rate: The shrinkage factor of each round.
        subsample: The fraction of rows that each tree trains on.
        init: The initial score: the "constant" that minimizes the loss, or "zero".
        base: A regression model to boost instead of trees. It excludes the parameters below.
        max_leaf_nodes: The maximum number of leaves per tree.
        max_depth: The maximum depth of a tree.
        min_samples_leaf: The minimum number of rows per leaf.
        max_features: The columns searched per node: a count, a fraction, "sqrt" or "log2".
        max_bins: The maximum number of histogram bins per column.
        random_cuts: The fraction of trees that try one random threshold per numeric column, as
            extremely randomized trees do.
        l1: The L1 penalty on leaf values. It is added to the summed loss, so it has units.
        l2: The L2 penalty, on half of each squared leaf value. It is added to the summed loss.
        vector_leaves: For the softmax link, whether a round is one tree with a value per class in
            each leaf, instead of one tree per class.
        monotonic_cst: Monotonic constraints by column name: 1 if the prediction, or the positive
            class's probability, may only increase with the column, and -1 if only decrease.

    Raises:
        SettingError: If a parameter is invalid, or a tree parameter is combined with `base`.

    Examples:
        >>> from kodachi_boosting import GradientBoosting
        >>> fitted = kd.fit(GradientBoosting(n_estimators=20), penguins, target="species")
        >>> fitted.predict(penguins)[0]
        'Adelie'
    """

    stored_name: ClassVar[str] = "kodachi_boosting.GradientBoosting"
    loss: str | Loss | None = None
    n_estimators: int | None = attrs.field(
        default=None, validator=whole(1, at_most=MAX_BOOSTING_ROUNDS, or_none=True)
    )
    learning_rate: float | None = attrs.field(default=None, validator=real(above=0, or_none=True))
    subsample: float | None = attrs.field(
        default=None, validator=real(above=0, at_most=1, or_none=True)
    )
    init: Literal["constant", "zero"] = attrs.field(
        default="constant", validator=one_of("constant", "zero")
    )
    base: str | Model[Any] | None = None
    max_leaf_nodes: int | None = attrs.field(
        default=None, validator=whole(2, at_most=MAX_BOOSTED_LEAVES, or_none=True)
    )
    max_depth: int | None = attrs.field(default=None, validator=whole(1, or_none=True))
    min_samples_leaf: int | None = attrs.field(default=None, validator=whole(1, or_none=True))
    max_features: MaxFeatures = attrs.field(default=None, validator=validate_max_features)
    max_bins: int | None = attrs.field(
        default=None, validator=whole(2, at_most=MAX_BINS, or_none=True)
    )
    random_cuts: float | None = attrs.field(
        default=None, validator=real(at_least=0, at_most=1, or_none=True)
    )
    l1: float | None = attrs.field(default=None, validator=real(at_least=0, or_none=True))
    l2: float | None = attrs.field(default=None, validator=real(at_least=0, or_none=True))
    vector_leaves: bool | None = attrs.field(
        default=None,
        validator=make_validator(lambda value: isinstance(value, bool), "a Boolean", or_none=True),
    )
    monotonic_cst: Mapping[str, int] | None = attrs.field(
        default=None,
        hash=False,
        validator=make_validator(
            _is_constraint_mapping, "a mapping from column names to 1, -1 or 0", or_none=True
        ),
    )

    def __attrs_post_init__(self) -> None:
        if self.loss is not None:
            registry().losses.resolve(self.loss)
        if self.base is None:
            return
        base = registry().models.resolve(self.base)
        if "regression" not in base.tasks:
            raise SettingError(
                f"`base` is fitted to residuals, but {describe_component(base)} does not support "
                "regression. Choose a regression model."
            )
        for name in (*_TREE_PARAMS, "monotonic_cst"):
            if getattr(self, name) is not None:
                raise SettingError(
                    f"`{name}` applies to the built-in trees, which `base` replaces. "
                    "Remove it, or set it on the base model."
                )

    @property
    def tasks(self) -> Collection[Task]:
        link = None if self.loss is None else registry().losses.resolve(self.loss).link
        return tuple(task for task, links in LINKS.items() if link in (None, *links))

    def fit(self, data: Dataset, context: Context) -> BoostedTrees | BoostedMembers:
        data = data.drawn()
        loss = self._resolve_loss(data)
        objective = BoostingObjective.from_dataset(data, loss, has_zero_init=self.init == "zero")
        config = self._resolve_config(data, objective)
        if self.base is not None:
            base = registry().models.resolve(self.base)

            def make_generic_booster(row_roles: Bytes, context: Context) -> GenericBooster:
                return GenericBooster(data, objective, row_roles, base, config, context)

            return train_booster(make_generic_booster, data, objective, config, context)
        constraints = self._resolve_constraints(data, loss)

        def make_histogram_booster(row_roles: Bytes, context: Context) -> HistogramBooster:
            return HistogramBooster(data, objective, row_roles, constraints, config, context)

        return train_booster(make_histogram_booster, data, objective, config, context)

    def get_search_space(self, data: Dataset) -> SearchSpace:
        learning_rates: SearchSpace = {"learning_rate": (0.02, 0.2, "log")}
        if self.base is not None:
            base = registry().models.resolve(self.base)
            return {**learning_rates, **get_nested_search_space("base", base, data)}
        return {
            **learning_rates,
            "max_leaf_nodes": (3, max(8, min(255, data.n_rows // 50)), "log"),
            "min_samples_leaf": (1, max(2, min(200, data.n_rows // 20)), "log"),
            "max_features": (0.1, 1.0),
            "random_cuts": (0.0, 1.0),
            "subsample": (0.5, 1.0),
            "l2": (0.01, 30.0, "log"),
        }

    def complexity(self) -> tuple[float, ...]:
        return (5, self.max_leaf_nodes or 31, self.n_estimators or MAX_BOOSTING_ROUNDS)

    def candidates(self, data: Dataset) -> Sequence[GradientBoosting]:
        """Return this model, with a higher rate if its defaults would take over a few seconds."""
        n_trees = data.target.n_outputs if data.target.n_outputs > 2 else 1
        n_cells = data.n_rows * (data.features.n_columns + ROW_OVERHEAD_CELLS) * n_trees
        if n_cells < _MIN_CELLS_FOR_HIGHER_RATE or self != GradientBoosting():
            return [self]
        if n_cells < _MIN_CELLS_FOR_FIXED_ROUNDS:
            return [GradientBoosting(learning_rate=0.15)]
        return [
            GradientBoosting(
                n_estimators=150, learning_rate=0.15, max_features=0.4, random_cuts=0.5
            )
        ]

    def _resolve_loss(self, data: Dataset) -> Loss:
        regression_loss = "squared" if data.target.exposure is None else "poisson"
        default = {1: regression_loss, 2: "log_loss"}.get(data.target.n_outputs, "softmax")
        return registry().losses.resolve(default if self.loss is None else self.loss)

    def _resolve_config(self, data: Dataset, objective: BoostingObjective) -> BoostingConfig:
        if self.base is None:
            has_outliers = len(objective.outlier_rows) > 0
            config = make_default_config(data, self.n_estimators, has_outliers, self.vector_leaves)
        else:
            config = BoostingConfig(n_rounds=self.n_estimators)
        params = {name: getattr(self, name) for name in _COMMON_PARAMS + _TREE_PARAMS}
        overrides = {name: value for name, value in params.items() if value is not None}
        return attrs.evolve(config, **overrides, is_l2_relative=self.l2 is None)

    def _resolve_constraints(self, data: Dataset, loss: Loss) -> dict[int, int]:
        """Return the monotonic constraints on the raw score, by column index."""
        constraints = {}
        for name, direction in (self.monotonic_cst or {}).items():
            index = data.features.index(name)
            if direction and data.features.columns[index].is_category:
                raise SettingError(
                    f"Column {name!r} is categorical, so it has no order to be monotonic in. "
                    "Convert it to numbers, or remove it from `monotonic_cst`."
                )
            if direction and loss.link == "softmax":
                raise SettingError(
                    "`monotonic_cst` requires one score per row, but the softmax link has one per "
                    "class. Use it only for regression or binary classification."
                )
            constraints[index] = -direction if data.target.positive == 0 else direction
        return constraints
