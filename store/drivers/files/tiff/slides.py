"""The pixel size of a whole slide, which its scanner states in a form of its own."""

import contextlib
import math
import re
from dataclasses import replace
from typing import Any

from fsmount.store.conventions.stated import Measure, Stated

_MICRONS_PER_PIXEL = {
    "svs": re.compile(r"\|\s*MPP\s*=\s*([0-9.]+)\s*(?:\||$)"),
    "bif": re.compile(r'\bScanRes="([0-9.]+)"'),
}
_XMP = 700


def with_pixel_size(stated: Stated, series: Any, number: int) -> Stated:
    """It holds for the scan, which comes first, and not for the thumbnail that repeats it."""
    page = series.keyframe
    if number == 0 and (pattern := _MICRONS_PER_PIXEL.get(series.kind)):
        found = pattern.search(page.description) or pattern.search(str(page.tags.valueof(_XMP)))
        with contextlib.suppress(ValueError):
            if found and 0 < (step := float(found[1])) < math.inf:
                return replace(stated, calibration=dict.fromkeys("YX", Measure(step, "micrometer")))
    return stated
