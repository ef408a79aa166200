"""The names, roles and geometry of an NRRD file's axes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np

from fsmount.store.arrays import Axis, Role
from fsmount.store.arrays.description import make_axes, role_of
from fsmount.store.conventions import orientation
from fsmount.store.drivers.files.volume import in_colour
from fsmount.store.errors import MetadataError

OF_GEOMETRY = (
    *("space", "space dimension", "space directions", "space origin", "space units"),
    *("spacings", "units"),
)
_TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las"), (-1, 1, 1)),
    **dict.fromkeys(("left-posterior-superior", "lps"), (-1, -1, 1)),
}
_KNOWN_ROLES = {"domain": Role.SPACE, "space": Role.SPACE, "time": Role.TIME}
_NO_KIND = ("", "???", "none")
_COLOURS = {"rgb-color": 3, "rgba-color": 4}
_PLAIN_KINDS = {*_KNOWN_ROLES, *_NO_KIND, *_COLOURS, "list", "vector"}

Fields = Mapping[str, Any]


def axes_in(fields: Fields) -> tuple[tuple[Axis, ...], tuple[Axis, ...], bool, tuple[str, ...]]:
    """Slowest first; those that a slice lacks; whether it says which is which; and notes."""
    sizes = [int(size) for size in fields["sizes"]]
    if len(sizes) != fields["dimension"] or not sizes or min(sizes) < 1:
        raise MetadataError(f"its sizes {sizes} do not suit its dimension")
    steps = [
        None if row is None or np.isnan(row).all() else np.asarray(row, float)
        for row in _per_axis(fields, "space directions", None)
    ]
    axes, has_roles = _named(fields, sizes, steps)
    axes = [_spaced(fields, at, axis) for at, axis in enumerate(axes)]
    dropped, notes = list[Axis](), list[str]()
    if directed := {at: step for at, step in enumerate(steps) if step is not None}:
        try:
            axes, dropped = _in_the_world(fields, axes, directed)
        except (MetadataError, ValueError) as error:
            notes.append(f"its space directions are ignored: {error}")
    return tuple(axes[::-1]), tuple(dropped), has_roles, tuple(notes)


def understood(fields: Fields, axes: Sequence[Axis]) -> list[str]:
    """The fields that say no more than the axes do."""
    labels = {unquote(label) for label in fields.get("labels", ())}
    kinds = {kind.lower() for kind in fields.get("kinds", ())}
    return [
        *OF_GEOMETRY,
        *["labels"] * (labels <= {"", *(axis.name for axis in axes)}),
        *["kinds"] * (kinds <= _PLAIN_KINDS),
    ]


def signs_to_ras(space: str) -> tuple[int, ...] | None:
    return _TO_RAS.get(space.lower().removesuffix("-time").removesuffix("t"))


def _per_axis(fields: Fields, name: str, default: Any) -> list[Any]:
    stated = [*fields.get(name, [default] * fields["dimension"])]
    if len(stated) != fields["dimension"]:
        raise MetadataError(f"its {name} are not one for each axis")
    return stated


def _named(
    fields: Fields, sizes: list[int], steps: list[np.ndarray | None]
) -> tuple[list[Axis], bool]:
    """Fastest first. Labels are names only if each space axis has one."""
    kinds = [kind.lower() for kind in _per_axis(fields, "kinds", "")]
    labels = [unquote(label) for label in _per_axis(fields, "labels", "")]
    has_steps, roles = any(step is not None for step in steps), list[Role]()
    for kind, step, label in zip(kinds, steps, labels, strict=True):
        if kind not in _NO_KIND:
            roles.append(_KNOWN_ROLES.get(kind, Role.CHANNEL))
        elif has_steps and step is None:
            roles.append(Role.TIME if role_of(label) is Role.TIME else Role.CHANNEL)
        else:
            roles.append(role_of(label) if label != "row" else Role.SPACE)
    is_spaced = "spacings" in fields and len(sizes) <= 3
    if not (has_steps or is_spaced or any(labels) or {*kinds} - {*_NO_KIND}):
        return [*make_axes(sizes[::-1], [1] * len(sizes))][::-1], False
    space = [at for at, role in enumerate(roles) if role is Role.SPACE]
    if len(space) == 4 and not labels[space[3]] and Role.TIME not in roles:
        roles[space.pop()] = Role.TIME  # as ITK writes a time series
    if not all(labels[at] for at in space):
        labels = ["" if role is Role.SPACE else n for n, role in zip(labels, roles, strict=True)]
    customary = {Role.SPACE: iter("xyz"), Role.TIME: iter("t"), Role.CHANNEL: iter("c")}
    names = [
        label or next(customary[role], f"d{len(sizes) - 1 - at}")
        for at, (label, role) in enumerate(zip(labels, roles, strict=True))
    ]
    named = make_axes(sizes[::-1], [1] * len(sizes), names[::-1])[::-1]
    axes = [replace(axis, role=role) for axis, role in zip(named, roles, strict=True)]
    pairs = zip(axes, kinds, strict=True)
    return [in_colour(a) if _COLOURS.get(kind) == a.size else a for a, kind in pairs], True


def _spaced(fields: Fields, at: int, axis: Axis) -> Axis:
    """By the fields of an axis that has no direction. A sample is a cell unless it is a node."""
    step, low, high = (
        float(_per_axis(fields, name, np.nan)[at])
        for name in ("spacings", "axis mins", "axis maxs")
    )
    is_cell = _per_axis(fields, "centerings", "")[at].lower() != "node"
    if np.isnan(step) and (count := axis.size - (not is_cell)):
        step = (high - low) / count
    if not (step and np.isfinite(step)):
        return replace(axis, scale=None, origin=None)
    origin = low + step / 2 * is_cell if np.isfinite(low) else None
    unit = unquote(_per_axis(fields, "units", "")[at]) or None
    return replace(axis, scale=step, origin=origin, unit=unit)


def _in_the_world(
    fields: Fields, axes: list[Axis], directed: dict[int, np.ndarray]
) -> tuple[list[Axis], list[Axis]]:
    steps, axes = np.array([*directed.values()]), [*axes]
    rank = steps.shape[1]
    corner = np.asarray(fields.get("space origin", [np.nan] * rank), float).reshape(rank)
    units = [unquote(unit) or None for unit in fields.get("space units", ())]
    units += [None] * (rank - len(units))
    space = []
    for step, at in zip(steps, directed, strict=True):
        along = int(np.abs(step).argmax())
        axes[at] = replace(axes[at], unit=units[along])
        if along < 3:
            space.append(at)
        elif step[:3].any():
            raise MetadataError("they mix space and time")
        else:
            first = float(corner[along]) if np.isfinite(corner[along]) else None
            axes[at] = replace(axes[at], scale=float(step[along]), origin=first)
    signs = signs_to_ras(fields.get("space", ""))
    steps = np.array([directed[at][:3] for at in space]) * (signs or 1)
    # A slice lacks directions, and those at right angles to it hold the rest of its position.
    normals = np.linalg.svd(steps)[2][len(space) :]
    normals *= np.sign(np.linalg.det(np.vstack([steps, normals])))
    free = [name for name in "xyz" if name not in (axis.name for axis in axes)]
    names = [*free, "normal", "binormal"][: len(normals)]
    lacking = [replace(axes[space[0]], name=name, size=1) for name in names]
    placed = orientation.placed(
        [*(axes[at] for at in space), *lacking],
        np.vstack([steps, normals]),
        corner[:3] * (signs or 1),
        orientation.ANATOMICAL[0] if signs else orientation.UNNAMED,
    )
    for at, axis in zip(space, placed, strict=False):
        axes[at] = axis
    return axes, placed[len(space) :]
