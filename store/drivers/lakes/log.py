"""What the logs of Delta and Iceberg have in common."""

import abc
import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from fsmount.store.catalog import Catalog
from fsmount.store.drivers.lakes.discovery import LOG_FOLDERS, Lake, LakeError
from fsmount.store.drivers.lakes.snapshot import Snapshot
from fsmount.store.drivers.parquet.discovery import MOST_PARTS
from fsmount.store.errors import EngineError
from fsmount.store.kv.values import Listing
from fsmount.store.location import join, redact

_BYTES_PER_FILE = 400
_BACKTRACE = re.compile(r"\s+0: ")


class Version(NamedTuple):
    name: str
    time_ns: int
    about: str = ""


class Log(abc.ABC):
    """A table's log as it was listed at one moment."""

    format: str

    def __init__(self, catalog: Catalog, path: str) -> None:
        self.catalog, self.path = catalog, path
        self.lake = Lake(self.format, catalog.store.describe(path))
        self.folder = join(path, LOG_FOLDERS[self.format])
        self._files = (catalog.list(self.folder) or Listing()).files
        self.nbytes = _BYTES_PER_FILE * len(self._files)

    @abc.abstractmethod
    def current(self) -> Snapshot:
        """Raises `LakeError` unless all of its rows can be told."""

    @abc.abstractmethod
    def versions(self) -> list[Version]:
        """Oldest first."""

    @abc.abstractmethod
    def at(self, name: str) -> Snapshot | None:
        """None if the log has no such version."""

    @contextlib.contextmanager
    def explaining(
        self, outcome: str = "is not read", failure: type[EngineError] = LakeError
    ) -> Iterator[None]:
        """The libraries have no one class for what they cannot do, and Rust's may panic."""
        try:
            yield
        except BaseException as error:
            is_theirs = isinstance(error, Exception) or type(error).__name__ == "PanicException"
            if isinstance(error, EngineError) or not is_theirs:
                raise
            lines = _BACKTRACE.split(str(error))[0]
            cause = redact(" ".join(lines.split()))[:600] or type(error).__name__
            raise failure(f"{self.lake} {outcome}: {cause}") from None


def require_few_enough(files: int) -> None:
    if files > MOST_PARTS:
        raise ValueError(f"it is over the limit of {MOST_PARTS:,} files")
