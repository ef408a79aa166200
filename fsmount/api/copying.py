"""`fsmount.copy`: pieces of work, run on threads or on Dask, that survive an interruption."""

import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeAlias

from fsmount.api import copying_groups, session
from fsmount.api.addresses import Address, open_destination, repository_destination
from fsmount.api.arrays.array import Array
from fsmount.api.arrays.creating import ChunkSizes, chunking
from fsmount.api.errors import StoreError, UsageError, public_errors
from fsmount.api.mounted import behind_the_mount
from fsmount.api.opening import Group, open_at
from fsmount.api.per_process import PerProcess
from fsmount.store.arrays import Description, Origin
from fsmount.store.conventions import length_coordinates
from fsmount.store.conventions.geo.metadata import grid_mapping_of
from fsmount.store.drivers.blueprint import Choices
from fsmount.store.drivers.registry import driver_named_by, driver_to_create
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.opening import url_of
from fsmount.store.kv.walking import are_one_place
from fsmount.store.location import Location, derive_key, urls_overlap
from fsmount.store.runtime.workers import CORES
from fsmount.store.writing.bulk import label_copies
from fsmount.store.writing.bulk.array_copy import ArrayCopy
from fsmount.store.writing.bulk.group_copy import GroupCopy
from fsmount.store.writing.bulk.one_commit import commit_dataset, write_metadata
from fsmount.store.writing.bulk.site import Claim, Site, claim_site

if TYPE_CHECKING:
    from fsmount.api.tables.table import Table
    from fsmount.store.writing.bulk.table_copy import TableCopy

log = logging.getLogger(__name__)

_PIECES_FOR_EACH_THREAD = 2
_REMOTE_PIECES_AT_ONCE = 8


_Runner = tuple[Executor, Callable[[], int]]
"""Where pieces run, and how many it should be given at once."""
_Work: TypeAlias = "ArrayCopy | GroupCopy | TableCopy"
"""A stage's pieces can run in any order, again if need be, once earlier stages are done."""
_WorkIn = Callable[[PerProcess[KeyValueStore]], PerProcess[_Work]]
"""Gives the work for a destination."""


def copy(
    source: "Array | Table | Group | str | os.PathLike[str]",
    destination: str | os.PathLike[str] | Address,
    *,
    format: str | None = None,
    chunks: ChunkSizes | None = None,
    shards: ChunkSizes | None = None,
    codec: str | None = None,
    levels: int | None = None,
    coordinates: bool = False,
    overwrite: bool = False,
    scheduler: Any = None,
    progress: Callable[[int, int], object] | None = None,
    **options: Any,
) -> None:
    """Store an array, a table or a group as a new dataset. Called again, it resumes.

    `source` may also be a URL or a path, which may lie inside a running mount.
    With `coordinates`, an array becomes an xarray group that holds those too.
    `scheduler` is a Dask address or `Client`. `progress` is told how much is done, and of how
    much. The options are the destination's.
    """
    address = Address.parse(destination, "", options)
    choices = Choices(*chunking(chunks, shards), codec, levels)
    report = progress or (lambda *_: None)
    with public_errors(str(address)):
        dataset = _dataset_named(source)
        holds_arrays = isinstance(dataset, Array | Group)
        if isinstance(dataset, Group) or (coordinates and isinstance(dataset, Array)):
            origin, work_in = _plan_group(dataset, address, format, choices)
        else:
            origin, work_in = _plan(dataset, address, format, choices)
    refuse_overlap(origin.sources, address)
    if holds_arrays and (into := address.run(lambda: repository_destination(address))):
        if scheduler:
            raise UsageError(f"{address} is in an Icechunk repository: leave out the scheduler")
        address.run(lambda: _copy_in_one_commit(into, origin, work_in, report, overwrite))
        return
    handle = work_in(PerProcess(open_destination, address))
    with ExitStack() as stack:
        dask = _dask(scheduler, address, stack) if scheduler else None
        work = address.run(handle.get)
        site = address.run(lambda: _claim(work, address, overwrite))
        notes, division = address.run(site.notes), site.claim.division
        stages = address.run(lambda: [[*work.pieces(division, n)] for n in range(len(division))])
        runner = dask or _threads(origin, address, max(stages[0], default=0), stack)
        waiting = [
            [number for number in range(len(sizes)) if _note(stage, number) not in notes]
            for stage, sizes in enumerate(stages)
        ]
        total = sum(map(sum, stages))
        left = sum(stages[stage][n] for stage, numbers in enumerate(waiting) for n in numbers)
        report(total - left, total)
        piece = functools.partial(copy_piece, handle, address, site.claim)
        for stage, numbers in enumerate(waiting):
            for number in _run(runner, functools.partial(piece, stage), numbers):
                left -= stages[stage][number]
                report(total - left, total)
    address.run(lambda: site.finish(work.publish))
    session.expire(work.locations)


