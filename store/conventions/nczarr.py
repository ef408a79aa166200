"""NCZarr: what the netCDF library means by the Zarr v2 that it writes.

Release 4.8.0 keeps its own metadata in files beside Zarr's. Up to 4.9.2 that is in `.zarray` and
`.zgroup`, at first in upper case, and since then in `.zattrs`. With `mode=zarr` it writes none,
but has the same habits.
"""

import base64
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fsmount.store.conventions.netcdf import DEFAULT_FILLS

ARRAY, GROUP, TYPES, ROOT = "_nczarr_array", "_nczarr_group", "_nczarr_attr", "_nczarr_superblock"
SIDE_FILES = {ARRAY: ".nczvar", GROUP: ".nczgroup", TYPES: ".nczattr"}
OWN_FILES = frozenset({*SIDE_FILES.values(), ".nczarr"})
OLD_CHARACTERS = ("<U1", ">U1")
"""Up to 4.9.0 these mean one byte, where NumPy means four."""

_PROVENANCE = "_NCProperties"
_NAMES = "_ARRAY_DIMENSIONS"
_NUMBERED_TYPES = dict(
    enumerate(("i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"), 1)
)
_DEFAULT_DOUBLE = DEFAULT_FILLS["f8"]


def find(key: str, *documents: Mapping[str, Any]) -> dict[str, Any] | None:
    found = (document.get(name) for document in documents for name in (key, key.upper()))
    return next((each for each in found if isinstance(each, dict)), None)


def has_old_characters(root_attributes: Mapping[str, Any]) -> bool:
    return bool(re.search(r"netcdf=4\.(8\.|9\.0).*nczarr=", str(root_attributes.get(_PROVENANCE))))


def meant_attributes(stated: Mapping[str, Any]) -> dict[str, Any]:
    """In their types, and without the library's own."""
    types = (find(TYPES, stated) or {}).get("types")
    types = types if isinstance(types, dict) else {}
    return {
        name: _typed(value, str(types.get(name)))
        for name, value in stated.items()
        if name != _PROVENANCE and not name.lower().startswith("_nczarr_")
    }


def as_plain_zarr(
    content: Mapping[str, Any], stated: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `.zarray` and `.zattrs` with which xarray would have said the same."""
    own, content, attributes = find(ARRAY, stated, content), dict(content), meant_attributes(stated)
    references = own and own.get("dimension_references", own.get("dimrefs"))
    if isinstance(references, list):
        attributes[_NAMES] = [str(path).rpartition("/")[2] for path in references]
    if content["shape"] == [1] and attributes.get(_NAMES) in ([], ["_scalar_"]):
        content["shape"], content["chunks"], attributes[_NAMES] = [], [], []
    if own is not None and content["dtype"] in OLD_CHARACTERS:
        content["dtype"] = "|S1"
    fill = content.get("fill_value")
    if isinstance(fill, str) and re.fullmatch(r"[<>|]S\d+", str(content["dtype"])):
        is_plain = own is not None or fill == stated.get("_FillValue") or not _is_base64(fill)
        content["fill_value"] = base64.b64encode(fill.encode()).decode() if is_plain else fill
    return content, attributes


def implied_missing_value(fill: Any, dtype: np.dtype) -> Any:
    """Without `_FillValue`, what was never written is missing, unless it is a single byte."""
    if dtype.itemsize == 1:
        return None
    # Chunks are filled with the exact default, of which the metadata has six digits.
    return _DEFAULT_DOUBLE if fill == float(f"{_DEFAULT_DOUBLE:g}") else fill


def _typed(value: Any, kind: str) -> Any:
    """JSON has no NaN and no float32, and text that parses as JSON is stored parsed."""
    items = value if isinstance(value, list) else [value]
    if kind.isdecimal():  # 4.8.0
        kind = f">{_NUMBERED_TYPES.get(int(kind))}"
    if kind in (*OLD_CHARACTERS, ">S1"):
        is_meant_as_json = any(isinstance(item, dict) for item in items)
        if not (isinstance(value, str) or is_meant_as_json):
            return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    elif re.fullmatch(r"[<>|]f[48]", kind):
        with contextlib.suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
            numbers = np.array([*map(float, items)], kind).tolist()
            return numbers[0] if len(numbers) == 1 else numbers
    elif re.fullmatch(r"[<>|][iu]\d", kind) and len(items) == 1:
        return items[0]
    return value


def _is_base64(text: str) -> bool:
    try:
        base64.b64decode(text, validate=True)
    except ValueError:
        return False
    return True
