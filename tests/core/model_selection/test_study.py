import math

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import DataError, KodachiWarning, SettingError, StudyError
from support.study_models import Ridge, drain_fit_log, make_table


def add_row_index(frame):
    return frame.with_columns(row=pl.int_range(pl.len()))


def test_study_without_cv_finalizes_but_rejects_compare():
    study = kd.Study(make_table(), "y", cv=None)
    assert study.procedure == "160 training rows and 40 test rows."
    with pytest.raises(StudyError, match="`cv` or `validation`"):
        study.compare([Ridge()])
    with pytest.raises(StudyError, match="`cv` or `validation`"):
        study.finalize(Ridge(), threshold=kd.BestFBeta())
    with pytest.raises(StudyError, match="pass a model"):
        study.finalize()
    final = study.finalize(Ridge(), threshold=0.3)
    assert (final.board, final.fitted.threshold) == (None, 0.3)


def test_validation_split_has_expected_sizes():
    study = kd.Study(make_table(1000), "y", validation=0.1)
    assert study.procedure == "700 training, 100 validation and 200 test rows."
    drain_fit_log()
    study.finalize(study.compare([Ridge()]).best())
    assert [data.n_rows for _, data in drain_fit_log()] == [700, 800]


def test_study_defaults_to_ten_folds():
    study = kd.Study(make_table(1000, 0), "y")
    assert [len(fold.held_out) for fold in study.folds] == [80] * 10


def test_folds_are_shuffled_and_stratified():
    frame = make_table(30, 3).sort("y")
    study = kd.Study(frame, "y", test=0.1, cv=3)
    for fold in study.folds:
        assert study.train["y"][fold.held_out].value_counts()["count"].to_list() == [3, 3, 3]
    assert (
        study.folds[0].held_out.tolist()
        != kd.Study(frame, "y", test=0.1, cv=3, seed=1).folds[0].held_out.tolist()
    )


def test_singleton_class_keeps_column_and_finite_log_loss():
    frame = make_table(12).with_columns(y=pl.Series(list("aaaaaabbbbbc")))
    board = kd.Study(frame, "y", cv=3).compare([Ridge()], metric="log_loss")
    assert board.table["mean"].is_finite().all()
    assert board.out_of_fold().columns[-3:] == [f"probability_{label}" for label in "abc"]


def test_splits_keep_groups_on_one_side():
    frame = make_table(300).with_columns(patient=pl.int_range(pl.len()) // 6)
    study = kd.Study(frame, "y", group="patient", cv=5)
    patients = study.train["patient"]
    assert patients.value_counts()["count"].unique().to_list() == [6]
    assert not any(set(patients[f.train]) & set(patients[f.held_out]) for f in study.folds)


@pytest.mark.parametrize("params", [{"time": "row", "cv": 4}, {"cv": "time_ordered"}])
def test_time_splits_train_only_on_earlier_rows(params):
    study = kd.Study(add_row_index(make_table(300)), "y", detect=False, **params)
    assert study.train["row"].to_list() == list(range(240))
    assert all(fold.train.max() < fold.held_out.min() for fold in study.folds)


def test_split_by_group_and_time_warns_of_dropped_rows():
    frame = add_row_index(make_table(1000)).with_columns(shop=pl.col("row") % 40)
    with pytest.warns(KodachiWarning, match="Left out 500 of 1,000 rows"):
        study = kd.Study(frame, "y", group="shop", time="row", cv=3)
    assert any("Left out 500" in note for note in study.compare([Ridge()], "log_loss").notes)


def test_repeated_folds_warn_once_of_rare_class():
    frame = make_table(100).with_columns(y=pl.int_range(pl.len()) < 5)
    with pytest.warns(KodachiWarning, match="4 folds instead of 10") as records:
        assert len(kd.Study(frame, "y", cv="repeated").folds) == 12
    assert len(records) == 1


def test_study_does_not_expose_test_set():
    study = kd.Study(make_table(), "y")
    with pytest.raises(StudyError, match=r"study\.train"):
        _ = study.test
    public = [getattr(study, name, None) for name in dir(study) if not name.startswith("_")]
    assert [value.height for value in public if isinstance(value, pl.DataFrame)] == [160]


def test_train_returns_copy():
    study = kd.Study(make_table(), "y")
    train_copy = study.train
    train_copy[0, "a"] = 99.0
    train_copy.drop_in_place("b")
    assert study.train["a"][0] != 99.0
    assert "b" in study.train


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"test": 20}, "fraction of all rows"),
        ({"test": math.nan}, "fraction of all rows"),
        ({"test": "kfold"}, "one split"),
        ({"test": None}, "resampler"),
        ({"cv": 1}, "number of folds"),
        ({"cv": 0.1}, "pass `validation`"),
        ({"cv": "stratifed"}, "Did you mean 'stratified'"),
        ({"cv": 5, "validation": 0.1}, "not both"),
        ({"validation": 0.8}, "below 0.8"),
        ({"cv": "kfold", "time": "c"}, "future"),
        ({"seed": -1}, "seed"),
    ],
)
def test_study_rejects_invalid_parameters(params, message):
    with pytest.raises(SettingError, match=message):
        kd.Study(make_table(), "y", **params)


def test_study_rejects_unsupported_dtype():
    with pytest.raises(DataError, match="'tags'"):
        kd.Study(make_table().with_columns(tags=pl.concat_list("a", "b")), "y")


@pytest.mark.parametrize("target", ["*", "^x.*$", "truth", "年齢"])
def test_study_accepts_any_column_name(target, tmp_path):
    names = ["a[0]", "^a.*$", "target", target]
    frame = pl.DataFrame(dict(zip(names, make_table(), strict=True)))
    study = kd.Study(frame, target, cv=3, folder=tmp_path)
    board = study.compare([Ridge()])
    assert (board.findings, board.out_of_fold().height) == ((), 160)
    with pytest.warns(KodachiWarning, match="not the model"):
        assert study.finalize().fitted.predict(frame).name == target
    assert kd.Study.open(tmp_path, frame).train.columns == names


def test_weights_are_scale_invariant_and_zero_drops_row():
    weights = np.random.default_rng(0).integers(0, 4, 300).astype(float)
    frame = make_table(300).with_columns(w=weights)
    results = []
    for rows in (frame, frame.filter(pl.col("w") > 0).with_columns(pl.col("w") / 2**20)):
        study = kd.Study(rows, "y", weight="w", cv=3)
        results.append((study.compare([Ridge()]).table.drop("seconds"), study.finalize().scores))
    assert all(first.equals(second) for first, second in zip(*results, strict=True))


def test_refit_with_threshold_rejects_third_class():
    frame = pl.DataFrame({"day": range(100), "y": [*"aab" * 33, "c"]})
    study = kd.Study(frame, "y", time="day", cv=None)
    with pytest.warns(kd.KodachiWarning, match="not in the training set"):
        final = study.finalize("baseline", threshold=0.3, metric="accuracy")
    with pytest.raises(StudyError, match="third class"):
        final.refit()
