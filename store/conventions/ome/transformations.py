"""Coordinate transformations, as far as they give each axis a step and an origin."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fsmount.store.arrays.description import MAX_RANK
from fsmount.store.conventions import fields
from fsmount.store.errors import MetadataError

Step = Mapping[str, Any]

_DEEPEST = 16
_ROUNDING = 1e-12
"""A quarter turn is written with a cosine of 6e-17."""


class NotAlongAxesError(MetadataError):
    """The transformation may be valid, but no pixel size and origin stand for it."""


class Line(NamedTuple):
    """Where one of the input's axes goes."""

    output: int | None
    """None if it is dropped, or scaled by 0, as is an interval that was never measured."""
    scale: float = 1.0
    origin: float = 0.0


def lines(steps: Sequence[Step], rank: int) -> list[Line]:
    """For each input axis, after all of the steps in turn."""
    with np.errstate(all="ignore"):
        matrix = _chain(steps, rank, 0)
    if not np.isfinite(matrix).all():
        raise MetadataError("its transformations overflow")
    sizes = abs(matrix[:-1, :-1])
    is_used = sizes > _ROUNDING * sizes.max(axis=0, initial=0)
    if (is_used.sum(axis=0) > 1).any() or (is_used.sum(axis=1) > 1).any():
        raise NotAlongAxesError("it rotates or shears the image")
    found = [Line(None)] * rank
    for row, column in np.argwhere(is_used).tolist():
        found[column] = Line(row, float(matrix[row, column]), float(matrix[row, -1]) + 0.0)
    return found


def is_scale_and_shift(steps: Sequence[Step]) -> bool:
    waiting = list(steps)
    while waiting:
        if (step := waiting.pop())["type"] == "sequence":
            waiting += step["transformations"]
        elif step["type"] not in ("identity", "scale", "translation"):
            return False
    return True


def _chain(steps: Sequence[Step], rank: int, depth: int) -> np.ndarray:
    matrix = np.eye(rank + 1)
    for step in steps:
        matrix = _matrix(step, len(matrix) - 1, depth) @ matrix
    return matrix


def _matrix(step: Step, rank: int, depth: int) -> np.ndarray:
    """In homogeneous coordinates."""
    if depth > _DEEPEST:
        raise MetadataError(f"transformations are nested more than {_DEEPEST} deep")
    kind, same = step["type"].lower(), np.eye(rank + 1)
    if kind not in step and "path" in step:
        raise NotAlongAxesError(f"its {kind} transformation is kept in an array")
    match kind:
        case "identity":
            return same
        case "scale":
            return np.diag([*map(float, fields.numbers(step[kind], kind, rank)), 1.0])
        case "translation":
            same[:-1, -1] = fields.numbers(step[kind], kind, rank)
            return same
        case "affine" | "rotation":
            shift = [0] * (kind == "rotation")
            rows = [fields.numbers(row + shift, kind, rank + 1) for row in _few(step[kind])]
            return np.array([*rows, same[-1]], float)
        case "mapaxis":
            return same[[*_axis_map(step, rank), rank]]
        case "projectaxis":
            dropped = _indices(step.get("droppedInputs", []), rank)
            matrix = np.delete(same, dropped, axis=0)
            for row in sorted(_indices(step.get("createdOutputs", []), MAX_RANK)):
                matrix = np.insert(matrix, row, 0, axis=0)
            return matrix
        case "sequence":
            return _chain(fields.objects(step["transformations"], kind), rank, depth + 1)
        case "bijection":
            return _matrix(step["forward"], rank, depth + 1)
        case "bydimension":
            return _by_dimension(_few(step["transformations"]), rank, depth + 1)
    raise NotAlongAxesError(f"fsmount does not apply a transformation of type {kind[:40]!r}")


def _by_dimension(parts: Sequence[Step], rank: int, depth: int) -> np.ndarray:
    """Drafts of 0.6 spell the lists of axes with underscores."""
    rows: dict[int, np.ndarray] = {}
    for part in parts:
        inputs = _indices(part.get("inputAxes", part.get("input_axes")), rank)
        outputs = _indices(part.get("outputAxes", part.get("output_axes")), MAX_RANK)
        inner = _matrix(part.get("transformation", part), len(inputs), depth)
        if rows.keys() & outputs:
            raise MetadataError("byDimension gives an output axis twice")
        spread = inner @ np.eye(rank + 1)[[*inputs, rank]]
        rows.update(zip(outputs, spread[:-1], strict=True))
    return np.array([*(rows[at] for at in range(len(rows))), np.eye(rank + 1)[-1]])


def _axis_map(step: Step, rank: int) -> list[int]:
    """SpatialData maps names, and OME-Zarr positions."""
    stated = step["mapAxis"]
    if isinstance(stated, dict):
        inputs, outputs = ([a["name"] for a in step[end]["axes"]] for end in ("input", "output"))
        stated = [inputs.index(stated.get(name, name)) for name in outputs]
    return _indices(stated, rank)


def _indices(stated: Any, count: int) -> list[int]:
    indices = _few(fields.integers(stated, "a list of axes"))
    if not all(0 <= index < count for index in indices):
        raise MetadataError(f"{indices} are not all among the {count} axes")
    return indices


def _few(items: list[Any]) -> list[Any]:
    if len(items) > MAX_RANK:
        raise MetadataError(f"a transformation has more than {MAX_RANK} axes")
    return items
