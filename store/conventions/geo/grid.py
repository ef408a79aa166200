"""The transform of an array or a view, from its coordinates or else from what is stated."""

import math
from dataclasses import dataclass

import numpy as np

from fsmount.store.arrays import Array, Axis, Description, cf, everything
from fsmount.store.arrays.georeference import Georeference, Lattice, Transform
from fsmount.store.arrays.views import values
from fsmount.store.arrays.views.longitudes import FULL_CIRCLE
from fsmount.store.conventions.geo import crs
from fsmount.store.errors import MetadataError

_MOST_COORDINATES = 1 << 22
# In pixels. Coordinates that were rounded to a few decimals pass, and Gaussian latitudes do not.
_MOST_UNEVENNESS = 0.005
_MOST_ROUNDING = 0.25


@dataclass(frozen=True)
class Grid:
    """An array's map axes. Columns run along x and rows along y, in whichever order it has them."""

    stated: Georeference
    y: Lattice
    x: Lattice
    axes: dict[str, Axis]
    """By letter, also if a single index has dropped one."""
    positions: dict[str, int]
    """Of those that remain."""

    @classmethod
    def of(cls, description: Description) -> "Grid":
        """Fetches nothing. Raises `MetadataError` if it is plain already that there is none."""
        if (stated := description.georeference) is None:
            raise MetadataError("it has neither a CRS nor a latitude and a longitude")
        if stated.problem:
            raise MetadataError(stated.problem)
        every = (*description.dropped, *description.axes)
        lattices = {a.lattice.letter: a.lattice for a in every if a.lattice}
        axes = {str(axis.lattice.letter): axis for axis in every if axis.lattice}
        if len(axes) < 2 or any(a.lattice and a.lattice.size != a.size for a in axes.values()):
            raise MetadataError("the view has merged or joined the positions along its x or y")
        for letter, lattice in lattices.items():
            _require_ruler(axes[letter].name, lattice, stated)
        present = enumerate(description.axes)
        positions = {str(axis.lattice.letter): at for at, axis in present if axis.lattice}
        return cls(stated, lattices["y"], lattices["x"], axes, positions)

    @property
    def is_rotated(self) -> bool:
        return bool(self.stated.transform and self.stated.transform.is_rotated)

    @property
    def reads(self) -> list[Array]:
        """What `transform` may fetch."""
        used = (
            self.stated.centres or () if self.is_rotated else (self.x.coordinate, self.y.coordinate)
        )
        return [coordinate.array for coordinate in used if coordinate]

    def transform(self) -> Transform:
        """In the coordinates' own units. Raises `MetadataError` if those prove to be uneven."""
        stated = self.stated.transform
        if stated and self.is_rotated:
            stored = _fitted_to_centres(stated, self.reads) if self.reads else stated
        else:
            c, a = self._ruler(self.x, stated and (stated.c, stated.a))
            f, e = self._ruler(self.y, stated and (stated.f, stated.e))
            stored = Transform(a, 0, c, 0, e, f)
        across, down = self._step_across(stored), self.y.step
        assert down
        found = stored.moved(
            self.x.first + (1 - across) / 2, self.y.first + (1 - down) / 2, across, down
        )
        # As the view's own longitudes are made to run on: 350, 0, 10 as -10, 0, 10.
        ends = found.at(np.array([0.5, self.x.size - 0.5]), 0)[0]
        if self.x.period and min(ends) >= FULL_CIRCLE / 2 and max(ends) >= FULL_CIRCLE:
            return found._replace(c=found.c - FULL_CIRCLE)
        return found

    def on_map(self) -> Transform:
        """In the units of the CRS. A grid that lies wholly past 180 degrees is brought west."""
        found = self.transform()
        if self.stated.crs is None:
            return found
        in_degrees = crs.parse(self.stated.crs).is_geographic
        units = [None if self.is_rotated else _unit(each) for each in (self.x, self.y)]
        if in_degrees and self.stated.transform:  # early rioxarray marked any coordinates as metres
            units = [None if crs.metres_per(unit) else unit for unit in units]
        x, y = crs.factors_to(self.stated.crs, units)
        found = Transform(*(term * x for term in found[:3]), *(term * y for term in found[3:]))
        if in_degrees and not self.is_rotated:
            xs, ys = found.at(
                np.array([0.5, self.x.size - 0.5]), np.array([0.5, self.y.size - 0.5])
            )
            if abs(ys).max() > 90 + abs(found.e):
                raise MetadataError(f"{self.axes['y'].name} reaches {max(ys, key=abs):g} degrees")
            if min(xs) >= FULL_CIRCLE / 2:
                return found._replace(c=found.c - FULL_CIRCLE)
        return found

    @property
    def _is_longitude(self) -> bool:
        return self.axes["x"].compass == "longitude" or bool(self.x.period)

    def _step_across(self, stored: Transform) -> int:
        step, period = self.x.step, self.x.period
        assert step
        if period and abs(abs(period * stored.a) - FULL_CIRCLE) > abs(stored.a) / 20:
            raise MetadataError(_scattered(self.axes["x"].name))
        # Two neighbours across the seam pass for one long step.
        turn = FULL_CIRCLE / abs(stored.a)
        is_pair = self._is_longitude and self.x.size == 2 and not self.x.is_ragged
        if is_pair and abs(step) > 1 and abs(turn - abs(step) - 1) < 0.05:
            return -1 if step > 0 else 1
        return step

    def _ruler(self, lattice: Lattice, stated: tuple[float, float] | None) -> tuple[float, float]:
        """The outer edge of stored position 0, and the step to the next."""
        if lattice.coordinate is None:
            assert stated
            return stated
        name, stored = self.axes[lattice.letter].name, _read(lattice.coordinate.array)
        if len(stored) == 1:
            step = stated[1] if stated else float(np.diff(_read(lattice.coordinate.bounds))[0, 0])
            if not (step and np.isfinite(stored[0] + step)):
                raise MetadataError(f"{name} has one position, of no known width")
            return _plain(stored[0]) - step / 2, step
        is_longitude = lattice.letter == "x" and self._is_longitude
        for span in (range(len(stored)), _covered(lattice)):
            if found := _fitted(stored[span.start : span.stop], span.start, stated, is_longitude):
                return found
        raise MetadataError(
            f"the coordinates along {name} are not evenly spaced; "
            "data.nc has them, and cdo remapbil makes a regular grid of it"
        )


