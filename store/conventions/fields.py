"""Checked fields of JSON metadata. Each raises `MetadataError`, naming the field."""

import contextlib
import math
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fsmount.store.arrays.casts import NUMBER_TYPES
from fsmount.store.errors import MetadataError

_LARGEST_INTEGER = 1 << 62


@contextlib.contextmanager
def reading(where: str) -> Iterator[None]:
    """Report metadata of the wrong form as a fault of the document at `where`."""
    try:
        yield
    except KeyError as error:
        raise MetadataError(f"{where}: {error} is missing") from None
    except (MetadataError, TypeError, ValueError, AttributeError, LookupError) as error:
        raise MetadataError(f"{where}: {str(error)[:300]}") from None


def one_of(value: Any, name: str, allowed: Sequence[str]) -> str:
    """Case does not count."""
    if not isinstance(value, str) or value.lower() not in allowed:
        raise MetadataError(f"{name} {value!r} is unsupported; fsmount reads {', '.join(allowed)}")
    return value.lower()


def number_type(value: Any, name: str) -> np.dtype:
    return np.dtype(one_of(value, name, NUMBER_TYPES))


def numbers(value: Any, name: str, count: int | None = None) -> list[Any]:
    def is_number(item: Any) -> bool:
        return type(item) in (int, float) and abs(item) < 1e300

    if not isinstance(value, list) or not all(map(is_number, value)):
        raise MetadataError(f"{name} must be a list of numbers")
    if count is not None and len(value) != count:
        raise MetadataError(f"{name} has {len(value)} entries, not {count}")
    return value


def positive_numbers(value: Any, name: str, count: int) -> list[float]:
    if min(numbers(value, name, count), default=1) <= 0:
        raise MetadataError(f"{name} must be above 0")
    return list(map(float, value))


def integers(value: Any, name: str, count: int | None = None) -> list[int]:
    """Some writers spell them as 64.0."""
    items = numbers(value, name, count)
    if any(item != math.floor(item) or abs(item) > _LARGEST_INTEGER for item in items):
        raise MetadataError(f"{name} must be whole numbers below 2**62")
    return list(map(int, items))


def path_below(value: Any, name: str) -> str:
    """A relative path, without the likes of `./` and a final `/`."""
    if type(value) not in (str, int):
        raise MetadataError(f"{name} must be a path")
    path = posixpath.normpath(str(value))
    if path.partition("/")[0] in ("", ".", "..") or "\0" in path:
        raise MetadataError(f"{name} {value!r} does not lie below its folder")
    return path


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not value or not all(isinstance(v, dict) for v in value):
        raise MetadataError(f"{name} must be a list of objects")
    return value


def text(value: Any) -> str | None:
    """None for an empty text, and for anything else."""
    return value if isinstance(value, str) and value else None
