"""An image's `multiscales` and `omero` attributes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fsmount.store.arrays import Axis, Channel, Description, Role
from fsmount.store.arrays.description import make_axes, role_of
from fsmount.store.conventions import fields
from fsmount.store.errors import MetadataError
from fsmount.store.group import Group

_ROLES = {"space": Role.SPACE, "time": Role.TIME, "channel": Role.CHANNEL}
_FIXED_AXES = "tczyx"  # of versions 0.1 and 0.2


def ome_attributes(group: Group) -> Mapping[str, Any]:
    """Since 0.5 they are all under one key."""
    nested = group.attributes.get("ome")
    return nested if isinstance(nested, dict) else group.attributes


@dataclass(frozen=True)
class Image:
    attributes: Mapping[str, Any]
    multiscale: Mapping[str, Any]
    levels: Mapping[str, Mapping[str, Any]]
    """By path, finest first."""

    @classmethod
    def of(cls, group: Group) -> "Image | None":
        """Where there are several pyramids, the first."""
        attributes = ome_attributes(group)
        if "multiscales" not in attributes:
            return None
        with fields.reading("multiscales"):
            multiscale = _objects(attributes["multiscales"], "it")[0]
            datasets = _objects(multiscale["datasets"], "datasets")
            levels = {fields.path_below(level["path"], "path"): level for level in datasets}
        return cls(attributes, multiscale, levels)

    def describe(self, path: str, plain: Description, finest: Sequence[int]) -> Description:
        """The level at `path`, given its array's own description and the finest level's shape."""
        with fields.reading(f"multiscales, level {path}"):
            axes = self._named(plain.axes)
            own = self.levels[path].get("coordinateTransformations")
            if own is None and len(finest) == len(axes):  # before 0.4
                pairs = zip(finest, plain.shape, strict=True)
                own = [{"type": "scale", "scale": [round(a / max(b, 1)) or 1 for a, b in pairs]}]
            for step in [*(own or ()), *(self.multiscale.get("coordinateTransformations") or ())]:
                axes = _transformed(axes, step)
        notes = plain.notes
        if self.multiscale.get("axes") is None and len(axes) != len(_FIXED_AXES):
            notes += ("multiscales lists no axes, so their names are guessed",)
        is_label = plain.is_label or "image-label" in self.attributes
        described = replace(plain, axes=axes, is_label=is_label, notes=notes)
        try:
            with fields.reading("omero's channel names, colours and ranges are ignored"):
                return self._with_channels(described)
        except MetadataError as error:
            return replace(described, notes=(*notes, str(error)))

    def _named(self, plain: tuple[Axis, ...]) -> tuple[Axis, ...]:
        stated = self.multiscale.get("axes")
        if stated is None:
            stated = [*_FIXED_AXES] if len(plain) == len(_FIXED_AXES) else [a.name for a in plain]
        if not isinstance(stated, list) or len(stated) != len(plain):
            raise MetadataError(f"axes must list the array's {len(plain)} dimensions")
        stated = [{"name": axis} if isinstance(axis, str) else axis for axis in stated]
        names = [axis["name"] for axis in _objects(stated, "axes")]
        axes = make_axes([axis.size for axis in plain], [axis.chunk for axis in plain], names)
        described = []
        for axis, entry in zip(axes, stated, strict=True):
            role = _ROLES.get(entry.get("type") or "", role_of(axis.name))
            described.append(replace(axis, role=role, unit=_text(entry.get("unit"))))
        return tuple(described)

    def _with_channels(self, description: Description) -> Description:
        if not (stated := (self.attributes.get("omero") or {}).get("channels")):
            return description
        channels = tuple(map(_channel, _objects(stated, "channels")))
        along = next((axis for axis in description.axes if axis.role is Role.CHANNEL), None)
        if len(channels) != (count := along.size if along else 1):
            raise MetadataError(f"it has {len(channels)} channels, and the image {count}")
        if along is None:
            return replace(description, only_channel=channels[0])
        axes = (replace(a, channels=channels) if a is along else a for a in description.axes)
        return replace(description, axes=tuple(axes))


def _transformed(axes: tuple[Axis, ...], step: Mapping[str, Any]) -> tuple[Axis, ...]:
    kind = fields.one_of(step["type"], "transformation", ["scale", "translation", "identity"])
    if kind == "identity":
        return axes
    moved = []
    for axis, amount in zip(axes, fields.numbers(step[kind], kind, len(axes)), strict=True):
        assert axis.scale is not None
        assert axis.origin is not None
        if kind == "translation":
            moved.append(replace(axis, origin=axis.origin + amount))
        elif amount:
            moved.append(replace(axis, scale=axis.scale * amount, origin=axis.origin * amount))
        else:  # written for an interval that was never measured
            moved.append(replace(axis, unit=None))
    return tuple(moved)


def _channel(stated: Mapping[str, Any]) -> Channel:
    colour = display_range = None
    if match := re.fullmatch(r"#?([0-9a-fA-F]{6})(?:[0-9a-fA-F]{2})?", str(stated.get("color"))):
        red, green, blue = bytes.fromhex(match[1])
        colour = red, green, blue
    window = stated.get("window") or {}
    if window.get("start") is not None and window.get("end") is not None:
        start, end = fields.numbers([window["start"], window["end"]], "window")
        display_range = float(start), float(end)
    return Channel(_text(stated.get("label")), colour, display_range)


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not value or not all(isinstance(v, dict) for v in value):
        raise MetadataError(f"{name} must be a list of objects")
    return value
