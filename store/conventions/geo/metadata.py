"""Finding an array's CRS, transform and map axes in its attributes and its neighbours'."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fsmount.store.arrays import Array, Axis, Channel, Description, Role
from fsmount.store.arrays.description import Compass
from fsmount.store.arrays.georeference import Georeference, Lattice, Transform
from fsmount.store.arrays.variables import CoordinateVariable
from fsmount.store.conventions import fields
from fsmount.store.conventions.geo.crs import WGS_84, metres_per
from fsmount.store.errors import MetadataError

Attributes = Mapping[str, Any]

_GEOZARR_CRS = ("proj:wkt2", "proj:projjson", "proj:code", "proj:epsg")
_CRS = (*_GEOZARR_CRS, "_CRS", "crs_wkt", "spatial_ref", "crs", "esri_pe_string")
_CRS_OF_LAST_RESORT = ("epsg_code", "proj4", "proj4text", "proj4_params", "proj4string")
_TRANSFORMS = ("spatial:transform", "proj:transform", "transform")
_SHAPES, _BOXES = ("spatial:shape", "proj:shape"), ("spatial:bbox", "proj:bbox")
_DIMENSIONS = ("spatial:dimensions", "proj:spatial_dimensions")
ABOUT_THE_GRID = frozenset(
    {*_TRANSFORMS, *_SHAPES, *_BOXES, *_DIMENSIONS, "GeoTransform", "res"}
    | {"spatial:registration", "spatial:transform_type"}
)
"""The attributes that a view makes untrue."""
ABOUT_THE_CRS = frozenset({*_CRS, "grid_mapping"})

_LOOKS_LIKE_A_CRS = re.compile(
    r"\s*(\w+\[|\+\w+=|(proj|init)=|\{|[A-Za-z_0-9]+:\w+$|urn:|https?://)"
)
_IS_IN_DEGREES = re.compile(
    r'^GEOG(?!.*DERIVINGCONVERSION)|"latitude_longitude"|^EPSG:4326$|\+proj=longlat', re.I | re.S
)
_FIGURES = ("semi_major_axis", "earth_radius", "horizontal_datum_name", "reference_ellipsoid_name")
_CURVILINEAR = (
    "each pixel has a latitude and a longitude of its own, which no transform can give; "
    "data.nc has them, and gdalwarp or cdo remapbil makes a regular grid of it"
)


def describe(description: Description, groups: Iterable[tuple[Attributes, str]]) -> Description:
    """`groups` are those above, nearest first: the attributes, and the array's path from there."""
    if len(description.axes) < 2:
        return description
    own, mapping = description.attributes, grid_mapping_of(description)
    sources = [description.companions[mapping].description.attributes] if mapping else []
    sources.append(own)
    for group, path in groups:
        sources.append(_handed_down(group, path))
        if "multiscales" in group or "ome" in group:
            break
    axes = _map_axes(description, sources)
    try:
        found = _georeference(description, sources, axes)
    except MetadataError as error:
        found = Georeference(problem=str(error))
    if found is None:
        return description
    placed = list(description.axes)
    if axes:
        placed[axes[0]] = _on_lattice(placed[axes[0]], "y", found.crs)
        placed[axes[1]] = _on_lattice(placed[axes[1]], "x", found.crs)
        placed = _with_band_names(placed, own.get("long_name"))
    return replace(description, axes=tuple(placed), georeference=found)


def grid_mapping_of(description: Description) -> str | None:
    """The companion that holds the CRS of the axes. xarray's arithmetic drops the attribute."""
    stated, companions = str(description.attributes.get("grid_mapping", "")), description.companions
    # In CF's long form, each mapping is followed by the coordinates that it is for.
    pairs = re.findall(r"(\S+):((?:\s+[^\s:]+(?=\s|$))*)", stated)
    own = {axis.name for axis in (*description.axes, *description.dropped)}
    named = [name for name, used in pairs if own & {*used.split()}] if pairs else stated.split()
    if not stated:
        scalars = {name: each for name, each in companions.items() if not each.shape}
        named = [name for name, each in scalars.items() if _is_grid_mapping(each)]
    return next((name for name in named if name in companions), None)


