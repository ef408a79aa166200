"""The mount's commits: making them, waiting for them, and keeping account of failures."""

import contextlib
import logging
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from fsmount.saving.writers import Writer
from fsmount.store.errors import EngineError
from fsmount.store.runtime.engine import Engine
from fsmount.store.writing.transactions.committer import CommitEvent, Committer
from fsmount.store.writing.transactions.set_aside import set_aside
from fsmount.store.writing.transactions.transaction import Transaction

log = logging.getLogger(__name__)

_REFUSALS_SHOWN = 50
_RESERVE_BYTES = 256 << 10


class CommitLog:
    """A program may ignore the error from `close`, so each refusal is also kept and reported."""

    def __init__(self, engine: Engine, on_commit: Callable[[CommitEvent], None]) -> None:
        self.engine = engine
        self._refused: deque[dict[str, Any]] = deque(maxlen=_REFUSALS_SHOWN)
        self.committer = Committer(engine, on_commit, self._refused.append)
        self.active = 0
        self._lock = threading.Condition()
        self._reserve: IO[bytes] | None = None

    def commit(self, stage: Callable[[Transaction], None], path: str, writer: Writer) -> None:
        """Commit whatever `stage` puts into a transaction."""
        with self._lock:
            self.active += 1
        try:
            with Transaction(self.engine) as transaction:
                stage(transaction)
                self.committer.commit(transaction, {"path": path, **writer.about()})
        finally:
            with self._lock:
                self.active -= 1
                self._lock.notify_all()
        log.info("committed %s for %s (pid %d)", path, writer.program, writer.pid)

    def refuse(
        self, path: str, writer: Writer, cause: Exception, name: str, save: Callable[[Path], object]
    ) -> None:
        """`save` puts what was written at the path it is given, a file called `name`."""
        is_understood = isinstance(cause, EngineError | OSError)
        report = {"path": path, "reason": str(cause), **writer.about()}
        with self._lock:
            if self._reserve:
                self._reserve.close()
                self._reserve = None
            kept = set_aside(self.engine.state_dir, name, save, **report)
        self._refused.append({**report, "time": time.time(), "set_aside": kept and str(kept)})
        log.error(
            "refused %s from %s (pid %d): %s; set aside as %s",
            *(path, writer.program, writer.pid, cause, kept),
            exc_info=None if is_understood else cause,
        )

    def keep_room(self) -> None:
        """Hold some disk back, so that work can be set aside even once the disk is full."""
        with self._lock, contextlib.suppress(OSError):
            if self._reserve is None:
                self._reserve = tempfile.TemporaryFile(buffering=0, dir=self.engine.spill.folder)  # noqa: SIM115
                self._reserve.write(bytes(_RESERVE_BYTES))

    def wait_until_idle(self) -> None:
        with self._lock:
            self._lock.wait_for(lambda: not self.active)

    def status(self) -> dict[str, Any]:
        headers = [(each.journal.header, each.reason) for each in list(self.committer.pending)]
        pending = [{**h["about"], "time": h["time"], "reason": reason} for h, reason in headers]
        counts = {"committed": self.committer.committed, "active": self.active}
        return counts | {"pending": pending, "refused": list(self._refused)}
