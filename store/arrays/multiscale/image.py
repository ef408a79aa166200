"""A pyramid of stored levels, which acts as its finest one."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fsmount.store.arrays import Array, Cost, Patch, Selection
from fsmount.store.arrays.array import Staging
from fsmount.store.arrays.multiscale.pyramid import Level, Step, steps_between
from fsmount.store.errors import AccessDeniedError, EngineError, MetadataError, NotWritableError
from fsmount.store.group import Group
from fsmount.store.location import join

_MOST_LEVELS = 64


class MultiscaleImage(Array):
    def __init__(
        self,
        path: str,
        group: Group,
        levels: Sequence[str],
        open_level: Callable[[str], Level],
        method: object = None,
    ) -> None:
        """`levels` are paths below `path`, finest first; only that one is opened now.

        `method` is how the metadata says that the others were made.
        """
        if len(levels) > _MOST_LEVELS:
            raise MetadataError(f"{len(levels)} levels are over the limit of {_MOST_LEVELS}")
        self.path = path
        self.group = group
        self.level_paths = tuple(levels)
        self._open = open_level
        self._method = method
        first = open_level(levels[0])
        self._finest = finest = first.array
        self.store = store = first.stored.home
        sources = frozenset(store.location(join(path, level)) for level in levels)
        modified_ns = max(finest.origin.modified_ns, group.modified_ns)
        origin = replace(finest.origin, sources=sources, modified_ns=modified_ns)
        super().__init__(finest.description, origin, finest.key)

    def read(self, selection: Selection) -> np.ndarray:
        return self._finest.read(selection)

    def cost(self, selection: Selection) -> Cost:
        return self._finest.cost(selection)

    def coarser_levels(self) -> tuple[Array, ...]:
        """Unreadable levels are left out."""
        levels = [self._finest]
        for path in self.level_paths[1:]:
            try:
                level = self._open(path).array
            except (MetadataError, AccessDeniedError):
                continue
            if (level.description.names, level.dtype) == (self.description.names, self.dtype):
                sizes = zip(level.shape, levels[-1].shape, strict=True)
                if level.shape != levels[-1].shape and all(0 < a <= b for a, b in sizes):
                    levels.append(level)
        return tuple(levels[1:])

    def why_read_only(self) -> str | None:
        try:
            self._pyramid()
        except EngineError as error:
            return str(error)
        return None

    def write(self, transaction: Staging, selection: Selection, patch: Patch) -> None:
        transaction.keep_true(min(self._finest.origin.sources), self._pyramid)
        self._finest.write(transaction, selection, patch)

    def _pyramid(self) -> list[Step]:
        if reason := self._finest.why_read_only():
            raise NotWritableError(reason)
        try:
            return steps_between([self._open(path) for path in self.level_paths], self._method)
        except (MetadataError, AccessDeniedError, NotWritableError) as error:
            raise NotWritableError(
                f"its coarser levels could not be kept true: {error}; "
                f"write in {self.level_paths[0]}/ to change that level alone"
            ) from None
