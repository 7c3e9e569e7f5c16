"""Compares with the R `glm` and statsmodels results published for UCLA's example and ISLR."""

import polars as pl
import pytest

import kodachi as kd
from kodachi_logistic import Logistic


def assert_matches_digits(actual, expected):
    """Assert that each value equals its decimal in `expected`, to the last printed digit."""
    for value, text in zip(actual, expected.split(), strict=True):
        assert value == pytest.approx(float(text), abs=0.51 * 10.0 ** -len(text.partition(".")[2]))


def fit_unregularized(frame, target):
    predictor = kd.fit(Logistic(l2=0), frame, target).predictor
    return predictor, predictor.coefficients.drop_nulls("std_error")


def test_logistic_matches_published_ucla_admissions_fit(real_data):
    frame = real_data("ucla_admissions").select("admit", "gre", "gpa", pl.col("rank").cast(str))
    predictor, table = fit_unregularized(frame, "admit")
    assert table["term"].to_list() == ["intercept", "gre", "gpa", "rank=2", "rank=3", "rank=4"]
    assert_matches_digits(
        table["estimate"], "-3.989979 0.002264 0.804038 -0.675443 -1.340204 -1.551464"
    )
    assert_matches_digits(
        table["std_error"], "1.139951 0.001094 0.331819 0.316490 0.345306 0.417832"
    )
    assert_matches_digits(table["z"], "-3.500 2.070 2.423 -2.134 -3.881 -3.713")
    statistics = predictor.null_deviance, predictor.deviance, predictor.aic
    assert_matches_digits(statistics, "499.98 458.517492 470.52")


@pytest.mark.parametrize(
    ("columns", "estimates", "std_errors"),
    [
        (["balance"], "-10.651331 0.005499", "0.361169 0.000220"),
        (["student"], "-3.504128 0.404887", "0.070713 0.115019"),
        (
            ["balance", "income", "student"],
            "-10.869045 0.005737 0.000003033 -0.646776",
            "0.492273 0.0002319 0.000008203 0.236257",
        ),
    ],
)
def test_logistic_matches_published_default_fit(real_data, columns, estimates, std_errors):
    predictor, table = fit_unregularized(
        real_data("default").select("default", *columns), "default"
    )
    assert_matches_digits(table["estimate"], estimates)
    assert_matches_digits(table["std_error"], std_errors)
    if len(columns) == 3:
        statistics = predictor.null_deviance, predictor.deviance, predictor.aic
        assert_matches_digits(statistics, "2920.6 1571.544828 1579.5")


def test_logistic_matches_published_smarket_fit(real_data):
    frame = real_data("smarket")
    _, table = fit_unregularized(frame.select("^Lag.$", "Volume", "Direction"), "Direction")
    assert_matches_digits(table["estimate"], "-0.1260 -0.0731 -0.0423 0.0111 0.0094 0.0103 0.1354")
    assert_matches_digits(table["std_error"], "0.241 0.050 0.050 0.050 0.050 0.050 0.158")

    train, test = frame.filter(pl.col("Year") < 2005), frame.filter(pl.col("Year") == 2005)
    fitted = kd.fit(Logistic(l2=0), train.select("Lag1", "Lag2", "Direction"), "Direction")
    counts = (
        test.group_by("Direction", predicted=fitted.predict(test))
        .len()
        .sort("predicted", "Direction")
    )
    assert counts["len"].to_list() == [35, 35, 76, 106]
