"""The arrays and groups of a Zarr store that is nowhere stored."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from fsmount.formats.attributes import as_json
from fsmount.formats.layout import Content, Generated, Literal
from fsmount.formats.zarr.chunks import Chunks
from fsmount.store.arrays import Array
from fsmount.store.drivers.zarr.documents import Documents
from fsmount.store.location import derive_key
from fsmount.store.runtime.jobs import current_job

VERSION = 2
"""Every reader of Zarr opens it. Version 3 needs zarr-python 3, and a recent GDAL or Fiji."""


@dataclass(frozen=True)
class ZarrNode:
    arrays: Sequence[Array]
    """All that it describes. There is at least one."""
    documents: Callable[[], Documents]
    chunks: Chunks | None = None
    """If it is an array."""
    members: Mapping[str, "ZarrNode"] = field(default_factory=dict)
    stated: object = None
    """Whatever decides its documents, apart from the arrays."""
    sketch: Callable[[], Documents] | None = None
    """For a map, whose `documents` read coordinates: stand-ins that are at least as long."""

    @functools.cached_property
    def key(self) -> str:
        described = [array.description for array in self.arrays]
        places = [(d.georeference, [a.lattice for a in (*d.axes, *d.dropped)]) for d in described]
        ranges = [each.valid_range for each in described]
        keys = [array.key for array in self.arrays]
        return derive_key(keys, described, places, ranges, list(self.members), self.stated)

    def files(self) -> dict[str, Content]:
        """Its documents. Their sizes take no fetch: a map's are filled up with spaces."""
        if self.sketch is None:
            return {name: Literal(text) for name, text in self._texts(self.documents).items()}
        return {
            name: Generated(len(text), functools.partial(self._render, name, len(text)))
            for name, text in self._texts(self.sketch).items()
        }

    def _render(self, name: str, size: int, start: int, stop: int) -> bytes:
        text = self._texts(self.documents)[name]
        assert len(text) <= size
        return text.ljust(size)[start:stop]

    def _texts(self, make: Callable[[], Documents]) -> dict[str, bytes]:
        """Nodes are made anew at each lookup, and zarr-python takes milliseconds for an array."""
        engine, key = self.arrays[0].engine, ("zarr documents", self.key, make is self.sketch)
        not_before = max(array.not_before() for array in self.arrays)
        texts: dict[str, bytes] | None = engine.metadata.get_nowait(key, not_before=not_before)
        if texts is not None:
            return texts
        current_job().before_waiting()
        return engine.metadata.get(
            key,
            lambda: {name: _encode(document) for name, document in make().items()},
            not_before=not_before,
            size=lambda made: sum(map(len, made.values())),
        )


def _encode(document: object) -> bytes:
    return json.dumps(json.loads(as_json(document)), indent=2).encode() + b"\n"
