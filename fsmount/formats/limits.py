"""Checks that formats share. Each refusal names a view that removes its cause."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from fsmount.formats.layout import Layout, NotOfferedError
from fsmount.names import escape
from fsmount.store.arrays import Array, Axis
from fsmount.store.arrays.casts import NUMBER_KINDS, holds

INT32_MAX = 2**31 - 1
_LARGEST_FILE = 2**63 - 1


def file_dtype(array: Array, held: Iterable[str], format_name: str) -> np.dtype:
    """The array's own dtype if it is among `held`, else the first that has all of its values."""
    dtype, choices = array.dtype, _dtypes(*held)
    if dtype in choices:
        return dtype
    reason = f"{format_name} cannot hold {dtype} values exactly"
    if dtype.kind not in NUMBER_KINDS:
        raise NotOfferedError(reason)
    for choice in choices:
        if holds(choice, dtype):
            return choice
    if dtype.kind in "iu":  # they may be ids, whatever the metadata says, and a cast merges those
        raise NotOfferedError(reason, "relabel")
    kind = "c" if dtype.kind == "c" and any(choice.kind == "c" for choice in choices) else "f"
    nearest = max((choice for choice in choices if choice.kind == kind), key=lambda c: c.itemsize)
    raise NotOfferedError(reason, f"as_{nearest.name}")


@functools.cache
def _dtypes(*names: str) -> list[np.dtype]:
    return [np.dtype(name) for name in names]


def require_elements(array: Array) -> None:
    if 0 in array.shape:
        raise NotOfferedError("the array is empty")


def require_rank(array: Array, most: int, format_name: str) -> None:
    if (excess := len(array.shape) - most) > 0:
        shortest = sorted(array.description.axes, key=lambda axis: axis.size)[:excess]
        raise NotOfferedError(f"{format_name} has at most {most} axes", first_positions(shortest))


def require_lengths(axes: Sequence[Axis], most: int, format_name: str) -> None:
    if any(axis.size > most for axis in axes):
        reason = f"an axis of {format_name} has at most {most} positions"
        raise NotOfferedError(reason, crops(axes, most))


def require_file_size(layout: Layout, array: Array) -> None:
    if layout.size > _LARGEST_FILE:
        longest = max(array.description.axes, key=lambda axis: axis.size)
        length = max(1, longest.size * _LARGEST_FILE // (2 * layout.size))
        raise NotOfferedError("a file must be smaller than 8 EiB", crops([longest], length))


def first_positions(axes: Iterable[Axis]) -> str:
    """The view that drops these axes."""
    return "/".join(f"{escape(axis.name)}_0" for axis in axes)


def crops(axes: Iterable[Axis], length: int) -> str:
    """The view that cuts these axes down to `length`."""
    return "/".join(f"{escape(axis.name)}_0-{length}" for axis in axes if axis.size > length)
