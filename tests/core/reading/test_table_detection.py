import gzip

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from kodachi.errors import KodachiWarning, LimitError, ReadError, SettingError
from kodachi.limits import MAX_COLUMNS
from kodachi.reading import ReadOptions, read, read_table

HEADER = "name,age,score\n"
ROWS = "Ann Lee,31,1.5\nBob,45,2.25\nEve,28,-0.5\nDan,52,4.0\n"
CLEAN_CSV = HEADER + ROWS
EXPECTED_TABLE = pl.read_csv(CLEAN_CSV.encode())

CSV_VARIANTS = {
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "bars": CLEAN_CSV.replace(",", " | "),
    "decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "padding": CLEAN_CSV.replace(",", " , "),
    "padded quotes": CLEAN_CSV.replace("Bob,45", ' "Bob" , "45"'),
    "windows": CLEAN_CSV.replace("\n", "\r\n"),
    "old mac": CLEAN_CSV.replace("\n", "\r"),
    "doubled line ends": CLEAN_CSV.replace("\n", "\r\r\n"),
    "no last line end": CLEAN_CSV.rstrip(),
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "excel hint": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "blank lines": "\n\n" + CLEAN_CSV.replace("Bob", "\n  \n,,\nBob") + "\n\n",
    "title": "Staff of 2024\n" + CLEAN_CSV,
    "padded title": "Staff,,\n,,\n" + CLEAN_CSV,
    "title with a comma": "Staff, by age\n\n" + CLEAN_CSV,
    "comments": "# made: today, by hand, twice, at noon\n# rows: 4\n" + CLEAN_CSV,
    "export details": "Exported by,Ann,\nRows:,4,\n\n" + CLEAN_CSV,
    "group names": "Person,,Result\n" + CLEAN_CSV,
    "bracketed units": HEADER + "[-],[y],[pt]\n" + ROWS,
    "dashes for units": HEADER + ",-,-\n" + ROWS,
    "markdown rule": (HEADER + ":--,--:,--:\n" + ROWS).replace(",", "|"),
    "joined files": CLEAN_CSV.replace("Eve", HEADER + "Eve"),
    "index saved twice": "Unnamed: 0.1,Unnamed: 0,"
    + HEADER
    + "".join(f"{i},{i},{r}\n" for i, r in enumerate(ROWS.splitlines())),
    "units in words": HEADER + ",years,points\n" + ROWS,
    "credit after a blank line": CLEAN_CSV + "\nNational Office of Statistics\n",
    "source line": CLEAN_CSV + "Source: payroll,,\n",
    "symbols for units": HEADER + ",$,-\n" + ROWS,
    "one unit": HEADER + ",years,\n" + ROWS,
    "total and note": CLEAN_CSV + "Total,156,7.25\n\nNote: rounded\n",
    "subtotals": CLEAN_CSV.replace("Eve", "Subtotal,76,3.75\nEve")
    + "South Total,80,3.5\nGrand Total,156,7.25\n",
    "stale subtotal": CLEAN_CSV.replace("Eve", "Subtotal,99,\nEve"),
    "code fence": "```csv\n" + CLEAN_CSV + "```\n",
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "trailing separators on rows": HEADER + ROWS.replace("\n", ",\n"),
    "trailing separator on header": HEADER.replace("\n", ",\n") + ROWS,
    "pandas index": "," + HEADER + "".join(f"{i},{r}\n" for i, r in enumerate(ROWS.splitlines())),
    "r index": HEADER + "".join(f'"{i}",{r}\n' for i, r in enumerate(ROWS.splitlines(), 1)),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_read_gives_same_table_for_csv_variants(write_file, variant):
    assert_frame_equal(read(write_file(CSV_VARIANTS[variant])), EXPECTED_TABLE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV + "\nExported by,Ann\n2024-01-05\nPage 1 of 1\n", "Line 7 .*`footer`.* 3"),
        (CLEAN_CSV + ",,\nExported by,Ann,\nRows:,4,\n2024-01-05,,\n", "Line 7 .*`footer`.* 3"),
        (CLEAN_CSV + "Confidential\nsee a, b, c, or d\n4\n", "Line 6 .*`footer`.* 3"),
        (CLEAN_CSV + "\nNational Office, 2016\n", "Line 7 was interpreted as a footer"),
        (CLEAN_CSV + "Source: payroll\nZoe Ray\n", "Line 7 .* 'Zoe Ray'"),
        (CLEAN_CSV + "(4 rows)\n", "Line 6 was interpreted as a footer"),
        ("Zoe,unknown,3.5\n" + CLEAN_CSV, "Line 1 was interpreted as a title.*`header`"),
    ],
)
def test_read_warns_when_skipping_possible_data(write_file, content, message):
    with pytest.warns(KodachiWarning, match=message):
        assert_frame_equal(read(write_file(content)), EXPECTED_TABLE)


