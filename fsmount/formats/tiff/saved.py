"""Saved TIFF files: ImageJ's, OME's or plain ones, in either byte order, compressed or not."""

import contextlib
import contextvars
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tifffile

from fsmount.errors import RefusedSaveError
from fsmount.formats.hyperstack import as_hyperstack
from fsmount.formats.layout import NotOfferedError
from fsmount.formats.saved_file import SavedFile
from fsmount.formats.spool import IncompleteError, Spool
from fsmount.formats.tiff.imagej import ROLE_ORDER
from fsmount.formats.tiff.saved_calibration import pixel_sizes
from fsmount.store.arrays import Array, Axis
from fsmount.store.arrays.description import make_axes
from fsmount.store.arrays.views.index import transpose
from fsmount.store.arrays.views.values import ValueView
from fsmount.store.errors import EngineError
from fsmount.store.runtime.jobs import current_job

_SIGNED_CALIBRATION = {"cf": 0, "c0": -32768, "c1": 1}
_complaints: contextvars.ContextVar[list[str]] = contextvars.ContextVar("tiff complaints")


class SavedTiff(SavedFile):
    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        with self._opened() as tiff:
            series = _only_stack(tiff.series)
            self.shape = (len(tiff.series),) * (len(tiff.series) > 1) + tuple(series.shape)
            self._letters = "Q" * (len(tiff.series) > 1) + series.axes
            self._stored_dtype = self.dtype = np.dtype(series.dtype).newbyteorder("<")
            if _is_shifted(tiff.imagej_metadata or {}, self.dtype):
                self.dtype = np.dtype("<i2")
            stated = tiff.shaped_metadata[0] if tiff.shaped_metadata else {}
            # Left to itself, tifffile calls any axis of 3 or 4 colour samples.
            self._names_axes = not stated or "axes" in stated
            self._sizes = pixel_sizes(tiff)
            if len(tiff.series) == 1 and series.dataoffset is not None:
                self.offset, self.is_big_endian = series.dataoffset, tiff.byteorder == ">"
            else:
                _require_segments(spool, tiff)

    def arranged(self, array: Array) -> Array:
        try:
            stack = as_hyperstack(array)
        except NotOfferedError as error:
            raise RefusedSaveError(f"no TIFF fits the view: {error}") from None
        saved = [each for each in zip(self._letters, self.shape, strict=True) if each[1] > 1]
        roles = {role: axis for role, axis in stack.positions.items() if array.shape[axis] > 1}
        for either, other in ("CS", "SC"):  # colour samples are channels by another name
            if either in roles and other not in roles and either not in dict(saved):
                roles[other] = roles.pop(either)
        if dict(saved) == {role: array.shape[axis] for role, axis in roles.items()}:
            return _ordered(array, [roles[letter] for letter, _ in saved])
        stacked = [letter for letter, _ in saved if letter not in "YX"]
        if self._names_axes and len(stacked) > 1 and set(stacked) <= set(ROLE_ORDER):
            raise self.wrong_shape(array)
        # Roles are unknown, or there is just one: try the order of data.tif, and the array's own.
        served = [stack.positions[role] for role in ROLE_ORDER if role in stack.positions]
        candidates = (served, range(len(array.shape)))
        orders = {tuple(axis for axis in order if array.shape[axis] > 1) for order in candidates}
        sizes = [size for _, size in saved]
        fitting = [order for order in orders if [array.shape[axis] for axis in order] == sizes]
        if len(fitting) > 1:
            raise RefusedSaveError(
                "its axes have no names, and fit the view in two orders; "
                "save it as an ImageJ hyperstack, or as .npy"
            )
        if not fitting:
            raise self.wrong_shape(array)
        return _ordered(array, fitting.pop())

    def axes(self) -> tuple[Axis, ...] | None:
        letters = self._letters.replace("S", "C") if "C" not in self._letters else self._letters
        if not self._names_axes and "S" in self._letters:
            return None
        names = [letter.lower() if letter in ROLE_ORDER else None for letter in letters]
        axes = make_axes(self.shape, self.shape, names)
        sizes = (self._sizes.get(axis.name, (axis.scale, axis.unit)) for axis in axes)
        return tuple(replace(a, scale=s, unit=u) for a, (s, u) in zip(axes, sizes, strict=True))

    def encoded(self, array: Array) -> Array:
        array = super().encoded(array)
        if self._stored_dtype == self.dtype:
            return array
        description, sign = replace(array.description, dtype=self._stored_dtype), np.uint16(0x8000)
        both_ways = lambda v: v.astype(np.uint16) ^ sign, lambda v: (v ^ sign).astype(np.int16)
        return ValueView(array, description, "shifted by 32768", *both_ways)

    def pixels(self, like: Array) -> np.ndarray:
        if self.offset is not None:
            return super().pixels(like)
        decoded = Spool(self.spool.path.parent)
        with self._opened() as tiff:
            for page in _pages(tiff):
                values = np.ascontiguousarray(page.asarray(maxworkers=1), like.dtype)
                decoded.write(decoded.size, values.reshape(-1).view(np.uint8).data)
                current_job().note_progress()
        if decoded.size != like.description.nbytes:
            raise RefusedSaveError(f"its pages do not add up to its shape {self.shape}")
        return decoded.mapped(0, like.shape, like.dtype)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        """Of a file cut short, tifffile only logs a complaint and gives what it can find."""
        complaints: list[str] = []
        outer = _complaints.set(complaints)
        try:
            with tifffile.TiffFile(self.spool.path) as tiff:
                yield tiff
        except (EngineError, OSError):
            if not complaints:
                raise
        except Exception as error:
            complaints.append(str(error) or type(error).__name__)
        finally:
            _complaints.reset(outer)
        if complaints:
            raise IncompleteError(f"it is not a complete TIFF file: {complaints[0]}")


def _catch_complaint(record: logging.LogRecord) -> bool:
    complaints = _complaints.get(None)
    if complaints is not None and record.levelno >= logging.ERROR:
        complaints.append(record.getMessage().rpartition("> ")[2])
    return complaints is None


tifffile.logger().addFilter(_catch_complaint)


def _only_stack(series: Sequence[Any]) -> Any:
    """Writing a plane at a time gives one series for each, which together make a stack."""
    if len({(one.shape, one.dtype) for one in series}) != 1:
        raise RefusedSaveError("it holds no image, or images of different shapes or types")
    return series[0]


def _pages(tiff: Any) -> Iterator[Any]:
    for series in tiff.series:
        for page in series:
            if page is None:
                raise IncompleteError("it is incomplete: a plane is missing")
            yield page


def _require_segments(spool: Spool, tiff: Any) -> None:
    """tifffile reads a strip or tile that was never written as zeros."""
    start, stop = math.inf, 0
    for page in _pages(tiff):
        if not page.dataoffsets or not all(page.dataoffsets) or not all(page.databytecounts):
            raise IncompleteError("it is incomplete: some strips or tiles are missing")
        start = min(start, *page.dataoffsets)
        stop = max(stop, *map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
    spool.require_pixels(int(start), stop)


def _is_shifted(fields: dict[str, Any], dtype: np.dtype) -> bool:
    """ImageJ saves int16 as uint16, with a calibration that takes 32768 off again."""
    if "cf" not in fields:
        return False
    if dtype != np.uint16 or any(fields.get(n) != v for n, v in _SIGNED_CALIBRATION.items()):
        raise RefusedSaveError("it has a value calibration, which the array cannot keep")
    return True


def _ordered(array: Array, order: Sequence[int]) -> Array:
    return transpose(array, [*(a for a in range(len(array.shape)) if a not in order), *order])
