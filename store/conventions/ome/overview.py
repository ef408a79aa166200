"""A plate as one array: each well in its row and column, and its fields side by side in it.

A plate can have thousands of fields, each with metadata of its own. So the grid is worked out from
the first, and any other is opened, and checked against that one, when a read comes to it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from fsmount.store.arrays import Array, Axis, Description, picture
from fsmount.store.arrays.modified import Whole, modified_ns
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.views import reduce
from fsmount.store.arrays.views.sparse_grid import SparseGrid
from fsmount.store.conventions.ome.plates import Field, Plate, Well
from fsmount.store.errors import MetadataError
from fsmount.store.location import derive_key, join
from fsmount.store.runtime.jobs import current_job

T = TypeVar("T")
R = TypeVar("R")

OVERVIEW, MEASURED = "overview", "overview_measured"
_FEW_FIELDS = 8
"""A plate with no more is always measured."""
_MOST_FIELDS_IN_A_WELL = 10_000
_SCALE_TOLERANCE = 1e-3
_CURE = f"{MEASURED}/ opens every field first, and makes room for all"


@dataclass(frozen=True)
class _Layout:
    plate: Plate
    model: MultiscaleImage
    """The first field. It gives the axes, the calibration, the channels and the levels."""
    cell: tuple[int, ...]
    """The room that each field has."""
    fields: int
    """The most in a well."""

    @functools.cached_property
    def plane(self) -> tuple[int, int]:
        *_, y, x = picture.space_order_by_name(self.model.description)
        return y, x

    @property
    def in_a_well(self) -> tuple[int, int]:
        across = math.isqrt(self.fields - 1) + 1
        return -(-self.fields // across), across

    def field_at(self, down: int, across: int) -> MultiscaleImage | None:
        (row, y), (column, x) = map(divmod, (down, across), self.in_a_well)
        well, number = self.plate.by_place.get((row, column)), y * self.in_a_well[1] + x
        shown = _first_acquisition(self.plate, well) if well else []
        if well and len(shown) > math.prod(self.in_a_well):
            where = self.plate.catalog.store.describe(self.plate.key_of(well))
            raise MetadataError(f"{where} has more than the {self.fields} fields stated; {_CURE}")
        field = _open(self.plate, well, shown[number]) if well and number < len(shown) else None
        if field:
            _require_alike(field, self.model)
            if any(map(int.__gt__, field.shape, self.cell)):
                shapes = f"{list(field.shape)}, and {self.model.path} only {list(self.cell)}"
                raise MetadataError(f"the field {field.path} has the shape {shapes}; {_CURE}")
        return field


class Overview(SparseGrid):
    def __init__(self, layout: _Layout, model: Array, level: int = 0) -> None:
        """`model` is that `level` of the layout's."""
        self._layout, self._model, self._level = layout, model, level
        plate, finest = layout.plate, layout.model
        self._factors = [*map(_factor, finest.description.axes, model.description.axes)]
        counts = dict(zip(layout.plane, layout.in_a_well, strict=True))
        counts[layout.plane[0]] *= len(plate.rows)
        counts[layout.plane[1]] *= len(plate.columns)
        cell = [size / factor for size, factor in zip(layout.cell, self._factors, strict=True)]
        if layout.cell == finest.shape:  # however the writer rounded the other axes
            cell = [cell[at] if at in counts else size for at, size in enumerate(model.shape)]
        whole = plate.catalog.store.location(plate.path)
        for generation in finest.origin.generations:
            dated = Whole(generation, plate.path, len(plate.wells) * layout.fields)
            finest.engine.note_changes_within(whole, functools.partial(modified_ns, dated))
        origin = replace(
            model.origin,
            sources=finest.origin.sources | {whole},
            modified_ns=max(finest.origin.modified_ns, plate.modified_ns),
        )
        grid = plate.wells, counts, layout.fields, layout.cell
        key = derive_key(OVERVIEW, whole, model.key, grid)
        super().__init__(_describe(layout, model), origin, key, model, cell, counts)

    def coarser_levels(self) -> tuple[Array, ...]:
        if self._level:
            return ()
        levels = enumerate(self._layout.model.coarser_levels(), 1)
        return tuple(Overview(self._layout, model, level) for level, model in levels)

    def why_read_only(self) -> str:
        return "it is the overview of a plate; save in one of its fields, under images/"

    def array_at(self, place: Sequence[int]) -> Array | None:
        field = self._layout.field_at(*(place[at] for at in self._layout.plane))
        if field is None or not self._level:
            return field
        for path in field.level_paths[self._level :][:1]:
            level = self._layout.plate.catalog.open(join(field.path, path))
            if isinstance(level, Array) and not _difference(level, self._model):
                factors = map(_factor, field.description.axes, level.description.axes)
                if [*map(round, factors)] == [*map(round, self._factors)]:
                    return level
        if any(abs(factor - round(factor)) > 0.05 for factor in self._factors):
            raise MetadataError(f"the field {field.path} has other levels than the first")
        return reduce.downsample(field, [round(factor) for factor in self._factors])


