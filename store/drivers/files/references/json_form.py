"""References in one JSON file, of version 0 or 1."""

import base64
import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fsmount.store.drivers.files.inside import url_inside
from fsmount.store.drivers.files.parser_process import OpenFile
from fsmount.store.drivers.files.references import templates
from fsmount.store.drivers.files.references.rows import DOCUMENTS, Entry, Rows
from fsmount.store.drivers.files.references.store import ReferenceStore
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.errors import MetadataError
from fsmount.store.kv.targets import Span

MOST_BYTES, MOST_GENERATED = 256 << 20, 250_000
_USE_PARQUET = "write them as Parquet, with kerchunk.df.refs_to_dataframe"


class JsonReferences(ReferenceStore):
    def __init__(self, file: SourceFile) -> None:
        if file.stat.size > MOST_BYTES:
            raise file.refusal(f"references are read up to {MOST_BYTES >> 20} MiB; {_USE_PARQUET}")
        self._index = file.parse(_Index)
        super().__init__(file, url_inside(file), self._index.documents)

    def some_targets(self) -> Sequence[str]:
        return self._index.rows.targets

    def entries(self, keys: Sequence[str], not_before: float) -> list[Entry]:
        return self._index.find(keys)


class _Index:
    """A parser makes it. Keys are kept as digests, so that a reference takes 48 bytes."""

    def __init__(self, file: OpenFile) -> None:
        self.rows, self.documents, digests = Rows(), set[str](), bytearray()
        for key, entry in _entries(json.loads(file.read())):
            key = (
                f"{key}0" if key.endswith("/") else key
            )  # VirtualiZarr's name for a scalar's chunk
            self.rows.append(entry)
            digests += _digest(key)
            if key.rpartition("/")[2] in DOCUMENTS:
                self.documents.add(key)
        unsorted = np.frombuffer(digests, "V16").view("S16")
        self._order = np.argsort(unsorted, kind="stable")
        self._digests = unsorted[self._order]

    def find(self, keys: Sequence[str]) -> list[Entry]:
        """A key that is given twice means its last entry."""
        wanted = np.array([*map(_digest, keys)], "S16")
        places = np.searchsorted(self._digests, wanted, side="right") - 1
        pairs = zip(self._order[places].tolist(), self._digests[places] == wanted, strict=True)
        return [self.rows[row] if is_there else None for row, is_there in pairs]


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=16).digest()


def _entries(stated: Any) -> Iterator[tuple[str, Entry]]:
    is_versioned = isinstance(stated, dict) and "version" in stated
    refs = stated.get("refs", {}) if is_versioned else stated
    if not (isinstance(refs, dict) and any(key.rpartition("/")[2] in DOCUMENTS for key in refs)):
        raise MetadataError("it is JSON, but no kerchunk reference file: it describes no Zarr")
    if is_versioned and stated["version"] != 1:
        raise MetadataError(f"references of version {stated['version']!r} are not known")
    names = stated.get("templates") or {} if is_versioned else {}
    urls: dict[str, str] = {}
    for key, value in refs.items():
        entry = _entry(key, value)
        if names and isinstance(entry, Span) and "{{" in (url := entry.target):
            urls[url] = urls.get(url) or templates.render(url, names)
            entry = entry._replace(target=urls[url])
        yield key, entry
    yield from _generated(stated.get("gen") or [] if is_versioned else [], names)


def _entry(key: str, value: Any) -> Entry:
    match value:
        case str() if value.startswith("base64:"):
            return base64.b64decode(value.removeprefix("base64:"))
        case str():
            return value.encode()
        case dict():
            return json.dumps(value).encode()
        case ["", _, _]:  # as VirtualiZarr has written a chunk that is absent
            return None
        case [str() as target]:
            return Span(target)
        case [str() as target, int() as offset, int() as length]:
            return Span(target, offset, length)
    raise MetadataError(f"the reference {key!r} is neither data, [URL] nor [URL, offset, length]")


def _generated(rules: Sequence[Any], names: Mapping[str, Any]) -> Iterator[tuple[str, Entry]]:
    grids = [{name: _steps(each) for name, each in rule["dimensions"].items()} for rule in rules]
    if sum(math.prod(map(len, grid.values())) for grid in grids) > MOST_GENERATED:
        raise MetadataError(f"gen makes more than {MOST_GENERATED:,} references; {_USE_PARQUET}")
    for rule, grid in zip(rules, grids, strict=True):
        if ("offset" in rule) != ("length" in rule):
            raise MetadataError("a rule of gen needs both an offset and a length, or neither")
        wanted = [str(rule[part]) for part in ("key", "url", "offset", "length") if part in rule]
        known = dict(names)
        for point in itertools.product(*grid.values()) if all(grid.values()) else ():
            known.update(zip(grid, point, strict=True))
            key, url, *numbers = (templates.render(template, known) for template in wanted)
            yield key, Span(url, *map(int, numbers))


def _steps(stated: Any) -> Sequence[Any]:
    if isinstance(stated, list):
        return stated
    return range(stated.get("start", 0), stated["stop"], stated.get("step", 1))
