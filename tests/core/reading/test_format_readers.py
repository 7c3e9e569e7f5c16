import json
import zipfile
from datetime import date, datetime, time, timedelta

import polars as pl
import pytest
import xlsxwriter
from polars.testing import assert_frame_equal

from kodachi.errors import ReadError
from kodachi.reading import read

NUMBER_FORMATS = {
    date: "yyyy-mm-dd",
    datetime: "yyyy-mm-dd hh:mm",
    time: "hh:mm",
    timedelta: "[h]:mm",
}


@pytest.fixture
def write_workbook(tmp_path):
    """Return a function that writes lists of rows as the sheets of a workbook."""

    def write_sheets(**sheets):
        with xlsxwriter.Workbook(tmp_path / "book.xlsx") as workbook:
            for name, rows in sheets.items():
                sheet = workbook.add_worksheet(name)
                for row, cells in enumerate(rows):
                    for column, cell in enumerate(cells):
                        number_format = NUMBER_FORMATS.get(type(cell))
                        sheet.write(
                            row,
                            column,
                            cell,
                            number_format and workbook.add_format({"num_format": number_format}),
                        )
        return tmp_path / "book.xlsx"

    return write_sheets


def test_read_excel_keeps_dtypes_between_title_and_total(write_workbook):
    temporal_values = (
        date(2024, 1, 2),
        datetime(2024, 1, 2, 3, 4),
        time(3, 4),
        timedelta(hours=36),
    )
    row = ("007", 3, 1.234, True, *temporal_values)
    rows = [[], ["Report"], [None, *"abcdefgh"], [None, *row], [], [None, *row]]
    frame = read(write_workbook(data=[*rows, [None, "Total", 6, 2.468]]))
    assert frame.columns == list("abcdefgh")
    assert frame.rows() == [row, row]
    assert frame["b"].dtype == pl.Int64


def test_read_excel_keeps_precision_in_mixed_columns(write_workbook):
    path = write_workbook(data=[["x", "y"], [1 / 3, "2,5"], ["?", "3,5"], [1.25e-12, "4"]])
    assert read(path).rows() == [(1 / 3, 2.5), (None, 3.5), (1.25e-12, 4.0)]


def test_read_excel_reports_invalid_cell_row(write_workbook):
    with pytest.raises(ReadError, match="Row 5, column 'y': 'two'"):
        read(write_workbook(data=[[], ["x", "y"], [1, 1.5], [2, 2.5], [3, "two"]]))


def test_read_excel_selects_only_table_or_requires_sheet(write_workbook):
    table = [["x", "y"], [1, 2]]
    assert read(write_workbook(notes=[["Read me"], ["first"]], empty=[], data=table)).rows() == [
        (1, 2)
    ]
    path = write_workbook(train=table, test=[["x", "y"], [3, 4]])
    with pytest.raises(ReadError, match="`sheet` option to one of 'train', 'test'"):
        read(path)
    assert read(path, sheet="test").rows() == [(3, 4)]
    with pytest.raises(ReadError, match="Did you mean 'test'"):
        read(path, sheet="tests")


@pytest.mark.parametrize("suffix", ["parquet", "ipc", "ipc_stream"])
def test_read_columnar_preserves_stored_dtypes(tmp_path, suffix):
    frame = pl.DataFrame({"*": [" 1", "NA"], "^x.*$": pl.Series([1, None], dtype=pl.Int8)})
    path = tmp_path / f"t [1].{suffix.removesuffix('_stream')}"
    with path.open("wb") as file:
        getattr(frame.hstack([pl.Series("__index_level_0__", [7, 3])]), f"write_{suffix}")(file)
    assert read(path).to_dict(as_series=False) == frame.to_dict(as_series=False)


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "xlsx", "jsonl"])
def test_read_reports_corrupt_file(write_file, suffix):
    with pytest.raises(ReadError, match=f"t.{suffix}: "):
        read(write_file("a,b\n1,2\n", f"t.{suffix}"))


