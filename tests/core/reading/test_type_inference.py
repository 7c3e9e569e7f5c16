import math
from datetime import UTC, date, datetime, time, timedelta

import polars as pl
import pytest

from kodachi.errors import DataError, KodachiWarning, ReadError
from kodachi.reading import ValueFormats, find_column, read, read_table


@pytest.fixture
def parse_column(write_file):
    """Return a function that writes cells as the CSV column `x` and reads it back."""

    def read_column(cells, separator=",", **options):
        rows = "".join(f'row{separator}"{cell}"\n' for cell in cells)
        return read(write_file(f"name{separator}x\n{rows}"), **options)["x"]

    return read_column


@pytest.mark.parametrize("start", [range(25_000), [""] * 100])
def test_read_infers_float_from_late_decimal(parse_column, start):
    values = parse_column([*start, 2.5])
    assert (values.dtype, values[-1], len(values)) == (pl.Float64, 2.5, len(start) + 1)


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "01", "001"],
        [*map(str, range(1, 500)), "00007"],
        ["12345678901234567890", "12345678901234567891"],
        ["1", "2", "3", "4+"] * 20,
        ["None", "-", "some"],
        ["true", "false", "maybe"],
        ["yes", "no"],
        ["1.2.10", "1.3.11", "2.0.1"],
        ["Paris", "paris"],
    ],
)
def test_read_preserves_text_columns(parse_column, cells):
    assert parse_column(cells).to_list() == cells


@pytest.mark.parametrize(
    ("cell", "value"),
    [(" é", "é"), ("é\t", "é"), ("e\u0301", "é"), ("", None), ("?", None), ("\\N", None)],
)
def test_read_normalizes_single_irregular_cell(parse_column, cell, value):
    assert parse_column(["é"] * 501 + [cell] + ["é"] * 500)[501] == value


def test_read_distinguishes_na_token_from_country_code(write_file):
    frame = read(write_file("x,country\nNA,NA\n?,US\nn/a,DE\n 5,NA\n+1,?\n"))
    assert frame["x"].to_list() == [None, None, None, 5, 1]
    assert frame["country"].to_list() == ["NA", "US", "DE", "NA", None]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "NaN", "#DIV/0!", "-", "2"], [1, None, None, None, 2]),
        (["1.5", "nan", "inf", "-Inf", "1e-3"], [1.5, None, math.inf, -math.inf, 0.001]),
        (["9007199254740993", "-9223372036854775808"], [2**53 + 1, -(2**63)]),
        (["1,234.5", "12"], [1234.5, 12.0]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1.234,5", "1.200"], [1234.5, 1200.0]),
        (["1\u00a0234,5", "1\u202f000"], [1234.5, 1000.0]),
        (["1'234.50", "12,34,567"], [1234.5, 1234567.0]),
        (["1,5"] * 501 + ["1.200"] + ["1,5"] * 500, [1.5] * 501 + [1200.0] + [1.5] * 500),
        (["True"] * 501 + ["fALSE"] + ["True"] * 500, [True] * 501 + [False] + [True] * 500),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["1.234", "5.678"], [1.234, 5.678]),
        (["(2.5)", "3-", "\u22124", "\uff15"], [-2.5, -3.0, -4.0, 5.0]),
        (["$1,200.50", "-$3", "($4)"], [1200.5, -3.0, -4.0]),
        (["12,5 €", "3 €"], [12.5, 3.0]),
        (["12.3%", "7 %", "0"], [0.123, 0.07, 0.0]),
        (["TRUE", "false", "NA"], [True, False, None]),
        (["male", "NA", " female "], ["male", None, "female"]),
        (["Zu\u0308rich", "Ann\u00a0Lee"], ["Zürich", "Ann Lee"]),
        (["NA", "", "-"], [None, None, None]),
        (["18:00:00", "6:05", "6:05 PM"], [time(18), time(6, 5), time(18, 5)]),
        (["26:00:00", "1:30:00"], [timedelta(hours=26), timedelta(minutes=90)]),
        (["-1 days +23:00:00", "PT1.5S", "-P2D"], [timedelta(0, s) for s in (-3600, 1.5, -172800)]),
        (["2024-04-25", "2024-04-25 13:05"], [datetime(2024, 4, 25), datetime(2024, 4, 25, 13, 5)]),
        (["0001-01-01", "25 Sept 2024"], [date(1, 1, 1), date(2024, 9, 25)]),
        (["25/04/2024", "1/2/24"], [date(2024, 4, 25), date(2024, 2, 1)]),
        (["4/25/2024 1:05:09 pm"], [datetime(2024, 4, 25, 13, 5, 9)]),
        (["2024-04-25T13:05:09.25"], [datetime(2024, 4, 25, 13, 5, 9, 250_000)]),
        (
            ["2024-04-25T13:00:00+02:00", "2024-04-25T11:00:00Z", "2024-04-25 11:00:00 UTC"],
            [datetime(2024, 4, 25, 11, tzinfo=UTC)] * 3,
        ),
    ],
)
def test_read_parses_formatted_values(parse_column, cells, values):
    actual = parse_column(cells).to_list()
    assert actual == values
    assert list(map(type, actual)) == list(map(type, values))


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%d/%m/%y"),
        *("%m/%d/%y", "%d.%m.%y", "%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%d%b%Y"),
    ],
)
def test_read_parses_date_formats(parse_column, date_format):
    days = [date(2024, 2, 1), date(2024, 4, 3), date(2024, 4, 25)]
    assert parse_column([day.strftime(date_format) for day in days]).to_list() == days


