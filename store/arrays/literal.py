"""Values that are in memory already."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fsmount.store.arrays.array import Array, Cost, Origin
from fsmount.store.arrays.description import Axis, Description, role_of
from fsmount.store.arrays.selection import Selection, as_index
from fsmount.store.runtime.engine import Engine


class LiteralArray(Array):
    def __init__(
        self,
        engine: Engine,
        values: np.ndarray,
        names: Sequence[str],
        attributes: Mapping[str, Any],
        key: str,
    ) -> None:
        sizes = zip(names, values.shape, strict=True)
        axes = tuple(Axis(name, size, role_of(name), max(size, 1)) for name, size in sizes)
        origin = Origin(engine, frozenset(), False, 0)
        super().__init__(Description(axes, values.dtype, attributes), origin, key)
        self._values = values

    def read(self, selection: Selection) -> np.ndarray:
        parts = [slice(p.start, p.stop, p.step) if isinstance(p, range) else p for p in selection]
        return self._values[as_index(parts, self.shape)]

    def cost(self, selection: Selection) -> Cost:
        return Cost(chunks=0, chunk_bytes=0)
