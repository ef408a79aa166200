"""Arrays in NetCDF's terms: its names, its types, coordinate variables and attributes."""

import contextlib
import functools
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fsmount.formats import attributes, encoded, limits
from fsmount.formats.layout import NotOfferedError, round_up
from fsmount.formats.netcdf.transforms import LateTransform
from fsmount.store.arrays import Array, Axis, Description, Role, cf, variables
from fsmount.store.arrays.casts import exact_cast, saturating_cast
from fsmount.store.arrays.units import pascals_per
from fsmount.store.arrays.variables import Variables
from fsmount.store.arrays.views import index
from fsmount.store.arrays.views.values import FLOAT64, exact
from fsmount.store.conventions.cf_times import counts_time
from fsmount.store.conventions.geo import variables as geo
from fsmount.store.errors import InexactValueError

# Without CDF-5's small unsigned types: widened, they are open to every reader.
_DTYPES = ("int8", "int16", "int32", "float32", "float64", "int64", "uint64")
_INT32, _INT64, _CHAR = np.dtype("<i4"), np.dtype("<i8"), np.dtype("S1")
_IN_THE_VARIABLES_TYPE = ("missing_value", *cf.RANGES, "flag_values", "flag_masks")
_NOT_IN_NAMES = re.compile(r"^[^A-Za-z0-9_\x80-\U0010ffff]|[\x00-\x1f\x7f/\ud800-\udfff]| \Z")
_LONGEST_NAME_BYTES = 240


@dataclass(frozen=True)
class Variable:
    name: str
    array: Array
    """Its values in the file's type. A string stands for a run of characters."""
    dimensions: tuple[str, ...]
    attributes: Mapping[str, np.ndarray]
    is_data: bool
    source: Array
    """The same values in their own type."""
    transform: LateTransform | None = None

    @property
    def dtype(self) -> np.dtype:
        return _CHAR if self.array.dtype.kind == "S" else self.array.dtype

    @property
    def nbytes(self) -> int:
        return self.array.description.nbytes


@dataclass(frozen=True)
class Model:
    dimensions: Mapping[str, int]
    variables: list[Variable]
    attributes: Mapping[str, np.ndarray]
    records: str | None
    """The dimension that is time, if every variable that has it has it first."""

    def has_records(self, variable: Variable) -> bool:
        return variable.dimensions[:1] == (self.records,)

    def room_for(self, variable: Variable) -> int:
        """The bytes of the variable, or of one record of it. A lone one's are not padded."""
        if not self.has_records(variable):
            return round_up(variable.nbytes, 4)
        nbytes = variable.nbytes // variable.array.shape[0]
        return nbytes if self._has_lone_record_variable else round_up(nbytes, 4)

    @functools.cached_property
    def _has_lone_record_variable(self) -> bool:
        return sum(map(self.has_records, self.variables)) == 1


def of_array(array: Array) -> Model:
    """The array comes last, as `data`, after the coordinates that it has."""
    description = array.description
    name = _unused("data", [*description.names, *description.companions])
    dataset = variables.of_array(_with_level_marked(array), name)
    dataset = _for_readers(dataset, None if description.is_resliced else name)
    builder = _Builder(dataset)
    for other, helper in dataset.arrays.items():
        if other != name:
            builder.add_if_possible(other, helper, is_data=False)
    builder.add(name, dataset.arrays[name], is_data=True)
    # Marked as coordinates, its bounds and grid mapping leave xarray one variable to open.
    named = {
        name,
        *dataset.axes,
        *cf.named_in(dataset.arrays[name].description.attributes, "coordinates"),
    }
    rest = " ".join(other for other in dataset.arrays if other not in named)
    return builder.finish({"coordinates": rest} if rest else {})


def check(array: Array) -> None:
    """Raises as `of_array` would: a coordinate that does not fit is only left out."""
    limits.require_elements(array)
    _in_file_type(array, is_data=True)


def of_dataset(dataset: Variables) -> Model:
    dataset = _for_readers(dataset)
    builder, helpers = _Builder(dataset), set(dataset.coordinates)
    for array in dataset.arrays.values():
        helpers.update(cf.named_in(array.description.attributes, *cf.BOUNDS))
    for name, array in dataset.arrays.items():
        is_data = name not in helpers and bool(array.shape)
        builder.add_if_possible(name, array, is_data=is_data)
    if not builder.variables:
        raise NotOfferedError("NetCDF can hold none of its variables")
    builder.variables.sort(key=lambda variable: (variable.is_data, variable.nbytes, variable.name))
    return builder.finish(dataset.attributes)


def _for_readers(dataset: Variables, reordered: str | None = None) -> Variables:
    dataset = geo.with_rows_and_columns_last(dataset.with_monotonic_longitudes(), also=reordered)
    return geo.placed(dataset, LateTransform)


def _with_level_marked(array: Array) -> Array:
    """CF knows a vertical axis by its unit of pressure, but for CDO a scalar one must say so."""
    companions = dict(array.description.companions)
    for name in companions.keys() & {axis.name for axis in array.description.dropped}:
        own = companions[name].description
        if pascals_per(str(own.attributes.get("units"))):
            marked = replace(own, attributes={"axis": "Z", **own.attributes})
            companions[name] = index.redescribe(companions[name], marked)
    return index.redescribe(array, replace(array.description, companions=companions))


