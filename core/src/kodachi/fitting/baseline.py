"""The baseline model, like scikit-learn's `DummyClassifier` and `DummyRegressor`."""

from collections.abc import Sequence
from typing import ClassVar, Self

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.data import Column, Dataset, Features, Schema, Task
from kodachi.graph import Expression, make_constant
from kodachi.protocols import Contributions, State
from kodachi.runtime import Context


@attrs.frozen(eq=False)
class Constant:
    """Predicts the same outputs for every row."""

    kind: ClassVar[str] = "constant"
    version: ClassVar[int] = 1

    outputs: Floats

    def predict(self, features: Features, context: Context) -> Floats:
        return np.tile(self.outputs, (features.n_rows, 1))

    def contributions(self, features: Features, context: Context) -> Contributions:
        zeros = np.zeros((features.n_rows, len(self.outputs), features.n_columns))
        scale = "value" if len(self.outputs) == 1 else "probability"
        return Contributions(zeros, self.outputs, scale)

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        return make_constant(self.outputs)

    def to_state(self) -> State:
        return State(self.kind, self.version, arrays={"outputs": self.outputs})

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        return cls(state.array("outputs", np.float64, schema.target.n_outputs))


@attrs.frozen
class Baseline:
    """Ignores the features, and predicts the weighted class frequencies or the weighted mean."""

    stored_name: ClassVar[str] = "kodachi.Baseline"
    tasks: ClassVar[tuple[Task, ...]] = ("classification", "regression")

    def fit(self, data: Dataset, context: Context) -> Constant:
        normalized_weights = data.mass / data.mass.sum()
        if data.task == "regression":
            return Constant(np.array([(normalized_weights * data.y).sum()]))
        class_weight_sums = np.bincount(data.y, data.mass, data.target.n_outputs)
        return Constant(class_weight_sums / data.mass.sum())

    def complexity(self) -> tuple[float, ...]:
        return (0,)
