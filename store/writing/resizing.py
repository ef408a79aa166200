"""Changing a stored array's shape, so that nothing cut off comes back if it grows again."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from fsmount.store.arrays import Array, Box, Patch, StoredArray, shape_of
from fsmount.store.arrays.description import check_limits
from fsmount.store.arrays.views.index import IndexView
from fsmount.store.catalog import Catalog
from fsmount.store.drivers.registry import DRIVERS
from fsmount.store.errors import MetadataError, ViewError
from fsmount.store.writing.new_nodes import amend_copies
from fsmount.store.writing.transactions.amendments import encode_json
from fsmount.store.writing.transactions.changes import fingerprint
from fsmount.store.writing.transactions.targets import reopen
from fsmount.store.writing.transactions.transaction import Transaction


def resize(
    catalog: Catalog, array: Array, shape: Sequence[int], commit: Callable[[Transaction], object]
) -> None:
    """As one commit."""
    stored = array.base if isinstance(array, IndexView) and array.key == array.base.key else array
    driver = DRIVERS.get(stored.driver) if isinstance(stored, StoredArray) else None
    if not (isinstance(stored, StoredArray) and driver and driver.resize):
        raise ViewError(
            "only a whole Zarr or N5 array can be resized: no view, pyramid or precomputed volume"
        )
    if stored.description.storage.get("nczarr"):
        raise ViewError("an NCZarr array shares its dimensions with others; resize it with netCDF")
    if len(shape) != len(stored.shape):
        raise ViewError(f"give a size for each of {', '.join(array.description.names)}")
    try:
        check_limits(shape, stored.chunk_shape, stored.dtype.itemsize)
    except MetadataError as error:
        raise ViewError(str(error)) from None
    catalog.refresh()
    found = stored.store.read(key := stored.metadata_key)
    reopen(stored.engine, stored.store, stored.path, stored.encoding)  # unchanged, so far
    if found is None:
        raise ViewError("it has no metadata of its own, only a consolidated copy")
    content = json.loads(bytes(found.data)) | driver.resize(shape)
    with Transaction(stored.engine) as transaction:
        if any(new < old for new, old in zip(shape, stored.shape, strict=True)):
            _cut(transaction, stored, shape)
        version, name = fingerprint(found.stat), key.rpartition("/")[2]
        transaction.put_document(stored.store, key, encode_json(content), replaces=version)
        amend_copies(transaction, catalog, [(stored.path, name, ("put", [], content))])
        commit(transaction)
    catalog.refresh()


def _cut(transaction: Transaction, array: StoredArray, shape: Sequence[int]) -> None:
    """Objects beyond `shape` are deleted, and those across its edge are blanked beyond it."""
    transaction.staged(array)
    for key, box in objects_of(array):
        if any(part.start >= size for part, size in zip(box, shape, strict=True)):
            transaction.discard(array, key)
            continue
        for cut in beyond(box, shape):
            fill = np.broadcast_to(np.array(array.fill_value, array.dtype), shape_of(cut))
            array.write(transaction, cut, Patch(fill))


def beyond(box: Box, shape: Sequence[int]) -> Iterator[Box]:
    """The parts of `box` outside `shape`. They may overlap."""
    for axis, size in enumerate(shape):
        cut = (*box[:axis], range(max(size, box[axis].start), box[axis].stop), *box[axis + 1 :])
        if all(cut):
            yield cut


def objects_of(array: StoredArray, more_keys: Iterable[str] = ()) -> Iterator[tuple[str, Box]]:
    """Those that exist, so that the cost follows what is stored and not the shape."""
    extent = array.object_shape
    array.prepare_to_write()
    for key in {*array.store.objects_below(array.path), *more_keys}:
        numbers = [*map(int, re.findall(r"[0-9]+", key.removeprefix(array.path)))]
        if len(numbers) == len(extent):
            cell = numbers[array.key_order]
            starts = [number * length for number, length in zip(cell, extent, strict=True)]
            first = tuple(a // chunk for a, chunk in zip(starts, array.chunk_shape, strict=True))
            if array.object_key(first) == key:
                ends = zip(starts, extent, array.shape, strict=True)
                yield key, tuple(range(a, min(a + length, size)) for a, length, size in ends)
