"""A JSON Lines file of new rows, as columns of text."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import types

from fsmount.store.errors import CorruptDataError
from fsmount.store.runtime.engine import MIB
from fsmount.store.tables.values import bare_type, is_bytes
from fsmount.store.writing.tables import fitting
from fsmount.store.writing.tables.fitting import MisfitError
from fsmount.store.writing.tables.spellings import Cells, respelt
from fsmount.store.writing.tables.target import Target

_ADVICE = "write each row as an object on a line of its own"
_BATCH_CHARACTERS = 4 * MIB
_MOST_LINE_CHARACTERS = 64 * MIB


class _Number(str):
    """With every digit that the file has."""

    __slots__ = ()


def read_jsonl(path: Path, target: Target) -> Iterator[pa.Table]:
    return respelt(lambda: _batches(path, target), target)


def _batches(path: Path, target: Target) -> Iterator[Cells]:
    """A key that a line lacks is null, but one that every line lacks is more likely a mistake."""
    known, seen = set(target.names), set[str]()
    rows: list[dict[str, Any]] = []
    size = 0
    for row, length in _rows(path):
        if not row.keys() <= known:
            target.check_names([*known | row.keys()])
        seen.update(row)
        rows.append(row)
        if (size := size + length) >= _BATCH_CHARACTERS:
            yield _cells(rows, target)
            rows, size = [], 0
    if not seen:
        raise MisfitError(fitting.EMPTY)
    target.check_names([*seen])
    yield _cells(rows, target)


def _rows(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    decoder = json.JSONDecoder(
        parse_float=_Number, parse_int=_Number, parse_constant=_Number, object_pairs_hook=_object
    )
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MOST_LINE_CHARACTERS), ""), 1):
            if len(line) == _MOST_LINE_CHARACTERS:
                raise MisfitError(f"line {number} is over the limit of {len(line) // MIB} MiB")
            try:
                row = decoder.decode(line) if line.strip() else {}
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise CorruptDataError(
                    f"line {number} is not one JSON object ({cause}); {_ADVICE}"
                ) from None
            if not isinstance(row, dict):
                raise MisfitError(f"line {number} is not an object; {_ADVICE}")
            if row:
                yield row, len(line)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("it has a key twice")
    return found


def _cells(rows: list[dict[str, Any]], target: Target) -> Cells:
    spelt, exact = {}, {}
    for field in target.schema:
        if field.name in target.optional and not any(field.name in row for row in rows):
            continue
        values = [row.get(field.name) for row in rows]
        if isinstance(field.type, pa.JsonType):
            values = [None if value is None else _as_json(value) for value in values]
        _check_kinds(values, field)
        spelt[field.name] = pa.array([v if type(v) is str else None for v in values], pa.string())
        others = [None if v is None or type(v) is str else _as_json(v) for v in values]
        exact[field.name] = pa.array(others, pa.string())
    return Cells(pa.table(spelt), pa.table(exact))


def _check_kinds(values: list[Any], field: pa.Field) -> None:
    """Of those whose text might pass for something else."""
    kind = bare_type(field.type)
    refused: tuple[type, ...] = () if types.is_nested(kind) else (list, dict)
    advice = ""
    if types.is_temporal(kind) or is_bytes(kind):
        refused += (_Number, bool)
        advice = '; write it as text, as pandas does with date_format="iso"' * types.is_temporal(
            kind
        )
    if wrong := [value for value in values if isinstance(value, refused)]:
        raise MisfitError(
            f"column {field.name!r}: {_as_json(wrong[0]):.60} is not a value of type "
            f"{field.type}{advice}"
        )


def _as_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_as_json(k)}:{_as_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_json, value)) + "]"
    return str(value) if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
