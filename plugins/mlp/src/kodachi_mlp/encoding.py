"""The target-free encoding of each cell as a position in its column's embedding table.

A category has an integer position. A number is scaled, clipped smoothly and located between two
quantile knots, so its position is fractional and its embedding is piecewise linear.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kodachi.arrays import Codes, Floats, Indices, as_read_only
from kodachi.compiling import kernel
from kodachi.data import Column, ColumnTable, Features, read_cell
from kodachi.protocols import State
from kodachi.runtime import Context

type Float32s = NDArray[np.float32]

CLIP_BOUND = 3.0
MAX_KNOTS = 19
"""Includes the two knots at ±`CLIP_BOUND`. It is also the position of a missing number."""

MAX_Z_SCORE = 1e6
_MIN_KNOT_DISTANCE = 1e-9
_MAX_UNIT_EXPONENT = 1000  # keeps the power of two finite for subnormal values
MISSING_CATEGORY_POSITION, _RARE_CATEGORY_POSITION = 0, 1
_MIN_CATEGORY_ROWS = 2
_MAX_EMBEDDED_CATEGORIES = 2**13  # per column; the optimizer updates every embedding at each step
_BLOCK_CELLS = 2**18


class InputEncoding(NamedTuple):
    """The encoding of the non-constant columns: first the numeric ones, then the categorical."""

    numeric_columns: Indices
    scaling: Floats
    """(unit, center, scale) per numeric column: `z = (value * unit - center) / scale`."""
    knots: Floats
    """`MAX_KNOTS` increasing clipped z-scores per numeric column, padded with `CLIP_BOUND`."""
    categorical_columns: Indices
    category_offsets: Indices
    """The start of each categorical column in `category_positions`, and the total length."""
    category_positions: Codes
    """The position of each category code. A missing value has position 0."""


def fit_encoding(features: Features, context: Context) -> InputEncoding:
    """Return the encoding fitted to the training rows."""
    is_category = np.array([column.is_category for column in features.columns], np.bool_)
    numeric_indices = np.flatnonzero(~is_category).tolist()
    results = context.map(lambda index: _fit_knots(features.column(index)), numeric_indices)
    numeric = {
        index: result for index, result in zip(numeric_indices, results, strict=True) if result
    }
    categorical = {
        index: _assign_category_positions(features.column(index), features.columns[index])
        for index in np.flatnonzero(is_category).tolist()
        if not _is_constant(features.column(index))
    }
    return _build_encoding(
        np.array(list(numeric), np.int64),
        np.array([scaling for scaling, _ in numeric.values()]).reshape(-1, 3),
        np.array([knots for _, knots in numeric.values()]).reshape(-1, MAX_KNOTS),
        np.array(list(categorical), np.int64),
        np.cumsum([0, *map(len, categorical.values())], dtype=np.int64),
        np.concatenate([np.zeros(0, np.int32), *categorical.values()]),
    )


def restore_encoding(state: State, columns: tuple[Column, ...]) -> InputEncoding:
    """Return the validated encoding whose fields are arrays of `state`."""
    numeric = state.array("numeric_columns", np.int64, None)
    categorical = state.array("categorical_columns", np.int64, None)
    state.require(
        all(0 <= index < len(columns) for index in (*numeric, *categorical)),
        "a column index is out of range",
    )
    state.require(
        all(columns[index].is_category for index in categorical), "a column is not categorical"
    )
    scaling = state.array("scaling", np.float64, len(numeric), 3)
    state.require(np.isfinite(scaling).all() and (scaling[:, ::2] > 0).all(), "a scale is invalid")
    knots = state.array("knots", np.float64, len(numeric), MAX_KNOTS)
    state.require(
        (knots[:, [0, -1]] == [-CLIP_BOUND, CLIP_BOUND]).all() and (np.diff(knots) >= 0).all(),
        "the knots are not sorted between the clip bounds",
    )
    offsets = state.array("category_offsets", np.int64, len(categorical) + 1)
    category_counts = [len(columns[index].categories) for index in categorical]
    state.require(
        (offsets == np.cumsum([0, *category_counts])).all(), "a category offset is invalid"
    )
    positions = state.array("category_positions", np.int32, int(offsets[-1]))
    state.require(
        ((positions >= 0) & (positions < 2**24)).all(), "a category position is out of range"
    )
    return _build_encoding(numeric, scaling, knots, categorical, offsets, positions)


def _build_encoding(*arrays: Indices | Floats | Codes) -> InputEncoding:
    return InputEncoding._make(map(as_read_only, arrays))


def count_positions(encoding: InputEncoding) -> Indices:
    """Return the length of each encoded column's embedding table."""
    column_positions = np.split(encoding.category_positions, encoding.category_offsets[1:])[:-1]
    category_counts = [positions.max(initial=0) + 1 for positions in column_positions]
    return np.array([MAX_KNOTS + 1] * len(encoding.knots) + category_counts, np.int64)


