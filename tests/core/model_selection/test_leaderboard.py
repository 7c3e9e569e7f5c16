import math

import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.linear_model import Ridge as TheirRidge
from sklearn.model_selection import cross_validate

import kodachi as kd
from kodachi.errors import KodachiWarning, SettingError, StudyError
from support.study_models import FaultyModel, Ridge, make_table


def get_row(board, name):
    return board.table.row(by_predicate=pl.col("model") == name, named=True)


def has_note(board, text):
    return any(text in note for note in board.notes)


def test_compare_scores_match_sklearn():
    study = kd.Study(make_table(classes=0), "y", cv=5)
    board = study.compare([Ridge(3.0)], metric=["mse", "mae"])
    x = study.train.select(pl.lit(1.0), "a", "b", "c").to_numpy()
    expected = cross_validate(
        TheirRidge(3.0, fit_intercept=False),
        x,
        study.train["y"].to_numpy(),
        cv=study.folds,
        scoring=["neg_mean_squared_error", "neg_mean_absolute_error"],
        return_train_score=True,
    )
    fold_errors, actual = -expected["test_neg_mean_squared_error"], get_row(board, "Ridge(l2=3.0)")
    assert board.fold_scores["score"][:5].to_numpy() == pytest.approx(fold_errors)
    assert (actual["mean"], actual["std_error"]) == pytest.approx(
        (fold_errors.mean(), stats.sem(fold_errors))
    )
    assert actual["train"] == pytest.approx(-expected["train_neg_mean_squared_error"].mean())
    assert actual["mae"] == pytest.approx(-expected["test_neg_mean_absolute_error"].mean())


def test_out_of_fold_matches_separate_fold_fits():
    study = kd.Study(make_table(), "y", cv=3)
    predictions = study.compare([Ridge()]).out_of_fold()
    assert predictions["truth"].to_list() == study.train["y"].to_list()
    for number, fold in enumerate(study.folds, 1):
        fitted = kd.fit(Ridge(), study.train[fold.train], "y")
        rows, actual = study.train[fold.held_out], predictions.filter(fold=number)
        assert actual["probability_q"].to_list() == fitted.predict_proba(rows)["q"].to_list()
        assert actual["prediction"].to_list() == fitted.predict(rows).to_list()


def test_fold_scores_use_sample_weights():
    study = kd.Study(make_table().with_columns(w=pl.col("c").exp()), "y", weight="w", cv=3)
    board = study.compare([Ridge()], "roc_auc")
    rows = board.out_of_fold().with_columns(study.train["w"]).filter(fold=1)
    expected = metrics.roc_auc_score(rows["truth"], rows["probability_q"], sample_weight=rows["w"])
    assert board.fold_scores["score"][0] == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["rmse", "r2"])
def test_gap_interval_is_bonferroni_corrected_resampled_t(metric):
    board = kd.Study(make_table(500, 0), "y").compare([Ridge(), Ridge(2.0), Ridge(300.0)], metric)
    assert board.table["model"][2:].to_list() == ["Ridge(l2=300.0)", "baseline"]
    assert board.table["tied"].to_list() == [True, True, False, False]
    scores = board.fold_scores["score"].to_numpy().reshape(4, 10)
    gaps = (scores[2] - scores[0]) * (1 if metric == "rmse" else -1)
    margin = stats.t.ppf(1 - 0.025 / 3, 9) * math.sqrt((1 / 10 + 1 / 9) * gaps.var(ddof=1))
    expected = (gaps.mean(), gaps.mean() - margin, gaps.mean() + margin)
    assert board.table["gap", "gap_low", "gap_high"].row(2) == pytest.approx(expected)
    assert has_note(board, "Not significantly different")
    assert has_note(board, "optimistic")


def test_std_error_does_not_shrink_with_repeats():
    fold_errors = [
        kd.Study(make_table(classes=0), "y", cv=cv).compare([Ridge()]).table["std_error"][0]
        for cv in (10, "repeated(n_repeats=9)")
    ]
    assert 0.6 < fold_errors[1] / fold_errors[0] < 1.6


def test_std_error_of_validation_split_uses_jackknife():
    board = kd.Study(make_table(5000, 0), "y", validation=0.2).compare([Ridge()], "mse")
    rows = board.out_of_fold()
    expected = stats.sem((rows["truth"] - rows["prediction"]) ** 2)
    assert board.table["std_error"][0] == pytest.approx(expected, rel=0.35)
    assert board.table["tied"].to_list() == [True, False]


def test_gap_interval_detects_difference_with_two_folds():
    board = kd.Study(make_table(2000), "y", cv=2).compare(kd.grid(Ridge(), l2=range(1, 9)))
    assert get_row(board, "baseline")["gap_low"] > 0.7 * get_row(board, "baseline")["gap"]


def test_best_applies_one_standard_error_rule():
    board = kd.Study(make_table(classes=0), "y").compare([Ridge(0.1), Ridge(10.0), Ridge(300.0)])
    assert board.simplicity == ("baseline", "Ridge(l2=300.0)", "Ridge(l2=10.0)", "Ridge(l2=0.1)")
    assert (board.best(), board.best(simplest=True)) == (Ridge(0.1), Ridge(10.0))


