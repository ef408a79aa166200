"""What a file's header says beside the shape and type of its values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fsmount.store.arrays import Axis, Channel, picture
from fsmount.store.arrays.georeference import Georeference
from fsmount.store.arrays.units import microns_per, seconds_per

NO_UNITS = ("", "pixel", "pixels", "reference frame")
USUAL_SLACK = 2e-6
"""Programs pass a calibration on in single precision, or with six digits."""

Annotations = Mapping[str, tuple[bytes, ...]]
"""ImageJ's overlay, selection and Info text, by its own code for each kind. No kind is empty."""


@dataclass(frozen=True)
class Measure:
    """The calibration of one axis."""

    step: float | None = None
    unit: str | None = None
    origin: float | None = None
    """In `unit`, or without one in steps of 1."""
    slack: float = USUAL_SLACK
    """By what share the writer's rounding may have changed `step`."""

    @classmethod
    def of(cls, axis: Axis) -> "Measure":
        unit = None if axis.unit in NO_UNITS else axis.unit
        is_stated = axis.scale and (unit or axis.scale != 1)
        return cls(abs(axis.scale or 1) if is_stated else None, unit, picture.lowest_position(axis))

    @property
    def origin_in_steps(self) -> float | None:
        return None if self.origin is None else self.origin / (self.step or 1)

    def converted(self, unit: str | None) -> "Measure":
        """Unchanged where the units measure different things."""
        for size_of in (microns_per, seconds_per):
            if (ours := size_of(self.unit)) and (theirs := size_of(unit)):
                step, origin = (
                    value and float(f"{value * ours / theirs:.15g}")
                    for value in (self.step, self.origin)
                )
                return replace(self, step=step, unit=unit, origin=origin)
        return self

    def has_step_of(self, other: "Measure") -> bool:
        ours, slack = self.converted(other.unit), max(self.slack, other.slack)
        steps = ours.step or 1, other.step or 1
        return ours.unit == other.unit and math.isclose(*steps, rel_tol=slack)

    def has_origin_of(self, other: "Measure") -> bool:
        """ImageJ counts an origin in pixels and OME in lengths, so a new pixel size keeps one."""
        ours, slack = self.converted(other.unit), max(self.slack, other.slack)
        pairs = [(ours.origin_in_steps or 0, other.origin_in_steps or 0)]
        if ours.unit == other.unit:
            pairs.append(((ours.origin or 0) / (other.step or 1), other.origin_in_steps or 0))
        return any(math.isclose(*pair, rel_tol=slack, abs_tol=1e-3) for pair in pairs)

    def is_like(self, other: "Measure") -> bool:
        return self.has_step_of(other) and self.has_origin_of(other)


class Grid(NamedTuple):
    """Where the centres of a row's or a column's pixels lie on a map."""

    first: float
    step: float


@dataclass(frozen=True)
class Stated:
    calibration: Mapping[str, Measure] = field(default_factory=dict)
    """By the letter of the axis's role."""
    channels: tuple[Channel, ...] = ()
    annotations: Annotations | None = None
    """None if the writer knows nothing of them, and so cannot have meant to remove any."""
    georeference: Georeference | None = None
    descriptions: tuple[str, ...] = ()
    """Of each band, if any has one."""
    unit: str | None = None
    """Of the values."""
    nodata: float | None = None
    packing: tuple[tuple[float, float], ...] = ()
    """Each band's scale and offset, if any has one."""
    numbering: str | None = None
    """The key of the numbering that its labels have, if it came from `relabel`."""

    @property
    def grids(self) -> Mapping[str, Grid] | None:
        """Of a file with a transform, for Y and X. Empty if they lie askew."""
        if not (transform := self.georeference and self.georeference.transform):
            return None
        x, y = transform.at(0.5, 0.5)
        return (
            {} if transform.is_rotated else {"X": Grid(x, transform.a), "Y": Grid(y, transform.e)}
        )
