import datetime as dt
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import kodachi as kd
from kodachi.compiling import kernel
from kodachi.data import Column, Features, copy_tile, read_cell
from kodachi.data.encoding import encode_frame
from kodachi.data.frames import SMALL_FRAME_MAX_ROWS
from kodachi.errors import DataError, LimitError

NOON = dt.datetime(2024, 3, 1, 12, 0, 0, 123000)


def fit_on_column(values):
    return kd.fit("baseline", pl.DataFrame({"x": values, "y": np.arange(len(values)) / 2}), "y")


def encode_values(fitted, values):
    return fitted.encode(pl.DataFrame({"x": values})).column(0)


@pytest.mark.parametrize(
    ("values", "number", "text"),
    [
        (pl.Series([True, None]), 1, "True"),
        (pl.Series([-7, None], dtype=pl.Int16), -7, "-7"),
        (pl.Series([2**24 + 1, None], dtype=pl.Int32), 2**24 + 1, "16777217"),
        (pl.Series([Decimal("1.25"), None]), 1.25, "1.25"),
        (pl.Series([0.5, float("nan")], dtype=pl.Float32), 0.5, "0.5"),
        (pl.Series([dt.date(1970, 1, 3), None]), 2, "1970-01-03"),
        (pl.Series([NOON, None]), 1709294400.123, "2024-03-01 12:00:00.123000"),
        (pl.Series([dt.time(0, 1, 1), None]), 61, "00:01:01"),
        (pl.Series([dt.timedelta(hours=1), None]), 3600, "1:00:00"),
        (pl.Series(["b", None], dtype=pl.Enum(["a", "b"])), 0, "b"),
    ],
)
def test_column_encodes_and_formats_each_dtype(values, number, text):
    fitted = fit_on_column(values)
    np.testing.assert_array_equal(encode_values(fitted, values), [number, np.nan])
    assert fitted.schema.columns[0].format_value(number) == text


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_encode_datetime_is_independent_of_unit_and_zone(unit):
    utc = pl.Series([NOON, NOON]).dt.replace_time_zone("UTC")
    fitted = fit_on_column(utc)
    tokyo = utc.dt.cast_time_unit(unit).dt.convert_time_zone("Asia/Tokyo")
    assert encode_values(fitted, tokyo).tolist() == encode_values(fitted, utc).tolist()
    with pytest.raises(DataError, match=r"'x' had time zone UTC"):
        encode_values(fitted, [NOON, NOON])


@pytest.mark.parametrize("copies", [1, SMALL_FRAME_MAX_ROWS])
def test_encode_matches_categories_by_text(copies):
    fitted = fit_on_column(["2", "10", None] * copies)
    with pytest.warns(kd.KodachiWarning, match=f"{copies:,} in 'x'"):
        codes = encode_values(fitted, [10.0, 2.0, 3.0, None, float("nan")] * copies)
    np.testing.assert_array_equal(codes, [0, 1, np.nan, np.nan, np.nan] * copies)


def test_encode_rejects_text_in_numeric_column():
    fitted = fit_on_column([1.0, 2.0])
    with pytest.raises(DataError, match=r"'x' was a number.*'12\.\.5'"):
        encode_values(fitted, ["12..5", "3"])
    with pytest.raises(DataError, match="'x' was a number"):
        fitted.predict_row({"x": "3"})


@pytest.mark.parametrize(
    "values",
    [
        pl.Series([2**53, 2**53 + 1]),
        pl.Series([Decimal("1.00000000000000000001"), Decimal("1.00000000000000000002")]),
        pl.Series([1_700_000_000 * 10**9, 1_700_000_000 * 10**9 + 1]).cast(pl.Datetime("ns")),
    ],
)
def test_fit_rejects_values_that_collide_in_float64(values):
    with pytest.raises(DataError, match="'x' has values that differ only beyond"):
        fit_on_column(values)


def test_fit_accepts_large_distinct_integers():
    assert encode_values(fit_on_column([2**60, 2**61]), [2**60]) == 2.0**60


def test_encode_empty_column_accepts_any_dtype():
    assert np.isnan(
        encode_values(fit_on_column(pl.Series([None, None], dtype=pl.String)), [1, 2])
    ).all()


def test_fit_rejects_too_many_categories():
    with pytest.raises(LimitError, match="'x' has 1,000,001 categories"):
        fit_on_column((pl.int_range(1_200_000, eager=True) % 1_000_001).cast(pl.String))


@pytest.mark.parametrize("convert", [pl.LazyFrame, pd.DataFrame, pa.table])
def test_fit_accepts_lazy_pandas_and_arrow_tables(convert):
    columns = {"n": [1.5, None, 3.0], "c": ["a", "b", None], "y": ["u", "v", "u"]}
    expected = kd.fit("baseline", pl.DataFrame(columns), "y")
    fitted = kd.fit("baseline", convert(columns), "y")
    assert fitted.schema == expected.schema
    np.testing.assert_array_equal(
        fitted.encode(convert(columns)).matrix(), [[1.5, 0], [np.nan, 1], [3, np.nan]]
    )


def test_fit_rejects_numpy_array():
    with pytest.raises(DataError, match=r"Wrap it in polars\.DataFrame"):
        kd.fit("baseline", np.zeros((3, 2)), "y")


@kernel
def _read_tile_and_cells(table, tile):
    copy_tile(table, 1, 2, tile)
    return read_cell(table, 0, 2), read_cell(table, 1, 0)


def test_column_table_reads_float32_and_float64_after_pickling():
    original = Features([Column("a"), Column("b")], [np.float32([1, 2, 3]), np.arange(4, 7)])
    assert original.table is original.table
    features = pickle.loads(pickle.dumps(original))
    del original
    tile = np.zeros((2, 2))
    assert _read_tile_and_cells(features.table, tile) == (3, 4)
    assert tile.tolist() == [[2, 3], [5, 6]]


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64, pl.Int16])
def test_encode_frame_fills_nulls_in_large_regex_named_column(dtype):
    frame = pl.DataFrame([pl.Series("^x.*$", [1, None, 3] * 20_000, dtype)])
    encoded = encode_frame(frame, (Column("^x.*$"),)).features.column(0)
    np.testing.assert_array_equal(encoded, [1, np.nan, 3] * 20_000)
