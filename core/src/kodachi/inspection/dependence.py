"""Partial dependence."""

from typing import Any

import numpy as np
import polars as pl

from kodachi.data import Column
from kodachi.data.encoding import encode_frame
from kodachi.data.exposure import apply_exposure
from kodachi.data.frames import FrameLike, as_frame, get_column, is_missing
from kodachi.data.roles import ColumnRoles
from kodachi.errors import DataError
from kodachi.fitting.fitted_model import Fitted
from kodachi.inspection.perturbation import check_count, predict_with_columns, subsample_rows
from kodachi.runtime import Context


def partial_dependence(
    fitted: Fitted[Any],
    frame: FrameLike,
    column: str,
    *,
    weight: str | None = None,
    points: int = 20,
    max_rows: int | None = 500,
    seed: int = 0,
) -> pl.DataFrame:
    """Compute the mean prediction as one feature is set to each value of a grid.

    Args:
        fitted: The fitted model.
        frame: The rows to average over.
        column: The feature to vary.
        weight: A column of sample weights.
        points: The maximum grid size. The grid has the column's quantiles, or its most frequent
            categories.
        max_rows: Subsample `frame` to this many rows. None uses all rows.
        seed: The random seed for subsampling.

    Returns:
        The grid values, followed by `mean <target>`, or by `P(<class>)` for each class.

    Examples:
        >>> fitted = kd.fit("baseline", penguins, target="species")
        >>> kd.partial_dependence(fitted, penguins, "island").columns
        ['island', 'P(Adelie)', 'P(Chinstrap)', 'P(Gentoo)']
    """
    check_count("points", points, 2)
    table, context, target = as_frame(frame), Context(seed), fitted.schema.target
    rows = subsample_rows(table, max_rows, context)
    features, exposure = fitted.encode(rows), target.get_exposure(rows)
    index = features.index(column)
    grid = _build_grid(get_column(table, column), features.columns[index], points)
    weights = ColumnRoles(target.name, weight=weight).get_weights(rows)
    if weights is not None and not weights.any():
        raise DataError(f"Every sampled weight in {weight!r} is 0. Raise `max_rows`.")

    encoded = encode_frame(grid.alias(column).to_frame(), (features.columns[index],)).features

    def predict_mean(point: int) -> Any:
        constant = encoded.take(np.full(rows.height, point))
        outputs = predict_with_columns(fitted, features, [index], constant, context)
        return np.average(apply_exposure(outputs, exposure), axis=0, weights=weights)

    means = np.array(context.run_interruptibly(lambda: context.map(predict_mean, range(len(grid)))))
    names = [f"P({label})" for label in target.classes] or [f"mean {target.name}"]
    names = [f"{name}_" if name == column else name for name in names]
    return pl.DataFrame({column: grid, **dict(zip(names, means.T, strict=True))})


def _build_grid(values: pl.Series, column: Column, points: int) -> pl.Series:
    non_missing = values.filter(~is_missing(values))
    if non_missing.is_empty():
        raise DataError(f"Column {column.name!r} has only missing values. Choose another column.")
    if column.is_category or column.is_raw_only:
        counts = non_missing.cast(pl.String).alias("category").value_counts()
        return counts.sort("count", "category", descending=[True, False])["category"][:points]
    if non_missing.n_unique() > points:
        quantile_indices = (2 * np.arange(points) + 1) * len(non_missing) // (2 * points)
        non_missing = non_missing.sort().gather(quantile_indices)
    return non_missing.unique().sort()
