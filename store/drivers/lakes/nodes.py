"""What a lake table's folders are: its top a table, if its library is there, and the rest none."""

import importlib.util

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

_LIBRARIES = {DELTA: "deltalake", ICEBERG: "pyiceberg"}


def probe(catalog: Catalog, path: str) -> "Dataset | None":
    if not (formats := formats_at(catalog, path)):
        return None
    lake = Lake(formats[0], catalog.store.describe(path))
    raise LakeError(
        f"{lake} is not read: {_what_is_lacking(lake.format) or 'read it with its library'}"
    )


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
    if importlib.util.find_spec(library := _LIBRARIES[format]) is None:
        return f"{format} needs {library}: pip install 'fsmount[{format.lower()}]'"
    return None
