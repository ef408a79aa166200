"""Recognising a lake table from names alone, at a folder or anywhere above it.

Its folders also hold rows that were deleted or never committed, so none is a Parquet table.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from fsmount.store.catalog import Catalog
from fsmount.store.errors import AccessDeniedError, MetadataError, NotWritableError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.values import NOW, Listing
from fsmount.store.location import join
from fsmount.store.runtime.engine import Engine

DELTA, ICEBERG, HUDI = "Delta", "Iceberg", "Hudi"
# Converters add a Delta log to a Hudi table, and Iceberg's to either. Such a copy may lag.
LOG_FOLDERS = {HUDI: ".hoodie", DELTA: "_delta_log", ICEBERG: "metadata"}
VERSION_HINT = "version-hint.text"
METADATA_SUFFIXES = (".metadata.json", ".metadata.json.gz")
_NUMBERED = re.compile(r"v\d+\.|\d+-[0-9a-f-]{36}\.")


class LakeError(MetadataError):
    """The folder belongs to a lake table, and gives no rows. Its files can still be read."""


class Lake(NamedTuple):
    format: str
    address: str

    def __str__(self) -> str:
        return f"the {self.format} table {self.address}"


def formats_at(catalog: Catalog, path: str) -> list[str]:
    """Those whose log is in this very folder, the one that its writers use first."""
    listing = catalog.list(path)
    return [
        format
        for format, folder in LOG_FOLDERS.items()
        if listing and folder in listing.folders
        if format != ICEBERG or _is_log(format, catalog.list(join(path, folder)))
    ]


def lake_above(catalog: Catalog, path: str) -> Lake | None:
    """The nearest that `path` lies in, within the source or around it."""
    for folder in folders_above(path):
        with contextlib.suppress(AccessDeniedError):
            if formats := formats_at(catalog, folder):
                return Lake(formats[0], catalog.store.describe(folder))

    def look() -> Lake | None:
        around, not_before = catalog.store.surroundings(), catalog.not_before("")
        return _lake_over(*around, catalog.engine, not_before) if around else None

    return catalog.remember(("lake around", ""), look, lambda _: 0)


def refuse_writes_within(store: KeyValueStore, engine: Engine, key: str = "") -> None:
    """For a source or a destination, which is `key` of `store`."""
    whole, top = store.surroundings() or (store, "")
    if lake := _lake_over(whole, join(top, key), engine, NOW):
        raise NotWritableError(
            f"{store.describe(key)} is inside {lake}, which only its own library may change; "
            "append to the table itself, or write somewhere else"
        )


def folders_above(path: str) -> Iterator[str]:
    """Nearest first."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def is_iceberg_metadata(key: str) -> bool:
    *_, folder, name = f"/{key}".split("/")
    is_named_so = name.endswith(METADATA_SUFFIXES) and _NUMBERED.match(name)
    return folder == LOG_FOLDERS[ICEBERG] and bool(is_named_so)


def _lake_over(store: KeyValueStore, key: str, engine: Engine, not_before: float) -> Lake | None:
    """Asks for each log by name, as the folders themselves may be huge, or not ours to list."""
    places = [(folder, format) for folder in folders_above(key) for format in LOG_FOLDERS]
    found = set()

    def look(place: tuple[str, str]) -> None:
        folder, format = place
        with contextlib.suppress(AccessDeniedError):
            listing = store.list(join(folder, LOG_FOLDERS[format]), not_before=not_before)
            if _is_log(format, listing):
                found.add(place)

    engine.workers.run_all(look, places, waits=store.waits)
    return next((Lake(p[1], store.describe(p[0])) for p in places if p in found), None)


def _is_log(format: str, listing: Listing | None) -> bool:
    if listing is None or format != ICEBERG:
        return bool(listing and (listing.files or listing.folders))
    names = [name for name in listing.files if name.endswith(METADATA_SUFFIXES)]
    has_company = any(name == VERSION_HINT or name.endswith(".avro") for name in listing.files)
    return any(has_company or _NUMBERED.match(name) for name in names)
