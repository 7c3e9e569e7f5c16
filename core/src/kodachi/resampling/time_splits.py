"""Time-based splits, which never separate rows with the same time or the same group."""

from collections.abc import Sequence

import numpy as np

from kodachi.arrays import Booleans, Indices
from kodachi.errors import DataError
from kodachi.protocols import Fold
from kodachi.resampling.units import to_dense_codes


def find_time_boundaries(time_ranks: Indices, fractions: Sequence[float]) -> list[int]:
    """Return the distinct time ranks that are preceded most nearly by `fractions` of the rows."""
    rows_before = np.cumsum(np.bincount(time_ranks))[:-1]
    if not len(rows_before):
        raise DataError("Every row has the same time, so none is later. Use a finer time column.")
    midpoints = (rows_before[:-1] + rows_before[1:]) / 2
    nearest = np.searchsorted(midpoints, np.multiply(fractions, len(time_ranks)))
    return sorted({int(index) + 1 for index in nearest})


def build_time_fold(
    is_early: Booleans, is_late: Booleans, groups: Indices | None, rng: np.random.Generator
) -> Fold | None:
    """Return a fold that trains on early rows and holds out late ones, or None if one is empty."""
    if groups is not None:
        codes = to_dense_codes(groups)
        is_held_out = _select_held_out_groups(codes, is_early, is_late, rng)[codes]
        is_early, is_late = is_early & ~is_held_out, is_late & is_held_out
    return (
        Fold(np.flatnonzero(is_early), np.flatnonzero(is_late))
        if is_early.any() and is_late.any()
        else None
    )


def _select_held_out_groups(
    codes: Indices, is_early: Booleans, is_late: Booleans, rng: np.random.Generator
) -> Booleans:
    """Return the mask of held-out groups.

    A group that spans the boundary is assigned to one side, and its other rows are unused. Such
    groups are held out in random order, in the number that best preserves the ratio of set sizes.
    """
    n_groups = codes.max() + 1
    early_rows = np.bincount(codes[is_early], minlength=n_groups)
    late_rows = np.bincount(codes[is_late], minlength=n_groups)
    is_held_out: Booleans = early_rows == 0
    straddling = rng.permutation(np.flatnonzero((early_rows > 0) & (late_rows > 0)))
    held_out_counts = late_rows[is_held_out].sum() + np.cumulative_sum(
        late_rows[straddling], include_initial=True
    )
    train_counts = is_early.sum() - np.cumulative_sum(early_rows[straddling], include_initial=True)
    imbalance = np.abs(
        held_out_counts * float(is_early.sum()) - train_counts * float(is_late.sum())
    )
    imbalance[(held_out_counts == 0) | (train_counts == 0)] = np.inf
    is_held_out[straddling[: imbalance.argmin()]] = True
    return is_held_out
