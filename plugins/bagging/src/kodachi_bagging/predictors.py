"""Fitted bagging ensembles: concatenated trees, or members of any other type."""

import threading
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import attrs
import numpy as np
import polars as pl

import kodachi as kd
from kodachi.arrays import Floats, Indices
from kodachi.data import Column
from kodachi.graph import Expression, make_constant
from kodachi.plugins import dump, restore
from kodachi.protocols import Contributions, Explainable, build_graph
from kodachi.trees import LEAF, SingleTreePredictor, SparseValues, TreeConcatenator, Trees
from kodachi_bagging.contributions import convert_to_output_scale
from kodachi_bagging.out_of_bag import OutOfBag


def _apply_voting(outputs: Floats, voting: str) -> Floats:
    """Return `outputs` for soft voting, and their one-hot argmax for hard voting."""
    if voting == "soft":
        return outputs
    votes: Floats = np.eye(outputs.shape[1]).take(outputs.argmax(axis=1), axis=0)
    return votes


def _convert_to_votes(tree: Trees) -> Trees:
    """Return `tree` with a fraction of 1 for the most probable class of each leaf."""
    values = tree.stored_values
    if not isinstance(values, SparseValues):
        return attrs.evolve(tree, value=_apply_voting(values, "hard"))
    leaves = np.flatnonzero(tree.column == LEAF)
    leaves = leaves[values.ranges[leaves, 0].argsort()]
    votes = SparseValues(
        ranges=values.ranges[leaves, 0].searchsorted(values.ranges),
        classes=tree.take_values(leaves).argmax(axis=1).astype(np.int32),
        weights=tree.mass[leaves],
        smoothing=np.zeros(1),
        n_classes=values.n_classes,
    )
    return attrs.evolve(tree, value=votes)


@attrs.frozen(eq=False, repr=False)
class ForestPredictor:
    """A fitted forest, which averages the outputs of its trees.

    Args:
        trees: All trees of the ensemble.
        schema: The columns and target that it was fitted to.
        oob: The out-of-bag estimate, or None if it was not computed.

    Examples:
        >>> forest = kd.fit(kd.model("forest", n_estimators=5), penguins, "species").predictor
        >>> forest.trees.n_trees
        5
    """

    kind: ClassVar[str] = "forest"
    version: ClassVar[int] = 2

    trees: Trees
    schema: kd.Schema
    oob: OutOfBag | None = None

    @property
    def curve(self) -> pl.DataFrame | None:
        """The out-of-bag error by number of members, or None without `oob`."""
        return self.oob.error_curve if self.oob else None

    def predict(self, features: kd.Features, context: kd.Context) -> Floats:
        sums = self.trees.predict(features, context)
        sums /= self.trees.n_trees
        return sums

    def predict_row(self, values: Floats) -> Floats:
        return self.trees.predict_row(values) / self.trees.n_trees

    def predict_member(
        self, index: int, features: kd.Features, rows: Indices, context: kd.Context
    ) -> Floats:
        """Return the outputs of one member for a subset of rows.

        Args:
            index: The index of the member.
            features: The encoded features.
            rows: The indices of the rows to predict.
            context: The threads and cancellation flag to use.
        """
        return self.trees.take_values(self.trees.leaves(features, rows, index))

    def contributions(self, features: kd.Features, context: kd.Context) -> Contributions:
        values, base = self.trees.contributions(features, context)
        scale = "probability" if self.schema.target.classes else "value"
        return Contributions(values / self.trees.n_trees, base / self.trees.n_trees, scale)

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        return self.trees.to_graph(inputs) / self.trees.n_trees

    def to_state(self) -> kd.State:
        arrays = self.trees.to_arrays() | (self.oob.to_arrays() if self.oob else {})
        return kd.State(self.kind, self.version, arrays=arrays)

    @classmethod
    def from_state(cls, state: kd.State, schema: kd.Schema) -> Self:
        n_outputs = schema.target.n_outputs
        trees = Trees.from_state(state, schema, n_outputs)
        state.require(trees.n_trees > 0, "the forest has no trees")
        state.require(trees.n_values == n_outputs, f"the leaves do not have {n_outputs:,} outputs")
        return cls(trees, schema, OutOfBag.from_state(state, schema.target, trees.n_trees))

    def __repr__(self) -> str:
        trees = self.trees
        return _format_ensemble(f"{trees.n_trees:,} trees with {trees.n_leaves:,} leaves", self.oob)


