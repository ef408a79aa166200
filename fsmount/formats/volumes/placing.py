"""Which of a view's axes each of a saved volume's is, which way round, and how it is calibrated."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats import nifti, nrrd
from fsmount.formats.calibration import MICRONS, spacing
from fsmount.formats.hyperstack import as_hyperstack
from fsmount.formats.layout import NotOfferedError
from fsmount.formats.saved_file import wrong_shape
from fsmount.formats.volumes import crossing
from fsmount.store.arrays import Array, Axis, Role, picture
from fsmount.store.arrays.units import microns_per, seconds_per
from fsmount.store.conventions import orientation
from fsmount.store.conventions.stated import Measure
from fsmount.store.drivers.files.volume import Volume

_ORDERS = {"nifti": "CTZYXS", "mrc": "TCSZYX"}
_MICRONS_PER_ANGSTROM = 1e-4
_MOST_TILT = 2e-3
"""In radians. A quaternion in single precision is this coarse near half a turn."""
_MOST_SHIFT = 0.25
"""In voxels."""
_CURE = "keep the geometry and the format of the file that was read, or save it under a new name"


class Placed(dict[int, int]):
    """The view's axis for each of the file's that is longer than 1."""

    order: list[int]
    """The view's axes, as the file has them."""
    flipped: tuple[int, ...] = ()
    measures: Mapping[int, Measure] = {}
    """What the file says of the view's axes, in their own units."""


class _View:
    """An array as our file of that format shows it."""

    def __init__(self, array: Array, format: str) -> None:
        self.array, description = array, array.description
        self.axes, self.frame = description.axes, orientation.frame_of(description)
        if format == "nrrd":
            order, self.microns = [*range(len(self.axes))], nrrd.microns_in_unit(description)
            space = [at for at in picture.space_order(description)[::-1] if spacing(self.axes[at])]
        else:
            try:
                stack = as_hyperstack(array)
            except NotOfferedError as error:
                raise RefusedSaveError(f"no such file fits the view: {error}") from None
            order, space = (
                [stack.positions[role] for role in roles if role in stack.positions]
                for roles in (_ORDERS[format], "XYZ")
            )
            is_nifti = format == "nifti"
            self.microns = nifti.microns_in_unit(stack) if is_nifti else _MICRONS_PER_ANGSTROM
        self.order = [at for at in order if self.axes[at].size > 1]
        self.is_stacked = len(space) > 2 and self.order[1:2] == space[2:3]
        """It is several volumes, each of several sections."""
        self.vectors = dict(zip(space, np.eye(3), strict=False))
        self.basis = np.eye(3)[: len(self.vectors)]
        if self.frame not in (None, orientation.UNKNOWN):
            directed = orientation.directed(description)
            self.basis = np.array([a.direction.vector for a in directed if a.direction])
            places = (at for at, axis in enumerate(self.axes) if axis.direction)
            self.vectors = dict(zip(places, self.basis, strict=False))
        units = {at: found.unit for at in self.vectors if (found := spacing(self.axes[at]))}
        self.has_unit = {at for at, unit in units.items() if unit == MICRONS}
        if format == "nifti":  # which has one for all
            self.has_unit = {*self.vectors} if {*units.values()} - {None} == {MICRONS} else set()


def upright(volume: Volume) -> list[int]:
    """Its axes, slowest first. MRC's sections, rows and columns can each be any of z, y and x."""
    axes = [*range(len(volume.axes))]
    if volume.format != "mrc":
        return axes
    space = [at for at in axes if volume.axes[at].role is Role.SPACE]
    ranked = iter(sorted(space, key=lambda at: volume.axes[at].name, reverse=True))
    return [next(ranked) if at in space else at for at in axes]


def placed_on(volume: Volume, array: Array) -> Placed:
    """Values go where the file says that they lie, if that is where the view's do."""
    view = _View(array, volume.format)
    crossed = None if _is_default(volume) else _from_another_format(volume, view)
    return _as_it_says(volume, view) if crossed is None else crossed


def _from_another_format(volume: Volume, view: _View) -> Placed | None:
    """If it has the very numbers that ITK gets from another of the view's files."""
    space, is_scan = [view.axes[at] for at in view.vectors], view.frame in orientation.ANATOMICAL
    units = crossing.UNITS | ({"nrrd": "mm"} if is_scan else {})
    sources = {name for name, unit in units.items() if crossing.has_numbers_in(volume, space, unit)}
    if volume.format in sources:
        return None
    if sources and "mrc" in (*sources, volume.format):
        # MRC has no directions, so its origin means nothing elsewhere, and the reverse.
        is_turned = volume.format != "mrc" and (is_scan or not crossing.is_upright(volume))
        return None if is_turned else _by_position(volume, view, {})
    has_unit = any(microns_per(axis.unit) for axis in space)
    other = {"nrrd": "nifti", "nifti": "nrrd"}.get(volume.format)
    if is_scan or other is None or (has_unit and other not in sources):
        return None
    unit = units[other] if has_unit else None
    crossed, is_in_place = _tried(crossing.restated(volume, unit, nrrd.RAS_TO_LPS), view)
    _, is_in_place_as_written = _tried(crossing.restated(volume, unit, (1, 1, 1)), view)
    if not has_unit:
        return crossed if is_in_place and not is_in_place_as_written else None
    if crossed and crossed.flipped and is_in_place_as_written:  # it is centred on the origin
        raise RefusedSaveError(f"its geometry has either lost its unit or been turned; {_CURE}")
    return crossed


