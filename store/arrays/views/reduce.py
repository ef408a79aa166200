"""Downsampling, projection and grouping, and what each makes of a description."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Array, Description, bands, cf
from fsmount.store.arrays.description import Blocks, Coordinate
from fsmount.store.arrays.selection import simplify
from fsmount.store.arrays.views import cells, index, longitudes, reduced, values
from fsmount.store.errors import ViewError

BIN_METHODS = ("mean", "min", "max", "median", "mode", "stride")
PROJECTION_METHODS = ("max", "min", "mean", "sum")


def usual_method(description: Description) -> str:
    """A mean of class codes would be a class that is not in the block."""
    return "mode" if cf.holds_codes(description) else "mean"


def downsample(array: Array, factors: Sequence[int], method: str | None = None) -> Array:
    """Blocks start at the array's index 0."""
    method = method or usual_method(array.description)
    if min(factors, default=1) < 1:
        raise ViewError("factors must be 1 or more")
    if max(factors, default=1) == 1:
        return array
    if method == "stride":
        for axis, factor in enumerate(factors):
            array = index.take(array, axis, range(0, array.shape[axis], factor))
        return array
    array = _as_input(array, [at for at, factor in enumerate(factors) if factor > 1], method)
    return reduced.merged(array, factors, method, _describe(array.description, factors, method))


def group(
    array: Array,
    axis: int,
    edges: np.ndarray,
    method: str | None = None,
    coordinate: Coordinate | None = None,
) -> Array:
    """Merges the positions between each two `edges`, which rise from 0 to the axis's size.

    The method is one for bins, or `sum`. Without a `coordinate`, each run gets its mean one.
    """
    method = method or usual_method(array.description)
    if method == "stride":
        return index.take(array, axis, simplify(edges[:-1]))
    array = _as_input(array, [axis], method)
    blocks: list[Blocks] = [edges if other == axis else 1 for other in range(len(array.shape))]
    dtype = _projected_dtype(array.dtype, method) if method == "sum" else array.dtype
    description = _describe(array.description, blocks, method, dtype)
    if coordinate:
        description = _with_axis(description, axis, coordinate=coordinate)
    return reduced.merged(array, blocks, method, description)


def project(array: Array, axis: int, method: str) -> Array:
    """A coordinate of the axis stays as a scalar, whose bounds say what was merged."""
    array = _as_input(array, [axis], method)
    old = array.description.axes[axis]
    factors = [size if other == axis else 1 for other, size in enumerate(array.shape)]
    dtype = _projected_dtype(array.dtype, method)
    description = _describe(array.description, factors, method, dtype, axis)
    if dtype != array.dtype and (ends := array.description.value_bounds):
        terms = old.size if method == "sum" else 1
        description = replace(description, bounds=(ends[0] * terms, ends[1] * terms))
    changes = {"chunk": 1, "chunk_offset": 0, "channels": None, "origin": None, "lattice": None}
    coordinate = old.coordinate and old.coordinate.as_one_cell()
    description = _with_axis(description, axis, coordinate=coordinate, **changes)
    view = reduced.ReducedView(array, factors, method, description)
    return index.take(reduced.memoized(view), axis, 0)


def _as_input(array: Array, merged: Sequence[int], method: str) -> Array:
    """Packed numbers are reduced as they are only where the result unpacks rightly."""
    if 0 in array.shape:
        raise ViewError("the array is empty")
    description = array.description
    listed, is_of_bands = (
        bands.listed(description),
        bands.AXIS in [description.names[at] for at in merged],
    )
    has_offset = description.attributes.get("add_offset") or "offsets" in listed
    scales = np.ravel(listed.get("scales", description.attributes.get("scale_factor", 1)))
    is_reversed = scales.dtype.kind in "if" and (scales < 0).any()
    if array.dtype.kind in "iuf" and (
        (method == "sum" and has_offset)
        or (method in ("min", "max") and is_reversed)
        or (is_of_bands and bands.are_packed_apart(description))
    ):
        array = values.unpack(array)
    if is_of_bands and listed:
        array = index.redescribe(array, cf.without(array.description, listed))
    if method == "sum" and array.dtype.kind in "iu":
        return _with_missing_beyond_sums(array)
    return values.with_one_missing_value(array)


def _with_missing_beyond_sums(array: Array) -> Array:
    """200 + 55 must not pass for missing because 255 does."""
    single = values.with_one_missing_value(array)
    missing, wide = single.description.missing_value, _projected_dtype(array.dtype, "sum")
    if missing is None or (wide.kind == "u" and missing == 0):
        return single
    limits = np.iinfo(wide)
    beyond = wide.type(limits.max if wide.kind == "u" else limits.min)
    description = cf.without(single.description, cf.MISSING, dtype=wide, missing_value=beyond)
    return values.ValueView(
        single,
        description,
        ("missing beyond sums", repr(missing)),
        lambda found: np.where(found == missing, beyond, found.astype(wide)),
    )


def _with_axis(description: Description, at: int, **changes: Any) -> Description:
    axes = list(description.axes)
    axes[at] = replace(axes[at], **changes)
    return replace(description, axes=tuple(axes))


def _describe(
    base: Description,
    blocks: Sequence[Blocks],
    method: str,
    dtype: np.dtype | None = None,
    projected: int | None = None,
) -> Description:
    makes_new_values = method in ("mean", "sum")
    untrue = ["actual_range"]
    if makes_new_values:
        untrue += cf.FLAGS
    if method == "sum":
        untrue += cf.RANGES
    by_name = {
        axis.name: each
        for at, (axis, each) in enumerate(zip(base.axes, blocks, strict=True))
        if at == projected or isinstance(each, np.ndarray) or each > 1
    }
    companions = {
        name: cells.merged(each, by_name, is_longitude=longitudes.is_longitude(name, each))
        for name, each in base.companions.items()
    }
    dtype = base.dtype if dtype is None else dtype
    description = cf.without(
        base,
        untrue,
        axes=reduced.merged_axes(base.axes, blocks),
        dtype=dtype,
        missing_value=cf.missing_value(base.missing_value, dtype),
        is_label=base.is_label and not makes_new_values,
        companions={name: each for name, each in companions.items() if each},
    )
    # Only where CF is spoken: a microscope's image has no use for it.
    if "cell_methods" in base.attributes or any(a.coordinate or a.compass for a in base.axes):
        return cf.with_cell_method(description, by_name, method)
    return description


def _projected_dtype(dtype: np.dtype, method: str) -> np.dtype:
    if method in ("min", "max") or (method == "mean" and dtype == np.float32):
        return dtype
    if dtype.kind == "c":
        return np.dtype(np.complex128)
    if method == "sum" and dtype.kind in "biu":
        return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)
    return np.dtype(np.float64)
