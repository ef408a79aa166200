"""An image whose planes lie in several files."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fsmount.store.arrays import Array, Cost, Description, NodeArray, Selection, shape_of
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.location import derive_key


class Scattered(NodeArray):
    """A file is parsed when one of its planes is read."""

    def __init__(
        self,
        description: Description,
        inside: Inside,
        path: str,
        version: tuple[str, int],
        model: Array,
        open_plane: Callable[[int], Array],
    ) -> None:
        """The axes of `model`, which is any of the planes, are the last of `description`.

        `version` is a key that stands for all of the files, and the latest of their times.
        """
        self.home, self.path, self._model, self._open_plane = inside, path, model, open_plane
        self._outer = len(description.axes) - len(model.shape)
        sources = frozenset({inside.location(path)})
        origin = replace(model.origin, sources=sources, modified_ns=version[1])
        super().__init__(description, origin, derive_key(version[0], path))

    def read(self, selection: Selection) -> np.ndarray:
        outer, inner = selection[: self._outer], selection[self._outer :]
        sizes = self.shape[: self._outer]
        numbers = [
            int(np.ravel_multi_index(at, sizes)) if at else 0 for at in itertools.product(*outer)
        ]
        if len(numbers) == 1:
            return self._open_plane(numbers[0]).read(inner)[(None,) * self._outer]
        result = self.engine.buffers.empty((len(numbers), *shape_of(inner)), self.dtype)

        def copy(at: int) -> None:
            result[at] = self._open_plane(numbers[at]).read(inner)

        plane_bytes = math.prod(shape_of(inner)) * self.dtype.itemsize
        width = max(1, self.engine.working_memory // (4 * plane_bytes or 1))
        waits, places = self.origin.is_remote or self.home.waits, range(len(numbers))
        self.engine.workers.run_all(copy, places, waits=waits, width=width, is_progress=not waits)
        return result.reshape(shape_of(selection))

    def cost(self, selection: Selection) -> Cost:
        each = self._model.cost(selection[self._outer :])
        return replace(each, chunks=each.chunks * math.prod(shape_of(selection[: self._outer])))
