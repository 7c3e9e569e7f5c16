"""Structure that would inflate a score is detected, and nothing else is."""

import datetime as dt
import json

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import KodachiWarning, SettingError, StudyError
from kodachi.model_selection.records import Structure
from support.study_models import Ridge, drain_fit_log, make_table

pytestmark = pytest.mark.filterwarnings("ignore::kodachi.errors.KodachiWarning")

ROW_INDEX = pl.int_range(pl.len())
NO_STRUCTURE = Structure()


def detect(frame, target="y", **params):
    return kd.Study(frame, target, cv=None, **params)._manifest.structure


def shuffle(frame):
    return frame.sample(fraction=1, shuffle=True, seed=0)


def make_noise(n_rows, n_columns=5, seed=0):
    rng = np.random.default_rng(seed)
    features = {f"x{index}": rng.standard_normal(n_rows) for index in range(n_columns)}
    return pl.DataFrame(features | {"y": rng.integers(0, 2, n_rows)})


def make_copies():
    return shuffle(pl.concat([make_noise(300)] * 3))


def make_visits():
    rng = np.random.default_rng(1)
    patients = np.repeat(np.arange(60), 10)
    return make_noise(600).with_columns(patient_id=patients, y=rng.integers(0, 2, 60)[patients])


def make_series(n_rows=500, seed=0):
    days = (ROW_INDEX + 18_000).cast(pl.Date)
    walk = np.random.default_rng(seed + 100).standard_normal(n_rows).cumsum()
    return make_noise(n_rows, 2, seed).with_columns(day=days, y=walk)


def make_sorted_ids():
    return make_noise(300).sort("y").with_columns(id=ROW_INDEX)


@pytest.mark.parametrize("make_frame", [make_copies, make_visits, make_sorted_ids])
def test_noise_scores_like_baseline_unless_detection_is_off(make_frame):
    def compute_accuracy(**params):
        study = kd.Study(make_frame(), "y", cv=None, test=0.3, **params)
        return study.finalize("tree(min_samples_leaf=1)", metric="accuracy").scores["value"][0]

    assert compute_accuracy() < 0.7
    assert compute_accuracy(detect=False) > 0.8


@pytest.mark.parametrize(
    ("make_frame", "note", "clause"),
    [
        (make_copies, "600 of 900 rows are copies", "with the copies of a row on one side"),
        (make_visits, "same 'patient_id'", "with each 'patient_id' on one side"),
        (make_series, "time series in 'day'", "the latest by 'day'"),
        (make_sorted_ids, "'id' identifies the rows", "without 'id'"),
    ],
)
def test_decision_is_reported_once_and_resumed(make_frame, note, clause, tmp_path):
    frame = make_frame()
    with pytest.warns(KodachiWarning, match=note):
        study = kd.Study(frame, "y", cv=3, folder=tmp_path)
    assert len(study.notes) == 1
    assert study.procedure.endswith(f"{clause}.")
    assert (study.train.columns, study.findings) == (frame.columns, ())
    for resumed in (kd.Study(frame, "y", cv=3, folder=tmp_path), kd.Study.open(tmp_path, frame)):
        assert resumed._training.rows.equals(study._training.rows)
        assert resumed._training.roles == study._training.roles
    with pytest.raises(StudyError, match="holds a run with detect="):
        kd.Study(frame, "y", cv=3, folder=tmp_path, detect=False)


@pytest.mark.parametrize(
    "bookkeeping",
    [
        [ROW_INDEX.alias("row")],
        [(ROW_INDEX % 3).alias("batch")],
        [pl.format("file {}", ROW_INDEX % 40).alias("source")],
        [(ROW_INDEX + 18_000).cast(pl.Date).alias("exported")],
        [ROW_INDEX.sqrt().alias("load_seconds")],
        [ROW_INDEX.alias("row"), (ROW_INDEX % 3).alias("batch")],
    ],
)
def test_copies_with_bookkeeping_columns_stay_together(bookkeeping):
    study = kd.Study(make_copies().with_columns(bookkeeping), "y", cv=3)
    assert study.train["x0"].value_counts()["count"].unique().to_list() == [3]
    for train, held_out in study.folds:
        assert not set(study.train["x0"][train]) & set(study.train["x0"][held_out])


