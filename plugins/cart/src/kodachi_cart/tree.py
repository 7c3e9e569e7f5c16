"""The CART decision tree model and its predictor."""

from collections.abc import Collection, Sequence
from typing import ClassVar, Self

import attrs
import polars as pl

import kodachi as kd
from kodachi.arrays import Floats
from kodachi.data import Column
from kodachi.errors import SettingError
from kodachi.graph import Expression
from kodachi.plugins import describe_component
from kodachi.protocols import Contributions, SearchSpace
from kodachi.settings import MaxFeatures, real, validate_max_features, whole
from kodachi.trees import TreeDiagram, Trees
from kodachi_cart.feature_sampling import Sampled, validate_splitter
from kodachi_cart.grower import StoppingCriteria, grow_tree
from kodachi_cart.smoothing import shrink_values

_DEFAULT_IMPURITY = {"classification": "gini", "regression": "mse"}
_UNLIMITED = 2**31
_HIGH_CARDINALITY = 50


@attrs.frozen(eq=False, repr=False)
class TreePredictor:
    """A fitted decision tree. `str` returns its rules.

    Args:
        trees: The node arrays of the tree.
        schema: The column and target descriptions.

    Examples:
        >>> kd.fit(kd.model("tree", max_depth=1), penguins, target="species").predictor
        <Tree of 2 leaves and depth 1>
    """

    kind: ClassVar[str] = "tree"
    version: ClassVar[int] = 2

    trees: Trees
    schema: kd.Schema

    def get_tree(self) -> Trees:
        """Return the fitted tree."""
        return self.trees

    @property
    def n_leaves(self) -> int:
        """The number of leaves."""
        return self.trees.n_leaves

    @property
    def depth(self) -> int:
        """The maximum depth of a leaf."""
        return int(self.trees.depths.max())

    def nodes(self) -> pl.DataFrame:
        """Return a DataFrame with one row per node."""
        return self.trees.nodes(self.schema)

    def text(self, max_depth: int | None = None) -> str:
        """Return the tree as indented rules, with the original column names, units and labels.

        Args:
            max_depth: The maximum depth shown, or None for all.
        """
        return self.trees.text(self.schema, max_depth=max_depth)

    def draw(self, max_depth: int = 4) -> TreeDiagram:
        """Return an SVG diagram of the tree.

        Args:
            max_depth: The maximum depth shown.
        """
        return self.trees.draw(self.schema, max_depth=max_depth)

    def predict(self, features: kd.Features, context: kd.Context) -> Floats:
        return self.trees.predict(features, context)

    def predict_row(self, values: Floats) -> Floats:
        return self.trees.predict_row(values)

    def contributions(self, features: kd.Features, context: kd.Context) -> Contributions:
        scale = "probability" if self.schema.target.classes else "value"
        return Contributions(*self.trees.contributions(features, context), scale)

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        return self.trees.to_graph(inputs)

    def to_state(self) -> kd.State:
        return kd.State(self.kind, self.version, arrays=self.trees.to_arrays())

    @classmethod
    def from_state(cls, state: kd.State, schema: kd.Schema) -> Self:
        n_outputs = schema.target.n_outputs
        trees = Trees.from_state(state, schema, n_outputs)
        state.require(trees.n_trees == 1, "it does not hold exactly one tree")
        state.require(
            trees.n_values == n_outputs,
            "its leaf values do not match the target's output count",
        )
        return cls(trees, schema)

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Tree of {self.n_leaves:,} leaves and depth {self.depth:,}>"


def _validate_impurity(instance: object, field: object, value: str | kd.Impurity | None) -> None:
    if value is not None:
        kd.registry().impurities.resolve(value)


