"""32 readers and 4 writers on two mounts of one bucket, whose server keeps failing.

`FSMOUNT_TEST_SEED` picks other faults and other work. The interleaving is the machine's own.
"""

import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

import psutil
import pytest

from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.workers import CORES, REQUESTS_IN_FLIGHT
from tests.support.mounts import peak_memory
from tests.support.needs import IS_LONG
from tests.support.saving import commits, eventually
from tests.support.servers import s3
from tests.support.soak import model

SEED = int(os.environ.get("FSMOUNT_TEST_SEED", "1"))
TIMEOUT = 2.0
# `timeout` counts time without progress, so it is in an outage that a request has a fixed deadline.
DEADLINE = TIMEOUT + 1.5
MEMORY, SPILL = 16 * MIB, 4 * MIB
TTLS = (3600, 1)
KNOWN_FOLDERS = ("", "plain", "sharded", "large")
FAULTS = (500, 503, *s3.MISHAPS, "late")
# Seconds, and the share of requests that fail. In an outage the server answers nothing.
ROUND = [(3, 0.03), (3, 0.3), (DEADLINE + 2.5, "outage"), (3, 0.03)]
WEATHER = ROUND * (8 if IS_LONG else 1)


class Weather:
    def __init__(self, proxy):
        self.random = random.Random(SEED)
        # A stall costs seconds, so as many of them would leave little else happening.
        deck = [fault for fault in FAULTS for _ in range(1 if fault in ("stall", "late") else 4)]
        self.deck = itertools.cycle(self.random.sample(deck, len(deck)))
        self.closing = proxy.closing
        self.faults = Counter()
        self.phases, self.outages = [], []
        self.calm_at = time.monotonic()
        for seconds, share in WEATHER:
            self.calm_at += seconds
            self.phases.append((self.calm_at, share))
            if share == "outage":
                self.outages.append((self.calm_at - seconds, self.calm_at))

    def __call__(self, method, key):
        now = time.monotonic()
        until, share = next((phase for phase in self.phases if now < phase[0]), (0, 0))
        if share == "outage":
            self.faults[share] += 1
            self.closing.wait(until - now)
            return "reset"
        if self.random.random() >= share:
            return None
        fault = next(self.deck)
        self.faults[fault] += 1
        if fault == "late":  # a write lands after its sender has given up on it
            self.closing.wait(1.5 * TIMEOUT)
        return fault


@dataclass
class Outcome:
    mounts: list
    faults: Counter = field(default_factory=Counter)
    clients: list = field(default_factory=list)
    listings: list = field(default_factory=list)
    """Seconds, the folder, and whether the names were right."""
    peaks: Counter = field(default_factory=Counter)
    waits: list = field(default_factory=list)
    """For each slow request that a daemon reported: its seconds within an outage, and itself."""

    def watch(self, names, outages):
        for folder, expected in names.items():
            seconds, found = _timed_ls(self.mounts[0] / folder)
            self.listings.append((seconds, folder, found == expected))
        for mount in self.mounts:
            self.peaks |= _resources(mount)
            asked_at = time.monotonic()
            for request in mount.status()["waiting"]:
                span = asked_at - request["seconds"], asked_at
                self.waits.append((model.seconds_within(outages, *span), str(request)))


def _ls(folder):
    return subprocess.run(["ls", folder], capture_output=True, timeout=60).stdout


def _timed_ls(folder):
    """Timed by the shell: this process also runs the proxy, whose threads keep it waiting."""
    command = ["bash", "-c", 'LC_NUMERIC=C TIMEFORMAT=%R; time ls "$0" 2>&1', folder]
    result = subprocess.run(command, capture_output=True, timeout=60)
    return float(result.stderr), result.stdout


