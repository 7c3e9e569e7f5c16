"""The folds of a model that cross-validates within its own fit."""

import numpy as np

from kodachi.data import Dataset
from kodachi.errors import DataError, capture_warnings
from kodachi.protocols import Fold, Rows
from kodachi.resampling.folds import Stratified, TimeOrdered


def make_folds(data: Dataset, n_folds: int, seed: int) -> list[Fold]:
    """Return folds that respect classes, groups and time, or none if the rows cannot be split.

    Args:
        data: The training set of a fit.
        n_folds: The number of folds. Too few rows, groups or times give fewer, with no warning.
        seed: The random seed.

    Examples:
        >>> from kodachi.data import Column, Target
        >>> from kodachi.resampling import make_folds
        >>> features = kd.Features([Column("x")], [np.arange(9.0)])
        >>> len(make_folds(kd.Dataset(features, Target("y"), np.zeros(9)), n_folds=3, seed=0))
        3
    """
    strata = None
    if data.target.classes:
        # A class with fewer rows than folds would reduce the number of folds.
        class_counts = np.bincount(data.y)
        strata = np.where(class_counts[data.y] < n_folds, class_counts.argmax(), data.y)
    resampler = Stratified(n_folds) if data.time is None else TimeOrdered(n_folds)
    try:
        with capture_warnings():  # about the fold count, which the caller did not choose
            return resampler.split(Rows(data.n_rows, strata, data.groups, data.time), seed)
    except DataError:
        return []
