"""Validation of any resampler's folds, since leakage would invalidate every score."""

import numpy as np

from kodachi.errors import PluginError
from kodachi.plugins import describe_component
from kodachi.protocols import Fold, Resampler, Rows


def split_with_validation(resampler: Resampler, rows: Rows, seed: int) -> list[Fold]:
    """Return a resampler's folds, after checking them for row, group and time leakage.

    Args:
        resampler: The resampler.
        rows: The row count, classes, groups and times to split by.
        seed: The random seed.

    Raises:
        PluginError: If there are no folds, or a fold is malformed or leaks.

    Examples:
        >>> from kodachi.resampling import KFold, Rows, split_with_validation
        >>> len(split_with_validation(KFold(3), Rows(9), seed=0))
        3
    """
    folds = [Fold(*map(np.asarray, fold)) for fold in resampler.split(rows, seed)]
    if not folds:
        raise PluginError(f"The resampler {describe_component(resampler)} returned no folds.")
    for fold_number, fold in enumerate(folds, 1):
        if violation := _find_violation(fold, rows):
            raise PluginError(
                f"Fold {fold_number} of the resampler {describe_component(resampler)} {violation}."
            )
    return [Fold(*(indices.astype(np.int64, copy=False) for indices in fold)) for fold in folds]


def _find_violation(fold: Fold, rows: Rows) -> str | None:
    for indices in fold:
        if not indices.size:
            return "has an empty training or held-out set"
        if (
            indices.ndim != 1
            or indices.dtype.kind not in "iu"
            or (indices[1:] <= indices[:-1]).any()
        ):
            return "must consist of strictly increasing row indices"
        if indices[0] < 0 or indices[-1] >= rows.n_rows:
            return f"has a row index outside 0 to {rows.n_rows - 1}"
    if np.isin(fold.held_out, fold.train, kind="table").any():
        return "trains on a row that it holds out"
    groups, time = rows.groups, rows.time
    if groups is not None and np.isin(groups[fold.held_out], groups[fold.train]).any():
        return "has one group on both sides of the split"
    if time is not None and time[fold.train].max() >= time[fold.held_out].min():
        return "holds out a row that is no later than one that it trains on"
    return None
