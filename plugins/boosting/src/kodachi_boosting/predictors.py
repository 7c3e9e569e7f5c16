"""Fitted boosting models: additive ensembles of trees, or of any other predictor."""

from collections.abc import Sequence
from typing import ClassVar, Self, cast

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Floats
from kodachi.data import Column, Features, Schema, Target
from kodachi.graph import Expression, concatenate, make_constant
from kodachi.plugins import dump, restore
from kodachi.protocols import LINKS, Contributions, Explainable, Link, Predictor, State, build_graph
from kodachi.runtime import Context
from kodachi.trees import Trees
from kodachi_boosting.objective import SCORE_SCALES, TRAIN, apply_inverse_link
from kodachi_boosting.target_encoding import TargetEncoder

RESIDUAL_TARGET = Target("pseudo-residual")


@attrs.frozen(eq=False, repr=False)
class _BoostedPredictor:
    """Predicts the inverse link of `init_score` plus the output of each round."""

    link: Link
    init_score: Floats
    losses: Floats

    @property
    def n_rounds(self) -> int:
        """The number of boosting rounds in the model."""
        return int(np.count_nonzero(~np.isnan(self.losses[1:, TRAIN])))

    @property
    def curve(self) -> pl.DataFrame:
        """The learning curve, with columns `round`, `train` and `held_out`.

        Round 0 is the initial score. `train` is the mean training loss, and `held_out` is the mean
        validation loss, which is null without early stopping.
        """
        train, validation = self.losses.T
        columns = {"round": np.arange(len(train)), "train": train, "held_out": validation}
        return pl.DataFrame(columns, nan_to_null=True)

    def _lower_inverse_link(self, scores: Expression) -> Expression:
        match self.link:
            case "identity":
                return scores
            case "log":
                return cast("Expression", np.exp(scores))
            case "logit":
                return (scores * [-1, 1]).sigmoid()
            case "softmax":
                return scores.softmax()

    def _get_common_arrays(self) -> dict[str, AnyArray]:
        return {"start": self.init_score, "losses": self.losses}


def _read_common_fields(state: State, schema: Schema) -> tuple[Link, Floats, Floats]:
    link, target = cast("Link", state.value("link", str)), schema.target
    state.require(link in LINKS[target.task], f"link {link!r} does not support {target.task}")
    state.require(link != "logit" or target.n_outputs == 2, "link 'logit' requires two classes")
    init_score = state.array("start", np.float64, target.n_outputs if link == "softmax" else 1)
    state.require(np.isfinite(init_score).all(), "the initial score 'start' is not finite")
    return link, init_score, state.array("losses", np.float64, None, 2)


@attrs.frozen(eq=False, repr=False)
class BoostedTrees(_BoostedPredictor):
    """Gradient-boosted trees, as fitted by `GradientBoosting` without a `base`.

    Args:
        link: The link function between predictions and raw scores.
        init_score: The raw score of each output before the first round.
        losses: The mean training and validation loss per round, or NaN where not measured.
        trees: The trees, which read the features followed by the target-encoded columns.
        target_encoder: The encoder of columns with more than `max_bins` categories.

    Examples:
        >>> model = kd.model("boosting", n_estimators=5)
        >>> predictor = kd.fit(model, penguins, target="species").predictor
        >>> predictor.n_rounds, predictor.trees.n_trees
        (5, 15)
    """

    kind: ClassVar[str] = "boosted_trees"
    version: ClassVar[int] = 1

    trees: Trees
    target_encoder: TargetEncoder

    def predict(self, features: Features, context: Context) -> Floats:
        encoded = self.target_encoder.transform(features)
        return apply_inverse_link(self.link, self.trees.predict(encoded, context, self.init_score))

    def predict_row(self, values: Floats) -> Floats:
        scores = self.trees.predict_row(self.target_encoder.transform_row(values), self.init_score)
        return apply_inverse_link(self.link, scores[np.newaxis]).ravel()

    def contributions(self, features: Features, context: Context) -> Contributions:
        encoder = self.target_encoder
        values, base = self.trees.contributions(
            encoder.transform(features), context, self.init_score
        )
        return Contributions(encoder.merge_contributions(values), base, SCORE_SCALES[self.link])

    def tree_schema(self, schema: Schema) -> Schema:
        """Return the schema to pass to `trees.text`, `trees.draw` and `trees.nodes`.

        Args:
            schema: The fitted model's schema, to which the target-encoded columns are appended.
        """
        return self.target_encoder.transform_schema(schema)

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        encoded = self.target_encoder.transform_expression(inputs)
        return self._lower_inverse_link(self.trees.to_graph(encoded, self.init_score))

    def to_state(self) -> State:
        arrays = self._get_common_arrays() | self.trees.to_arrays()
        arrays |= self.target_encoder.to_arrays()
        return State(self.kind, self.version, {"link": self.link}, arrays)

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        link, init_score, losses = _read_common_fields(state, schema)
        encoder = TargetEncoder.from_state(state, schema)
        trees = Trees.from_state(state, encoder.transform_schema(schema), len(init_score))
        return cls(link, init_score, losses, trees, encoder)

    def __repr__(self) -> str:
        return (
            f"<Boosted trees: {self.n_rounds:,} rounds, {self.trees.n_trees:,} trees, "
            f"{self.trees.n_leaves:,} leaves, {self.link} link>"
        )


