"""The few structures of HDF5's file format that one contiguous dataset needs.

Each is in its oldest version that will do. Those have no checksums, so a program that opens the
file for writing changes a single flag in them.
"""

import struct
from collections.abc import Mapping, Sequence

import numpy as np

from fsmount.formats.layout import NotOfferedError, round_up

OPEN_FLAG = range(20, 21)
"""The byte that the library sets while it has the file open for writing."""
MOST_MESSAGE_BYTES = 60_000
"""A message's length has 16 bits. This leaves room for an attribute's name and shape."""
MOST_TEXTS = 60_000
"""So has the number of a text in the heap."""

Value = np.ndarray | str | list[str]

_PAGE = 4096
_SUPERBLOCK_BYTES = 96
_NOWHERE = 2**64 - 1
_DATASPACE, _LINK_INFO, _DATATYPE, _FILL, _LINK, _LAYOUT = 1, 2, 3, 5, 6, 8
_GROUP_INFO, _ATTRIBUTE = 10, 12
_INTEGER, _FLOAT, _STRING, _OPAQUE, _COMPOUND, _ENUM, _VARIABLE, _ARRAY = 0, 1, 3, 5, 6, 8, 9, 10
_SIGNED, _NUL_PADDED, _UTF8, _HIDDEN_BIT = 0x08, 0x01, 0x10, 0x20
_BYTE = np.dtype("u1")


def datatype(dtype: np.dtype, *, is_utf8: bool = False) -> bytes:
    """Booleans and complex numbers are as h5py writes them, so that it reads them as such."""
    size, is_big = dtype.itemsize, int(dtype.byteorder == ">")
    if not size:
        raise NotOfferedError("HDF5 cannot hold values of no length")
    if dtype.kind in "iu":
        flags = is_big | _SIGNED * (dtype.kind == "i")
        return _type(_INTEGER, flags, size) + struct.pack("<HH", 0, 8 * size)
    if dtype.kind == "f" and size <= 8:
        facts = np.finfo(dtype)
        bits = (0, 8 * size, facts.nmant, facts.nexp, 0, facts.nmant, facts.maxexp - 1)
        flags = is_big | _HIDDEN_BIT | (8 * size - 1) << 8
        return _type(_FLOAT, flags, size) + struct.pack("<HHBBBBI", *bits)
    if dtype.kind == "b":
        names = _padded(b"FALSE\0") + _padded(b"TRUE\0")
        return _type(_ENUM, 2, size) + datatype(np.dtype("i1")) + names + b"\0\1"
    if dtype.kind == "c":
        part = np.dtype(f"{dtype.byteorder}f{size // 2}")
        return datatype(np.dtype([("r", part), ("i", part)]))
    if dtype.kind == "S":
        return _type(_STRING, _NUL_PADDED | _UTF8 * is_utf8, size)
    if dtype.subdtype:
        base, shape = dtype.subdtype
        sides = struct.pack(f"<B3x{2 * len(shape)}I", len(shape), *shape, *range(len(shape)))
        return _type(_ARRAY, 0, size, version=2) + sides + datatype(base)
    if dtype.names and dtype.fields:
        members = b"".join(_member(name, *dtype.fields[name][:2]) for name in dtype.names)
        if len(members) > MOST_MESSAGE_BYTES:
            raise NotOfferedError("its dtype has too many fields for HDF5")
        return _type(_COMPOUND, len(dtype.names), size, version=2) + members
    if dtype.kind == "V":
        return _type(_OPAQUE, 0, size)
    raise NotOfferedError(f"HDF5 has no type for {dtype} values")


def is_text(text: str) -> bool:
    """Whether HDF5 can hold it: its strings are UTF-8, and end at a NUL."""
    return "\0" not in text and text.encode(errors="ignore").decode() == text


