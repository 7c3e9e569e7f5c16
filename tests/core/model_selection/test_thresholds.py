import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

import kodachi as kd
from benchmarks import coverage
from kodachi.errors import SettingError, StudyError
from kodachi.model_selection.thresholds import ThresholdCurve
from kodachi.protocols import Outcomes
from support.study_models import Ridge, make_table


def build_curve(truth, scores, weights=None, groups=None):
    probabilities = np.column_stack([1 - np.asarray(scores), scores])
    return ThresholdCurve.from_outcomes(
        Outcomes(np.asarray(truth, np.int32), probabilities, weights, 2, 1), groups
    )


def make_random_curve(count, seed=0, **kwargs):
    scores = np.random.default_rng(seed).random(count + 100)
    return build_curve(np.arange(count + 100) < count, scores, **kwargs), scores[:count]


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 10)), max_size=30))
def test_threshold_rules_match_exhaustive_search(rows):
    truth, tenths = np.array([(1, 10), (0, 5), *rows], int).T
    scores = tenths / 10
    all_predictions = [scores >= threshold for threshold in np.arange(-0.05, 1.1, 0.1)]

    def count_outcomes(is_positive):
        tp = np.sum(is_positive & (truth == 1))
        return tp, is_positive.sum() - tp, truth.sum() - tp

    def apply_rule(rule):
        return count_outcomes(scores >= rule.select_threshold(build_curve(truth, scores)).value)

    def compute_f2(tp, fp, fn):
        return 5 * tp / (5 * tp + 4 * fn + fp)

    all_counts = [count_outcomes(is_positive) for is_positive in all_predictions]
    assert compute_f2(*apply_rule(kd.BestFBeta(2))) == pytest.approx(
        max(compute_f2(*c) for c in all_counts)
    )
    _, fp, fn = apply_rule(kd.LowestCost(miss=2, false_alarm=7))
    assert 7 * fp + 2 * fn == min(7 * a + 2 * m for _, a, m in all_counts)
    tp, fp, fn = apply_rule(kd.RecallAtLeast(0.75, confidence=None))
    assert tp >= 3 * fn
    assert fp == min(a for h, a, m in all_counts if h >= 3 * m)
    if feasible_counts := [h for h, a, _ in all_counts if h and h >= a]:
        assert apply_rule(kd.PrecisionAtLeast(0.5))[0] == max(feasible_counts)


def test_thresholds_match_sklearn_precision_recall_curve():
    board = kd.Study(make_table(), "y", cv=3).compare([Ridge()])
    rows, actual = board.out_of_fold(), board.thresholds()
    precision, recall, _ = metrics.precision_recall_curve(
        rows["truth"] == "q", rows["probability_q"]
    )
    assert actual["precision"].to_numpy() == pytest.approx(precision[-2::-1])
    assert actual["recall"].to_numpy() == pytest.approx(recall[-2::-1])
    given = board.threshold(0.3)
    fp = rows.filter(pl.col("probability_q") >= 0.3, truth="p").height
    assert (given.value, given.false_alarms) == (0.3, fp)


def test_recall_rule_requires_minimum_positive_count():
    with pytest.raises(StudyError, match=r"requires 29 independent positives.*there are 28"):
        kd.RecallAtLeast(0.9).select_threshold(make_random_curve(28)[0])
    assert kd.RecallAtLeast(0.9).select_threshold(make_random_curve(29)[0]).recall == 1


@pytest.mark.parametrize("count", [30, 46, 100, 1000])
def test_recall_rule_allows_binomial_maximum_of_false_negatives(count):
    threshold = kd.RecallAtLeast(0.9).select_threshold(make_random_curve(count)[0])
    fn = round(count * (1 - threshold.recall))
    assert stats.binom.cdf(fn, count, 0.1) <= 0.05 < stats.binom.cdf(fn + 1, count, 0.1)


def test_recall_rule_failure_rate_matches_confidence():
    def compute_failure_rate(rule):
        # Scores are uniform, so the true recall is one minus the threshold.
        return np.mean(
            [
                rule.select_threshold(make_random_curve(30, seed)[0]).value > 0.1
                for seed in range(400)
            ]
        )

    assert 0.52 < compute_failure_rate(kd.RecallAtLeast(0.9, confidence=None)) < 0.72
    assert compute_failure_rate(kd.RecallAtLeast(0.9)) < 0.07


def test_recall_rule_holds_after_refit():
    """A smoke test; `benchmarks.coverage` measures the full table."""
    with_margin, without_margin = coverage.measure_recall_guarantee("logistic", 32, 100, trials=40)
    assert with_margin >= 0.85 > 0.7 >= without_margin


def test_price_counts_additional_false_positives():
    with_margin, without_margin = (
        kd.RecallAtLeast(0.9, c).select_threshold(make_random_curve(30)[0]) for c in (0.95, None)
    )
    assert with_margin.price == with_margin.false_alarms - without_margin.false_alarms > 0
    assert "confidence margin" in str(with_margin)


def test_groups_and_weights_reduce_effective_positive_count():
    for kwargs in ({"groups": np.arange(200) // 10}, {"weights": 1.2 ** -np.arange(200.0)}):
        with pytest.raises(StudyError, match=r"there are 1[01]"):
            kd.RecallAtLeast(0.9).select_threshold(make_random_curve(100, **kwargs)[0])


def test_repeated_folds_count_each_positive_once():
    board = kd.Study(make_table(60), "y", cv="repeated").compare([Ridge()])
    assert board.out_of_fold().height == 3 * 48
    with pytest.raises(StudyError, match="there are 24"):
        board.threshold(kd.RecallAtLeast(0.9))


def test_threshold_rejects_infeasible_requests():
    with pytest.raises(StudyError, match=r"highest is 0\.5"):
        kd.PrecisionAtLeast(0.9).select_threshold(build_curve([0, 1], [0.9, 0.1]))
    with pytest.raises(StudyError, match="recall of 1"):
        kd.RecallAtLeast(1.0).select_threshold(make_random_curve(100)[0])
    with pytest.raises(SettingError, match="two classes"):
        kd.Study(make_table(classes=3), "y").finalize(Ridge(), threshold=kd.BestFBeta())
    with pytest.raises(SettingError, match="from 0 to 1"):
        kd.Study(make_table(), "y").finalize(Ridge(), threshold=90)


@pytest.mark.parametrize("positive", ["p", "q"])
def test_finalize_applies_threshold_to_model_and_scores(positive, tmp_path):
    frame = make_table(600).with_columns(row=pl.int_range(pl.len()))
    study = kd.Study(frame, "y", positive=positive, ignore="row", cv=3)
    final = study.finalize("logistic", threshold=kd.RecallAtLeast(0.95))
    final.fitted.save(tmp_path / "model.kodachi")
    loaded = kd.load(tmp_path / "model.kodachi")
    assert loaded.threshold == final.threshold.value < 0.3
    test = frame.join(study.train, on="row", how="anti")
    precision = metrics.precision_score(test["y"], loaded.predict(test), pos_label=positive)
    assert final.scores.filter(metric="precision")["value"].item() == pytest.approx(precision)
