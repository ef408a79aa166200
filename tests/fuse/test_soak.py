"""32 readers and 4 writers on two mounts of one bucket, whose server keeps failing.

`FSMOUNT_TEST_SEED` picks other faults and other work. The interleaving is the machine's own.
An outage lasts until all that must not depend on the server has happened, so a slow machine only
makes it longer.
"""

import contextlib
import itertools
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

import psutil
import pytest

from fsmount.fuse.requests import SLOW_SECONDS
from fsmount.store.runtime.cache import FAILURE_MEMORY_SECONDS
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.workers import CORES, WAITING_THREADS
from tests.support.mounts import peak_memory
from tests.support.needs import IS_LONG
from tests.support.saving import commits, eventually
from tests.support.servers import s3
from tests.support.soak import model
from tests.support.soak.clients import READERS

SEED = int(os.environ.get("FSMOUNT_TEST_SEED", "1"))
TIMEOUT = 2.0
HUNG = 60
"""Seconds after which a wait is given up."""
MEMORY, SPILL = 16 * MIB, 4 * MIB
TTLS = (3600, 1)
CLIENTS = READERS + 4 + 1 + len(TTLS)
KNOWN_FOLDERS = ("", "plain", "sharded", "large")
FAULTS = (500, 503, *s3.MISHAPS, "late")
# The least seconds, and the share of requests that fail. In an outage the server answers nothing.
ROUND = [(3, 0.03), (3, 0.3), (3 * TIMEOUT, "outage"), (3, 0.03)]
ROUNDS = 8 if IS_LONG else 1


class Weather:
    def __init__(self, proxy):
        self.random = random.Random(SEED)
        # A stall costs seconds, so as many of them would leave little else happening.
        deck = [fault for fault in FAULTS for _ in range(1 if fault in ("stall", "late") else 4)]
        self.deck = itertools.cycle(self.random.sample(deck, len(deck)))
        self.closing = proxy.closing
        self.faults = Counter()
        self.share = 0
        self.held = []
        """The keys of the requests that this outage is leaving unanswered."""
        self._is_up = threading.Event()
        self._is_up.set()

    @contextlib.contextmanager
    def outage(self):
        self.held = []
        self._is_up.clear()
        try:
            yield
        finally:
            self._is_up.set()

    def __call__(self, method, key):
        if not self._is_up.is_set():
            self.faults["outage"] += 1
            self.held.append(key)
            self._is_up.wait()
            return "reset"
        if self.random.random() >= self.share:
            return None
        fault = next(self.deck)
        self.faults[fault] += 1
        if fault == "late":  # a write lands after its sender has given up on it
            self.closing.wait(1.5 * TIMEOUT)
        return fault


@dataclass
class Outage:
    """What happened before the server answered again."""

    listed: set = field(default_factory=set)
    """The folders that were listed rightly, with requests stalled at the server."""
    reported: dict = field(default_factory=dict)
    """For each mount, a moment by which its lone reader had begun a read and got an error."""
    waiting: dict = field(default_factory=dict)
    answered: set = field(default_factory=set)
    """The mounts that have since answered every request that was waiting at that moment."""

    def note_waiting(self, ttl, asked_at, requests):
        """Clocks only put events in order here. Times err on the early side."""
        self.waiting[ttl] = requests
        # Only slow requests are listed, so an empty list says that none is that old.
        oldest = max((request["seconds"] for request in requests), default=SLOW_SECONDS)
        if ttl in self.reported and asked_at - oldest > self.reported[ttl]:
            self.answered.add(ttl)

    def is_complete(self):
        return self.listed == set(KNOWN_FOLDERS) and self.answered == set(TTLS)


@dataclass
class Soak:
    mounts: list
    signals: model.Signals
    weather: Weather
    names: dict
    """What `ls` gives for each known folder."""
    clients: list = field(default_factory=list)
    wrong_listings: list = field(default_factory=list)
    peaks: Counter = field(default_factory=Counter)
    outages: list = field(default_factory=list)

    def watch(self, seconds=0, until=lambda: True):
        """For at least `seconds`. Gives whether `until` came true."""
        earliest = time.monotonic() + seconds
        while time.monotonic() < earliest or not until():
            if time.monotonic() > earliest + HUNG:
                return False
            self._look(None if self.signals.outage() is None else self.outages[-1])
            time.sleep(0.2)
        return True

    def sit_out_an_outage(self, seconds):
        number = len(self.outages)
        with self.weather.outage():
            self.outages.append(outage := Outage())
            self.signals.send(f"outage {number} begun")
            self.watch(seconds, outage.is_complete)
            self.signals.send(f"outage {number} over")

    def _look(self, outage):
        """The thread that ends outages runs this, so all of it comes before the end."""
        for folder, expected in self.names.items():
            is_stalled = outage and self.weather.held
            if (found := _ls(self.mounts[0] / folder)) != expected:
                self.wrong_listings.append((folder, found))
            elif is_stalled:
                outage.listed.add(folder)
        for mount, ttl in zip(self.mounts, TTLS, strict=True):
            self.peaks |= _resources(mount)
            if outage:
                outage.note_waiting(ttl, time.monotonic(), mount.status()["waiting"])
                if f"outage {len(self.outages) - 1} reported with ttl {ttl}" in self.signals:
                    outage.reported.setdefault(ttl, time.monotonic())


