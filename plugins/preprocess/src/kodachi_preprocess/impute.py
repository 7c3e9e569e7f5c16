"""Imputation of missing values."""

import functools
from collections.abc import Sequence
from typing import ClassVar, Literal, Self

import attrs
import numpy as np

from kodachi.arrays import AnyArray, Booleans, Floats
from kodachi.compiling import kernel
from kodachi.data import Column, ColumnTable, Dataset, Features, Scaling, Schema, read_cell
from kodachi.graph import Expression, concatenate
from kodachi.protocols import State
from kodachi.runtime import Context
from kodachi.settings import flag, one_of

_CELLS_PER_TASK = 2**18
# Sample weights are normalized to mean 1, so an exact half of their sum is subject to rounding.
_HALF_WEIGHT_TOLERANCE = 1e-12


@attrs.frozen(eq=False, slots=False)
class Imputer:
    """A fitted `Impute`."""

    kind: ClassVar[str] = "impute"
    version: ClassVar[int] = 1

    input_columns: tuple[Column, ...] = attrs.field(repr=False)
    fill_values: Floats
    """The encoded fill value of each column. NaN if all its training values were missing."""
    has_indicator: Booleans = attrs.field(repr=False)

    @functools.cached_property
    def sources(self) -> tuple[int, ...]:
        return (*range(len(self.input_columns)), *np.flatnonzero(self.has_indicator).tolist())

    @functools.cached_property
    def columns(self) -> tuple[Column, ...]:
        indicator_inputs = (
            self.input_columns[index] for index in self.sources[len(self.input_columns) :]
        )
        return (
            *self.input_columns,
            *(Column(f"{column.name} is missing", "boolean") for column in indicator_inputs),
        )

    def apply(self, features: Features, context: Context) -> Features:
        table = features.table
        filled = np.empty((features.n_columns, features.n_rows))
        context.map_blocks(
            lambda start, stop: _fill_missing(table, self.fill_values, start, stop, filled),
            features.n_columns,
            max(1, _CELLS_PER_TASK // max(1, features.n_rows)),
        )
        indicators = [
            np.isnan(features.get_stored_column(index)).astype(np.float32)
            for index in self.sources[len(self.input_columns) :]
        ]
        return Features(self.columns, [*filled, *indicators], features.n_rows)

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        filled = map(Expression.fill_missing, inputs, self.fill_values, strict=True)
        return concatenate([*filled, np.isnan(inputs[np.flatnonzero(self.has_indicator)])])

    def to_state(self) -> State:
        arrays: dict[str, AnyArray] = {
            "fills": self.fill_values,
            "is_indicated": self.has_indicator,
        }
        return State(self.kind, self.version, arrays=arrays)

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        fill_values = state.array("fills", np.float64, len(schema.columns)).copy()
        for column, fill_value in zip(schema.columns, fill_values.tolist(), strict=True):
            is_code = fill_value.is_integer() and 0 <= fill_value < len(column.categories)
            is_valid = is_code or np.isnan(fill_value) or not column.is_category
            state.require(is_valid, "'fills' has an invalid category code")
        return cls(
            schema.columns, fill_values, state.array("is_indicated", np.bool_, len(fill_values))
        )


@attrs.frozen(kw_only=True)
class Impute:
    """Impute missing values, like scikit-learn's `SimpleImputer`.

    Categorical and Boolean columns are filled with their most frequent value.

    Args:
        strategy: The fill value for numeric columns: `"mean"` or `"median"`.
        add_indicator: Whether to append a Boolean column `x is missing` for each column `x` that
            has missing values in the training rows.

    Examples:
        >>> from kodachi_preprocess import Impute
        >>> frame = pl.DataFrame({"x": [1, None, 3], "y": [0.5, 1.5, 2.5]})
        >>> fitted = kd.fit(kd.pipeline(Impute(add_indicator=True), "linear"), frame, target="y")
        >>> [column.name for column in fitted.predictor.transformers[0].columns]
        ['x', 'x is missing']
    """

    stored_name: ClassVar[str] = "kodachi_preprocess.Impute"
    strategy: Literal["mean", "median"] = attrs.field(
        default="mean", validator=one_of("mean", "median")
    )
    add_indicator: bool = attrs.field(default=False, validator=flag)

    def learn(self, data: Dataset, context: Context) -> Imputer:
        data = data.drawn()
        features = data.features
        scaling = Scaling.learn(features, data.sample_weight, context)
        fill_values = scaling.means.copy()
        for index, column in enumerate(features.columns):
            if column.is_category:
                frequencies = scaling.get_category_frequencies(index)[:-1]
                fill_values[index] = frequencies.argmax() if frequencies.any() else np.nan
            elif (
                scaling.deviations[index] == 0 and np.isnan(features.get_stored_column(index)).all()
            ):
                fill_values[index] = np.nan
            elif column.kind == "boolean":
                fill_values[index] = fill_values[index] > 0.5
            elif self.strategy == "median":
                context.raise_if_cancelled()
                fill_values[index] = _compute_median(features.column(index), data)
        has_indicator = np.zeros(features.n_columns, np.bool_)
        if self.add_indicator:
            for index in np.flatnonzero(~np.isnan(fill_values)).tolist():
                has_indicator[index] = np.isnan(features.get_stored_column(index)).any()
        return Imputer(features.columns, fill_values, has_indicator)


def _compute_median(values: Floats, data: Dataset) -> float:
    """Return the weighted median: the midpoint of two values if the weight splits evenly."""
    if data.sample_weight is None:
        sorted_values = np.sort(values)
        n_present = int(sorted_values.searchsorted(np.nan))
        low, high = sorted_values[(n_present - 1) // 2], sorted_values[n_present // 2]
    else:
        order = np.argsort(values, kind="stable")[: np.count_nonzero(~np.isnan(values))]
        cumulative_weights = np.cumsum(data.mass[order])
        half_weight_bounds = (
            cumulative_weights[-1]
            / 2
            * np.array([1 - _HALF_WEIGHT_TOLERANCE, 1 + _HALF_WEIGHT_TOLERANCE])
        )
        low, high = values[order[cumulative_weights.searchsorted(half_weight_bounds)]]
    return float(low if low == high else low / 2 + high / 2)


@kernel(allocates=False)
def _fill_missing(
    table: ColumnTable, fill_values: Floats, start: int, stop: int, out: Floats
) -> None:
    for column in range(start, stop):
        fill_value = fill_values[column]
        for row in range(out.shape[1]):
            value = read_cell(table, column, row)
            out[column, row] = fill_value if np.isnan(value) else value
