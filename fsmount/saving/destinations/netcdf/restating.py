"""Which attributes the author of a saved NetCDF file has changed, as opposed to their program."""

import contextlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats.netcdf.model import legal_names
from fsmount.saving.destinations.netcdf.fitting import are_same
from fsmount.store.arrays import cf

Attributes = Mapping[str, Any]

HISTORY = "history"
REFERENCES = ("coordinates", "grid_mapping", *cf.BOUNDS)
CODING = frozenset({*cf.PACKING, *cf.MISSING, "dtype"})
"""They say how the file spells its values, which are recoded instead."""
_STAMP = re.compile(r"_.*|CDI(_.*)?|CDO|NCO|(cdo|nco)_.*|fsmount_omitted|history_of_appended_files")


def is_by_cdo(saved: Attributes, before: Attributes) -> bool:
    """Its stamp alone may be left from long ago."""
    is_named = ": cdo " in new_history(saved, before)
    return "CDI" in saved and (is_named or saved["CDI"] != before.get("CDI"))


def new_history(saved: Attributes, before: Attributes) -> str:
    """CDO and NCO put a line in front. Empty if anything else has happened to it."""
    new, old = (str(each.get(HISTORY, "")) for each in (saved, before))
    return new.removesuffix(old).rstrip("\n") if new.endswith(old) else ""


@dataclass(frozen=True)
class Author:
    is_cdo: bool
    """It leaves out attributes that it has no use for."""
    is_ncatted: bool
    """It leaves out only what it was told to."""
    is_ncrename: bool

    @classmethod
    def of(cls, saved: Attributes, before: Attributes) -> "Author":
        line = new_history(saved, before)
        return cls(is_by_cdo(saved, before), "ncatted " in line, "ncrename " in line)

    def changes(
        self, saved: Attributes, before: Attributes, now: Attributes, ignored: Collection[str]
    ) -> dict[str, Any]:
        """The new values, and None for what was deleted. `now` is what we would serve."""
        saved, before = (
            {k: v for k, v in each.items() if k not in ignored and not _STAMP.fullmatch(k)}
            for each in (saved, before)
        )
        found = {name: v for name, v in saved.items() if not are_same(v, before.get(name))}
        # Values that were computed afresh have no attributes at all, and so say nothing of them.
        if not self.is_cdo and (saved or self.is_ncatted):
            found |= dict.fromkeys(before.keys() - saved.keys())
        found = {name: v for name, v in found.items() if not are_same(v, now.get(name))}
        for name in found:
            if not are_same(before.get(name), now.get(name)):
                raise RefusedSaveError(f"someone else has also changed the attribute {name}")
        return found


def new_references(saved: Attributes, now: Attributes, able: Collection[str]) -> dict[str, Any]:
    """Each program lists coordinates in its own way. Only naming one of `able` is news."""
    found = {}
    for reference in REFERENCES:
        known = cf.named_in(now, reference)
        if new := [n for n in cf.named_in(saved, reference) if n in able and n not in known]:
            is_list = reference == "coordinates"
            found[reference] = " ".join([*known, *new]) if is_list else saved[reference]
    return found


def as_stored_attributes(changes: Attributes, stored: Attributes) -> dict[tuple[str, ...], Any]:
    """The file has legal names for all, and JSON for what is neither text nor numbers."""
    names = {legal: name for name, legal in legal_names(stored).items()}

    def meant(name: str, value: Any) -> Any:
        if isinstance(value, str) and isinstance(stored.get(name), dict | list):
            with contextlib.suppress(ValueError):
                return json.loads(value)
        return value

    return {(own := names.get(name, name),): meant(own, value) for name, value in changes.items()}


def as_plain(packed: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """As a reader of the file gets them."""

    def plain(values: np.ndarray) -> Any:
        if values.dtype.kind == "S":
            return values.tobytes().decode().replace("\0", "")
        return values.item() if values.size == 1 else values.tolist()

    return {name: plain(values) for name, values in packed.items()}
