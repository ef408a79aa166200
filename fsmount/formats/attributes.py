"""An array's attributes, as far as they belong in a file's header."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

MOST_TEXT = 256 << 10


def for_header(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those that fit `MOST_TEXT` together. info.json has them all."""
    kept, room = {}, MOST_TEXT
    for name, value in attributes.items():
        if name != "_ARRAY_DIMENSIONS" and (size := len(name) + len(as_json(value))) <= room:
            kept[name] = value
            room -= size
    return kept


def as_json(value: Any) -> str:
    """One line of printable ASCII."""
    return json.dumps(value, default=_plain).replace("\x7f", "\\u007f")


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)
