"""What an array is, apart from its values."""

import enum
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from fsmount.store.arrays.georeference import Georeference, Lattice
from fsmount.store.arrays.selection import Indices, compose, simplify
from fsmount.store.errors import MetadataError

MAX_RANK = 32
MAX_CHUNK_BYTES = 2 << 30
MAX_ARRAY_BYTES = 1 << 62
MARK_PREFIX = "fsmount_v1_"
"""Starts the name of each attribute that is a note to ourselves, and says nothing of the values."""


class Role(enum.StrEnum):
    SPACE = "space"
    TIME = "time"
    CHANNEL = "channel"
    ROW = "row"


_ROLE_BY_NAME = {
    **dict.fromkeys(("t", "time"), Role.TIME),
    **dict.fromkeys(("c", "channel", "channels", "band", "bands"), Role.CHANNEL),
    "row": Role.ROW,
}


def role_of(name: str) -> Role:
    return _ROLE_BY_NAME.get(name.lower(), Role.SPACE)


class Compass(enum.StrEnum):
    """What an axis measures on a map. A grid of any other kind has eastings and northings."""

    LONGITUDE = "longitude"
    LATITUDE = "latitude"
    EASTING = "easting"
    NORTHING = "northing"

    @property
    def is_eastward(self) -> bool:
        return self in (Compass.LONGITUDE, Compass.EASTING)


class Direction(NamedTuple):
    """The way in which positions rise along an axis of a scan."""

    vector: tuple[float, ...]
    """Of length 1, in three dimensions."""
    frame: str
    """The world that it is in."""


Blocks = int | np.ndarray
"""Which positions of an axis are merged: so many at a time, or those between rising edges."""


@dataclass(frozen=True)
class Channel:
    name: str | None = None
    colour: tuple[int, int, int] | None = None
    display_range: tuple[float, float] | None = None


class Coordinate(Protocol):
    """The value that each position of an axis stands for."""

    array: Any
    """An `Array` as long as the axis, with the variable's own attributes."""

    @property
    def bounds(self) -> Any:
        """An `Array` with both ends of each position's cell, or None."""

    def select(self, indices: Indices) -> "Coordinate": ...

    def bin(self, blocks: Blocks) -> "Coordinate | None": ...

    def as_one_cell(self) -> "Coordinate | None": ...


