"""Imputation and standardization: the design matrix of linear models and kNN."""

import functools
import math
import sys
from collections.abc import Callable
from typing import NamedTuple, NoReturn, Protocol, Self

import attrs
import numpy as np

from kodachi.arrays import AnyArray, Codes, Floats, Indices, as_read_only
from kodachi.compiling import inline, kernel
from kodachi.data.columns import Column
from kodachi.data.features import ColumnTable, Features, prefetch_rows, read_value_at
from kodachi.data.moments import CyclicWeights, Moments, compute_moments
from kodachi.errors import DataError
from kodachi.graph import Expression
from kodachi.runtime import Context

_CELLS_PER_TASK = 2**18
_MAX_PREFETCH_ROWS = 256
_MIN_BLOCK_ROWS = 512
_CHUNK_ROWS = 128
_MAX_SCALE_EXPONENT = 1000  # keeps the power of two finite for a subnormal deviation
_ONES = as_read_only(np.ones(1024))
_MAX_Z_SCORE = 1e150  # keeps sums of squares finite


class _StateReader(Protocol):
    """The subset of `State` that this module needs. `State` is defined in a higher layer."""

    def require(self, condition: object, message: str, /) -> None: ...

    def array(self, name: str, dtype: type[np.float64], /, *shape: int | None) -> Floats: ...


class DesignMatrix(NamedTuple):
    """Imputed and scaled features, as `Scaling.matrix` returns them.

    Args:
        numbers: Finite values, of shape (n_rows, len(Scaling.numeric)).
        codes: Category codes, of shape (n_rows, len(Scaling.categorical)). A missing value has the
            code `len(column.categories)`.

    Examples:
        >>> from kodachi.data import Column, Scaling
        >>> features, context = kd.Features([Column("x")], [np.arange(3.0)]), kd.Context()
        >>> Scaling.learn(features, None, context).matrix(features, context).numbers.shape
        (3, 1)
    """

    numbers: Floats
    codes: Codes


class ScalingParams(NamedTuple):
    """A `Scaling` in the form that kernels take: `(value * unit - shift) * factor`.

    Args:
        numeric: The indices of the numeric columns.
        units: Powers of two, which prevent overflow in the subtraction without rounding.
        shifts: The means, multiplied by `units`.
        factors: The reciprocals of the standard deviations multiplied by `units`.
        fills: The output for a missing value.
        limit: The maximum absolute output.
        categorical: The indices of the categorical columns.
        offsets: The start of each column in `shares`.
        shares: The category frequencies.

    Examples:
        >>> from kodachi.data import Column, Scaling
        >>> features = kd.Features([Column("x")], [np.arange(3.0)])
        >>> Scaling.learn(features, None, kd.Context()).params.numeric
        array([0])
    """

    numeric: Indices
    units: Floats
    shifts: Floats
    factors: Floats
    fills: Floats
    limit: float
    categorical: Indices
    offsets: Indices
    shares: Floats


