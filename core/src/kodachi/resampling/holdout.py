"""A single train/test split."""

from typing import ClassVar

import attrs
import numpy as np

from kodachi.arrays import Booleans, Indices
from kodachi.errors import DataError
from kodachi.protocols import Fold, Rows
from kodachi.resampling.time_splits import build_time_fold, find_time_boundaries
from kodachi.resampling.units import SamplingUnits, build_fold, build_sampling_units, to_dense_codes
from kodachi.settings import flag, real


@attrs.frozen
class Holdout:
    """A train/test split: the latest rows if there is a time column, otherwise a random sample.

    `split` raises `DataError` if there is only one row, one group or one distinct time.

    Args:
        fraction: The fraction of rows to hold out.
        stratify: Whether a random sample preserves the class proportions, and leaves each class a
            training row where possible.

    Examples:
        >>> from kodachi.resampling import Holdout, Rows
        >>> (fold,) = Holdout(0.2).split(Rows(10), seed=0)
        >>> len(fold.train), len(fold.held_out)
        (8, 2)
    """

    stored_name: ClassVar[str] = "kodachi.Holdout"
    fraction: float = attrs.field(default=0.2, validator=real(above=0, below=1))
    stratify: bool = attrs.field(default=True, validator=flag, kw_only=True)

    def split(self, rows: Rows, seed: int) -> list[Fold]:
        rng = np.random.default_rng(seed)
        if rows.time is not None:
            return [self._split_by_time(to_dense_codes(rows.time), rows.groups, rng)]
        units = build_sampling_units(rows, stratify=self.stratify)
        if units.total < 2:
            raise DataError(f"A holdout split requires 2 or more {units.noun}; got {units.total}.")
        return [build_fold(units.expand_to_rows(self._sample_units(units, rng)))]

    def _split_by_time(
        self, time_ranks: Indices, groups: Indices | None, rng: np.random.Generator
    ) -> Fold:
        (boundary,) = find_time_boundaries(time_ranks, [1 - self.fraction])
        fold = build_time_fold(time_ranks < boundary, time_ranks >= boundary, groups, rng)
        if fold is None:
            raise DataError("A holdout split requires 2 or more groups; got 1.")
        return fold

    def _sample_units(self, units: SamplingUnits, rng: np.random.Generator) -> Booleans:
        is_held_out = np.zeros(units.total, np.bool_)
        remaining_rows = 0.0  # carries each class's rounding error over to the next
        for members in units.strata:
            if units.sizes is None:
                remaining_rows += self.fraction * len(members)
                count = min(max(round(remaining_rows), 0), len(members) - 1)
                sampled = members[rng.choice(len(members), count, replace=False, shuffle=False)]
                remaining_rows -= count
            else:
                remaining_rows += self.fraction * units.sizes[members].sum()
                sampled = _select_groups(remaining_rows, rng.permutation(members), units.sizes)
                remaining_rows -= units.sizes[sampled].sum()
            is_held_out[sampled] = True
        if not is_held_out.any():
            is_held_out[rng.choice(units.strata[-1])] = True
        return is_held_out


def _select_groups(requested_rows: float, shuffled: Indices, sizes: Indices) -> Indices:
    """Return the prefix of `shuffled`, never all, with the row count nearest `requested_rows`."""
    eligible = shuffled[sizes[shuffled] <= 2 * requested_rows][: len(shuffled) - 1]
    totals = np.cumulative_sum(sizes[eligible], include_initial=True)
    return eligible[: np.abs(totals - requested_rows).argmin()]
