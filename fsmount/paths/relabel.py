"""The view `relabel`: an array's ids as 0..N. It alone has to read the values to be described."""

from dataclasses import replace
from string import ascii_letters

import numpy as np

from fsmount.store.arrays import Array, cf
from fsmount.store.arrays.numbering import Numbering
from fsmount.store.arrays.views.values import ValueView, exact, require_numbers
from fsmount.store.errors import ViewError
from fsmount.store.reading import census

RELABEL = "relabel"
BEHIND_THE_LINK = "relabel_ids"
"""The same view. A mount shows `relabel` as a link to it, which no walk of the tree follows."""
NAMES = (RELABEL, BEHIND_THE_LINK)


def check(array: Array) -> None:
    """Raises whatever can be said against the view without reading."""
    require_numbers(array, "iu")
    if not array.shape:
        raise ViewError("it needs at least one axis")
    if array.origin.numbering:
        raise ViewError("these are labels already; put the other views before the first relabel")
    if crop := crop_for(array):
        raise ViewError(
            f"it has to read every voxel, and takes at most {census.MOST_VOXELS:,} of them, from "
            f"{census.MOST_CHUNKS:,} chunks or {census.MOST_FETCHED_BYTES >> 30} GiB; "
            f"try {'/'.join(crop)}/{RELABEL}"
        )


def crop_for(array: Array) -> list[str]:
    """The views that make it small enough."""
    return [_first(array, name, size) for name, size in census.crop_to_count(array).items()]


def _first(array: Array, axis: str, count: int) -> str:
    """By position, unless its name is a lone letter: a longer one could be an operator's."""
    names = array.description.names
    is_plain = axis in {*ascii_letters}
    is_shadowed = any(other.startswith(f"{axis}_") for other in names)
    return f"{axis if is_plain and not is_shadowed else f'd{names.index(axis)}'}_0-{count}"


def stand_in(array: Array) -> Array:
    """Fetches nothing, and fits the same formats. Not for reading."""
    check(array)
    return exact(array, np.dtype("<u2"))


def census_of(array: Array, max_age: float) -> census.Census:
    check(array)
    try:
        return census.census_of(array, max_age)
    except census.TooManyIdsError as error:
        longest = max(array.description.axes, key=lambda axis: axis.size)
        crop = _first(array, longest.name, -(-longest.size // 8))
        raise ViewError(f"{error}; try a crop, such as {crop}/{RELABEL}") from None


def relabel(array: Array, max_age: float = 0) -> Array:
    """It keeps the numbering that it is made with, for reading and for writing."""
    numbering = Numbering(census_of(array, max_age).ids)
    described = cf.without(array.description, cf.ABOUT_VALUES, dtype=numbering.dtype, is_label=True)
    name = RELABEL, numbering.key
    view = ValueView(array, described, name, numbering.labels_of, numbering.ids_of)
    view.origin = replace(view.origin, numbering=numbering)
    return view
