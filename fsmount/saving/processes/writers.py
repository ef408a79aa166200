"""A process that has a file open.

The kernel sends the same flush for every descriptor closed, and for a process that was killed.
Only /proc tells a finished writer from a busy or dying one.
"""

import contextlib
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fsmount import mount_table

_EXITING_FLAG, _FORKED_FLAG, _SIGNALLED_FLAG = 0x4, 0x40, 0x400
_PARENT_FIELD = 4
_FLAGS_FIELD, _START_TIME_FIELD, _EXIT_CODE_FIELD = 9, 22, 52  # of /proc/PID/stat, from 1
_CTRL_C, _FILE_TOO_LARGE = 1 << signal.SIGINT - 1, 1 << signal.SIGXFSZ - 1


class Caller(NamedTuple):
    """Who sent a request. `thread` is 0 for one outside our pid namespace."""

    thread: int = 0
    uid: int | None = None


class Failure(NamedTuple):
    text: str
    status: int
    """As `wait` gives it, or 0 for a signal that /proc will not name."""

    @classmethod
    def of(cls, program: str, status: int) -> "Failure":
        if number := status & 0x7F:
            how = f"was killed by signal {number} ({signal.strsignal(number)})"
        else:
            how = f"exited with status {status >> 8}" if status else "was killed by a signal"
        return cls(f"{program} {how}", status)

    @property
    def is_signal(self) -> bool:
        return self.status >> 8 == 0


@dataclass(frozen=True)
class Writer:
    """Equal for one process. `pid` is 0 outside our pid namespace, where nothing can be learnt."""

    pid: int = 0
    started: bytes = b""
    """Tells the process from a later one with its pid."""
    uid: int | None = field(default=None, compare=False)
    program: str = field(default="unknown", compare=False)
    handles_ctrl_c: bool = field(default=False, compare=False)
    device: str | None = field(default=None, compare=False)
    """Of the mount that it writes to."""

    @classmethod
    def of(cls, caller: Caller, device: str | None) -> "Writer":
        try:
            fields = _status(caller.thread)
            started = _stat(pid := int(fields["Tgid"]))[_START_TIME_FIELD]
            program = (fields if pid == caller.thread else _status(pid))["Name"]  # not a thread's
            return cls(pid, started, caller.uid, program, _handles_ctrl_c(fields), device)
        except OSError:
            return cls(uid=caller.uid)

    def about(self) -> dict[str, Any]:
        return {"pid": self.pid, "uid": self.uid, "program": self.program}

    def is_running(self) -> bool:
        with contextlib.suppress(OSError):
            return _stat(self.pid)[_START_TIME_FIELD] == self.started
        return False

    def descends_from(self, other: "Writer", *, by_forks_alone: bool) -> bool:
        """Or is that process. After forks alone, it still has what the other had in memory."""
        pid = self.pid
        with contextlib.suppress(OSError):
            while pid and pid != other.pid:
                fields = _stat(pid)
                if by_forks_alone and not int(fields[_FLAGS_FIELD]) & _FORKED_FLAG:
                    return False
                pid = int(fields[_PARENT_FIELD])
        return self == other or (pid == other.pid and other.is_running())

    def failure(self) -> Failure | None:
        """Known from when it begins to die, and so as its files are closed, until it is reaped."""
        return _failure_of(self.pid, self.started)

    def failure_of_holder(self, thread: int, *, may_share_a_mapping: bool) -> Failure | None:
        """Of this process, or of the one that is closing a descriptor that it was handed."""
        if failure := self.failure():
            return failure
        failure = _failure_of(thread)
        if failure and failure.status == signal.SIGTERM and may_share_a_mapping:
            # `with multiprocessing.Pool()` ends its idle workers so, once their work is done.
            with contextlib.suppress(OSError):
                fields = _status(thread)
                if (int(fields["PPid"]), fields["Name"]) == (self.pid, self.program):
                    return None
        return failure

    def is_winding_down(self) -> bool:
        """Python gives up its Ctrl-C handler before it closes what a script left open, and so does
        dd when it is interrupted. Neither has an exit status yet.
        """
        with contextlib.suppress(OSError):
            return self.handles_ctrl_c and not _handles_ctrl_c(_status(self.pid))
        return False

    def could_wind_down_unseen(self) -> bool:
        """A shell script starts its background jobs with Ctrl-C ignored, and Python then has no
        handler to give up. It is told from programs such as cp by also ignoring SIGXFSZ.
        """
        with contextlib.suppress(OSError):
            ignored = int(_status(self.pid)["SigIgn"], 16)
            return bool(ignored & _CTRL_C and ignored & _FILE_TOO_LARGE)
        return False

    def count_descriptors(self, inode_number: int) -> int | None:
        """Those that can write to this inode of ours. None if we may not look, as another user."""
        count = 0
        try:
            for info in Path(f"/proc/{self.pid}/fdinfo").iterdir():
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    fields = _fields(info)
                    can_write = int(fields["flags"], 8) & os.O_ACCMODE != os.O_RDONLY
                    is_alike = can_write and fields["ino"] == str(inode_number)
                    count += is_alike and self._is_our_mount(fields["mnt_id"])
        except (FileNotFoundError, ProcessLookupError):
            return 0 if self.pid else None
        except (OSError, KeyError):  # `ino` came in Linux 5.14
            return 0 if self._is_exiting() else None
        return count

    def _is_exiting(self) -> bool:
        with contextlib.suppress(OSError):
            return _has_lost_its_memory(_status(self.pid))
        return True

    def _is_our_mount(self, mount_id: str) -> bool:
        """Two mounts of a source have the same inode numbers. A bind mount has only another id."""
        devices = {entry.id: entry.device for entry in mount_table.mounts(str(self.pid))}
        return devices.get(mount_id, self.device) == self.device


