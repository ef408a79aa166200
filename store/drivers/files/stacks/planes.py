"""Numbered TIFF or PNG files as one array."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fsmount.store.arrays import Array, Axis, Description, NodeArray
from fsmount.store.arrays.description import check_limits, role_of
from fsmount.store.arrays.literal import LiteralArray
from fsmount.store.arrays.variables import CoordinateVariable
from fsmount.store.conventions.stated import Measure
from fsmount.store.drivers.files import formats
from fsmount.store.drivers.files.scattered import Scattered
from fsmount.store.drivers.files.stacks.base import Stack, StackedArray
from fsmount.store.drivers.files.stacks.looks import looks_of
from fsmount.store.drivers.files.stacks.series import TIME
from fsmount.store.errors import MetadataError

_GLANCES_AT_ONCE, _OPENED_AT_ONCE = 1024, 8
_PLANE_BYTES = 16 << 10


class Planes(Stack):
    def node(self, path: str) -> NodeArray:
        first, (is_one_image, measures) = self.plane(0), self._stated_by_first()
        if is_one_image:
            return StackedArray(first, first.description, self, path)
        self.learnt("are alike", self._require_alike, lambda _: 0)
        assert self.series.axes
        own, stated = first.description, self.series.axes
        free = [name for name in (*"ztc", TIME) if name not in own.names]
        names = [name or next(iter(free), "") for name in stated]
        if not {*free} >= {*names}:
            raise MetadataError(
                f"{self.names[0]} has the axes {', '.join(own.names)}, "
                "which leaves none for its number"
            )
        sizes = zip(names, stated.values(), strict=True)
        axes = (*(_axis(name, size, measures.get(name.upper())) for name, size in sizes), *own.axes)
        if self.series.days:
            days, units = np.array(self.series.days, "i4"), {"units": "days since 1970-01-01"}
            dates = LiteralArray(self.engine, days, [TIME], units, self.identity)
            axes = (replace(axes[0], coordinate=CoordinateVariable(dates)), *axes[1:])
        check_limits([axis.size for axis in axes], [1] * len(axes), own.dtype.itemsize)
        storage = {**own.storage, "shape": [axis.size for axis in axes], "files": len(self.names)}
        storage["chunks"] = [axis.chunk for axis in axes]
        notes = own.notes + self.series.notes
        only_channel = None if "c" in names else own.only_channel
        description = replace(own, axes=axes, storage=storage, notes=notes)
        description = replace(description, only_channel=only_channel)
        version = self.identity, self.modified_ns
        return Scattered(description, self, path, version, first, self.plane)

    def plane(self, number: int) -> Array:
        return self.learnt(f"plane {number}", lambda: self._open(number), lambda _: _PLANE_BYTES)

    def _stated_by_first(self) -> tuple[bool, Mapping[str, Measure]]:
        """Whether its OME metadata has joined the files already, and the steps between planes."""
        if self.names[0].lower().endswith(".png"):
            return False, {}
        from fsmount.store.drivers.files.tiff.inside import Tiff
        from fsmount.store.drivers.files.tiff.ome_files import SharedImage

        owner, images, _ = Tiff(self.file).contents()
        if not isinstance(image := next(iter(images.values())), SharedImage):
            return False, image.stated.calibration
        joined = {place[0] or owner.name for place in image.planes if place}
        if other := next((name for name in self.names if name not in joined), None):
            raise self.file.refusal(f"it is one of the files of an OME-TIFF, and {other} is not")
        return True, {}

    def _open(self, number: int) -> Array:
        file = self.file_named(self.names[number])
        if not isinstance(array := formats.open_file(file).open(""), Array):
            raise file.refusal("it holds several images, so it is no plane of a stack")
        if number and (unlike := _difference(array.description, self.plane(0).description)):
            raise file.refusal(f"it differs from {self.names[0]}: {unlike}")
        return array

    def _require_alike(self) -> bool:
        """Opens one plane of each look."""
        self.plane(0)
        examples: dict[object, int] = {}
        if empty := next((n for n, stat in self.series.files.items() if not stat.size), None):
            raise self.file_named(empty).refusal("it is empty")
        for start in range(0, len(self.names), _GLANCES_AT_ONCE):
            files = [*map(self.file_named, self.names[start : start + _GLANCES_AT_ONCE])]
            for number, look in enumerate(looks_of(files), start):
                examples.setdefault(look or number, number)
        sizes = [stat.size for stat in self.series.files.values()]
        smallest = sizes.index(min(sizes))  # it may be cut short
        numbers = sorted({*examples.values(), smallest})
        self.engine.workers.run_all(self.plane, numbers, waits=True, width=_OPENED_AT_ONCE)
        return True


def _axis(name: str, size: int, measure: Measure | None) -> Axis:
    axis = Axis(name, size, role_of(name), 1)
    return (
        replace(axis, scale=measure.step, unit=measure.unit) if measure and measure.step else axis
    )


def _difference(ours: Description, first: Description) -> str | None:
    def facts(each: Description) -> dict[str, object]:
        sizes = " x ".join(f"{axis.scale:.6g} {axis.unit}" for axis in each.axes if axis.unit)
        return {
            "shape": each.shape,
            "axes": each.names,
            "type": each.dtype,
            "pixel size": sizes or "unstated",
            "missing value": each.missing_value,
            "scale and offset": [each.attributes.get(n) for n in ("scale_factor", "add_offset")],
        }

    for (what, own), other in zip(facts(ours).items(), facts(first).values(), strict=True):
        if str(own) != str(other):
            return f"its {what} is {own}, and not {other}"
    places = ((each.georeference, [a.lattice for a in each.axes]) for each in (ours, first))
    return "it lies elsewhere on the map" if len({*map(repr, places)}) > 1 else None
