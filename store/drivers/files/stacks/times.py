"""NetCDF files that follow one another in time, as one xarray group."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fsmount.store.arrays import Array, Description, cf, everything
from fsmount.store.arrays.blocks import blocks
from fsmount.store.arrays.description import make_axes
from fsmount.store.arrays.literal import LiteralArray
from fsmount.store.arrays.views import index
from fsmount.store.arrays.views.mosaic import Mosaic
from fsmount.store.arrays.views.numpy_index import new_axis
from fsmount.store.arrays.views.values import FLOAT64
from fsmount.store.conventions.cf_times import counts_time
from fsmount.store.conventions.labelled import coding
from fsmount.store.conventions.labelled.joined_axes import shared_description
from fsmount.store.conventions.labelled.measures import Measure, MismatchError
from fsmount.store.conventions.xarray import open_variables
from fsmount.store.drivers.files import formats
from fsmount.store.drivers.files.stacks.base import Stack, StackedArray
from fsmount.store.errors import InexactValueError, MetadataError, ViewError
from fsmount.store.group import Group

MOST_FILES = 20_000
_FORMAT = "netcdf files"
_OPENED_AT_ONCE = 32
_VARIABLE_BYTES = 6 << 10
_ALWAYS_COMPARED_BYTES, _DIGESTED_BYTES = 256 << 10, 4 << 20


class _File(NamedTuple):
    name: str
    attributes: Mapping[str, Any]
    arrays: dict[str, Array]
    """With the time axis, also where time was a scalar."""
    time: str
    """The coordinate's name, and its axis's."""
    places: frozenset[str]
    """The variables that say where values lie."""
    digests: dict[str, bytes]
    """Of the small ones that do not vary in time."""
    notes: tuple[str, ...]


class _Joined(NamedTuple):
    attributes: dict[str, Any]
    arrays: dict[str, Array]
    notes: list[str]


class Times(Stack):
    def node(self, path: str) -> StackedArray | Group:
        each_bytes = _VARIABLE_BYTES * len(self.names)
        joined = self.learnt("joined", self._join, lambda found: each_bytes * len(found.arrays))
        if path:
            values = joined.arrays[path]
            return StackedArray(values, _as_stored(values.description, len(self.names)), self, path)
        group = self.group(_FORMAT, joined.attributes, joined.arrays, joined.notes)
        return replace(group, modified_ns=self.modified_ns)

    def _join(self) -> _Joined:
        if len(self.names) > MOST_FILES:
            raise MetadataError(f"a stack may have at most {MOST_FILES} NetCDF files")
        opened: dict[str, _File] = {}
        self.engine.workers.run_all(
            lambda name: opened.setdefault(name, self._open(name)),
            self.names,
            waits=self.waits,
            width=_OPENED_AT_ONCE,
        )
        runs = [_in_time_order([opened[name] for name in run]) for run in self.series.runs]
        arrays, notes = dict[str, Array](), [*self.series.notes]
        for run in runs:
            for name, array in self._join_run(run, notes).items():
                other = arrays.setdefault(name, array)
                is_data = run[0].time in array.description.names and name not in run[0].places
                if other is not array and (is_data or not _are_equal(array, other)):
                    raise MetadataError(
                        f"{run[0].name} starts another series than {runs[0][0].name}, with "
                        f"another {name}; give each series a folder of its own"
                    )
        shared = {
            name: value
            for name, value in runs[0][0].attributes.items()
            if all(repr(file.attributes.get(name)) == repr(value) for file in opened.values())
        }
        omitted = {"fsmount_omitted": "\n".join(notes)} if notes else {}
        return _Joined(shared | omitted, arrays, notes)

    @staticmethod
    def _join_run(files: Sequence[_File], notes: list[str]) -> dict[str, Array]:
        first, arrays = files[0], {}
        notes += first.notes
        for name in dict.fromkeys(name for file in files for name in file.arrays):
            try:
                arrays[name] = _across(files, name)
            except _UnlikeError as error:
                if name in first.places:
                    raise MetadataError(f"the files are not on one grid: {error}") from None
                notes.append(f"{name} is left out: {error}")
        time = arrays[first.time].description
        for name in arrays.keys() & cf.named_in(time.attributes, *cf.BOUNDS):
            if Measure.of(arrays[name].description) != (measure := Measure.of(time)):
                like = Description((), FLOAT64, measure.attributes)
                arrays[name] = coding.recoded(arrays[name], like)
        varying = (n for n, array in arrays.items() if first.time in array.description.names)
        if first.places.issuperset(varying):
            raise MetadataError("; ".join(["no variable runs through all of the files", *notes]))
        return arrays

    def _open(self, name: str) -> _File:
        catalog = formats.open_file(file := self.file_named(name))
        group = catalog.open("")
        found = open_variables(catalog, "", group) if isinstance(group, Group) else None
        arrays = dict(found.arrays) if found else {}
        dated = [n for n, array in arrays.items() if counts_time(array.description.attributes)]
        times = [n for n in dated if arrays[n].description.names == (n,)]
        times = times or [n for n in dated if not arrays[n].shape]
        if not found or not (times := [n for n in times if n == "time"] or times) or times[1:]:
            raise file.refusal(
                "it does not have one time coordinate with units such as 'days since 2000-01-01', "
                "by which to order the files; cdo -r copy gives an absolute time axis those"
            )
        time = times[0]
        bounds = cf.named_in(arrays[time].description.attributes, *cf.BOUNDS)
        if not arrays[time].shape:
            for each in arrays.keys() & {time, *bounds, *found.data}:
                arrays[each] = new_axis(arrays[each], 0, time)
        if not arrays[time].shape[0]:
            raise file.refusal("it has no time steps")
        measure = Measure.of(arrays[time].description).attributes
        for each in arrays.keys() & {time, *bounds}:
            arrays[each] = _in_memory(arrays[each], measure)
        digests = {
            each: _digest(array)
            for each, array in arrays.items()
            if time not in array.description.names
            and array.description.nbytes <= _ALWAYS_COMPARED_BYTES
        }
        places = frozenset(arrays.keys() - found.data.keys())
        return _File(name, found.attributes, arrays, time, places, digests, found.notes)


class _UnlikeError(Exception):
    """A variable is not the same kind of thing in all files."""


def _in_memory(array: Array, measure: Mapping[str, Any]) -> Array:
    """Bounds are in their coordinate's units, and need not say so."""
    own, values = array.description, array.read(everything(array.shape))
    attributes = {**measure, **own.attributes}
    literal = LiteralArray(array.engine, values.copy(), own.names, attributes, array.key)
    return index.redescribe(literal, replace(literal.description, missing_value=own.missing_value))


