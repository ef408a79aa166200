"""Paths to try on an array or an xarray group. Each is checked, with no request to the store."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

from fsmount.formats.layout import NotOfferedError
from fsmount.formats.netcdf.file import dataset_layout
from fsmount.formats.registry import FORMATS
from fsmount.formats.zarr import arrays as zarr
from fsmount.names import escape
from fsmount.paths import relabel
from fsmount.paths.array_views import apply_view
from fsmount.paths.group_views import apply_group_view
from fsmount.store.arrays import Array, Axis
from fsmount.store.arrays.variables import Variables
from fsmount.store.conventions.space_axes import space_axes
from fsmount.store.errors import EngineError
from fsmount.tree.arrays import sheet
from fsmount.tree.arrays.suggestions import has_dates, is_plain_word, spell_axis, suggestions_for

Example = tuple[str, str]
"""A path below the dataset's folder, and what it is good for."""

_CROP_EDGE = 256


def for_array(array: Array) -> Iterator[Example]:
    yield "views/", "links to views that suit it, for a file dialog"
    if array.description.is_label:
        yield from _for_labels(array)
    elif array.description.horizontal:
        yield from _existing(array, _for_a_map(array))
    else:
        yield from _existing(array, _for_an_image(array))


def _for_an_image(array: Array) -> Iterator[Example]:
    yield "data.npy", "all of it, for NumPy"
    yield "data.tif", "all of it, for ImageJ"
    if len(array.shape) == 1:
        yield "data.csv", "its values beside their coordinates"
    yield "data.h5", "all of it, for h5py, ilastik and MATLAB"
    yield "data.zarr/", "all of it, for napari and other readers of Zarr"
    described = array.description
    if space := space_axes(described.axes) or [*described.axes[:1]]:
        first, word, crop = space[0], spell_axis(described, space[0]), _crop(array, space)
        yield f"{word}_{first.size // 2}/data.npy", f"one position of {word}"
        yield f"{crop}/bin_2/data.npy", "a crop, at half the resolution"
        if len(space) > 2:
            # Wide integers may be ids, which must not be rounded.
            cast = "exact" if array.dtype.kind in "iu" and array.dtype.itemsize > 2 else "as"
            yield (
                f"{crop}/project_{word}_max/{cast}_float32.tif",
                "its maximum projection, as float32",
            )
    for each in [each for each in suggestions_for(array) if each.is_channel][:1]:
        yield f"{each.view}/data.tif", "one channel"


def _for_a_map(array: Array) -> Iterator[Example]:
    described = array.description
    across = [described.axes[at] for at in described.horizontal or ()]
    others = [axis for axis in described.axes if axis not in across]
    layer = "".join(f"{spell_axis(described, axis)}_0/" for axis in others)
    point = "/".join(f"{spell_axis(described, axis)}_{axis.size // 2}" for axis in across)
    yield "data.nc", "all of it, for xarray"
    yield "data.geo.tif", "all of it, for GDAL and QGIS"
    yield f"{layer}{_crop(array, across)}/data.geo.tif", "a crop of one layer, on the map"
    yield f"{point}/data.csv", "the values at one point, with their coordinates"


def _for_labels(array: Array) -> Iterator[Example]:
    yield from _existing(array, [("data.npy", "the ids as they are stored, for NumPy")])
    crop = _crop(array, space_axes(array.description.axes))
    with contextlib.suppress(EngineError, NotOfferedError):
        # The view itself would read every voxel, so its stand-in is checked.
        numbered = relabel.stand_in(_viewed(array, crop.split("/")))
        yield f"{crop}/{relabel.RELABEL}/ids.csv", "each id in a crop, with its size and its box"
        _check(numbered, "tif")
        yield f"{crop}/{relabel.RELABEL}/data.tif", "those ids as 0..N, which ImageJ can paint"


def for_variables(variables: Variables) -> Iterator[Example]:
    def holds(*views: str) -> bool:
        try:
            dataset_layout(functools.reduce(apply_group_view, views, variables), at_any_cost=False)
        except (EngineError, NotOfferedError):
            return False
        return True

    if holds():
        yield "dataset.nc", "every variable, for xarray, CDO and ncview"
    by_rank = sorted(variables.data.items(), key=lambda item: -len(item[1].shape))
    for name, array in by_rank[:1]:
        if len(chosen := f"vars_{escape(name)}") > 255 or not holds(chosen):
            return
        yield f"{chosen}/dataset.nc", "one variable, with its coordinates"
        yield f"{chosen}/dataset.zarr/", "the same, for xarray.open_zarr"
        time = next(filter(has_dates, array.description.axes), None)
        # A calendar bin would read the coordinate, and fits wherever the unpacked values do.
        has_numbers = array.dtype.kind in "iuf" and 0 not in array.shape
        if time and is_plain_word(time.name) and has_numbers and holds(chosen, "unpack"):
            yield f"{chosen}/unpack/bin_{time.name}_month/dataset.nc", "its monthly means"


def _crop(array: Array, space: list[Axis]) -> str:
    """Small enough to read at once, however large the array."""
    steps = []
    for axis in (each for each in space if each is space[0] or each.size > _CROP_EDGE):
        length = min(-(-axis.size // 2), _CROP_EDGE)
        start = (axis.size - length) // 2
        steps.append(f"{spell_axis(array.description, axis)}_{start}-{start + length}")
    return "/".join(steps)


def _existing(array: Array, candidates: Iterable[Example]) -> Iterator[Example]:
    for path, purpose in candidates:
        *steps, name = path.removesuffix("/").split("/")
        stem, _, suffix = name.partition(".")
        try:
            _check(_viewed(array, steps + [stem] * (stem != "data")), suffix)
        except (EngineError, NotOfferedError):
            continue
        yield path, purpose


def _viewed(array: Array, steps: list[str]) -> Array:
    return functools.reduce(apply_view, steps, array)


def _check(array: Array, suffix: str) -> None:
    """As a listing does, since making the file may look in the store for its overlay."""
    if suffix == "zarr":
        zarr.check(array)
    elif suffix == "csv":
        sheet.check(array)
    elif (format := FORMATS[suffix]).layout:
        (format.check or format.layout)(array)
