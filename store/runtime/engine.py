"""The resources that all datasets of one mount share: memory, threads, spill space and time."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import InitVar, dataclass
from pathlib import Path

from fsmount.store.location import Location
from fsmount.store.runtime.cache import Cache
from fsmount.store.runtime.expiry import Expiries
from fsmount.store.runtime.jobs import current_job
from fsmount.store.runtime.memory import Allowance, Buffers
from fsmount.store.runtime.news import News
from fsmount.store.runtime.spill import FOLDER, SpillArea
from fsmount.store.runtime.workers import Workers

MIB = 1 << 20


@dataclass(frozen=True)
class Sharing:
    """How an engine's `state_dir` stands to the one that the user named."""

    top: Path
    """That one. Other hosts may have folders in it too."""
    scratch: Path | None
    """For spill files, the log and all else that may be lost. None if nowhere is writable."""
    is_on_a_network: bool = False
    is_host_given: bool = False
    """The user has said whose folder we are to use."""


@dataclass(eq=False, kw_only=True)
class Engine:
    """However many datasets are open, they must stay within one budget.

    A quarter of `memory` is for work in flight, a sixteenth for metadata, and the rest caches.
    """

    memory: int
    state_dir: Path
    """This host's alone."""
    shared_as: InitVar[Sharing | None] = None
    spill_size: int = 0
    history_size: int = 0
    ttl: float = 60.0
    timeout: float = 30.0

    def __post_init__(self, shared_as: Sharing | None) -> None:
        memory = self.memory
        self.sharing = sharing = shared_as or Sharing(self.state_dir, self.state_dir)
        spill = sharing.scratch and sharing.scratch / FOLDER
        self.spill = SpillArea(spill, self.spill_size, is_shared=sharing.is_on_a_network)
        self.workers = Workers(self.timeout)
        self.working_memory = memory // 4
        self.reserve = Allowance(self.working_memory).reserve
        self.reserve_ahead = Allowance(self.working_memory).reserve
        """For read-ahead, which would otherwise outrun the disk that its tiles spill to."""
        self.largest_slab = min(memory // 8, 256 * MIB)
        self.reserve_slab = Allowance(self.largest_slab).reserve
        """Apart from `reserve`, which making a slab may call for its chunks."""
        self.reserve_rendering = Allowance(self.working_memory).reserve
        """For turning a table's rows into a file's bytes, which may have to decode them first."""
        self.reserve_decoding = Allowance(self.working_memory).reserve
        """For decoding Parquet. Its holder waits for no other reservation."""
        self.reserve_applying = Allowance(self.working_memory).reserve
        """Apart from `reserve`, whose holders may be waiting for that very commit to end."""
        self._for_views: dict[tuple[str, int, bool, bool], Allowance] = {}
        self.buffers = Buffers(self.largest_slab)
        self.metadata = Cache(memory // 16)
        self.cache = Cache(memory * 11 // 16, self.spill)
        self.restructured_at = -math.inf
        """Datasets that were opened before this moment may since have been replaced."""
        self._for_requests = [Allowance(self.working_memory // 2) for _ in ("awaited", "ahead")]
        self._expiries = Expiries()
        self._wholes: dict[Location, Callable[[], int]] = {}
        self._news: weakref.WeakValueDictionary[str, News] = weakref.WeakValueDictionary()
        self._news_lock = threading.Lock()

    @property
    def can_commit(self) -> bool:
        return self.sharing.scratch == self.state_dir

    def reserve_to_fetch(self, nbytes: int, *, waits: bool) -> AbstractContextManager[None]:
        """What can stall has shares of its own, so that it holds up no other reader."""
        reserve = self._for_requests[current_job().background].reserve if waits else self.reserve
        return reserve(nbytes) if nbytes else nullcontext()

    def news_of(self, source: Location) -> News:
        with self._news_lock:
            return self._news.setdefault(source.url, News())

    def note_change(self, sources: Collection[Location]) -> None:
        """These have surely changed: nothing cached counts until it has been checked."""
        self.expire(sources, older_than=0)
        for source in sources:
            self.news_of(source).changed_at = time.monotonic()
        for whole in list(self._wholes):
            if any(source.url.startswith(f"{whole.url}/") for source in sources):
                self.expire([whole], older_than=0)
                self.news_of(whole).changed_at = time.monotonic()

    def note_changes_within(self, whole: Location, modified_ns: Callable[[], int]) -> None:
        """Of a source that stands for more datasets than could be named, such as a plate."""
        self._wholes[whole] = modified_ns

    def times_of_wholes(self, sources: Iterable[Location]) -> list[int]:
        """When each such source among these may last have changed. May ask the store."""
        return [self._wholes[source]() for source in sources if source in self._wholes]

    def not_before(self, sources: Iterable[Location]) -> float:
        """Cached data of these datasets counts only if it was true at this time or later."""
        return self._expiries.not_before([source.url for source in sources])

    def expire_all(self) -> None:
        self._expiries.expire_all(time.monotonic())

    def expire(self, sources: Iterable[Location], *, older_than: float) -> None:
        """Have data cached more than `older_than` seconds ago checked before its next use.

        By URL alone, as two profiles or endpoints may lead to one dataset, and a check is harmless.
        """
        self.expire_before(sources, time.monotonic() - older_than)

    def expire_before(self, sources: Iterable[Location], moment: float) -> None:
        self._expiries.expire([source.url for source in sources], moment)

    def for_views(self, use: str, nesting: int, is_remote: bool) -> Allowance:
        """For what views hold during a read. Each level of nesting has half of the one beneath.

        A holder waits only for levels beneath its own, so nested views cannot deadlock. Remote
        stores, and read-ahead from them, have shares of their own, since they can stall.
        """
        key = use, nesting, is_remote, is_remote and current_job().background
        if key not in self._for_views:
            self._for_views.setdefault(key, Allowance(self.working_memory >> nesting + is_remote))
        return self._for_views[key]

    def close(self) -> None:
        self.workers.close()
        self.spill.close()
