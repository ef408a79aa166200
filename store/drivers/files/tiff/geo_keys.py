"""The CRS and the transform that GeoTIFF's tags state."""

import importlib
import json
import math
from collections.abc import Mapping
from typing import Any

from fsmount.store.arrays.georeference import Georeference, Transform
from fsmount.store.conventions.geo import crs as systems
from fsmount.store.errors import MetadataError

PIXEL_SCALE, TIE_POINTS, TRANSFORMATION = 33550, 33922, 34264
KEYS, _NUMBERS, TEXTS = 34735, 34736, 34737
MODEL, RASTER_TYPE, GEOGRAPHIC, PROJECTED, CITATION = 1024, 1025, 2048, 3072, 3073
VERTICAL = 4096
PIXEL_IS_AREA, _PIXEL_IS_POINT, USER_DEFINED = 1, 2, 32767
# Under this heading GDAL reads any WKT, which is how it keeps a CRS that the keys cannot spell.
WKT_FOLLOWS = "ESRI PE String = "

_METHODS = {
    1: "tmerc",
    3: "omerc +no_uoff",
    7: "merc",
    8: "lcc",
    9: "lcc",
    10: "laea",
    11: "aea",
    12: "aeqd",
    13: "eqdc",
    14: "stere",
    15: "stere",
    16: "sterea",
    17: "eqc",
    18: "cass",
    19: "gnom",
    20: "mill",
    21: "ortho",
    22: "poly",
    23: "robin",
    24: "sinu",
    25: "vandg",
    26: "nzmg",
    27: "tmerc +axis=wsu",
    28: "cea",
    9815: "omerc",
}
_ONE_PARALLEL_CONE, _POLAR = 9, 15
_PARAMETERS = {
    3078: "lat_1",
    3079: "lat_2",
    3094: "alpha",
    3096: "gamma",
    **dict.fromkeys((3080, 3084, 3088, 3095), "lon_0"),
    **dict.fromkeys((3081, 3085, 3089), "lat_0"),
    **dict.fromkeys((3082, 3086, 3090), "x_0"),
    **dict.fromkeys((3083, 3087, 3091), "y_0"),
    **dict.fromkeys((3092, 3093), "k_0"),
}
_METRE, _DEGREES = 9001, (9102, 9122)

Keys = Mapping[int, Any]


def is_placed(page: Any) -> bool:
    return TRANSFORMATION in page.tags or TIE_POINTS in page.tags


def georeference_of(page: Any) -> Georeference | None:
    """Of a page of tifffile's, with its columns and rows as they are stored."""
    if not is_placed(page):
        return None
    import pyproj

    keys, value = _keys_in(page), page.tags.valueof
    if matrix := value(TRANSFORMATION):
        transform = Transform(*(matrix[at] for at in (0, 1, 3, 4, 5, 7)))
    elif (scale := value(PIXEL_SCALE)) and (tie := value(TIE_POINTS)):
        # GDAL takes a negative height for a writer's slip.
        at_tie = Transform(scale[0], 0, tie[3], 0, -abs(scale[1]), tie[4])
        transform = at_tie.moved(-tie[0], -tie[1])
    else:
        return Georeference(problem="it is placed by control points; gdalwarp rectifies it")
    if keys.get(RASTER_TYPE) == _PIXEL_IS_POINT:
        transform = transform.moved(-0.5, -0.5)
    if not transform.has_area:
        return Georeference(problem="its transform gives a pixel no area")
    try:
        return Georeference(_crs_of(keys), transform=transform)
    except (pyproj.exceptions.CRSError, MetadataError, LookupError, ValueError, TypeError):
        return Georeference(problem="its CRS is not understood; gdal_edit -a_srs gives it another")


def _keys_in(page: Any) -> Keys:
    directory, keys = list(page.tags.valueof(KEYS, ())), dict[int, Any]()
    for at in range(4, len(directory) - 3, 4):
        key, tag, count, start = directory[at : at + 4]
        held = page.tags.valueof(tag, ()) if tag else [start]
        if isinstance(held, str):  # the count is of bytes
            keys[key] = held.encode()[start : start + count].decode(errors="replace").rstrip("|")
        else:
            held = (
                [held] if isinstance(held, float) else held[start : start + count] if tag else held
            )
            keys[key] = held[0] if len(held) == 1 else held
    return keys


def _code(keys: Keys, key: int) -> int | None:
    return code if isinstance(code := keys.get(key), int) and 0 < code < USER_DEFINED else None


