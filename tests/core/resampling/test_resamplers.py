import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import StratifiedKFold, TimeSeriesSplit

from kodachi.errors import DataError, KodachiWarning, PluginError, SettingError, capture_warnings
from kodachi.plugins import describe_component, parse_spec, registry
from kodachi.resampling import (
    Fold,
    Grouped,
    Holdout,
    KFold,
    Repeated,
    Rows,
    Stratified,
    TimeOrdered,
    split_with_validation,
)


def make_classes(*counts):
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)


def list_held_out(folds):
    return [fold.held_out.tolist() for fold in folds]


@st.composite
def generate_rows(draw):
    n_rows = draw(st.integers(2, 60))

    def draw_codes(max_code, dtype):
        values = st.lists(st.integers(0, max_code), min_size=n_rows, max_size=n_rows)
        drawn = draw(st.none() | values)
        return None if drawn is None else np.array(drawn, dtype)

    return Rows(
        n_rows, draw_codes(3, np.int32), draw_codes(12, np.int64), draw_codes(1000, np.int64)
    )


@settings(max_examples=200)
@given(generate_rows(), st.floats(0.01, 0.99), st.integers(2, 6), st.integers(0, 9))
def test_resamplers_are_deterministic_and_do_not_leak(rows, fraction, n_splits, seed):
    shuffled = [KFold(n_splits), Stratified(n_splits), Repeated(Stratified(n_splits), 2)]
    for resampler in [Holdout(fraction), *(shuffled if rows.time is None else [TimeOrdered(3)])]:
        with capture_warnings():
            try:
                folds = split_with_validation(resampler, rows, seed)
            except DataError:
                min_distinct = min(len(set(c)) for c in (rows.groups, rows.time) if c is not None)
                assert min_distinct == 1 or (rows.groups is not None and rows.time is not None)
                continue
            assert list_held_out(folds) == list_held_out(resampler.split(rows, seed))
        if isinstance(resampler, KFold):
            assert sorted(np.concatenate(list_held_out(folds))) == list(range(rows.n_rows))


def test_holdout_preserves_class_proportions():
    classes = make_classes(900, 90, 10)
    (fold,) = Holdout(0.2).split(Rows(1000, classes), 0)
    assert np.bincount(classes[fold.held_out]).tolist() == [180, 18, 2]


def test_holdout_keeps_training_row_per_class():
    classes = make_classes(1, 2, 7)
    (fold,) = Holdout(0.9).split(Rows(10, classes), 0)
    assert set(classes[fold.train]) == {0, 1, 2}


def test_grouped_holdout_preserves_size_and_rare_class():
    groups = np.arange(1000) // 10
    classes = (np.arange(1000) % 100 == 3).astype(np.int32)
    (fold,) = Holdout(0.2).split(Rows(1000, classes, groups), 0)
    assert (len(fold.held_out), classes[fold.held_out].sum()) == (200, 2)


def test_time_holdout_selects_latest_rows():
    time = np.random.default_rng(0).permutation(100) // 2
    (fold,) = Holdout(0.2).split(Rows(100, time=time), 0)
    assert fold.held_out.tolist() == np.flatnonzero(time >= 40).tolist()


