"""What a TIFF that a program has read states about its first image."""

import contextlib

from fsmount.formats.layout import Content
from fsmount.formats.spool import IncompleteError
from fsmount.formats.tiff.opening import opened
from fsmount.store.conventions.stated import Stated
from fsmount.store.drivers.files.tiff import header


def stated_by(content: Content) -> Stated:
    """Reads no pixel."""
    with contextlib.suppress(IncompleteError), opened(content) as tiff:
        return header.stated_of(tiff, tiff.pages.first, next(iter(header.ome_images(tiff)), None))
    return Stated()
