"""A table's data.xlsx, as openpyxl, pandas and LibreOffice read it."""

import datetime
import io
import json
import os
import shutil
import subprocess
import zipfile
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from openpyxl.utils.escape import unescape

from fsmount.errors import NoSuchPathError
from fsmount.formats.tables import xlsx_limits
from fsmount.paths.shelf import INSIDE
from fsmount.store.errors import CorruptDataError
from tests.support.format_samples import store
from tests.support.large_tables import mixed_rows
from tests.support.needs import long_only, require
from tests.support.tables import every_type, info, read_csv, why_absent, write
from tests.support.unmounted import Tree

TEXTS = ["=1+1", "+1", "@A1", "007", "1-2", "TRUE", "#N/A", " a\t\n b ", "<&amp;>", "猫🐈", "'q"]
TEXTS += ["_x0041_", "_x005F_x0041_", "_x41_", "x" * 32_767]
CONTROLS = ["a\x01b\x1f", "_x0041\x02", "\uffff"]
MOMENT = datetime.datetime(2017, 1, 16, 1, 2, 3)
# A value, its type, and the cell: what openpyxl reads, and what LibreOffice shows.
CASES = [
    (True, pa.bool_(), True, "TRUE"),
    (10**15 - 1, pa.int64(), 10**15 - 1, "999999999999999"),
    (-(10**15), pa.int64(), "-1000000000000000", None),
    (775328501684155662, pa.int64(), "775328501684155662", None),
    (2**64 - 1, pa.uint64(), str(2**64 - 1), None),
    (0.1, pa.float32(), 0.1, "0.1"),
    (0.1 + 0.2, pa.float64(), 0.1 + 0.2, "0.3"),
    (float("nan"), pa.float64(), "nan", None),
    (float("-inf"), pa.float64(), "-inf", None),
    (5e-324, pa.float64(), "5e-324", None),
    (Decimal("-1.5"), pa.decimal128(38, 20), -1.5, "-1.5"),
    (Decimal("1.000000000000001"), pa.decimal128(16, 15), "1.000000000000001", None),
    (datetime.date(1900, 3, 1), pa.date32(), datetime.datetime(1900, 3, 1), "1900-03-01"),
    (datetime.date(1900, 2, 28), pa.date32(), "1900-02-28", None),
    (datetime.date(1, 1, 1), pa.date32(), "0001-01-01", None),
    (2_932_897, pa.date32(), "10000-01-01", None),
    (MOMENT, pa.timestamp("ns"), MOMENT, "2017-01-16 01:02:03"),
    (
        -1,
        pa.timestamp("ms"),
        datetime.datetime(1969, 12, 31, 23, 59, 59, 999_000),
        "1969-12-31 23:59:59.999",
    ),
    (1, pa.timestamp("us"), "1970-01-01 00:00:00.000001", None),
    (0, pa.timestamp("ms", "Asia/Tokyo"), "1970-01-01 00:00:00.000Z", None),
    (MOMENT.time(), pa.time64("us"), MOMENT.time(), "01:02:03"),
    ([1, None], pa.list_(pa.int8()), "[1,null]", None),
]


@pytest.fixture(scope="module")
def served(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("xlsx")
    write(root / "texts.parquet", {"=name": [*TEXTS, *CONTROLS, "a\r\nb", "", None]})
    columns = {f"c{n}": pa.array([value, None], kind) for n, (value, kind, *_) in enumerate(CASES)}
    write(root / "typed.parquet", columns)
    write(root / "t/part-0.parquet", mixed_rows(300), row_group_size=70)
    return SimpleNamespace(root=root, mount=module_mount(root, "ttl=0", "writable"))


def cells_of(data):
    assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    return list(openpyxl.load_workbook(io.BytesIO(data))["data"].iter_rows())


def test_text_stays_text(served):
    cells = [cell for (cell,) in cells_of((served.mount / "texts.parquet/data.xlsx").read_bytes())]
    assert {(cell.data_type, cell.number_format) for cell in cells} == {("s", "@")}
    values = [cell.value for cell in cells]
    assert values[: len(TEXTS) + 1] == ["=name", *TEXTS]
    # openpyxl leaves it to its caller to undo the format's escapes.
    assert values[-5:] == ["a_x0001_b_x001F_", "_x0041_x0002_", "_xFFFF_", "a\r\nb", ""]
    assert unescape(values[-5]) == CONTROLS[0]


def test_a_value_is_typed_only_if_excel_would_keep_it(served):
    _, row = cells_of((served.mount / "typed.parquet/data.xlsx").read_bytes())
    assert [cell.value for cell in row] == [case[2] for case in CASES]


@long_only
def test_libreoffice_shows_the_same(served, tmp_path):
    require(shutil.which("soffice"), "LibreOffice")
    profile = f"-env:UserInstallation=file://{tmp_path}/profile"
    as_shown = "csv:Text - txt - csv (StarCalc):44,34,76,1,,0,false,true,true"
    for name in ("texts", "typed"):
        path = served.mount / f"{name}.parquet/data.xlsx"
        command = [
            "soffice",
            profile,
            "--headless",
            "--convert-to",
            as_shown,
            "--outdir",
            name,
            path,
        ]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=240, capture_output=True)
    texts = [text for row in read_csv(tmp_path / "texts/data.csv") for text in row]
    assert texts[: len(TEXTS) + 4] == ["=name", *TEXTS, *CONTROLS]
    assert read_csv(tmp_path / "typed/data.csv")[1] == [shown or v for *_, v, shown in CASES]


