"""`fsmount.copy`: pieces of work, run on threads or on Dask, that survive an interruption."""

import concurrent.futures
import contextlib
import functools
import itertools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from fsmount.api import session
from fsmount.api.addresses import Address, open_destination
from fsmount.api.arrays.array import Array
from fsmount.api.arrays.creating import ChunkSizes, choices_of
from fsmount.api.errors import StoreError, UsageError, public_errors
from fsmount.api.per_process import PerProcess
from fsmount.store.arrays.array import Origin
from fsmount.store.drivers.blueprint import Choices
from fsmount.store.drivers.registry import driver_named_by, driver_to_create
from fsmount.store.errors import AccessDeniedError
from fsmount.store.keys import derive_key
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.opening import url_of
from fsmount.store.location import Location, urls_overlap
from fsmount.store.runtime.engine import Engine
from fsmount.store.runtime.workers import CORES
from fsmount.store.writing.bulk.array_copy import ArrayCopy
from fsmount.store.writing.bulk.site import Claim, Site, claim_site

if TYPE_CHECKING:
    from fsmount.api.tables.table import Table

_PIECES_FOR_EACH_THREAD = 2
_REMOTE_PIECES_AT_ONCE = 8


class _Work(Protocol):
    """A stage's pieces can run in any order, again if need be, once earlier stages are done."""

    engine: Engine

    @property
    def fingerprint(self) -> str: ...
    @property
    def locations(self) -> list[Location]: ...
    def divide(self) -> list[Any]: ...
    def pieces(self, division: Any, stage: int) -> Iterator[int]: ...
    def begin(self, site: Site) -> None: ...
    def copy(
        self, division: Any, stage: int, number: int, *, before_writing: Callable[[], None]
    ) -> None: ...
    def publish(self) -> None: ...


def copy(
    source: "Array | Table",
    destination: str | os.PathLike[str],
    *,
    format: str | None = None,
    chunks: ChunkSizes | None = None,
    shards: ChunkSizes | None = None,
    codec: str | None = None,
    levels: int | None = None,
    overwrite: bool = False,
    scheduler: Any = None,
    progress: Callable[[int, int], object] | None = None,
    **options: Any,
) -> None:
    """Store an array or table as a new dataset. Called again, it resumes.

    `scheduler` is a Dask address or `Client`. `progress` is told how much is done, and of how
    much. The options are the destination's.
    """
    address = Address.parse(destination, "", options)
    choices = choices_of(chunks, shards, codec, levels)
    copy_to(source, address, format, choices, overwrite, scheduler, progress or (lambda *_: None))


def copy_to(
    source: "Array | Table",
    address: Address,
    format: str | None,
    choices: Choices,
    overwrite: bool,
    scheduler: Any,
    report: Callable[[int, int], object],
) -> None:
    with public_errors(str(address)):
        origin, handle = _plan(source, address, format, choices)
    refuse_overlap(origin.sources, address)
    with contextlib.ExitStack() as stack:
        dask = _Dask(scheduler, address, stack) if scheduler else None
        work = address.run(handle.get)
        site = address.run(lambda: _claim(work, origin, address, overwrite))
        notes, division = address.run(site.notes), site.claim.division
        stages = address.run(lambda: [[*work.pieces(division, n)] for n in range(len(division))])
        runner = dask or _Threads(origin, address, max(stages[0], default=0), stack)
        waiting = [
            [number for number in range(len(sizes)) if _note(stage, number) not in notes]
            for stage, sizes in enumerate(stages)
        ]
        total = sum(map(sum, stages))
        left = sum(stages[stage][n] for stage, numbers in enumerate(waiting) for n in numbers)
        report(total - left, total)
        for stage, numbers in enumerate(waiting):
            piece = functools.partial(
                copy_piece, handle, origin.sources, address, site.claim, stage
            )
            for number in _run(runner, piece, numbers):
                left -= stages[stage][number]
                report(total - left, total)
    address.run(lambda: site.finish(work.publish))
    session.expire(work.locations)


def refuse_overlap(sources: Iterable[Location], destination: Address) -> None:
    url = url_of(destination.source)

    def refuse(source: Location) -> None:
        if "://" not in url or _are_on_one_server(source, open_destination(destination)):
            raise UsageError(f"{destination} overlaps its source, {source}")

    for source in sorted(sources):
        if urls_overlap(url_of(source.url), url):
            destination.run(functools.partial(refuse, source))


