"""The file operations of a writable mount."""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fsmount import errors
from fsmount.formats.registry import formats_with
from fsmount.paths.base import Source
from fsmount.saving import rules
from fsmount.saving.closing import Closing
from fsmount.saving.commit_log import CommitLog
from fsmount.saving.destinations.named import NamedOutput
from fsmount.saving.destinations.new_datasets import stage_group
from fsmount.saving.drafts.draft import Draft, DraftHandle
from fsmount.saving.drafts.draft_names import REOPEN_SECONDS, DraftNames
from fsmount.saving.in_place.edits import Edit, EditHandle
from fsmount.saving.writers import Writer
from fsmount.store.errors import PendingCommitError
from fsmount.store.runtime.engine import Engine
from fsmount.store.runtime.jobs import Job
from fsmount.store.writing.transactions.committer import CommitEvent
from fsmount.store.writing.transactions.recovery import adopt_related
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.held import Handle, Inode
from fsmount.tree.nodes import File, Folder, Node

RENAME_NOREPLACE = 1


class Saving:
    """Programs save by truncating, renaming, unlinking or mapping. Each must become one commit."""

    def __init__(
        self,
        engine: Engine,
        folder_of: Callable[[Inode], Folder],
        drop_pages: Callable[[Inode], None],
        writer_of: Callable[[int], Writer],
    ) -> None:
        self.commits = CommitLog(engine, self._changed)
        self.closing = Closing()
        self._folder_of, self._drop_pages, self._writer_of = folder_of, drop_pages, writer_of
        self._engine = engine
        self._rules = rules.Rules()
        self._names = DraftNames(engine.workers)
        self._sources: list[Source] = []
        self._promised: dict[tuple[int, int, str], tuple[Draft, float]] = {}
        """Drafts for threads that were told to look a name up again, by thread, folder and name."""
        self._edits_lock = threading.Lock()

    def recover(self, source: Source) -> None:
        """Call for each writable source before serving it."""
        self._sources.append(source)
        committer = self.commits.committer
        adopt_related(committer, source.catalog.store, source.options.for_store())
        Job(self._engine.timeout).run(committer.finish_pending)
        committer.keep_retrying()

    def drain(self) -> None:
        """Call once the kernel has gone: waits for commits under way, and sets the rest aside."""
        self.commits.wait_until_idle()
        for override in self._names.all():
            self._names.expire(override)

    def status(self) -> dict[str, Any]:
        self.closing.wait(at_most=1.0)  # so that a close just made is accounted for
        report = self.commits.status()
        return {**report, "active": max(report["active"], len(self.closing))}

    def child(self, parent: Inode, name: str, thread: int, stored: Callable[[], Node]) -> Node:
        """What the name means, given what it would mean without saving."""
        promise = self._promised.get((thread, parent.number, name))
        if promise and time.monotonic() < promise[1]:
            return promise[0]
        if (before := self._names.get(parent, name)) and isinstance(before.file, Draft):
            self.closing.wait(lambda handle: handle.inode.node is before.file)
        if override := self._names.get(parent, name):
            if override.file is None:
                raise errors.NoSuchPathError("it was unlinked, and will be back in a moment")
            if override.array is None:
                return override.file
            now = self._rules.existing(self._folder_of(parent), name)
            if isinstance(now, ArrayFile) and now.array.key == override.array.key:
                return override.file
            self._names.expire(override)
        if self._is_being_created(parent, name):
            raise errors.NoSuchPathError("it is being saved, and appears once complete")
        return stored()

    def listing(
        self, parent: Inode, stored: Iterable[tuple[str, Node]]
    ) -> Iterator[tuple[str, Node]]:
        ours = {o.name: o for o in self._names.all() if o.folder.number == parent.number}
        if not ours:
            yield from stored
            return
        for name, node in stored:
            override = ours.pop(name, None)
            if override and override.file:
                yield name, override.file
            elif not override and not self._is_being_created(parent, name):
                yield name, node
        yield from ((name, o.file) for name, o in ours.items() if o.file and not o.array)

    def can_write(self, file: File) -> bool:
        return isinstance(file, Draft) or self._rules.why_read_only(file) is None

    def wait_for_commits(self, file: File) -> None:
        """So that a file opened after a close shows what that close committed, and all of it."""
        if file.sources:
            self.closing.wait(lambda handle: not file.sources.isdisjoint(handle.changes))
            self.commits.committer.wait_for(file.sources)

    def abandon_if_empty(self, file: File) -> None:
        """A reader should not be shown a bare truncation, which destroys nothing."""
        if not isinstance(file, Draft) or file.writers or file.spool.size:
            return
        if file.destination and file.destination.changes and (override := self._names.of(file)):
            self._names.expire(override)
            raise errors.StaleError("the name means the array again")

    def open_to_write(self, inode: Inode, flags: int, thread: int, valid_since: float) -> Handle:
        file, parent = inode.node, inode.parent
        assert parent
        self.commits.keep_room()
        if isinstance(file, Draft):
            promise = self._promised.pop((thread, parent.number, inode.name), None)
            if promise and promise[0] is file:
                self._names.show(parent, inode.name, file)
            with file.lock:
                if file.destination is None and flags & os.O_TRUNC:
                    file.change(lambda spool: spool.truncate(0))
                is_untouched = not (file.spool.size or file.writers or file.is_retired)
                if is_untouched or not flags & os.O_TRUNC:
                    return self._open_draft(inode, file, flags, thread)
        elif not flags & os.O_TRUNC:
            return self._open_in_place(inode, flags, thread, valid_since)
        # Truncating this inode would crash its readers, so have the kernel take a new one.
        draft = self._new_draft(parent, inode.name, thread)
        now = time.monotonic()
        for key, (_, deadline) in list(self._promised.items()):
            if deadline < now:
                self._promised.pop(key, None)
        self._promised[thread, parent.number, inode.name] = draft, now + REOPEN_SECONDS
        raise errors.StaleError("a save takes a new inode")

    def create(self, parent: Inode, name: str, thread: int) -> Draft:
        draft = self._new_draft(parent, name, thread)
        self._names.show(parent, name, draft)
        return draft

    def truncate(self, file: Node, size: int) -> None:
        if isinstance(file, Draft):
            with file.lock:
                if file.is_retired or (file.is_committed and not file.writers):
                    raise errors.ProtectedError("a saved file cannot be resized")
                file.change(lambda spool: spool.truncate(size))
        elif self._rules.require_writable(file).layout.size != size:
            raise errors.ProtectedError("an array's file cannot be resized")

    def unlink(self, parent: Inode, name: str, node: Node) -> None:
        if isinstance(node, Draft):
            with node.lock:
                self._names.retire(node)
                if not node.is_committed:
                    node.destination = None
            if self._rules.existing(self._folder_of(parent), name) is None:
                return
        elif not isinstance(node, File) or not self.can_write(node):
            raise errors.ProtectedError("stored data is never removed")
        self._names.hide(parent, name)

    def rename(self, draft: Node, parent: Inode, name: str, flags: int) -> None:
        if not isinstance(draft, Draft) or draft.is_committed or flags & ~RENAME_NOREPLACE:
            raise errors.ProtectedError("stored data is never renamed")
        self.closing.wait(lambda handle: handle.inode.node is draft)
        folder = self._folder_of(parent)
        destination = self._rules.destination(folder, name)
        with draft.lock:
            before = draft.destination, draft.source, draft.path
            draft.destination, draft.source = destination, rules.writable_source(folder)
            draft.path = parent.path_of(name)
            try:
                draft.commit_renamed()
            except errors.RefusedSaveError:
                draft.destination, draft.source, draft.path = before
                raise
            except PendingCommitError:
                self._names.retire(draft)
                raise
            if old := self._names.of(draft):
                self._names.remove(old)
            self._names.show(parent, name, draft)
            if not draft.writers:
                self._names.closed(draft)

    def mkdir(self, parent: Inode, name: str, thread: int) -> None:
        folder = self._folder_of(parent)
        source, found = rules.writable_source(folder), rules.group_shown_by(folder)
        if found is None:
            raise errors.ForbiddenError("folders can be made only in a group")
        rules.require_writable_key(source, found.key)
        if found.group and name in found.group.own_files:
            raise errors.ExistsError("that is the name of the group's metadata")
        stage = functools.partial(stage_group, found, name)
        self.commits.commit(stage, parent.path_of(name), self._writer_of(thread))

    def _new_draft(self, parent: Inode, name: str, thread: int) -> Draft:
        folder = self._folder_of(parent)
        destination = self._rules.destination(folder, name)
        source, writer = rules.writable_source(folder), self._writer_of(thread)
        return Draft(self.commits, source, parent.path_of(name), destination, writer)

    def _open_draft(self, inode: Inode, draft: Draft, flags: int, thread: int) -> Handle:
        if draft.is_retired:
            raise errors.StaleError("the save is over")
        self._names.reopened(draft)
        return DraftHandle(inode, draft, flags, self._writer_of(thread), self._names.closed)

    def _open_in_place(self, inode: Inode, flags: int, thread: int, valid_since: float) -> Handle:
        file = self._rules.require_writable(inode.node)
        placed = file.layout.pixels()
        if len(placed) != 1 or placed[0][1].array.why_read_only():
            raise errors.ForbiddenError("this format can be saved over, but not written in place")
        writer = self._writer_of(thread)
        while True:
            with self._edits_lock:
                edit = inode.edit = inode.edit or Edit(inode, file, self.commits, self._drop_pages)
            assert isinstance(edit, Edit)
            with edit.lock:
                if inode.edit is edit:  # its last handle may have closed meanwhile
                    return EditHandle(inode, edit, flags, writer, valid_since)

    def _is_being_created(self, parent: Inode, name: str) -> bool:
        for suffix in formats_with("parse"):
            override = self._names.get(parent, f"{name}.{suffix}")
            if override and isinstance(override.file, Draft):
                destination = override.file.destination
                return (
                    isinstance(destination, NamedOutput)
                    and not destination.changes
                    and not override.file.is_committed
                )
        return False

    def _changed(self, event: CommitEvent) -> None:
        self._names.changed(event)
        self._rules.created |= event.created
        if event.changes_metadata:
            within = event.only_within.url if event.only_within else ""
            for catalog in (source.catalog for source in self._sources):
                top = f"{catalog.store.url}/"
                catalog.refresh(within.removeprefix(top) if within.startswith(top) else "")
