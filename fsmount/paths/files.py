"""Files as datasets: a source that is one, and `FILE.views/` beside one in a folder."""

from collections.abc import Callable
from dataclasses import replace

from fsmount.paths.base import DatasetPath, Source, TopOf, UnreadablePath
from fsmount.store.arrays.generation import is_near
from fsmount.store.catalog import Catalog
from fsmount.store.drivers.files import formats
from fsmount.store.drivers.files.inside import VIEWS
from fsmount.store.drivers.files.references import parquet_form
from fsmount.store.drivers.files.references.store import ReferenceStore
from fsmount.store.drivers.files.source_file import Reach, SourceFile
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import MetadataError
from fsmount.store.kv.values import Listing, Stat
from fsmount.store.location import join
from fsmount.store.runtime.evidence import observe_unversioned

MOST_LISTED = 100
"""In a folder with more such files none has its folder listed, as a walk would open them all."""
_SOURCE_BYTES = 4096


def listed_folders(source: Source, key: str) -> frozenset[str]:
    """Those of ours in the folder at `key`. Only names are looked at."""
    catalog = source.catalog

    def find() -> frozenset[str]:
        listing, suffixes = catalog.list(key) or Listing(), formats.listed_suffixes()
        files = [n for n in listing.files if n.lower().endswith(suffixes) and n[0] != "."]
        ours = {name + VIEWS for name in files} if len(files) <= MOST_LISTED else set()
        return frozenset(ours - listing.files.keys() - listing.folders)

    return catalog.remember(("folders of files", key), find, lambda found: 300 * len(found))


def reach_of(source: Source) -> Reach:
    catalog, reaches = source.catalog, source.family.reaches
    if catalog not in reaches:
        reaches.setdefault(catalog, Reach(catalog, source.options.for_store()))
    return reaches[catalog]


def references_at(source: Source, key: str, top_of: TopOf) -> DatasetPath | None:
    """If the folder at `key`, which passes for a Zarr v2 group, holds references as Parquet."""
    catalog, own = source.catalog, join(key, parquet_form.METADATA)
    if not (parquet_form.is_at(catalog, key) and (stat := catalog.stat(own))):
        return None

    def open_file(file: SourceFile) -> Catalog:
        return open_catalog(parquet_form.ParquetReferences(file), file.engine)

    return dataset_in(source, own, stat, top_of, open_file)


def dataset_in(
    source: Source,
    key: str,
    stat: Stat,
    top_of: TopOf,
    open_file: Callable[[SourceFile], Catalog] = formats.open_file,
) -> DatasetPath:
    """What is in that version of the file at `key`."""
    catalog, store = source.catalog, source.catalog.store
    halves: list[SourceFile] = []

    def open_catalog() -> Catalog:
        file = SourceFile(catalog, key, stat, reach_of(source))
        file.other_halves = halves
        return open_file(file)

    def recheck() -> None:
        if not stat.is_of(store.stat_many([key])[0].checked().stat):
            catalog.note_replaced(key)
        for half in halves:
            if not half.stat.is_of(half.store.stat_many([half.key])[0].checked().stat):
                half.note_replaced()

    return opened(
        source,
        ("file", key, stat.fingerprint),
        open_catalog,
        top_of,
        recheck if is_near(store, catalog.engine) or source.options.can_write else None,
    )


def opened(
    outer: Source,
    what: tuple[str, ...],
    open_inner: Callable[[], Catalog],
    top_of: TopOf,
    recheck: Callable[[], None] | None = None,
) -> DatasetPath:
    """The top of a read-only source that is made of the files of `outer`."""

    def make() -> Source:
        observe_unversioned()  # so after `ttl` it looks again for the files that it needs
        options, catalog = replace(outer.options, ro=True), open_inner()
        if not isinstance(references := catalog.store, ReferenceStore):
            return Source(catalog, options, outer.family, recheck=recheck)

        def recheck_all() -> None:
            if recheck:
                recheck()
            references.recheck()

        return Source(catalog, options, outer.family, recheck=recheck_all)

    try:
        return top_of(outer.catalog.remember(what, make, lambda _: _SOURCE_BYTES))
    except MetadataError as error:
        return UnreadablePath(str(error), DatasetPath(), 0)
