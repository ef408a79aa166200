"""The process that opened a file for writing.

The kernel sends the same flush for every descriptor closed, and for a process that was killed.
Only /proc tells a finished writer from a busy or dying one.
"""

import contextlib
import os
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsmount import mount_table

_EXITING_FLAG = 0x4
_FLAGS_FIELD, _START_TIME_FIELD, _EXIT_CODE_FIELD = 9, 22, 52  # of /proc/PID/stat, from 1


@dataclass(frozen=True)
class Writer:
    """`pid` is 0 for a process outside our pid namespace, of which nothing can be learnt."""

    pid: int = 0
    uid: int | None = None
    program: str = "unknown"
    started: bytes = b""
    """Tells the process from a later one with its pid."""
    device: str | None = None
    """Of the mount that it writes to."""

    @classmethod
    def of_thread(cls, thread: int, device: str | None) -> "Writer":
        try:
            lines = Path(f"/proc/{thread}/status").read_text(errors="replace").splitlines()
            fields = dict(line.partition(":\t")[::2] for line in lines)
            pid, uid = int(fields["Tgid"]), int(fields["Uid"].split()[0])
            return cls(pid, uid, fields["Name"], _stat(pid)[_START_TIME_FIELD], device)
        except OSError:
            return cls()

    def about(self) -> dict[str, Any]:
        return {"pid": self.pid, "uid": self.uid, "program": self.program}

    def cause_of_death(self) -> str | None:
        """Known only while it is dying, which is when its files are closed."""
        with contextlib.suppress(OSError):
            fields = _stat(self.pid)
            is_exiting = int(fields[_FLAGS_FIELD]) & _EXITING_FLAG
            number = int(fields[_EXIT_CODE_FIELD]) & 0x7F
            if fields[_START_TIME_FIELD] == self.started and is_exiting and number:
                return f"{self.program} was killed by signal {number} ({signal.strsignal(number)})"
        return None

    def still_writes(self, inode_number: int) -> bool:
        """Whether it has a descriptor left that can write to this inode of ours."""
        with contextlib.suppress(OSError):
            for info in Path(f"/proc/{self.pid}/fdinfo").iterdir():
                with contextlib.suppress(OSError, KeyError):
                    lines = info.read_text().split("\n")
                    fields = dict(line.partition(":\t")[::2] for line in lines)
                    can_write = int(fields["flags"], 8) & os.O_ACCMODE != os.O_RDONLY
                    is_alike = can_write and fields["ino"] == str(inode_number)
                    if is_alike and self._is_our_mount(fields["mnt_id"]):
                        return True
        return False

    def _is_our_mount(self, mount_id: str) -> bool:
        """Two mounts of a source have the same inode numbers. A bind mount has only another id."""
        devices = {entry.id: entry.device for entry in mount_table.mounts(str(self.pid))}
        return devices.get(mount_id, self.device) == self.device


def _stat(pid: int) -> list[bytes]:
    """Indexed as proc(5) numbers the fields. The name, which can hold anything, is left out."""
    return [b""] * 3 + Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
