"""The mount's commits: making them, waiting for them, and keeping account of failures."""

import contextlib
import functools
import logging
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from fsmount.formats.spool import Spool
from fsmount.paths.base import Source
from fsmount.paths.stored import store_below
from fsmount.saving.processes.exits import Exits
from fsmount.saving.processes.numberings import Numberings
from fsmount.saving.processes.reading import Reading
from fsmount.saving.processes.readings import Readings
from fsmount.saving.processes.writers import Writer
from fsmount.saving.refused import RefusedFiles
from fsmount.store.errors import EngineError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.runtime.engine import Engine
from fsmount.store.runtime.spill import Room
from fsmount.store.writing.history.undoing import undo
from fsmount.store.writing.transactions.committer import CommitEvent, Committer
from fsmount.store.writing.transactions.transaction import Transaction

log = logging.getLogger(__name__)

_REFUSALS_SHOWN = 50
_RESERVE_BYTES = 256 << 10


class Refusal(NamedTuple):
    reason: str
    report: dict[str, Any]
    kept: Path | None


class CommitLog:
    """A program may ignore the error from `close`, so each refusal is also kept and reported."""

    def __init__(
        self, engine: Engine, mount: str, room: Room, on_commit: Callable[[CommitEvent], None]
    ) -> None:
        """`mount` is the same whenever this source is mounted."""
        self.engine, self.mount, self.room = engine, mount, room
        self.sources: list[Source] = []
        """Those that are writable."""
        self.exits, self.readings = Exits(engine.workers), Readings(engine)
        self.numberings = Numberings(engine.memory // 16)
        self.refused_files = RefusedFiles(engine.state_dir, mount)
        self._refused: deque[dict[str, Any]] = deque(maxlen=_REFUSALS_SHOWN)
        self.committer = Committer(engine, on_commit, self._refused.append)
        self.active = 0
        self._lock = threading.Condition()
        self._reserve: IO[bytes] | None = None

    def commit(self, stage: Callable[[Transaction], None], path: str, writer: Writer) -> str | None:
        """Commit whatever `stage` puts into a transaction. None if that changes nothing."""
        with self.as_active(), Transaction(self.engine) as transaction:
            stage(transaction)
            commit = self.committer.commit(transaction, {"path": path, **writer.about()})
        log.info("committed %s for %s (pid %d)", path, writer.program, writer.pid)
        return commit

    def undo(
        self,
        commit: str | None,
        writer: Writer,
        may_change: Callable[[KeyValueStore, str], bool] = lambda *_: True,
    ) -> dict[str, Any]:
        stores = [source.catalog.store for source in self.sources]
        with self.as_active():
            find = functools.partial(store_below, self.sources)
            entry = undo(self.committer, stores, commit, writer.about(), may_change, find)
        self.readings.note_undone(entry["undoes"])
        log.info("undid %s for %s (pid %d)", entry["undoes"], writer.program, writer.pid)
        return entry

    def base_for(self, writer: Writer, path: str, saved: Spool) -> Reading | None:
        """What the save holds changes to. None if it sets every element."""
        reading = self.readings.of(writer, path)
        if reading is None or reading.is_restored_by(saved):
            return None
        commit = reading.in_force.commit
        if commit and self.committer.history.is_undone(commit):  # by any process
            self.readings.note_undone(commit)
        return self.readings.of(writer, path)

    def in_background(self, name: str, work: Callable[[], None]) -> None:
        """An unmount waits for it."""
        (stack := contextlib.ExitStack()).enter_context(self.as_active())
        self.engine.workers.spawn(name, work).add_done_callback(lambda _: stack.close())

    @contextlib.contextmanager
    def as_active(self) -> Iterator[None]:
        """An unmount waits for this."""
        with self._lock:
            self.active += 1
        try:
            yield
        finally:
            with self._lock:
                self.active -= 1
                self._lock.notify_all()

    def refuse(
        self, path: str, writer: Writer, cause: Exception, name: str, keep: Callable[[Path], object]
    ) -> Refusal:
        """`keep` puts what was written at the path it is given, a file called `name`."""
        is_understood = isinstance(cause, EngineError | OSError)
        report = {"path": path, "reason": str(cause), **writer.about()}
        with self._lock:
            if self._reserve:
                self._reserve.close()
                self._reserve = None
            kept = self.refused_files.add(name, keep, report)
        self._refused.append(report := {**report, "time": time.time()})
        report["set_aside"] = kept and str(kept)
        log.error(
            "refused %s from %s (pid %d): %s; set aside as %s",
            *(path, writer.program, writer.pid, cause, kept),
            exc_info=None if is_understood else cause,
            extra={"uid": writer.uid},
        )
        return Refusal(str(cause), report, kept)

    def withdraw(self, refusal: Refusal) -> None:
        with contextlib.suppress(ValueError):
            self._refused.remove(refusal.report)
        if refusal.kept:
            self.refused_files.withdraw(refusal.kept)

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
        pending = [
            {**each.journal.header["about"], "time": each.journal.header["time"]}
            | {"id": each.id, "reason": each.reason}
            for each in list(self.committer.pending)
        ]
        counts = {"committed": self.committer.committed, "active": self.active}
        return counts | {"pending": pending, "refused": list(self._refused)}
