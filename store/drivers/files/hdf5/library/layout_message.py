"""Where a dataset's chunk index starts, which libhdf5 does not tell."""

from collections.abc import Iterator

from fsmount.store.drivers.files.hdf5.facts import Addressing, IndexKind, IndexPlace
from fsmount.store.drivers.files.hdf5.fields import Fields
from fsmount.store.drivers.files.parser_process import OpenFile
from fsmount.store.errors import MetadataError

_LAYOUT, _CONTINUATION = 8, 16
_NEWEST_VERSION = 5
_UNFILTERED_EDGES, _FILTERED_SINGLE = 1, 2
_SETTINGS_BYTES = {IndexKind.FIXED_ARRAY: 1, IndexKind.EXTENSIBLE_ARRAY: 5, IndexKind.TREE: 6}


def index_place(file: OpenFile, addressing: Addressing, header: int) -> IndexPlace:
    message = next(body for kind, body in _messages(file, addressing, header) if kind == _LAYOUT)
    if (version := message.number(1)) > _NEWEST_VERSION:
        raise MetadataError(f"version {version} of HDF5's chunked layout is not read")
    if version < 4:
        message.take(2 if version == 3 else 7)
        return IndexPlace(IndexKind.OLD_TREE, message.address())
    _class, flags, rank, width = message.take(4)
    message.take(rank * width)
    kind = IndexKind(message.number(1))
    only_chunk = None
    if kind is IndexKind.SINGLE and flags & _FILTERED_SINGLE:
        only_chunk = message.length(), message.number(4)
    message.take(_SETTINGS_BYTES.get(kind, 0))
    return IndexPlace(kind, message.address(), only_chunk, not flags & _UNFILTERED_EDGES)


def _messages(file: OpenFile, addressing: Addressing, header: int) -> Iterator[tuple[int, Fields]]:
    """Of an object header that libhdf5 has opened, and so checked."""

    def read(address: int, size: int) -> Fields:
        file.seek(addressing.base + address)
        return Fields(file.read(size), addressing)

    start = read(header, 40)
    if is_new := start.take(4) == b"OHDR":
        _version, flags = start.take(2)
        start.take(16 * bool(flags & 32) + 4 * bool(flags & 16))  # times, and limits of attributes
        size = start.number(1 << (flags & 3))
        blocks = [(header + start.position, size)]
        kind_bytes, flag_bytes = 1, 3 if flags & 4 else 1
    else:
        start.take(4)
        blocks, kind_bytes, flag_bytes = [(header + 16, start.number(4))], 2, 4
    for block in (read(*each) for each in blocks):
        while block.left >= kind_bytes + 2 + flag_bytes:
            kind, size = block.number(kind_bytes), block.number(2)
            block.take(flag_bytes)
            body = Fields(block.take(size), addressing)
            if kind == _CONTINUATION:  # a new one has a signature and a checksum
                address, size = body.address() or 0, body.length()
                blocks.append((address + 4, size - 8) if is_new else (address, size))
            else:
                yield kind, body
