"""What is assigned to an array, as the numbers to store in any box of it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fsmount.api import session
from fsmount.api.arrays.foreign import Labelled
from fsmount.store.arrays import Array, Box
from fsmount.store.arrays.blocks import as_slices
from fsmount.store.conventions.labelled import assigning
from fsmount.store.errors import ViewError
from fsmount.store.reading.served import read_whole

ValuesOver = Callable[[Box], np.ndarray]


def values_for(
    target: Array, value: Labelled | np.ndarray, locate: Callable[[], Array]
) -> ValuesOver:
    """A labelled value is read only as it is needed. Plain numbers are stored as they are.

    `locate` gives the target with coordinates that its description lacks, or has out of date.
    """
    if isinstance(value, np.ndarray):
        plain: Any = value
        return _broadcast(target, None, value.shape, lambda box: plain[*as_slices(box), ...])
    array, is_decoded = value
    if any(axis.coordinate for axis in array.description.axes):
        _expire(target)
        target = locate()
    _expire(array)
    placed = assigning.in_places_of(target, array)
    stored = assigning.as_stored_in(target, placed, is_decoded=is_decoded)
    names = stored.description.names
    return _broadcast(target, names, stored.shape, lambda box: read_whole(stored, box))


def _expire(array: Array) -> None:
    labels = [axis.coordinate.array for axis in array.description.axes if axis.coordinate]
    for each in (array, *labels, *array.description.companions.values()):
        session.expire(each.origin.sources, after_ttl=True)


def _broadcast(
    target: Array, names: Sequence[str] | None, given: tuple[int, ...], read: ValuesOver
) -> ValuesOver:
    # For each of our axes, the value's axis along it.
    along = [*range(len(given) - len(target.shape), len(given))]
    if names is not None:
        along = [names.index(name) if name in names else -1 for name in target.description.names]
    lengths = [given[at] if at >= 0 else 1 for at in along]
    spare = [at for at in range(len(given)) if at not in along]
    pairs = zip(lengths, target.shape, strict=True)
    if any(given[at] != 1 for at in spare) or any(n not in (1, size) for n, size in pairs):
        theirs = dict(zip(names, given, strict=True)) if names else given
        advice = "; np.asarray(value) would go by position" if names else ""
        ours = dict(zip(target.description.names, target.shape, strict=True))
        raise ViewError(f"cannot write {theirs} values to {ours}{advice}")

    def over(box: Box) -> np.ndarray:
        part = tuple(box[along.index(at)] if n != 1 else range(1) for at, n in enumerate(given))
        found = read(part).transpose([*(at for at in along if at >= 0), *spare])
        found = found.reshape([len(part[at]) if at >= 0 else 1 for at in along])
        return np.broadcast_to(found, tuple(map(len, box)))

    return over
