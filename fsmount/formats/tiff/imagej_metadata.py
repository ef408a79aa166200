"""What ImageJ keeps beside the pixels: dimensions, calibration, channel colours and ranges."""

import re
import struct
from fractions import Fraction

import numpy as np

from fsmount.formats.hyperstack import Hyperstack
from fsmount.formats.tiff.ifd import BYTE, LONG, SHORT, Tags
from fsmount.store.arrays import Axis, picture
from fsmount.store.arrays.units import microns_per, seconds_per
from fsmount.store.conventions.stated import Annotations
from fsmount.store.drivers.files.tiff.imagej_tags import (
    BLOCK_LENGTHS,
    BLOCKS,
    NUMBERING,
    SIGNED_SHIFT,
)

_MOST_COMPOSITE_CHANNELS = 7
_MOST_LABELS = 10_000
_UINT32_MAX = 2**32 - 1
_COLOUR_MAP = 320


def description(stack: Hyperstack) -> bytes:
    """Every line ends in a newline: without one after `images=`, ImageJ walks the whole chain."""
    counts = {"channels": stack.size("C"), "slices": stack.size("Z"), "frames": stack.size("T")}
    fields: dict[str, object] = {"ImageJ": "1.53t", "images": stack.planes}
    fields |= {name: count for name, count in counts.items() if count > 1}
    if sum(count > 1 for count in counts.values()) > 1:
        fields["hyperstack"] = "true"
    if counts["channels"] > 1:
        fits = counts["channels"] <= _MOST_COMPOSITE_CHANNELS
        fields["mode"] = "composite" if fits else "grayscale"
    fields |= _space_fields(stack) | _time_fields(stack.axis("T"))
    if len(ranges := _display_ranges(stack)) == 1:
        fields["min"], fields["max"] = ranges[0]
    fields["loop"] = "false"
    return "".join(f"{name}={value}\n" for name, value in fields.items()).encode("ascii") + b"\0"


def resolution(axis: Axis | None) -> tuple[int, int]:
    """Pixels per unit, as a TIFF rational."""
    size, _ = _pixel_size(axis)
    fraction = Fraction(min(size, 1 / size)).limit_denominator(_UINT32_MAX)
    small, large = fraction.numerator, fraction.denominator
    return (large, small) if size < 1 else (small, large)


def block_tags(kinds: Annotations) -> Tags:
    """The blocks' lengths, and the blocks themselves after an index."""
    if not kinds:
        return {}
    # The four-letter codes are 32-bit numbers, so a little-endian file holds them reversed.
    counts = (code.encode()[::-1] + struct.pack("<I", len(kinds[code])) for code in kinds)
    blocks = [b"JIJI" + b"".join(counts), *(block for each in kinds.values() for block in each)]
    return {BLOCK_LENGTHS: (LONG, [*map(len, blocks)]), BLOCKS: (BYTE, b"".join(blocks))}


def channel_blocks(stack: Hyperstack) -> dict[str, tuple[bytes, ...]]:
    """Labels, display ranges and colour tables."""
    channels = stack.channels
    kinds: dict[str, tuple[bytes, ...]] = {}
    repeats = stack.size("T") * stack.size("Z")
    if any(channel.name for channel in channels) and repeats * len(channels) <= _MOST_LABELS:
        names = [(channel.name or "").encode("utf-16-le", "replace") for channel in channels]
        kinds["labl"] = tuple(names * repeats)
    if len(ranges := _display_ranges(stack)) > 1:
        kinds["rang"] = (np.array(ranges, "<f8").tobytes(),)
    if channels and all(channel.colour for channel in channels):
        ramp = np.arange(256) / 255
        kinds["luts"] = tuple(
            np.rint(np.outer(channel.colour or (), ramp)).astype(np.uint8).tobytes()
            for channel in channels
        )
    return kinds


def colour_map_tags(stack: Hyperstack) -> Tags:
    """ImageJ ignores the block of a lone channel's colour, and takes 256 entries at any depth."""
    colour = stack.channels[0].colour if stack.channels else None
    if stack.size("C") * stack.size("S") > 1 or colour in (None, (255, 255, 255)):
        return {}
    table = np.rint(np.outer(colour or (), np.arange(256) / 255)).astype(int) * 0x101
    return {_COLOUR_MAP: (SHORT, table.ravel().tolist())}


def property_blocks(stack: Hyperstack) -> dict[str, tuple[bytes, ...]]:
    """ImageJ keeps an image's properties with its window, and writes them at every save."""
    if (numbering := stack.array.origin.numbering) is None:
        return {}
    return {"prop": (NUMBERING.encode("utf-16-le"), numbering.key.encode("utf-16-le"))}


def _display_ranges(stack: Hyperstack) -> list[tuple[float, float]]:
    channels = stack.channels
    ranges = [channel.display_range for channel in channels if channel.display_range]
    shift = SIGNED_SHIFT if stack.array.dtype.name in ("int8", "int16") else 0.0
    shifted = [(low + shift, high + shift) for low, high in ranges]
    return shifted if len(ranges) == len(channels) else []


def _pixel_size(axis: Axis | None) -> tuple[float, str | None]:
    """Lengths are in microns, which Bio-Formats assumes for `spacing` whatever `unit` says."""
    if axis is None or not axis.unit or not axis.scale:
        return 1.0, None
    microns = microns_per(axis.unit)
    size = float(f"{abs(axis.scale) * (microns or 1):.15g}")
    if microns and size < _UINT32_MAX and 1 / size < _UINT32_MAX:
        return size, "micron"
    size = abs(axis.scale)
    return (size, _as_text(axis.unit)) if max(size, 1 / size) < _UINT32_MAX else (1.0, None)


def _space_fields(stack: Hyperstack) -> dict[str, object]:
    fields: dict[str, object] = {}
    sizes = {role: _pixel_size(stack.axis(role)) for role in "XYZ" if stack.axis(role)}
    if any(unit for _, unit in sizes.values()):
        fields["unit"] = sizes["X"][1] or "pixel"
        for role, (_, unit) in sizes.items():
            if unit != sizes["X"][1]:
                fields[f"{role.lower()}unit"] = unit or "pixel"
        if "Z" in sizes:
            fields["spacing"] = sizes["Z"][0]
    for role, (_, unit) in sizes.items():
        axis = stack.axis(role)
        origin, step = axis and picture.lowest_position(axis), axis and abs(axis.scale or 0)
        if origin and step and (unit or step == 1):
            fields[f"{role.lower()}origin"] = -origin / step
    return fields


def _time_fields(axis: Axis | None) -> dict[str, object]:
    if axis is None or not axis.unit or not axis.scale:
        return {}
    if seconds := seconds_per(axis.unit):
        return {"finterval": float(f"{abs(axis.scale) * seconds:.15g}")}
    return {"finterval": abs(axis.scale), "tunit": _as_text(axis.unit)}


def _as_text(text: str) -> str:
    """Escaped as in a Java properties file, so that a unit cannot start a field of its own."""
    return re.sub(r"[^A-Za-z0-9_./^ -]", lambda m: f"\\u{min(ord(m[0]), 0xFFFD):04X}", text[:64])
