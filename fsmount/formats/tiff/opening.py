"""Opening a saved TIFF with tifffile, which by itself would pass over damage."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import tifffile

from fsmount.formats.layout import Content
from fsmount.formats.spool import IncompleteError
from fsmount.store.drivers.files.tiff.complaints import heeded


class _ContentFile(io.RawIOBase):
    def __init__(self, content: Content) -> None:
        self._content, self._position = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._content.size)[whence]) < 0:
            raise ValueError("an offset lies before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        stop = min(self._position + len(target), self._content.size)
        data = self._content.read(self._position, stop, wait=True) if stop > self._position else b""
        assert data is not None
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


@contextlib.contextmanager
def opened(content: Content) -> Iterator[Any]:
    with (
        heeded(lambda cause: IncompleteError(f"it is not a complete TIFF file: {cause}")),
        # An OME-TIFF can name other files, which must not be looked for on our disk.
        tifffile.TiffFile(_ContentFile(content), name="saved", _multifile=False) as tiff,  # type: ignore[arg-type]
    ):
        yield tiff
