"""Fitted coefficients: prediction, feature contributions and the table of estimates."""

import functools
from typing import NamedTuple, Self

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Codes, Floats, Indices
from kodachi.compiling import inline, kernel
from kodachi.data import (
    Column,
    ColumnTable,
    Features,
    Scaling,
    ScalingParams,
    copy_category_indices,
    scale_column,
)
from kodachi.graph import Expression
from kodachi.protocols import State
from kodachi.runtime import Context
from kodachi_logistic.kernels import choose_tile_rows, sigmoid, softmax
from kodachi_logistic.terms import TermLayout

_OPERATIONS_PER_TASK = 2**20
_MIN_ROWS_PER_TASK = 512
_MAX_COEFFICIENT = 1e100
_NO_INVALID_COLUMN = -1


class _CoefficientArrays(NamedTuple):
    intercepts: Floats
    slopes: Floats
    effects: Floats


@attrs.frozen(eq=False, slots=False)
class LinearCoefficients:
    """A raw score is the intercept, plus slopes × standardized values, plus category effects."""

    scaling: Scaling
    intercepts: Floats
    slopes: Floats
    """Shape (n_outputs, len(scaling.numeric)), per standard deviation."""
    effects: Floats
    """Shape (n_outputs, len(scaling.shares)).

    A category without training rows has the effect of a missing value. If no training value was
    missing, that is the mean effect of the column.
    """

    @classmethod
    def from_terms(cls, layout: TermLayout, coefficients: Floats) -> Self:
        scaling = layout.scaling
        effects = np.zeros((len(coefficients), len(scaling.shares)))
        effects[:, layout.category_indices] = coefficients[:, layout.n_numeric_terms :]
        for column in layout.categorical:
            missing = scaling.offsets[column + 1] - 1
            if scaling.shares[missing] == 0:
                effects[:, missing] = _compute_mean_effect(scaling, effects, column)
            unseen_codes = np.flatnonzero(scaling.get_category_frequencies(column) == 0)
            effects[:, scaling.offsets[column] + unseen_codes] = effects[:, [missing]]
        slopes = coefficients[:, 1 : layout.n_numeric_terms].copy()
        return cls(scaling, coefficients[:, 0].copy(), slopes, effects)

    def predict(self, features: Features, context: Context, n_classes: int = 0) -> Floats:
        """Return each row's raw scores or, if `n_classes` is positive, its probabilities."""
        out = np.empty((features.n_rows, n_classes or len(self.intercepts)))
        table, params, arrays = features.table, self.scaling.params, self._arrays
        operations_per_row = (features.n_columns + 8) * (3 + len(self.intercepts)) // 4
        invalid_columns = context.map_blocks(
            lambda start, stop: _predict_rows(
                table, params, arrays, n_classes > 0, start, stop, out
            ),
            features.n_rows,
            max(_MIN_ROWS_PER_TASK, _OPERATIONS_PER_TASK // operations_per_row),
        )
        invalid_column = max(invalid_columns, default=_NO_INVALID_COLUMN)
        self.scaling.check(invalid_column, features.get_stored_column)
        return out

    def predict_row(self, values: Floats, n_classes: int = 0) -> Floats:
        scaling, values = self.scaling, np.ascontiguousarray(values, np.float64)
        out = np.empty((1, n_classes or len(self.intercepts)))
        table = scaling.get_column_table(values)
        invalid_column = _predict_rows(
            table, scaling.params, self._arrays, n_classes > 0, 0, 1, out
        )
        scaling.check(invalid_column, values.__getitem__)
        return out.ravel()

    def lower_scores(self, inputs: Expression) -> Expression:
        """Return the symbolic raw scores."""
        scaling = self.scaling
        scores = scaling.scale_expression(inputs).fill_missing(0) @ self.slopes.T + self.intercepts
        for column in scaling.categorical:
            start, stop = scaling.offsets[column : column + 2]
            scores += inputs[column].lookup(self.effects.T[start:stop])
        return scores

    def compute_contributions(self, features: Features, context: Context) -> tuple[Floats, Floats]:
        """Return each column's contribution to each score, and the mean training score."""
        scaling, base_scores = self.scaling, self.intercepts.copy()
        standardized, codes = scaling.matrix(features, context)
        values = np.zeros((features.n_rows, len(base_scores), features.n_columns))
        values[:, :, scaling.numeric] = standardized[:, np.newaxis] * self.slopes
        for column, column_codes in zip(scaling.categorical, codes.T, strict=True):
            mean_effect = _compute_mean_effect(scaling, self.effects, column)
            values[:, :, column] = (
                self.effects.T[scaling.offsets[column] + column_codes] - mean_effect
            )
            base_scores += mean_effect
        return values, base_scores

    def to_frame(
        self, std_errors: Floats | None, target_scale: float = 1.0, target_mean: float = 0.0
    ) -> pl.DataFrame:
        """Return one row per output and term, in the original units of the columns.

        A raw score `s` corresponds to the prediction `target_mean + target_scale * s`.
        """
        scaling, params = self.scaling, self.scaling.params
        intercepts = self.intercepts - (self.slopes * (params.shifts * params.factors)).sum(axis=1)
        standardized = np.column_stack([intercepts, self.slopes, self.effects])
        term_scales = np.concatenate(
            [[1], scaling.deviations[scaling.numeric], np.ones(len(scaling.shares))]
        )
        terms, indices = _list_terms(scaling)
        with np.errstate(over="ignore"):
            estimates = (standardized * target_scale / term_scales)[:, indices]
            estimates[:, 0] += target_mean
            columns = {"estimate": estimates.ravel()}
            if std_errors is not None:
                columns["std_error"] = (std_errors * target_scale / term_scales)[:, indices].ravel()
        return pl.concat([terms] * len(intercepts)).hstack(pl.DataFrame(columns, nan_to_null=True))

    def to_arrays(self) -> dict[str, AnyArray]:
        arrays = {"intercepts": self.intercepts, "slopes": self.slopes, "effects": self.effects}
        return self.scaling.arrays() | arrays

    @classmethod
    def from_state(cls, state: State, columns: tuple[Column, ...], n_outputs: int) -> Self:
        scaling = Scaling.from_state(state, columns)
        arrays = (
            state.array("intercepts", np.float64, n_outputs),
            state.array("slopes", np.float64, n_outputs, len(scaling.numeric)),
            state.array("effects", np.float64, n_outputs, len(scaling.shares)),
        )
        is_in_range = all((np.abs(array) < _MAX_COEFFICIENT).all() for array in arrays)
        state.require(is_in_range, "a coefficient is out of range")
        return cls(scaling, *(array.copy() for array in arrays))

    @functools.cached_property
    def _arrays(self) -> _CoefficientArrays:
        return _CoefficientArrays(self.intercepts, self.slopes, self.effects)


def _compute_mean_effect(scaling: Scaling, effects: Floats, column: int) -> Floats:
    column_effects = effects[:, scaling.offsets[column] : scaling.offsets[column + 1]]
    mean: Floats = (column_effects * scaling.get_category_frequencies(column)).sum(axis=1)
    return mean


def _list_terms(scaling: Scaling) -> tuple[pl.DataFrame, Indices]:
    """Return the terms in column order, and their indices in (intercept, slopes, effects)."""
    terms: list[tuple[str, str | None, str | None]] = [("intercept", None, None)]
    indices = [0]
    slope_indices = {int(column): 1 + index for index, column in enumerate(scaling.numeric)}
    categorical = set(scaling.categorical.tolist())
    for index, column in enumerate(scaling.columns):
        if index in slope_indices:
            terms.append((column.name, column.name, None))
            indices.append(slope_indices[index])
        if index not in categorical:
            continue
        for code in np.flatnonzero(scaling.get_category_frequencies(index)):
            category = column.categories[code] if code < len(column.categories) else None
            term = f"{column.name} is missing" if category is None else f"{column.name}={category}"
            terms.append((term, column.name, category))
            indices.append(1 + len(slope_indices) + scaling.offsets[index] + code)
    schema = dict.fromkeys(("term", "column", "category"), pl.String)
    return pl.DataFrame(terms, schema, orient="row"), np.array(indices)


@kernel
def _predict_rows(
    table: ColumnTable,
    params: ScalingParams,
    coefficients: _CoefficientArrays,
    as_probabilities: bool,
    start: int,
    stop: int,
    out: Floats,
) -> int:
    """Fill `out[start:stop]`, or return the index of a column with an out-of-range value.

    Columns are summed in order, without BLAS, so a row's result does not depend on its batch.
    """
    n_outputs = len(coefficients.intercepts)
    tile_rows = min(stop - start, choose_tile_rows(len(table.addresses)))
    scores, scratch = np.empty((n_outputs, tile_rows)), np.empty((2, tile_rows))
    category_indices = np.empty(tile_rows, np.int32)
    for tile_start in range(start, stop, tile_rows):
        n_rows = min(tile_rows, stop - tile_start)
        for output in range(n_outputs):
            for row in range(n_rows):
                scores[output, row] = coefficients.intercepts[output]
        for index in range(len(params.numeric)):
            if not scale_column(table, params, index, tile_start, n_rows, scratch[0]):
                return int(params.numeric[index])
            for output in range(n_outputs):
                slope = coefficients.slopes[output, index]
                for row in range(n_rows):
                    scores[output, row] += slope * scratch[0, row]
        for column in params.categorical:
            copy_category_indices(table, params, column, tile_start, n_rows, category_indices)
            _add_effects(coefficients.effects, category_indices, n_rows, scores)
        _write_outputs(scores, n_rows, as_probabilities, scratch, out[tile_start:])
    return _NO_INVALID_COLUMN


@inline
def _add_effects(effects: Floats, category_indices: Codes, n_rows: int, scores: Floats) -> None:
    for output in range(len(scores)):
        for row in range(n_rows):
            scores[output, row] += effects[output, np.uint32(category_indices[row])]


@inline
def _write_outputs(
    scores: Floats, n_rows: int, as_probabilities: bool, scratch: Floats, out: Floats
) -> None:
    if as_probabilities and len(scores) == 1:
        for row in range(n_rows):
            scratch[1, row], scratch[0, row] = sigmoid(scores[0, row])
        scores = scratch
    elif as_probabilities:
        softmax(scores, n_rows, scratch[0], scratch[1])
    for output in range(len(scores)):
        for row in range(n_rows):
            out[row, output] = scores[output, row]
