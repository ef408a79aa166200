"""The types of Zarr arrays, and single values of them as JSON has them."""

import re
from typing import Any

import numpy as np
from zarr.dtype import Structured, data_type_registry, parse_dtype

_NARROW = re.compile(r"bfloat16|u?int[24]|float[468]_e\dm\d\w*")


def named(stated: Any) -> tuple[str, dict[str, Any]]:
    """A v3 extension's name and configuration. One with no configuration may be a bare name."""
    stated = {"name": stated} if isinstance(stated, str) else stated
    return stated["name"], stated.get("configuration") or {}


def v2_type(stated: Any, codecs: list[str]) -> Any:
    codec = next((name for name in codecs if name.startswith("vlen-")), None)
    return data_type_registry.match_json({"name": stated, "object_codec_id": codec}, zarr_format=2)


def v3_type(stated: Any) -> Any:
    """Older releases of zarr-python know records only as `structured`, not as `struct`."""
    name, config = named(stated)
    if name not in ("struct", "structured"):
        return data_type_registry.match_json(stated if config else name, zarr_format=3)
    fields = ((f["name"], f["data_type"]) if isinstance(f, dict) else f for f in config["fields"])
    return Structured(fields=tuple((name, v3_type(field)) for name, field in fields))


def scalar(stated: Any, data_type: Any, version: int) -> Any:
    if isinstance(stated, dict):
        return data_type.cast_scalar([scalar(stated[n], t, version) for n, t in data_type.fields])
    return data_type.cast_scalar(data_type.from_json_scalar(stated, zarr_format=version))


def scalar_of(stated: Any, dtype: np.dtype) -> Any:
    return scalar(stated, parse_dtype(dtype, zarr_format=3), 3)


class NarrowType:
    """A type of machine learning. No file format has it, so it is served as one that holds it."""

    def __init__(self, name: str) -> None:
        import ml_dtypes

        self.name, self._own = name, np.dtype(getattr(ml_dtypes, name))
        self.bits = np.dtype(f"u{self._own.itemsize}")
        """What the codecs take it for."""
        self.wide = np.dtype("f4" if "float" in name else f"{name[0]}1")

    @classmethod
    def of(cls, stated: Any) -> "NarrowType | None":
        name = stated.get("name") if isinstance(stated, dict) else stated
        return cls(name) if isinstance(name, str) and _NARROW.fullmatch(name) else None

    def bits_of(self, stated: Any) -> np.ndarray:
        if isinstance(stated, str) and stated.startswith("0x"):
            return np.array(int(stated, 16), self.bits)
        return self.narrow(np.array(float(stated or 0), self.wide))

    def widen(self, bits: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.asarray(bits, self.bits).view(self._own).astype(self.wide)

    def narrow(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return values.astype(self._own).view(self.bits)
