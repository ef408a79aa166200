"""rioxarray keeps what differs among a raster's bands in attributes that have an item for each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fsmount.store.arrays.description import Channel, Description

AXIS = "band"
PACKING = ("scales", "offsets")
_WHEN_SHARED = {
    "long_name": "long_name",
    "units": "units",
    "scales": "scale_factor",
    "offsets": "add_offset",
}


def listed(description: Description) -> dict[str, list[Any]]:
    count = next((axis.size for axis in description.axes if axis.name == AXIS), None)
    stated = ((name, description.attributes.get(name)) for name in _WHEN_SHARED)
    return {
        name: items for name, items in stated if isinstance(items, list) and len(items) == count
    }


def are_packed_apart(description: Description) -> bool:
    return not listed(description).keys().isdisjoint(PACKING)


def with_names(description: Description) -> Description:
    """As the names of its channels."""
    names = listed(description).get("long_name", ())
    channels = tuple(Channel(name if name and isinstance(name, str) else None) for name in names)
    axes = tuple(
        replace(axis, channels=axis.channels or channels) if axis.name == AXIS else axis
        for axis in description.axes
    )
    return replace(description, axes=axes) if channels else description


def attributes_of(description: Description, chosen: Sequence[int]) -> dict[str, Any]:
    """Once only those bands remain. What they share is stated once, as rioxarray would."""
    attributes = dict(description.attributes)
    for name, items in listed(description).items():
        kept = attributes[name] = [items[at] for at in chosen]
        if all(item == kept[0] for item in kept):
            del attributes[name]
            attributes |= {} if kept[0] is None else {_WHEN_SHARED[name]: kept[0]}
    return attributes


def joined(parts: Sequence[Description], whole: Description) -> Description:
    """`whole` has the bands of `parts`, one after another."""
    attributes = dict(whole.attributes)
    for name in ("long_name", "units"):
        items: list[Any] = []
        for part in parts:
            count = part.shape[part.names.index(AXIS)]
            items += listed(part).get(name) or [part.attributes.get(name)] * count
        if all(isinstance(item, str) for item in items):
            attributes[name] = items if len(set(items)) > 1 else items[0]
        else:
            attributes.pop(name, None)
    return replace(whole, attributes=attributes)
