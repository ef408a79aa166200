"""The files in a group's folder: the store's plain files, and those that we make."""

import concurrent.futures
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from fsmount.errors import NoSuchPathError
from fsmount.formats.layout import NotOfferedError
from fsmount.formats.netcdf.file import dataset_layout
from fsmount.formats.zarr.datasets import store_of
from fsmount.paths.base import Source
from fsmount.paths.shelf import MADE_AS_A_FOLDER
from fsmount.paths.stored import GroupPath
from fsmount.paths.variables import VariablesPath
from fsmount.store.arrays.description import without_marks
from fsmount.store.arrays.variables import Variables
from fsmount.store.catalog import Catalog
from fsmount.store.errors import EngineError
from fsmount.store.group import Group
from fsmount.store.location import derive_key
from fsmount.store.runtime.jobs import Job, current_job
from fsmount.tree.nodes import Contents, File, FixedFile, Folder, Node, json_file
from fsmount.tree.steps import APPEND, may_grow, steps_folder, time_dimensions
from fsmount.tree.zarr_stores import GROUP_STORE, ZarrFolder

log = logging.getLogger(__name__)

NETCDF = "dataset.nc"
NETCDF_WITH_RECORDS = "dataset.records.nc"
"""Unlisted. Its time is the record dimension, whatever opening it then costs."""
_OF_VARIABLES = NETCDF, NETCDF_WITH_RECORDS, GROUP_STORE
_SHARE_OF_TIMEOUT, _MOST_QUIET_SECONDS = 0.2, 2.0

_overdue: dict[tuple[Catalog, str], Job] = {}
"""By group, searches for variables that one listing has given up on, so that no other waits."""


@dataclass(eq=False, kw_only=True)
class DatasetFile(FixedFile):
    source: Source
    variables: Variables
    key: str | None
    """The group's, unless this is the file of a view."""


class GroupContents(Contents):
    def __init__(self, path: GroupPath) -> None:
        self._path = path

    def entries(self) -> Iterable[tuple[str, Node]]:
        """Whoever makes a folder expects to find only their own files in it."""
        files, group = self._files(), self._path.group
        is_made_as_a_folder = group and group.attributes == MADE_AS_A_FOLDER
        return () if is_made_as_a_folder and NETCDF not in files else files.items()

    def find(self, name: str) -> Node | None:
        if name in _OF_VARIABLES and (variables := self._path.as_variables()):
            return VariablesContents(variables, self._path.key).find(name)
        if name == APPEND:
            return steps_folder(self._path)
        return self._files().get(name) if name == "info.json" else None

    def explain(self) -> dict[str, Any]:
        kind = f"{self._path.group.format} group" if self._path.group else "folder"
        notes = list(self._path.group.notes) if self._path.group else []
        return {"kind": kind, "source": self._path.describe()} | ({"notes": notes} if notes else {})

    def _files(self) -> dict[str, Node]:
        if (group := self._path.group) is None:
            return {}
        found = self._of_variables_if_quick() if group.has_zarr_conventions else None
        return dict(found or [("info.json", json_file(_facts(group), group.modified_ns))])

    def _of_variables_if_quick(self) -> list[tuple[str, Node]] | None:
        """A listing is not held up, or failed, by a member whose metadata does not come."""

        def look() -> list[tuple[str, Node]] | None:
            try:
                if (found := self._path.as_variables()) is None:
                    return None
                entries = list(VariablesContents(found, self._path.key).entries())
                takes_steps = may_grow(self._path) and time_dimensions(found.variables)
                return [*entries, (APPEND, Folder())] if takes_steps else entries
            except EngineError as error:
                log.warning("%s is not listed: %s", self._path.describe(NETCDF), error)
                return None

        if not current_job().may_wait:
            return look()
        catalog = self._path.source.catalog
        engine, place = catalog.engine, (catalog, self._path.key)
        patience = min(engine.timeout * _SHARE_OF_TIMEOUT, _MOST_QUIET_SECONDS)
        if (earlier := _overdue.get(place)) and earlier.quiet_seconds() >= patience:
            return None
        found = engine.workers.spawn("finding variables", look, looking := Job(engine.timeout))

        def is_over(seconds: float) -> bool:
            current_job().note_progress()
            is_quiet = looking.quiet_seconds() >= patience
            return is_quiet or bool(concurrent.futures.wait([found], seconds).done)

        current_job().wait_on(is_over, lambda: [looking])
        if found.done():
            return found.result()
        _overdue[place] = looking
        found.add_done_callback(lambda _: _overdue.pop(place, None))
        return None


class VariablesContents(Contents):
    def __init__(self, path: VariablesPath, key: str | None = None) -> None:
        """`key` is the group's, if `path` is all of it."""
        self._group, self._variables = path.group, path.variables
        self._source, self._key = path.source, key

    def entries(self) -> Iterator[tuple[str, Node]]:
        variables, files = self._variables, {}
        facts = _facts(self._group) | {
            "dimensions": {name: axis.size for name, axis in variables.axes.items()},
            "coordinates": list(variables.coordinates),
            "variables": [name for name in variables.arrays if name not in variables.coordinates],
            "notes": [*self._group.notes, *variables.notes],
            "unlisted": {GROUP_STORE: "a Zarr v2 store: these variables, consolidated"},
        }
        try:
            files[NETCDF] = self._netcdf_file(NETCDF)
        except NotOfferedError as refusal:
            facts["not_offered"] = {NETCDF: {"reason": str(refusal), "view": refusal.view}}
        yield "info.json", json_file(facts, variables.modified_ns)
        yield from files.items()

    def find(self, name: str) -> Node | None:
        if name not in _OF_VARIABLES:
            return super().find(name) if name == "info.json" else None
        try:
            if name == GROUP_STORE:
                return ZarrFolder(store_of(self._variables))
            return self._netcdf_file(name)
        except NotOfferedError as refusal:
            raise NoSuchPathError(str(refusal)) from None

    def explain(self) -> dict[str, Any]:
        sizes = [f"{name} {axis.size}" for name, axis in self._variables.axes.items()]
        return {"kind": "xarray group", "axes": sizes, "variables": list(self._variables.arrays)}

    def _netcdf_file(self, name: str) -> File:
        variables, facts = self._variables, {"kind": "netCDF file of an xarray group"}
        layout = dataset_layout(variables, at_any_cost=name == NETCDF_WITH_RECORDS)
        return DatasetFile(
            *(layout, derive_key(variables.key, layout.headers), variables.modified_ns, facts),
            *(variables.sources, variables.generations),
            source=self._source,
            variables=variables,
            key=self._key,
        )


def _facts(group: Group) -> dict[str, Any]:
    attributes = without_marks(group.attributes)
    return {"format": group.format, "attributes": attributes, "notes": group.notes}
