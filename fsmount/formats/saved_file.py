"""A saved file, parsed afresh: what its values are, and where."""

import abc
import math
from collections.abc import Mapping, Sequence

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats import skeleton
from fsmount.formats.georeference import Fit, fit_on, runs_backwards
from fsmount.formats.layout import Layout
from fsmount.formats.skeleton import Form, Part, Skeleton
from fsmount.formats.spool import Spool
from fsmount.store.arrays import Array, Patch, everything
from fsmount.store.arrays.array import Staging
from fsmount.store.conventions.stated import Stated

UNNAMED = "Q"
_MOST_HEADER_BYTES = 4 << 20

Matching = Mapping[int, int]
"""The array's axis for each of a file's. Axes of one position may be left out."""


class SavedArray(abc.ABC):
    """The values of a file, or of one series in it."""

    spool: Spool
    shape: tuple[int, ...]
    dtype: np.dtype
    """Of the values that the file means, little-endian."""
    letters: str
    """Each axis's role as tifffile spells it, in the picture as it is meant to be seen."""
    runs: Sequence[range] | None = None
    """Where the values lie, if they are uncompressed."""
    is_big_endian = is_shifted = is_fortran = False
    backward_letters = ""
    """The axes that are stored from their last position to their first."""
    stated = Stated()

    @property
    def upright(self) -> list[int]:
        """Its axes, in the order in which they are meant."""
        return list(range(len(self.shape)))

    @abc.abstractmethod
    def matching(self, array: Array) -> Matching:
        """Raises if it does not fit."""

    @property
    def plane_shape(self) -> tuple[int, int]:
        return self.shape[self.letters.index("Y")], self.shape[self.letters.index("X")]

    def form(self, array: Array, matching: Matching | None = None) -> Form:
        place = self.stated.georeference
        if (
            place
            and matching is None
            and (fit := fit_on(array.description, place, self.plane_shape))
        ):
            return self._form_on_map(array, fit)
        matching = self.matching(array) if matching is None else matching
        order, flipped = [matching[axis] for axis in sorted(matching)], []
        for axis, its in matching.items():
            letter, grids = self.letters[axis], self.stated.grids
            is_backward = None
            if grids is not None and letter in "YX":
                is_backward = runs_backwards(grids.get(letter), array.description.axes[its])
            if letter in self.backward_letters if is_backward is None else is_backward:
                flipped.append(its)
        return self.form_with(array, order, flipped)

    def _form_on_map(self, array: Array, fit: Fit) -> Form:
        """Its bands are the array's other axes in C order, as in data.geo.tif."""
        own = {"Y": fit.rows, "X": fit.columns}
        plane = [at for letter in self.letters if (at := own.get(letter)) is not None]
        bands = [axis for axis in range(len(array.shape)) if axis not in plane]
        sizes = zip(self.letters, self.shape, strict=True)
        stacked = {letter: size for letter, size in sizes if letter not in own and size > 1}
        if math.prod(self.shape) != math.prod(array.shape):
            counts = (
                math.prod(each) // math.prod(self.plane_shape) for each in (self.shape, array.shape)
            )
            raise RefusedSaveError("its bands number {}, but the view's number {}".format(*counts))
        if len(stacked) > 1:
            matching = self.matching(array)
            bands = [matching[at] for at in sorted(matching) if self.letters[at] in stacked]
        last = bands[-1:] if len(stacked) > 1 else bands
        last = last if self.letters.endswith("S") and "S" in stacked else []
        backward = {at for letter in self.backward_letters if (at := own[letter]) is not None}
        order = [*(axis for axis in bands if axis not in last), *plane, *last]
        return self.form_with(array, order, sorted(backward ^ {*fit.flipped}))

    def form_with(self, array: Array, order: Sequence[int], flipped: Sequence[int]) -> Form:
        others = [axis for axis in range(len(array.shape)) if axis not in order]
        return Form(
            (*others, *order[:: -1 if self.is_fortran else 1]),
            tuple(flipped),
            None if self.dtype == array.dtype else self.dtype.str,
            self.is_shifted,
            self.is_big_endian,
        )

    def require_values(self) -> None:
        """Raises `IncompleteError` if some are yet to be written."""
        if self.runs:
            edges = [edge for run in self.runs for edge in (run.start, run.stop)]
            self.spool.require_pixels(min(edges), max(edges))

    def values(self) -> np.ndarray:
        """As they are stored, in one row. They lie on disk, as they may not fit in memory."""
        assert self.runs
        (run,) = self.runs
        self.require_values()
        return self.spool.mapped(run.start, [math.prod(self.shape)], self.stored_dtype)

    @property
    def stored_dtype(self) -> np.dtype:
        dtype = np.dtype("<u2") if self.is_shifted else self.dtype
        return dtype.newbyteorder(">") if self.is_big_endian else dtype

    def stage(self, array: Array, form: Form, transaction: Staging) -> None:
        """Set every element of `array`."""
        if math.prod(array.shape):
            as_saved = form.of(array)
            patch = Patch(self.values().reshape(as_saved.shape))
            as_saved.write(transaction, everything(as_saved.shape), patch)

    def wrong_shape(self, array: Array) -> RefusedSaveError:
        return wrong_shape(self.shape, array)


def wrong_shape(shape: Sequence[int], array: Array) -> RefusedSaveError:
    axes = ", ".join(f"{axis.name} {axis.size}" for axis in array.description.axes)
    return RefusedSaveError(f"its shape is {tuple(shape)}, but the view's is ({axes})")


class SavedFile:
    def __init__(self, *series: SavedArray) -> None:
        self.spool, self.series = series[0].spool, series

    def as_one(self) -> SavedArray:
        """All of its values, for a place that has room for just one array."""
        return self.series[0]

    def as_labels(self) -> "SavedFile":
        """A file whose stored numbers are the values that this one means."""
        return self

    def shown_from(self, saved: SavedArray, array: Array, form: Form) -> Layout | None:
        """Shows `array`, into which `as_one` went, as this very file, if any layout can."""
        if saved.runs is None or not form.holds_all_of(array):
            return None
        found = Skeleton.cut_from(self.spool, [Part(form, saved.runs)], _MOST_HEADER_BYTES)
        return found.layout([array]) if found else None

    def exact_skeleton(
        self, series: Sequence[SavedArray], forms: Sequence[Form]
    ) -> Skeleton | None:
        parts = [Part(form, one.runs) for one, form in zip(series, forms, strict=True) if one.runs]
        is_whole = len(parts) == len(series)
        return Skeleton.cut_from(self.spool, parts, skeleton.MOST_BYTES) if is_whole else None

    def equivalent_skeleton(self, series: Sequence[SavedArray], forms: Sequence[Form]) -> Skeleton:
        """Of a file with the same values and metadata. Raises if something would be lost."""
        raise RefusedSaveError("most of it is not values")
