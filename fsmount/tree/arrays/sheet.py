"""Which arrays have a `data.csv`. Only its values give its size, so it is never listed."""

import math

from fsmount.formats.layout import NotOfferedError
from fsmount.names import escape
from fsmount.store.arrays import Array, Role
from fsmount.store.conventions.labelled.coding import QUANTITY_KINDS, TEXT_KINDS

SHEETS = ("data.csv", "data.excel.csv")
MOST_VALUES, MOST_COLUMNS = 1 << 24, 1 << 14
CELL_KINDS = QUANTITY_KINDS + TEXT_KINDS


def check(array: Array) -> None:
    """Raises `NotOfferedError` unless the array has a sheet. Fetches nothing."""
    axes = array.description.axes
    if array.dtype.kind not in CELL_KINDS:
        raise NotOfferedError(f"CSV has no cell for {array.dtype} values")
    if len(axes) not in (1, 2):
        extra = sorted(axes, key=lambda axis: (axis.size > 1, axis.role is Role.TIME))[:-2]
        view = "/".join(f"{escape(axis.name)}_0" for axis in extra)
        raise NotOfferedError(f"CSV holds one or two axes, and this has {len(axes)}", view or None)
    if 0 in array.shape:
        raise NotOfferedError("it has no values")
    if (width := math.prod(array.shape[1:])) > MOST_COLUMNS:
        view = f"{escape(axes[1].name)}_0-{MOST_COLUMNS}"
        raise NotOfferedError(f"{width:,} columns are over the limit of {MOST_COLUMNS:,}", view)
    if (count := math.prod(array.shape)) > MOST_VALUES:
        view = f"{escape(axes[0].name)}_0-{MOST_VALUES // width}"
        raise NotOfferedError(f"{count:,} values are over the limit of {MOST_VALUES:,}", view)
