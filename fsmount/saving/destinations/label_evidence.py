"""Telling by its labels which of several numberings a saved file has.

Painting changes some voxels and leaves the rest. So a label that is still on a voxel where one
numbering had it, and on none where another had it, speaks for the first.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fsmount.formats.saved_file import SavedArray
from fsmount.formats.skeleton import Form
from fsmount.store.arrays import Array, Patch, Selection
from fsmount.store.arrays.numbering import Numbering
from fsmount.store.arrays.views import pieces
from fsmount.store.runtime.jobs import current_job

_PIECE_ELEMENTS = 1 << 19
_SHIFT_OF_INT16 = 32768


class Labels:
    """A file's values, laid out as the stored voxels beneath them. It poses as a transaction."""

    stored: Array
    selection: Selection

    def __init__(self, saved: SavedArray, array: Array, form: Form) -> None:
        self._shift = _SHIFT_OF_INT16 * form.is_shifted
        saved.stage(array, form, self)

    def stage(self, stored: Any, selection: Selection, patch: Patch) -> None:
        self.stored, self.selection, self._values = stored, selection, patch.values

    def keep_true(self, finest: object, make_pyramid: object) -> None:
        pass

    def at(self, place: pieces.Place, most: int) -> np.ndarray:
        """What is no label up to `most` becomes 0, as staging will refuse it anyway."""
        values = self._values[place].reshape(-1).real.astype(np.float64) - self._shift
        return np.where((values > 0) & (values <= most), values, 0).astype(np.intp)


@dataclass(frozen=True)
class Evidence:
    numberings: Mapping[str, Numbering]
    used: np.ndarray
    """The labels in the saved file."""
    kept: Mapping[str, np.ndarray]
    """For each numbering, which of those are still on a voxel where it had them."""

    def speaks_for(self, one: str, other: str) -> bool:
        return bool((self._differing(one, other) & self.kept[one] & ~self.kept[other]).any())

    def rules_out(self, other: str, *, in_favour_of: str) -> bool:
        """Or shows that the choice between them makes no difference."""
        if not self._differing(in_favour_of, other).any():
            return True
        return self.speaks_for(in_favour_of, other) and not self.speaks_for(other, in_favour_of)

    def _differing(self, *keys: str) -> np.ndarray:
        one, other = (self.numberings[key] for key in keys)
        ids = (each.ids.take(self.used, mode="clip") for each in (one, other))
        differing: np.ndarray = np.not_equal(*ids) | (self.used > min(one.count, other.count))
        return differing


def weigh(
    saved: Labels, numberings: Mapping[str, Numbering], as_read: Mapping[str, Labels]
) -> Evidence:
    """A numbering with no file `as_read` is held against the ids that are stored now."""
    most = max(each.count for each in numberings.values())
    is_used = np.zeros(most + 1, bool)
    kept = {key: np.zeros(each.count + 1, bool) for key, each in numberings.items()}
    for place in pieces.along_chunks(saved.stored, saved.selection, _PIECE_ELEMENTS):
        labels = saved.at(place, most)
        is_used[labels] = True
        for key, read in as_read.items():
            kept[key][labels[labels == read.at(place, numberings[key].count)]] = True
        if others := numberings.keys() - as_read.keys():
            ids = saved.stored.read(pieces.select(saved.selection, place)).reshape(-1)
            is_first = np.r_[True, (labels[1:] != labels[:-1]) | (ids[1:] != ids[:-1])]
            labels, ids = labels[is_first], ids[is_first]
            for key in others:
                meant = numberings[key].ids.take(labels, mode="clip").astype(ids.dtype)
                kept[key][labels[(labels <= numberings[key].count) & (meant == ids)]] = True
        current_job().note_progress()
    used = np.flatnonzero(is_used)
    among_used = {k: each.take(used, mode="clip") & (used < len(each)) for k, each in kept.items()}
    return Evidence(numberings, used, among_used)
