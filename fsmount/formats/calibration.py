"""Pixel sizes and positions in the units that headers want."""

import math
from dataclasses import dataclass, replace

from fsmount.store.arrays import Axis, Role, picture
from fsmount.store.arrays.units import microns_per, seconds_per

MICRONS, SECONDS = "um", "s"


@dataclass(frozen=True)
class Spacing:
    step: float = 1.0
    """Negative along a flipped axis."""
    origin: float = 0.0
    unit: str | None = None


def spacing(axis: Axis | None) -> Spacing | None:
    """Lengths in microns, times in seconds, all else in its own unit. None if uneven or absent."""
    if axis is None or not axis.scale:
        return None
    factor, unit = 1.0, axis.unit
    if axis.role is Role.TIME and (seconds := seconds_per(unit)):
        factor, unit = seconds, SECONDS
    elif microns := microns_per(unit):
        factor, unit = microns, MICRONS
    # Fifteen digits, or 8 nm would come out as 0.008000000000000002.
    step, origin = (float(f"{value * factor:.15g}") for value in (axis.scale, axis.origin or 0.0))
    return Spacing(step, origin, unit) if step and math.isfinite(step + origin) else None


def spacing_in(unit: str, axis: Axis | None) -> Spacing | None:
    """For headers that have only one unit, and only positive steps."""
    if axis and axis.scale:
        axis = replace(axis, scale=abs(axis.scale), origin=picture.lowest_position(axis))
    found = spacing(axis)
    return found if found and found.unit == unit else None
