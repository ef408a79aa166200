"""A TIFF file as an image, or as a group of its several images."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fsmount.store.arrays import Array, Description, NodeArray
from fsmount.store.conventions.ome import stating
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.scattered import Scattered
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.drivers.files.tiff import survey
from fsmount.store.drivers.files.tiff.arrays import array_of, chunks_of
from fsmount.store.drivers.files.tiff.describing import FORMAT, description_of
from fsmount.store.drivers.files.tiff.levels import Level
from fsmount.store.drivers.files.tiff.ome_files import SharedImage
from fsmount.store.drivers.files.tiff.survey import Image
from fsmount.store.errors import CorruptDataError, MetadataError
from fsmount.store.group import Group
from fsmount.store.location import derive_key

_MASK = "mask"


class Tiff(Inside):
    """An image with levels is a group that has them as `0`, `1` and so on."""

    def node(self, path: str) -> NodeArray | Group:
        owner, found, notes = self.contents()
        steps = path.split("/") if path else []
        first, second = itertools.islice(itertools.chain(found.values(), [None]), 2)
        members: list[str] = []
        if len(found) == 2 and isinstance(first, Image) and isinstance(second, Image):
            members = [_MASK] * (second.is_mask and not first.is_mask)
            if members and steps[:1] == members:
                return self._image_node(_as_mask(first, second), path, steps[1:])
        is_group = len(found) > 1 and not members
        if is_group and not steps:
            return self.group(FORMAT, {}, found, notes)
        image = found[steps.pop(0) if is_group else next(iter(found))]
        if isinstance(image, SharedImage):
            return self._shared_node(owner, image, path, steps)
        return self._image_node(replace(image, notes=image.notes + notes), path, steps, members)

    def contents(self) -> tuple[SourceFile, Mapping[str, Image | SharedImage], tuple[str, ...]]:
        """The file that describes the images, those, and notes."""
        found = self.file.parse(survey.survey, False)
        if not found.described_in:
            return self.file, found.images, ()
        try:
            owner = self.file.named(found.described_in)
            is_tiff = bytes(owner.read(0, 2)) in (b"II", b"MM")
            found = owner.parse(survey.survey, False) if is_tiff else owner.parse(survey.companion)
            if not isinstance(next(iter(found.images.values()), None), SharedImage):
                raise owner.refusal(f"it does not say what {self.file.name} holds")
        except MetadataError as error:
            note = f"its pages are shown without their OME metadata: {error}"
            return self.file, self.file.parse(survey.survey, True).images, (note,)
        return owner, found.images, ()

    def _image_node(
        self, image: Image, path: str, steps: list[str], members: Sequence[str] = ()
    ) -> NodeArray | Group:
        if image.problem:
            raise self.file.refusal(image.problem)
        if not steps and (len(image.levels) > 1 or members):
            return self._pyramid([self._describe(image, each) for each in image.levels], members)
        level = image.levels[int(steps[0]) if steps else 0]
        return array_of(level, self._describe(image, level), self, path, self.file)

    def _describe(self, image: Image, level: Level, plane: Level | None = None) -> Description:
        try:
            chunks = chunks_of(plane or level)
            return description_of(image, level, (1,) * (len(level.shape) - len(chunks)) + chunks)
        except MetadataError as error:
            raise self.file.refusal(str(error)) from None

    def _pyramid(self, levels: Sequence[Description], members: Sequence[str] = ()) -> Group:
        multiscale = stating.multiscale([level.axes for level in levels], "")
        del multiscale["type"]  # a TIFF does not say how its levels were made
        children = [*map(str, range(len(levels))), *members]
        return self.group(FORMAT, {"multiscales": [multiscale]}, children)

    def _shared_node(
        self, owner: SourceFile, shared: SharedImage, path: str, steps: list[str]
    ) -> NodeArray | Group:
        files, known = {"": owner}, [*filter(None, shared.planes)]
        self.file.engine.workers.run_all(
            lambda name: files.update({name: owner.named(name)}),
            sorted({name for name, _ in known} - {""}),
            waits=owner.store.waits,
        )
        model = files[known[0][0]].parse(survey.page_image, known[0][1])
        if (sides := model.levels[0].coding.page[2:4]) != shared.plane:
            raise owner.refusal(f"it states planes of {shared.plane}, and they are {sides}")
        levels = tuple(
            replace(each, shape=shared.shape + each.shape, letters=shared.letters + each.letters)
            for each in model.levels
        )
        lost = len(shared.planes) - len(known)
        notes = [f"{lost} of its planes are in no file, and reading one is an error"] * bool(lost)
        image = replace(model, levels=levels, stated=shared.stated, notes=(*model.notes, *notes))
        described = [*map(self._describe, [image] * len(levels), levels, model.levels)]
        if not steps and len(levels) > 1:
            return self._pyramid(described)
        at = int(steps[0]) if steps else 0

        def open_plane(number: int) -> Array:
            if (place := shared.planes[number]) is None:
                raise CorruptDataError(f"{owner.url} lacks plane {number} of its image")
            file, wanted = files[place[0]], model.levels[at]
            page = file.parse(survey.page_image, place[1])
            level = page.levels[min(at, len(page.levels) - 1)]
            if (level.shape, level.coding.dtype.name) != (wanted.shape, wanted.coding.dtype.name):
                raise file.refusal(f"page {place[1]} is unlike the other planes of its image")
            return array_of(level, self._describe(page, level), self, f"{path}/{number}", file)

        first, every = open_plane(shared.planes.index(known[0])), [files[n] for n in sorted(files)]
        identity = derive_key(*(file.identity for file in every))
        version = identity, max(file.stat.modified_ns for file in every)
        return Scattered(described[at], self, path, version, first, open_plane)


def _as_mask(image: Image, mask: Image) -> Image:
    """GDAL states the place of both only with the image."""
    is_over_it = image.levels and mask.levels
    if is_over_it and image.levels[0].coding.page[2:4] == mask.levels[0].coding.page[2:4]:
        return replace(mask, stated=replace(mask.stated, georeference=image.stated.georeference))
    return mask
