"""Which elements of each level of a pyramid lie under which of the next."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fsmount.store.arrays import Array, Axis, Box, NodeArray, StoredArray, cf, everything, shape_of
from fsmount.store.arrays.views import index, reduce
from fsmount.store.errors import NotWritableError, ViewError


@dataclass(frozen=True)
class Level:
    name: str
    array: Array
    """With the axes that the image's metadata gives it."""
    stored: NodeArray


@dataclass(frozen=True)
class _Blocks:
    """Along one axis, coarse position `j` covers `factor` fine ones from `j * factor - shift`."""

    factor: int
    shift: int
    fine_size: int
    coarse_size: int

    def over(self, fine: range) -> range:
        first, last = ((end + self.shift) // self.factor for end in (fine[0], fine[-1]))
        return range(max(first, 0), min(last + 1, self.coarse_size))

    def under(self, coarse: range) -> range:
        start, stop = (end * self.factor - self.shift for end in (coarse.start, coarse.stop))
        return range(max(start, 0), min(stop, self.fine_size))

    def aligned_parts(self, coarse: range) -> list[range]:
        """Downsampling starts with a whole block, so a short first one is done by itself."""
        is_short = self.shift > 0 and coarse.start == 0
        return list(filter(None, [coarse[:1], coarse[1:]] if is_short else [coarse]))


def steps_between(levels: Sequence[Level], stated_method: object) -> list["Step"]:
    """Raises `NotWritableError` unless each level is whole blocks of the one before."""
    method = "mode" if levels[0].array.description.is_label else "mean"
    if stated_method in reduce.BIN_METHODS and method == "mean":
        method = str(stated_method)
    return [_step_between(*pair, method) for pair in itertools.pairwise(levels)]


def _step_between(fine: Level, coarse: Level, method: str) -> "Step":
    if reason := coarse.stored.why_read_only():
        raise NotWritableError(f"level {coarse.name} is read-only, as {reason}")
    assert isinstance(fine.stored, StoredArray)  # no other kind can be written
    assert isinstance(coarse.stored, StoredArray)
    before, after = fine.array.description, coarse.array.description
    if (before.names, before.dtype) != (after.names, after.dtype):
        raise NotWritableError(f"level {coarse.name} has other axes or another type")
    blocks = []
    for fine_axis, coarse_axis in zip(before.axes, after.axes, strict=True):
        if (along := _blocks_of(fine_axis, coarse_axis)) is None:
            raise NotWritableError(
                f"along {fine_axis.name}, level {coarse.name} is not whole blocks "
                f"of level {fine.name}"
            )
        blocks.append((along.factor, along.shift))
    try:
        return Step(fine.stored, coarse.stored, method, blocks)
    except ViewError as error:
        raise NotWritableError(f"level {coarse.name} cannot be computed: {error}") from None


class Step:
    """From one level to the next coarser one."""

    def __init__(
        self, fine: StoredArray, coarse: StoredArray, method: str, blocks: Sequence[Sequence[int]]
    ) -> None:
        """`blocks` has a factor and a shift for each axis."""
        self.fine, self.coarse, self._method = fine, coarse, method
        self.recipe = method, blocks
        """A journal keeps it, for an undo."""
        sides = zip(blocks, fine.shape, coarse.shape, strict=True)
        self._blocks = [_Blocks(factor, shift, *sizes) for (factor, shift), *sizes in sides]
        self._downsample(fine, everything(fine.shape))

    def computed(self, fine: Array, box: Box) -> np.ndarray:
        """A box of the coarse level, given the values of the fine one."""
        below = tuple(b.under(part) for b, part in zip(self._blocks, box, strict=True))
        return self._downsample(fine, below).read(everything(shape_of(box)))

    def touched(self, chunk: Box, is_set: np.ndarray | None) -> Iterator[tuple[Box, np.ndarray]]:
        """Boxes of the coarse level, each with a mask of the blocks that hold a set element."""
        spans = list(chunk)
        if is_set is not None:
            if not is_set.any():
                return
            for axis, part in enumerate(chunk):
                others = tuple(other for other in range(len(chunk)) if other != axis)
                used = np.flatnonzero(is_set.any(axis=others))
                spans[axis] = part[used[0] : used[-1] + 1]
        parts = [b.aligned_parts(b.over(span)) for b, span in zip(self._blocks, spans, strict=True)]
        for box in itertools.product(*parts):
            touched = np.ones(shape_of(box), bool) if is_set is None else is_set
            for axis, blocks in enumerate(self._blocks if is_set is not None else ()):
                below, start = blocks.under(box[axis]), chunk[axis].start
                inside = slice(max(below.start - start, 0), below.stop - start)
                edges = np.array(box[axis]) * blocks.factor - blocks.shift - start - inside.start
                touched = touched[(slice(None),) * axis + (inside,)]
                touched = np.logical_or.reduceat(touched, np.maximum(edges, 0), axis)
            yield box, touched

    def _downsample(self, fine: Array, box: Box) -> Array:
        fine = index.redescribe(fine, cf.with_missing_value(fine.description))
        for axis, part in enumerate(box):
            fine = index.take(fine, axis, part)
        return reduce.downsample(fine, [blocks.factor for blocks in self._blocks], self._method)


def _blocks_of(fine: Axis, coarse: Axis) -> _Blocks | None:
    """Sizes may be rounded either way, so the last block may be short or left out."""
    if not (fine.size and coarse.size and fine.scale and coarse.scale):
        return None
    factor = round(coarse.scale / fine.scale)
    if coarse.scale == fine.scale and coarse.size < fine.size:  # the metadata gives no factor
        factor = round(fine.size / coarse.size)
    if factor < 1:
        return None
    if fine.voxels is not None:
        shift = int(fine.voxels[0] - coarse.voxel_coordinates[0] * factor)
    elif abs((coarse.origin or 0) - (fine.origin or 0)) < abs(fine.scale) * factor:
        shift = 0
    else:
        return None
    left_over = fine.size + shift - coarse.size * factor
    if max(abs(shift), abs(left_over)) >= factor:
        return None
    return _Blocks(factor, shift, fine.size, coarse.size)
