"""Programs that write a dataset file by file, such as `cp -r a.zarr MOUNT/`.

Its metadata is refused, and its chunks would stay behind as ordinary files in groups of their own.
The program goes on after an error, so the folder that it has just made is taken away.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from fsmount.errors import ForbiddenError
from fsmount.saving import rules
from fsmount.saving.commit_log import CommitLog
from fsmount.saving.destinations.ordinary import OTHER_METADATA, ZARR_METADATA, stage_departure
from fsmount.saving.drafts.draft_names import DraftNames
from fsmount.saving.naming.folders import stage_removal
from fsmount.saving.processes.writers import Writer
from fsmount.saving.states import Event
from fsmount.store.runtime.jobs import JobLock, current_job
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.held import Inode
from fsmount.tree.nodes import Folder

_COPIERS = frozenset({"cp", "mv", "rsync", "tar", "unzip", "scp", "rclone"})
_DATASET_SUFFIXES = (".zarr", ".n5", ".precomputed")
_CHUNK = re.compile(r"\.?(c\.)?\d[\d._-]*(\.gz|\.shard|\.\w{6}|\.\w{32}\.partial)?")
_MOST_REMEMBERED = 10_000
_REASON = "a dataset cannot be written file by file through a mount; `fsmount copy` copies one"


@dataclass
class _Made:
    maker: Writer
    has_results: bool = False
    """Something was saved in it that is no part of a dataset."""
    is_taken_away: bool = False
    lock: JobLock = field(default_factory=JobLock)
    """rsync makes folders in one process, while another has its files refused."""


class DatasetCopies:
    def __init__(
        self, commits: CommitLog, names: DraftNames, folder_of: Callable[[Inode], Folder]
    ) -> None:
        self._commits, self._names, self._folder_of = commits, names, folder_of
        self._made: dict[str, _Made] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def making(self, path: str, maker: Writer) -> Iterator[None]:
        """Around a mkdir, which must not bring back what has been taken away."""
        with contextlib.ExitStack() as stack:
            for folder in [*map(str, reversed(PurePosixPath(path).parents)), path]:
                if (made := self._made.get(folder)) and made.maker == maker:
                    stack.enter_context(made.lock)
                self._check_folder(folder)
            yield
        with self._lock:
            self._made.pop(path, None)
            self._made[path] = _Made(maker)
            if len(self._made) > _MOST_REMEMBERED:  # the first to be made hold the others
                del self._made[max(self._made, key=len)]

    def is_being_copied_to(self, path: str) -> bool:
        if (made := self._made.get(path)) is None or made.maker.program not in _COPIERS:
            return False
        current_job().before_waiting()
        return made.maker.is_running()

    def _check_folder(self, path: str) -> None:
        if (made := self._made.get(path)) and made.is_taken_away and made.maker.is_running():
            raise ForbiddenError(_REASON)

    def check_name(self, parent: Inode, name: str, writer: Writer) -> None:
        above, folder = [], parent
        while (
            folder.parent and (made := self._made.get(folder.path)) and made.maker.uid == writer.uid
        ):
            if made.maker.is_running():
                above.append((folder, made))
            folder = folder.parent
        if not above:
            return
        for folder, _ in above:
            self._check_folder(folder.path)
        named = [each for each in above if each[0].name.endswith(_DATASET_SUFFIXES)]
        is_metadata = name in ZARR_METADATA or name in OTHER_METADATA
        if is_metadata or (named and _CHUNK.fullmatch(name)):
            folder, made = named[-1] if named else above[0]
            is_copied = made.maker.program in _COPIERS and (named or name in ZARR_METADATA)
            if is_copied or not made.has_results:
                with made.lock:
                    made.is_taken_away = True
                    self._take_away(folder, writer)
                raise ForbiddenError(_REASON)
        elif not (_CHUNK.fullmatch(name) or rules.looks_temporary(self._folder_of(parent), name)):
            for _, made in above:
                made.has_results = True

    def _take_away(self, folder: Inode, writer: Writer) -> None:
        assert folder.parent
        for override in self._names.drafts_below(folder.path):
            with override.draft.lock:
                override.draft.save.note(Event.UNLINK)
                self._names.retire(override.draft)
        shelf = rules.writable_shelf(self._folder_of(folder.parent))

        def stage(transaction: Transaction) -> None:
            stage_removal(shelf, folder.name, transaction)
            stage_departure(shelf, folder.name, transaction)

        self._commits.commit(stage, folder.path, writer)
