"""An array's `data.csv`, made by the tables' renderer. Importing this loads pyarrow."""

import math
import time
from typing import NamedTuple

from fsmount.paths.base import Source
from fsmount.store.arrays import Array, bands
from fsmount.store.arrays.modified import modified_ns
from fsmount.store.conventions.geo.metadata import grid_mapping_of
from fsmount.store.conventions.labelled.coding import coding, physical
from fsmount.store.conventions.labelled.labels import name_of, with_labels
from fsmount.store.conventions.labelled.measures import Measure
from fsmount.store.conventions.labelled.sheet import Sheet, SheetTable, Survey
from fsmount.store.location import derive_key
from fsmount.store.reading.served import expire_outdated
from fsmount.tree.arrays.sheet import CELL_KINDS
from fsmount.tree.nodes import File
from fsmount.tree.tables.rendered import rendered_file


class _Surveyed(NamedTuple):
    survey: Survey
    seconds: float


def sheet_file(source: Source, array: Array, name: str) -> File:
    """Reads the values, or sees that they have not changed, since they are its identity."""
    sheet = _sheet_of(array)
    arrays = [each for each in (*sheet.columns.values(), sheet.across) if each]
    table = SheetTable(sheet, _survey(source, sheet, arrays))
    file = rendered_file(table, name.removeprefix("data."))
    file.sources = table.origin.sources
    times = map(modified_ns, table.origin.generations)
    file.modified_ns = max([file.modified_ns, *times, *array.engine.times_of_wholes(file.sources)])
    return file


def _sheet_of(array: Array) -> Sheet:
    if bands.are_packed_apart(array.description):
        array = physical(array)
    name, (down, *across) = name_of(array), array.description.names
    found = with_labels(array).arrays
    labels = {key: each for key, each in found.items() if each.dtype.kind in CELL_KINDS}
    columns: dict[str, Array | None] = {down: labels.get(down)}
    if not across:
        mapping = grid_mapping_of(array.description)
        beside = (key for key in found[name].description.companions if key in labels)
        is_column = {key: labels[key].description.names in ((), (down,)) for key in beside}
        columns |= {key: labels[key] for key, fits in is_column.items() if fits and key != mapping}
    return Sheet(columns | {name: array}, labels.get(across[0]) if across else None)


def _survey(source: Source, sheet: Sheet, arrays: list[Array]) -> Survey:
    """As fresh as an open of the array's other files would be."""
    engine, origin = arrays[0].engine, sheet.origin
    meanings = [(a.key, Measure.of(a.description), repr(coding(a.description))) for a in arrays]
    key = derive_key("survey", list(sheet.columns), meanings)
    # One that took longer than `ttl` must still last from the lookup to the open.
    earlier = engine.metadata.get_nowait(key, not_before=-math.inf)
    is_cheap = not origin.is_remote and engine.ttl < math.inf
    age = 0 if source.options.can_write or is_cheap else engine.ttl
    engine.expire(origin.sources, older_than=age and age + (earlier.seconds if earlier else 0))
    expire_outdated(origin.generations)

    def survey() -> _Surveyed:
        started = time.monotonic()
        return _Surveyed(sheet.survey(), time.monotonic() - started)

    not_before = engine.not_before(origin.sources)
    found = engine.metadata.get(key, survey, not_before=not_before, size=lambda s: s.survey.nbytes)
    return found.survey
