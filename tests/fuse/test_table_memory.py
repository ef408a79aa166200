"""A table far larger than the budget streams through it, without fragmenting the heap."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from fsmount.store.runtime.engine import MIB
from tests.support.large_tables import write_large, write_one_group
from tests.support.mounts import peak_memory
from tests.support.tables import read_arrow

MEMORY = 128 * MIB


def test_reading_a_large_table_stays_near_the_budget(tmp_path, mount):
    rows = write_large(tmp_path, 10 * MEMORY)
    mounted = mount(tmp_path, f"memory={MEMORY}")
    (mounted / "rows_0-1/data.csv").read_bytes()
    idle = peak_memory(mounted.pid)
    with pa.OSFile(str(mounted / "data.arrow")) as file:
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
        assert sum(map(len, batches)) == rows
    grown = peak_memory(mounted.pid) - idle
    assert grown < 1.5 * MEMORY


@pytest.mark.parametrize(("kind", "writer"), [("images", "pyarrow"), ("lists", "duckdb")])
def test_a_row_group_that_is_one_huge_page_is_never_held_whole(tmp_path, mount, kind, writer):
    size = 200 * MIB
    rows = write_one_group(path := tmp_path / "t.parquet", kind, size, writer)
    mounted = mount(path, "memory=32M")
    assert (mounted / "info.json").stat().st_size
    idle = peak_memory(mounted.pid)

    def read_shard(number):
        return read_arrow(mounted / f"shard_{number}of8")

    with ThreadPoolExecutor(8) as pool:
        found = pa.concat_tables(pool.map(read_shard, range(8)))
    assert found["x"].cast(rows["x"].type).equals(rows["x"])
    assert peak_memory(mounted.pid) - idle < size