def _ls(folder):
    """The names, and any complaint. Refused saves join their folder as the run goes on."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(["ls", "--ignore=*.refused.*", folder], timeout=HUNG, **pipes).stdout


def _resources(mount):
    daemon, sizes = psutil.Process(mount.pid), []
    for path in (mount.state_dir / "spill").glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            stat = path.stat()  # a copy of what was read has holes, which take no room
            sizes.append(min(stat.st_size, 512 * stat.st_blocks))
    return Counter(
        threads=daemon.num_threads(),
        descriptors=daemon.num_fds(),
        spill_files=len(sizes),
        spill_bytes=sum(sizes),
    )


@contextlib.contextmanager
def _clients():
    command = [sys.executable, "-m", "tests.support.soak.clients"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, process_group=0, **pipes) as leader:
        try:
            yield leader
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(leader.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def soak(module_mount, s3_endpoint, tmp_path_factory):
    bucket, signals = s3.Bucket(s3_endpoint), tmp_path_factory.mktemp("signals")
    model.fill(bucket.objects())
    with s3.FaultyProxy(s3_endpoint) as proxy, _clients() as leader:
        options = f"endpoint={proxy.url},region={s3.REGION},writable,timeout={TIMEOUT}"
        limits = f"memory={MEMORY},spill_size={SPILL}"
        mounts = [module_mount(bucket.url, options, limits, f"ttl={ttl}") for ttl in TTLS]
        names = {folder: _ls(mounts[0] / folder) for folder in KNOWN_FOLDERS}
        assert all(b"info.json" in listing for listing in names.values())
        for mount in mounts:  # loads the code for tables, which is no request's fault
            eventually(lambda mount=mount: (mount / "appended/data.csv").exists())
        leader.stdout.readline()
        proxy.fault = weather = Weather(proxy)
        run = Soak(mounts, model.Signals(signals), weather, names)
        plan = {
            "seed": SEED,
            "endpoint": s3_endpoint,
            "bucket": bucket.name,
            "mounts": [
                {"path": str(mount.path), "ttl": ttl}
                for mount, ttl in zip(mounts, TTLS, strict=True)
            ],
            "pause": 0.5,
            "started": time.monotonic(),
            "signals": str(signals),
        }
        with leader.stdin:
            json.dump(plan, leader.stdin)
        for seconds, share in ROUND * ROUNDS:
            if share == "outage":
                run.sit_out_an_outage(seconds)
            else:
                weather.share = share
                run.watch(seconds)
        weather.share = 0
        run.signals.send("calm")
        resting = [f"client {number} rests" for number in range(CLIENTS)]
        assert run.watch(until=lambda: all(name in run.signals for name in resting)), "one hangs"
        run.watch(TIMEOUT + FAILURE_MEMORY_SECONDS)  # for read-ahead to stall, and be forgotten
        run.signals.send("healed")
        assert run.watch(until=lambda: leader.poll() is not None), "a client hangs"
        run.clients = json.loads((signals / "results").read_text())
        yield run


def test_no_byte_is_wrong_or_stale_and_no_commit_is_lost_or_torn(soak):
    failures = [client["failure"] for client in soak.clients if client["failure"]]
    assert not failures, "\n".join(failures[:5])


def test_every_fault_struck_and_every_kind_of_client_got_work_done(soak):
    counts = sum((Counter(client["counts"]) for client in soak.clients), Counter())
    print(dict(counts), dict(soak.weather.faults))
    assert len(soak.clients) == CLIENTS
    assert set(soak.weather.faults) == {*FAULTS, "outage"}
    assert counts["Reader done"] > 16
    assert counts["MappingReader done"] > 16
    assert counts["Reader failed"]
    assert counts["MappingReader failed"]
    assert counts["refused"] + counts["finished later"]
    assert counts["Outsider done"]


def test_every_request_is_answered_while_the_store_is_still_silent(soak):
    assert len(soak.outages) == ROUNDS
    for outage in soak.outages:
        assert outage.answered == set(TTLS), outage.waiting


def test_no_request_is_given_more_patience_than_timeout(soak):
    """A mount whose lookups queue behind one stall may log nothing but second tries."""
    logs = "".join(mount.log() for mount in soak.mounts)
    patiences = set(map(float, re.findall(r"no progress for ([\d.]+) s", logs)))
    assert 0.5 * TIMEOUT < max(patiences) <= TIMEOUT


def test_a_program_with_a_file_of_its_own_is_told_while_the_store_is_still_silent(soak):
    assert [set(outage.reported) for outage in soak.outages] == [set(TTLS)] * ROUNDS


def test_known_folders_are_listed_while_the_store_is_stalled(soak):
    assert soak.wrong_listings == []
    assert [outage.listed for outage in soak.outages] == [set(KNOWN_FOLDERS)] * ROUNDS


def test_memory_threads_descriptors_and_spill_files_are_bounded(soak):
    memory = max(peak_memory(mount.pid) for mount in soak.mounts)
    print(memory // MIB, dict(soak.peaks))
    pools = 5 * WAITING_THREADS // 2 + 4 * CORES
    assert memory < MEMORY + 250 * MIB
    assert soak.peaks["threads"] < pools + 100
    assert soak.peaks["descriptors"] < pools + 200
    assert SPILL // 2 < soak.peaks["spill_bytes"] < SPILL + MIB  # and the files being saved
    assert soak.peaks["spill_files"] < SPILL // 4096


def test_nothing_is_left_unfinished(soak):
    for mount in soak.mounts:
        eventually(lambda mount=mount: not commits(mount)["active"])
        assert not commits(mount)["pending"]
        assert not list((mount.state_dir / "journal").iterdir())
        assert "Traceback" not in mount.log()
