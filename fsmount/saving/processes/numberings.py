"""The numberings of `relabel` that each process has read.

A label means nothing without its numbering, and one process can hold a file in several. So each
numbering of a file has a reading of its own.
"""

import threading
from dataclasses import dataclass, field

from fsmount.errors import ForbiddenError
from fsmount.saving.processes.writers import Writer
from fsmount.store.arrays.numbering import Numbering
from fsmount.store.arrays.placement import placement_of
from fsmount.store.location import derive_key
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.nodes import Node

_FILE_BYTES = 16 << 10
_MOST_FILES = 1000


@dataclass
class Seen:
    """By one process, oldest first."""

    numberings: dict[str, Numbering] = field(default_factory=dict)
    files: dict[str, ArrayFile] = field(default_factory=dict)
    """By `reading_path`."""
    is_complete: bool = True
    """Otherwise it has also had labels whose numbering is not known any more."""

    @property
    def nbytes(self) -> int:
        held = sum(each.ids.nbytes for each in self.numberings.values())
        return held + _FILE_BYTES * len(self.files)

    def versions_of(self, file: ArrayFile) -> dict[str, ArrayFile]:
        """That file as it was read in each numbering, by the numbering's key."""
        paths = ((key, reading_path(file, key)) for key in self.numberings)
        return {key: self.files[path] for key, path in paths if path in self.files}


class Numberings:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._seen: dict[Writer, Seen] = {}
        self._lock = threading.Lock()

    @property
    def are_in_use(self) -> bool:
        return bool(self._seen)

    def of(self, process: Writer) -> Seen:
        with self._lock:
            seen = self._seen.get(process, Seen())
            return Seen(dict(seen.numberings), dict(seen.files), seen.is_complete)

    def note(self, process: Writer, file: Node) -> None:
        """It has opened the file to read, whether or not that can be written."""
        if not (process.pid and isinstance(file, ArrayFile) and (new := numbering_of(file))):
            return
        with self._lock:
            self._seen = {each: seen for each, seen in self._seen.items() if each.is_running()}
            seen, path = self._seen.setdefault(process, Seen()), reading_path(file)
            seen.numberings[new.key] = seen.numberings.pop(new.key, new)
            seen.files.pop(path, None)
            seen.files[path] = file
            if len(seen.files) > _MOST_FILES:
                del seen.files[next(iter(seen.files))]
            self._trim()

    def note_unknown(self, process: Writer) -> None:
        with self._lock:
            self._seen.setdefault(process, Seen()).is_complete = False

    def require_no_other(self, process: Writer, file: ArrayFile, *, can_read: bool) -> None:
        """For a change to part of a file, which is too little to tell a numbering by."""
        if numbering := numbering_of(file):
            keys = self.of(process).versions_of(file).keys()
            if keys - {numbering.key} or not (keys or can_read):
                raise ForbiddenError(
                    "relabel is changed in place only by a program that has read it, and in no "
                    "other numbering; save the whole file instead"
                )

    def _trim(self) -> None:
        """The process that holds most loses its oldest."""
        while sum(seen.nbytes for seen in self._seen.values()) > self._most_bytes:
            seen = max(self._seen.values(), key=lambda each: each.nbytes)
            key, seen.is_complete = next(iter(seen.numberings)), False
            del seen.numberings[key]
            seen.files = {p: file for p, file in seen.files.items() if not p.startswith(f"/{key}/")}


def numbering_of(file: Node) -> Numbering | None:
    return file.array.origin.numbering if isinstance(file, ArrayFile) else None


def reading_path(file: ArrayFile, key: str | None = None) -> str:
    """What the reading of a numbered file goes by, however the file was reached."""
    numbering, placement = numbering_of(file), placement_of(file.array)
    assert numbering
    place = derive_key(sorted(file.sources), placement.key if placement else file.array.key)
    return f"/{key or numbering.key}/{place}/data.{file.suffix}"
