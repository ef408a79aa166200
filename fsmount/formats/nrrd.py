"""NRRD: a text header, then the elements in C order. It lists axes fastest first."""

from collections.abc import Iterable, Sequence

import numpy as np

from fsmount.formats import attributes, limits
from fsmount.formats.calibration import spacing
from fsmount.formats.layout import Layout, Literal, NotOfferedError, Pixels, round_up
from fsmount.names import escape
from fsmount.store.arrays import Array, Axis, Role, picture
from fsmount.store.arrays.casts import INTEGER_TYPES
from fsmount.store.arrays.views.values import exact

_TYPES = {name: name for name in INTEGER_TYPES} | {"float32": "float", "float64": "double"}
_KINDS = {Role.SPACE: "domain", Role.TIME: "time", Role.CHANNEL: "list", Role.ROW: "list"}
_MOST_AXES = 16
_ALIGNMENT = 64


def dtype_that_fits(array: Array) -> np.dtype:
    dtype = limits.file_dtype(array, _TYPES, "NRRD")
    limits.require_elements(array)
    limits.require_rank(array, _MOST_AXES, "NRRD")
    if not array.shape:
        raise NotOfferedError("NRRD needs at least one axis")
    return dtype


def layout(array: Array) -> Layout:
    dtype, axes = dtype_that_fits(array), array.description.axes[::-1]
    fields = {
        "type": _TYPES[dtype.name],
        "dimension": str(len(axes)),
        "sizes": " ".join(str(axis.size) for axis in axes),
        "kinds": " ".join(_KINDS[axis.role] for axis in axes),
        "labels": _quoted(axis.name for axis in axes),
        **_geometry(axes, [len(axes) - 1 - at for at in picture.space_order(array.description)]),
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


def _geometry(axes: Sequence[Axis], slowest_first: Sequence[int]) -> dict[str, str]:
    """Directions for up to three space axes, and spacings for the rest: no axis may have both."""
    known = {at: found for at, axis in enumerate(axes) if (found := spacing(axis))}
    space = [at for at in reversed(slowest_first) if at in known][:3]
    others = {at: found for at, found in known.items() if at not in space and found.unit}
    fields = {}
    if space:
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


def _vector(numbers: Iterable[float]) -> str:
    return f"({','.join(map(repr, numbers))})"


def _quoted(texts: Iterable[str | None]) -> str:
    """Escaped as in a view's name: readers disagree about quotes, backslashes and spaces."""
    return " ".join(f'"{escape(text or "")}"' for text in texts)
