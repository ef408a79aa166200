"""NRRD: a text header, then the elements in C order. It lists axes fastest first."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fsmount.formats import attributes, limits
from fsmount.formats.calibration import MICRONS, spacing
from fsmount.formats.layout import Layout, Literal, NotOfferedError, Pixels, round_up
from fsmount.formats.pose import Pose, pose_of
from fsmount.names import escape
from fsmount.store.arrays import Array, Description, Role, picture
from fsmount.store.arrays.casts import INTEGER_TYPES
from fsmount.store.arrays.views.values import exact
from fsmount.store.conventions import orientation

_TYPES = {name: name for name in INTEGER_TYPES} | {"float32": "float", "float64": "double"}
_KINDS = {Role.SPACE: "domain", Role.TIME: "time", Role.CHANNEL: "list", Role.ROW: "list"}
_MOST_AXES = 16
_ALIGNMENT = 64
RAS_TO_LPS = -1, -1, 1


def dtype_that_fits(array: Array) -> np.dtype:
    dtype = limits.file_dtype(array, _TYPES, "NRRD")
    limits.require_elements(array)
    limits.require_rank(array, _MOST_AXES, "NRRD")
    if not array.shape:
        raise NotOfferedError("NRRD needs at least one axis")
    return dtype


def layout(array: Array) -> Layout:
    dtype, description = dtype_that_fits(array), _with_three_dimensions(array.description)
    axes = description.axes[::-1]
    fields = {
        "type": _TYPES[dtype.name],
        "dimension": str(len(axes)),
        "sizes": " ".join(str(axis.size) for axis in axes),
        "kinds": " ".join(_KINDS[axis.role] for axis in axes),
        "labels": _quoted(axis.name for axis in axes),
        **geometry(description),
        "endian": "little",
        "encoding": "raw",
    }
    lines = ["NRRD0004", *(f"{name}: {value}" for name, value in fields.items())]
    for name, value in attributes.for_header(array.description.attributes).items():
        # Some readers take any key for a field, so an attribute called `units` needs the prefix.
        text = attributes.as_json(value).replace("\\", "\\\\")
        lines.append(f"attribute.{escape(name)}:={text}")
    header = "\n".join([*lines, "#"]).encode("ascii")
    header = header.ljust(round_up(len(header) + 2, _ALIGNMENT) - 2) + b"\n\n"
    return Layout(Literal(header), Pixels(exact(array, dtype)))


def microns_in_unit(description: Description) -> float:
    """ITK ignores the unit, and medical programs take a patient to be in millimetres."""
    return 1e3 if orientation.frame_of(description) in orientation.ANATOMICAL else 1.0


def _with_three_dimensions(description: Description) -> Description:
    """ITK needs an axis for each dimension of the world, so a scan's slice keeps one position."""
    axes, directed = description.axes, orientation.directed(description)
    lacking = [axis for axis in directed if axis.name not in description.names]
    if not lacking or orientation.frame_of(description) == orientation.UNKNOWN:
        return description
    at = next((at for at, axis in enumerate(axes) if axis.direction), len(axes))
    return replace(description, axes=(*axes[:at], *lacking, *axes[at:]), dropped=())


def geometry(description: Description) -> dict[str, str]:
    """Directions for up to three space axes, and spacings for the rest: no axis may have both."""
    axes = description.axes[::-1]
    known = {at: found for at, axis in enumerate(axes) if (found := spacing(axis))}
    slowest_first = [len(axes) - 1 - at for at in picture.space_order(description)]
    space = [at for at in reversed(slowest_first) if at in known][:3]
    directed = [at for at, axis in enumerate(axes) if axis.direction]
    if pose := pose_of(description, [axes[at] for at in directed], microns_in_unit(description)):
        space = directed
    others = {at: found for at, found in known.items() if at not in space and found.unit}
    fields = {}
    if pose:
        fields = _of_a_scan(pose, space, len(axes))
    elif space:
        fields["space dimension"] = str(len(space))
        fields["space directions"] = " ".join(
            _vector(known[at].step if at == along else 0 for along in space)
            if at in space
            else "none"
            for at in range(len(axes))
        )
        fields["space origin"] = _vector(known[at].origin for at in space)
        if any(known[at].unit for at in space):
            fields["space units"] = _quoted(known[at].unit for at in space)
    if others:
        listed = [others.get(at) for at in range(len(axes))]
        fields["spacings"] = " ".join(repr(found.step) if found else "NaN" for found in listed)
        fields["units"] = _quoted(found.unit if found else None for found in listed)
    return fields


def _of_a_scan(pose: Pose, space: Sequence[int], rank: int) -> dict[str, str]:
    count, is_anatomical = len(pose.steps), pose.frame in orientation.ANATOMICAL
    signs = np.array(RAS_TO_LPS if is_anatomical else (1, 1, 1))

    def vector(numbers: np.ndarray) -> str:
        return _vector(float(f"{number:.14g}") + 0.0 for number in (numbers * signs)[:count])

    steps = dict(zip(space, map(vector, pose.steps), strict=False))
    fields = {"space": "left-posterior-superior"} if is_anatomical else {}
    fields = fields or {"space dimension": str(count)}
    fields["space directions"] = " ".join(steps.get(at, "none") for at in range(rank))
    fields["space origin"] = vector(pose.corner)
    if pose.has_unit:
        fields["space units"] = _quoted(["mm" if is_anatomical else MICRONS] * count)
    return fields


def _vector(numbers: Iterable[float]) -> str:
    return f"({','.join(map(repr, numbers))})"


def _quoted(texts: Iterable[str | None]) -> str:
    """Escaped as in a view's name: readers disagree about quotes, backslashes and spaces."""
    return " ".join(f'"{escape(text or "")}"' for text in texts)
