"""A tar archive in WebDataset's layout: a member `ROW.COLUMN.SUFFIX` for each cell.

ROW is the row's number in the stored table, so that shards and other views share no key.
"""

import itertools
import re
import tarfile
from collections.abc import Sequence
from hashlib import sha256
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fsmount import names
from fsmount.formats.tables.base import Piece, Renderer
from fsmount.names import pad
from fsmount.store.tables import cells
from fsmount.store.tables.table import Table, whole
from fsmount.store.tables.text import concatenated, packed

_RECORD = tarfile.BLOCKSIZE
_SIZE_FIELD, _CHECKSUM_FIELD = slice(124, 135), slice(148, 154)
_BYTES = pa.large_binary()
_PART = re.compile(r"(part[-._]|data_[0-9]|.*[0-9]-of-[0-9]).*\.parquet$")
_LONGEST_FOLDER = 80
"""So that the row's number stays within the 100 bytes that a header has for a name."""


class WebDataset(Renderer):
    """Headers are stamped from a template for each column: `tarfile` takes 30 us for one."""

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._digits = len(pad(0, table.stored.stored_row_limit))
        self._starts = table.starts()
        self._folder = _folder_of(min(table.origin.sources).url)
        self._templates = [self._template(name) for name in table.names]

    def rows_per_piece(self, rows: pa.Table) -> int:
        row_bytes = rows.nbytes // len(rows) + 2 * _RECORD * rows.num_columns
        return max(1, self.piece_bytes // row_bytes)

    def row_sizes(self, rows: pa.Table) -> np.ndarray:
        totals, in_every_row = np.zeros(len(rows), np.int64), 0
        for template, column in zip(self._templates, rows.columns, strict=True):
            if not pa.types.is_primitive(column.type):
                sizes = np.diff(packed(files := cells.as_files(whole(column)))[0])
                members = len(template) + sizes + -sizes % _RECORD
                totals += members * files.is_valid().to_numpy(False)
            # A number or a time is never empty, and never fills more than one record.
            elif column.null_count:
                totals += (len(template) + _RECORD) * whole(column).is_valid().to_numpy(False)
            else:
                in_every_row += len(template) + _RECORD
        return totals + in_every_row

    def render(self, rows: pa.Table, first_row: int) -> np.ndarray:
        numbers = _digits(self._keys(first_row, len(rows)), self._digits, 10)
        pieces = []
        for template, column in zip(self._templates, rows.columns, strict=True):
            files = cells.as_files(whole(column))
            is_present = files.is_valid().to_numpy(False)
            sizes = np.diff(packed(files)[0]) * is_present
            headers = _stamp(template, len(self._folder), numbers[is_present], sizes[is_present])
            padding = -sizes % _RECORD
            pieces += [
                _split(headers.ravel(), is_present * len(template)),
                files,
                _split(np.zeros(padding.sum(), np.uint8), padding),
            ]
        nothing = pa.scalar(b"", _BYTES)
        return concatenated(pc.binary_join_element_wise(*pieces, nothing, null_handling="replace"))

    def footer(self, pieces: Sequence[Piece]) -> bytes:
        end = 2 * _RECORD
        return bytes(end + -(sum(piece.size for piece in pieces) + end) % tarfile.RECORDSIZE)

    def _keys(self, first_row: int, count: int) -> np.ndarray:
        table, block = self.table, int(self._starts.searchsorted(first_row, "right")) - 1
        keys = table.engine.cache.get((table.key, "keys", block), lambda: table.stored_rows(block))
        return keys[first_row - self._starts[block] :][:count]

    def _template(self, name: str) -> np.ndarray:
        """The header of an empty member for row 0. A long name puts more records before it."""
        suffix = cells.suffix_of(self.table, name)
        member = tarfile.TarInfo(
            f"{self._folder}{'0' * self._digits}.{names.as_file_name(name)}.{suffix}"
        )
        member.mtime = max(0, self.table.origin.modified_ns // 10**9)
        return np.frombuffer(member.tobuf(tarfile.GNU_FORMAT, "utf-8"), np.uint8)


def _folder_of(url: str) -> str:
    """A partition or a part counts its rows from 0, as its neighbours do, so its name is added."""
    *folders, last = url.rstrip("/").split("/")
    if "=" not in last and not _PART.match(last):
        return ""
    steps = [*itertools.takewhile(lambda name: "=" in name, reversed(folders))][::-1]
    folder = "/".join(quote(step, safe="=%") for step in (*steps, last.removesuffix(".parquet")))
    return (folder if len(folder) <= _LONGEST_FOLDER else sha256(folder.encode()).hexdigest()) + "/"


def _stamp(template: np.ndarray, at: int, numbers: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    headers = np.tile(template, (len(sizes), 1))
    last, width = headers[:, -_RECORD:], numbers.shape[1]
    if len(template) > _RECORD:
        headers[:, _RECORD + at : _RECORD + at + width] = numbers
    last[:, at : at + width] = numbers
    last[:, _SIZE_FIELD] = octal = _digits(sizes, 11, 8)
    checksum = int(template[-_RECORD:][_CHECKSUM_FIELD].tobytes(), 8)
    added = (numbers - ord("0")).sum(1, int) + (octal - ord("0")).sum(1, int)
    last[:, _CHECKSUM_FIELD] = _digits(checksum + added, 6, 8)
    return headers


def _digits(numbers: np.ndarray, width: int, base: int) -> np.ndarray:
    return (numbers[:, None] // base ** np.arange(width)[::-1] % base + ord("0")).astype(np.uint8)


def _split(data: np.ndarray, sizes: np.ndarray) -> pa.Array:
    offsets = np.append(0, np.cumsum(sizes, dtype=np.int64))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(_BYTES, len(sizes), buffers)
