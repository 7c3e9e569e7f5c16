"""Measures how similar the targets of related rows are, relative to those of random rows."""

from typing import NamedTuple, Self

import numpy as np

from kodachi.arrays import AnyArray, Indices

# A ratio is reliable only if random pairs would disagree at least this many times.
_MIN_EXPECTED_DISAGREEMENTS = 5


class TargetAgreement(NamedTuple):
    """A target as class codes, or as standardized ranks, which are robust to outliers."""

    values: AnyArray
    is_classification: bool

    @classmethod
    def from_truth(cls, truth: AnyArray, *, is_classification: bool) -> Self:
        if is_classification:
            return cls(truth, is_classification)
        _, codes, counts = np.unique(truth, return_inverse=True, return_counts=True)
        midranks = (np.cumsum(counts) - counts / 2)[codes]
        return cls((midranks - midranks.mean()) / (midranks.std() or 1), is_classification)

    def take(self, indices: Indices) -> Self:
        return self._replace(values=self.values[indices])

    def compute_disagreement(self, first: Indices, second: Indices) -> float:
        """Return the mismatch rate or mean squared difference of row pairs, or NaN with none."""
        if not len(first):
            return np.nan
        differences = self.values[first] - self.values[second]
        return float(np.mean(differences != 0 if self.is_classification else differences**2))

    def compute_ratio(self, first: Indices, second: Indices) -> float:
        """Return the disagreement of row pairs over that of `first` with random rows.

        0 means equal targets and 1 unrelated ones. It is NaN if there are too few pairs.
        """
        if not len(first):
            return np.nan
        if self.is_classification:
            class_fractions = np.bincount(self.values) / len(self.values)
            expected = 1 - class_fractions[self.values[first]].mean()
        else:
            expected = np.mean((self.values[first] - self.values.mean()) ** 2) + self.values.var()
        if expected * len(first) < _MIN_EXPECTED_DISAGREEMENTS:
            return np.nan
        return self.compute_disagreement(first, second) / float(expected)


def pair_equal_rows(codes: AnyArray) -> tuple[Indices, Indices]:
    """Return pairs of rows with equal `codes`, chained in random order within each code."""
    order = sort_with_random_ties(codes)
    is_pair = codes[order[1:]] == codes[order[:-1]]
    return order[:-1][is_pair], order[1:][is_pair]


def sort_with_random_ties(values: AnyArray) -> Indices:
    """Return an argsort in which a file that is sorted by target does not make ties agree."""
    shuffled = np.random.default_rng(0).permutation(len(values))
    return shuffled[np.argsort(values[shuffled], kind="stable")]
