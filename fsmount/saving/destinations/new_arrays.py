"""A file saved in a group: an image becomes OME-Zarr, and anything else a plain array."""

import contextlib
from dataclasses import replace

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats.georeference import Fit, runs_backwards
from fsmount.formats.saved_file import UNNAMED, SavedArray, SavedFile
from fsmount.saving.destinations import maps, volumes
from fsmount.saving.destinations.base import NotAnArrayError, Staged
from fsmount.saving.destinations.named import NamedOutput, Plan, unless_no_array
from fsmount.store.arrays import Axis, Channel, Description, Role
from fsmount.store.arrays.description import make_axes, role_of
from fsmount.store.arrays.views import index
from fsmount.store.conventions.geo.stating import standing_alone
from fsmount.store.conventions.stated import Measure, Stated
from fsmount.store.conventions.xarray_dimensions import Dimensions, own_dimension
from fsmount.store.errors import MetadataError
from fsmount.store.kv.walking import require_listing
from fsmount.store.location import join
from fsmount.store.writing import designs, outputs
from fsmount.store.writing.designs import Site
from fsmount.store.writing.new_nodes import prepare_parent, version_beside
from fsmount.store.writing.transactions.transaction import Transaction

_OME_ORDER = "TCZYX"


class ArrayOutput(NamedOutput):
    def _stage(
        self, file: SavedFile, transaction: Transaction, as_read: Stated | None, exists: bool
    ) -> Staged:
        catalog = self._catalog
        with unless_no_array():
            for saved in file.series:
                saved.values()
        listing = require_listing(catalog.store, self.key.rpartition("/")[0])
        site = self._site(version_beside(listing), exists)
        dimensions = outputs.dimensions_beside(catalog, self.key)
        if len(file.series) == 1:
            plans = [_plan(site, file.series[0], dimensions)]
        elif dimensions and not dimensions.are_only_voxels:
            raise NotAnArrayError("it holds several images, and a variable is one array")
        else:
            plans = [
                _plan(replace(site, path=join(site.path, str(number)), marks={}), saved, None)
                for number, saved in enumerate(file.series)
            ]
        staged = self._stage_whole(transaction, site, file, plans, as_read)
        prepare_parent(transaction, catalog, self.key, listing)
        return staged


def _plan(site: Site, saved: SavedArray, dimensions: Dimensions | None) -> Plan:
    if (roles := _image_roles(saved)) and (dimensions is None or dimensions.are_only_voxels):
        return _as_image(site, saved, roles)
    matching = {own: at for at, own in enumerate(saved.upright)}
    shape = [saved.shape[own] for own in matching]
    letters = [saved.letters[own] for own in matching]
    is_variable = dimensions and saved.stated.georeference
    others = maps.maps_beside(site.catalog, site.path) if is_variable else []
    if (beside := maps.grid_under(saved, others)) is None and dimensions:
        taken = {axis.name for each in others for axis in each.axes if axis.lattice}
        taken.discard(site.path.rpartition("/")[2])  # so that the clash of names is still seen
        free = {name: axis for name, axis in dimensions.axes.items() if name not in taken}
        dimensions = replace(dimensions, axes=free)
    axes = (
        _as_variable(site, saved, dimensions, others, beside) if dimensions else _plain_axes(saved)
    )
    attributes = volumes.plain_attributes(saved, None if dimensions else axes)
    if saved.stated.georeference:
        axes = axes or make_axes(shape, shape, [each.lower() for each in letters])
        own = maps.located(
            Description(axes, saved.dtype, maps.band_names(saved, axes, letters)), saved, letters
        )
        attributes = maps.attributes_beside(own, beside[0]) if beside else standing_alone(own)
    try:
        design = designs.plain_array(site, shape, saved.dtype, axes, attributes)
    except MetadataError as error:
        raise NotAnArrayError(str(error)) from None
    if design.array.dtype != saved.dtype:  # Zarr's records have no gaps, titles or subarrays
        raise NotAnArrayError(f"Zarr would hold {saved.dtype} values as {design.array.dtype}")
    # With its neighbours' coordinates, by which a map is turned the right way up.
    described = replace(design.array.description, axes=axes or design.array.description.axes)
    if not beside:
        form = saved.form(index.redescribe(design.array, described), matching)
        return Plan(saved, design, matching, form)
    neighbour, fit = beside
    flipped = tuple(described.names.index(neighbour.names[axis]) for axis in fit.flipped)
    return Plan(saved, design, matching, saved.form_with(design.array, range(len(shape)), flipped))


def _image_roles(saved: SavedArray) -> dict[str, int] | None:
    """The file's axis for each role, in OME's order. None if it does not say which is which."""
    letters = {
        own: letter
        for own, letter in enumerate(saved.letters)
        if saved.shape[own] > 1
        or letter in "YX"
        or (letter in "TCZ" and saved.letters.count(letter) == 1)
    }
    # As in ImageJ, the planes of a mere stack are slices.
    renamed = {UNNAMED: "Z" if {*letters.values()} <= {UNNAMED, *"YXS"} else UNNAMED, "S": "C"}
    roles = {renamed.get(letter, letter): own for own, letter in letters.items()}
    is_image = len(roles) == len(letters) and {*"YX"} <= roles.keys() <= {*_OME_ORDER}
    if not is_image or saved.dtype.kind not in "biuf":
        return None
    return {role: roles[role] for role in _OME_ORDER if role in roles}


