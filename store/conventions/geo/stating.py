"""The attributes that keep a new array in its place, as GeoZarr spells them."""

import contextlib
from typing import Any

from fsmount.store.arrays import Description
from fsmount.store.conventions.geo import crs
from fsmount.store.conventions.geo.grid import Grid
from fsmount.store.conventions.geo.metadata import ABOUT_THE_CRS, ABOUT_THE_GRID
from fsmount.store.errors import MetadataError

_CONVENTIONS = {
    "proj:": "f17cb550-5864-4468-aeb7-f3180cfb622f",
    "spatial:": "689b58e2-cf7b-45e0-9fff-9cfc0883d6b4",
}


def standing_alone(description: Description) -> dict[str, Any]:
    """Its attributes, for an array with no coordinates and no grid mapping beside it. May fetch.

    Uneven positions have no transform, and then only the CRS is stated.
    """
    if (stated := description.georeference) is None:
        return dict(description.attributes)
    untrue = ABOUT_THE_CRS | ABOUT_THE_GRID | {"zarr_conventions"}
    kept = {name: value for name, value in description.attributes.items() if name not in untrue}
    own: dict[str, Any] = {}
    with contextlib.suppress(MetadataError):
        if stated.crs:
            code, parsed = crs.epsg_code(stated.crs), crs.parse(stated.crs)
            own |= {"proj:code": f"EPSG:{code}"} if code and not parsed.is_compound else {}
            own["proj:wkt2"] = parsed.to_wkt()
    with contextlib.suppress(MetadataError):
        if len((grid := Grid.of(description)).positions) == 2:
            own["spatial:transform"] = list(grid.on_map())
            own["spatial:dimensions"] = [grid.axes["y"].name, grid.axes["x"].name]
            own["spatial:shape"] = [grid.y.size, grid.x.size]
    used = [name for name in _CONVENTIONS if any(key.startswith(name) for key in own)]
    listed = [{"name": name, "uuid": _CONVENTIONS[name]} for name in used]
    return kept | own | ({"zarr_conventions": listed} if listed else {})
