"""New N5 datasets."""

from typing import Any

from fsmount.store.arrays import Array, picture
from fsmount.store.arrays.blocks import chunks_for
from fsmount.store.arrays.casts import NUMBER_TYPES
from fsmount.store.arrays.views import index
from fsmount.store.conventions import image_marks
from fsmount.store.drivers import blueprint
from fsmount.store.drivers.blueprint import Blueprint, Choices, NewLevel


def as_volume(array: Array) -> Array:
    """N5's viewers take its first dimension, which is the last axis, for x."""
    ranked = iter(space := picture.space_order(array.description))
    order = [next(ranked) if at in space else at for at in range(len(array.shape))]
    return index.transpose(array, order)


def design(array: Array, choices: Choices) -> Blueprint:
    description = array.description
    choices.refuse("N5", "levels", "shards")
    blueprint.require_plain_numbers(array, choices, "N5", NUMBER_TYPES)
    # gzip comes first, as every N5 reader has it.
    name, level = choices.codec_among({"gzip": blueprint.CODECS["gzip"], **blueprint.CODECS})
    level = blueprint.USUAL_LEVEL if level is None else level
    compression: Any = {"type": "raw"} if name == "none" else {"type": name, "level": level}
    if name.startswith("blosc-"):
        compression = {"type": "blosc", "cname": name.removeprefix("blosc-"), "clevel": level}
        compression |= {"shuffle": 1, "blocksize": 0}
    sizes = [blueprint.pixel_size(axis) for axis in description.axes[::-1]]
    content = blueprint.portable_attributes(description) | {
        "n5": "2.0.0",
        "dimensions": description.shape[::-1],
        "blockSize": chunks_for(description, choices.chunks)[::-1],
        "dataType": array.dtype.name,
        "compression": compression,
        "axes": description.names[::-1],
        "resolution": [scale for scale, _ in sizes],
        "units": [unit or "" for _, unit in sizes],
    }
    origins = [blueprint.calibrated(axis).origin for axis in description.axes[::-1]]
    content |= {"offset": origins} if any(origins) else {}
    content |= image_marks.of_values(description)
    return Blueprint(blueprint.encode_documents({"attributes.json": content}), (NewLevel(""),))
