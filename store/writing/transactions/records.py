"""A change as a journal's record: a JSON header, and a payload in parts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fsmount.store.kv.values import Bytes
from fsmount.store.writing.transactions.amendments import Amendment
from fsmount.store.writing.transactions.changes import Change, ChunkPatch, ObjectPatch, Replacement
from fsmount.store.writing.transactions.kept import Data, KeptFile


def to_record(change: Change) -> tuple[dict[str, Any], list[Bytes]]:
    parts: list[Bytes] = []

    def put(data: Data | None) -> Any:
        if isinstance(data, KeptFile):
            return [data.path.name, data.size, data.modified_ns, data.digest, data.is_link]
        if data is None:
            return None
        parts.append(data)
        return len(parts) - 1

    header: dict[str, Any] = {"key": change.key, "found_ns": change.found_ns}
    if isinstance(change, Amendment):
        header |= {"kind": "amend", "how": change.how, "arguments": change.arguments}
        header |= {"old": put(change.old), "spelling": put(change.spelling)}
    elif isinstance(change, Replacement):
        header |= {"kind": "object", "base": change.base, "strict": change.is_strict}
        header |= {"new": put(change.data), "old": put(change.old)}
    else:
        chunks = [[c.index, *map(put, (c.mask, c.data, c.old, c.guard))] for c in change.chunks]
        header |= {"kind": "chunks", "base": change.base, "chunks": chunks}
    return header, parts


def from_record(header: dict[str, Any], parts: Sequence[Bytes], kept_folder: Path) -> Change:
    def get(place: Any) -> Any:
        if isinstance(place, list):
            return KeptFile(kept_folder / place[0], *place[1:])
        return None if place is None else parts[place]

    kind, key, found_ns = header["kind"], header["key"], header.get("found_ns", 0)
    if kind == "amend":
        old, spelling = (get(header.get(name)) for name in ("old", "spelling"))
        old, spelling = (None if data is None else bytes(data) for data in (old, spelling))
        return Amendment(key, header["how"], header["arguments"], old, found_ns, spelling)
    if kind == "object":
        new, old = get(header["new"]), get(header["old"])
        return Replacement(key, header["base"], new, header["strict"], old, found_ns)
    if kind == "chunks":
        chunks = [ChunkPatch(tuple(index), *map(get, rest)) for index, *rest in header["chunks"]]
        return ObjectPatch(key, header["base"], chunks, found_ns)
    if kind == "replace":  # this and `edit` are what versions 1 and 2 have
        return Replacement(key, header["base"], parts[0], header["strict"])
    chunks = list(map(ChunkPatch, map(tuple, header["chunks"]), parts[1::2], parts[2::2]))
    return ObjectPatch(key, header["base"], chunks, old_object=parts[0])