SALES = "shop,sold,price\n" + "".join(f"s{n},{n},1.5\n" for n in range(10))


@pytest.mark.parametrize(
    "footer", ["Mean,4.5,1.5", "Average,4.5,1.5\nTotal,45,15", ",45,15", ",45,"]
)
def test_read_warns_when_skipping_averages_and_unlabeled_totals(write_file, footer):
    with pytest.warns(KodachiWarning, match="Line 12 was interpreted as a footer"):
        assert read(write_file(SALES + footer)).height == 10


@pytest.mark.parametrize("last_rows", [",45,1.5", "Good,1,1\nGood,2,1\nAverage,4.5,1.5"])
def test_read_keeps_last_row_resembling_summary(write_file, last_rows):
    assert read(write_file(SALES + last_rows))["price"][-1] == 1.5


def test_read_warns_on_header_resembling_data(write_file):
    with pytest.warns(KodachiWarning, match="Line 1 was interpreted as the column names"):
        assert read(write_file("Zoe,unknown,3.5\n" + ROWS)).height == 4


def test_read_explicit_header_and_footer_silence_warnings(write_file):
    path = write_file("Zoe,unknown,3.5\n" + CLEAN_CSV + "Total,156,7.25\n")
    assert_frame_equal(read(path, header=2, footer=1), EXPECTED_TABLE)


@pytest.mark.parametrize("cells", [("Fiat", "Audi"), (1, 1)])
def test_read_warns_when_dropping_nontrivial_row_index(write_file, cells):
    with pytest.warns(KodachiWarning, match="row index.*'column_1'"):
        assert read(write_file(",x\n{},1.5\n{},2.5\n".format(*cells))).columns == ["x"]


@pytest.mark.parametrize("name", ["a [1] *.csv", "T.CSV", "t.data", "t"])
def test_read_treats_path_literally_and_defaults_to_csv(write_file, name):
    assert_frame_equal(read(write_file(CLEAN_CSV, name)), EXPECTED_TABLE)


def test_read_decompresses_gzip(write_file):
    compressed = gzip.compress(CLEAN_CSV.encode())
    assert_frame_equal(read(write_file(compressed, "t.csv.gz")), EXPECTED_TABLE)
    with pytest.raises(ReadError, match="cannot be read"):
        read(write_file(compressed[:-12], "cut.csv.gz"))


