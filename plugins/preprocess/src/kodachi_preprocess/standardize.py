"""Standardization of numeric columns."""

import functools
from collections.abc import Sequence
from typing import ClassVar, Self

import attrs
import numpy as np

from kodachi.data import Column, Dataset, Features, Scaling, Schema
from kodachi.graph import Expression, concatenate, where
from kodachi.protocols import State
from kodachi.runtime import Context


@attrs.frozen(eq=False, slots=False)
class Standardizer:
    """A fitted `Standardize`."""

    kind: ClassVar[str] = "standardize"
    version: ClassVar[int] = 1

    scaling: Scaling = attrs.field(repr=False)

    @functools.cached_property
    def columns(self) -> tuple[Column, ...]:
        return tuple(
            column
            if column.is_raw_only or column.kind in ("number", "category", "empty")
            else Column(column.name)
            for column in self.scaling.columns
        )

    @property
    def sources(self) -> tuple[int, ...]:
        return tuple(range(len(self.columns)))

    def apply(self, features: Features, context: Context) -> Features:
        scaled_columns = self.scaling.transform_by_column(features, context, impute=False)
        scaled_by_index = dict(zip(self.scaling.numeric.tolist(), scaled_columns, strict=True))
        values = [
            scaled_by_index.get(index, features.get_stored_column(index)) for index in self.sources
        ]
        for index, column in enumerate(self.columns):
            if column.kind == "number" and index not in scaled_by_index:
                values[index] = np.where(np.isnan(values[index]), np.nan, np.float32(0))
        return Features(self.columns, values, features.n_rows)

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        outputs = [
            where(np.isnan(values), np.nan, 0) if column.kind == "number" else values
            for values, column in zip(inputs, self.columns, strict=True)
        ]
        scaled_columns = self.scaling.scale_expression(inputs)
        for index, scaled in zip(self.scaling.numeric, scaled_columns, strict=True):
            outputs[index] = scaled
        return concatenate(outputs)

    def to_state(self) -> State:
        return State(self.kind, self.version, arrays=self.scaling.arrays())

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        return cls(Scaling.from_state(state, schema.columns))


@attrs.frozen
class Standardize:
    """Scale each numeric column to mean 0 and standard deviation 1, like `StandardScaler`.

    A constant column becomes 0. Missing values and categorical columns are unchanged.

    Examples:
        >>> from kodachi_preprocess import Standardize
        >>> fitted = kd.fit(kd.pipeline(Standardize(), "linear"), penguins, target="body_mass_g")
        >>> fitted.predictor.transformers[0].kind
        'standardize'
    """

    stored_name: ClassVar[str] = "kodachi_preprocess.Standardize"

    def learn(self, data: Dataset, context: Context) -> Standardizer:
        return Standardizer(Scaling.learn(data.features, data.sample_weight, context))
