"""Which of an array's axes a picture takes for z, y and x, and which channels for its colours."""

import math
from dataclasses import replace

from fsmount.store.arrays.description import Axis, Channel, Description, Role

RGB = (Channel("red", (255, 0, 0)), Channel("green", (0, 255, 0)), Channel("blue", (0, 0, 255)))
_PRIMARY_BY_COLOUR = {channel.colour: at for at, channel in enumerate(RGB)}
_PRIMARY_BY_NAME = {name: at % 3 for at, name in enumerate(["red", "green", "blue", *"rgb"])}
_WHITE = 255, 255, 255
_SURE_DIGITS = 14
_SIDES = {"width": "x", "height": "y", "depth": "z"}


def space_order(description: Description) -> list[int]:
    """The positions of the space axes, ending in those that a picture shows as z, y and x."""
    if description.is_resliced:
        return _space(description)
    return space_order_by_name(description)


def space_order_by_name(description: Description) -> list[int]:
    """Axes whose names say nothing keep their order. A section without y or x has z for rows."""
    space, named = _space(description), named_space(description)
    ranked = iter(named.values())
    order = [next(ranked) if at in named.values() else at for at in space]
    if "x" in named:
        last = [*named.values()] if "y" in named else [named["x"]]
        order = [at for at in order if at not in last] + last
    elif [*named] == ["z"] and len(order) > 2:
        order.remove(named["z"])
        order.insert(-2, named["z"])
    if len(order) > 3 and description.shape[order[-3]] == 1:  # any longer one makes a better z
        order[:-2] = sorted(order[:-2], key=lambda at: description.shape[at] > 1)
    return order


def named_space(description: Description) -> dict[str, int]:
    """The positions of those of z, y and x that are known, in that order."""
    space = _space(description)
    found = {description.names[at].lower(): at for at in space}
    # Without a width, a height or a depth is more likely that of the air or the sea.
    if any(axis.name.lower() == "width" for axis in (*description.axes, *description.dropped)):
        found = {_SIDES[name]: at for name, at in found.items() if name in _SIDES} | found
    if (horizontal := description.horizontal) and {*horizontal} <= {*space}:
        found = {name: at for name, at in found.items() if at not in horizontal}
        found |= zip("yx", horizontal, strict=True)
    return {name: found[name] for name in "zyx" if name in found}


def primaries(axis: Axis) -> list[int] | None:
    """The positions of red, green and blue, if those are what its channels are.

    Stains are given such colours too, and keep their numbers unless they are in that very order.
    """
    if axis.size != len(RGB) or not axis.channels:
        return None
    by_name = [_PRIMARY_BY_NAME.get((channel.name or "").lower(), -1) for channel in axis.channels]
    is_plain = all(channel.colour in (None, _WHITE) for channel in axis.channels)
    found = by_name if is_plain else [_PRIMARY_BY_COLOUR.get(c.colour, -1) for c in axis.channels]
    has_stains = found != by_name and any(channel.name for channel in axis.channels)
    if sorted(found) != [0, 1, 2] or (has_stains and found != [0, 1, 2]):
        return None
    return [*map(found.index, range(3))]


def with_colours_stated(description: Description) -> Description:
    """An RGB picture may be known only by its channels' names, or by their coming last."""
    for at, axis in enumerate(description.axes):
        channels = axis.channels or ()
        is_picture = axis.role is Role.CHANNEL and axis.size == len(RGB)
        if is_picture and description.dtype == "uint8" and not description.is_label:
            is_last = at == len(description.axes) - 1
            order = primaries(axis) or [0, 1, 2] * is_last
            if order and not any(channel.colour for channel in channels):
                colours = (RGB[order.index(position)].colour for position in range(len(RGB)))
                pairs = zip(channels or RGB, colours, strict=True)
                axes = [*description.axes]
                axes[at] = replace(axis, channels=tuple(replace(c, colour=to) for c, to in pairs))
                return replace(description, axes=tuple(axes))
    return description


def channels_of(description: Description) -> tuple[Channel, ...]:
    """Those of its channel axis, or else the one that it shows. Empty if nothing is known."""
    along = next((axis for axis in description.axes if axis.role is Role.CHANNEL), None)
    if along and (along.channels or along.size > 1):
        return along.channels or ()
    if description.only_channel:
        return (description.only_channel,)
    chosen = (axis.channels for axis in description.dropped if axis.channels)
    return () if description.is_label else next(chosen, ())


def lowest_position(axis: Axis) -> float | None:
    """The origin for formats that know only positive sizes: a flipped axis keeps its extent."""
    if axis.origin is None or not axis.scale or axis.scale > 0:
        return axis.origin
    length = (axis.size - 1) * axis.scale
    if not 0 < (largest := max(abs(axis.origin), -length)) < math.inf:
        return axis.origin
    return round(axis.origin + length, _SURE_DIGITS - math.ceil(math.log10(largest))) + 0.0


def _space(description: Description) -> list[int]:
    return [at for at, axis in enumerate(description.axes) if axis.role is Role.SPACE]
