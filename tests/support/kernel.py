"""A stand-in for the kernel, which hands its messages straight to the daemon's handlers."""

import errno
import itertools
import os
import time
from unittest.mock import Mock

import numpy as np

from fsmount.config.options import Options
from fsmount.fuse import protocol
from fsmount.fuse.filesystem import Filesystem
from fsmount.fuse.kernel import Operations
from fsmount.fuse.protocol import NUMBER, TRANSFER_IN, Opcode
from fsmount.paths.opening import open_source
from fsmount.paths.stored import top_of
from fsmount.saving.operations import Saving
from fsmount.saving.processes.writers import Writer
from fsmount.store.runtime.spill import Room
from fsmount.tree.folders import DatasetFolder
from fsmount.tree.root import Root
from tests.support import tables
from tests.support.saving import create

OLD = np.zeros(8, "uint8")


def opening(inode, flags=os.O_RDONLY):
    return Opcode.OPEN, inode, protocol.OPEN_IN.pack(flags)


class OpenFile:
    """Makes the requests about one handle."""

    def __init__(self, inode, reply):
        self.inode, (self.number, self.flags) = inode, protocol.OPEN_OUT.unpack(reply)
        self.flush = Opcode.FLUSH, inode, NUMBER.pack(self.number)
        self.release = Opcode.RELEASE, inode, NUMBER.pack(self.number)

    def read(self, offset, size):
        return Opcode.READ, self.inode, TRANSFER_IN.pack(self.number, offset, size, 0)

    def write(self, offset, data):
        return Opcode.WRITE, self.inode, TRANSFER_IN.pack(self.number, offset, len(data), 0) + data


class Kernel:
    """Sends the requests that the kernel would."""

    def __init__(self, folder, engine, timeout=0.5):
        self.array = create(folder, "raw", OLD, chunks=(4,))
        tables.write(folder / "table/part-0.parquet", {"n": [1]})
        options = Options(writable=True, timeout=timeout)
        source = open_source(str(folder), options, engine)
        self.store = source.catalog.store
        self.saving = Saving(engine, "mount", Room(engine.spill.folder, None), self)
        self.saving.recover(source)
        root = Root("", lambda: DatasetFolder(top_of(source)), engine.workers)
        self.files = Filesystem(root, options, engine, Mock(status=lambda _: {}), self.saving)
        self.operations = Operations(self.files, self._receive)
        self.replies, self._uniques = {}, itertools.count(1)

    def folder(self, inode):
        return self.files.folder(inode)

    def drop_pages(self, inode):
        pass

    def drop_name(self, folder, name):
        pass

    def writer_of(self, caller):
        return Writer()

    def _receive(self, unique, code, parts):
        self.replies.setdefault(unique, []).append((-code, b"".join(parts)))
        return True

    def ask(self, opcode, inode, body):
        unique = next(self._uniques)
        header = protocol.IN_HEADER.pack(opcode, unique, inode.number, 0, 0)
        self.operations.take(memoryview(header + body))
        while unique not in self.replies:
            time.sleep(min(self.operations.requests.watch(), 0.01))
        return self.replies[unique][0]

    def send(self, *request):
        code, reply = self.ask(*request)
        assert code == 0
        return reply

    def times_out(self, *request):
        assert self.ask(*request)[0] == errno.EIO

    def find(self, path):
        inode = self.files.inodes.root
        for name in path.split("/"):
            entry = self.files.lookup(inode, name)
            inode = self.files.inodes.remember(inode, name, entry.node, entry.attributes.number)
        return inode

    def edit(self):
        inode = self.find("raw/data.raw")
        return OpenFile(inode, self.send(*opening(inode, os.O_WRONLY))), inode.edit.lock

    def save(self, folder="raw", name=b"data.raw"):
        self.files.folder(parent := self.find(folder))
        body = protocol.CREATE_IN.pack(os.O_WRONLY | os.O_TRUNC, 0o644) + name + b"\0"
        reply = self.send(Opcode.CREATE, parent, body)
        inode = self.files.inodes[NUMBER.unpack_from(reply)[0]]
        return OpenFile(inode, reply[-protocol.OPEN_OUT.size :]), inode.node.lock

    def refusals(self):
        return [refusal["reason"] for refusal in self.saving.status()["refused"]]
