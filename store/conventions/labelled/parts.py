"""One of the arrays that are joined, in the order of the others and checked against them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fsmount.store.arrays import Array, Axis, Cost, Indices, Patch, Selection
from fsmount.store.arrays.array import Staging
from fsmount.store.arrays.views import longitudes
from fsmount.store.conventions.labelled import alignment
from fsmount.store.location import derive_key

BY_POSITION = "select the same places of each, or join them with by_position"


class Part:
    def __init__(
        self,
        number: int,
        array: Array,
        corner: Sequence[int],
        shared: Sequence[Axis],
        *,
        is_lazy: bool,
    ) -> None:
        """`shared` are the result's axes that every part spans. If `is_lazy`, no coordinate is
        fetched before the values are.
        """
        self.array, self.is_lazy, self._number = array, is_lazy, number
        self.corner = dict(zip(array.description.names, corner, strict=True))
        self.axes = {axis.name: axis for axis in array.description.axes}
        self._labels = [
            (axis, own.array, axis.coordinate.array)
            for axis in shared
            if (own := self.axes[axis.name].coordinate) and axis.coordinate
        ]
        self._expected: list[tuple[str, Array, Array]] = []

    def aligned(self, array: Array) -> Array:
        """One of its companions, in the result's order."""
        compared = [labels for _, *both in self._labels for labels in both]
        return self._when_due(array, compared, lambda: alignment.reordered(array, self._orders))

    def expect(self, name: str, own: Array, joined: Array) -> None:
        """Where parts overlap, one stands for all, and so each must equal it."""
        self._expected.append((name, own, joined))

    def layer(self) -> Array:
        """Its values, in the result's order."""

        def checked() -> Array:
            array = alignment.reordered(self.array, self._orders)
            for name, own, joined in self._expected:
                with alignment.explained(self._blame(name), BY_POSITION):
                    is_longitude = longitudes.is_longitude(name, own)
                    alignment.require_equal(own, joined, is_longitude=is_longitude)
            return array

        compared = [each for _, *both in (*self._labels, *self._expected) for each in both]
        return self._when_due(self.array, compared, checked)

    @functools.cached_property
    def _orders(self) -> Mapping[str, Indices]:
        orders = {}
        for axis, own, wanted in self._labels:
            with alignment.explained(self._blame(axis.name), BY_POSITION):
                self._refresh(own, wanted)
                orders[axis.name] = alignment.order_of(own, wanted, axis)
        return orders

    def _refresh(self, *arrays: Array) -> None:
        for array in arrays:
            array.engine.expire(array.origin.sources, older_than=array.engine.ttl)

    def _blame(self, name: str) -> str:
        return f"the {name} of array {self._number} differs from that of the others"

    def _when_due(self, array: Array, compared: list[Array], make: Callable[[], Array]) -> Array:
        pairs = zip(compared[::2], compared[1::2], strict=True)
        is_free = all(alignment.are_one(*pair) for pair in pairs)
        return _Deferred(array, compared, make) if self.is_lazy and not is_free else make()


class _Deferred(Array):
    """An array whose order is known only once the coordinates that are `compared` are read."""

    def __init__(self, base: Array, compared: Sequence[Array], make: Callable[[], Array]) -> None:
        nesting = max(array.origin.nesting for array in (base, *compared)) + 1
        key = derive_key(base.key, "aligned", [array.key for array in compared])
        super().__init__(base.description, replace(base.origin, nesting=nesting), key)
        self._base, self._make = base, functools.cache(make)

    def read(self, selection: Selection) -> np.ndarray:
        return self._make().read(selection)

    def cost(self, selection: Selection) -> Cost:
        return self._base.cost(selection)

    def why_read_only(self) -> str | None:
        return self._base.why_read_only()

    def write(self, transaction: Staging, selection: Selection, patch: Patch) -> None:
        self._make().write(transaction, selection, patch)
