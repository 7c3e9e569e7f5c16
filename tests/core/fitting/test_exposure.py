"""Exposure in fits, predictions, explanations, studies, model files and the CLI."""

import io
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import mean_poisson_deviance

import kodachi as kd
from kodachi.errors import DataError, SettingError


@pytest.fixture(scope="module")
def policies():
    rng = np.random.default_rng(0)
    years, risk = rng.uniform(0.05, 3, 1_000), rng.normal(size=1_000)
    region = rng.choice(["north", "south"], 1_000)
    claims = rng.poisson(years * np.exp(-1.5 + 0.8 * risk + 0.5 * (region == "south")))
    return pl.DataFrame({"risk": risk, "region": region, "years": years, "claims": claims})


def fit_claims(model, frame, **options):
    return kd.fit(model, frame, target="claims", exposure="years", **options)


def replace_cell(frame, name, row, value):
    return frame.with_columns(frame[name].cast(pl.Float64).scatter(row, value))


def test_baseline_predicts_overall_rate_times_exposure(policies):
    fitted = fit_claims("baseline", policies)
    rate = policies["claims"].sum() / policies["years"].sum()
    np.testing.assert_allclose(fitted.predict(policies), rate * policies["years"])
    assert [column.name for column in fitted.schema.columns] == ["risk", "region"]


def test_weight_equals_repeated_rows(policies):
    weighted = policies.with_columns(copies=1 + pl.int_range(pl.len()) % 2)
    repeated = pl.concat([policies, policies[1::2]])
    np.testing.assert_allclose(
        fit_claims("baseline", weighted, weight="copies").predict(policies),
        fit_claims("baseline", repeated).predict(policies),
    )


def test_binary_counts_are_regression(policies):
    frame = policies.with_columns(pl.col("claims").clip(0, 1))
    assert fit_claims("baseline", frame).task == "regression"


@pytest.mark.parametrize("model", ["linear", "glm", "boosting(n_estimators=5)"])
def test_predictions_are_positive_and_proportional(model, policies, tmp_path):
    fit_claims(model, policies).save(tmp_path / "model")
    fitted = kd.load(tmp_path / "model")
    predicted = fitted.predict(policies)
    assert predicted.min() > 0
    np.testing.assert_allclose(
        fitted.predict(policies.with_columns(pl.col("years") * 3)), 3 * predicted
    )
    assert fitted.predict_row(policies.row(7, named=True)) == pytest.approx(predicted[7])
    assert fitted.predict(policies[7]).item() == pytest.approx(predicted[7])


@pytest.mark.parametrize("has_background", [False, True])
@pytest.mark.parametrize("model", ["baseline", "glm", "boosting(n_estimators=5)"])
def test_explanations_sum_to_predictions(model, has_background, policies):
    fitted, rows = fit_claims(model, policies), policies.head(5)
    table = fitted.explain(rows, background=policies.head(20) if has_background else None)
    is_log = model != "baseline" and not has_background
    assert table.columns[-1] == ("base (log value)" if is_log else "base (value)")
    sums = table.sum_horizontal()
    np.testing.assert_allclose(sums.exp() if is_log else sums, fitted.predict(rows), rtol=1e-6)


@pytest.mark.parametrize(
    ("value", "problem"),
    [(0, "holds 0"), (-1, "holds -1"), (None, "is missing"), (np.nan, "is missing")],
)
def test_invalid_exposure_names_column_and_row(value, problem, policies):
    fitted, frame = fit_claims("baseline", policies), replace_cell(policies, "years", 4, value)
    for call in (
        lambda: fit_claims("baseline", frame),
        lambda: kd.Study(frame, "claims", exposure="years"),
        lambda: fitted.predict(frame),
    ):
        with pytest.raises(DataError, match=f"'years' {problem} at row 4"):
            call()
    with pytest.raises(DataError, match=f"'years' {problem}"):
        fitted.predict_row(frame.row(4, named=True))


def test_prediction_requires_exposure_column(policies):
    fitted = fit_claims("baseline", policies)
    for frame in (policies, policies.head(1)):
        with pytest.raises(DataError, match="no exposure column 'years'"):
            fitted.predict(frame.drop("years"))


def test_negative_count_is_rejected(policies):
    with pytest.raises(DataError, match=r"'claims' holds -1\.0 at row 9"):
        fit_claims("baseline", replace_cell(policies, "claims", 9, -1))


def test_row_of_weight_zero_needs_no_exposure(policies):
    frame = replace_cell(policies, "years", 0, None).with_columns(used=pl.int_range(pl.len()) > 0)
    expected = fit_claims("baseline", policies[1:]).predict(policies)
    assert fit_claims("baseline", frame, weight="used").predict(policies).equals(expected)


@pytest.mark.parametrize("options", [{"task": "classification"}, {"weight": "years"}])
def test_conflicting_role_is_rejected(options, policies):
    with pytest.raises(SettingError, match="`exposure`"):
        fit_claims("baseline", policies, **options)


def test_study_scores_equal_deviance_of_counts(policies, tmp_path):
    study = kd.Study(policies, "claims", exposure="years", cv=2, folder=tmp_path)
    board, train = study.compare(["linear"]), study.train
    deviances = [
        mean_poisson_deviance(
            train[fold.held_out]["claims"],
            fit_claims("linear", train[fold.train]).predict(train[fold.held_out]),
        )
        for fold in study.folds
    ]
    assert board.table.filter(model="linear")["mean"].item() == pytest.approx(np.mean(deviances))

    study.finalize("linear")
    final, test = (
        kd.Study.open(tmp_path, policies).final,
        policies.join(train, on="risk", how="anti"),
    )
    score = final.scores.row(0, named=True)
    for key, fitted in (("value", final.fitted), ("baseline", fit_claims("baseline", train))):
        expected = mean_poisson_deviance(test["claims"], fitted.predict(test))
        assert score[key] == pytest.approx(expected)
    assert final.importance()["column"][0] == "risk"
    with pytest.raises(kd.errors.StudyError, match="exposure='years'"):
        kd.Study(policies, "claims", cv=2, folder=tmp_path)


def test_cli_predictions_scale_with_exposure(policies, tmp_path):
    def run_command(*arguments):
        command = [sys.executable, "-m", "kodachi", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout

    policies.write_csv(tmp_path / "policies.csv")
    options = "--target claims --exposure years --model baseline --cv none --finalize --out run"
    run_command("compare", "policies.csv", *options.split())
    predicted = pl.read_csv(io.BytesIO(run_command("predict", "run", "policies.csv")))
    train = kd.Study(policies, "claims", exposure="years", cv=None).train
    rate = train["claims"].sum() / train["years"].sum()
    np.testing.assert_allclose(predicted["prediction"], rate * policies["years"])
