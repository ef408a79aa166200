"""One image of a saved TIFF: its axes, how they fit an array's, and its values."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import tifffile

from fsmount.errors import RefusedSaveError
from fsmount.formats.hyperstack import Hyperstack, as_hyperstack
from fsmount.formats.layout import NotOfferedError
from fsmount.formats.saved_file import UNNAMED, Matching, SavedArray
from fsmount.formats.spool import PIECE_BYTES, IncompleteError, Spool
from fsmount.formats.tiff.imagej import ROLE_ORDER
from fsmount.formats.tiff.opening import opened
from fsmount.store.arrays import Array
from fsmount.store.drivers.files.tiff import header
from fsmount.store.drivers.files.tiff.pages import all_series, has_unknown_end
from fsmount.store.runtime.jobs import current_job

_BACKWARD_BY_ORIENTATION = {2: "X", 3: "YX", 4: "Y", 6: "X", 7: "YX", 8: "Y"}
_COLOUR_PHOTOMETRICS = (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)


class SavedSeries(SavedArray):
    def __init__(
        self, spool: Spool, tiff: Any, found: Mapping[int, Any], ome_image: Element | None
    ) -> None:
        """Several series in `found`, by their numbers, are stacked along a new first axis."""
        self.spool, self.numbers = spool, list(found)
        series, is_stacked = found[self.numbers[0]], len(found) > 1
        page = series.keyframe
        if page.dtype is None or not _can_decode(page):
            raise RefusedSaveError("its type of pixel or its compression is not supported")
        self.shape = (len(found),) * is_stacked + tuple(map(operator.index, series.shape))
        # By its spelling, as zarr-python does not know `long long` for int64.
        self.dtype = np.dtype(series.dtype.str).newbyteorder("<")
        if is_shifted(tiff.imagej_metadata or {}, self.dtype):
            self.dtype, self.is_shifted = np.dtype("<i2"), True
        self.is_big_endian = tiff.byteorder == ">"
        # Left to itself, tifffile calls any axis of 3 or 4 colour samples.
        self._names_axes = series.kind != "shaped" or '"axes"' in page.shaped_description
        letters = UNNAMED * is_stacked + series.axes.replace("I", UNNAMED)
        if not self._names_axes and not letters.endswith("S"):
            letters = letters.replace("S", UNNAMED)
        self._is_transposed = header.is_transposed(page) and {*"YX"} <= {*letters}
        self.letters = header.swapped(letters) if self._is_transposed else letters
        self.backward_letters = _BACKWARD_BY_ORIENTATION.get(header.orientation(page), "")
        self.stated = header.stated_of(tiff, page, ome_image)
        if "S" in letters and page.photometric in _COLOUR_PHOTOMETRICS:
            colours = header.colour_channels(page.dtype, page.samplesperpixel)
            self.stated = replace(self.stated, channels=colours)
        self.runs = _runs(list(found.values()))
        if self.runs is None:
            _require_segments(spool, tiff, list(found.values()))
        self._decoded: Spool | None = None

    @property
    def upright(self) -> list[int]:
        axes = super().upright
        if self._is_transposed:
            y, x = self.letters.index("Y"), self.letters.index("X")
            axes[y], axes[x] = x, y
        return axes

    def matching(self, array: Array) -> Matching:
        stack = stack_of(array)
        axes = [axis for axis in self.upright if self.shape[axis] > 1]
        saved = [(self.letters[axis], self.shape[axis]) for axis in axes]
        roles = {role: axis for role, axis in stack.positions.items() if array.shape[axis] > 1}
        for either, other in ("CS", "SC"):  # colour samples are channels by another name
            if either in roles and other not in roles and either not in dict(saved):
                roles[other] = roles.pop(either)
        if sorted(saved) == sorted((role, array.shape[axis]) for role, axis in roles.items()):
            return {axis: roles[self.letters[axis]] for axis in axes}
        stacked = [letter for letter, _ in saved if letter not in "YX"]
        if self._names_axes and len(stacked) > 1 and set(stacked) <= set(ROLE_ORDER):
            raise self.wrong_shape(array)
        # Roles are unknown, or there is just one.
        sizes = [size for _, size in saved]
        fitting = [
            order for order in usual_orders(stack) if [array.shape[a] for a in order] == sizes
        ]
        if len(fitting) > 1:
            raise RefusedSaveError(
                "its axes have no names, and fit the view in two orders; "
                "save it as an ImageJ hyperstack, or as .npy"
            )
        if not fitting:
            raise self.wrong_shape(array)
        return dict(zip(axes, fitting.pop(), strict=True))

    def values(self) -> np.ndarray:
        if self.runs and len(self.runs) == 1:
            return super().values()
        self._decoded = self._decoded or self._decode()
        return self._decoded.mapped(0, [math.prod(self.shape)], self.stored_dtype)

    def _decode(self) -> Spool:
        decoded = self.spool.beside()
        for values in self._pieces():
            decoded.write(decoded.size, values)
            current_job().note_progress()
        if decoded.size != math.prod(self.shape) * self.dtype.itemsize:
            raise RefusedSaveError(f"its pages do not add up to its shape {self.shape}")
        return decoded

    def _pieces(self) -> Iterator[memoryview]:
        if self.runs:
            self.require_values()
            for run in self.runs:
                for start in run[::PIECE_BYTES]:
                    yield memoryview(self.spool.read(start, min(start + PIECE_BYTES, run.stop)))
            return
        with opened(self.spool) as tiff:
            found = all_series(tiff)
            for page in _pages([found[number] for number in self.numbers]):
                values = np.ascontiguousarray(_decoded(page), self.stored_dtype)
                yield values.reshape(-1).view(np.uint8).data


def stack_of(array: Array) -> Hyperstack:
    try:
        return as_hyperstack(array)
    except NotOfferedError as error:
        raise RefusedSaveError(f"no TIFF fits the view: {error}") from None


def usual_orders(stack: Hyperstack) -> set[tuple[int, ...]]:
    """The axes that are longer than 1, as data.tif has them and as the array does."""
    shape = stack.array.shape
    served = [stack.positions[role] for role in ROLE_ORDER if role in stack.positions]
    return {tuple(a for a in order if shape[a] > 1) for order in (served, range(len(shape)))}


def is_shifted(fields: dict[str, Any], dtype: np.dtype) -> bool:
    if "cf" in fields and not header.is_shifted(fields, dtype):
        raise RefusedSaveError("it has a value calibration, which the array cannot keep")
    return "cf" in fields


def _can_decode(page: Any) -> bool:
    return page.compression == 1 or page.compression in tifffile.TIFF.DECOMPRESSORS


def _decoded(page: Any) -> np.ndarray:
    """tifffile does not see that a page's only strip has been left out."""
    if any(page.databytecounts):
        return page.asarray(maxworkers=1)
    return np.full(page.keyframe.shape, page.keyframe.nodata, page.keyframe.dtype)


