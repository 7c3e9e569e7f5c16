"""A Model in plain NumPy, with a predictor that can be saved."""

from collections.abc import Sequence
from typing import ClassVar, Self

import attrs
import numpy as np

import kodachi as kd
from kodachi.arrays import AnyArray, Floats
from kodachi.data import Column
from kodachi.graph import Expression, make_constant, where
from kodachi.settings import real


@attrs.frozen(eq=False)
class NaiveBayesPredictor:
    kind: ClassVar[str] = "example.naive_bayes"
    version: ClassVar[int] = 1

    priors: Floats
    tables: tuple[Floats, ...]
    """For each column and class: each category's frequency, or a number's mean and variance."""

    def predict(self, features: kd.Features, context: kd.Context) -> Floats:
        with np.errstate(divide="ignore"):  # a class without rows has a prior of 0
            scores = np.tile(np.log(self.priors), (features.n_rows, 1))
        for index, (column, table) in enumerate(zip(features.columns, self.tables, strict=True)):
            values = features.column(index)
            is_present = np.isfinite(values)  # a missing value contributes no likelihood term
            if column.is_category:
                scores[is_present] += np.log(table[values[is_present].astype(np.int64)])
            elif (table[1] > 0).all():
                means, variances = table
                distances = (values[is_present, np.newaxis] - means) ** 2 / variances
                scores[is_present] -= (distances + np.log(variances)) / 2
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        probabilities: Floats = odds / odds.sum(axis=1, keepdims=True)
        return probabilities

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        """Describe `predict` symbolically, which makes the model exportable to ONNX and SQL."""
        with np.errstate(divide="ignore"):
            scores = make_constant(np.log(self.priors))
        for values, column, table in zip(inputs, columns, self.tables, strict=True):
            if column.is_category:
                scores += values.lookup([*np.log(table), np.zeros(scores.width)])
            elif (table[1] > 0).all():
                means, variances = table
                distances = (values - means) * (values - means) / variances
                scores -= where(distances < np.inf, (distances + np.log(variances)) / 2, 0)
        return scores.softmax()

    def to_state(self) -> kd.State:
        tables = {f"column{index}": table for index, table in enumerate(self.tables)}
        return kd.State(self.kind, self.version, arrays={"priors": self.priors, **tables})

    @classmethod
    def from_state(cls, state: kd.State, schema: kd.Schema) -> Self:
        n_classes = schema.target.n_outputs
        row_counts = [
            len(column.categories) if column.is_category else 2 for column in schema.columns
        ]
        tables = [
            state.array(f"column{index}", np.float64, row_count, n_classes)
            for index, row_count in enumerate(row_counts)
        ]
        return cls(state.array("priors", np.float64, n_classes), tuple(tables))


@attrs.frozen(kw_only=True)
class NaiveBayes:
    """Naive Bayes: assumes that the columns are independent within each class."""

    tasks: ClassVar[tuple[kd.Task, ...]] = ("classification",)

    smoothing: float = attrs.field(default=1.0, validator=real(above=0))
    """Additive (Laplace) smoothing: pseudo-rows per class and category, or per numeric column."""

    def fit(self, data: kd.Dataset, context: kd.Context) -> NaiveBayesPredictor:
        data = data.drawn()
        n_classes = data.target.n_outputs
        tables = []
        for index, column in enumerate(data.features.columns):
            values = data.features.column(index)
            is_present = np.isfinite(values)
            rows = values[is_present], data.y[is_present], data.mass[is_present]
            if column.is_category:
                tables.append(
                    self._estimate_frequencies(*rows, (len(column.categories), n_classes))
                )
            else:
                tables.append(self._estimate_moments(*rows, n_classes))
        priors = np.bincount(data.y, data.mass / data.mass.sum(), n_classes).astype(np.float64)
        return NaiveBayesPredictor(priors, tuple(tables))

    def _estimate_frequencies(
        self, codes: Floats, y: AnyArray, weight: Floats, shape: tuple[int, int]
    ) -> Floats:
        totals = np.full(shape, float(self.smoothing))
        np.add.at(totals, (codes.astype(np.int64), y), weight)
        frequencies: Floats = totals / totals.sum(axis=0)
        return frequencies

    def _estimate_moments(
        self, values: Floats, y: AnyArray, weight: Floats, n_classes: int
    ) -> Floats:
        """Return class means and variances. A constant column gets 0, and `predict` skips it."""
        if (values == values[:1]).all():
            return np.zeros((2, n_classes))
        mean = np.average(values, weights=weight)
        variance = np.average((values - mean) ** 2, weights=weight)
        class_weights = np.bincount(y, weight, n_classes) + self.smoothing
        means = mean + np.bincount(y, weight * (values - mean), n_classes) / class_weights
        squares = np.bincount(y, weight * (values - means[y]) ** 2, n_classes)
        return np.array([means, (squares + self.smoothing * variance) / class_weights])
