"""Datasets that a commit replaced with others, as when an output is saved again.

Such a folder holds a dataset before and after the undo, so what people have put in it can stay.
"""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.placement import lies_over
from fsmount.store.catalog import Catalog
from fsmount.store.conventions.ome.members import LABELS
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.values import Bytes
from fsmount.store.location import KEPT, join
from fsmount.store.runtime.engine import Engine
from fsmount.store.writing import new_labels
from fsmount.store.writing.recalibration import recalibrate_labels
from fsmount.store.writing.transactions.transaction import Transaction

DOCUMENTS = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
_AN_ARRAYS_OWN = re.compile(
    rf"c?[\d./]*|zarr\.json|\.zarray|\.zgroup|({re.escape(KEPT)}|{LABELS})/.*"
)


class Versions(NamedTuple):
    """Of a Zarr document that the commit wrote or removed whole."""

    found: Bytes | None
    left: Bytes | None


class Reruns:
    def __init__(self, store: KeyValueStore, documents: Mapping[str, Versions]) -> None:
        self._store, self._documents = store, documents
        # A Zarr v2 group keeps its `.zgroup`, and shows only in `.zattrs` that it is another.
        self._tops = {_folder_of(key) for key, both in documents.items() if None not in both}
        self._arrays = {
            _folder_of(key)
            for key, both in documents.items()
            if any(_is_of_an_array(key, each) for each in both if each is not None)
        }

    def may_stay(self, key: str, *, is_old: bool) -> bool:
        """Of an object that the commit did not write. A newer one may not be where an array has
        its own. An old one there is the same in both datasets, which is why it was not written.
        """
        above = _folders_above(key)
        within = (key.removeprefix(f"{folder}/") for folder in above if folder in self._arrays)
        return self._is_in_one(key) and (is_old or not any(map(_AN_ARRAYS_OWN.fullmatch, within)))

    def review_labels(
        self, engine: Engine, transaction: Transaction, amended: Mapping[str, Bytes | None]
    ) -> None:
        """Labels may have come and gone since. `amended` has the commit's own edits taken back."""
        folders = {_folder_of(key) for key in self._documents if self._is_in_one(key)}
        if not folders:
            return
        now, then = (open_catalog(self._store, engine) for _ in range(2))
        then.supposed |= {key: both.found for key, both in self._documents.items()} | {**amended}
        for catalog in (now, then):
            catalog.refresh()
        for folder in sorted(folders):
            has_labels = (listing := now.list(folder)) and LABELS in listing.folders
            if has_labels and isinstance(image := then.open(folder), MultiscaleImage):
                _unlist_misfits(transaction, now, then, image)
                old = now.open(folder)
                if (
                    isinstance(old, MultiscaleImage)
                    and old.description.names == image.description.names
                ):
                    moved_back = {_folder_of(key) for key in (*amended, *self._documents)}
                    axes = image.description.axes
                    recalibrate_labels(transaction, then, folder, old, axes, but=moved_back)

    def _is_in_one(self, key: str) -> bool:
        return not self._tops.isdisjoint(_folders_above(key))


def _unlist_misfits(
    transaction: Transaction, now: Catalog, then: Catalog, image: MultiscaleImage
) -> None:
    folder, levels = join(image.path, LABELS), (image, *image.coarser_levels())
    standing = new_labels.listed(now, folder)
    for name in map(str, new_labels.listed(then, folder)):
        labels = then.open(path) if then.neighbour(path := join(folder, name)) else None
        if name not in standing:  # the undo lists it again
            is_misfit = labels is None
        else:
            is_misfit = isinstance(labels, MultiscaleImage) and not any(
                lies_over(labels, level) for level in levels
            )
        if is_misfit:
            new_labels.unregister(transaction, then, path)


def _folder_of(key: str) -> str:
    return key.rpartition("/")[0]


def _folders_above(key: str) -> list[str]:
    steps = key.split("/")
    return ["/".join(steps[:depth]) for depth in range(len(steps))]


def _is_of_an_array(key: str, content: Bytes) -> bool:
    if not key.endswith("zarr.json"):
        return key.endswith(".zarray")
    try:
        return json.loads(bytes(content))["node_type"] != "group"
    except (ValueError, LookupError, TypeError):
        return True
