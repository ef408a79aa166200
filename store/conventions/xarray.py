"""xarray's use of Zarr: arrays name their axes, and one named after its axis is a coordinate."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fsmount.store.arrays import Array, Axis, Description, Role, StoredArray, cf
from fsmount.store.arrays.variables import CoordinateVariable, Variables
from fsmount.store.catalog import Catalog
from fsmount.store.conventions.cf_times import counts_time
from fsmount.store.errors import AccessDeniedError, MetadataError
from fsmount.store.group import Group
from fsmount.store.location import OURS, is_plain_name, join

MOST_VARIABLES = 1000
_CHILDREN_SAMPLED = 4
_VARIABLE_BYTES = 8192
VOXEL_AXES = frozenset("tczyx")


def with_coordinates(catalog: Catalog, path: str, description: Description) -> Description:
    if not description.names_are_stated:
        return description
    axes = tuple(_with_coordinate(catalog, path, axis) for axis in description.axes)
    is_same = all(new is old for new, old in zip(axes, description.axes, strict=True))
    return description if is_same else _with_zero_as_missing(replace(description, axes=axes))


def _with_zero_as_missing(description: Description) -> Description:
    """In v2 a fill value of 0 is xarray's `_FillValue`, but also other writers' default.

    Those give it to the coordinates too, which xarray does not.
    """
    if description.missing_value is not None or description.is_label:
        return description
    coordinates = (axis.coordinate.array for axis in description.axes if axis.coordinate)
    if not description.has_ambiguous_fill or all(
        coordinate.description.has_ambiguous_fill for coordinate in coordinates
    ):
        return description
    return replace(description, missing_value=cf.missing_value(0, description.dtype))


def _with_coordinate(catalog: Catalog, path: str, axis: Axis) -> Axis:
    """From the nearest group that has it, as in a DataTree.

    Where one may exist but is out of reach, positions must not pass for coordinates.
    """
    if not path and axis.name.lower() not in VOXEL_AXES:
        return replace(axis, voxel_width=0)
    if not is_plain_name(axis.name):
        return axis
    for above, group, below in catalog.groups_above(path):
        known = _children(catalog, above, group)
        if axis.name not in known and (known or "/" in below):
            continue
        variable = catalog.neighbour(join(above, axis.name))
        if variable is None and known:
            return replace(axis, voxel_width=0)
        if isinstance(variable, StoredArray) and (found := variable.description).names_are_stated:
            if (found.names, found.shape) == ((axis.name,), (axis.size,)):
                role = Role.TIME if _is_time(found.attributes) else axis.role
                return replace(axis, role=role, coordinate=CoordinateVariable(variable))
            break
    return axis


def open_variables(catalog: Catalog, path: str, group: Group) -> Variables | None:
    """The group's variables, if its arrays name their axes. Reads each one's metadata."""
    return catalog.remember(
        ("variables", path),
        lambda: _gather(catalog, path, group),
        lambda dataset: _VARIABLE_BYTES * len(dataset.arrays) if dataset else 0,
    )


def _gather(catalog: Catalog, path: str, group: Group) -> Variables | None:
    names = sorted(_children(catalog, path, group))
    if len(names) > MOST_VARIABLES:
        return None
    found: dict[str, Array] = {}
    notes: list[str] = []

    def visit(name: str) -> None:
        try:
            if isinstance(catalog.node(join(path, name)), StoredArray):
                array = catalog.open(join(path, name))
                assert isinstance(array, Array)
                if array.description.names_are_stated or not array.shape:
                    found[name] = array
                else:
                    notes.append(f"{name} is no variable of this dataset: its axes have no names")
        except (MetadataError, AccessDeniedError) as error:
            notes.append(f"{name} is left out of this dataset: {error}")

    # A few children show whether the rest are worth opening.
    for batch in (names[:_CHILDREN_SAMPLED], names[_CHILDREN_SAMPLED:]):
        catalog.engine.workers.run_all(visit, batch, waits=catalog.store.is_remote)
        if not found:
            return None
    axes = [axis for array in found.values() for axis in array.description.axes]
    if not axes or len({(a.name, a.size) for a in axes}) != len({a.name for a in axes}):
        return None  # one name for several sizes, as in a pyramid
    found = {axis.name: axis.coordinate.array for axis in axes if axis.coordinate} | found
    modified_ns = max(group.modified_ns, *(array.origin.modified_ns for array in found.values()))
    arrays = dict(sorted(found.items()))
    return Variables(arrays, group.attributes, modified_ns, tuple(sorted(notes)))


def _children(catalog: Catalog, path: str, group: Group) -> set[str]:
    listing = catalog.list(path)
    if listing is None:
        return set(group.children)
    ours = {name for name in listing.folders if name.startswith(OURS)}
    return listing.folders - ours if ours else listing.folders


def _is_time(attributes: Mapping[str, Any]) -> bool:
    stated = (attributes.get("axis"), attributes.get("standard_name"))
    return "T" in stated or "time" in stated or counts_time(attributes)
