"""An NCZarr group's list of its arrays. netCDF sees no others, and fails on one that has gone."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fsmount.store.catalog import Catalog
from fsmount.store.conventions import nczarr
from fsmount.store.writing.transactions.amendments import JsonEdit

NodeEdit = tuple[str, str, JsonEdit]
"""A node's path, the name of one of its documents, and the edit."""

_NETCDF_TYPES = {"i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"}


class _Listing(NamedTuple):
    file: str
    key: str
    content: dict[str, Any]

    @property
    def is_in_attributes(self) -> bool:
        return self.file == ".zattrs"

    def field(self, newer: str, older: str) -> str:
        return newer if newer in self.content else older


def joining(catalog: Catalog, path: str, documents: Mapping[str, Any]) -> Iterator[NodeEdit]:
    """For a node that will have these documents. Nothing unless its group is NCZarr."""
    folder, _, name = path.rpartition("/")
    array = documents.get(".zarray")
    if not (array and array["shape"] and str(array["dtype"])[1:] in _NETCDF_TYPES):
        yield from _leaving(catalog, path)
        return
    if not (path and (listing := _listing(catalog, folder)) and _has_root(catalog, path)):
        return
    known, references = _dimensions(catalog, path), []
    stated = documents.get(".zattrs", {}).get("_ARRAY_DIMENSIONS") or [None] * len(array["shape"])
    for wanted, size in zip(stated, array["shape"], strict=True):
        is_usable = wanted and known.get(wanted, ("", size))[1] == size
        dimension = wanted if is_usable else f"_Anonymous_Dim_{size}"
        if dimension not in known:
            place = [listing.key, listing.field("dimensions", "dims"), dimension]
            yield folder, listing.file, ("default", place, size)
        references.append(f"{known.get(dimension, (_name_of(catalog, folder),))[0]}/{dimension}")
    own_key = nczarr.ARRAY.upper() if listing.key.isupper() else nczarr.ARRAY
    field = "dimension_references" if listing.is_in_attributes else "dimrefs"
    own_file = ".zattrs" if listing.is_in_attributes else ".zarray"
    yield path, own_file, ("put", [own_key], {field: references, "storage": "chunked"})
    yield folder, listing.file, ("include", [listing.key, listing.field("arrays", "vars")], name)


def _leaving(catalog: Catalog, path: str) -> Iterator[NodeEdit]:
    folder, _, name = path.rpartition("/")
    if path and (listing := _listing(catalog, folder)):
        field = listing.field("arrays", "vars")
        if name in listing.content.get(field, ()):
            yield folder, listing.file, ("exclude", [listing.key, field], name)


def _listing(catalog: Catalog, folder: str) -> _Listing | None:
    if getattr(catalog.neighbour(folder), "format", None) != "zarr2":
        return None
    for file in (".zattrs", ".zgroup"):
        document = catalog.optional_document(folder, file)
        for key in (nczarr.GROUP, nczarr.GROUP.upper()):
            if document and isinstance(content := document.content.get(key), dict):
                return _Listing(file, key, content)
    return None


def _has_root(catalog: Catalog, path: str) -> bool:
    """Dimensions are named from the root, so a source that lies below it cannot name them."""
    folders = [folder for folder, _, _ in catalog.groups_above(path)]
    documents = (catalog.optional_document(f, n) for f in folders for n in (".zattrs", ".zgroup"))
    return any(nczarr.find(nczarr.ROOT, each.content) for each in documents if each)


def _dimensions(catalog: Catalog, path: str) -> dict[str, tuple[str, Any]]:
    """Those in sight of `path`, by name: the full name of their group, and their size."""
    found: dict[str, tuple[str, Any]] = {}
    for folder, _, _ in catalog.groups_above(path):
        if listing := _listing(catalog, folder):
            for name, size in listing.content.get(listing.field("dimensions", "dims"), {}).items():
                length = size.get("size") if isinstance(size, dict) else size
                found.setdefault(name, (_name_of(catalog, folder), length))
    return found


def _name_of(catalog: Catalog, folder: str) -> str:
    """A group's path from netCDF's root."""
    above, _, name = folder.rpartition("/")
    is_below_another = folder and _listing(catalog, above)
    return f"{_name_of(catalog, above)}/{name}" if is_below_another else ""
