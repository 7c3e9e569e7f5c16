"""Finds rows that are copies of each other, as opposed to rows that are equal by chance.

A row's hash is the wrapping sum of its cells' hashes, so omitting a column is one subtraction.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Floats, Indices
from kodachi.model_selection.key_detection import is_discrete
from kodachi.model_selection.target_agreement import TargetAgreement, pair_equal_rows

_MIN_COPY_FRACTION = 0.02
_MIN_COPIED_ROWS = 10
# A value that more rows share is a mode of the distribution, such as a row of zeros.
_MIN_MODE_ROWS, _MIN_MODE_FRACTION = 20, 0.05
_MIN_RATIO_TO_EXPECTED = 6
_MAX_DISAGREEMENT_RATIO = 0.35
_MAX_RATIO_WITH_BOOKKEEPING = 0.1  # a column that affects the target is not bookkeeping
_EQUAL_TARGETS_RATIO = 1e-4
_MAX_UNIQUE_COLUMNS = 3
_MIN_DOCUMENT_BYTES = 20
_MAX_ROUNDED_DECIMALS = 8

# Gaps between sorted floats that may be noise, as fractions of the local mean gap.
_NOISE_TOLERANCES = (0.25, 0.01)
_GAP_WINDOW_RADIUS = 16
_ROUNDING_TOLERANCE = 1e-9


class Copies(NamedTuple):
    originals: Indices
    """For each row, the index of the first row of which it is a copy, or its own index."""
    varying_columns: tuple[str, ...]
    """The bookkeeping columns, in which copies differ."""

    def spans_groups(self, groups: Indices | None) -> bool:
        """Return whether a split by `groups` could separate a copy from its original."""
        return groups is None or bool((groups != groups[self.originals]).any())


def find_copies(columns: Mapping[str, pl.Series], target: TargetAgreement) -> Copies | None:
    """Return the copies among the rows of the feature `columns`, if they would inflate a score."""
    n_rows = len(target.values)
    min_repeats = max(_MIN_COPIED_ROWS, _MIN_COPY_FRACTION * n_rows)
    hashes: dict[str, AnyArray] = {}
    unique_names: list[str] = []
    for index, (name, values) in enumerate(columns.items()):
        cell_hashes = _merge_float_noise(values).hash(index).to_numpy()
        if _count_repeats(cell_hashes) >= min_repeats:
            hashes[name] = cell_hashes
            continue
        # Copies differ in this column. Several such measurements mean that there are no copies.
        unique_names.append(name)
        n_measurements = sum(columns[each].dtype.is_float() for each in unique_names)
        if n_measurements > 1 or len(unique_names) > _MAX_UNIQUE_COLUMNS:
            return None
    if not hashes:
        return None
    row_hashes = _sum_hashes(list(hashes.values()))
    repeat_counts = {name: _count_repeats(row_hashes - cells) for name, cells in hashes.items()}
    bookkeeping_name = max(repeat_counts, key=repeat_counts.__getitem__)
    n_exact_repeats = _count_repeats(row_hashes)
    attempts = [unique_names] if n_exact_repeats >= min_repeats else []
    if repeat_counts[bookkeeping_name] >= n_exact_repeats + min_repeats:
        attempts.insert(0, [*unique_names, bookkeeping_name])
    for varying_names in attempts:
        names = [name for name in hashes if name not in varying_names]
        if not (
            len(names) > max(1, len(varying_names))
            or any(_is_fine_grained(columns[name]) for name in names)
        ):
            continue
        originals = _match_rows([hashes[name] for name in names], min_repeats)
        if originals is None:
            continue
        ratio = target.compute_ratio(*pair_equal_rows(originals))
        if ratio <= _EQUAL_TARGETS_RATIO or (
            ratio <= (_MAX_RATIO_WITH_BOOKKEEPING if varying_names else _MAX_DISAGREEMENT_RATIO)
            and not _is_one_category({name: columns[name] for name in names}, hashes)
        ):
            return Copies(originals, tuple(varying_names))
    return None


def _match_rows(hashes: Sequence[AnyArray], min_repeats: float) -> Indices | None:
    """Return `Copies.originals`, or None if the repeats are few or due to chance."""
    row_hashes = _sum_hashes(hashes)
    _, distinct_rows, codes, sizes = np.unique(
        row_hashes, return_index=True, return_inverse=True, return_counts=True
    )
    is_copied = (sizes > 1) & (sizes <= max(_MIN_MODE_ROWS, _MIN_MODE_FRACTION * len(codes)))
    n_copied = int(is_copied.sum())
    if n_copied < _MIN_COPIED_ROWS or (sizes[is_copied] - 1).sum() < min_repeats:
        return None
    sorted_rows = np.sort(distinct_rows)
    if _is_expected_under_independence([cells[sorted_rows] for cells in hashes], n_copied):
        return None
    return np.where(is_copied[codes], distinct_rows[codes], np.arange(len(codes)))


def _is_expected_under_independence(hashes: Sequence[AnyArray], n_copied: int) -> bool:
    """Permutation test: shuffle some columns of the distinct rows, and count the new repeats.

    Shuffling one column, or a block of them, preserves the dependence among the others.
    """
    row_hashes = _sum_hashes(hashes)
    permutation = np.random.default_rng(0).permutation(len(row_hashes))

    def count_expected_repeats(block: AnyArray) -> int:
        return _count_repeats(row_hashes - block + block[permutation])

    block_ends = (math.ceil(len(hashes) * quarter / 4) for quarter in (1, 2, 3))
    block_counts = (count_expected_repeats(_sum_hashes(hashes[:end])) for end in block_ends)
    column_totals = itertools.accumulate(map(count_expected_repeats, hashes))
    return any(
        _MIN_RATIO_TO_EXPECTED * count > n_copied
        for count in itertools.chain(block_counts, column_totals)
    )


def _is_one_category(columns: Mapping[str, pl.Series], hashes: Mapping[str, AnyArray]) -> bool:
    """Return whether one discrete column determines the others, so that shuffling shows nothing."""
    n_repeats = _count_repeats(_sum_hashes([hashes[name] for name in columns]))
    return len(columns) == 1 or any(
        (is_discrete(values) or values.dtype.is_temporal())
        and _count_repeats(hashes[name]) == n_repeats
        for name, values in columns.items()
    )


def _merge_float_noise(values: pl.Series) -> pl.Series:
    """Return `values`, or codes for them in which floats that differ only by noise are equal."""
    if not values.dtype.is_float():
        return values
    numbers = values.cast(pl.Float64).to_numpy()
    is_finite = np.isfinite(numbers)
    ordered = np.sort(numbers[is_finite])
    distinct = ordered[np.diff(ordered, prepend=-np.inf) > 0]
    if len(distinct) <= 2 * _GAP_WINDOW_RADIUS:
        return values
    with np.errstate(over="ignore"):
        is_noise = _find_noise_gaps(distinct)
    if is_noise.sum() < _MIN_COPY_FRACTION * len(numbers):
        return values
    codes = np.searchsorted(distinct[1:][~is_noise], numbers, side="right")
    return pl.Series(np.where(is_finite, codes, -1))


def _find_noise_gaps(distinct: Floats) -> AnyArray:
    """Return the mask of the gaps between sorted values that are too small to be chance."""
    gaps, radius = np.diff(distinct), _GAP_WINDOW_RADIUS
    window_means = (distinct[2 * radius :] - distinct[: -2 * radius]) / (2 * radius)
    mean_gaps = np.pad(window_means, (radius, radius - 1), mode="edge")
    margin = len(distinct) // 20
    is_rounding = gaps <= _ROUNDING_TOLERANCE * (distinct[-1 - margin] - distinct[margin])
    for tolerance in _NOISE_TOLERANCES:
        is_small = gaps < tolerance * mean_gaps
        # Independent values have exponential gaps, of which about `tolerance` are this small.
        expected = tolerance * len(gaps)
        if is_small.sum() > 1.5 * expected + 5 * math.sqrt(expected + 1):
            return np.asarray(is_small | is_rounding)
    return np.asarray(is_rounding)


def _is_fine_grained(values: pl.Series) -> bool:
    """Return whether `values` are long texts or unrounded floats, which never match by chance."""
    if values.n_unique() < len(values) / _MIN_COPIED_ROWS:
        return False
    if values.dtype == pl.Float64:
        return bool(
            np.mean((values.round(_MAX_ROUNDED_DECIMALS) != values).fill_null(False).to_numpy())
            > 0.5
        )
    if values.dtype == pl.String:
        return bool(values.str.len_bytes().fill_null(0).to_numpy().mean() >= _MIN_DOCUMENT_BYTES)
    return False


def _sum_hashes(hashes: Sequence[AnyArray]) -> AnyArray:
    return sum(hashes[1:], start=hashes[0])


def _count_repeats(hashes: AnyArray) -> int:
    ordered = np.sort(hashes)
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))
