"""pandas' Period: a count of years, quarters, weeks or the like since 1970."""

import re

import numpy as np
import pyarrow as pa

from fsmount.store.tables.logical.base import TEXT, LogicalType, map_distinct

_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_MONTHS_IN = {"Y": 12, "Q": 3, "M": 1}
_NUMPY_UNITS = {"D": "D", "h": "h", "min": "m", "s": "s", "ms": "ms", "us": "us", "ns": "ns"}
_BEFORE_PANDAS_2_2 = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}
# A multiple, as in 3M, lengthens each period, but they are still counted and named in months.
_FREQUENCY = re.compile(r"[0-9]*([A-Za-z]+)(?:-([A-Z]{3}))?")
_MOMENT = re.compile(
    r"(-?[0-9]{1,4})(?:-?([0-9]{2})(?:-?([0-9]{2})"
    r"(?:[ T]([0-9]{2})(?::?([0-9]{2})(?::?([0-9]{2})(\.[0-9]{1,9})?)?)?)?)?)?"
)


class Period(LogicalType):
    NAME = "pandas.period"

    def __init__(self, storage_type: pa.DataType, freq: str) -> None:
        match = _FREQUENCY.fullmatch(freq)
        unit, end = match.groups() if match else ("", None)
        self._unit = _BEFORE_PANDAS_2_2.get(unit, unit)
        ends = _WEEKDAYS if self._unit == "W" else _MONTHS
        if self._unit not in (*_MONTHS_IN, *_NUMPY_UNITS, "W", "B") or end not in (None, *ends):
            raise ValueError(f"periods of frequency {freq!r:.30} are unknown")
        self._shift = 0 if end is None else ends.index(end) - (0 if self._unit == "W" else 11)
        """How many days or months later than usual a week or a year ends."""
        super().__init__(storage_type, freq=freq)

    def __str__(self) -> str:
        return f"period[{self.settings['freq']}]"

    def spell(self, storage: pa.Array) -> pa.Array:
        encoded = storage.dictionary_encode()
        return pa.array(self._names(encoded.dictionary.to_numpy()), TEXT).take(encoded.indices)

    def parse(self, texts: pa.Array) -> pa.Array:
        """A period's first moment stands for it too."""
        return self.wrap_array(map_distinct(texts, self._count, self.storage_type))

    def plain(self, storage: pa.Array) -> pa.Array:
        """The start of each."""
        starts = self._starts(storage.fill_null(0).to_numpy())
        coarsest = {"M": "D", "h": "s", "m": "s"}.get(np.datetime_data(starts.dtype)[0])
        in_arrow = starts.astype(f"M8[{coarsest}]") if coarsest else starts
        return pa.array(in_arrow, mask=storage.is_null().to_numpy(False))

    def _starts(self, counts: np.ndarray) -> np.ndarray:
        if self._unit in _MONTHS_IN:
            return (counts * _MONTHS_IN[self._unit] + self._shift).astype("M8[M]")
        if self._unit == "W":  # the week that ends on Sunday, 4 January 1970, is number 1
            return (counts * 7 + self._shift - 10).astype("M8[D]")
        if self._unit == "B":  # 1970 began on a Thursday
            weeks, days = np.divmod(counts + 3, 5)
            return (weeks * 7 + days - 3).astype("M8[D]")
        return counts.astype(f"M8[{_NUMPY_UNITS[self._unit]}]")

    def _names(self, counts: np.ndarray) -> list[str]:
        if self._unit == "Y":
            return [str(1970 + count) for count in counts.tolist()]
        if self._unit == "Q":
            return [f"{1970 + count // 4}Q{1 + count % 4}" for count in counts.tolist()]
        starts = self._starts(counts)
        if self._unit == "W":
            return [f"{start}/{start + np.timedelta64(6, 'D')}" for start in starts]
        shown = starts.astype("M8[m]") if self._unit == "h" else starts
        return [name.replace("T", " ") for name in shown.astype(str).tolist()]

    def _count(self, text: str) -> int:
        text = text.strip()
        if self._unit == "Y" and re.fullmatch(r"-?[0-9]{1,4}", text):
            return int(text) - 1970
        if self._unit == "Q" and (match := re.fullmatch(r"(-?[0-9]{1,4})-?Q([1-4])", text)):
            return (int(match[1]) - 1970) * 4 + int(match[2]) - 1
        first, is_span, _ = text.partition("/")
        if not (match := _MOMENT.fullmatch(first)):
            raise ValueError(f"{text!r} is no period")
        year, month, day, hour, minute, second, fraction = match.groups("")
        date = f"{int(year):04}-{month or '01'}-{day or '01'}"
        clock = f"{hour or '00'}:{minute or '00'}:{second or '00'}{fraction}"
        moment = np.datetime64(f"{date}T{clock}")
        counts = np.array([self._count_at(moment)])
        is_vague = not (day or (month and self._unit in _MONTHS_IN))
        if is_vague or self._starts(counts)[0] != moment:
            raise ValueError(f"{text!r} is not the start of one period")
        if is_span and self._names(counts) != [text]:
            raise ValueError(f"{text!r} is not one period")
        return int(counts[0])

    def _count_at(self, moment: np.datetime64) -> int:
        origin, following = self._starts(np.array([0, 1]))
        if self._unit == "B":
            return int(np.busday_count(origin, moment.astype("M8[D]")))
        return int((moment.astype(origin.dtype) - origin) // (following - origin))
