"""Recognising the flush with which a NetCDF-4 file is about to be closed."""

from fsmount.formats.spool import Spool
from fsmount.formats.spool_source import as_source
from fsmount.store.drivers.files.parser_process import OpenFile
from fsmount.store.errors import MetadataError
from fsmount.store.runtime.engine import Engine

_SIGNATURE, _LONGEST_SUPERBLOCK = b"\x89HDF\r\n\x1a\n", 100
_ONLY_A_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"


class Flushes:
    """HDF5 ends each flush with the superblock. NetCDF also flushes whenever it has defined a
    variable and is about to write it, but then that variable has no values yet.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._has_news = engine, False
        self._end = 0
        self.is_copy = True
        """It has been written from its start to its end, which no NetCDF library does."""

    def may_be_last(self, spool: Spool, written: range) -> bool:
        """Call after each write."""
        self.is_copy, self._end = self.is_copy and written.start == self._end, written.stop
        if written.start or written.stop > _LONGEST_SUPERBLOCK:
            self._has_news = True
            return False
        has_news, self._has_news = self._has_news, False
        if not has_news or spool.read(0, len(_SIGNATURE)) != _SIGNATURE:
            return False
        try:
            return as_source(spool, self._engine, "the file").parse(_has_all_values)
        except MetadataError:
            return False


def _has_all_values(file: OpenFile) -> bool:
    """The newest variable first, so that a file of many is not gone through for each."""
    import h5py

    with h5py.File(file, "r") as top:
        if "_nc3_strict" in top.attrs:  # the classic model is flushed at any change of its header
            return False
        members = (top[name] for name in reversed(list(top)))
        sizes = (
            each.id.get_storage_size()
            for each in members
            if isinstance(each, h5py.Dataset)
            if not bytes(each.attrs.get("NAME", b"")).startswith(_ONLY_A_DIMENSION)
        )
        return bool(next(sizes, 0)) and all(sizes)