@attrs.frozen(eq=False, repr=False)
class BaggedPredictor:
    """A fitted bagging ensemble, which averages the outputs or votes of its members.

    Args:
        members: The fitted base estimators.
        schema: The columns and target that it was fitted to.
        voting: "soft" to average outputs, or "hard" to average votes.
        oob: The out-of-bag estimate, or None if it was not computed.

    Examples:
        >>> model = kd.model("bagging", base="baseline", n_estimators=3)
        >>> len(kd.fit(model, penguins, target="species").predictor.members)
        3
    """

    kind: ClassVar[str] = "bagging"
    version: ClassVar[int] = 1

    members: tuple[kd.Predictor, ...]
    schema: kd.Schema
    voting: str
    oob: OutOfBag | None = None

    @property
    def curve(self) -> pl.DataFrame | None:
        """The out-of-bag error by number of members, or None without `oob`."""
        return self.oob.error_curve if self.oob else None

    def predict(self, features: kd.Features, context: kd.Context) -> Floats:
        sums = np.zeros((features.n_rows, self.schema.target.n_outputs))
        for member in self.members:
            context.raise_if_cancelled()
            sums += _apply_voting(member.predict(features, context), self.voting)
        return sums / len(self.members)

    def predict_member(
        self, index: int, features: kd.Features, rows: Indices, context: kd.Context
    ) -> Floats:
        """Return the outputs of one member for a subset of rows.

        Args:
            index: The index of the member.
            features: The encoded features.
            rows: The indices of the rows to predict.
            context: The threads and cancellation flag to use.
        """
        if len(rows) == 0:
            return np.zeros((0, self.schema.target.n_outputs))
        outputs = self.members[index].predict(features.take(rows), context)
        return np.ascontiguousarray(_apply_voting(outputs, self.voting), np.float64)

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        sums = make_constant(np.zeros(self.schema.target.n_outputs))
        for member in self.members:
            outputs = build_graph(member, inputs, columns)
            if self.voting != "soft":
                outputs = outputs.argmax().equals(np.arange(outputs.width))
            sums += outputs
        return sums / len(self.members)

    def to_state(self) -> kd.State:
        arrays = self.oob.to_arrays() if self.oob else {}
        member_states = [dump(member) for member in self.members]
        return kd.State(self.kind, self.version, {"voting": self.voting}, arrays, member_states)

    @classmethod
    def from_state(cls, state: kd.State, schema: kd.Schema) -> BaggedPredictor:
        voting = state.value("voting", str)
        state.require(voting in ("soft", "hard"), f"voting is {voting!r}, not 'soft' or 'hard'")
        state.require(state.parts, "the ensemble has no members")
        members = [restore(member, schema, kd.Predictor) for member in state.parts]
        oob = OutOfBag.from_state(state, schema.target, len(members))
        return attrs.evolve(_make_bagged_predictor(members, schema, voting), oob=oob)

    def __repr__(self) -> str:
        return _format_ensemble(
            f"{len(self.members):,} of {type(self.members[0]).__name__}", self.oob
        )


@attrs.frozen(eq=False, repr=False)
class _ExplainableBaggedPredictor(BaggedPredictor):
    def contributions(self, features: kd.Features, context: kd.Context) -> Contributions:
        """Return the mean of the members' contributions, on the scale of the predictions."""
        values: Any = 0.0
        base: Any = 0.0
        for member in self.members:
            assert isinstance(member, Explainable)
            raw = member.contributions(features, context)
            converted = convert_to_output_scale(raw, self.schema.target)
            values, base = values + converted.values, base + converted.base
        return Contributions(values / len(self.members), base / len(self.members), converted.scale)


def _make_bagged_predictor(
    members: Sequence[kd.Predictor], schema: kd.Schema, voting: str
) -> BaggedPredictor:
    """Return a predictor that is `Explainable` if voting is soft and all `members` are."""
    is_explainable = voting == "soft" and all(isinstance(member, Explainable) for member in members)
    predictor_class = _ExplainableBaggedPredictor if is_explainable else BaggedPredictor
    return predictor_class(tuple(members), schema, voting)


class EnsembleBuilder:
    """Collects members from any thread in any order, concatenating trees in index order."""

    def __init__(self, schema: kd.Schema, voting: str) -> None:
        self._schema, self._voting = schema, voting
        self._lock = threading.Lock()
        self._pending: dict[int, Any] = {}
        self._concatenator = TreeConcatenator()
        self._n_concatenated = 0

    def add_member(self, index: int, member: kd.Predictor) -> None:
        with self._lock:
            self._pending[index] = member
            while isinstance(self._pending.get(self._n_concatenated), SingleTreePredictor):
                tree = self._pending.pop(self._n_concatenated).get_tree()
                if self._voting != "soft":
                    tree = _convert_to_votes(tree)
                self._concatenator.add(tree)
                self._n_concatenated += 1

    def build_predictor(self) -> BaggedPredictor | ForestPredictor:
        members = [self._pending[index] for index in sorted(self._pending)]
        if self._n_concatenated:
            trees = self._concatenator.finish()
            if not members:
                return ForestPredictor(trees, self._schema)
            # A base model can return a tree for one sample and another predictor for the next.
            members[:0] = (
                ForestPredictor(trees.tree(index), self._schema) for index in range(trees.n_trees)
            )
        return _make_bagged_predictor(members, self._schema, self._voting)


def _format_ensemble(members: str, oob: OutOfBag | None) -> str:
    score = f"; out-of-bag {oob.metric} {oob.errors[-1]:.4g}" if oob else ""
    return f"<The mean of {members}{score}>"