def _crs_of(keys: Keys) -> str | None:
    model, citation = keys.get(MODEL), str(keys.get(CITATION, ""))
    code = _code(keys, GEOGRAPHIC if model == 2 else PROJECTED)
    if code and _has_its_own_unit(keys, code):
        heights = _code(keys, VERTICAL)
        if heights and systems.parse(f"EPSG:{heights}").is_vertical:
            return systems.parse(f"EPSG:{code}+{heights}").to_wkt()
        return f"EPSG:{code}"
    if model not in (1, 2):
        wkt = citation.removeprefix(WKT_FOLLOWS)
        return systems.parse(wkt).to_wkt() if wkt != citation else None
    crs = _geodetic(keys) if model == 2 else _projected(keys, code)
    if shift := keys.get(2062):
        from pyproj.crs import BoundCRS, coordinate_operation

        way = coordinate_operation.ToWGS84Transformation(crs.geodetic_crs, *shift)
        crs = BoundCRS(crs, systems.WGS_84, way)
    return crs.to_wkt()


def _has_its_own_unit(keys: Keys, code: int) -> bool:
    """A key for the unit overrides that of a projected CRS's code."""
    crs = systems.parse(f"EPSG:{code}")
    unit = _code(keys, 3076) if crs.is_projected else None
    return unit is None or str(unit) == crs.axis_info[0].unit_code


def _geodetic(keys: Keys) -> Any:
    model: Any = importlib.import_module("pyproj.crs")  # its stubs hide these classes
    geographic, datum = model.GeographicCRS, model.datum

    if keys.get(2054, _DEGREES[0]) not in _DEGREES:
        raise MetadataError("its angles are not degrees")
    if code := _code(keys, GEOGRAPHIC):
        named: Any = systems.parse(f"EPSG:{code}")
    else:
        code = _code(keys, 2050)
        named = code and geographic("unknown", datum.Datum.from_epsg(code))
    # As in GDAL, the figures win over a code that has others.
    if named and named.ellipsoid:
        own = named.ellipsoid.semi_major_metre
        if math.isclose(keys.get(2057, own), own, abs_tol=1e-3):
            return named
    if code := _code(keys, 2056):
        figure = datum.Ellipsoid.from_epsg(code)
    else:
        flattening = keys.get(2059) or None
        minor = None if flattening else keys.get(2058, keys[2057])
        figure = datum.CustomEllipsoid("unknown", keys[2057], flattening, minor)
    meridian = datum.CustomPrimeMeridian(keys[2061], "unknown") if keys.get(2061) else "Greenwich"
    if code := _code(keys, 2051):
        meridian = datum.PrimeMeridian.from_epsg(code)
    return geographic("unknown", datum.CustomDatum("unknown", figure, meridian))


def _projected(keys: Keys, code: int | None) -> Any:
    from pyproj import database
    from pyproj.crs import CoordinateOperation  # type: ignore[attr-defined]

    metres = keys.get(3077)
    if unit := _code(keys, 3076) or (metres is None and _METRE):
        known = database.get_units_map("EPSG", "linear").values()
        metres = {each.code: each.conv_factor for each in known}[str(unit)]
    named = systems.parse(f"EPSG:{code}") if code else None
    method = "tmerc" if named or _code(keys, 3074) else _method(keys, float(metres or 1))
    model = systems.parse(f"+proj={method} +datum=WGS84 +to_meter={metres!r}").to_json_dict()
    model.pop(
        "remarks", None
    )  # the PROJ string, which readers would prefer, with its stand-in datum
    model["base_crs"] = (named.geodetic_crs if named else _geodetic(keys)).to_json_dict()  # type: ignore[union-attr]
    if named:
        model["conversion"] = named.to_json_dict()["conversion"]
    elif conversion := _code(keys, 3074):
        model["conversion"] = CoordinateOperation.from_epsg(conversion).to_json_dict()
    return systems.parse(json.dumps(model))


def _method(keys: Keys, metres: float) -> str:
    """As a PROJ string has it, without the ellipsoid."""
    kind, terms = (
        keys[3075],
        {name: float(keys[key]) for key, name in _PARAMETERS.items() if key in keys},
    )
    method = _METHODS[kind]
    terms |= {name: terms[name] * metres for name in ("x_0", "y_0") if name in terms}
    if method in ("merc", "eqc", "cea") and "lat_1" in terms:
        terms["lat_ts"] = terms.pop("lat_1")
        terms.pop("k_0", None)
    elif method.startswith("omerc"):
        terms["lonc"] = terms.pop("lon_0")
    elif kind == _ONE_PARALLEL_CONE:
        terms["lat_1"] = terms["lat_0"]
    elif kind == _POLAR and abs(terms["lat_0"]) != 90:
        terms |= {"lat_ts": terms["lat_0"], "lat_0": 90 if terms["lat_0"] > 0 else -90}
        terms.pop("k_0", None)
    return " ".join([method, *(f"+{name}={value!r}" for name, value in terms.items())])
