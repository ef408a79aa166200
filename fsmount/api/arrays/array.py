"""An array, or a lazy view of one."""

import functools
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fsmount.api import futures, session
from fsmount.api.addresses import Address
from fsmount.api.arrays import assigned, foreign, writing
from fsmount.api.arrays.coordinates import with_those_of_its_group
from fsmount.api.arrays.transactions import joined_writes
from fsmount.api.errors import ReadOnlyError, UsageError, public_errors
from fsmount.api.per_process import PerProcess
from fsmount.names import split_view
from fsmount.paths.array_views import apply_view
from fsmount.paths.base import ArrayPath, DatasetPath
from fsmount.paths.relabel import NAMES
from fsmount.store.arrays import Box, everything
from fsmount.store.arrays import array as engine
from fsmount.store.arrays.blocks import spans_of_blocks
from fsmount.store.arrays.chunked import ChunkedArray
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.views import index, numpy_index
from fsmount.store.arrays.views.points import Points
from fsmount.store.arrays.views.reduced import ReducedView
from fsmount.store.arrays.views.values import ValueView
from fsmount.store.catalog import Catalog
from fsmount.store.conventions.labelled import labels
from fsmount.store.errors import ConflictError, ViewError
from fsmount.store.reading.served import read_whole
from fsmount.store.runtime.engine import MIB
from fsmount.store.writing.outputs import is_in_output
from fsmount.store.writing.resizing import resize

T = TypeVar("T")

_DASK_CHUNK_BYTES = 64 * MIB


class Array:
    """Indexing gives another `Array` and fetches nothing. `np.asarray` or `read` fetches.

    `fsmount.open` and `fsmount.create` make these. They pickle, and work in forked processes.
    """

    def __init__(
        self,
        handle: PerProcess[engine.Array],
        name: str,
        *,
        is_writable: bool = False,
        address: Address | None = None,
    ) -> None:
        """`address` is given only for what was opened there, not for what is made from it."""
        self._handle = handle
        self._name = name
        self._is_writable = is_writable
        self._address = self._source = address

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype

    @property
    def axes(self) -> tuple[str, ...]:
        return self._array.description.names

    @property
    def chunks(self) -> tuple[int, ...]:
        """How many positions along each axis are fetched together."""
        return tuple(axis.chunk for axis in self._array.description.axes)

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy: changing it changes nothing stored."""
        return deepcopy(dict(self._array.description.attributes))

    @property
    def ids(self) -> np.ndarray | None:
        """In `relabel` and its views, the id that each label stands for: `ids[label]`."""
        numbering = self._array.origin.numbering
        return numbering.ids if numbering else None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        axes = ", ".join(map("{}: {}".format, self.axes, self.shape))
        return f"<fsmount.Array {self._name} ({axes}) {self.dtype}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Array"]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> "Array":
        """As in NumPy; or `a[{"z": 5, "x": slice(0, 64)}]`, by axis name."""
        return self._then(numpy_index.apply, numpy_index.freeze(key))

    def view(self, view: str) -> "Array":
        """Apply array views, named as in the mount: `bin_2/window_0to4000`."""
        return functools.reduce(Array._view_once, split_view(view), self)

    def read(self) -> np.ndarray:
        """The values, in a new array of the caller's own."""
        array = self._array
        if 0 in array.shape:
            return np.empty(array.shape, array.dtype)
        values = self._read(everything(array.shape))
        is_ours = values.flags.writeable and values.flags.c_contiguous and _reads_afresh(array)
        return values if is_ours else np.array(values, order="C")

    def read_async(self) -> futures.Future[np.ndarray]:
        return futures.start(self.read)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an fsmount.Array is not in memory, so reading it makes a copy")
        return np.asarray(self.read(), dtype)

    # Without these, `a[0, 0] == 5` and `if a[0, 0]` would give wrong answers in silence.
    def __eq__(self, other: object) -> Any:
        return self.read() == other

    def __ne__(self, other: object) -> Any:
        return self.read() != other

    def __bool__(self) -> bool:
        return bool(self._only_element())

    def __int__(self) -> int:
        return int(self._only_element())

    def __float__(self) -> float:
        return float(self._only_element())

    def __setitem__(self, key: Any, value: "ArrayLike | Array") -> None:
        """`value` broadcasts. A labelled one is aligned by its labels, and packed as we are."""
        if writes := self[key]._stage(value):
            writes.commit()

    def write_async(self, value: "ArrayLike | Array") -> futures.Future[None]:
        """As `a[...] = value`. The values are taken now; the commit runs in the background."""
        writes = self._stage(value)
        return writes.commit_later() if writes else futures.finished()

    def resize(self, shape: Sequence[int]) -> None:
        """Of a whole Zarr or N5 array. What is cut off is deleted; what is added reads as fill."""
        self._require_writable()
        if self._address is None:
            raise UsageError(f"{self._name}: only a whole stored array can be resized, not a view")
        if joined_writes(self._name):
            raise UsageError(f"{self._name}: an array cannot be resized within a transaction")
        array, path = self._array, self._address.path()
        writing.wait_for_commits(array.origin.sources)

        def change() -> None:
            found = path.get()
            assert isinstance(found, ArrayPath)
            commit = functools.partial(session.commit, array.engine, name=self._name)
            resize(found.source.catalog, array, sizes(shape, "shape"), commit)

        self._run(change)
        address = self._address.reopened()
        vars(self).update(vars(array_at(address, address.path())))

    def to_dask(self, chunks: Any = None) -> Any:
        """A `dask.array.Array`. By default its chunks are about 64 MiB of whole stored chunks."""
        dask_array = session.import_extra("dask.array", "dask")
        if chunks is None:
            spans = spans_of_blocks(self._array.description, _DASK_CHUNK_BYTES)
            chunks = tuple(tuple(map(len, along)) for along in spans)
        meta = np.empty((0,) * self.ndim, self.dtype)
        name = f"fsmount-{uuid.uuid4().hex}"
        return dask_array.from_array(self, chunks, name=name, asarray=True, fancy=False, meta=meta)

    def to_xarray(self, *, as_dataset: bool = False, **options: Any) -> Any:
        """A lazy, decoded `xarray.DataArray`, or a `Dataset`, which can also hold bounds.

        The options are those of `xarray.open_dataset`, such as `chunks` and `decode_times`.
        """
        session.import_extra("xarray", "xarray")
        from fsmount.api.arrays.xarrays import dataset_of

        located = self._located()
        handle = PerProcess(labels.with_labels, located._handle)
        dataset = dataset_of(handle, self._name, options)
        return dataset if as_dataset else dataset[labels.name_of(located._array)]

    @property
    def _array(self) -> engine.Array:
        return session.opened(self._handle, self._name)

    def _run(self, function: Callable[[], T]) -> T:
        return session.run(function, timeout=self._array.engine.timeout, source=self._name)

    def _then(self, make: Callable[..., engine.Array], *arguments: Any) -> "Array":
        handle = PerProcess(make, self._handle, *arguments)
        self._run(handle.get)
        made = Array(handle, self._name, is_writable=self._is_writable)
        made._source = self._source
        return made

    def _view_once(self, step: str) -> "Array":
        made = self._then(_viewed, step)
        return made._then(_as_numbered, _numbering_of(made._array)) if step in NAMES else made

    def _located(self) -> "Array":
        return self._then(with_those_of_its_group, self._source)

    def _read(self, box: Box) -> np.ndarray:
        array = self._array
        session.expire(array.origin.sources, after_ttl=True)
        return self._run(lambda: read_whole(array, box))

    def _only_element(self) -> Any:
        if self.size != 1:
            raise UsageError(f"{self._name}: {self.size} elements are not one value")
        return self.read().item()

    def _require_writable(self) -> None:
        if reason := self._run(self._array.why_read_only):
            raise ReadOnlyError(f"{self._name} cannot be written: {reason}")
        if not self._is_writable:
            raise ReadOnlyError(f"{self._name} cannot be written: open it with writable=True")

    def _stage(self, value: Any) -> writing.Writes | None:
        """Gives what is left to commit, unless a transaction will do that."""
        self._require_writable()
        array, joined = self._array, joined_writes(self._name)
        writes = joined or writing.Writes()
        with public_errors(self._name):
            is_ours = isinstance(value, Array)
            given = (
                foreign.Labelled(value._located()._array)
                if is_ours
                else foreign.taken(value, array)
            )

        def locate() -> engine.Array:
            return writes.coordinates.applied_to(with_those_of_its_group(array, self._source))

        def stage() -> None:
            writes.stage(array, assigned.values_for(array, given, locate), self._name)

        try:
            self._run(stage)
        except BaseException:
            if not joined:
                writes.discard()
            raise
        return None if joined else writes


