"""Tests that a row passes or fails by its value in one column."""

import abc
import hashlib
import math
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fsmount.store.errors import ViewError
from fsmount.store.tables.table import Bounds
from fsmount.store.tables.text import as_text
from fsmount.store.tables.values import bare, bare_type, comparable, is_text

_BUCKETS = 2**63 - 1
# The Arrow function, and whether (least, greatest, value) rule out any match. NaN rules out none.
_COMPARISONS: dict[str, tuple[str, Callable[[Any, Any, Any], bool]]] = {
    "eq": ("equal", lambda least, greatest, value: value < least or value > greatest),
    "ne": ("not_equal", lambda least, greatest, value: least == value == greatest),
    "lt": ("less", lambda least, _, value: least >= value),
    "le": ("less_equal", lambda least, _, value: least > value),
    "gt": ("greater", lambda _, greatest, value: greatest <= value),
    "ge": ("greater_equal", lambda _, greatest, value: greatest < value),
}
OPERATORS = tuple(_COMPARISONS)


class Condition(abc.ABC):
    keeps_nulls = True
    candidates: list[Any] | None = None
    """The only values that pass, as `comparable` gives them, if they can be listed."""

    def __init__(self, name: str, *identity: object) -> None:
        self.name = name
        self.identity = (type(self).__name__, name, identity)

    @abc.abstractmethod
    def matches(self, values: pa.Array) -> pa.BooleanArray:
        """True or false for each, never null."""

    def could_match(self, bounds: Bounds) -> bool:
        return True


class Comparison(Condition):
    """Holds for any of `operands`, and never for a null. NaN equals itself, and has no order."""

    keeps_nulls = False

    def __init__(self, name: str, operator: str, operands: pa.Array) -> None:
        self._operands = bare(operands)
        self._comparable = comparable(operands)
        super().__init__(name, operator, self._comparable)
        self._operator = operator
        self._are_nan = [isinstance(v, float) and math.isnan(v) for v in self._comparable]
        # Statistics leave NaN out, and NaN differs from every number.
        is_float = pa.types.is_floating(operands.type)
        self._uses_extremes = not (any(self._are_nan) or (operator == "ne" and is_float))
        self.candidates = self._comparable if operator == "eq" and self._uses_extremes else None

    def matches(self, values: pa.Array) -> pa.BooleanArray:
        values, result = bare(values), None
        function = _COMPARISONS[self._operator][0]
        for operand, is_nan in zip(self._operands, self._are_nan, strict=True):
            is_by_kind = is_nan and self._operator in ("eq", "ne")
            pair = [pc.is_nan(values), True] if is_by_kind else [values, operand]
            found = pc.call_function(function, pair)
            result = found if result is None else pc.or_(result, found)
        return pc.and_kleene(result, values.is_valid())

    def could_match(self, bounds: Bounds) -> bool:
        least, greatest = bounds.least, bounds.greatest
        if not bounds.may_have_values:
            return False
        if least is None or not self._uses_extremes or not least <= greatest:
            return True
        rules_out = _COMPARISONS[self._operator][1]
        return not all(rules_out(least, greatest, value) for value in self._comparable)


class IsNull(Condition):
    def __init__(self, name: str, wanted: bool) -> None:
        super().__init__(name, wanted)
        self.keeps_nulls = wanted

    def matches(self, values: pa.Array) -> pa.BooleanArray:
        return values.is_null() if self.keeps_nulls else values.is_valid()

    def could_match(self, bounds: Bounds) -> bool:
        return bounds.may_have_nulls if self.keeps_nulls else bounds.may_have_values


class Split(Condition):
    """Petastorm's rule: the MD5 of the value as Python prints it, within a share of its range."""

    def __init__(self, field: pa.Field, low_percent: float, high_percent: float) -> None:
        if not 0 <= low_percent < high_percent <= 100:
            raise ViewError("a split is a range of percent within 0-100, such as 0-80")
        if pa.types.is_nested(bare_type(field.type)):
            raise ViewError(f"column {field.name!r} is {field.type}; a split needs single values")
        super().__init__(field.name, float(low_percent), float(high_percent))
        self._low, self._high = (p / 100 * (_BUCKETS - 1) for p in (low_percent, high_percent))

    def matches(self, values: pa.Array) -> pa.BooleanArray:
        encoded = bare(values).dictionary_encode(null_encoding="encode")
        kept = [self._low <= _bucket(text) < self._high for text in _printed(encoded.dictionary)]
        return pa.array(kept, pa.bool_()).take(encoded.indices)


def _printed(values: pa.Array) -> list[bytes]:
    if is_text(values.type) or pa.types.is_date(values.type):  # Python cannot hold them all
        return as_text(values).fill_null("None").view(pa.large_binary()).to_pylist()
    if pa.types.is_floating(values.type) or pa.types.is_timestamp(values.type):
        pairs = zip(values.to_numpy(False), values.is_valid().to_pylist(), strict=True)
        return [str(value if is_valid else None).encode() for value, is_valid in pairs]
    return [str(value).encode() for value in values.to_pylist()]


def _bucket(text: bytes) -> int:
    return int.from_bytes(hashlib.md5(text, usedforsecurity=False).digest()) % _BUCKETS
