"""Raw values are read as in `predict`: spellings, hostile text, timestamps and exact thresholds."""

import datetime as dt
import unicodedata

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.data import Target
from kodachi_preprocess.feature_selection import ColumnSelector
from kodachi_preprocess.pipeline import PipelineFit
from support.export_engines import run_sql

HOSTILE = 'it\'s "x"; --'


def fit_lookup(values, model="tree"):
    """Return a model that predicts another number for each value, and for a missing one."""
    frame = pl.DataFrame({"x": [*values, None] * 3})
    frame = frame.with_columns(y=np.tile(np.arange(len(values) + 1) + 0.5, 3))
    return kd.fit(model, frame, "y")


@pytest.mark.parametrize(
    ("categories", "variants", "unseen"),
    [
        (["New York", "Rome"], ["ROME ", "\tnew \xa0 YORK\n"], ["NewYork", "Ro me", "", " "]),
        (
            ["Zürich", "Straße", "Москва", "ΟΔΟΣ", "서울"],
            ["ZÜRICH", "STRASSE", "МОСКВА", "οδος"]  # noqa: RUF001
            + [unicodedata.normalize("NFD", text) for text in ("ZÜRICH", "zürich", "서울")],
            ["Zurich"],
        ),
        (["Strasse", "b"], ["STRAßE"], ["strase"]),
        (
            ["0", "10", "007", "-1.50", "0.5", "1.2.0"],
            ["0.0", "+10.", " 010.00", "7", "-01.5", "00.50"],
            ["1", "-0", "100", ".5", "1.5", "1.2.", "+-1.5", "1e1"],
        ),
        (["Yes", "false"], ["TRUE", "yes", "No"], ["y"]),
        (
            ["2024-03-01", "2024-03-01 08:30:00", "08:30"],
            ["2024-03-01T00:00:00", "2024-03-01T08:30", "08:30:00.000"],
            ["2024-03-02"],
        ),
        (["a", "A", "b"], ["B"], [" a"]),  # " a" is ambiguous
        ([HOSTILE, "a.c", "\\", "{0}%s", "x\r\ny", "/*"], [HOSTILE.upper(), "A.C", "x y"], ["abc"]),
    ],
)
def test_export_matches_category_spellings(engine, categories, variants, unseen):
    fitted = fit_lookup(categories)
    frame = pl.DataFrame({"x": [*categories, *variants, *unseen, None]})
    engine.assert_matches(fitted, frame)
    column = fitted.schema.columns[0]
    assert np.isfinite([column.find_code(text) for text in variants]).all()
    assert np.isnan([column.find_code(text) for text in unseen]).all()


def test_export_matches_many_categories(engine):
    categories = [f"Category {index}" for index in range(1_500)]
    frame = pl.DataFrame({"x": [*categories[::97], *map(str.upper, categories[::89]), "other"]})
    engine.assert_matches(fit_lookup(categories, "linear"), frame)


@pytest.mark.parametrize(
    "labels", [[HOSTILE, "a\\", "{0}"], [True, False], [-3, 2**40], [0.5, 2.0]], ids=str
)
def test_export_preserves_names_and_labels(engine, labels):
    names = [HOSTILE, "_0", "v0", "{0} %s ?", "a.b\\"]
    values = np.tile(np.arange(len(labels)), 5)
    frame = pl.DataFrame(dict.fromkeys(names, values) | {"y": labels * 5})
    engine.assert_matches(kd.fit("logistic", frame, "y", task="classification"), frame)


def test_export_splits_adjacent_floats(engine):
    rng = np.random.default_rng(0)
    values = rng.normal(size=150) * 10.0 ** rng.integers(-300, 300, 150)
    values = np.concatenate([values, rng.random(100), [0.0, 0.1, 1e9]])
    values = [*values, *np.nextafter(values, np.inf), -np.inf, np.inf]
    engine.assert_matches(fit_lookup(values), pl.DataFrame({"x": [*values, np.nan, None]}), 0)


