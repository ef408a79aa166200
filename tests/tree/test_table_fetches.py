"""What a table's files cost, in bytes counted at the server."""

import itertools
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from fsmount.store.runtime.engine import MIB
from tests.support.servers.web import WebServer
from tests.support.tables import info, read_csv, read_jsonl, write
from tests.support.unmounted import Tree, new_engine

GROUPS, GROUP_ROWS = 8, 2000
ROWS = GROUPS * GROUP_ROWS
VALUES = np.random.default_rng(0).normal(size=(49, ROWS))


class Served:
    def __init__(self, server, mounted):
        self._server, self._mounted, self._numbers = server, mounted, itertools.count()
        self.path = server.root / "wide.parquet"
        columns = {"id": range(ROWS)} | {f"c{n}": values for n, values in enumerate(VALUES)}
        write(self.path, columns, row_group_size=GROUP_ROWS)
        self.footer = pq.read_metadata(self.path)

    def cold(self):
        """The table under a name that the mount has not seen."""
        self._name = f"{next(self._numbers)}.parquet"
        os.link(self.path, self._server.root / self._name)
        return self._mounted / self._name

    def check_cost(self, columns, groups):
        """Those column chunks once each, the footer, and the most that a guess at it can add."""
        chunks = [self.footer.row_group(g).column(c) for g in groups for c in columns]
        needed = sum(chunk.total_compressed_size for chunk in chunks) + self.footer.serialized_size
        sent = sum(size for _, key, _, size in self._server.requests if key == self._name)
        assert needed <= sent <= needed + 1024


@pytest.fixture(scope="module")
def served(module_mount, tmp_path_factory):
    with WebServer(tmp_path_factory.mktemp("served")) as server:
        zarr.create_group(server.root)  # without a listing, only a group has members
        yield Served(server, module_mount(server.url))


def test_describing_a_table_costs_its_footer(served):
    folder = served.cold()
    assert info(folder)["rows"] == ROWS
    assert len(os.listdir(folder / "columns")) == 50
    assert (folder / "columns/id/data.npy").stat().st_size > 8 * ROWS
    served.check_cost([], [])


def test_one_column_of_fifty_costs_its_own_bytes_in_every_format(served):
    folder = served.cold()
    np.testing.assert_array_equal(np.load(folder / "columns/c6/data.npy"), VALUES[6])
    served.check_cost([7], range(GROUPS))
    assert [float(cell) for (cell,) in read_csv(folder / "cols_c6.csv")[1:]] == VALUES[6].tolist()
    served.check_cost([7], range(GROUPS))


@pytest.mark.parametrize(
    ("view", "rows", "groups"),
    [
        ("where_id_eq_4500", [4500], [2]),
        ("where_id_ge_3990/where_id_lt_4010", range(3990, 4010), [1, 2]),
        ("where_id_in_5+15000", [5, 15000], [0, 7]),
        ("where_id_lt_0", [], []),
        ("where_id_null", [], []),
        ("rows_3999-4001", [3999, 4000], [1, 2]),
        ("shard_3of8", range(6000, 8000), [3]),
    ],
)
def test_views_skip_the_row_groups_that_they_do_not_need(served, view, rows, groups):
    found = read_jsonl(served.cold() / view / "cols_id+c0")
    assert found == [{"id": row, "c0": VALUES[0, row]} for row in rows]
    served.check_cost([0, 1], groups)


def test_a_cell_costs_one_column_of_one_row_group(served):
    assert float((served.cold() / "columns/c1/cells/9000.txt").read_text()) == VALUES[1, 9000]
    served.check_cost([2], [4])


def test_a_partition_that_is_ruled_out_costs_only_its_footer(bucket, s3_proxy, mount, tmp_path):
    for year in (2020, 2021):
        write(tmp_path / f"year={year}/0.parquet", {"x": VALUES[year % 2]})
    bucket.upload(tmp_path)
    mounted = mount(bucket.url, f"endpoint={s3_proxy.url}")
    assert info(mounted.path)["rows"] == 2 * ROWS
    s3_proxy.requests.clear()
    np.testing.assert_array_equal(np.load(mounted / "where_year_eq_2021/columns/x.npy"), VALUES[1])
    assert [key for _, key in s3_proxy.requests if key] == ["year=2021/0.parquet"]


def test_a_row_group_larger_than_memory_is_fetched_once_even_when_shuffled(web, tmp_path):
    noise = np.random.default_rng(0).bytes(40 * MIB)
    cells = [noise[at : at + 8192] for at in range(0, len(noise), 8192)]
    write(tmp_path / "t.parquet", {"cell": cells}, compression="none", write_batch_size=64)
    with new_engine(tmp_path / "state", memory=32 * MIB, spill_size=256 * MIB) as engine:
        data = Tree(f"{web.url}/t.parquet", engine).read("shuffle_1/data.arrow", step=MIB)
    found = pa.ipc.open_file(data).read_all()["cell"].to_pylist()
    assert found != cells
    assert sorted(found) == sorted(cells)
    assert sum(size for *_, size in web.requests) < 1.02 * len(noise)
