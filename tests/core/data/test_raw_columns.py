"""Text and identifier columns, and the raw values that components receive."""

import datetime as dt
import pickle
import uuid
import zoneinfo

import attrs
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_series_equal

import kodachi as kd
from kodachi.data.columns import infer_column

pytestmark = pytest.mark.filterwarnings("ignore:Categories that were unseen")

TOKYO = zoneinfo.ZoneInfo("Asia/Tokyo")
SENTENCES = [f"this is message number {index} of the inbox" for index in range(60)]
TRAIN = pl.DataFrame(
    {
        "note": SENTENCES,
        "city": ["Rome", "Oslo"] * 30,
        "when": [dt.datetime(2024, 1, 1, 9, index, 0, 7, TOKYO) for index in range(60)],
        "y": np.linspace(0, 1, 60),
    }
)
NEW_ROWS = TRAIN.head(3).with_columns(
    note=pl.Series(["urgent", None, "hi"]), city=pl.Series(["Paris", "Rome", "Oslo"])
)
NEW_LENGTHS = [11, 4, 6]


@attrs.frozen
class StringLengths:
    """Predicts the total length of the strings in `note` and `city`."""

    tasks = ("regression",)

    def fit(self, data, context):
        assert set(data.features.get_raw_column(0)) <= set(SENTENCES)
        return self

    def predict(self, features, context):
        lengths = sum(features.get_raw_column(i).str.len_chars().fill_null(0) for i in (0, 1))
        return lengths.to_numpy().astype(float)[:, np.newaxis]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (SENTENCES, "text"),
        (SENTENCES + SENTENCES[:10], "text"),
        ([f"今日は{chr(0x4E00 + index)}です" for index in range(60)], "text"),
        ([f"P-{index:04}" for index in range(60)] + [None] * 60, "identifier"),
        ([str(uuid.UUID(int=index)) for index in range(60)], "identifier"),
        ([str(index) for index in range(500)] + ["1", "2"] * 100, "category"),
        (SENTENCES * 3, "category"),
        (SENTENCES[:5], "category"),
    ],
)
@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_infer_column_distinguishes_text_identifiers_and_categories(values, kind, dtype):
    column = infer_column("x", pl.Series(values, dtype=dtype))
    assert column.kind == kind
    assert bool(column.categories) == (kind == "category")


def test_text_is_encoded_as_missing_and_not_saved(tmp_path):
    kd.fit("baseline", TRAIN, "y").save(tmp_path / "model")
    assert b"inbox" not in (tmp_path / "model").read_bytes()
    features = kd.load(tmp_path / "model").encode(TRAIN)
    assert np.isnan(features.column(0)).all()
    assert features.get_raw_column(0).to_list() == SENTENCES


def test_tree_cannot_memorize_distinct_strings():
    rng = np.random.default_rng(0)
    signal = rng.random(2_000) < 0.5
    labels = signal ^ (rng.random(2_000) < 0.25)
    frame = pl.DataFrame({"note": [f"note {i}" for i in range(2_000)], "x": signal, "y": labels})
    predicted = kd.fit("tree", frame[:1_000], "y").predict(frame[1_000:])
    assert (predicted.to_numpy() == labels[1_000:]).mean() > 0.7


def test_raw_columns_survive_take_select_and_pickling():
    in_utc = NEW_ROWS.with_columns(pl.col("when").dt.convert_time_zone("UTC"))
    features = kd.fit("baseline", TRAIN, "y").encode(in_utc)
    features = pickle.loads(pickle.dumps(features.take(np.array([2, 0, 1])).select([2, 1, 0])))
    for index, name in enumerate(["when", "city", "note"]):
        assert_series_equal(features.get_raw_column(index), NEW_ROWS[name][[2, 0, 1]])


@pytest.mark.parametrize(
    "value",
    [
        dt.date(1901, 2, 3),
        dt.datetime(1955, 1, 2, 3, 4, 5, 678901),
        dt.datetime(2200, 1, 2, 3, 4, 5, 678901),
        dt.time(23, 59, 59, 999999),
        dt.timedelta(days=-3, microseconds=1),
        True,
        2.5,
    ],
)
def test_get_raw_column_inverts_encoding(value):
    frame = pl.DataFrame({"^x.*$": [value, None], "y": [0.5, 1.5]})
    assert_series_equal(
        kd.fit("baseline", frame, "y").encode(frame).get_raw_column(0), frame.to_series()
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: kd.pipeline("impute", "standardize", model),
        lambda model: kd.model("bagging", base=model, n_estimators=2),
    ],
)
def test_predictor_receives_raw_strings_of_new_rows(wrap):
    fitted = kd.fit(wrap(StringLengths()), TRAIN, "y")
    assert fitted.predict(NEW_ROWS).to_list() == NEW_LENGTHS
    assert [fitted.predict_row(row) for row in NEW_ROWS.iter_rows(named=True)] == NEW_LENGTHS


@pytest.mark.parametrize(("background", "baseline"), [(None, 0), (NEW_ROWS.tail(1), 2)])
def test_explain_attributes_to_text_column(background, baseline):
    explanation = kd.fit(StringLengths(), TRAIN, "y").explain(NEW_ROWS, background=background)
    np.testing.assert_allclose(explanation["note"], np.array([6, 0, 2]) - baseline)
    np.testing.assert_allclose(explanation["city"], [1, 0, 0])
    np.testing.assert_allclose(explanation.sum_horizontal(), NEW_LENGTHS)
