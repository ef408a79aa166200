"""The paths that mirror a store: its groups, plain folders and the datasets in them."""

import contextlib
from collections.abc import Iterable, Mapping

from fsmount import names
from fsmount.errors import NoSuchPathError
from fsmount.paths import files, stacks
from fsmount.paths.base import ArrayPath, DatasetPath, Source, UnreadablePath, follow
from fsmount.paths.lakes import LakeFiles, as_top_of_lake
from fsmount.paths.plates import offer_plate
from fsmount.paths.repositories import offer_revisions, repository_at
from fsmount.paths.variables import VariablesPath
from fsmount.store.arrays import Array
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.conventions.ome.members import LABELS, takes_labels
from fsmount.store.conventions.xarray import open_variables
from fsmount.store.drivers.blob import Blob
from fsmount.store.drivers.files.inside import VIEWS
from fsmount.store.drivers.files.stacks.series import STACK
from fsmount.store.drivers.icechunk import RepositoryError
from fsmount.store.drivers.lakes.discovery import LakeError
from fsmount.store.drivers.parquet.discovery import BrokenTableError, has_parquet_suffix
from fsmount.store.errors import AccessDeniedError, MetadataError, ViewError
from fsmount.store.group import Group
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.values import Stat
from fsmount.store.location import AS_FILES, OURS, is_plain_name, join
from fsmount.store.runtime.jobs import current_job

# Listing more takes long enough to hold up other requests, even from the cache.
_MOST_MEMBERS_AT_ONCE = 500


def top_of(source: Source) -> DatasetPath:
    if source.is_file:
        if stat := source.catalog.stat(""):
            return files.dataset_in(source, "", stat, top_of)
        return UnreadablePath(f"{source.catalog.store.url} has vanished", DatasetPath(), 0)
    if (top := _dataset_at(source, "")) is None:
        top, listing = GroupPath(source, ""), source.catalog.list("")
        top.modified_ns = listing.modified_ns if listing else 0
    return offer_revisions(top, source, top_of)


def store_below(sources: Iterable[Source], url: str) -> KeyValueStore | None:
    """That of a repository or branch within one of these, which may not have been entered yet."""
    for source in list(sources):
        if url.startswith(top := source.catalog.store.url.rstrip("/") + "/"):
            with contextlib.suppress(NoSuchPathError, ViewError):
                if found := follow(top_of(source), url.removeprefix(top).split("/")).source:
                    return found.catalog.store
    return None


def is_zarr2(dataset: object) -> bool:
    return isinstance(dataset, Group) and dataset.format == "zarr2"


def _dataset_at(source: Source, key: str) -> DatasetPath | None:
    dataset = source.catalog.open(key)
    if isinstance(dataset, Array):
        return _StoredArrayPath(source, key, dataset)
    if is_zarr2(dataset) and (references := files.references_at(source, key, top_of)):
        return references
    if dataset is None or isinstance(dataset, Group):
        path = GroupPath(source, key, dataset)
        return offer_plate(path, source, key, dataset) if dataset else None
    from fsmount.paths.tables import TablePath  # these load pyarrow
    from fsmount.store.drivers.lakes.table import LakeTable

    if isinstance(dataset, LakeTable):
        own = LakeFiles(source, key, "it belongs to the table above it", _dataset_at)
        return as_top_of_lake(TablePath(source, dataset, own), source, key)
    return TablePath(source, dataset, GroupPath(source, key) if dataset.is_folder else None)


