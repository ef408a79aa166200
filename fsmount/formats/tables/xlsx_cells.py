"""Columns as the cells of a worksheet. What Excel's own types would change is text instead."""

import enum
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.tables.logical.base import map_distinct
from fsmount.store.tables.text import TEXT, as_text, join
from fsmount.store.tables.values import NANOSECONDS, bare, is_number, ticks_of

_DIGITS = 15
_SMALLEST, _LARGEST = 2.2251e-308, 9.99999999999999e307
_DAY_MILLISECONDS = 86_400_000
_SERIAL_OF_1970 = 25_569
# Programs disagree about the days before March 1900, since Excel gives that year a 29 February.
_FIRST_SERIAL, _SERIAL_OF_10000 = 61, 2_958_466

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"}
_AWKWARD = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x{fffe}\x{ffff}]|_x[0-9A-Fa-f]"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_INSIDE_AN_ESCAPE = re.compile(r"(?<=_)(?=x[0-9A-Fa-f])")
_OPEN, _CLOSE = '<t xml:space="preserve">', "</t>"


class Style(enum.Enum):
    """Each has its number format. A cell names one by its position here."""

    GENERAL = "General"
    TEXT = "@"
    INTEGER = "0"
    DATE = "yyyy-mm-dd"
    SECOND = "yyyy-mm-dd hh:mm:ss"
    MILLISECOND = "yyyy-mm-dd hh:mm:ss.000"
    SECOND_OF_DAY = "hh:mm:ss"
    MILLISECOND_OF_DAY = "hh:mm:ss.000"

    @property
    def attribute(self) -> str:
        return f' s="{list(Style).index(self)}"'


def cells(values: pa.Array) -> pa.Array:
    """Each cell's XML from after its address. Nulls stay null."""
    if types.is_boolean(values.type):
        return join(' t="b"><v>', values.cast(pa.int8()).cast(TEXT), "</v></c>")
    typed = _typed(values)
    if typed is None:
        return _text_cells(as_text(values))
    if typed.null_count == values.null_count:
        return typed
    return pc.coalesce(typed, _text_cells(as_text(values)))


def width(kind: pa.DataType) -> int:
    """In characters. A date or a number that is too wide for its column is shown as ####."""
    if types.is_timestamp(kind):
        return 24
    return 18 if is_number(kind) and kind.bit_width > 32 else 13


def _typed(values: pa.Array) -> pa.Array | None:
    """Null where a value must be text, and None if all must."""
    kind = values.type
    if types.is_integer(kind):
        size = pc.abs(values.cast(pa.float64(), safe=False))
        return _number_cells(as_text(values), pc.less(size, 10.0**_DIGITS), Style.INTEGER.attribute)
    if types.is_floating(kind):
        size = pc.abs(bare(values).cast(pa.float64()))
        is_normal = pc.and_(pc.greater_equal(size, _SMALLEST), pc.less_equal(size, _LARGEST))
        return _number_cells(as_text(values), pc.or_(is_normal, pc.equal(size, 0)), "")
    if types.is_decimal(kind):
        spelled = as_text(values)
        digits = pc.utf8_trim(pc.replace_substring_regex(spelled, r"E.*|[-.]", ""), "0")
        is_short = pc.less_equal(pc.binary_length(digits), _DIGITS)
        is_small = pc.less(pc.abs(spelled.cast(pa.float64())), 10.0**_DIGITS)
        return _number_cells(spelled, pc.and_(is_short, is_small), "")
    is_moment = types.is_date(kind) or (types.is_timestamp(kind) and not kind.tz)
    return _time_cells(values) if is_moment or types.is_time(kind) else None


def _time_cells(values: pa.Array) -> pa.Array:
    """Excel counts days, has no zones, and keeps milliseconds."""
    kind, ticks = values.type, ticks_of(values).fill_null(0).to_numpy().astype(np.int64)
    unit = "ms" if types.is_date(kind) else kind.unit
    per_day = 1 if types.is_date32(kind) else 86_400 * NANOSECONDS["s"] // NANOSECONDS[unit]
    days, within = np.divmod(ticks, per_day)
    milliseconds, finer = np.divmod(within * NANOSECONDS[unit], NANOSECONDS["ms"])
    if types.is_time(kind):
        fits, styles = days == 0, (Style.SECOND_OF_DAY, Style.MILLISECOND_OF_DAY)
    else:
        days += _SERIAL_OF_1970
        fits = (days >= _FIRST_SERIAL) & (days < _SERIAL_OF_10000)
        styles = Style.DATE if types.is_date(kind) else Style.SECOND, Style.MILLISECOND
    fits &= (finer == 0) & values.is_valid().to_numpy(False)
    serials = pa.array(days + milliseconds / _DAY_MILLISECONDS).cast(TEXT)
    chosen = pa.array((milliseconds % 1000 > 0).astype(np.int8))
    style = pa.array([each.attribute for each in styles], TEXT).take(chosen)
    return _number_cells(serials, pa.array(fits), style)


def _number_cells(spelled: pa.Array, fits: pa.Array, style: str | pa.Array) -> pa.Array:
    return join(style, "><v>", pc.if_else(fits, spelled, pa.scalar(None, TEXT)), "</v></c>")


def _text_cells(texts: pa.Array) -> pa.Array:
    """An inline string is never a formula, and in the text style stays none when it is edited."""
    for character, entity in _ENTITIES.items():
        texts = pc.replace_substring(texts, character, entity)
    content = join(_OPEN, texts, _CLOSE)
    if (is_awkward := pc.match_substring_regex(texts, _AWKWARD).fill_null(False)).true_count:
        runs = map_distinct(texts.filter(is_awkward), _as_runs, TEXT)
        content = pc.replace_with_mask(content, is_awkward, runs)
    return join(f'{Style.TEXT.attribute} t="inlineStr"><is>', content, "</is></c>")


def _as_runs(text: str) -> str:
    """`_x0041_` means A. Cut in two it means itself, also to openpyxl, which undoes no escapes."""
    parts = _INSIDE_AN_ESCAPE.split(text)
    escaped = (_NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", part) for part in parts)
    return "".join(f"<r>{_OPEN}{part}{_CLOSE}</r>" for part in escaped)
