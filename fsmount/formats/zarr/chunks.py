"""An array cut into the chunks of a Zarr store. They are uncompressed, so their size is known."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fsmount.store.arrays import Array, Description, Role
from fsmount.store.location import derive_key
from fsmount.store.runtime.cache import Keep

# Each chunk costs its reader a lookup and an open, and is held whole while it is read.
LEAST_BYTES, MOST_BYTES = 256 << 10, 8 << 20


def chunk_shape(description: Description, *, is_image: bool = False) -> tuple[int, ...]:
    """The source's chunks, doubled or halved until their size is sensible.

    A viewer shows one time and one channel of an image, so those are never joined.
    """
    axes, itemsize = description.axes, description.dtype.itemsize
    shape = [max(1, min(axis.chunk, axis.size)) for axis in axes]
    while math.prod(shape) * itemsize > MOST_BYTES and max(shape, default=1) > 1:
        longest = shape.index(max(shape))
        shape[longest] = -(-shape[longest] // 2)

    def reluctance(at: int) -> tuple[bool, bool, int, int]:
        """What the source stores apart, such as planes, is mostly read apart."""
        is_apart = axes[at].chunk == 1 and at < len(axes) - 2
        return axes[at].role is not Role.SPACE, is_apart, shape[at], -at

    joinable = [at for at, axis in enumerate(axes) if axis.role is Role.SPACE or not is_image]
    while math.prod(shape) * itemsize < LEAST_BYTES:
        if not (short := [at for at in joinable if shape[at] < axes[at].size]):
            break
        at = min(short, key=reluctance)
        shape[at] = min(2 * shape[at], axes[at].size)
    return tuple(shape)


class Chunks:
    def __init__(self, array: Array, *, is_image: bool = False) -> None:
        self.array = array
        self.shape = chunk_shape(array.description, is_image=is_image)
        self.counts = [-(-size // side) for size, side in zip(array.shape, self.shape, strict=True)]
        self.nbytes = math.prod(self.shape) * array.dtype.itemsize
        self.key = derive_key("zarr chunks", array.key, array.shape, array.dtype.str, self.shape)

    @functools.cached_property
    def _keep(self) -> Keep:
        """A chunk that is reduced from many others is worth more than they are."""
        cost = self.array.cost(tuple(map(range, self.shape)))
        is_dear = cost.chunks * cost.chunk_bytes > 16 * max(self.nbytes, cost.chunk_bytes)
        return Keep.OR_SPILL if is_dear else Keep.IN_MEMORY

    def get(self, index: tuple[int, ...], *, wait: bool) -> np.ndarray | None:
        """Its bytes. They are cached, since the kernel asks for a file a piece at a time."""
        cache, name, not_before = (
            self.array.engine.cache,
            (self.key, index),
            self.array.not_before(),
        )
        found: np.ndarray | None = cache.get_nowait(name, not_before=not_before)
        if found is not None or not wait:
            return found
        # Readers of Zarr ask for dozens at once, and each is held twice while it is made.
        allowance = self.array.engine.for_views("zarr chunks", 0, self.array.origin.is_remote)
        with allowance.reserve(2 * self.nbytes):
            render = functools.partial(self._render, index)
            return cache.get(name, render, not_before=not_before, keep=self._keep)

    def _render(self, index: Sequence[int]) -> np.ndarray:
        sides = zip(index, self.shape, self.array.shape, strict=True)
        box = tuple(range(at * side, min((at + 1) * side, size)) for at, side, size in sides)
        values = self.array.read(box)
        whole = np.zeros(self.shape, self.array.dtype)  # Zarr has edge chunks at full size
        whole[tuple(slice(len(part)) for part in box)] = values
        return whole.reshape(-1).view(np.uint8)


@dataclass(frozen=True)
class Chunk:
    """The content of one chunk's file."""

    chunks: Chunks
    index: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.chunks.nbytes

    def read(self, start: int, stop: int, *, wait: bool) -> memoryview | None:
        whole = self.chunks.get(self.index, wait=wait)
        return None if whole is None else whole[start:stop].data