def _copy_in_one_commit(
    store: KeyValueStore,
    origin: Origin,
    work_in: _WorkIn,
    report: Callable[[int, int], object],
    overwrite: bool,
) -> None:
    """A draft lives in this process, so it cannot be shared out or resumed."""
    locations: list[Location] = []

    def fill(draft: KeyValueStore) -> None:
        work = work_in(PerProcess(lambda: draft)).get()
        assert isinstance(work, ArrayCopy | GroupCopy)
        if isinstance(work, GroupCopy):
            work.require_only_arrays()
        locations.extend(work.locations)
        write_metadata(draft, work.documents)
        division: Any = work.divide()
        done = 0
        stages = [[*work.pieces(division, stage)] for stage in range(len(division))]
        report(0, total := sum(map(sum, stages)))
        for stage, sizes in enumerate(stages):
            for number, size in enumerate(sizes):
                session.expire(origin.sources, after_ttl=True)
                work.copy(division, stage, number, before_writing=lambda: None)
                report(done := done + size, total)

    try:
        commit_dataset(store, origin.engine, fill, "copy", overwrite=overwrite)
    finally:
        session.expire(locations)


def refuse_overlap(sources: Iterable[Location], destination: Address) -> None:
    url, store = url_of(destination.source), functools.partial(_open_any, destination)
    with public_errors(str(destination)):
        for source in sorted(sources):
            is_alike = urls_overlap(url_of(source.url), url)
            if is_alike and ("://" not in url or _are_on_one_server(source, store())):
                raise UsageError(f"{destination} overlaps its source, {source}")


def _open_any(destination: Address) -> KeyValueStore:
    return repository_destination(destination) or open_destination(destination)


def _are_on_one_server(source: Location, destination: KeyValueStore) -> bool:
    if source.server == destination.location().server:
        return True
    url = max(source.url, destination.url, key=len)
    stores = session.stores_holding(source._replace(url=url))
    return any(are_one_place(destination, s, url) for s in stores if len(s.url) <= len(url))


def _claim(work: _Work, address: Address, overwrite: bool) -> Site:
    store, fingerprint = open_destination(address), _as_of_now(work.fingerprint, work.origin)
    extends = _as_of_now(*work.image_alone) if isinstance(work, ArrayCopy) else None
    how: Any = {
        "extends": extends,
        "replaces": work.replaces if isinstance(work, GroupCopy) else None,
    }
    site = claim_site(store, work.origin, fingerprint, work.divide(), overwrite=overwrite, **how)
    work.begin(site)
    return site


def _as_of_now(fingerprint: str, origin: Origin) -> str:
    """Of changes to the source's values, it has those that can be seen without reading them."""
    committed = session.committer_of(origin.engine).last_commit_ns(origin.sources)
    return derive_key(fingerprint, (origin.modified_ns, committed))


def copy_piece(
    handle: PerProcess[_Work], address: Address, claim: Claim, stage: int, number: int
) -> int:
    """Runs on a worker, whose Dask names the task after this function."""

    def run() -> None:
        work = handle.get()
        site = Site(open_destination(address), work.origin.engine, claim)
        site.check_claim()  # early too, to spare a superseded copy the reading
        session.expire(work.origin.sources, after_ttl=True)
        work.copy(claim.division, stage, number, before_writing=site.check_claim)
        site.note(_note(stage, number))

    address.run(run)
    return number


def _warn_of_coordinates(description: Description) -> None:
    """A lone array has no place for them. A map's own go on as its transform, if they are even."""
    along = [axis.name for axis in description.axes if axis.coordinate and not axis.lattice]
    others = [name for name in description.companions if name != grid_mapping_of(description)]
    if names := along + others:
        log.warning(
            "the coordinates %s are not copied; --coordinates makes a group that has them",
            ", ".join(names),
        )


