"""Keeping a pyramid's coarser levels true when its finest one is written.

Each level is computed from the one before it, and only in the blocks that hold a changed element.
Another mount may be writing other elements of the same blocks. So after a commit the blocks are
computed once more from what is stored, and put right if they differ: whoever writes last looks
last, and sees everyone's elements.
"""

import uuid
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from fsmount.store.arrays import (
    Array,
    Box,
    ChunkIndex,
    Cost,
    Patch,
    Selection,
    StoredArray,
    shape_of,
)
from fsmount.store.arrays.multiscale.pyramid import Step
from fsmount.store.arrays.selection import as_index
from fsmount.store.errors import CorruptDataError
from fsmount.store.writing.transactions.elements import differing, pack_mask, unpack_mask
from fsmount.store.writing.transactions.transaction import Edit, Transaction


class Levels:
    """The coarser levels above what one transaction writes."""

    def __init__(self, written: Transaction) -> None:
        self._written = written
        self._changed: dict[Step, dict[ChunkIndex, bytes]] = defaultdict(dict)
        """For each chunk of a step's fine level, a mask of the elements that we have changed."""

    def stage(self, into: Transaction) -> None:
        """After the commit, into another transaction: the blocks that differ from the store."""
        for steps in self._written.pyramids.values():
            for step in steps:
                if into is self._written or not self._written.staged(step.fine).is_new:
                    self._stage_step(step, into)

    def widen(self) -> None:
        """After a race, the commit may have changed any element that it set in those chunks."""
        for step, changed in self._changed.items():
            for chunk in changed:
                edit = self._written.edit(self._written.staged(step.fine), chunk)
                changed[chunk] = pack_mask(edit.mask)

    def _stage_step(self, step: Step, into: Transaction) -> None:
        staged, changed = into.staged(step.fine), self._changed[step]
        edited = set(staged.chunks)

        def edit_of(chunk: ChunkIndex) -> Edit | None:
            return into.edit(staged, chunk) if chunk in edited else None

        fine = WithEdits(step.fine, edit_of, is_blank=staged.is_new)

        def update_over(chunk: ChunkIndex) -> None:
            box = step.fine.chunk_box(chunk)
            mask = np.zeros(shape_of(box), bool)
            if edit := edit_of(chunk):
                mask = np.ones_like(mask) if edit.mask is None else edit.mask
                if not staged.is_new and mask.any():
                    mask = mask & _differing_from(step.fine, box, edit.values)
            if chunk in changed:
                mask = mask | unpack_mask(changed[chunk], mask.shape)
            if mask.any():
                chosen = None if mask.all() else mask
                changed[chunk] = pack_mask(chosen)
                for above, touched in step.touched(box, chosen):
                    self._update(step, fine, above, touched, into)

        waits, width = fine.origin.is_remote, max(1, step.fine.parallel_loads // 4)
        chunks = sorted(edited | changed.keys())
        fine.engine.workers.run_all(update_over, chunks, waits=waits, width=width)

    def _update(
        self, step: Step, fine: Array, box: Box, touched: np.ndarray, into: Transaction
    ) -> None:
        values = step.computed(fine, box)
        if self._written.adjust_level:
            values = self._written.adjust_level(step, box, values)
        if into is not self._written:
            touched = touched & _differing_from(step.coarse, box, values)
        if touched.any():
            step.coarse.write(into, box, Patch(values, None if touched.all() else touched))


def _differing_from(stored: StoredArray, box: Box, values: np.ndarray) -> np.ndarray:
    try:
        return differing(values, stored.read(box))
    except CorruptDataError:  # writing all of a damaged chunk mends it
        return np.ones(values.shape, bool)


class WithEdits(Array):
    """A stored array as it would be with some of its chunks edited."""

    def __init__(
        self,
        stored: StoredArray,
        edit_of: Callable[[ChunkIndex], Edit | None],
        *,
        is_blank: bool = False,
    ) -> None:
        """Where a new array `is_blank`, the store may still hold the one that it replaces."""
        # Views of it cache their results, and no other array ever has these values.
        super().__init__(stored.description, stored.origin, uuid.uuid4().hex)
        self._stored, self._edit_of, self._is_blank = stored, edit_of, is_blank

    def read(self, selection: Selection) -> np.ndarray:
        result = np.empty(shape_of(selection), self.dtype)
        for chunk, within, place in self._stored.chunks_under(selection):
            part = tuple(indices[at] for indices, at in zip(selection, place, strict=True))
            if (edit := self._edit_of(chunk)) is None:
                result[place] = self._unedited(part)
                continue
            where = as_index(within, edit.values.shape)
            result[place] = edit.values[where]
            if edit.mask is not None and not edit.mask[where].all():
                np.copyto(result[place], self._unedited(part), where=~edit.mask[where])
        return result

    def cost(self, selection: Selection) -> Cost:
        return self._stored.cost(selection)

    def _unedited(self, selection: Selection) -> np.ndarray:
        if self._is_blank:
            return np.array(self._stored.fill_value, self.dtype)
        return self._stored.read(selection)