def _tried(volume: Volume, view: _View) -> tuple[Placed | None, bool]:
    """With whether it lies over the view's very voxels."""
    try:
        placed = _as_it_says(volume, view)
    except RefusedSaveError:
        return None, False
    long = (at for at in view.vectors if view.axes[at].size > 1)
    return placed, all(_covers(placed.measures.get(at), view.axes[at]) for at in long)


def _as_it_says(volume: Volume, view: _View) -> Placed:
    placed = _by_position(volume, view, {})
    vectors, corner = _in_the_world_of(view, volume)
    senses = _parallels(volume, view, vectors, placed) if vectors else {}
    is_default = _is_default(volume)
    if vectors and senses is not None:
        long = {own: its for own, (its, _) in senses.items() if volume.axes[own].size > 1}
        turned = _by_position(volume, view, long)
        if turned is not None:
            backward = {
                own for own in long if senses[own][1] * (view.axes[long[own]].scale or 1) < 0
            }
            turned.flipped = tuple(sorted(long[own] for own in backward))
            turned.measures = _measures(volume, view, turned, senses, corner)
            if turned == placed and not turned.flipped:
                return _without_space(turned, view) if is_default else turned
            if all(_covers(turned.measures.get(its), view.axes[its]) for its in long.values()):
                if is_default and placed is not None:
                    raise RefusedSaveError(
                        "its geometry is either a placeholder or means that it was turned; " + _CURE
                    )
                return turned
    if placed is None:
        raise wrong_shape(volume.shape, view.array)
    if vectors and not (is_default and view.frame not in orientation.ANATOMICAL):
        raise RefusedSaveError(f"its axes point other ways than the view's; {_CURE}")
    placed.measures = _measures(volume, view, placed, {}, None)
    return _without_space(placed, view) if is_default else placed


def _by_position(volume: Volume, view: _View, known: Mapping[int, int]) -> Placed | None:
    """Programs move channels and time to where their own images have them, and nothing else."""
    axes, pairs = volume.axes, dict(known)
    own = [at for at in upright(volume) if axes[at].size > 1 and at not in known]
    its = [at for at in view.order if at not in known.values()]
    moves = [(Role.CHANNEL, {Role.CHANNEL}), (Role.TIME, {Role.TIME})]
    for role, roles in [*moves, (Role.CHANNEL, {Role.TIME, Role.ROW})] * volume.has_roles:
        mine = [at for at in own if axes[at].role is role]
        theirs = [at for at in its if view.axes[at].role in roles]
        if len(mine) == len(theirs) == 1:
            own.remove(mine[0])
            its.remove(theirs[0])
            pairs[mine[0]] = theirs[0]
    sizes = [axes[at].size for at in own]
    if volume.format == "mrc" and view.is_stacked and len(own) == len(its) - 1 and not pairs:
        # ITK knows no stacks of volumes, and gives back all their sections in a row.
        expected = [math.prod(view.axes[at].size for at in its[:2])]
        if own != sorted(own) or sizes != expected + [view.axes[at].size for at in its[2:]]:
            return None
        placed = Placed(zip(own, its[1:], strict=True))
        placed.order = its
        return placed
    pairs |= zip(own, its, strict=False)
    if len(own) != len(its) or any(axes[a].size != view.axes[b].size for a, b in pairs.items()):
        return None
    if volume.has_roles and any(
        axes[a].role is Role.CHANNEL and view.axes[b].role is Role.SPACE for a, b in pairs.items()
    ):
        return None
    placed = Placed(pairs)
    placed.order = [pairs[at] for at in sorted(pairs)]
    return placed


def _in_the_world_of(
    view: _View, volume: Volume
) -> tuple[dict[int, np.ndarray], np.ndarray | None]:
    """Its directions and corner. Unless both worlds are anatomical, numbers count as written.

    ITK calls every world left-posterior-superior, as we call a scan's in data.nrrd.
    """
    directed = {
        at: (axis.origin, np.array(axis.direction.vector), axis.direction.frame)
        for at, axis in enumerate((*volume.axes, *volume.dropped))
        if axis.direction and axis.direction.frame != orientation.UNKNOWN
    }
    is_anatomical = any(frame in orientation.ANATOMICAL for *_, frame in directed.values())
    signs = volume.signs
    if view.frame in orientation.ANATOMICAL:
        signs = nrrd.RAS_TO_LPS if volume.format == "nrrd" and not is_anatomical else (1, 1, 1)
    vectors = {at: v * signs for at, (_, v, _) in directed.items() if at < len(volume.axes)}
    parts = [None if origin is None else origin * v * signs for origin, v, _ in directed.values()]
    is_placed = parts and all(part is not None for part in parts)
    return vectors, np.sum(np.array(parts), axis=0) if is_placed else None


