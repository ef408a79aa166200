"""`planes/`: an ImageJ TIFF for each plane of an array."""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace

from fsmount.errors import NoSuchPathError
from fsmount.formats.hyperstack import as_hyperstack
from fsmount.formats.layout import Layout, NotOfferedError
from fsmount.formats.tiff import imagej
from fsmount.names import pad
from fsmount.paths.base import Source
from fsmount.store.arrays import Array
from fsmount.store.arrays.views import index
from fsmount.store.location import derive_key
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.arrays.overlays import Overlay, may_have_overlay, overlay_of
from fsmount.tree.nodes import ListedFile


class Planes:
    """Numbered in ImageJ's order. Raises `NotOfferedError` if there are none to offer."""

    def __init__(self, source: Source, array: Array) -> None:
        self.source = source
        self.stack = as_hyperstack(array)
        self.count = self.stack.planes
        self._roles = [role for role in "TZC" if self.stack.axis(role)]
        if not self._roles or not self.stack.axis("Y"):
            raise NotOfferedError("the array is no stack of images")
        self._has_channel_details = any(axis.channels for axis in self.stack.axes("C"))
        self._sizes: dict[int, int] = {}
        if not imagej.holds_planes_of(self.stack):
            self.layout(0)  # raises, naming a view that would fit

    @functools.cached_property
    def key(self) -> str:
        array = self.stack.array
        return derive_key(array.key, array.description.axes, self.stack.positions)

    def listed(self, numbers: range) -> Iterator[tuple[str, ListedFile]]:
        sizes = {role: self.stack.size(role) for role in self._roles}
        for number in numbers:
            position = self.stack.plane_position(number).items()
            name = "_".join(role.lower() + pad(at, sizes[role]) for role, at in position)
            yield f"{name}.tif", ListedFile()

    def find(self, name: str) -> tuple[int, "PlaneFile"]:
        pattern = "_".join(f"{role.lower()}([0-9]+)" for role in self._roles)
        if not (match := re.fullmatch(rf"{pattern}\.tif", name)):
            raise NoSuchPathError(f"planes are named like {next(self.listed(range(1)))[0]}")
        number = 0
        for role, digits in zip(self._roles, match.groups(), strict=True):
            if int(digits) >= (size := self.stack.size(role)):
                raise NoSuchPathError(f"{role.lower()} has {size} positions, counted from 0")
            number = number * size + int(digits)
        return number, PlaneFile(self, number)

    def view(self, number: int) -> Array:
        array = self.stack.array
        for axis, at in self._fixed_axes(number):
            array = index.take(array, axis, at)
        return array

    def layout(self, number: int, overlay: Overlay | None = None) -> Layout:
        return imagej.layout(self.as_stated(number), overlay.annotations if overlay else None)

    def overlay(self, number: int) -> Overlay:
        is_possible = may_have_overlay(self.stack.array)
        return overlay_of(self.source, self.view(number)) if is_possible else Overlay()

    def as_stated(self, number: int) -> Array:
        """Keeps the other axes, one position long, for the z spacing and the channel's colour."""
        array, fixed = self.stack.array, dict(self._fixed_axes(number))
        for axis, at in fixed.items():
            array = index.take(array, axis, range(at, at + 1))
        # Without their origins, the headers of one channel's planes are all the same.
        axes = enumerate(array.description.axes)
        unplaced = tuple(replace(axis, origin=None) if at in fixed else axis for at, axis in axes)
        return index.redescribe(array, replace(array.description, axes=unplaced))

    def file_size(self, number: int) -> int:
        alike = number % self.stack.size("C") if self._has_channel_details else 0
        if alike not in self._sizes:
            self._sizes[alike] = self.layout(alike).size
        return self._sizes[alike]

    def _fixed_axes(self, number: int) -> list[tuple[int, int]]:
        """Each axis that is not in the plane, last first, and the plane's index along it."""
        positions = self.stack.positions
        indices = {positions[role]: at for role, at in self.stack.plane_position(number).items()}
        in_plane = {positions.get(role) for role in "YXS"}
        axes = reversed(range(len(self.stack.array.shape)))
        return [(axis, indices.get(axis, 0)) for axis in axes if axis not in in_plane]


class PlaneFile(ArrayFile):
    """Its view and layout wait until they are needed, as `ls -l` makes thousands of these."""

    suffix = "tif"

    def __init__(self, planes: Planes, number: int) -> None:
        self._planes = planes
        self._number = number
        self.source = planes.source
        self._overlay = overlay = planes.overlay(number)
        self.identity = f"{planes.key}-{number}" + f"-{overlay.digest}" * bool(overlay.annotations)
        self.modified_ns = max(planes.stack.array.origin.modified_ns, overlay.modified_ns)
        self.sources = planes.stack.array.origin.sources
        self.generations = planes.stack.array.origin.generations

    @functools.cached_property
    def array(self) -> Array:  # type: ignore[override]
        return self._planes.view(self._number)

    @functools.cached_property
    def layout(self) -> Layout:  # type: ignore[override]
        return self._planes.layout(self._number, self._overlay)

    @property
    def as_stated(self) -> Array:
        return self._planes.as_stated(self._number)

    def size_nowait(self) -> int:
        return (
            self.layout.size if self._overlay.annotations else self._planes.file_size(self._number)
        )
