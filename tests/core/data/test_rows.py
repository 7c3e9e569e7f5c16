"""A value has the same encoding in a mapping and in a frame of any length."""

import datetime as dt
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kodachi as kd
from kodachi.data.encoding import encode_column, encode_frame
from kodachi.data.rows import RowEncoder
from kodachi.errors import DataError

TIMESTAMP = dt.datetime(1931, 3, 1, 12, 0, 0, 123457)
VALUES = {
    "Float64": pl.Series([0.1, -np.inf, np.nan]),
    "Float32": pl.Series([0.1, 3e38, None], dtype=pl.Float32),
    "Int64": pl.Series([2**53 - 1, -3, 0]),
    "Int32": pl.Series([2**24 + 1, None, 0], dtype=pl.Int32),
    "UInt32": pl.Series([2**32 - 1, 1, 0], dtype=pl.UInt32),
    "UInt64": pl.Series([2**64 - 1, 1, 0], dtype=pl.UInt64),
    "^Int8.*$": pl.Series([-128, 127, 0], dtype=pl.Int8),
    "*": pl.Series([255, None, 0], dtype=pl.UInt8),
    "Decimal": pl.Series([Decimal("1.10"), None, Decimal(2)]),
    "Boolean": pl.Series([True, None, False]),
    "String": pl.Series(["b", None, ""]),
    "Enum": pl.Series(["b", None, "a"], dtype=pl.Enum(["z", "b", "a"])),
    "Date": pl.Series([TIMESTAMP.date(), None, dt.date(2024, 2, 29)]),
    "Datetime": pl.Series([TIMESTAMP, None, TIMESTAMP.replace(year=2200)]),
    "zoned": pl.Series([TIMESTAMP, None, TIMESTAMP]).dt.replace_time_zone("Asia/Tokyo"),
    "Time": pl.Series([TIMESTAMP.time(), None, dt.time()]),
    "Duration": pl.Series([dt.timedelta(-1, 0, 7), None, dt.timedelta()]),
    "Null": pl.Series([None] * 3),
}


def infer_columns(frame):
    return kd.fit("baseline", frame.with_columns(y=pl.lit(0.5)), "y").schema.columns


@given(names=st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=4, unique=True))
def test_row_and_frame_encoders_agree_on_mixed_dtypes(names):
    frame = pl.DataFrame({name: VALUES[name] for name in names})
    columns = infer_columns(frame)
    expected = np.array([encode_column(VALUES[c.name], c) for c in columns], np.float64).T
    shuffled = pl.DataFrame({"extra": [[1]] * 3} | {name: VALUES[name] for name in names[::-1]})

    for table in (frame, shuffled, shuffled[np.arange(9_000) % 3]):
        result = encode_frame(table, columns, kd.Context(threads=2))
        np.testing.assert_array_equal(result.features.matrix()[:3], expected)
        assert not result.unseen
    for index, row in enumerate(frame.iter_rows(named=True)):
        np.testing.assert_array_equal(RowEncoder(columns)(row)[0], expected[index])
        np.testing.assert_array_equal(RowEncoder(columns)(row, frame[index])[0], expected[index])


def test_row_encoder_preserves_nanoseconds_from_frame():
    frame = pl.DataFrame({"x": pl.Series([1_500, 1_000]).cast(pl.Duration("ns"))})
    values, _ = RowEncoder(infer_columns(frame))(frame.row(0, named=True), frame[0])

    assert values == [1.5e-6]


def test_row_encoder_counts_unseen_but_not_missing():
    encode_row = RowEncoder(infer_columns(pl.DataFrame({"x": ["1", "2"]})))

    assert [encode_row({"x": x})[1] for x in ("3", 3, None, np.nan)] == [{"x": 1}] * 2 + [{}] * 2
    assert encode_row({"x": 2})[0] == [1]


@pytest.mark.parametrize("row", [{"x": "1", "when": TIMESTAMP}, {"x": 1, "when": 5}, {"x": 1}])
def test_row_encoder_error_names_column(row):
    encode_row = RowEncoder(infer_columns(pl.DataFrame({"x": [1, 2], "when": [TIMESTAMP] * 2})))
    with pytest.raises(DataError, match=r"olumn '(x|when)'"):
        encode_row(row)


@pytest.mark.parametrize("copies", [1, 3_000])
def test_encode_frame_matches_enum_by_text(copies):
    columns = infer_columns(pl.DataFrame({"x": ["a", "b"]}))
    series = pl.Series(["b", "new", None, "a"] * copies, dtype=pl.Enum(["new", "b", "a"]))
    features, unseen = encode_frame(pl.DataFrame({"x": series}), columns)

    np.testing.assert_array_equal(features.column(0)[:4], [1, np.nan, np.nan, 0])
    assert unseen == {"x": copies}
