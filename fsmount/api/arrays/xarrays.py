"""Variables as a store of xarray's, which then decodes them as it does any other."""

import math
import uuid
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import xarray
from xarray.backends import AbstractDataStore, BackendArray
from xarray.core import indexing

from fsmount.api import session
from fsmount.api.per_process import PerProcess
from fsmount.store.arrays import Array, cf, everything
from fsmount.store.arrays.description import without_marks
from fsmount.store.arrays.variables import Variables
from fsmount.store.arrays.views import numpy_index, values
from fsmount.store.conventions.geo.variables import placed
from fsmount.store.reading.served import read_whole


def dataset_of(handle: PerProcess[Variables], source: str, options: Mapping[str, Any]) -> Any:
    handle = PerProcess(_placed, handle)
    variables = session.opened(handle, source)
    dataset = xarray.open_dataset(_Store(handle, source), engine="store", **options)
    # rioxarray looks for the grid mapping among an array's coordinates.
    named = (
        cf.named_in(a.description.attributes, "grid_mapping") for a in variables.arrays.values()
    )
    return dataset.set_coords([name for names in named for name in names if name in dataset])


def _placed(variables: Variables) -> Variables:
    """xarray can neither slice nor plot longitudes that jump back at the grid's seam."""
    is_wrapped = any(axis.lattice and axis.lattice.period for axis in variables.axes.values())
    return placed(variables.with_monotonic_longitudes() if is_wrapped else variables)


class _Store(AbstractDataStore):
    def __init__(self, handle: PerProcess[Variables], source: str) -> None:
        self._handle, self._source, self._token = handle, source, uuid.uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self._token

    def get_attrs(self) -> dict[str, Any]:
        return _meant(without_marks(self._handle.get().attributes))

    def get_variables(self) -> dict[str, xarray.Variable]:
        return {name: self._variable(name) for name in self._handle.get().arrays}

    def _variable(self, name: str) -> xarray.Variable:
        handle = PerProcess(_member, self._handle, name)
        description = session.opened(handle, self._source).description
        attributes = _meant(cf.without(description, description.layout_attributes).attributes)
        attributes |= cf.narrow_packing(description)
        if description.dtype.kind in "iuf":
            attributes.pop("_FillValue", None)
        if description.missing_value is not None:
            attributes.pop("missing_value", None)
            attributes["_FillValue"] = description.missing_value
        encoding = {
            "preferred_chunks": {a.name: min(a.chunk, a.size) or 1 for a in description.axes}
        }
        data = indexing.LazilyIndexedArray(_Values(handle, self._source))
        return xarray.Variable(description.names, data, attributes, encoding)


def _meant(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, without those that are Zarr's way to name dimensions."""
    hidden = ("_array_dimensions", "_nczarr")
    return deepcopy({k: v for k, v in attributes.items() if not k.lower().startswith(hidden)})


def _member(variables: Variables, name: str) -> Array:
    """xarray masks a `_FillValue`, and nothing else that CF calls missing."""
    return values.with_one_missing_value(variables.arrays[name])


class _Values(BackendArray):
    def __init__(self, handle: PerProcess[Array], source: str) -> None:
        self._handle, self._source = handle, source
        self.shape, self.dtype = handle.get().shape, handle.get().dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        support = indexing.IndexingSupport.OUTER
        return np.asarray(indexing.explicit_indexing_adapter(key, self.shape, support, self._read))

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        whole = session.opened(self._handle, self._source)

        def read() -> np.ndarray:
            by_name = dict(zip(whole.description.names, key, strict=True))
            array = numpy_index.apply(whole, numpy_index.freeze(by_name))
            if not math.prod(array.shape):
                return np.empty(array.shape, array.dtype)
            return np.array(read_whole(array, everything(array.shape)))

        session.expire(whole.origin.sources, after_ttl=True)
        return session.run(read, timeout=whole.engine.timeout, source=self._source)
