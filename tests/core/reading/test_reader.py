from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest

from kodachi.errors import KodachiWarning, ReadError
from kodachi.reading import ReadOptions, ValueFormats, columnar_reader, kept_columns, read_batches


def read_all_batches(path, dtypes, keep=(), spelling=None, **options):
    return pl.concat(read_batches(path, ReadOptions(**options), dtypes, keep, spelling))


def test_read_batches_uses_requested_dtypes_and_matches_names(write_file):
    path = write_file("extra,X,code,flag,day\n1..2,,1,1,2024-01-02\n3,,20,No,2024-01-03\n")
    dtypes = {"code": pl.String, "x": pl.Float64, "flag": pl.Boolean, "day": pl.Datetime()}
    frame = read_all_batches(path, dtypes)
    assert frame.schema == dtypes
    assert frame.rows() == [
        ("1", None, True, datetime(2024, 1, 2)),
        ("20", None, False, datetime(2024, 1, 3)),
    ]


@pytest.mark.parametrize(
    ("cell", "dtype", "expected"),
    [
        ("007", pl.Float64, 7.0),
        ("9007199254740993", pl.Int64, 2**53 + 1),
        ("12.0", pl.Int64, 12),
        ("25 Apr 2024", pl.Date, date(2024, 4, 25)),
        ("6:05", pl.Time, time(6, 5)),
        ("01:00:00", pl.Duration(), timedelta(hours=1)),
        ("2024-01-02T03:00:00", pl.Datetime("ms"), datetime(2024, 1, 2, 3)),
        (
            "2024-01-02 03:00",
            pl.Datetime("us", "Asia/Tokyo"),
            datetime(2024, 1, 2, 3, tzinfo=ZoneInfo("Asia/Tokyo")),
        ),
    ],
)
def test_read_batches_parses_each_dtype(write_file, cell, dtype, expected):
    frame = read_all_batches(write_file(f"n,x\n1,{cell}\n2,NA\n"), {"x": dtype})
    assert frame.schema == {"x": dtype}
    assert frame["x"].to_list() == [expected, None]


def test_read_batches_preserves_enum_categories(write_file):
    path = write_file("n,x\n1,?\n2, a\n3, b\n4,NA\n")
    assert read_all_batches(path, {"x": pl.Enum(["?", " a", "b"])})["x"].to_list() == [
        "?",
        " a",
        "b",
        None,
    ]
    assert read_all_batches(write_file("n,x\n1,NA\n"), {"x": pl.String}).item() == "NA"


def test_kept_columns_returns_unparsed_features(write_file):
    batch = read_all_batches(write_file("id,x\n007,1.50\nNA,2\n"), {"x": pl.Float64}, ["id", "x"])
    assert batch["x"].to_list() == [1.5, 2.0]
    assert kept_columns(batch, ["id", "x"]).rows() == [("007", "1.50"), ("NA", "2")]


def test_read_batches_without_columns_keeps_row_count(write_file):
    (batch,) = read_batches(write_file("x,y\n1,2\n3,4\n"), ReadOptions(), {})
    assert batch.shape == (2, 0)


def test_read_batches_reports_missing_column(write_file):
    with pytest.raises(ReadError, match=r"no column 'age'. Did you mean 'agee'"):
        read_all_batches(write_file("agee,x\n1,2\n"), {"age": pl.Float64})
    with pytest.raises(ReadError, match="no column 'A'"):
        read_all_batches(write_file("a,x\n1,2\n"), {"a": pl.Float64, "A": pl.Float64})
    with pytest.raises(ReadError, match="no column 'aB'"):
        read_all_batches(write_file("AB,x\n1,2\n"), {"ab": pl.Float64, "aB": pl.Float64})


@pytest.mark.parametrize(
    ("valid_cell", "invalid_cell", "dtype"),
    [
        ("1.5", "12..5", pl.Float64),
        ("1.5", '"1,5"', pl.Float64),
        ("1", "1.5", pl.Int64),
        ("true", "2", pl.Boolean),
        ("25/04/2024", "04/25/2024", pl.Date),
        ("2024-04-25", "45000", pl.Date),
    ],
)
def test_read_batches_reports_invalid_cell_in_late_batch(
    write_file, small_blocks, valid_cell, invalid_cell, dtype
):
    path = write_file("n,x\n" + f"1,{valid_cell}\n" * 500 + f"1,{invalid_cell}\n" * 500)
    with pytest.raises(ReadError, match=r"Line 502, column 'x': .* which the model requires"):
        read_all_batches(path, {"x": dtype})


def test_read_batches_yields_bounded_ordered_batches_without_footer(write_file, small_blocks):
    path = write_file(
        "Title\nn,x\n" + "".join(f"a,{row}\n" for row in range(2_000)) + "\nSource: us\n"
    )
    batches = list(read_batches(path, ReadOptions(), {"x": pl.Float64}))
    assert max(batch.height for batch in batches) < 200
    assert pl.concat(batches)["x"].to_list() == list(range(2_000))


