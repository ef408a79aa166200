"""To whom a name may go on showing the header that was saved over a view's file."""

import enum
from collections.abc import Mapping

from fsmount.formats.layout import Content
from fsmount.formats.registry import stated_by
from fsmount.formats.volumes.reading import SUFFIXES as VOLUMES
from fsmount.saving.drafts.draft import Draft
from fsmount.store.conventions.stated import Measure
from fsmount.tree.arrays.files import ArrayFile


class Audience(enum.Enum):
    NOBODY = enum.auto()
    WRITER = enum.auto()
    """It says less than the array, or something else, but its writer may count on its offsets."""
    ALL = enum.auto()


def audience_of(draft: Draft, ours: ArrayFile) -> Audience:
    """`ours` is what the name would show otherwise, now that the draft is committed."""
    if ours.suffix in VOLUMES:
        # nibabel reads the header and the values in separate opens, so the layout had best never
        # change. Only a writer that has left holes, as ITK does when it streams, will come back.
        has_holes = draft.destination and draft.destination.looks_unfinished(draft.spool)
        return Audience.WRITER if has_holes and draft.staged.layout else Audience.NOBODY
    is_tiff = ours.suffix.endswith(("tif", "tiff")) and ours.output_key is None
    if is_tiff and not _say_the_same(draft.staged.layout or draft.spool, ours.layout):
        return Audience.WRITER
    return Audience.ALL


def _say_the_same(*files: Content) -> bool:
    """Colours and display ranges are left out, as they say nothing of the data."""
    saved, ours = map(stated_by, files)
    said = [
        (
            [channel.name for channel in each.channels if channel.name],
            (each.georeference, each.descriptions, each.unit, repr(each.nodata), each.packing),
        )
        for each in (saved, ours)
    ]
    return said[0] == said[1] and _are_alike(saved.calibration, ours.calibration)


def _are_alike(saved: Mapping[str, Measure], ours: Mapping[str, Measure]) -> bool:
    return all(saved.get(role, Measure()).is_like(ours.get(role, Measure())) for role in "TZYX")
