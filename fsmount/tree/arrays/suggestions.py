"""A few views that suit an array.

They are chosen from its description alone, without making any of them: a walk asks for those of
thousands of arrays, and naming a calendar bin would read a coordinate.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fsmount import names
from fsmount.formats.layout import NotOfferedError
from fsmount.formats.tiff import imagej
from fsmount.paths import relabel
from fsmount.paths.array_views import OPERATORS
from fsmount.paths.coordinate_views import MOST_COORDINATES
from fsmount.store.arrays import Array, Axis, Description, Role, cf, picture
from fsmount.store.conventions.cf_times import Timeline, counts_time
from fsmount.store.conventions.space_axes import space_axes
from fsmount.store.errors import ViewError
from fsmount.tree.arrays.advice import EXACT_FLOAT32, loss_in_cast

_MOST_CHANNELS = 12
_LONGEST_CHANNEL_NAME = 200
# A projection's first pixel waits for the whole axis, which nobody expects of a click.
_MOST_PROJECTED_BYTES = 64 << 30
_MOST_PROJECTED_POSITIONS = 1 << 20
_WIDE_EDGE, _CROP_EDGE, _CROP_DEPTH = 4096, 1024, 128
_PLAIN_WORD = re.compile(r"(?!d[0-9]+$)[A-Za-z][A-Za-z0-9_]{0,39}")


class Suggestion(NamedTuple):
    name: str
    view: str
    """A path below the array's folder."""
    purpose: str
    is_channel: bool = False


def suggestions_for(array: Array) -> list[Suggestion]:
    if 0 in array.shape or array.dtype.kind not in "biuf":
        return []
    chooser = _Chooser(array)
    found = [
        *chooser.through_depth(),
        *chooser.through_time(),
        *chooser.smaller(),
        *chooser.channels(),
        *chooser.conversions(),
    ]
    # Names are made of users' words, so two could be the same.
    return [*{each.name: each for each in found}.values()]


def is_plain_word(text: str) -> bool:
    """Whether it stands in a view's name as it is, and can be taken for no number or position."""
    return bool(_PLAIN_WORD.fullmatch(text))


def spell_axis(description: Description, axis: Axis) -> str:
    """By position where its name could be read as an operator, or as the start of another's."""
    word = axis.name
    is_shadowed = any(other.startswith(f"{word}_") for other in description.names)
    if is_plain_word(word) and word.partition("_")[0] not in OPERATORS and not is_shadowed:
        return word
    return f"d{description.names.index(word)}"


def has_dates(axis: Axis) -> bool:
    """Whether its coordinate's metadata is that of dates which calendar bins understand."""
    if not axis.coordinate or axis.size > MOST_COORDINATES:
        return False
    variable = axis.coordinate.array
    attributes = variable.description.attributes
    if variable.dtype.kind not in "iuf" or not counts_time(attributes):
        return bool(variable.dtype.kind == "M")
    try:
        Timeline.of(attributes)
    except ViewError:
        return False
    return True


