"""The `info.json` of a map, whose transform is known only once its coordinates have been read."""

from collections.abc import Mapping
from typing import Any

from fsmount.formats.layout import Generated
from fsmount.store.arrays import Array
from fsmount.store.conventions.geo import crs
from fsmount.store.conventions.geo.grid import Grid
from fsmount.store.errors import MetadataError
from fsmount.store.location import derive_key
from fsmount.tree.nodes import File, FixedFile, json_file

_GEOTIFF = "data.geo.tif"
_LONGEST_REASON = 300
_ROOM = 6 * _LONGEST_REASON
"""For what is learnt later. What is left of it is spaces, as a listing must fetch nothing."""


def info_file(array: Array, document: Mapping[str, Any], modified_ns: int) -> File:
    bare = json_file(document, modified_ns)
    if array.description.georeference is None:
        return bare
    size = bare.content().size + _ROOM

    def render(start: int, stop: int) -> bytes:
        content = json_file(_completed(array, document), modified_ns).content()
        text = bytes(content.read(0, content.size, wait=True) or b"")
        return (text.rstrip().ljust(size - 1) + b"\n")[start:stop]

    described = array.description
    lattices = [axis.lattice for axis in (*described.axes, *described.dropped)]
    identity = derive_key(bare.identity, described.georeference, lattices)
    coordinates = [each.coordinate.array for each in lattices if each and each.coordinate]
    sources = frozenset().union(*(each.origin.sources for each in coordinates))
    return FixedFile(Generated(size, render), identity, modified_ns, {"kind": "text"}, sources)


def _completed(array: Array, document: Mapping[str, Any]) -> dict[str, Any]:
    stated, whole = array.description.georeference, dict(document)
    assert stated
    facts = whole["georeference"] = {**document["georeference"], "epsg": None, "transform": None}
    try:
        facts["epsg"] = crs.epsg_code(stated.crs) if stated.crs else None
        facts["transform"] = list(Grid.of(array.description).on_map())
    except MetadataError as error:
        reason = str(error).encode()[:_LONGEST_REASON].decode(errors="ignore")
        facts["problem"] = reason = "".join(c for c in reason if c.isprintable())
        if _GEOTIFF in whole["formats"]:
            whole["formats"] = [name for name in whole["formats"] if name != _GEOTIFF]
            refusal = {_GEOTIFF: {"reason": reason, "view": None}}
            whole["not_offered"] = {**whole["not_offered"], **refusal}
    return whole
