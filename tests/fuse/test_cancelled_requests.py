"""Callers that die, close or are signalled while the store keeps them waiting."""

import contextlib
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import zarr

from fsmount import mount_table
from tests.support.saving import create, eventually, noise

VALUES = noise((4, 512, 512))
HANG = 60  # only against a hang: a stall lasts ten times as long
PRELUDE = """
import ctypes, mmap, os, signal, sys, threading
libc, path = ctypes.CDLL(None, use_errno=True), sys.argv[1]
libc.pread.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long

def read_once(descriptor):  # Python's own calls would hide an EINTR
    page = (ctypes.c_char * 4096).from_buffer(mmap.mmap(-1, 4096))
    assert libc.pread(descriptor, page, 4096, 0) == 4096, ctypes.get_errno()
    sys.stdout.buffer.write(page.raw)
"""
WAITS = {
    "read": "os.read(os.open(path + '/raw/data.raw', os.O_RDONLY), 65536)",
    "direct read": "os.read(os.open(path + '/raw/data.raw', os.O_RDONLY | os.O_DIRECT), 65536)",
    "lookup": "os.stat(path + '/slow/data.raw')",
    "listing": "os.listdir(path + '/slow')",
}


class Stalling:
    """A mount whose chunks, and the metadata of `slow`, come only after `resume`."""

    def __init__(self, mounted, stack):
        self.mounted, self._stack = mounted, stack
        self.resumed = threading.Event()

    def fault(self, key):
        if "/c/" in key or key.startswith("slow/"):
            self.resumed.wait()

    def start(self, code):
        """Returns once the program is kept waiting."""
        command = [sys.executable, "-c", PRELUDE + code, self.mounted.path]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        program = subprocess.Popen(command, **pipes)
        self._stack.callback(program.kill)
        eventually(self.waiting)
        return program

    def waiting(self):
        """A `stat` soon does without the chunks' times."""
        return [each for each in self.mounted.status()["waiting"] if each["request"] != "getattr"]

    def outlast_the_watchdog(self):
        """By the daemon's own account, the oldest request is pending a second later."""
        before = self.waiting()[0]["seconds"]
        eventually(lambda: self.waiting()[0]["seconds"] > before + 1)

    def assert_cancelled(self):
        eventually(lambda: not self.waiting(), HANG)
        self.resumed.set()
        assert (self.mounted / "raw/data.raw").read_bytes() == VALUES.tobytes()
        assert self.mounted.status()["errors"] == []
        assert "failed" not in self.mounted.log()


@pytest.fixture
def stalling(tmp_path, web, mount):
    zarr.create_group(tmp_path)
    for name in ("raw", "slow"):
        create(tmp_path, name, VALUES, chunks=(1, 512, 512))
    with contextlib.ExitStack() as stack:
        made = Stalling(mount(web.url, "timeout=600"), stack)
        web.fault = made.fault
        stack.callback(made.resumed.set)
        yield made


@pytest.fixture
def endless(tmp_path, mount):
    """A read of it would work for years, and never stall."""
    zarr.create_array(tmp_path, shape=(200_000, 20_000, 20_000), chunks=(64,) * 3, dtype="uint8")
    mounted = mount(tmp_path)
    command = ["cat", mounted / "project_z_max/data.npy"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as reader:
        try:
            eventually(lambda: mounted.status()["waiting"])
            yield mounted, reader
        finally:
            reader.kill()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["killed", "Ctrl-C"])
@pytest.mark.parametrize("wait", WAITS)
def test_a_program_that_waits_can_be_stopped(stalling, wait, number):
    program = stalling.start("signal.signal(2, signal.default_int_handler)\n" + WAITS[wait])
    program.send_signal(number)
    assert program.wait(HANG) == -number
    stalling.assert_cancelled()


def test_a_kill_is_seen_after_a_harmless_signal_has_used_up_the_one_interrupt(stalling):
    program = stalling.start("signal.signal(signal.SIGALRM, print)\n" + WAITS["direct read"])
    program.send_signal(signal.SIGALRM)
    stalling.outlast_the_watchdog()
    program.terminate()
    assert program.wait(HANG) == -signal.SIGTERM
    stalling.assert_cancelled()


