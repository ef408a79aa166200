"""From what a user names to its source: a store, a repository or a file."""

import contextlib

from fsmount.config.options import Options
from fsmount.errors import UsageError
from fsmount.paths.base import Source, UnreadablePath
from fsmount.paths.stored import is_zarr2, top_of
from fsmount.store.catalog import Catalog
from fsmount.store.drivers import icechunk
from fsmount.store.drivers.files import formats
from fsmount.store.drivers.files.inside import READ_ONLY
from fsmount.store.drivers.files.references import parquet_form
from fsmount.store.drivers.files.source_file import Reach, SourceFile
from fsmount.store.drivers.icechunk import RepositoryError
from fsmount.store.drivers.lakes.discovery import refuse_writes_within
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import AccessDeniedError, MetadataError, NotWritableError, StoreError
from fsmount.store.group import Group
from fsmount.store.kv.base import StoreOptions
from fsmount.store.kv.icechunk import RevisionStore
from fsmount.store.kv.icechunk.finding import format_at
from fsmount.store.kv.opening import open_as_stored, open_in_repository, open_repository, url_of
from fsmount.store.runtime.engine import Engine

_PAGE = (b"<!", b"<h", b"<H")


def open_source(source: str, options: Options, engine: Engine) -> Source:
    """Raises, naming the cause, unless there is something to mount."""
    catalog = _open_catalog(source, options, engine)
    store = catalog.store
    if not options.revision and (_is_file_by_name(catalog) or _is_other_file(catalog)):
        return _read_only(Source(catalog, options, is_file=True))
    if is_zarr2(catalog.open("")) and parquet_form.is_at(catalog, ""):
        return _read_only(Source(catalog, options))
    if revision := options.revision:
        if not isinstance(store, RevisionStore):
            raise UsageError(f"{store.url} has no {revision}, as it is no Icechunk repository")
        catalog = open_catalog(store := store.at(revision), engine)
    if catalog.open("") is None:
        listing = catalog.list("")
        if listing is None:
            raise UsageError(f"{store.url}: found no dataset, and the server gives no listing")
        if not (listing.files or listing.folders):
            if isinstance(store, RevisionStore):
                if store.folder:
                    raise UsageError(f"{store.url}: the repository has no such group or array")
            elif store.is_remote and not options.can_write:
                raise UsageError(f"{store.url}: nothing is there")
    if options.can_write:
        refuse_writes_within(store, engine)
        store.allow_writes(single_writer=options.single_writer)
    return Source(catalog, options)


def _is_file_by_name(catalog: Catalog) -> bool:
    """That spares a file the requests that look for a store."""
    return formats.format_named_by(catalog.store.url) is not None and _is_file(catalog)


def _is_other_file(catalog: Catalog) -> bool:
    if catalog.open("") is not None:
        return False
    listing = catalog.list("")
    return not (listing and (listing.files or listing.folders)) and _is_file(catalog)


def _is_file(catalog: Catalog) -> bool:
    """A web server answers for a folder with a page."""
    with contextlib.suppress(AccessDeniedError):
        if stat := catalog.stat(""):
            file = SourceFile(catalog, "", stat, Reach(catalog, StoreOptions()))
            is_listed = catalog.list("") is not None
            return is_listed or not bytes(file.read(0, 64)).lstrip().startswith(_PAGE)
    return False


def _read_only(source: Source) -> Source:
    """A file, or a folder of references."""
    if isinstance(top := top_of(source), UnreadablePath):
        raise MetadataError(top.reason)
    if source.options.can_write:
        raise NotWritableError(f"{source.catalog.store.url}: {READ_ONLY}")
    return source


def _open_catalog(source: str, options: Options, engine: Engine) -> Catalog:
    """Only a source that is no dataset costs requests to see if it is, or is in, a repository."""
    settings, refusal = options.for_store(), None
    try:
        catalog = open_catalog(store := open_as_stored(source, settings), engine)
    except StoreError:
        if "://" in url_of(source) or not (inner := open_in_repository(source, settings)):
            raise
        return open_catalog(inner, engine)
    catalog.iceberg_catalog = options.iceberg_catalog
    if _is_file_by_name(catalog):
        return catalog
    try:
        if isinstance(found := catalog.open(""), Group) and found.is_zarr:
            icechunk.probe(catalog, "")  # `cp -r` through a mount makes a repository a group too
        if found is not None:
            return catalog
    except RepositoryError as error:
        return open_catalog(open_repository(store, "", error.format, settings), engine)
    except AccessDeniedError as error:  # as for absent keys where listing is denied
        refusal = error
    listing = None if refusal else catalog.list("")
    if listing is None and (format := format_at(store, "")):
        return open_catalog(open_repository(store, "", format, settings), engine)
    is_empty = not (listing and (listing.files or listing.folders))
    if is_empty and (inner := open_in_repository(source, settings)):
        return open_catalog(inner, engine)
    if refusal:
        raise refusal
    return catalog
