"""Saving under a new name makes an array or a label image, and mkdir makes a group."""

import contextlib
import itertools
from typing import NamedTuple

from fsmount.errors import ForbiddenError, RefusedSaveError
from fsmount.formats.layout import Content
from fsmount.formats.registry import formats_with
from fsmount.formats.saved_file import SavedFile
from fsmount.formats.spool import Spool
from fsmount.paths.stored import GroupPath
from fsmount.saving.destinations.base import Destination, Staged
from fsmount.store.arrays import Array, Role
from fsmount.store.arrays.views import index
from fsmount.store.location import join
from fsmount.store.writing import new_labels, new_nodes
from fsmount.store.writing.transactions.transaction import Transaction


class NewArray(Destination):
    _staged: Array | None = None
    _as_saved: Array
    """The view of it that has the saved file's axes."""

    def __init__(self, folder: GroupPath, name: str, suffix: str) -> None:
        self.source = folder.source
        self._path = join(folder.key, name)
        self._suffix = suffix

    def stage(self, spool: Spool, transaction: Transaction, as_read: Content | None) -> Staged:
        saved = formats_with("parse")[self._suffix](spool)
        if not (self._staged and self.source.catalog.open(self._path)):
            if 0 in saved.shape:
                raise RefusedSaveError("it holds no values")
            self._create(saved, transaction)
        return Staged(self._staged, saved.stage(self._as_saved, transaction))

    def _create(self, saved: SavedFile, transaction: Transaction) -> None:
        catalog = self.source.catalog
        if image := new_labels.image_labelled_by(catalog, self._path.rpartition("/")[0]):
            fit = _fit_to_image(saved, image)
            self._staged = new_labels.create_label_image(
                transaction, catalog, self._path, image, fit.level, fit.flat, saved.dtype
            )
            self._as_saved = _without(self._staged, fit.absent)
        else:
            self._staged = self._as_saved = new_nodes.create_array(
                transaction, catalog, self._path, saved.shape, saved.dtype, saved.axes()
            )


class _Fit(NamedTuple):
    level: int
    flat: set[int]
    """The axes along which the labels do not vary."""
    absent: set[int]
    """Those, and perhaps other axes of size 1, that the saved file lacks."""


def _fit_to_image(saved: SavedFile, image: Array) -> _Fit:
    """Labels cover one of the image's levels, though perhaps not each channel or time point."""
    axes = list(enumerate(image.description.axes))
    channels, times = ({at for at, a in axes if a.role is r} for r in (Role.CHANNEL, Role.TIME))
    levels = enumerate((image, *image.coarser_levels()))
    for (number, level), flat in itertools.product(levels, (channels, set(), channels | times)):
        for axis in flat:
            level = index.take(level, axis, range(1))
        single = [axis for axis, size in enumerate(level.shape) if size == 1]
        for absent in itertools.combinations(single, max(0, len(axes) - len(saved.shape))):
            with contextlib.suppress(RefusedSaveError):
                saved.arranged(_without(level, set(absent)))
                return _Fit(number, flat, set(absent))
    raise saved.wrong_shape(image)


def _without(array: Array, axes: set[int]) -> Array:
    for axis in sorted(axes, reverse=True):
        array = index.take(array, axis, 0)
    return array


def stage_group(folder: GroupPath, name: str, transaction: Transaction) -> None:
    if new_labels.image_labelled_by(folder.source.catalog, folder.key):
        raise ForbiddenError("labels/ takes only label images, saved as NAME.tif or NAME.npy")
    new_nodes.create_group(transaction, folder.source.catalog, join(folder.key, name))
