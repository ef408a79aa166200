"""Saving over one of an array's files."""

from dataclasses import replace

from fsmount.formats.first_bytes import Arrival, Outline
from fsmount.formats.hyperstack import in_rgb_order
from fsmount.formats.layout import Content
from fsmount.formats.registry import FORMATS, stated_by
from fsmount.formats.saved_copy import SavedCopy, outline
from fsmount.formats.saved_file import SavedArray, SavedFile
from fsmount.formats.skeleton import Form
from fsmount.formats.spool import Spool
from fsmount.formats.volumes.reading import volume_in
from fsmount.formats.volumes.saved import SavedVolume
from fsmount.saving.destinations.base import Destination, Staged
from fsmount.saving.destinations.calibration import stage_calibration
from fsmount.saving.destinations.overlays import stage_overlay
from fsmount.saving.destinations.recoding import Recoding, in_order_of
from fsmount.saving.destinations.volumes import stage_header
from fsmount.store.arrays import Array
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.arrays.files import ArrayFile


class OverFile(Destination):
    def __init__(self, file: ArrayFile) -> None:
        self.source, self.changes, self.file = file.source, file.array.origin.sources, file
        self._format = FORMATS[file.suffix]
        # Without a parser, the file's values are those of the layout, in its order and type.
        self._array = file.array if self._format.parse else file.layout.pixels()[0][1].array
        self._arrival = Arrival(self._array, self._outline)

    def check(self, spool: Spool, written: range) -> None:
        self._arrival.check(spool, written)

    @property
    def has_header(self) -> bool:
        """One that is read, and need not be the layout's own."""
        return self._format.parse is not None

    def parsed(self, spool: Spool) -> tuple[SavedFile, SavedArray, Array, Form]:
        """The file, its values, the array that they go to, and how they lie in it."""
        file, parse, array = self.file, self._format.parse, self._array
        whole = parse(spool) if parse else SavedFile(SavedCopy(spool, file.layout))
        saved = whole.as_one()
        if self._format.place and saved.stated.georeference is None:
            saved.stated = replace(saved.stated, georeference=self._format.place(array))
        # A GeoTIFF's bands are in the array's order, even if GDAL calls them red, green and blue.
        if "S" in saved.letters and saved.stated.channels and not saved.stated.georeference:
            array = in_rgb_order(array)
        array = in_order_of(saved, array)
        return whole, saved, array, saved.form(array)

    def stage(self, spool: Spool, transaction: Transaction, as_read: Content | None) -> Staged:
        file, (whole, saved, array, form) = self.file, self.parsed(spool)
        if recoding := Recoding.of(saved, array):
            recoding.stage(form, transaction)
        else:
            saved.stage(array, form, transaction)
        if isinstance(saved, SavedVolume):
            read = volume_in(as_read, file.suffix) if as_read else None
            stage_header(transaction, self.source.catalog, file.array, saved.volume, read)
        elif saved.stated.calibration or saved.stated.annotations is not None:
            catalog, before = self.source.catalog, stated_by(as_read) if as_read else None
            stage_calibration(transaction, catalog, file.as_stated, saved.stated, before)
            stage_overlay(transaction, catalog, self._array, saved.stated.annotations, before)
        return Staged(file.array, None if recoding else whole.shown_from(saved, array, form))

    def _outline(self, spool: Spool) -> Outline | None:
        if self._format.outline:
            return self._format.outline(spool, self._array)
        return outline(self.file.layout)
