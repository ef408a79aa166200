"""Naming a new array's axes in an xarray group, which one array without names would break."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fsmount.store.arrays import Array, Axis, StoredArray
from fsmount.store.catalog import Catalog
from fsmount.store.conventions.xarray import MOST_VARIABLES, VOXEL_AXES
from fsmount.store.group import Group
from fsmount.store.location import OURS, join

_CHILDREN_SAMPLED = 64
_FEWEST_AXES_OF_A_PARTIAL_MATCH = 2


@dataclass(frozen=True)
class Dimensions:
    axes: dict[str, Axis]
    """By name, with their coordinates."""
    orders: frozenset[tuple[str, ...]]
    """Each variable's."""

    @property
    def are_only_voxels(self) -> bool:
        """Imaging programs name their axes too, and mean no dataset by it."""
        return all(name in VOXEL_AXES and not axis.coordinate for name, axis in self.axes.items())

    def match(self, shape: Sequence[int], stated: Sequence[str | None]) -> list[str | None]:
        """Each axis's dimension, or None where the sizes and the names in `stated` do not say."""
        fitting = [self._fitting(*pair) for pair in zip(shape, stated, strict=True)]
        known = [axis for axis, names in enumerate(fitting) if names]
        chosen: dict[int, str] = {}
        # One size alone among others that match nothing is more likely chance.
        if len(known) >= min(len(shape), _FEWEST_AXES_OF_A_PARTIAL_MATCH):
            ways = {
                names
                for order in self.orders
                for names in itertools.combinations(order, len(known))
                if all(name in fitting[axis] for axis, name in zip(known, names, strict=True))
            }
            if not ways and all(len(fitting[axis]) == 1 for axis in known):
                ways = {tuple(fitting[axis][0] for axis in known)}
            for axis, names in zip(known, zip(*ways, strict=True), strict=False):
                if len(set(names)) == 1:
                    chosen[axis] = names[0]
        if len(set(chosen.values())) < len(chosen):
            chosen = {}
        return [chosen.get(axis) for axis in range(len(shape))]

    def _fitting(self, size: int, stated: str | None) -> list[str]:
        if stated in self.axes and self.axes[stated].size == size:
            return [stated]
        return [name for name, axis in self.axes.items() if axis.size == size]


def own_dimension(variable: str, axis: int, size: int) -> str:
    """With the size in it, no variable that is saved later can disagree about the name."""
    return f"{variable}_axis{axis}_{size}"


def dimensions_in(catalog: Catalog, path: str, ignored: Collection[str]) -> Dimensions | None:
    """Those of the group's arrays. None if no array names its axes."""
    group, listing = catalog.node(path), catalog.list(path)
    if not (isinstance(group, Group) and group.is_zarr and listing):
        return None
    names = sorted(n for n in listing.folders if n not in ignored and not n.startswith(OURS))
    found: list[Array] = []

    def visit(name: str) -> None:
        node = catalog.neighbour(join(path, name))
        if isinstance(node, StoredArray) and node.description.names_are_stated:
            array = catalog.open(join(path, name))
            found.append(array if isinstance(array, Array) else node)

    for batch in (names[:_CHILDREN_SAMPLED], names[_CHILDREN_SAMPLED:MOST_VARIABLES]):
        catalog.engine.workers.run_all(visit, batch, waits=catalog.store.is_remote)
        if not found:
            return None
    axes = [axis for array in found for axis in array.description.axes]
    by_name = {axis.name: axis for axis in axes}
    if any(axis.size != by_name[axis.name].size for axis in axes):
        return None  # xarray cannot open it as it is
    return Dimensions(by_name, frozenset(array.description.names for array in found))
