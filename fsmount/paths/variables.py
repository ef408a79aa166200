"""An xarray group, or a view of one."""

from fsmount import names
from fsmount.paths.base import ArrayPath, DatasetPath, Source
from fsmount.paths.group_views import apply_group_view
from fsmount.store.arrays.variables import Variables
from fsmount.store.group import Group


class VariablesPath(DatasetPath):
    source: Source

    def __init__(self, source: Source, group: Group, variables: Variables) -> None:
        self.source, self.group, self.variables = source, group, variables
        self.modified_ns = variables.modified_ns

    def members(self) -> dict[str, None]:
        return dict.fromkeys(self.variables.arrays)

    def member(self, name: str) -> ArrayPath | None:
        arrays = self.variables.arrays
        array = arrays.get(name) or arrays.get(names.unescape(name))
        return ArrayPath(self.source, array) if array else None

    def view(self, name: str) -> "VariablesPath":
        return VariablesPath(self.source, self.group, apply_group_view(self.variables, name))
