"""Files of new rows as people save them, read against a table with no mount."""

import datetime
import decimal
import io
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fsmount.store.errors import EngineError
from fsmount.store.writing.tables import incoming, incoming_csv, incoming_xlsx
from tests.support import volumes

DAY, OTHER_DAY = datetime.date(2024, 1, 13), datetime.date(2024, 2, 1)
MOMENT = datetime.datetime(2024, 1, 13, 14, 5)
COLUMNS = {"id": "int64", "full_name": "string", "day": "date32"}
ROWS = [(1, 'a, "b"', DAY), (2, "NA", None)]


@pytest.fixture
def read(tmp_path, engine):
    def read(content, suffix="csv", columns=COLUMNS):
        (tmp_path / "table").mkdir(exist_ok=True)
        pq.write_table(pa.schema(columns.items()).empty_table(), tmp_path / "table/0.parquet")
        table = volumes.catalog_of(engine, tmp_path / "table").open("")
        (tmp_path / "new").write_bytes(content.encode() if type(content) is str else content)
        batches = incoming.read_rows(tmp_path / "new", suffix, table)
        return [tuple(row.values()) for rows in batches for row in rows.to_pylist()]

    return read


@pytest.fixture
def read_column(read):
    def read_column(kind, texts, delimiter=","):
        lines = [f"n{delimiter}v", *(f'0{delimiter}"{text}"' for text in texts)]
        return [value for _, value in read("\n".join(lines), "csv", {"n": "int8", "v": kind})]

    return read_column


def workbook(*sheets, change=None):
    """Each sheet is rows of values, or of pairs of a value and its format."""

    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet() if number else book.active
        for y, row in enumerate(rows, 1):
            for x, given in enumerate(row, 1):
                cell = sheet.cell(y, x, given[0] if type(given) is tuple else given)
                if type(given) is tuple:
                    cell.number_format = given[1]
    if change:
        change(book)
    book.save(file := io.BytesIO())
    return file.getvalue()


def with_xml(content, *replacements):
    source, file = zipfile.ZipFile(io.BytesIO(content)), io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in source.namelist():
            data = source.read(name)
            for old, new in replacements:
                data = data.replace(old, new)
            archive.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        ',id,full_name,day\n0,1,"a, ""b""",2024-01-13\n1,2,NA,\n',
        '"","id","full_name","day"\n"1",1,"a, ""b""",2024-01-13\n"2",2,"NA",NA\n',
        ',Unnamed: 0,id,full_name,day\n0,5,1,"a, ""b""",2024-01-13\n1,6,2,NA,\n',
        'id, full_name, day\n1, "a, ""b""", 2024-01-13\n2, NA, \n',
        '"id", "full_name", "day"\r\n1, "a, ""b""", 2024-01-13\r\n2, NA,\r\n',
        'id | full_name  | day\n1  | "a, ""b""" | 2024-01-13\n2  | NA         |\n',
        ',,\nID,Full Name,Day\n,,\n1,"a, ""b""",2024-01-13\n , ,\n,\n\n2,NA,\n,,,,\n',
        'id\tfull_name\tday\n1\ta, "b"\t13 Jan 2024\n2\tNA\t\n',
    ],
)
def test_delimited_text(read, text):
    assert read(text) == ROWS


def test_one_column_takes_its_separator_from_the_suffix(read):
    assert read('v\n5" disk, blue\n\n', "tsv", {"v": "string"}) == [('5" disk, blue',)]


def test_quotes_that_enclose_no_cell_are_never_dropped(read):
    assert read('id,full_name,day\n1,5" disk,\n2,"a,b",\n')[0][1] == '5" disk'
    assert read('id\tfull_name\tday\n1\t"Hi" I said\t\n', "tsv")[0][1] == '"Hi" I said'
    with pytest.raises(EngineError, match="closed in the middle of a cell"):
        read('id,full_name,day\n1,"Hi" I said,\n')


