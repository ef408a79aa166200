"""A small picture of an array: its middle plane, from a bounded number of chunks."""

import math
from dataclasses import dataclass

import numpy as np

from fsmount.formats import limits, png
from fsmount.formats.layout import Generated, Layout, NotOfferedError
from fsmount.store.arrays import Array, Box, Channel, Role, cf, picture
from fsmount.store.arrays.casts import NUMBER_KINDS
from fsmount.store.arrays.views.values import with_one_missing_value
from fsmount.store.location import derive_key
from fsmount.store.runtime.engine import MIB

LONGEST_EDGE = 512
MOST_CHUNKS = 256
MOST_DECODED_BYTES = 256 * MIB
_SATURATED_PERCENT = 0.2
# ImageJ's, for channels without a colour of their own. Further channels are not shown.
_COLOURS = ((255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255), (0, 255, 255), (255, 0, 255))


@dataclass(frozen=True)
class _Sample:
    array: Array
    selection: Box
    shown: list[int]
    """The axes for rows, columns and, if there is one, channels."""

    @property
    def is_affordable(self) -> bool:
        cost = self.array.cost(self.selection)
        is_light = cost.chunks == 1 or cost.chunks * cost.chunk_bytes <= MOST_DECODED_BYTES
        return is_light and cost.chunks <= MOST_CHUNKS

    @property
    def lengths(self) -> list[int]:
        return [len(self.selection[axis]) for axis in self.shown]


def layout(array: Array) -> Layout:
    array = with_one_missing_value(array)
    sample = _choose(array)
    height, width, channels = [*sample.lengths, 1][:3]
    is_colour = channels > 1 or array.description.is_label
    description = array.description
    looks = (description.axes, description.is_label, description.missing_value)
    key = derive_key("preview", sample.array.key, sample.selection, sample.shown, looks)

    def render(start: int, stop: int) -> bytes:
        encoded = array.engine.cache.get(
            key, lambda: png.encode(_draw(array, sample)), not_before=sample.array.not_before()
        )
        return encoded[start:stop]

    size = png.size(height, width, 3 if is_colour else 1)
    return Layout(Generated(size, render), also_reads=[sample.array])


def _choose(array: Array) -> _Sample:
    """The whole plane of some level if that is cheap enough, else a centre that is."""
    axes = array.description.axes
    if array.dtype.kind not in NUMBER_KINDS:
        raise NotOfferedError(f"{array.dtype} values cannot be drawn")
    limits.require_elements(array)
    shown = picture.space_order(array.description)[-2:]
    if len(shown) < 2:
        raise NotOfferedError("a picture needs two space axes")
    levels = [level for level in (array, *array.coarser_levels()) if 0 not in level.shape]
    sharp = sum(max(level.shape[axis] for axis in shown) >= LONGEST_EDGE for level in levels)
    channels = [at for at, axis in enumerate(axes) if axis.role is Role.CHANNEL][-1:]
    choices = [shown + channels] if channels and not array.description.is_label else []
    for drawn in (*choices, shown):
        for level in levels[max(sharp - 1, 0) :]:
            edge = max(level.shape[axis] for axis in shown)
            if (sample := _centre(level, drawn, edge)).is_affordable:
                return sample
        for power in reversed(range(edge.bit_length())):
            if (sample := _centre(levels[-1], drawn, 1 << power)).is_affordable:
                return sample
    raise NotOfferedError("each of its values is computed from too many chunks")


def _centre(array: Array, shown: list[int], edge: int) -> _Sample:
    axes = array.description.axes
    step = math.ceil(min(edge, max(axes[at].size for at in shown[:2])) / LONGEST_EDGE)
    selection = []
    for at, axis in enumerate(axes):
        if at in shown[:2]:
            start = max(0, (axis.size - edge) // 2)
            selection.append(range(start, min(start + edge, axis.size), step))
        elif at in shown:
            selection.append(range(min(axis.size, len(_COLOURS))))
        else:
            middle = axis.size // 2 if axis.role is Role.SPACE else 0
            selection.append(range(middle, middle + 1))
    return _Sample(array, tuple(selection), shown)


def _draw(array: Array, sample: _Sample) -> np.ndarray:
    """Rows, columns, and one or three bytes."""
    read = sample.array.read(sample.selection)
    values = np.moveaxis(read, sample.shown, range(len(sample.shown)))
    values = values.reshape(*sample.lengths[:2], -1)
    description = array.description
    if description.is_label:
        return _label_colours(values[..., 0])
    missing = description.missing_value
    count = values.shape[2]
    if count == 1:
        return np.rint(255 * _stretched(values, missing)).astype(np.uint8)
    channels = description.axes[sample.shown[2]].channels
    if array.dtype == np.uint8 and (order := picture.primaries(description.axes[sample.shown[2]])):
        values, is_rgb = values[..., order], True
    else:
        is_rgb = count == 3 and not channels and sample.shown[2] == len(array.shape) - 1
    if is_rgb:
        return np.rint(255 * _stretched(values, missing)).astype(np.uint8)  # keeps RGB's hues
    mixed = np.zeros((*values.shape[:2], 3))
    for number, channel in enumerate((channels or [Channel()] * count)[:count]):
        mixed += _stretched(values[..., [number]], missing) * (channel.colour or _COLOURS[number])
    return np.rint(mixed.clip(0, 255)).astype(np.uint8)


def _stretched(values: np.ndarray, missing: object) -> np.ndarray:
    """From 0 to 1. What is missing is 0."""
    numbers = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)
    numbers /= 2  # so that no difference overflows
    is_present = np.isfinite(numbers)
    if (absent := cf.is_missing(values, missing)) is not None:
        is_present &= ~absent
    if not (present := numbers[is_present]).size:
        return np.zeros(values.shape)
    low, high = np.percentile(present, [_SATURATED_PERCENT, 100 - _SATURATED_PERCENT])
    if low == high:
        low, high = present.min(), present.max()
    if low == high:
        return (is_present & (numbers != 0)) / 2
    return np.where(is_present, (numbers.clip(low, high) - low) / (high - low), 0)


def _label_colours(labels: np.ndarray) -> np.ndarray:
    """Black for 0, and for every other label a bright colour that depends on it alone."""
    with np.errstate(invalid="ignore"):
        hashed = labels.real.astype("<u8") * np.uint64(0x9E3779B97F4A7C15)
    colours = np.ascontiguousarray(hashed)[..., None].view(np.uint8)[..., 5:] | np.uint8(0x40)
    return colours * (labels != 0)[..., None]
