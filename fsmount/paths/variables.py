"""Views of an xarray group: ranges and coordinates that apply to every variable."""

from fsmount import names
from fsmount.paths.array_views import parse_selection
from fsmount.paths.base import ArrayPath, DatasetPath, Source
from fsmount.store.arrays.variables import Variables
from fsmount.store.arrays.views import index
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
        axis, positions = parse_selection(self.variables.axes, name)
        viewed = self.variables.along(axis, lambda array, at: index.take(array, at, positions))
        return VariablesPath(self.source, self.group, viewed)
