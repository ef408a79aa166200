"""What plain Zarr and N5 have no place for, in attributes of our own. Each holds JSON as text."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fsmount.store.arrays import Axis, Channel, Description, picture
from fsmount.store.arrays.description import MARK_PREFIX
from fsmount.store.conventions import fields
from fsmount.store.conventions.ome.image import with_channels
from fsmount.store.errors import MetadataError

ORIGIN, CHANNELS, IS_LABEL = (MARK_PREFIX + name for name in ("origin", "channels", "is_label"))


def of_values(description: Description) -> dict[str, str]:
    marks = {IS_LABEL: "true"} if description.is_label else {}
    channels = picture.channels_of(description)
    # A raster's bands have their names in an attribute already.
    is_known = "long_name" in description.attributes and "band" in description.names
    if any(channel != Channel() for channel in channels) and not is_known:
        marks[CHANNELS] = json.dumps([*map(_as_in_omero, channels)])
    return marks


def of_origin(axes: Sequence[Axis]) -> dict[str, str]:
    origins = {axis.name: axis.origin for axis in axes if axis.origin}
    return {ORIGIN: json.dumps(origins)} if origins else {}


def describe(description: Description) -> Description:
    for name, apply in ((ORIGIN, _placed), (CHANNELS, with_channels), (IS_LABEL, _labelled)):
        if name in description.marks:
            try:
                with fields.reading(f"{name} is ignored"):
                    description = apply(description, json.loads(description.marks[name]))
            except MetadataError as error:
                description = replace(description, notes=(*description.notes, str(error)))
    return description


def _placed(description: Description, stated: Any) -> Description:
    origins = dict(zip(stated, map(float, fields.numbers([*stated.values()], "it")), strict=True))
    axes = (replace(axis, origin=origins.get(axis.name, axis.origin)) for axis in description.axes)
    return replace(description, axes=tuple(axes))


def _labelled(description: Description, stated: Any) -> Description:
    return replace(description, is_label=description.is_label or stated is True)


def _as_in_omero(channel: Channel) -> dict[str, Any]:
    """Without the colour and the window that OME-Zarr would have us make up."""
    stated = {
        "label": channel.name,
        "color": bytes(channel.colour or ()).hex().upper(),
        "window": dict(zip(("start", "end"), channel.display_range or (), strict=False)),
    }
    return {name: value for name, value in stated.items() if value}
