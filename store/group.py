"""Folders of datasets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Group:
    """A folder that a format has marked as holding datasets."""

    format: str
    attributes: Mapping[str, Any]
    modified_ns: int
    children: tuple[str, ...] = ()
    """Names that the metadata gives, where a listing would not show them."""
    own_files: frozenset[str] = field(default_factory=frozenset)
    """The format's metadata files, which are not data."""
    notes: tuple[str, ...] = ()
    unlisted: frozenset[str] = field(default_factory=frozenset)
    """Files that its children stand for. They still open by name."""

    @property
    def is_zarr(self) -> bool:
        return self.format.startswith("zarr")
