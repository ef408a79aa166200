"""The metadata of a group's copy, and what the user's choices mean for each of its members."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fsmount.store.arrays import Description
from fsmount.store.arrays.blocks import Extents, default_chunks, grow
from fsmount.store.arrays.description import without_marks
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.conventions.ome import stating
from fsmount.store.conventions.ome.image import Image
from fsmount.store.drivers.blueprint import Blueprint, Choices, encode_documents
from fsmount.store.drivers.zarr.documents import group_documents
from fsmount.store.errors import ViewError
from fsmount.store.location import join

_OF_AN_IMAGE = ("multiscales", "omero", "image-label")
_OF_OME = (*_OF_AN_IMAGE, "plate", "well", "bioformats2raw.layout")
_LISTS_OF_OME = {"labels": "labels", "OME": "series"}
"""By the name of the group: these keys are too ordinary to be OME's anywhere else."""
_USUAL_ELEMENTS = 64**3


def of_group(path: str, attributes: Mapping[str, Any], version: int) -> dict[str, bytes]:
    stated = {k: v for k, v in without_marks(attributes).items() if not _is_of_the_layout(k)}
    stated = _as_ome_05(stated, path.rpartition("/")[2]) if version == 3 else stated
    return encode_documents({join(path, k): v for k, v in group_documents(version, stated).items()})


def can_stay_as_it_is(image: MultiscaleImage, version: int) -> bool:
    """Whether its metadata is right for that version of Zarr, or only has to move."""
    if not image.group.is_zarr or not (stated := Image.of(image.group)):
        return False
    if "ome" in image.group.attributes:
        return version == 3
    # 0.4 need not state its version, but no earlier one has these.
    return version == 2 or all("coordinateTransformations" in d for d in stated.levels.values())


def with_other_attributes(blueprint: Blueprint, image: MultiscaleImage) -> Blueprint:
    """A new pyramid keeps what its image's group said beside OME's own."""
    stated = without_marks(image.group.attributes) if image.group.has_zarr_conventions else {}
    group = json.loads(blueprint.documents["zarr.json"])
    others = {k: v for k, v in stated.items() if k not in _OF_AN_IMAGE and not _is_of_the_layout(k)}
    group["attributes"] = others | group["attributes"]
    return replace(
        blueprint, documents={**blueprint.documents, **encode_documents({"zarr.json": group})}
    )


def consolidated(documents: dict[str, bytes]) -> dict[str, bytes]:
    """With a copy of them all at the top, where xarray looks first. The last stays the last."""
    parsed = {key: json.loads(data) for key, data in sorted(documents.items())}
    if (top := parsed.pop("zarr.json", None)) is None:
        whole = {"zarr_consolidated_format": 1, "metadata": parsed}
        return encode_documents({".zmetadata": whole}) | documents
    nodes = {key.removesuffix("/zarr.json"): content for key, content in parsed.items()}
    inline = {"kind": "inline", "must_understand": False, "metadata": nodes}
    return documents | encode_documents({"zarr.json": top | {"consolidated_metadata": inline}})


def choices_for(description: Description, choices: Choices) -> Choices:
    """Sizes apply to the members that have those axes, or that many."""
    chunks, shards = (_fitting(each, description) for each in (choices.chunks, choices.shards))
    return replace(choices, chunks=chunks, shards=shards)


def with_full_chunks(description: Description, choices: Choices) -> Choices:
    """An object for each time step suits an image, but not a series of small grids."""
    if choices.chunks is not None or choices.shards is not None or 0 in description.shape:
        return choices
    shape, usual = description.shape, default_chunks(description.axes)
    grown = grow(usual, shape, lambda sizes: math.prod(sizes) <= _USUAL_ELEMENTS)
    return replace(choices, chunks=[*map(min, grown, shape)])


def require_takers(choices: Choices, members: list[Description]) -> None:
    """Raises for a size that no member would take."""
    names = {name for each in members for name in each.names}
    for what, given in (("chunks", choices.chunks), ("shards", choices.shards)):
        if isinstance(given, Mapping) and (unknown := given.keys() - names):
            raise ViewError(f"{what}: no array has an axis {min(unknown)!r}")
        if given and not any(_fitting(given, each) for each in members):
            raise ViewError(f"{what}: no array has {len(given)} axes; give the sizes by name")


def _fitting(given: Extents | None, description: Description) -> Extents | None:
    if isinstance(given, Mapping):
        return {name: size for name, size in given.items() if name in description.names} or None
    rank = len(description.shape)
    return given if given and rank and len(given) in (1, rank) else None


def _is_of_the_layout(name: str) -> bool:
    """NCZarr's lists of members and dimensions, and N5's version."""
    return name.lower().startswith("_nczarr") or name == "n5"


def _as_ome_05(attributes: dict[str, Any], name: str) -> dict[str, Any]:
    """Zarr v3 has OME's keys under one, which alone states the version."""

    def unversioned(value: Any) -> Any:
        if isinstance(value, list):
            return [unversioned(each) for each in value]
        return (
            {k: v for k, v in value.items() if k != "version"} if isinstance(value, dict) else value
        )

    def is_ome(key: str, value: Any) -> bool:
        if key == _LISTS_OF_OME.get(name):
            return isinstance(value, list)
        return key in _OF_OME and (key == "bioformats2raw.layout" or isinstance(value, dict | list))

    ome = {key: unversioned(value) for key, value in attributes.items() if is_ome(key, value)}
    if not ome or "ome" in attributes:
        return attributes
    return {k: v for k, v in attributes.items() if k not in ome} | stating.as_attributes(3, ome)
