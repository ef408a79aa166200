"""Lengths of time: exact durations, and SQL's intervals of months, days and milliseconds."""

import re
import struct
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fsmount.store.tables.logical.base import TEXT, LogicalType, map_distinct

INTERVAL_BYTES = pa.binary(12)
_PARQUET = struct.Struct("<iiI")
_FIELDS = np.dtype([("months", "<i4"), ("days", "<i4"), ("milliseconds", "<u4")])
_SECOND, _DAY = 10**9, 86_400 * 10**9
_NANOSECONDS = {
    **dict.fromkeys(("h", "hour"), 3600 * _SECOND),
    **dict.fromkeys(("min", "minute"), 60 * _SECOND),
    **dict.fromkeys(("s", "second"), _SECOND),
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
}
_DAYS = {"d": 1, "day": 1, "week": 7}
_MONTHS = {"mon": 1, "month": 1, "year": 12}
_UNITS = "|".join(sorted([*_NANOSECONDS, *_DAYS, *_MONTHS], key=len, reverse=True))
_DIGITS = r"[0-9]{1,20}(?:\.[0-9]{1,20})?"
_TERM = re.compile(
    rf"[ ,]*([+-]?)(?:([0-9]{{1,20}}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]{{1,20}})?)"
    rf"|({_DIGITS}) ?({_UNITS})s?)"
)


def spell_durations(values: pa.Array) -> pa.Array:
    """As pandas does: `3 days 04:05:06.500000`, or `-1 days +23:00:00`."""
    tick = _NANOSECONDS[values.type.unit]
    days, rest = np.divmod(values.view(pa.int64()).fill_null(0).to_numpy(), _DAY // tick)
    clocks = pa.array(rest * tick).view(pa.time64("ns")).cast(TEXT)
    return pc.binary_join_element_wise(
        pa.array(days, mask=values.is_null().to_numpy(False)).cast(TEXT),
        pc.replace_substring_regex(clocks, r"(\.0{6})?000$", ""),
        pc.if_else(days < 0, pa.scalar(" days +", TEXT), pa.scalar(" days ", TEXT)),
    )


def parse_durations(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    """Also from `90min` or the like, and from a bare count of the unit. Raises `ValueError`."""

    def ticks(text: str) -> int:
        if match := re.fullmatch(r"\s*([+-]?[0-9]{1,20})(\.0*)?\s*", text):
            count = Fraction(match[1])
        else:
            months, days, nanoseconds = _read_terms(text)
            if months:
                raise ValueError("months differ in length")
            count = (days * _DAY + nanoseconds) / _NANOSECONDS[kind.unit]
        return _whole(count, range(-(2**63), 2**63))

    return map_distinct(texts, ticks, pa.int64()).view(kind)


class Interval(LogicalType):
    """Held as Parquet holds it."""

    NAME = "fsmount.interval"

    def __str__(self) -> str:
        return "interval"

    def spell(self, storage: pa.Array) -> pa.Array:
        return map_distinct(storage, _spell_interval, TEXT)

    def parse(self, texts: pa.Array) -> pa.Array:
        return self.wrap_array(
            map_distinct(texts, lambda t: _pack(*_read_terms(t)), INTERVAL_BYTES)
        )

    def computable(self, storage: pa.Array) -> pa.Array:
        """In milliseconds. SQL orders intervals as if a month had 30 days."""
        months, days, milliseconds = _fields_of(storage)
        total = (30 * months + days) * 86_400_000 + milliseconds
        return pa.array(total, mask=storage.is_null().to_numpy(False))

    def plain(self, storage: pa.Array) -> pa.Array:
        months, days, milliseconds = _fields_of(storage)
        fields = np.rec.fromarrays([months, days, milliseconds * 10**6], formats="<i4,<i4,<i8")
        buffers = [storage.is_valid().buffers()[1], pa.py_buffer(fields.tobytes())]
        return pa.Array.from_buffers(pa.month_day_nano_interval(), len(storage), buffers)


def pack_intervals(values: pa.Array) -> pa.Array:
    """The reverse of `Interval.plain`. Raises `ValueError`."""
    return map_distinct(values, lambda value: _pack(*map(Fraction, value)), INTERVAL_BYTES)


def _fields_of(storage: pa.Array) -> list[np.ndarray]:
    data = storage.buffers()[1] or b""
    fields = np.frombuffer(data, _FIELDS, len(storage), _FIELDS.itemsize * storage.offset)
    return [fields[name].astype(np.int64) for name in _FIELDS.names or ()]


def _spell_interval(cell: bytes) -> str:
    """As SQL does: `1 year 2 months 3 days 04:05:06.5`."""
    months, days, milliseconds = _PARQUET.unpack(cell)
    years = int(months / 12)
    counts = {"year": years, "month": months - 12 * years, "day": days}
    terms = [f"{n} {unit}{'s' * (abs(n) != 1)}" for unit, n in counts.items() if n]
    if milliseconds or not terms:
        seconds, rest = divmod(milliseconds, 1000)
        fraction = f".{rest:03}".rstrip("0") if rest else ""
        terms.append(f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{fraction}")
    return " ".join(terms)


def _read_terms(text: str) -> tuple[Fraction, Fraction, Fraction]:
    """Months, days and nanoseconds. Each term has its own sign."""
    months = days = nanoseconds = Fraction(0)
    text, position = text.strip().lower(), 0
    while not position or position < len(text):
        if not (term := _TERM.match(text, position)):
            raise ValueError(f"{text!r} is no length of time")
        sign, hours, minutes, seconds, number, unit = term.groups()
        if hours:
            number, unit = 3600 * int(hours) + 60 * int(minutes) + Fraction(seconds), "s"
        amount = -Fraction(number) if sign == "-" else Fraction(number)
        months += amount * _MONTHS.get(unit, 0)
        days += amount * _DAYS.get(unit, 0)
        nanoseconds += amount * _NANOSECONDS.get(unit, 0)
        position = term.end()
    return months, days, nanoseconds


def _pack(months: Fraction, days: Fraction, nanoseconds: Fraction) -> bytes:
    """Parquet's numbers have no sign, and Arrow's have 32 bits with one."""
    counts = range(2**31)
    milliseconds = _whole(nanoseconds / 10**6, range(2**32))
    return _PARQUET.pack(_whole(months, counts), _whole(days, counts), milliseconds)


def _whole(amount: Fraction, allowed: range) -> int:
    if amount.denominator != 1 or amount.numerator not in allowed:
        raise ValueError("the type cannot hold it exactly")
    return amount.numerator