def _require_ruler(name: str, lattice: Lattice, stated: Georeference) -> None:
    if lattice.step is None:
        raise MetadataError(_scattered(name))
    if lattice.coordinate and lattice.stored_size > _MOST_COORDINATES:
        raise MetadataError(f"{name} has more than {_MOST_COORDINATES:,} coordinates to check")
    if stated.transform is None:
        if lattice.coordinate is None:
            raise MetadataError(f"it has no transform, and {name} has no coordinates")
        if lattice.stored_size == 1 and lattice.coordinate.bounds is None:
            raise MetadataError(f"{name} has one position, of no known width")


def _scattered(name: str) -> str:
    return f"the view's positions along {name} are not evenly spaced; take a range of them"


def _unit(lattice: Lattice) -> object:
    return lattice.coordinate and lattice.coordinate.array.description.attributes.get("units")


def _read(array: Array) -> np.ndarray:
    """Only packed values are unpacked, which keeps the precision of the others in sight."""
    is_packed = cf.is_scaled(array.description)
    return (values.unpack(array) if is_packed else array).read(everything(array.shape))


def _plain(number: np.generic) -> float:
    """A float32's 0.1 is taken for 0.1."""
    return float(str(number))


def _covered(lattice: Lattice) -> range:
    """The stored positions under a view, and a neighbour if that is just one."""
    assert lattice.step
    ends = lattice.first, lattice.first + (lattice.size - 1) * lattice.step
    reach = (abs(lattice.step) - 1) / 2
    start, stop = math.floor(min(ends) - reach), math.ceil(max(ends) + reach) + 1
    if lattice.period:
        return range(lattice.stored_size)
    start = max(0, min(start, lattice.stored_size - 2))
    return range(start, max(stop, start + 2))


def _fitted(
    stored: np.ndarray, start: int, stated: tuple[float, float] | None, is_longitude: bool
) -> tuple[float, float] | None:
    """None if they are uneven. What is stated has more digits, so it is kept if it is true."""
    if not np.isfinite(stored).all():
        return None
    centres, indices = stored.astype(float), start + 0.5 + np.arange(len(stored))
    centres[[0, -1]] = _plain(stored[0]), _plain(stored[-1])
    if is_longitude and len(centres) > 2:
        centres = np.unwrap(centres, period=FULL_CIRCLE)
    step = float(f"{(centres[-1] - centres[0]) / (len(centres) - 1):.15g}")
    # Coordinates are often float32's, even where they are stored as float64.
    is_single = stored.dtype.kind == "f" and (stored.astype(np.float32) == stored).all()
    spacing = np.spacing(abs(centres).max().astype(np.float32 if is_single else np.float64))
    rounding = min(2 * float(spacing), _MOST_ROUNDING * abs(step))
    own = float(f"{centres[0] - indices[0] * step:.15g}"), step

    def error(ruler: tuple[float, float]) -> float:
        return abs(ruler[0] + ruler[1] * indices - centres).max()

    if not step or error(own) > rounding + _MOST_UNEVENNESS * abs(step):
        return None
    exactness = rounding if stored.dtype.itemsize < 8 else 0
    return stated if stated and error(stated) <= exactness + 1e-6 * abs(step) else own


def _fitted_to_centres(stated: Transform, centres: list[Array]) -> Transform:
    """From the first row and the first column."""
    height, width = centres[0].shape
    terms: list[float] = []
    for array, (across, down, _) in zip(centres, (stated[:3], stated[3:]), strict=True):
        row = array.read((range(1), range(width))).astype(float).ravel()
        column = array.read((range(height), range(1))).astype(float).ravel()
        across = (row[-1] - row[0]) / (width - 1) if width > 1 else across
        down = (column[-1] - column[0]) / (height - 1) if height > 1 else down
        slack = _MOST_UNEVENNESS * math.hypot(across, down)
        steps = np.concatenate([np.diff(row) - across, np.diff(column) - down, [0]])
        if not abs(steps).max() <= slack:
            raise MetadataError("its coordinates xc and yc are not evenly spaced")
        terms += [across, down, row[0] - (across + down) / 2]
    found, corners = Transform(*map(float, terms)), np.array([[0, width, 0], [0, 0, height]])
    apart = abs(np.subtract(found.at(*corners), stated.at(*corners))).max()
    return stated if apart <= 1e-6 * math.hypot(stated.a, stated.d) else found
