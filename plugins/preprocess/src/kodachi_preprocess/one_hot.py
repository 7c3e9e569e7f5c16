"""One-hot encoding of categorical columns."""

import functools
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

import attrs
import numpy as np

from kodachi.arrays import AnyArray, Codes
from kodachi.data import Column, Dataset, Features, Scaling, Schema
from kodachi.errors import LimitError
from kodachi.graph import Expression, concatenate
from kodachi.limits import MAX_COLUMNS
from kodachi.protocols import State
from kodachi.runtime import Context
from kodachi.settings import flag, whole

_NO_COLUMN = -1


@attrs.frozen(eq=False, slots=False)
class OneHotEncoder:
    """A fitted `OneHot`."""

    kind: ClassVar[str] = "one_hot"
    version: ClassVar[int] = 1

    input_columns: tuple[Column, ...] = attrs.field(repr=False)
    output_indices: dict[int, Codes] = attrs.field(repr=False)
    """For each categorical column, the indicator index of each category code.

    The last entry is for missing values. `_NO_COLUMN` sets no indicator.
    """

    @functools.cached_property
    def columns(self) -> tuple[Column, ...]:
        return tuple(
            output_column
            for index in range(len(self.input_columns))
            for output_column in self._iter_output_columns(index)
        )

    @functools.cached_property
    def sources(self) -> tuple[int, ...]:
        return tuple(
            index
            for index in range(len(self.input_columns))
            for _ in self._iter_output_columns(index)
        )

    def apply(self, features: Features, context: Context) -> Features:
        values: list[AnyArray] = []
        for index in range(features.n_columns):
            context.raise_if_cancelled()
            if (output_indices := self.output_indices.get(index)) is None:
                values.append(features.get_stored_column(index))
                continue
            missing_code = len(output_indices) - 1
            codes = np.fmin(features.get_stored_column(index), missing_code).astype(np.intp)
            # `_NO_COLUMN` indexes the extra last indicator, which is discarded.
            indicators = np.zeros((output_indices.max() + 2, features.n_rows), np.float32)
            indicators[output_indices[codes], np.arange(features.n_rows)] = 1
            values.extend(indicators[:-1])
        return Features(self.columns, values, features.n_rows)

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        outputs = list(inputs)
        for index, indices in self.output_indices.items():
            outputs[index] = inputs[index].lookup(indices).equals(np.arange(indices.max() + 1))
        return concatenate(outputs)

    def to_state(self) -> State:
        output_indices = np.concatenate([np.empty(0, np.int32), *self.output_indices.values()])
        return State(self.kind, self.version, arrays={"places": output_indices})

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        sizes = {
            index: len(column.categories) + 1
            for index, column in enumerate(schema.columns)
            if column.is_category
        }
        concatenated = state.array("places", np.int32, sum(sizes.values()))
        offsets = np.cumsum([*sizes.values()], dtype=int)
        output_indices = dict(zip(sizes, np.split(concatenated, offsets), strict=False))
        for indices in output_indices.values():
            distinct = np.unique(indices[indices != _NO_COLUMN])
            is_consecutive = len(distinct) > 0 and np.array_equal(
                distinct, np.arange(len(distinct))
            )
            state.require(is_consecutive, "the indices in 'places' are not consecutive from 0")
        state.require(
            _count_output_columns(output_indices) <= MAX_COLUMNS,
            f"it has more than {MAX_COLUMNS:,} output columns",
        )
        return cls(schema.columns, output_indices)

    def _iter_output_columns(self, index: int) -> Iterator[Column]:
        column, output_indices = self.input_columns[index], self.output_indices.get(index)
        if output_indices is None:
            yield column
            return
        suffixes: dict[int, str] = {}
        for category, output_index in zip(column.categories, output_indices.tolist(), strict=False):
            suffixes[output_index] = " is rare" if output_index in suffixes else f"={category}"
        suffixes[int(output_indices[-1])] = " is missing"
        for output_index in range(output_indices.max() + 1):
            yield Column(column.name + suffixes[output_index], "boolean")


@attrs.frozen(kw_only=True)
class OneHot:
    """One-hot encode each categorical column as Boolean indicator columns.

    Missing values get their own indicator if they occur in the training rows.

    Args:
        max_categories: The maximum number of indicators for the categories of one column. If there
            are more categories, the least frequent are grouped into the last indicator.
        drop_first: Whether to drop the first indicator of each column.

    Examples:
        >>> from kodachi_preprocess import OneHot
        >>> frame = pl.DataFrame({"color": ["red", "blue", "red"], "y": [0.5, 1.5, 2.5]})
        >>> fitted = kd.fit(kd.pipeline(OneHot(), "linear"), frame, target="y")
        >>> [column.name for column in fitted.predictor.transformers[0].columns]
        ['color=blue', 'color=red']
    """

    stored_name: ClassVar[str] = "kodachi_preprocess.OneHot"
    max_categories: int = attrs.field(default=100, validator=whole(2))
    drop_first: bool = attrs.field(default=False, validator=flag)

    def learn(self, data: Dataset, context: Context) -> OneHotEncoder:
        columns = data.features.columns
        categorical = [index for index, column in enumerate(columns) if column.is_category]
        scaling = Scaling.learn(data.features.select(categorical), data.sample_weight, context)
        output_indices = {
            index: self._assign_output_indices(scaling.get_category_frequencies(position))
            for position, index in enumerate(categorical)
        }
        if (n_output_columns := _count_output_columns(output_indices)) > MAX_COLUMNS:
            raise LimitError(
                f"one_hot would create {n_output_columns:,} columns; the limit is {MAX_COLUMNS:,}. "
                "Decrease `max_categories`."
            )
        return OneHotEncoder(columns, output_indices)

    def _assign_output_indices(self, frequencies: AnyArray) -> Codes:
        observed = frequent = np.flatnonzero(frequencies[:-1])
        if len(observed) > self.max_categories:
            frequent = np.sort(
                np.argsort(-frequencies[:-1], kind="stable")[: self.max_categories - 1]
            )
        output_indices = np.full(len(frequencies), _NO_COLUMN, np.int32)
        output_indices[observed] = len(frequent)
        output_indices[frequent] = np.arange(len(frequent))
        if frequencies[-1]:
            output_indices[-1] = output_indices.max() + 1
        output_indices[frequencies == 0] = output_indices[-1]
        if self.drop_first and output_indices.max() > 0:
            output_indices[output_indices != _NO_COLUMN] -= 1
        return output_indices


def _count_output_columns(output_indices: dict[int, Codes]) -> int:
    return sum(int(indices.max()) + 1 for indices in output_indices.values())
