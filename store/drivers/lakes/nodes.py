"""What a lake table's folders are: its top a table, if its library is there, and the rest none."""

import importlib.util
from typing import TYPE_CHECKING

from fsmount.store.catalog import Catalog, Dataset
from fsmount.store.drivers.lakes.discovery import (
    DELTA,
    HUDI,
    ICEBERG,
    Lake,
    LakeError,
    formats_at,
    lake_above,
)

if TYPE_CHECKING:  # only a source with such tables should pay for their libraries
    from fsmount.store.drivers.lakes.log import Log

_LIBRARIES = {DELTA: ("deltalake", "pyroaring"), ICEBERG: ("pyiceberg", "pyroaring")}


def probe(catalog: Catalog, path: str) -> "Dataset | None":
    if not formats_at(catalog, path):
        return None
    snapshot = open_log(catalog, path).current()
    from fsmount.store.drivers.lakes.table import LakeTable

    return LakeTable(catalog, path, snapshot, is_current=True)


def open_log(catalog: Catalog, path: str) -> "Log":
    def open_now() -> "Log":
        address = catalog.store.describe(path)
        if not (formats := formats_at(catalog, path)):
            raise LakeError(f"{address} has no Delta or Iceberg log")
        if lacking := _what_is_lacking(formats[0]):
            raise LakeError(f"{Lake(formats[0], address)} is not read: {lacking}")
        if formats[0] == DELTA:
            from fsmount.store.drivers.lakes.delta import DeltaLog

            return DeltaLog(catalog, path)
        from fsmount.store.drivers.lakes.iceberg import IcebergLog

        return IcebergLog(catalog, path)

    return catalog.remember(("lake log", path), open_now, lambda log: log.nbytes)


def refuse_within(catalog: Catalog, path: str) -> None:
    if reason := why_no_table(catalog, path):
        raise LakeError(reason)


def why_no_table(catalog: Catalog, path: str) -> str | None:
    """If it lies within a lake table."""
    if (lake := lake_above(catalog, path)) is None:
        return None
    cure = _what_is_lacking(lake.format) or (
        "open the table itself, and choose a partition with a view such as where_COLUMN_eq_VALUE"
    )
    return (
        f"{catalog.store.describe(path)} is no table: it is inside {lake}, "
        f"whose files also hold rows that were deleted; {cure}"
    )


def _what_is_lacking(format: str) -> str | None:
    if format == HUDI:
        return "fsmount cannot read Hudi, so export the table to Parquet, Delta or Iceberg"
    for library in _LIBRARIES[format]:
        if importlib.util.find_spec(library) is None:
            return f"{format} needs {library}: pip install 'fsmount[{format.lower()}]'"
    return None
