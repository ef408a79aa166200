"""The file operations of a writable mount: what names mean, and opening, syncing and resizing."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fsmount import errors
from fsmount.formats.layout import Content
from fsmount.formats.registry import FORMATS, formats_with
from fsmount.paths.base import Source
from fsmount.saving import rules
from fsmount.saving.closing import Closing
from fsmount.saving.commit_log import CommitLog
from fsmount.saving.destinations.netcdf.over import is_netcdf
from fsmount.saving.destinations.over_numbered import OverNumberedFile
from fsmount.saving.drafts.draft import Draft
from fsmount.saving.drafts.handle import DraftHandle
from fsmount.saving.drafts.opening import Drafts
from fsmount.saving.drafts.orphans import adopt_orphans
from fsmount.saving.drafts.overrides import Appended, Drafting, Hidden, Saved
from fsmount.saving.in_place.edits import Edit
from fsmount.saving.in_place.handle import EditHandle
from fsmount.saving.mounted import Mounted
from fsmount.saving.naming.copies import DatasetCopies
from fsmount.saving.naming.making import stage_folder
from fsmount.saving.naming.removing import Removing
from fsmount.saving.naming.renaming import Place, Renaming
from fsmount.saving.processes.numberings import numbering_of, reading_path
from fsmount.saving.processes.reading import Reading, Witness
from fsmount.saving.processes.readings import present_path
from fsmount.saving.processes.witnessed import WitnessedHandle
from fsmount.saving.processes.writers import Caller, Writer
from fsmount.saving.save import Save
from fsmount.saving.states import State
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.runtime.engine import Engine
from fsmount.store.runtime.jobs import Job, current_job
from fsmount.store.runtime.spill import Room
from fsmount.store.writing.transactions.committer import CommitEvent
from fsmount.store.writing.transactions.recovery import adopt_related
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.held import Handle, Inode
from fsmount.tree.nodes import File, Folder, Node

_LARGEST_COPIED_OUTPUT = 1 << 30
_LARGEST_COPIED_DATA_NC = 64 << 20


class Saving:
    """Programs save by truncating, renaming, unlinking or mapping. Each must become one commit."""

    def __init__(self, engine: Engine, mount: str, room: Room, mounted: Mounted) -> None:
        """`mount` is the same whenever this source is mounted."""
        self.commits = commits = CommitLog(engine, mount, room, self._changed)
        self.closing = Closing()
        self._engine, self._mounted = engine, mounted
        self._readings = commits.readings
        self._drafts = Drafts(commits, mounted)
        self._names = self._drafts.names
        self._copies = DatasetCopies(commits, self._names, mounted.folder)
        self._removing = Removing(commits, self._names, mounted.folder)
        self._renaming = Renaming(commits, self._drafts, mounted.folder)
        self._edits_lock = threading.Lock()

    def recover(self, source: Source) -> list[str]:
        """Call for each writable source before serving it. Gives why any commits were left."""
        self.commits.sources.append(source)
        self.commits.engine.spill.expected_loan = self._readings.copies.most_of_one
        committer = self.commits.committer
        problems = adopt_related(committer, source.catalog.store, source.options.for_store())
        Job(self._engine.timeout).run(committer.finish_pending)
        committer.keep_retrying()
        return [f"cannot finish the commit {problem}" for problem in problems]

    def resume(self) -> list[str]:
        """Call once names can be looked up: takes over what earlier mounts left. Gives warnings."""
        self.commits.refused_files.load()
        adopt_orphans(self._drafts, self.commits, self._mounted.inode_at)
        return list(self._names.parking.left_by_other_hosts(self._engine.sharing.top))

    def drain(self) -> None:
        """Call once the kernel has gone: waits for commits under way, and finishes the rest."""
        self.commits.wait_until_idle()
        self.finish_waiting()

    def finish_waiting(self) -> None:
        self.closing.wait()
        self.commits.exits.settle()
        self._names.finish_all()

    def status(self) -> dict[str, Any]:
        self.closing.wait(at_most=1.0)  # so that a close just made is accounted for
        self.commits.exits.settle_urgent()
        report = self.commits.status()
        return {**report, "active": max(report["active"], len(self.closing))}

    def log(self, stores: list[KeyValueStore]) -> list[dict[str, Any]]:
        self.closing.wait(at_most=1.0)
        self.commits.exits.settle()
        return self.commits.committer.history.log(stores)

    def undo(self, commit: str | None, caller: Caller) -> dict[str, Any]:
        def may_change(store: KeyValueStore, key: str) -> bool:
            sources = (each for each in self.commits.sources if each.catalog.store is store)
            return any(rules.may_change(source, key) for source in sources)

        self.closing.wait()
        self.commits.exits.settle()
        return self.commits.undo(commit, self._mounted.writer_of(caller), may_change)

    def child(self, parent: Inode, name: str, caller: Caller, stored: Callable[[], Node]) -> Node:
        """What the name means, given what it would mean without saving."""
        if not self.commits.sources:
            return stored()
        if promised := self._drafts.promised(caller.thread, parent, name):
            return promised
        self.commits.exits.settle_urgent()
        if isinstance(before := self._names.get(parent, name), Drafting):
            self.closing.wait(lambda handle: handle.inode.node is before.draft)
        if (override := self._names.get(parent, name)) and override.only_for:
            current_job().before_waiting()
            override = override if override.is_for(self._mounted.writer_of(caller)) else None
        match override:
            case Hidden():
                raise errors.NoSuchPathError("it was unlinked, and will be back in a moment")
            case Drafting():
                return override.draft
            case Appended() if rules.may_be_renamed(name):  # by `mv`, which is another process
                return override.draft
            case Appended() if time.monotonic() < override.visible_until:
                current_job().before_waiting()
                if self._mounted.writer_of(caller) == override.draft.save.writer:
                    return override.draft
            case Saved():
                now = rules.existing(self._mounted.folder(parent), name)
                if isinstance(now, ArrayFile) and now.identity == override.identity:
                    return override.file
                self._names.remove(override)
        if self._is_being_created(parent, name):
            raise errors.NoSuchPathError("it is being saved, and appears once complete")
        try:
            node = self.commits.refused_files.find(parent.path, name) or stored()
        except errors.NoSuchPathError:
            if twin := self._removing.twins.at(parent.path_of(name)):
                return twin
            if not self._removing.made_folders.lingers(parent.path_of(name)):
                raise
            return Folder()
        is_our_info = name == "info.json" and isinstance(node, File) and not node.shelf
        if is_our_info and self._copies.is_being_copied_to(parent.path):
            raise errors.NoSuchPathError("a copier expects the folder that it made to be empty")
        return node

    def listing(
        self, parent: Inode, stored: Iterable[tuple[str, Node]]
    ) -> Iterator[tuple[str, Node]]:
        ours, refused = self._names.in_folder(parent), self.commits.refused_files
        for name, node in stored:
            override = ours.pop(name, None)
            if override and override.only_for:
                yield name, node
            elif isinstance(override, Drafting):
                yield name, override.draft
            elif isinstance(override, Saved):
                yield name, override.file
            elif not override and not (ours and self._is_being_created(parent, name)):
                yield name, node
        yield from ((name, o.draft) for name, o in ours.items() if isinstance(o, Drafting))
        yield from refused.in_folder(parent.path).items()

    def can_write(self, file: File) -> bool:
        """Perhaps only after reading it."""
        return isinstance(file, Draft) or rules.why_read_only(file) is None

    def has_read(self, caller: Caller, path: str) -> bool:
        current_job().before_waiting()
        return self._readings.has_opened(self._mounted.writer_of(caller), path)

    def wait_for_commits(self, file: File) -> None:
        """So that a file opened after a close shows what that close committed, and all of it."""
        if file.sources:
            self.closing.wait(lambda handle: not file.sources.isdisjoint(handle.changes))
            self.commits.exits.settle_urgent()
            self.commits.committer.wait_for(file.sources)

    def open_to_read(
        self, inode: Inode, content: Content, caller: Caller, valid_since: float
    ) -> Handle | None:
        """None unless its process could come to save over it."""
        file = inode.node
        if isinstance(file, Draft):
            self._abandon_if_empty(file)
            self._retire_if_outdated(file)
            self._note_read_draft(inode, file, caller)
        elif isinstance(file, File) and not file.shelf and self.can_write(file):
            current_job().before_waiting()
            witness = self._witness(inode, file, self._mounted.writer_of(caller))
            return WitnessedHandle(inode, content, witness, pages_valid_since=valid_since)
        return None

    def note_reading(self, inode: Inode, content: Content, caller: Caller) -> None:
        """Of a file that cannot be written. It matters if it is a past version, or has labels."""
        if self.commits.sources and numbering_of(inode.node):
            current_job().before_waiting()
            self.commits.numberings.note(self._mounted.writer_of(caller), inode.node)
        if self.commits.sources and (present := present_path(inode.path)):
            current_job().before_waiting()
            self._readings.note_past(self._mounted.writer_of(caller), present, content)

    def open_to_write(self, inode: Inode, flags: int, caller: Caller, valid_since: float) -> Handle:
        file, parent, writer = inode.node, inode.parent, self._mounted.writer_of(caller)
        assert parent
        assert isinstance(file, File)
        self.commits.keep_room()
        if flags & os.O_ACCMODE == os.O_RDWR:
            self._readings.note_probed(writer, inode.path)
        if isinstance(file, Draft):
            if handle := self._drafts.open(inode, file, flags, caller.thread, writer):
                return handle
        elif not flags & os.O_TRUNC and not self._is_continued_whole(inode, file, writer, flags):
            return self._open_in_place(inode, flags, writer, valid_since)
        if flags & os.O_TRUNC:
            draft = self._drafts.new(parent, inode.name, writer)
        else:
            shown = None if isinstance(file, Draft) else file
            draft = self._drafts.continued(parent, inode.name, writer, shown)
        raise self._drafts.redirect(caller.thread, inode, draft)

    def create(self, parent: Inode, name: str, flags: int, mode: int, caller: Caller) -> Draft:
        writer = self._mounted.writer_of(caller)
        self._copies.check_name(parent, name, writer)
        self._removing.restore_if_saved_again(parent, name, writer)
        draft = self._drafts.create(parent, name, writer, flags)
        draft.mode, draft.uid = mode & 0o666 | 0o600, caller.uid
        return draft

    def mkdir(self, parent: Inode, name: str, caller: Caller) -> None:
        path, writer = parent.path_of(name), self._mounted.writer_of(caller)
        stage = functools.partial(stage_folder, self._mounted.folder(parent), name)
        with self._copies.making(path, writer):
            self.commits.commit(stage, path, writer)

    def remove(self, parent: Inode, name: str, node: Node, caller: Caller) -> None:
        if self._removing.twins.remove(parent.path_of(name), node):
            return
        if isinstance(node, Folder):
            self.closing.wait()
            self._removing.rmdir(parent, name, node, self._mounted.writer_of(caller))
        else:
            self._removing.unlink(parent, name, node, self._mounted.writer_of(caller))

    def rename(self, node: Node, old: Place, new: Place, caller: Caller) -> None:
        writer = self._mounted.writer_of(caller)
        self.closing.wait(lambda handle: handle.inode.node is node or isinstance(node, Folder))
        if isinstance(node, File):
            self._copies.check_name(*new, writer)
        self._renaming.rename(node, old, new, writer)

    def sync(self, inode: Inode) -> None:
        """As on a disk, an fsync is for the file and not for one of its descriptors."""
        if isinstance(edit := inode.edit, Edit):
            self.closing.wait(lambda handle: handle.inode is inode)
            edit.sync()
        named = self._names.get(inode.parent, inode.name) if inode.parent else None
        draft = named.draft if isinstance(named, Drafting) else None
        if draft := inode.node if isinstance(inode.node, Draft) else draft:
            self.closing.wait(lambda handle: handle.inode.node is draft)
            with draft.lock:
                draft.sync()
                if draft.awaits_rename and draft.save.is_uncommitted:
                    self._names.parking.park(draft)
                if not draft.handles and self._names.of(draft):
                    self._names.closed(draft)

    def truncate(self, inode: Inode, size: int, handle: Handle | None, caller: Caller) -> None:
        file = inode.node
        if isinstance(handle, DraftHandle):
            handle.truncate(size)
        elif isinstance(file, Draft) or (isinstance(file, File) and file.shelf):
            self._truncate_by_name(inode, size, self._mounted.writer_of(caller))
        elif reason := rules.why_read_only(file):
            raise errors.ForbiddenError(reason)
        elif isinstance(file, File) and file.content().size != size:
            raise errors.ProtectedError("an array's file cannot be resized")

    def set_mode(self, inode: Inode, mode: int, caller: Caller) -> None:
        """A store keeps no modes, and copying programs fail unless theirs seem to be taken."""
        file, named = inode.node, inode.parent and self._names.get(inode.parent, inode.name)
        if isinstance(file, Draft):
            file.mode = mode & 0o666 | 0o600
            if isinstance(named, Appended):  # that is their last step
                named.visible_until = 0
        elif not mode & 0o222 and isinstance(file, File) and self.can_write(file):
            writer = self._mounted.writer_of(caller)
            if not self._readings.has_just_saved(writer, inode.path):
                raise errors.ProtectedError("a mode would protect nothing; mount it read-only")

    def _truncate_by_name(self, inode: Inode, size: int, writer: Writer) -> None:
        assert inode.parent
        draft = self._drafts.continued(inode.parent, inode.name, writer, None)
        with draft.lock:
            draft.expected -= 1
            if not (draft.is_ordinary or draft.save.is_uncommitted or draft.handles):
                raise errors.ProtectedError("a saved file cannot be resized")
            handle = DraftHandle(inode, draft, os.O_WRONLY, draft.save.ending, self._names.closed)
        with contextlib.ExitStack() as stack:
            stack.callback(handle.release)
            handle.truncate(size)
        draft.save.raise_refusal()

    def _abandon_if_empty(self, draft: Draft) -> None:
        """A reader should not be shown a bare truncation, which destroys nothing."""
        is_bare = not (draft.handles or draft.size or draft.is_ordinary)
        is_over_an_array = draft.destination and draft.destination.changes
        if is_bare and is_over_an_array and (override := self._names.of(draft)):
            self._names.finish(override)
            raise errors.StaleError("the name means the array again")

    def _retire_if_outdated(self, draft: Draft) -> None:
        with draft.lock:
            if not draft.expected and self._names.of(draft) and draft.is_outdated():
                self._names.retire(draft)
                raise errors.StaleError("the name means the array again")

    def _note_read_draft(self, inode: Inode, draft: Draft, caller: Caller) -> None:
        is_numbered = isinstance(draft.destination, OverNumberedFile)
        if is_numbered and (reader := self._mounted.writer_of(caller)) != draft.save.writer:
            self.commits.numberings.note_unknown(reader)
        if draft.save.state is State.SAVED and draft.destination and draft.destination.merges:
            with draft.lock:
                reading = Reading(draft.staged.layout, spool=draft.share_spool())
            self._readings.note_read(self._mounted.writer_of(caller), inode.path, reading)

    def _witness(self, inode: Inode, file: File, process: Writer) -> Witness:
        path = inode.path
        if isinstance(file, ArrayFile) and numbering_of(file):
            self.commits.numberings.note(process, file)
            self._readings.note_opened(process, path)
            path = reading_path(file)
        return self._readings.open(process, path, file.content(), file.identity)

    def _is_continued_whole(self, inode: Inode, file: File, writer: Writer, flags: int) -> bool:
        """TIFF writers come back to add pages or a description, which no edit in place can take."""
        if file.shelf:
            return True
        if is_netcdf(file):  # NetCDF's library opens it to read too, and may rewrite the header
            if not isinstance(file, ArrayFile):
                return file.layout.size <= _LARGEST_COPIED_OUTPUT
            is_small = file.layout.size <= _LARGEST_COPIED_DATA_NC
            return is_small and flags & os.O_ACCMODE == os.O_RDWR
        is_tiff = inode.name.lower().endswith((".tif", ".tiff"))
        if file.output_key is not None:
            is_one_run = isinstance(file, ArrayFile) and len(file.layout.pixels()) == 1
            is_updated = is_tiff or inode.name.lower().endswith(".mrc")  # as by mrcfile's r+
            if not is_one_run or (is_updated and file.content().size <= _LARGEST_COPIED_OUTPUT):
                return True
        if is_tiff and isinstance(file, ArrayFile) and FORMATS[file.suffix].place:  # GDAL's update
            return file.layout.size <= _LARGEST_COPIED_OUTPUT
        return is_tiff and self._readings.has_just_saved(writer, inode.path)

    def _open_in_place(self, inode: Inode, flags: int, writer: Writer, since: float) -> Handle:
        file, path = inode.node, inode.path
        assert inode.parent
        was_read = self._readings.has_opened(writer, path)
        folder = self._mounted.folder(inode.parent)
        rules.require_writable(folder, inode.name, file, was_read=was_read)
        if not isinstance(file, ArrayFile):
            raise errors.ForbiddenError(
                "a dataset.nc of over 1 GiB can be saved over, but not changed in place; "
                "open that of a smaller view, such as vars_NAME"
            )
        placed = file.layout.pixels()
        if len(placed) != 1 or placed[0][1].array.why_read_only():
            raise errors.ForbiddenError(
                "this file can be saved over, but not written in place; "
                "a data.geo.tif can be, in a crop of up to 1 GiB"
            )
        can_read = flags & os.O_ACCMODE == os.O_RDWR
        self.commits.numberings.require_no_other(writer, file, can_read=can_read)
        read_as = reading_path(file) if numbering_of(file) else path
        reads = can_read or self._readings.of(writer, read_as)
        witness = self._witness(inode, file, writer) if reads else None
        save = Save(self.commits, path, writer, State.SAVED, "{}.patch")
        forget = functools.partial(self._readings.forget, writer, read_as)
        while True:
            with self._edits_lock:
                edit = inode.edit or Edit(inode, file, self.commits, self._mounted.drop_pages)
                inode.edit = edit
            assert isinstance(edit, Edit)
            with edit.lock:
                if inode.edit is edit:  # its last handle may have closed meanwhile
                    return EditHandle(inode, edit, flags, save, witness, forget, since)

    def _is_being_created(self, parent: Inode, name: str) -> bool:
        for suffix in formats_with("parse"):
            if isinstance(override := self._names.get(parent, f"{name}.{suffix}"), Drafting):
                draft = override.draft
                is_new = draft.destination and draft.destination.merges and not draft.base
                return bool(is_new and draft.destination and not draft.destination.changes)
        return False

    def _changed(self, event: CommitEvent) -> None:
        self._names.changed(event)
        if self.commits.numberings.are_in_use:  # a folder below relabel has the old numbering
            self._engine.restructured_at = time.monotonic()
        for source in list(self.commits.sources):
            event.refresh(source.catalog)
