"""A row has one key, though a filter leaves other files unopened."""

import io
import tarfile

import deltalake
import pyarrow as pa

from tests.support import lakes
from tests.support.unmounted import Tree, new_engine

ROWS = pa.table({"id": range(6), "split": ["train"] * 3 + ["test"] * 3})


def keys_in(folder, view=""):
    with new_engine(folder.parent / "state", memory=1 << 28) as engine:
        data = Tree(folder, engine).read(f"{view}/cols_id/data.tar")
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {int(archive.extractfile(m).read()): m.name.partition(".")[0] for m in archive}


def check(folder, ids):
    everything = keys_in(folder)
    assert sorted(everything) == ids
    assert len(set(everything.values())) == len(ids)
    views = ["where_split_eq_train", "where_split_eq_test/where_id_ge_0/shuffle_1"]
    assert keys_in(folder, views[0]) | keys_in(folder, views[1]) == everything
    return everything


def test_delta(tmp_path):
    settings = {"delta.enableDeletionVectors": "true"}
    folder = tmp_path / "t"
    deltalake.write_deltalake(folder, ROWS, partition_by=["split"], configuration=settings)
    test, train = sorted(lakes.delta_files(folder))
    lakes.delete_by_vector(folder, train, [1])
    everything = check(folder, [0, 2, 3, 4, 5])
    (folder / test).unlink()
    assert keys_in(folder, "where_split_eq_train") == {n: everything[n] for n in (0, 2)}


def test_a_delta_log_without_row_counts(tmp_path):
    deltalake.write_deltalake(folder := tmp_path / "t", ROWS, partition_by=["split"])
    added = [{"add": add | {"stats": None}} for add in lakes.delta_actions(folder, "add")]
    lakes.commit_to_delta(folder, *added)
    check(folder, [*range(6)])


def test_iceberg(tmp_path):
    catalog = lakes.iceberg_catalog(tmp_path / "catalog.db", tmp_path)
    table, folder = catalog.create_table("n.t", ROWS.schema), tmp_path / "n/t"
    table.update_spec().add_identity("split").commit()
    table.append(ROWS)
    (task,) = table.scan("split = 'train'").plan_files()
    lakes.delete_by_position(table, task.file, [1])
    everything = check(folder, [0, 2, 3, 4, 5])
    next(folder.glob("data/split=test/*.parquet")).unlink()
    assert keys_in(folder, "where_split_eq_train") == {n: everything[n] for n in (0, 2)}
