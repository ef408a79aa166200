"""The view to suggest when a format refuses an array: tried, so that it really fits."""

import contextlib
import re
from collections.abc import Callable

import numpy as np

from fsmount import names
from fsmount.formats.layout import NotOfferedError
from fsmount.paths import relabel
from fsmount.paths.array_views import apply_view
from fsmount.store.arrays import Array
from fsmount.store.errors import ViewError

_MOST_ROUNDS = 6
EXACT_FLOAT32, IF_EXACT = "exact_float32", "float32_if_exact"
"""A folder lists the view only as this link, since a copy would fail at the first large value."""


def advice_on(
    array: Array, make: Callable[[Array], object], refusal: NotOfferedError
) -> dict[str, str | None]:
    """A `view`; what it loses, if anything; and another, if integers need not be ids."""
    advice = {"view": (view := view_that_fits(array, make, refusal))}
    if loss := _loss_in(array, view):
        advice["caution"] = loss
    if view and relabel.RELABEL in view.split("/") and not array.description.is_label:
        for exact in ("exact_float64", EXACT_FLOAT32):
            other = view_that_fits(array, make, refusal, in_place_of_relabel=exact)
            if other and not _loss_in(array, other):
                return advice | {"view_for_measurements": other}
    return advice


def in_words(advice: dict[str, str | None], name: str) -> str:
    """To follow the reason why there is no file of that name."""
    if not advice["view"]:
        return ""
    words = f"; try {advice['view']}/{name}"
    if other := advice.get("view_for_measurements"):
        return f"{words} for ids, or {other}/{name} for measurements"
    return f"{words}, which {advice['caution']}" if "caution" in advice else words


def loss_in_cast(old: np.dtype, new: np.dtype) -> str:
    if old.kind == "c" and new.kind != "c":
        return "keeps only the real part"
    if new.kind in "iu":
        return f"rounds values and clips them to the range of {new}"
    return f"rounds values to about {np.finfo(new).precision + 1} digits"


def _loss_in(array: Array, view: str | None) -> str | None:
    casts = re.findall(r"(?:^|/)as_((?:u?int|float|complex)[0-9]+)(?=/|$)", view or "")
    return loss_in_cast(array.dtype, np.dtype(casts[-1])) if casts else None


def view_that_fits(
    array: Array,
    make: Callable[[Array], object],
    refusal: NotOfferedError,
    in_place_of_relabel: str = relabel.RELABEL,
) -> str | None:
    """A refusal names a cure for one cause. Follow them until `make` accepts the result."""
    path: list[str] = []
    for _ in range(_MOST_ROUNDS):
        if not refusal.view:
            break
        try:
            for cure in refusal.view.split("/"):
                name = in_place_of_relabel if cure == relabel.RELABEL else cure
                for step in relabel.crop_for(array) if name == relabel.RELABEL else ():
                    path.append(_unambiguous(array, step))
                    array = apply_view(array, path[-1])
                path.append(_unambiguous(array, name))
                array = without_reading(array, path[-1])
            make(array)
        except NotOfferedError as further:
            refusal = further
        except ViewError:
            break
        else:
            return "/".join(path)
    return None


def without_reading(array: Array, name: str) -> Array:
    """The view, or one that fits the same formats. Raises `ViewError` as the view would."""
    return relabel.stand_in(array) if name == relabel.RELABEL else apply_view(array, name)


def _unambiguous(array: Array, name: str) -> str:
    """Formats go by an axis's name, but in a path `bin` is an operator and `d1` a position."""
    axis_names = array.description.names
    if not (split := names.split_name(name, axis_names)) or not split[1][:1].isdigit():
        return name
    by_position = f"d{axis_names.index(split[0])}_{split[1]}"
    with contextlib.suppress(ViewError):
        fits_a_path = len(name) <= 255
        if fits_a_path and apply_view(array, name).key == apply_view(array, by_position).key:
            return name
    return by_position
