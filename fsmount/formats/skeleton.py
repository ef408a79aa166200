"""A saved file without its values, which come from arrays whenever it is read."""

import functools
import itertools
import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from fsmount.formats.layout import Content, Layout, Literal, Pixels
from fsmount.store.arrays import Array
from fsmount.store.arrays.casts import exact_cast, holds
from fsmount.store.arrays.views import index
from fsmount.store.arrays.views.values import ValueView
from fsmount.store.errors import MetadataError
from fsmount.store.kv.values import Bytes

MOST_BYTES = 48 << 20
"""Of a file, beside its values."""


@dataclass(frozen=True)
class Form:
    """How a file holds an array's values."""

    order: tuple[int, ...]
    """The array's axes, slowest first."""
    flipped: tuple[int, ...] = ()
    dtype: str | None = None
    """If it is not the array's."""
    is_shifted: bool = False
    """ImageJ stores int16 as uint16, 32768 higher."""
    is_big_endian: bool = False

    def holds_all_of(self, array: Array) -> bool:
        return self.dtype is None or holds(np.dtype(self.dtype), array.dtype)

    def of(self, array: Array) -> Array:
        """`array` in the order and the type of the file's values."""
        array = index.transpose(functools.reduce(index.flip, self.flipped, array), self.order)
        if self.dtype:
            types = np.dtype(self.dtype), array.dtype
            there, back = (functools.partial(exact_cast, dtype=to) for to in types)
            described = replace(array.description, dtype=types[0])
            array = ValueView(array, described, ("saved as", self.dtype), there, back)
        if not self.is_shifted:
            return array
        described, sign = replace(array.description, dtype=np.dtype("<u2")), np.uint16(0x8000)
        both_ways = lambda v: v.astype(np.uint16) ^ sign, lambda v: (v ^ sign).astype(np.int16)
        return ValueView(array, described, "shifted by 32768", *both_ways)


@dataclass(frozen=True)
class Part:
    form: Form
    runs: Sequence[range]
    """Where in the file its values lie, in their order."""


@dataclass(frozen=True)
class _Run:
    pixels: Pixels
    start: int
    size: int

    def read(self, start: int, stop: int, *, wait: bool) -> Bytes | None:
        return self.pixels.read(self.start + start, self.start + stop, wait=wait)


@dataclass(frozen=True)
class Skeleton:
    rest: bytes
    """All that lies before, between and after the runs."""
    parts: Sequence[Part]

    @classmethod
    def cut_from(cls, file: Content, parts: Sequence[Part], most: int) -> "Skeleton | None":
        """None if runs overlap, or leave more than `most` bytes."""
        runs = sorted((run for part in parts for run in part.runs), key=lambda run: run.start)
        edges = [0, *(edge for run in runs for edge in (run.start, run.stop)), file.size]
        if edges != sorted(edges) or file.size - sum(map(len, runs)) > most:
            return None
        gaps = zip(edges[::2], edges[1::2], strict=True)
        return cls(b"".join(file.read(*gap, wait=True) or b"" for gap in gaps), parts)

    @property
    def size(self) -> int:
        return len(self.rest) + sum(len(run) for part in self.parts for run in part.runs)

    def index_of(self, offset: int) -> int:
        """Where a byte of the file is in `rest`."""
        runs = (run for part in self.parts for run in part.runs)
        return offset - sum(len(run) for run in runs if run.stop <= offset)

    def layout(self, arrays: Sequence[Array]) -> Layout:
        """Only a file whose values are a single run can be written in place."""
        placed: list[tuple[int, Content]] = []
        for part, array in zip(self.parts, arrays, strict=True):
            pixels = Pixels(part.form.of(array), big_endian=part.form.is_big_endian)
            starts = [0, *itertools.accumulate(map(len, part.runs))]
            if starts.pop() != pixels.size:
                raise MetadataError("a kept header does not suit its array")
            is_all = len(self.parts) == len(part.runs) == 1
            for run, start in zip(part.runs, starts, strict=True):
                placed.append((run.start, pixels if is_all else _Run(pixels, start, len(run))))
        segments: list[Content] = []
        used = end = 0
        for offset, values in sorted(placed, key=lambda each: each[0]):
            segments += [Literal(self.rest[used : used + offset - end]), values]
            used, end = used + offset - end, offset + values.size
        return Layout(*segments, Literal(self.rest[used:]), also_reads=arrays[1:])

    def encode(self, notes: Any) -> bytes:
        parts = [
            {**asdict(part.form), "runs": [[run.start, run.stop] for run in part.runs]}
            for part in self.parts
        ]
        return zlib.compress(
            json.dumps({"parts": parts, "notes": notes}).encode() + b"\n" + self.rest
        )

    @classmethod
    def decode(cls, data: bytes) -> tuple["Skeleton", Any]:
        """With its notes."""
        try:
            inflater = zlib.decompressobj()
            line, _, rest = inflater.decompress(data, 2 * MOST_BYTES).partition(b"\n")
            if not inflater.eof:
                raise ValueError("it is cut short, or too long")
            document, parts = json.loads(line), []
            for part in document["parts"]:
                runs = [range(*run) for run in part.pop("runs")]
                axes: Any = {name: tuple(part[name]) for name in ("order", "flipped")}
                parts.append(Part(Form(**part | axes), runs))
            return cls(rest, parts), document["notes"]
        except (zlib.error, ValueError, LookupError, TypeError, AttributeError) as error:
            raise MetadataError(f"a kept header is damaged: {error}") from None
