"""NIfTI-1 and NIfTI-2: single files, compressed or not, and pairs of .hdr and .img."""

import contextlib
import re
import struct
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Axis, Role
from fsmount.store.arrays.description import Direction, make_axes
from fsmount.store.arrays.stored import NodeArray
from fsmount.store.conventions import orientation
from fsmount.store.drivers.files import volume as volumes
from fsmount.store.drivers.files.decoders import CutShortError
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.volume import Volume, as_text, as_written, exactly
from fsmount.store.errors import MetadataError

LABEL_INTENT = 1002
_VECTOR_INTENT = 1007
_VERSIONS = {struct.pack(f"{order}i", size): (order, size) for order in "<>" for size in (348, 540)}
_SAMPLES = {128: 3, 2304: 4}
_LENGTHS = {1: "m", 2: "mm", 3: "um"}
_TIMES = {8: "s", 16: "ms", 24: "us", 32: "Hz", 40: "ppm", 48: "rad/s"}
_NAMES = ("x", "y", "z", "t", "c", "v", "w")
_TEXTS = ("descrip", "aux_file", "intent_name")
_NUMBERS = (
    *("intent_code", "intent_p1", "intent_p2", "intent_p3", "cal_min", "cal_max", "dim_info"),
    *("slice_code", "slice_start", "slice_end", "slice_duration"),
)
_MOST_EXTENSIONS = 1000


class Nifti(Inside):
    def node(self, path: str) -> NodeArray:
        volume, file = self.file.parse(read_volume), self.file
        if volume.format == "nifti_pair":
            file = file.named(re.sub(r"(?i)\.hdr$", ".img", file.name))
            if file.identity == self.file.identity:
                raise file.refusal("it is only a header, and is not called NAME.hdr")
        return volumes.array_of(replace(volume, format="nifti"), self, file)


def read_volume(file: Any) -> Volume:
    return volumes.unless_compressed(file, _read)


def header_in(file: Any) -> Any:
    """nibabel's, as it is stored."""
    import nibabel  # slow to import, and a mount needs it only for saves

    start = file.read(4)
    if not any(start in known[: len(start)] or not start.strip(b"\0") for known in _VERSIONS):
        raise MetadataError("it is not a NIfTI file")
    if start not in _VERSIONS:
        raise CutShortError("its header is cut short")
    order, size = _VERSIONS[start]
    kind: Any = nibabel.Nifti1Header if size == 348 else nibabel.Nifti2Header
    header = kind(start + exactly(file, size - 4), order, check=False)
    if not re.fullmatch(rb"n[+i][12]", header["magic"].item()):
        raise MetadataError("it is not a NIfTI file; an Analyze file states no left and right")
    return header


def _read(file: Any) -> Volume:
    header = header_in(file)
    size, code = int(header["sizeof_hdr"]), int(header["datatype"])
    is_single = b"+" in header["magic"].item()
    start = int(header["vox_offset"]) or (size + 4) * is_single
    if start < (size + 4) * is_single or not 1 <= header["dim"][0] <= len(_NAMES):
        raise MetadataError("its header has an impossible vox_offset or dim")
    axes = _axes(header)
    space, notes = _in_the_world(header, axes[:3])
    dropped, axes[:3] = space[len(axes) :], space[: len(axes)]
    if samples := _SAMPLES.get(code):
        name = "s" if len(axes) > _NAMES.index("c") else "c"
        axes.insert(0, volumes.in_colour(Axis(name, samples, Role.CHANNEL, 1)))
    extensions = _extensions(file, header, start - size) if is_single else []
    slope, intercept = float(header["scl_slope"]), float(header["scl_inter"])
    is_scaled = slope and np.isfinite(slope) and (slope, intercept) != (1, 0) and not samples
    if is_scaled and not np.isfinite(intercept):
        raise MetadataError("it has a slope, and an intercept that is no number")
    return Volume(
        "nifti" if is_single else "nifti_pair",
        tuple(axes[::-1]),
        np.dtype("u1") if samples else _dtype(header),
        start,
        dropped=tuple(dropped),
        packing=(slope, intercept) if is_scaled else None,
        extras=_extras(header) | ({"extensions": extensions} if extensions else {}),
        has_more=extensions is None,
        is_label=header["intent_code"] == LABEL_INTENT and not is_scaled,
        may_be_default=space[0].unit in (None, "mm"),
        notes=notes,
    )


