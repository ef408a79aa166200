"""Hive's `column=value` folders: the type that their names imply, and how a new one is spelled.

No name says what type it has, and each writer has spellings of its own.
"""

import datetime
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import types

from fsmount.store.tables.text import as_text
from fsmount.store.tables.values import can_be_empty, is_bytes, is_number, is_text, parse_value

NULL = "__HIVE_DEFAULT_PARTITION__"
DUCKDB_NULL = "NULL"
# DuckDB's, and what Python prints for a missing value. Among text they are text.
_NULL_WORDS = frozenset({"", "NULL", "Null", "null", "None", "NaT", "<NA>"})
_DUCKDB_BEFORE_1_5 = re.compile(r"DuckDB(?! version v(1\.([5-9]|[1-9][0-9])|[2-9]|[1-9][0-9]))")

_INTEGER = re.compile(r"-?[0-9]{1,38}")
# Writers give an exponent a sign or a point, so `12e3` is somebody's id.
_FLOAT = re.compile(r"-?[0-9]+(\.[0-9]+([eE][-+]?[0-9]{1,3})?|[eE][-+][0-9]{1,3})?")
_NOT_FINITE = frozenset({"nan", "-nan", "inf", "-inf", "NaN", "Infinity", "-Infinity"})
_PLAIN_NUMBER = re.compile(r"([-+]?)([0-9]+)(?:\.([0-9]*))?")
_DECIMAL = re.compile(r"-?[0-9]+\.([0-9]+)")
_CLOCK = r"[0-9]{2}:[0-9]{2}(?::[0-9]{2}(?:\.(?P<fraction>[0-9]{1,9}))?)?"
_MOMENT = re.compile(
    rf"[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}"
    rf"(?:(?P<separator>[ T]){_CLOCK}(?P<zone>Z|[-+][0-9]{{2}}(?::?[0-9]{{2}})?)?)?"
)
_MOST_DIGITS = 38
_LONGEST_NAME_BYTES = 255


@dataclass(frozen=True)
class Hints:
    """What the parts say of a column that their folders hold."""

    type: pa.DataType | None = None
    pandas_dtype: str = ""
    """pandas describes even the columns that went into the folders' names."""
    has_duckdb_null: bool = False
    """`NULL` is a null even among text."""


