"""References in a folder: `.zmetadata`, and Parquet files with a row for each chunk."""

import json
from collections.abc import Sequence
from typing import Any

from fsmount.store.catalog import Catalog
from fsmount.store.drivers.files.parser_process import OpenFile
from fsmount.store.drivers.files.references.rows import Entry, Rows
from fsmount.store.drivers.files.references.store import ReferenceStore
from fsmount.store.drivers.files.source_file import SourceFile
from fsmount.store.errors import ConflictError, CorruptDataError, EngineError, MetadataError
from fsmount.store.kv.targets import Span
from fsmount.store.kv.values import ANY_AGE
from fsmount.store.location import join

METADATA = ".zmetadata"
_ARRAYS_SAMPLED = 16


def is_at(catalog: Catalog, path: str) -> bool:
    """Of a folder that has passed for a Zarr v2 group, so that the answers are at hand."""
    if catalog.optional_document(path, ".zgroup"):
        return False
    document = catalog.optional_document(path, METADATA)
    return document is not None and "record_size" in document.content


class ParquetReferences(ReferenceStore):
    def __init__(self, file: SourceFile) -> None:
        """`file` is its `.zmetadata`."""
        self._documents, self._grids, self._per_file = file.parse(_metadata)
        super().__init__(file, file.url.rpartition("/")[0], self._documents)

    def some_targets(self) -> Sequence[str]:
        """Those of a few first files, as all of them may be gigabytes."""
        firsts = [_file_name(array, 0) for array in [*self._grids][:_ARRAYS_SAMPLED]]
        found = filter(None, self._files(firsts, ANY_AGE).values())
        return [target for rows in found for target in rows.targets]

    def entries(self, keys: Sequence[str], not_before: float) -> list[Entry]:
        places = {key: place for key in keys if (place := self._place(key))}
        files = self._files([name for name, _ in places.values()], not_before)

        def entry(key: str) -> Entry:
            if key not in places:
                return self._documents.get(key)
            name, row = places[key]
            if (rows := files[name]) is None:  # no file is written for chunks that are all absent
                return None
            if row >= len(rows):
                raise CorruptDataError(f"{self.describe(name)} has no row for {key}")
            return rows[row]

        return [*map(entry, keys)]

    def _place(self, key: str) -> tuple[str, int] | None:
        """The file and the row of a chunk. They count an array's chunks in C order."""
        array, _, name = key.rpartition("/")
        steps, counts, number = name.split("."), self._grids.get(array, ()), 0
        if len(steps) != len(counts) or not all(s.isascii() and s.isdigit() for s in steps):
            return None
        for index, count in zip(map(int, steps), counts, strict=True):
            if index >= count:
                return None
            number = number * count + index
        return _file_name(array, number // self._per_file), number % self._per_file

    def _files(self, names: Sequence[str], not_before: float) -> dict[str, Rows | None]:
        """They are held to one version, as the targets are."""
        found: dict[str, Rows | None] = {}
        paths = {f"./{name}": name for name in names}
        for path, pin in self.targets.pins(paths, not_before, may_be_absent=True).items():
            if isinstance(pin, EngineError):
                raise pin
            if pin.stat is None:
                self._require_folder(pin.true_at)
                found[paths[path]] = None
            else:
                file = SourceFile(self.file.catalog, pin.key, pin.stat, self.file.reach)
                found[paths[path]] = file.parse(_rows)
        return found

    def _require_folder(self, since: float) -> None:
        """A file's absence means that of its chunks only while the rest is still there."""
        (own,) = self.targets.pins([f"./{METADATA}"], since).values()
        if isinstance(own, EngineError):
            raise own
        if not self.file.stat.is_of(own.stat):
            self.file.note_replaced()
            raise ConflictError(f"{self.url} changed while being read")


def _file_name(array: str, number: int) -> str:
    return join(array, f"refs.{number}.parq")


def _metadata(file: OpenFile) -> tuple[dict[str, bytes], dict[str, list[int]], int]:
    """The documents, each array's chunks along each axis, and the rows of a file."""
    stated = json.loads(file.read())
    documents = {
        key: (value if isinstance(value, str) else json.dumps(value)).encode()
        for key, value in stated["metadata"].items()
    }
    grids = {}
    for key, text in documents.items():
        array, _, name = key.rpartition("/")
        if name == ".zarray":
            own = json.loads(text)
            if own.get("dimension_separator") == "/":  # its chunks would all seem to be absent
                documents[key] = json.dumps(own | {"dimension_separator": "."}).encode()
            sides = zip(own["shape"], own["chunks"], strict=True)
            grids[array] = [-(-size // max(chunk, 1)) for size, chunk in sides] or [1]
    if not (isinstance(per_file := stated["record_size"], int) and per_file > 0):
        raise MetadataError("its record_size is no positive number")
    return documents, grids, per_file


def _rows(file: OpenFile) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pq.ParquetFile(pa.BufferReader(file.read())).read(use_threads=False)
    if not {"path", "raw"} & {*table.column_names}:
        raise MetadataError("it holds no references")

    def column(name: str) -> list[Any]:
        return table[name].to_pylist() if name in table.column_names else [None] * len(table)

    rows = Rows()
    for path, offset, size, raw in zip(
        *map(column, ("path", "offset", "size", "raw")), strict=True
    ):
        if raw is not None:
            rows.append(raw.encode() if isinstance(raw, str) else raw)
        elif path:
            rows.append(Span(path, offset, size) if offset or size else Span(path))
        else:
            rows.append(None)
    return rows