@attrs.frozen(eq=False, slots=False)
class Scaling:
    """Mean imputation and standardization of numeric features. Categories remain codes.

    All statistics use the sample weights, and means and deviations exclude missing values. A
    category whose weight sum is 0 is treated as missing.

    Args:
        columns: The feature columns.
        means: Each column's mean.
        deviations: Each column's standard deviation: exactly 0 if constant, empty or categorical.
        shares: For each categorical column, the frequency of each category and of missing values.
        standardize: If False, numeric columns are only imputed, and constant ones are kept.

    Examples:
        >>> from kodachi.data import Column, Scaling
        >>> features = kd.Features([Column("x")], [np.array([1.0, np.nan, 3.0])])
        >>> Scaling.learn(features, None, kd.Context()).means
        array([2.])
    """

    columns: tuple[Column, ...]
    means: Floats
    deviations: Floats
    shares: Floats
    standardize: bool = True

    @classmethod
    def learn(
        cls, features: Features, mass: Floats | None, context: Context, *, standardize: bool = True
    ) -> Self:
        """Return the scaling fitted to training rows.

        Args:
            features: The training features.
            mass: The sample weights, or None for uniform weights.
            context: Provides the threads.
            standardize: Whether to center and scale in addition to imputing.
        """
        n_columns, offsets = features.n_columns, _compute_category_offsets(features.columns)
        moments = Moments(np.zeros(n_columns), np.zeros(n_columns), offsets, np.zeros(offsets[-1]))
        table = features.table
        weights = CyclicWeights(_ONES if mass is None else as_read_only(mass), features.n_rows)
        context.map_blocks(
            lambda start, stop: compute_moments(table, weights, start, stop, moments),
            n_columns,
            max(1, _CELLS_PER_TASK // max(1, features.n_rows)),
        )
        for index in np.flatnonzero(np.isnan(moments.deviations))[:1]:
            _raise_out_of_range(features.columns[index], features.get_stored_column(index))
        shares = moments.category_weights / (features.n_rows if mass is None else mass.sum())
        return cls(features.columns, moments.means, moments.deviations, shares, standardize)

    @functools.cached_property
    def offsets(self) -> Indices:
        """Column `j` has the frequencies `shares[offsets[j]:offsets[j + 1]]`."""
        return _compute_category_offsets(self.columns)

    @functools.cached_property
    def numeric(self) -> Indices:
        """The indices of the columns in `DesignMatrix.numbers`. Standardizing drops constants."""
        if self.standardize:
            return np.flatnonzero(self.deviations)
        non_numeric_kinds = ("category", "text", "identifier", "empty")
        return np.flatnonzero([column.kind not in non_numeric_kinds for column in self.columns])

    @functools.cached_property
    def categorical(self) -> Indices:
        """The indices of the columns in `DesignMatrix.codes`: non-constant categorical ones."""
        cumulative_seen = np.concatenate(([0], np.cumsum(self.shares > 0)))[self.offsets]
        return np.flatnonzero(cumulative_seen[1:] - cumulative_seen[:-1] > 1)

    def get_category_frequencies(self, column: int) -> Floats:
        """Return the weighted frequency of each category, followed by that of missing values.

        Args:
            column: The index of a categorical column.
        """
        return self.shares[self.offsets[column] : self.offsets[column + 1]]

    @functools.cached_property
    def params(self) -> ScalingParams:
        """The parameters that `scale_column` and `copy_category_indices` take."""
        means, deviations = self.means[self.numeric], self.deviations[self.numeric]
        ones, zeros = np.ones(len(means)), np.zeros(len(means))
        categorical_params = self.categorical, self.offsets, np.array(self.shares)
        if not self.standardize:
            return ScalingParams(
                self.numeric, ones, zeros, ones, means, sys.float_info.max, *categorical_params
            )
        units = np.ldexp(1.0, np.minimum(-np.frexp(deviations)[1], _MAX_SCALE_EXPONENT))
        factors = 1 / (deviations * units)
        return ScalingParams(
            self.numeric, units, means * units, factors, zeros, _MAX_Z_SCORE, *categorical_params
        )

    def matrix(self, features: Features, context: Context) -> DesignMatrix:
        """Return a new row-major design matrix.

        Args:
            features: The rows to transform.
            context: Provides the threads.

        Raises:
            DataError: If a value is infinite or would overflow.
        """
        matrix = self._allocate_matrix(features.n_rows)
        self._transform_in_blocks(_fill_matrix, features, context, matrix)
        return matrix

    def row(self, values: Floats) -> DesignMatrix:
        """Return the design matrix of one row.

        Args:
            values: One encoded value per column.
        """
        matrix, values = self._allocate_matrix(1), np.ascontiguousarray(values, np.float64)
        invalid_column = _fill_matrix(self.get_column_table(values), self.params, 0, 1, matrix)
        self.check(invalid_column, values.__getitem__)
        return matrix

    def transform_by_column(
        self, features: Features, context: Context, *, impute: bool = True
    ) -> Floats:
        """Return the transpose of `DesignMatrix.numbers`.

        Args:
            features: The rows to transform.
            context: Provides the threads.
            impute: If False, missing values remain NaN.
        """
        numbers = np.empty((len(self.numeric), features.n_rows))
        params = self.params if impute else self.params._replace(fills=self.params.fills + np.nan)
        self._transform_in_blocks(_fill_columns, features, context, numbers, params)
        return numbers

    def scale_expression(self, inputs: Expression) -> Expression:
        """Return the symbolic result of `transform_by_column` without imputation, transposed.

        Args:
            inputs: The encoded features.
        """
        params = self.params
        return (inputs[self.numeric] * params.units - params.shifts) * params.factors

    def get_column_table(self, values: Floats) -> ColumnTable:
        """Return a one-row `ColumnTable`, which is valid while `values` is alive.

        Args:
            values: A contiguous array of one encoded value per column.
        """
        byte_offsets, is_float32 = self._row_layout
        return ColumnTable(byte_offsets + values.ctypes.data, is_float32)

    def check(self, invalid_column: int, get_values: Callable[[int], AnyArray]) -> None:
        """Raise `DataError` for a column that `scale_column` reported as out of range.

        Args:
            invalid_column: The column index, or -1 if all columns are valid.
            get_values: Returns the values of a column, given its index.
        """
        if invalid_column >= 0:
            _raise_out_of_range(self.columns[invalid_column], get_values(invalid_column))

    def arrays(self) -> dict[str, AnyArray]:
        """Return the arrays that `from_state` requires in a `State`."""
        return {"means": self.means, "deviations": self.deviations, "shares": self.shares}

    @classmethod
    def from_state(
        cls, state: _StateReader, columns: tuple[Column, ...], *, standardize: bool = True
    ) -> Self:
        offsets = _compute_category_offsets(columns)
        means = state.array("means", np.float64, len(columns))
        deviations = state.array("deviations", np.float64, len(columns))
        shares = state.array("shares", np.float64, int(offsets[-1]))
        state.require(np.isfinite(means).all(), "a mean is not finite")
        state.require(((deviations >= 0) & (deviations < np.inf)).all(), "a deviation is invalid")
        state.require(not deviations[np.diff(offsets) > 0].any(), "a category has a deviation")
        state.require(((shares >= 0) & (shares < 2)).all(), "a category frequency is invalid")
        is_in_range = (deviations == 0) | (np.abs(means) / _MAX_Z_SCORE**2 <= deviations)
        state.require(is_in_range.all(), "a deviation is too small for its mean")
        return cls(columns, means, deviations, shares, standardize)

    @functools.cached_property
    def _row_layout(self) -> ColumnTable:
        n_columns = len(self.columns)
        return ColumnTable(
            np.arange(0, 8 * n_columns, 8, dtype=np.uint64), np.zeros(n_columns, np.bool_)
        )

    def _allocate_matrix(self, n_rows: int) -> DesignMatrix:
        codes = np.empty((n_rows, len(self.categorical)), np.int32)
        return DesignMatrix(np.empty((n_rows, len(self.numeric))), codes)

    def _transform_in_blocks(
        self,
        fill: Callable[..., int],
        features: Features,
        context: Context,
        out: DesignMatrix | Floats,
        params: ScalingParams | None = None,
    ) -> None:
        table, params = features.table, params or self.params
        invalid_columns = context.map_blocks(
            lambda start, stop: fill(table, params, start, stop, out),
            features.n_rows,
            max(_MIN_BLOCK_ROWS, 4 * _CELLS_PER_TASK // max(1, features.n_columns)),
        )
        self.check(max(invalid_columns, default=-1), features.get_stored_column)


def _compute_category_offsets(columns: tuple[Column, ...]) -> Indices:
    sizes = [len(column.categories) + 1 if column.kind == "category" else 0 for column in columns]
    return np.cumsum([0, *sizes], dtype=np.int64)


def _raise_out_of_range(column: Column, values: AnyArray) -> NoReturn:
    if np.isinf(values).any():
        raise DataError(
            f"Column {column.name!r} holds an infinity, which cannot be averaged or scaled. "
            "Replace it with a number or a null, or use a tree model."
        )
    raise DataError(
        f"Column {column.name!r} holds a value over {_MAX_Z_SCORE:g} standard deviations "
        "from its mean at fit. Use the same units as in the training data."
    )


@inline
def scale_column(
    table: ColumnTable, params: ScalingParams, index: int, start: int, count: int, out: Floats
) -> bool:
    """Impute and scale consecutive rows of one numeric column. For use in kernels.

    Args:
        table: The feature columns.
        params: The value of `Scaling.params`.
        index: An index into `params.numeric`.
        start: The first row index.
        count: The number of rows.
        out: Receives the values in `out[:count]`.

    Returns:
        Whether every scaled value is within `params.limit`.

    Examples:
        >>> from kodachi.compiling import kernel
        >>> from kodachi.data import scale_column
        >>> @kernel
        ... def scale_first_column(table, params, out):
        ...     return scale_column(table, params, 0, 0, len(out), out)
    """
    if index + 1 < len(params.numeric):  # tiles are too short for the hardware prefetcher
        prefetch_rows(table, params.numeric[index + 1], start, min(count, _MAX_PREFETCH_ROWS))
    column = params.numeric[index]
    address, is_float32 = table.addresses[column], table.is_float32[column]
    unit, shift, factor = params.units[index], params.shifts[index], params.factors[index]
    fill, limit, n_out_of_range = params.fills[index], params.limit, 0
    for row in range(count):
        scaled = (read_value_at(address, is_float32, start + row) * unit - shift) * factor
        n_out_of_range += abs(scaled) > limit  # a count vectorizes better than a flag
        out[row] = fill if math.isnan(scaled) else scaled
    return n_out_of_range == 0


@inline
def copy_category_indices(
    table: ColumnTable, params: ScalingParams, column: int, start: int, count: int, out: Codes
) -> None:
    """Copy consecutive categories as indices into `Scaling.shares`. For use in kernels.

    Args:
        table: The feature columns.
        params: The value of `Scaling.params`.
        column: The index of a categorical column.
        start: The first row index.
        count: The number of rows.
        out: Receives the indices in `out[:count]`.

    Examples:
        >>> from kodachi.compiling import kernel
        >>> from kodachi.data import copy_category_indices
        >>> @kernel
        ... def copy_first_categorical(table, params, out):
        ...     copy_category_indices(table, params, params.categorical[0], 0, len(out), out)
    """
    address, is_float32 = table.addresses[column], table.is_float32[column]
    first, missing_index = (
        np.float64(params.offsets[column]),
        np.float64(params.offsets[column + 1] - 1),
    )
    for row in range(count):
        category_index = first + read_value_at(address, is_float32, start + row)
        out[row] = np.int32(category_index if category_index < missing_index else missing_index)


@kernel(allocates=False)
def _fill_columns(
    table: ColumnTable, params: ScalingParams, start: int, stop: int, out: Floats
) -> int:
    for index in range(len(params.numeric)):
        if not scale_column(table, params, index, start, stop - start, out[index, start:]):
            return int(params.numeric[index])
    return -1


@kernel
def _fill_matrix(
    table: ColumnTable, params: ScalingParams, start: int, stop: int, out: DesignMatrix
) -> int:
    chunk, category_indices = np.empty(_CHUNK_ROWS), np.empty(_CHUNK_ROWS, np.int32)
    for first in range(start, stop, len(chunk)):
        count = min(len(chunk), stop - first)
        for index in range(len(params.numeric)):
            if not scale_column(table, params, index, first, count, chunk):
                return int(params.numeric[index])
            for row in range(count):
                out.numbers[first + row, index] = chunk[row]
        for index in range(len(params.categorical)):
            column = params.categorical[index]
            copy_category_indices(table, params, column, first, count, category_indices)
            for row in range(count):
                is_seen = params.shares[category_indices[row]] > 0
                category_index = (
                    category_indices[row] if is_seen else params.offsets[column + 1] - 1
                )
                out.codes[first + row, index] = category_index - params.offsets[column]
    return -1
