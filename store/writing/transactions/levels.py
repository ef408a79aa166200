"""Keeping a pyramid's coarser levels true when its finest one is written.

Each level is computed from the one before it, and only in the blocks that hold a written element.
Another mount may be writing other elements of the same blocks. So after a commit the blocks are
computed once more from what is stored, and put right if they differ: whoever writes last looks
last, and sees everyone's elements.
"""

import uuid

import numpy as np

from fsmount.store.arrays import Array, ChunkIndex, Cost, Patch, Selection, StoredArray, shape_of
from fsmount.store.arrays.multiscale.pyramid import Step
from fsmount.store.arrays.selection import as_index
from fsmount.store.writing.transactions.transaction import Transaction


def stage_levels(written: Transaction, into: Transaction) -> None:
    """Stage the blocks that `written` touches. Into another transaction: those that differ."""
    for steps in written.pyramids.values():
        for step in steps:
            _stage_step(step, written, into)


def _stage_step(step: Step, written: Transaction, into: Transaction) -> None:
    staged, fine = written.staged(step.fine), _WithStaged(step.fine, into)

    def update_over(chunk: ChunkIndex) -> None:
        _, is_set = written.merge(staged, chunk)
        for box, touched in step.touched(step.fine.chunk_box(chunk), is_set):
            values = step.computed(fine, box)
            if into is not written:
                stored = step.coarse.read(box)
                touched &= (values != stored) & ((values == values) | (stored == stored))
            if touched.any():
                step.coarse.write(into, box, Patch(values, None if touched.all() else touched))

    waits, width = fine.origin.is_remote, max(1, step.fine.parallel_loads // 4)
    fine.engine.workers.run_all(update_over, list(staged.pieces), waits=waits, width=width)


class _WithStaged(Array):
    """A stored array as it will be once a transaction is committed."""

    def __init__(self, stored: StoredArray, transaction: Transaction) -> None:
        # Views of it cache their results, and no other array ever has these values.
        super().__init__(stored.description, stored.origin, uuid.uuid4().hex)
        self._stored = stored
        self._transaction = transaction
        self._staged = transaction.staged(stored)

    def read(self, selection: Selection) -> np.ndarray:
        result = np.empty(shape_of(selection), self.dtype)
        for chunk, within, place in self._stored.chunks_under(selection):
            part = tuple(indices[at] for indices, at in zip(selection, place, strict=True))
            if chunk not in self._staged.pieces:
                result[place] = self._stored.read(part)
                continue
            values, is_set = self._transaction.merge(self._staged, chunk)
            where = as_index(within, values.shape)
            result[place] = values[where]
            if is_set is not None and not is_set[where].all():
                np.copyto(result[place], self._stored.read(part), where=~is_set[where])
        return result

    def cost(self, selection: Selection) -> Cost:
        return self._stored.cost(selection)
