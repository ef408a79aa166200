"""The soak's readers and writers, a process each. Run as a program, it prints what they did.

An error from the mount is an honest answer while the server misbehaves. Wrong data never is.
"""

import contextlib
import errno
import gc
import io
import json
import mmap
import multiprocessing
import os
import random
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
import obstore
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from zarr.buffer.cpu import Buffer

from fsmount import mount_table
from tests.support.saving import eventually
from tests.support.servers import s3
from tests.support.soak import model

READERS = 32
_VIEWS = {
    "data.npy": np.s_[:],
    "data.raw": np.s_[:],
    "flip_y/data.raw": np.s_[:, ::-1],
    "z_3-10/x_5-100/data.npy": np.s_[3:10, :, 5:100],
}
_PRIVATE_VIEWS = {"flip_x/data.raw": np.s_[:, :, ::-1]}
_TABLE_FORMATS = ("arrow", "csv")
# EFAULT is a system call's word for what would be SIGBUS in a program's own code.
_HONEST_ERRORS = (errno.EIO, errno.EFAULT)


class Client:
    def __init__(self, plan, regions, mount, number):
        self.plan, self.regions, self.mount = plan, regions, mount
        self.random = random.Random(f"{plan['seed']} {number}")
        self.number = number
        self.counts = Counter()
        self.signals = model.Signals(plan["signals"])
        self.doing = ""

    def run(self):
        self.scratch = os.memfd_create("scratch")
        self.objects = s3.objects_in(self.plan["endpoint"], self.plan["bucket"])
        try:
            while "calm" not in self.signals:
                time.sleep(self.random.uniform(0, self.plan["pause"]))
                self.counts[f"{type(self).__name__} {'done' if self.act() else 'failed'}"] += 1
        finally:
            self.signals.send(f"client {self.number} rests")
        eventually(lambda: "healed" in self.signals, 200)
        assert self.act_last(), "it still fails, though the server has recovered"
        self.finish()

    def act_last(self):
        return self.act()

    def finish(self):
        pass

    def succeeds(self, action, *arguments):
        try:
            action(*arguments)
        except OSError as error:
            if error.errno not in _HONEST_ERRORS:
                raise
            return False
        return True

    @contextlib.contextmanager
    def opened(self, name, flags=os.O_RDONLY):
        self.doing = f"{self.mount.path}/{name}"
        descriptor = os.open(self.mount.path, os.O_PATH)
        *folders, file = name.split("/")
        # A step at a time, as each is a request with a deadline of its own.
        for step, mode in (*((folder, os.O_PATH) for folder in folders), (file, flags)):
            parent = descriptor
            try:
                descriptor = os.open(step, mode, dir_fd=parent)
            finally:
                os.close(parent)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def stored(self, name):
        return zarr.open_array(zarr.storage.ObjectStore(self.objects), path=name, zarr_format=3)


class Reader(Client):
    views = _VIEWS

    def act(self):
        name = self.random.choice([*model.ARRAYS, "appended", "replaced"])
        return self.succeeds(self.read_array if name in model.ARRAYS else self.read_table, name)

    def act_last(self):
        """The read that finds a part replaced may fail. No later one may."""
        for suffix in _TABLE_FORMATS:
            self.succeeds(self.read_table, "replaced", suffix)
            self.read_table("replaced", suffix)
        return self.act()

    def fetch(self, descriptor, start, stop):
        data = b""
        while (at := start + len(data)) < stop:
            data += (piece := self.fetch_some(descriptor, at, min(stop, at + (64 << 10))))
            assert piece, f"the file ends early, at {at}"
        return data

    def fetch_some(self, descriptor, start, stop):
        return os.pread(descriptor, stop - start, start)

    def read_array(self, name):
        view = self.random.choice(list(self.views))
        positions = _POSITIONS[name][self.views[view]]
        first = self.random.randrange(positions.size)
        wanted = positions.flat[first : first + self.random.choice([1, 1000, 30_000, 100_000])]
        opened_at = time.monotonic()
        with self.opened(f"{name}/{view}") as descriptor:
            start = os.fstat(descriptor).st_size - 4 * positions.size
            header = io.BytesIO(self.fetch(descriptor, 0, start))
            data = self.fetch(descriptor, start + 4 * first, start + 4 * (first + wanted.size))
        if view.endswith(".npy"):
            assert np.lib.format.read_magic(header) == (1, 0)
            assert np.lib.format.read_array_header_1_0(header) == (positions.shape, False, "<u4")
        assert not header.read()
        versions = model.versions_of(np.frombuffer(data, "<u4"), wanted)
        bands = wanted // _POSITIONS[name][model.BANDS[0]].size * (name in model.EDITED)
        for band in np.unique(bands).tolist():
            for version in np.unique(versions[bands == band]).tolist():
                self.regions[name, band].check_current(version, self.mount, opened_at)

    def read_table(self, name, suffix=None):
        suffix = suffix or self.random.choice(_TABLE_FORMATS)
        opened_at = time.monotonic()
        with self.opened(f"{name}/data.{suffix}") as descriptor:
            data = self.fetch(descriptor, 0, os.fstat(descriptor).st_size)
        if suffix == "csv":
            versions = model.batches_in_csv(data)
        else:
            versions = model.batches_in(pa.ipc.open_file(data).read_all())
        region = self.regions[name, 0]
        if name == "replaced":
            (version,) = versions
            region.check_current(version, self.mount, opened_at)
            return
        assert set(versions) >= set(region.owed_to(self.mount, opened_at)), versions
        for version in versions:
            region.check_exists(version, opened_at)