@pytest.mark.parametrize(
    "values",
    [
        [dt.datetime(1969, 12, 31, 23, 59, 59, 999_000 + step) for step in range(490, 1000, 9)],
        [dt.datetime(2024, 1, 1, 0, 0, 59, 999_490 + step, dt.UTC) for step in range(510)[::17]],
        [dt.time(23, 59, 59, step) for step in range(0, 1_000_000, 33_333)],
        [dt.timedelta(days=-1, microseconds=step) for step in range(30)],
        [dt.date(1969, 12, 20) + dt.timedelta(step) for step in range(30)],
    ],
    ids=["datetime", "zoned", "time", "duration", "date"],
)
def test_export_reads_temporal_values_exactly(engine, values):
    # Every other value lies on a threshold.
    engine.assert_matches(fit_lookup(values[::2]), pl.DataFrame({"x": values}), 0)


@pytest.mark.parametrize("zone", [None, "UTC", "America/New_York", "Australia/Lord_Howe"])
def test_export_computes_calendar_fields(engine, zone):
    def build_frame(seconds):
        return pl.DataFrame({"x": pl.Series(seconds * 1000).cast(pl.Datetime("ms", zone))})

    rng = np.random.default_rng(0)
    train = build_frame(rng.integers(0, 2 * 10**9, 500)).with_columns(y=rng.normal(size=500))
    fitted = kd.fit(kd.pipeline("datetime_features", "linear"), train, "y")
    boundaries = np.array(
        [
            *("1900-03-01", "2000-02-29", "2000-03-01", "2100-03-01", "2025-01-01"),
            *("2024-03-10T07", "2024-11-03T06", "2024-04-06T15", "2024-10-05T15:30"),
        ],
        "datetime64[s]",
    ).astype(np.int64)
    seconds = np.concatenate([boundaries - 1, boundaries, rng.integers(-2 * 10**9, 6 * 10**9, 99)])
    engine.assert_matches(fitted, build_frame(seconds))


def test_export_splits_sinusoids_at_their_zeros(engine):
    hours = pl.datetime_range(dt.date(2024, 1, 1), dt.date(2024, 1, 4), "6h", eager=True)
    frame = pl.DataFrame({"x": hours, "y": hours.dt.hour() + 0.5})
    pipeline = kd.fit(kd.pipeline("datetime_features", "baseline"), frame, "y").predictor
    (encoder,) = pipeline.transformers
    names = [column.name for column in encoder.columns]
    for name in ("x day sine", "x day cosine"):
        selector = ColumnSelector.from_indices(encoder.columns, np.array([names.index(name)]))
        schema = kd.Schema(encoder.input_columns, Target("y"))
        values = encoder.apply(kd.Fitted(pipeline, schema, "").encode(frame), kd.Context())
        table = pl.DataFrame({name: values.column(names.index(name)), "y": frame["y"]})
        tree = kd.fit("tree", table, "y").predictor
        assert tree.n_leaves == 4  # 0, ±1 and a rounding error, or ±1 and two rounding errors
        fitted = kd.Fitted(PipelineFit((encoder, selector), tree), schema, "")
        engine.assert_matches(fitted, frame, 0)


def test_export_survives_extreme_scores(engine):
    frame = pl.DataFrame({"x": np.arange(30.0), "y": np.repeat(["a", "b", "c"], 10)})
    extreme = pl.DataFrame({"x": [-1e12, -2e3, 2e3, 1e12]})
    engine.assert_matches(kd.fit("logistic", frame, "y"), extreme)
    engine.assert_matches(kd.fit("logistic", frame.head(20), "y"), extreme)


def test_sql_reads_categories_stored_as_numbers(sql_engine):
    fitted = fit_lookup(["1", "20", "2.5"])
    sql_engine.assert_matches(fitted, pl.DataFrame({"x": [1.0, 20.0, 2.5, 2.0, None]}))


def test_sqlite_reads_numbers_stored_as_text(tmp_path):
    fitted = fit_lookup([0.0, 1.0, 2.5])
    fitted.export(path := tmp_path / "model.sql")
    result = run_sql("sqlite", path.read_text(), pl.DataFrame({"x": ["0", "2.5", "", "NA"]}))
    assert result["prediction"].to_list() == [0.5, 2.5, 3.5, 3.5]
