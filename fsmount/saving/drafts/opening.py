"""Which draft an open for writing leads to."""

import os
import threading
import time
import weakref

from fsmount import errors
from fsmount.formats.spool import LateCopy, Spool
from fsmount.saving import rules
from fsmount.saving.commit_log import CommitLog
from fsmount.saving.destinations.netcdf.over import OverNetcdf
from fsmount.saving.destinations.ordinary import OrdinaryFile
from fsmount.saving.destinations.over_files import OverFile
from fsmount.saving.destinations.over_numbered import OverNumberedFile
from fsmount.saving.drafts.draft import Draft
from fsmount.saving.drafts.draft_names import DraftNames
from fsmount.saving.drafts.handle import DraftHandle
from fsmount.saving.drafts.overrides import Appended, Drafting
from fsmount.saving.mounted import Mounted
from fsmount.saving.processes.numberings import numbering_of
from fsmount.saving.processes.reading import Reading
from fsmount.saving.processes.writers import Writer
from fsmount.saving.save import REOPEN_SECONDS, Save
from fsmount.saving.states import State
from fsmount.store.runtime.jobs import JobLock
from fsmount.tree.held import Inode
from fsmount.tree.nodes import File, Node
from fsmount.tree.shelves import file_on

_Promise = tuple[int, int, str]
"""A thread, and the folder and name that it was told to look up again."""


class Drafts:
    """Truncating an inode would crash its readers, so an open that needs a new draft is answered
    with ESTALE. The kernel then looks the name up again, but only once: hence the promises.
    """

    def __init__(self, commits: CommitLog, mounted: Mounted) -> None:
        self.names = DraftNames(commits, mounted)
        self._commits, self._folder_of = commits, mounted.folder
        self._promised: dict[_Promise, tuple[Draft, float]] = {}
        self._copying: weakref.WeakValueDictionary[str, JobLock] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def promised(self, thread: int, parent: Inode, name: str) -> Draft | None:
        promise = self._promised.get((thread, parent.number, name))
        return promise[0] if promise and time.monotonic() < promise[1] else None

    def new(
        self,
        parent: Inode,
        name: str,
        writer: Writer,
        spool: Spool | None = None,
        stated_ns: int | None = None,
    ) -> Draft:
        """It is not shown yet."""
        folder, path = self._folder_of(parent), parent.path_of(name)
        was_read = self._commits.readings.has_opened(writer, path)
        destination = rules.destination(folder, name, was_read=was_read, stated_ns=stated_ns)
        if isinstance(destination, OverFile) and numbering_of(destination.file):
            destination = OverNumberedFile(destination.file, self._commits, writer)
        save = Save(self._commits, path, writer, State.WRITING)
        draft = Draft(save, rules.writable_source(folder), destination, spool)
        is_new = draft.is_ordinary and rules.existing(folder, name) is None
        draft.awaits_rename = not destination or (is_new and rules.looks_temporary(folder, name))
        return draft

    def create(self, parent: Inode, name: str, writer: Writer, flags: int) -> Draft:
        """The kernel found no such name, but our listing may be older than the file."""
        if isinstance(left := self.names.get(parent, name), Appended) and flags & os.O_APPEND:
            self.names.show(parent, name, left.draft)
            return left.draft
        draft = self.new(parent, name, writer)
        file = draft.destination
        if isinstance(file, OrdinaryFile) and (flags & os.O_EXCL or not flags & os.O_TRUNC):
            catalog, file.replaces = file.source.catalog, None
            if catalog.store.stat(file.key):
                catalog.refresh()
                if flags & os.O_EXCL:
                    raise errors.ExistsError(f"{name} has been made by someone else")
                draft = self._copy_of(parent, name, writer, None)
        self.names.show(parent, name, draft)
        return draft

    def continued(self, parent: Inode, name: str, writer: Writer, shown: File | None) -> Draft:
        """The one that all writers of the name share. A new one starts as a copy of `shown`."""
        with self._lock:
            copying = self._copying.setdefault(parent.path_of(name), JobLock())
        with copying:
            if isinstance(override := self.names.get(parent, name), Drafting):
                with override.draft.lock:
                    if self.names.of(override.draft):
                        override.draft.expected += 1
                        return override.draft
            draft = self._copy_of(parent, name, writer, shown)
            draft.expected = 1
            self.names.show(parent, name, draft, seconds=REOPEN_SECONDS)
            return draft

    def redirect(self, thread: int, inode: Inode, draft: Draft) -> errors.StaleError:
        assert inode.parent
        if draft.is_ordinary and not draft.handles:
            inherited = inode.node.shown_number if isinstance(inode.node, Draft) else None
            draft.shown_number = draft.shown_number or inherited or inode.number
        now = time.monotonic()
        for key, (_, deadline) in list(self._promised.items()):
            if deadline < now:
                self._promised.pop(key, None)
        self._promised[thread, inode.parent.number, inode.name] = draft, now + REOPEN_SECONDS
        return errors.StaleError("a save takes a new inode")

    def open(
        self, inode: Inode, draft: Draft, flags: int, thread: int, writer: Writer
    ) -> DraftHandle | None:
        """None if this open needs another draft."""
        assert inode.parent
        parent, name = inode.parent, inode.name
        promise = self._promised.pop((thread, parent.number, name), None)
        with draft.lock:
            is_promised, is_shown = promise and promise[0] is draft, self.names.of(draft)
            if is_promised:
                draft.expected = max(0, draft.expected - 1)
            elif not is_shown:
                return None
            elif flags & os.O_TRUNC and (draft.size or draft.handles):
                if not draft.awaits_rename:
                    return None
                draft.truncate(0, may_be_mapped=False)
            if is_shown or flags & os.O_TRUNC:
                self.names.show(parent, name, draft)
            ending = self._commits.exits.of(writer)
            return DraftHandle(inode, draft, flags, ending, self.names.closed)

    def _copy_of(self, parent: Inode, name: str, writer: Writer, shown: Node | None) -> Draft:
        draft = self.new(parent, name, writer)
        if isinstance(file := draft.destination, OrdinaryFile):
            stat = file.source.catalog.store.stat(file.key)
            file.replaces = stat.fingerprint if stat else None
            shown = file_on(file.shelf, name, stat) if stat else None
        else:
            shown = shown or rules.existing(self._folder_of(parent), name)
        if isinstance(shown, File):
            if isinstance(file, OverNetcdf):
                draft.spool = LateCopy(shown.content(), self._commits.room)
            else:
                draft.spool.fill(content := shown.content(), range(content.size))
            draft.save.state, draft.modified_ns = State.SAVED, shown.modified_ns
            if draft.size and draft.destination and draft.destination.merges:
                draft.base = Reading(None, spool=draft.share_spool())
                # xarray's mode="a" writes back all that it read, which may have been long ago.
                read = self._commits.readings.of(writer, parent.path_of(name))
                if isinstance(file, OverNetcdf) and read and read.identity == shown.identity:
                    draft.base = read.over(draft.spool)
        return draft
