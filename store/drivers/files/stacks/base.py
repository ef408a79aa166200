"""What stacks of planes and of NetCDF files share."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from fsmount.store.arrays import Array, Cost, Description, NodeArray, Origin, Selection
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.source_file import Reach, SourceFile
from fsmount.store.drivers.files.stacks.series import STACK, Series
from fsmount.store.kv.values import ANY_AGE
from fsmount.store.location import derive_key, join
from fsmount.store.runtime.evidence import gather

T = TypeVar("T")


class Stack(Inside):
    """Of the versions that one listing gave, so what is learnt of them never grows stale."""

    def __init__(self, reach: Reach, folder: str, series: Series) -> None:
        self.series, self._reach, self._folder = series, reach, folder
        self.names = [*series.files]
        url = reach.catalog.store.describe(join(folder, STACK))
        super().__init__(self.file_named(self.names[0]), url)
        self.engine = self.file.engine
        self.identity = derive_key(self.location(), series.identity)

    def file_named(self, name: str) -> SourceFile:
        key, stat = join(self._folder, name), self.series.files[name]
        return SourceFile(self._reach.catalog, key, stat, self._reach)

    def learnt(self, what: str, learn: Callable[[], T], size: Callable[[T], int]) -> T:
        key, cache = (self.identity, what), self.engine.cache
        return gather(
            None, lambda: cache.get(key, lambda: gather(None, learn), not_before=ANY_AGE, size=size)
        )

    @property
    def modified_ns(self) -> int:
        return max(stat.modified_ns for stat in self.series.files.values())


class StackedArray(NodeArray):
    """Puts an array that was made of the files at a path of the stack."""

    def __init__(self, values: Array, description: Description, stack: Stack, path: str) -> None:
        self.home, self.path, self._values = stack, path, values
        sources = frozenset({stack.location(path)})
        origin = Origin(stack.engine, sources, stack.is_remote, stack.modified_ns)
        super().__init__(description, origin, derive_key(stack.identity, path))

    def read(self, selection: Selection) -> np.ndarray:
        return self._values.read(selection)

    def cost(self, selection: Selection) -> Cost:
        return self._values.cost(selection)
