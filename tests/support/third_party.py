"""Third-party components that use only public names, and test data for them."""

import attrs
import numpy as np
import polars as pl

import kodachi as kd
from kodachi.data import read_cell
from kodachi.data.roles import ColumnRoles
from kodachi.protocols import NO_SPLIT, Search
from kodachi.trees import ranked, read_values, try_all_cuts, try_threshold


@kd.impurity("classification")
def own_gini(shares):
    total = 0.0
    for fraction in shares:
        total += fraction * fraction
    return 1.0 - total


def find_best_exact_split(ranks, node, columns):
    best = NO_SPLIT
    for index in range(len(columns)):
        best = try_all_cuts(node, columns[index : index + 1], ranks, best)
    return best


@attrs.frozen
class ExactSplitter:
    def prepare(self, data, context):
        return Search(find_best_exact_split, ranked(data.features, context))


def find_best_median_split(state, node, columns):
    table, sorted_rows, _ = state
    best = NO_SPLIT
    for column in columns:
        median = read_cell(table, column, sorted_rows[column, node.start + len(node.rows) // 2 - 1])
        best = try_threshold(node, column, read_values(node, column), median, best)
    return best


def partition_sorted_rows(state, node, split):
    _, sorted_rows, goes_left = state
    for position in range(len(node.rows)):
        goes_left[node.rows[position]] = node.goes_left[position]
    for column_rows in sorted_rows:
        n_left, n_right = node.start, 0
        for row_position in range(node.start, node.start + len(node.rows)):
            if goes_left[column_rows[row_position]]:
                column_rows[n_left] = column_rows[row_position]
                n_left += 1
            else:
                node.scratch[n_right] = column_rows[row_position]
                n_right += 1
        for index in range(n_right):
            column_rows[n_left + index] = node.scratch[index]


@attrs.frozen
class Presorted:
    """A splitter that splits at medians, read from each column's presorted row indices."""

    def prepare(self, data, context):
        rows = np.flatnonzero(data.mass)
        sorted_rows = np.ascontiguousarray(rows[data.features.matrix()[rows].T.argsort()])
        state = data.features.table, sorted_rows, np.zeros(data.n_rows, bool)
        return Search(
            find_best_median_split, state, scratch=len(rows), follow=partition_sorted_rows
        )


def make_mixed_frame(n_rows, *, regression=False, seed=0):
    """Return numeric features with missing values and ties, a category, and a noisy target `y`."""
    rng = np.random.default_rng(seed)
    a, b, c, d = rng.normal(size=(4, n_rows))
    score = a + b * c + np.sin(3 * np.round(d)) + rng.normal(size=n_rows) / 2
    a[rng.random(n_rows) < 0.1] = np.nan
    columns = {"a": a, "b": b, "c": np.round(2 * c), "d": np.round(d).astype(int).astype(str)}
    return pl.DataFrame(columns).with_columns(y=score if regression else score > 0)


def build_dataset(frame):
    roles = ColumnRoles("y")
    return roles.build_dataset(frame, roles.infer_target(frame))


def are_trees_equal(first, second):
    return all(
        map(np.array_equal, first.to_arrays().values(), second.to_arrays().values(), strict=False)
    )
