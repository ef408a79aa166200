"""Delta and Iceberg tables through a real mount."""

import os
import tarfile

import deltalake
import duckdb
import openpyxl
import pyarrow as pa
import pytest

import fsmount
from tests.support import lakes
from tests.support.lakes import ids_in
from tests.support.needs import IS_LONG
from tests.support.saving import shell
from tests.support.tables import info, read_arrow, read_csv, read_jsonl

ROWS = pa.table({"id": [1, 2, 3], "site": ["a", "a", "b"]})


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tmp_path_factory.mktemp("lakes")


@pytest.fixture(scope="module")
def mounted(module_mount, source):
    return module_mount(source, "writable", "ttl=0")


class Delta:
    def __init__(self, source, name):
        self.name, self._folder = name, source / name
        deltalake.write_deltalake(self._folder, ROWS, partition_by=["site"])

    def delete(self, condition):
        deltalake.DeltaTable(self._folder).delete(condition)

    def ids(self):
        return ids_in(lakes.read_delta(self._folder))


class Iceberg:
    def __init__(self, source, name):
        self.name, catalog = f"n/{name}", lakes.iceberg_catalog(source / "catalog.db", source)
        self._table = catalog.create_table(f"n.{name}", ROWS.schema)
        self._table.append(ROWS)

    def delete(self, condition):
        self._table.refresh().delete(condition)

    def ids(self):
        return ids_in(self._table.refresh().scan().to_arrow())


@pytest.fixture(params=[Delta, Iceberg])
def lake(request, source):
    return request.param(source, f"t{len(list(source.rglob('*')))}")


def test_every_file_follows_another_programs_commit(lake, mounted):
    folder = mounted / lake.name
    assert ids_in(read_arrow(folder)) == [1, 2, 3]
    lake.delete("id = 2")
    assert sorted(read_csv(folder / "data.csv")[1:]) == [["1", "a"], ["3", "b"]]
    assert sorted(row["id"] for row in read_jsonl(folder)) == [1, 3]
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        query = database.execute("SELECT sum(id) FROM read_csv(?)", [str(folder / "data.csv")])
        assert query.fetchall() == [(4,)]
    with tarfile.open(folder / "data.tar") as archive:
        assert len(archive.getnames()) == 4
    first, second = (line.split()[0] for line in (folder / ".history/log.txt").open())
    assert sorted(os.listdir(folder / ".history")) == sorted([first, second, "log.txt"])
    assert ids_in(read_arrow(folder / ".history" / first)) == [1, 2, 3]
    assert not (folder / ".history" / first / "append").exists()
    facts = info(folder)
    assert (facts["rows"], facts["version"]) == (2, second)
    lake.delete("id > 0")
    assert read_csv(folder / "data.csv") == [["id", "site"]]


def test_an_append_is_a_commit_that_can_be_undone(lake, mounted):
    folder = mounted / lake.name
    (folder / "append/new.csv").write_text("id,site\n4,a\n5,c/%20 d\n")
    assert lake.ids() == ids_in(read_arrow(folder)) == [1, 2, 3, 4, 5]
    with pytest.raises(OSError, match=r"Invalid argument|Input/output"):
        (folder / "append/bad.csv").write_text("id,site\nsix,a\n")
    fsmount.undo(mounted.path)
    assert lake.ids() == ids_in(read_arrow(folder)) == [1, 2, 3]
    with pytest.raises(fsmount.Error, match="append them again"):
        fsmount.undo(mounted.path)

    (folder / "append/more.csv").write_text("id,site\n6,a\n7,a\n")
    lake.delete("id = 6")
    with pytest.raises(fsmount.Error, match="has since rewritten or deleted"):
        fsmount.undo(mounted.path)
    assert lake.ids() == [1, 2, 3, 7]


def test_every_kind_of_file_can_be_appended(lake, mounted, tmp_path):
    folder, book = mounted / lake.name, openpyxl.Workbook()
    for row in ["site", "id"], ["007", 6]:
        book.active.append(row)
    book.save(tmp_path / "new.xlsx")
    (folder / "append/new.tsv").write_text("id\tsite\n4\tc, d\n")
    (folder / "append/new.jsonl").write_text('{"site": null, "id": 5}\n')
    (folder / "append/new.xlsx").write_bytes((tmp_path / "new.xlsx").read_bytes())
    assert lake.ids() == [1, 2, 3, 4, 5, 6]
    assert read_arrow(folder).sort_by("id")["site"].to_pylist()[3:] == ["c, d", None, "007"]


def test_nothing_else_reaches_the_tables_own_files(lake, mounted, source):
    def own_files():
        files = (each for each in (source / lake.name).rglob("*") if ".fsmount" not in str(each))
        return {file: file.is_file() and file.read_bytes() for file in files}

    before, folder = own_files(), mounted / lake.name
    one_of_each_kind = {path.suffix: path for path in before}
    for path in before if IS_LONG else (one_of_each_kind[""], one_of_each_kind[".json"]):
        shown = folder / path.relative_to(source / lake.name)
        assert shown.exists()
        attempts = 'echo x > "$1/9.json"; echo x > "$1"; mv "$1" "$1.old"; rm -rf "$1"'
        shell(attempts, shown, check=False)
    shell('echo hello > "$1/notes.txt"', folder)
    assert (folder / "notes.txt").read_text() == "hello\n"
    assert shell('mv "$1" "$1.old" || rmdir "$1"', folder, check=False).returncode
    assert own_files() == before
