"""What OME metadata says is below a group, for servers that give no listing."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.catalog import Catalog
from fsmount.store.conventions import fields
from fsmount.store.conventions.ome.image import Image, ome_attributes
from fsmount.store.errors import MetadataError
from fsmount.store.group import Group
from fsmount.store.location import join

LABELS = "labels"
_SPATIALDATA = "spatialdata_attrs"
_MOST_UNNAMED_SERIES = 1000


def takes_labels(image: MultiscaleImage) -> bool:
    """SpatialData keeps labels elsewhere, and cannot read an image that has its own."""
    is_element = _SPATIALDATA in image.group.attributes
    return image.group.is_zarr and not image.description.is_label and not is_element


def holds_elements(catalog: Catalog, folder: str) -> bool:
    """Of SpatialData, which reads nothing once one of them lacks its metadata."""
    above, _, name = folder.rpartition("/")
    is_kind = name in ("images", LABELS, "points", "shapes", "tables")
    top = catalog.neighbour(above) if is_kind else None
    return isinstance(top, Group) and _SPATIALDATA in top.attributes


def labelled_image(catalog: Catalog, labels_folder: str) -> Image | None:
    group = catalog.node(labels_folder.rpartition("/")[0])
    return Image.of(group) if isinstance(group, Group) else None


def named_paths(group: Group) -> Iterator[str]:
    """Levels, wells, fields and label images. Makes no request."""
    attributes = ome_attributes(group)
    with contextlib.suppress(MetadataError):
        image = Image.of(group)
        yield from image.levels if image else ()
    yield from _paths(attributes.get(LABELS))
    for kind, members in (("plate", "wells"), ("well", "images")):
        if isinstance(attributes.get(kind), dict):
            yield from _paths(attributes[kind].get(members))


def customary_paths(catalog: Catalog, path: str, group: Group) -> Iterator[str]:
    """Members that nothing names, found by asking for them."""

    def exists(name: str) -> bool:
        return catalog.neighbour(join(path, name)) is not None

    attributes = ome_attributes(group)
    if "multiscales" in attributes:
        yield from filter(exists, [LABELS])
    elif "bioformats2raw.layout" in attributes and "plate" not in attributes:
        series: list[str] = []
        if isinstance(index := catalog.neighbour(join(path, "OME")), Group):
            yield "OME"
            series = list(_paths(ome_attributes(index).get("series")))
        yield from series or itertools.takewhile(exists, map(str, range(_MOST_UNNAMED_SERIES)))


def _paths(entries: Any) -> Iterator[str]:
    for entry in entries if isinstance(entries, list) else ():
        with contextlib.suppress(MetadataError):
            yield fields.path_below(entry.get("path") if isinstance(entry, dict) else entry, "path")
