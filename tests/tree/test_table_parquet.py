"""A table's data.parquet, as pandas, pyarrow and DuckDB read it."""

import io
import json
import os
import shutil
from types import SimpleNamespace

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fsmount.errors import NoSuchPathError
from fsmount.formats.tables import parquet
from fsmount.store.runtime.engine import MIB
from tests.support.large_tables import mixed_rows
from tests.support.tables import every_type, info, petastorm_pickle, read_arrow, read_csv, write
from tests.support.unmounted import Tree, new_engine

ROWS = mixed_rows(3000).append_column(
    "nested", pa.array([{"tags": [str(n)] * (n % 3)} if n % 7 else None for n in range(3000)])
)


@pytest.fixture(scope="module")
def served(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("parquet")
    for number in range(2):
        part = ROWS.slice(1500 * number, 1500)
        write(root / f"t/part-{number}.parquet", part, row_group_size=100)
    return SimpleNamespace(root=root, mount=module_mount(root, "ttl=0"))


def test_pandas_pyarrow_and_duckdb_read_a_filter(served):
    path = served.mount / "t/where_count_gt_500/data.parquet"
    expected = ROWS.filter(pa.compute.field("count") > 500)
    assert pq.read_table(path).equals(expected)
    pd.testing.assert_frame_equal(pd.read_parquet(path), expected.to_pandas())
    assert duckdb.sql(f"from '{path}'").to_arrow_table().to_pylist() == expected.to_pylist()
    late = duckdb.sql(f"select count(*) from '{path}' where id >= 2900").fetchall()
    assert late == [(sum(n >= 2900 for n in expected["id"].to_pylist()),)]
    footer = pq.read_metadata(path)
    assert (footer.num_rows, footer.num_row_groups) == (len(expected), 30)
    assert footer.row_group(29).column(0).statistics.max == expected["id"][-1].as_py()


def test_a_filter_with_no_rows_keeps_its_columns(served):
    path = served.mount / "t/where_id_lt_0/data.parquet"
    assert pq.read_table(path).equals(ROWS.slice(0, 0))
    assert duckdb.sql(f"from '{path}'").df().columns.tolist() == ROWS.column_names


@pytest.mark.parametrize("view", ["", "rows_1-3", "shuffle_1", "ngram_2_row"])
def test_every_type_is_as_in_the_arrow_file(served, view):
    write(served.root / "types.parquet", every_type(), row_group_size=2)
    folder = served.mount / "types.parquet" / view
    found, expected = pq.read_table(folder / "data.parquet"), read_arrow(folder)
    assert found.schema.types == expected.schema.types
    assert found.to_pylist() == expected.to_pylist()


def test_types_that_pyarrow_lacks_come_back_in_duckdb(served):
    query = "select n, to_days(n::int) span, {'a': n}::variant v, 'POINT (1 2)'::geometry g"
    duckdb.sql(f"copy ({query} from range(4) r(n)) to '{served.root}/sql.parquet'")
    found = duckdb.sql(f"from '{served.mount / 'sql.parquet'}/where_n_gt_1/data.parquet'")
    expected = duckdb.sql(f"from '{served.root}/sql.parquet' where n > 1")
    assert (found.types, found.fetchall()) == (expected.types, expected.fetchall())


def test_a_frame_keeps_its_index_categories_and_nullable_types(served):
    sizes = pd.Categorical(["s", "l", None, "s"], ["s", "m", "l"], ordered=True)
    columns = {"size": sizes, "id": pd.array([2**60 + 1, None, 3, 4], "Int64")}
    columns["month"] = pd.period_range("2024-01", periods=4, freq="M")
    frame = pd.DataFrame(columns, pd.RangeIndex(10, 14, name="number"))
    frame.to_parquet(served.root / "frame.parquet", row_group_size=2)
    found = pd.read_parquet(served.mount / "frame.parquet/where_size_notnull/data.parquet")
    pd.testing.assert_frame_equal(found, frame[frame["size"].notna()])


def test_only_notes_that_still_hold_are_kept(served):
    notes = {
        "owner": "lab",
        "dataset-toolkit.unischema.v1": petastorm_pickle(2),
        "dataset-toolkit.num_row_groups_per_file.v1": '{"noted.parquet": 2}',
    }
    write(served.root / "noted.parquet", pa.table({"image": [b"a"], "id": [1]}, metadata=notes))
    whole, fewer = (
        pq.read_schema(served.mount / "noted.parquet" / view / "data.parquet").metadata
        for view in ("rows_0-1", "cols_id")
    )
    assert (set(whole), set(fewer)) == ({b"owner", b"fsmount.schema"}, {b"fsmount.schema"})
    assert list(json.loads(fewer[b"fsmount.schema"])["columns"]) == ["id"]


@pytest.mark.parametrize("name", ["data.parquet", "data.xlsx"])
def test_evicted_pieces_come_back_the_same(served, tmp_path, name):
    path, seen = f"rows_50-450/{name}", []
    for number, memory in enumerate((64 * MIB, 512 * MIB)):
        with new_engine(tmp_path / str(number), memory=memory) as engine:
            tree = Tree(served.root / "t", engine)
            seen.append(tree.read(path))
            engine.cache.get_nowait = lambda *_, **__: None
            engine.cache.get = lambda key, make, **_: make()
            seen.append(tree.read(path))
    assert len(set(seen)) == 1


def test_a_real_part_of_that_name_keeps_it(served):
    write(served.root / "own/data.parquet", {"n": [1]})
    write(served.root / "own/more.parquet", {"n": [2]})
    folder = served.mount / "own"
    assert read_csv(folder / "data.parquet/data.csv") == [["n"], ["1"]]
    assert "data.parquet" not in os.listdir(folder)
    view = info(folder)["not_offered"]["data.parquet"]["view"]
    assert pq.read_table(folder / view / "data.parquet")["n"].to_pylist() == [1, 2]


def test_globs_and_copies_have_each_row_once(mount, tmp_path, engine):
    root = tmp_path / "root"
    write(root / "parts/a=1/part-0.parquet", {"n": [1]})
    write(root / "parts/a=2/part-0.parquet", {"n": [2]})
    write(root / "one/train-00000-of-00001.parquet", {"n": [3]})
    write(root / "two/train.parquet", {"n": [4]})
    write(root / "two/test.parquet", {"n": [5]})
    write(root / "hub/data/train-00000-of-00001.parquet", {"n": [6]})
    write(root / "hub/data/test-00000-of-00001.parquet", {"n": [7]})
    write(root / "mixed/train.parquet", {"n": [8]})
    write(root / "mixed/test.parquet", {"n": [9]})
    write(root / "mixed/other.parquet", {"n": [10]})
    mounted = mount(root)
    found = duckdb.sql(f"select n from '{mounted / '**/*.parquet'}' order by n").fetchall()
    assert found == [(n,) for n in range(1, 11)]
    assert pq.read_table(mounted / "hub/data/test/data.parquet")["n"].to_pylist() == [7]

    shutil.copytree(mounted / "parts", tmp_path / "copy", copy_function=shutil.copyfile)
    copy = Tree(tmp_path / "copy", engine)
    assert {name for name, _ in copy.top.entries()} >= set(os.listdir(tmp_path / "copy"))
    assert copy.read("data.parquet/data.csv") == copy.read("data.csv") == b"n,a\n1,1\n2,2\n"


def test_too_large_a_footer_is_refused_with_a_view_that_fits(tmp_path, engine, monkeypatch):
    monkeypatch.setattr(parquet, "MOST_CHUNKS", 7)
    write(tmp_path / "t.parquet", {"a": np.arange(10), "b": np.arange(10)}, row_group_size=2)
    tree = Tree(tmp_path / "t.parquet", engine)
    with pytest.raises(NoSuchPathError, match=r"try rows_0-6/data\.parquet"):
        tree.node("data.parquet")
    assert len(pq.read_table(io.BytesIO(tree.read("rows_0-6/data.parquet")))) == 6
    assert len(pq.read_table(io.BytesIO(tree.read("where_a_gt_5/data.parquet")))) == 4
