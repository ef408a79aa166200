"""The time to show for an array's files. `make`, `rsync` and `cp -u` go by it."""

import contextlib
import math
import os
import time

from fsmount.store.arrays.generation import Generation
from fsmount.store.errors import StoreError
from fsmount.store.location import derive_key, join
from fsmount.store.runtime.evidence import gather
from fsmount.store.runtime.jobs import Job, current_job

# A bucket lists a thousand objects in one request, and a disk these in about 20 ms.
_MOST_LISTED_REMOTELY, _MOST_LISTED_LOCALLY = 1000, 4096
_MOST_ASKED_ONE_BY_ONE = 64  # a reader of one chunk pays for them all
_MOST_QUIET_SECONDS = 2.0  # a chunk that stalls must not hold up a `stat`
_SECOND_NS = 10**9


class Whole:
    """A folder of more arrays than could be opened, such as a plate. Only a listing can date it."""

    def __init__(self, one: Generation, path: str, arrays: int) -> None:
        """It holds about that many `arrays` like `one`."""
        self.engine, self.store, self.path = one.engine, one.store, path
        self.location = self.store.location(path)
        self.news = self.engine.news_of(self.location)
        self.metadata_key, self.objects = one.metadata_key, one.objects * arrays


def modified_ns(generation: Generation | Whole) -> int:
    """It moves whenever the values may have. It is worked out again after `ttl`, or a commit."""
    news, started = generation.news, time.monotonic()
    known = news.modified
    if known is None or known[1] < max(started - generation.engine.ttl, news.changed_at):
        current_job().before_waiting()
        found = None
        with contextlib.suppress(StoreError):  # a time is no reason to fail what is cached
            found = gather(None, lambda: _from_the_store(generation, started))
        known = news.modified = found or time.time_ns(), started
    return known[0]


def _from_the_store(generation: Generation | Whole, now: float) -> int | None:
    """None where it cannot say cheaply, so that the array must count as changed."""
    store = generation.store
    if store.is_snapshot:
        not_before = max(now - generation.engine.ttl, generation.news.changed_at)
        stat = store.stat(generation.metadata_key, not_before=not_before)
        generation.news.note_kept(stat.modified_ns if stat else 0)
        return stat.modified_ns if stat else None
    most = _MOST_LISTED_REMOTELY if store.is_remote else _MOST_LISTED_LOCALLY
    # Beside the chunks are metadata and, on a disk, folders.
    times = store.list_below(generation.path, 4 * most) if generation.objects <= most else None
    if not (times := times or _without_a_listing(generation)):
        return None
    # Only the folder's own time tells of a chunk that was deleted from it before any listing was
    # noted. But ordinary files and markers move that too, so it is no part of the listing.
    own = times.pop(generation.path, 0)
    has_chunk_folder = any(key.endswith(f"/{join(generation.path, 'c')}") for key in times)
    shown = latest = max([0 if has_chunk_folder else own, *times.values()])
    if latest % _SECOND_NS == 0:  # the write may have come at any time in that second
        shown = min(latest + _SECOND_NS, time.time_ns())
    shown = _past_the_last_listing(generation, derive_key(sorted(times.items())), latest, shown)
    # A copy that got this time with older values would never be made again.
    generation.news.note_kept(latest if generation.engine.ttl == math.inf else shown)
    return shown


def _without_a_listing(generation: Generation | Whole) -> dict[str, int] | None:
    """`ttl=never` promises that what is cached costs no request."""
    if isinstance(generation, Whole) or generation.engine.ttl == math.inf:
        return None
    if generation.objects > _MOST_ASKED_ONE_BY_ONE:
        return None
    keys, caller = list(generation.possible_keys()), current_job()
    patience = min(caller.patience / 4, _MOST_QUIET_SECONDS)

    def is_wanted() -> bool:
        return caller.seconds_left() > 0

    answers = Job(patience, is_wanted=is_wanted).run(lambda: generation.store.stat_many(keys))
    stats = [answer.checked().stat for answer in answers]
    found = ((key, stat) for key, stat in zip(keys, stats, strict=True) if stat)
    times = {f"{key} {stat.fingerprint}": stat.modified_ns for key, stat in found}
    return times if all(times.values()) else None


def _past_the_last_listing(
    generation: Generation | Whole, listing: str, latest: int, shown: int
) -> int:
    """A deletion in a bucket leaves no later time, and nor does an older copy that is moved in.

    So `state_dir` keeps a digest of what was last listed. `shown` is `latest`, rounded up.
    """
    if (scratch := generation.engine.sharing.scratch) is None:
        return shown
    stamp = scratch / "listed-v1" / derive_key(generation.location)
    with contextlib.suppress(OSError):
        before = stamp.stat().st_mtime_ns
        if stamp.read_text() == listing:
            return before
        shown = shown if latest > before else time.time_ns()
    with contextlib.suppress(OSError):
        stamp.parent.mkdir(exist_ok=True, mode=0o700)
        stamp.write_text(listing)
        os.utime(stamp, ns=(shown, shown))
    return shown
