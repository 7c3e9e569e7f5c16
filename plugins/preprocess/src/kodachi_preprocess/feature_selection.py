"""Feature selection: a correlation filter and univariate selection."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import attrs
import numpy as np
lazy from scipy import sparse

from kodachi.arrays import Codes, Floats, Indices, as_read_only
from kodachi.compiling import kernel
from kodachi.data import (
    Column,
    ColumnTable,
    Dataset,
    Features,
    Scaling,
    ScalingParams,
    Schema,
    scale_column,
)
from kodachi.graph import Expression
from kodachi.protocols import State
from kodachi.runtime import Context, limit_blas_threads
from kodachi.settings import real, whole

_CORRELATION_BLOCK_COLUMNS = 256
_CORRELATION_BLOCK_ROWS = 2**14
_CORRELATION_TOLERANCE = 1e-12  # absorbs rounding, so that `threshold=1` drops exact duplicates
_CELLS_PER_TASK = 2**18
_CHUNK_ROWS = 512
_MIN_RELATIVE_NULL_MEAN = 1e-12
_MIN_STATISTIC_RATIO = 1e-300


@attrs.frozen(eq=False)
class ColumnSelector:
    """A fitted feature selector: keeps the input columns `sources`, in input order."""

    kind: ClassVar[str] = "selection"
    version: ClassVar[int] = 1

    columns: tuple[Column, ...]
    sources: tuple[int, ...]

    @classmethod
    def from_indices(cls, input_columns: tuple[Column, ...], indices: Indices) -> Self:
        sources = tuple(sorted(indices.tolist()))
        return cls(tuple(input_columns[index] for index in sources), sources)

    def apply(self, features: Features, context: Context) -> Features:
        return features.select(self.sources)

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        return inputs[self.sources]

    def to_state(self) -> State:
        return State(self.kind, self.version, arrays={"kept": np.array(self.sources, np.int64)})

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        indices = state.array("kept", np.int64, None)
        state.require(len(indices), "'kept' is empty")
        is_in_range = (indices >= 0) & (indices < len(schema.columns))
        state.require(is_in_range.all(), "'kept' has a column index that is out of range")
        state.require((np.diff(indices) > 0).all(), "'kept' is not strictly increasing")
        return cls.from_indices(schema.columns, indices)


@attrs.frozen(kw_only=True)
class DropCorrelated:
    """Drop each numeric column that is highly correlated with an earlier selected column.

    Columns are visited from left to right. Missing values count as the column mean. Categorical
    and constant columns are always selected.

    Args:
        threshold: The absolute Pearson correlation at or above which a column is dropped.

    Examples:
        >>> from kodachi_preprocess import DropCorrelated
        >>> frame = pl.DataFrame({"a": [1, 2, 4], "b": [2, 4, 8], "y": [0.5, 1.5, 2.5]})
        >>> fitted = kd.fit(kd.pipeline(DropCorrelated(), "linear"), frame, target="y")
        >>> [column.name for column in fitted.predictor.transformers[0].columns]
        ['a']
    """

    stored_name: ClassVar[str] = "kodachi_preprocess.DropCorrelated"
    threshold: float = attrs.field(default=0.95, validator=real(above=0, at_most=1))

    def learn(self, data: Dataset, context: Context) -> ColumnSelector:
        data = data.drawn()
        scaling = Scaling.learn(data.features, data.sample_weight, context)
        scaled = scaling.transform_by_column(data.features, context)
        if data.sample_weight is not None:
            scaled *= np.sqrt(data.mass)
        norms, is_selected = np.zeros(len(scaled)), np.zeros(len(scaled), np.bool_)
        threshold = self.threshold - _CORRELATION_TOLERANCE
        with limit_blas_threads():
            for start in range(0, len(scaled), _CORRELATION_BLOCK_COLUMNS):
                stop = min(start + _CORRELATION_BLOCK_COLUMNS, len(scaled))
                products = _compute_inner_products(scaled[start:stop], scaled[:stop], context)
                norms[start:stop] = np.sqrt(products.diagonal(start))
                bounds = threshold * np.outer(norms[start:stop], norms[:stop])
                for index, is_correlated in enumerate(np.abs(products) >= bounds, start):
                    is_selected[index] = not is_correlated[is_selected[:stop]].any()
        indices = np.delete(np.arange(data.features.n_columns), scaling.numeric[~is_selected])
        return ColumnSelector.from_indices(data.features.columns, indices)


def _compute_inner_products(left: Floats, right: Floats, context: Context) -> Floats:
    """Return `left @ right.T`, summed over fixed row blocks so that it is deterministic."""
    partial_sums = context.map_blocks(
        lambda start, stop: left[:, start:stop] @ right[:, start:stop].T,
        left.shape[1],
        _CORRELATION_BLOCK_ROWS,
    )
    return sum(partial_sums[1:], partial_sums[0])


@attrs.frozen(kw_only=True)
class SelectTop:
    """Select the `k` columns with the most significant univariate association with the target.

    Numeric columns are ranked as by the F-test, like scikit-learn's `SelectKBest`. The score of a
    categorical column accounts for its degrees of freedom, so an ID column scores as noise.

    Args:
        k: The number of columns to select.

    Examples:
        >>> from kodachi_preprocess import SelectTop
        >>> fitted = kd.fit(kd.pipeline(SelectTop(k=2), "logistic"), penguins, target="species")
        >>> len(fitted.predictor.transformers[0].columns)
        2
    """

    stored_name: ClassVar[str] = "kodachi_preprocess.SelectTop"
    k: int = attrs.field(default=10, validator=whole(1))

    def learn(self, data: Dataset, context: Context) -> ColumnSelector:
        ranking = np.argsort(-_score_columns(data.drawn(), context), kind="stable")
        return ColumnSelector.from_indices(data.features.columns, ranking[: self.k])


class _EncodedTarget(NamedTuple):
    """The target in one form for both tasks: a regression target is a single class."""

    labels: Codes
    class_weight_sums: Floats
    weighted_response: Floats
    """`sample_weight`, multiplied for regression by the standardized target."""
    sample_weight: Floats

    @classmethod
    def from_dataset(cls, data: Dataset, context: Context) -> Self:
        if data.task == "classification":
            labels, weighted_response = data.y, data.mass
        else:
            labels = as_read_only(np.zeros(data.n_rows, np.int32))
            target = Features([Column(data.target.name)], [data.y])
            scaling = Scaling.learn(target, data.sample_weight, context)
            # A constant target yields no column, and the empty sum is 0.
            standardized = scaling.transform_by_column(target, context).sum(axis=0)
            weighted_response = as_read_only(data.mass * standardized)
        class_weight_sums = np.bincount(labels, data.mass).astype(np.float64)
        return cls(labels, class_weight_sums, weighted_response, data.mass)


def _score_columns(data: Dataset, context: Context) -> Floats:
    """Approximate each column's -2 log p of a chi-square test, in a form that cannot underflow.

    Non-uniform sample weights inflate a statistic, so each one is divided by its mean under the
    null hypothesis.
    """
    scaling = Scaling.learn(data.features, data.sample_weight, context)
    target, squared_weights = _EncodedTarget.from_dataset(data, context), data.mass**2
    inflation = squared_weights.sum() / data.mass.sum()
    statistics = _compute_numeric_statistics(data.features, scaling, target, context)
    column_dof, null_means = np.ones(len(statistics)), np.full(len(statistics), inflation)
    for column in scaling.categorical:
        context.raise_if_cancelled()
        weight_sums = scaling.get_category_frequencies(column) * target.class_weight_sums.sum()
        missing_code = len(weight_sums) - 1
        codes = np.fmin(data.features.get_stored_column(column), missing_code).astype(np.int32)
        observed = np.flatnonzero(weight_sums)
        column_dof[column] = len(observed) - 1
        category_inflations = np.bincount(codes, squared_weights)[observed] / weight_sums[observed]
        null_means[column] = max(
            category_inflations.sum() - inflation, _MIN_RELATIVE_NULL_MEAN * inflation
        )
        if data.task == "classification":
            statistics[column] = _compute_chi_square(codes, weight_sums, target)
        else:
            response_sums = np.bincount(codes, target.weighted_response)[observed]
            statistics[column] = (response_sums**2 / weight_sums[observed]).sum()
    class_dof = max(1, int(np.count_nonzero(target.class_weight_sums)) - 1)
    ratios = np.maximum(statistics / (null_means * class_dof), _MIN_STATISTIC_RATIO)
    scores: Floats = np.copysign(column_dof * (ratios - 1 - np.log(ratios)), ratios - 1)
    scores[statistics <= 0] = -np.inf
    return scores


def _compute_chi_square(codes: Codes, weight_sums: Floats, target: _EncodedTarget) -> float:
    """Return Pearson's chi-square from a sparse contingency table, of at most one cell per row."""
    labels, class_weight_sums, _, sample_weight = target
    cells = sparse.csr_array((sample_weight, (codes, labels))).tocoo()
    terms = cells.data / weight_sums[cells.row] * (cells.data / class_weight_sums[cells.col])
    return float(class_weight_sums.sum() * (terms.sum() - 1))


