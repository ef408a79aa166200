"""The `append/` of an xarray group."""

from dataclasses import dataclass
from typing import Any

from fsmount.paths.base import Source
from fsmount.paths.stored import GroupPath
from fsmount.store.arrays import Role
from fsmount.store.arrays.variables import Variables
from fsmount.store.conventions.labelled.measures import Measure
from fsmount.store.location import Location
from fsmount.store.writing.growing import is_growing
from fsmount.tree.nodes import Inbox

APPEND = "append"


@dataclass(kw_only=True)
class StepsFolder(Inbox):
    source: Source
    key: str
    """The group's."""
    sources: frozenset[Location]
    is_sealed = True

    def explain(self) -> dict[str, Any]:
        return {"kind": "folder that appends the time steps of NetCDF files"}


def time_dimensions(variables: Variables) -> list[str]:
    """Those whose coordinates are dates or, if there are none, are marked as time."""
    found = variables.coordinates
    dated = [name for name, array in found.items() if Measure.of(array.description).calendar]
    return dated or [name for name in found if variables.axes[name].role is Role.TIME]


def may_grow(path: GroupPath) -> bool:
    options, store = path.source.options, path.source.catalog.store
    is_writable = options.can_write and not options.spares_datasets
    return bool(is_writable and path.group and path.group.is_zarr) and not store.why_read_only(
        path.key
    )


def steps_folder(path: GroupPath) -> StepsFolder | None:
    """Half-way through another append the variables do not fit together, and that is cached."""
    if not may_grow(path):
        return None
    catalog = path.source.catalog
    if not (found := path.as_variables()) and not is_growing(catalog, path.key):
        catalog.refresh_within(path.key)
        found = path.as_variables()
    if not (time_dimensions(found.variables) if found else is_growing(catalog, path.key)):
        return None
    sources = found.variables.sources if found else frozenset()
    return StepsFolder(source=path.source, key=path.key, sources=sources)