def _dtype(header: Any) -> np.dtype:
    """What the 128-bit types mean depends on the machine that wrote them."""
    with contextlib.suppress(KeyError):
        dtype = header.get_data_dtype()
        if dtype.kind in "iufc" and dtype.itemsize <= (16 if dtype.kind == "c" else 8):
            return np.dtype(dtype.str)
    raise MetadataError(f"its datatype {int(header['datatype'])} is not supported")


def _axes(header: Any) -> list[Axis]:
    """Fastest first."""
    shape, units = header.get_data_shape(), int(header["xyzt_units"])
    axes = []
    for at, axis in enumerate(make_axes(shape, [1] * len(shape), _NAMES[: len(shape)])):
        step = abs(as_written(header["pixdim"][at + 1]))
        axis = replace(axis, scale=step if 0 < step < np.inf and at < 4 else None, origin=None)
        if at < 3:
            axis = replace(axis, unit=_LENGTHS.get(units & 0o7))
        elif at == 3 and axis.scale:
            first = as_written(header["toffset"])
            first = first if np.isfinite(first) else 0.0
            axis = replace(axis, unit=_TIMES.get(units & 0o70), origin=first or None)
        axes.append(axis)
    return axes


def _in_the_world(header: Any, axes: list[Axis]) -> tuple[list[Axis], tuple[str, ...]]:
    """Always x, y and z. As in nibabel, the sform counts for more than the qform."""
    space = [*axes, *(replace(axes[0], name=name, size=1) for name in "xyz"[len(axes) :])]
    found, notes = [], []
    for form in ("sform", "qform"):
        if 1 <= (code := int(header[f"{form}_code"])) <= len(orientation.ANATOMICAL):
            try:
                matrix, frame = _matrix(header, form, len(axes)), orientation.ANATOMICAL[code - 1]
                found.append(orientation.placed(space, matrix[:, :3].T, matrix[:, 3], frame))
            except Exception as error:  # nibabel has kinds of its own
                notes.append(f"its {form} is ignored: {error}")
    if not found:
        unknown = (Direction(tuple(row), orientation.UNKNOWN) for row in np.eye(3).tolist())
        pairs = zip(space, unknown, strict=True)
        return [replace(axis, direction=direction) for axis, direction in pairs], (*notes,)
    first, last = ([a.direction.vector for a in found[n] if a.direction] for n in (0, -1))
    if not np.allclose(first, last, atol=1e-2):
        notes.append("its sform and qform point different ways; only the sform is carried")
    # Single precision leaves noise in the length of an oblique step, and pixdim has none.
    return [
        replace(new, scale=old.scale)
        if np.isclose(old.scale or 0, new.scale or 0, 1e-6, 0)
        else new
        for old, new in zip(space, found[0], strict=True)
    ], (*notes,)


def _matrix(header: Any, form: str, rank: int) -> np.ndarray:
    if form == "qform":
        header = header.copy()
        steps = np.abs(header["pixdim"][1:4])
        header["pixdim"][:4] = -1 if header["pixdim"][0] < 0 else 1, *np.where(steps, steps, 1)
    matrix = getattr(header, f"get_{form}")()[:3].astype(header["pixdim"].dtype)
    matrix = np.array([[*map(as_written, row)] for row in matrix])
    if rank == 2 and not matrix[:, 2].any():
        normal = np.cross(matrix[:, 0], matrix[:, 1])
        matrix[:, 2] = normal / np.linalg.norm(normal)
    return matrix


def _extras(header: Any) -> dict[str, Any]:
    texts = {name: as_text(header[name].item().partition(b"\0")[0]) for name in _TEXTS}
    numbers = {name: as_written(header[name]) for name in _NUMBERS if np.isfinite(header[name])}
    if numbers["intent_code"] in (LABEL_INTENT, _VECTOR_INTENT):  # the description says so
        del numbers["intent_code"]
    whole = {name: int(n) if n.is_integer() else n for name, n in numbers.items()}
    return {name: value for name, value in (texts | whole).items() if value}


def _extensions(file: Any, header: Any, room: int) -> list[dict[str, Any]] | None:
    """None if there is too much."""
    if not exactly(file, 4)[0]:
        return []
    if room > volumes.MOST_EXTRA_BYTES:
        return None
    data, found = exactly(file, room - 4), list[dict[str, Any]]()
    while len(data) >= 8 and data.strip(b"\0"):
        size, code = struct.unpack_from(f"{header.endianness}2i", data)
        if not 8 <= size <= len(data) or len(found) == _MOST_EXTENSIONS:
            return None
        found.append({"code": code, "base64": volumes.as_base64(data[8:size])})
        data = data[size:]
    return found
