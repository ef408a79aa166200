"""A zip archive in any other store, read by ranges."""

import io
import os
import struct
import zipfile
import zlib
from collections import defaultdict

from fsmount.store.errors import ConflictError, CorruptDataError, NotWritableError, StoreError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.layer import Layer, Pinned
from fsmount.store.kv.values import ANY_AGE, NOW, ByteRange, Bytes, Listing, Stat, Value
from fsmount.store.location import join

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_HEADER_SLACK_BYTES = 128
_LARGEST_COMPRESSED_MEMBER = 1 << 30
_ENCRYPTED = 1


class _Archive(io.RawIOBase):
    """One version of the zip, as a file for `zipfile`, and its table of contents."""

    def __init__(self, store: KeyValueStore, stat: Stat) -> None:
        self._store, self.stat = store, stat
        self._position = 0
        try:
            entries = zipfile.ZipFile(self).infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
            raise CorruptDataError(f"{store.url} is not a whole zip: {error}") from None
        # A name written twice, as zarr-python does to change attributes, means its last entry.
        members = {
            member.filename.replace("\\", "/").removeprefix("./"): member
            for member in entries
            if not member.is_dir() and not member.filename.startswith("__MACOSX/")
        }
        tops = {name[: name.find("/") + 1] for name in members}
        wrapper = tops.pop() if len(tops) == 1 else ""  # from zipping the folder itself
        self.wrapper = wrapper
        self.members = {name.removeprefix(wrapper): member for name, member in members.items()}
        self.children: dict[str, set[str]] = defaultdict(set)
        for path in self.members:
            while path:
                path, _, name = path.rpartition("/")
                if name in self.children[path]:
                    break
                self.children[path].add(name)

    def path(self, folder: str, key: str) -> str:
        """The source's path may name the wrapping folder or leave it out."""
        if folder not in self.children:
            folder = f"{folder}/".removeprefix(self.wrapper).rstrip("/")
        return join(folder, key)

    def fetch(self, start: int, stop: int) -> Bytes:
        part = slice(min(start, self.stat.size), min(stop, self.stat.size))
        (answer,) = self._store.read_many([ByteRange("", part, self.stat)], not_before=ANY_AGE)
        return answer.checked().data

    def read(self, size: int = -1) -> bytes:
        data = self.fetch(self._position, self.stat.size if size < 0 else self._position + size)
        self._position += len(data)
        return bytes(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.stat.size)[whence]
        if position < 0:
            raise OSError("the file is too short")
        self._position = position
        return position


class ZipStore(Layer):
    is_snapshot = True

    def __init__(self, below: KeyValueStore, folder: str) -> None:
        """`folder` of the archive that is `below` itself."""
        super().__init__(below, below.describe(folder))
        self._folder = folder
        self._last: _Archive | None = None
        self._archive = Pinned(self._open)

    def allow_writes(self, *, single_writer: bool) -> None:
        raise NotWritableError(f"{self.url}: {self.why_read_only('')}")

    def surroundings(self) -> tuple[KeyValueStore, str]:
        archive = self._widened(self._folder)
        archive._folder = ""
        return archive, self._folder

    def why_read_only(self, path: str) -> str:
        return "a zip archive cannot be written to"

    @property
    def _splits_objects(self) -> bool:
        return False  # a deflated member would be fetched for each part

    def _open(self, not_before: float) -> _Archive:
        stat = self.below.stat("", not_before=not_before)
        if stat is None:
            raise StoreError(f"{self.below.url} does not exist")
        if self._last is None or self._last.stat != stat:
            self._last = _Archive(self.below, stat)
        return self._last

    def _read(
        self, key: str, part: slice | None, limit: int | None, not_before: float = NOW
    ) -> Value | None:
        archive = self._archive.get(not_before)
        member = archive.members.get(archive.path(self._folder, key))
        if member is None:
            return None
        start, stop, _ = (part or slice(None)).indices(member.file_size)
        self._check_size(key, stop - start, limit)
        try:
            data = self._extract(key, archive, member, start, max(start, stop))
        except ConflictError:
            self._archive.forget()
            raise
        return Value(data, _stat_of(archive, member))

    def _extract(
        self, key: str, archive: _Archive, member: zipfile.ZipInfo, start: int, stop: int
    ) -> Bytes:
        if member.flag_bits & _ENCRYPTED:
            raise StoreError(f"{self.describe(key)} is encrypted")
        if member.compress_type == zipfile.ZIP_STORED:
            data = self._stored_bytes(key, archive, member, start, stop)
        elif member.compress_type == zipfile.ZIP_DEFLATED:
            self._check_size(key, member.file_size, _LARGEST_COMPRESSED_MEMBER)
            packed = self._stored_bytes(key, archive, member, 0, member.compress_size)
            try:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, member.file_size + 1)
            except zlib.error as error:
                raise CorruptDataError(f"{self.describe(key)} is corrupt: {error}") from None
            return memoryview(self._verified(key, member, data))[start:stop]
        else:
            raise StoreError(
                f"{self.describe(key)} is packed by zip method {member.compress_type}; "
                "only stored and deflated members can be read"
            )
        return self._verified(key, member, data) if stop - start == member.file_size else data

    def _stored_bytes(
        self, key: str, archive: _Archive, member: zipfile.ZipInfo, start: int, stop: int
    ) -> Bytes:
        """Only a member's own header says how long that header is. A guess saves a request."""
        offset, ahead = member.header_offset, _LOCAL_HEADER.size
        if start == 0:
            ahead += len(member.orig_filename.encode()) + _HEADER_SLACK_BYTES + stop
        head = memoryview(archive.fetch(offset, offset + ahead))
        if len(head) >= _LOCAL_HEADER.size:
            magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(head)
            skip = _LOCAL_HEADER.size + name_bytes + extra_bytes
            data: Bytes = head[skip + start : skip + stop]
            if len(data) < stop - start:
                data = archive.fetch(offset + skip + start, offset + skip + stop)
            if magic == b"PK\3\4" and len(data) == stop - start:
                return data
        raise CorruptDataError(f"{self.describe(key)} is not where the zip's index says")

    def _verified(self, key: str, member: zipfile.ZipInfo, data: Bytes) -> Bytes:
        if len(data) != member.file_size or zlib.crc32(data) != member.CRC:
            raise CorruptDataError(f"{self.describe(key)} fails the zip's checksum")
        return data

    def _stat(self, key: str, not_before: float = NOW) -> Stat | None:
        archive = self._archive.get(not_before)
        member = archive.members.get(archive.path(self._folder, key))
        return _stat_of(archive, member) if member else None

    def _list(self, folder: str, not_before: float = NOW) -> Listing:
        archive = self._archive.get(not_before)
        path = archive.path(self._folder, folder)
        listing = Listing(modified_ns=archive.stat.modified_ns)
        for name in archive.children.get(path, ()):
            if member := archive.members.get(join(path, name)):
                listing.files[name] = _stat_of(archive, member)
            else:
                listing.folders.add(name)
        return listing


def _stat_of(archive: _Archive, member: zipfile.ZipInfo) -> Stat:
    """With the archive's time, because a member's own has no time zone."""
    whole = archive.stat
    version = f"{whole.version or whole.modified_ns}-{member.header_offset}-{member.CRC}"
    return Stat(member.file_size, version, whole.modified_ns)