def test_read_table_notes_describe_layout_and_formats(write_file):
    content = "Staff\n\n;x;day\n0;1,5;25/04/2024\n\n1;n/a;01/05/2024\nSource: payroll\n"
    assert read_table(write_file(content)).notes == (
        "Text, separated by semicolons.",
        "Header on line 3.",
        "Left out 1 line above the table.",
        "Left out 1 blank row.",
        "Left out a footer of 1 row, from line 7.",
        "Left out the unnamed row index.",
        "Numbers have a decimal comma.",
        "Dates are day first.",
        "Read as missing: 'n/a'.",
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n\n3\n4,5\n", "Line 4 has 1 cell, but the table has 2"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "Line 3 has 3 cells"),
        ("a,b\n1,2\n3,4,5\n", "Line 3 has 3 cells"),
        ("a,b\n1,2,3\n4,5,6\n", "Line 2 has 3 cells"),
        ("a,b\nx,y,z\nu,v,w\n", "Line 2 has 3 cells"),
        ("a,b,c\n1,2\n3,4\n", "Line 2 has 2 cells"),
        ("a,b\n1,2\n3", "Line 3 has 1 cell"),
        (CLEAN_CSV + "Zoe Ray", "Line 6 has 1 cell.*`footer`"),
        ('a,b\n1,"x\ny"\n2\n3,z\n', "Line 4 has 1 cell"),
        ('a,b\n1,x\n2,"y\n3,z\n', "Line 3 .* quote"),
        ('a,b\n1,"x\n2,y\n3,"z\n4,w\n', "Line 2 .* quote"),
        (CLEAN_CSV + "Total,300,0.5\n", "Line 6 is labeled 'Total'.*`footer`"),
        ('a,b\n1,"5""\n2,"6""\n', "Line 2 .* quote"),
        ("400,402,404\n0.5,0.25,0.5\n0.75,0.5,0.25\n", "unclear whether line 1.*`header`"),
        ("Readings\n5,1,7\n3,9,2\n", "unclear whether line 1.*`header`"),
        ("a,b,\nx,y,z\nu,v,w\n", "unclear whether line 1.*`header`"),
        ("", "empty"),
        ("\n \n", "empty"),
    ],
)
def test_read_reports_malformed_line(write_file, content, message):
    with pytest.raises(ReadError, match=message):
        read(write_file(content))


@pytest.mark.parametrize("invalid_row", ["7", "7,x,y", "7..,x"])
def test_read_counts_lines_across_blocks_and_multiline_cells(write_file, small_blocks, invalid_row):
    rows = "".join(f'{row},"two\nlines"\n\n' for row in range(300))
    with pytest.raises(ReadError, match="Line 902"):
        read(write_file(f"a,b\n{rows}{invalid_row}\n{rows}"))


def test_read_keeps_quotes_inside_unquoted_cells(write_file, small_blocks):
    frame = read(write_file("size,note\n" + '5" nail,"two\nlines"\n' * 200))
    assert frame.rows() == [('5" nail', "two\nlines")] * 200


def test_read_empty_quote_disables_quoting(write_file):
    path = write_file('id\ttitle\n1\t"Hi" again\n2\t"Open\n')
    with pytest.raises(ReadError, match="`quote`"):
        read(path)
    assert read(path, quote="")["title"].to_list() == ['"Hi" again', '"Open']


@pytest.mark.parametrize(
    ("content", "columns", "height"),
    [
        (ROWS, ["column_1", "column_2", "column_3"], 4),
        ("p,x,s\ne,x,y\np,b,s\n", ["column_1", "column_2", "column_3"], 3),
        ("1.5  2.5\n 3.0 14.5\n", ["column_1", "column_2"], 2),
        ("1,,,\n2,5,4,9\n3,1,4,1\n", ["column_1", "column_2", "column_3", "column_4"], 3),
        ("city,size\nParis,big\nLyon,small\n", ["city", "size"], 2),
        ("Towns\n\ncity,size\nParis,big\nLyon,small\n", ["city", "size"], 2),
        ("land,2015,2016\nPeru,1.5,2.5\nChad,3.5,4.5\n", ["land", "2015", "2016"], 2),
        ("0,1,2\n0.5,1.5,2.5\n0.1,0.2,0.3\n", ["0", "1", "2"], 2),
        ("full name\nAnn Lee\nBob Ray\n", ["full name"], 2),
        ("x\n1,5\n2,25\n", ["x"], 2),
        (",x\n0,1.5\n1,2.5\n", ["x"], 2),
        ("a,b\nx,y\na,b\nu,v\n", ["a", "b"], 2),
        (",x\n2001,1.5\n2002,2.5\n2003,1.5\n2004,0.5\n", ["column_1", "x"], 4),
        ("firm,x\nShell,380\nBP,240\nTotal,200\n", ["firm", "x"], 3),
        ("firm,land,x\nEni,IT,10\nBP,UK,20\nTotal,FR,500\n", ["firm", "land", "x"], 3),
        ("loss,x\n" + "Part,1\nPart,1\nTotal,2\n" + "Total,7\nPart,3\n" * 3, ["loss", "x"], 9),
        ("a,b\nx,1\na,2\n", ["a", "b"], 2),
        ("0,1\n0,1\n0.5,1.5\n0.1,0.2\n", ["0", "1"], 3),
        ("label,0,1\n7,0.5,1.5\n3,0.1,0.2\n", ["label", "0", "1"], 2),
        (",x\n2024-01-01,1.5\n2024-01-02,2.5\n", ["column_1", "x"], 2),
        ("a,a,a_2,,b\n1,5,3,4,2\n", ["a", "a_3", "a_2", "column_4", "b"], 1),
        ("*,^x.*$,a b,年齢\n1,u,3,NA\n2, v,4,5\n", ["*", "^x.*$", "a b", "年齢"], 2),
        ("a,b\nx^2,1\n", ["a", "b"], 1),
        ("text,y\nfoo,1\n#tag of the day,\n", ["text", "y"], 2),
        ('text,y\n"foo\nbar",1\nwords of the day,\n', ["text", "y"], 2),
        (HEADER, ["name", "age", "score"], 0),
        (HEADER + "Zoe,,\n" + ROWS + "Al Ray Junior,,\n", ["name", "age", "score"], 6),
    ],
)
def test_read_detects_header_and_all_rows(write_file, content, columns, height):
    frame = read(write_file(content))
    assert (frame.columns, frame.height) == (columns, height)


