"""Random forests and extremely randomized trees: bagged trees with per-node feature sampling."""

import math
from collections.abc import Collection, Hashable, Sequence
from numbers import Real
from typing import Any, ClassVar, Literal, Self

import attrs

import kodachi as kd
from kodachi.arrays import Floats
from kodachi.errors import PluginError
from kodachi.protocols import HasComplexity, SearchSpace
from kodachi.settings import flag, get_params
from kodachi_bagging.bagging import COMPLEXITY_RANK, BaseBagging
from kodachi_bagging.predictors import ForestPredictor

_TREE_PARAMS = (
    "impurity",
    "splitter",
    "max_depth",
    "min_samples_split",
    "min_samples_leaf",
    "min_impurity_decrease",
    "max_leaf_nodes",
    "ccp_alpha",
    "category_penalty",
)
# Limits on the candidates of the default comparison. A cell is one row of one searched column.
_MAX_CANDIDATE_CELLS = 250_000
_MAX_ROWS_FOR_ALL_FEATURES = 2_000
_AUTO_PARAMS: dict[kd.Task, dict[str, object]] = {
    "classification": {"max_features": "sqrt", "smoothing": 0.5},
    "regression": {"max_features": 1.0, "smoothing": 0.0},
}


@attrs.frozen(kw_only=True)
class RandomForest(BaseBagging):
    """Breiman's random forest: bagged trees that search a random subset of columns at each node.

    Args:
        n_estimators: The number of trees.
        bootstrap: Whether rows are sampled with replacement.
        max_samples: The number or fraction of rows sampled per tree. By default, all.
        voting: "soft" averages probabilities, and "hard" gives each class's fraction of the votes.
        oob_score: Whether to compute the out-of-bag error.
        impurity: The split criterion, or its name. By default, that of the model "tree".
        splitter: The split search strategy, or its name.
        max_features: The number or fraction of columns searched at each node. "auto" is "sqrt"
            for classification and all columns for regression.
        max_depth: The maximum depth of a tree.
        min_samples_split: The minimum number of rows in a node that is split.
        min_samples_leaf: The minimum number of rows per leaf.
        min_impurity_decrease: The minimum weighted impurity decrease of a split.
        max_leaf_nodes: The maximum number of leaves per tree.
        ccp_alpha: The complexity parameter of minimal cost-complexity pruning.
        category_penalty: The strength of the gain penalty on high-cardinality categorical columns.
        smoothing: The strength of leaf value smoothing. "auto" is 0.5 for classification, so that
            no class has probability 0, and 0 for regression.

    Examples:
        >>> from kodachi_bagging import RandomForest
        >>> fitted = kd.fit(RandomForest(n_estimators=10), penguins, target="species")
        >>> fitted.predictor.trees.n_trees
        10
    """

    stored_name: ClassVar[str] = "kodachi_bagging.RandomForest"
    impurity: str | kd.Impurity | None = None
    splitter: str | kd.Splitter = "exhaustive"
    max_features: int | float | Literal["auto", "sqrt", "log2"] | None = "auto"
    max_depth: int | None = None
    min_samples_split: int = 2
    min_samples_leaf: int = 1
    min_impurity_decrease: float = 0.0
    max_leaf_nodes: int | None = None
    ccp_alpha: float = 0.0
    category_penalty: float = 1.0
    smoothing: float | Literal["auto"] = "auto"

    def __attrs_post_init__(self) -> None:
        self._make_tree("classification")  # validates the tree parameters

    @property
    def tasks(self) -> Collection[kd.Task]:
        return self._make_tree("classification").tasks

    def fit(self, data: kd.Dataset, context: kd.Context) -> ForestPredictor:
        predictor = self._fit_ensemble(self._make_tree(data.task), data, context)
        if not isinstance(predictor, ForestPredictor):
            raise PluginError("A forest requires the model 'tree' from the plugin 'cart'.")
        return predictor

    def get_search_space(self, data: kd.Dataset) -> SearchSpace:
        return {
            "max_features": (0.05, 1.0, "log"),
            "min_samples_leaf": (1, 30, "log"),
            "smoothing": (0.05, 20.0, "log"),
        }

    def complexity(self) -> tuple[float, ...]:
        tree = self._make_tree("classification")
        return (
            COMPLEXITY_RANK,
            *(tree.complexity() if isinstance(tree, HasComplexity) else ()),
            self.n_estimators,
        )

    def candidates(self, data: kd.Dataset) -> list[Self]:
        """Return one forest, which subsamples a large table so that a fit takes only seconds."""
        is_regression = data.task == "regression"
        max_rows = _MAX_CANDIDATE_CELLS // (
            max(data.features.n_columns, 1) ** (1 if is_regression else 0.5)
        )
        overrides: dict[str, Any] = (
            {"max_features": 0.5}
            if is_regression and data.n_rows > _MAX_ROWS_FOR_ALL_FEATURES
            else {}
        )
        if data.n_rows > max_rows:
            overrides |= {
                "max_samples": math.ceil(100 * max_rows / data.n_rows) / 100,
                "min_samples_leaf": 2,
            }
        return [attrs.evolve(self, **overrides)]

    def work_key(self) -> Hashable:
        params = get_params(self) | {"n_estimators": None, "oob_score": None}
        # A component may be unhashable, and the count 1 compares equal to the fraction 1.0.
        return tuple(repr(v) if isinstance(v, str | Real) else id(v) for v in params.values())

    def predict_together(
        self,
        variants: Sequence[Self],
        data: kd.Dataset,
        queries: Sequence[kd.Features],
        context: kd.Context,
    ) -> list[list[Floats]]:
        """Fit only the largest of `variants`, because each smaller forest is a prefix of it."""
        max_estimators = max(variant.n_estimators for variant in variants)
        largest = attrs.evolve(self, n_estimators=max_estimators, oob_score=False).fit(
            data, context
        )
        forests = [
            attrs.evolve(largest, trees=largest.trees.head(v.n_estimators)) for v in variants
        ]
        return [[forest.predict(query, context) for query in queries] for forest in forests]

    def _make_tree(self, task: kd.Task) -> kd.Model[Any]:
        params = {name: getattr(self, name) for name in _TREE_PARAMS}
        for name, default in _AUTO_PARAMS[task].items():
            params[name] = default if getattr(self, name) == "auto" else getattr(self, name)
        return kd.model("tree", **params)


