"""What a description knows of an array's place on a map, with no coordinate read."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from fsmount.store.arrays.selection import Indices


class Transform(NamedTuple):
    """From a column and a row, counted from the first pixel's outer corner, to x and y.

    In rasterio's order: x = a * column + b * row + c, and y = d * column + e * row + f.
    """

    a: float
    b: float
    c: float
    d: float
    e: float
    f: float

    @classmethod
    def from_gdal(cls, c: float, a: float, b: float, f: float, d: float, e: float) -> "Transform":
        return cls(a, b, c, d, e, f)

    @property
    def for_gdal(self) -> tuple[float, ...]:
        return self.c, self.a, self.b, self.f, self.d, self.e

    @property
    def is_rotated(self) -> bool:
        return bool(self.b or self.d)

    @property
    def has_area(self) -> bool:
        return bool(np.isfinite(self).all()) and self.a * self.e != self.b * self.d

    def at(self, column: Any, row: Any) -> tuple[Any, Any]:
        return self.a * column + self.b * row + self.c, self.d * column + self.e * row + self.f

    def moved(self, column: float, row: float, across: float = 1, down: float = 1) -> "Transform":
        """Of a grid that starts at that corner, with pixels that are so many of ours."""
        x, y = self.at(column, row)
        terms = self.a * across, self.b * down, x, self.d * across, self.e * down, y
        return Transform(*(float(term) + 0.0 for term in terms))  # no -0.0

    def flipped(self, width: int, height: int, *, columns: bool, rows: bool) -> "Transform":
        return self.moved(width * columns, height * rows, -1 if columns else 1, -1 if rows else 1)

    @property
    def transposed(self) -> "Transform":
        return Transform(self.b, self.a, self.c, self.e, self.d, self.f)


@dataclass(frozen=True)
class Georeference:
    """What the metadata says of the stored grid. Each axis's `Lattice` leads there from a view."""

    crs: str | None = None
    """As it is stated: WKT, PROJJSON, a PROJ string, a code, or CF's parameters as JSON."""
    is_crs_assumed: bool = False
    """It has only a latitude and a longitude, which are taken for WGS 84's."""
    transform: Transform | None = None
    """It may be stale, so coordinates come first."""
    centres: tuple[Any, Any] | None = None
    """Of a rotated grid, two `CoordinateVariable`s with each stored pixel's x and y."""
    problem: str | None = None
    """Why no transform can be given."""


@dataclass(frozen=True)
class Lattice:
    """Where the positions of a map's axis lie among the stored ones."""

    letter: Literal["x", "y"]
    size: int
    stored_size: int
    coordinate: Any = None
    """The stored axis's `CoordinateVariable`."""
    crs: str | None = field(default=None, repr=False)
    """Which has the unit of a coordinate that states none."""
    first: float = 0
    """The stored index at the centre of position 0."""
    step: int | None = 1
    """None once the positions are uneven."""
    period: int = 0
    """If the positions run off one end and come back at the other: after how many they repeat."""
    is_ragged: bool = False
    """A bin has had a short last block, whose mean coordinate is not its centre."""

    def select(self, indices: Indices) -> "Lattice":
        if self.step is None:
            return replace(self, size=len(indices))
        first, period = self.first + int(indices[0]) * self.step, self.period
        if isinstance(indices, range):
            steps = [indices.step * self.step]
        else:
            steps = sorted((np.unique(np.diff(indices)) * self.step).tolist(), key=abs)
        # A global grid may have its first meridian again at its end.
        if len(steps) == 2 and 0 <= self.stored_size - abs(steps[0] - steps[1]) <= 1:
            period = abs(steps[0] - steps.pop()) if self.letter == "x" and self.coordinate else 0
            steps = steps if period else [0]
        step = self.step if not steps else steps[0] if len(steps) == 1 else None
        return replace(self, size=len(indices), first=first, step=step or None, period=period)

    def bin(self, factor: int) -> "Lattice":
        """A short last block keeps the size of the others, and so reaches past the edge."""
        size, factor = -(-self.size // factor), min(factor, self.size)
        if self.step is None:
            return replace(self, size=size)
        first = self.first + (factor - 1) / 2 * self.step
        is_ragged = self.is_ragged or self.size % factor > 0
        return replace(self, size=size, first=first, step=self.step * factor, is_ragged=is_ragged)

    def over(self, coordinate: Any) -> "Lattice":
        """Of an axis that was put together anew, and has that coordinate."""
        (size,) = coordinate.array.shape
        return Lattice(self.letter, size, size, coordinate, self.crs)
