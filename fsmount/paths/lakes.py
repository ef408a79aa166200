"""A lake table's own folders: its earlier versions, and its files as they are stored."""

import time
from collections.abc import Callable

from fsmount import names
from fsmount.errors import NoSuchPathError
from fsmount.paths.base import DatasetPath, Source, UnreadablePath
from fsmount.store.drivers.blob import Blob, TextBlob
from fsmount.store.drivers.lakes import nodes
from fsmount.store.drivers.lakes.discovery import LakeError
from fsmount.store.errors import MetadataError
from fsmount.store.kv.values import Listing
from fsmount.store.location import OURS, join
from fsmount.store.writing.history.past import FOLDER, LOG
from fsmount.store.writing.history.text import printable

OpenDataset = Callable[[Source, str], DatasetPath | None]


class LakeFiles(UnreadablePath):
    """A folder that gives no rows. Its files can be read, and nothing may change them."""

    source: Source

    def __init__(self, source: Source, key: str, reason: str, open_dataset: OpenDataset) -> None:
        super().__init__(reason, DatasetPath(), 0)
        self.source, self._folder, self._open_dataset = source, key, open_dataset

    def members(self) -> dict[str, Blob | None]:
        listing = self.source.catalog.list(self._folder) or Listing()
        stored = sorted(n for n in {*listing.folders, *listing.files} if not n.startswith(OURS))
        return {name: self._blob(name, listing) for name in stored}

    def member(self, name: str) -> DatasetPath | Blob | None:
        listing = self.source.catalog.list(self._folder) or Listing()
        for spelling in (name, names.unescape(name)):
            if spelling.startswith(OURS):
                return None
            if spelling in listing.folders:
                return self._below(join(self._folder, spelling))
            if blob := self._blob(spelling, listing):
                return blob
        return None

    def _below(self, key: str) -> DatasetPath:
        """It may be a dataset in its own right, such as another lake table."""
        try:
            if found := self._open_dataset(self.source, key):
                return found
            reason = nodes.why_no_table(self.source.catalog, key) or self.reason
        except MetadataError as error:
            reason = str(error)
        return LakeFiles(self.source, key, reason, self._open_dataset)

    def _blob(self, name: str, listing: Listing) -> Blob | None:
        stat = None if name in listing.folders else listing.files.get(name)
        return Blob(self.source.catalog, join(self._folder, name), stat) if stat else None


class _Versions(DatasetPath):
    """`.history/` of a table, from its own log."""

    source: Source

    def __init__(self, source: Source, key: str) -> None:
        self.source, self._key = source, key
        try:
            self._log = nodes.open_log(source.catalog, key)
        except LakeError as error:
            raise NoSuchPathError(str(error)) from None

    def members(self) -> dict[str, Blob | None]:
        return {LOG: self._text(), **dict.fromkeys(each.name for each in self._log.versions())}

    def member(self, name: str) -> DatasetPath | Blob | None:
        from fsmount.paths.tables import TablePath  # these load pyarrow
        from fsmount.store.drivers.lakes.table import LakeTable

        if name == LOG:
            return self._text()
        try:
            snapshot = self._log.at(names.unescape(name))
        except LakeError as error:
            return UnreadablePath(str(error), DatasetPath(), 0)
        table = snapshot and LakeTable(self.source.catalog, self._key, snapshot)
        return TablePath(self.source, table) if table else None

    def view(self, name: str) -> DatasetPath:
        raise NoSuchPathError(f"{self._log.lake} has no such version; {LOG} has those that it has")

    def _text(self) -> Blob:
        versions, lines = self._log.versions(), []
        for name, time_ns, about in versions:
            when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time_ns // 10**9))
            lines.append(printable(f"{name}  {when}  {about}".rstrip()) + "\n")
        key, latest = join(self._key, f"{FOLDER}/{LOG}"), versions[-1].time_ns if versions else 0
        return TextBlob(self.source.catalog, key, "".join(lines), latest)


def as_top_of_lake(path: DatasetPath, source: Source, key: str) -> DatasetPath:
    path.key, path.unlisted = key, {FOLDER: lambda: _Versions(source, key)}
    return path
