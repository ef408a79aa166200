"""Which of an Iceberg table's metadata files is the current one.

A file system table commits by making `vN.metadata.json`. Any other commits in its catalog, and a
commit that fails there leaves its metadata file behind.
"""

import contextlib
import os
import re
import sqlite3
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import quote

from pyiceberg.table.metadata import TableMetadata

from fsmount.store.drivers.lakes.discovery import METADATA_SUFFIXES, VERSION_HINT
from fsmount.store.drivers.lakes.objects import plain_address
from fsmount.store.errors import StoreError

CURE = "name its catalog with the option iceberg_catalog=NAME"
_OF_FILE_SYSTEM = re.compile(r"v([0-9]{1,19})(\.gz)?\.metadata\.json(\.gz)?")
_OF_CATALOG = re.compile(r"([0-9]{1,19})-.*")
_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_FOLDERS_SEARCHED = 4
_MOST_STRAYS = 100

Read = Callable[[str], TableMetadata]


class Owner(NamedTuple):
    """A catalog that has the table, as `pyiceberg.catalog.load_catalog` takes it."""

    name: str
    properties: dict[str, str]
    identifier: str
    metadata_location: str

    @property
    def current(self) -> str:
        return name_in(self.metadata_location)


def name_in(address: str) -> str:
    return address.rpartition("/")[2]


def file_system_version(name: str) -> int | None:
    return int(match[1]) if (match := _OF_FILE_SYSTEM.fullmatch(name)) else None


def named_owner(option: str, address: str) -> Owner:
    """`option` is `CATALOG` or `CATALOG/NAMESPACE.TABLE`. Catalogs name folders after tables."""
    from pyiceberg.catalog import load_catalog

    name, _, identifier = option.partition("/")
    namespace, table = ["", *address.split("/")][-2:]
    identifier = identifier or f"{namespace.removesuffix('.db')}.{table}"
    return Owner(name, {}, identifier, load_catalog(name).load_table(identifier).metadata_location)


def nearby_owner(folder: str, names: Collection[str], read: Read) -> Owner | None:
    """A SQLite catalog in or just above a local table's folder, where pyiceberg's users keep it."""
    here, copied = [], []
    for owner in _tables_near(folder):
        if plain_address(owner.metadata_location) == f"{folder}/metadata/{owner.current}":
            here.append(owner)
        elif owner.current in names and _OF_CATALOG.fullmatch(owner.current):
            copied.append(owner)
    if not (found := here or copied):
        return None
    if len({owner.current for owner in found}) > 1:
        raise ValueError(f"the catalogs beside it differ about its current version; {CURE}")
    # One later file may be a commit that failed. If that was built on, it is the catalog that lags.
    current, uri = found[0].current, found[0].properties["uri"]
    for name in names:
        if _number_of(name) == _number_of(current) + 2 and current in _earlier(read(name)):
            raise ValueError(f"it has moved on without the catalog {uri}; {CURE}")
    return found[0]


def current_by_files(names: Collection[str], hint: str | None, read: Read) -> str:
    """The end of the one line of versions that the files make. Raises if they make no such line."""
    numbers = {name: _number_of(name) for name in names}
    newest = max(names, key=lambda name: (numbers[name], name))
    if hint is not None and file_system_version(newest) is None:
        spellings = {hint, *(f"{v}{hint}{z}" for v in ("", "v") for z in ("", ".gz"))}
        spellings |= {stem + suffix for stem in spellings for suffix in METADATA_SUFFIXES}
        hinted = [name for name in names if name in spellings]
        if not hinted or numbers[hinted[0]] < numbers[newest]:
            raise ValueError(
                f"its {VERSION_HINT} says {hint[:80]!r}, but its newest file is {newest}; "
                f"correct that file, or {CURE}"
            )
        return hinted[0]
    if hint and hint.isdecimal() and int(hint) > numbers[newest]:
        raise ValueError(f"it lacks version {hint[:80]}, which its {VERSION_HINT} names")
    if hint:  # then a file with a name of somebody's own choosing is no commit
        numbers = {name: number for name, number in numbers.items() if number >= 0}
    head = read(newest)
    strays = _strays(numbers, _earlier(head) | {newest})
    for name in strays:
        if (
            len(strays) > _MOST_STRAYS
            or numbers[name] == numbers[newest]
            or read(name).table_uuid != head.table_uuid
            or read(name).last_updated_ms > head.last_updated_ms
        ):
            raise ValueError(f"either {newest} or {name} may be its current version; {CURE}")
    return newest


def _earlier(metadata: TableMetadata) -> set[str]:
    return {name_in(entry.metadata_file) for entry in metadata.metadata_log}


def _strays(numbers: Mapping[str, int], line: set[str]) -> list[str]:
    """Files that the line does not account for. Its record goes back only so far."""
    by_number: dict[int, list[str]] = {}
    for name, number in numbers.items():
        by_number.setdefault(number, []).append(name)
    recorded_from = min(map(_number_of, line))
    return [
        name
        for name, number in sorted(numbers.items())
        if name not in line
        if number >= recorded_from or len(by_number[number]) > 1 or number + 1 not in by_number
    ]


def _number_of(name: str) -> int:
    match = _OF_FILE_SYSTEM.fullmatch(name) or _OF_CATALOG.fullmatch(name)
    return int(match[1]) if match else -1


def _tables_near(folder: str) -> Iterator[Owner]:
    trusted = {os.geteuid(), os.stat(folder).st_uid}  # anyone can put a file in /tmp
    for _ in range(_FOLDERS_SEARCHED):
        files = []
        with contextlib.suppress(PermissionError), os.scandir(folder) as entries:
            files = [e for e in entries if e.name.endswith(_DATABASE_SUFFIXES) and e.is_file()]
        for file in sorted(files, key=lambda file: file.name):
            if file.stat().st_uid in trusted:
                yield from _tables_in(file.path)
        folder = os.path.dirname(folder)


def _tables_in(database: str) -> list[Owner]:
    query = (
        "SELECT catalog_name, table_namespace || '.' || table_name, metadata_location "
        "FROM iceberg_tables WHERE metadata_location IS NOT NULL"
    )
    try:
        uri = f"file:{quote(os.fsencode(database))}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            rows = connection.execute(query).fetchall()
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise StoreError(f"{database}, which may be an Iceberg catalog, is locked") from None
        return []
    properties = {"type": "sql", "uri": f"sqlite:///{database}"}
    return [Owner(name, properties, identifier, location) for name, identifier, location in rows]
