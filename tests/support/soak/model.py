"""What the soak's datasets hold, and what a reader may find in them.

Every value tells which version of its region it belongs to, and is a hash of that and its position,
so a misplaced or damaged byte shows. A region has one author, who notes in a shared ledger when
each version was begun, and when it was confirmed or withdrawn.
"""

import io
import itertools
import math
import mmap
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import obstore
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

SMALL = (12, 64, 128)
ARRAYS = {
    "plain": {"shape": SMALL, "chunks": (6, 32, 64)},
    "sharded": {"shape": SMALL, "chunks": (3, 32, 64), "shards": (6, 64, 128)},
    "changing": {"shape": SMALL, "chunks": (3, 32, 64), "shards": (6, 64, 128)},
    "large": {"shape": (24, 512, 512), "chunks": (4, 128, 128)},
}
EDITED = ("plain", "sharded")
BANDS = (range(4), range(4, 8), range(8, 12))
"""The planes of each array writer. Neighbours share chunks and shards."""
ROWS_PER_BATCH = 40
_MOST_VERSIONS = 1 << 12


def values_at(positions, version):
    mixed = (positions + np.asarray(version, np.int64) * 7919) * 2654435761 >> 11
    return (np.asarray(version, np.int64) << 20 | mixed & 0xFFFFF).astype("<u4")


def positions_in(name):
    shape = ARRAYS[name]["shape"]
    return np.arange(math.prod(shape)).reshape(shape)


def versions_of(values, positions):
    versions = values.astype(np.int64) >> 20
    wrong = np.flatnonzero(values != values_at(positions, versions))
    assert not wrong.size, f"{wrong.size} wrong values, the first at {positions.flat[wrong[0]]}"
    return versions


def batch(version):
    ids = np.arange(ROWS_PER_BATCH + version % 7)
    return pa.table({"batch": [version] * len(ids), "id": ids, "value": values_at(ids, version)})


def parquet(version):
    pq.write_table(batch(version), file := io.BytesIO(), row_group_size=16)
    return file.getvalue()


def batches_in(table):
    versions = list(dict.fromkeys(table["batch"].to_pylist()))
    assert table.to_pydict() == pa.concat_tables(map(batch, versions)).to_pydict(), versions
    return versions


def batches_in_csv(data):
    header, *lines = data.decode().splitlines()
    versions = list(dict.fromkeys(int(line.partition(",")[0]) for line in lines))
    rows = pa.concat_tables(map(batch, versions)).to_pylist()
    assert header == "batch,id,value"
    assert lines == ["{batch},{id},{value}".format(**row) for row in rows], versions
    assert data.endswith(b"\n")
    return versions


def fill(objects):
    group = zarr.open_group(zarr.storage.ObjectStore(objects), mode="w")
    for name, layout in ARRAYS.items():
        array = group.create_array(name, dtype="<u4", dimension_names=list("zyx"), **layout)
        array[...] = values_at(positions_in(name), 0)
    for table in ("appended", "replaced"):
        obstore.put(objects, f"{table}/part-0.parquet", parquet(0))


class Signals:
    """How far the run has come, as files that all of its processes see."""

    def __init__(self, folder):
        self._folder = Path(folder)

    def send(self, name):
        (self._folder / name).touch()

    def __contains__(self, name):
        return (self._folder / name).exists()

    def outage(self):
        """The number of the one that is going on, or None."""
        begun = next(n for n in itertools.count() if f"outage {n} begun" not in self) - 1
        return begun if begun >= 0 and f"outage {begun} over" not in self else None


@dataclass(frozen=True)
class Mounted:
    path: str
    ttl: float


class Region:
    """Its ledger is shared with forked processes."""

    def __init__(self, name, author):
        self.name = name
        self.author = author
        """The mount that it is written through, if any."""
        times = np.frombuffer(mmap.mmap(-1, 3 * 8 * _MOST_VERSIONS)).reshape(3, -1)
        times[:] = math.inf
        self.begun, self.confirmed, self.withdrawn = times
        self.begun[0] = self.confirmed[0] = -math.inf

    def begin(self):
        version = int(np.argmax(self.begun))
        self.begun[version] = time.monotonic()
        return version

    def confirmed_by(self, moment):
        return np.flatnonzero(self.confirmed <= moment).tolist()

    def owed_to(self, mount, opened_at):
        """The versions that a file must show, or show something later than."""
        # The kernel and the daemon each remember a name for a tenth of `ttl` more.
        return self.confirmed_by(opened_at - (0 if mount == self.author else 1.2 * mount.ttl))

    def check_exists(self, version, opened_at):
        assert self.begun[version] < math.inf, f"{self.name}: nobody wrote version {version}"
        assert self.withdrawn[version] > opened_at, f"{self.name}: version {version} was refused"

    def check_current(self, version, mount, opened_at):
        self.check_exists(version, opened_at)
        least = max(self.owed_to(mount, opened_at))
        assert version >= least, f"{self.name}: stale version {version} after {least}"