def test_read_ndjson_widens_schema_in_late_blocks(write_file, small_blocks):
    objects = [{"x": row, "day": "2024-01-02"} for row in range(200)]
    objects += [{"x": 2.5, "note": "late"}, {"x": float("nan")}]
    frame = read(write_file("\ufeff" + "\r\n\r\n".join(map(json.dumps, objects)), "t.jsonl"))
    assert frame.schema == {"x": pl.Float64, "day": pl.Date, "note": pl.String}
    assert frame["x"].to_list() == [*range(200), 2.5, None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"x": 1}\n\n{"x": 2\n', "Line 3 is not one JSON object"),
        ('{"x": 1}\n{"x": true}\n{"x": 2}\n', "Line 2, column 'x': 'true' is not a number"),
        ('[{"x": 1}]', "Line 1 .* no array"),
        ('{"x": 1.5}\n\n{"x": 2.5}\n{"x": "2..5"}\n', "Line 4, column 'x': '2..5'"),
    ],
)
def test_read_ndjson_reports_invalid_line(write_file, content, message):
    with pytest.raises(ReadError, match=message):
        read(write_file(content, "t.jsonl"))


def test_read_matches_polars_on_penguins(penguins_csv, penguins):
    assert_frame_equal(read(penguins_csv), penguins)


@pytest.mark.parametrize(
    "name",
    [
        "AirQualityUCI.csv",
        "Default.xlsx",
        "adult.data",
        "gdp_per_capita.csv",
        "jma_tokyo_temperature.csv",
        "winequality-white.csv",
    ],
)
def test_read_matches_expected_summaries_of_real_files(data_directory, name):
    manifest = json.loads((data_directory / "messy" / "expected.json").read_text("utf-8"))
    expected = next(entry for entry in manifest if entry["file"] == name)
    path, encoding = data_directory / "messy" / name, expected["encoding"]
    if encoding in ("ascii", None):
        frame = read(path)
    else:
        with pytest.raises(ReadError, match="`encoding`"):
            read(path)
        frame = read(path, encoding=encoding)

    assert frame.height == expected["rows"]
    named_summaries = [
        column_summary for column_summary in expected["per_column"] if column_summary["name"]
    ]
    for column, column_summary in zip(frame, named_summaries, strict=True):
        assert column.name.startswith(
            column_summary["name"] if expected["header_line"] else "column_"
        )
        assert column.dtype.is_numeric() == column_summary["numeric"]
        assert column.null_count() == column_summary["nulls"]
        if column_summary["numeric"]:
            assert column.sum() == pytest.approx(column_summary["sum"])


def test_read_excel_fills_merged_cells(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as workbook:
        workbook.add_worksheet("empty")
        sheet = workbook.add_worksheet("data")
        sheet.merge_range("B1:C1", "Title")
        sheet.write_row("B2", ["region", "x"])
        sheet.merge_range("B3:B5", "North")
        sheet.write_column("C3", [1, 2, 3, 4])
    assert read(tmp_path / "book.xlsx")["region"].to_list() == ["North"] * 3 + [None]


@pytest.mark.parametrize("value", ["", 0])
def test_read_excel_rejects_formula_without_saved_value(tmp_path, value):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("A1", ["x", "y"])
        for row in (2, 3):
            sheet.write(f"A{row}", row)
            sheet.write_formula(f"B{row}", f"=2*A{row}", None, value)
    with pytest.raises(ReadError, match="Cell B2 has a formula with no saved value"):
        read(tmp_path / "book.xlsx")


def test_read_excel_rejects_boolean_among_numbers(write_workbook):
    with pytest.raises(ReadError, match="Row 3, column 'y': 'true' is not a number"):
        read(write_workbook(data=[["x", "y"], [1, 5], [2, True], [3, 7]]))


@pytest.mark.parametrize("date_1904", [False, True])
@pytest.mark.parametrize("last_cell", [None, "unset"])
def test_read_excel_reads_times_in_both_date_systems(tmp_path, date_1904, last_cell):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx", {"date_1904": date_1904}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("A1", ["n", 1, 2])
        sheet.write_column(
            "B1", ["x", time(3, 4), last_cell], workbook.add_format({"num_format": "hh:mm"})
        )
    assert read(tmp_path / "book.xlsx", missing="unset")["x"].to_list() == [time(3, 4), None]


def test_read_opendocument_sheet(tmp_path):
    cell = '<table:table-cell office:value-type="float" office:value="{}"/>'
    row = f"<table:table-row>{cell * 2}</table:table-row>"
    table = f'<table:table table:name="data">{row.format(1.5, 7)}{row.format(2.5, 3)}</table:table>'
    with zipfile.ZipFile(tmp_path / "book.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", table)
    assert read(tmp_path / "book.ods").rows() == [(1.5, 7), (2.5, 3)]
