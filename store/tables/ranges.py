"""pandas' Interval: two ends, each of which is in the range or just outside it."""

import pyarrow as pa
import pyarrow.compute as pc

from fsmount.store.tables.logical.base import LogicalType
from fsmount.store.tables.text import as_text, join
from fsmount.store.tables.values import parse_value

_BRACKETS = {"right": ("(", "]"), "left": ("[", ")"), "both": ("[", "]"), "neither": ("(", ")")}


class Range(LogicalType):
    NAME = "pandas.interval"

    def __init__(self, storage_type: pa.DataType, subtype: str, closed: str) -> None:
        if closed not in _BRACKETS or [end.name for end in storage_type] != ["left", "right"]:
            raise ValueError("its intervals are of an unknown form")
        super().__init__(storage_type, subtype=subtype, closed=closed)

    def __str__(self) -> str:
        return "interval[{subtype}, {closed}]".format(**self.settings)

    def spell(self, storage: pa.Array) -> pa.Array:
        opening, closing = _BRACKETS[self.settings["closed"]]
        left, right = map(as_text, storage.flatten())
        return join(opening, left, ", ", right, closing)

    def parse(self, texts: pa.Array) -> pa.Array:
        opening, closing = _BRACKETS[self.settings["closed"]]
        ends = pc.extract_regex(texts, rf"^\s*\{opening}(?P<a>[^,]+),(?P<b>[^,]+)\{closing}\s*$")
        if ends.null_count > texts.null_count:
            raise ValueError(f"an interval is like {opening}0, 1{closing}")
        fields = list(self.storage_type)
        left, right = (_parse_ends(end, fields[0].type) for end in ends.flatten())
        if pc.greater(left, right).true_count:
            raise ValueError("an interval's left end comes first")
        pairs = pa.StructArray.from_arrays([left, right], fields=fields, mask=texts.is_null())
        return self.wrap_array(pairs)


def _parse_ends(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    texts = pc.utf8_trim_whitespace(texts)
    if not pa.types.is_temporal(kind):
        return texts.cast(kind)
    encoded = texts.dictionary_encode()
    distinct = [parse_value(text, kind) for text in encoded.dictionary.to_pylist()]
    return pa.concat_arrays([pa.nulls(0, kind), *distinct]).take(encoded.indices)
