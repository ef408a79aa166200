"""Dimension scales, and the dimensions and variables that netCDF makes of them."""

import contextlib
import posixpath
from typing import Any

import h5py
from h5py import h5g, h5l

from fsmount.store.drivers.files.hdf5.library.attributes import attribute, is_scale, text_of

_ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_NOT_A_COORDINATE = b"_nc4_non_coord_"
"""Starts the link of a variable that has the name of a dimension, and is not its coordinate."""
_MOST_EXAMINED = 4096
"""Telling a dimension from a variable opens it, and h5py can keep the order of links too."""
_BROKEN_REFERENCE = (KeyError, ValueError, TypeError, IndexError, OSError, RuntimeError)


def address_of(item: Any) -> int:
    """`h5o.get_info` would walk the whole chunk index, to add up its size."""
    low, high = h5g.get_objinfo(item.id).objno
    return low | high << 32


def _hard_links(group: Any) -> dict[bytes, int]:
    """Each one's address. No object is opened."""
    found: dict[bytes, int] = {}

    def note(name: bytes, link: Any) -> None:
        if link.type == h5l.TYPE_HARD:
            found[name] = link.u

    group.id.links.iterate(note, info=True)
    return found


def _is_only_a_dimension(item: Any) -> bool:
    return "NAME" in item.attrs and str(attribute(item, "NAME")).startswith(_ONLY_A_DIMENSION)


def _references_to(scale: Any) -> Any:
    """Each dataset that it is attached to, with the axis."""
    return scale.attrs.get("REFERENCE_LIST", ())


class Dimensions:
    def __init__(self, top: Any) -> None:
        self._top = top
        self.is_netcdf = "_NCProperties" in top.attrs or "_nc3_strict" in top.attrs
        # Before 4.4.1 it left no mark, but it has always kept the order in which links were made.
        self._may_be_netcdf = self.is_netcdf or top.id.get_create_plist().get_link_creation_order()
        self._links: dict[bytes, dict[int, bytes]] = {}
        self._lengths: dict[int, int] = {}

    def children(self, group: Any) -> dict[str, bytes]:
        links: list[bytes] = []
        group.id.links.iterate(links.append)
        if not (self.is_netcdf or (self._may_be_netcdf and len(links) <= _MOST_EXAMINED)):
            return {text_of(link): link for link in links}
        hidden = {link for link in _hard_links(group) if self._is_hidden(group, link)}
        shown = set(links) - hidden

        def name(link: bytes) -> str:
            meant = link.removeprefix(_NOT_A_COORDINATE)
            return text_of(link if meant in shown else meant)

        return {name(link): link for link in links if link in shown}

    def of(self, dataset: Any, path: bytes) -> list[tuple[str | None, int]]:
        """Each axis's name and length."""
        labels = attribute(dataset, "DIMENSION_LABELS")
        labels = labels if isinstance(labels, list) else [labels]
        found = []
        for axis, size in enumerate(dataset.shape):
            name = None
            with contextlib.suppress(*_BROKEN_REFERENCE):
                if (pair := self._scale(dataset, path, axis)) is not None:
                    name, scale = text_of(pair[0]), pair[1]
                    if self._is_netcdfs(scale) and scale.maxshape[0] is None and dataset.chunks:
                        size = max(size, self._length(scale))
            label = labels[axis] if len(labels) == dataset.ndim else None
            is_labelled = label and isinstance(label, str) and not (name and self.is_netcdf)
            found.append((label if is_labelled else name, size))
        return found

    def ends_in_letters(self, dataset: Any, path: bytes) -> bool:
        """As in xarray, a dimension that only ever ends arrays of characters is their length."""
        with contextlib.suppress(*_BROKEN_REFERENCE):
            pair = self._scale(dataset, path, dataset.ndim - 1) if dataset.ndim else None
            if pair and dataset.shape[-1] and _is_only_a_dimension(pair[1]):
                users = ((self._top[each], axis) for each, axis in _references_to(pair[1]))
                return all(user.dtype == "S1" and axis == user.ndim - 1 for user, axis in users)
        return False

    def _is_netcdfs(self, scale: Any) -> bool:
        return self.is_netcdf or bool(self._may_be_netcdf and "_Netcdf4Dimid" in scale.attrs)

    def _is_hidden(self, group: Any, link: bytes) -> bool:
        try:
            item = group[link]
        except _BROKEN_REFERENCE:  # it is listed, and says what is wrong when it is entered
            return False
        return isinstance(item, h5py.Datatype) or _is_only_a_dimension(item)

    def _scale(self, dataset: Any, path: bytes, axis: int) -> tuple[bytes, Any] | None:
        """The link and the dataset that stand for an axis."""
        if "DIMENSION_LIST" in dataset.attrs:
            scale = self._top[dataset.attrs["DIMENSION_LIST"][axis][-1]]
            address = address_of(scale)
            for folder in _folders_above(path):
                if link := self._links_in(folder).get(address):
                    return link, scale
            # The search for its name goes through the whole file.
            return posixpath.basename(h5py.h5i.get_name(scale.id)), scale
        if not is_scale(dataset):
            return None
        if axis == 0:
            return posixpath.basename(path), dataset
        # No scale can be attached to a scale, so netCDF gives the numbers of the other dimensions.
        number = dataset.attrs["_Netcdf4Coordinates"][axis]
        for folder in _folders_above(path):
            for link in self._links_in(folder).values():
                other = self._top[folder][link]
                if attribute(other, "_Netcdf4Dimid") == number and is_scale(other):
                    return link, other
        return None

    def _links_in(self, folder: bytes) -> dict[int, bytes]:
        if folder not in self._links:
            self._links[folder] = {at: link for link, at in _hard_links(self._top[folder]).items()}
        return self._links[folder]

    def _length(self, scale: Any) -> int:
        """An unlimited dimension is as long as its longest variable."""
        if (address := address_of(scale)) not in self._lengths:
            lengths = [0 if _is_only_a_dimension(scale) else scale.shape[0]]
            for reference, axis in _references_to(scale):
                with contextlib.suppress(*_BROKEN_REFERENCE):
                    lengths.append(self._top[reference].shape[axis])
            self._lengths[address] = max(lengths)
        return self._lengths[address]


def _folders_above(path: bytes) -> list[bytes]:
    steps = path.split(b"/")
    return [b"/".join(steps[:depth]) or b"/" for depth in range(len(steps) - 1, 0, -1)]