@pytest.mark.parametrize(
    ("penalties", "note"),
    [
        ([100.0, 200.0, 400.0], "l2, 100.0, is the smallest"),
        ([1e-3, 1e-2, 1e-1], "l2, 0.1, is the largest"),
        ([0.0, 200.0, 400.0], None),
        ([1e-3, 1e-1, 400.0], None),
    ],
)
def test_notes_report_optimum_at_grid_boundary(penalties, note):
    board = kd.Study(make_table(classes=0), "y").compare(kd.grid(Ridge(), l2=penalties))
    assert has_note(board, note) if note else not has_note(board, "outside the grid")


def test_notes_report_tie_with_baseline():
    assert has_note(kd.Study(make_table().drop("a", "b"), "y").compare([Ridge()]), "the baseline")
    assert not has_note(kd.Study(make_table(), "y").compare([Ridge()]), "the baseline")


def test_default_metric_handles_class_imbalance():
    frame = make_table(3000, shift=5.0)
    board = kd.Study(frame, "y", cv=3).compare(["logistic"])
    assert board.metric == "log_loss"
    assert board.table["accuracy"].min() > 0.97
    assert get_row(board, "baseline")["tied"] is False


def test_compare_defaults_to_all_supported_models():
    board = kd.Study(make_table(100), "y", cv=2).compare()
    model_names = {name.partition("(")[0] for name in board.table["model"]}
    assert model_names >= {"baseline", "tree", "forest", "boosting", "logistic", "knn"}
    assert board.table["error"].is_null().all()


def test_compare_reports_failures_and_continues():
    board = kd.Study(make_table(), "y", cv=3).compare(
        [FaultyModel(), Ridge(), FaultyModel("nan"), "linear"]
    )
    assert board.best() == Ridge()
    assert get_row(board, "FaultyModel")["error"] == "ZeroDivisionError: injected failure"
    assert "NaN" in get_row(board, "FaultyModel(fault='nan')")["error"]
    assert "does not do classification" in get_row(board, "linear")["error"]
    assert board.table["mean"].null_count() == 3
    assert "injected failure" in repr(board)
    with pytest.raises(StudyError, match="injected failure"):
        board.out_of_fold("FaultyModel")


def test_best_raises_if_only_baseline_finished():
    with pytest.raises(StudyError, match=r"Only the baseline finished.*injected failure"):
        kd.Study(make_table(), "y", cv=3).compare([FaultyModel()]).best()


def test_compare_ranks_nan_mean_last():
    @kd.metric("values", better="lower")
    def partial_mae(truth, predicted):
        error = np.abs(truth - predicted).mean()
        return math.nan if error < 1.2 and len(truth) == 54 else error

    with pytest.warns(
        KodachiWarning, match="For Ridge: partial_mae is undefined on fold 1"
    ) as records:
        board = kd.Study(make_table(classes=0), "y", cv=3).compare(
            [Ridge(), Ridge(1e3)], partial_mae
        )
    assert len(records) == 1
    assert board.best() == Ridge(1e3)
    assert math.isnan(board.table["mean"][-1])


def test_compare_raises_if_all_scores_are_nan():
    nan_metric = kd.metric("values", better="lower")(lambda truth, predicted: math.nan)
    with pytest.raises(StudyError, match="No candidate has a score"):
        kd.Study(make_table(classes=0), "y", cv=3).compare([Ridge()], nan_metric)


def test_train_score_uses_sample_of_large_fold():
    board = kd.Study(make_table(5000, 0), "y").compare([Ridge()])
    assert has_note(board, "sample of 1,000 rows")
    assert board.table["train"][0] == pytest.approx(board.table["mean"][0], rel=0.05)


def test_train_sample_grows_with_class_imbalance():
    frame = make_table(10_000).with_columns(y=pl.col("a").rank() <= 100)
    assert has_note(kd.Study(frame, "y").compare([Ridge()]), "sample of 5,000 rows")


def test_compare_deduplicates_candidates():
    board = kd.Study(make_table(), "y", cv=3).compare([Ridge(), "baseline", Ridge(1.0)])
    assert board.table["model"].to_list() == ["Ridge", "baseline"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": []}, "`models` is empty"),
        ({"models": [Ridge]}, "parentheses"),
        ({"models": [[Ridge()]]}, "implements Model"),
        ({"metric": "rmse"}, "does not score classification"),
        ({"metric": "roc_acu"}, "Did you mean 'roc_auc'"),
        ({"metric": []}, "empty"),
        ({"time_budget": 0}, "seconds"),
    ],
)
def test_compare_rejects_invalid_arguments(arguments, message):
    with pytest.raises(SettingError, match=message):
        kd.Study(make_table(), "y", cv=3).compare(**{"models": Ridge()} | arguments)


def test_out_of_fold_predictions_scale_with_exposure():
    years = np.arange(1.0, 41.0)
    frame = pl.DataFrame({"x": years % 3, "years": years, "claims": 2 * years})
    study = kd.Study(frame, "claims", exposure="years", cv=2, detect=False)
    rows = study.compare(["baseline"]).out_of_fold()
    assert rows["prediction"].to_list() == pytest.approx(rows["truth"].to_list())
