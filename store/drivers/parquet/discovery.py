"""Deciding what is a table, and which objects are its parts, from names where that is possible."""

import contextlib
import posixpath
from dataclasses import dataclass, field
from typing import Any

from fsmount.store.arrays.marks import MARKER, read_marks
from fsmount.store.catalog import Catalog
from fsmount.store.conventions import spark_log
from fsmount.store.conventions.part_names import in_order
from fsmount.store.errors import AccessDeniedError, MetadataError, UndecodedError
from fsmount.store.kv.values import Listing, Stat
from fsmount.store.location import join

MAGIC = b"PAR1"
COMMON_METADATA = "_common_metadata"
UNFINISHED = "_unfinished-"
"""While a file `_unfinished-TOKEN` exists, those beside it named `part-TOKEN-...` are no parts."""
MOST_PARTS = 100_000
_MOST_LEVELS = 16
_SUFFIXES = (".parquet", ".parq", ".pq")
_MARKERS = frozenset({"_SUCCESS", "_metadata", COMMON_METADATA})
# Such folders also hold parts that are no longer in the table.
TRANSACTION_LOGS = frozenset({"_delta_log", ".hoodie"})


class BrokenTableError(MetadataError):
    """A part cannot be read, or does not agree with the others."""


@dataclass
class Contents:
    """A table's objects, by their keys in the store. The rows are in the order of `parts`."""

    parts: dict[str, Stat] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    common_metadata: Stat | None = None
    is_surely_one_table: bool = True
    """Otherwise the files may be separate tables that only share a folder."""
    # The table's key is made of the `repr`, and an unfinished copy has stored it.
    why_no_appends: str = field(default="", repr=False)
    split: str = field(default="", repr=False)
    """If these are only one split of the folder `split_of`."""
    split_of: str = field(default="", repr=False)
    is_listed_twice: bool = field(default=False, repr=False)
    """Of a split: a walk also finds its rows through the folder that holds its parts."""
    splits: tuple[str, ...] = field(default=(), repr=False)
    """If the whole folder is in one split, which is then also offered by its name."""
    features: Any = field(default=None, repr=False)
    """As the dataset's card lists them."""


def has_parquet_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def unfinished_prefixes(listing: Listing) -> tuple[str, ...]:
    markers = (name for name in listing.files if name.startswith(UNFINISHED))
    return tuple(f"part-{name.removeprefix(UNFINISHED)}-" for name in markers)


def single_file(catalog: Catalog, path: str) -> Contents | None:
    is_named_so = has_parquet_suffix(path or catalog.store.url)
    if not is_named_so and (path or _has_entries(catalog.list(path))):
        return None
    with contextlib.suppress(AccessDeniedError):
        stat = catalog.stat(path)
        if stat and (is_named_so or _starts_as_parquet(catalog, path, stat)):
            return Contents({path: stat})
    return None


def loose_files(catalog: Catalog, path: str) -> Contents:
    """The Parquet files of a folder that holds other things too."""
    files = visible(catalog.list(path))[1]
    names = in_order(filter(has_parquet_suffix, files))
    return Contents({join(path, name): files[name] for name in names})


def folder_of_parts(catalog: Catalog, path: str) -> Contents | None:
    listing = catalog.list(path)
    if listing is None:
        return None
    folders, files = visible(listing)
    if not all(map(is_partition, folders)):
        return None
    has_parts = any(n.startswith("part-") for n in files)
    is_marked = bool(folders or _MARKERS & listing.files.keys() or has_parts)
    if not is_marked and len({_suffix(name) for name in files}) != 1:
        return None
    if (suffix := _suffix_of_parts(catalog, path, is_marked)) is None:
        return None
    if (contents := _walk(catalog, path, suffix)) is None:
        return None
    if MARKER in listing.files:  # an append to several partitions is half made
        unfinished = {mark.adds for mark in read_marks(catalog.store, path)[0].values()}
        parts = contents.parts.items()
        contents.parts = {k: stat for k, stat in parts if posixpath.basename(k) not in unfinished}
    contents.common_metadata = listing.files.get(COMMON_METADATA)
    contents.is_surely_one_table = is_marked
    return contents