class GroupPath(DatasetPath):
    """Without a `group`, a plain folder."""

    source: Source
    key: str

    def __init__(self, source: Source, key: str, group: Group | None = None) -> None:
        self.source, self.key, self.group = source, key, group
        self.modified_ns = group.modified_ns if group else 0
        self._catalog = source.catalog

    def members(self) -> dict[str, Blob | None]:
        folders, stats = self._contents()
        if len(folders) + len(stats) > _MOST_MEMBERS_AT_ONCE:
            current_job().before_waiting()
        plain = {name for name in stats.keys() - folders if not self._is_table(name)}
        listed = sorted(folders | stats.keys() | (self._made_of_files() if stats else set()))
        return {name: self._blob(name, stats[name]) if name in plain else None for name in listed}

    def member(self, name: str) -> DatasetPath | Blob | None:
        """Stored names are accepted as they are, or escaped."""
        spellings = filter(is_plain_name, dict.fromkeys((name, names.unescape(name))))
        return next(filter(None, map(self._stored, spellings)), None)

    def lists_dataset(self, name: str) -> bool:
        listing = self._catalog.list(self.key)
        return listing is not None and (name in listing.folders or self.lists_ours(name))

    def lists_ours(self, name: str) -> bool:
        """Whether it is a listed folder that we make of the plain files here."""
        if name == STACK:
            return stacks.was_listed(self.source, self.key)
        return name.endswith(VIEWS) and name in files.listed_folders(self.source, self.key)

    def view(self, name: str) -> DatasetPath:
        if name == STACK and (stack := stacks.stack_in(self.source, self.key, top_of)):
            return stack
        if ("_" in name or name == "unpack") and (variables := self.as_variables()):
            try:
                return variables.member(name) or variables.view(name)
            except (NoSuchPathError, ViewError):
                if not self._with_zarr_suffix(name):
                    raise
        absent = f"{self.describe(name)} does not exist"
        if (whole := self._with_zarr_suffix(name)) is None:
            raise NoSuchPathError(absent)
        # No lookup says what it is for, and `mkdir X` or `rm -rf X` must not come upon X.zarr.
        if self.source.options.can_write:
            spelt = whole.removesuffix(".zarr").replace("%", "%25") + "%2Ezarr"
            raise NoSuchPathError(f"{absent}; on a writable mount {whole} also opens as {spelt}")
        return self._open(key := join(self.key, whole)) or GroupPath(self.source, key)

    def _with_zarr_suffix(self, name: str) -> str | None:
        """The folder that also opens as `name`: napari takes any path through .zarr for a store."""
        listing = self._catalog.list(self.key)
        folders = listing.folders if listing else self.group.children if self.group else ()
        wholes = (f"{name}.zarr", f"{name}.ome.zarr") if not name.startswith(OURS) else ()
        return next((whole for whole in wholes if whole in folders), None)

    def as_variables(self) -> VariablesPath | None:
        """If it is an xarray group. Finding out reads the metadata of its members."""
        if not ((group := self.group) and group.has_zarr_conventions):
            return None
        found = open_variables(self._catalog, self.key, group)
        return VariablesPath(self.source, group, found) if found else None

    def describe(self, name: str = "") -> str:
        return self._catalog.store.describe(join(self.key, name))

    def _stored(self, name: str) -> DatasetPath | Blob | None:
        catalog, key = self._catalog, join(self.key, name)
        if name.startswith(OURS):
            return None
        # Not through `_contents`: a walk looks up every member, and each would cost them all.
        listing, group = catalog.list(self.key), self.group
        is_folder = (listing and name in listing.folders) or (group and name in group.children)
        if is_folder or key in catalog.store.unlisted_folders:
            return self._open(key) or GroupPath(self.source, key)
        if group and name in group.own_files:
            return None
        if name.endswith(VIEWS) and not (listing and name in listing.files):
            return self._in_file(name.removesuffix(VIEWS))
        if listing is not None:
            if (stat := listing.files.get(name)) is None:
                return None
            return self._open(key) if self._is_table(name) else self._blob(name, stat)
        # With no listing we can only ask, and some servers answer 403 for what is absent.
        with contextlib.suppress(AccessDeniedError):
            if dataset := self._open(key):
                return dataset
        with contextlib.suppress(AccessDeniedError):
            stat = catalog.stat(key)
            return self._blob(name, stat) if stat else None
        return None

    def _made_of_files(self) -> frozenset[str]:
        stack = {STACK} if stacks.list_stack(self.source, self.key) else set()
        return files.listed_folders(self.source, self.key) | stack

    def _in_file(self, name: str) -> DatasetPath | None:
        listing, key = self._catalog.list(self.key), join(self.key, name)
        with contextlib.suppress(AccessDeniedError):
            if is_plain_name(name):
                stat = listing.files.get(name) if listing else self._catalog.stat(key)
                return files.dataset_in(self.source, key, stat, top_of) if stat else None
        return None

    def _open(self, key: str) -> DatasetPath | None:
        try:
            return _dataset_at(self.source, key)
        except RepositoryError as found:
            return repository_at(self.source, key, found.format, top_of)
        except LakeError as error:
            own = LakeFiles(self.source, key, str(error), _dataset_at)
            return as_top_of_lake(own, self.source, key)
        except MetadataError as error:
            is_table = isinstance(error, BrokenTableError)
            parts = GroupPath(self.source, key) if is_table else DatasetPath()
            return UnreadablePath(str(error), parts, self.modified_ns)

    def _contents(self) -> tuple[set[str], dict[str, Stat]]:
        listing = self._catalog.list(self.key)
        if listing is None:
            return set(self.group.children if self.group else ()), {}
        group = self.group
        hidden, named = (group.own_files | group.unlisted, group.children) if group else ((), ())
        ours = {name for name in (*listing.folders, *listing.files) if name.startswith(OURS)}
        if not (hidden or named or ours):
            return listing.folders, listing.files
        shown = {n: stat for n, stat in listing.files.items() if n not in hidden and n not in ours}
        return listing.folders.union(named) - ours, shown

    def _is_table(self, file: str) -> bool:
        """A program must find the file that it saved, so that one does not turn into a folder."""
        if not has_parquet_suffix(file):
            return False
        listing = self._catalog.list(self.key)
        has_saved = listing and AS_FILES in listing.folders
        saved = self._catalog.list(join(self.key, AS_FILES)) if has_saved else None
        return not (saved and file in saved.files)

    def _blob(self, name: str, stat: Stat) -> Blob:
        return Blob(self._catalog, join(self.key, name), stat)


class _StoredArrayPath(ArrayPath):
    """An image has its levels and labels as members. A plain array's chunks are none."""

    def __init__(self, source: Source, key: str, array: Array) -> None:
        super().__init__(source, array)
        self.key = key
        self._image = array if isinstance(array, MultiscaleImage) else None
        self._folder = GroupPath(source, key, self._image.group if self._image else None)

    def members(self) -> Mapping[str, Blob | None]:
        if self._image is None:
            return {}
        stored = self._folder.members()
        # labels/ is there before the first is saved, for a file dialog to reach.
        if self.source.options.can_write and takes_labels(self._image):
            stored.setdefault(LABELS, None)
        return stored

    def member(self, name: str) -> DatasetPath | Blob | None:
        """Only known names are looked for in the store: most others are views."""
        key = join(self._folder.key, name)
        if key in self.source.catalog.store.unlisted_folders:
            return GroupPath(self.source, key)
        if self.members().keys() & {name, names.unescape(name)}:
            return self._folder.member(name) or GroupPath(self.source, key)
        return None
