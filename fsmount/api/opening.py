"""`fsmount.open`, and the groups that it can return."""

import os
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from fsmount.api import session
from fsmount.api.addresses import Address
from fsmount.api.arrays.array import Array, array_at
from fsmount.api.errors import DataError, NotFoundError, UsageError
from fsmount.api.per_process import PerProcess
from fsmount.paths.base import ArrayPath, DatasetPath, UnreadablePath
from fsmount.paths.stored import GroupPath
from fsmount.paths.variables import VariablesPath
from fsmount.store.arrays.variables import Variables
from fsmount.store.errors import ViewError

if TYPE_CHECKING:
    from fsmount.api.tables.table import Table


class _NoSuchMemberError(NotFoundError, KeyError):
    __str__ = Exception.__str__


class Group(Mapping[str, "Array | Table | Group"]):
    """A group, a plain folder or a mount file. A key may be a whole path, views included."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._path = address.path()

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy: changing it changes nothing stored."""
        path = session.opened(self._path, str(self._address))
        group = path.group if isinstance(path, GroupPath | VariablesPath) else None
        return deepcopy(dict(group.attributes)) if group else {}

    def to_xarray(self, **options: Any) -> Any:
        """A lazy, decoded `xarray.Dataset`. The options are those of `xarray.open_dataset`."""
        session.import_extra("xarray", "xarray")
        from fsmount.api.arrays.xarrays import dataset_of

        return dataset_of(PerProcess(_variables_at, self._path), str(self._address), options)

    def __getitem__(self, path: str) -> "Array | Table | Group":
        try:
            return open_at(self._address.below(path))
        except NotFoundError as error:
            raise _NoSuchMemberError(str(error)) from None

    def __contains__(self, path: object) -> bool:
        try:
            return isinstance(path, str) and super().__contains__(path)
        except UsageError:  # a file, or a view that does not apply
            return False
        except DataError:
            return True

    def __iter__(self) -> Iterator[str]:
        members = self._address.run(lambda: self._path.get().members())
        return (name for name, plain_object in members.items() if not plain_object)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<fsmount.Group {self._address}>"

    # A mapping's own would read every array.
    __eq__ = object.__eq__
    __hash__ = object.__hash__


def _variables_at(path: DatasetPath) -> Variables:
    found = path.as_variables() if isinstance(path, GroupPath) else path
    if not isinstance(found, VariablesPath):
        raise ViewError(
            "it is no xarray group, whose arrays name their axes and agree on their sizes; "
            "call to_xarray on one of its members"
        )
    return found.variables


def open(source: str | os.PathLike[str], view: str = "", **options: Any) -> "Array | Table | Group":
    """What a mount of `source` would show in the folder `view`. The options are the mount's."""
    return open_at(Address.parse(source, view, options))


def open_at(address: Address) -> "Array | Table | Group":
    handle = address.path()
    path = address.run(handle.get)
    if isinstance(path, ArrayPath):
        return array_at(address, handle)
    if isinstance(path, UnreadablePath):
        raise DataError(path.reason)
    if not path.is_table:
        return Group(address)
    from fsmount.api.tables.table import table_at  # loads pyarrow

    return table_at(address, handle)
