"""What a parser's process says of the objects in a file, as plain data."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Elsewhere(NamedTuple):
    """An object in the file with this name."""

    file: str
    path: bytes


class Addressing(NamedTuple):
    base: int
    """Addresses count from the end of the user block."""
    address_bytes: int
    length_bytes: int


class IndexKind(enum.IntEnum):
    """As a layout message numbers them."""

    OLD_TREE = 0
    SINGLE = 1
    IMPLICIT = 2
    FIXED_ARRAY = 3
    EXTENSIBLE_ARRAY = 4
    TREE = 5


class IndexPlace(NamedTuple):
    kind: IndexKind
    address: int | None
    """None until a chunk is written."""
    only_chunk: tuple[int, int] | None = None
    """The size and filter mask of a single chunk that is filtered."""
    filters_edges: bool = True


class Filter(NamedTuple):
    number: int
    settings: tuple[int, ...]
    name: str


class Contiguous(NamedTuple):
    offset: int


class Chunked(NamedTuple):
    addressing: Addressing
    place: IndexPlace
    most_shape: tuple[int | None, ...]
    """None along an unlimited axis."""


class Unwritten(NamedTuple):
    pass


class ByLibrary(NamedTuple):
    """Values that are not simply a range of the file, once decompressed."""


class External(NamedTuple):
    segments: tuple[tuple[str, int, int], ...]
    """Each one's file, offset and size."""


class Slab(NamedTuple):
    """The positions along one axis: so many `blocks`, `stride` apart, each `block` long."""

    start: int
    stride: int
    blocks: int
    block: int

    @property
    def length(self) -> int:
        return self.blocks * self.block

    @property
    def last(self) -> int:
        return self.start + (self.blocks - 1) * self.stride + self.block - 1


class Mapped(NamedTuple):
    target: tuple[Slab, ...]
    source: Elsewhere
    selected: tuple[Slab, ...] | None
    """None for all of the source."""


class Virtual(NamedTuple):
    mappings: tuple[Mapped, ...]


Layout = Contiguous | Chunked | Unwritten | ByLibrary | External | Virtual


@dataclass(frozen=True)
class GroupFacts:
    path: bytes
    """Through hard links alone."""
    address: int
    is_shared: bool
    """It has several hard links."""
    attributes: dict[str, Any]
    children: dict[str, bytes]
    """Each one's link, by the name that it is shown under."""
    is_netcdf: bool
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class DatasetFacts:
    path: bytes
    attributes: dict[str, Any]
    is_netcdf: bool
    names: tuple[str | None, ...]
    shape: tuple[int, ...]
    """With the axes of an element that is itself an array, as `chunks` and `stored_shape` are."""
    stored_shape: tuple[int, ...]
    """Less than `shape` for a netCDF variable that is shorter than its unlimited dimension."""
    chunks: tuple[int, ...] | None
    stored: np.dtype
    text_ends: tuple[tuple[tuple[str, ...], bytes], ...]
    """The fields with text that ends at a NUL or is padded with spaces, and that byte."""
    fill: np.ndarray
    padding: np.ndarray
    """The value of what is beyond `stored_shape`."""
    layout: Layout
    filters: tuple[Filter, ...]
    is_text: bool
    """Its last axis is the letters of netCDF's strings."""
    unpacks_to_float32: bool
    labels: dict[str, int] | None
    """Of an enumeration."""
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.path.decode(errors="replace")


Facts = GroupFacts | DatasetFacts
