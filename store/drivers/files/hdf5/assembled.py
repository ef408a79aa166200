"""Arrays that are made of parts of others: virtual datasets, and variables that netCDF pads."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fsmount.store.arrays import Array, Cost, Description, NodeArray, Origin, Selection, shape_of
from fsmount.store.arrays.selection import as_array, as_index, simplify
from fsmount.store.drivers.files.hdf5.facts import Slab
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.location import derive_key

_READ_TOGETHER = 16


class Piece(NamedTuple):
    """Its axes that are longer than 1 pair off in order, as the two ranks may differ."""

    target: tuple[Slab, ...]
    array: Array
    selected: tuple[Slab, ...]

    @property
    def fits(self) -> bool:
        sides = self.target, self.selected
        ours, theirs = ([slab.length for slab in side if slab.length != 1] for side in sides)
        return ours == theirs

    def under(self, selection: Selection) -> tuple[Selection, list[np.ndarray]] | None:
        """What to read of its array, and where that lies in the selection."""
        places, ordinals = [], []
        for wanted, slab in zip(selection, self.target, strict=True):
            block, within = np.divmod(as_array(wanted) - slab.start, slab.stride)
            place = np.flatnonzero((block >= 0) & (block < slab.blocks) & (within < slab.block))
            if not len(place):
                return None
            places.append(place)
            if slab.length != 1:
                ordinals.append(block[place] * slab.block + within[place])

        def positions(slab: Slab) -> Any:
            block, within = np.divmod(ordinals.pop(0) if slab.length != 1 else [0], slab.block)
            return simplify(slab.start + block * slab.stride + within)

        return tuple(map(positions, self.selected)), places


def all_of(shape: Sequence[int]) -> tuple[Slab, ...]:
    return tuple(Slab(0, size, 1, size) for size in shape)


class Composite(NodeArray):
    """An array of a file whose values come from other arrays. `known` are some or all of those."""

    def __init__(
        self, description: Description, inside: Inside, path: str, known: Sequence[Array]
    ) -> None:
        self.home, self.path, file = inside, path, inside.file
        is_remote = file.store.is_remote or any(array.origin.is_remote for array in known)
        modified_ns = max([file.stat.modified_ns, *(array.origin.modified_ns for array in known)])
        origin = Origin(file.engine, frozenset({inside.location(path)}), is_remote, modified_ns)
        key = derive_key(file.identity, path, [array.key for array in known])
        super().__init__(description, origin, key)

    def gathered(self, selection: Selection, parts: range, copy: Callable[[int], None]) -> None:
        """Runs `copy` on as many parts at once as there is room for."""
        each = math.prod(shape_of(selection)) * self.dtype.itemsize // max(len(parts), 1)
        width, waits = max(1, self.engine.working_memory // (2 * each or 1)), self.origin.is_remote
        self.engine.workers.run_all(copy, parts, waits=waits, width=width, is_progress=not waits)


class Assembled(Composite):
    """Where pieces overlap the later one counts. What none covers has the fill value."""

    def __init__(
        self,
        description: Description,
        inside: Inside,
        path: str,
        pieces: Sequence[Piece],
        fill: np.ndarray,
    ) -> None:
        self._pieces = [piece for piece in pieces if all(slab.length for slab in piece.target)]
        super().__init__(description, inside, path, [piece.array for piece in pieces])
        self._fill = fill.astype(self.dtype)
        ends = [[(slab.start, slab.last) for slab in piece.target] for piece in self._pieces]
        self._ends = np.array(ends, np.int64).reshape(len(ends), len(self.shape), 2)

    def read(self, selection: Selection) -> np.ndarray:
        shape, parts = shape_of(selection), [*self._parts(selection)]
        if not parts:
            return np.broadcast_to(self._fill, shape)
        if tuple(map(len, parts[-1][2])) == shape:
            return parts[-1][0].read(parts[-1][1]).astype(self.dtype, copy=False).reshape(shape)
        found: dict[int, np.ndarray] = {}

        def read(number: int) -> None:
            found[number] = parts[number][0].read(parts[number][1])

        result = np.full(shape, self._fill, self.dtype)
        # A few at a time, as pieces that overlap could add up to many times the result.
        for start in range(0, len(parts), _READ_TOGETHER):
            numbers = range(len(parts))[start : start + _READ_TOGETHER]
            self.gathered(selection, numbers, read)
            for number in numbers:
                places = parts[number][2]
                index = as_index([*map(_as_slice, places)], shape)
                result[index] = found.pop(number).reshape([*map(len, places)])
        return result

    def cost(self, selection: Selection) -> Cost:
        sides = zip(selection, self.description.axes, strict=True)
        spanned = (min(len(p), p[-1] // a.chunk - p[0] // a.chunk + 1) for p, a in sides)
        chunk_bytes = math.prod(axis.chunk for axis in self.description.axes) * self.dtype.itemsize
        return Cost(math.prod(map(int, spanned)), chunk_bytes)

    def _parts(self, selection: Selection) -> Iterator[tuple[Array, Selection, list[np.ndarray]]]:
        firsts, lasts = ([part[end] for part in selection] for end in (0, -1))
        is_near = (self._ends[..., 0] <= lasts) & (self._ends[..., 1] >= firsts)
        for number in np.flatnonzero(is_near.all(axis=1)):
            if found := (piece := self._pieces[number]).under(selection):
                yield piece.array, *found


def _as_slice(places: np.ndarray) -> slice | np.ndarray:
    even = simplify(places)
    return slice(even.start, even.stop, even.step) if isinstance(even, range) else even