@pytest.mark.parametrize("flags", ["0", "os.O_DIRECT"])
def test_signals_that_a_program_handles_do_not_disturb_its_read(stalling, flags):
    numbers = [signal.SIGCHLD, signal.SIGALRM, signal.SIGPROF, signal.SIGURG, signal.SIGTERM]
    program = stalling.start(
        f"for number in {list(map(int, numbers))}: signal.signal(number, lambda *_: None)\n"
        f"read_once(os.open(path + '/raw/data.raw', {flags}))"
    )
    for number in (*numbers, signal.SIGWINCH):
        program.send_signal(number)
    stalling.outlast_the_watchdog()
    stalling.resumed.set()
    assert program.communicate(timeout=HANG) == (VALUES.tobytes()[:4096], b"")


def test_ctrl_c_in_a_page_fault_is_no_bus_error(stalling):
    program = stalling.start(
        "signal.signal(2, signal.default_int_handler)\n"
        "mmap.mmap(os.open(path + '/raw/data.raw', 0), 0, prot=mmap.PROT_READ)[0]\n"
        "while True: pass"
    )
    program.send_signal(signal.SIGINT)
    stalling.outlast_the_watchdog()
    stalling.resumed.set()
    assert program.wait(HANG) == -signal.SIGINT


def test_closing_a_file_cancels_the_kernels_read_ahead(stalling):
    program = stalling.start(
        "file = os.open(path + '/raw/data.raw', 0)\n"
        "os.posix_fadvise(file, 0, 1 << 20, os.POSIX_FADV_WILLNEED)\n"
        "input(); os.close(file); input()"
    )
    program.stdin.write(b"\n")
    program.stdin.flush()
    stalling.assert_cancelled()
    assert program.poll() is None


@pytest.mark.parametrize("flags", ["0", "os.O_DIRECT"])
def test_closing_a_duplicate_fails_nobodys_read(stalling, flags):
    program = stalling.start(
        f"file = os.open(path + '/raw/data.raw', {flags})\n"
        "def close_duplicates():\n"
        "    input(); os.close(os.dup(file)); os.system('true'); os.write(2, b'closed')\n"
        "threading.Thread(target=close_duplicates).start()\n"
        "read_once(file)"
    )
    program.stdin.write(b"\n")
    program.stdin.flush()
    assert program.stderr.read(6) == b"closed"
    eventually(lambda: any(each["seconds"] > 2 for each in stalling.waiting()))
    stalling.resumed.set()
    assert program.communicate(timeout=HANG) == (VALUES.tobytes()[:4096], b"")


def test_a_stalled_lookup_holds_up_no_sibling_and_no_listing(stalling):
    program = stalling.start("os.stat(path + '/slow')")
    for command in (["stat", stalling.mounted / "raw/data.npy"], ["ls", stalling.mounted / "raw"]):
        assert subprocess.Popen(command, stdout=subprocess.DEVNULL).wait(HANG) == 0
    assert program.poll() is None


def test_the_work_of_a_dead_reader_stops_and_holds_up_no_unmount(endless):
    mounted, reader = endless
    reader.terminate()
    reader.wait(HANG)
    counts = []

    def is_still():
        counts.append(mounted.status()["traffic"]["requests"])
        return len(counts) > 20 and counts[-1] == counts[-20]

    eventually(is_still, HANG)
    assert (mounted.status()["waiting"], mounted.status()["errors"]) == ([], [])
    mounted.unmount()
    assert "unmounted" in mounted.log()


def test_sigterm_does_not_wait_for_a_read(endless):
    mounted, reader = endless
    psutil.Process(mounted.pid).terminate()
    assert reader.wait(HANG) == 1
    eventually(lambda: "unmounted" in mounted.log(), HANG)
    assert not mount_table.is_ours(mounted.path)
