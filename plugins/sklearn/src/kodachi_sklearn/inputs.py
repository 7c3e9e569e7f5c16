"""Encoded features in the forms that scikit-learn's estimators take."""

from collections.abc import Collection
from typing import Protocol, Self

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import Floats
from kodachi.data import Dataset, Features
from kodachi.errors import LimitError
from kodachi.limits import MAX_ONE_HOT_MATRIX_BYTES


class InputEncoder(Protocol):
    def __call__(self, features: Features) -> object: ...


@attrs.frozen(eq=False)
class MatrixEncoder:
    """Rows by columns, in the features' order. A category is its code, unless it is `one_hot`."""

    one_hot: Collection[int] = ()
    fill_values: Floats | None = None
    """The imputed value of each column. None keeps NaN."""

    @classmethod
    def learn(cls, data: Dataset, one_hot: Collection[int], *, impute: bool) -> Self:
        columns = range(data.features.n_columns)
        means = [
            _compute_weighted_mean(data.features.column(index), data.mass)
            for index in columns
            if impute
        ]
        return cls(frozenset(one_hot), np.array(means) if impute else None)

    def __call__(self, features: Features) -> Floats:
        widths = [
            len(column.categories) if index in self.one_hot else 1
            for index, column in enumerate(features.columns)
        ]
        if self.one_hot and 8 * features.n_rows * sum(widths) > MAX_ONE_HOT_MATRIX_BYTES:
            raise LimitError(
                f"One-hot columns would take more than {MAX_ONE_HOT_MATRIX_BYTES // 2**30} GiB: "
                f"{features.columns[np.argmax(widths)].name!r} has {max(widths):,} categories. "
                "Exclude it with `ignore`, or pass inputs='codes'."
            )
        matrix = np.zeros((features.n_rows, sum(widths)), order="F")
        for index, start in enumerate(np.cumsum([0, *widths[:-1]])):
            values = features.get_stored_column(index)
            if index in self.one_hot:
                rows = np.flatnonzero(~np.isnan(values))
                matrix[rows, start + values[rows].astype(np.int64)] = 1
            else:
                matrix[:, start] = values
                if self.fill_values is not None:
                    matrix[np.isnan(values), start] = self.fill_values[index]
        return matrix


def _compute_weighted_mean(values: Floats, sample_weight: Floats) -> float:
    is_finite = np.isfinite(values)
    return float(
        (values[is_finite] * (sample_weight[is_finite] / sample_weight[is_finite].sum())).sum()
    )


def decode_to_frame(features: Features) -> pl.DataFrame:
    """Return the columns by name: strings and times in their own type, and all else as floats."""
    return pl.DataFrame(
        {
            column.name: features.get_raw_column(index).cast(
                pl.Float64 if column.kind in ("boolean", "empty") else column.dtype
            )
            for index, column in enumerate(features.columns)
        }
    )