@attrs.frozen(kw_only=True)
class DecisionTree:
    """A CART decision tree for classification or regression.

    Args:
        impurity: The split criterion, by name or as an object. Defaults to "gini" or "mse".
        splitter: The split search strategy, by name or as an object.
        max_features: The columns searched per node: a count, a fraction, "sqrt", "log2", or None
            for all.
        max_depth: The maximum depth of a leaf, or None for no limit.
        min_samples_split: The minimum row count of a node that is split.
        min_samples_leaf: The minimum row count of a leaf.
        min_impurity_decrease: The minimum impurity decrease of a split, multiplied by the node's
            fraction of the total sample weight.
        max_leaf_nodes: If set, the tree grows best-first up to this many leaves.
        ccp_alpha: The cost per leaf in minimal cost-complexity pruning.
        category_penalty: A categorical split's gain is reduced by this multiple of its expected
            gain on noise.
        smoothing: Hierarchical shrinkage. A split in a node with weight sum `w` retains `w / (w +
            smoothing)` of its effect on the prediction.

    Examples:
        >>> from kodachi_cart import DecisionTree
        >>> kd.fit(DecisionTree(max_depth=2), penguins, target="species").predictor.depth
        2
    """

    stored_name: ClassVar[str] = "kodachi_cart.DecisionTree"
    impurity: str | kd.Impurity | None = attrs.field(default=None, validator=_validate_impurity)
    splitter: str | kd.Splitter = attrs.field(default="exhaustive", validator=validate_splitter)
    max_features: MaxFeatures = attrs.field(default=None, validator=validate_max_features)
    max_depth: int | None = attrs.field(default=None, validator=whole(1, or_none=True))
    min_samples_split: int = attrs.field(default=2, validator=whole(2))
    min_samples_leaf: int = attrs.field(default=1, validator=whole(1))
    min_impurity_decrease: float = attrs.field(default=0.0, validator=real(at_least=0))
    max_leaf_nodes: int | None = attrs.field(default=None, validator=whole(2, or_none=True))
    ccp_alpha: float = attrs.field(default=0.0, validator=real(at_least=0))
    category_penalty: float = attrs.field(default=0.0, validator=real(at_least=0))
    smoothing: float = attrs.field(default=0.0, validator=real(at_least=0))

    @property
    def tasks(self) -> Collection[kd.Task]:
        if self.impurity is None:
            return ("classification", "regression")
        return kd.registry().impurities.resolve(self.impurity).tasks

    def fit(self, data: kd.Dataset, context: kd.Context) -> TreePredictor:
        impurity = kd.registry().impurities.resolve(self.impurity or _DEFAULT_IMPURITY[data.task])
        if data.task not in impurity.tasks:
            raise SettingError(
                f"The impurity {describe_component(impurity)} does not support {data.task}."
            )
        criterion = impurity.criterion(data)
        # Even with all columns, a random order breaks ties without favoring the first.
        splitter = Sampled(splitter=self.splitter, max_features=self.max_features)
        weight_sum = float(data.mass.sum())
        stopping = StoppingCriteria(
            max_depth=min(int(self.max_depth or _UNLIMITED), _UNLIMITED),
            min_samples_split=int(self.min_samples_split),
            min_samples_leaf=min(int(self.min_samples_leaf), _UNLIMITED),
            min_gain=float(self.min_impurity_decrease) * weight_sum,
            max_leaf_nodes=int(self.max_leaf_nodes or 0),
            ccp_alpha=float(self.ccp_alpha) * weight_sum,
            category_penalty=float(self.category_penalty),
        )
        trees = grow_tree(data, criterion, splitter.prepare(data, context), stopping, context)
        if self.smoothing:
            trees = shrink_values(trees, float(self.smoothing))
        return TreePredictor(trees, data.schema)

    def get_search_space(self, data: kd.Dataset) -> SearchSpace:
        return {
            "max_depth": (2, 30, "log"),
            "min_samples_leaf": (1, max(1, data.n_rows // 20), "log"),
            "smoothing": (0.1, 100.0, "log"),
            "category_penalty": (0.0, 2.0),
        }

    def complexity(self) -> tuple[float, ...]:
        max_leaves = min(2 ** min(self.max_depth or 31, 31), self.max_leaf_nodes or _UNLIMITED)
        min_split_rows = max(2 * self.min_samples_leaf, self.min_samples_split)
        return (2, max_leaves, -min_split_rows, -self.ccp_alpha, -self.min_impurity_decrease)

    def candidates(self, data: kd.Dataset) -> list[Self]:
        """Return a shallow tree, and one whose leaf size grows with the row count."""
        leaf_rows = max(2, round(data.n_rows**0.5 / 5))
        # Log loss, the default metric, heavily penalizes the 0 and 1 probabilities of pure leaves.
        base = attrs.evolve(self, smoothing=1.0) if data.task == "classification" else self
        if any(len(column.categories) > _HIGH_CARDINALITY for column in data.features.columns):
            base = attrs.evolve(base, category_penalty=1.0)  # offsets its gain on noise
        return [attrs.evolve(base, max_depth=3), attrs.evolve(base, min_samples_leaf=leaf_rows)]
