"""Real mounts, made and removed with the real command."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from fsmount import mount_table
from tests.support import warm_start

COMMAND = _PLAIN_COMMAND = [sys.executable, "-m", "fsmount"]


def fsmount(*arguments, check=True, timeout=120, **keywords):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        **keywords,
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def peak_memory(pid):
    (line,) = (x for x in Path(f"/proc/{pid}/status").read_text().splitlines() if "VmHWM" in x)
    return int(line.split()[1]) * 1024


class Mount:
    """`mount / "raw/data.npy"` is a path inside it."""

    def __init__(self, source, path, state_dir, *options, env=None, starts_warm=False):
        self.path, self.state_dir = Path(path), Path(state_dir)
        self.path.mkdir(parents=True, exist_ok=True)
        joined = ",".join([f'state_dir="{state_dir}"', *options])
        if starts_warm and not env and COMMAND is _PLAIN_COMMAND:
            warm_start.run("mount", source, path, "-o", joined)
        else:
            fsmount("mount", source, path, "-o", joined, env=env and {**os.environ, **env})
        status = self.status()
        self.pid, self._log = status["pid"], Path(status["log"])
        self._daemon = psutil.Process(self.pid)

    def __truediv__(self, name):
        return self.path / name

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.remove()

    def status(self):
        return mount_table.ask(self.path, "status", timeout=30)

    def log(self):
        return self._log.read_text()

    def unmount(self):
        fsmount("unmount", self.path)

    def kill(self):
        """`kill -9`, leaving the dead mount in place."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._daemon.send_signal(signal.SIGKILL)
            while self._daemon.status() != psutil.STATUS_ZOMBIE or self._daemon.num_threads() > 1:
                os.sched_yield()

    def remove(self):
        """Whatever state it is in."""
        if mount_table.is_ours(self.path):
            subprocess.run(["fusermount3", "-uz", self.path], timeout=30, check=False)
        self.kill()