def _pages(found: Sequence[Any]) -> Iterator[Any]:
    for series in found:
        for page in series:
            if page is None:
                raise IncompleteError("it is incomplete: a plane is missing")
            yield page


def _runs(found: Sequence[Any]) -> list[range] | None:
    runs: list[range] = []
    for series in found:
        if series.dataoffset:
            starts = [(series.dataoffset, series.nbytes)]
        elif series.keyframe.is_final and all(map(_is_one_run, _pages([series]))):
            starts = [(page.dataoffsets[0], series.keyframe.nbytes) for page in series]
        else:
            return None
        for start, size in starts:
            first = runs.pop().start if runs and runs[-1].stop == start else start
            runs.append(range(first, start + size))
    return runs if sum(map(len, runs)) == sum(series.nbytes for series in found) else None


def _is_one_run(page: Any) -> bool:
    """tifffile judges every page by its series' first."""
    offsets, counts = page.dataoffsets, page.databytecounts
    ends = [offset + count for offset, count in zip(offsets, counts, strict=True)]
    return bool(offsets) and all(offsets) and all(counts) and ends[:-1] == [*offsets[1:]]


def _require_segments(spool: Spool, tiff: Any, found: Sequence[Any]) -> None:
    """GDAL leaves out blank strips or tiles on purpose, with neither an address nor a length."""
    start, stop, has_gaps = math.inf, 0, False
    for page in _pages(found):
        segments = list(zip(page.dataoffsets, page.databytecounts, strict=True))
        if len(segments) < math.prod(page.keyframe.chunked) or any(
            bool(offset) != bool(count) for offset, count in segments
        ):
            raise IncompleteError("it is incomplete: some strips or tiles are missing")
        for offset, count in segments:
            has_gaps |= not count
            start, stop = (
                (min(start, offset), max(stop, offset + count)) if count else (start, stop)
            )
    if stop:
        spool.require_pixels(int(start), stop)
    # A writer that has stopped half-way leaves tiles that its directory does not know yet.
    if has_gaps and has_unknown_end(tiff):
        raise IncompleteError("it is incomplete: some strips or tiles are missing")
