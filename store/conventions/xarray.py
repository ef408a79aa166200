"""xarray's use of Zarr: arrays name their axes, and one named after its axis is a coordinate."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fsmount.store.arrays import Array, Axis, Compass, Description, NodeArray, Role, bands, cf
from fsmount.store.arrays.variables import CoordinateVariable, Variables
from fsmount.store.arrays.views import index, values
from fsmount.store.catalog import Catalog
from fsmount.store.conventions.cf_times import counts_time
from fsmount.store.errors import AccessDeniedError, MetadataError
from fsmount.store.group import Group
from fsmount.store.location import OURS, is_plain_name, join

MOST_VARIABLES = 1000
_CHILDREN_SAMPLED = 4
_VARIABLE_BYTES = 8192
_MOST_COMPANIONS = 64
VOXEL_AXES = frozenset("tczyx")


def with_coordinates(catalog: Catalog, path: str, description: Description) -> Description:
    if description.axes and not description.names_are_stated:
        return description
    description = bands.with_names(description)
    axes = tuple(_with_coordinate(catalog, path, axis) for axis in description.axes)
    companions = _companions(catalog, path, description) | _bounds(catalog, path, description)
    axes = _with_compasses(replace(description, axes=axes, companions=companions))
    if not companions and all(new is old for new, old in zip(axes, description.axes, strict=True)):
        return description
    return _with_zero_as_missing(replace(description, axes=axes, companions=companions))


def _with_compasses(description: Description) -> tuple[Axis, ...]:
    """By each axis's coordinate, or else by what shows that the array is a map."""
    known: dict[str, Compass] = {}
    if "grid_mapping" in description.attributes or "spatial_ref" in description.companions:
        known = {"x": Compass.EASTING, "y": Compass.NORTHING}
    for name, companion in description.companions.items():
        if len(companion.shape) == 2 and cf.compass_of(name, companion.description.attributes):
            first, second = (each.lower() for each in companion.description.names)
            y, x = (second, first) if (first, second) == ("x", "y") else (first, second)
            known = {y: Compass.NORTHING, x: Compass.EASTING} | known

    def with_compass(axis: Axis) -> Axis:
        attributes = axis.coordinate.array.description.attributes if axis.coordinate else {}
        compass = cf.compass_of(axis.name, attributes) or known.get(axis.name.lower())
        return replace(axis, compass=compass) if compass and axis.role is Role.SPACE else axis

    return tuple(map(with_compass, description.axes))


def _companions(catalog: Catalog, path: str, description: Description) -> dict[str, Array]:
    """Its auxiliary and scalar coordinates and its grid mapping."""
    sizes = set(zip(description.names, description.shape, strict=True))
    named = cf.named_in(description.attributes, "coordinates", "grid_mapping")
    found: dict[str, Array] = {}
    for name in named[:_MOST_COMPANIONS]:
        is_other = name not in description.names and name != path.rpartition("/")[2]
        if is_other and (variable := _variable(catalog, path, name)):
            own = variable.description
            if sizes.issuperset(zip(own.names, own.shape, strict=True)):
                found[name] = _as_coordinate(catalog, variable)
    return found


def _bounds(catalog: Catalog, path: str, description: Description) -> dict[str, Array]:
    for name in cf.named_in(description.attributes, *cf.BOUNDS)[:1]:
        if (variable := _variable(catalog, path, name)) and variable.shape:
            own = variable.description
            if (own.names[:-1], own.shape[:-1]) == (description.names, description.shape):
                return {name: _as_meant(variable, own)}
    return {}


def _variable(catalog: Catalog, path: str, name: str) -> NodeArray | None:
    """The one that the variable at `path` means by `name`, from the nearest group that has it."""
    if not is_plain_name(name):
        return None
    for above, group, below in catalog.groups_above(path):
        known = _children(catalog, above, group)
        if name in known or not (known or "/" in below):
            found = catalog.neighbour(join(above, name))
            if isinstance(found, NodeArray):
                return found if found.description.names_are_stated or not found.shape else None
    return None


def _as_coordinate(catalog: Catalog, variable: NodeArray) -> Array:
    bounds = _bounds(catalog, variable.path, variable.description)
    stored = variable.description
    return _as_meant(variable, replace(stored, companions=bounds) if bounds else stored)


def _as_meant(variable: NodeArray, description: Description) -> Array:
    description = cf.with_missing_value(description)
    is_same = description is variable.description
    return values.with_meant_sign(variable if is_same else index.redescribe(variable, description))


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
        if isinstance(variable, NodeArray) and (found := variable.description).names_are_stated:
            if (found.names, found.shape) == ((axis.name,), (axis.size,)):
                role = Role.TIME if _is_time(found.attributes) else axis.role
                coordinate = CoordinateVariable(_as_coordinate(catalog, variable))
                return replace(axis, role=role, coordinate=coordinate)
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
            if isinstance(catalog.node(join(path, name)), NodeArray):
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
    inherited = Variables({}, {}, 0).of(found).arrays
    arrays = dict(sorted({**inherited, **found}.items()))
    modified_ns = max(group.modified_ns, *(array.origin.modified_ns for array in arrays.values()))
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
