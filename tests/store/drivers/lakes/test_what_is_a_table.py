import importlib.util
import json
import shutil
import sqlite3
import zipfile

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.types import LongType

import fsmount
from fsmount.store.drivers.lakes.deletes import decode_z85
from tests.support import lakes
from tests.support.lakes import ids_in
from tests.support.tables import write
from tests.support.unmounted import Tree

ROWS = pa.table({"id": [1, 2, 3], "site": ["a", "a", "b"]})


def ids_at(source, view="", **options):
    return ids_in(fsmount.open(source, view, **options).to_arrow())


def why_refused(source, view="", **options):
    with pytest.raises(fsmount.Error) as refusal:
        ids_at(source, view, **options)
    return str(refusal.value)


@pytest.fixture
def delta(tmp_path):
    deltalake.write_deltalake(folder := tmp_path / "t", ROWS, partition_by=["site"])
    deltalake.DeltaTable(folder).delete("id = 2")
    return folder


@pytest.fixture
def iceberg(tmp_path):
    """Its catalog is nowhere near it."""
    (tmp_path / "elsewhere").mkdir()
    catalog = lakes.iceberg_catalog(tmp_path / "elsewhere/catalog.db", tmp_path / "house")
    (table := catalog.create_table("n.t", ROWS.schema)).append(ROWS)
    table.delete("id = 2")
    table.folder = tmp_path / "house/n/t"
    return table


def leave_failed_commit(table, database):
    """Its metadata file is written, but the catalog never took it."""
    before = table.metadata_location
    table.append(pa.table({"id": [9], "site": ["z"]}))
    with sqlite3.connect(database) as connection:
        connection.execute("UPDATE iceberg_tables SET metadata_location = ?", [before])
    connection.close()
    table.refresh()


def test_a_partition_of_a_delta_table_is_no_table(delta, engine):
    assert ids_at(delta) == ids_at(delta.parent, "t") == [1, 3]
    part = next((delta / "site=a").iterdir())
    for source, view in (delta.parent, "t/site=a"), (delta / "site=a", ""), (part, ""):
        assert f"inside the Delta table {delta}, " in why_refused(source, view)
    tree = Tree(delta, engine)
    assert "where_COLUMN_eq_VALUE" in json.loads(tree.read("site=a/info.json"))["error"]
    assert tree.read(f"site=a/{part.name}") == part.read_bytes()
    assert tree.read("where_site_eq_a/data.csv") == b'id,site\n1,"a"\n'


def test_the_data_folder_of_an_iceberg_table_is_no_table(iceberg, tmp_path):
    assert ids_at(tmp_path, "house/n/t") == [1, 3]
    for source, view in (tmp_path, "house/n/t/data"), (iceberg.folder / "data", ""):
        assert "inside the Iceberg table" in why_refused(source, view)