def starts_with_parts(catalog: Catalog, path: str) -> bool:
    return _suffix_of_parts(catalog, path, is_marked=True) is not None


def _suffix_of_parts(catalog: Catalog, path: str, is_marked: bool, depth: int = 0) -> str | None:
    """From the first few folders that hold any file. None if those hold no Parquet."""
    folders, files = visible(catalog.list(path))
    if any(map(has_parquet_suffix, files)):
        return _SUFFIXES[0]
    if folders and depth < _MOST_LEVELS:
        below = (join(path, name) for name in folders[:4])
        found = (_suffix_of_parts(catalog, folder, True, depth + 1) for folder in below)
        return next((suffix for suffix in found if suffix is not None), None)
    name = max(files, key=lambda name: files[name].size, default=None)
    if name and (is_marked or not _suffix(name)):  # Hive and Trino give their parts no suffix
        with contextlib.suppress(AccessDeniedError):
            if _starts_as_parquet(catalog, join(path, name), files[name]):
                return _suffix(name)
    return None


def _walk(catalog: Catalog, path: str, suffix: str) -> Contents | None:
    """None if a partition has a log of its own, which makes it a table apart."""
    contents, level = Contents(), [path]
    address = catalog.store.describe(path)
    for _ in range(_MOST_LEVELS + 1):
        catalog.engine.workers.run_all(catalog.list, level, waits=catalog.store.is_remote)
        below = []
        for folder in level:
            if (listing := catalog.list(folder)) is None:
                raise BrokenTableError(f"{catalog.store.describe(folder)} cannot be listed")
            if _has_a_log(folder, listing):
                return None
            folders, files = visible(listing)
            below += [join(folder, name) for name in folders]
            for name, stat in files.items():
                key = join(folder, name)
                is_named_so = has_parquet_suffix(name) or _suffix(name) == suffix
                if is_named_so or _starts_as_parquet(catalog, key, stat):
                    contents.parts[key] = stat
                else:
                    contents.ignored.append(key)
            if len(contents.parts) > MOST_PARTS:
                raise BrokenTableError(f"{address} is over the limit of {MOST_PARTS:,} parts")
        if not (level := below):
            contents.parts = {key: contents.parts[key] for key in in_order(contents.parts)}
            return contents
    raise BrokenTableError(f"{address} is over the limit of {_MOST_LEVELS} levels of partitions")


def _has_a_log(folder: str, listing: Listing) -> bool:
    if posixpath.basename(folder) == "metadata":
        return any(".metadata.json" in name for name in listing.files)  # Iceberg's
    return not listing.folders.isdisjoint({*TRANSACTION_LOGS, spark_log.FOLDER})


def visible(listing: Listing | None) -> tuple[list[str], dict[str, Stat]]:
    def shows(name: str) -> bool:
        return not name.startswith(("_", ".")) and not name.endswith("_$folder$")

    if listing is None:
        return [], {}
    unfinished = unfinished_prefixes(listing)
    files = {n: s for n, s in listing.files.items() if shows(n) and not n.startswith(unfinished)}
    # As in Spark, a partition's column may start with an underscore.
    folders = [n for n in listing.folders if shows(n) or (n[0] == "_" and is_partition(n))]
    return sorted(folders), dict(sorted(files.items()))


def _has_entries(listing: Listing | None) -> bool:
    return bool(listing and (listing.files or listing.folders))


def is_partition(name: str) -> bool:
    return name.find("=") > 0


def _suffix(name: str) -> str:
    return _SUFFIXES[0] if has_parquet_suffix(name) else posixpath.splitext(name)[1]


def _starts_as_parquet(catalog: Catalog, key: str, stat: Stat) -> bool:
    if stat.size < len(MAGIC):
        return False
    try:
        value = catalog.store.read(key, slice(0, len(MAGIC)), not_before=catalog.not_before(key))
    except UndecodedError:  # that is for its reader to hear, and not for all of its folder
        return False
    return value is not None and bytes(value.data) == MAGIC
