"""Metadata that breaks the specification but can mean only one thing, spelt as it should be."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_NO_CODEC = ("raw", "null", "none")
_GDAL_SHUFFLES = {"NONE": 0, "BYTE": 1, "BIT": 2}
# Their streams describe themselves, so settings that only other writers know can be dropped.
_KNOWN_SETTINGS = dict.fromkeys(("gzip", "zlib", "bz2"), ("level",)) | {
    "blosc": ("cname", "clevel", "shuffle", "blocksize"),
    "zstd": ("level", "checksum"),
    "lz4": ("acceleration",),
    "lzma": ("format", "check", "preset", "filters"),
}
_TEXT_SETTINGS = ("dtype", "astype", "encode_dtype", "decode_dtype")


def respell_v2(stated: Mapping[str, Any]) -> dict[str, Any]:
    content = dict(stated)
    for name in ("shape", "chunks"):
        content[name] = [_whole(_unquoted(size)) for size in stated[name]]
    content["order"] = str(stated.get("order") or "C").upper()
    content["dtype"] = dtype = _type(stated["dtype"])
    content["fill_value"] = _fill(stated.get("fill_value"), dtype)
    filters = stated.get("filters") or ()
    codecs = map(_codec, [filters] if isinstance(filters, dict) else filters)
    content["filters"] = [codec for codec in codecs if codec]
    content["compressor"] = _codec(stated.get("compressor"))
    return content


def respell_v3_codecs(codecs: list[Any], rank: int) -> list[Any]:
    """Drafts of the specification called `bytes` `endian`, and had orders C and F."""
    respelt = []
    for codec in codecs:
        name = codec.get("name") if isinstance(codec, dict) else None
        if name == "endian":
            respelt.append(codec | {"name": "bytes"})
        elif name == "transpose" and (order := codec["configuration"]["order"]) in ("C", "F"):
            axes = [*range(rank)][:: 1 if order == "C" else -1]
            respelt.append(codec | {"configuration": {"order": axes}})
        else:
            respelt.append(codec)
    return respelt


def _type(stated: Any) -> Any:
    if isinstance(stated, str) and re.fullmatch(r"[<>]?([iub]1|[SV]\d+)", stated):
        return "|" + stated.lstrip("<>")  # netCDF and others give single bytes an order
    return stated


def _fill(stated: Any, dtype: Any) -> Any:
    kind = dtype[1:2] if isinstance(dtype, str) else "V"
    if isinstance(stated, list) and len(stated) <= 1:
        stated = stated[0] if stated else None
    if stated is None or kind not in "biufc":
        return None if stated == 0 and kind in "SUV" else stated
    if isinstance(stated, list):
        return stated
    if isinstance(number := _unquoted(stated), str):
        return {"": None, "null": None, "true": True, "false": False}.get(number.lower(), number)
    if kind == "b":
        return bool(number)
    if kind in "iu":
        return _integer_fill(number, np.dtype(dtype))
    if not math.isfinite(number):
        number = "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
    return [number, 0] if kind == "c" else number


def _integer_fill(number: Any, dtype: np.dtype) -> Any:
    if not math.isfinite(number):  # no element can have it, so it is as good as none
        return None
    bits = 8 * dtype.itemsize
    is_signed_by_java = dtype.kind == "u" and -(1 << bits - 1) <= number < 0
    return _whole(number) + (is_signed_by_java << bits)


def _codec(stated: Any) -> dict[str, Any] | None:
    if not stated:
        return None
    settings = {"id": stated} if isinstance(stated, str) else dict(stated)
    if settings.get("id", settings.get("type")) in _NO_CODEC:
        return None
    name = settings.pop("id")
    known = _KNOWN_SETTINGS.get(name, settings)
    settings = {
        key: value if key in _TEXT_SETTINGS else _unquoted(value)
        for key, value in settings.items()
        if key in known
    }
    if name == "blosc" and settings.get("shuffle") in _GDAL_SHUFFLES:
        settings["shuffle"] = _GDAL_SHUFFLES[settings["shuffle"]]
    return {"id": name, **settings}


def _unquoted(value: Any) -> Any:
    if isinstance(value, str):
        for number in (int, float):
            with contextlib.suppress(ValueError):
                return number(value)
    return value


def _whole(number: Any) -> Any:
    return int(number) if isinstance(number, float) and number.is_integer() else number