def _in_time_order(files: Sequence[_File]) -> list[_File]:
    first, spans = files[0], []
    measure = Measure.of(first.arrays[first.time].description)
    for file in files:
        if file.time != first.time:
            raise MetadataError(f"time is {first.time} in {first.name}, {file.time} in {file.name}")
        time = file.arrays[file.time]
        counts, is_missing = coding.read_physical(time, everything(time.shape))
        try:
            convert = Measure.of(time.description).conversion_to(measure)
        except (MismatchError, ViewError) as error:
            raise MetadataError(f"{first.name} and {file.name} differ in time: {error}") from None
        counts = convert(counts) if convert else counts
        if is_missing.any() or (counts[1:] <= counts[:-1]).any():
            raise MetadataError(f"the times in {file.name} do not rise")
        spans.append((counts[0], counts[-1], file))
    spans.sort(key=lambda span: span[0])
    for (_, end, earlier), (start, _, later) in itertools.pairwise(spans):
        if start <= end:
            when = coding.spell(start, measure)
            raise MetadataError(f"{earlier.name} and {later.name} overlap in time, from {when}")
    return [file for _, _, file in spans]


def _across(files: Sequence[_File], name: str) -> Array:
    if lacking := next((file for file in files if name not in file.arrays), None):
        raise _UnlikeError(f"{lacking.name} has no {name}")
    first, time = files[0], files[0].time
    layers = [file.arrays[name] for file in files]
    sizes = [[(a.name, a.name == time or a.size) for a in each.description.axes] for each in layers]
    if other := next((f for f, own in zip(files, sizes, strict=True) if own != sizes[0]), None):
        raise _UnlikeError(f"{name} has other dimensions in {other.name} than in {first.name}")
    if time not in (names := layers[0].description.names):
        _require_constant(files, name)
        return layers[0]
    try:
        layers = coding.alike(layers)
    except (MismatchError, ViewError, InexactValueError) as error:
        raise _UnlikeError(f"{name} means something else in one of the files: {error}") from None
    along = names.index(time)
    *starts, size = [0, *itertools.accumulate(layer.shape[along] for layer in layers)]
    axes = [replace(a, size=size) if a.name == time else a for a in layers[0].description.axes]
    corners = [[start * (at == along) for at in range(len(names))] for start in starts]
    joined = Mosaic(layers, corners, shared_description(layers, axes))
    return joined if joined.origin.sources else _in_memory(joined, {})


def _require_constant(files: Sequence[_File], name: str) -> None:
    """Of a large one, such as a curvilinear grid, only the first and the last are compared."""
    first, last = files[0], files[-1]
    measure = Measure.of(first.arrays[name].description)
    for file in files:
        if not (own := Measure.of(file.arrays[name].description)).is_same(measure):
            raise _UnlikeError(f"{name} is in {measure} in {first.name}, and {own} in {file.name}")
    if name in first.digests:
        other = next(
            (file for file in files if file.digests.get(name) != first.digests[name]), None
        )
    else:
        other = None if _are_equal(last.arrays[name], first.arrays[name]) else last
    if other:
        raise _UnlikeError(f"{name} differs between {first.name} and {other.name}")


def _are_equal(one: Array, other: Array) -> bool:
    measures = [Measure.of(each.description) for each in (one, other)]
    is_alike = one.description.names == other.description.names and Measure.is_same(*measures)
    return is_alike and _digest(one) == _digest(other)


def _digest(array: Array) -> bytes:
    """Of its values, whatever their units. A grid mapping's meaning is in its attributes."""
    own, digest = array.description, hashlib.blake2b()
    is_mapping = not own.attributes.keys().isdisjoint(("grid_mapping_name", "crs_wkt"))
    stated = sorted(own.attributes.items()) if is_mapping else None
    digest.update(repr((stated, coding.coding(own))).encode())
    rows = replace(own, axes=tuple(replace(axis, chunk=1) for axis in own.axes))  # in C order
    for box in () if is_mapping else blocks(rows, _DIGESTED_BYTES):
        values = array.read(box)
        digest.update(repr(values.tolist()).encode() if own.dtype.hasobject else values.tobytes())
    return digest.digest()


def _as_stored(own: Description, files: int) -> Description:
    """The conventions apply to the stack anew."""
    axes = make_axes(own.shape, [axis.chunk for axis in own.axes], own.names)
    storage = {"format": _FORMAT, "shape": [*own.shape], "files": files}
    plain = replace(own, axes=axes, companions={}, georeference=None, notes=(), storage=storage)
    return replace(plain, names_are_stated=True)
