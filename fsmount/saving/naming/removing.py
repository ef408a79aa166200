"""unlink and rmdir. Each removal is a commit, and so can be undone."""

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from fsmount import errors
from fsmount.paths.shelf import Shelf
from fsmount.saving import rules
from fsmount.saving.commit_log import CommitLog
from fsmount.saving.destinations.ordinary import OrdinaryFile, stage_departure
from fsmount.saving.drafts.draft import Draft
from fsmount.saving.drafts.draft_names import DraftNames
from fsmount.saving.drafts.overrides import Hidden
from fsmount.saving.naming import folders
from fsmount.saving.naming.made_folders import MadeFolders, is_made_of_files
from fsmount.saving.naming.twins import GoneFile, GoneFolder, Twins
from fsmount.saving.processes.writers import Writer
from fsmount.saving.refused import RefusedFile
from fsmount.saving.save import REOPEN_SECONDS
from fsmount.saving.states import Event, State
from fsmount.store.errors import EngineError, NotWritableError
from fsmount.store.writing import outputs
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.held import Inode
from fsmount.tree.nodes import File, Folder, Node
from fsmount.tree.shelves import entries_of, shelf_of

_PROTECTED = "only ordinary files, and datasets that saves made, can be removed"


class _Removed(NamedTuple):
    by: Writer
    path: str
    commit: str
    at: float


class Removing:
    def __init__(
        self, commits: CommitLog, names: DraftNames, folder_of: Callable[[Inode], Folder]
    ) -> None:
        self._commits, self._names, self._folder_of = commits, names, folder_of
        self._last_outputs: list[_Removed] = []
        self._being_emptied: dict[str, Writer] = {}
        self.made_folders = MadeFolders()
        self.twins = Twins()

    def unlink(self, parent: Inode, name: str, node: Node, writer: Writer) -> None:
        folder, path = self._folder_of(parent), parent.path_of(name)
        if isinstance(node, RefusedFile):
            self._commits.refused_files.remove(parent.path, name)
            return
        if isinstance(node, Draft):
            with node.lock:
                self._names.retire(node)
                if node.save.state is not State.SAVED or node.handles:
                    node.save.note(Event.UNLINK)
            if (stored := rules.existing(folder, name)) is None:
                return
            node = stored
        assert isinstance(node, File)
        reason = rules.why_read_only(node)
        if is_made_of_files(folder):
            self._names.hide(parent, name)
        elif node.shelf and not reason:
            self.made_folders.note_unlinking(parent, folder, name, writer)
            self._commit(lambda transaction: stage_unlink(node, name, transaction), path, writer)
        elif node.output_key is not None and not reason:
            self._unlink_output(name, node, path, writer)
            stem = node.output_key.rpartition("/")[2]
            self._forget_hidden(parent.path_of(stem))
            is_awaited = self._being_emptied.pop(parent.path_of(stem), None) == writer
            self.twins.keep(parent, stem, GoneFolder(), writer, is_awaited=is_awaited)
        elif self._is_in_writable_output(folder):  # `rm -r` empties a folder before it removes it
            self._being_emptied = {p: w for p, w in self._being_emptied.items() if w.is_running()}
            self._being_emptied |= {parent.path: writer} if name == "info.json" else {}
            self._names.hide(parent, name)
        elif reason and not node.sources and folders.is_ordinary(folder):  # its info.json
            rules.writable_shelf(folder)
            self._names.hide(parent, name)
        elif reason:
            raise errors.ProtectedError(_PROTECTED)
        else:
            rules.require_writable(
                folder, name, node, was_read=self._commits.readings.has_opened(writer, path)
            )
            self._names.hide(parent, name)

    def rmdir(self, parent: Inode, name: str, node: Folder, writer: Writer) -> None:
        path = parent.path_of(name)
        if self._names.drafts_below(path) or self._commits.refused_files.in_folder(path):
            raise errors.NotEmptyError("something is being saved in it, or was refused there")
        if self.made_folders.remove(path) or is_made_of_files(node):
            return
        saved_as = None
        if key := folders.output_key_of(node):
            saved_as = outputs.saved_name(rules.writable_source(node).catalog, key)
            if self._being_emptied.pop(path, None) != writer:
                raise errors.NotEmptyError("it is an array; remove it with rm -r")
        elif folders.is_ordinary(node):
            if any(_is_stored(each) for _, each in entries_of(node)):
                raise errors.NotEmptyError("it is not empty")
        elif self._is_in_writable_output(node):
            return
        else:
            raise errors.ProtectedError(_PROTECTED)
        shelf = rules.writable_shelf(self._folder_of(parent))

        def stage(transaction: Transaction) -> None:
            folders.stage_removal(shelf, name, transaction)
            stage_departure(shelf, name, transaction)

        self._commit(stage, path, writer)
        self._forget_hidden(path)
        if saved_as:
            self.twins.keep(parent, saved_as, GoneFile(), writer)

    def restore_if_saved_again(self, parent: Inode, name: str, writer: Writer) -> None:
        """`mv` and GDAL unlink a file to save over it, which must not cost an image its labels."""
        path, since = parent.path_of(name), time.monotonic() - REOPEN_SECONDS
        for removed in self._last_outputs:
            if (removed.by, removed.path) == (writer, path) and removed.at > since:
                self._last_outputs = [each for each in self._last_outputs if each is not removed]
                with contextlib.suppress(EngineError):
                    self._commits.undo(removed.commit, writer)

    def _forget_hidden(self, folder: str) -> None:
        """Or an output that is saved under that name at once would lack its files."""
        for override in self._names.all():
            if isinstance(override, Hidden) and override.path.startswith(f"{folder}/"):
                self._names.remove(override)

    def _unlink_output(self, name: str, node: File, path: str, writer: Writer) -> None:
        holds_more = folders.holds_other_work(node)
        commit = self._commit(lambda t: stage_unlink(node, name, t), path, writer)
        if commit and holds_more:
            now = time.monotonic()
            recent = [each for each in self._last_outputs if each.at > now - REOPEN_SECONDS]
            self._last_outputs = [*recent, _Removed(writer, path, commit, now)]

    def _commit(self, stage: Callable[[Transaction], None], path: str, by: Writer) -> str | None:
        try:
            return self._commits.commit(stage, path, by)
        except NotWritableError as error:
            raise errors.ProtectedError(str(error)) from None

    @staticmethod
    def _is_in_writable_output(folder: Folder) -> bool:
        shelf = shelf_of(folder)
        is_writable = shelf and shelf.source.options.can_write
        is_live = shelf and not shelf.source.catalog.store.why_read_only(shelf.key)
        return bool(is_writable and is_live and folders.is_in_an_output(folder))


def stage_unlink(file: File, name: str, transaction: Transaction) -> None:
    """Of an ordinary file or an output."""
    if shelf := file.shelf:
        transaction.remove(shelf.source.catalog.store, OrdinaryFile(shelf, name).key)
        stage_departure(shelf, name, transaction)
        return
    assert isinstance(file, ArrayFile)
    assert file.output_key is not None
    source, key = file.source, file.output_key
    outputs.stage_removal(transaction, source.catalog, key)
    above, _, stem = key.rpartition("/")
    stage_departure(Shelf(source, above, is_plain=True), stem, transaction)


def _is_stored(node: Node) -> bool:
    """Rather than one of the files that we add to every group."""
    return isinstance(node, Folder) or (isinstance(node, File) and bool(node.sources))
