"""Arrays whose chunks a function makes: from nothing, or from another array's values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import cf
from fsmount.store.arrays.array import Array, Cost, Origin
from fsmount.store.arrays.blocks import Extents, as_slices, chunks_for, extents
from fsmount.store.arrays.casts import as_values, converted
from fsmount.store.arrays.chunked import ChunkIndex, MadeArray
from fsmount.store.arrays.description import Description, make_axes
from fsmount.store.arrays.selection import Box, Selection, shape_of
from fsmount.store.errors import CorruptDataError, InexactValueError, ViewError
from fsmount.store.location import Location, derive_key
from fsmount.store.runtime.engine import Engine

Function = Callable[[Any], Any]


class FunctionError(CorruptDataError):
    """A computed array's function raised, or gave something other than the chunk."""


class _Computed(MadeArray):
    is_costly = True

    def __init__(
        self, function: Function, name: str, description: Description, origin: Origin, key: str
    ) -> None:
        grid = [(axis.size, axis.chunk, axis.chunk_offset) for axis in description.axes]
        origin = replace(origin, is_computed=True)
        super().__init__(description, origin, derive_key(key, grid, description.dtype.descr))
        self._function = function
        self._name = name

    def load_chunk(self, index: ChunkIndex) -> np.ndarray:
        box = self.chunk_box(index)
        return self._call(as_slices(box), box, shape_of(box)).copy()

    def _call(self, argument: Any, chunk: Box, shape: tuple[int, ...]) -> np.ndarray:
        spans = zip(self.description.names, chunk, strict=True)
        where = "/".join(f"{name}_{span.start}-{span.stop}" for name, span in spans)
        blame = f"{self._name}, for the chunk {where},"
        try:
            values = as_values(self._function(argument), self.dtype)
        except (Exception, SystemExit) as error:
            raise FunctionError(f"{blame} raised {type(error).__name__}: {error}") from error
        if values.dtype.hasobject and not self.dtype.hasobject:
            raise FunctionError(f"{blame} gave no array of {self.dtype}")
        if values.shape != shape:
            raise FunctionError(f"{blame} gave the shape {values.shape}, not {shape}")
        try:
            return converted(values, self.dtype)
        except InexactValueError as error:
            raise FunctionError(f"{blame} gave {values.dtype}, and {error}") from None


class _Mapped(_Computed):
    base: Array
    halo: Sequence[int]

    def load_chunk(self, index: ChunkIndex) -> np.ndarray:
        box = self.chunk_box(index)
        around = self._around(box)
        block = np.array(self.base.read(around), order="C")  # the function may change it
        inner: Any = tuple(
            slice(part.start - wider.start, part.stop - wider.start)
            for part, wider in zip(box, around, strict=True)
        )
        return self._call(block, box, block.shape)[*inner, ...].copy()

    def cost(self, selection: Selection) -> Cost:
        return self.base.cost(self._around(selection))

    def _around(self, selection: Selection) -> Box:
        """The halo stops at the array's edges, so the function's own rule for them applies."""
        return tuple(
            range(max(0, part[0] - halo), min(size, part[-1] + 1 + halo))
            for part, halo, size in zip(selection, self.halo, self.shape, strict=True)
        )


def describe(
    shape: Sequence[int], dtype: Any, names: Sequence[str] | None, chunks: Extents | None
) -> Description:
    if names is not None:
        names = list(names)
        is_named = all(name and isinstance(name, str) for name in names)
        if not is_named or len(names) != len(shape) or len(set(names)) != len(shape):
            raise ViewError(f"axes: give {len(shape)} different names")
    description = Description(make_axes(shape, [1] * len(shape), names), _dtype(dtype))
    return _chunked(description, chunks)


def from_nothing(
    engine: Engine, function: Function, name: str, key: str, description: Description
) -> Array:
    """`function` takes a chunk's slices. `key` must change whenever its values might."""
    origin = Origin(engine, frozenset({Location(f"computed://{name}")}), False, 0)
    return _Computed(function, name, description, origin, key)


def blank(engine: Engine, description: Description) -> Array:
    def zeros(box: tuple[slice, ...]) -> np.ndarray:
        return np.zeros([part.stop - part.start for part in box], description.dtype)

    return from_nothing(engine, zeros, "zeros", "zeros", description)


def from_array(
    base: Array,
    function: Function,
    name: str,
    key: str,
    halo: Extents,
    dtype: Any = None,
    chunks: Extents | None = None,
) -> Array:
    """`function` takes a chunk's values with `halo` more on each side, and keeps their shape."""
    dtype = base.dtype if dtype is None else _dtype(dtype)
    description = cf.without(base.description, cf.ABOUT_VALUES, dtype=dtype, storage={})
    description = replace(description, is_label=description.is_label and dtype.kind in "iu")
    if chunks is None:  # a list of indices has chunks of 1, for which no function should be called
        chunks = {axis.name: axis.chunk for axis in description.axes if axis.chunk > 1}
    margins = extents(halo, description.axes, [0] * len(base.shape), "halo", least=0)
    key = derive_key(base.key, key, margins)
    mapped = _Mapped(function, name, _chunked(description, chunks), base.origin, key)
    mapped.base, mapped.halo = base, margins
    return mapped


def _chunked(description: Description, chunks: Extents | None) -> Description:
    sizes = chunks_for(description, chunks)
    axes = tuple(
        axis if axis.chunk == chunk else replace(axis, chunk=chunk, chunk_offset=0)
        for axis, chunk in zip(description.axes, sizes, strict=True)
    )
    return replace(description, axes=axes)


def _dtype(given: Any) -> np.dtype:
    try:
        dtype = np.dtypes.StringDType() if given is str else np.dtype(given)
    except (TypeError, ValueError, SyntaxError):
        raise ViewError(f"dtype {given!r} is no NumPy type") from None
    return dtype if dtype.hasobject else dtype.newbyteorder("<")
