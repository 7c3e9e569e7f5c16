"""`kd.evaluate`: scores, subgroups, drift, and the training summary behind them."""

import datetime as dt
import pickle
from pathlib import Path

import attrs
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn import metrics

import kodachi as kd
from kodachi.data.summary import LazySummary
from kodachi.errors import DataError, LimitError, ModelFileError, SettingError, capture_warnings
from kodachi.model_selection import evaluation

OLD_FILES = Path(__file__).parents[1] / "serialization" / "fixtures" / "0.1"


def make_frame(row_count, seed):
    rng = np.random.default_rng(seed)
    x, years = rng.normal(size=row_count), rng.uniform(0.2, 2, row_count)
    return pl.DataFrame(
        {
            "x": x,
            "sparse": rng.choice([0.0, 0.1, np.nan], row_count, p=[0.7, 0.2, 0.1]),
            "constant": np.ones(row_count),
            "flag": rng.random(row_count) < 0.3,
            "region": rng.choice(["north", "south", "west"], row_count),
            "store": np.char.add("store ", rng.zipf(1.3, row_count).astype(str)),
            "day": pl.Series(rng.integers(19_000, 19_365, row_count)).cast(pl.Date),
            "years": years,
            "claims": rng.poisson(years * np.exp(x / 2)),
            "label": np.where(x + rng.normal(size=row_count) > 0.5, "yes", "no"),
        }
    )


def evaluate_with_warnings(fitted, frame, **options):
    with capture_warnings() as messages:
        return kd.evaluate(fitted, frame, **options), "\n".join(messages)


def find_drifts(fitted, frame):
    with capture_warnings():
        roles = evaluation.resolve_roles(fitted, frame.columns, weight=None, group=None, time=None)
        return evaluation.predict_labeled_batches(fitted, [frame], roles, [], kd.Context()).drifts


@pytest.fixture(scope="module")
def classifier():
    frame = make_frame(500, 0).select("x", "years", "label")
    return kd.fit("logistic", frame, "label", weight="years").with_threshold(0.3)


@pytest.fixture(scope="module")
def baseline():
    return kd.fit("baseline", make_frame(6_000, 0), "label")


def test_evaluate_matches_scikit_learn_with_weights_and_threshold(classifier, tmp_path):
    classifier.save(tmp_path / "model")
    train, frame = make_frame(500, 0), make_frame(200, 1)
    scores = kd.evaluate(kd.load(tmp_path / "model"), frame)
    truth, probabilities = frame["label"] == "yes", classifier.predict_proba(frame)["yes"]
    weights = {"sample_weight": frame["years"]}
    expected = {
        "log_loss": metrics.log_loss(truth, probabilities, **weights),
        "roc_auc": metrics.roc_auc_score(truth, probabilities, **weights),
        "accuracy": metrics.accuracy_score(truth, probabilities >= 0.3, **weights),
        "recall": metrics.recall_score(truth, probabilities >= 0.3, **weights),
        "precision": metrics.precision_score(truth, probabilities >= 0.3, **weights),
    }
    assert dict(scores.select("metric", "value").iter_rows()) == pytest.approx(expected)
    prior = np.full(200, np.average(train["label"] == "yes", weights=train["years"]))
    assert scores["baseline"][0] == pytest.approx(metrics.log_loss(truth, prior, **weights))
    assert scores["value"].is_between(scores["low"], scores["high"], closed="none").all()


def test_evaluate_reproduces_final_scores(tmp_path):
    frame = make_frame(300, 0).select("x", "years", "claims").with_row_index("t")
    study = kd.Study(frame, "claims", exposure="years", time="t", ignore="t", cv=3)
    final = study.finalize("glm", coverage=0.8)
    final.fitted.save(tmp_path / "model")
    scores = kd.evaluate(kd.load(tmp_path / "model"), frame[240:])
    assert_frame_equal(scores, final.scores)
    assert scores["metric"][-2:].to_list() == ["coverage", "mean_width"]


def test_evaluate_resamples_by_detected_time_column():
    days = pl.date_range(dt.date(2024, 1, 1), dt.date(2025, 12, 31), eager=True)
    frame = pl.DataFrame({"day": days, "y": np.random.default_rng(0).normal(size=731).cumsum()})
    with capture_warnings():
        fitted = kd.Study(frame, "y", cv=None).finalize("baseline", metric="mae").fitted
        scores = kd.evaluate(fitted, frame[600:], metric="mae")
    assert scores["method"].to_list() == ["BCa bootstrap by time block"]


