"""A saved volume: its values, and how they fit an array."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats import nifti
from fsmount.formats.first_bytes import Outline
from fsmount.formats.layout import Content, Layout
from fsmount.formats.saved_file import UNNAMED, Matching, SavedArray, SavedFile
from fsmount.formats.skeleton import Form, Skeleton
from fsmount.formats.spool import PIECE_BYTES, IncompleteError, Spool
from fsmount.formats.volumes import placing
from fsmount.formats.volumes.reading import suffix_shown_by, uncompressed, volume_in
from fsmount.formats.volumes.rescaling import UNPACKED, packing_to_reach, repacked
from fsmount.store.arrays import Array, Patch, Role, everything, picture
from fsmount.store.arrays.array import Staging
from fsmount.store.conventions.stated import Measure, Stated
from fsmount.store.drivers.files.volume import Volume
from fsmount.store.errors import InexactValueError
from fsmount.store.runtime.jobs import current_job

_LETTERS = {Role.TIME: "T", Role.CHANNEL: "C"}


class SavedVolume(SavedArray):
    def __init__(self, spool: Spool, volume: Volume) -> None:
        """Its values are uncompressed."""
        self.spool, self.volume, self.shape = spool, volume, volume.shape
        self.dtype = volume.stored.newbyteorder("<")
        self.is_big_endian = self.dtype != volume.stored
        self.letters, self.stated = _letters(volume), _stated(volume)
        self.runs = [range(volume.start, volume.start + volume.description.nbytes)]

    @property
    def upright(self) -> list[int]:
        return placing.upright(self.volume)

    def matching(self, array: Array) -> Matching:
        return placing.placed_on(self.volume, array)

    def form(self, array: Array, matching: Matching | None = None) -> Form:
        """A matching that is not ours is with an array that is made for the file."""
        matching = self.matching(array) if matching is None else matching
        if isinstance(matching, placing.Placed):
            return self.form_with(array, matching.order, matching.flipped)
        return self.form_with(array, [matching[axis] for axis in sorted(matching)], ())

    def stage(self, array: Array, form: Form, transaction: Staging) -> None:
        if (ours := packing_to_reach(self.volume, array)) is None:
            return super().stage(array, form, transaction)
        target, theirs = replace(form, dtype=None).of(array), self.volume.packing or UNPACKED
        convert = functools.partial(repacked, theirs=theirs, ours=ours, dtype=array.dtype)
        patch = Patch(self.values().reshape(target.shape), None, (convert,))
        return target.write(transaction, everything(target.shape), patch)


class SavedVolumeFile(SavedFile):
    def __init__(self, spool: Spool, volume: Volume, *, is_rewritten: bool = False) -> None:
        self._is_rewritten = is_rewritten or volume.encoding != "raw"
        if volume.encoding != "raw":
            spool, volume = uncompressed(spool, volume)
        self._saved = SavedVolume(spool, volume)
        self._saved.require_values()  # before any other refusal, for the reason in `outline`
        super().__init__(self._saved)

    def shown_from(self, saved: SavedArray, array: Array, form: Form) -> Layout | None:
        is_other = self._is_rewritten or packing_to_reach(self._saved.volume, array)
        return None if is_other else super().shown_from(saved, array, form)

    def exact_skeleton(
        self, series: Sequence[SavedArray], forms: Sequence[Form]
    ) -> Skeleton | None:
        return None if self._is_rewritten else super().exact_skeleton(series, forms)

    def equivalent_skeleton(self, series: Sequence[SavedArray], forms: Sequence[Form]) -> Skeleton:
        return super().exact_skeleton(series, forms) or super().equivalent_skeleton(series, forms)

    def as_labels(self) -> SavedFile:
        """nibabel scales even a mask of zeros and ones, if it is given floats."""
        volume = self._saved.volume
        if not volume.packing or volume.stored.kind == "c":
            return self
        values, header = self._saved.values(), self.spool.read(0, volume.start)
        try:
            ends = np.array([values.min(), values.max()])
            ends = repacked(ends, volume.packing, UNPACKED, np.dtype("i8"))
            least = np.result_type(*map(np.min_scalar_type, ends.tolist()))
            dtype = np.dtype("i8" if least.kind == "f" else least.name)
            plain, stored = self.spool.beside(), dtype.newbyteorder("<" if header[0] else ">")
            plain.write(0, nifti.with_fields(header, nifti.fields_of_unscaled(dtype)))
            for start in range(0, len(values), PIECE_BYTES):
                part = repacked(
                    values[start : start + PIECE_BYTES], volume.packing, UNPACKED, dtype
                )
                plain.write(plain.size, part.astype(stored).tobytes())
                current_job().note_progress()
        except InexactValueError as error:
            raise RefusedSaveError(f"labels are whole numbers: {error}") from None
        return SavedVolumeFile(
            plain, replace(volume, stored=stored, packing=None), is_rewritten=True
        )


def parse(suffix: str, spool: Spool) -> SavedFile:
    return SavedVolumeFile(spool, volume_in(spool, suffix))


def outline(suffix: str, spool: Spool, array: Array) -> Outline | None:
    try:
        volume = volume_in(spool, suffix)
    except IncompleteError:
        return None
    # ITK writes an MRC header, closes the file, and reopens it for the values whatever it was told.
    # Had the header been refused, those would be written in place to our own file.
    if spool.size <= volume.start or not math.prod(volume.shape):
        return None
    placing.placed_on(volume, array)
    header = range(volume.start or 1)
    if volume.encoding != "raw":
        return Outline(header, array.dtype, range(0))
    run = range(volume.start, volume.start + volume.description.nbytes)
    if packing_to_reach(volume, array):
        return Outline(header, array.dtype, range(0), run.stop)
    return Outline(header, volume.stored, run, run.stop)


def stated_by(content: Content) -> Stated:
    with contextlib.suppress(RefusedSaveError):
        if suffix := suffix_shown_by(content):
            return _stated(volume_in(content, suffix))
    return Stated()


def _letters(volume: Volume) -> str:
    if not volume.has_roles:
        return UNNAMED * len(volume.axes)
    space = dict(zip(picture.space_order(volume.description)[::-1], "XYZ", strict=False))
    return "".join(
        "S" if axis.channels else space.get(at) or _LETTERS.get(axis.role, UNNAMED)
        for at, axis in enumerate(volume.axes)
    )


def _stated(volume: Volume) -> Stated:
    calibration = {
        letter: replace(Measure.of(axis), step=abs(axis.scale))
        for letter, axis in zip(_letters(volume), volume.axes, strict=True)
        if axis.scale and letter in "TZYX"
    }
    shown = (0.0, 255.0) if volume.stored == np.uint8 else None
    colours = next((axis.channels for axis in volume.axes if axis.channels), ())
    channels = tuple(replace(channel, display_range=shown) for channel in colours)
    return Stated(calibration, channels)