def _compute_numeric_statistics(
    features: Features, scaling: Scaling, target: _EncodedTarget, context: Context
) -> Floats:
    """Return one statistic per column, which is 0 for categorical and constant columns."""
    statistics, table = np.zeros(features.n_columns), features.table
    params = scaling.params._replace(fills=np.full(len(scaling.numeric), np.nan))
    context.map_blocks(
        lambda start, stop: _accumulate_statistics(table, params, target, start, stop, statistics),
        len(scaling.numeric),
        max(1, _CELLS_PER_TASK // features.n_rows),
    )
    return statistics


@kernel
def _accumulate_statistics(
    table: ColumnTable,
    params: ScalingParams,
    target: _EncodedTarget,
    column_start: int,
    column_stop: int,
    statistics: Floats,
) -> None:
    """Sum over classes (Σ weighted_response × x)² / Σ sample_weight, skipping missing values.

    For classification that is the between-class sum of squares. For regression it is the row
    count times the squared correlation.
    """
    labels, class_weight_sums, weighted_response, sample_weight = target
    n_classes, n_rows = len(class_weight_sums), len(sample_weight)
    chunk, sums = np.empty(_CHUNK_ROWS), np.empty((n_classes, 2))
    for index in range(column_start, column_stop):
        for label in range(n_classes):
            sums[label, 0] = sums[label, 1] = 0.0
        for start in range(0, n_rows, len(chunk)):
            row_count = min(len(chunk), n_rows - start)
            scale_column(table, params, index, start, row_count, chunk)
            for offset in range(row_count):
                row, is_missing = np.uint64(start + offset), np.isnan(chunk[offset])
                sums[np.uint64(labels[row]), 0] += (
                    0.0 if is_missing else weighted_response[row] * chunk[offset]
                )
                sums[np.uint64(labels[row]), 1] += 0.0 if is_missing else sample_weight[row]
        for label in range(n_classes):
            if sums[label, 1] > 0:
                statistics[params.numeric[index]] += sums[label, 0] ** 2 / sums[label, 1]
