"""In a parser's process: the images of a TIFF file, as plain data."""

import functools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from fsmount.store.conventions.stated import Stated
from fsmount.store.drivers.files.parser_process import OpenFile
from fsmount.store.drivers.files.tiff import header, levels, ome_files, pages, slides
from fsmount.store.drivers.files.tiff.complaints import heeded
from fsmount.store.drivers.files.tiff.levels import Address, Level
from fsmount.store.drivers.files.tiff.ome_files import SharedImage
from fsmount.store.errors import MetadataError

_UPRIGHT = {2: "flip_x", 3: "flip_y/flip_x", 4: "flip_y"}
_INVERTED, _PALETTE = tifffile.PHOTOMETRIC.MINISWHITE, tifffile.PHOTOMETRIC.PALETTE
_FIT_FOR_A_FOLDER = re.compile(r"\w[\w .,+#()-]{0,99}")
_PLACING = (33550, 33922, 34264, 34735)


@dataclass(frozen=True)
class Image:
    name: str
    levels: tuple[Level, ...] = ()
    problem: str | None = None
    """Why it has none."""
    stated: Stated = Stated()
    """With the calibration of the axes as they are stored."""
    kind: str = ""
    photometric: str = ""
    has_colours: bool = False
    is_mask: bool = False
    is_shifted: bool = False
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Survey:
    images: Mapping[str, Image | SharedImage]
    """By the names of their folders."""
    described_in: str | None = None
    """The file that has the OME-XML, if this one only names it."""

    @classmethod
    def of(cls, images: Sequence[Image | SharedImage]) -> "Survey":
        """They keep their own names if each has one that tells it apart."""
        names = [image.name for image in images]
        if len(set(names)) < len(names) or not all(map(_FIT_FOR_A_FOLDER.fullmatch, names)):
            names = [*map(str, range(len(names)))]
        return cls(dict(zip(names, images, strict=True)))


class _Opened:
    def __init__(self, file: OpenFile) -> None:
        # The last three would have it look for other files on our disk.
        self.tiff: Any = tifffile.TiffFile(
            file,  # type: ignore[arg-type]
            name=file.name,
            _multifile=False,
            is_mmstack=False,
            is_ndtiff=False,
        )

    @functools.cached_property
    def pyramids(self) -> list[list[Any]]:
        return pages.pyramids(self.tiff)

    def series_at(self, address: Address) -> Any:
        kind, number, level = address
        if kind == "image":
            return self.pyramids[number][level]
        page = self.tiff.pages.get(number)
        return tifffile.TiffPageSeries([page.pages[level - 1] if level else page])


def survey(file: OpenFile, is_alone: bool) -> Survey:
    """With `is_alone`, what it says of other files is passed over."""
    with _heeded():
        opened = file.opened_by(_Opened)
        tiff = opened.tiff
        if not tiff.pages:
            raise MetadataError("it is damaged or cut short (it has no page)")
        if not is_alone and (root := header.ome_root(tiff)) is not None:
            if (elsewhere := root.find("{*}BinaryOnly")) is not None:
                return Survey({}, elsewhere.get("MetadataFile", "?"))
            if shared := ome_files.shared_images(root, file.name):
                return Survey.of(shared)
        found, described = opened.pyramids, header.ome_images(tiff)
        is_described = len(described) == len(found) and found[0][0].kind == "ome"
        images = [
            _image(tiff, number, pyramid, described[number] if is_described else None)
            for number, pyramid in enumerate(found)
        ]
    if not images:
        raise MetadataError("it holds no image")
    return Survey.of(images)


def companion(file: OpenFile) -> Survey:
    """Of a file that is only the OME-XML of others."""
    return Survey.of(ome_files.shared_images(ElementTree.parse(file).getroot(), file.name))


