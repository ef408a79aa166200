"""A WEBKNOSSOS dataset: `datasource-properties.json` describes the layers in the folders beside it.

A layer's levels are its mags. The OME metadata that its writer adds to a layer can be stale, and
lists the same four axes whatever the arrays have, so these properties come first.
"""

import math
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fsmount.store.arrays import Array, Axis, Description, Role, picture
from fsmount.store.arrays.views import index
from fsmount.store.conventions import fields, volumes
from fsmount.store.errors import MetadataError

PROPERTIES = "datasource-properties.json"
MAG_NAME = re.compile(r"[1-9][0-9]*(-[0-9]+-[0-9]+)?")
_FORMATS = ("zarr", "zarr3", "n5")


@dataclass(frozen=True)
class Layer:
    scale: Any
    stated: Mapping[str, Any]

    @classmethod
    def named(cls, name: str, properties: Mapping[str, Any]) -> "Layer | None":
        with fields.reading(PROPERTIES):
            for stated in properties.get("dataLayers", ()):
                if stated["name"] == name and stated.get("dataFormat") in _FORMATS:
                    return cls(properties["scale"], stated)
        return None

    def mags(self) -> list[tuple[list[str], Mapping[str, Any]]]:
        """Finest first, each after the names that its folder may have within the layer's."""
        found = []
        with fields.reading(PROPERTIES):
            for mag in sorted(self.stated["mags"], key=lambda mag: math.prod(_factors(mag))):
                factors = [*map(str, _factors(mag))]
                names = [*factors[:1] * (len(set(factors)) == 1), "-".join(factors)]
                if mag.get("path"):
                    folder, name = posixpath.split(posixpath.normpath(mag["path"]))
                    # An absolute path stays as it was written when the dataset is moved.
                    names = [name] if posixpath.basename(folder) == self.stated["name"] else []
                found.append((names, mag))
        return found

    def describe(self, mag: Mapping[str, Any], plain: Description) -> Description:
        with fields.reading(PROPERTIES):
            names = self._names(mag, plain)
            scale = self.scale if isinstance(self.scale, dict) else {"factor": self.scale}
            voxel = fields.positive_numbers(scale["factor"], "scale", 3)
            sizes = {n: a * b for n, a, b in zip("xyz", voxel, _factors(mag), strict=True)}
            unit = fields.text(scale.get("unit")) or "nanometer"
        is_colour = self.stated.get("elementClass") == "uint24" and plain.dtype == "uint8"
        axes = []
        for axis in volumes.described(plain.axes, volumes.plain_axes(plain.shape, names)):
            if axis.name in sizes:
                axis = replace(axis, scale=sizes[axis.name], unit=unit)
            elif is_colour and (axis.role, axis.size) == (Role.CHANNEL, 3):
                axis = replace(axis, channels=picture.RGB)
            axes.append(axis)
        notes = plain.notes + self._extent(mag, axes)
        if self.stated.get("coordinateTransformations"):
            notes += ("positions are the layer's own, without its coordinateTransformations",)
        is_label = self.stated.get("category") == "segmentation"
        return replace(plain, axes=tuple(axes), is_label=is_label, notes=notes)

    def _extent(self, mag: Mapping[str, Any], axes: Sequence[Axis]) -> tuple[str, ...]:
        """An array starts at 0, and is padded to whole shards."""
        sizes, views = {axis.name: axis.size for axis in axes}, []
        with fields.reading(PROPERTIES):
            box = self.stated["boundingBox"]
            corner = fields.integers(box["topLeft"], "topLeft", 3)
            edges = fields.integers(
                [box[edge] for edge in ("width", "height", "depth")], "its size"
            )
            for name, at, edge, factor in zip("xyz", corner, edges, _factors(mag), strict=True):
                size = sizes.get(name, 0)
                start, stop = max(0, at // factor), min(size, math.ceil((at + edge) / factor))
                views += [f"{name}_{start}-{stop}"] * (0 < stop - start < size)
        return (f"the layer's bounding box is the view {'/'.join(views)}",) * bool(views)

    def _names(self, mag: Mapping[str, Any], plain: Description) -> Sequence[str | None]:
        """Positions count as the format's own tools do: in N5, from the fastest axis."""
        rank = len(plain.shape)
        more = {axis["name"]: axis["index"] for axis in self.stated.get("additionalAxes") or ()}
        if not (order := mag.get("axisOrder")):
            if plain.names_are_stated and {*"xy"} <= {*plain.names}:
                return plain.names
            order = {name: rank - 3 + at for at, name in enumerate("xyz")}
            order |= {"c": 0} if rank > 3 + len(more) else {}
        # A layer without channels may still give them a position, which another axis then has.
        by_position = {at: name for name, at in sorted((order | more).items(), key=_channels_first)}
        if not {*"xy"} <= {by_position.get(at) for at in range(rank)}:
            raise MetadataError(f"axisOrder does not suit {rank} dimensions")
        names = [by_position.get(at) for at in range(rank)]
        return names[::-1] if plain.storage.get("format") == "n5" else names


def without_padding(mag: Array, finest: Array) -> Array:
    """The part of a mag that lies over the finest one, as each is padded to whole shards."""
    for at, (own, full) in enumerate(
        zip(mag.description.axes, finest.description.axes, strict=False)
    ):
        covered = full.size * (full.scale or 1) / (own.scale or 1)
        if own.size + 1 <= covered:
            raise MetadataError(f"along {own.name}, a mag covers only part of the finest")
        if 0 < (size := math.ceil(round(covered, 6))) < own.size:
            mag = index.take(mag, at, range(size))
    return mag


def _channels_first(item: tuple[str, int]) -> bool:
    return item[0] != "c"


def _factors(mag: Mapping[str, Any]) -> list[int]:
    stated = mag["mag"]
    factors = fields.integers(stated if isinstance(stated, list) else [stated] * 3, "mag", 3)
    fields.positive_numbers(factors, "mag", 3)
    return factors
