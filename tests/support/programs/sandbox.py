"""A throwaway view of this machine, in which root may install helpers, edit fstab and run systemd.

It has its own mounts, processes, /dev and /run, overlays on the system folders, and the ordinary
users alice and bob. Nothing done inside changes the real /etc, /usr/sbin or /dev/fuse.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from fsmount import mount_table
from tests.support.needs import require
from tests.support.saving import eventually

CHECKOUT = Path(__file__).parents[3]
_PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Sandbox:
    """`data` is a folder of the real machine, which appears inside as /mnt/data."""

    def __init__(self, folder, *, systemd=False, command_seconds=120):
        self._command_seconds = str(command_seconds)
        require(os.geteuid() == 0 and os.path.exists("/dev/fuse"), "root and /dev/fuse")
        self._namespaces = ["-m", "-p", "-u", "-i", *(["-n", "-C"] if systemd else [])]
        probe = subprocess.run(["unshare", *self._namespaces, "-f", "true"], check=False)
        require(probe.returncode == 0, "permission to make namespaces")
        self.data = folder / "data"
        self.data.mkdir()
        (folder / "layers").mkdir()
        self._environment = {"PATH": _PATH, "PYTHONPATH": str(CHECKOUT), "LANG": "C.UTF-8"}
        self._environment["PYTHONDONTWRITEBYTECODE"] = "1"
        command = ["unshare", *self._namespaces, "-f", "--mount-proc", "--kill-child", "sh"]
        command += [Path(__file__).with_suffix(".sh"), folder / "layers", self.data]
        command += ["systemd" if systemd else "plain", *_closed_folders()]
        self._cgroup = _new_cgroup() if systemd else None
        if self._cgroup:
            enter = 'echo $$ >"$0/cgroup.procs" && exec "$@"'
            command = ["sh", "-c", enter, self._cgroup, *command]
        self._unshare = subprocess.Popen(command, env=self._environment, stdout=subprocess.PIPE)
        try:
            assert self._unshare.stdout.readline() == b"ready\n"
            (self._init,) = psutil.Process(self._unshare.pid).children()
            if systemd:
                eventually(lambda: self.succeeds("systemctl start systemd-journald"))
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for init in psutil.Process(self._unshare.pid).children():
            init.kill()  # which ends every process inside
        self._unshare.communicate(timeout=60)
        if self._cgroup:
            for group, _, _ in os.walk(self._cgroup, topdown=False):
                os.rmdir(group)

    def start(self, script, *, user=None):
        command = ["nsenter", "-t", str(self._init.pid), *self._namespaces]
        if user:
            command += ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        return subprocess.Popen(
            [*command, "timeout", "-k", "5", self._command_seconds, "bash", "-ec", script],
            env=self._environment | {"HOME": f"/mnt/home/{user or 'root'}"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def attempt(self, script, *, user=None):
        with self.start(script, user=user) as process:
            output, errors = process.communicate()
        return subprocess.CompletedProcess(script, process.returncode, output, errors)

    def run(self, script, *, user=None):
        result = self.attempt(script, user=user)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def succeeds(self, script, *, user=None):
        return self.attempt(script, user=user).returncode == 0

    def path(self, inside):
        return Path(f"/proc/{self._init.pid}/root{inside}")

    def write(self, inside, text):
        self.run(f"mkdir -p {Path(inside).parent}")
        self.path(inside).write_text(text)

    def mounts(self):
        """(mount point, source) for each of our mounts."""
        table = mount_table.mounts(str(self._init.pid))
        return [(str(m.point), m.source) for m in table if m.kind == mount_table.FILESYSTEM_TYPE]

    def status(self, point):
        return json.loads(self.run(f"cat {point}/.fsmount/status"))

    @contextlib.contextmanager
    def store_failing_writes(self, array):
        """Commits to it stay pending meanwhile: each chunk's lock gives ENXIO, as a lost device."""
        self.run(f"find {array}/c -type f -exec mknod {{}}.__lock c 0 1 \\;")
        try:
            yield
        finally:
            self.run(f"find {array}/c -type c -delete")


def _closed_folders():
    """Those on the way to Python or the checkout that only root may enter, such as /root."""
    needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, CHECKOUT)]
    folders = {folder for path in needed for folder in (path, *path.parents)}
    return sorted(folder for folder in folders if not folder.stat().st_mode & 0o001)


def _new_cgroup():
    top = next((mount.point for mount in mount_table.mounts() if mount.kind == "cgroup2"), None)
    require(shutil.which("systemctl") and top, "systemd and cgroup2")
    own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    require(os.access(top / own, os.W_OK), "a writable cgroup2")
    group = top / own / f"fsmount-test-{uuid.uuid4().hex}"
    group.mkdir()
    return group