class _Builder:
    def __init__(self, dataset: Variables) -> None:
        self.variables: list[Variable] = []
        self._axes = dataset.axes
        self._names = legal_names([*self._axes, *dataset.arrays])
        self._dimensions: dict[str, int] = {}
        self._omitted: list[str] = []

    def add_if_possible(self, name: str, array: Array, *, is_data: bool) -> None:
        try:
            self.add(name, array, is_data=is_data)
        except NotOfferedError as refusal:
            self._omitted.append(f"{name}: {refusal}")

    def add(self, name: str, array: Array, *, is_data: bool) -> None:
        limits.require_elements(array)  # a length of 0 would mean "unlimited"
        source, array = array, _in_file_type(array, is_data=is_data)
        sizes = {self._names[axis.name]: axis.size for axis in array.description.axes}
        if array.dtype.kind == "S":
            width = array.dtype.itemsize
            sizes[_unused(f"string{width}", self._names.values())] = width
        self._dimensions |= sizes
        described, late = array.description, array.description.attributes.get(geo.GEO_TRANSFORM)
        if late := late if isinstance(late, LateTransform) else None:
            stand_in = {geo.GEO_TRANSFORM: late.stand_in.decode()}
            first = stand_in | {**described.attributes} | stand_in  # as the last may find no room
            described = replace(described, attributes=first)
        packed = _variable_attributes(described)
        self.variables.append(
            Variable(self._names[name], array, tuple(sizes), packed, is_data, source, late)
        )

    def finish(self, stated: Mapping[str, Any]) -> Model:
        omitted = {"fsmount_omitted": "\n".join(self._omitted)} if self._omitted else {}
        packed = _attributes(attributes.for_header(stated) | omitted, None)
        return Model(self._dimensions, self.variables, packed, self._time())

    def _time(self) -> str | None:
        """A microscope's `t` is left alone, as no program that wants records reads its images."""
        later = {name for variable in self.variables for name in variable.dimensions[1:]}
        for name, axis in self._axes.items():
            is_time = (axis.role is Role.TIME and name.lower() != "t") or _counts_time(axis)
            if is_time and self._names[name] in self._dimensions.keys() - later:
                return self._names[name]
        return None


def _counts_time(axis: Axis) -> bool:
    return axis.coordinate is not None and counts_time(axis.coordinate.array.description.attributes)


def _in_file_type(array: Array, *, is_data: bool) -> Array:
    if array.dtype.kind in "SUT" and array.dtype.itemsize:
        return encoded.as_characters(array)
    if array.dtype.kind in "Mm":
        array = encoded.as_counts(array, "NetCDF")
    dtype = limits.file_dtype(array, _DTYPES, "NetCDF")
    # xarray stores most times and indices as int64, which alone would force CDF-5 on the file.
    units = str(array.description.attributes.get("units"))
    if dtype == _INT64 and not is_data and not units.startswith("nanosecond"):
        dtype = FLOAT64
    return exact(array, dtype)


def _variable_attributes(description: Description) -> dict[str, np.ndarray]:
    stated = attributes.for_header(cf.stating_valid_range(description))
    stated.pop("_FillValue", None)
    packed = _attributes(stated, description.dtype)
    packed |= {name: np.array([value]) for name, value in cf.narrow_packing(description).items()}
    if description.missing_value is not None:
        packed["_FillValue"] = np.array([description.missing_value], description.dtype)
    return packed


def _attributes(stated: Mapping[str, Any], own: np.dtype | None) -> dict[str, np.ndarray]:
    names = legal_names(stated)
    return {
        names[name]: _attribute(value, own if name in _IN_THE_VARIABLES_TYPE else None)
        for name, value in stated.items()
    }


def _attribute(value: Any, preferred: np.dtype | None) -> np.ndarray:
    """Numbers in the first type that holds them. Anything but numbers and text becomes JSON."""
    items = value if isinstance(value, list | tuple) else [value]
    if items and all(isinstance(item, int | float | np.number) for item in items):
        numbers = np.array(items)
        dtypes: list[np.dtype] = [FLOAT64] if numbers.dtype.kind == "f" else [_INT32, FLOAT64]
        if preferred is not None and preferred.kind in "iuf":
            if preferred.kind == numbers.dtype.kind == "f":  # rounded as the values were
                return saturating_cast(numbers, preferred)
            dtypes.insert(0, preferred)
        for dtype in dtypes:
            with contextlib.suppress(InexactValueError):
                return exact_cast(numbers, dtype)
    text = value if isinstance(value, str) else attributes.as_json(value)
    return np.frombuffer(text.encode(errors="replace"), _CHAR)


def legal_names(names: Iterable[str]) -> dict[str, str]:
    """A distinct NetCDF name for each. Those that are legal already stay as they are."""
    wanted = {name: _legal(name) for name in names}
    chosen = {name: legal for name, legal in wanted.items() if name == legal}
    for name, legal in wanted.items():
        if name not in chosen:
            chosen[name] = _unused(legal, chosen.values())
    return chosen


def _legal(name: str) -> str:
    composed = unicodedata.normalize("NFC", name).encode(errors="replace")
    return _NOT_IN_NAMES.sub("_", composed[:_LONGEST_NAME_BYTES].decode(errors="ignore")) or "_"


def _unused(name: str, taken: Collection[str]) -> str:
    candidates = (f"{name}_{number}" if number else name for number in itertools.count())
    return next(candidate for candidate in candidates if candidate not in taken)
