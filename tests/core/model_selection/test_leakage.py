"""Data leakage: no fit depends on the rows on which it is scored."""

import attrs
import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import KodachiWarning
from kodachi.plugins import suggest_candidates
from kodachi.resampling import Fold, Holdout
from support.study_models import Ridge, drain_fit_log, make_table

N_ROWS = 150
SPLIT_PARAMS = {"test": Holdout(stratify=False), "cv": "kfold(n_splits=3)", "ignore": "row"}


def make_mixed_table(classes):
    rng = np.random.default_rng(1)
    return make_table(N_ROWS, classes).with_columns(
        row=np.arange(N_ROWS),
        color=rng.choice(["red", "green", "blue"], N_ROWS),
        c=pl.when(pl.col("c") < 1).then("c"),
    )


def perturb_rows(frame, rows, *, target):
    """Change the numbers, nulls, categories and optionally the target of `rows`."""
    changes = {"a": pl.col("a") * -1e3, "b": None, "c": 7.0, "color": pl.lit("amber")}
    if target:
        changes["y"] = pl.lit("new") if frame["y"].dtype == pl.String else pl.col("y") + 1e6
    is_changed = pl.col("row").is_in(list(rows))
    return frame.with_columns(
        pl.when(is_changed).then(value).otherwise(name).alias(name)
        for name, value in changes.items()
    )


def build_all_models(frame):
    """Return one model of each type, and one pipeline for each transform."""
    study = kd.Study(frame, "y", **SPLIT_PARAMS)
    data = study._training.build_dataset()
    models_by_type = {
        type(grid[-1]): grid[-1] for grid in suggest_candidates(data).values() if grid
    }
    small_models = [
        attrs.evolve(model, n_estimators=5) if hasattr(model, "n_estimators") else model
        for model in models_by_type.values()
    ]
    return [
        Ridge(),
        *small_models,
        *(kd.pipeline(name, Ridge()) for name in kd.registry().transforms),
    ]


@pytest.mark.parametrize("classes", [0, 2])
def test_compare_is_independent_of_test_set(classes):
    frame = make_mixed_table(classes)
    models = build_all_models(frame)
    study = kd.Study(frame, "y", **SPLIT_PARAMS)
    test_rows = set(range(N_ROWS)) - set(study.train["row"])
    other = kd.Study(perturb_rows(frame, test_rows, target=True), "y", **SPLIT_PARAMS)
    boards = [each.compare(models) for each in (study, other)]
    assert boards[0].table["error"].drop_nulls().to_list() == []
    assert boards[0].table.drop("seconds").equals(boards[1].table.drop("seconds"))
    assert (boards[0].notes, boards[0].findings) == (boards[1].notes, boards[1].findings)
    for model in models:
        assert boards[0].out_of_fold(model).equals(boards[1].out_of_fold(model))


def test_split_and_refit_are_independent_of_test_features():
    frame = make_mixed_table(2)
    study = kd.Study(frame, "y", ignore="row", cv=3)
    test_rows = set(range(N_ROWS)) - set(study.train["row"])
    other = kd.Study(perturb_rows(frame, test_rows, target=False), "y", ignore="row", cv=3)
    assert other.train.equals(study.train)
    first = study.finalize(Ridge(), threshold=kd.BestFBeta())
    with pytest.warns(KodachiWarning, match="unseen at fit"):
        second = other.finalize(Ridge(), threshold=kd.BestFBeta())
    assert first.threshold == second.threshold
    assert np.array_equal(first.fitted.outputs(frame), second.fitted.outputs(frame))
    assert not first.scores.equals(second.scores)


@attrs.frozen
class FirstFiftyHoldout:
    def split(self, rows, seed):
        return [Fold(np.arange(50, rows.n_rows), np.arange(50))]


def test_fold_fit_is_independent_of_validation_rows():
    """Ten validation rows are unchanged, so their predictions must be equal."""
    frame = make_mixed_table(0)
    models = build_all_models(frame)
    params = SPLIT_PARAMS | {"cv": FirstFiftyHoldout()}
    study = kd.Study(frame, "y", **params)
    other = kd.Study(perturb_rows(frame, study.train["row"][10:50], target=True), "y", **params)
    first, second = (each.compare(models) for each in (study, other))
    for model in models:
        assert first.out_of_fold(model)[:10].equals(second.out_of_fold(model)[:10])
    assert first.table.sort("model")["train"].equals(second.table.sort("model")["train"])


def test_fold_encoding_uses_only_its_training_categories():
    frame = make_table(100).with_columns(name=(pl.int_range(pl.len()) // 2).cast(pl.String))
    study = kd.Study(frame, "y", cv=4, detect=False)
    drain_fit_log()
    board = study.compare([Ridge()])
    learned = {data.features.columns[-1].categories for _, data in drain_fit_log()}
    assert learned == {
        tuple(study.train["name"][fold.train].unique().sort()) for fold in study.folds
    }
    assert sum("category of 'name'" in note for note in board.notes) == 1
