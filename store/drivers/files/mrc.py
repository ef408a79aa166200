"""MRC and CCP4 maps: an image, a volume, or a stack of either."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from fsmount.store.arrays import Axis, Role
from fsmount.store.arrays.stored import NodeArray
from fsmount.store.conventions import orientation
from fsmount.store.drivers.files import volume as volumes
from fsmount.store.drivers.files.decoders import CutShortError
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.volume import Volume, as_text, as_written, exactly
from fsmount.store.errors import MetadataError

_HEADER_BYTES = 1024
_RGB_MODE, _MOST_MODE = 16, 101
_IMOD_STAMP, _IMOD_WORD = 1146047817, 38
_FIRST_VERSION = 20140
_WRITERS_LABEL = re.compile(r"Created by mrcfile\.py .*|")


class Mrc(Inside):
    def node(self, path: str) -> NodeArray:
        return volumes.array_of(self.file.parse(read_volume), self, self.file)


def read_volume(file: Any) -> Volume:
    return volumes.unless_compressed(file, _read)


def header_in(file: Any) -> Any:
    """mrcfile's record. Old files have no stamp, or a wrong one, so the numbers say the order."""
    from mrcfile.dtypes import HEADER_DTYPE  # slow to import, and a mount needs it only for saves

    data = file.read(_HEADER_BYTES)
    padded = data.ljust(_HEADER_BYTES, b"\0")
    orders = "><" if padded[212] == 0x11 else "<>"
    headers = [np.frombuffer(padded, HEADER_DTYPE.newbyteorder(order))[0] for order in orders]
    usable = [each for each in headers if 0 <= each["mode"] <= _MOST_MODE]
    usable.sort(key=lambda each: not 0 <= each["mapc"] <= 3)
    is_text = len(data) < 16 and b"\0" not in data and data
    if not usable or is_text:
        raise MetadataError("it is not an MRC file")
    if len(data) < _HEADER_BYTES or not data.strip(b"\0"):
        raise CutShortError("its header is cut short")
    header = usable[0]
    if not header["map"].startswith(b"MAP") and not _mapping(header):
        raise MetadataError("it is not an MRC file")
    return header


def _read(file: Any) -> Volume:
    from mrcfile import utils

    header = header_in(file)
    extended, mode = int(header["nsymbt"]), int(header["mode"])
    if extended < 0:
        raise MetadataError(f"its extended header has {extended} bytes")
    dtype, notes = _dtype(header)
    sizes = [int(header[name]) for name in ("nx", "ny", "nz")]
    others = []
    if utils.spacegroup_is_volume_stack(header["ispg"]):
        depth = int(header["mz"])
        if depth < 1 or sizes[2] % depth:
            raise MetadataError(f"its {sizes[2]} sections are not whole volumes of {depth}")
        others, sizes[2] = [Axis("t", sizes[2] // depth, Role.TIME, 1, scale=None)], depth
    space = _space(header, sizes)
    dropped: tuple[Axis, ...] = ()
    if header["ispg"] == 0 and sizes[2] == 1:
        dropped = (space.pop(),) * bool(space[0].direction)
    samples = [volumes.in_colour(Axis("c", 3, Role.CHANNEL, 1))] * (mode == _RGB_MODE)
    labels = [as_text(label).strip("\0 ") for label in header["label"][: max(0, header["nlabl"])]]
    extras = {
        "labels": [label for label in labels if not _WRITERS_LABEL.fullmatch(label)],
        "space_group": int(header["ispg"]) * (header["ispg"].item() not in (1, 401)),
    }
    if 0 < extended <= volumes.MOST_EXTRA_BYTES:
        content = volumes.as_base64(exactly(file, extended))
        extras["extended"] = {"type": as_text(header["exttyp"]), "base64": content}
    return Volume(
        "mrc",
        (*others, *space[::-1], *samples),
        dtype,
        _HEADER_BYTES + extended,
        dropped=dropped,
        extras={name: value for name, value in extras.items() if value},
        has_more=extended > volumes.MOST_EXTRA_BYTES,
        may_be_default=header["nversion"] < _FIRST_VERSION,  # ITK's is 0, and mrcfile's default 0 A
        notes=notes,
    )


def _dtype(header: Any) -> tuple[np.dtype, tuple[str, ...]]:
    """Bytes are signed since MRC2014. IMOD has a flag, and ITK shows it only by their range."""
    from mrcfile import utils

    mode, order = int(header["mode"]), header.dtype["mode"].byteorder
    stamp, flags = np.frombuffer(header.tobytes(), f"{order}i4")[_IMOD_WORD : _IMOD_WORD + 2]
    if mode == _RGB_MODE:
        return np.dtype("u1"), ()
    if mode == 0 and stamp == _IMOD_STAMP and not flags & 1:
        return np.dtype("u1"), ("its bytes are unsigned, as its IMOD flags say",)
    if mode == 0 and header["dmin"] >= 0 and 127 < header["dmax"] <= 255:
        return np.dtype("u1"), ("its bytes are unsigned, as its stated maximum is above 127",)
    try:
        return utils.dtype_from_mode(mode).newbyteorder(order), ()
    except ValueError:
        raise MetadataError(f"its mode {mode} is not supported") from None


def _mapping(header: Any) -> list[int] | None:
    """Which of x, y and z its columns, rows and sections run along."""
    stated = [int(header[name]) - 1 for name in ("mapc", "mapr", "maps")]
    return stated if sorted(stated) == [0, 1, 2] else None


def _space(header: Any, sizes: list[int]) -> list[Axis]:
    """Columns first. An origin counts for more than the numbers of the first voxel."""
    mapping, axes = _mapping(header) or [0, 1, 2], []
    corner = np.array([as_written(header["origin"][name]) for name in "xyz"])
    has_origin = bool(corner.any() and np.isfinite(corner).all())
    for along, size, first in zip(mapping, sizes, ("nxstart", "nystart", "nzstart"), strict=True):
        name = "xyz"[along]
        length, count = float(header["cella"][name]), int(header[f"m{name}"])
        step = float(f"{length / count:.7g}") if count > 0 and 0 < length < np.inf else None
        origin = float(corner[along]) if has_origin else int(header[first]) * (step or 1.0) or None
        unit = "angstrom" if step else None
        axes.append(Axis(name, size, Role.SPACE, 1, 0, unit, step, origin))
    angles = np.array(header["cellb"].tolist())
    if np.allclose(angles, 90) or not ((angles > 0) & (angles < 180)).all():
        return axes
    vectors = _cell_vectors(angles)[mapping]
    if not has_origin:
        corner = np.array([axis.origin or 0 for axis in axes]) @ vectors
    steps = vectors * [[axis.scale or 1] for axis in axes]
    placed = orientation.placed(axes, steps, corner, orientation.UNNAMED)
    return [replace(new, scale=old.scale) for old, new in zip(axes, placed, strict=True)]


def _cell_vectors(angles: np.ndarray) -> np.ndarray:
    """As crystallographers lay a cell out: a along x, and b in the plane of x and y."""
    alpha, beta, gamma = np.cos(np.radians(angles)).round(15)
    sine = np.sqrt(1 - gamma**2)
    leaning = (alpha - beta * gamma) / sine
    upright = np.sqrt(max(0, 1 - beta**2 - leaning**2))
    return np.array([[1, 0, 0], [gamma, sine, 0], [beta, leaning, upright]])
