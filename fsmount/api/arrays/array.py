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
from fsmount.api.arrays import writing
from fsmount.api.arrays.transactions import joined_writes
from fsmount.api.errors import ReadOnlyError, UsageError
from fsmount.api.per_process import PerProcess
from fsmount.names import split_view
from fsmount.paths.array_views import apply_view
from fsmount.paths.base import ArrayPath, DatasetPath
from fsmount.store.arrays import Box, everything
from fsmount.store.arrays import array as engine
from fsmount.store.arrays.blocks import as_slices, spans_of_blocks
from fsmount.store.arrays.casts import as_values
from fsmount.store.arrays.chunked import ChunkedArray
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.views import index, numpy_index
from fsmount.store.arrays.views.points import Points
from fsmount.store.arrays.views.reduced import ReducedView
from fsmount.store.arrays.views.values import ValueView
from fsmount.store.catalog import Catalog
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
        self._address = address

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
        return functools.reduce(lambda a, step: a._then(_viewed, step), split_view(view), self)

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
        """`value` broadcasts. If it has axis names, it is aligned by them."""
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

    @property
    def _array(self) -> engine.Array:
        return session.opened(self._handle, self._name)

    def _run(self, function: Callable[[], T]) -> T:
        return session.run(function, timeout=self._array.engine.timeout, source=self._name)

    def _then(self, make: Callable[..., engine.Array], *arguments: Any) -> "Array":
        handle = PerProcess(make, self._handle, *arguments)
        self._run(handle.get)
        return Array(handle, self._name, is_writable=self._is_writable)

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
        array, value_over, joined = self._array, self._broadcast(value), joined_writes(self._name)
        writes = joined or writing.Writes()
        try:
            self._run(lambda: writes.stage(array, value_over, self._name))
        except BaseException:
            if not joined:
                writes.discard()
            raise
        return None if joined else writes

    def _broadcast(self, value: Any) -> Callable[[Box], np.ndarray]:
        """Gives `value` over any box of this array. An `Array` is read only as it is needed."""
        names: Sequence[str] | None
        if isinstance(value, Array):
            names, given = value.axes, value.shape
        else:
            names, value = getattr(value, "dims", None), as_values(value, self.dtype)
            given = value.shape
        # For each of our axes, the value's axis along it.
        along = [*range(len(given) - self.ndim, len(given))]
        if names is not None:
            along = [names.index(name) if name in names else -1 for name in self.axes]
        lengths = [given[at] if at >= 0 else 1 for at in along]
        spare = [at for at in range(len(given)) if at not in along]
        pairs = zip(lengths, self.shape, strict=True)
        if any(given[at] != 1 for at in spare) or any(n not in (1, size) for n, size in pairs):
            theirs = dict(zip(names, given, strict=True)) if names else given
            advice = "; np.asarray(value) would go by position" if names else ""
            ours = dict(zip(self.axes, self.shape, strict=True))
            raise UsageError(f"{self._name}: cannot write {theirs} values to {ours}{advice}")

        def over(box: Box) -> np.ndarray:
            part = tuple(box[along.index(at)] if n != 1 else range(1) for at, n in enumerate(given))
            found = value._read(part) if isinstance(value, Array) else value[*as_slices(part), ...]
            found = found.transpose([*(at for at in along if at >= 0), *spare])
            found = found.reshape([len(part[at]) if at >= 0 else 1 for at in along])
            return np.broadcast_to(found, tuple(map(len, box)))

        return over


def array_at(address: Address, path: PerProcess[DatasetPath]) -> Array:
    found = address.run(path.get)
    assert isinstance(found, ArrayPath)
    array = address.run(lambda: found.array)
    handle = PerProcess(_as_opened, path, array.shape, array.dtype)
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


def _as_opened(path: DatasetPath, shape: tuple[int, ...], dtype: np.dtype) -> engine.Array:
    """In another process an index must mean what it meant here."""
    now = (path.array.shape, path.array.dtype) if isinstance(path, ArrayPath) else None
    if not isinstance(path, ArrayPath) or now != (shape, dtype):
        raise ConflictError("it has been resized or replaced since it was opened")
    options = path.source.options
    if options.cache_dir is None and options.cache_size is None:
        session.expire(path.array.origin.sources)
    return path.array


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
