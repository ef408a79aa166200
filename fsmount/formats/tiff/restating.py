"""Bringing the calibration in a kept OME-TIFF header up to date, and leaving the rest as it is."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fsmount.formats.calibration import MICRONS, SECONDS, spacing_in
from fsmount.formats.skeleton import Skeleton
from fsmount.formats.tiff import ifd
from fsmount.store.arrays import Array

_DESCRIPTION = 270
_ATTRIBUTES = r"""(?:\s+[\w:]+\s*=\s*(?:"[^"]*"|'[^']*'))*\s*"""
_PIXELS = re.compile(
    rf"(?:<(?:\w+:)?StageLabel{_ATTRIBUTES}(?:/>|>\s*</[\w:]+>)\s*)?<(\w+:|)Pixels({_ATTRIBUTES})"
)
_SIZES = re.compile(
    r"""\s+(?:PhysicalSize[XYZ]|TimeIncrement)(?:Unit)?\s*=\s*(?:"[^"]*"|'[^']*')"""
)
_MICRON = "\N{MICRO SIGN}m"


def restated(skeleton: Skeleton, arrays: Sequence[Array]) -> Skeleton | None:
    """With new XML at its end. None unless its XML describes just these images."""
    if (variant := ifd.VARIANTS.get(skeleton.rest[:4])) is None:
        return None
    number, word, entry = variant.number, variant.word, variant.entry
    start = skeleton.index_of(variant.first_address(skeleton.rest)) + number.size
    (count,) = number.unpack_from(skeleton.rest, start - number.size)
    for at in range(start, start + count * entry.size, entry.size):
        code, kind, length, address = entry.unpack_from(skeleton.rest, at)
        if code == _DESCRIPTION:
            (offset,) = word.unpack(address)
            old = skeleton.rest[skeleton.index_of(offset) :][:length].decode(
                errors="surrogateescape"
            )
            if length <= word.size or len(_PIXELS.findall(old)) != len(arrays):
                return None
            remaining = iter(arrays)
            xml = _PIXELS.sub(lambda found: _pixels(found, next(remaining)), old)  # noqa: B023
            data, gap = xml.encode(errors="surrogateescape"), bytes(skeleton.size % 2)
            if skeleton.size + len(gap + data) >= 1 << 8 * word.size:
                return None
            moved = entry.pack(code, kind, len(data), word.pack(skeleton.size + len(gap)))
            rest = skeleton.rest[:at] + moved + skeleton.rest[at + entry.size :] + gap + data
            return replace(skeleton, rest=rest)
    return None


def _pixels(found: re.Match[str], array: Array) -> str:
    """The start of an image's Pixels element, after a StageLabel with its origin."""
    prefix, sizes, place = found[1], "", ""
    axes = {axis.name: axis for axis in array.description.axes}
    for role in "XYZ":
        if along := spacing_in(MICRONS, axes.get(role.lower())):
            sizes += f' PhysicalSize{role}="{along.step!r}" PhysicalSize{role}Unit="{_MICRON}"'
            place += f' {role}="{along.origin!r}" {role}Unit="{_MICRON}"'
    if time := spacing_in(SECONDS, axes.get("t")):
        sizes += f' TimeIncrement="{time.step!r}"'
    stage = f'<{prefix}StageLabel Name="origin"{place}/>' if place else ""
    return f"{stage}<{prefix}Pixels{sizes}{_SIZES.sub('', found[2])}"
