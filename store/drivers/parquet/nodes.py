"""What the Parquet files at a path are: one table, a folder of splits, or one of those splits."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

from fsmount.store.catalog import Catalog
from fsmount.store.conventions import splits
from fsmount.store.conventions.part_names import time_appended
from fsmount.store.conventions.splits import Splits
from fsmount.store.drivers.parquet import discovery, streams
from fsmount.store.drivers.parquet.discovery import BrokenTableError, Contents
from fsmount.store.drivers.parquet.divisions import divide, folder_name, stated_features
from fsmount.store.errors import AccessDeniedError
from fsmount.store.group import Group
from fsmount.store.kv.values import Listing
from fsmount.store.location import AS_FILES, is_plain_name, join

_FORMAT = "Hugging Face splits"
_BYTES_PER_PART = 300
_MOST_NOTES = 20


class _Folder(NamedTuple):
    node: Contents | Group | None
    everything: Contents
    splits: Splits
    """Those that have a folder of ours, with keys that start at this one."""


def find(catalog: Catalog, path: str) -> Contents | Group | None:
    if single := discovery.single_file(catalog, path):
        return single
    if (listing := catalog.list(path)) is None:
        return None
    if not (listing.files or listing.folders):
        with contextlib.suppress(AccessDeniedError):
            return _split_at(catalog, path)
    folder = _folder_at(catalog, path)
    return folder and folder.node


def _split_at(catalog: Catalog, path: str) -> Contents | Group | None:
    """Nothing is stored there: it is `SPLIT`, `CONFIG` or `CONFIG/SPLIT` below a real folder."""
    above = path
    for _ in range(2):
        above = above.rpartition("/")[0]
        listing = catalog.list(above)
        if listing is None or listing.files or listing.folders:
            break
    name = path.removeprefix(above).lstrip("/")
    if not name or (folder := _folder_at(catalog, above)) is None:
        return None
    everything = folder.everything
    if (keys := folder.splits.get(name)) is None:
        below = [n.partition("/")[2] for n in folder.splits if n.startswith(f"{name}/")]
        return Group(_FORMAT, {}, _modified_ns(everything), tuple(below)) if below else None
    parts = {join(above, key): everything.parts[join(above, key)] for key in keys}
    unlisted = folder.node.unlisted if isinstance(folder.node, Group) else ()
    return Contents(
        parts,
        common_metadata=everything.common_metadata,
        is_surely_one_table=False,
        split=name,
        split_of=above,
        is_listed_twice=any("/" in key or key not in unlisted for key in keys),
        features=stated_features(catalog, above, keys[0]),
    )


def _folder_at(catalog: Catalog, path: str) -> _Folder | None:
    def size(folder: _Folder | None) -> int:
        return _BYTES_PER_PART * len(folder.everything.parts) if folder else 0

    return catalog.remember(("parquet folder", path), lambda: _examine(catalog, path), size)


def _examine(catalog: Catalog, path: str) -> _Folder | None:
    if (listing := catalog.list(path)) is None:
        return None
    if log := streams.find_log(catalog, path):
        committed = streams.committed_contents(catalog, path, *log)
        return _Folder(committed, committed, {}) if committed else None
    # A program must find the files that it saved, and a folder of only those is its own.
    marks = catalog.list(join(path, AS_FILES)) if AS_FILES in listing.folders else None
    saved = set(marks.files if marks else ())
    table = None if marks else discovery.folder_of_parts(catalog, path)
    everything = table or discovery.loose_files(catalog, path)
    keys = [key.removeprefix(path).lstrip("/") for key in everything.parts]
    try:
        division = divide(catalog, path, keys) if set(keys) - saved else None
    except BrokenTableError:
        if table:
            raise
        return None  # nothing would be merged
    if table and keys:
        table.features = stated_features(catalog, path, keys[0])
    if division is None or not division.splits:
        return _Folder(table, table, {}) if table else None
    free = {name: files for name, files in division.splits.items() if _is_free(name, listing)}
    # An earlier release named the parts that it appended after no split.
    original = {key for key in keys if not time_appended(key)}
    if all(original <= set(files) for files in division.splits.values()):
        if table:
            own = (here := folder_name(catalog, path)), splits.split_of_folder(here)
            free = {n: files for n, files in free.items() if n not in own and "/" not in n}
            return _Folder(replace(table, splits=_first_steps(free)), table, free)
        if not (division.is_stated or all(map(splits.is_shard, keys))):
            return None
    elif not (table or division.is_stated or len(free) > 1):
        return None  # such as one `test.parquet` among other things
    group = _group(everything, keys, free, was_a_table=bool(table))
    return _Folder(replace(group, unlisted=group.unlisted - saved), everything, free)


def _is_free(name: str, listing: Listing) -> bool:
    """A card may give any text as a name, and what is stored keeps its own."""
    first, *others = steps = name.split("/")
    are_names = all(is_plain_name(s) and len(s.encode(errors="replace")) < 256 for s in steps)
    is_taken = first in listing.folders or first in listing.files
    return are_names and len(others) < 2 and not is_taken


def _group(everything: Contents, keys: list[str], named: Splits, *, was_a_table: bool) -> Group:
    assigned = {key for files in named.values() for key in files}
    strays = [key for key in keys if key not in assigned]
    notes = [f"{key} is in no split, and is a table of its own" for key in strays[:_MOST_NOTES]]
    series = [files for files in named.values() if splits.is_one_series(files)]
    is_tidy = was_a_table and not strays
    unlisted = {key for files in series for key in files if is_tidy or splits.is_shard(key)}
    return Group(
        _FORMAT,
        {},
        _modified_ns(everything),
        _first_steps(named),
        notes=tuple(notes),
        unlisted=frozenset(unlisted),
    )


def _first_steps(named: Splits) -> tuple[str, ...]:
    return tuple(sorted({name.partition("/")[0] for name in named}))


def _modified_ns(contents: Contents) -> int:
    return max(stat.modified_ns for stat in contents.parts.values())
