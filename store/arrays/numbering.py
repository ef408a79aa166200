"""Small labels that stand for a segmentation's ids."""

import hashlib

import numpy as np

from fsmount.store.errors import ConflictError, InexactValueError


class Numbering:
    """Label 0 is id 0, and the other ids follow in rising order. It never changes."""

    def __init__(self, ids: np.ndarray) -> None:
        """`ids` are sorted, and without 0."""
        self.ids = np.insert(ids, 0, 0)
        """By label."""
        self.ids.flags.writeable = False
        self.count = len(ids)
        self.key = hashlib.blake2b(
            ids.dtype.str.encode() + ids.tobytes(), digest_size=16
        ).hexdigest()
        """Equal keys mean that each label has the same id."""
        # ImageJ has no wider integers.
        self.dtype = np.dtype("u1" if len(ids) < 1 << 8 else "<u2" if len(ids) < 1 << 16 else "<f4")

    def labels_of(self, values: np.ndarray) -> np.ndarray:
        found = np.minimum(np.searchsorted(self.ids[1:], values) + 1, self.count)
        labels = np.where(values == 0, 0, found)
        if (is_new := self.ids[labels] != values).any():
            raise ConflictError(
                f"the id {values[is_new][0]} has been written since the ids were numbered; "
                "open relabel again"
            )
        return labels.astype(self.dtype)

    def ids_of(self, labels: np.ndarray) -> np.ndarray:
        """An id that is free in this view may be taken outside it, so none is made up."""
        is_known = (labels >= 0) & (labels <= self.count) & (np.floor(labels) == labels)
        if not is_known.all():
            raise InexactValueError(
                f"the label {labels[~is_known][0]:g} stands for no id, as the labels are 0 to "
                f"{self.count}; write a new id to the array itself, and open relabel again"
            )
        ids: np.ndarray = self.ids[labels.astype(np.intp)]
        return ids
