"""The parts of a folder that a Spark stream writes, where a failed task leaves files behind."""

import posixpath
from collections.abc import Iterator

from fsmount.store.catalog import Catalog
from fsmount.store.conventions import fields, spark_log
from fsmount.store.drivers.parquet.above import Place, places_from
from fsmount.store.drivers.parquet.discovery import (
    MOST_PARTS,
    BrokenTableError,
    Contents,
    has_parquet_suffix,
    is_partition,
    starts_with_parts,
    visible,
)
from fsmount.store.errors import MetadataError
from fsmount.store.kv.values import ByteRange, Listing
from fsmount.store.location import derive_key, join
from fsmount.store.runtime.engine import MIB

_MOST_LOG_BYTES = 64 * MIB


def find_log(catalog: Catalog, path: str) -> tuple[Place, Listing] | None:
    """It is at the sink's top, above any partitions."""
    for place in places_from(catalog, path):
        if (log := place.list(spark_log.FOLDER)) is not None:
            return place, log
        if not is_partition(place.catalog.store.describe(place.folder).rpartition("/")[2]):
            break
    return None


def committed_contents(catalog: Catalog, path: str, place: Place, log: Listing) -> Contents | None:
    """None if the stream writes something other than Parquet."""
    address = place.catalog.store.describe(join(place.folder, spark_log.FOLDER))
    paths = _committed_paths(place, log, address)
    if not (any(map(has_parquet_suffix, paths)) if paths else starts_with_parts(catalog, path)):
        return None
    tops = [place.way_down] if place.way_down else visible(catalog.list(path))[0]
    columns = {top.partition("=")[0] for top in tops}
    start = place.way_down and f"{place.way_down}/"
    relative = (spark_log.relative_key(each, columns) for each in paths)
    keys = [join(path, key.removeprefix(start)) for key in relative if key.startswith(start)]
    if not keys:
        raise BrokenTableError(
            f"{catalog.store.describe(path)} has no rows yet: {address} lists no part of it"
        )
    if len(keys) > MOST_PARTS:
        raise BrokenTableError(f"{address} is over the limit of {MOST_PARTS:,} parts")
    folders = list(dict.fromkeys(map(posixpath.dirname, keys)))
    catalog.engine.workers.run_all(catalog.list, folders, waits=catalog.store.is_remote)
    stored = {
        join(folder, name): stat
        for folder in folders
        for name, stat in visible(catalog.list(folder))[1].items()
    }
    for key in keys:
        # Spark may have committed it since its folder was listed.
        if (stat := stored.get(key) or catalog.store.stat(key)) is None:
            raise BrokenTableError(
                f"{catalog.store.describe(key)} is missing, though {address} lists it; "
                "restore it, or open the other parts by name"
            )
        stored[key] = stat
    parts = {key: stored[key] for key in keys}
    return Contents(
        parts,
        ignored=[key for key in stored if key not in parts],
        why_no_appends=f"Spark reads only the parts that {address} lists; "
        "send the rows through the stream, or append them to a copy made with `fsmount copy`",
    )


def _committed_paths(place: Place, log: Listing, address: str) -> list[str]:
    store, folder = place.catalog.store, join(place.folder, spark_log.FOLDER)

    def read() -> Iterator[bytes]:
        ranges = [ByteRange(join(folder, name)) for name in batches]
        for answer in store.read_many(ranges, not_before=place.catalog.not_before(folder)):
            yield bytes(answer.checked().data)

    try:
        with fields.reading(address):
            batches = {name: log.files[name] for name in spark_log.current_batches(log.files)}
            if sum(stat.size for stat in batches.values()) > _MOST_LOG_BYTES:
                raise MetadataError(f"it is over the limit of {_MOST_LOG_BYTES // MIB} MiB")
            return place.catalog.engine.metadata.get(
                ("spark log", derive_key(store.location(folder), batches)),
                lambda: spark_log.committed_paths(read()),
                size=lambda paths: sum(100 + len(path) for path in paths),
            )
    except MetadataError as error:
        raise BrokenTableError(f"{error}; the parts still open by name") from None
