"""What a node is in the light of its neighbours: a level, an image, a label image, a variable.

Metadata that cannot be used never hides data. The arrays stay as they are stored, with a note.
"""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import replace

from fsmount.store.arrays import Array, Description, NodeArray, cf
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.multiscale.pyramid import Level
from fsmount.store.arrays.views import index, values
from fsmount.store.catalog import Catalog, Dataset
from fsmount.store.conventions import (
    image_marks,
    length_coordinates,
    orientation,
    webknossos,
    xarray,
)
from fsmount.store.conventions.geo.neighbours import located
from fsmount.store.conventions.ome import members
from fsmount.store.conventions.ome.image import Image, ome_attributes
from fsmount.store.drivers import calibration
from fsmount.store.drivers.n5 import nodes as n5
from fsmount.store.drivers.precomputed import nodes as precomputed
from fsmount.store.errors import MetadataError
from fsmount.store.group import Group
from fsmount.store.location import join

_OME_KINDS = ("multiscales", "plate", "well", "labels", "bioformats2raw.layout", "series")
_PLAIN = "shown as plain arrays"


def interpret(catalog: Catalog, path: str) -> "Dataset | None":
    node = catalog.node(path)
    if isinstance(node, NodeArray):
        description = located(catalog, path, _describe(catalog, path, node))
        description = orientation.describe(length_coordinates.with_note(description))
        is_same = description is node.description
        return values.with_meant_sign(node if is_same else index.redescribe(node, description))
    if node is None and (layer := _open_layer(catalog, path, Group("implicit", {}, 0))):
        return layer
    if node is None and (below := _first_steps(_named_from_above(catalog, path))):
        return Group("implicit", {}, 0, below)
    if not isinstance(node, Group):
        return node
    group = _with_children(catalog, path, node)
    try:
        return _open_layer(catalog, path, group) or _open_image(catalog, path, group) or group
    except MetadataError as error:
        return replace(group, notes=(f"{_PLAIN}: {error}",))


def _describe(catalog: Catalog, path: str, array: NodeArray) -> Description:
    description = cf.with_missing_value(array.description)
    if _is_under_labels(catalog, path) and array.dtype.kind in "iu":
        description = replace(description, is_label=True)
    try:
        if as_mag := _describe_mag(catalog, path, description):
            return as_mag
    except MetadataError as error:
        description = replace(description, notes=(f"WEBKNOSSOS metadata is ignored: {error}",))
    for above, group, level in catalog.groups_above(path):
        try:
            if group.has_zarr_conventions and (image := Image.of(group)) and level in image.levels:
                finest = catalog.neighbour(join(above, next(iter(image.levels))))
                shape = finest.shape if isinstance(finest, Array) else ()
                plain = calibration.with_volume_attributes(catalog, path, description)
                described = image.describe(level, plain, shape)
                is_label = described.is_label or _is_under_labels(catalog, above)
                return replace(described, is_label=is_label)
        except MetadataError as error:
            description = replace(description, notes=(f"OME metadata is ignored: {error}",))
    description = xarray.with_coordinates(catalog, path, description)
    description = calibration.with_volume_attributes(catalog, path, description)
    return image_marks.describe(description)


def _describe_mag(catalog: Catalog, path: str, plain: Description) -> Description | None:
    folder, _, name = path.rpartition("/")
    if plain.storage.get("format") == precomputed.FORMAT:
        return None
    group = catalog.neighbour(folder) if webknossos.MAG_NAME.fullmatch(name) else None
    levels = [name, *(members.named_paths(group) if isinstance(group, Group) else ())]
    if layer := calibration.layer_at(catalog, folder, levels):
        return next((layer.describe(m, plain) for names, m in layer.mags() if name in names), None)
    return None


def _open_layer(catalog: Catalog, path: str, group: Group) -> MultiscaleImage | None:
    """Of a WEBKNOSSOS dataset. One that cannot be used is left to the other conventions."""
    listing = catalog.list(path)
    folders = listing.folders if listing else [*members.named_paths(group)]
    layer = calibration.layer_at(catalog, path, folders)
    if layer is None or group.format == precomputed.FORMAT:
        return None

    def exists(name: str) -> bool:
        return isinstance(catalog.neighbour(join(path, name)), NodeArray)

    def open_mag(name: str) -> Level:
        level, finest = (_open_level(catalog, path, each) for each in (name, levels[0]))
        return replace(level, array=webknossos.without_padding(level.array, finest.array))

    with contextlib.suppress(MetadataError):
        found = [next(filter(exists, names), "") for names, _ in layer.mags()]
        if (levels := [*filter(None, found)]) and found[0]:
            return MultiscaleImage(path, group, levels, open_mag)
    return None


def _open_image(catalog: Catalog, path: str, group: Group) -> MultiscaleImage | None:
    method = None
    if group.format == precomputed.FORMAT:
        levels = precomputed.level_names(group.attributes)
    elif group.format == "n5":
        levels = n5.level_names(catalog, path)
    elif image := Image.of(group):
        levels, method = list(image.levels), image.multiscale.get("type")
        finest = catalog.node(join(path, levels[0]))
        if isinstance(finest, NodeArray):  # raises if the metadata does not suit the array
            image.describe(levels[0], finest.description, finest.shape)
    elif _lacks_ome_metadata(catalog, path, group):
        raise MetadataError("it has no OME multiscales, plate or well metadata")
    else:
        levels = []
    open_level = functools.partial(_open_level, catalog, path)
    return MultiscaleImage(path, group, levels, open_level, method) if levels else None


def _open_level(catalog: Catalog, image: str, level: str) -> Level:
    stored, array = catalog.node(join(image, level)), catalog.open(join(image, level))
    if not isinstance(stored, NodeArray) or not isinstance(array, Array):
        raise MetadataError(f"level {level} is missing")
    if array.dtype != stored.dtype:
        raise MetadataError(f"level {level} is marked _Unsigned")
    return Level(level, array, stored)


def _lacks_ome_metadata(catalog: Catalog, path: str, group: Group) -> bool:
    attributes = ome_attributes(group)
    is_meant = catalog.store.describe(path).endswith(".ome.zarr") or any(
        name in group.attributes for name in ("ome", "omero", "image-label")
    )
    is_container_index = path.rpartition("/")[2] == "OME"
    return is_meant and not is_container_index and not any(k in attributes for k in _OME_KINDS)


def _with_children(catalog: Catalog, path: str, group: Group) -> Group:
    if catalog.list(path) is not None:
        return group
    paths = [*group.children, *_named_from_above(catalog, path)]
    if group.format == "n5":
        paths += n5.level_names(catalog, path)
    elif group.is_zarr:
        paths += [*members.named_paths(group), *members.customary_paths(catalog, path, group)]
    return replace(group, children=_first_steps(paths))


def _named_from_above(catalog: Catalog, path: str) -> Iterable[str]:
    """Paths below `path` that a group above it names, such as a plate's wells in one row."""
    for _, group, relative in catalog.groups_above(path):
        named: Iterable[str] = ()
        if group.format == precomputed.FORMAT:
            named = precomputed.scales_by_key(group.attributes)
        elif group.is_zarr and catalog.list(path) is None:
            named = members.named_paths(group)
        start = relative + "/"
        yield from (name.removeprefix(start) for name in named if name.startswith(start))


def _first_steps(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({path.partition("/")[0] for path in paths}))


def _is_under_labels(catalog: Catalog, path: str) -> bool:
    """By address, so that it holds when the label image alone is mounted."""
    return catalog.store.describe(path).split("/")[-2:-1] == [members.LABELS]
