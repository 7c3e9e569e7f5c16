"""Conformance checks for a `Resampler`."""

from collections.abc import Sequence
from contextlib import suppress
from unittest import SkipTest

import numpy as np

from kodachi.arrays import as_read_only
from kodachi.errors import DataError, SettingError
from kodachi.protocols import Fold, Resampler, Rows
from kodachi.resampling import split_with_validation
from kodachi.testing.check import ConformanceError, require
from kodachi.testing.datasets import N_ROWS

_PERMUTATION = np.random.default_rng(0).permutation(N_ROWS)
_IID_ROWS = Rows(N_ROWS), Rows(N_ROWS, classes=as_read_only((_PERMUTATION % 3).astype(np.int32)))
_GROUPED_ROWS = (Rows(N_ROWS, groups=as_read_only(_PERMUTATION % 40)),)
_TIME_ORDERED_ROWS = (Rows(N_ROWS, time=as_read_only(_PERMUTATION // 3)),)


def _split_accepted_cases(resampler: Resampler, cases: Sequence[Rows]) -> list[list[Fold]]:
    """Return validated folds for each case that `resampler` accepts. Skip if it rejects all."""
    results, rejection = [], None
    for rows in cases:
        try:
            results.append(split_with_validation(resampler, rows, 0))
        except (DataError, SettingError) as error:
            rejection = error
    if not results:
        raise SkipTest(f"The component rejects this input: {rejection}")
    return results


def check_valid_folds(resampler: Resampler) -> None:
    try:
        _split_accepted_cases(resampler, _IID_ROWS)
    except SkipTest:
        try:
            _split_accepted_cases(resampler, _GROUPED_ROWS + _TIME_ORDERED_ROWS)
        except SkipTest as rejection:
            raise ConformanceError(f"The resampler splits no test input. {rejection}") from None


def check_no_group_leakage(resampler: Resampler) -> None:
    _require_no_leak(resampler, _GROUPED_ROWS, "groups")


def check_no_time_leakage(resampler: Resampler) -> None:
    _require_no_leak(resampler, _TIME_ORDERED_ROWS, "time")


def _require_no_leak(resampler: Resampler, cases: Sequence[Rows], field: str) -> None:
    try:
        _split_accepted_cases(resampler, cases)
    except Exception as error:
        error.add_note(f"Respect `rows.{field}`, or raise `SettingError` if it is not None.")
        raise


def check_seed_determinism(resampler: Resampler) -> None:
    for rows in _IID_ROWS + _GROUPED_ROWS + _TIME_ORDERED_ROWS:
        with suppress(DataError, SettingError):
            first, second = (
                [list(indices) for fold in resampler.split(rows, 0) for indices in fold]
                for _ in range(2)
            )
            require(
                first == second,
                "Two splits with the same seed differ",
                "Take random numbers only from `numpy.random.default_rng(seed)`",
            )


CHECKS = {
    "folds": check_valid_folds,
    "groups": check_no_group_leakage,
    "time": check_no_time_leakage,
    "repeatable": check_seed_determinism,
}
