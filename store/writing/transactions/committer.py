"""Committing transactions, and finishing interrupted ones."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fsmount.store.errors import ConflictError, EngineError, NotWritableError, PendingCommitError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.location import Location, derive_key
from fsmount.store.runtime.engine import Engine
from fsmount.store.runtime.jobs import Job, JobLock, current_job
from fsmount.store.writing.transactions import changes, plan
from fsmount.store.writing.transactions.amendments import CLAIM
from fsmount.store.writing.transactions.journal import Journal
from fsmount.store.writing.transactions.levels import stage_levels
from fsmount.store.writing.transactions.replay import Target, apply_change, apply_journal, reopen
from fsmount.store.writing.transactions.set_aside import set_aside
from fsmount.store.writing.transactions.transaction import Transaction

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
_MOST_REPAIRS = 8


@dataclass(frozen=True)
class CommitEvent:
    """What a commit changes, for those who have cached it. The defaults assume the most."""

    changed: frozenset[Location]
    path: str | None
    """The file through which it was saved."""
    created: frozenset[Location] = frozenset()
    changes_metadata: bool = True
    only_within: Location | None = None


@dataclass(eq=False)
class Pending:
    """A sealed journal that the store has not taken in full."""

    journal: Journal
    stores: list[KeyValueStore]
    """One for each of the journal's targets."""
    event: CommitEvent
    reason: str = "interrupted"
    lock: JobLock = field(default_factory=JobLock)
    """Commits to two of its datasets can both come to finish it."""