def test_without_the_extras_the_reason_names_them(delta, iceberg, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for folder in delta, delta / "site=a":
        assert "pip install 'fsmount[delta]'" in why_refused(folder)
    for folder in iceberg.folder, iceberg.folder / "data":
        assert "pip install 'fsmount[iceberg]'" in why_refused(folder)


def test_no_folder_of_a_hudi_table_is_a_table(tmp_path, engine):
    write(tmp_path / "h/2024/01/a_0-1-1_20240101.parquet", {"id": [1]})
    (tmp_path / "h/.hoodie").mkdir()
    (tmp_path / "h/.hoodie/hoodie.properties").write_text("hoodie.table.name=h\n")
    for folder in "h", "h/2024/01":
        assert "cannot read Hudi, so export" in why_refused(tmp_path / folder)
        assert "cannot read Hudi, so export" in why_refused(tmp_path, folder)
    assert [name for name, _ in Tree(tmp_path, engine).node("h").entries()] == [
        *("info.json", ".hoodie", "2024")
    ]


def test_other_metadata_folders_make_no_lake(tmp_path):
    write(tmp_path / "rows/part-0.parquet", {"id": [1]})
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata/photo.metadata.json").write_text("{}")
    assert ids_at(tmp_path, "rows") == ids_at(tmp_path / "rows") == [1]


def test_a_table_in_a_zip(delta, tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        for file in delta.rglob("*"):
            archive.write(file, file.relative_to(tmp_path))
    assert ids_at(tmp_path / "t.zip") == [1, 3]
    assert "inside the Delta table" in why_refused(tmp_path / "t.zip/site=a")


def test_nothing_is_written_inside_a_table(delta, tmp_path):
    other = fsmount.write_table(tmp_path / "other", [{"id": 7}], {"id": "int64"})
    before = sorted(delta.rglob("*"))
    for attempt in (
        lambda: fsmount.copy(other, delta / "site=a", overwrite=True),
        lambda: fsmount.write_table(delta / "site=c", [{"id": 7}], {"id": "int64"}),
        lambda: fsmount.open(delta / "_delta_log", writable=True),
    ):
        with pytest.raises(fsmount.Error, match="inside the Delta table"):
            attempt()
    with pytest.raises(fsmount.Error, match="not overwritten"):
        fsmount.copy(other, delta, overwrite=True)
    assert sorted(delta.rglob("*")) == before


@pytest.mark.parametrize(
    "path", ["{}/secret.parquet", "file://{}/secret.parquet", "../secret.parquet"]
)
def test_a_delta_log_leads_nowhere_outside_the_source(delta, tmp_path, path):
    write(tmp_path / "secret.parquet", {"id": [42]})
    added = next(lakes.delta_actions(delta, "add")) | {"path": path.format(tmp_path)}
    lakes.commit_to_delta(delta, {"add": added})
    assert "which is outside" in why_refused(delta)
    if "{}" in path:
        assert ids_at(tmp_path, "t") == [1, 3, 42]


def test_a_damaged_delta_table_gives_no_rows(delta):
    lakes.commit_to_delta(delta, {"commitInfo": {}})
    (delta / "_delta_log/00000000000000000001.json").rename(aside := delta.parent / "aside")
    assert "lacks commit 1" in why_refused(delta)
    assert ids_at(delta.parent, "t/.history/0") == [1, 2, 3]
    aside.rename(delta / "_delta_log/00000000000000000001.json")
    deltalake.DeltaTable(delta).vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert "is missing, though the table's log names it" in why_refused(delta, ".history/0")
    features = {"readerFeatures": ["fromTheFuture"], "writerFeatures": ["fromTheFuture"]}
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    lakes.commit_to_delta(delta, {"protocol": versions | features})
    assert "fromTheFuture" in why_refused(delta)


def test_vectors_apply_across_row_groups_and_are_checked(tmp_path):
    deltalake.write_deltalake(
        tmp_path,
        pa.table({"id": range(100)}),
        configuration={"delta.enableDeletionVectors": "true"},
        writer_properties=deltalake.WriterProperties(max_row_group_size=10),
    )
    (path,), deleted = lakes.delta_files(tmp_path), [9, *range(20, 31), 99]
    assert pq.read_metadata(tmp_path / path).num_row_groups == 10
    lakes.delete_by_vector(tmp_path, path, deleted)
    live = [n for n in range(100) if n not in deleted]
    assert fsmount.open(tmp_path, "rows_15-25").to_arrow()["id"].to_pylist() == live[15:25]
    assert fsmount.open(tmp_path, "columns/id").read().tolist() == live
    assert ids_at(tmp_path, "shuffle_1") == live
    (vector,) = (tmp_path / "dv").iterdir()
    vector.write_bytes(vector.read_bytes()[:-6] + bytes(6))
    assert "fails its checksum" in why_refused(tmp_path)


def test_both_endings_of_z85():
    assert decode_z85("HelloWorld") == bytes.fromhex("864fd26fb559f75b")
    assert decode_z85("Hello##031") == bytes.fromhex("864fd26f0100")


def test_iceberg_vectors_and_defaults(iceberg):
    (task,) = iceberg.scan().plan_files()
    iceberg.append(pa.table({"id": [4], "site": ["c"]}))
    lakes.delete_by_puffin(iceberg, task.file, [0])
    iceberg.update_schema().add_column("size", LongType(), default_value=7).commit()
    assert ids_at(iceberg.folder, "where_size_eq_7") == [3, 4]
    ours = fsmount.open(iceberg.folder).to_arrow()
    assert lakes.rows_of(ours) == lakes.rows_of(iceberg.scan().to_arrow())


def test_lake_tables_in_folders_named_like_partitions_are_not_merged(delta, tmp_path):
    shutil.copytree(delta, tmp_path / "all/region=eu")
    assert isinstance(fsmount.open(tmp_path / "all"), fsmount.Group)
    assert ids_at(tmp_path / "all", "region=eu") == [1, 3]


def test_equality_deletes_are_refused_but_not_the_versions_before(iceberg, tmp_path):
    before, (task,) = iceberg.current_snapshot().snapshot_id, iceberg.scan().plan_files()
    lakes.delete_by_position(iceberg, task.file, [0], "EQUALITY_DELETES")
    assert "equality deletes, which pyiceberg cannot apply" in why_refused(iceberg.folder)
    assert ids_at(tmp_path, f"house/n/t/.history/{before}") == [1, 3]


def test_a_copy_of_an_iceberg_table_reads_its_own_files(iceberg, tmp_path):
    shutil.copytree(iceberg.folder, tmp_path / "copy")
    iceberg.append(ROWS)
    assert ids_at(tmp_path, "copy") == [1, 3]
    shutil.rmtree(iceberg.folder)
    assert ids_at(tmp_path / "copy") == [1, 3]


def test_iceberg_metadata_leads_nowhere_outside_the_source(iceberg, tmp_path):
    write(tmp_path / "added.parquet", {"site": ["c"], "id": [42]})
    iceberg.add_files([str(tmp_path / "added.parquet")])
    assert "added.parquet, which is outside the source" in why_refused(iceberg.folder)
    iceberg.update_schema().rename_column("site", "place").commit()
    rows = fsmount.open(tmp_path, "house/n/t/where_id_eq_42").to_arrow()
    assert rows.to_pylist() == [{"id": 42, "place": "c"}]


def test_a_catalog_nearby_says_which_version_is_current(iceberg, tmp_path):
    leave_failed_commit(iceberg, database := tmp_path / "elsewhere/catalog.db")
    shutil.copy(database, tmp_path / "house")
    assert ids_at(iceberg.folder) == [1, 3]
    iceberg.append(ROWS)
    iceberg.append(ROWS)
    assert "moved on without the catalog" in why_refused(iceberg.folder)


def test_rival_versions_are_not_chosen_between(iceberg, tmp_path):
    leave_failed_commit(iceberg, tmp_path / "elsewhere/catalog.db")
    iceberg.delete("id = 1")
    assert "may be its current version; name its catalog" in why_refused(iceberg.folder)
    iceberg.delete("id = 3")
    assert ids_at(iceberg.folder) == []
    iceberg.catalog.drop_table("n.t")
    iceberg.catalog.create_table("n.t", ROWS.schema).append(ROWS)
    assert "may be its current version" in why_refused(iceberg.folder)


def test_a_version_hint_is_only_a_hint(iceberg):
    hint = iceberg.folder / "metadata/version-hint.text"
    first, *_, last = sorted(hint.parent.glob("*.metadata.json"))
    hint.write_text(last.name.removesuffix(".metadata.json"))
    assert ids_at(iceberg.folder) == [1, 3]
    hint.write_text(first.name)
    assert "correct that file" in why_refused(iceberg.folder)
    lakes.as_file_system_table(iceberg.folder)
    hint.write_text("1\n")
    assert ids_at(iceberg.folder) == [1, 3]
    hint.write_text("9")
    assert "lacks version 9" in why_refused(iceberg.folder)
    hint.unlink()
    assert ids_at(iceberg.folder) == [1, 3]


def test_tags_open_by_name(iceberg):
    iceberg.manage_snapshots().create_tag(iceberg.snapshots()[0].snapshot_id, "first").commit()
    assert ids_at(iceberg.folder, ".history/first") == [1, 2, 3]