@dataclass(frozen=True)
class PartitionColumn:
    name: str
    spellings: tuple[str, ...]
    """What follows the `=` in its folders, still escaped."""
    hints: Hints

    @functools.cached_property
    def type(self) -> pa.DataType:
        if self.hints.type:
            return self.hints.type
        texts = {unescape(spelled) for spelled in self.spellings if spelled != NULL}
        values = {text for text in texts if text not in _NULL_WORDS}
        kind = _implied_type(values, self.hints.pandas_dtype) if values else None
        if self.hints.pandas_dtype == "str" and (values != texts or not _is_kept(values, kind)):
            return pa.string()
        return kind if kind and all(_parses(text, kind) for text in values) else pa.string()

    @property
    def holds_text(self) -> bool:
        """Though it may be shown as integers, for as long as all its values are such."""
        is_noted = self.hints.pandas_dtype == "str" and types.is_integer(self.type)
        return is_noted or is_text(self.type)

    def altered(self, text: str) -> str | None:
        """What `text` would become, if as a number it loses what tells ids or versions apart."""
        is_stated = self.hints.pandas_dtype.lower().startswith(("int", "uint", "float"))
        number = _PLAIN_NUMBER.fullmatch(text.strip())
        if is_stated or not number or not is_number(self.type):
            return None
        sign, digits, fraction = number.groups("")
        try:
            bare = sign.strip("+") + digits + f".{fraction}".rstrip("0").rstrip(".")
            spelled = self._text(parse_value(bare, self.type))
        except ValueError:
            return None
        if types.is_decimal(self.type):
            is_other_fraction = len(fraction) not in (0, self.type.scale) and fraction != "0"
        else:
            is_other_fraction = len(fraction) > 1 and fraction.endswith("0")
        is_padded = len(digits) > 1 and digits.startswith("0")
        is_telling = sign == "+" or is_padded or is_other_fraction
        return spelled if is_telling and spelled != number[0] else None

    def value(self, spelled: str) -> pa.Array:
        """An array of one. Raises `ValueError` if it is not of the column's type."""
        if self._is_null(spelled):
            return pa.nulls(1, self.type)
        if is_bytes(self.type):
            return parse_value(unquote(spelled, errors="surrogateescape"), self.type)
        text = unescape(spelled)
        if text in _NULL_WORDS and not can_be_empty(self.type):
            return pa.nulls(1, self.type)
        stored = parse_value(text, self.type)
        return stored if stored.type == self.type else stored.cast(self.type)

    def spell(self, value: pa.Array) -> str:
        """An array of one, in the manner of the other folders. `ValueError` if no name can."""
        if value.null_count:
            return NULL
        if types.is_duration(value.type):
            spelled = str(value.cast(pa.int64())[0])
        elif is_bytes(value.type):
            spelled = quote(value[0].as_py(), safe="")
        else:
            spelled = "".join(c if self._is_bare(c) else quote(c, "") for c in self._text(value))
        is_too_long = len(f"{quote(self.name, '')}={spelled}".encode()) > _LONGEST_NAME_BYTES
        if is_too_long or self._is_null(spelled):
            raise ValueError(f"column {self.name!r} has a value that cannot name a folder")
        return spelled

    def require_unchanged_by(self, new: Mapping[str, str | None]) -> None:
        """New folders, with the text of their values, take part in deciding the type."""
        if self.hints.type or not new:
            return
        grown = replace(self, spellings=(*self.spellings, *new))
        meant = {s: text_of(self.value(s)) for s in self.spellings if grown.type != self.type}
        for spelled, text in (meant | dict(new)).items():
            if (read := text_of(grown.value(spelled))) != text:
                raise ValueError(
                    f"the folders of column {self.name!r} would pass for {grown.type}, so that "
                    f"{text!r} became {read!r}"
                )

    def _is_null(self, spelled: str) -> bool:
        return spelled == NULL or (spelled == DUCKDB_NULL and self.hints.has_duckdb_null)

    def _text(self, value: pa.Array) -> str:
        text, kind = text_of(value) or "", value.type
        if types.is_integer(kind):
            return text.zfill(self._width)
        if types.is_boolean(kind):
            return text.title() if any(map(str.istitle, self.spellings)) else text
        if types.is_floating(kind) and _INTEGER.fullmatch(text):
            return text if self._has_whole_number else f"{text}.0"
        if types.is_floating(kind) and not {"nan", "inf", "-inf"}.intersection(self.spellings):
            return text.replace("inf", "Infinity").replace("nan", "NaN")  # or Spark sees text
        if types.is_decimal(kind):
            return f"{value[0].as_py():f}"
        if types.is_timestamp(kind) and self._moments and (own := _MOMENT.fullmatch(text)):
            return _like(self._moments, own)
        return text

    def _is_bare(self, character: str) -> bool:
        """Spark would misread an escaped `é`, and no reader minds a bare one."""
        return character in self._bare if character.isascii() else not self._escapes_letters

    @functools.cached_property
    def _bare(self) -> set[str]:
        return set("".join(self.spellings)) - {"%", "="}

    @functools.cached_property
    def _escapes_letters(self) -> bool:
        return any(s.isascii() and not unescape(s).isascii() for s in self.spellings)

    @functools.cached_property
    def _width(self) -> int:
        return max((len(s) for s in self.spellings if re.fullmatch("-?0[0-9]+", s)), default=0)

    @functools.cached_property
    def _has_whole_number(self) -> bool:
        return any(map(_INTEGER.fullmatch, self.spellings))

    @functools.cached_property
    def _moments(self) -> list[re.Match[str]]:
        found = (_MOMENT.fullmatch(unescape(spelled)) for spelled in self.spellings[-100:])
        return [moment for moment in found if moment and moment["separator"]]


def partition_of(relative_key: str) -> dict[str, str]:
    """The spelling of each column's value in the folders above a part. The outermost counts."""
    found: dict[str, str] = {}
    for name, is_pair, spelled in (step.partition("=") for step in relative_key.split("/")[:-1]):
        if is_pair and name:
            found.setdefault(unescape(name), spelled)
    return found


def unescape(spelled: str) -> str:
    """Dask escapes nothing, so what does not decode was never an escape."""
    try:
        return unquote(spelled, errors="strict")
    except UnicodeError:
        return spelled


