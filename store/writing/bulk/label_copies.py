"""The label images that go along with a copy of an image."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fsmount.store.arrays import Array, StoredArray
from fsmount.store.arrays.blocks import chunks_for, extents
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.placement import placement_of
from fsmount.store.arrays.views import index
from fsmount.store.arrays.views import labels as following
from fsmount.store.conventions.ome import stating
from fsmount.store.conventions.ome.image import ome_attributes
from fsmount.store.conventions.ome.members import LABELS, takes_labels
from fsmount.store.drivers.blueprint import Blueprint, Choices, encode_documents
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.drivers.zarr import blueprints
from fsmount.store.drivers.zarr.documents import group_documents
from fsmount.store.errors import MetadataError, ViewError
from fsmount.store.location import join
from fsmount.store.writing.new_labels import image_above, label_names


class LabelImage(NamedTuple):
    array: Array
    """The part that lies under the view, with its axes in OME's order."""
    stated: Mapping[str, Any]
    """Its `image-label`, with the colours and properties."""


class SourceLabels:
    """Of the image that `view` shows, if it shows one."""

    def __init__(self, view: Array) -> None:
        self._view, root = view, following.root_of(view)
        self.names: list[str] = []
        if not isinstance(root, MultiscaleImage | StoredArray):
            return
        self._catalog = catalog = open_catalog(root.store, root.engine)
        image = root if isinstance(root, MultiscaleImage) else image_above(catalog, root.path)
        if image and takes_labels(image) and isinstance(level := catalog.open(root.path), Array):
            self._folder, self._level = join(image.path, LABELS), level
            self.names = label_names(catalog, image.path)

    def open(self, name: str) -> LabelImage:
        """Raises `ViewError` or `MetadataError` if it cannot go along."""
        labels = self._catalog.open(join(self._folder, name))
        if not isinstance(labels, MultiscaleImage):
            raise MetadataError("it is no OME-Zarr image")
        array = labels if self._is_all() else following.under(self._view, self._level, labels)
        array = index.redescribe(array, replace(array.description, is_label=True))
        stated = ome_attributes(labels.group).get("image-label")
        return LabelImage(blueprints.as_image(array), stated if isinstance(stated, dict) else {})

    def _is_all(self) -> bool:
        """Then labels stay on their own grid, whichever that is."""
        placement, names = placement_of(self._view), self._level.description.names
        if not (placement and placement.is_whole and isinstance(self._level, MultiscaleImage)):
            return False
        named = dict(zip(placement.order, self._view.description.names, strict=True))
        return named == dict(enumerate(names))


def design(
    view: Array, choices: Choices, image: Blueprint, left_out: Callable[[str, str], None]
) -> dict[str, Blueprint]:
    """By name, each with its place in the copy. `left_out` is told of the others, and why."""
    source, found = SourceLabels(view), {}
    for name in source.names:
        try:
            if not image.method:  # it is no pyramid
                raise ViewError("only OME-Zarr holds labels; copy to a name ending in .ome.zarr")
            labels = source.open(name)
            own = replace(_by_name(choices, view, labels.array), levels=len(image.levels))
            found[name] = _placed(blueprints.pyramid(labels.array, own), name, labels.stated)
        except (ViewError, MetadataError) as error:
            left_out(name, str(error))
    return found


def list_documents(names: list[str]) -> dict[str, bytes]:
    """Of `labels/`, and of any groups between it and its images."""
    groups: dict[str, Any] = {}
    for name in names:
        while name := name.rpartition("/")[0]:
            groups[join(LABELS, name)] = {}
    groups |= {LABELS: stating.as_attributes(3, {LABELS: names})} if names else {}
    return encode_documents(
        {
            join(path, file): content
            for path, attributes in groups.items()
            for file, content in group_documents(3, attributes).items()
        }
    )


def _by_name(choices: Choices, view: Array, labels: Array) -> Choices:
    """The image's chunks and shards, along the axes that the labels have."""
    description, names = view.description, labels.description.names
    chunks = chunks_for(description, choices.chunks)
    shards = choices.shards and extents(choices.shards, description.axes, chunks, "shards")

    def shared(sizes: Any) -> dict[str, int]:
        return {n: size for n, size in zip(description.names, sizes, strict=True) if n in names}

    return Choices(shared(chunks), shared(shards) if shards else None, choices.codec)


def _placed(blueprint: Blueprint, name: str, stated: Mapping[str, Any]) -> Blueprint:
    path, documents = join(LABELS, name), dict(blueprint.documents)
    group = json.loads(documents["zarr.json"])
    kept = {key: value for key, value in stated.items() if key != "version"}
    source = {"source": {"image": "../" * (path.count("/") + 1)}}
    group["attributes"]["ome"]["image-label"] = kept | source
    documents |= encode_documents({"zarr.json": group})
    return replace(
        blueprint,
        documents={join(path, key): data for key, data in documents.items()},
        levels=tuple(replace(level, path=join(path, level.path)) for level in blueprint.levels),
    )