def overview_of(plate: Plate, *, is_measured: bool) -> Overview:
    """Raises `MetadataError`, saying why the plate has none."""
    wells_fields = functools.partial(_first_acquisition, plate)
    found = (_open(plate, well, field) for well in plate.wells for field in wells_fields(well))
    if (model := next(filter(None, found), None)) is None:
        raise MetadataError("none of the plate's wells has a field")
    if len(picture.space_order_by_name(model.description)) < 2 or 0 in model.shape:
        raise MetadataError(f"the field {model.path} has no plane to lay out")
    most, cell = plate.most_fields, model.shape
    if is_measured or not most or most * len(plate.wells) <= _FEW_FIELDS:
        by_well = zip(plate.wells, _for_all(plate, wells_fields, plate.wells), strict=True)
        every = [(well, field) for well, shown in by_well for field in shown]
        most = max(len(wells_fields(well)) for well in plate.wells)
        if is_measured or len(every) <= _FEW_FIELDS:

            def measure(place: tuple[Well, Field]) -> tuple[int, ...]:
                field = _open(plate, *place) or model
                _require_alike(field, model)
                return field.shape

            cell = tuple(map(max, zip(*_for_all(plate, measure, every), strict=True)))
    if most > _MOST_FIELDS_IN_A_WELL:
        raise MetadataError(f"{most} fields in a well are over the limit of 10,000")
    return Overview(_Layout(plate, model, cell, most), model)


def _for_all(plate: Plate, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    current_job().before_waiting()
    results: dict[int, R] = {}
    plate.catalog.engine.workers.run_all(
        lambda at: results.__setitem__(at, work(items[at])),
        range(len(items)),
        waits=plate.catalog.store.waits,
    )
    return [results[at] for at in range(len(items))]


def _first_acquisition(plate: Plate, well: Well) -> list[Field]:
    """A later one shows the same places again, often with other stains."""
    found = plate.fields_of(well)
    first = min((field.acquisition for field in found), default=0)
    return [field for field in found if field.acquisition == first]


def _open(plate: Plate, well: Well, field: Field) -> MultiscaleImage | None:
    catalog, key = plate.catalog, plate.key_of(well, field)
    if catalog.node(key) is None:
        return None
    if not isinstance(image := catalog.open(key), MultiscaleImage):
        why = "".join(f": {note}" for note in getattr(image, "notes", ()))
        raise MetadataError(f"the field {catalog.store.describe(key)} is no image{why}")
    return image


def _require_alike(field: MultiscaleImage, model: MultiscaleImage) -> None:
    if what := _difference(field, model):
        raise MetadataError(
            f"the fields {model.path} and {field.path} differ in their {what}, so the plate is "
            "not one array; images/ has each field"
        )


def _difference(field: Array, model: Array) -> str | None:
    """What, apart from its size, makes one header untrue of both."""
    if field.dtype != model.dtype:
        return "dtype"
    if field.description.names != model.description.names:
        return "axes"
    channels = ([c.name for c in picture.channels_of(each.description)] for each in (field, model))
    if next(channels) != next(channels):
        return "channels"
    for own, other in zip(field.description.axes, model.description.axes, strict=True):
        is_alike = math.isclose(own.scale or 0, other.scale or 0, rel_tol=_SCALE_TOLERANCE)
        if own.size > 1 and not (is_alike and own.unit == other.unit):
            return f"step along {own.name}"
    return None


def _factor(full: Axis, coarse: Axis) -> float:
    """From the scales where they explain the sizes, as the sizes are rounded."""
    factor = round(abs(coarse.scale / full.scale), 6) if coarse.scale and full.scale else 0
    is_explained = factor >= 1 and abs(full.size / factor - coarse.size) < 1
    return factor if is_explained else full.size / coarse.size


def _describe(layout: _Layout, model: Array) -> Description:
    """With the sizes of one field. Positions count from the plate's corner, not the stage's."""
    described, plate = model.description, layout.plate
    axes = list(described.axes)
    for at in layout.plane:
        corner = layout.model.description.axes[at].origin or 0.0
        axes[at] = replace(axes[at], origin=(axes[at].origin or 0.0) - corner)
    grid = {
        "rows": list(plate.rows),
        "columns": list(plate.columns),
        "fields_in_a_well": list(layout.in_a_well),
        "field_shape": list(layout.cell),
    }
    note = "fields lie side by side in their stored order, and not at their stage positions"
    return Description(
        tuple(axes),
        described.dtype,
        {"plate_overview": grid},
        is_label=described.is_label,
        storage=described.storage,
        notes=(note,),
        only_channel=described.only_channel,
    )
