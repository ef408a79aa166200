"""CSV and JSON Lines."""

import codecs
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pyarrow import types

from fsmount.formats.tables.base import Renderer
from fsmount.store.tables.table import whole
from fsmount.store.tables.text import TEXT, as_json_member, as_text, concatenated, json_objects
from fsmount.store.tables.values import NANOSECONDS, can_be_empty, is_text, ticks_of

# Where the list separator is a semicolon, a spreadsheet starts a cell after each one.
_FORMULA_START = r'((?:^|[;\t\r\n])[\s"]*)([=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}])'
_NEEDS_QUOTES = re.compile(r'[",\r\n\ufeff]|^\s|\s$|^$')
_DAY = 86_400 * NANOSECONDS["s"]
_FURTHEST = 30_000 * 365 * _DAY


class Csv(Renderer):
    """Text is always quoted, so an empty cell is a null and `""` is empty text."""

    def header(self) -> bytes:
        names = self._spell_text(pa.array(self.table.names, TEXT)).to_pylist()
        quoted = ('"' + n.replace('"', '""') + '"' if _NEEDS_QUOTES.search(n) else n for n in names)
        return (",".join(quoted) + "\n").encode()

    def render(self, rows: pa.Table, first_row: int) -> np.ndarray:
        columns = [self._spell(whole(column)) for column in rows.columns]
        sink = pa.BufferOutputStream()
        options = pyarrow.csv.WriteOptions(include_header=False, batch_size=8192)
        pyarrow.csv.write_csv(pa.table(columns, rows.column_names), sink, options)
        text = sink.getvalue()
        if len(columns) == 1 and columns[0].null_count and not can_be_empty(rows.field(0).type):
            text = re.sub(rb"(?m)^\n", b'""\n', text.to_pybytes())  # readers skip blank lines
        return np.frombuffer(text, np.uint8).copy()  # the sink holds up to twice as much

    def _spell(self, values: pa.Array) -> pa.Array:
        kind = values.type
        if types.is_float16(kind):
            return values.cast(pa.float32())
        if types.is_duration(kind):
            return self._spell_text(as_text(values))
        if types.is_temporal(kind):
            return _spell_moments(values)
        if types.is_primitive(kind) or types.is_decimal(kind):
            return values
        return self._spell_text(values if is_text(kind) else as_text(values))

    def _spell_text(self, texts: pa.Array) -> pa.Array:
        return texts


class ExcelCsv(Csv):
    """Marked as UTF-8, with an apostrophe before whatever could start a formula."""

    def header(self) -> bytes:
        return codecs.BOM_UTF8 + super().header()

    def _spell_text(self, texts: pa.Array) -> pa.Array:
        return pc.replace_substring_regex(texts, _FORMULA_START, r"\1'\2")


class JsonLines(Renderer):
    def render(self, rows: pa.Table, first_row: int) -> np.ndarray:
        columns = [as_json_member(whole(column)) for column in rows.columns]
        return concatenated(json_objects(rows.column_names, columns, len(rows), end="\n"))


def _spell_moments(values: pa.Array) -> pa.Array:
    """Arrow's writer spells them as we do, without quotes, unless they are out of its range."""
    kind, ticks = values.type, ticks_of(values)
    if types.is_date(kind):
        tick = _DAY if types.is_date32(kind) else NANOSECONDS["ms"]
    else:
        tick = NANOSECONDS[kind.unit]
    least, greatest = ((count or 0) * tick for count in pc.min_max(ticks).as_py().values())
    first, stop = (0, _DAY) if types.is_time(kind) else (-_FURTHEST, _FURTHEST)
    if not first <= least <= greatest < stop:
        return as_text(values)
    is_zoned = types.is_timestamp(kind) and kind.tz
    return values.view(pa.timestamp(kind.unit, "UTC")) if is_zoned else values
