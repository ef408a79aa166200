"""`stack/`: a folder's numbered planes, or its NetCDF files, as one dataset."""

from dataclasses import dataclass

from fsmount.errors import NoSuchPathError
from fsmount.paths import files
from fsmount.paths.base import DatasetPath, Source, TopOf, UnreadablePath
from fsmount.store.catalog import Catalog
from fsmount.store.drivers.files.stacks.series import STACK, Series, series_in
from fsmount.store.errors import MetadataError
from fsmount.store.kv.values import Listing

_NAME_BYTES = 150


@dataclass
class _Known:
    """Of one series, whose identity changes with any of its files."""

    was_listed: bool = False
    refusal: str | None = None


def list_stack(source: Source, key: str) -> bool:
    """Whether to, going by names alone unless the files are already known not to fit."""
    series = _series_at(source.catalog, key)
    if not isinstance(series, Series) or not series.is_numbered:
        return False
    known = _known_of(source.catalog, key, series)
    known.was_listed |= not known.refusal
    return not known.refusal


def was_listed(source: Source, key: str) -> bool:
    series = _series_at(source.catalog, key)
    return isinstance(series, Series) and _known_of(source.catalog, key, series).was_listed


def stack_in(source: Source, key: str, top_of: TopOf) -> DatasetPath | None:
    """Raises `NoSuchPathError` if the files nearly make one.

    One that a listing has promised stays a folder, with the reason in it, so that `cp -r` works.
    """
    catalog = source.catalog
    if not isinstance(series := _series_at(catalog, key), Series):
        if series:
            raise NoSuchPathError(series)
        return None

    def recheck() -> None:
        now = catalog.store.list(key) or Listing()
        if now.files != (catalog.list(key) or Listing()).files:
            catalog.refresh_within(key)

    def open_catalog() -> Catalog:
        from fsmount.store.drivers.files.stacks import planes, times

        kind = planes.Planes if series.axes else times.Times
        return kind(files.reach_of(source), key, series).catalog

    if not (known := _known_of(catalog, key, series)).refusal:
        what, can_write = (STACK, key, series.identity), source.options.can_write
        top = files.opened(source, what, open_catalog, top_of, recheck if can_write else None)
        if not isinstance(top, UnreadablePath):
            return top
        known.refusal = f"the files make no stack: {top.reason}"
    if known.was_listed:
        return UnreadablePath(known.refusal, DatasetPath(), 0)
    raise NoSuchPathError(known.refusal)


def _series_at(catalog: Catalog, key: str) -> Series | str | None:
    """Or why there nearly is one."""

    def find() -> Series | str | None:
        listing = catalog.list(key) or Listing()
        if STACK in listing.folders or STACK in listing.files:
            return None
        try:
            return series_in(listing.files)
        except MetadataError as error:
            return f"the files make no stack: {error}"

    def size(found: Series | str | None) -> int:
        return _NAME_BYTES * len(found.files) if isinstance(found, Series) else 0

    return catalog.remember(("series", key), find, size)


def _known_of(catalog: Catalog, key: str, series: Series) -> _Known:
    return catalog.engine.metadata.put((catalog, "known", key, series.identity), _Known())
