"""`dataset.zarr`: the variables of an xarray group, with consolidated metadata."""

import functools
from collections.abc import Callable

from fsmount.formats.layout import NotOfferedError
from fsmount.formats.zarr.arrays import documents_of, with_fixed_width
from fsmount.formats.zarr.chunks import Chunks
from fsmount.formats.zarr.nodes import VERSION, ZarrNode
from fsmount.store.arrays import Array, cf
from fsmount.store.arrays.description import without_marks
from fsmount.store.arrays.variables import Variables
from fsmount.store.conventions.geo import variables as geo
from fsmount.store.conventions.geo.grid import Grid
from fsmount.store.drivers.zarr.documents import Documents, group_documents
from fsmount.store.location import join

_LONGEST_TRANSFORM = "0" * 6 * 25


def store_of(dataset: Variables) -> ZarrNode:
    """Raises `NotOfferedError`."""
    dataset = dataset.with_monotonic_longitudes()
    grids: list[Grid] = []

    def keep_room(grid: Grid) -> str:
        grids.append(grid)
        return _LONGEST_TRANSFORM

    sketched = geo.placed(dataset, keep_room)
    members, omitted = {}, []
    for name, array in sketched.arrays.items():
        try:
            chunks = Chunks(with_fixed_width(array))
        except NotOfferedError as refusal:
            omitted.append(f"{name}: {refusal}")
            continue
        documents = functools.partial(_variable, chunks, array)
        if array.description.attributes.get(geo.GEO_TRANSFORM) == _LONGEST_TRANSFORM:
            late = functools.partial(_grid_mapping, chunks, dataset, name)
            described = [array, *dataset.arrays.values()]
            members[name] = ZarrNode(described, late, chunks, stated="variable", sketch=documents)
        else:
            members[name] = ZarrNode([array], documents, chunks, stated="variable")
    if not members:
        raise NotOfferedError("none of its variables has values of one size")
    attributes = without_marks(sketched.attributes)
    attributes |= {"fsmount_omitted": "\n".join(omitted)} if omitted else {}

    def consolidated(of: Callable[[ZarrNode], Documents]) -> Documents:
        own: Documents = {".zattrs": {}} | group_documents(VERSION, attributes)
        inner = {join(n, file): d for n, node in members.items() for file, d in of(node).items()}
        return own | {".zmetadata": {"zarr_consolidated_format": 1, "metadata": own | inner}}

    whole = functools.partial(consolidated, lambda node: node.documents())
    sketch = functools.partial(consolidated, lambda node: (node.sketch or node.documents)())
    arrays = list(sketched.arrays.values())
    return ZarrNode(arrays, whole, None, members, attributes, sketch if grids else None)


def _variable(chunks: Chunks, array: Array) -> Documents:
    description = array.description
    stated = cf.stating_valid_range(description).items()
    return documents_of(chunks, {k: v for k, v in stated if k not in description.layout_attributes})


def _grid_mapping(chunks: Chunks, dataset: Variables, name: str) -> Documents:
    """Reads the coordinates."""
    return _variable(chunks, geo.placed(dataset).arrays[name])
