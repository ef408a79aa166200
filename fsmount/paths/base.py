"""What a path leads to, and how to go on from there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

from fsmount.config.options import Options
from fsmount.errors import NoSuchPathError
from fsmount.paths.array_views import apply_view
from fsmount.store.arrays import Array
from fsmount.store.catalog import Catalog
from fsmount.store.drivers.blob import Blob
from fsmount.store.errors import ViewError

_LONGEST_NAME = 4096  # no path is longer, and `int` refuses more than 4300 digits


@dataclass(frozen=True)
class Source:
    """One opened store, and the options that apply to it."""

    catalog: Catalog
    options: Options


class DatasetPath:
    """`raw/z_0-10/bin_2` must mean the same in a mount, a mount file and Python, so all use this.

    A name leads to a member, which is stored there, or else to a view. These are cheap snapshots.
    """

    source: Source | None = None
    key: str | None = None
    """Its folder in the source's store. A view has none."""
    modified_ns = 0
    is_table = is_column = False
    """Asking by class would import pyarrow, which a source without tables should be spared."""

    def members(self) -> Mapping[str, Blob | None]:
        """Those to list, in order: plain objects, and None for datasets, which stay unopened."""
        return {}

    def member(self, name: str) -> "DatasetPath | Blob | None":
        """Listed or not."""
        return None

    def lists_dataset(self, name: str) -> bool:
        """Whether `member` surely gives one, without reading anything about that member."""
        return False

    def view(self, name: str) -> "DatasetPath":
        """Raises `NoSuchPathError` or `ViewError`, saying why."""
        raise NoSuchPathError("there is no such dataset")

    def enter(self, name: str) -> "DatasetPath | None":
        found = self.member(name) or self.view(name)
        return found if isinstance(found, DatasetPath) else None


class ArrayPath(DatasetPath):
    source: Source

    def __init__(self, source: Source, array: Array) -> None:
        self.source, self._array, self.modified_ns = source, array, array.origin.modified_ns

    @property
    def array(self) -> Array:
        return self._array

    def view(self, name: str) -> "ArrayPath":
        return ArrayPath(self.source, apply_view(self.array, name))


class UnreadablePath(DatasetPath):
    """A dataset whose metadata we cannot use. It says why, and spares its neighbours."""

    def __init__(self, reason: str, parts: DatasetPath, modified_ns: int) -> None:
        """A broken table's `parts` can still be entered, each as a table of its own."""
        self.reason, self._parts, self.modified_ns = reason, parts, modified_ns

    def member(self, name: str) -> DatasetPath | Blob | None:
        return self._parts.member(name)

    def view(self, name: str) -> DatasetPath:
        raise NoSuchPathError(self.reason)


class _Enterable(Protocol):
    def enter(self, name: str) -> Self | None:
        """None if the name is a file's."""


E = TypeVar("E", bound=_Enterable)


def follow(start: E, steps: Sequence[str]) -> E:
    for step in steps:
        if len(step) > _LONGEST_NAME:
            raise ViewError(f"{step[:40]}...: a name has at most {_LONGEST_NAME} characters")
        try:
            below = start.enter(step)
        except (NoSuchPathError, ViewError) as error:
            raise type(error)(f"{step}: {error}") from None
        if below is None:
            raise ViewError(f"{step} is a file; name the folder that holds it")
        start = below
    return start
