"""The distance metrics, defined once for all indexes.

Indexes rank by the reduced distance, which is monotonic in the distance and needs no square root:

    reduced = Σ difference² (or Σ |difference|) + 2 × mismatches × query scale × row scale

The second term is what one-hot columns would add if a point's nonzero entries equaled its
`one_hot_scales` value. Cosine distance is half the squared Euclidean distance of unit vectors.
"""

import math
from typing import Literal, NamedTuple, Self

import numpy as np

from kodachi.arrays import Codes, Floats
from kodachi.compiling import inline
from kodachi.data import DesignMatrix

type Metric = Literal["euclidean", "manhattan", "cosine"]

# If the largest coordinate has a binary exponent in this range, sums of squares stay in range.
_MIN_EXPONENT, _MAX_EXPONENT = -100, 400


class Points(NamedTuple):
    """Rows as coordinates in a `MetricSpace`."""

    numeric: Floats
    codes: Codes
    one_hot_scales: Floats
    """For each row, the value of the nonzero entries in its implicit one-hot encoding."""
    is_manhattan: bool

    @property
    def n_rows(self) -> int:
        return len(self.one_hot_scales)

    @property
    def n_columns(self) -> int:
        return int(self.numeric.shape[1] + self.codes.shape[1])

    def slice_rows(self, start: int, stop: int) -> Points:
        rows = slice(start, stop)
        return Points(
            self.numeric[rows], self.codes[rows], self.one_hot_scales[rows], self.is_manhattan
        )


class MetricSpace(NamedTuple):
    """Converts rows to points, and reduced distances back to distances."""

    metric: Metric
    scale: float = 1.0
    """Multiplies all coordinates. It is a power of two, so the product is exact."""

    @classmethod
    def from_matrix(cls, matrix: DesignMatrix, metric: Metric) -> Self:
        """Choose `scale` so that unstandardized values neither overflow nor underflow."""
        one_hot_value = float(matrix.codes.size > 0)
        max_abs = max(matrix.numbers.max(initial=one_hot_value), -matrix.numbers.min(initial=0))
        exponent = math.frexp(max_abs)[1] // 2 * 2  # even, so that `scale` has an exact square root
        safe_exponent = min(max(exponent, _MIN_EXPONENT), _MAX_EXPONENT)
        return cls(metric, math.ldexp(1.0, safe_exponent - exponent))

    def to_points(self, matrix: DesignMatrix) -> Points:
        if self.metric == "cosine":
            return _normalize_rows(matrix)
        is_manhattan = self.metric == "manhattan"
        with np.errstate(over="ignore"):
            numeric = matrix.numbers if self.scale == 1 else matrix.numbers * self.scale
        one_hot_scale = math.sqrt(self.scale) if is_manhattan else self.scale
        n_rows = len(numeric)  # without categories the scales are unused, and zeros occupy no pages
        scales = np.full(n_rows, one_hot_scale) if matrix.codes.size else np.zeros(n_rows)
        return Points(numeric, matrix.codes, scales, is_manhattan)

    def to_distances(self, reduced_distances: Floats) -> Floats:
        if self.metric == "cosine":
            return reduced_distances / 2
        scaled = np.sqrt(reduced_distances) if self.metric == "euclidean" else reduced_distances
        return scaled / self.scale


def _normalize_rows(matrix: DesignMatrix) -> Points:
    """Scale rows to unit L2 norm, with an extra coordinate for the norm of their one-hot part.

    An all-zero row becomes the unit vector along that coordinate, orthogonal to every other row.
    """
    one_hot_norm = math.sqrt(matrix.codes.shape[1])
    numeric = np.column_stack([matrix.numbers, np.full(len(matrix.numbers), one_hot_norm)])
    max_abs = np.maximum(numeric.max(axis=1), -numeric.min(axis=1))
    numeric[max_abs == 0, -1] = 1.0
    # Scale exactly by a power of two first, so that the squares stay in range.
    np.ldexp(numeric, -np.frexp(max_abs)[1][:, np.newaxis], out=numeric)
    numeric /= np.sqrt(np.einsum("ij,ij->i", numeric, numeric))[:, np.newaxis]
    return Points(numeric, matrix.codes, numeric[:, -1] / max(one_hot_norm, 1.0), False)


@inline
def compute_numeric_term(difference: float, is_manhattan: bool) -> float:
    return abs(difference) if is_manhattan else difference * difference


@inline
def compute_categorical_term(queries: Points, query: int, train: Points, row: int) -> float:
    n_mismatches = 0
    for column in range(train.codes.shape[1]):
        n_mismatches += queries.codes[query, column] != train.codes[row, column]
    return (
        float(2 * n_mismatches * queries.one_hot_scales[query] * train.one_hot_scales[row])
        if n_mismatches
        else 0.0
    )


@inline
def compute_reduced_distance(queries: Points, query: int, train: Points, row: int) -> float:
    """Sum in column order. An index with its own loop must keep that order to be bit-identical."""
    total = 0.0
    for column in range(train.numeric.shape[1]):
        difference = queries.numeric[query, column] - train.numeric[row, column]
        total += compute_numeric_term(difference, train.is_manhattan)
    return total + compute_categorical_term(queries, query, train, row)