@pytest.mark.parametrize("noise", [1e-12, 1e-7, 1e-5])
def test_copies_with_float_noise_stay_together(noise):
    frame, rng = make_copies().with_columns(original="x0"), np.random.default_rng(2)
    noisy = frame.with_columns(pl.col(f"x{i}") + rng.normal(0, noise, 900) for i in range(5))
    counts = kd.Study(noisy, "y", ignore="original").train["original"].value_counts()["count"]
    assert (counts == 3).mean() > 0.97


@pytest.mark.parametrize(
    "frame",
    [
        pl.concat([make_noise(1000), make_noise(1000).head(50)]),
        pl.concat([make_noise(500), *[make_noise(500).filter(y=1).head(20)] * 15]),
        make_copies().with_columns((pl.exclude("y") * 1000).cast(pl.Int64)),
        make_copies().select("y", text=pl.format("a message about the number {}", "x0")),
        make_copies().select("x0", "y"),
    ],
    ids=["few", "oversampled", "integers", "documents", "one_column"],
)
def test_copies_are_detected(frame):
    assert detect(frame) == Structure(has_copies=True)


def test_coincidental_repeats_are_not_copies():
    rng = np.random.default_rng(0)
    for n_rows, n_columns, n_levels in [(900, 3, 3), (900, 6, 4), (5000, 12, 2), (300, 2, 15)]:
        codes = rng.integers(0, n_levels, (n_rows, n_columns))
        frame = pl.DataFrame(codes).with_columns(y=codes.sum(axis=1) / 2)
        assert detect(frame, task="regression") == NO_STRUCTURE
        one_hot = frame.to_dummies(frame.columns[:-1])
        assert detect(one_hot, task="regression") == NO_STRUCTURE


def test_dependent_columns_are_not_copies():
    rng = np.random.default_rng(0)
    for x in (rng.integers(0, 40, 500), 40 * rng.random(500)):
        assert detect(pl.DataFrame({"x": x, "x2": x**2, "y": x + rng.random(500)})) == NO_STRUCTURE


def test_inferred_groups_reach_each_fit():
    study = kd.Study(make_copies(), "y", cv=2)
    drain_fit_log()
    study.finalize(Ridge())
    study.compare([Ridge()])
    datasets = [data for _, data in drain_fit_log()]
    assert len(datasets) == 3
    for data in datasets:
        assert data.features.n_columns == 5
        assert set(np.bincount(data.groups)) == {3}


def test_copies_merge_explicit_groups():
    frame = make_copies().with_columns(site=ROW_INDEX)
    study = kd.Study(frame, "y", group="site")
    assert study.train["x0"].value_counts()["count"].unique().to_list() == [3]
    assert study._training.build_dataset().features.n_columns == 5


@pytest.mark.parametrize(
    "key",
    [
        pl.col("patient_id").alias("who"),
        (pl.col("patient_id") * 7919 % 10_007).cast(pl.Float64).alias("who"),
        pl.format("P{}", "patient_id").cast(pl.Categorical).alias("who"),
        pl.when(ROW_INDEX % 50 > 0).then(pl.format("P{}", "patient_id")).alias("who"),
    ],
)
def test_key_is_detected_under_any_name(key):
    frame = shuffle(make_visits().with_columns(key).drop("patient_id"))
    assert detect(frame) == Structure(key="who", excluded=("who",))


def test_key_is_detected_with_noisy_regression_target():
    frame, rng = make_visits(), np.random.default_rng(3)
    effects, heights = rng.standard_normal((2, 60))[:, frame["patient_id"]]
    frame = frame.with_columns(y=0.4 * frame["x0"] + pl.Series(effects))
    assert detect(frame).key == "patient_id"
    unnamed = frame.rename({"patient_id": "who"})
    assert detect(unnamed).key == "who"
    unbalanced = shuffle(unnamed.with_columns(height=heights)).head(400)
    assert detect(unbalanced).key == "who"
    assert detect(unbalanced.drop("height")) == NO_STRUCTURE  # like a category with an effect


