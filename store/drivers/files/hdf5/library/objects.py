"""Finding the objects of a file. Links are followed here, so that libhdf5 opens no other file."""

import os
from typing import Any

import h5py
import numpy as np
from h5py import h5g, h5l

from fsmount.store.drivers.files.hdf5.facts import Addressing, Elsewhere, Facts, GroupFacts
from fsmount.store.drivers.files.hdf5.library import datasets
from fsmount.store.drivers.files.hdf5.library.attributes import attributes_of, text_of
from fsmount.store.drivers.files.hdf5.library.dimensions import Dimensions, address_of
from fsmount.store.drivers.files.parser_process import OpenFile
from fsmount.store.errors import MetadataError

_MOST_SOFT_LINKS = 16


class _Opened:
    def __init__(self, file: OpenFile) -> None:
        try:
            self.top = h5py.File(file, "r")
        except OSError as error:
            if "already open for write" not in str(error):
                raise
            raise MetadataError(
                "it is marked as open for writing; if its writer has ended, run h5clear -s on it"
            ) from None
        sizes = self.top.id.get_create_plist().get_sizes()
        self.addressing = Addressing(self.top.userblock_size, *sizes)
        self.dimensions = Dimensions(self.top["/"])

    def close(self) -> None:
        self.top.close()


def look(file: OpenFile, path: bytes) -> Facts | Elsewhere | None:
    """None if a link on the way leads to nothing."""
    opened = file.opened_by(_Opened)
    if not isinstance(found := _follow(opened.top, path), list):
        return found
    path = b"/" + b"/".join(found)
    item = opened.top[path]
    if isinstance(item, h5py.Dataset):
        return datasets.describe(file, opened.addressing, opened.dimensions, item, path)
    attributes, notes = attributes_of(item)
    if isinstance(item, h5py.Group):
        children = opened.dimensions.children(item)
    else:
        children, notes = {}, (*notes, "this is a named data type, which has no values")
    is_netcdf, is_shared = opened.dimensions.is_netcdf, h5g.get_objinfo(item.id).nlink > 1
    return GroupFacts(path, address_of(item), is_shared, attributes, children, is_netcdf, notes)


def values(file: OpenFile, path: bytes, box: tuple[range, ...]) -> np.ndarray:
    """Of a dataset that `look` has found to be `ByLibrary`, so they are all in this file."""
    dataset = file.opened_by(_Opened).top[path]
    slices = tuple(slice(side.start, side.stop) for side in box)
    found: Any = np.asarray(dataset[slices[: dataset.ndim]], dataset.dtype.base)
    found = found[..., *slices[dataset.ndim :]]
    if not found.dtype.hasobject:
        return found
    try:
        texts = [text.decode() for text in found.flat]
    except UnicodeDecodeError:
        raise MetadataError(f"{text_of(path)} has text that is not UTF-8") from None
    return np.array(texts, np.dtypes.StringDType()).reshape(found.shape)


def _follow(top: Any, path: bytes) -> list[bytes] | Elsewhere | None:
    """The hard links that lead to the same object."""
    done: list[bytes] = []
    left, soft_links = path.split(b"/"), 0
    while left:
        if (name := left.pop(0)) in (b"", b"."):
            continue
        group = top[b"/" + b"/".join(done)]
        if not isinstance(group, h5py.Group) or not group.id.links.exists(name):
            return None
        kind = group.id.links.get_info(name).type
        if kind == h5l.TYPE_HARD:
            done.append(name)
        elif kind == h5l.TYPE_EXTERNAL:
            other, inside = group.id.links.get_val(name)
            return Elsewhere(os.fsdecode(other), b"/".join([inside, *left]))
        elif kind != h5l.TYPE_SOFT:
            raise MetadataError(f"{text_of(path)} is a link of a kind that its writer defined")
        elif (soft_links := soft_links + 1) > _MOST_SOFT_LINKS:
            raise MetadataError(f"the links from {text_of(path)} go round in a circle")
        else:
            target = group.id.links.get_val(name)
            done, left = [] if target.startswith(b"/") else done, target.split(b"/") + left
    return done
