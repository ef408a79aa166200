"""Names to inodes, and inodes to attributes and open files."""

import math
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fsmount.config.options import Options
from fsmount.errors import NoSuchPathError, ProtectedError, StaleError
from fsmount.fuse.control import Control, ControlFolder, LiveFile
from fsmount.fuse.freshness import TIME_SECONDS, Freshness, source_of
from fsmount.fuse.inodes import InodeTable
from fsmount.mount_table import CONTROL_FOLDER
from fsmount.saving.drafts.draft import Draft
from fsmount.saving.naming.renaming import Place
from fsmount.saving.operations import Saving
from fsmount.saving.processes.writers import Caller
from fsmount.store.errors import ViewError
from fsmount.store.runtime.engine import Engine
from fsmount.store.runtime.jobs import current_job
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.held import Handle, Inode
from fsmount.tree.links import Link, ListedLink
from fsmount.tree.nodes import File, Folder, ListedFile, Node
from fsmount.tree.root import Root
from fsmount.tree.shelves import child_of, entries_of

_RENAME_NOREPLACE = 1
_NOBODY = Caller()


@dataclass(slots=True)
class Attributes:
    number: int
    mode: int
    size: int
    modified_ns: int
    name_seconds: float
    """How long the kernel may remember that the name means this inode."""
    attribute_seconds: float
    block_size: int = 4096
    uid: int | None = None
    shown_number: int | None = None
    """What `stat` gives, if not `number`."""


class Settings(NamedTuple):
    """Those that a program asks to change."""

    size: int | None = None
    mode: int | None = None
    modified_ns: int | None = None
    handle: Handle | None = None


@dataclass(slots=True)
class Entry:
    """A name found in a folder, which the kernel does not hold yet."""

    name: str
    node: Node
    attributes: Attributes
    is_known: bool = True
    """Otherwise a listing gives only its name and kind, and the kernel looks it up if asked."""


