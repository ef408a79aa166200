"""A level of a pyramid whose file has one 3-D dataset for each time point, and maybe channel."""

import abc
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Axis, Cost, NodeArray, Selection, shape_of
from fsmount.store.conventions.ome import stating
from fsmount.store.drivers.files.arrays import describe
from fsmount.store.drivers.files.hdf5.assembled import Composite
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.errors import CorruptDataError, MetadataError

_VOLUME_BYTES = 8192


class Pyramid(abc.ABC):
    """What makes an OME image of a group. Its levels are named 0, 1, ..."""

    format: str
    levels: Sequence[Sequence[Axis]]
    """With their names and calibration."""
    first: tuple[int, ...]
    """The position of a volume that exists."""
    omero: Sequence[Mapping[str, Any]] = ()
    """Each channel, as OME states it."""
    notes: tuple[str, ...] = ()

    @abc.abstractmethod
    def volume(self, level: int, position: tuple[int, ...], path: str) -> Array:
        """The one at that position along the axes before z. `path` is for its array."""

    def fits(self, volume: Array, shape: Sequence[int]) -> bool:
        return volume.shape == tuple(shape)

    @property
    def attributes(self) -> dict[str, Any]:
        multiscale = stating.multiscale(self.levels, "")
        del multiscale["type"]  # the file does not say how its levels were made
        channels = {"omero": {"channels": [*self.omero]}} if self.omero else {}
        return {"multiscales": [multiscale], **channels}

    def level(self, inside: Inside, path: str, number: int) -> NodeArray:
        def volume(position: tuple[int, ...]) -> Array:
            below = "/".join(map(str, (path, *position)))
            return inside.catalog.remember(
                ("volume", below),
                lambda: self.volume(number, position, below),
                lambda _: _VOLUME_BYTES,
            )

        return _Level(inside, path, self, self.levels[number], volume, volume(self.first))


class _Level(Composite):
    """Each volume is opened when it is first read, as there may be thousands."""

    def __init__(
        self,
        inside: Inside,
        path: str,
        pyramid: Pyramid,
        axes: Sequence[Axis],
        volume: Callable[[tuple[int, ...]], Array],
        first: Array,
    ) -> None:
        self._pyramid, self._volume, self._first = pyramid, volume, first
        own, shape = first.description, [axis.size for axis in axes]
        if not pyramid.fits(first, shape[-3:]):
            raise inside.file.refusal(f"{path} is stored in the shape {first.shape}, not {shape}")
        chunks = [*[1] * (len(axes) - 3), *(axis.chunk for axis in own.axes)]
        plain = describe(pyramid.format, shape, chunks, own.dtype, codecs=own.storage["codecs"])
        chunked = (replace(axis, chunk=chunk) for axis, chunk in zip(axes, chunks, strict=True))
        description = replace(plain, axes=tuple(chunked), notes=pyramid.notes)
        super().__init__(description, inside, path, [first])

    def read(self, selection: Selection) -> np.ndarray:
        outer, inner = selection[:-3], selection[-3:]
        positions = [tuple(map(int, each)) for each in itertools.product(*outer)]
        if len(positions) == 1:
            return self._checked(positions[0]).read(inner)[(None,) * len(outer)]
        result = self.engine.buffers.empty((len(positions), *shape_of(inner)), self.dtype)

        def copy(number: int) -> None:
            result[number] = self._checked(positions[number]).read(inner)

        self.gathered(selection, range(len(positions)), copy)
        return result.reshape(shape_of(selection))

    def cost(self, selection: Selection) -> Cost:
        one = self._first.cost(selection[-3:])
        return Cost(one.chunks * math.prod(shape_of(selection[:-3])), one.chunk_bytes)

    def _checked(self, position: tuple[int, ...]) -> Array:
        try:
            volume = self._volume(position)
        except MetadataError as error:
            raise CorruptDataError(str(error)) from None
        if volume.dtype != self.dtype or not self._pyramid.fits(volume, self.shape[-3:]):
            where = ", ".join(map("{} {}".format, self.description.names, position))
            url = self.home.describe(self.path)
            raise CorruptDataError(f"{url} has another shape or type at {where}")
        return volume
