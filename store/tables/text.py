"""How every type is spelled as text and as JSON. Whole columns at a time, for speed."""

import base64
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.tables.logical.base import TEXT as TEXT
from fsmount.store.tables.logical.base import LogicalType, map_distinct
from fsmount.store.tables.logical.spans import spell_durations
from fsmount.store.tables.logical.variant import Variant
from fsmount.store.tables.values import (
    NANOSECONDS,
    bare,
    is_bytes,
    is_list,
    is_number,
    is_text,
    ticks_of,
)

_NOT_FINITE = {"nan": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}


def as_text(values: pa.Array) -> pa.Array:
    """Nulls stay null. Bytes become base64, times UTC, and nested values JSON."""
    if isinstance(values.type, LogicalType):
        return values.type.spell(values.storage)
    if isinstance(values.type, pa.UuidType):
        return pa.array([value and str(value) for value in values.to_pylist()], TEXT)
    values = bare(values)
    kind = values.type
    if types.is_nested(kind):
        return pc.if_else(values.is_valid(), as_json(values), pa.scalar(None, TEXT))
    if is_bytes(kind):
        cells = values.to_pylist()
        return pa.array([cell and base64.b64encode(cell) for cell in cells], TEXT)
    if types.is_timestamp(kind):
        spelled = _spell_times(values.view(pa.timestamp(kind.unit)))
        return join(spelled, "Z") if kind.tz else spelled
    if types.is_date(kind):
        return _spell_times(values.cast(pa.date32()))
    if types.is_time(kind):
        return _spell_times_of_day(values)
    return spell_durations(values) if types.is_duration(kind) else values.cast(TEXT)


def as_json(values: pa.Array) -> pa.Array:
    """Never null. Strict JSON has no NaN or infinity, so they become strings."""
    plain = as_text(values) if isinstance(values.type, LogicalType) else bare(values)
    kind = plain.type
    if types.is_struct(kind):
        spelled = json_objects(kind.names, map(as_json, plain.flatten()), len(plain))
    elif types.is_map(kind):
        entries = plain.view(pa.list_(kind.field(0)))
        keys, items = entries.flatten().flatten()
        spelled = _enclose(entries, join(_quote(as_text(keys)), ":", as_json(items)), "{}")
    elif is_list(kind):
        spelled = _enclose(plain, as_json(plain.flatten()), "[]")
    elif is_number(kind) or types.is_boolean(kind):
        spelled = as_text(plain)
        if types.is_floating(kind) and pc.is_finite(plain).false_count:
            for word, replacement in _NOT_FINITE.items():
                spelled = pc.if_else(pc.equal(spelled, word), _scalar(replacement), spelled)
    elif is_text(kind):
        spelled = _quote(plain.cast(TEXT))
    else:
        spelled = join('"', as_text(values), '"')
    return pc.if_else(plain.is_valid(), spelled, _scalar("null")) if plain.null_count else spelled


def as_json_member(values: pa.Array) -> pa.Array:
    """The same for a whole column of a row, where JSON text stands as itself."""
    if isinstance(values.type, Variant):
        return as_text(values).fill_null("null")
    if not isinstance(values.type, pa.JsonType):
        return as_json(values)

    def refuse(constant: str) -> None:
        raise ValueError

    def on_one_line(text: str) -> str:
        try:
            json.loads(text, parse_constant=refuse, parse_int=str)
        except (ValueError, RecursionError):
            return json.dumps(text, ensure_ascii=False)
        return text.replace("\n", " ").replace("\r", " ")  # no string in JSON holds these

    return map_distinct(values.storage, on_one_line, TEXT).fill_null("null")


def json_objects(
    names: Sequence[str], members: Iterable[pa.Array], count: int, end: str = ""
) -> pa.Array:
    """`members` are already JSON."""
    pieces: list[Any] = []
    for name, member in zip(names, members, strict=True):
        opening = "," if pieces else "{"
        pieces += [f"{opening}{json.dumps(name, ensure_ascii=False)}:", member]
    return join(*pieces, "}" + end) if pieces else pa.repeat(_scalar("{}" + end), count)


def join(*pieces: str | pa.Array) -> pa.Array:
    """Row by row; null where any piece is."""
    arguments = (_scalar(piece) if isinstance(piece, str) else piece for piece in pieces)
    return pc.binary_join_element_wise(*arguments, _scalar(""))


def packed(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Large strings or bytes as their offsets and the bytes that those point into. No copy."""
    _, offsets, data = values.buffers()
    edges = np.frombuffer(offsets, np.int64, len(values) + 1, 8 * values.offset)
    return edges, np.frombuffer(data or b"", np.uint8)


def concatenated(values: pa.Array) -> np.ndarray:
    edges, data = packed(values)
    return data[edges[0] : edges[-1]]


def _scalar(text: str) -> pa.Scalar:
    return pa.scalar(text, TEXT)


def _quote(texts: pa.Array) -> pa.Array:
    data = concatenated(texts) if len(texts) else np.empty(0, np.uint8)
    special = np.unique(data[(data < 0x20) | (data == ord('"')) | (data == ord("\\"))])
    for character in map(chr, special[::-1]):  # the backslash first
        texts = pc.replace_substring(texts, character, json.dumps(character)[1:-1])
    return join('"', texts, '"')


def _enclose(lists: pa.Array, items: pa.Array, brackets: str) -> pa.Array:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    regrouped = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths, dtype=int)), items)
    return join(brackets[0], pc.binary_join(regrouped, _scalar(",")), brackets[1])


def _spell_times(naive: pa.Array) -> pa.Array:
    spelled = naive.cast(TEXT)
    if pc.starts_with(spelled, "<").true_count:  # Arrow gives up on years of six digits
        distant = pa.array(np.char.replace(naive.to_numpy(False).astype(str), "T", " "), TEXT)
        spelled = pc.if_else(pc.starts_with(spelled, "<"), distant, spelled)
    return spelled


def _spell_times_of_day(times: pa.Array) -> pa.Array:
    """SQL databases allow 24:00:00, which Arrow does not."""
    spelled = times.cast(TEXT)
    if (is_outside := pc.starts_with(spelled, "<")).true_count:
        ticks = ticks_of(times)
        per_second = NANOSECONDS["s"] // NANOSECONDS[times.type.unit]

        def spell(tick: int) -> str:
            seconds, rest = divmod(abs(tick), per_second)
            clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
            return "-" * (tick < 0) + f"{clock}.{str(per_second + rest)[1:]}".rstrip(".")

        outside = pa.array(map(spell, ticks.filter(is_outside).to_pylist()), TEXT)
        return pc.replace_with_mask(spelled, is_outside, outside)
    return spelled