def _as_image(site: Site, saved: SavedArray, roles: dict[str, int]) -> Plan:
    channels = _channels(saved, roles.get("C"))
    axes = []
    for role, own in roles.items():
        axis = _calibrated(role.lower(), saved.shape[own], saved.stated.calibration.get(role))
        axes.append(replace(axis, channels=channels or None) if role == "C" else axis)
    only = channels[0] if channels and "C" not in roles else None
    described = Description(tuple(axes), saved.dtype, only_channel=only)
    described = volumes.as_stated(described, saved, roles.values())
    design = designs.image(site, maps.located(described, saved, [*roles]))
    matching = {own: at for at, own in enumerate(roles.values())}
    # Its own calibration says nothing of where on a map it lies.
    bare = tuple(replace(axis, scale=None) for axis in design.array.description.axes)
    unplaced = index.redescribe(design.array, replace(design.array.description, axes=bare))
    return Plan(saved, design, matching, saved.form(unplaced, matching))


def _calibrated(name: str, size: int, measure: Measure | None) -> Axis:
    axis, measure = Axis(name, size, role_of(name), 1), measure or Measure()
    return replace(axis, scale=measure.step or 1.0, unit=measure.unit, origin=measure.origin or 0.0)


def _channels(saved: SavedArray, along: int | None) -> tuple[Channel, ...]:
    """OME-Zarr wants a display range for each. Like ImageJ, we fall back on that of its values."""
    channels = saved.stated.channels
    if len(channels) != (1 if along is None else saved.shape[along]):
        return ()
    if all(channel.display_range for channel in channels):
        return channels
    values = saved.values().reshape(saved.shape)
    others = tuple(axis for axis in range(values.ndim) if axis != along)
    ends = [
        np.ravel(extreme.reduce(values, others)).astype(float) for extreme in (np.fmin, np.fmax)
    ]
    ranges = np.transpose(ends) + np.iinfo(np.int16).min * saved.is_shifted
    return tuple(
        channel
        if channel.display_range or not (np.isfinite([low, high]).all() and low < high)
        else replace(channel, display_range=(low, high))
        for channel, (low, high) in zip(channels, ranges.tolist(), strict=True)
    )


def _plain_axes(saved: SavedArray) -> tuple[Axis, ...] | None:
    """None unless the file names every axis, or has a calibration that needs them."""
    letters = [saved.letters[own] for own in saved.upright]
    if not letters or (
        UNNAMED in letters and not any(m.unit for m in saved.stated.calibration.values())
    ):
        return None
    shape = [saved.shape[own] for own in saved.upright]
    names = [None if letter == UNNAMED else letter.lower() for letter in letters]
    if "C" not in letters:
        names = ["c" if name == "s" else name for name in names]
    return tuple(
        _calibrated(axis.name, axis.size, saved.stated.calibration.get(letter))
        for axis, letter in zip(make_axes(shape, shape, names), letters, strict=True)
    )


def _as_variable(
    site: Site,
    saved: SavedArray,
    dimensions: Dimensions,
    others: list[Description],
    beside: tuple[Description, Fit] | None,
) -> tuple[Axis, ...]:
    stem = site.path.rpartition("/")[2]
    letters = [saved.letters[own] for own in saved.upright]
    shape = [saved.shape[own] for own in saved.upright]
    stated = [None if each == UNNAMED else each.lower() for each in letters]
    shared = {}
    if beside:
        neighbour, fit = beside
        pairs = zip("YX", (fit.rows, fit.columns), strict=True)
        shared = {letters.index(role): neighbour.names[at] for role, at in pairs if at is not None}
        # The neighbour may be an earlier output, whose dimensions are not counted as the group's.
        its_own = {axis.name: axis for axis in neighbour.axes if axis.name in shared.values()}
        dimensions = replace(dimensions, axes=its_own | dimensions.axes)
    names = dimensions.match(shape, [shared.get(at, name) for at, name in enumerate(stated)])
    on_map = [at for at, letter in enumerate(letters) if letter in "YX" and names[at]]
    if shared:
        names = [None if name in shared.values() else name for name in names]
        names = [shared.get(at, name) for at, name in enumerate(names)]
    elif saved.stated.grids is not None and not all(
        _agrees(saved.stated, letters[at], dimensions.axes[str(names[at])]) for at in on_map
    ):
        names = [None if at in on_map else name for at, name in enumerate(names)]
    if saved.stated.descriptions and "S" in letters:
        at = letters.index("S")
        names[at] = maps.band_dimension(saved, dimensions.axes, others)
    if stem in dimensions.axes:  # xarray would take it for that dimension's coordinate
        if shape != [dimensions.axes[stem].size]:
            raise NotAnArrayError(f"{stem} is a dimension of the group, and has another shape")
        names = [stem]
    return tuple(
        replace(dimensions.axes[name], unit=None, scale=1.0, origin=0.0)
        if name
        else Axis(own_dimension(stem, at, size), size, Role.SPACE, 1)
        for at, (name, size) in enumerate(zip(names, shape, strict=True))
    )


def _agrees(stated: Stated, letter: str, axis: Axis) -> bool:
    with contextlib.suppress(RefusedSaveError):
        runs_backwards((stated.grids or {}).get(letter), axis)
        return True
    return False
