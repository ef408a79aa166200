"""A draft's life under its name: from the first open to a saved file, or to being set aside."""

import contextlib
import functools
import logging
import math
import time
import weakref

from fsmount import names
from fsmount.errors import RefusedSaveError
from fsmount.formats.registry import FORMATS
from fsmount.saving import rules
from fsmount.saving.commit_log import CommitLog
from fsmount.saving.drafts.draft import Draft
from fsmount.saving.drafts.overrides import Appended, Drafting, Hidden, Override, Overrides, Saved
from fsmount.saving.drafts.parking import Parking
from fsmount.saving.drafts.saved_headers import Audience, audience_of
from fsmount.saving.mounted import Mounted
from fsmount.saving.save import REOPEN_SECONDS
from fsmount.saving.states import State
from fsmount.store.errors import EngineError
from fsmount.store.runtime.jobs import Job
from fsmount.store.writing.transactions.committer import CommitEvent
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.held import Inode
from fsmount.tree.nodes import Inbox

log = logging.getLogger(__name__)

RENAME_SECONDS = 60.0


class DraftNames(Overrides):
    """Methods that take a draft need its lock."""

    def __init__(self, commits: CommitLog, mounted: Mounted) -> None:
        super().__init__(commits.engine.workers)
        self.parking = Parking(commits.engine.state_dir, commits.mount)
        self._commits, self._mounted = commits, mounted
        self._latest: weakref.WeakValueDictionary[str, Override] = weakref.WeakValueDictionary()

    def of(self, draft: Draft) -> Drafting | Appended | None:
        """None once its name means something else."""
        override = self._latest.get(draft.identity)
        is_current = override and self.get(override.folder, override.name) is override
        return override if is_current and isinstance(override, Drafting | Appended) else None

    def put(self, override: Override, *, instead_of: Override | None = None) -> bool:
        displaced = self.get(override.folder, override.name)
        is_put = super().put(override, instead_of=instead_of)
        if is_put and isinstance(override, Drafting | Appended):
            self._latest[override.draft.identity] = override
        if isinstance(displaced, Drafting) and instead_of is None and not self.of(displaced.draft):
            self.parking.unpark(displaced.draft)
        return is_put

    def show(self, folder: Inode, name: str, draft: Draft, *, seconds: float = math.inf) -> None:
        draft.save.path = folder.path_of(name)
        self.put(Drafting(folder, name, draft, expires_at=time.monotonic() + seconds))

    def hide(self, folder: Inode, name: str) -> None:
        self.put(Hidden(folder, name, expires_at=time.monotonic() + REOPEN_SECONDS))

    def drafts_below(self, path: str) -> list[Drafting]:
        return [o for o in self.all() if isinstance(o, Drafting) and o.path.startswith(f"{path}/")]

    def closed(self, draft: Draft) -> None:
        """No writer is left."""
        override, now = self.of(draft), time.monotonic()
        if draft.save.state is State.WAITING:
            self._wait(draft, override)
        elif override is None or draft.save.state is not State.SAVED:
            self.retire(draft)
        elif draft.expected:
            override.expires_at = now + REOPEN_SECONDS
        elif isinstance(override.folder.node, Inbox):
            left = Appended(override.folder, override.name, draft, now + REOPEN_SECONDS)
            left.expires_at = now + RENAME_SECONDS
            self.put(left, instead_of=override)
            self.parking.unpark(draft)
            draft.leave_room()
        elif draft.staged.array and not draft.staged.layout:
            self._show_briefly(draft, override)
        else:
            with contextlib.suppress(EngineError):
                self._keep_saved_header(draft, override)
            self.retire(draft, override)

    def retire(self, draft: Draft, override: Override | None = None) -> None:
        self.parking.unpark(draft)
        if override := override or self.of(draft):
            self.remove(override)
        if not draft.handles:
            draft.leave_room()

    def remove(self, override: Override) -> None:
        """A draft's spool lasts until the kernel forgets its inode, which could take days."""
        super().remove(override)
        if isinstance(override, Drafting | Appended) and not override.draft.handles:
            drop = functools.partial(self._mounted.drop_name, override.folder, override.name)
            self._workers.spawn("dropping a name", drop)

    def expire(self, override: Override) -> None:
        """In a thread, as a commit must not hold up the other names."""
        if isinstance(override, Drafting):
            override.expires_at = math.inf
            self._workers.spawn("finishing a save", functools.partial(self.finish, override))
        else:
            self.remove(override)

    def finish(self, override: Override) -> None:
        """Its program has had its time. A draft that is in use again stays."""
        if not isinstance(override, Drafting):
            self.remove(override)
            return
        with self._commits.as_active(), (draft := override.draft).lock.however_long():
            if not draft.handles and self.of(draft) is override:
                self._commit_finally(draft)
                if draft.save.state is State.SAVED:
                    with contextlib.suppress(EngineError):
                        self._keep_saved_header(draft, override)
                self.retire(draft, override)

    def finish_all(self) -> None:
        for override in self.all():
            Job(self._commits.engine.timeout).run(functools.partial(self.finish, override))

    def changed(self, event: CommitEvent) -> None:
        for override in self.all():
            if isinstance(override, Drafting) and override.draft.save.state is State.SAVED:
                shown = override.draft.staged.array
            else:
                shown = override.file.array if isinstance(override, Saved) else None
            is_stale = shown and not event.changed.isdisjoint(shown.origin.sources)
            if is_stale and override.path != event.path:
                self.remove(override)

    def _wait(self, draft: Draft, override: Override | None) -> None:
        if override is None:  # a later save has its name, so nothing can reach it any more
            if not draft.awaits_rename and draft.size:
                draft.refuse(RefusedSaveError("it was unfinished when another save took its name"))
            self.retire(draft)
            return
        seconds = RENAME_SECONDS if draft.awaits_rename else REOPEN_SECONDS
        override.expires_at = time.monotonic() + seconds
        try:
            self.parking.park(draft)
        except OSError as error:
            log.warning("%s would not outlive a crash: %s", draft.save.path, error.strerror)

    def _commit_finally(self, draft: Draft) -> None:
        if draft.save.is_uncommitted and (draft.size or draft.destination):
            with contextlib.suppress(EngineError):  # it is on record
                draft.refuse_if_failed(None if draft.awaits_rename else draft.save.ending.failure())
                if not (draft.size or draft.can_be_empty):
                    raise draft.refuse(RefusedSaveError("its pixels were never written"))
                draft.awaits_rename = False
                draft.commit_finally()

    def _show_briefly(self, draft: Draft, override: Override) -> None:
        """It is compressed, or of a narrower type, so only the spool has these bytes."""
        audience = Audience.NOBODY
        with contextlib.suppress(EngineError):
            now = rules.existing(self._mounted.folder(override.folder), override.name)
            audience = audience_of(draft, now) if isinstance(now, ArrayFile) else Audience.ALL
            if override.name.endswith(".nc"):  # CDO cannot replace a NetCDF-4 file that it reads
                audience = Audience.WRITER
        if audience is Audience.NOBODY:
            self.retire(draft, override)
            return
        override.only_for = draft.save.writer if audience is Audience.WRITER else None
        override.expires_at = time.monotonic() + REOPEN_SECONDS
        self.parking.unpark(draft)

    def _keep_saved_header(self, draft: Draft, override: Override) -> None:
        folder, name = override.folder, override.name
        array, layout = draft.staged.array, draft.staged.layout
        now = rules.existing(self._mounted.folder(folder), name) if array and layout else None
        if array and layout and isinstance(now, ArrayFile) and now.output_key is None:
            if (audience := audience_of(draft, now)) is Audience.NOBODY:
                return
            file = ArrayFile(draft.source, array, names.split_suffix(name, FORMATS)[1], layout)
            file.identity, file.is_alias = draft.identity, now.is_alias
            only_for = draft.save.writer if audience is Audience.WRITER else None
            saved = Saved(folder, name, file, now.identity, only_for=only_for)
            self.put(saved, instead_of=override)
