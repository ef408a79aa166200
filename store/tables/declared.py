"""What a column's images and ndarrays are, and our JSON in a part's footer that says so."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

SCHEMA_KEY = b"fsmount.schema"
VERSION = 1
SUFFIX_OF_CODEC = {"png": "png", "jpeg": "jpg", "npy": "npy", "npz": "npz"}
_CODEC_OF_SUFFIX = {"jpeg": "jpeg"} | {suffix: codec for codec, suffix in SUFFIX_OF_CODEC.items()}


@dataclass(frozen=True)
class Declared:
    dtype: str
    """A class name, such as `uint8` or `Decimal`."""
    shape: tuple[int | None, ...]
    codec: str | None
    suffix: str | None
    """Of the files that the cells are, without the dot."""
    nullable: bool

    def fits(self, shape: tuple[int, ...]) -> bool:
        sizes = zip(shape, self.shape, strict=False)
        return len(shape) == len(self.shape) and all(want in (None, size) for size, want in sizes)

    @property
    def numpy_dtype(self) -> np.dtype | None:
        """None unless it is a number or a boolean."""
        is_plain = re.fullmatch(r"u?int(8|16|32|64)|float(16|32|64)|bool_?", self.dtype)
        return np.dtype(self.dtype.rstrip("_")) if is_plain else None


def dump_schema(columns: Mapping[str, Declared]) -> bytes:
    described = {
        name: {
            "dtype": column.dtype,
            "shape": column.shape,
            "codec": _CODEC_OF_SUFFIX.get(column.suffix or ""),
            "nullable": column.nullable,
        }
        for name, column in columns.items()
    }
    return json.dumps({"version": VERSION, "columns": described}).encode()


def read_schema(text: bytes) -> dict[str, Declared]:
    """Raises `ValueError` unless it is one that this release knows."""
    try:
        document = json.loads(text)
        if document["version"] != VERSION:
            raise ValueError(f"it has version {document['version']!r:.20}, not {VERSION}")
        return {name: _declare(**column) for name, column in document["columns"].items()}
    except (LookupError, AttributeError, TypeError, RecursionError):
        raise ValueError("it does not describe columns") from None


def _declare(dtype: Any, shape: Any, codec: Any, nullable: Any, **_: Any) -> Declared:
    has_sizes = all(size is None or (type(size) is int and size >= 0) for size in shape)
    if not (has_sizes and isinstance(dtype, str) and isinstance(nullable, bool)):
        raise TypeError
    return Declared(dtype, tuple(shape), codec, codec and SUFFIX_OF_CODEC[codec], nullable)
