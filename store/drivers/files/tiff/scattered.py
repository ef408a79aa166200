"""An image whose planes are pages of several files."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fsmount.store.arrays import Array, Cost, Description, Selection, shape_of
from fsmount.store.arrays.array import Origin
from fsmount.store.arrays.stored import NodeArray
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.location import derive_key


class Scattered(NodeArray):
    """A file is parsed when one of its planes is read."""

    def __init__(
        self,
        description: Description,
        inside: Inside,
        path: str,
        files: Sequence[SourceFile],
        model: Array,
        open_plane: Callable[[int], Array],
    ) -> None:
        """The axes of `model`, which is any of the planes, are the last of `description`."""
        self.home, self.path, self._model, self._open_plane = inside, path, model, open_plane
        self._outer = len(description.axes) - len(model.shape)
        origin: Origin = replace(
            model.origin,
            sources=frozenset({inside.location(path)}),
            is_remote=any(file.store.is_remote for file in files),
            modified_ns=max(file.stat.modified_ns for file in files),
        )
        super().__init__(description, origin, derive_key(path, *(f.identity for f in files)))

    def read(self, selection: Selection) -> np.ndarray:
        outer, inner = selection[: self._outer], selection[self._outer :]
        result = self.engine.buffers.empty(shape_of(selection), self.dtype)

        def copy(place: tuple[int, ...]) -> None:
            position = [indices[at] for indices, at in zip(outer, place, strict=True)]
            number = np.ravel_multi_index(position, self.shape[: self._outer]) if outer else 0
            result[place] = self._open_plane(int(number)).read(inner)

        places = [*itertools.product(*(range(len(indices)) for indices in outer))]
        plane_bytes = math.prod(shape_of(inner)) * self.dtype.itemsize
        width = max(1, self.engine.working_memory // (4 * plane_bytes or 1))
        waits = self.origin.is_remote
        self.engine.workers.run_all(copy, places, waits=waits, width=width, is_progress=not waits)
        return result

    def cost(self, selection: Selection) -> Cost:
        each = self._model.cost(selection[self._outer :])
        return replace(each, chunks=each.chunks * math.prod(shape_of(selection[: self._outer])))

    def why_read_only(self) -> str | None:
        return self.home.why_read_only(self.path)
