"""What a TIFF states about an image, in the terms that a Zarr array has for it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tifffile

from fsmount.store.arrays import Axis, Description, Role, bands, cf
from fsmount.store.arrays.georeference import Georeference
from fsmount.store.conventions.stated import Measure
from fsmount.store.drivers.files.arrays import describe
from fsmount.store.drivers.files.tiff import header
from fsmount.store.drivers.files.tiff.levels import Level
from fsmount.store.drivers.files.tiff.survey import Image

FORMAT = "tiff"
_UNNAMED = "IQ"
_LIKE_CHANNELS = "SEH"


def description_of(image: Image, level: Level, chunks: Sequence[int]) -> Description:
    coding, stated = level.coding, image.stated
    dtype = np.dtype("<i2") if image.is_shifted else coding.dtype
    names, factors = _names(image, level), _factors(image, level)
    is_map = bool(stated.georeference) and {*"YX"} <= {*level.letters}
    attributes = _of_values(image, dict(zip(names, level.shape, strict=True)), dtype)
    notes = image.notes
    if is_map and stated.georeference:
        attributes |= _of_place(stated.georeference, factors)
        notes += tuple(filter(None, [stated.georeference.problem]))
    storage = {"kind": image.kind, "photometric": image.photometric, "compression": coding.name}
    plain = describe(FORMAT, level.shape, chunks, dtype, names, attributes, **storage)
    calibration = {} if is_map else stated.calibration
    axes = [
        _calibrated(axis, calibration.get(axis.name.upper()), factors.get(letter, 1))
        for axis, letter in zip(plain.axes, level.letters, strict=True)
    ]
    for at, letter in enumerate(level.letters):
        axes[at] = replace(axes[at], role=Role.CHANNEL) if letter in _LIKE_CHANNELS else axes[at]
    described = replace(
        plain,
        axes=(*axes,),
        notes=notes,
        is_label=is_map and image.photometric == "palette",  # classes, as of land cover
        names_are_stated=False,
    )
    return _with_channels(described, image, level.letters)


def _names(image: Image, level: Level) -> list[str | None]:
    letters, stated = level.letters, image.stated
    long = {letter for letter, size in zip(letters, level.shape, strict=True) if size > 1}
    own = {letter: tifffile.TIFF.AXES_NAMES.get(letter, letter.lower()) for letter in letters}
    own |= {letter: letter.lower() for letter in "TCZYX"}
    has_bands = stated.georeference or stated.descriptions or len(stated.packing) > 1
    if "C" not in letters:
        own["S"] = bands.AXIS if has_bands else "c"
    names: list[str | None] = [None if letter in _UNNAMED else own[letter] for letter in letters]
    # As in ImageJ, the planes of a mere stack are slices. Otherwise a name would be a guess.
    unnamed = [at for at, name in enumerate(names) if name is None]
    for at in unnamed:
        is_stack = len(unnamed) == 1 and long <= {*_UNNAMED, *"YXS"} and "Z" not in letters
        names[at] = "z" if is_stack else None if {*letters} <= {*_UNNAMED, *"YX"} else f"d{at}"
    return names


def _factors(image: Image, level: Level) -> dict[str, float]:
    """How many of the finest level's positions lie under one of this level's.

    GDAL stretches an overview over the whole extent. Others round the size of a whole factor.
    """
    factors = {}
    for letter, full, size in zip(level.letters, image.levels[0].shape, level.shape, strict=True):
        whole = round(full / size)
        is_whole = size in (full // whole, -(-full // whole)) and not image.stated.georeference
        factors[letter] = whole if is_whole else full / size
    return factors


def _calibrated(axis: Axis, measure: Measure | None, factor: float) -> Axis:
    measure = measure or Measure()
    step = measure.step or 1.0
    origin = (measure.origin or 0.0) + step * (factor - 1) / 2
    return replace(axis, scale=step * factor, unit=measure.unit, origin=origin)


def _of_place(place: Georeference, factors: dict[str, float]) -> dict[str, Any]:
    """As GeoZarr spells it."""
    stated: dict[str, Any] = {}
    if place.crs:
        stated["proj:code" if place.crs.startswith("EPSG:") else "proj:wkt2"] = place.crs
    if place.transform:
        stated["spatial:transform"] = [*place.transform.moved(0, 0, factors["X"], factors["Y"])]
        stated["spatial:dimensions"] = ["y", "x"]
    return stated


def _of_values(image: Image, sizes: dict[str | None, int], dtype: np.dtype) -> dict[str, Any]:
    """As rioxarray spells it."""
    stated, attributes = image.stated, dict[str, Any]()
    if (missing := cf.missing_value(stated.nodata, dtype)) is not None:
        number = missing.item()
        spelled = "NaN" if number != number else "-Infinity" if number < 0 else "Infinity"
        attributes["_FillValue"] = number if math.isfinite(number) else spelled
    if len(set(stated.packing)) == 1:
        attributes["scale_factor"], attributes["add_offset"] = stated.packing[0]
    elif stated.packing and len(stated.packing) == sizes.get(bands.AXIS):
        attributes["scales"], attributes["offsets"] = map(list, zip(*stated.packing, strict=True))
    if len(names := stated.descriptions) == sizes.get(bands.AXIS, 1):
        attributes["long_name"] = [*names] if len(names) > 1 else names[0]
    return attributes | ({"units": stated.unit} if stated.unit else {})


def _with_channels(description: Description, image: Image, letters: str) -> Description:
    axes, stated = [*description.axes], image.stated.channels
    along = letters.find("C") if "C" in letters else letters.find("S")
    if along < 0:
        return replace(description, only_channel=stated[0] if len(stated) == 1 else None)
    if len(stated) == axes[along].size:
        axes[along] = replace(axes[along], channels=stated)
    elif stated and "C" in letters:
        note = f"it describes {len(stated)} channels and has {axes[along].size}, so none is named"
        description = replace(description, notes=(*description.notes, note))
    at = letters.find("S")
    if image.has_colours and at >= 0 and axes[at].size >= 3 and not axes[at].channels:
        colours = header.colour_channels(description.dtype, axes[at].size)
        axes[at] = replace(axes[at], channels=colours)
    return replace(description, axes=(*axes,))
