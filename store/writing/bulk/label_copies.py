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
        self.stated: Mapping[str, Any] = {}
        """The image's own `image-label`, if it is a label image itself."""
        if not isinstance(root, MultiscaleImage | StoredArray):
            return
        self._catalog = catalog = open_catalog(root.store, root.engine)
        image = root if isinstance(root, MultiscaleImage) else image_above(catalog, root.path)
        self.stated = _image_label(image) if image else {}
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
        return LabelImage(blueprints.as_image(array), _image_label(labels))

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


def with_own_colours(view: Array, blueprint: Blueprint) -> Blueprint:
    """A label image that is copied by itself keeps its colours and properties, but has no image."""
    # They go by id, so they would fall on other objects of a `relabel`.
    if not (blueprint.method and view.description.is_label) or view.origin.numbering:
        return blueprint
    stated = {key: value for key, value in SourceLabels(view).stated.items() if key != "source"}
    return _with_image_label(blueprint, stated)


def all_documents(image: Blueprint, labels: Mapping[str, Blueprint]) -> dict[str, bytes]:
    """The image's own come last."""
    documents = {key: data for each in labels.values() for key, data in each.documents.items()}
    return documents | list_documents([*labels]) | dict(image.documents)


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


def _image_label(image: MultiscaleImage) -> dict[str, Any]:
    stated = ome_attributes(image.group).get("image-label")
    return {k: v for k, v in stated.items() if k != "version"} if isinstance(stated, dict) else {}


def _with_image_label(blueprint: Blueprint, stated: Mapping[str, Any]) -> Blueprint:
    group = json.loads(blueprint.documents["zarr.json"])
    group["attributes"]["ome"]["image-label"] = stated
    restated = encode_documents({"zarr.json": group})
    return replace(blueprint, documents={**blueprint.documents, **restated})


def _placed(blueprint: Blueprint, name: str, stated: Mapping[str, Any]) -> Blueprint:
    path = join(LABELS, name)
    source = {"source": {"image": "../" * (path.count("/") + 1)}}
    documents = _with_image_label(blueprint, {**stated, **source}).documents
    return replace(
        blueprint,
        documents={join(path, key): data for key, data in documents.items()},
        levels=tuple(replace(level, path=join(path, level.path)) for level in blueprint.levels),
    )
