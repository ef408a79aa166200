"""GeoTIFF's tags for a CRS and a transform, as we write them."""

import struct
from typing import Any

from fsmount.formats.tiff.ifd import ASCII, DOUBLE, SHORT, Packed, Tags
from fsmount.store.arrays.georeference import Transform
from fsmount.store.conventions.geo import crs as systems
from fsmount.store.drivers.files.tiff.geo_keys import (
    CITATION,
    GEOGRAPHIC,
    KEYS,
    MODEL,
    PIXEL_IS_AREA,
    PIXEL_SCALE,
    PROJECTED,
    RASTER_TYPE,
    TEXTS,
    TIE_POINTS,
    TRANSFORMATION,
    USER_DEFINED,
    VERTICAL,
    WKT_FOLLOWS,
)
from fsmount.store.errors import MetadataError

_LONGEST_CITATION = 2399
MOST_BYTES = _LONGEST_CITATION + 512
"""That `tags` add to a directory."""


def tags(crs: str, transform: Transform) -> Tags:
    a, b, c, d, e, f = transform
    if transform.is_rotated:
        found = {TRANSFORMATION: _doubles(a, b, 0, c, d, e, 0, f, *[0] * 7, 1)}
    else:
        found = {PIXEL_SCALE: _doubles(a, -e, 0), TIE_POINTS: _doubles(0, 0, 0, c, f, 0)}
    keys, citation = _keys_of(crs)
    entries = {key: (0, 1, value) for key, value in keys.items()}
    entries[RASTER_TYPE] = 0, 1, PIXEL_IS_AREA
    if citation:
        entries[CITATION] = TEXTS, len(citation) + 1, 0
        found[TEXTS] = ASCII, citation + b"|\0"
    directory = [number for key in sorted(entries) for number in (key, *entries[key])]
    return found | {KEYS: (SHORT, [1, 1, int(VERTICAL in keys), len(entries), *directory])}


def _doubles(*numbers: float) -> tuple[int, Any]:
    return DOUBLE, Packed(len(numbers), struct.pack(f"<{len(numbers)}d", *numbers))


def _keys_of(text: str) -> tuple[dict[int, int], bytes]:
    import pyproj

    crs, code = systems.parse(text), systems.epsg_code(text)
    if code and code < USER_DEFINED:
        keys = {MODEL: 2, GEOGRAPHIC: code} if crs.is_geographic else {MODEL: 1, PROJECTED: code}
        heights = crs.sub_crs_list[-1].to_epsg(100) if crs.is_compound else None
        return keys | ({VERTICAL: heights} if heights and heights < USER_DEFINED else {}), b""
    for version in ("WKT1_GDAL", "WKT2_2019"):  # the first is shorter, and has no rotated poles
        try:
            citation = (WKT_FOLLOWS + crs.to_wkt(version)).replace("|", " ").encode()
        except pyproj.exceptions.CRSError:
            continue
        if len(citation) < _LONGEST_CITATION:
            return {MODEL: USER_DEFINED}, citation
    raise MetadataError("its CRS has no EPSG code, and is too long for GeoTIFF; data.nc has it")
