"""The overlay, selection and Info text that ImageJ has saved in a view's TIFF.

A mark on the array says that it has any, so that no other array pays a request for them.
"""

import base64
import json
from dataclasses import dataclass, field

from fsmount.paths.base import Source
from fsmount.store.arrays import Array
from fsmount.store.arrays.description import MARK_PREFIX
from fsmount.store.arrays.placement import Placement, placement_of
from fsmount.store.catalog import Catalog
from fsmount.store.conventions.stated import Annotations
from fsmount.store.errors import MetadataError
from fsmount.store.location import derive_key
from fsmount.store.writing.kept import may_be_kept, read_kept

MARK = f"{MARK_PREFIX}overlays"


@dataclass(frozen=True)
class Overlay:
    annotations: Annotations = field(default_factory=dict)
    version: str | None = None
    """Of the object that holds it."""
    modified_ns: int = 0

    @property
    def digest(self) -> str:
        return derive_key(sorted(self.annotations.items()))

    def encode(self) -> bytes:
        kinds = self.annotations.items()
        spelled = {code: [base64.b64encode(b).decode() for b in blocks] for code, blocks in kinds}
        return json.dumps(spelled, sort_keys=True).encode()


def may_have_overlay(array: Array) -> bool:
    return MARK in array.description.marks


def overlay_of(source: Source, array: Array) -> Overlay:
    placement = placement_of(array) if may_have_overlay(array) else None
    return stored_overlay(source.catalog, placement) if placement else Overlay()


def kept_name(placement: Placement) -> str:
    return f"overlay-{placement.key}"


def stored_overlay(catalog: Catalog, placement: Placement) -> Overlay:
    path, name = placement.array_path, kept_name(placement)
    stored = catalog.open_stored(path)
    if not (stored and may_be_kept(catalog, path, name)):
        return Overlay()
    if (kept := read_kept(catalog, path, stored.description.marks, name)) is None:
        return Overlay()
    try:
        kinds = json.loads(kept.data).items()
        annotations = {code: tuple(map(base64.b64decode, blocks)) for code, blocks in kinds}
        if any(len(code.encode()) != 4 for code in annotations):
            raise ValueError("a kind has a code of four letters")
    except (ValueError, TypeError, AttributeError) as error:
        raise MetadataError(f"{catalog.store.describe(path)}: {name} is damaged: {error}") from None
    return Overlay(annotations, kept.version, kept.modified_ns)
