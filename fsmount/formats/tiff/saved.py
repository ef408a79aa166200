"""Saved TIFF files: ImageJ's, OME's or plain ones, in either byte order, compressed or not."""

from collections.abc import Sequence
from typing import Any

from fsmount.errors import RefusedSaveError
from fsmount.formats.saved_file import SavedArray, SavedFile
from fsmount.formats.skeleton import Form, Skeleton
from fsmount.formats.spool import Spool, UnfinishedError
from fsmount.formats.tiff.chain import is_to_be_continued, require_signature
from fsmount.formats.tiff.opening import opened
from fsmount.formats.tiff.rewriting import uncompressed
from fsmount.formats.tiff.saved_series import SavedSeries
from fsmount.store.drivers.files.tiff import header
from fsmount.store.drivers.files.tiff.pages import all_series


class SavedTiff(SavedFile):
    def __init__(self, spool: Spool) -> None:
        require_signature(spool)
        if is_to_be_continued(spool):
            raise UnfinishedError("it is incomplete: its next plane was never written")
        with opened(spool) as tiff:
            _require_linked_levels(tiff)
            _require_one_file(tiff)
            found, images = all_series(tiff), header.ome_images(tiff)
            if not found:
                raise RefusedSaveError("it holds no image")
            described = images if len(images) == len(found) else [None] * len(found)
            numbered = enumerate(zip(found, described, strict=True))
            series = [SavedSeries(spool, tiff, {at: one}, xml) for at, (one, xml) in numbered]
            self._has_levels = any(len(one.levels) > 1 for one in found)
            self._stack = series[0] if len(series) == 1 else None
            if len(series) > 1 and len({(one.shape, one.dtype) for one in series}) == 1:
                self._stack = SavedSeries(spool, tiff, dict(enumerate(found)), described[0])
                # Writing a plane at a time gives a series for each. Only OME's are meant as images.
                if not images and all(one.size == one.keyframe.size for one in found):
                    series = [self._stack]
        super().__init__(*series)

    def as_one(self) -> SavedArray:
        if self._stack is None:
            raise RefusedSaveError("it holds images of different shapes or types")
        return self._stack

    def exact_skeleton(
        self, series: Sequence[SavedArray], forms: Sequence[Form]
    ) -> Skeleton | None:
        """Reduced copies would go on showing the values as they were saved."""
        return None if self._has_levels else super().exact_skeleton(series, forms)

    def equivalent_skeleton(self, series: Sequence[SavedArray], forms: Sequence[Form]) -> Skeleton:
        numbers = [one.numbers for one in series if isinstance(one, SavedSeries)]
        with opened(self.spool) as tiff:
            return uncompressed(self.spool, tiff, numbers, forms)


def _require_linked_levels(tiff: Any) -> None:
    """Bio-Formats writes reduced copies as pages, and then moves them under their planes.

    It closes the file after each plane, and the last copy is a page until all have been moved.
    """
    first = tiff.pages.first
    is_pyramid = first.software.startswith("OME Bio-Formats") and first.subifds
    if is_pyramid and tiff.pages.get(len(tiff.pages) - 1).is_reduced:
        raise UnfinishedError("it is incomplete: its reduced copies were never linked")


def _require_one_file(tiff: Any) -> None:
    if (root := header.ome_root(tiff)) is None:
        return
    files = {each.text for each in root.iterfind(".//{*}TiffData/{*}UUID")}
    if len(files) > 1 or root.find("{*}BinaryOnly") is not None:
        raise RefusedSaveError("it is one of several files that make an OME-TIFF together")
