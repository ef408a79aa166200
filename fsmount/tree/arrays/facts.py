"""What `info.json` and `fsmount explain` say about an array."""

import math
from dataclasses import asdict
from typing import Any

from fsmount.names import escape, spell_size
from fsmount.store.arrays import Array, everything, picture
from fsmount.store.arrays.description import without_marks
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.conventions import orientation


def summary(array: Array) -> dict[str, Any]:
    names = list(array.description.names)
    return {"shape": list(array.shape), "dtype": str(array.dtype), "axes": names}


def info(array: Array) -> dict[str, Any]:
    description = array.description
    axes = description.axes
    only = picture.channels_of(description)
    channels = next((axis.channels for axis in axes if axis.channels), only)
    facts = {
        **summary(array),
        "roles": [axis.role.value for axis in axes],
        "units": [axis.unit for axis in axes],
        "scale": [axis.scale for axis in axes],
        "origin": [axis.origin for axis in axes],
        "coordinates": [axis.name for axis in axes if axis.coordinate],
        "chunks": [axis.chunk for axis in axes],
        "channels": [asdict(channel) for channel in channels],
        "is_label": description.is_label,
        "attributes": description.attributes,
        "stored": description.storage,
        "notes": description.notes,
    }
    if stated := description.georeference:
        facts["georeference"] = {"crs": stated.crs, "is_crs_assumed": stated.is_crs_assumed}
    facts |= orientation.facts(description)
    if isinstance(array, MultiscaleImage):
        facts["levels"] = array.level_paths
        facts["attributes"] = {**description.attributes, **without_marks(array.group.attributes)}
    if reason := array.why_read_only():
        facts["read_only"] = reason
    return facts


def fetch_cost(array: Array) -> dict[str, str]:
    """For reading the whole array in C order."""
    if 0 in array.shape:
        return {"fetches": "nothing"}
    cost = array.cost(everything(array.shape))
    decoded = spell_size(cost.chunks * cost.chunk_bytes)
    facts = {"fetches": f"{cost.chunks:,} chunk{'s' * (cost.chunks != 1)}, {decoded} decoded"}
    axes = array.description.axes
    thick = next((i for i, axis in enumerate(axes) if min(axis.chunk, axis.size) > 1), None)
    if thick is None:
        return facts
    depth = min(axes[thick].chunk, axes[thick].size)
    layer = depth * math.prod(array.shape[thick + 1 :]) * array.dtype.itemsize
    room = array.engine.cache.capacity + array.engine.spill.capacity
    facts["layer"] = f"{spell_size(layer)} is held while reading straight through"
    if layer > room and (later := axes[thick + 1 :]):
        edge = max(1, int((room / 2 / depth / array.dtype.itemsize) ** (1 / len(later))))
        crop = "/".join(f"{escape(axis.name)}_0-{edge}" for axis in later if axis.size > edge)
        facts["warning"] = (
            f"one layer of chunks outgrows memory plus spill_size ({spell_size(room)}), so each "
            f"chunk may be fetched up to {depth} times; crop it, for example with {crop}"
        )
    return facts
