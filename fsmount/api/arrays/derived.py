"""Arrays made from other arrays, or by a function."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fsmount.api import session
from fsmount.api.arrays.array import Array, sizes
from fsmount.api.arrays.creating import ChunkSizes, extents_of
from fsmount.api.errors import UsageError, public_errors
from fsmount.api.per_process import PerProcess
from fsmount.config.options import Options
from fsmount.store.arrays import Description
from fsmount.store.arrays import array as engine
from fsmount.store.arrays.views import computed as views
from fsmount.store.conventions.labelled import joining


def stack(
    arrays: Iterable[Array], axis: str, position: int = 0, *, by_position: bool = False
) -> Array:
    """Along a new axis called `axis`. Coordinates must agree, unless `by_position` drops them."""
    return _combine("stack", joining.stack, arrays, axis, position, by_position)


def concat(arrays: Iterable[Array], axis: int | str = 0, *, by_position: bool = False) -> Array:
    """End to end, along an axis that they have. Its coordinates are joined too."""
    return _combine("concat", joining.concat, arrays, axis, by_position)


def overlay(
    arrays: Iterable[Array],
    offsets: Iterable[Sequence[int]] | None = None,
    fill_value: Any = None,
    *,
    by_position: bool = False,
) -> Array:
    """Each array at its offset, hiding those before it. Gaps hold `fill_value`, else the missing
    value, else zero.
    """
    corners = None if offsets is None else [sizes(corner, "offsets") for corner in offsets]
    return _combine("overlay", joining.overlay, arrays, corners, fill_value, by_position)


def computed(
    function: Callable[[tuple[slice, ...]], ArrayLike],
    shape: int | Sequence[int],
    dtype: DTypeLike,
    *,
    axes: Sequence[str] | None = None,
    chunks: ChunkSizes | None = None,
    **options: Any,
) -> Array:
    """`function` is given the slices of one chunk at a time, and returns its values."""
    name = _name_of(function)
    with public_errors(name):
        given = session.parse_keywords(options)
        extents = extents_of(chunks, "chunks")
        description = views.describe(sizes(shape, "shape"), dtype, axes, extents)
    handle = PerProcess(_from_nothing, given, function, name, uuid.uuid4().hex, description)
    session.opened(handle, name)
    return Array(handle, name)


def map_chunks(
    function: Callable[[np.ndarray], ArrayLike],
    array: Array,
    *,
    halo: ChunkSizes = 0,
    dtype: DTypeLike | None = None,
    chunks: ChunkSizes | None = None,
) -> Array:
    """`function` is given one chunk of `array` at a time, with `halo` more on each side where
    there is more. It returns values of the same shape, from which the halo is cut.
    """
    _require_arrays([array])
    name, margins = _name_of(function), extents_of(halo, "halo")
    settings = uuid.uuid4().hex, margins, dtype, extents_of(chunks, "chunks")
    return array._then(views.from_array, function, name, *settings)


def _combine(
    name: str, make: Callable[..., engine.Array], arrays: Iterable[Array], *settings: Any
) -> Array:
    parts = [part._located() for part in _require_arrays(arrays)]
    handle = PerProcess(_combined, make, settings, *(part._handle for part in parts))
    session.opened(handle, name)
    name = f"{name} of {parts[0]._name}" + f" and {len(parts) - 1} more" * (len(parts) > 1)
    return Array(handle, name, is_writable=all(part._is_writable for part in parts))


def _combined(
    make: Callable[..., engine.Array], settings: Sequence[Any], *arrays: engine.Array
) -> engine.Array:
    return make(arrays, *settings)


def _from_nothing(
    given: dict[str, Any], function: views.Function, name: str, key: str, description: Description
) -> engine.Array:
    own = session.engine_for(Options(**given))
    return views.from_nothing(own, function, name, key, description)


def _require_arrays(arrays: Iterable[Array]) -> list[Array]:
    parts = list(arrays)
    for part in parts:
        if not isinstance(part, Array):
            raise UsageError(f"expected an fsmount.Array, not {type(part).__name__}")
    return parts


def _name_of(function: object) -> str:
    if not callable(function):
        raise UsageError(f"expected a function, not {type(function).__name__}")
    inner = getattr(function, "func", function)  # of a `functools.partial`
    return f"{getattr(inner, '__name__', type(inner).__name__)}()"