def test_read_options_override_detection(write_file):
    path = write_file("400,402,404\n5,2,5\n7,5,2\n")
    assert read(path, header=1).columns == ["400", "402", "404"]
    assert read(path, header=0).height == 3
    assert read(path, header=2, footer=0).columns == ["5", "2", "5_2"]
    assert read(path, header=1, footer=1).rows() == [(5, 2, 5)]
    assert read(write_file("a:b\n1:2\n"), separator=":").rows() == [(1, 2)]
    assert read(write_file("a\tb\n1\t2\n"), separator="tab").rows() == [(1, 2)]
    assert read(write_file(",x\nFiat,1\n"), text="column_1").rows() == [("Fiat", 1)]
    assert read(write_file("junk\n" * 500 + CLEAN_CSV), header=501).height == 4


def test_read_suggests_one_based_header(write_file):
    with pytest.raises(ReadError, match="set the `header` option to 1"):
        read(write_file(CLEAN_CSV), header=0)


def test_read_accepts_scalar_missing_option(write_file):
    assert read(write_file(CLEAN_CSV), missing=45)["age"].null_count() == 1


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_read_requires_explicit_non_utf8_encoding(write_file, small_blocks, encoding):
    path = write_file("city,x\n" + "Paris,1\n" * 20_000 + "Zürich,2\n", encoding=encoding)
    with pytest.raises(ReadError, match="`encoding` option"):
        read(path)
    assert read(path, encoding=encoding).row(-1) == ("Zürich", 2)


@pytest.mark.parametrize(
    "option",
    [
        {"encoding": "klingon"},
        {"encoding": "base64"},
        {"separator": "::"},
        {"separator": '"'},
        {"separator": 3},
        {"quote": "<>"},
        {"quote": 1},
        {"header": -1},
        {"footer": "two"},
        {"decimal": ";"},
        {"date_order": "DMY"},
    ],
)
def test_read_options_rejects_invalid_value(option):
    with pytest.raises(SettingError, match=f"`{next(iter(option))}` option"):
        ReadOptions(**option)


def test_read_rejects_archive_missing_path_and_directory(write_file, tmp_path):
    with pytest.raises(ReadError, match="Extract"):
        read(write_file(b"PK", "t.zip"))
    with pytest.raises(ReadError, match=r"absent\.csv: There is no such file"):
        read(tmp_path / "absent.csv")
    with pytest.raises(ReadError, match="not a file"):
        read(tmp_path)


def test_read_rejects_too_many_columns(write_file):
    with pytest.raises(LimitError, match="columns"):
        read(write_file("a," * MAX_COLUMNS + "a\n" + "1," * MAX_COLUMNS + "1\n"))


def test_read_skips_totals_across_blocks(write_file, small_blocks):
    path = write_file("shop,x\n" + ("a,5\n" * 30 + "Subtotal,150\n") * 20 + "Total,3000\n")
    assert read(path)["x"].to_list() == [5] * 600
    assert read(path, footer=0).height == 621
