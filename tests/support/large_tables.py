"""Tables of any size, for the tests and benchmarks of memory and speed."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def mixed_rows(count, seed=0):
    random = np.random.default_rng(seed)
    words = pa.array([f"word{number}" for number in range(5000)])
    return pa.table(
        {
            "id": np.arange(count),
            "x": random.normal(size=count),
            "count": pa.array(random.integers(0, 1000, count), mask=random.random(count) < 0.05),
            "word": words.take(random.integers(0, len(words), count)),
            "when": random.integers(10**15, 2 * 10**15, count).astype("M8[us]"),
        }
    )


def write_large(folder, size):
    """At least `size` bytes once decoded, as hard links to one part. Gives the number of rows."""
    rows = mixed_rows(200_000)
    noise = np.random.default_rng(0).bytes(256 * len(rows))
    blobs = pa.Array.from_buffers(pa.binary(256), len(rows), [None, pa.py_buffer(noise)])
    rows = rows.append_column("blob", blobs.cast(pa.binary()))
    pq.write_table(rows, first := folder / "part-00.parquet", row_group_size=50_000)
    parts = -(-size // rows.nbytes)
    for part in range(1, parts):
        (folder / f"part-{part:02}.parquet").hardlink_to(first)
    return parts * len(rows)
