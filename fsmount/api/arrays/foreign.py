"""What xarray, pandas and masked arrays say of their values, in the engine's terms."""

import contextlib
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fsmount.store.arrays import Array, Description, cf
from fsmount.store.arrays.casts import as_values
from fsmount.store.arrays.georeference import Georeference
from fsmount.store.arrays.literal import LiteralArray
from fsmount.store.arrays.variables import CoordinateVariable
from fsmount.store.arrays.views import index, values
from fsmount.store.conventions.geo.metadata import crs_in, grid_mapping_of
from fsmount.store.conventions.labelled import coding
from fsmount.store.errors import ViewError
from fsmount.store.runtime.engine import Engine


class Labelled(NamedTuple):
    array: Array
    is_decoded: bool = False
    """A reader has made physical values of it."""


def taken(value: Any, target: Array) -> Labelled | np.ndarray:
    """In memory. It is labelled if it says more than stored numbers do.

    What then has no axis names gets those of the target's last axes.
    """
    engine, names = target.engine, target.description.names
    if isinstance(getattr(value, "dims", None), tuple):
        return Labelled(_from_xarray(value, engine), "dtype" in getattr(value, "encoding", ()))
    pandas = sys.modules.get("pandas")
    is_pandas = pandas and isinstance(value, pandas.Series | pandas.DataFrame)
    if is_pandas and all(labels.name in names for labels in value.axes):
        array = _literal(engine, value, [labels.name for labels in value.axes], value.attrs)
        indexes = {a.name: _literal(engine, a.values, [a.name], {}) for a in value.axes}
        return Labelled(_with_coordinates(array, indexes))
    if isinstance(value, list | tuple):
        _refuse_labels_in(value, target)
        value = as_values(value, target.dtype)
    found = np.asanyarray(value)
    is_masked = isinstance(found, np.ma.MaskedArray)
    stated = getattr(value, "attrs", None)  # of zarr and h5py, which decode nothing
    attributes = dict(stated) if isinstance(stated, Mapping) else {}
    is_coded = not attributes.keys().isdisjoint((*cf.PACKING, *cf.MISSING))
    is_time = found.dtype.kind in "Mm" and target.dtype.kind in "iuf"
    if found.ndim <= len(names) and (
        is_coded or is_time or (is_masked and found.dtype.kind == "f")
    ):
        own = names[len(names) - found.ndim :]
        return Labelled(_literal(engine, found, own, attributes), is_masked)
    return _unmasked(found, target)


def _refuse_labels_in(items: Sequence[Any], target: Array) -> None:
    """NumPy would make plain numbers of them, whatever their packing and order."""
    is_labelled = items and (hasattr(items[0], "to_xarray") or hasattr(items[0], "dims"))
    axes = target.description.axes[1:]
    if is_labelled and (coding.packing(target.description) or any(a.coordinate for a in axes)):
        raise ViewError("a list of labelled arrays loses its labels; stack them first")


def _unmasked(value: Any, target: Array) -> np.ndarray:
    """Stored numbers, with the target's missing value for those that are masked."""
    if not np.ma.is_masked(value):
        return np.asarray(value)
    code = coding.stand_in(values.with_one_missing_value(target).description)
    if code is None:
        raise ViewError("a value is masked, and the array has no _FillValue")
    return np.where(value.mask, np.asarray(code).astype(target.dtype), value.data)


def _from_xarray(value: Any, engine: Engine) -> Array:
    def variable(each: Any) -> Array:
        attributes = _attributes_after_decoding(each.attrs, each.encoding)
        return _literal(engine, each.values, list(map(str, each.dims)), attributes)

    coordinates = {str(name): variable(each) for name, each in getattr(value, "coords", {}).items()}
    array = _with_coordinates(variable(value), coordinates)
    old = array.description
    mapping = old.companions.get(grid_mapping_of(old) or "")
    crs = crs_in((mapping.description if mapping else old).attributes)
    return index.redescribe(array, replace(old, georeference=Georeference(crs)))


def _attributes_after_decoding(
    stated: Mapping[str, Any], encoding: Mapping[str, Any]
) -> dict[str, Any]:
    """xarray leaves a valid range in stored numbers, and unapplied. Arithmetic drops `encoding`,
    and the range is then one of other numbers.
    """
    attributes = _plain(stated) | {k: encoding[k] for k in ["grid_mapping"] if k in encoding}
    if not attributes.keys().isdisjoint((*cf.PACKING, *cf.MISSING)):
        return attributes
    ranges = {name: attributes.pop(name) for name in cf.VALID if name in attributes}
    if ranges and "dtype" in encoding:
        packing = _plain({name: encoding[name] for name in cf.PACKING if name in encoding})
        stored = cf.with_missing_value(
            Description((), np.dtype(encoding["dtype"]), ranges | packing)
        )
        if valid := stored.valid_range:
            scale, offset = coding.packing(stored) or (1, 0)
            margin = 0.5 if stored.dtype.kind in "iu" else 0
            ends = valid[0] - margin, valid[1] + margin
            attributes["valid_range"] = sorted(end * scale + offset for end in ends)
    return attributes


def _plain(stated: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON would have them."""
    numpy = np.ndarray | np.generic
    return {name: v.tolist() if isinstance(v, numpy) else v for name, v in stated.items()}


def _literal(engine: Engine, given: Any, names: Sequence[str], stated: Mapping[str, Any]) -> Array:
    found, attributes = np.asanyarray(given), _plain(stated)
    if isinstance(found, np.ma.MaskedArray):
        found = found.filled(np.nan if found.dtype.kind == "f" else None)
    if found.dtype == object and found.size:
        found, counted = _without_objects(found)
        attributes |= counted
    found = (
        np.asarray(found, found.dtype.newbyteorder("<")) if found.dtype.byteorder == ">" else found
    )
    array = LiteralArray(engine, found, names, attributes, uuid.uuid4().hex)
    missing = cf.missing_value(attributes.get("_FillValue"), found.dtype)
    description = cf.with_missing_value(replace(array.description, missing_value=missing))
    return values.with_meant_sign(index.redescribe(array, description))


def _without_objects(objects: np.ndarray) -> tuple[np.ndarray, dict[str, str]]:
    """Text as text, and cftime's dates as counts, with the attributes that those need."""
    if all(isinstance(each, str) for each in objects.flat):
        return objects.astype(np.dtypes.StringDType()), {}
    if calendar := getattr(objects.flat[0], "calendar", None):
        import cftime

        counted = {"units": "microseconds since 1970-01-01", "calendar": calendar}
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            return np.asarray(cftime.date2num(objects, **counted), np.int64), counted
    return objects, {}


def _with_coordinates(array: Array, coordinates: Mapping[str, Array]) -> Array:
    old = array.description
    axes = tuple(
        replace(axis, coordinate=CoordinateVariable(coordinates[axis.name]))
        if axis.name in coordinates and coordinates[axis.name].description.names == (axis.name,)
        else axis
        for axis in old.axes
    )
    companions = {name: each for name, each in coordinates.items() if name not in old.names}
    return index.redescribe(array, replace(old, axes=axes, companions=companions))