def test_pandas_reads_a_view_of_many_pieces(served):
    found = pd.read_excel(served.mount / "t/where_count_gt_500/drop_when/data.xlsx")
    expected = mixed_rows(300).drop_columns("when").filter(pa.compute.field("count") > 500)
    pd.testing.assert_frame_equal(found, expected.to_pandas(), check_exact=True)
    empty = pd.read_excel(served.mount / "t/where_id_lt_0/cols_id+x/data.xlsx")
    assert (len(empty), list(empty)) == (0, ["id", "x"])


def test_every_type_has_a_cell(tmp_path, engine):
    table = write(tmp_path / "t.parquet", every_type())
    names, first, nulls, _ = cells_of(Tree(tmp_path / "t.parquet", engine).read("data.xlsx"))
    assert [cell.value for cell in names] == table.column_names
    assert [n.value for n, cell in zip(names, first, strict=True) if cell.value is None] == [
        "nothing"
    ]
    assert sum(cell.value is not None for cell in nulls) == 2  # the tensor and the row's number


def test_a_workbook_can_be_appended_again(served):
    rows = {"id": [2**60 + 1], "text": ["=1+1"], "day": [datetime.date(1850, 1, 1)], "at": [MOMENT]}
    write(served.root / "again/part-0.parquet", rows)
    folder = served.mount / "again"
    (folder / "append/rows.xlsx").write_bytes((folder / "data.xlsx").read_bytes())
    _, first, second = read_csv(folder / "data.csv")
    assert first == second


@pytest.mark.parametrize("text", ["x" * 32_768, "🐈" * 16_384, ["x" * 20_000] * 2], ids=len)
def test_a_long_cell_is_refused_and_never_listed(served, tmp_path, text):
    write(served.root / f"{tmp_path.name}.parquet", {"n": [1, 2], "a b": [text[:1], text]})
    folder = served.mount / f"{tmp_path.name}.parquet"
    assert "data.xlsx" not in os.listdir(folder)
    assert "32,767 characters" in why_absent(folder / "data.xlsx")
    assert info(folder)["not_offered"]["data.xlsx"]["view"] == "drop_a%20b"
    for view in ("drop_a%20b", "where_n_eq_1"):
        assert "data.xlsx" in os.listdir(folder / view)


def test_too_many_rows_or_columns_are_refused_with_a_view_that_fits(tmp_path, engine, monkeypatch):
    write(tmp_path / "t.parquet", {"n": np.zeros(2**20, "int8"), "m": np.zeros(2**20, "int8")})
    tree = Tree(tmp_path / "t.parquet", engine)
    for view in ("", "where_n_eq_0/"):
        with pytest.raises(NoSuchPathError, match=r"try rows_0-1048575/data\.xlsx"):
            tree.node(f"{view}data.xlsx")
    assert "data.xlsx" not in json.loads(tree.read("info.json"))["formats"]
    assert tree.node("rows_0-1048575/data.xlsx").size_nowait() is None
    monkeypatch.setattr(xlsx_limits, "MOST_COLUMNS", 1)
    with pytest.raises(NoSuchPathError, match="columns, and this has 2; try cols_n"):
        tree.node("data.xlsx")


def test_listing_a_remote_table_reads_no_text(tmp_path, engine, web):
    write(tmp_path / "t.parquet", {"text": [f"{n:100}" for n in range(1000)]})
    tree = Tree(f"{web.url}/t.parquet", engine)
    web.requests.clear()
    assert "data.xlsx" not in dict(tree.top.entries())
    assert not web.requests
    assert len(cells_of(tree.read("data.xlsx"))) == 1001


def test_a_large_sheet_is_in_zip64(tmp_path, engine, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 5000)
    write(tmp_path / "t.parquet", mixed_rows(300))
    data = Tree(tmp_path / "t.parquet", engine).read("data.xlsx")
    assert b"PK\6\6" in data[-200:]
    assert len(cells_of(data)) == 301


def test_text_that_is_not_utf8_is_an_error(tmp_path, engine):
    write(tmp_path / "t.parquet", {"text": pa.array([b"\xff"]).view(pa.string())})
    with pytest.raises(CorruptDataError, match="UTF8"):
        Tree(tmp_path / "t.parquet", engine).read("data.xlsx")


def test_files_stored_under_these_names_still_open(served):
    write(served.root / "kept/part-0.parquet", {"n": [1]})
    store(served.root / "array", np.zeros((2, 2)))
    names = ["kept/data.xlsx", "kept/data.parquet", "kept/rows_0-1.xlsx", "array/data.h5"]
    for folder, name in (each.split("/") for each in names):
        (served.root / folder / INSIDE).mkdir(exist_ok=True, parents=True)
        (served.root / folder / INSIDE / name).write_text("mine")
        assert (served.mount / folder / name).read_text() == "mine"
        assert os.listdir(served.mount / folder).count(name) == 1
    (served.mount / "kept.xlsx").write_text("saved beside it")
    assert (served.root / "kept.xlsx").read_text() == "saved beside it"
    assert len(cells_of((served.mount / "kept/cols_n.xlsx").read_bytes())) == 2
