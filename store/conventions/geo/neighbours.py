"""What the groups above an array, and GDAL's sidecar in them, say of its place."""

import contextlib
from collections.abc import Iterator
from xml.etree import ElementTree

from fsmount.store.arrays import Description
from fsmount.store.catalog import MAX_METADATA_BYTES, Catalog
from fsmount.store.conventions.geo import metadata
from fsmount.store.errors import AccessDeniedError, MetadataError
from fsmount.store.location import join

_SIDECAR = "pam.aux.xml"


def located(catalog: Catalog, path: str, description: Description) -> Description:
    def groups() -> Iterator[tuple[metadata.Attributes, str]]:
        is_gdals = {"Y", "X"} <= {*description.names} and "_CRS" not in description.attributes
        for above, group, below in catalog.groups_above(path):
            if is_gdals and (crs := crs_in_sidecar(_sidecar(catalog, above), below)):
                yield {"crs_wkt": crs}, ""
            yield group.attributes, below

    return metadata.describe(description, groups())


def crs_in_sidecar(document: bytes, path: str) -> str | None:
    """GDAL 3.10 keeps the CRS of an array of several bands there, once for each band."""
    with contextlib.suppress(ElementTree.ParseError):
        for array in ElementTree.fromstring(document).iterfind("Array"):
            name = array.get("name", "").removeprefix("Sliced view of ")
            if name.partition(" ([")[0] == f"/{path}" and (crs := array.findtext("SRS")):
                return crs
    return None


def _sidecar(catalog: Catalog, folder: str) -> bytes:
    key = join(folder, _SIDECAR)

    def read() -> bytes:
        listing = catalog.list(folder)
        with contextlib.suppress(AccessDeniedError, MetadataError):
            if listing is None or _SIDECAR in listing.files:
                found = catalog.store.read(
                    key, limit=MAX_METADATA_BYTES, not_before=catalog.not_before(key)
                )
                return bytes(found.data) if found else b""
        return b""

    return catalog.remember(("sidecar", key), read, len)