def _dataset_named(source: Any) -> Any:
    """A folder of a mount is read from the mount's own source, and not through the kernel."""
    if isinstance(source, str | os.PathLike):
        address = Address.parse(source, "", {})
        return open_at(behind_the_mount(address) or address)
    behind = behind_the_mount(source._address) if isinstance(source, Group) else None
    return open_at(behind) if behind else source


def _plan_group(
    source: Array | Group, address: Address, format: str | None, choices: Choices
) -> tuple[Origin, _WorkIn]:
    format = copying_groups.format_for(format, address.source)
    found: PerProcess[Any]
    if isinstance(source, Group):  # as it is now, and not as it was when it was opened
        found, run = source._address.reopened().path(), source._address.run
    else:
        found, run = source._located()._handle, source._run
    design = PerProcess(copying_groups.design, found, choices, format)
    origin = run(design.get).whole_origin
    return origin, lambda store: PerProcess(GroupCopy, design, store)


def _plan(
    source: "Array | Table", address: Address, format: str | None, choices: Choices
) -> tuple[Origin, _WorkIn]:
    """Raises for what cannot be done, before the destination is touched."""
    if isinstance(source, Array):
        driver = driver_to_create(format, address.source)
        arranged = source._then(length_coordinates.measured)._then(driver.arrange)
        bare = driver.create(arranged._array, choices)
        blueprint = source._run(lambda: label_copies.with_own_colours(arranged._array, bare))
        _warn_of_coordinates(arranged._array.description)
        warn = functools.partial(log.warning, "the labels %r are not copied: %s")
        labels = source._run(lambda: label_copies.design(arranged._array, choices, blueprint, warn))
        array, origin = arranged._handle, source._array.origin
        return origin, lambda store: PerProcess(ArrayCopy, array, store, blueprint, labels)
    from fsmount.api.tables.table import Table
    from fsmount.store.writing.bulk.table_copy import TableCopy, TableLayout

    if not isinstance(source, Table):
        raise UsageError(f"only an array, a table or a group can be copied, not {source!r:.200}")
    if format not in (None, "parquet") or (not format and driver_named_by(address.source)):
        raise UsageError(
            f"{address}: a table is written as parquet; one of its columns is an array"
        )
    rows, layout = source._handle, TableLayout.of(choices)
    origin = source._run(lambda table: table.origin)
    return origin, lambda store: PerProcess(TableCopy, rows, store, layout)


def _note(stage: int, number: int) -> str:
    return f"{stage}-{number}"


def _threads(origin: Origin, address: Address, piece_bytes: int, stack: ExitStack) -> _Runner:
    waits = origin.is_remote or "://" in address.source
    threads = max(CORES + 1, _REMOTE_PIECES_AT_ONCE if waits else 0)
    threads = max(1, min(threads, origin.engine.memory // 2 // max(1, piece_bytes)))
    return stack.enter_context(ThreadPoolExecutor(threads, "copy")), lambda: threads


def _dask(client: Any, address: Address, stack: ExitStack) -> _Runner:
    """Its room follows workers as they come and go."""
    distributed = session.import_extra("distributed", "dask")
    if isinstance(client, str):
        try:
            made = distributed.Client(client, set_as_default=False, timeout=address.options.timeout)
        except (OSError, ValueError) as error:
            raise StoreError(f"cannot reach the Dask scheduler {client}: {error}") from None
        client = stack.enter_context(made)
    executor = client.get_executor(pure=False)
    return executor, lambda: _PIECES_FOR_EACH_THREAD * max(1, sum(client.nthreads().values()))


def _run(runner: _Runner, piece: Callable[[int], int], numbers: Sequence[int]) -> Iterator[int]:
    """Gives each number as its piece ends. Only a few are handed out at a time."""
    (executor, room), remaining = runner, iter(numbers)
    running: set[Future[int]] = set()
    try:
        while True:
            more = itertools.islice(remaining, max(0, room() - len(running)))
            running.update(executor.submit(piece, number) for number in more)
            if not running:
                return
            ended, running = wait(running, 1, "FIRST_COMPLETED")
            yield from (future.result() for future in ended)
    finally:
        for future in running:
            future.cancel()
