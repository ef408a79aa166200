"""Changing the pixel size and origin of a stored array, in the convention that it uses."""

import copy
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fsmount.store.arrays import Array, Axis, Role, StoredArray
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.units import microns_per, seconds_per
from fsmount.store.catalog import Catalog
from fsmount.store.conventions import image_marks, volumes, volumes_restated
from fsmount.store.conventions.ome import stating
from fsmount.store.conventions.ome.image import Image
from fsmount.store.conventions.ome.members import takes_labels
from fsmount.store.drivers.blueprint import dimension_units
from fsmount.store.drivers.calibration import layer_at
from fsmount.store.errors import NotWritableError
from fsmount.store.location import join
from fsmount.store.writing.attributes import format_of, set_attributes
from fsmount.store.writing.new_labels import image_above, label_images
from fsmount.store.writing.transactions.transaction import Transaction


@dataclass(frozen=True)
class _Change:
    """Of one axis. Every other grid that lies over it keeps its place on the pixels."""

    old: Axis
    new: Axis

    def applied_to(self, axis: Axis) -> Axis:
        old, new, axis = self.old, self.new, _in_unit(axis, self.old.unit)
        ratio = (new.scale or 1) / (old.scale or 1)
        origin = (new.origin or 0) + ((axis.origin or 0) - (old.origin or 0)) * ratio
        scale, origin = (float(f"{value:.15g}") for value in ((axis.scale or 1) * ratio, origin))
        return replace(axis, scale=scale, origin=origin, unit=new.unit)

    def moves(self, labels: Axis) -> bool:
        """Writers that are given no pixel size state 1, which says nothing unless it fits."""
        old = self.old
        if labels.scale != 1 or labels.origin:
            return True
        if labels.size == old.size or old.role is not Role.SPACE:
            return is_calibrated_alike(replace(_in_unit(labels, old.unit), unit=old.unit), old)
        step = abs(old.scale or 1)
        return bool(labels.unit) or abs(labels.size - old.size * step) < max(step, 1)


def _in_unit(axis: Axis, unit: str | None) -> Axis:
    """Unchanged where the units measure different things."""
    for size_of in (microns_per, seconds_per):
        if (own := size_of(axis.unit)) and (other := size_of(unit)) and own != other:
            scale, origin = (axis.scale or 1) * own / other, (axis.origin or 0) * own / other
            return replace(axis, scale=scale, origin=origin, unit=unit)
    return axis


def is_calibrated_alike(first: Axis, second: Axis) -> bool:
    step = abs(first.scale or 1)
    return (
        first.unit == second.unit
        and math.isclose(first.scale or 0, second.scale or 0, rel_tol=1e-12)
        and math.isclose(first.origin or 0, second.origin or 0, rel_tol=1e-12, abs_tol=step * 1e-9)
    )


def recalibrate(
    transaction: Transaction, catalog: Catalog, path: str, axes: Sequence[Axis]
) -> None:
    """Give the array or image at `path` the calibration of `axes`, or raise `NotWritableError`.

    A level takes its whole image with it, and an image its labels.
    """
    array = catalog.open(path)
    assert isinstance(array, Array)
    if not (changes := _changes(array, axes)):
        return
    for name, change in changes.items():
        if change.old.coordinate:
            raise NotWritableError(f"the positions along {name} are its coordinate's")
    image = array if isinstance(array, MultiscaleImage) else image_above(catalog, path)
    transaction.recalibrated.append(image.path if image else path)
    if image:
        _restate_image(transaction, catalog, image, changes)
        if takes_labels(image):
            recalibrate_labels(transaction, catalog, image.path, image, _changed(image, changes))
    elif format_of(catalog.node(path)) == "n5":
        _restate_n5(transaction, catalog, None, [path], changes)
    elif array.description.layout_attributes and volumes.has_own_size(array.description):
        _restate_volume(transaction, catalog, path, array, changes)
    else:
        _restate_origin(transaction, catalog, path, array, changes, "a plain Zarr array")
        _restate_units(transaction, catalog, path, _changed(array, changes))


def recalibrate_labels(
    transaction: Transaction,
    catalog: Catalog,
    image_path: str,
    old: Array,
    axes: Sequence[Axis],
    but: Collection[str] = (),
) -> None:
    """Move them along with their image, which had the calibration of `old`. `but` has paths."""
    changes = _changes(old, axes)
    for labels in label_images(catalog, image_path) if changes else ():
        own = {axis.name: axis for axis in labels.description.axes}
        shared = {n: c for n, c in changes.items() if n in own and c.moves(own[n])}
        if shared and labels.path not in but:
            _restate_image(transaction, catalog, labels, shared)


def _changes(array: Array, axes: Sequence[Axis]) -> dict[str, _Change]:
    pairs = zip(array.description.axes, axes, strict=True)
    return {old.name: _Change(old, new) for old, new in pairs if not is_calibrated_alike(old, new)}


def _changed(array: Array, changes: dict[str, _Change]) -> list[Axis]:
    axes = array.description.axes
    return [changes[axis.name].applied_to(axis) if axis.name in changes else axis for axis in axes]


