"""New precomputed volumes."""

from fsmount.store.arrays import Array, Role, picture, units
from fsmount.store.arrays.blocks import chunks_for
from fsmount.store.arrays.views import index, numpy_index
from fsmount.store.drivers import blueprint
from fsmount.store.drivers.blueprint import Blueprint, Choices, NewLevel
from fsmount.store.errors import ViewError

_PRECOMPUTED_TYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "float32")
_ENCODINGS = {
    "none": _PRECOMPUTED_TYPES,
    "png": ("uint8", "uint16"),
    "compressed_segmentation": ("uint32", "uint64"),
}
_MOST_PNG_CHANNELS = 4


def as_volume(array: Array) -> Array:
    """With the axes c, z, y, x, of which it adds those that are missing."""
    roles = [axis.role for axis in array.description.axes]
    space, channels = roles.count(Role.SPACE), roles.count(Role.CHANNEL)
    if space > 3 or channels > 1 or space + channels < len(roles):
        raise ViewError(
            "precomputed takes up to three space axes and one of channels, not "
            f"{', '.join(array.description.names)}; a view such as t_0 drops an axis, "
            "and one such as axes_c+z+y+x renames them"
        )
    array = blueprint.in_standard_order(array)
    named = picture.named_space(array.description)
    # A section keeps its names. Otherwise the axes that it has are the last ones.
    lacking = [at for at, name in enumerate("zyx") if name not in named]
    for at in lacking if len(named) == space else range(3 - space):
        array = numpy_index.new_axis(array, channels + at)
    return index.rename(array if channels else numpy_index.new_axis(array, 0), "czyx")


def design(array: Array, choices: Choices) -> Blueprint:
    description = array.description
    choices.refuse("precomputed", "levels", "shards")
    blueprint.require_plain_numbers(array, choices, "precomputed", _PRECOMPUTED_TYPES)
    codecs = [*_ENCODINGS]
    if description.is_label and array.dtype.name in _ENCODINGS["compressed_segmentation"]:
        codecs.reverse()
    name, _ = choices.codec_among(dict.fromkeys(codecs))
    blueprint.require_plain_numbers(array, choices, name, _ENCODINGS[name])
    if name == "png" and array.shape[0] > _MOST_PNG_CHANNELS:
        raise ViewError(f"png holds at most {_MOST_PNG_CHANNELS} channels")
    resolution, offset = [], []
    for axis in description.axes[:0:-1]:
        size, unit = blueprint.pixel_size(axis)
        resolution.append(float(f"{size * 1000 * (units.microns_per(unit) or 0.001):.12g}"))
        offset.append(round((blueprint.calibrated(axis).origin or 0) / size))
    scale = {
        "key": "_".join(f"{size:g}" for size in resolution),
        "size": description.shape[:0:-1],
        "resolution": resolution,
        "voxel_offset": offset,
        "chunk_sizes": [chunks_for(description, choices.chunks)[:0:-1]],
        "encoding": "raw" if name == "none" else name,
    }
    if name == "compressed_segmentation":
        scale["compressed_segmentation_block_size"] = [8, 8, 8]
    info = {
        "@type": "neuroglancer_multiscale_volume",
        "type": "segmentation" if description.is_label and array.shape[0] == 1 else "image",
        "data_type": array.dtype.name,
        "num_channels": array.shape[0],
        "scales": [scale],
    }
    return Blueprint(blueprint.encode_documents({"info": info}), (NewLevel(str(scale["key"])),))
