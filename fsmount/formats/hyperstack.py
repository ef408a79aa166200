"""An array's axes in the five roles that imaging formats have: T, Z, C, Y and X."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from fsmount.formats.layout import NotOfferedError
from fsmount.formats.limits import first_positions, require_elements
from fsmount.store.arrays import Array, Axis, Channel, Role, picture
from fsmount.store.arrays.views.index import take, transpose


@dataclass(frozen=True)
class Hyperstack:
    """Roles are letters: those five, and S for the three samples of an RGB pixel."""

    array: Array
    positions: dict[str, int]
    """The array's axis for each role that has one. Any other axis has a single position."""

    def axis(self, role: str) -> Axis | None:
        return self.array.description.axes[self.positions[role]] if role in self.positions else None

    def size(self, role: str) -> int:
        return self.array.shape[self.positions[role]] if role in self.positions else 1

    def axes(self, roles: str) -> list[Axis]:
        return [axis for role in roles if (axis := self.axis(role))]

    @property
    def planes(self) -> int:
        return self.size("T") * self.size("Z") * self.size("C")

    @property
    def channels(self) -> tuple[Channel, ...]:
        """Empty if nothing is known of them."""
        if axis := self.axis("C"):
            return axis.channels or ()
        if self.axis("S"):
            return tuple(filter(None, [self.array.description.only_channel]))
        return picture.channels_of(self.array.description)

    def plane_position(self, plane: int) -> dict[str, int]:
        """Where a plane lies along T, Z and C, for those that exist. C runs fastest."""
        rest, c = divmod(plane, self.size("C"))
        t, z = divmod(rest, self.size("Z"))
        return {role: at for role, at in (("T", t), ("Z", z), ("C", c)) if role in self.positions}

    def ordered(self, roles: str) -> Array:
        """The array with its axes in the order of `roles`, after any that have no role."""
        order = [self.positions[role] for role in roles if role in self.positions]
        others = [axis for axis in range(len(self.array.shape)) if axis not in order]
        return transpose(self.array, others + order)


def as_hyperstack(array: Array) -> Hyperstack:
    axes = array.description.axes
    require_elements(array)
    by_role: defaultdict[Role, list[int]] = defaultdict(list)
    for i, axis in enumerate(axes):
        by_role[axis.role].append(i)
    if not by_role[Role.SPACE]:
        raise NotOfferedError("it has no space axis to draw")
    positions = dict(zip("XYZ", reversed(picture.space_order(array.description)), strict=False))
    for letters, role in (("T", Role.TIME), ("C", Role.CHANNEL), ("ZT", Role.ROW)):
        if role in by_role:
            free = [letter for letter in letters if letter not in positions]
            longest_first = sorted(by_role[role], key=lambda axis: axes[axis].size == 1)
            positions.update(zip(free, longest_first, strict=False))
    extra = [axis for i, axis in enumerate(axes) if i not in positions.values() and axis.size > 1]
    if extra:
        raise NotOfferedError(
            f"there is no place for {', '.join(axis.name for axis in extra)} among "
            "time, z, channel, y and x",
            first_positions(extra),
        )
    is_last = positions.get("C") == len(axes) - 1
    if is_last and axes[-1].size == 3 and array.dtype == np.uint8 and in_rgb_order(array) is array:
        positions["S"] = positions.pop("C")
    return Hyperstack(array, positions)


def as_slide(array: Array) -> Hyperstack:
    """For readers that know no channels: red, green and blue ones are the samples of a pixel."""
    stack = as_hyperstack(array)
    if not (axis := stack.axis("C")) or array.dtype != np.uint8 or not picture.primaries(axis):
        return stack
    positions = {"S" if role == "C" else role: at for role, at in stack.positions.items()}
    return Hyperstack(in_rgb_order(array), positions)


def in_rgb_order(array: Array) -> Array:
    """The array itself, unless its channels are red, green and blue in another order."""
    for at, axis in enumerate(array.description.axes):
        if (order := picture.primaries(axis)) and order != sorted(order):
            return take(array, at, np.array(order))
    return array
