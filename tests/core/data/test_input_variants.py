"""A row gets the same prediction however it is spelled or typed."""

import datetime as dt

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.data import as_frame
from kodachi.data.rows import RowEncoder

CATEGORIES = ["Rome", "1", "007", "True", "2024-03-01", "10:30", "São Paulo", "ab", "AB"]


def fit_baseline(frame, **keywords):
    return kd.fit("baseline", frame, "y", **keywords)


@pytest.fixture(scope="module")
def fitted():
    return fit_baseline(pl.DataFrame({"x": CATEGORIES, "y": np.linspace(0, 1, len(CATEGORIES))}))


@pytest.mark.parametrize(
    ("value", "category"),
    [
        ("ROME", "Rome"),
        ("Rome ", "Rome"),
        ("sa\u0303o\u00a0paulo", "São Paulo"),
        ("1.0", "1"),
        (1.0, "1"),
        (7, "007"),
        (True, "True"),
        (dt.date(2024, 3, 1), "2024-03-01"),
        (dt.datetime(2024, 3, 1), "2024-03-01"),
        (dt.time(10, 30), "10:30"),
        ("AB", "AB"),
    ],
)
def test_category_matches_other_spellings(fitted, value, category):
    for copies in (1, 1_500):
        frame = pl.DataFrame({"x": [value, None] * copies})
        assert fitted.encode(frame).get_raw_column(0).to_list() == [category, None] * copies
    encoded, unseen = RowEncoder(fitted.schema.columns)({"x": value})
    assert (encoded.tolist(), unseen) == ([sorted(CATEGORIES).index(category)], {})


def test_unseen_warning_quotes_ambiguous_and_new_values(fitted):
    with pytest.warns(kd.KodachiWarning, match=r"3 in 'x' \('Ab', 'Oslo'\)"):
        fitted.predict(pl.DataFrame({"x": ["Ab", "Oslo", "Oslo", "ROME", None]}))
    with pytest.warns(kd.KodachiWarning, match=r"1 in 'x' \('Oslo'\)"):
        fitted.predict_row({"x": "Oslo"})


def test_numeric_column_accepts_pandas_categorical_of_numbers():
    pd = pytest.importorskip("pandas")
    fitted = fit_baseline(pl.DataFrame({"x": [1, 2], "y": [0.5, 1.5]}))
    assert fitted.encode(pd.DataFrame({"x": pd.Categorical([7, 2])})).column(0).tolist() == [7, 2]


def test_time_column_is_feature_unless_ignored():
    days = np.arange(100)
    frame = pl.DataFrame({"day": days, "noise": days % 2, "y": days * 1.5})
    fitted = kd.fit("linear", frame, "y", time="day")
    assert fitted.predict_row({"day": 120, "noise": 0}) == pytest.approx(180, abs=5)
    assert len(fit_baseline(frame, time="day", ignore="day").schema.columns) == 1


@pytest.mark.parametrize("has_pyarrow", [True, False])
def test_pandas_frame_matches_polars_frame(has_pyarrow, monkeypatch):
    pd = pytest.importorskip("pandas")
    if not has_pyarrow:
        monkeypatch.setattr("polars._utils.construction.other.pa", None)
        monkeypatch.setattr("polars._utils.construction.series._PYARROW_AVAILABLE", False)
    timestamps = pd.to_datetime(["2024-01-01 10:00", None, "2024-01-02 00:00"])
    table = pd.DataFrame(
        {
            "zone": pd.Categorical([10, None, 2]),
            "city": pd.array(["Rome", pd.NA, "Oslo"], dtype="string[python]"),
            "note": pd.Series(["a", np.nan, pd.NA], dtype=object),
            "size": pd.array([1, pd.NA, 3], dtype="Int64"),
            "flag": pd.array([True, pd.NA, False], dtype="boolean"),
            "when": timestamps.tz_localize("Asia/Tokyo"),
            "mixed": [1, "a", {"b": 2}],
            "y": pd.Categorical([1, 0, 1]),
        }
    )
    expected = pl.DataFrame(
        {
            "zone": ["10", None, "2"],
            "city": ["Rome", None, "Oslo"],
            "note": ["a", None, None],
            "size": [1, None, 3],
            "flag": [True, None, False],
            "when": [dt.datetime(2024, 1, 1, 10), None, dt.datetime(2024, 1, 2)],
            "y": [1, 0, 1],
        }
    ).with_columns(pl.col("when").dt.replace_time_zone("Asia/Tokyo"))
    fitted = fit_baseline(table, ignore="mixed")
    assert fitted.schema == fit_baseline(expected).schema
    matrix = fitted.encode(expected).matrix()
    np.testing.assert_array_equal(fitted.encode(table).matrix(), matrix)
    for index in range(3):
        encoded, unseen = RowEncoder(fitted.schema.columns)(table.iloc[index])
        np.testing.assert_array_equal(encoded, matrix[index])
        assert not unseen


def test_as_frame_rejects_duplicate_pandas_columns():
    pd = pytest.importorskip("pandas")
    with pytest.raises(kd.errors.DataError, match="two columns called 'x'"):
        as_frame(pd.DataFrame([[1, 2]], columns=["x", "x"]))
