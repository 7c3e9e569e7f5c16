"""Cross-validation: shuffled, stratified, grouped, repeated and time-ordered."""

import heapq
import itertools
from typing import ClassVar

import attrs
import numpy as np

from kodachi.arrays import Indices
from kodachi.errors import DataError, SettingError, warn
from kodachi.limits import MAX_FOLDS
from kodachi.plugins import registry
from kodachi.protocols import Fold, Resampler, Rows
from kodachi.resampling.time_splits import build_time_fold, find_time_boundaries
from kodachi.resampling.units import SamplingUnits, build_fold, build_sampling_units, to_dense_codes
from kodachi.runtime import Context
from kodachi.settings import whole
from kodachi.text import format_count


@attrs.frozen
class KFold:
    """Shuffled k-fold cross-validation of rows, or of groups if there are any.

    Args:
        n_splits: The number of folds, which have nearly equal sizes.

    Examples:
        >>> from kodachi.resampling import KFold, Rows
        >>> [len(fold.held_out) for fold in KFold(3).split(Rows(7), seed=0)]
        [3, 2, 2]
    """

    stored_name: ClassVar[str] = "kodachi.KFold"
    stratifies: ClassVar[bool] = False

    n_splits: int = attrs.field(default=10, validator=whole(2, at_most=MAX_FOLDS))

    def split(self, rows: Rows, seed: int) -> list[Fold]:
        if rows.time is not None:
            raise SettingError(
                "Shuffled folds would train on the future. With a time column, give the number of "
                "folds or use 'time_ordered'."
            )
        units = build_sampling_units(rows, stratify=self.stratifies)
        n_folds = self._limit_fold_count(units)
        rng = np.random.default_rng(seed)
        if units.sizes is None:
            fold_indices = _assign_rows_to_folds(units, n_folds, rng)
        else:
            fold_indices = units.expand_to_rows(
                _assign_groups_to_folds(units.strata, units.sizes, n_folds, rng)
            )
        return [build_fold(fold_indices == fold) for fold in range(n_folds)]

    def _limit_fold_count(self, units: SamplingUnits) -> int:
        if units.total < 2:
            raise DataError(f"Cross-validation requires 2 or more {units.noun}; got {units.total}.")
        # A class with one unit can never be in both sets, so it does not limit the fold count.
        min_class_count = min(
            (count for count in units.class_unit_counts if count > 1), default=units.total
        )
        if min_class_count < self.n_splits:
            subject = "there are" if min_class_count == units.total else "one class has"
            warn(
                f"Using {min_class_count} folds instead of {self.n_splits}, "
                f"because {subject} only {min_class_count} {units.noun}."
            )
        return min(min_class_count, self.n_splits)


@attrs.frozen
class Stratified(KFold):
    """Stratified k-fold cross-validation: each fold preserves the class proportions.

    Args:
        n_splits: The number of folds. It is reduced, with a warning, if a class is too small.

    Examples:
        >>> from kodachi.resampling import Rows, Stratified
        >>> classes = np.int32([0, 0, 0, 0, 1, 1])
        >>> classes[Stratified(2).split(Rows(6, classes), seed=0)[0].held_out].tolist()
        [0, 0, 1]
    """

    stored_name: ClassVar[str] = "kodachi.Stratified"
    stratifies: ClassVar[bool] = True


@attrs.frozen
class Grouped(Stratified):
    """Stratified group k-fold cross-validation, which raises an error if there are no groups.

    Args:
        n_splits: The number of folds.

    Examples:
        >>> from kodachi.resampling import Grouped, Rows
        >>> len(Grouped(2).split(Rows(8, groups=np.arange(8) // 2), seed=0))
        2
    """

    stored_name: ClassVar[str] = "kodachi.Grouped"

    def split(self, rows: Rows, seed: int) -> list[Fold]:
        if rows.groups is None:
            raise SettingError("Grouped folds need groups. Name their column with `group`.")
        return super().split(rows, seed)


