"""Changing the pixel size and origin of a stored array, in the convention that it uses."""

import copy
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fsmount.store.arrays import Array, Axis, StoredArray
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.catalog import Catalog
from fsmount.store.conventions import n5_recalibration
from fsmount.store.conventions.ome import stating
from fsmount.store.conventions.ome.image import Image
from fsmount.store.conventions.ome.members import takes_labels
from fsmount.store.errors import NotWritableError
from fsmount.store.location import join
from fsmount.store.writing.attributes import format_of, set_attributes
from fsmount.store.writing.new_labels import label_images
from fsmount.store.writing.transactions.transaction import Transaction


@dataclass(frozen=True)
class _Change:
    """Of one axis. Every other grid that lies over it keeps its place on the pixels."""

    old: Axis
    new: Axis

    def applied_to(self, axis: Axis) -> Axis:
        old, new = self.old, self.new
        ratio = (new.scale or 1) / (old.scale or 1)
        origin = (new.origin or 0) + ((axis.origin or 0) - (old.origin or 0)) * ratio
        scale, origin = (float(f"{value:.15g}") for value in ((axis.scale or 1) * ratio, origin))
        return replace(axis, scale=scale, origin=origin, unit=new.unit)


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
    if image := array if isinstance(array, MultiscaleImage) else _image_above(catalog, path):
        _restate_image(transaction, catalog, image, changes)
        if takes_labels(image):
            recalibrate_labels(transaction, catalog, image.path, array, axes)
    elif format_of(catalog.node(path)) == "n5":
        _restate_n5(transaction, catalog, None, [path], changes)
    else:
        _require_same_origin(changes, "a plain Zarr array")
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
        shared = {n: c for n, c in changes.items() if n in labels.description.names}
        if shared and labels.path not in but:
            _restate_image(transaction, catalog, labels, shared)


def _changes(array: Array, axes: Sequence[Axis]) -> dict[str, _Change]:
    pairs = zip(array.description.axes, axes, strict=True)
    return {old.name: _Change(old, new) for old, new in pairs if not is_calibrated_alike(old, new)}


def _changed(array: Array, changes: dict[str, _Change]) -> list[Axis]:
    axes = array.description.axes
    return [changes[axis.name].applied_to(axis) if axis.name in changes else axis for axis in axes]


def _image_above(catalog: Catalog, path: str) -> MultiscaleImage | None:
    for above, _, level in catalog.groups_above(path):
        image = catalog.open(above)
        if isinstance(image, MultiscaleImage) and level in image.level_paths:
            return image
    return None


def _restate_image(
    transaction: Transaction, catalog: Catalog, image: MultiscaleImage, changes: dict[str, _Change]
) -> None:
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
    first, *others = copy.deepcopy(stated.attributes["multiscales"])
    if others:
        raise NotWritableError("the image has several pyramids")
    if not all("coordinateTransformations" in level for level in first["datasets"]):
        raise NotWritableError("OME-Zarr before 0.4 has no place for it")
    # What holds for all levels is folded into each, where one figure can be changed alone.
    first.pop("coordinateTransformations", None)
    for name, entry in zip(stated.levels, first["datasets"], strict=True):
        path = join(image.path, name)
        if not isinstance(level := catalog.open(path), Array):
            raise NotWritableError(f"level {name} is missing")
        axes = _changed(level, changes)
        entry["coordinateTransformations"] = stating.transformations(axes)
        if "dimension_units" in level.description.attributes:
            _restate_units(transaction, catalog, path, axes)
    first["axes"] = [
        _with_unit(entry, axis) for entry, axis in zip(first["axes"], axes, strict=True)
    ]
    field = (*["ome"] * (stated.attributes is not image.group.attributes), "multiscales")
    set_attributes(transaction, catalog, image.path, {field: [first]})


def _with_unit(entry: Any, axis: Axis) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise NotWritableError("OME-Zarr before 0.4 has no place for it")
    others = {name: value for name, value in entry.items() if name != "unit"}
    return others | ({"unit": stating.unit_name(axis.unit)} if axis.unit else {})


def _restate_units(
    transaction: Transaction, catalog: Catalog, path: str, axes: Sequence[Axis]
) -> None:
    units = [f"{a.scale} {a.unit or ''}".strip() if a.unit or a.scale != 1 else None for a in axes]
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
    for path, fields in n5_recalibration.restated(catalog, image_path, levels).items():
        set_attributes(transaction, catalog, path, {(name,): v for name, v in fields.items()})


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