def is_last_descriptor(writer: Writer, inode_number: int, other_opens: int) -> bool | None:
    """At a flush, given how often else it has the file open. None if we cannot tell."""
    count = writer.count_descriptors(inode_number)
    return None if count is None else count <= other_opens


def _failure_of(thread: int, started: bytes | None = None) -> Failure | None:
    with contextlib.suppress(OSError):
        # `stat` would wait for a thread that is in exec, which may be waiting for our reply.
        if _has_lost_its_memory(status := _status(thread)):
            fields = _stat(thread)
            flags, code = int(fields[_FLAGS_FIELD]), int(fields[_EXIT_CODE_FIELD])
            # Another user's exit code reads as 0, but the flags are open to all.
            is_failing = flags & _EXITING_FLAG and (code or _is_killed_unseen(thread, flags))
            if is_failing and started in (None, fields[_START_TIME_FIELD]):
                return Failure.of(status["Name"], code)
    return None


def _is_killed_unseen(thread: int, flags: int) -> bool:
    """A process that exits kills its own other threads, so only its exit code could tell."""
    fields = _status(thread)
    is_hidden = os.geteuid() not in (0, int(fields["Uid"].split()[0]))
    return bool(is_hidden and flags & _SIGNALLED_FLAG and fields["Threads"] == "1")


def _has_lost_its_memory(status: dict[str, str]) -> bool:
    return "VmSize" not in status


def _handles_ctrl_c(status: dict[str, str]) -> bool:
    return bool(int(status["SigCgt"], 16) & _CTRL_C)


def _status(thread: int) -> dict[str, str]:
    return _fields(Path(f"/proc/{thread}/status"))


def _fields(path: Path) -> dict[str, str]:
    return dict(line.partition(":\t")[::2] for line in path.read_text(errors="replace").split("\n"))


def _stat(pid: int) -> list[bytes]:
    """Indexed as proc(5) numbers the fields. The name, which can hold anything, is left out."""
    return [b""] * 3 + Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