def page_image(file: OpenFile, number: int) -> Image:
    """One page, with the reduced copies below it."""
    with _heeded():
        opened = file.opened_by(_Opened)
        try:
            page = opened.tiff.pages.get(number)
        except IndexError:
            raise MetadataError(f"it is cut short: it has no page {number}") from None
        found: list[Level] = []
        for address in (("page", number, at) for at in range(1 + len(page.subifds or ()))):
            found.append(_below(found, levels.level_of(opened.series_at(address), address)))
        return _as_stored(Image("", (*found,), kind="ome"), page)


def spans_in(file: OpenFile, level: Level, block: int) -> np.ndarray:
    with _heeded():
        return levels.spans_in(file.opened_by(_Opened).series_at(level.address), level, block)


def _heeded() -> AbstractContextManager[None]:
    return heeded(
        lambda why: MetadataError(f"it is damaged or cut short ({why})"), is_finished=True
    )


def _image(
    tiff: Any, number: int, pyramid: list[Any], ome_image: ElementTree.Element | None
) -> Image:
    series, page = pyramid[0], pyramid[0].keyframe
    found, notes = list[Level](), []
    for at, each in enumerate(pyramid):
        try:
            found.append(_below(found, levels.level_of(each, ("image", number, at))))
        except levels.CutShortError:
            raise
        except MetadataError as error:
            if not at:
                return Image(series.name, problem=str(error))
            notes.append(f"level {at} is left out: {error}")
    stated = header.stated_of(tiff, page, ome_image)
    stated = header.transposed(stated) if header.is_transposed(page) else stated
    stated = slides.with_pixel_size(replace(stated, annotations=None), series, number)
    if stated.georeference and len(series) > 1 and _lie_apart(series):
        stated = replace(stated, georeference=None)
        notes.append("its pages lie in different places on the map, so it is given none")
    fields = tiff.imagej_metadata or {}
    is_shifted = header.is_shifted(fields, page.dtype)
    if fields.get("cf") == 0 and not is_shifted and {"c0", "c1"} <= fields.keys():
        stated = replace(stated, packing=((float(fields["c1"]), float(fields["c0"])),))
    elif "cf" in fields and not is_shifted:
        notes.append("ImageJ's curve from stored numbers to values is not applied")
    if lost := found[0].lost_pages:
        notes.append(f"{lost} of its planes are not in the file, and reading one is an error")
    image = Image(series.name, (*found,), None, stated, series.kind, is_shifted=is_shifted)
    return _as_stored(replace(image, notes=(*notes,)), page)


def _below(finer: list[Level], level: Level) -> Level:
    first = finer[0] if finer else level
    is_alike = (level.letters, level.coding.dtype) == (first.letters, first.coding.dtype)
    if not is_alike or any(map(operator.gt, level.shape, first.shape)):
        raise MetadataError("a reduced copy has other axes or another type than its image")
    return level


def _as_stored(image: Image, page: Any) -> Image:
    is_jpeg = dict(image.levels[0].coding.settings).get("colorspace_data") == 2
    return replace(
        image,
        photometric=getattr(page.photometric, "name", str(page.photometric)).lower(),
        has_colours=page.photometric == tifffile.PHOTOMETRIC.RGB or is_jpeg,
        is_mask=page.is_mask,
        notes=(*image.notes, *_notes_on_display(page)),
    )


def _notes_on_display(page: Any) -> Iterator[str]:
    if (orientation := header.orientation(page)) in range(2, 9):
        view = f", which {_UPRIGHT[orientation]} applies" if orientation in _UPRIGHT else ""
        yield f"its pixels are in their stored order, and it states orientation {orientation}{view}"
    if page.photometric == _PALETTE:
        yield "its values are positions in a colour table, which is not applied"
    elif page.photometric == _INVERTED and 262 in page.tags:
        yield "it is meant to be shown with 0 as white"


def _lie_apart(series: Any) -> bool:
    def place(page: Any) -> tuple[Any, ...]:
        return tuple(map(page.aspage().tags.valueof, _PLACING))

    stated = {place(page) for page in series if page is not None and not page.is_virtual}
    return len(stated - {(None,) * len(_PLACING)}) > 1