def text_of(value: pa.Array) -> str | None:
    return as_text(value)[0].as_py()


def spells_null_as_a_word(created_by: str | None) -> bool:
    return bool(_DUCKDB_BEFORE_1_5.match(created_by or ""))


def _implied_type(texts: Collection[str], pandas_dtype: str) -> pa.DataType | None:
    if all(text.lower() in ("true", "false") for text in texts):
        return pa.bool_()
    if span := re.fullmatch(r"timedelta64\[(s|ms|us|ns)\]", pandas_dtype):
        return pa.duration(span[1])
    is_float = pandas_dtype.lower().startswith("float")
    if all(map(_INTEGER.fullmatch, texts)) and not is_float:
        return _integer_type(texts)
    finite = [text for text in texts if text not in _NOT_FINITE]
    if (finite or is_float) and all(map(_FLOAT.fullmatch, finite)):
        return pa.float64() if all(map(_is_a_floats_spelling, finite)) else _decimal_type(texts)
    if all(clocks := [re.fullmatch(_CLOCK, text) for text in texts]):
        return pa.time64(_unit([*filter(None, clocks)]))
    moments = [*filter(None, map(_MOMENT.fullmatch, texts))]
    if len(moments) < len(texts) or len({bool(moment["zone"]) for moment in moments}) > 1:
        return None
    if not any(moment["separator"] for moment in moments):
        return pa.date32()
    return pa.timestamp(_unit(moments), "UTC" if moments[0]["zone"] else None)


def _integer_type(texts: Collection[str]) -> pa.DataType | None:
    """None for `7` beside `007`, which numbers could not tell apart."""
    if len(numbers := set(map(int, texts))) < len(texts):
        return None
    least, greatest = min(numbers), max(numbers)
    if max(-least, greatest) < 2**31:
        return pa.int32()
    if least >= -(2**63) and greatest < 2**63:
        return pa.int64()
    return pa.uint64() if least >= 0 and greatest < 2**64 else pa.decimal128(_MOST_DIGITS, 0)


def _is_a_floats_spelling(text: str) -> bool:
    """No writer gives a float a spare zero, as in `1.10`, or more digits than it has."""
    has_spare_zero = re.search(r"\.[0-9]+0$", text)
    return not has_spare_zero and Decimal(text) in map(Decimal, _floats_spellings(float(text)))


def _floats_spellings(number: float) -> list[str]:
    return [repr(number), f"{number:.16g}", f"{number:.17g}"]


def _decimal_type(texts: Collection[str]) -> pa.DataType | None:
    scales = {len(found[1]) if (found := _DECIMAL.fullmatch(text)) else 0 for text in texts}
    scale = scales.pop()
    return pa.decimal128(_MOST_DIGITS, scale) if not scales and 0 < scale <= _MOST_DIGITS else None


def _unit(times: Sequence[re.Match[str]]) -> str:
    return "ns" if any(len(time["fraction"] or "") > 6 for time in times) else "us"


def _is_kept(texts: Collection[str], kind: pa.DataType | None) -> bool:
    """Whether text loses nothing by being read as `kind`."""
    if kind is not None and types.is_integer(kind):
        return all(str(int(text)) == text for text in texts)
    return kind is not None and types.is_temporal(kind)


def _parses(text: str, kind: pa.DataType) -> bool:
    try:
        parse_value(text, kind)
    except ValueError:
        return False
    return True


def _like(models: Sequence[re.Match[str]], moment: re.Match[str]) -> str:
    """`moment` is in UTC. It gets the last model's separator and zone, and the models' digits."""
    model = models[-1]
    zone = model["zone"] or ""
    offset = datetime.datetime.fromisoformat(f"2000-01-01T00:00{zone or 'Z'}").utcoffset()
    local = datetime.datetime.fromisoformat(moment[0][:19]) + (offset or datetime.timedelta())
    fraction = (moment["fraction"] or "").rstrip("0")
    padded = [len(m["fraction"]) for m in models if (m["fraction"] or "").endswith("0")]
    if padded and (fraction or all(m["fraction"] for m in models)):
        fraction = fraction.ljust(max(padded), "0")
    return local.isoformat(model["separator"]) + f".{fraction}".rstrip(".") + zone
