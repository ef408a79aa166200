"""Cold reads of a table's files by another process, beside pyarrow in-process."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import harness
from tests.support.large_tables import mixed_rows

COLUMN_ROWS = 32_000_000
CSV_ROWS = 3_000_000
ROUNDS = 5


def one_column() -> float:
    values = np.random.default_rng(0).normal(size=COLUMN_ROWS)
    with harness.scratch() as folder:
        path = folder / "numbers.parquet"
        pq.write_table(pa.table({"id": np.arange(COLUMN_ROWS), "x": values}), path)

        def through_mount() -> float:
            with harness.fresh_mount(path) as mount:
                return harness.time_read(mount / "columns/x/data.npy", values)

        def in_process() -> float:
            return harness.timed(lambda: pq.read_table(path, columns=["x"])["x"].to_numpy())

        return harness.compare("columns/x/data.npy", through_mount, in_process, ROUNDS)


def first_csv() -> float:
    with harness.scratch() as folder:
        path = folder / "mixed.parquet"
        pq.write_table(mixed_rows(CSV_ROWS), path, row_group_size=250_000)
        pyarrow.csv.write_csv(pq.read_table(path), sink := pa.BufferOutputStream())
        lines = np.frombuffer(sink.getvalue().to_pybytes().partition(b"\n")[2], np.uint8)
        header = len(",".join(pq.read_schema(path).names)) + 1

        def through_mount() -> float:
            with harness.fresh_mount(path) as mount:
                return harness.time_read(mount / "data.csv", lines, header=header)

        def in_process() -> float:
            return harness.timed(lambda: pyarrow.csv.write_csv(pq.read_table(path), "/dev/null"))

        return harness.compare("a first read of data.csv", through_mount, in_process, ROUNDS)


def main() -> None:
    harness.verdict("a column as .npy, x pyarrow's read", one_column(), at_least=0.6)
    harness.verdict("a first data.csv, x pyarrow's read and write_csv", first_csv(), at_least=0.4)


if __name__ == "__main__":
    main()
