"""The messages of /dev/fuse, as <linux/fuse.h> lays them out. Fields that we ignore are padding."""

import enum
import mmap
import os
from struct import Struct

from fsmount.fuse.filesystem import Attributes, Entry

MAJOR, MINOR = 7, 39
OLDEST_MINOR = 28  # the first with requests of 1 MiB, in Linux 4.20
LARGEST_TRANSFER = 1 << 20
LARGEST_MESSAGE = LARGEST_TRANSFER + 4096
_BACKGROUND_REQUESTS = 128  # by default, 12 stalled reads would block all others


class Opcode(enum.IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    SETATTR = 4
    READLINK = 5
    SYMLINK = 6
    MKNOD = 8
    MKDIR = 9
    UNLINK = 10
    RMDIR = 11
    RENAME = 12
    LINK = 13
    OPEN = 14
    READ = 15
    WRITE = 16
    STATFS = 17
    RELEASE = 18
    FSYNC = 20
    FLUSH = 25
    INIT = 26
    OPENDIR = 27
    RELEASEDIR = 29
    SETLK = 32
    SETLKW = 33
    CREATE = 35
    INTERRUPT = 36
    BATCH_FORGET = 42
    READDIRPLUS = 44
    RENAME2 = 45


class Feature(enum.IntFlag):
    """Agreed on at INIT: we get those that we ask for and the kernel offers."""

    ASYNC_READ = 1 << 0
    ATOMIC_O_TRUNC = 1 << 3
    BIG_WRITES = 1 << 5
    FLOCK_LOCKS = 1 << 10
    DO_READDIRPLUS = 1 << 13
    PARALLEL_DIROPS = 1 << 18
    MAX_PAGES = 1 << 22
    INIT_EXT = 1 << 30
    DIRECT_IO_ALLOW_MMAP = 1 << 36


OPEN_DIRECT_IO, OPEN_KEEP_CACHE, OPEN_NOFLUSH = 1 << 0, 1 << 1, 1 << 5
READ_LOCKOWNER = 1 << 1
"""Set on just those reads that go straight to a program's buffer, past the page cache."""
SETATTR_MODE, SETATTR_SIZE, SETATTR_MTIME, SETATTR_HANDLE = 1 << 0, 1 << 3, 1 << 5, 1 << 6
NOTIFY_INVAL_INODE, NOTIFY_INVAL_ENTRY = 2, 3

IN_HEADER = Struct("=4xIQQI4xI4x")  # opcode, unique, inode, uid, thread
OUT_HEADER = Struct("=IiQ")  # length, -errno or a notification's code, unique
NUMBER = Struct("=Q")  # a handle, a count, an inode or a unique, at the start of many requests
OPEN_IN = Struct("=I4x")  # flags
OPEN_OUT = Struct("=QI4x")  # handle, OPEN_*
CREATE_IN = Struct("=II8x")  # flags, mode less the umask; the name follows
MKDIR_IN = Struct("=8x")  # the name follows
RENAME2_IN = Struct("=QI4x")  # new folder, flags; both names follow
SETATTR_IN = Struct("=I4xQQ16xq12xI4xI")  # SETATTR_*, handle, size, mtime, its ns, mode
LOCK_IN = Struct("=Q24xI")  # handle, F_RDLCK or the like
TRANSFER_IN = Struct("=QQII16x")  # handle, offset, size, READ_*; a write's data follow
WRITE_OUT = Struct("=I4x")  # size
BATCH_FORGET_IN = Struct("=I4x")  # how many FORGET_ONE follow
FORGET_ONE = Struct("=QQ")  # inode, count
STATFS_OUT = Struct("=5Q3I28x")  # blocks, free, available, files, free, bsize, namelen, frsize
INVAL_INODE_OUT = Struct("=Qqq")  # inode, offset, length
INVAL_ENTRY_OUT = Struct("=QI4x")  # folder, the length of the name that follows

_INIT_IN = Struct("=4xIII")  # minor, read-ahead, the lower half of the features
_UPPER_FEATURES = Struct("=I")
_INIT_OUT = Struct("=4I2H2IH2xI28x")
_ATTR = Struct("=3Q3q7I4xI4x")
_ENTRY_OUT = Struct("=Q8x2Q2I")
_ATTR_OUT = Struct("=QI4x")
_DIRENT = Struct("=2Q2I")
_NO_ENTRY = bytes(_ENTRY_OUT.size + _ATTR.size)


def agree(init: memoryview, wanted: Feature) -> bytes:
    """The reply to INIT."""
    minor, read_ahead, offered = _INIT_IN.unpack_from(init)
    if minor < OLDEST_MINOR:
        raise OSError(f"this kernel's FUSE {MAJOR}.{minor} is older than {MAJOR}.{OLDEST_MINOR}")
    if offered & Feature.INIT_EXT:
        offered |= _UPPER_FEATURES.unpack_from(init, _INIT_IN.size)[0] << 32
    upper, lower = divmod(offered & int(wanted | Feature.INIT_EXT), 1 << 32)
    background = _BACKGROUND_REQUESTS, _BACKGROUND_REQUESTS * 3 // 4
    sizes = LARGEST_TRANSFER, 1, LARGEST_TRANSFER // mmap.PAGESIZE  # write, time in ns, pages
    return _INIT_OUT.pack(MAJOR, min(minor, MINOR), read_ahead, lower, *background, *sizes, upper)


def names_in(body: memoryview, start: int = 0) -> list[str]:
    return os.fsdecode(body[start:].tobytes()).split("\0")


def attr_out(attributes: Attributes, user: tuple[int, int]) -> bytes:
    return _ATTR_OUT.pack(*_split(attributes.attribute_seconds)) + _attr(attributes, user)


def entry_out(attributes: Attributes, user: tuple[int, int]) -> bytes:
    name_s, name_ns = _split(attributes.name_seconds)
    attr_s, attr_ns = _split(attributes.attribute_seconds)
    lifetimes = _ENTRY_OUT.pack(attributes.number, name_s, attr_s, name_ns, attr_ns)
    return lifetimes + _attr(attributes, user)


def listed(entry: Entry, user: tuple[int, int], position: int) -> bytes:
    """One entry of a reply to READDIRPLUS. The kernel asks for `position` to get the next."""
    name, attributes = os.fsencode(entry.name), entry.attributes
    known = entry_out(attributes, user) if entry.is_known else _NO_ENTRY
    dirent = _DIRENT.pack(attributes.number, position, len(name), attributes.mode >> 12)
    return known + dirent + name + bytes(-len(name) % 8)


def _attr(attributes: Attributes, user: tuple[int, int]) -> bytes:
    s, ns = divmod(attributes.modified_ns, 10**9)
    size, mode = attributes.size, attributes.mode
    blocks = -(-size // 512)  # with fewer, `tar -S` stores only zeros
    user = user if attributes.uid is None else (attributes.uid, user[1])
    number = attributes.shown_number or attributes.number
    return _ATTR.pack(
        number, size, blocks, s, s, s, ns, ns, ns, mode, 1, *user, attributes.block_size
    )


def _split(seconds: float) -> tuple[int, int]:
    return divmod(int(seconds * 1e9), 10**9)
