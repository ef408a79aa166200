"""Tables of any size, for the tests and benchmarks of memory and speed."""

import io

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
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


def _images(size, distinct=None):
    """Each is a .npy of 512 x 512 bytes."""
    np.save(file := io.BytesIO(), np.zeros((512, 512), np.uint8))
    header = np.frombuffer(file.getvalue()[:128], np.uint8)
    count = size // file.tell()
    cells = np.random.default_rng(0).integers(0, 256, (distinct or count, file.tell()), np.uint8)
    cells[:, :128] = header
    images = pa.Array.from_buffers(pa.binary(file.tell()), len(cells), [None, pa.py_buffer(cells)])
    return images.cast(pa.binary()).take(np.arange(count) % len(cells))


def _texts(size):
    numbers = pa.array(np.random.default_rng(0).integers(10**17, 10**18, size // 100))
    return pc.binary_repeat(numbers.cast(pa.string()), 5)


def _lists(size):
    values = np.random.default_rng(0).random(size // 8 // 16 * 16)
    return pa.FixedSizeListArray.from_arrays(values, 16).cast(pa.list_(pa.float64()))


def _numbers(size, columns):
    values = np.random.default_rng(0).integers(0, 10**12, (columns, size // 8 // columns))
    return {f"x{number or ''}": column for number, column in enumerate(values)}


ONE_GROUP_KINDS = {
    "numbers": lambda size: _numbers(size, 1),
    "200 columns": lambda size: _numbers(size, 200),
    "text": lambda size: {"x": _texts(size)},
    "lists": lambda size: {"x": _lists(size)},
    "images": lambda size: {"x": _images(size)},
    "repeated images": lambda size: {"x": _images(size, distinct=3)},
}


def write_one_group(path, kind, size, writer):
    """One row group of about `size` bytes, with its writer's other defaults. Gives its rows.

    It has the column `x` of that kind, and `label`, which counts from 0 to 9 over and over.
    """
    rows = pa.table(ONE_GROUP_KINDS[kind](size))
    rows = rows.append_column("label", pa.array(np.resize(np.arange(10, dtype="i1"), len(rows))))
    if writer == "duckdb":
        one_group = 2 * max(len(rows), 2048)
        with duckdb.connect(config={"threads": 1}) as database:
            database.from_arrow(rows).write_parquet(str(path), row_group_size=one_group)
    else:
        pq.write_table(rows, path, row_group_size=len(rows))
    return rows