def test_evaluate_lazy_batches_match_frame(classifier, monkeypatch):
    frame = make_frame(120, 1).with_columns(
        pl.when(pl.row_index() >= 30).then("label"),
        years=pl.when(pl.row_index() % 7 > 0).then("years").otherwise(0),
    )
    options = {"by": "flag", "metric": "log_loss"}
    expected, expected_warnings = evaluate_with_warnings(classifier, frame, **options)
    monkeypatch.setattr(evaluation, "_BATCH_CELLS", 80)
    scores, warnings = evaluate_with_warnings(classifier, frame.lazy(), **options)
    assert_frame_equal(scores, expected)
    assert warnings == expected_warnings == "Left out 30 of 120 rows that have no 'label'."


def test_evaluate_by_scores_each_subgroup_alone(classifier):
    frame = make_frame(100, 1).with_columns(site=pl.when(pl.row_index() >= 12).then(pl.lit("a")))
    scores = kd.evaluate(classifier, frame, by="site", metric=["log_loss", "accuracy"])
    overall = kd.evaluate(classifier, frame[12:], metric=["log_loss", "accuracy"])
    assert scores.columns == ["site", *overall.columns]
    assert scores["site"].to_list() == ["a", "a", None, None]
    assert_frame_equal(scores[:2].drop("site"), overall)
    assert scores[2:].select("low", "high", "reason").unique().rows() == [
        (None, None, "The subgroup has only 12 rows; an interval requires 20.")
    ]


def test_evaluate_reports_undefined_subgroup_score_once(classifier):
    scores, warnings = evaluate_with_warnings(
        classifier, make_frame(60, 1), by="label", metric="roc_auc"
    )
    assert scores["value"].is_nan().all()
    assert scores["reason"].str.contains("undefined in this subgroup").all()
    assert warnings.count("undefined") == 1


def test_evaluate_counts_new_class_as_misclassified():
    frame = pl.DataFrame({"x": [1.0] * 4, "y": pl.Series([1, 1, 1, 2], dtype=pl.Int8)})
    new_frame = frame.with_columns(y=pl.Series([1, 1, 300, 300]))
    scores, warnings = evaluate_with_warnings(
        kd.fit("baseline", frame, "y"), new_frame, metric="accuracy"
    )
    assert scores["value"].to_list() == [0.5]
    assert "misclassified: 300" in warnings


def test_evaluate_warns_of_absent_weight_column(classifier):
    with pytest.warns(kd.KodachiWarning, match="lacks the model's weight column 'years'"):
        kd.evaluate(classifier, make_frame(30, 1).drop("years"), metric="accuracy")


@pytest.mark.parametrize(
    ("transform", "by", "error", "message"),
    [
        (lambda frame: frame.drop("label"), None, DataError, "label"),
        (lambda frame: frame.lazy(), "regoin", DataError, "'region'"),
        (lambda frame: frame.clear(), None, DataError, "no rows"),
        (lambda frame: frame.with_columns(label=None), None, DataError, "No row has a value"),
        (lambda frame: frame.with_columns(label=7), None, DataError, "classes are 'no', 'yes'"),
        (lambda frame: frame.with_columns(years=-1), None, DataError, "-1 at row 0"),
        (lambda frame: frame.with_columns(low=1), "low", SettingError, "collides"),
        (lambda frame: frame, "x", LimitError, "1,100 subgroups"),
    ],
)
def test_evaluate_rejects_invalid_input(classifier, transform, by, error, message):
    with pytest.raises(error, match=message):
        kd.evaluate(classifier, transform(make_frame(1_100, 1)), by=by)


def test_evaluate_states_what_an_old_file_lacks():
    fitted = kd.load(OLD_FILES / "linear.kodachi")
    frame = pl.read_parquet(OLD_FILES / "rows.parquet")
    with capture_warnings():
        frame = frame.with_columns(fitted.predict(frame) + 2)
    scores, warnings = evaluate_with_warnings(fitted, frame, metric="mae")
    assert scores.select("value", "baseline").row(0) == (pytest.approx(2), None)
    assert "`baseline` is null, drift is not checked" in warnings


