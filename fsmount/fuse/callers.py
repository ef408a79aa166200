"""What has become of a thread that sent a request.

The kernel reports only that some signal has come, only the first time, and not for read-ahead. So
/proc has to tell a dying program from one with a timer. In doubt, a caller counts as waiting.
"""

import enum
import os
import signal
from pathlib import Path

_SIGNALS_THAT_DO_NOT_KILL = (
    *(signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH),
    *(signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU),
)
_HARMLESS = sum(1 << number - 1 for number in _SIGNALS_THAT_DO_NOT_KILL)
_KILL, _CTRL_C = 1 << signal.SIGKILL - 1, 1 << signal.SIGINT - 1


class Fate(enum.Enum):
    WAITING = enum.auto()
    HANDLING_CTRL_C = enum.auto()
    """Its process has a handler for SIGINT, which cannot run until we answer."""
    DYING = enum.auto()


def fate_of(thread: int) -> Fate:
    """`thread` is 0 for one outside our pid namespace."""
    if not thread:
        return Fate.WAITING
    try:
        if os.readlink("/proc/self") != str(os.getpid()):  # it shows another pid namespace
            return Fate.WAITING
        lines = Path(f"/proc/{thread}/status").read_text(errors="replace").splitlines()
    except OSError:
        return Fate.WAITING if _exists(thread) else Fate.DYING
    fields = dict(line.partition(":\t")[::2] for line in lines)
    own, shared, blocked, ignored, handled = (
        int(fields.get(name, "0"), 16)
        for name in ("SigPnd", "ShdPnd", "SigBlk", "SigIgn", "SigCgt")
    )
    pending = (own | shared) & ~blocked & ~ignored
    is_traced = fields.get("TracerPid", "0") != "0"  # a debugger may swallow any other signal
    fatal = pending & (_KILL if is_traced else ~handled & ~_HARMLESS)
    if fatal or fields.get("State", "").startswith(("Z", "X")):
        return Fate.DYING
    return Fate.HANDLING_CTRL_C if pending & handled & _CTRL_C else Fate.WAITING


def is_in_system_call(thread: int) -> bool:
    """Rather than in a page fault, where a failed read would be SIGBUS."""
    try:
        return Path(f"/proc/{thread}/syscall").read_text()[:1].isdigit()
    except OSError:
        return False


def share_a_process(thread: int, other: int) -> bool:
    return os.path.exists(f"/proc/{thread}/task/{other}")


def _exists(thread: int) -> bool:
    """/proc can be mounted to hide other users' processes."""
    try:
        os.kill(thread, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