def _is_constant(values: Floats) -> bool:
    return bool(np.isnan(values).all() or (values == values[0]).all())


def _fit_knots(values: Floats) -> tuple[Floats, Floats] | None:
    """Return a column's row of `scaling` and of `knots`, or None if it is constant."""
    if _is_constant(values):
        return None
    finite = np.sort(values[np.isfinite(values)])
    if not len(finite):
        finite = np.zeros(1)
    # The unit is a power of two, which prevents overflow without rounding.
    unit = math.ldexp(1.0, min(-math.frexp(max(-finite[0], finite[-1]))[1], _MAX_UNIT_EXPONENT))
    quantiles = finite[np.linspace(0, len(finite) - 1, MAX_KNOTS - 2).round().astype(int)] * unit
    minimum, lower, median, upper, maximum = quantiles[:: len(quantiles) // 4]
    scale = (upper - lower) or (maximum - minimum) / 2 or 1.0
    z_scores = np.clip(quantiles - median, -MAX_Z_SCORE * scale, MAX_Z_SCORE * scale) / scale
    inner_knots = z_scores / np.sqrt(1 + (z_scores / CLIP_BOUND) ** 2)
    inner_knots = inner_knots[np.diff(inner_knots, prepend=-CLIP_BOUND) > _MIN_KNOT_DISTANCE]
    knots = np.full(MAX_KNOTS, CLIP_BOUND)
    knots[: len(inner_knots) + 1] = -CLIP_BOUND, *inner_knots
    return np.array([unit, median, scale]), knots


def _assign_category_positions(codes: Floats, column: Column) -> Codes:
    """Give each frequent category its own position. One without training rows is missing."""
    counts = np.bincount(codes[~np.isnan(codes)].astype(np.int64), minlength=len(column.categories))
    frequent = np.argsort(-counts, kind="stable")[:_MAX_EMBEDDED_CATEGORIES]
    frequent = frequent[counts[frequent] >= _MIN_CATEGORY_ROWS]
    positions = np.where(counts, _RARE_CATEGORY_POSITION, MISSING_CATEGORY_POSITION)
    positions[frequent] = _RARE_CATEGORY_POSITION + 1 + np.arange(len(frequent))
    return positions.astype(np.int32)


def encode_features(encoding: InputEncoding, features: Features, context: Context) -> Float32s:
    """Return the positions of all rows, with shape (n_rows, n_encoded_columns)."""
    n_columns = len(encoding.numeric_columns) + len(encoding.categorical_columns)
    positions, table = np.empty((features.n_rows, n_columns), np.float32), features.table
    context.map_blocks(
        lambda start, stop: encode_rows(encoding, table, start, positions[start:stop]),
        features.n_rows,
        _BLOCK_CELLS // (n_columns + 1) + 1,
    )
    return positions


@kernel(allocates=False)
def encode_rows(encoding: InputEncoding, table: ColumnTable, start: int, out: Float32s) -> None:
    """Write the positions of `len(out)` rows of `table`, from row `start`."""
    n_numeric = len(encoding.numeric_columns)
    for index in range(n_numeric):
        scaling, knots = encoding.scaling[index], encoding.knots[index]
        for row in range(len(out)):
            value = read_cell(table, encoding.numeric_columns[index], start + row)
            if math.isnan(value):
                out[row, index] = MAX_KNOTS
                continue
            z_score = (value * scaling[0] - scaling[1]) / scaling[2]
            z_score = min(max(z_score, -MAX_Z_SCORE), MAX_Z_SCORE)
            clipped = z_score / math.sqrt(1 + z_score * z_score / CLIP_BOUND**2)
            lower = 0
            for knot in range(1, MAX_KNOTS):
                lower += knots[knot] <= clipped
            out[row, index] = lower + (clipped - knots[lower]) / (knots[lower + 1] - knots[lower])
    for index in range(len(encoding.categorical_columns)):
        offset = encoding.category_offsets[index]
        n_categories = encoding.category_offsets[index + 1] - offset
        for row in range(len(out)):
            code = read_cell(table, encoding.categorical_columns[index], start + row)
            position = MISSING_CATEGORY_POSITION
            if 0 <= code < n_categories:
                position = encoding.category_positions[offset + int(code)]
            out[row, n_numeric + index] = position