def crs_in(attributes: Attributes, unit: object = None) -> str | None:
    """The CRS that one node states. CF's false origin is in the coordinates' `unit`."""
    for name in _CRS:
        if text := _crs_text(name, attributes.get(name)):
            return text
    if "grid_mapping_name" not in attributes:
        return next(
            filter(None, (_crs_text(n, attributes.get(n)) for n in _CRS_OF_LAST_RESORT)), None
        )
    stated = {name: v for name, v in attributes.items() if name not in ABOUT_THE_GRID}
    if stated["grid_mapping_name"] == "latitude_longitude" and stated.keys().isdisjoint(_FIGURES):
        return WGS_84
    for name in ("false_easting", "false_northing"):
        if isinstance(stated.get(name), int | float):
            stated[name] *= metres_per(unit) or 1
    # With one parallel, pyproj would put the origin on it.
    parallel = stated.get("standard_parallel")
    parallel = parallel[0] if isinstance(parallel, list) and len(parallel) == 1 else parallel
    is_cone = stated["grid_mapping_name"] in (
        "lambert_conformal_conic",
        "albers_conical_equal_area",
    )
    if isinstance(parallel, int | float):
        stated["standard_parallel"] = [parallel, parallel] if is_cone else parallel
    return json.dumps(stated, sort_keys=True, default=str)


def _crs_text(name: str, value: Any) -> str | None:
    if name == "_CRS" and isinstance(value, dict):
        value = value.get("url") or value.get("wkt") or value.get("projjson")  # GDAL's order
    if isinstance(value, dict):
        return json.dumps(value) if "type" in value else None
    if type(value) is int and name in ("proj:epsg", "epsg_code", "crs"):
        return f"EPSG:{value}"
    is_meant = isinstance(value, str) and (name != "crs" or _LOOKS_LIKE_A_CRS.match(value))
    return value.strip() if is_meant else None


def _is_grid_mapping(array: Array) -> bool:
    telling = ("crs_wkt", "spatial_ref", "grid_mapping_name", "GeoTransform")
    return not array.description.attributes.keys().isdisjoint(telling)


def _handed_down(group: Attributes, path: str) -> Attributes:
    """A group speaks for its own arrays, and for the levels that its `multiscales` lists."""
    pyramid = group.get("multiscales")
    layout = pyramid.get("layout") if isinstance(pyramid, dict) else None
    levels = [each for each in layout if isinstance(each, dict)] if isinstance(layout, list) else []
    for level in levels:
        if f"{path}/".startswith(f"{level.get('asset', level.get('group'))}/"):
            shared = {k: v for k, v in group.items() if k not in (*_TRANSFORMS, *_SHAPES)}
            return shared | {k: v for k, v in level.items() if ":" in k}
    if "/" in path:
        return {}
    if (pyramid or "ome" in group) and group.keys().isdisjoint(_SHAPES):
        return {k: v for k, v in group.items() if k not in (*_TRANSFORMS, "GeoTransform")}
    return group


def _first(sources: Iterable[Attributes], names: Iterable[str]) -> Any:
    values = (source.get(name) for source in sources for name in names)
    return next((value for value in values if value is not None), None)


def _map_axes(description: Description, sources: list[Attributes]) -> tuple[int, int] | None:
    """The positions of y and x."""
    names, stated = description.names, _first(sources, _DIMENSIONS)
    if isinstance(stated, list) and len(stated) > 1:
        y, x = stated[-2:]
        if y in names and x in names and y != x:
            is_swapped = description.horizontal == (names.index(x), names.index(y))
            return description.horizontal if is_swapped else (names.index(y), names.index(x))
        if description.names_are_stated:
            return None
    if description.horizontal:
        return description.horizontal
    lower = [name.lower() for name in names]
    if "y" in lower and "x" in lower:
        return lower.index("y"), lower.index("x")
    is_own = "grid_mapping" in description.attributes or crs_in(description.attributes)
    last = description.axes[-2:]
    if is_own and not any(axis.coordinate or axis.role is Role.TIME for axis in last):
        return len(names) - 2, len(names) - 1
    return None


def _georeference(
    description: Description, sources: list[Attributes], axes: tuple[int, int] | None
) -> Georeference | None:
    is_curvilinear = any(map(_is_field_of_latitudes, description.companions.values()))
    if axes is None:
        if is_curvilinear:
            return Georeference(problem=_CURVILINEAR)
        own = sources[: 2 if grid_mapping_of(description) else 1]
        crs = next(filter(None, map(crs_in, own)), None)
        return Georeference(crs, problem="none of its axes is marked as x and y") if crs else None
    y, x = (description.axes[at] for at in axes)
    unit = x.coordinate.array.description.attributes.get("units") if x.coordinate else None
    crs = next(filter(None, (crs_in(source, unit) for source in sources)), None)
    in_degrees = (y.compass, x.compass) == (Compass.LATITUDE, Compass.LONGITUDE)
    in_degrees = in_degrees and bool(y.coordinate and x.coordinate)
    if is_curvilinear and not in_degrees and (crs is None or _IS_IN_DEGREES.search(crs)):
        return Georeference(crs, problem=_CURVILINEAR)
    if "gcps" in sources[0]:
        return Georeference(crs, problem="it is placed by control points; gdalwarp rectifies it")
    transform = _transform(sources, y, x, is_map=bool(crs))
    if crs is None and in_degrees:
        return Georeference(WGS_84, True, transform)
    if crs is None and transform is None:
        if (missing := description.attributes.get("grid_mapping")) is None:
            return None
        raise MetadataError(f"its grid mapping, {str(missing)[:80]}, is out of reach or has no CRS")
    is_rotated = transform and transform.is_rotated
    return Georeference(crs, False, transform, _centres(description, y, x) if is_rotated else None)