def test_read_batches_prefers_file_date_order_to_training(write_file, small_blocks):
    ambiguous_content = "n,x\n" + "1,01/02/2024\n" * 500
    training_formats = ValueFormats(date_order="mdy")
    frame = read_all_batches(
        write_file(ambiguous_content + "1,25/02/2024\n"), {"x": pl.Date}, spelling=training_formats
    )
    assert frame["x"][0] == date(2024, 2, 1)
    assert read_all_batches(
        write_file(ambiguous_content), {"x": pl.Date}, spelling=training_formats
    )["x"][0] == date(2024, 1, 2)
    with pytest.raises(ReadError, match=r"Line 2.*`date_order`"):
        read_all_batches(write_file(ambiguous_content), {"x": pl.Date})


@pytest.mark.parametrize("separator", [";", "\t", ","])
def test_read_batches_falls_back_to_training_decimal_mark(write_file, separator):
    path = write_file("n;x\n1;1.200\n".replace(";", separator))
    assert (
        read_all_batches(path, {"x": pl.Float64}, spelling=ValueFormats(decimal=",")).item() == 1200
    )


def test_read_batches_keeps_year_first_training_order(write_file):
    path = write_file("n,x\n1,23/04/20\n2,25/04/20\n")
    days = read_all_batches(path, {"x": pl.Date}, spelling=ValueFormats(date_order="ymd"))["x"]
    assert days.to_list() == [date(2023, 4, 20), date(2025, 4, 20)]


@pytest.mark.parametrize("dtype", [pl.Datetime, pl.Date])
def test_read_batches_rejects_time_zone_for_naive_dtype(write_file, dtype):
    with pytest.raises(ReadError, match="'x' has times with a zone"):
        read_all_batches(write_file("n,x\n1,2024-01-02T03:00:00+09:00\n"), {"x": dtype})


def test_read_batches_emits_notes_once_after_lookahead(write_file):
    path, notes = write_file("n,x\n1,01/02/2024\n,\n2,01/03/2024\n\nThe end\n"), []
    with pytest.warns(KodachiWarning, match="footer") as caught_warnings:
        list(
            read_batches(
                path, ReadOptions(), {"x": pl.Date}, (), ValueFormats(".", "dmy"), notes.append
            )
        )
    assert len(caught_warnings) == notes.count("Left out 1 blank row.") == 1


def test_read_batches_casts_or_rejects_stored_dtypes(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar_reader, "BLOCK_CELLS", 1)
    path = tmp_path / "t.parquet"
    row = {"a": 1, "b": "2.5", "c": 7, "d": 1, "e": date(2024, 1, 2), "f": " ?", "g": [1]}
    pl.DataFrame([row] * 2_500).write_parquet(path)
    dtypes = [pl.Float64, pl.Float64, pl.String, pl.Boolean, pl.Datetime, pl.Enum(["u"])]
    frame = read_all_batches(path, dict(zip("abcdef", dtypes, strict=True)), ["g"])
    assert frame.rows() == [(1.0, 2.5, "7", True, datetime(2024, 1, 2), " ?", [1])] * 2_500
    tokyo = read_all_batches(path, {"e": pl.Datetime("us", "Asia/Tokyo")})["e"][0]
    assert tokyo == datetime(2024, 1, 2, tzinfo=ZoneInfo("Asia/Tokyo"))
    with pytest.raises(ReadError, match="Row 1, column 'c': '7' is not a date"):
        read_all_batches(path, {"c": pl.Date})
    with pytest.raises(ReadError, match="'g' holds List"):
        read_all_batches(path, {"g": pl.Float64})


def test_read_batches_yields_empty_batch_for_empty_table(write_file, tmp_path):
    pl.DataFrame(schema={"x": pl.Int8}).write_parquet(tmp_path / "t.parquet")
    for path in (write_file("x,y\n"), tmp_path / "t.parquet"):
        frame = read_all_batches(path, {"x": pl.Float64})
        assert (frame.schema, frame.height) == ({"x": pl.Float64}, 0)


@pytest.mark.parametrize(
    ("content", "dtypes"),
    [
        ("400,402,404\n0.5,1.5,2.5\n0.5,1.5,2.5\n", {"400": pl.Float64}),
        ("Readings\n1,5\n0.5,1.5\n0.5,1.5\n", {"5": pl.Float64}),
        ("A,B\nB,B\nA,A\n", {"a": pl.String, "b": pl.String}),
    ],
)
def test_read_batches_finds_numeric_header_by_expected_columns(write_file, content, dtypes):
    assert read_all_batches(write_file(content), dtypes).height == 2


def test_read_batches_notes_duplicate_names(write_file):
    notes = []
    list(
        read_batches(write_file("x,x\n1,2\n"), ReadOptions(), {"x": pl.Int64}, on_note=notes.append)
    )
    assert "Numbered the repeated column names: 'x_2'." in notes


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x,y\n1,a\n,\n3,c\n4,d\n", [1, None, 3, 4]),
        ('x,y\r\n,\r\n\r\n2,b\r\n"",""\r\n', [None, 2, None]),
        ("x,y\n1,a\n,\n,\n,\n", [1]),
        ("x,y\n1,a\n,\nSource: us,\n", [1]),
        ("x\n1\n\n3\n\n", [1, None, 3]),
        ("x,y\n" + ",\n1,a\n\n" * 400, [None, 1] * 400),
    ],
    ids=range(6),
)
def test_read_batches_keeps_empty_rows_in_position(write_file, small_blocks, content, expected):
    assert read_all_batches(write_file(content), {"x": pl.Float64})["x"].to_list() == expected
