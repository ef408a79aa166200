"""New label images: a pyramid that lies over its image's, and is listed in `labels/`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Axis
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.multiscale.pyramid import Level, steps_between
from fsmount.store.arrays.views import index
from fsmount.store.catalog import Catalog
from fsmount.store.conventions.ome.image import ome_attributes
from fsmount.store.conventions.ome.members import LABELS, takes_labels
from fsmount.store.drivers.zarr import documents as zarr
from fsmount.store.errors import MetadataError, NotWritableError
from fsmount.store.group import Group
from fsmount.store.location import join
from fsmount.store.writing.new_nodes import amend_node, put_new_nodes, require_free
from fsmount.store.writing.transactions.amendments import JsonEdit
from fsmount.store.writing.transactions.transaction import Transaction

_OME_VERSIONS = {2: "0.4", 3: "0.5"}


def image_labelled_by(catalog: Catalog, folder: str) -> MultiscaleImage | None:
    """The image whose `labels/` this folder is."""
    parent, _, name = folder.rpartition("/")
    image = catalog.open(parent) if name == LABELS else None
    return image if isinstance(image, MultiscaleImage) and takes_labels(image) else None


def create_label_image(
    transaction: Transaction,
    catalog: Catalog,
    path: str,
    image: MultiscaleImage,
    first_level: int,
    flat_axes: Collection[int],
    saved_dtype: np.dtype,
) -> MultiscaleImage:
    """With the image's levels from `first_level` on, and a size of 1 along `flat_axes`.

    Write its values into the same transaction. Levels that cannot be computed are left out.
    """
    require_free(catalog, path)
    version, dtype = int(image.group.format[-1]), _label_type(saved_dtype)
    levels: dict[str, Level] = {}
    nodes: dict[str, zarr.Documents] = {}
    for number, model in enumerate((image, *image.coarser_levels())[first_level:]):
        axes = tuple(
            replace(axis, size=1 if at in flat_axes else axis.size, channels=None)
            for at, axis in enumerate(model.description.axes)
        )
        name = str(number)
        documents = zarr.array_documents(version, [a.size for a in axes], dtype, axes, None)
        if version == 2:  # as OME-Zarr has required since 0.2
            documents[".zarray"] |= {"dimension_separator": "/", "fill_value": 0}
        stored = zarr.open_new_array(catalog, join(path, name), documents)
        chunked = zip(axes, stored.chunk_shape, strict=True)
        axes = tuple(replace(axis, chunk=chunk) for axis, chunk in chunked)
        description = replace(stored.description, axes=axes, is_label=True)
        level = Level(name, index.redescribe(stored, description), stored)
        try:
            steps_between([*levels.values(), level], None)
        except NotWritableError:
            break
        transaction.create(stored)
        levels[name], nodes[stored.path] = level, documents
    attributes = _attributes(version, path.rpartition("/")[2], levels)
    nodes[path] = zarr.group_documents(version, attributes)
    put_new_nodes(transaction, catalog, nodes)
    _register(transaction, catalog, version, path)
    group = Group(image.group.format, attributes, 0)
    return MultiscaleImage(path, group, list(levels), levels.__getitem__)


def _label_type(saved: np.dtype) -> np.dtype:
    """Labels are integers, but beyond 65,535 ImageJ can only save them as floats."""
    if saved.kind not in "biuf":
        raise NotWritableError(f"labels are whole numbers, not {saved}")
    return np.dtype({"b": "uint8", "f": "uint32"}.get(saved.kind, saved.name))


def _attributes(version: int, name: str, levels: dict[str, Level]) -> dict[str, Any]:
    datasets = []
    for path, level in levels.items():
        axes = level.array.description.axes
        steps = [{"type": "scale", "scale": [axis.scale for axis in axes]}]
        if any(axis.origin for axis in axes):
            steps.append({"type": "translation", "translation": [axis.origin for axis in axes]})
        datasets.append({"path": path, "coordinateTransformations": steps})
    stamp = {"version": _OME_VERSIONS[version]}
    within = stamp if version == 2 else {}
    multiscale = {"name": name, "axes": [*map(_axis, axes)], "datasets": datasets, "type": "mode"}
    ome = {
        "multiscales": [multiscale | within],
        "image-label": {"source": {"image": "../../"}, **within},
    }
    return ome if version == 2 else {"ome": stamp | ome}


def _axis(axis: Axis) -> dict[str, str]:
    return {"name": axis.name, "type": axis.role.value} | ({"unit": axis.unit} if axis.unit else {})


def _register(transaction: Transaction, catalog: Catalog, version: int, path: str) -> None:
    """List it in `labels/`, to which others may be adding their own."""
    folder, _, name = path.rpartition("/")
    group = catalog.node(folder)
    if isinstance(group, Group) and not isinstance(ome_attributes(group).get(LABELS, []), list):
        raise MetadataError(f"{catalog.store.describe(folder)} has no proper list of labels")
    ((file, blank),) = zarr.group_documents(version).items()
    edits: list[JsonEdit] = [("default", [], blank)]
    if version == 2:
        amend_node(transaction, catalog, folder, file, edits)
        file, edits = ".zattrs", [("default", [], {}), ("include", [LABELS], name)]
    else:
        edits += [
            ("default", ["attributes"], {}),
            ("default", ["attributes", "ome"], {"version": _OME_VERSIONS[3]}),
            ("include", ["attributes", "ome", LABELS], name),
        ]
    if present := catalog.document(folder, file):  # a consolidated copy may not have it yet
        edits[0] = "default", [], present.content
    amend_node(transaction, catalog, folder, file, edits)
