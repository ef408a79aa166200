"""An xarray group: variables that share named axes, and the coordinates along those."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fsmount.store.arrays.array import Array
from fsmount.store.arrays.description import Axis
from fsmount.store.arrays.generation import Generation
from fsmount.store.arrays.selection import Indices
from fsmount.store.arrays.views import index, reduce, values
from fsmount.store.location import Location, derive_key


@dataclass(frozen=True)
class Variables:
    arrays: Mapping[str, Array]
    """By name, coordinate variables too. Axes of one name have one size."""
    attributes: Mapping[str, Any]
    modified_ns: int
    notes: tuple[str, ...] = ()

    @property
    def axes(self) -> dict[str, Axis]:
        arrays = self.arrays.values()
        return {axis.name: axis for array in arrays for axis in array.description.axes}

    @property
    def coordinates(self) -> dict[str, Array]:
        """The variables that are named after their only axis."""
        named = self.arrays.items()
        return {name: array for name, array in named if array.description.names == (name,)}

    @property
    def key(self) -> str:
        """Differs whenever a name, a value or an attribute does."""
        parts = [(name, a.key, a.description.axes) for name, a in self.arrays.items()]
        return derive_key(parts, self.attributes)

    @property
    def sources(self) -> frozenset[Location]:
        return frozenset().union(*(array.origin.sources for array in self.arrays.values()))

    @property
    def generations(self) -> frozenset[Generation]:
        return frozenset().union(*(array.origin.generations for array in self.arrays.values()))

    def along(self, name: str, view: Callable[[Array, int], Array]) -> "Variables":
        """With `view`, given the axis's position, applied to every variable that has that axis."""
        arrays = dict(self.arrays)
        for variable, array in self.arrays.items():
            if name in (names := array.description.names):
                arrays[variable] = view(array, names.index(name))
        return replace(self, arrays=arrays)


class CoordinateVariable:
    """Follows its axis through views. Nothing is fetched until `array` is read."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __repr__(self) -> str:
        """Complete, since files derive their identity from their axes."""
        return f"CoordinateVariable({self.array.key})"

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.array.key)

    def select(self, indices: Indices) -> "CoordinateVariable":
        return CoordinateVariable(index.take(self.array, 0, indices))

    def bin(self, factor: int) -> "CoordinateVariable | None":
        """Each block's mean, as in xarray's `coarsen`. Only numbers have one."""
        if self.array.dtype.kind not in "iuf":
            return None
        is_float = self.array.dtype.kind == "f"
        array = self.array if is_float else values.cast(self.array, values.FLOAT64)
        return CoordinateVariable(reduce.downsample(array, [factor], "mean"))
