"""The interface that stored arrays and views share."""

import abc
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from fsmount.store.arrays.description import Axis, Description
from fsmount.store.arrays.generation import Generation
from fsmount.store.arrays.numbering import Numbering
from fsmount.store.arrays.selection import Selection
from fsmount.store.errors import NotWritableError
from fsmount.store.location import Location
from fsmount.store.runtime.engine import Engine


@dataclass(frozen=True)
class Origin:
    """What a view inherits from the stored data beneath it."""

    engine: Engine
    sources: frozenset[Location]
    """The stored datasets. Cached values expire by these."""
    is_remote: bool
    modified_ns: int
    is_computed: bool = False
    """Somebody's function makes the values, at a cost that we cannot know."""
    nesting: int = field(default=0, kw_only=True)
    """How many views, one above another, hold pieces of their bases during a read."""
    generations: frozenset[Generation] = frozenset()
    """Of the stored arrays, whose chunks other programs can change beneath us."""
    numbering: Numbering | None = field(default=None, kw_only=True)
    """Of the `relabel` that the values have come through."""


@dataclass(frozen=True)
class Cost:
    """What reading an array, or one cell of its chunk grid, takes from the store, at most."""

    chunks: int
    chunk_bytes: int
    """Decoded size of one of those chunks."""


@dataclass(frozen=True)
class Patch:
    """New values for a selection.

    Conversions wait until the commit, a chunk at a time, so `values` can be a mapped file far
    larger than memory.
    """

    values: np.ndarray
    mask: np.ndarray | None = None
    """Which of the values count. None: all."""
    conversions: tuple[Callable[[np.ndarray], np.ndarray], ...] = ()

    def rearranged(self, rearrange: Callable[[np.ndarray], np.ndarray]) -> "Patch":
        mask = None if self.mask is None else rearrange(self.mask)
        return replace(self, values=rearrange(self.values), mask=mask)

    def then(self, conversion: Callable[[np.ndarray], np.ndarray]) -> "Patch":
        return replace(self, conversions=(*self.conversions, conversion))

    def convert(self, part: np.ndarray) -> np.ndarray:
        for conversion in self.conversions:
            part = conversion(part)
        return part


class Staging(Protocol):
    """All that an array knows of the transaction that it is written in."""

    def stage(self, stored: Any, selection: Selection, patch: Patch) -> None: ...

    def keep_true(self, finest: Location, make_pyramid: Callable[[], Any]) -> None: ...


class Array(abc.ABC):
    """Files, views and Python all need values, without caring where they are stored or computed.

    An array is immutable and cheap to make: nothing is fetched until `read`.
    """

    def __init__(self, description: Description, origin: Origin, key: str) -> None:
        self.description = description
        self.origin = origin
        self.key = key
        """Equal keys mean equal values, so equal views share their caches."""
        self.engine = origin.engine
        self.shape = description.shape
        self.dtype = description.dtype

    @abc.abstractmethod
    def read(self, selection: Selection) -> np.ndarray:
        """The selected values. The result may be shared or broadcast: never write to it."""

    @abc.abstractmethod
    def cost(self, selection: Selection) -> Cost:
        """What `read` would fetch with nothing cached. Quick for any size of range."""

    def fetch_around(self, selection: Selection, within: Selection) -> None:
        """`selection` is read now, and all of `within` soon. Fetch whatever saves requests."""

    @functools.cached_property
    def working_axes(self) -> tuple[Axis, ...]:
        """With a grid whose cells can be held whole, as a view's may be many times its base's.

        Each piece of a cell may decode its chunk again, so none is smaller than that chunk.
        """
        axes = list(self.description.axes)
        nbytes = math.prod(min(axis.chunk, axis.size) for axis in axes) * self.dtype.itemsize
        if nbytes <= (most := self.engine.largest_slab):
            return self.description.axes
        most = max(most, self.cost(tuple(range(1) for _ in axes)).chunk_bytes)
        for number, axis in enumerate(axes):
            if nbytes > most:
                side = min(axis.chunk, axis.size)
                chunk = max(1, side * most // nbytes)
                axes[number] = replace(axis, chunk=chunk, chunk_offset=axis.chunk_offset % chunk)
                nbytes = nbytes // side * chunk
        return tuple(axes)

    def coarser_levels(self) -> "tuple[Array, ...]":
        """Stored, smaller copies with the same axes and dtype, largest first. May read metadata."""
        return ()

    def why_read_only(self) -> str | None:
        """None if writes can be carried back to stored elements."""
        return "its values are computed"

    def write(self, transaction: Staging, selection: Selection, patch: Patch) -> None:
        """Stage `patch`, whose values (once converted) have this array's dtype."""
        self.require_writable()

    def require_writable(self) -> None:
        if reason := self.why_read_only():
            raise NotWritableError(f"this array cannot be written: {reason}")

    def not_before(self) -> float:
        return self.engine.not_before(self.origin.sources)


def is_uniform(values: np.ndarray) -> bool:
    """Whether `values` is one element broadcast, as a stretch of unwritten chunks is."""
    return values.size > 1 and not any(values.strides)


def in_c_order(values: np.ndarray) -> np.ndarray:
    return values if is_uniform(values) else np.require(values, requirements="C")


def first_element(values: np.ndarray) -> np.ndarray:
    """A copy, with no axes. Not through `flat`, which crashes on strings of varying length."""
    corner: Any = (*[0] * values.ndim, ...)
    return values[corner].copy()