def test_time_holdout_divides_groups_spanning_boundary():
    rows = Rows(1000, None, np.arange(1000) % 20, np.arange(1000) // 20)
    (fold,) = split_with_validation(Holdout(0.2), rows, 0)
    assert (len(fold.train), len(fold.held_out)) == (400, 100)


def test_time_holdout_keeps_all_rows_of_consecutive_groups():
    rows = Rows(1000, None, np.arange(1000) // 10, np.arange(1000))
    (fold,) = split_with_validation(Holdout(0.2), rows, 0)
    assert (len(fold.train), len(fold.held_out)) == (800, 200)


@pytest.mark.parametrize("resampler", [Holdout(), Stratified(3)])
def test_split_is_independent_of_class_labels(resampler):
    classes = make_classes(20, 20, 11)
    first, second = (resampler.split(Rows(51, codes), 0) for codes in (classes, 2 - classes))
    assert list_held_out(first) == list_held_out(second)


def test_stratified_balance_matches_scikit_learn():
    classes = make_classes(53, 31, 16)
    expected = [test for _, test in StratifiedKFold(5).split(classes, classes)]
    actual = list_held_out(Stratified(5).split(Rows(100, classes), 0))
    counts = [
        np.sort([np.bincount(classes[t]) for t in tests], axis=0) for tests in (actual, expected)
    ]
    assert np.array_equal(*counts)
    assert {len(rows) for rows in actual} == {20}


def test_time_ordered_matches_scikit_learn():
    expected = TimeSeriesSplit(4, gap=3).split(np.arange(100))
    for fold, (train, test) in zip(
        TimeOrdered(4, gap=3).split(Rows(100), 0), expected, strict=True
    ):
        assert (fold.train.tolist(), fold.held_out.tolist()) == (train.tolist(), test.tolist())


def test_grouped_balances_uneven_groups_and_rare_class():
    groups = np.repeat(np.arange(60), np.arange(1, 61))
    classes = (groups % 12 == 0).astype(np.int32)
    folds = Grouped(5).split(Rows(len(groups), classes, groups), 0)
    assert all(classes[fold.held_out].any() for fold in folds)
    assert np.ptp([len(fold.held_out) for fold in folds]) < 0.2 * len(groups) / 5


def test_repeated_folds_are_distinct():
    folds = list_held_out(Repeated("kfold", 3).split(Rows(50), 0))
    assert len(set(map(tuple, folds))) == 30


def test_stratified_reduces_folds_for_small_class():
    with pytest.warns(KodachiWarning, match="4 folds instead of 10.*one class has only 4 rows"):
        assert len(Stratified().split(Rows(104, make_classes(100, 4)), 0)) == 4


def test_time_ordered_reduces_folds_for_few_times():
    with pytest.warns(KodachiWarning, match="2 folds instead of 10"):
        TimeOrdered().split(Rows(30, time=np.arange(30) // 10), 0)


@pytest.mark.parametrize(
    ("resampler", "rows", "error", "message"),
    [
        (Holdout(), Rows(1), DataError, "2 or more rows"),
        (Holdout(), Rows(5, groups=np.zeros(5, int)), DataError, "2 or more groups"),
        (Holdout(), Rows(5, time=np.zeros(5, int)), DataError, "same time"),
        (KFold(), Rows(20, time=np.arange(20)), SettingError, "train on the future"),
        (Repeated(), Rows(20, time=np.arange(20)), SettingError, "cannot be repeated"),
        (Grouped(), Rows(20), SettingError, "need groups"),
        (TimeOrdered(gap=99), Rows(20), DataError, "gap"),
    ],
)
def test_split_rejects_unsplittable_rows(resampler, rows, error, message):
    with pytest.raises(error, match=message):
        resampler.split(rows, 0)


@attrs.frozen
class FixedResampler:
    train: list
    held_out: list

    def split(self, rows, seed):
        return [Fold(self.train, self.held_out)]


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ([0, 1], [], "empty training or held-out set"),
        ([1, 0], [4], "strictly increasing"),
        ([0, 1], [6], "outside"),
        ([0, 1], [1, 4], "trains on a row"),
        ([0], [1], "one group on both sides"),
        ([2, 3], [0, 1], "no later"),
    ],
)
def test_split_with_validation_detects_leakage(train, test, message):
    with pytest.raises(PluginError, match=message):
        split_with_validation(
            FixedResampler(train, test), Rows(6, None, np.arange(6) // 2, np.arange(6)), 0
        )


@pytest.mark.parametrize("resampler", [Holdout(0.3), Grouped(4), Repeated(KFold(3), 2)])
def test_resampler_round_trips_through_description(resampler):
    assert parse_spec(registry().resamplers, describe_component(resampler)) == resampler
