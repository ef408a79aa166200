"""What every ruler offers."""

import abc
import re
from fractions import Fraction

from fsmount import names
from fsmount.store.arrays import Axis, Indices
from fsmount.store.arrays.selection import simplify
from fsmount.store.errors import ViewError

_MOST_DIGITS = 40


class Ruler(abc.ABC):
    bound: str | None = names.NUMBER
    """How an end of a range is spelled, if the coordinates have an order."""

    def __init__(self, axis: Axis) -> None:
        self.axis = axis

    @abc.abstractmethod
    def at(self, text: str) -> Indices: ...

    @abc.abstractmethod
    def between(self, start: str, end: str | None, *, includes_end: bool) -> Indices: ...

    @abc.abstractmethod
    def extent(self) -> str: ...

    def keeps_axis(self, text: str) -> bool:
        """Even if only one position is at `text`."""
        return False

    def require(self, found: Indices, text: str) -> Indices:
        if len(found) == 0:
            raise ViewError(f"nothing of {self.axis.name} is at {text}; {self.extent()}")
        return found if isinstance(found, range) else simplify(found)


def parse_decimal(text: str) -> Fraction:
    if not re.fullmatch(names.NUMBER, text) or len(text) > _MOST_DIGITS:
        raise ViewError(f"{text!r} is no coordinate (51.5), range (51-52, 51to52) or list (3+7)")
    return Fraction(text)