class _Chooser:
    def __init__(self, array: Array) -> None:
        self._array = array
        self._description = description = array.description
        self._space = [description.axes[at] for at in picture.space_order(description)]
        self._holds_codes = cf.holds_codes(description)
        self._is_packed = _is_packed(description)
        self._unpacked = "unpack/" * self._is_packed

    def through_depth(self) -> Iterator[Suggestion]:
        if len(self._space) < 3 or (axis := self._space[-3]).size == 1:
            return
        word = self._word(axis)
        # Across a map's levels or members, the greatest value means little.
        if not self._description.horizontal:
            yield from self._projection(axis, "max", "greatest value")
        yield from self._projection(axis, "mean", "mean")
        yield Suggestion(f"middle_{word}", f"{word}_{axis.size // 2}", f"the middle of {word}")

    def through_time(self) -> Iterator[Suggestion]:
        axes = (axis for axis in self._description.axes if axis.size > 1)
        axis = next((each for each in axes if each.role is Role.TIME or has_dates(each)), None)
        if axis is None or (axis.coordinate and axis.coordinate.array.key == self._array.key):
            return
        word = self._word(axis)
        if has_dates(axis):
            what = "most frequent value" if self._holds_codes else "mean"
            # The mean of integers would be rounded.
            is_rounded = self._array.dtype.kind in "iu" and not self._holds_codes
            first = "unpack/" * (self._is_packed or is_rounded)
            for period in ("day", "month", "year"):
                name = f"bin_{word}_{period}"
                yield Suggestion(name, first + name, f"the {what} of each {period}")
        if len(self._array.shape) > 1:
            yield from self._projection(axis, "mean", "mean")
            yield Suggestion(f"first_{word}", f"{word}_0", f"the first position of {word}")

    def smaller(self) -> Iterator[Suggestion]:
        space = space_axes(self._description.axes, self._description.dropped)
        if sum(axis.size > 1 for axis in space) < 2:
            return
        yield Suggestion("bin_2", "bin_2", "half the resolution")
        if (widest := max(axis.size for axis in space)) >= _CROP_EDGE:
            yield Suggestion("bin_4", "bin_4", "a quarter of the resolution")
        if widest > _WIDE_EDGE:
            lengths = [_CROP_DEPTH] * (len(self._space) - 2) + [_CROP_EDGE] * 2
            steps = (
                f"{self._word(axis)}_{(axis.size - length) // 2}-{(axis.size + length) // 2}"
                for axis, length in zip(self._space, lengths, strict=True)
                if axis.size > length
            )
            yield Suggestion("middle_crop", "/".join(steps), "a part that opens quickly")

    def channels(self) -> Iterator[Suggestion]:
        axes = self._description.axes
        axis = next((each for each in axes if each.role is Role.CHANNEL and each.size > 1), None)
        if axis is None or not axis.channels:
            return
        word, counts = self._word(axis), Counter(channel.name for channel in axis.channels)
        for at, channel in enumerate(axis.channels[:_MOST_CHANNELS]):
            name = channel.name or ""
            if name and counts[name] == 1 and len(names.escape(name)) <= _LONGEST_CHANNEL_NAME:
                # Any other name could be read as indices, a list or an alias's suffix.
                view = f"{word}_{name if is_plain_word(name) else at}"
                link = names.as_file_name(f"{word}_{name}")
                yield Suggestion(link, view, "that channel alone", is_channel=True)

    def conversions(self) -> Iterator[Suggestion]:
        if self._is_packed:
            yield Suggestion("unpack", "unpack", "values in their units, with NaN where missing")
        if self._description.is_label:
            yield from self._relabelled()
        elif len(self._space) >= 2:
            yield from self._for_imagej()

    def _for_imagej(self) -> Iterator[Suggestion]:
        cure = _cure_for_dtype(self._array)
        if self._is_packed or cure == "as_float32":
            loss = loss_in_cast(self._array.dtype, np.dtype("float32"))
            yield Suggestion("as_float32", f"{self._unpacked}as_float32", f"for ImageJ; it {loss}")
        elif cure == relabel.RELABEL:  # nothing says whether they are ids or measurements
            yield from self._relabelled()
            purpose = "the same numbers for ImageJ; a read fails where one would be rounded"
            yield Suggestion(EXACT_FLOAT32, EXACT_FLOAT32, purpose)

    def _relabelled(self) -> Iterator[Suggestion]:
        array = self._array
        if array.dtype.kind not in "iu" or not array.shape or array.origin.numbering:
            return
        crop, purpose = relabel.crop_for(array), "the ids as 0..N, which ImageJ opens and paints"
        view = "/".join([*crop, relabel.BEHIND_THE_LINK])
        yield Suggestion(relabel.RELABEL + "_crop" * bool(crop), view, purpose)

    def _projection(self, axis: Axis, method: str, what: str) -> Iterator[Suggestion]:
        is_quick = self._description.nbytes <= _MOST_PROJECTED_BYTES
        if is_quick and axis.size <= _MOST_PROJECTED_POSITIONS and not self._holds_codes:
            word = self._word(axis)
            name = f"project_{word}_{method}"
            view, purpose = self._unpacked + name, f"the {what} along {word}"
            if self._leaves_imagej(axis, method):
                view, purpose = f"{view}/as_float32", f"{purpose}, as float32"
            yield Suggestion(name, view, purpose)

    def _leaves_imagej(self, axis: Axis, method: str) -> bool:
        """Whether an image that ImageJ opens would become float64. A map's readers take that."""
        is_float64 = self._is_packed or (method == "mean" and self._array.dtype != "float32")
        is_image = len(self._space) >= 2 and not (self._description.horizontal or axis.coordinate)
        return is_float64 and is_image and not _cure_for_dtype(self._array)

    def _word(self, axis: Axis) -> str:
        return spell_axis(self._description, axis)


def _is_packed(description: Description) -> bool:
    stated = [description.attributes.get(name) for name in ("scale_factor", "add_offset")]
    stated = [value for value in stated if value is not None]
    return bool(stated) and all(isinstance(value, int | float) for value in stated)


def _cure_for_dtype(array: Array) -> str | None:
    try:
        imagej.stack_that_fits(array)
    except NotOfferedError as refusal:
        return refusal.listed
    return None