def test_spaces_stay_where_the_header_has_none_or_quotes_hold_them(read):
    assert read("id,full_name,day\n1, a ,\n")[0][1] == " a "
    assert read('id, full_name, day\n1, " a,  b\n, c",\n')[0][1] == " a,  b\n, c"


def test_a_table_with_an_index_column_takes_rows_with_or_without_one(read):
    columns = {"v": "int8", "__index_level_0__": "string"}
    assert read(",v\nx,1\n", "csv", columns) == [(1, "x")]
    assert read("v\n1\n", "csv", columns) == [(1, None)]


def test_an_index_of_names_is_not_dropped(read):
    with pytest.raises(EngineError, match="column 1 has no name, but has the value 'Oslo'"):
        read(",id,full_name,day\nOslo,1,a,\n")
    pq.write_table(pa.table({"v": [1], "__index_level_0__": ["Oslo"]}), file := io.BytesIO())
    with pytest.raises(EngineError, match="no column for its index"):
        read(file.getvalue(), "parquet", {"v": "int64"})


@pytest.mark.parametrize(
    ("kind", "texts", "expected"),
    [
        ("date32", ["01.02.2024", "13. 1. 2024"], [OTHER_DAY, DAY]),
        ("date32", ["2/1/2024", "1/13/2024"], [OTHER_DAY, DAY]),
        ("date32", ["2024-02-01", "13-01-2024", "NaT"], [OTHER_DAY, DAY, None]),
        ("date32", ["01/01/2024"], [datetime.date(2024, 1, 1)]),
        ("date32", ["1 Feb 2024", "13-JAN-2024", "13JAN2024"], [OTHER_DAY, DAY, DAY]),
        ("date32", ["Feb. 1, 2024", "Saturday, January 13th 2024"], [OTHER_DAY, DAY]),
        ("date32", ["20240113", "2024-Jan-13"], [DAY, DAY]),
        ("timestamp[ms]", ["13.01.2024 14:05", "13 Jan 2024, 2:05 pm"], [MOMENT, MOMENT]),
        ("timestamp[ms]", ["1/13/2024 12:05:00 AM"], [MOMENT.replace(hour=0)]),
        (
            pa.timestamp("ms", "UTC"),
            ["Sat, 13 Jan 2024 14:05:00 GMT", "13 Jan 2024 15:05:00 +0100"],
            [MOMENT.replace(tzinfo=datetime.UTC)] * 2,
        ),
        ("time32[ms]", ["12:30 PM", "1:30 PM"], [datetime.time(12, 30), datetime.time(13, 30)]),
        ("double", ["1,234", "2.5", "1,234,567.5"], [1234, 2.5, 1234567.5]),
        ("double", ["1,234", "2,5", "1.234,5", "1 234,5"], [1.234, 2.5, 1234.5, 1234.5]),
        ("double", ["1.234", "(2)", "3-", "\u22124", "#N/A"], [1.234, -2, -3, -4, None]),
        ("int64", ["1,234", "1,000", "nan"], [1234, 1000, None]),
        ("bool", ["Yes", "F", "TRUE", "null"], [True, False, True, None]),
        ("string", ["NA", "13.01.2024", "1,5"], ["NA", "13.01.2024", "1,5"]),
    ],
)
def test_a_column_that_can_be_read_in_one_way(read_column, kind, texts, expected):
    assert read_column(kind, texts) == expected