@attrs.frozen(eq=False, repr=False)
class BoostedMembers(_BoostedPredictor):
    """A boosted ensemble of any predictor, as fitted by `GradientBoosting` with a `base`.

    Args:
        link: The link function between predictions and raw scores.
        init_score: The raw score of each output before the first round.
        losses: The mean training and validation loss per round, or NaN where not measured.
        members: The fitted base estimators in round order, one per output in each round.
        step_sizes: The factor that multiplies each member's prediction.

    Examples:
        >>> model = kd.model("boosting", base="linear", n_estimators=3)
        >>> len(kd.fit(model, penguins, target="body_mass_g").predictor.members)
        3
    """

    kind: ClassVar[str] = "boosted_members"
    version: ClassVar[int] = 1

    members: tuple[Predictor, ...]
    step_sizes: Floats

    def predict(self, features: Features, context: Context) -> Floats:
        scores = np.tile(self.init_score, (features.n_rows, 1))
        for index, (member, step) in enumerate(zip(self.members, self.step_sizes, strict=True)):
            output = index % len(self.init_score)
            scores[:, output] += step * member.predict(features, context)[:, 0]
        return apply_inverse_link(self.link, scores)

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        scores = [make_constant(score) for score in self.init_score]
        for index, (member, step) in enumerate(zip(self.members, self.step_sizes, strict=True)):
            scores[index % len(scores)] += build_graph(member, inputs, columns) * step
        return self._lower_inverse_link(concatenate(scores))

    def to_state(self) -> State:
        member_states = [dump(member) for member in self.members]
        arrays = self._get_common_arrays() | {"steps": self.step_sizes}
        return State(self.kind, self.version, {"link": self.link}, arrays, member_states)

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> BoostedMembers:
        step_sizes = state.array("steps", np.float64, len(state.parts))
        state.require(np.isfinite(step_sizes).all(), "a step size in 'steps' is not finite")
        member_schema = Schema(schema.columns, RESIDUAL_TARGET)
        members = tuple(restore(member, member_schema, Predictor) for member in state.parts)
        return make_boosted_members(*_read_common_fields(state, schema), members, step_sizes)

    def __repr__(self) -> str:
        return (
            f"<Boosted members: {self.n_rounds:,} rounds, {len(self.members):,} members, "
            f"{self.link} link>"
        )


class _ExplainableBoostedMembers(BoostedMembers):
    def contributions(self, features: Features, context: Context) -> Contributions:
        values = np.zeros((features.n_rows, len(self.init_score), features.n_columns))
        base = self.init_score.copy()
        for index, (member, step) in enumerate(zip(self.members, self.step_sizes, strict=True)):
            contributions = cast("Explainable", member).contributions(features, context)
            values[:, index % len(base)] += step * contributions.values[:, 0]
            base[index % len(base)] += step * contributions.base[0]
        return Contributions(values, base, SCORE_SCALES[self.link])


def make_boosted_members(
    link: Link,
    init_score: Floats,
    losses: Floats,
    members: tuple[Predictor, ...],
    step_sizes: Floats,
) -> BoostedMembers:
    """Return a `BoostedMembers` that is `Explainable` if all `members` are."""
    is_explainable = all(isinstance(member, Explainable) for member in members)
    predictor_class = _ExplainableBoostedMembers if is_explainable else BoostedMembers
    return predictor_class(link, init_score, losses, members, step_sizes)
