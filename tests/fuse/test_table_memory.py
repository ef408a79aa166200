"""A table far larger than the budget streams through it, without fragmenting the heap."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fsmount.store.runtime.engine import MIB
from tests.support.mounts import peak_memory

MEMORY, ROWS, PARTS = 128 * MIB, 200_000, 20


def test_reading_a_large_table_stays_near_the_budget(tmp_path, mount):
    random = np.random.default_rng(0)
    noise = pa.py_buffer(random.bytes(256 * ROWS))
    rows = pa.table(
        {
            "id": np.arange(ROWS),
            "count": pa.array(random.integers(0, 1000, ROWS), mask=random.random(ROWS) < 0.05),
            "word": [f"word{number}" for number in random.integers(0, 5000, ROWS)],
            "blob": pa.Array.from_buffers(pa.binary(256), ROWS, [None, noise]).cast(pa.binary()),
        }
    )
    pq.write_table(rows, first := tmp_path / "part-00.parquet", row_group_size=50_000)
    for part in range(1, PARTS):
        (tmp_path / f"part-{part:02}.parquet").hardlink_to(first)
    mounted = mount(tmp_path, f"memory={MEMORY}")
    (mounted / "rows_0-1/data.csv").read_bytes()
    idle = peak_memory(mounted.pid)
    with pa.OSFile(str(mounted / "data.arrow")) as file:
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
        assert sum(map(len, batches)) == ROWS * PARTS
    grown = peak_memory(mounted.pid) - idle
    assert grown < 1.5 * MEMORY
