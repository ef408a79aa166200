"""A plate's `plate` attributes, and the `well` attributes of its wells."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fsmount.store.catalog import Catalog
from fsmount.store.conventions import fields
from fsmount.store.conventions.ome.image import ome_attributes
from fsmount.store.group import Group
from fsmount.store.location import join


class Well(NamedTuple):
    row: int
    column: int
    path: str
    """Below the plate."""


class Field(NamedTuple):
    path: str
    """Below the well."""
    acquisition: int


def is_plate(group: Group | None) -> bool:
    return bool(group and group.is_zarr and isinstance(ome_attributes(group).get("plate"), dict))


@dataclass(frozen=True)
class Plate:
    catalog: Catalog
    path: str
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    wells: tuple[Well, ...]
    """Row by row."""
    most_fields: int | None
    """In one acquisition of one well, if the plate says."""
    modified_ns: int

    @classmethod
    def of(cls, catalog: Catalog, path: str, group: Group) -> "Plate":
        """Makes no request. Raises `MetadataError`."""
        stated = ome_attributes(group)["plate"]
        with fields.reading(f"{catalog.store.describe(path)}, plate"):
            rows, columns = (
                tuple(str(each["name"]) for each in fields.objects(stated[kind], kind))
                for kind in ("rows", "columns")
            )
            row_at, column_at = ({n: at for at, n in enumerate(each)} for each in (rows, columns))
            listed = fields.objects(stated["wells"], "wells")
            wells = sorted({_well(each, row_at, column_at) for each in listed})
            if len({(well.row, well.column) for well in wells}) < len(wells):
                raise ValueError("two wells have the same row and column")
            most_fields = _most_fields(stated)
        return cls(catalog, path, rows, columns, tuple(wells), most_fields, group.modified_ns)

    @functools.cached_property
    def by_place(self) -> dict[tuple[int, int], Well]:
        return {(well.row, well.column): well for well in self.wells}

    def key_of(self, well: Well, field: Field | None = None) -> str:
        return join(self.path, f"{well.path}/{field.path}" if field else well.path)

    def fields_of(self, well: Well) -> list[Field]:
        """Reads the well's metadata. A well that the plate names and the store lacks has none."""
        if (group := self.catalog.node(self.key_of(well))) is None:
            return []
        with fields.reading(f"{self.catalog.store.describe(self.key_of(well))}, well"):
            stated = ome_attributes(group)["well"]["images"] if isinstance(group, Group) else None
            return [
                Field(fields.path_below(each["path"], "path"), int(each.get("acquisition") or 0))
                for each in ([] if stated == [] else fields.objects(stated, "images"))
            ]


def _well(stated: Mapping[str, Any], rows: Mapping[str, int], columns: Mapping[str, int]) -> Well:
    """The path wins: early versions have no indices, and some writers swap them."""
    path = fields.path_below(stated["path"], "a well's path")
    row, column = ["", *path.split("/")][-2:]
    if row in rows and column in columns:
        return Well(rows[row], columns[column], path)
    at = fields.integers([stated["rowIndex"], stated["columnIndex"]], "a well's indices")
    if not (0 <= at[0] < len(rows) and 0 <= at[1] < len(columns)):
        raise ValueError(f"well {path} lies outside the rows and columns")
    return Well(at[0], at[1], path)


def _most_fields(stated: Mapping[str, Any]) -> int | None:
    counts: list[Any] = [
        each.get("maximumfieldcount") for each in stated.get("acquisitions") or [{}]
    ]
    of_the_plate: list[Any] = [stated.get("field_count")]
    for given in (counts, of_the_plate):
        if all(type(count) is int and count > 0 for count in given):
            return int(max(given))
    return None