@attrs.frozen(kw_only=True)
class ExtraTrees(RandomForest):
    """Extremely randomized trees: a forest with random thresholds and, by default, no bootstrap.

    Args:
        n_estimators: The number of trees.
        bootstrap: Whether rows are sampled with replacement.
        max_samples: The number or fraction of rows sampled per tree. By default, all.
        voting: "soft" averages probabilities, and "hard" gives each class's fraction of the votes.
        oob_score: Whether to compute the out-of-bag error, if any rows are out of bag.
        impurity: The split criterion, or its name. By default, that of the model "tree".
        splitter: The split search strategy, or its name.
        max_features: The number or fraction of columns searched at each node. "auto" is "sqrt"
            for classification and all columns for regression.
        max_depth: The maximum depth of a tree.
        min_samples_split: The minimum number of rows in a node that is split.
        min_samples_leaf: The minimum number of rows per leaf.
        min_impurity_decrease: The minimum weighted impurity decrease of a split.
        max_leaf_nodes: The maximum number of leaves per tree.
        ccp_alpha: The complexity parameter of minimal cost-complexity pruning.
        category_penalty: The strength of the gain penalty on high-cardinality categorical columns.
        smoothing: The strength of leaf value smoothing. "auto" is 0.5 for classification, so that
            no class has probability 0, and 0 for regression.

    Examples:
        >>> from kodachi_bagging import ExtraTrees
        >>> fitted = kd.fit(ExtraTrees(n_estimators=10), penguins, target="species")
        >>> fitted.predictor.trees.n_trees
        10
    """

    stored_name: ClassVar[str] = "kodachi_bagging.ExtraTrees"
    bootstrap: bool = attrs.field(default=False, validator=flag)
    splitter: str | kd.Splitter = "random"

    def candidates(self, data: kd.Dataset) -> list[Self]:
        is_small = data.n_rows * data.features.n_columns <= _MAX_CANDIDATE_CELLS // 2
        return [self] if is_small else []