def _parallels(
    volume: Volume, view: _View, vectors: Mapping[int, np.ndarray], placed: Placed | None
) -> dict[int, tuple[int, int]] | None:
    """The view's axis along each, with 1 or -1 for the same way or the other. None if askew."""
    found = {}
    for own, vector in vectors.items():
        for its, other in view.vectors.items():
            sense = 1 if vector @ other > 0 else -1
            if np.linalg.norm(vector - sense * other) < _MOST_TILT:
                found[own] = its, sense
        # NIfTI's third axis has a direction even if a program has put channels there.
        is_space = placed is None or placed.get(own) in view.vectors
        if own not in found and volume.axes[own].size > 1 and is_space:
            return None
    return found


def _is_default(volume: Volume) -> bool:
    """What an array is given that is saved with no geometry, by ITK or with nibabel's np.eye(4)."""
    space = [axis for axis in volume.axes[::-1] if axis.role is Role.SPACE]
    if not volume.may_be_default or any(a.scale not in (None, 1) or a.origin for a in space):
        return False
    vectors = np.array([axis.direction.vector for axis in space if axis.direction]).reshape(-1, 3)
    usual = (np.diag(signs)[: len(vectors)] for signs in ((1, 1, 1), nrrd.RAS_TO_LPS))
    return any(np.allclose(vectors, each) for each in usual)


def _without_space(placed: Placed, view: _View) -> Placed:
    placed.measures = {at: each for at, each in placed.measures.items() if at not in view.vectors}
    return placed


def _covers(measure: Measure | None, axis: Axis) -> bool:
    if measure is None or measure.origin is None or not axis.scale:
        return False
    shift = abs(measure.origin - (picture.lowest_position(axis) or 0))
    stretch = abs((measure.step or 1) - abs(axis.scale)) * axis.size
    return max(shift, stretch) <= _MOST_SHIFT * abs(axis.scale)


def _measures(
    volume: Volume,
    view: _View,
    placed: Placed,
    senses: Mapping[int, tuple[int, int]],
    corner: np.ndarray | None,
) -> dict[int, Measure]:
    """A file with no unit is in that of ours, since ITK and many scripts pass on only numbers."""
    firsts = {}
    if corner is not None and len(view.basis):
        solved = np.linalg.lstsq(view.basis.T, corner, rcond=None)[0]
        firsts = dict(zip(view.vectors, solved.tolist(), strict=False))
    measures, bare = {}, {}
    for own, its in (placed | {own: its for own, (its, _) in senses.items()}).items():
        saved, axis = volume.axes[own], view.axes[its]
        # Where our MRC file has no size, ITK makes one up.
        is_made_up = volume.format == "mrc" and volume.may_be_default and its not in view.has_unit
        if not saved.scale or (is_made_up and saved.scale == 1):
            continue
        if its not in view.vectors:
            if saved.role is axis.role is Role.TIME and (interval := _interval(saved, axis)):
                measures[its] = interval
            continue
        step = saved.scale * senses.get(own, (its, 1))[1]
        first = firsts.get(its) if senses else saved.origin
        lowest = None if first is None else min(first, first + step * (axis.size - 1))
        factor, unit = 1.0, Measure.of(axis).unit
        served = (microns_per(saved.unit) or view.microns) / view.microns
        if its in view.has_unit:
            factor = served * view.microns / (microns_per(unit) or view.microns)
        elif saved.unit and (unit is None or volume.format == "mrc"):
            bare[its] = saved.unit
        if not axis.scale and any(
            math.isclose(abs(step) * n, 1, rel_tol=1e-5) for n in (1, served)
        ):
            bare.pop(its, None)
            continue  # as our file has it for uneven positions
        numbers = (n and float(f"{n * factor:.12g}") for n in (abs(step), lowest))
        measures[its] = Measure(next(numbers), unit, next(numbers))
    # ITK calls any length in NIfTI millimetres, so that alone gives an array no unit.
    is_resized = any(not measures[at].has_step_of(Measure.of(view.axes[at])) for at in bare)
    is_meant = is_resized or volume.format != "nifti" or {*bare.values()} != {"mm"}
    return measures | {at: replace(measures[at], unit=bare[at]) for at in bare if is_meant}


def _interval(saved: Axis, axis: Axis) -> Measure | None:
    """ITK calls any time seconds, and its default is one of them."""
    stated, ours = Measure(abs(saved.scale or 1), saved.unit), Measure.of(axis)
    if not seconds_per(saved.unit) or (saved.scale == 1 and saved.unit == "s"):
        return None
    if seconds_per(ours.unit):
        return stated.converted(ours.unit)
    return None if replace(stated, unit=ours.unit).has_step_of(ours) or ours.unit else stated