@dataclass(frozen=True)
class Axis:
    name: str
    size: int
    role: Role
    chunk: int
    """Positions that are fetched together. Through a view this may be only near the truth."""
    chunk_offset: int = 0
    """How much of the first chunk lies before position 0."""
    unit: str | None = None
    scale: float | None = 1.0
    """Units from one position to the next: negative once flipped, None if uneven."""
    origin: float | None = 0.0
    """Where the centre of position 0 lies, in units."""
    channels: tuple[Channel, ...] | None = None
    coordinate: Coordinate | None = None
    voxels: Indices | None = field(default=None, repr=False, compare=False)
    """The lowest voxel coordinate under each position. None: the position itself."""
    voxel_width: int = field(default=1, repr=False, compare=False)
    """How many voxels each position stands for. 0: it has no voxel coordinate."""
    chunks_per_shard: int = field(default=1, repr=False, compare=False)
    """Neighbours that one object holds, and that one request may so bring."""
    compass: Compass | None = field(default=None, repr=False)
    lattice: Lattice | None = field(default=None, repr=False)
    """Of a map's x and y."""
    direction: Direction | None = field(default=None, repr=False)

    @property
    def chunk_count(self) -> int:
        return -(-(self.size + self.chunk_offset) // self.chunk)

    @property
    def voxel_coordinates(self) -> Indices:
        return range(self.size) if self.voxels is None else self.voxels

    def select(self, indices: Indices) -> "Axis":
        """This axis once only `indices` remain, in their order."""
        first = int(indices[0])
        chunk, offset, scale = 1, 0, None
        if isinstance(indices, range):
            step = abs(indices.step)
            chunk = max(1, self.chunk // step)
            into_chunk = (first + self.chunk_offset) % self.chunk
            offset = (into_chunk if indices.step > 0 else self.chunk - 1 - into_chunk) // step
            scale = self.scale and self.scale * indices.step
        else:  # as many as lie side by side in one chunk, on average
            crossings = np.count_nonzero(np.diff((indices + self.chunk_offset) // self.chunk))
            chunk = len(indices) // (int(crossings) + 1)
        return replace(
            self,
            size=len(indices),
            chunk=chunk,
            chunk_offset=offset % chunk,
            scale=scale,
            origin=self._position(first),
            channels=self.channels and tuple(self.channels[index] for index in indices),
            coordinate=self.coordinate and self.coordinate.select(indices),
            voxels=compose(self.voxel_coordinates, indices),
            lattice=self.lattice and self.lattice.select(indices),
        )

    def bin(self, factor: int) -> "Axis":
        """This axis once every `factor` positions have been merged."""
        if factor == 1:
            return self
        firsts, voxels = range(0, self.size, factor), self.voxel_coordinates
        width = 0  # blocks of scattered voxels have no voxel coordinate
        if isinstance(voxels, range) and (abs(voxels.step) == self.voxel_width or self.size == 1):
            width = self.voxel_width * min(factor, self.size)
            lowest = voxels.start - (width - self.voxel_width if voxels.step < 0 else 0)
            voxels = range(lowest, lowest + len(voxels) * voxels.step, voxels.step)
        return replace(
            self.select(firsts),
            voxels=compose(voxels, firsts),
            voxel_width=width,
            origin=self._position((factor - 1) / 2),
            channels=None,
            coordinate=self.coordinate and self.coordinate.bin(factor),
            lattice=self.lattice and self.lattice.bin(factor),
        )

    def group(self, edges: np.ndarray) -> "Axis":
        """This axis once the positions between each two `edges` have been merged."""
        count = len(edges) - 1
        return replace(
            self,
            size=count,
            chunk=max(1, self.chunk * count // self.size),
            chunk_offset=0,
            scale=None,
            origin=None,
            channels=None,
            coordinate=self.coordinate and self.coordinate.bin(edges),
            voxels=compose(self.voxel_coordinates, simplify(edges[:-1])),
            voxel_width=0,
            lattice=None,
        )

    def _position(self, index: float) -> float | None:
        if self.origin is None or self.scale is None:
            return None
        return self.origin + index * self.scale


@dataclass(frozen=True)
class Description:
    axes: tuple[Axis, ...]
    dtype: np.dtype
    """Little-endian, whatever is stored."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    is_label: bool = False
    missing_value: Any = None
    """The CF `_FillValue`, as a scalar of `dtype`: reductions skip it."""
    storage: Mapping[str, Any] = field(default_factory=dict)
    """Facts about the stored array behind this one, for people to read."""
    notes: tuple[str, ...] = ()
    only_channel: Channel | None = None
    """Of an image that has no channel axis."""
    names_are_stated: bool = False
    """The metadata names every axis, as xarray requires."""
    has_ambiguous_fill: bool = False
    """Its fill value is 0 in Zarr v2: either xarray's `_FillValue` or just a default."""
    layout_attributes: tuple[str, ...] = ()
    """Those that say how the values are stored, which a copy leaves behind."""
    marks: Mapping[str, str] = field(default_factory=dict)
    """Our own attributes, which `attributes` leaves out."""
    valid_range: tuple[Any, Any] | None = field(default=None, repr=False)
    """The least and the greatest stored number that is a measurement. Others count as missing."""
    bounds: tuple[float, float] | None = field(default=None, repr=False)
    """Of values that were computed from narrower integers, for formats that must state a range."""
    companions: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """By name, the `Array`s that say where its values lie, and follow it through views.

    They are its auxiliary and scalar coordinates and its grid mapping. A coordinate's only
    companion is its bounds.
    """
    dropped: tuple[Axis, ...] = field(default=(), repr=False, compare=False)
    """The axes that an index or a projection took away, each with one position."""
    georeference: Georeference | None = field(default=None, repr=False)
    is_resliced: bool = field(default=False, repr=False)
    """The user chose the order of the axes, so pictures follow that order and not their names."""

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)

    @property
    def horizontal(self) -> tuple[int, int] | None:
        """The positions of the map's y and x among the axes, if it has one of each."""
        known = [(at, axis.compass) for at, axis in enumerate(self.axes) if axis.compass]
        ys = [at for at, compass in known if not compass.is_eastward]
        xs = [at for at, compass in known if compass.is_eastward]
        return (ys[0], xs[0]) if len(ys) == len(xs) == 1 else None

    @property
    def value_bounds(self) -> tuple[float, float] | None:
        """What no value lies beyond, as far as types tell."""
        if self.bounds or self.dtype.kind not in "iu":
            return self.bounds or ((0, 1) if self.dtype.kind == "b" else None)
        return np.iinfo(self.dtype).min, np.iinfo(self.dtype).max

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def marks_among(attributes: Mapping[str, Any]) -> dict[str, str]:
    ours = ((name, value) for name, value in attributes.items() if name.startswith(MARK_PREFIX))
    return {name: value for name, value in ours if isinstance(value, str)}


def without_marks(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not name.startswith(MARK_PREFIX)}


def make_axes(
    shape: Sequence[int], chunks: Sequence[int], names: Sequence[object] | None = None
) -> tuple[Axis, ...]:
    """Axes with distinct names: the given ones where usable, else the customary ones."""
    rank = len(shape)
    given = list(names) if names and len(names) == rank else [None] * rank
    customary = "tzyxc" if rank >= 3 and shape[-1] == 3 and not any(given) else "tczyx"
    chosen: list[str] = []
    for position, name in enumerate(given):
        if not isinstance(name, str) or not name:
            name = customary[position - rank] if rank - position <= len(customary) else None
            name = None if name in given else name
        chosen.append(name if name and name not in chosen else f"d{position}")
    sides = zip(chosen, shape, chunks, strict=True)
    return tuple(Axis(name, size, role_of(name), chunk) for name, size, chunk in sides)


def check_limits(shape: Sequence[int], chunks: Sequence[int], itemsize: int) -> None:
    if len(shape) > MAX_RANK:
        raise MetadataError(f"rank {len(shape)} is over the limit of {MAX_RANK}")
    if len(chunks) != len(shape) or any(chunk < 1 for chunk in chunks):
        raise MetadataError(f"chunks {list(chunks)} do not suit shape {list(shape)}")
    if any(size < 0 for size in shape):
        raise MetadataError(f"shape {list(shape)} has a negative size")
    if math.prod(max(size, 1) for size in shape) * max(itemsize, 1) > MAX_ARRAY_BYTES:
        raise MetadataError(f"shape {list(shape)} is over the limit of 4 EiB")
    if math.prod(chunks) * itemsize > MAX_CHUNK_BYTES:
        raise MetadataError(f"a decoded chunk of {list(chunks)} is over the limit of 2 GiB")