@pytest.mark.parametrize(
    ("kind", "texts", "reason"),
    [
        ("date32", ["1.1.2024", "01.02.2024"], r"'01.02.2024' \(data row 2\) may have its day or"),
        ("date32", ["13/01/2024", "01/13/2024"], r"row 1\) has its day first, but '01/13/2024'"),
        ("date32", ["13-Jan-24"], "with the year in full"),
        ("date32", ["31 Feb 2024"], "data row 1"),
        ("date32", ["Jan 2024"], "data row 1"),
        ("timestamp[ms]", ["13 Jan 2024 13:05 PM"], "data row 1"),
        (pa.timestamp("ms", "UTC"), ["13 Jan 2024 14:05"], "with a zone"),
        ("double", ["1,234"], "may part decimals or thousands"),
        ("double", ["1,5", "2.5"], "data row 1"),
        ("int64", ["1,000"], "may part decimals or thousands"),
        ("int64", ["1.234"], "data row 1"),
    ],
)
def test_a_column_that_cannot(read_column, kind, texts, reason):
    with pytest.raises(EngineError, match=reason):
        read_column(kind, texts)


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [("int64", "3.000", None), ("double", "1.234", None), ("int64", "1,250", None),
     ("int64", "1.234", 1234), ("double", "1.25", 1.25)],
)  # fmt: skip
def test_a_decimal_comma_in_one_column_speaks_for_the_others(read, kind, text, expected):
    arguments = f"n\tf\n{text}\t1,5\n", "tsv", {"n": kind, "f": "double"}
    if expected:
        assert read(*arguments) == [(expected, 1.5)]
    else:
        with pytest.raises(EngineError, match="may part decimals or thousands"):
            read(*arguments)


@pytest.mark.parametrize(
    "text", ["[1. 2. ... 9.]", "[0.33333333 1.]", "[1, 2 3]", "[1-2]", "[a, b]", "[1. 2.", "[1.] 2"]
)
def test_printed_lists_that_are_not_whole_or_plain(read_column, text):
    with pytest.raises(EngineError, match="write it as JSON, or append Parquet"):
        read_column(pa.list_(pa.float64()), [text])


def test_the_last_rows_of_a_long_file_settle_its_first(read_column, monkeypatch):
    monkeypatch.setattr(incoming_csv, "_BLOCK_BYTES", 256)
    assert read_column("date32", ["2/1/2024"] * 99 + ["1/13/2024"]) == [OTHER_DAY] * 99 + [DAY]
    with pytest.raises(EngineError, match=r"data row 100\) its month"):
        read_column("date32", ["13/1/2024"] * 99 + ["1/13/2024"])


@pytest.mark.parametrize(("suffix", "text"), [("csv", "\ufeff\n \n"), ("jsonl", "\n{}\n")])
def test_a_file_with_nothing_in_it_is_empty(read, suffix, text):
    with pytest.raises(EngineError, match="it is empty"):
        read(text, suffix)


def test_json_lines_keep_every_digit(read):
    columns = {"n": "uint64", "price": pa.decimal128(30, 3), "day": "date32"}
    text = '{"n": 18446744073709551615, "price": 1.234, "day": "13.01.2024"}\n\n{"price": "2,5"}'
    prices = [*map(decimal.Decimal, ("1.234", "2.5"))]
    assert read(text, "jsonl", columns) == [(2**64 - 1, prices[0], DAY), (None, prices[1], None)]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"id": 1, "full_name": "a"}', "lacks column 'day'"),
        ('{"id": 1, "name": "a"}', "the table has no column 'name'"),
        ('{"id": 1, "id": 2}', "line 1 .* a key twice"),
        ('{"id": 1}\n{"id": 2', "line 2 is not one JSON object"),
        ('[{"id": 1}]', "line 1 is not an object"),
        ('{"id": 1, "full_name": ["a"], "day": null}', "column 'full_name'"),
        ('{"id": 1, "full_name": "a", "day": 1705104000000}', 'date_format="iso"'),
    ],
)
def test_json_lines_that_do_not_fit(read, text, reason):
    with pytest.raises(EngineError, match=reason):
        read(text, "jsonl")


def test_the_sheet_with_the_columns_is_found_among_notes_and_empty_cells(read):
    rows = [["Visits"], [], [None, *COLUMNS, ""], [None, *ROWS[0]], [], [None, " 2", "NA"]]
    padded = [*rows, [(None, "0.00")] * 9, [" "]]
    assert read(workbook([["Read me"], ["id"]], padded, []), "xlsx") == ROWS