class Filesystem:
    """What the mount does, as plain, blocking Python that tests can drive without a kernel."""

    def __init__(
        self,
        root: Root,
        options: Options,
        engine: Engine,
        control: Control,
        saving: Saving,
    ) -> None:
        self.root = root
        self.options = options
        self.engine = engine
        self.inodes = InodeTable(Folder())
        self.saving = saving
        self._control = control
        self._freshness = Freshness(engine)
        self._refused: dict[int, Inode] = {}  # by thread, until the kernel retries its open
        # The engine's caches already last for `ttl`, so anything remembered here adds to it.
        self._brief_seconds = min(options.ttl / 10, 1.0)

    def lookup(self, parent: Inode, name: str, caller: Caller = _NOBODY) -> Entry:
        """A listed folder's own metadata waits until it is entered, so `ls -l` needs none."""
        entry = self.entry(parent, name, self.child(parent, name, caller, may_stand_in=True))
        self._guard_alias(entry.attributes, entry.node, parent.path_of(name), caller)
        return entry

    def entries(self, folder: Inode) -> Iterator[Entry]:
        for name, node in self.listing(folder):
            if len(os.fsencode(name)) <= 255:  # an object key can be longer than any file name
                yield self.entry(folder, name, node)

    def entry(self, parent: Inode, name: str, node: Node) -> Entry:
        number = self.inodes.number_for(parent, name, node)
        if isinstance(node, ListedFile):
            kind = stat.S_IFLNK if isinstance(node, ListedLink) else stat.S_IFREG
            return Entry(name, node, Attributes(number, kind, 0, 0, 0, 0), is_known=False)
        return Entry(name, node, self.attributes(number, node))

    def getattr(self, inode: Inode, caller: Caller = _NOBODY) -> Attributes:
        node, modified_ns = inode.node, None
        if isinstance(node, File) and node.size_nowait() is None:
            node.measure()
        if isinstance(node, File) and node.generations:
            modified_ns = self._freshness.time_of(inode, node)
        attributes = self.attributes(inode.number, node, modified_ns)
        self._guard_alias(attributes, node, inode.path, caller)
        return attributes

    def _guard_alias(self, attributes: Attributes, node: Node, path: str, caller: Caller) -> None:
        """It is writable only for a process that has read it."""
        if isinstance(node, ArrayFile) and node.is_alias and attributes.mode & 0o222:
            attributes.attribute_seconds = 0
            if not self.saving.has_read(caller, path):
                attributes.mode &= ~0o222

    def attributes(self, number: int, node: Node, modified_ns: int | None = None) -> Attributes:
        """An array's time takes a listing. Without it, the kernel is told to ask when it cares."""
        brief, allowed = self._brief_seconds, ~self.options.umask
        if not isinstance(node, File):
            mode = stat.S_IFDIR | (0o777 if self.options.can_write else 0o555) & allowed
            return Attributes(number, mode, 0, self.root.modified_ns, brief, 1.0)
        if isinstance(node, Link):
            times = node.modified_ns or self.root.modified_ns, brief, 60.0
            return Attributes(number, stat.S_IFLNK | 0o777, node.content().size, *times)
        size = node.size_nowait()
        mode, seconds = 0o444, 0.0 if size is None else 60.0
        if self.options.can_write and self.saving.can_write(node):
            mode, brief, seconds = 0o666, 0.0, min(seconds, 1.0)  # a save replaces the inode
        elif node.mode is not None:
            brief = seconds = 0.0
        elif self.options.can_write and node.sources:
            brief = 0.0  # a commit moves its time
        if node.generations:
            modified_ns = modified_ns or self._freshness.held_time(self.inodes.get(number), node)
            seconds = min(self._brief_seconds, TIME_SECONDS) if modified_ns else 0.0
        modified_ns = modified_ns or node.modified_ns or self.root.modified_ns
        mode = stat.S_IFREG | (mode if node.mode is None else node.mode) & allowed
        shown = None
        if isinstance(node, Draft):
            modified_ns, shown = node.stated_ns or modified_ns, node.shown_number
        times = modified_ns, brief, seconds
        return Attributes(number, mode, size or 0, *times, node.block_size, node.uid, shown)

    def open(self, inode: Inode, flags: int, caller: Caller) -> Handle:
        file, thread = inode.node, caller.thread
        assert isinstance(file, File)
        is_writing = flags & os.O_ACCMODE != os.O_RDONLY or flags & os.O_TRUNC
        if isinstance(file, LiveFile):
            handle = Handle(inode, file.answer(caller, may_change=bool(is_writing)))
            handle.bypasses_page_cache = True
            return handle
        if is_writing or file.is_movable:  # the steps of a save cannot be broken off and repeated
            current_job().before_waiting()
        self.saving.wait_for_commits(file)
        source, freshness = source_of(inode), self._freshness
        is_as_found = not source or file.is_movable or freshness.look(inode, file, source)
        # The kernel retries an open only once after ESTALE, and a save needs that for its new
        # inode. A file that can be saved over is looked up before every open anyway.
        can_be_saved = self.options.can_write and self.saving.can_write(file)
        is_fit = is_writing if file.shelf else is_as_found or flags & os.O_TRUNC
        if not (can_be_saved and is_fit):
            self._check_current(inode, file, caller)
        valid_since, served = freshness.expire(file, source), None
        freshness.note_opening(inode)
        if is_writing:
            self._refused.pop(thread, None)
            return self.saving.open_to_write(inode, flags, caller, valid_since)
        content, options = file.content(), source.options if source else self.options
        if file.generations and not options.can_write:
            served, valid_since = freshness.account(inode, file, valid_since)
        if self.options.can_write and not can_be_saved:
            self.saving.note_reading(inode, content, caller)
        watched = can_be_saved and self.saving.open_to_read(inode, content, caller, valid_since)
        handle = watched or Handle(inode, content, pages_valid_since=valid_since, served=served)
        handle.bypasses_page_cache = file.bypasses_page_cache or options.direct_io
        self._refused.pop(thread, None)  # only now, as an attempt that has to wait is made again
        return handle

    def create(self, parent: Inode, name: str, flags: int, mode: int, caller: Caller) -> Entry:
        return self.entry(parent, name, self.saving.create(parent, name, flags, mode, caller))

    def open_created(self, inode: Inode, flags: int, caller: Caller) -> Handle:
        return self.saving.open_to_write(inode, flags & ~os.O_TRUNC, caller, 0)

    def mkdir(self, parent: Inode, name: str, caller: Caller) -> Entry:
        self.saving.mkdir(parent, name, caller)
        return self.lookup(parent, name)

    def remove(self, parent: Inode, name: str, caller: Caller) -> None:
        self.saving.remove(parent, name, self.child(parent, name, caller), caller)

    def rename(self, old: Place, new: Place, flags: int, caller: Caller) -> None:
        if flags & ~_RENAME_NOREPLACE:
            raise ProtectedError("a store cannot exchange two names")
        node = self.child(*old, caller)
        inode = self.inodes.get(self.inodes.number_for(*old, node))
        self.saving.rename(node, old, new, caller)
        if inode:
            (inode.parent, inode.name), inode.is_renamed = new, True

    def setattr(self, inode: Inode, given: Settings, caller: Caller) -> Attributes:
        """Owners and times are accepted and ignored, or `cp -p` and rsync would fail."""
        if given.size is not None:
            self.saving.truncate(inode, given.size, given.handle, caller)
        if given.mode is not None:
            self.saving.set_mode(inode, given.mode, caller)
        if given.modified_ns is not None and given.size is None and isinstance(inode.node, Draft):
            inode.node.stated_ns = given.modified_ns
        return self.getattr(inode, caller)

    def sync(self, handle: Handle) -> None:
        handle.raise_refusal()
        self.saving.sync(handle.inode)

    def inode_at(self, path: str) -> Inode:
        """Of a folder, whether or not the kernel has it."""
        inode = self.inodes.root
        for name in filter(None, path.split("/")):
            inode = Inode(self.inodes.number_for(inode, name, Folder()), inode, name, Folder())
        return inode

    def _check_current(self, inode: Inode, file: File, caller: Caller) -> None:
        """Raises `StaleError` if the inode's name has come to mean something else."""
        assert inode.parent
        # The retry's lookup came after the program's call began, so what it found is fresh enough.
        # A second ESTALE, from a table that has grown again, would reach the program.
        refused = self._refused.get(thread := caller.thread, inode)
        if refused.number != inode.number and refused.path == inode.path:
            return
        self._refused.pop(thread, None)
        try:
            now = self.child(inode.parent, inode.name, caller)
        except (NoSuchPathError, ViewError):
            now = None
        if not isinstance(now, File) or now.identity != file.identity:
            if thread and isinstance(now, File):
                self._refused[thread] = inode
            raise StaleError(f"{inode.path} has been replaced")

    def folder(self, inode: Inode) -> Folder:
        """The folder as it is now, even for a program that has sat in it for hours."""
        now = time.monotonic()
        if inode.resolved_at <= max(now - self._brief_seconds, self.engine.restructured_at):
            node = self.child(inode.parent, inode.name) if inode.parent else self.root.folder()
            inode.node, inode.resolved_at = node, now
        if not isinstance(inode.node, Folder):
            inode.node, inode.resolved_at = Folder(), -math.inf
            raise StaleError(f"{inode.path} is no longer a folder")
        return inode.node

    def child(
        self, parent: Inode, name: str, caller: Caller = _NOBODY, *, may_stand_in: bool = False
    ) -> Node:
        if name == CONTROL_FOLDER:  # answers even when the store does not
            return ControlFolder(
                self._control,
                parent.path,
                lambda: self.folder(parent),
                lambda other: self.child(parent, other),
            )

        def stored() -> Node:
            folder = self.folder(parent)
            if may_stand_in and folder.lists_folder(name):
                return Folder()
            return child_of(folder, name) if parent.parent else self.root.child(folder, name)

        return self.saving.child(parent, name, caller, stored)

    def listing(self, inode: Inode) -> Iterator[tuple[str, Node]]:
        folder = self.folder(inode)
        stored = entries_of(folder) if inode.parent else self.root.entries(folder)
        return self.saving.listing(inode, stored)
