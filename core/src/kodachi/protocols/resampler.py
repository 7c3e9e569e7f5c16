"""The Resampler protocol."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from kodachi.arrays import Codes, Indices


class Rows(NamedTuple):
    """The row metadata that a resampler receives. It contains no features.

    Args:
        n_rows: The number of rows.
        classes: The class code of each row, for stratification.
        groups: The group code of each row. A group must stay on one side of every fold.
        time: The time rank of each row. A fold's held-out rows must follow all its training rows.

    Examples:
        >>> from kodachi.protocols import Rows
        >>> rows = Rows(4, groups=np.array([0, 0, 1, 1]))
    """

    n_rows: int
    classes: Codes | None = None
    groups: Indices | None = None
    time: Indices | None = None


class Fold(NamedTuple):
    """One train/validation split: two sorted, non-empty, disjoint arrays of row indices.

    Args:
        train: The training rows.
        held_out: The validation rows.

    Examples:
        >>> from kodachi.protocols import Fold
        >>> fold = Fold(train=np.arange(8), held_out=np.arange(8, 10))
    """

    train: Indices
    held_out: Indices


@runtime_checkable
class Resampler(Protocol):
    """A cross-validation splitter.

    Examples:
        >>> from kodachi.protocols import Rows
        >>> resampler = kd.registry().resamplers.make("time_ordered")
        >>> fold = resampler.split(Rows(100, time=np.arange(100)), seed=0)[0]
        >>> print(fold.train.max() < fold.held_out.min())
        True
    """

    def split(self, rows: Rows, seed: int) -> Sequence[Fold]:
        """Return the folds.

        Args:
            rows: The row count, classes, groups and time ranks.
            seed: The random seed.
        """
        ...