def array_at(address: Address, path: PerProcess[DatasetPath]) -> Array:
    found = address.run(path.get)
    assert isinstance(found, ArrayPath)
    array = address.run(lambda: found.array)
    handle = PerProcess(_as_opened, path, array.shape, array.dtype, _numbering_of(array))
    address.run(handle.get)
    is_writable = found.source.options.can_write
    if is_writable and found.source.options.spares_datasets:
        is_writable = address.run(lambda: _is_made_by_saves(found.source.catalog, array))
    return Array(handle, str(address), is_writable=is_writable, address=address)


def _is_made_by_saves(catalog: Catalog, array: engine.Array) -> bool:
    stored = array.origin.generations
    return all(each.store is catalog.store and is_in_output(catalog, each.path) for each in stored)


def sizes(given: Any, what: str) -> tuple[int, ...]:
    """A number or several, as NumPy takes a shape."""
    numbers = np.atleast_1d(given)
    if numbers.ndim > 1 or (numbers.size and (numbers.dtype.kind not in "iu" or numbers.min() < 0)):
        raise UsageError(f"{what} must be whole numbers, none negative, not {given!r}")
    return tuple(numbers.tolist())


def _as_opened(
    path: DatasetPath, shape: tuple[int, ...], dtype: np.dtype, numbering: str | None = None
) -> engine.Array:
    """In another process an index must mean what it meant here."""
    array = _as_numbered(path.array, numbering) if isinstance(path, ArrayPath) else None
    if not isinstance(path, ArrayPath) or not array or (array.shape, array.dtype) != (shape, dtype):
        raise ConflictError("it has been resized or replaced since it was opened")
    options = path.source.options
    if options.cache_dir is None and options.cache_size is None:
        session.expire(array.origin.sources)
    return array


def _numbering_of(array: engine.Array) -> str | None:
    return array.origin.numbering.key if array.origin.numbering else None


def _as_numbered(array: engine.Array, numbering: str | None) -> engine.Array:
    """Another process counts the ids for itself, and a label must mean there what it means here."""
    if _numbering_of(array) != numbering:
        raise ConflictError("its ids have changed since they were numbered; open relabel again")
    return array


def _viewed(array: engine.Array, step: str) -> engine.Array:
    try:
        return apply_view(array, step)
    except ViewError as error:
        raise ViewError(f"{step}: {error}") from None


def _reads_afresh(array: engine.Array) -> bool:
    """Whether nothing else holds what its `read` gives."""
    while isinstance(array, index.IndexView | ValueView):
        array = array.base
    return isinstance(array, ChunkedArray | MultiscaleImage | ReducedView | Points)
