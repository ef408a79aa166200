"""rename. To a name of the same kind it moves objects; to any other it is a save."""

from collections.abc import Callable

from fsmount import errors
from fsmount.formats.spool import Spool
from fsmount.paths.shelf import Shelf
from fsmount.saving import rules
from fsmount.saving.commit_log import CommitLog
from fsmount.saving.destinations import ordinary
from fsmount.saving.destinations.ordinary import OrdinaryFile
from fsmount.saving.drafts.draft import Draft
from fsmount.saving.drafts.merging import Stage
from fsmount.saving.drafts.opening import Drafts
from fsmount.saving.drafts.overrides import Drafting
from fsmount.saving.naming import folders
from fsmount.saving.naming.removing import stage_unlink
from fsmount.saving.processes.writers import Writer
from fsmount.saving.refused import RefusedFile
from fsmount.saving.states import Event, State
from fsmount.store.errors import PendingCommitError
from fsmount.store.location import join
from fsmount.store.writing import outputs
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.held import Inode
from fsmount.tree.nodes import File, Folder, Node
from fsmount.tree.shelves import shelf_of

_PROTECTED = "only ordinary files, and datasets that saves made, can be renamed"
Place = tuple[Inode, str]


class Renaming:
    def __init__(
        self, commits: CommitLog, drafts: Drafts, folder_of: Callable[[Inode], Folder]
    ) -> None:
        self._commits, self._drafts, self._folder_of = commits, drafts, folder_of
        self._names = drafts.names

    def rename(self, node: Node, old: Place, new: Place, writer: Writer) -> None:
        if isinstance(node, Folder):
            self._rename_folder(node, old, new, writer)
        elif isinstance(node, Draft):
            with node.lock:
                self._rename_draft(node, old, new, writer)
        elif isinstance(node, RefusedFile):
            self._save_as(self._spool_of(node), new, writer, None)
            self._commits.refused_files.remove(old[0].path, old[1])
        else:
            assert isinstance(node, File)
            self._rename_stored(node, old, new, writer)

    def _rename_draft(self, draft: Draft, old: Place, new: Place, writer: Writer) -> None:
        stored = rules.existing(self._folder_of(old[0]), old[1])
        if stored and not _is_movable(stored):
            raise errors.ProtectedError(_PROTECTED)
        if draft.save.state is State.SPOILED:
            draft.save.raise_refusal()
        if draft.destination and draft.destination.has_appended:
            self._rename_appended(draft, old, new)
        elif draft.handles:
            self._redirect(draft, new, self._leaving(stored, old, new))
        elif stored and draft.save.state is State.SAVED:
            assert isinstance(stored, File)
            self._rename_stored(stored, old, new, writer)
            self._names.retire(draft)
        else:
            # The program that wrote it is the one that may have read what it replaces.
            author, leave = draft.save.writer, self._leaving(stored, old, new)
            try:
                self._save_as(draft.share_spool(), new, author, leave, like=draft)
            except PendingCommitError:
                self._names.retire(draft)
                raise
            draft.save.note(Event.UNLINK)
            self._names.retire(draft)

    def _rename_appended(self, draft: Draft, old: Place, new: Place) -> None:
        """No name says for sure that it is temporary, so the rows went in under the old one."""
        if old[0].path != new[0].path:
            raise errors.ProtectedError("its rows have been appended")
        self._names.retire(draft)
        self._displace(new)
        self._names.show(*new, draft)
        if not draft.handles:
            self._names.closed(draft)

    def _redirect(self, draft: Draft, new: Place, leave: Stage | None) -> None:
        """It is still open. A stored file moves now, if it is whole, and any other at its close."""
        model = self._drafts.new(*new, draft.save.writer, stated_ns=draft.stated_ns)
        self._names.retire(draft)
        self._displace(new)
        draft.destination, draft.source, draft.base = model.destination, model.source, None
        draft.awaits_rename, draft.also = model.awaits_rename and not leave, leave
        draft.save.note(Event.WRITE)
        self._names.show(*new, draft)
        if leave or draft.is_synced:
            draft.commit_if_whole()

    def _rename_stored(self, file: File, old: Place, new: Place, writer: Writer) -> None:
        if not _is_movable(file):
            raise errors.ProtectedError(_PROTECTED)
        folder, (parent, name) = self._folder_of(new[0]), new
        target, shelf = rules.existing(folder, name), shelf_of(folder)
        was_read = self._commits.readings.has_opened(writer, parent.path_of(name))
        meaning = rules.destination(folder, name, was_read=was_read)
        parts, new_parts = outputs.split_name(old[1]), outputs.split_name(name)
        is_alike = parts and new_parts and parts[1] == new_parts[1] and not target
        is_plain = isinstance(meaning, OrdinaryFile)
        if file.shelf and shelf and _are_in_one_store(file.shelf, shelf):
            # Among a store's plain objects, a TIFF that is none of ours stays what it is.
            if is_plain or (is_alike and file.shelf.is_plain and shelf.is_plain):
                self._move(file.shelf, old[1], shelf, name, new, writer)
                return
        elif file.output_key is not None and shelf and is_alike and new_parts and not is_plain:
            above, _, stem = file.output_key.rpartition("/")
            home = Shelf(rules.writable_source(self._folder_of(old[0])), above, is_plain=True)
            if not _why_not_movable(home, stem, shelf, new_parts[0]):
                self._move(home, stem, shelf, new_parts[0], new, writer, is_folder=True)
                return
        leave = self._leaving(file, old, new)
        self._save_as(self._spool_of(file), new, writer, leave)

    def _rename_folder(self, folder: Folder, old: Place, new: Place, writer: Writer) -> None:
        own, is_output = shelf_of(folder), folders.output_key_of(folder)
        if not (is_output or (own and folders.is_ordinary(folder))):
            raise errors.ProtectedError(_PROTECTED)
        if own and not is_output and not folders.holds_no_dataset(own, but_outputs=True):
            raise errors.ProtectedError(f"{_PROTECTED}, and it holds another dataset")
        home, there = (rules.writable_shelf(self._folder_of(place[0])) for place in (old, new))
        if reason := _why_not_movable(home, old[1], there, new[1]):
            # `mv` would go on to copy it, with every file that we compute for an array.
            can_be_copied = (
                own and not is_output and folders.holds_no_dataset(own, but_outputs=False)
            )
            raise (errors.OtherStoreError if can_be_copied else errors.ProtectedError)(reason)
        if rules.existing(self._folder_of(new[0]), new[1]):
            raise errors.NotEmptyError(f"{new[1]} exists already")
        ordinary.require_free_name(there, new[1], is_folder=True)
        for override in self._names.drafts_below(old[0].path_of(old[1])):
            if override.draft.handles:
                raise errors.BusyError(f"{override.path} is being saved")
            self._names.finish(override)
        self._move(home, old[1], there, new[1], new, writer, is_folder=True)

    def _move(
        self,
        home: Shelf,
        old: str,
        there: Shelf,
        name: str,
        new: Place,
        writer: Writer,
        *,
        is_folder: bool = False,
    ) -> None:
        catalog, keys = home.source.catalog, (join(home.key, old), join(there.key, name))

        def stage(transaction: Transaction) -> None:
            if is_folder and home.is_plain:
                file = new[1] if new[1] != name else None
                outputs.stage_move(transaction, catalog, *keys, file)
            else:
                ordinary.stage_arrival(there, name, transaction)
                transaction.move(catalog.store, *keys)
            ordinary.stage_departure(home, old, transaction)

        self._commits.commit(stage, new[0].path_of(new[1]), writer)
        self._displace(new)

    def _save_as(
        self,
        spool: Spool,
        new: Place,
        writer: Writer,
        leave: Stage | None,
        like: Draft | None = None,
    ) -> None:
        """If it is refused, the old name still has it."""
        draft = self._drafts.new(*new, writer, spool, like.stated_ns if like else None)
        draft.is_synced, draft.also = like.is_synced if like else True, leave
        if like:
            draft.mode, draft.uid, draft.stated_ns = like.mode, like.uid, like.stated_ns
        with draft.lock:
            draft.save.note(Event.CLOSE)
            if leave or not draft.awaits_rename:
                draft.awaits_rename = False
                draft.commit_finally()
            self._displace(new)
            self._names.show(*new, draft)
            self._names.closed(draft)

    def _leaving(self, stored: Node | None, old: Place, new: Place) -> Stage | None:
        """Removes the old name, in the commit that saves its file under the new one."""
        if not isinstance(stored, File):
            return None
        if folders.holds_other_work(stored):
            raise errors.ProtectedError(
                f"it would lose the labels or files inside it as {new[1]}; copy it instead"
            )
        here, there = (rules.writable_source(self._folder_of(at[0])).catalog for at in (old, new))
        if here.store is not there.store:
            raise errors.OtherStoreError("one commit cannot change two stores")
        return lambda transaction: stage_unlink(stored, old[1], transaction)

    def _displace(self, place: Place) -> None:
        """As on a disk, whoever still has the name's earlier file open writes to nowhere."""
        if override := self._names.get(*place):
            self._names.remove(override)
            if isinstance(override, Drafting) and override.draft.awaits_rename:
                override.draft.save.note(Event.UNLINK)
                self._names.parking.unpark(override.draft)

    def _spool_of(self, file: File) -> Spool:
        spool = Spool(self._commits.room.folder, self._commits.room)
        spool.fill(content := file.content(), range(content.size))
        return spool


def _is_movable(node: Node) -> bool:
    is_made = isinstance(node, File) and (node.shelf or node.output_key is not None)
    return bool(is_made) and rules.why_read_only(node) is None


def _are_in_one_store(first: Shelf, second: Shelf) -> bool:
    return first.source.catalog.store is second.source.catalog.store


def _why_not_movable(home: Shelf, old: str, there: Shelf, new: str) -> str | None:
    """Of a folder, as its objects are."""
    if not _are_in_one_store(home, there) or home.is_plain != there.is_plain:
        return "such a folder is stored differently there"
    keys = join(home.key, old), join(there.key, new)
    return outputs.why_not_movable(home.source.catalog, *keys) if home.is_plain else None
