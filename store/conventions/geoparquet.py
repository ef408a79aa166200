"""Which columns hold shapes, and on which map: GeoParquet's notes and Parquet's own types."""

import json
from collections.abc import Collection, Mapping
from typing import Any

KEY = b"geo"
_LONGITUDE_AND_LATITUDE = "OGC:CRS84"

Settings = dict[str, Any]
"""As GeoArrow has them."""


def shape_columns(metadata: Mapping[bytes, bytes] | None) -> dict[str, Settings]:
    return {
        name: _settings(column.get("crs", _LONGITUDE_AND_LATITUDE), column.get("edges"))
        for name, column in _read(metadata)["columns"].items()
        if column.get("encoding") == "WKB"
    }


def settings_of_type(logical_type: Mapping[str, Any], metadata: Mapping[bytes, bytes]) -> Settings:
    """Of a GEOMETRY or GEOGRAPHY."""
    crs = logical_type.get("crs") or _LONGITUDE_AND_LATITUDE
    is_curved = logical_type["Type"] == "Geography"
    edges = logical_type.get("algorithm", "spherical") if is_curved else None
    scheme, _, rest = str(crs).partition(":")
    if scheme == "srid":
        return _settings(rest, edges) | {"crs_type": "srid"}
    if scheme == "projjson" and rest.encode() in metadata:
        crs = metadata[rest.encode()].decode(errors="replace")
    return _settings(json.loads(crs) if isinstance(crs, str) and crs[0] == "{" else crs, edges)


def has_plain_columns(metadata: Mapping[bytes, bytes] | None) -> bool:
    """Before version 2, shapes are bytes of no logical type, and some readers insist on that."""
    return str(_read(metadata).get("version")).startswith(("0.", "1."))


def for_columns(
    metadata: Mapping[bytes, bytes] | None, names: Collection[str]
) -> dict[bytes, bytes]:
    """Notes that hold for any rows of these columns."""
    document, columns = _read(metadata), {}
    for name, column in document["columns"].items():
        if name in names:
            dropped = ("bbox",) if _has_covering(column, names) else ("bbox", "covering")
            columns[name] = {key: value for key, value in column.items() if key not in dropped}
            if column.get("encoding") == "WKB":
                columns[name]["geometry_types"] = []
    if not columns:
        return {}
    primary = next((n for n in columns if n == document.get("primary_column")), next(iter(columns)))
    return {KEY: json.dumps(document | {"columns": columns, "primary_column": primary}).encode()}


def _read(metadata: Mapping[bytes, bytes] | None) -> dict[str, Any]:
    try:
        document = dict(json.loads((metadata or {})[KEY]))
        return document | {"columns": {n: dict(c) for n, c in document["columns"].items()}}
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        return {"columns": {}}


def _settings(crs: Any, edges: Any) -> Settings:
    settings = {"crs": crs, "edges": None if edges == "planar" else edges}
    return {key: value for key, value in settings.items() if value is not None}


def _has_covering(column: Mapping[str, Any], names: Collection[str]) -> bool:
    match column.get("covering"):
        case {"bbox": {"xmin": [str(name), *_]}}:
            return name in names
    return False
