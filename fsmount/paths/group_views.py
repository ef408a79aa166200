"""The names of a group's views. Each applies to every variable that has its axis."""

from collections.abc import Callable
from dataclasses import replace

from fsmount import names
from fsmount.paths.named_axes import NamedAxes, apply_named
from fsmount.paths.reducing_views import Reduction, parse_bin, parse_projection
from fsmount.store.arrays import Array, Axis, Indices, bands, cf
from fsmount.store.arrays.variables import Variables
from fsmount.store.arrays.views import index, values
from fsmount.store.errors import ViewError


def apply_group_view(variables: Variables, name: str) -> Variables:
    if name == "unpack":
        return variables.viewed(_unpacked)
    return apply_named(variables, _axes(variables), name, OPERATORS, _take)


def _axes(variables: Variables) -> NamedAxes:
    dropped = (axis for array in variables.data.values() for axis in array.description.dropped)
    return NamedAxes(variables.axes.values(), dropped, are_ordered=False)


def _take(variables: Variables, axis: Axis, positions: Indices | int) -> Variables:
    return variables.along(axis.name, lambda array, at: index.take(array, at, positions))


def _unpacked(array: Array) -> Array:
    """A variable with nothing to unpack keeps its type, as large ids and flags need."""
    description = array.description
    is_packed = cf.is_scaled(description) or bands.are_packed_apart(description)
    is_coded = is_packed or cf.missing_values(description) or description.valid_range
    return values.unpack(array) if is_coded and array.dtype.kind in "iuf" else array


def _chosen(variables: Variables, text: str) -> Variables:
    wanted = [names.unescape(item) for item in text.split("+")]
    for name in wanted:
        if name not in variables.arrays:
            listed = ", ".join(map(names.escape, variables.data))
            raise ViewError(f"there is no variable {name!r}; the variables are {listed}")
    return variables.of({name: variables.arrays[name] for name in wanted})


def _reduced(variables: Variables, reduction: Reduction) -> Variables:
    """Text and dates have no mean, so such a variable is left out, as xarray leaves it out."""

    def apply(array: Array) -> Array:
        is_apart = set(array.description.names).isdisjoint(reduction.axes)
        return array if is_apart else reduction.apply(array)

    kept, notes = dict(variables.arrays), list(variables.notes)
    for name, array in (data := variables.data).items():
        try:
            if array.dtype.kind not in "biufc":
                apply(array)
        except ViewError as error:
            del kept[name]
            notes.append(f"{name} is left out of this view: {error}")
    if data and kept.keys().isdisjoint(data):
        raise ViewError(notes[-1])
    return replace(variables, arrays=kept, notes=tuple(notes)).viewed(apply)


OPERATORS: dict[str, Callable[[Variables, str], Variables]] = {
    "at": lambda group, text: _take(group, *_axes(group).at(text)),
    "vars": _chosen,
    "flip": lambda group, text: group.along(_axes(group).named(text).name, index.flip),
    "bin": lambda group, text: _reduced(group, parse_bin(_axes(group), text)),
    "project": lambda group, text: _reduced(group, parse_projection(_axes(group), text)),
}
