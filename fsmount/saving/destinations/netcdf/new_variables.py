"""Variables that a saved NetCDF file adds to its group."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.saving.destinations.netcdf.fitting import are_same, as_stored, stage_values
from fsmount.store.arrays import Array, Axis
from fsmount.store.arrays.description import make_axes
from fsmount.store.catalog import Catalog
from fsmount.store.drivers.zarr import documents as zarr
from fsmount.store.location import OURS, join
from fsmount.store.writing import new_nodes
from fsmount.store.writing.transactions.transaction import Transaction


def stage_variable(
    transaction: Transaction,
    catalog: Catalog,
    group: str,
    name: str,
    value: Array,
    axes: Mapping[str, Axis],
) -> None:
    """As xarray would store it. `axes` are those of the group."""
    described, path = value.description, join(group, name)
    listing = catalog.list(group)
    if not listing or name in listing.folders or name in listing.files or name.startswith(OURS):
        raise RefusedSaveError(f"{name} cannot be a new variable, as that name is taken")
    for axis in described.axes:
        if (own := axes.get(axis.name)) and own.size != axis.size:
            raise RefusedSaveError(f"{name} has {axis.name} {axis.size} instead of {own.size}")
    version, missing = new_nodes.version_beside(listing), described.missing_value
    is_text = value.dtype.kind in "UT" or "_Encoding" in described.attributes
    dtype = np.dtypes.StringDType() if is_text else value.dtype
    stated = {k: v for k, v in described.attributes.items() if k[0] != "_" or k == "_Unsigned"}
    if are_same(stated.get("missing_value"), missing):
        stated.pop("missing_value", None)
    if missing is not None and (version == 3 or missing == 0):
        stated["_FillValue"] = _spelled(missing, version)
    plain = make_axes(value.shape, value.shape, described.names)
    plain = tuple(replace(axis, role=axes.get(axis.name, axis).role) for axis in plain)
    documents = zarr.array_documents(version, value.shape, dtype, plain, stated, fill=missing)
    array = zarr.open_new_array(catalog, path, documents)
    transaction.create(array)
    new_nodes.put_new_nodes(transaction, catalog, {path: documents})
    stage_values(as_stored(value, array) if is_text else value, array, transaction)


def _spelled(missing: Any, version: int) -> Any:
    if version == 3 and missing.dtype.kind == "f":
        return base64.b64encode(np.float64(missing).tobytes()).decode()
    return missing.item()