def _restate_image(
    transaction: Transaction, catalog: Catalog, image: MultiscaleImage, changes: dict[str, _Change]
) -> None:
    if layer_at(catalog, image.path, image.level_paths):
        raise NotWritableError("all layers of a WEBKNOSSOS dataset share it; change it there")
    if image.group.is_zarr:
        _restate_ome(transaction, catalog, image, changes)
    elif image.group.format == "n5":
        levels = [join(image.path, level) for level in image.level_paths]
        _restate_n5(transaction, catalog, image.path, levels, changes)
    else:
        _restate_precomputed(transaction, catalog, image, changes)


def _restate_ome(
    transaction: Transaction, catalog: Catalog, image: MultiscaleImage, changes: dict[str, _Change]
) -> None:
    stated = Image.of(image.group)
    assert stated
    levels = {}
    for name in stated.levels:
        if not isinstance(level := catalog.open(join(image.path, name)), Array):
            raise NotWritableError(f"level {name} is missing")
        levels[join(image.path, name)] = level.description.attributes, _changed(level, changes)
    multiscales = stating.recalibrated(stated, [axes for _, axes in levels.values()])
    for path, (attributes, axes) in levels.items():
        if "dimension_units" in attributes:
            _restate_units(transaction, catalog, path, axes)
    field = (*["ome"] * (stated.attributes is not image.group.attributes), "multiscales")
    set_attributes(transaction, catalog, image.path, {field: multiscales})


def _restate_volume(
    transaction: Transaction, catalog: Catalog, path: str, array: Array, changes: dict[str, _Change]
) -> None:
    """A Zarr array whose attributes are those of COSEM, funlib or the like."""
    own, axes = array.description.attributes, _changed(array, changes)
    if volumes.LEVEL_NAME.fullmatch(path.rpartition("/")[2]) or "downsamplingFactors" in own:
        raise NotWritableError("the other levels of its pyramid would no longer fit")
    fields = volumes_restated.for_array(own, axes)
    if "pixelResolution" in fields or "element_size_um" in fields:
        what = "the attribute with its pixel size"
        _restate_origin(transaction, catalog, path, array, changes, what)
    _set_fields(transaction, catalog, path, fields)
    if "dimension_units" in own:
        _restate_units(transaction, catalog, path, axes)


def _restate_origin(
    transaction: Transaction,
    catalog: Catalog,
    path: str,
    array: Array,
    changes: dict[str, _Change],
    what: str,
) -> None:
    """Only a copy that was given an origin has a place for one."""
    if image_marks.ORIGIN not in array.description.marks:
        _require_same_origin(changes, what)
        return
    stated = image_marks.of_origin(_changed(array, changes)).get(image_marks.ORIGIN, "{}")
    set_attributes(transaction, catalog, path, {(image_marks.ORIGIN,): stated})


def _set_fields(
    transaction: Transaction, catalog: Catalog, path: str, fields: dict[str, Any]
) -> None:
    if any(type(size) is float for size in fields.get("voxel_size", ())):
        raise NotWritableError("funlib's voxel_size holds only whole numbers of its unit")
    set_attributes(transaction, catalog, path, {(name,): value for name, value in fields.items()})


def _restate_units(
    transaction: Transaction, catalog: Catalog, path: str, axes: Sequence[Axis]
) -> None:
    units = dimension_units(axes)
    set_attributes(
        transaction, catalog, path, {("dimension_units",): units if any(units) else None}
    )


def _restate_n5(
    transaction: Transaction,
    catalog: Catalog,
    image_path: str | None,
    paths: list[str],
    changes: dict[str, _Change],
) -> None:
    levels = {}
    for path in paths:
        level = catalog.node(path)
        assert isinstance(level, StoredArray)
        levels[path] = level.description.axes, _changed(level, changes)
    groups = [group.attributes for _, group, _ in catalog.groups_above(paths[0])]
    if groups and "multiscales" in groups[0]:
        raise NotWritableError("its N5 group states the calibration a second time, in multiscales")
    top = paths[0] if image_path is None else image_path
    documents = {path: catalog.document(path, "attributes.json") for path in (*paths, top)}
    nodes = {path: document.content if document else {} for path, document in documents.items()}
    for path, fields in volumes_restated.for_n5(nodes, top, levels).items():
        _set_fields(transaction, catalog, path, fields)


def _restate_precomputed(
    transaction: Transaction, catalog: Catalog, image: MultiscaleImage, changes: dict[str, _Change]
) -> None:
    info = copy.deepcopy(dict(image.group.attributes))
    _require_same_origin(changes, "a precomputed volume")
    if any(change.new.unit != "nm" for change in changes.values()):
        raise NotWritableError("a precomputed volume has only lengths")
    if info.get("mesh") or info.get("skeletons"):
        raise NotWritableError("its meshes or skeletons would no longer fit")
    for scale in info["scales"]:
        for at, name in enumerate("xyz"):
            if change := changes.get(name):
                stated = replace(change.old, scale=scale["resolution"][at])
                scale["resolution"][at] = change.applied_to(stated).scale
    set_attributes(transaction, catalog, image.path, {("scales",): info["scales"]})


def _require_same_origin(changes: dict[str, _Change], what: str) -> None:
    if any(change.old.origin != change.new.origin for change in changes.values()):
        raise NotWritableError(f"{what} has no place for an origin")
