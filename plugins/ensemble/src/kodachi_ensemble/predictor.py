"""The fitted ensemble: member predictors and the weights that combine them."""

from collections.abc import Sequence
from typing import ClassVar, cast

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import Floats
from kodachi.data import Column, Features, Schema
from kodachi.graph import Expression, make_constant
from kodachi.plugins import dump, restore
from kodachi.protocols import Predictor, RowPredictor, State, build_graph
from kodachi.runtime import Context
from kodachi.text import escape_control_characters
from kodachi_ensemble.combiner import PROBABILITY_OFFSET, Combiner, Link, get_stack_link


@attrs.frozen(eq=False)
class EnsemblePredictor:
    """A fitted `Ensemble` or `Auto`: an affine function of its members' outputs.

    | `link` | outputs |
    |---|---|
    | "identity" | intercept + Σ weight × member's outputs |
    | "log" | softmax(intercept + Σ weight × log(member's probabilities + 0.00001)) |

    Args:
        members: The fitted members. With none, the prediction is constant.
        names: The name of each member.
        weights: The weight of each member.
        intercept: One value per output.
        link: The scale on which the members are summed.

    Examples:
        >>> model = kd.model("ensemble", models=["logistic", "tree"], weights=[3, 1])
        >>> kd.fit(model, penguins, target="sex").predictor.table.rows()
        [('logistic', 0.75), ('tree', 0.25)]
    """

    kind: ClassVar[str] = "ensemble"
    version: ClassVar[int] = 1

    members: tuple[Predictor, ...]
    names: tuple[str, ...]
    weights: Floats
    intercept: Floats
    link: Link

    @property
    def table(self) -> pl.DataFrame:
        """The members, in the columns `model` and `weight`."""
        names = pl.Series(self.names, dtype=pl.String)
        return pl.DataFrame({"model": names, "weight": self.weights})

    @property
    def _combiner(self) -> Combiner:
        return Combiner(self.weights, self.intercept, self.link)

    def predict(self, features: Features, context: Context) -> Floats:
        outputs = self._combiner.combine_outputs(
            member.predict(features, context) for member in self.members
        )
        return outputs if self.members else np.tile(outputs, (features.n_rows, 1))

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        total = make_constant(self.intercept)
        for weight, member in zip(self.weights, self.members, strict=True):
            outputs = build_graph(member, inputs, columns)
            total += (
                np.log(outputs + PROBABILITY_OFFSET) if self.link == "log" else outputs
            ) * weight
        return total.softmax() if self.link == "log" else total

    def to_state(self) -> State:
        return State(
            self.kind,
            self.version,
            data={"names": list(self.names), "link": self.link},
            arrays={"weights": self.weights, "intercept": self.intercept},
            parts=[dump(member) for member in self.members],
        )

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> EnsemblePredictor:
        names, link = state.value("names", list), state.value("link", str)
        weights = state.array("weights", np.float64, len(state.parts))
        intercept = state.array("intercept", np.float64, schema.target.n_outputs)
        state.require(
            len(names) == len(weights) and all(isinstance(name, str) for name in names),
            "'names' must hold one string per member",
        )
        state.require(link in ("identity", get_stack_link(intercept)), "'link' is invalid")
        state.require(
            np.isfinite(weights).all() and np.isfinite(intercept).all(),
            "'weights' and 'intercept' must be finite",
        )
        members = [restore(part, schema, Predictor) for part in state.parts]
        return build_predictor(members, names, Combiner(weights, intercept, cast("Link", link)))

    def __str__(self) -> str:
        lines = (
            f"{weight:.3f} × {escape_control_characters(name)}"
            for name, weight in zip(self.names, self.weights, strict=True)
        )
        return "\n".join(lines) or "A constant: no member improves on the baseline."


@attrs.frozen(eq=False)
class RowEnsemblePredictor(EnsemblePredictor):
    """An ensemble whose members all have a low-latency path for one row."""

    def predict_row(self, values: Floats) -> Floats:
        members = cast("Sequence[RowPredictor]", self.members)
        return self._combiner.combine_outputs(member.predict_row(values) for member in members)


def build_predictor(
    members: Sequence[Predictor], names: Sequence[str], combiner: Combiner
) -> EnsemblePredictor:
    """Return an ensemble that is a `RowPredictor` if it has members and all of them are."""
    has_row_path = members and all(isinstance(member, RowPredictor) for member in members)
    predictor_class = RowEnsemblePredictor if has_row_path else EnsemblePredictor
    return predictor_class(tuple(members), tuple(names), *combiner)
