"""What an open and a stat ask of the store, so that other programs' changes show."""

import contextlib
import math
import time
import weakref

from fsmount.paths.base import Source
from fsmount.store.arrays.generation import Generation, is_near
from fsmount.store.arrays.modified import modified_ns
from fsmount.store.errors import ReplacedError
from fsmount.store.location import Location
from fsmount.store.reading.served import Served, expire_outdated
from fsmount.store.runtime.engine import Engine
from fsmount.store.runtime.jobs import current_job
from fsmount.tree.folders import DatasetFolder
from fsmount.tree.held import Inode
from fsmount.tree.nodes import File, Folder

TIME_SECONDS = 1.0
"""At most, for which the kernel keeps the time of an array's file."""


def source_of(inode: Inode) -> Source | None:
    """That of the dataset that it is in."""
    folder = inode.parent
    while folder and not (isinstance(folder.node, Folder) and folder.node.source):
        folder = folder.parent
    return folder.node.source if folder and isinstance(folder.node, Folder) else None


class Freshness:
    """A writable source is checked at every open, as a save builds on what was read. A read-only
    one is trusted for `ttl`, except where a look costs next to nothing or we have seen a change.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def look(self, inode: Inode, file: File, source: Source) -> bool:
        """Before an open. False if the file's name may have come to mean something else."""
        is_writable, started = source.options.can_write, time.monotonic()
        if source.recheck and file.sources:
            source.recheck()
        if is_writable and not file.generations:
            for location in file.sources or _table_beside(inode):
                _recheck(source, location)
        checked = [each for each in file.generations if is_writable or _is_near(each)]
        if checked:
            current_job().before_waiting()
        with contextlib.suppress(ReplacedError):
            self._engine.workers.run_all(lambda g: g.confirm(started), checked, waits=is_writable)
            return self._engine.restructured_at < started
        return False

    def expire(self, file: File, source: Source | None) -> float:
        """Gives the time since which what is cached of the file counts."""
        if not file.sources:
            return -math.inf
        is_writable = source is not None and source.options.can_write
        self._engine.expire(file.sources, older_than=0 if is_writable else self._engine.ttl)
        expire_outdated(file.generations)
        return self._engine.not_before(file.sources)

    def account(self, inode: Inode, file: File, valid_since: float) -> tuple[Served, float]:
        """For a reader of arrays who may be given cached values, and its pages' `valid_since`."""
        earlier = inode.served() if inode.served else None
        if earlier and inode.pages_true_at >= valid_since and earlier.reopen():
            return earlier, valid_since
        served = Served(file.generations, looks_first=all(map(_is_near, file.generations)))
        inode.served = weakref.ref(served)
        return served, math.inf

    def note_opening(self, inode: Inode) -> None:
        """A time that the kernel may still have must be the one that holds while it is open."""
        shown = inode.shown_time
        if shown and not inode.opens and time.monotonic() - shown[1] > 2 * TIME_SECONDS:
            inode.shown_time = None

    def held_time(self, inode: Inode | None, file: File) -> int | None:
        """Or `tar` would report a change in every large array. Only our own commit moves it."""
        if inode and inode.opens and (shown := inode.shown_time):
            is_ours = any(each.news.committed_at > shown[1] for each in file.generations)
            return None if is_ours else shown[0]
        return None

    def time_of(self, inode: Inode, file: File) -> int:
        if (held := self.held_time(inode, file)) is not None:
            return held
        started, times = time.monotonic(), [file.modified_ns]
        if len(file.generations) > 1:
            current_job().before_waiting()
        times += self._engine.times_of_wholes(file.sources)
        run_all = self._engine.workers.run_all
        run_all(lambda each: times.append(modified_ns(each)), list(file.generations), waits=True)
        inode.shown_time = self.held_time(inode, file) or max(times), started
        return inode.shown_time[0]


def _is_near(generation: Generation) -> bool:
    return is_near(generation.store, generation.engine)


def _table_beside(inode: Inode) -> frozenset[Location]:
    """Not for cells: each is one value, and a reader opens thousands."""
    folder = inode.parent.node if inode.parent else None
    if isinstance(folder, DatasetFolder) and folder.path.is_table:
        return folder.path.table.origin.sources  # type: ignore[attr-defined]
    return frozenset()


def _recheck(source: Source, location: Location) -> None:
    current_job().before_waiting()
    url = source.catalog.store.url
    if f"{location.url}/".startswith(f"{url}/"):
        source.catalog.recheck(location.url[len(url) + 1 :])
