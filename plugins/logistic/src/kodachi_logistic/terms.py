"""The mapping from columns and categories to coefficient indices during a fit."""

import itertools

import numpy as np

from kodachi.arrays import Floats
from kodachi.data import Scaling


class TermLayout:
    """The order of the terms: the intercept, the numeric columns, then each observed category.

    A term is a column of the implicit design matrix. Categorical columns are sorted by ascending
    cardinality, so that every prefix of the terms is the cheapest one to compute a Hessian for.
    """

    def __init__(self, scaling: Scaling) -> None:
        self.scaling = scaling
        self.n_numeric_terms = 1 + len(scaling.numeric)
        """Includes the intercept."""
        observed = {
            int(column): np.flatnonzero(scaling.get_category_frequencies(column))
            for column in scaling.categorical
        }
        self.categorical = sorted(observed, key=lambda column: len(observed[column]))
        self.cardinalities = [len(observed[column]) for column in self.categorical]
        self.offsets = list(itertools.accumulate(self.cardinalities, initial=self.n_numeric_terms))
        """Column `categorical[i]` has the terms `offsets[i]:offsets[i + 1]`."""
        self.n_terms = self.offsets[-1]
        indices = [scaling.offsets[column] + observed[column] for column in self.categorical]
        self.category_indices = np.concatenate([np.empty(0, np.int64), *indices])
        """For each categorical term, its index in `Scaling.shares`."""
        self.term_by_category = np.zeros(len(scaling.shares), np.int32)
        self.term_by_category[self.category_indices] = np.arange(self.n_numeric_terms, self.n_terms)

    def to_minimum_norm(self, coefficients: Floats) -> Floats:
        """Return the coefficients with the same predictions and the smallest L2 norm.

        The loss is invariant to shifting all categories of a column against the intercept, and to
        shifting all classes together. Only the penalty has curvature in those directions, so a
        solver would converge slowly along them.
        """
        if len(coefficients) > 1:
            coefficients = coefficients - coefficients.mean(axis=0)
        if not self.categorical:
            return coefficients
        means = np.add.reduceat(coefficients, self.offsets[:-1], axis=1) / self.cardinalities
        return self._shift_to_intercept(coefficients, means)

    def to_reference_coding(self, coefficients: Floats) -> Floats:
        """Return equivalent coefficients with 0 for the first class and each first category."""
        if len(coefficients) > 1:
            coefficients = coefficients - coefficients[0]
        return self._shift_to_intercept(coefficients, coefficients[:, self.offsets[:-1]])

    def _shift_to_intercept(self, coefficients: Floats, shifts: Floats) -> Floats:
        shifted = coefficients.copy()
        shifted[:, self.n_numeric_terms :] -= np.repeat(shifts, self.cardinalities, axis=1)
        shifted[:, 0] += shifts.sum(axis=1)
        return shifted
