"""Names to inodes, and inodes to attributes and open files."""

import math
import os
import stat
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fsmount.config.options import Options
from fsmount.errors import NoSuchPathError, StaleError
from fsmount.fuse.control import ControlFolder
from fsmount.fuse.freshness import TIME_SECONDS, Freshness, source_of
from fsmount.fuse.inodes import InodeTable
from fsmount.mount_table import CONTROL_FOLDER
from fsmount.saving.operations import Saving
from fsmount.store.errors import ViewError
from fsmount.store.runtime.engine import Engine
from fsmount.store.runtime.jobs import current_job
from fsmount.tree.held import Handle, Inode
from fsmount.tree.nodes import File, Folder, ListedFile, Node
from fsmount.tree.root import Root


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
        status: Callable[[], dict[str, Any]],
        saving: Saving,
    ) -> None:
        self.root = root
        self.options = options
        self.engine = engine
        self.inodes = InodeTable(Folder())
        self.saving = saving
        self._status = status
        self._freshness = Freshness(engine)
        self._refused: dict[int, Inode] = {}  # by thread, until the kernel retries its open
        # The engine's caches already last for `ttl`, so anything remembered here adds to it.
        self._brief_seconds = min(options.ttl / 10, 1.0)

    def lookup(self, parent: Inode, name: str, thread: int = 0) -> Entry:
        """A listed folder's own metadata waits until it is entered, so `ls -l` needs none."""
        return self.entry(parent, name, self.child(parent, name, thread, may_stand_in=True))

    def entries(self, folder: Inode) -> Iterator[Entry]:
        for name, node in self.listing(folder):
            if len(os.fsencode(name)) <= 255:  # an object key can be longer than any file name
                yield self.entry(folder, name, node)

    def entry(self, parent: Inode, name: str, node: Node) -> Entry:
        number = self.inodes.number_for(parent, name, node)
        if isinstance(node, ListedFile):
            return Entry(name, node, Attributes(number, stat.S_IFREG, 0, 0, 0, 0), is_known=False)
        return Entry(name, node, self.attributes(number, node))

    def getattr(self, inode: Inode) -> Attributes:
        if isinstance(inode.node, File) and inode.node.size_nowait() is None:
            inode.node.content()
        if isinstance(inode.node, File) and inode.node.generations:
            modified_ns = self._freshness.time_of(inode, inode.node)
            return self.attributes(inode.number, inode.node, modified_ns)
        return self.attributes(inode.number, inode.node)

    def attributes(self, number: int, node: Node, modified_ns: int | None = None) -> Attributes:
        """An array's time takes a listing. Without it, the kernel is told to ask when it cares."""
        brief, allowed = self._brief_seconds, ~self.options.umask
        if not isinstance(node, File):
            mode = stat.S_IFDIR | (0o777 if self.options.can_write else 0o555) & allowed
            return Attributes(number, mode, 0, self.root.modified_ns, brief, 1.0)
        size = node.size_nowait()
        mode, seconds = 0o444, 0.0 if size is None else 60.0
        if self.options.can_write and self.saving.can_write(node):
            mode, brief, seconds = 0o666, 0.0, min(seconds, 1.0)  # a save replaces the inode
        elif self.options.can_write and node.sources:
            brief = 0.0  # a commit moves its time
        if node.generations:
            modified_ns = modified_ns or self._freshness.held_time(self.inodes.get(number), node)
            seconds = min(self._brief_seconds, TIME_SECONDS) if modified_ns else 0.0
        modified_ns = modified_ns or node.modified_ns or self.root.modified_ns
        mode = stat.S_IFREG | mode & allowed
        return Attributes(number, mode, size or 0, modified_ns, brief, seconds, node.block_size)

    def open(self, inode: Inode, flags: int, thread: int) -> Handle:
        file = inode.node
        assert isinstance(file, File)
        is_writing = flags & os.O_ACCMODE != os.O_RDONLY or flags & os.O_TRUNC
        if is_writing or file.is_movable:  # the steps of a save cannot be broken off and repeated
            current_job().before_waiting()
        self.saving.wait_for_commits(file)
        source, freshness = source_of(inode), self._freshness
        is_as_found = not source or file.is_movable or freshness.look(inode, file, source)
        # The kernel retries an open only once after ESTALE, and a save needs that for its new
        # inode. A file that can be saved over is looked up before every open anyway.
        can_be_saved = self.options.can_write and self.saving.can_write(file)
        if not (can_be_saved and (is_as_found or flags & os.O_TRUNC)):
            self._check_current(inode, file, thread)
        valid_since, served = freshness.expire(file, source), None
        freshness.note_opening(inode)
        if is_writing:
            self._refused.pop(thread, None)
            return self.saving.open_to_write(inode, flags, thread, valid_since)
        self.saving.abandon_if_empty(file)
        content, options = file.content(), source.options if source else self.options
        if file.generations and not options.can_write:
            served, valid_since = freshness.account(inode, file, valid_since)
        handle = Handle(inode, content, pages_valid_since=valid_since, served=served)
        handle.bypasses_page_cache = file.bypasses_page_cache or options.direct_io
        self._refused.pop(thread, None)  # only now, as an attempt that has to wait is made again
        return handle

    def create(self, parent: Inode, name: str, thread: int) -> Entry:
        return self.entry(parent, name, self.saving.create(parent, name, thread))

    def open_created(self, inode: Inode, flags: int, thread: int) -> Handle:
        return self.saving.open_to_write(inode, flags & ~os.O_TRUNC, thread, 0)

    def mkdir(self, parent: Inode, name: str, thread: int) -> Entry:
        self.saving.mkdir(parent, name, thread)
        return self.lookup(parent, name)

    def unlink(self, parent: Inode, name: str) -> None:
        self.saving.unlink(parent, name, self.child(parent, name))

    def rename(
        self, parent: Inode, name: str, new_parent: Inode, new_name: str, flags: int
    ) -> None:
        node = self.child(parent, name)
        self.saving.rename(node, new_parent, new_name, flags)
        if inode := self.inodes.get(self.inodes.number_for(parent, name, node)):
            inode.parent, inode.name = new_parent, new_name

    def setattr(self, inode: Inode, size: int | None) -> Attributes:
        """Modes, owners and times are accepted and ignored, or `cp -p` and rsync would fail."""
        if size is not None:
            self.saving.truncate(inode.node, size)
        return self.getattr(inode)

    def _check_current(self, inode: Inode, file: File, thread: int) -> None:
        """Raises `StaleError` if the inode's name has come to mean something else."""
        assert inode.parent
        # The retry's lookup came after the program's call began, so what it found is fresh enough.
        # A second ESTALE, from a table that has grown again, would reach the program.
        refused = self._refused.get(thread, inode)
        if refused.number != inode.number and refused.path == inode.path:
            return
        self._refused.pop(thread, None)
        try:
            now = self.child(inode.parent, inode.name)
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
        self, parent: Inode, name: str, thread: int = 0, *, may_stand_in: bool = False
    ) -> Node:
        if name == CONTROL_FOLDER:  # answers even when the store does not
            return ControlFolder(
                self._status, lambda: self.folder(parent), lambda other: self.child(parent, other)
            )

        def stored() -> Node:
            folder = self.folder(parent)
            if may_stand_in and folder.lists_folder(name):
                return Folder()
            return folder.child(name) if parent.parent else self.root.child(folder, name)

        return self.saving.child(parent, name, thread, stored)

    def listing(self, inode: Inode) -> Iterator[tuple[str, Node]]:
        folder = self.folder(inode)
        stored = folder.entries() if inode.parent else self.root.entries(folder)
        return self.saving.listing(inode, stored)
