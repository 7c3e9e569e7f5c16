"""The out-of-fold predictions of several models, on which ensemble weights are fitted."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kodachi.arrays import AnyArray, Floats, Indices
from kodachi.data import Dataset

_MIN_PROBABILITY = 1e-15


class OutOfFold(NamedTuple):
    outputs: Floats
    """Shape (n_models, n_rows, n_outputs)."""
    y: AnyArray
    sample_weight: Floats
    may_extrapolate: bool = True
    """Whether stacking weights may sum to more than 1."""

    @classmethod
    def from_folds(
        cls, data: Dataset, row_indices: Indices, outputs_by_model: Iterable[Sequence[Floats]]
    ) -> OutOfFold:
        """Concatenate each model's folds, whose rows in `data` are `row_indices`."""
        outputs = np.array([np.concatenate(fold_outputs) for fold_outputs in outputs_by_model])
        # A larger sum could make a rate negative, or scale by a past drift of the target's level.
        may_extrapolate = bool(data.target.classes) or (data.exposure is None and data.time is None)
        return cls(outputs, data.y[row_indices], data.mass[row_indices], may_extrapolate)

    def take_rows(self, indices: Indices) -> OutOfFold:
        outputs = self.outputs.take(indices, axis=1)
        return OutOfFold(
            outputs, self.y[indices], self.sample_weight[indices], self.may_extrapolate
        )

    def compute_errors(self) -> Floats:
        """Return the probability of the true class, or the residual, by model and row.

        Residuals are scaled so that their squares neither overflow nor underflow.
        """
        if self.outputs.shape[2] > 1:
            return self.outputs[:, np.arange(len(self.y)), self.y]
        residuals: Floats = self.outputs[:, :, 0] - self.y
        return residuals / (np.abs(residuals).max(axis=1).min() or np.abs(residuals).max() or 1.0)

    def compute_losses(self, errors: Floats) -> Floats:
        """Return the log loss or the squared error of each of `errors`."""
        if self.outputs.shape[2] > 1:
            return -np.log(np.maximum(errors, _MIN_PROBABILITY))
        with np.errstate(over="ignore"):
            return np.square(errors)

    def average_rows(self, values: Floats) -> Floats:
        """Return the weighted mean along the last axis."""
        means: Floats = (values * self.sample_weight).sum(axis=-1) / self.sample_weight.sum()
        return means


def compute_prior(data: Dataset, row_indices: Indices | slice = slice(None)) -> Floats:
    """Return the class frequencies or the mean target of some rows: the baseline's outputs."""
    y, sample_weight = data.y[row_indices], data.mass[row_indices]
    fractions = sample_weight / sample_weight.sum()
    if data.target.classes:
        return np.asarray(np.bincount(y, fractions, data.target.n_outputs), np.float64)
    return np.array([(fractions * y).sum()])
