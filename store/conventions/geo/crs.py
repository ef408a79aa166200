"""Coordinate reference systems. A description holds only their text, as pyproj loads slowly."""

import contextlib
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fsmount.store.arrays.units import microns_per
from fsmount.store.errors import MetadataError
from fsmount.store.runtime.jobs import current_job

if TYPE_CHECKING:
    from pyproj import CRS

WGS_84 = "EPSG:4326"
_FEET = {
    **dict.fromkeys(("ft", "foot", "feet", "international_foot"), 0.3048),
    **dict.fromkeys(("us_survey_foot", "us_survey_feet", "us-ft", "ftus"), 1200 / 3937),
}
_RADIANS = {
    **dict.fromkeys(("rad", "radian", "radians"), 1.0),
    **dict.fromkeys(("urad", "microradian", "microradians"), 1e-6),
}
_MULTIPLE = re.compile(r"(\d+\.?\d*(?:e[-+]?\d+)?) +(\w+)")


@functools.lru_cache(64)
def parse(text: str) -> "CRS":
    current_job().before_waiting()
    import pyproj

    try:
        if text.startswith("{") and "grid_mapping_name" in (parameters := json.loads(text)):
            return pyproj.CRS(pyproj.CRS.from_cf(parameters).to_json())  # its subclasses lack to_2d
        return pyproj.CRS(re.sub(r"^\+init=(\w+:\d+)\s*$", r"\1", text))
    except KeyError as error:
        raise MetadataError(f"its grid mapping lacks {error}") from None
    except (pyproj.exceptions.CRSError, ValueError, TypeError, AttributeError) as error:
        raise MetadataError(f"its CRS is not understood: {str(error)[:200]}") from None


def horizontal(crs: "CRS") -> "CRS":
    """Without heights, and without a recipe for reaching WGS 84."""
    while crs.is_bound or crs.is_compound:
        crs = (crs.is_bound and crs.source_crs) or crs.sub_crs_list[0]
    return crs.to_2d()


@functools.lru_cache(64)
def epsg_code(text: str) -> int | None:
    """Of the horizontal part, and only if it means the same: PROJ also offers near matches."""
    crs = horizontal(whole := parse(text))
    if whole.is_bound and "id" not in crs.to_json_dict():
        return None
    if crs.equals(parse(WGS_84), ignore_axis_order=True):
        return 4326
    code = crs.to_epsg()
    return code if code and _are_equal(crs, parse(f"EPSG:{code}")) else None


def _are_equal(first: "CRS", second: "CRS") -> bool:
    """A transform's x is the easting, whichever axis a CRS puts first."""
    if not (first.is_projected and second.is_projected):
        return first.equals(second, ignore_axis_order=True)
    one, other = (
        (crs.coordinate_operation, {axis.unit_conversion_factor for axis in crs.axis_info})
        for crs in (first, second)
    )
    assert first.geodetic_crs
    return one == other and first.geodetic_crs.equals(second.geodetic_crs, ignore_axis_order=True)


def are_same(
    first: str, second: str, points: tuple[Any, Any] | None = None, slack: float = 1e-3
) -> bool:
    """Whether an x and a y mean one place in both.

    Formats lose the names of a CRS that has no code, so the test is then what becomes of `points`.
    """
    import pyproj

    if first == second or _are_equal(*(horizontal(parse(text)) for text in (first, second))):
        return True
    if epsg_code(first) and epsg_code(second):
        return epsg_code(first) == epsg_code(second)
    x, y = points or ([0.0, 60.0, -30.0], [0.0, 40.0, -50.0])
    crss = [horizontal(parse(text)) for text in (first, second)]
    try:
        moved = pyproj.Transformer.from_crs(crss[0], crss[1], always_xy=True).transform(x, y)
    except pyproj.exceptions.ProjError:
        return False
    with np.errstate(invalid="ignore"):
        apart = np.subtract(moved, (x, y))
        apart[0] = (apart[0] + 180) % 360 - 180 if crss[0].is_geographic else apart[0]
    on_earth = np.isfinite(apart).all(axis=0)
    return bool(on_earth.any() and abs(apart[:, on_earth]).max() <= slack)


def name_of(text: str) -> str:
    code = epsg_code(text)
    return f"EPSG:{code}" if code else parse(text).name


@functools.lru_cache(64)
def as_grid_mapping(text: str) -> Mapping[str, Any]:
    """CF's attributes, and the one that GDAL reads."""
    crs = parse(text)
    conversion = horizontal(crs).coordinate_operation
    units = {each.unit_name for each in conversion.params} if conversion else set()
    # Readers prefer CF's parameters, which have no grads and no angle for a skewed grid.
    is_skewed = conversion and "oblique mercator" in conversion.method_name.lower()
    is_lossy = is_skewed or units - {"degree", "metre", "unity"}
    stated = {"crs_wkt": crs.to_wkt()} if is_lossy else crs.to_cf()
    return stated | {"spatial_ref": stated["crs_wkt"]}


def unit_of(text: str) -> str | None:
    """Of its x and y."""
    with contextlib.suppress(MetadataError, IndexError):
        return horizontal(parse(text)).axis_info[0].unit_name
    return None


def metres_per(unit: object) -> float | None:
    text = str(unit).strip().lower()
    if multiple := _MULTIPLE.fullmatch(text):  # as rioxarray spells feet
        return float(multiple[1]) * (metres_per(multiple[2]) or 0) or None
    return _FEET.get(text.replace(" ", "_")) or (microns_per(text) or 0) / 1e6 or None


def factors_to(text: str, units: Sequence[object]) -> list[float]:
    """By which coordinates in each of `units` become the CRS's. An unknown unit is its own."""
    crs = horizontal(parse(text))
    return [_factor(crs, str(unit).strip().lower()) for unit in units]


def _factor(crs: "CRS", unit: str) -> float:
    own, size = crs.axis_info[0].unit_conversion_factor, metres_per(unit)
    if crs.is_geographic:
        is_wrong, size = size is not None, _RADIANS.get(unit)
    else:
        parameters = crs.coordinate_operation.params if crs.coordinate_operation else []
        height = next(
            (float(p.value) for p in parameters if p.name.lower() == "satellite height"), 0
        )
        size = _RADIANS[unit] * height if unit in _RADIANS else size  # a satellite's scan angles
        is_wrong = size == 0 or unit.startswith("degree")
    if is_wrong:
        raise MetadataError(f"its coordinates are in {unit}, which do not suit its CRS, {crs.name}")
    return 1.0 if size is None or abs(size / own - 1) < 1e-9 else size / own
