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
    is_in_a_file: bool = False

    @property
    def is_zarr(self) -> bool:
        return self.format.startswith("zarr")

    @property
    def has_zarr_conventions(self) -> bool:
        """Such as OME's and xarray's, in which files state their own metadata too."""
        return self.is_zarr or self.is_in_a_file
