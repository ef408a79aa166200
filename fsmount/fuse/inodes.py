"""Numbering inodes, and counting the kernel's references to them."""

import hashlib
import os
import threading
from collections import deque

from fsmount.errors import StaleError
from fsmount.tree.held import Inode
from fsmount.tree.nodes import File, Folder, Node

ROOT = 1
_MOST_FILES = 30_000


class InodeTable:
    """Views make the tree endless, so only the inodes that the kernel holds can be kept.

    Numbers derive from paths, so a forgotten inode gets the same one next time.
    """

    def __init__(self, root: Folder) -> None:
        self.root = Inode(ROOT, None, "", root, lookups=1)
        self._inodes = {ROOT: self.root}
        self._files: deque[int] = deque()
        self._lock = threading.Lock()

    def __getitem__(self, number: int) -> Inode:
        if (inode := self._inodes.get(number)) is None:
            raise StaleError(f"inode {number} has been forgotten")
        return inode

    def __len__(self) -> int:
        return len(self._inodes)

    def number_for(self, parent: Inode, name: str, node: Node) -> int:
        identity = node.identity if isinstance(node, File) else ""
        is_movable = isinstance(node, File) and node.is_movable
        key = os.fsencode(identity if is_movable else f"{parent.number}/{name}/{identity}")
        number = max(ROOT + 1, int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 1)
        # What has been renamed keeps the number of its old name, for as long as it is held.
        while not is_movable and (held := self._inodes.get(number)) and held.is_renamed:
            if held.parent is parent and held.name == name:
                break
            number += 1
        return number

    def remember(self, parent: Inode, name: str, node: Node, number: int) -> Inode:
        """Count one more reference from the kernel."""
        with self._lock:
            if (inode := self._inodes.get(number)) is None:
                inode = self._inodes[number] = Inode(number, parent, name, node)
                if isinstance(node, File) and not node.is_movable:
                    self._files.append(number)
            inode.lookups += 1
            return inode

    @property
    def is_crowded(self) -> bool:
        return len(self._files) > _MOST_FILES * 3 // 2

    def surplus(self) -> list[Inode]:
        """The oldest files, for the kernel to drop. By itself it waits until memory is short."""
        with self._lock:
            numbers = [self._files.popleft() for _ in range(len(self._files) - _MOST_FILES)]
            return [self._inodes[number] for number in numbers if number in self._inodes]

    def get(self, number: int) -> Inode | None:
        return self._inodes.get(number)

    def forget(self, number: int, count: int) -> None:
        with self._lock:
            if number != ROOT and (inode := self._inodes.get(number)):
                inode.lookups -= count
                if inode.lookups <= 0:
                    del self._inodes[number]