@pytest.mark.parametrize("train_size", [12, 150, 20_000])
def test_drift_is_absent_from_fresh_samples(train_size):
    for seed, size in enumerate([1, 5, 30, 300, 30_000] * 2):
        fitted = kd.fit("baseline", make_frame(train_size, seed), "x")
        assert find_drifts(fitted, make_frame(size, 100 + seed)) == []


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (pl.col("x") + 0.7, "'x' is "),
        (pl.col("x") * 2.5, " and "),
        (pl.when(pl.row_index() % 3 > 0).then("x"), "'x' is missing in 33% of rows, against 0%"),
        (pl.col("constant") + 1, "'constant' is 1 in 0% of rows, against 100%"),
        (pl.lit(value=True).alias("flag"), "'flag' is "),
        (pl.col("region").replace("west", "east"), "a rare or new value"),
        (pl.col("day") + dt.timedelta(365), "'day' is "),
        (pl.lit("yes").alias("label"), "'label' is 'yes' in 100% of rows"),
    ],
)
def test_drift_names_only_the_changed_column(baseline, change, expected):
    (drift,) = find_drifts(baseline, make_frame(900, 1).with_columns(change))
    assert drift.column == change.meta.output_name()
    assert expected in str(drift)


def test_drift_ignores_small_shift_and_float32_rounding(baseline):
    frame = make_frame(30_000, 1).with_columns(pl.col("x") + 0.1, pl.col("sparse").cast(pl.Float32))
    assert find_drifts(baseline, frame) == []


def test_drift_counts_each_group_as_one_row():
    def make_panel(seed):
        return make_frame(6, seed).with_row_index("patient")[np.repeat(np.arange(6), 200)]

    assert find_drifts(kd.fit("baseline", make_panel(0), "x"), make_panel(1))
    assert not find_drifts(kd.fit("baseline", make_panel(0), "x", group="patient"), make_panel(1))


def test_evaluate_warns_of_drift(classifier):
    with pytest.warns(kd.KodachiWarning, match="moved far from training: 'x' is"):
        kd.evaluate(classifier, make_frame(200, 1).with_columns(pl.col("x") + 2), metric="accuracy")


@pytest.mark.parametrize("row_count", [3, 40, 5_000])
def test_summary_stores_no_training_value(row_count, tmp_path):
    frame = make_frame(row_count, 0).select("x", "years")
    fitted = kd.fit("baseline", frame, "years")
    pickled = pickle.dumps(fitted)
    fitted.save(tmp_path / "model")
    content = pickled + (tmp_path / "model").read_bytes()
    assert not any(value.tobytes() in content for value in frame.to_numpy().ravel())


@pytest.mark.parametrize(
    ("field", "transform"),
    [
        ("keys", lambda keys: keys[1:]),
        ("keys", lambda keys: keys[:, ::-1]),
        ("keys", lambda keys: keys + 1e6),
        ("counts", np.zeros_like),
        ("effective_rows", lambda _: 0.0),
    ],
)
def test_load_rejects_invalid_summary(baseline, field, transform, tmp_path):
    summary = baseline.training_summary.value
    invalid = attrs.evolve(summary, **{field: transform(getattr(summary, field))})
    attrs.evolve(baseline, training_summary=LazySummary(invalid)).save(tmp_path / "model")
    with pytest.raises(ModelFileError, match="summary"):
        kd.load(tmp_path / "model")


def test_evaluate_treats_missing_detected_key_as_own_group():
    rng = np.random.default_rng(0)
    keys, is_null = np.repeat(np.arange(60), 5), np.arange(300) % 50 == 0
    frame = pl.DataFrame({"x": rng.normal(size=300), "y": rng.normal(size=60)[keys]})
    incomplete = frame.with_columns(patient_id=pl.Series(keys).set(pl.Series(is_null), None))
    complete = frame.with_columns(patient_id=np.where(is_null, -1 - np.arange(300), keys))
    fitted = kd.fit("baseline", complete, "y", group="patient_id")
    assert_frame_equal(kd.evaluate(fitted, incomplete), kd.evaluate(fitted, complete))
    with capture_warnings():
        study = kd.Study(incomplete, "y", cv=None)
        assert "each 'patient_id' on one side" in study.procedure
        scores = kd.evaluate(study.finalize("baseline").fitted, incomplete, metric="mae")
    assert scores["low"][0] < scores["value"][0] < scores["high"][0]


def test_evaluate_treats_missing_time_as_earliest():
    complete = pl.DataFrame({"day": range(200), "y": np.random.default_rng(0).normal(size=200)})
    incomplete = complete.with_columns(day=pl.Series([None, *range(1, 200)]))
    fitted = kd.fit("baseline", complete, "y", time="day")
    assert_frame_equal(kd.evaluate(fitted, incomplete), kd.evaluate(fitted, complete))