class Committer:
    """A commit must survive a crash or an outage, and not overtake an earlier one to its dataset.

    So each goes through the journal, one at a time for each dataset, and what a store refuses is
    tried again in the background.
    """

    def __init__(
        self,
        engine: Engine,
        on_commit: Callable[[CommitEvent], None] = lambda event: None,
        on_conflict: Callable[[dict[str, Any]], None] = lambda report: None,
    ) -> None:
        """`on_commit` is also told when a pending commit is finished."""
        self.engine = engine
        self.journal_folder = engine.state_dir / "journal"
        self.pending: list[Pending] = []
        self.committed = 0
        self._on_commit, self._on_conflict = on_commit, on_conflict
        self._busy: dict[Location, Job] = {}
        self._changed = threading.Condition()

    def commit(self, transaction: Transaction, about: dict[str, Any] | None = None) -> None:
        """Write it all. `about` is kept with the commit, to tell people whose it was.

        `PendingCommitError` means that it will be finished; `ConflictError` that someone else
        created the same thing first; any other error, that nothing has changed.
        """
        locations = {target.location for target in plan.targets_of(transaction)}
        with self._holding(locations):
            for earlier in [each for each in list(self.pending) if each.event.changed & locations]:
                self._finish(earlier)
            if transaction.pyramids:
                self.engine.expire(locations, older_than=0)
                stage_levels(transaction, transaction)
            self._publish(transaction, about or {})
            self.committed += 1
            if transaction.pyramids:
                self._repair_levels(transaction, locations, about or {})

    def adopt(self, journal: Journal, stores: list[KeyValueStore]) -> None:
        """Take on another process's interrupted commit, for `finish_pending`."""
        targets = zip(stores, journal.header["targets"], strict=True)
        changed = frozenset(store.location(target["path"]) for store, target in targets)
        event = CommitEvent(changed, journal.header["about"].get("path"))
        self.pending.append(Pending(journal, stores, event))

    def give_up(self, journal: Journal, reason: str) -> None:
        """Set the journal aside: all that can safely be done with it has been."""
        report = {**journal.header.get("about", {}), "reason": reason}
        kept = set_aside(self.engine.state_dir, journal.path.name, journal.path.rename, **report)
        log.error("%s: %s; set aside as %s", report.get("path", "a commit"), reason, kept)
        self._on_conflict({**report, "time": time.time(), "set_aside": kept and str(kept)})
        journal.close()

    def finish_pending(self) -> None:
        """Oldest first. What the store still refuses stays pending."""
        blocked: set[Location] = set()
        for entry in list(self.pending):
            try:
                if not entry.event.changed & blocked:
                    with self._holding(entry.event.changed):
                        self._finish(entry)
                    continue
            except (EngineError, OSError) as error:
                entry.reason = str(error)
            except Exception as error:  # one bad journal must not stop the others being finished
                if entry.reason != repr(error):
                    log.exception("cannot finish the commit %s", entry.journal.path.name)
                entry.reason = repr(error)
            blocked |= entry.event.changed

    def keep_retrying(self) -> None:
        if self.pending:
            self.engine.workers.repeat("retrying commits", RETRY_SECONDS, self.finish_pending)

    def wait_for(self, locations: Collection[Location]) -> None:
        """Return once no new commit to these datasets is under way."""
        with self._changed:
            self._wait_until_none(lambda: [j for j in self._holders(locations) if not j.background])

    def last_commit_ns(self, locations: Collection[Location]) -> int:
        """Through this `state_dir`, by any process."""
        latest = 0
        for location in locations:
            with contextlib.suppress(OSError):
                latest = max(latest, os.stat(self._stamp(location)).st_mtime_ns)
        return latest

    def _publish(self, transaction: Transaction, about: dict[str, Any]) -> None:
        targets = plan.targets_of(transaction)
        is_atomic = any(target.store.is_atomic for target in targets)
        changed = frozenset(target.location for target in targets)
        new = frozenset(each.array.location for each in transaction.arrays.values() if each.is_new)
        # A commit to an atomic store also brings in what others have committed.
        is_wider = is_atomic or bool(transaction.documents)
        event = CommitEvent(changed, about.get("path"), new, is_wider, transaction.only_within)
        if is_atomic:
            try:
                _commit_atomically(transaction, targets, f"fsmount: {event.path or 'commit'}")
            finally:
                self.engine.expire_all()
            self._announce(event)
        elif targets:
            self._commit_through_journal(transaction, targets, about, event)

    def _repair_levels(
        self, committed: Transaction, locations: set[Location], about: dict[str, Any]
    ) -> None:
        """Until a look finds nothing to put right. The commit itself stands, whatever happens."""
        reason = "others keep writing to them"
        try:
            for _ in range(_MOST_REPAIRS):
                self.engine.expire(locations, older_than=0)
                with Transaction(self.engine) as repairs:
                    stage_levels(committed, repairs)
                    if not any(staged.pieces for staged in repairs.arrays.values()):
                        return
                    self._publish(repairs, about)
        except (EngineError, OSError) as error:
            reason = str(error)
        log.warning("%s: coarser levels were not confirmed: %s", min(locations), reason)

    def _commit_through_journal(
        self, transaction: Transaction, targets: list[Target], about: Any, event: CommitEvent
    ) -> None:
        targets = plan.check_targets(transaction, targets)
        header = {"time": time.time(), "about": about, "targets": [t.to_json() for t in targets]}
        journal = Journal.begin(self.journal_folder, header)
        try:
            plan.emit_changes(transaction, targets, journal.add)
            current_job().check()  # a caller that gave up has been told that nothing changed
            journal.seal()
        except BaseException:
            journal.delete()
            raise
        try:
            conflicts = apply_journal(self.engine, journal, targets, is_replay=False)
        except BaseException as error:
            stores = [target.store for target in targets]
            self.pending.append(Pending(journal, stores, event, str(error) or "interrupted"))
            self.keep_retrying()
            if not isinstance(error, Exception):  # Ctrl-C
                raise
            raise PendingCommitError(f"{error}; the commit is kept and will be finished") from None
        finally:
            self._announce(event)
        journal.delete()
        if conflicts:
            taken = conflicts[0].removesuffix(f"/{CLAIM}")
            raise ConflictError(f"{taken} has been written by someone else")

    def _finish(self, entry: Pending) -> None:
        with entry.lock:
            if entry in self.pending:
                self._replay(entry)

    def _replay(self, entry: Pending) -> None:
        journal = entry.journal
        try:
            targets = [
                reopen(self.engine, store, target["path"], target["encoding"])
                for store, target in zip(entry.stores, journal.header["targets"], strict=True)
            ]
            conflicts = apply_journal(self.engine, journal, targets, is_replay=True)
            reason = conflicts and (
                f"newer work was kept in {len(conflicts)} of {len(journal.records)} objects, "
                f"such as {conflicts[0]}"
            )
        except ConflictError as error:
            reason = str(error)
        finally:
            if journal.done:
                self._announce(entry.event)
        if reason:
            self.give_up(journal, f"conflict: {reason}")
        else:
            log.info("finished the pending commit %s", journal.path.name)
            journal.delete()
        self.pending.remove(entry)

    def _announce(self, event: CommitEvent) -> None:
        self.engine.note_change(event.changed)
        for location in event.changed:
            self.engine.news_of(location).committed_at = time.monotonic()
        now = time.time_ns()
        for stamp in map(self._stamp, event.changed):
            with contextlib.suppress(OSError):  # a time stamp is no reason to fail a commit
                stamp.parent.mkdir(exist_ok=True, mode=0o700)
                stamp.touch()
                os.utime(stamp, ns=(now, now))
        self._on_commit(event)

    def _stamp(self, location: Location) -> Path:
        return self.engine.state_dir / "committed" / derive_key(location)

    @contextlib.contextmanager
    def _holding(self, locations: Collection[Location]) -> Iterator[None]:
        with self._changed:
            self._wait_until_none(lambda: self._holders(locations))
            self._busy.update(dict.fromkeys(locations, current_job()))
        try:
            yield
        finally:
            with self._changed:
                for location in locations:
                    del self._busy[location]
                self._changed.notify_all()

    def _holders(self, locations: Collection[Location]) -> list[Job]:
        return [self._busy[location] for location in locations if location in self._busy]

    def _wait_until_none(self, holders: Callable[[], list[Job]]) -> None:
        current_job().wait_on(lambda s: self._changed.wait_for(lambda: not holders(), s), holders)


def _commit_atomically(transaction: Transaction, targets: list[Target], message: str) -> None:
    store = targets[0].store
    if any(target.store.location() != store.location() for target in targets):
        raise NotWritableError(f"a commit to {store.url} cannot include other stores")

    def change(session: KeyValueStore) -> None:
        checked = plan.check_targets(transaction, [Target(session, t.path) for t in targets])

        def apply(change: changes.Change, target: int, order: int) -> None:
            if not apply_change(change, checked[target], is_replay=False):
                raise ConflictError(f"{store.describe(change.key)} exists already")

        plan.emit_changes(transaction, checked, apply)

    store.change_atomically(change, message)
