"""The Zarr nodes of a new array, image or label image, before anything is staged."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from fsmount.store.arrays import Array, Axis, Description, StoredArray
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.multiscale.pyramid import Level, steps_between
from fsmount.store.arrays.views import index
from fsmount.store.catalog import Catalog
from fsmount.store.conventions import orientation
from fsmount.store.conventions.geo.stating import standing_alone
from fsmount.store.conventions.ome import stating
from fsmount.store.conventions.ome.image import Image
from fsmount.store.conventions.ome.members import LABELS, labelled_image
from fsmount.store.drivers.zarr import documents as zarr
from fsmount.store.drivers.zarr.blueprints import pyramid_levels
from fsmount.store.errors import NotWritableError
from fsmount.store.group import Group
from fsmount.store.location import join


@dataclass(frozen=True)
class Site:
    catalog: Catalog
    path: str
    version: int
    """Of Zarr."""
    marks: Mapping[str, str]
    is_taken: bool
    """By an output, which is to be replaced."""


@dataclass(frozen=True)
class Design:
    array: StoredArray | MultiscaleImage
    """Write its values into the transaction that stages the nodes."""
    nodes: dict[str, zarr.Documents]
    """By path. The last holds any others."""
    stored: Sequence[StoredArray]


def plain_array(
    site: Site,
    shape: Sequence[int],
    dtype: np.dtype,
    axes: Sequence[Axis] | None,
    attributes: Mapping[str, Any],
) -> Design:
    documents = zarr.array_documents(site.version, shape, dtype, axes, {**attributes, **site.marks})
    array = zarr.open_new_array(site.catalog, site.path, documents)
    return Design(array, {site.path: documents}, [array])


def image(site: Site, description: Description) -> Design:
    """Its axes are in OME's order."""
    levels = [axes for _, axes in pyramid_levels(description.axes)]
    named = next((axis.channels for axis in description.axes if axis.channels), None)
    channels = named or [*filter(None, [description.only_channel])]
    others = {"omero": stating.omero(channels, description)} if channels else {}
    # Whatever lies in a folder of that name is read as labels, which must not be averaged.
    is_label = site.path.rpartition("/")[2] == LABELS and description.dtype.kind in "iu"
    method = "mode" if is_label or description.is_label else "mean"
    others |= {"image-label": {}} if description.is_label else {}
    own = [_placed(replace(description, axes=axes)) for axes in levels]
    return _pyramid(site, levels, description.dtype, method, others, own)


def label_image(
    site: Site, over: Array, first_level: int, flat_axes: Collection[int], dtype: np.dtype
) -> Design:
    """With an image's levels from `first_level` on, and a size of 1 along `flat_axes`."""
    models = (over, *over.coarser_levels())[first_level:]
    levels = [
        tuple(
            replace(axis, size=1 if at in flat_axes else axis.size, channels=None)
            for at, axis in enumerate(model.description.axes)
        )
        for model in models
    ]
    own = [_placed(replace(model.description, attributes={})) for model in models]
    ome = {"image-label": {"source": {"image": "../../"}}}
    within = labelled_image(site.catalog, site.path.rpartition("/")[0])
    return _pyramid(site, levels, dtype, "mode", ome, own, within)


def _placed(description: Description) -> dict[str, Any]:
    """A level's attributes, which keep it in its place on a map or in a scanner."""
    return standing_alone(description) | orientation.marks(description)


def _pyramid(
    site: Site,
    levels: Sequence[Sequence[Axis]],
    dtype: np.dtype,
    method: str,
    ome: dict[str, Any],
    own: Sequence[Mapping[str, Any]],
    within: Image | None = None,
) -> Design:
    """Levels that cannot be computed are left out. `own` has each one's attributes."""

    def group_of(count: int) -> Group:
        multiscales = {"multiscales": [stating.multiscale(levels[:count], method)]}
        attributes = stating.as_attributes(site.version, multiscales | ome, within) | dict(
            site.marks
        )
        return Group(f"zarr{site.version}", attributes, 0)

    stated = Image.of(group_of(len(levels)))
    assert stated
    made: dict[str, Level] = {}
    nodes: dict[str, zarr.Documents] = {}
    for name, axes, attributes in zip(stated.levels, levels, own, strict=True):
        path, shape = join(site.path, name), [axis.size for axis in axes]
        # The calibration is stated once, in `multiscales`.
        bare = [replace(axis, unit=None) for axis in axes]
        documents = zarr.array_documents(site.version, shape, dtype, bare, attributes)
        if site.version == 2:  # as OME-Zarr has required since 0.2
            documents[".zarray"] |= {"dimension_separator": "/", "fill_value": 0}
        stored = zarr.open_new_array(site.catalog, path, documents)
        described = orientation.describe(stated.describe(name, stored.description, ()))
        level = Level(name, index.redescribe(stored, described), stored)
        try:
            steps_between([*made.values(), level], method)
        except NotWritableError:
            break
        made[name], nodes[path] = level, documents
    group = group_of(len(made))
    nodes[site.path] = zarr.group_documents(site.version, group.attributes)
    array = MultiscaleImage(site.path, group, list(made), made.__getitem__, method)
    return Design(array, nodes, [cast(StoredArray, level.stored) for level in made.values()])
