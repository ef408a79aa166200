"""What saving needs of the mount around it."""

from typing import Protocol

from fsmount.saving.processes.writers import Caller, Writer
from fsmount.tree.held import Inode
from fsmount.tree.nodes import Folder


class Mounted(Protocol):
    def folder(self, inode: Inode) -> Folder: ...

    def inode_at(self, path: str) -> Inode: ...

    def drop_pages(self, inode: Inode) -> None: ...

    def drop_name(self, folder: Inode, name: str) -> None: ...

    def writer_of(self, caller: Caller) -> Writer: ...