def _resources(mount):
    daemon, sizes = psutil.Process(mount.pid), []
    for path in (mount.state_dir / "spill").glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            sizes.append(path.stat().st_size)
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
def soak(module_mount, s3_endpoint):
    bucket = s3.Bucket(s3_endpoint)
    model.fill(bucket.objects())
    with s3.FaultyProxy(s3_endpoint) as proxy, _clients() as leader:
        options = f"endpoint={proxy.url},region={s3.REGION},writable,timeout={TIMEOUT}"
        limits = f"memory={MEMORY},spill_size={SPILL}"
        outcome = Outcome([module_mount(bucket.url, options, limits, f"ttl={t}") for t in TTLS])
        names = {folder: _ls(outcome.mounts[0] / folder) for folder in KNOWN_FOLDERS}
        assert all(names.values())
        for mount in outcome.mounts:  # loads the code for tables, which is no request's fault
            eventually(lambda mount=mount: _ls(mount / "appended/data.csv"))
        leader.stdout.readline()
        proxy.fault = weather = Weather(proxy)
        plan = {
            "seed": SEED,
            "endpoint": s3_endpoint,
            "bucket": bucket.name,
            "mounts": [
                {"path": str(mount.path), "ttl": ttl}
                for mount, ttl in zip(outcome.mounts, TTLS, strict=True)
            ],
            "pause": 0.5,
            "started": time.monotonic(),
            "outages": weather.outages,
            "calm_at": weather.calm_at,
            "healed_at": weather.calm_at + TIMEOUT + 2,
        }
        with leader.stdin:
            json.dump(plan, leader.stdin)
        while leader.poll() is None:
            assert time.monotonic() < weather.calm_at + 60, "a client hangs"
            outcome.watch(names, weather.outages)
            time.sleep(0.2)
        outcome.faults, outcome.clients = weather.faults, json.load(leader.stdout)
        yield outcome


def test_no_byte_is_wrong_or_stale_and_no_commit_is_lost_or_torn(soak):
    failures = [client["failure"] for client in soak.clients if client["failure"]]
    assert not failures, "\n".join(failures[:5])


def test_every_fault_struck_and_every_kind_of_client_got_work_done(soak):
    counts = sum((Counter(client["counts"]) for client in soak.clients), Counter())
    print(dict(counts), dict(soak.faults))
    assert len(soak.clients) == 32 + 4 + 1 + len(TTLS)
    assert set(soak.faults) == {*FAULTS, "outage"}
    assert counts["Reader done"] > 16
    assert counts["MappingReader done"] > 16
    assert counts["Reader failed"]
    assert counts["MappingReader failed"]
    assert counts["refused"] + counts["finished later"]
    assert counts["Outsider done"]


def test_no_request_outlives_its_deadline(soak):
    print(*sorted(soak.waits)[-5:], sep="\n")
    assert TIMEOUT / 2 < max(soak.waits)[0] < DEADLINE, sorted(soak.waits)[-5:]


def test_a_program_with_a_file_of_its_own_gets_each_answer_by_the_deadline(soak):
    slowest = [client["slowest"] for client in soak.clients if client["counts"].get("timed")]
    print(*slowest, sep="\n")
    assert len(slowest) == len(TTLS)
    assert TIMEOUT / 2 < max(slowest)[0] < DEADLINE, slowest


def test_known_folders_are_listed_within_a_second(soak):
    print(len(soak.listings), max(soak.listings))
    assert max(soak.listings)[0] < 1, sorted(soak.listings)[-5:]
    assert all(is_right for _, _, is_right in soak.listings)


def test_memory_threads_descriptors_and_spill_files_are_bounded(soak):
    memory = max(peak_memory(mount.pid) for mount in soak.mounts)
    print(memory // MIB, dict(soak.peaks))
    pools = 5 * REQUESTS_IN_FLIGHT // 2 + 4 * CORES
    assert memory < MEMORY + 250 * MIB
    assert soak.peaks["threads"] < pools + 100
    assert soak.peaks["descriptors"] < pools + 200
    assert SPILL // 2 < soak.peaks["spill_bytes"] < SPILL + MIB  # and the files being saved
    assert soak.peaks["spill_files"] < SPILL // 4096


def test_nothing_is_left_unfinished(soak):
    for mount in soak.mounts:
        eventually(lambda mount=mount: not commits(mount)["active"], 10)
        assert not commits(mount)["pending"]
        assert not list((mount.state_dir / "journal").iterdir())
        assert "Traceback" not in mount.log()
