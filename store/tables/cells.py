"""A column's cells as files: their bytes, their suffix, and the arrays inside them."""

import io
import re
import struct
import zipfile
import zlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fsmount.store.arrays.description import MAX_CHUNK_BYTES
from fsmount.store.errors import ViewError
from fsmount.store.tables import images
from fsmount.store.tables.images import AS_STORED, MODE_KEY, Decoding, Form
from fsmount.store.tables.logical.base import LogicalType
from fsmount.store.tables.logical.geometry import Geometry
from fsmount.store.tables.logical.spans import Interval
from fsmount.store.tables.logical.variant import Variant
from fsmount.store.tables.table import Table
from fsmount.store.tables.text import as_text
from fsmount.store.tables.values import bare, bare_type, is_bytes, is_list

MOST_LABELS = 100_000
IMAGE_SUFFIXES = ("png", "jpg", "jpeg", "webp", "bmp", "tif", "gif")
ARRAY_SUFFIXES = ("npy", "npz")
_DAMAGE = (
    OSError,
    SyntaxError,
    EOFError,
    LookupError,
    TypeError,
    OverflowError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)
_MAGIC = {
    "png": rb"\x89PNG\r\n",
    "jpg": rb"\xff\xd8\xff",
    "npy": rb"\x93NUMPY",
    "npz": rb"PK\x03\x04.{26}[\w.-]+\.npy",
    "tif": rb"II[*+]\x00|MM\x00[*+]",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF.{4}WEBP",
    "wav": rb"RIFF.{4}WAVE",
    "bmp": rb"BM.{4}\x00{4}",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "mp3": rb"ID3[\x02-\x04]",
    "mp4": rb".{4}ftyp(?:isom|mp4)",
    "pdf": rb"%PDF-",
}
_ANY_MAGIC = re.compile(
    b"|".join(b"(?P<%s>%s)" % (suffix.encode(), magic) for suffix, magic in _MAGIC.items()),
    re.DOTALL,
)


def holds_files(kind: pa.DataType) -> bool:
    """Bytes, or the (bytes, path) pairs in which Hugging Face datasets keep images and sound."""
    if pa.types.is_struct(kind) and sorted(field.name for field in kind) == ["bytes", "path"]:
        return is_bytes(kind.field("bytes").type)
    return is_bytes(bare_type(kind)) and not isinstance(kind, pa.UuidType | Interval)


def as_files(values: pa.Array) -> pa.LargeBinaryArray:
    """Each cell's bytes; null where there is no file."""
    if not holds_files(values.type):
        return as_text(values).view(pa.large_binary())
    values = pc.struct_field(values, "bytes") if pa.types.is_struct(values.type) else bare(values)
    return values.cast(pa.large_binary())


def sniff(cell: bytes) -> str:
    match = _ANY_MAGIC.match(cell)
    return (match and match.lastgroup) or "bin"


def suffix_of(table: Table, name: str) -> str:
    """One for the whole column: from its codec, or else from its first cell."""
    kind = table.field(name).type
    if isinstance(kind, Geometry):
        return "wkb"
    if not holds_files(kind):
        return "json" if isinstance(kind, pa.JsonType | Variant) or _has_members(kind) else "txt"
    if (declared := table.declared.get(name)) and declared.suffix:
        return declared.suffix
    return table.remember(("suffix", name), lambda: sniff(first_cell(table, name)))


def first_cell(table: Table, name: str) -> bytes:
    """Of a column of files, or of lists of them. Empty if all are null."""
    for rows in table.batches([name]):
        for chunk in rows.column(0).chunks:
            leaves = pc.list_flatten(chunk, recursive=True) if is_list(chunk.type) else chunk
            if (cell := next((c for c in as_files(leaves) if c.is_valid), None)) is not None:
                return cell.as_py()
    return b""


def decoding_of(table: Table, name: str) -> Decoding:
    """A declared shape is that of the pixels as stored, which is how Petastorm reads them."""
    if (declared := table.declared.get(name)) and declared.suffix:
        return AS_STORED
    mode = (table.stored.field(name).metadata or {}).get(MODE_KEY)
    return Decoding(is_upright=True, mode=None if mode is None else mode.decode())


def form_of(cell: bytes, decoding: Decoding = AS_STORED) -> Form:
    """The shape and dtype of an image or array, from its header. `ValueError` if it is neither."""
    return _open(cell, decoding, decode=False)


def decode(cell: bytes, decoding: Decoding = AS_STORED) -> np.ndarray:
    """Raises `ValueError` unless the cell is an image, .npy or .npz. Never unpickles."""
    return _open(cell, decoding, decode=True)


def _open(cell: bytes, decoding: Decoding, *, decode: bool) -> Any:
    suffix = sniff(cell)
    try:
        if suffix in IMAGE_SUFFIXES:
            return (images.decode if decode else images.form)(cell, decoding)
        if suffix == "npy":
            return _open_npy(io.BytesIO(cell), decode)
        if suffix == "npz":
            with zipfile.ZipFile(io.BytesIO(cell)) as archive:
                if len(members := archive.namelist()) == 1:
                    return _open_npy(archive.open(members[0]), decode)
    except _DAMAGE as error:
        what = "a .tif that Pillow cannot read" if suffix == "tif" else f"a damaged .{suffix}"
        raise ValueError(f"it is {what} ({error})") from None
    raise ValueError("it is not an image or one array")


def _open_npy(file: Any, decode: bool) -> Form | np.ndarray:
    npy = np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    size = int(np.prod(shape, dtype=object)) * dtype.itemsize
    if dtype.hasobject or not 0 <= size <= MAX_CHUNK_BYTES:
        raise ValueError("it holds Python objects, or more than 2 GiB")
    if not decode:
        return shape, dtype.newbyteorder("<")
    return np.frombuffer(file.read(size), dtype).reshape(shape, order="F" if is_fortran else "C")


@dataclass(frozen=True)
class Labels:
    rows: dict[str, np.ndarray]
    """Ascending row numbers, by the label as text. Rows whose label is null are in none."""

    @property
    def nbytes(self) -> int:
        return sum(300 + rows.nbytes for rows in self.rows.values())


def _has_members(kind: pa.DataType) -> bool:
    return pa.types.is_nested(bare_type(kind)) and not isinstance(kind, LogicalType)


def require_label_type(field: pa.Field) -> None:
    if _has_members(field.type):
        raise ViewError(f"column {field.name!r} is {field.type}; a label is a single value")


def group_by_label(table: Table, name: str) -> Labels:
    require_label_type(table.field(name))

    def group() -> Labels:
        found: dict[str, list[np.ndarray]] = defaultdict(list)
        start = 0
        for chunk in (chunk for rows in table.batches([name]) for chunk in rows.column(0).chunks):
            is_shape = isinstance(chunk.type, Geometry)
            encoded = as_files(as_text(chunk) if is_shape else chunk).dictionary_encode()
            codes = encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()
            order = np.argsort(codes, kind="stable")
            runs = np.split(start + order, np.cumsum(np.bincount(codes)))
            for label, rows in zip(encoded.dictionary.to_pylist(), runs, strict=False):
                found[label.decode(errors="surrogateescape")].append(rows)
            if len(found) > MOST_LABELS:
                raise ViewError(f"column {name!r} is over the limit of {MOST_LABELS:,} labels")
            start += len(chunk)
        return Labels({label: np.concatenate(found[label]) for label in sorted(found)})

    return table.engine.cache.get((table.key, "labels", name), group)
