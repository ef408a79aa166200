"""Seeing that a file cannot fit its array while it is still being written."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats.skeleton import Form
from fsmount.formats.spool import Spool
from fsmount.store.arrays import Array, Patch, Selection
from fsmount.store.arrays.casts import holds
from fsmount.store.arrays.placement import placement_of
from fsmount.store.errors import InexactValueError
from fsmount.store.runtime.jobs import current_job

_PIECE_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Outline:
    """What a header says of the rest of its file."""

    header: range
    """A write here may change the outline."""
    dtype: np.dtype
    values: range
    """Bytes that surely hold values of that type."""
    most_bytes: int | None = None


class Arrival:
    """Follows one file's writes. Each costs next to nothing, unless a value could fail to fit."""

    def __init__(self, array: Array, outline_of: Callable[[Spool], Outline | None]) -> None:
        self._array, self._outline_of = array, outline_of
        self._outline: Outline | None = None
        self._spool_path: object = None
        self._convert: Callable[[np.ndarray], object] | None = None

    def check(self, spool: Spool, written: range) -> None:
        outline = self._outline if spool.path == self._spool_path else None
        if outline is None or _overlap(written, outline.header):
            self._outline, self._spool_path = self._outline_of(spool), spool.path
            if self._outline is None:
                return
            if self._outline != outline:  # values may have come before their header
                self._convert, written = self._conversion(self._outline.dtype), range(spool.size)
            outline = self._outline
        if outline.most_bytes is not None and spool.size > outline.most_bytes:
            raise RefusedSaveError(f"it has {spool.size} bytes instead of {outline.most_bytes}")
        if self._convert:
            self._check_values(spool, outline, written, self._convert)

    @staticmethod
    def _check_values(
        spool: Spool, outline: Outline, written: range, convert: Callable[[np.ndarray], object]
    ) -> None:
        """Only whole elements: the other half of one may be yet to come."""
        size, base = outline.dtype.itemsize, outline.values.start
        within = _overlap(written, outline.values)
        holes = spool.written.gaps(within.start, within.stop) if within else []
        edges = [within.start, *(e for hole in holes for e in (hole.start, hole.stop)), within.stop]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            first, last = -(-(start - base) // size), (stop - base) // size
            for at in range(first, last, _PIECE_ELEMENTS):
                data = spool.read(base + at * size, base + min(at + _PIECE_ELEMENTS, last) * size)
                _refusing(convert, np.frombuffer(data, outline.dtype))
                current_job().note_progress()

    def _conversion(self, dtype: np.dtype) -> Callable[[np.ndarray], object] | None:
        """None if every value fits. Raises if none does."""
        array, placement, meant = self._array, placement_of(self._array), dtype.newbyteorder("<")
        if 0 in array.shape or not dtype.itemsize:
            return None
        if holds(array.dtype, meant) and (not placement or holds(placement.base.dtype, meant)):
            return None
        form = Form(
            tuple(range(len(array.shape))), dtype=None if meant == array.dtype else meant.str
        )
        corner, probe = tuple(range(1) for _ in array.shape), _Probe()
        form.of(array).write(probe, corner, Patch(np.zeros([1] * len(corner), meant)))
        _refusing(probe.convert, np.zeros(1, meant))
        return lambda values: probe.convert(values.astype(meant, copy=False))


class _Probe:
    """Stands in for a transaction, to learn what the views do to a value on its way down."""

    def __init__(self) -> None:
        self.convert: Callable[[np.ndarray], object] = lambda values: values

    def stage(self, stored: Any, selection: Selection, patch: Patch) -> None:
        self.convert = patch.convert

    def keep_true(self, finest: object, make_pyramid: object) -> None:
        pass


def _refusing(convert: Callable[[np.ndarray], object], values: np.ndarray) -> None:
    try:
        convert(values)
    except InexactValueError as error:
        raise RefusedSaveError(str(error)) from None


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
