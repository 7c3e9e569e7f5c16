"""Each notation gives the same values through `read` and through `read_batches`."""

from datetime import date, datetime, time, timedelta

import polars as pl
import pytest

from kodachi.errors import KodachiWarning, ReadError
from kodachi.reading import ReadOptions, read, read_batches, read_table

MONTHS = [date(2022, 3, 1), date(2022, 10, 1)]
DAYS = [date(2024, 3, 1), date(2024, 12, 25)]
DATETIMES = [datetime(2024, 3, 1, 6), datetime(2024, 12, 25, 18, 30)]
TIMES = [time(6), time(18, 30)]
DURATIONS = [timedelta(hours=2, minutes=50), timedelta(hours=19)]


@pytest.fixture
def write_column(write_file):
    """Return a function that writes cells as the second column of a CSV file."""
    return lambda cells, name="x": write_file(f"n,{name}\n" + "".join(f'1,"{c}"\n' for c in cells))


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", "2022-03|2022-10", MONTHS),
        ("x", "Mar 2022|October 2022", MONTHS),
        ("x", "Mar-22|Oct-22", MONTHS),
        ("x", "mars-22|oct.-22", MONTHS),
        ("x", "03/2022|10/2022", MONTHS),
        ("x", "2022M03|2022M10", MONTHS),
        ("x", "2022年3月|2022年10月", MONTHS),
        ("x", "März 2022|Okt. 2022", MONTHS),
        ("x", "marzo de 2022|octubre de 2022", MONTHS),
        ("month", "202203|202210", MONTHS),
        ("x", "2022-Q1|Q4 2022", [date(2022, 1, 1), date(2022, 10, 1)]),
        ("OrderDate", "20240301|20241225", DAYS),
        ("datum", "01032024|25122024", DAYS),
        ("x", "1. März 2024|25. Dezember 2024", DAYS),
        ("x", "1er mars 2024|25 déc. 2024", DAYS),
        ("x", "viernes, 1 de marzo de 2024|25 de diciembre de 2024", DAYS),
        ("x", "1 марта 2024|25 декабря 2024", DAYS),
        ("x", "01-mrt-2024|25-dec-2024", DAYS),
        ("x", "Friday, March 1st, 2024|Wed Dec 25 2024", DAYS),
        ("x", "2024年3月1日|2024年12月25日", DAYS),
        ("x", "2024. 3. 1.|2024. 12. 25.", DAYS),
        ("x", "2024-Mar-01|2024-Dec-25", DAYS),
        ("x", "01.03.2024 06.00|25.12.2024 18.30", DATETIMES),
        ("x", "2024-03-01_06-00-00|2024-12-25-18.30.00", DATETIMES),
        ("x", "20240301T060000|20241225T183000", DATETIMES),
        ("timestamp", "20240301060000|202412251830", DATETIMES),
        ("x", "1 mars 2024 à 6h00|25 décembre 2024 à 18h30", DATETIMES),
        ("x", "March 1, 2024 at 6 a.m.|December 25, 2024 at 6:30 p.m.", DATETIMES),
        ("x", "Fri Mar  1 06:00:00 2024|Wed Dec 25 18:30:00 2024", DATETIMES),
        ("x", "01MAR2024:06:00:00|2024:12:25 18:30:00", DATETIMES),
        ("x", "Fr 01/03/2024|Mi 25/12/2024", DAYS),
        ("x", "06.00.00|18.30.00", TIMES),
        ("x", "6h00|18h30", TIMES),
        ("x", "6 AM|6.30 pm", TIMES),
        ("x", "6:00 Uhr|18時30分", TIMES),
        ("x", "2h 50m|19h", DURATIONS),
        ("x", "2 hours, 50 minutes|1140 min", DURATIONS),
        ("x", "68 bhp|103.5 bhp", [68.0, 103.5]),
        ("x", "5kg|-7 KG|9", [5, -7, 9]),
        ("x", "1 year|2 years", [1, 2]),
        ("x", "1,5 m²|2,25 m²", [1.5, 2.25]),
        ("x", "21.5°C|-3°C", [21.5, -3.0]),
        ("x", "USD 1,200.50|USD 3", [1200.5, 3.0]),
        ("x", "R$ 1,50|R$ 3", [1.5, 3.0]),
        ("x", "- 5|+ 6|7 -|( 8 )|\u20139|\u200e-1", [-5, 6, -7, -8, -9, -1]),
        ("x", "-$ 5|$ - 6|$  (7)|$   8", [-5, -6, -7, 8]),
        ("x", "075|" + "|".join(map(str, range(100, 160))), [75, *range(100, 160)]),
        ("x", "$5|$ -|$6", [5, 0, 6]),
        ("x", "'-5|'+6", [-5, 6]),
        ("x", "12 sq ft|15 sq ft", [12, 15]),
        ("x", "5 €/m²|6 €/m²", [5, 6]),
        ("x", "1.5k|2k|500", [1500.0, 2000.0, 500.0]),
        ("x", "1e3|2e100", [1e3, 2e100]),
        ("born", "25/04/35|25/04/65|25/04/05", [date(year, 4, 25) for year in (1935, 1965, 2005)]),
        ("x", "25-Apr-65|25-Apr-2065", [date(1965, 4, 25), date(2065, 4, 25)]),
        ("expiry", "25-Apr-35|25-Apr-65", [date(2035, 4, 25), date(2065, 4, 25)]),
    ],
)
def test_read_parses_notation(write_column, name, cells, expected):
    path = write_column(cells.split("|"), name)
    table = read_table(path)
    dtypes = {name: pl.Series(expected).dtype}
    (batch,) = read_batches(path, ReadOptions(), dtypes, spelling=table.spelling)
    assert table.frame[name].to_list() == batch[name].to_list() == expected
    assert table.frame[name].dtype == dtypes[name]


