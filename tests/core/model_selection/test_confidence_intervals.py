import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import kodachi as kd
from benchmarks import coverage
from kodachi.model_selection.confidence_intervals import (
    compute_confidence_interval,
    compute_wilson_interval,
)
from kodachi.protocols import Outcomes, Rows


def compute_interval(name, outcomes, **layout):
    metric = kd.registry().metrics.make(name)
    rows = Rows(len(outcomes.truth), **layout)
    return compute_confidence_interval(metric, outcomes, metric.score(outcomes), rows, kd.Context())


def make_outcomes(n_positives, rows=200):
    truth = (np.arange(rows) < n_positives).astype(np.int32)
    probabilities = stats.norm.cdf(np.random.default_rng(0).standard_normal(rows) + truth)
    return Outcomes(truth, np.column_stack([1 - probabilities, probabilities]), None, 2, 1)


@given(st.integers(1, 5000), st.floats(0, 1))
def test_wilson_interval_matches_scipy(trials, proportion):
    n_successes = round(proportion * trials)
    expected = stats.binomtest(n_successes, trials).proportion_ci(method="wilson")
    assert compute_wilson_interval(n_successes / trials, trials) == pytest.approx(
        tuple(expected), abs=1e-12
    )


def test_bca_interval_is_close_to_scipy():
    errors = np.random.default_rng(0).standard_normal(500)
    expected = stats.bootstrap([errors**2], np.mean, rng=0).confidence_interval
    actual = compute_interval("mse", Outcomes(errors, np.zeros(500)))
    assert actual.method == "BCa bootstrap by row"
    assert actual.low == pytest.approx(expected.low, abs=0.025)
    assert expected.high < actual.high < expected.high + 0.075  # extended for a heavy tail


@pytest.mark.parametrize(("layout", "unit_name"), [("groups", "group"), ("time", "time block")])
def test_bootstrap_resamples_whole_clusters(layout, unit_name):
    truth = np.repeat(np.random.default_rng(0).integers(0, 2, 40, np.int32), 50)
    outcomes = Outcomes(truth, np.ones(2000, np.int32), None, 2, 1)
    by_row = compute_interval("accuracy", outcomes)
    by_cluster = compute_interval("accuracy", outcomes, **{layout: np.arange(2000) // 50})
    assert (by_row.method, by_cluster.method) == ("Wilson", f"BCa bootstrap by {unit_name}")
    assert by_cluster.high - by_cluster.low > 5 * (by_row.high - by_row.low)


def test_interval_is_null_with_reason_for_small_sample():
    few_positives = make_outcomes(3)
    labels = Outcomes(few_positives.truth, few_positives.truth, None, 2, 1)
    separated = Outcomes(make_outcomes(50).truth, np.eye(2)[make_outcomes(50).truth], None, 2, 1)
    for interval, reason in [
        (compute_interval("roc_auc", few_positives), "majority class, not 3"),
        (compute_interval("recall", labels), "only 3 rows"),
        (
            compute_interval("roc_auc", make_outcomes(50), groups=np.arange(200) % 3),
            "8 groups, not 3",
        ),
        (compute_interval("roc_auc", separated), "same score"),
    ]:
        assert (interval.low, interval.high, interval.method) == (None, None, None)
        assert reason in interval.reason


@pytest.mark.parametrize(
    ("scenario", "metric", "trials"),
    [("60 rows, balanced", "accuracy", 1000), ("200 rows in 40 groups", "mae", 60)],
)
def test_interval_coverage_is_near_nominal(scenario, metric, trials):
    """A smoke test; `benchmarks.coverage` measures the full table."""
    coverage_rate, n_intervals = coverage.measure_interval_coverage(
        coverage.SCENARIOS[scenario], metric, trials
    )
    assert n_intervals == trials
    assert abs(coverage_rate - 0.95) < 3 * np.sqrt(0.95 * 0.05 / trials)


def test_rmse_interval_covers_log_normal_errors():
    rng, mean, true_rmse = np.random.default_rng(0), np.exp(0.5), np.sqrt((np.e - 1) * np.e)
    intervals = [
        compute_interval("rmse", Outcomes(rng.lognormal(size=200), np.full(200, mean)))
        for _ in range(200)
    ]
    assert np.mean([each.low <= true_rmse <= each.high for each in intervals]) >= 0.88