@pytest.mark.parametrize(
    ("cells", "invalid_cell"),
    [
        ([*range(5_000), "12..5", 7], "12..5"),
        ([1, "12..5", 3], "12..5"),
        ([1.5, 2.5, "about 3"], "about 3"),
        ([*range(20), *["unknown"] * 30], "unknown"),
        (["1.5", "2.5", "3,5"], "3,5"),
        (["$1", "$2", "€3"], "€3"),
        (["1%", "2%", "3"], "3"),
        (["2024-01-31", "2024-02-29", "2024-02-30"], "2024-02-30"),
        (["25/04/2024", "26/04/2024", "04/27/2024"], "04/27/2024"),
        (["2024-01-31", "2024-02-29", "soon"], "soon"),
    ],
)
def test_read_reports_invalid_cell_and_accepts_either_remedy(parse_column, cells, invalid_cell):
    with pytest.raises(ReadError) as caught:
        parse_column(cells)
    assert f"Line {cells.index(invalid_cell) + 2}, column 'x': {invalid_cell!r} is not a" in str(
        caught.value
    )
    assert parse_column(cells, missing=[invalid_cell]).null_count() == cells.count(invalid_cell)
    assert parse_column(cells, text=["X"]).to_list() == list(map(str, cells))


def test_read_rejects_ambiguous_date_order(parse_column):
    cells = ["01/02/2024", "03/04/2024"]
    message = "'01/02/2024' is ambiguous. Set the `date_order` option to 'dmy' for 2024-02-01 or"
    with pytest.raises(ReadError, match=message):
        parse_column(cells)
    assert parse_column(cells, date_order="mdy")[0] == date(2024, 1, 2)
    assert parse_column([*cells, "25/04/2024"])[0] == date(2024, 2, 1)


@pytest.mark.parametrize(("cell", "separator"), [("1,234", ","), ("1,234", ";"), ("1.234", ";")])
def test_read_rejects_ambiguous_decimal_mark(parse_column, cell, separator):
    with pytest.raises(ReadError, match=r"ambiguous. Set the `decimal` option"):
        parse_column([cell, "15"], separator)
    assert parse_column([cell, "15"], separator, decimal=cell[1])[0] == 1.234
    assert parse_column([cell, "15"], separator, decimal=".,".replace(cell[1], ""))[0] == 1234


def test_read_resolves_formats_from_other_columns(write_file):
    table = read_table(write_file("a\tb\tc\td\n1.200\t2,5\t01/02/2024\t04/25/2024\n"))
    assert table.frame.row(0) == (1200, 2.5, date(2024, 1, 2), date(2024, 4, 25))
    assert table.spelling == ValueFormats(decimal=",", date_order="mdy")


def test_read_treats_numeric_sentinel_as_missing(parse_column):
    assert parse_column(["-200", "-200.0", "3.5"], missing=[-200]).to_list() == [None, None, 3.5]


def test_read_table_notes_case_variant_categories(write_file):
    notes = read_table(write_file("city,x\nParis,1\nparis,2\n")).notes
    assert notes[-1] == "Column 'city' has both 'Paris' and 'paris'."


@pytest.mark.parametrize("template", ["<{}", "~{}"])
def test_read_warns_on_value_like_text(write_file, template):
    path = write_file("x,y\n" + "".join(template.format(n) + ",1\n" for n in range(10, 29)))
    with pytest.warns(KodachiWarning, match=f"'x', with cells such as .{template.format(10)}"):
        read(path)
    assert read(path, text="x")["x"][0] == template.format(10)


@pytest.mark.parametrize("template", ["00{}", "C{}", "Store {}", "10.0.0.{}"])
def test_read_keeps_identifiers_without_warning(parse_column, template):
    cells = [template.format(n) for n in range(10, 29)]
    assert parse_column(cells).to_list() == cells


def test_read_warns_on_numbers_mixed_with_identifiers(parse_column):
    cells = [*map(str, range(100, 130)), *(f"PC {n}" for n in range(10))]
    with pytest.warns(KodachiWarning, match="cells such as 'PC 0'"):
        assert parse_column(cells).to_list() == cells


def test_find_column_prefers_exact_then_case_insensitive_match():
    assert find_column("age", ["Age", "age"]) == "age"
    assert find_column("CHURN", ["age", "Churn"]) == "Churn"
    with pytest.raises(DataError, match="any of 'Age', 'age'"):
        find_column("AGE", ["Age", "age"])
    with pytest.raises(DataError, match="Did you mean 'churn'"):
        find_column("chrun", ["age", "churn"])


def test_read_rejects_ambiguous_year_first_months(write_file):
    path = write_file(
        "x,y\n" + "".join(f"{y}/{m:02}/01,1\n" for y in (22, 23) for m in range(1, 13))
    )
    with pytest.raises(ReadError, match="`date_order`"):
        read(path)
