"""What an OME-Zarr plate has beside its rows: `images/` and `overview/`."""

import functools
import logging
from collections.abc import Mapping

from fsmount import names
from fsmount.errors import NoSuchPathError
from fsmount.paths.base import ArrayPath, DatasetPath, Source, UnreadablePath, follow
from fsmount.store.conventions.ome.overview import MEASURED, OVERVIEW, overview_of
from fsmount.store.conventions.ome.plates import Field, Plate, Well, is_plate
from fsmount.store.drivers.blob import Blob
from fsmount.store.errors import MetadataError
from fsmount.store.group import Group
from fsmount.store.runtime.jobs import current_job

log = logging.getLogger(__name__)

IMAGES = "images"
LISTED = (IMAGES, OVERVIEW)
"""A mount lists these. They are no members, so a copy of the plate leaves them out."""
_WELL_BYTES = 300


def offer_plate(path: DatasetPath, source: Source, key: str, group: Group) -> DatasetPath:
    def opened(name: str) -> DatasetPath:
        catalog = source.catalog
        try:
            plate = catalog.remember(("plate", key), lambda: _plate_at(source, key), _size)
            if name == IMAGES:
                return PlateImagesPath(source, plate, path)
            make = functools.partial(overview_of, plate, is_measured=name == MEASURED)
            what = name, key, plate.wells, plate.rows, plate.columns, plate.most_fields
            return _OverviewPath(source, catalog.remember(what, make, lambda _: _size(plate)))
        except MetadataError as error:
            return UnreadablePath(str(error), DatasetPath(), group.modified_ns)

    if is_plate(group):
        path.unlisted = {name: functools.partial(opened, name) for name in (*LISTED, MEASURED)}
    return path


def _plate_at(source: Source, key: str) -> Plate:
    if not (isinstance(group := source.catalog.node(key), Group) and is_plate(group)):
        raise MetadataError("it is no longer a plate")
    return Plate.of(source.catalog, key, group)


def _size(plate: Plate) -> int:
    return _WELL_BYTES * len(plate.wells)


class _OverviewPath(ArrayPath):
    """Its levels are its members, as an image's are."""

    def members(self) -> Mapping[str, Blob | None]:
        return dict.fromkeys(map(str, range(1 + len(self.array.coarser_levels()))))

    def member(self, name: str) -> ArrayPath | None:
        if not (name.isdigit() and name in self.members()):
            return None
        return ArrayPath(self.source, (self.array, *self.array.coarser_levels())[int(name)])


class PlateImagesPath(DatasetPath):
    """Every field, by a name such as `B03_field0`."""

    source: Source

    def __init__(self, source: Source, plate: Plate, top: DatasetPath) -> None:
        self.source, self.modified_ns = source, plate.modified_ns
        self._plate, self._top = plate, top

    def targets(self) -> dict[str, str]:
        """By name, each field's path below the plate. Reads the metadata of every well."""
        current_job().before_waiting()
        catalog, found = self.source.catalog, dict[str, dict[str, str]]()
        wells = self._wells()
        catalog.engine.workers.run_all(
            lambda name: found.__setitem__(name, self._targets_in(name, wells[name])),
            list(wells),
            waits=catalog.store.waits,
        )
        return {name: target for well in wells for name, target in found[well].items()}

    def target(self, name: str) -> str | None:
        """Reads the metadata of one well."""
        well_name = name.partition("_field")[0]
        well = self._wells().get(well_name)
        return self._targets_in(well_name, well).get(name) if well else None

    def members(self) -> Mapping[str, Blob | None]:
        return dict.fromkeys(self.targets())

    def member(self, name: str) -> DatasetPath | None:
        return follow(self._top, target.split("/")) if (target := self.target(name)) else None

    def view(self, name: str) -> DatasetPath:
        raise self.no_such_field()

    def no_such_field(self) -> NoSuchPathError:
        example = next(iter(self._wells()))
        return NoSuchPathError(f"the plate has no such field; they are named like {example}_field0")

    def _wells(self) -> dict[str, Well]:
        plate = self._plate
        what = "well names", plate.path, plate.wells, plate.rows, plate.columns
        return plate.catalog.remember(what, lambda: name_wells(plate), lambda _: _size(plate))

    def _targets_in(self, well_name: str, well: Well) -> dict[str, str]:
        """A well that cannot be read spares the others."""
        try:
            found = self._plate.fields_of(well)
        except MetadataError as error:
            log.warning("%s/ leaves out a well: %s", IMAGES, error)
            return {}
        listing = self.source.catalog.list(self._plate.key_of(well)) if found else None
        return {
            names.as_file_name(_field_name(well_name, field)): f"{well.path}/{field.path}"
            for field in found
            if listing is None or field.path.partition("/")[0] in listing.folders
        }


def name_wells(plate: Plate) -> dict[str, Well]:
    """`B03`, as on the bench, and so that they sort. Odd names give way to `row2_column3`."""
    width = max(2, *map(len, plate.columns))
    columns = [name.zfill(width) if name.isdigit() else f"_{name}" for name in plate.columns]
    rows = [name + "_" * name[-1:].isdigit() for name in plate.rows]
    named = {(rows[w.row] + columns[w.column]).replace("__", "_"): w for w in plate.wells}
    are_fit = all(len(n) <= 40 and names.as_file_name(n) == n and "_field" not in n for n in named)
    if are_fit and len(named) == len(plate.wells):
        return named
    return {f"row{well.row}_column{well.column}": well for well in plate.wells}


def _field_name(well_name: str, field: Field) -> str:
    return f"{well_name}_field{'' if field.path.isdigit() else '_'}{field.path}"