def _is_field_of_latitudes(array: Array) -> bool:
    stated = array.description.attributes
    is_latitude = stated.get("standard_name") == "latitude" or re.fullmatch(
        r"degrees?_?n(orth)?", str(stated.get("units")).lower()
    )
    return len(array.shape) > 1 and bool(is_latitude)


def _transform(sources: list[Attributes], y: Axis, x: Axis, *, is_map: bool) -> Transform | None:
    """Where coordinates say it all, a transform that cannot be read is no loss."""
    try:
        found = _stated_transform(sources, (y.size, x.size), is_map=is_map)
        if found and not found.has_area:
            raise MetadataError("its transform gives a pixel no area")
    except MetadataError:
        if y.coordinate and x.coordinate and _first(sources, ["spatial:transform_type"]) is None:
            return None
        raise
    return found


def _stated_transform(
    sources: list[Attributes], shape: tuple[int, int], *, is_map: bool
) -> Transform | None:
    if (kind := _first(sources, ["spatial:transform_type"])) not in (None, "affine"):
        raise MetadataError(f"its spatial:transform_type is {str(kind)[:40]}, and not affine")
    is_node = _first(sources, ["spatial:registration"]) == "node"
    stated_shape = _first(sources, _SHAPES)
    fits = not isinstance(stated_shape, list) or tuple(stated_shape[-2:]) == shape
    for source in sources:
        if (terms := source.get("GeoTransform")) is not None:
            with fields.reading("its GeoTransform"):
                terms = terms.replace(",", " ").split() if isinstance(terms, str) else terms
                return Transform.from_gdal(*fields.numbers([*map(float, terms)], "it", 6))
        # Other conventions have a `transform` too, which is no list of numbers.
        names = (
            _TRANSFORMS if is_map and isinstance(source.get("transform"), list) else _TRANSFORMS[:2]
        )
        if (terms := _first([source], names)) is not None and fits:
            terms = fields.numbers(terms, "its transform")
            terms = fields.numbers(
                terms[:6] if terms[6:] == [0, 0, 1] else terms, "its transform", 6
            )
            return Transform(*terms).moved(-0.5 * is_node, -0.5 * is_node)
    if (box := _first(sources, _BOXES)) is not None and min(shape) > is_node:
        west, south, east, north = fields.numbers(box, "its bbox", 4)
        height, width = (size - is_node for size in shape)
        corners = Transform((east - west) / width, 0, west, 0, (south - north) / height, north)
        if west < east and south < north:
            return corners.moved(-0.5 * is_node, -0.5 * is_node)
    if not fits:
        raise MetadataError(f"its transform is for a grid of {str(stated_shape)[:40]} pixels")
    return None


def _centres(description: Description, y: Axis, x: Axis) -> tuple[Any, Any] | None:
    """rioxarray gives a rotated grid `xc` and `yc`, which stay true when xarray crops it."""
    found = [description.companions.get(name) for name in ("xc", "yc")]
    arrays = [each for each in found if each and each.description.names == (y.name, x.name)]
    return (CoordinateVariable(arrays[0]), CoordinateVariable(arrays[1])) if arrays[1:] else None


def _with_band_names(axes: list[Axis], names: Any) -> list[Axis]:
    """rioxarray's list, also where the only other axis is not called `band`."""
    others = [axis for axis in axes if not axis.lattice]
    if len(others) != 1 or not isinstance(names, list) or len(names) != others[0].size:
        return axes
    channels = tuple(Channel(name if name and isinstance(name, str) else None) for name in names)
    return [a if a.lattice or a.channels else replace(a, channels=channels) for a in axes]


def _on_lattice(axis: Axis, letter: Any, crs: str | None) -> Axis:
    is_numeric = axis.coordinate and axis.coordinate.array.dtype.kind in "iuf"
    lattice = Lattice(letter, axis.size, axis.size, axis.coordinate if is_numeric else None, crs)
    return replace(axis, lattice=lattice)
