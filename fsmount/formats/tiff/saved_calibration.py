"""The pixel sizes that a saved TIFF states."""

import contextlib
import math
import re
from typing import Any
from xml.etree import ElementTree

from fsmount.store.arrays.units import microns_per

_CENTIMETRE = 3

Sizes = dict[str, tuple[float, str]]
"""A size and its unit, by axis name."""


def pixel_sizes(tiff: Any) -> Sizes:
    """Calibration is an extra: a file whose own is malformed is saved without it."""
    with contextlib.suppress(ValueError, TypeError, ZeroDivisionError, ElementTree.ParseError):
        sizes = _from_ome(tiff.ome_metadata) if tiff.is_ome else _from_tags(tiff)
        return {
            name: (float(f"{size:.9g}"), "micrometer" if microns_per(unit) == 1 else unit)
            for name, (size, unit) in sizes.items()
            if 0 < size < math.inf and unit not in ("", "pixel", "pixels")
        }
    return {}


def _from_ome(xml: str) -> Sizes:
    pixels = ElementTree.fromstring(xml).find(".//{*}Pixels")
    fields = {} if pixels is None else pixels.attrib
    names = {f"PhysicalSize{axis.upper()}": (axis, "um") for axis in "xyz"}
    return {
        axis: (float(fields[name]), fields.get(f"{name}Unit", unit))
        for name, (axis, unit) in (names | {"TimeIncrement": ("t", "s")}).items()
        if name in fields
    }


def _from_tags(tiff: Any) -> Sizes:
    page, fields = tiff.pages.first, tiff.imagej_metadata or {}
    unit = _unescaped(fields.get("unit", "cm" if page.resolutionunit == _CENTIMETRE else ""))
    steps = {"x": 1 / page.resolution[0], "y": 1 / page.resolution[1]}
    if fields:
        steps["z"] = float(fields.get("spacing", 1))
    sizes = {a: (step, _unescaped(fields.get(f"{a}unit", unit))) for a, step in steps.items()}
    if "finterval" in fields:
        sizes["t"] = float(fields["finterval"]), _unescaped(fields.get("tunit", "s"))
    return sizes


def _unescaped(text: object) -> str:
    return re.sub(r"\\u([0-9A-Fa-f]{4})", lambda match: chr(int(match[1], 16)), str(text))