@pytest.mark.parametrize(
    "cells",
    [
        "3G|4G|5G",
        "1st|2nd|4th|5th|6th",
        "2011-12|2012-13|2013-14",
        "Jan-01|Jan-02|Jan-03",
        "12E345|7|9",
        "1e999|2e5",
        "1e-999|2e-5",
        "1 Jan|2 Jan",
        "310E122|450E101",
        "-12345678901234567890|5",
        "02134|" + "|".join(map(str, range(10_000, 10_060))),
        "Room 1|Room 2",
        "2 BHK|3 BHK|4 Bedroom|1 RK",
    ],
)
def test_read_keeps_codes_as_text(write_column, cells):
    assert read(write_column(cells.split("|")))["x"].to_list() == cells.split("|")


def test_read_keeps_digits_numeric_without_date_name_or_valid_dates(write_column):
    assert read(write_column([20210101, 20210102], "amount"))["amount"].dtype == pl.Int64
    assert read(write_column([20219901, 20218802], "date"))["date"].dtype == pl.Int64


def test_read_parses_digit_dates_stored_as_numbers(write_file):
    assert read(write_file('{"date": 20240301}\n', "t.jsonl")).item() == DAYS[0]


def test_read_rejects_mismatched_unit(write_column):
    with pytest.raises(ReadError, match="Line 32, column 'x': '7 lb' is not a number in 'kg'"):
        read(write_column([*(f"{n} kg" for n in range(30)), "7 lb"]))


def test_read_warns_on_mixed_units(write_column):
    with pytest.warns(KodachiWarning, match="look like numbers"):
        read(write_column(f"{n} {unit}" for n in range(10) for unit in ("kg", "lb")))


def test_read_batches_rejects_other_unit_than_in_training(write_column):
    formats = read_table(write_column(["5 kg", "6 kg"])).spelling
    with pytest.raises(ReadError, match="'11 lb' is not a number in 'kg'"):
        list(read_batches(write_column(["11 lb"]), ReadOptions(), {"x": pl.Float64}, (), formats))


def test_read_rejects_two_digit_years_across_the_century_limit(write_column):
    with pytest.raises(ReadError, match="either century"):
        read(write_column(f"25-Apr-{year:02}" for year in range(100)))