def _are_on_one_server(source: Location, destination: KeyValueStore) -> bool:
    """Two endpoints can be names of one server. So write at one, and look at the other."""
    if source.server == destination.location().server:
        return True
    url = f"{max(source.url, destination.url, key=len)}/.fsmount-probe-{uuid.uuid4().hex}"
    stores = session.stores_holding(source._replace(url=url))
    destination.write(key := url.removeprefix(f"{destination.url}/"), b"")
    try:
        return any(store.stat(url.removeprefix(f"{store.url}/")) for store in stores)
    except AccessDeniedError:  # S3's answer for an absent key, where listing is denied
        return False
    finally:
        destination.delete(key)


def _claim(work: _Work, origin: Origin, address: Address, overwrite: bool) -> Site:
    # Of changes to the source's values, those that can be seen without reading them.
    changed = origin.modified_ns, session.committer_of(work.engine).last_commit_ns(origin.sources)
    store, fingerprint = open_destination(address), derive_key(work.fingerprint, changed)
    site = claim_site(store, origin, fingerprint, work.divide(), overwrite=overwrite)
    work.begin(site)
    return site


def copy_piece(
    handle: PerProcess[_Work],
    sources: frozenset[Location],
    address: Address,
    claim: Claim,
    stage: int,
    number: int,
) -> int:
    """Runs on a worker, whose Dask names the task after this function."""

    def run() -> None:
        work = handle.get()
        site = Site(open_destination(address), work.engine, claim)
        site.check_claim()  # early too, to spare a superseded copy the reading
        session.expire(sources, after_ttl=True)
        work.copy(claim.division, stage, number, before_writing=site.check_claim)
        site.note(_note(stage, number))

    address.run(run)
    return number


def _plan(
    source: "Array | Table", address: Address, format: str | None, choices: Choices
) -> tuple[Origin, PerProcess[_Work]]:
    """Raises for what cannot be done, before the destination is touched."""
    store = PerProcess(open_destination, address)
    if isinstance(source, Array):
        driver = driver_to_create(format, address.source)
        arranged = source._then(driver.arrange)
        blueprint = driver.create(arranged._array, choices)
        return source._array.origin, PerProcess(ArrayCopy, arranged._handle, store, blueprint)
    from fsmount.api.tables.table import Table
    from fsmount.store.writing.bulk.table_copy import TableCopy, TableLayout

    if not isinstance(source, Table):
        raise UsageError(f"only an array or a table can be copied, not {source!r:.200}")
    if format not in (None, "parquet") or (not format and driver_named_by(address.source)):
        raise UsageError(
            f"{address}: a table is written as parquet; one of its columns is an array"
        )
    handle = PerProcess(TableCopy, source._handle, store, TableLayout.of(choices))
    return source._run(lambda table: table.origin), handle


def _note(stage: int, number: int) -> str:
    return f"{stage}-{number}"


class _Threads:
    def __init__(
        self, origin: Origin, address: Address, piece_bytes: int, stack: contextlib.ExitStack
    ) -> None:
        waits = origin.is_remote or "://" in address.source
        threads = max(CORES + 1, _REMOTE_PIECES_AT_ONCE if waits else 0)
        threads = max(1, min(threads, origin.engine.memory // 2 // max(1, piece_bytes)))
        self.executor: concurrent.futures.Executor = stack.enter_context(
            concurrent.futures.ThreadPoolExecutor(threads, "copy")
        )
        self._threads = threads

    def room(self) -> int:
        return self._threads


class _Dask:
    def __init__(self, scheduler: Any, address: Address, stack: contextlib.ExitStack) -> None:
        distributed = session.import_extra("distributed", "dask")
        self._client = scheduler
        if isinstance(scheduler, str):
            patience = address.options.timeout
            try:
                made = distributed.Client(scheduler, set_as_default=False, timeout=patience)
            except (OSError, ValueError) as error:
                raise StoreError(f"cannot reach the Dask scheduler {scheduler}: {error}") from None
            self._client = stack.enter_context(made)
        self.executor: concurrent.futures.Executor = self._client.get_executor(pure=False)

    def room(self) -> int:
        """Follows workers as they come and go."""
        return _PIECES_FOR_EACH_THREAD * max(1, sum(self._client.nthreads().values()))


def _run(
    runner: _Threads | _Dask, piece: Callable[[int], int], numbers: Sequence[int]
) -> Iterator[int]:
    """Gives each number as its piece ends. Only a few are handed out at a time."""
    remaining = iter(numbers)
    running: set[concurrent.futures.Future[int]] = set()
    try:
        while True:
            more = itertools.islice(remaining, max(0, runner.room() - len(running)))
            running.update(runner.executor.submit(piece, number) for number in more)
            if not running:
                return
            ended, running = concurrent.futures.wait(running, 1, "FIRST_COMPLETED")
            yield from (future.result() for future in ended)
    finally:
        for future in running:
            future.cancel()