@pytest.mark.parametrize(
    ("kind", "cells", "expected"),
    [
        ("string", [7, (7, "000"), "a_x000D_", (DAY, "yyyy-mm-dd")], ["7", "007", "a\r", str(DAY)]),
        ("double", [1.234, "2,5", (0.25, "0%")], [1.234, 2.5, 0.25]),
        (pa.decimal128(5, 2), [0.1 + 0.7], [decimal.Decimal("0.8")]),
        ("int64", [3.0, "9007199254740993"], [3, 2**53 + 1]),
        ("bool", [True, 0], [True, False]),
        ("date32", [OTHER_DAY, "13.01.2024"], [OTHER_DAY, DAY]),
        ("timestamp[ms]", [MOMENT], [MOMENT]),
        ("time32[ms]", [MOMENT.time()], [MOMENT.time()]),
        ("duration[ms]", [datetime.timedelta(hours=30)], [datetime.timedelta(hours=30)]),
    ],
)
def test_cells_of_a_workbook(read, kind, cells, expected):
    content = workbook([["v"], *([cell] for cell in cells)])
    assert [value for (value,) in read(content, "xlsx", {"v": kind})] == expected


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ([10**16, "a", DAY], "A2 has a number that may have lost digits"),
        ([1, (DAY, "d-mmm"), DAY], "B2 has a date"),
        ([1, (0.5, "0%"), DAY], "B2 has a number in the format 0%"),
        ([1, "#REF!", DAY], "B2 has the error #REF!"),
        ([1, "a", 45304], "C2 has the number 45304"),
        ([1, "a", DAY, None, "note"], "E2 has a value, but no name"),
        (["=1+1", "a", DAY], "the formula in cell A2 has not been computed"),
    ],
)
def test_cells_that_may_not_be_what_was_typed(read, row, reason):
    with pytest.raises(EngineError, match=reason):
        read(workbook([COLUMNS, row]), "xlsx")


def test_a_formula_gives_the_result_that_a_spreadsheet_program_stored(read):
    content = workbook([COLUMNS, ROWS[0], ["=A2+1", "NA"]])
    stored = [(b"</f><v />", b"</f><v>2</v>"), (b"</f><v></v>", b"</f><v>2</v>")]
    assert read(with_xml(content, *stored, (b'fullCalcOnLoad="1"', b"")), "xlsx") == ROWS
    with pytest.raises(EngineError, match="has not been computed"):
        read(with_xml(content, *stored), "xlsx")


def test_workbooks_that_would_lose_rows_or_values(read):
    with pytest.raises(EngineError, match="sheets 'Sheet' and 'Sheet1' both have"):
        read(workbook([COLUMNS, *ROWS], [["id", "full_name", "date"], *ROWS]), "xlsx")
    merged = workbook([COLUMNS, *ROWS], change=lambda book: book.active.merge_cells("C2:C3"))
    with pytest.raises(EngineError, match="C2:C3 are merged"):
        read(merged, "xlsx")
    with pytest.raises(EngineError, match=r"cannot be read as a \.xlsx"):
        read(merged[:-40], "xlsx")
    with pytest.raises(EngineError, match="it is empty"):
        read(workbook([]), "xlsx")


def test_the_limits_of_a_workbook(read, engine, monkeypatch):
    content = workbook([COLUMNS, *ROWS])
    monkeypatch.setattr(incoming_xlsx, "MOST_CELLS", 9)
    with pytest.raises(EngineError, match="limit of 9 cells"):
        read(content, "xlsx")
    with zipfile.ZipFile(file := io.BytesIO(content), "a") as archive:
        archive.writestr("large", b"")
        archive.getinfo("large").file_size = engine.working_memory
    with pytest.raises(EngineError, match="unzipped, it is over the limit"):
        read(file.getvalue(), "xlsx")