def header(
    name: str, shape: Sequence[int], kind: bytes, nbytes: int, attributes: Mapping[str, Value]
) -> bytes:
    """All of a file but the `nbytes` of its dataset, which follow from a page boundary."""
    heap = _Heap(_SUPERBLOCK_BYTES)
    described = [
        _message(_DATASPACE, _dataspace(shape)),
        _message(_DATATYPE, kind),
        _message(_FILL, bytes([2, 1, 1, 0])),  # allocated early, never filled, with no fill value
        *(_message(_ATTRIBUTE, _attribute(*each, heap)) for each in attributes.items()),
    ]

    def dataset(start: int) -> bytes:
        contiguous = struct.pack("<BBQQ", 3, 1, start if nbytes else _NOWHERE, nbytes)
        return _object([_message(_LAYOUT, contiguous), *described])

    texts = heap.collection()
    dataset_address = heap.address + len(texts)
    root_address = dataset_address + len(dataset(0))
    link = bytes([1, 0, len(name)]) + name.encode() + struct.pack("<Q", dataset_address)
    no_index = struct.pack("<BBQQ", 0, 0, _NOWHERE, _NOWHERE)
    members = (_LINK_INFO, no_index), (_GROUP_INFO, bytes(2)), (_LINK, link)
    root = _object([_message(*each) for each in members])
    start = round_up(root_address + len(root), _PAGE)
    parts = _superblock(root_address, start + nbytes), texts, dataset(start), root
    return b"".join(parts).ljust(start, b"\0")


class _Heap:
    """The texts of attributes. None is shared, as replacing an attribute deletes its texts."""

    def __init__(self, address: int) -> None:
        self.address = address
        self._objects: list[bytes] = []

    def add(self, text: str) -> bytes:
        """Gives what stands for it in an attribute."""
        data, number = text.encode(), len(self._objects) + 1
        self._objects.append(struct.pack("<HH4xQ", number, 0, len(data)) + _padded(data))
        return struct.pack("<IQI", len(data), self.address, number)

    def collection(self) -> bytes:
        """It has at least a page. Object 0 is the room that is left."""
        used = b"".join(self._objects)
        size = max(32 + len(used), _PAGE)
        free = struct.pack("<8xQ", size - 16 - len(used))
        return (b"GCOL" + struct.pack("<B3xQ", 1, size) + used + free).ljust(size, b"\0")


def _superblock(root_address: int, size: int) -> bytes:
    widths_and_fanouts = struct.pack("<5xBBxHHI", 8, 8, 4, 16, 0)
    addresses = struct.pack("<6Q24x", 0, _NOWHERE, size, _NOWHERE, 0, root_address)
    return b"\x89HDF\r\n\x1a\n" + widths_and_fanouts + addresses


def _attribute(name: str, value: Value, heap: _Heap) -> bytes:
    if isinstance(value, np.ndarray):
        kind, shape, data = datatype(value.dtype), value.shape, value.tobytes()
    else:
        kind = _type(_VARIABLE, 0x101, 16) + datatype(_BYTE)  # a string, in UTF-8
        shape = () if isinstance(value, str) else (len(value),)
        data = b"".join(map(heap.add, [value] if isinstance(value, str) else value))
    parts = name.encode() + b"\0", kind, _dataspace(shape)
    return struct.pack("<Bx3H", 1, *map(len, parts)) + b"".join(map(_padded, parts)) + data


def _member(name: str, dtype: np.dtype, offset: int) -> bytes:
    if not name or not is_text(name):
        raise NotOfferedError(f"HDF5 cannot name a field {name!r}")
    return _padded(name.encode() + b"\0") + struct.pack("<I", offset) + datatype(dtype)


def _type(kind: int, flags: int, size: int, version: int = 1) -> bytes:
    return struct.pack("<II", kind | version << 4 | flags << 8, size)


def _dataspace(shape: Sequence[int]) -> bytes:
    return struct.pack(f"<BB6x{len(shape)}Q", 1, len(shape), *shape)


def _object(messages: Sequence[bytes]) -> bytes:
    body = b"".join(messages)
    return struct.pack("<BxHII4x", 1, len(messages), 1, len(body)) + body


def _message(kind: int, data: bytes) -> bytes:
    return struct.pack("<HH4x", kind, round_up(len(data), 8)) + _padded(data)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)
