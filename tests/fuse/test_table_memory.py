"""A table far larger than the budget streams through it, without fragmenting the heap."""

import pyarrow as pa

from fsmount.store.runtime.engine import MIB
from tests.support.large_tables import write_large
from tests.support.mounts import peak_memory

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
