"""What NRRD, NIfTI and MRC have in common: a header, and then one run of values in C order."""

import base64
import bz2
import functools
import gzip
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Axis, Channel, Description, picture
from fsmount.store.arrays.description import check_limits
from fsmount.store.arrays.stored import NodeArray
from fsmount.store.conventions.orientation import UNNAMED
from fsmount.store.drivers.files.arrays import StridedArray, run_chunks, strides_of
from fsmount.store.drivers.files.decoders import CutShortError, compression_of, decoder_for
from fsmount.store.drivers.files.gzip_ends import notes_on_end
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.drivers.files.streams import StreamArray, refuse_if_damaged

MOST_EXTRA_BYTES = 256 << 10
"""Of what a header holds beside the geometry, if that is to be an attribute."""
_MOST_TRAILING_BYTES = 1 << 20
_OPENERS: dict[str, Callable[[Any], Any]] = {"gzip": gzip.open, "bzip2": bz2.open}


@dataclass(frozen=True)
class Volume:
    """What a header says. An axis has no scale, or no origin, where it states none."""

    format: str
    axes: tuple[Axis, ...]
    """Slowest first."""
    stored: np.dtype
    start: int
    """Where in the file the values begin, or the stream that they are in."""
    encoding: str = "raw"
    skip: int = 0
    """Decoded bytes before the values."""
    dropped: tuple[Axis, ...] = ()
    """The directions in which a slice or a line has no extent."""
    packing: tuple[float, float] | None = None
    """A slope and an intercept."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else it says, as JSON."""
    has_more: bool = False
    """There is too much for `extras`."""
    has_roles: bool = True
    """Otherwise the axes' names are only customary."""
    is_label: bool = False
    may_be_default: bool = True
    """Steps of 1 from an origin of 0 may be only what its writer puts where it knows nothing."""
    signs: tuple[int, ...] = (1, 1, 1)
    """From the directions of its axes to the numbers that it has for them."""
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_limits(self.shape, [1] * len(self.axes), self.stored.itemsize)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def extras_name(self) -> str:
        return f"{self.format}_header"

    @property
    def description(self) -> Description:
        attributes: dict[str, Any] = {self.extras_name: dict(self.extras)} if self.extras else {}
        if self.packing:
            attributes["scale_factor"], attributes["add_offset"] = self.packing
        axes, dropped = (
            tuple(replace(a, scale=a.scale or 1.0, origin=a.origin or 0.0) for a in each)
            for each in (self.axes, self.dropped)
        )
        axes = axes if dropped else _without_usual_directions(axes)
        more = "some of its header is too long for an attribute, and is left out"
        return Description(
            axes,
            self.stored.newbyteorder("<"),
            attributes,
            self.is_label,
            notes=self.notes + (more,) * self.has_more,
            dropped=dropped,
        )


def array_of(volume: Volume, inside: Inside, file: SourceFile) -> NodeArray:
    """`file` has the values."""
    inside.file.other_halves[:] = [file] * (file is not inside.file)
    shape, stored = volume.shape, volume.stored
    chunks = run_chunks(shape, strides := strides_of(shape, stored.itemsize), stored.itemsize)
    chunks = tuple(max(1, chunk) for chunk in chunks)
    plain = volume.description
    storage = {"format": volume.format, "shape": [*shape], "chunks": [*chunks]}
    description = replace(
        plain,
        axes=tuple(replace(a, chunk=chunk) for a, chunk in zip(plain.axes, chunks, strict=True)),
        storage=storage | {"encoding": volume.encoding},
    )
    if volume.encoding == "raw":
        offset = volume.start + volume.skip
        return StridedArray(description, inside, "", offset, stored, strides, file)
    new_decoder = functools.partial(decoder_for, volume.encoding, volume.start, stored)
    # NRRD's stream is the values alone, so any more show that its header is wrong.
    spare = 0 if volume.format == "nrrd" else _MOST_TRAILING_BYTES
    refuse_if_damaged(inside, file)
    if volume.encoding == "gzip":
        stream, length = range(volume.start, file.stat.size), volume.skip + description.nbytes
        notes = file.parse(notes_on_end, stream, length, spare)
        description = replace(description, notes=(*description.notes, *notes))
    return StreamArray(description, inside, file, new_decoder, volume.skip, stored, spare)


def unless_compressed(file: Any, read_header: Callable[[Any], Volume]) -> Volume:
    """For the formats that are compressed whole, header and all."""
    compression = compression_of(file.read(3))
    file.seek(0)
    if compression == "raw":
        return read_header(file)
    try:
        volume = read_header(_OPENERS[compression](file))
    except EOFError:
        raise CutShortError("its header is cut short") from None
    return replace(volume, encoding=compression, start=0, skip=volume.start)


def exactly(file: Any, count: int) -> bytes:
    if len(data := file.read(count)) < count:
        raise CutShortError("its header is cut short")
    return data


def as_written(number: Any) -> float:
    """0.1 in single precision is 0.1."""
    return float(str(number))


def as_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def as_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def in_colour(axis: Axis) -> Axis:
    """Of three or four samples."""
    return replace(axis, channels=(*picture.RGB, Channel("alpha"))[: axis.size])


def _without_usual_directions(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """In a world with no name, an array's x, y and z are taken to run along the world's."""
    order = picture.space_order(Description(tuple(axes), np.dtype("u1")))[::-1]
    usual = dict(zip(order, map(tuple, np.eye(3)), strict=False))
    if any(a.direction not in (None, (usual.get(at), UNNAMED)) for at, a in enumerate(axes)):
        return tuple(axes)
    return tuple(replace(axis, direction=None) for axis in axes)
