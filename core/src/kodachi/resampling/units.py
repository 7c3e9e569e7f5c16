"""The sampling units of a shuffled split: groups if there are any, and otherwise rows."""

from typing import NamedTuple

import numpy as np

from kodachi.arrays import AnyArray, Booleans, Indices
from kodachi.protocols import Fold, Rows

# Up to this range of codes, counting is faster than sorting.
_MAX_CODE_RANGE_PER_ROW = 4


class SamplingUnits(NamedTuple):
    total: int
    strata: list[Indices]
    """The units of each class, rarest class first. A group belongs to its rarest class."""
    class_unit_counts: list[int]
    """For each class, the number of units that contain it."""
    row_groups: Indices | None = None
    sizes: Indices | None = None
    """The row count of each group."""

    @property
    def noun(self) -> str:
        return "rows" if self.row_groups is None else "groups"

    def expand_to_rows(self, values: AnyArray) -> AnyArray:
        """Return one value per row, given one per unit."""
        return values if self.row_groups is None else values[self.row_groups]


def build_sampling_units(rows: Rows, *, stratify: bool) -> SamplingUnits:
    classes = rows.classes if stratify else None
    by_class = [np.arange(rows.n_rows)] if classes is None else _group_indices_by_code(classes)
    if rows.groups is None:
        return SamplingUnits(rows.n_rows, by_class, [len(members) for members in by_class])
    row_groups = to_dense_codes(rows.groups)
    sizes = np.bincount(row_groups)
    stratum, class_unit_counts = np.full(len(sizes), -1), []
    for rank, members in reversed(list(enumerate(by_class))):
        stratum[row_groups[members]] = rank
        class_unit_counts.append(int(np.count_nonzero(stratum == rank)))
    return SamplingUnits(
        len(sizes), _group_indices_by_code(stratum), class_unit_counts, row_groups, sizes
    )


def to_dense_codes(codes: Indices) -> Indices:
    """Return consecutive codes from 0 that preserve the order of `codes`."""
    if len(codes) and codes.min() >= 0 and codes.max() < _MAX_CODE_RANGE_PER_ROW * len(codes):
        dense: Indices = (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
        return dense
    return np.unique(codes, return_inverse=True)[1]


def build_fold(is_held_out: Booleans) -> Fold:
    return Fold(np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))


def _group_indices_by_code(codes: AnyArray) -> list[Indices]:
    """Return the indices of each code, in an order that is independent of the class labels."""
    counts = np.bincount(codes)
    # NumPy uses radix sort for narrow integers.
    order = np.argsort(codes.astype(np.min_scalar_type(len(counts))), kind="stable")
    members = [indices for indices in np.split(order, np.cumsum(counts)[:-1]) if len(indices)]
    return sorted(members, key=lambda indices: (len(indices), indices[0]))