class MappingReader(Reader):
    def fetch_some(self, descriptor, start, stop):
        """The kernel copies out of the mapping for us, so a failed fault does not kill us."""
        with (
            mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) as pages,
            memoryview(pages)[start : min(stop, start + mmap.PAGESIZE * 4)] as part,
        ):
            size = os.pwrite(self.scratch, part, 0)
        return os.pread(self.scratch, size, 0)


class LoneReader(Reader):
    """Nobody shares its file. Others can wait in the kernel for one stalled page after another."""

    views = _PRIVATE_VIEWS

    def act(self):
        outage = self.signals.outage()
        is_done = self.succeeds(self.read_array, "large")
        if not is_done and outage is not None and outage == self.signals.outage():
            self.signals.send(f"outage {outage} reported with ttl {self.mount.ttl}")
        return is_done


class Writer(Client):
    """Holds the server itself to account, before every commit and after every failure."""

    def act(self):
        region = self.random.choice(self.own_regions())
        self.check_nothing_lost(region)
        version = region.begin()
        self.is_written = False
        if is_done := self.succeeds(self.write, region, version):
            region.confirmed[version] = time.monotonic()
        else:
            self.settle(region, version)
        return is_done

    def settle(self, region, version):
        """After an error it was refused and changed nothing, or else it is finished in full."""

        def report_once_idle():
            commits = mount_table.ask(Path(self.mount.path), "status", timeout=30)["commits"]
            is_ours = any(commit["pid"] == os.getpid() for commit in commits["pending"])
            return not commits["active"] and not is_ours and commits

        refusals = eventually(report_once_idle)["refused"]
        is_refused = any(
            refusal["pid"] == os.getpid()
            and refusal["time"] - time.time() + time.monotonic() > region.begun[version]
            for refusal in refusals
        )
        is_kept = self.is_written and not is_refused
        (region.confirmed if is_kept else region.withdrawn)[version] = time.monotonic()
        self.counts["finished later" if is_kept else "refused"] += 1
        self.check_nothing_lost(region)

    def finish(self):
        for region in self.own_regions():
            self.check_nothing_lost(region)


class ArrayWriter(Writer):
    def own_regions(self):
        return [self.regions[name, self.band] for name in model.EDITED]

    def check_nothing_lost(self, region):
        planes = model.BANDS[self.band]
        values = self.downloaded(region.name)[planes.start : planes.stop]
        found = np.unique(model.versions_of(values, _POSITIONS[region.name][planes])).tolist()
        latest = max(region.confirmed_by(time.monotonic()))
        assert found == [latest], f"{region.name} holds versions {found}, not {latest}"

    def downloaded(self, name):
        """zarr-python would read a shard by ranges, unaware that it has been replaced meanwhile."""
        keys = (meta["path"] for meta in obstore.list(self.objects, name).collect())
        keys = (key for key in keys if "/.fsmount" not in key)  # a marker lasts only a commit
        objects = {
            key: Buffer.from_bytes(bytes(obstore.get(self.objects, key).bytes())) for key in keys
        }
        return zarr.open_array(zarr.storage.MemoryStore(objects), path=name, zarr_format=3)

    def values(self, region, version):
        return model.values_at(_POSITIONS[region.name][model.BANDS[self.band]], version)