def test_key_is_detected_in_file_sorted_by_class():
    frame = make_noise(600).with_columns(who=ROW_INDEX // 10, y=ROW_INDEX >= 300)
    assert detect(frame).key == "who"


def test_constant_attributes_of_a_key_are_not_leaks():
    frame = make_visits().with_columns(pl.col("x0").first().over("patient_id"))
    assert kd.Study(frame, "y").findings == ()


def test_measurement_is_not_a_key():
    frame = make_noise(600).with_columns(age=ROW_INDEX % 60 + 20)
    assert detect(frame.with_columns(y=pl.col("age") > 50)) == NO_STRUCTURE
    assert detect(frame.with_columns(y=pl.col("age").sqrt())) == NO_STRUCTURE


@pytest.mark.parametrize(
    "frame",
    [
        make_series(),
        shuffle(make_series()),
        shuffle(make_series().with_columns(pl.col("day").cast(pl.Datetime("ms", "Asia/Tokyo")))),
        shuffle(make_series(2000).sample(500, seed=0)),
        make_series().with_columns(y=pl.col("y") > pl.col("y").median()),
        make_series().with_columns(y=ROW_INDEX / 100 + pl.col("x0")),
        make_series().with_columns(day=ROW_INDEX),
        shuffle(
            pl.concat(
                make_series(100, seed).with_columns(pl.col("y") + 100 * seed, store_id=seed)
                for seed in range(25)
            )
        ),
        shuffle(
            pl.concat(
                make_series(60, seed).with_columns(shop=seed // 5, item=seed % 5)
                for seed in range(30)
            )
        ),
    ],
    ids=[
        "sorted",
        "shuffled",
        "datetime",
        "irregular",
        "classes",
        "trend",
        "integer",
        "panel",
        "two_keys",
    ],
)
def test_series_holds_out_latest_rows(frame):
    study = kd.Study(frame, "y", cv=3)
    assert study._manifest.structure == Structure(time=("day",))
    assert study.train.height == (frame["day"] <= study.train["day"].max()).sum() < frame.height
    for train, held_out in study.folds:
        assert study.train["day"][train].max() < study.train["day"][held_out].min()


def test_series_with_one_training_class_is_an_error():
    with pytest.raises(StudyError, match="only the latest rows"):
        detect(make_series().with_columns(y=ROW_INDEX >= 450))


def test_rows_without_date_are_training_rows():
    frame = make_series().with_columns(day=pl.when(ROW_INDEX % 50 > 0).then("day"))
    assert kd.Study(frame, "y").train["day"].null_count() == 10


def test_date_is_not_a_series_without_autocorrelation():
    assert detect(make_series().with_columns(y="x0")) == NO_STRUCTURE
    days = np.random.default_rng(5).integers(0, 15_000, 500)
    attribute = make_series().with_columns(
        day=pl.Series(days).cast(pl.Date), y=pl.col("x0") + days / 3000
    )
    assert detect(attribute) == NO_STRUCTURE


def test_explicit_shuffled_folds_keep_a_time_ordered_test_set():
    study = kd.Study(make_series(), "y", cv="repeated(n_repeats=2)")
    assert study.train["day"].max() == dt.date(1970, 1, 1) + dt.timedelta(18_399)
    assert len(study.folds) == 20


def test_time_ordered_folds_bootstrap_by_block():
    final = kd.Study(make_series().drop("day"), "y", cv="time_ordered").finalize("baseline")
    assert final.scores["method"][0] == "BCa bootstrap by time block"


@pytest.mark.parametrize(
    ("column", "is_identifier"),
    [
        (ROW_INDEX.alias("n"), True),
        (ROW_INDEX.cast(pl.Float64).alias("n"), True),
        ((ROW_INDEX * 7919).alias("customerId"), True),
        (pl.format("A-{}", ROW_INDEX).alias("n"), True),
        ((ROW_INDEX * 7919).alias("paid"), False),
        (pl.format("a remark about row number {}", ROW_INDEX).alias("n"), False),
    ],
)
def test_row_identifier_is_not_a_feature(column, is_identifier):
    frame = shuffle(make_noise(300).sort("y").with_columns(column))
    assert detect(frame).excluded == (frame.columns[-1],) * is_identifier


def test_only_feature_is_not_excluded():
    assert detect(make_sorted_ids().select("id", "y")) == NO_STRUCTURE


def test_identifiers_are_inferred_from_training_rows_only():
    frame = make_sorted_ids()
    is_train = pl.col("id").is_in(kd.Study(frame, "y").train["id"].to_list())
    assert detect(frame.with_columns(id=pl.when(is_train).then("id").otherwise(0))).excluded == (
        "id",
    )


@pytest.mark.parametrize("make_frame", [make_copies, make_visits, make_series])
def test_fits_are_independent_of_test_rows(make_frame):
    frame = make_frame().with_columns(row=ROW_INDEX)
    params = {"ignore": "row", "cv": 3, "test": "holdout(stratify=False)"}
    study = kd.Study(frame, "y", **params)
    is_train = pl.col("row").is_in(study.train["row"].to_list())
    changed = frame.with_columns(
        pl.when(is_train).then(name).otherwise(1 - pl.col(name)) for name in ("x0", "y")
    )
    other = kd.Study(changed, "y", **params)
    assert other.train.equals(study.train)
    assert (
        other.compare([Ridge()])
        .out_of_fold(Ridge())
        .equals(study.compare([Ridge()]).out_of_fold(Ridge()))
    )


def test_detect_selects_detectors():
    frame = make_copies().with_columns(id=ROW_INDEX)
    assert detect(frame, detect="copies") == Structure(has_copies=True)
    assert detect(frame, detect=["identifier", "time"]) == Structure(excluded=("id",))
    with pytest.raises(SettingError, match="`detect` takes any of 'copies'"):
        detect(frame, detect="dates")


@pytest.mark.parametrize("n_rows", [20, 40, 100, 1000])
def test_independent_rows_have_no_structure(n_rows):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        frame = make_table(n_rows, seed % 3 and seed % 3 + 1, seed=seed).with_columns(
            day=(ROW_INDEX + 18_000).cast(pl.Date),
            shop_id=rng.integers(0, 15, n_rows),
            age=rng.integers(18, 90, n_rows),
        )
        assert detect(frame) == NO_STRUCTURE


def test_public_data_sets_have_expected_structure(data_directory, real_data):
    actual = {
        table["name"]: detect(real_data(table["name"]), table["target"])
        for table in json.loads((data_directory / "datasets.json").read_text())
    }
    assert {name: each for name, each in actual.items() if each != NO_STRUCTURE} == {
        "beijing_pm25": Structure(time=("year", "month", "day", "hour")),
        "bike_sharing": Structure(time=("date",)),
        "physiochemical_protein": Structure(has_copies=True),
    }
    salaries = real_data("employee_salaries").rename({"date_first_hired": "date"})
    assert detect(salaries, "current_annual_salary") == NO_STRUCTURE


@pytest.mark.parametrize("shop_count", [1, 3])
@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
@pytest.mark.parametrize("time_format", ["%F", "%F 09:30", "%FT09:30:00Z", "%F 09:30:00+02:00"])
def test_iso_text_dates_split_as_parsed_dates(time_format, dtype, shop_count):
    rng = np.random.default_rng(0)
    days = np.tile(np.arange(150), shop_count)
    frame = pl.DataFrame(
        {
            "date": pl.Series(19_000 + days).cast(pl.Date),
            "shop": np.repeat(np.arange(shop_count), 150),
            "x": rng.normal(size=len(days)),
            "y": rng.normal(size=150).cumsum()[days] + rng.normal(0, 0.1, len(days)),
        }
    )
    text_frame = frame.with_columns(pl.col("date").dt.strftime(time_format).cast(dtype))
    study = kd.Study(text_frame, "y", cv=None)
    assert study.procedure.endswith("the latest by 'date', without 'date'.")
    assert study.train["y"].equals(kd.Study(frame, "y", cv=None).train["y"])
    fitted = study.finalize("baseline", metric="mae").fitted
    scores = [kd.evaluate(fitted, each, metric="mae") for each in (text_frame, frame)]
    assert scores[0].equals(scores[1])


@pytest.mark.parametrize("text", ["2020-13-45", "2020-01-01 10:00 at the office"])
def test_text_that_resembles_dates_changes_no_split(text):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"note": [text] * 50, "x": rng.random(50), "y": rng.random(50)})
    assert kd.Study(frame, "y", cv=None).notes == ()
