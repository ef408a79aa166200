"""The view to suggest when a format refuses an array: tried, so that it really fits."""

import contextlib
from collections.abc import Callable

from fsmount import names
from fsmount.formats.layout import NotOfferedError
from fsmount.paths import relabel
from fsmount.paths.array_views import apply_view
from fsmount.store.arrays import Array
from fsmount.store.errors import ViewError

_MOST_ROUNDS = 6


def view_that_fits(
    array: Array, make: Callable[[Array], object], refusal: NotOfferedError
) -> str | None:
    """A refusal names a cure for one cause. Follow them until `make` accepts the result."""
    path: list[str] = []
    for _ in range(_MOST_ROUNDS):
        if not refusal.view:
            break
        try:
            for name in refusal.view.split("/"):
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