class InPlaceWriter(ArrayWriter):
    band = 0

    def write(self, region, version):
        with self.opened(f"{region.name}/data.raw", os.O_WRONLY) as descriptor:
            for plane in self.values(region, version):
                assert os.write(descriptor, plane.data) == plane.nbytes
            self.is_written = True
            if version % 2:
                os.fsync(descriptor)


class MappingWriter(ArrayWriter):
    band = 1

    def write(self, region, version):
        data = self.values(region, version).tobytes()
        os.pwrite(self.scratch, data, 0)
        with self.opened(f"{region.name}/data.npy", os.O_RDWR) as descriptor:
            with mmap.mmap(descriptor, 0) as pages, memoryview(pages) as whole:
                start, done = len(pages) - 2 * len(data), 0
                while done < len(data):  # to give up half-way would be to commit half
                    with (
                        whole[start + done : start + len(data)] as part,
                        contextlib.suppress(OSError),
                    ):
                        done += os.preadv(self.scratch, [part[:4096]], done)
            self.is_written = True
            os.fsync(descriptor)


class SavingWriter(ArrayWriter):
    band = 2

    def write(self, region, version):
        np.save(file := io.BytesIO(), self.values(region, version))
        _save(self, f"{region.name}/z_8-12/data.npy", file.getvalue())


class Appender(Writer):
    def own_regions(self):
        return [self.regions["appended", 0]]

    def write(self, region, version):
        _save(self, f"appended/append/{version}.parquet", model.parquet(version))

    def check_nothing_lost(self, region):
        keys = [meta["path"] for meta in obstore.list(self.objects, "appended").collect()]
        parts = self.__dict__.setdefault("parts", {})
        for key in set(keys) - set(parts):
            data = pa.py_buffer(obstore.get(self.objects, key).bytes())
            (parts[key],) = model.batches_in(pq.read_table(data))
        assert sorted(parts[key] for key in keys) == region.confirmed_by(time.monotonic())


class Outsider(Client):
    """Replaces objects on the server, behind both mounts' backs."""

    def act(self):
        name = self.random.choice(["changing", "replaced"])
        region = self.regions[name, 0]
        version = region.begin()
        if name == "replaced":
            obstore.put(self.objects, "replaced/part-0.parquet", model.parquet(version))
        else:
            self.stored(name)[...] = model.values_at(_POSITIONS[name], version)
        region.confirmed[version] = time.monotonic()
        return True

    def act_last(self):
        """A part that is replaced under a reader would be a fair reason for it to fail."""
        return True


def _save(writer, name, data):
    with writer.opened(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
        assert os.write(descriptor, data) == len(data)
        writer.is_written = True


_POSITIONS = {name: model.positions_in(name) for name in model.ARRAYS}


def _report(client, results):
    failure = None
    try:
        client.run()
    except Exception:
        when = time.monotonic() - client.plan["started"]
        failure = f"{type(client).__name__}, {client.doing}, {when:.1f} s: {traceback.format_exc()}"
    results.put({"counts": client.counts, "failure": failure})


def _load_once_for_all():
    """pyarrow imports pandas at first use. In every client, that would take over the processors."""
    model.batches_in(model.batch(0))
    gc.freeze()  # or each client's collector copies every page that it shares


def main():
    """Says when it is ready, then takes its plan from standard input."""
    _load_once_for_all()
    print(flush=True)
    plan = json.load(sys.stdin)
    first, second = mounts = [model.Mounted(**mount) for mount in plan["mounts"]]
    cast = {InPlaceWriter: first, MappingWriter: second, SavingWriter: second, Appender: first}
    authors = {(name, 0): None for name in ("large", "changing", "replaced")}
    authors["appended", 0] = cast[Appender]
    for kind in (InPlaceWriter, MappingWriter, SavingWriter):
        authors |= {(name, kind.band): cast[kind] for name in model.EDITED}
    regions = {key: model.Region(key[0], author) for key, author in authors.items()}
    readers = [((Reader, MappingReader)[n // 2 % 2], mounts[n % 2]) for n in range(READERS)]
    forking = multiprocessing.get_context("fork")
    results = forking.SimpleQueue()
    lone = [(LoneReader, mount) for mount in mounts]
    everyone = [*readers, *cast.items(), (Outsider, None), *lone]
    for number, (kind, mount) in enumerate(everyone):
        client = kind(plan, regions, mount, number)
        forking.Process(target=_report, args=(client, results), daemon=True).start()
    # Many tracebacks would fill a pipe, and look like a hang.
    Path(plan["signals"], "results").write_text(json.dumps([results.get() for _ in everyone]))


if __name__ == "__main__":
    main()