@attrs.frozen
class Repeated:
    """Repeated cross-validation: another resampler, run with several seeds.

    Args:
        resampler: The resampler to repeat, or its registered name.
        n_repeats: The number of repetitions.

    Examples:
        >>> from kodachi.resampling import KFold, Repeated, Rows
        >>> len(Repeated(KFold(2), n_repeats=3).split(Rows(8), seed=0))
        6
    """

    stored_name: ClassVar[str] = "kodachi.Repeated"
    resampler: Resampler | str = attrs.field(default="stratified")
    n_repeats: int = attrs.field(default=3, validator=whole(1, at_most=MAX_FOLDS))

    def __attrs_post_init__(self) -> None:
        registry().resamplers.resolve(self.resampler)

    def split(self, rows: Rows, seed: int) -> list[Fold]:
        if rows.time is not None:
            raise SettingError("Time-ordered splits are not shuffled, so they cannot be repeated.")
        resampler = registry().resamplers.resolve(self.resampler)
        folds: list[Fold] = []
        for repeat in range(self.n_repeats):
            folds += resampler.split(rows, Context(seed).child(repeat).seed)
            if len(folds) > MAX_FOLDS:
                raise SettingError(
                    f"n_repeats={self.n_repeats} exceeds the limit of {MAX_FOLDS:,} folds."
                )
        return folds


@attrs.frozen
class TimeOrdered:
    """Expanding-window cross-validation, like scikit-learn's `TimeSeriesSplit`.

    Time is divided into `n_splits + 1` blocks. Each block but the first is held out once, with all
    earlier rows for training. Without a time column, row order is used.

    Args:
        n_splits: The number of folds.
        gap: The number of distinct times before each held-out block to exclude from training.

    Examples:
        >>> from kodachi.resampling import Rows, TimeOrdered
        >>> [fold.train.tolist() for fold in TimeOrdered(2).split(Rows(6), seed=0)]
        [[0, 1], [0, 1, 2, 3]]
    """

    stored_name: ClassVar[str] = "kodachi.TimeOrdered"
    n_splits: int = attrs.field(default=10, validator=whole(1, at_most=MAX_FOLDS))
    gap: int = attrs.field(default=0, validator=whole(0), kw_only=True)

    def split(self, rows: Rows, seed: int) -> list[Fold]:
        time_ranks = np.arange(rows.n_rows) if rows.time is None else to_dense_codes(rows.time)
        fractions = [block / (self.n_splits + 1) for block in range(1, self.n_splits + 1)]
        rng = np.random.default_rng(seed)
        candidate_folds = (
            build_time_fold(
                time_ranks < start - self.gap,
                (start <= time_ranks) & (time_ranks < stop),
                rows.groups,
                rng,
            )
            for start, stop in itertools.pairwise(
                [*find_time_boundaries(time_ranks, fractions), rows.n_rows]
            )
        )
        folds = [fold for fold in candidate_folds if fold is not None]
        if not folds:
            raise DataError(
                "No time-ordered fold has both training and held-out rows. Check `gap` and `group`."
            )
        if len(folds) < self.n_splits:
            warn(
                f"Using {format_count(len(folds), 'fold')} instead of {self.n_splits}, "
                "because there are too few distinct times."
            )
        return folds


def _assign_rows_to_folds(units: SamplingUnits, n_folds: int, rng: np.random.Generator) -> Indices:
    shuffled = np.concatenate([rng.permutation(members) for members in units.strata])
    fold_indices = np.empty(units.total, np.int64)
    fold_indices[shuffled] = np.arange(units.total) % n_folds
    return fold_indices


def _assign_groups_to_folds(
    strata: list[Indices], sizes: Indices, n_folds: int, rng: np.random.Generator
) -> Indices:
    """Greedily assign each group to the fold with the fewest rows: of its stratum, then overall."""
    fold_indices = np.empty(len(sizes), np.int64)
    loads = [(0, 0, fold) for fold in range(n_folds)]
    for members in strata:
        loads = sorted((0, total, fold) for _, total, fold in loads)
        # Largest first, so that small groups balance the folds. Jitter makes seeds differ.
        ordered = members[np.argsort(-sizes[members] * rng.uniform(1, 3, len(members)))]
        assignments = []
        for size in sizes[ordered].tolist():
            stratum_rows, total, fold = loads[0]
            heapq.heapreplace(loads, (stratum_rows + size, total + size, fold))
            assignments.append(fold)
        fold_indices[ordered] = assignments
    return fold_indices
