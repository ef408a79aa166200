"""Putting a commit's marks in its datasets, keeping them alive, and taking them out."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from fsmount.store.arrays import marks as marker
from fsmount.store.arrays.marks import MARKER, Mark, Marks, Region
from fsmount.store.errors import ConflictError, EngineError, PermanentError, StoreError
from fsmount.store.kv.base import KeyValueStore, attempts
from fsmount.store.location import join
from fsmount.store.runtime.engine import Engine
from fsmount.store.runtime.jobs import Job
from fsmount.store.runtime.news import MOST_SKEW_SECONDS
from fsmount.store.writing.transactions.changes import fingerprint
from fsmount.store.writing.transactions.transaction import StagedArray, Transaction

_LATEST_ARRIVAL_SECONDS = 15 * 60  # S3 refuses a request that was signed longer ago
_SOONEST_RESEND_SECONDS = 4.0


def wait_until_clear(engine: Engine, store: KeyValueStore, path: str) -> None:
    """Until no commit is half made anywhere in the dataset."""
    news = engine.news_of(store.location(path))
    marker.wait_for_marks(store, path, news, lambda _, mark: mark.covers(None))


def wait_for_others(engine: Engine, transaction: Transaction) -> None:
    """Even an element that we would leave as it is may be one that they have yet to change."""

    def is_in_the_way(staged: StagedArray, _: str, mark: Mark) -> bool:
        marked = (at for at in staged.chunks if mark.covers([staged.array.chunk_box(at)]))
        masks = (transaction.edit(staged, index).mask for index in marked)
        return mark.region is None or any(mask is None or mask.any() for mask in masks)

    def wait(staged: StagedArray) -> None:
        store, path, news = staged.array.store, staged.array.path, staged.array.generation.news
        marker.wait_for_marks(store, path, news, functools.partial(is_in_the_way, staged))

    written = [each for each in transaction.arrays.values() if each.chunks and not each.is_new]
    markable = [each for each in written if each.array.generation.can_be_marked]
    engine.workers.run_all(wait, markable, waits=True)


def unmark(store: KeyValueStore, path: str, commit: str) -> bool:
    """False if the commit had no mark there."""
    key, was_there = join(path, MARKER), False
    for _ in attempts(store.describe(key)):
        marks, stat = marker.read_marks(store, path)
        if (ours := marks.pop(commit, None)) is None:
            break
        was_there, version, marks = True, fingerprint(stat), _without_old_guards(marks)
        with contextlib.suppress(ConflictError):
            if marks:
                _write(store, path, marks, version)
            elif store.deletes_by_version:
                store.delete(key, expect=version)
            else:
                closing = replace(_renewed(ours), region=[], is_closing=True, adds=None)
                _write(store, path, {commit: closing}, version)
                try:
                    store.delete(key)
                except PermanentError:  # some may write but not delete
                    store.write(key, marker.encode_marks({}))
            break
    return was_there


class Marking:
    """One commit's marks. Each also keeps other commits out of its region."""

    def __init__(
        self,
        engine: Engine,
        commit: str,
        places: Sequence[tuple[KeyValueStore, str, Region, str | None]],
        in_doubt: set[str],
    ) -> None:
        """Each place is a store, a dataset in it, and a mark's `region` and `adds`.

        `in_doubt` lasts as long as the commit, and gathers the places where a write may yet arrive.
        """
        self._engine, self._commit, self._in_doubt = engine, commit, in_doubt
        # Two commits take their datasets in the same order, so neither can wait for the other.
        self._places = sorted(places, key=lambda place: place[0].describe(place[1]))

    @contextlib.contextmanager
    def alive(self) -> Iterator[None]:
        """Others wait for our marks only while those keep being renewed."""
        is_over, beating = threading.Event(), threading.Lock()

        def beat() -> None:
            while not is_over.wait(marker.BEAT_SECONDS):
                with beating:
                    if not is_over.is_set():
                        self._change_all(_renewed)

        if self._places:
            self._engine.workers.spawn("renewing marks", beat, Job())
        try:
            yield
        finally:
            with beating:
                is_over.set()

    def place(self) -> None:
        for place in self._places:
            self._place(*place)

    def note_stopped(self) -> None:
        self._change_all(lambda mark: replace(mark, is_stopped=True))

    def remove(self) -> None:
        self._engine.workers.run_all(lambda at: self._remove(*at[:2]), self._places, waits=True)

    def _remove(self, store: KeyValueStore, path: str) -> None:
        """With no marker, a late write would mark the region for good. So a guard stays."""
        if store.describe(path) not in self._in_doubt:
            unmark(store, path, self._commit)
            return
        for _ in attempts(store.describe(join(path, MARKER))):
            marks, stat = marker.read_marks(store, path)
            marks[self._commit] = replace(_renewed(Mark([], 0, "", 0)), is_stopped=True)
            with contextlib.suppress(ConflictError):
                _write(store, path, marks, fingerprint(stat))
                return

    @contextlib.contextmanager
    def _noting_doubt(self, store: KeyValueStore, path: str) -> Iterator[None]:
        """A write that failed, or took long enough to have been sent twice, may be on its way."""
        started, is_answered = time.monotonic(), False
        try:
            yield
            is_answered = True
        except (ConflictError, PermanentError):
            is_answered = True
            raise
        finally:
            is_slow = time.monotonic() - started > min(
                _SOONEST_RESEND_SECONDS, self._engine.timeout / 2
            )
            if store.is_remote and (is_slow or not is_answered):
                self._in_doubt.add(store.describe(path))

    def _place(self, store: KeyValueStore, path: str, region: Region, adds: str | None) -> None:
        news, key = self._engine.news_of(store.location(path)), join(path, MARKER)
        boxes = None if region is None else [tuple(range(*ends) for ends in box) for box in region]

        def is_in_the_way(name: str, mark: Mark) -> bool:
            if name == self._commit:
                return False
            # There, adding to a marker that has just been deleted would bring its marks back.
            must_be_alone = mark.is_closing or store.swaps_absent_objects
            overlaps = region != [] and mark.covers(boxes)
            return overlaps or (must_be_alone and marker.is_moving(news, name, mark))

        for attempt in attempts(store.describe(key)):
            marks: Marks = {}
            stat = None
            if attempt or store.ignores_conditions:
                marks, stat = marker.wait_for_marks(store, path, news, is_in_the_way)
            marks = {name: mark for name, mark in marks.items() if not mark.is_closing}
            marks[self._commit] = _renewed(Mark(region, 0, "", 0, adds=adds))
            with contextlib.suppress(ConflictError), self._noting_doubt(store, path):
                _write(store, path, marks, fingerprint(stat))
                return

    def _change_all(self, change: Callable[[Mark], Mark]) -> None:
        """If it fails, others give up on us a little sooner or later."""
        for store, path, *_ in self._places:
            with contextlib.suppress(EngineError):
                marks, stat = marker.read_marks(store, path)
                if (ours := marks.get(self._commit)) and (changed := change(ours)) != ours:
                    content = marker.encode_marks(marks | {self._commit: changed})
                    with self._noting_doubt(store, path):
                        store.write(join(path, MARKER), content, expect=fingerprint(stat))


def _write(store: KeyValueStore, path: str, marks: Marks, expect: str | None) -> None:
    """It may have landed though its answer was lost, and all else waits for it."""
    try:
        store.write(join(path, MARKER), marker.encode_marks(marks), expect=expect)
    except (ConflictError, PermanentError):
        raise
    except StoreError:
        if _timeless(marker.read_marks(store, path)[0]) != _timeless(marks):
            raise


def _without_old_guards(marks: Marks) -> Marks:
    oldest = time.time() - _LATEST_ARRIVAL_SECONDS - MOST_SKEW_SECONDS
    return {name: mark for name, mark in marks.items() if not mark.is_guard or mark.time > oldest}


def _timeless(marks: Marks) -> Marks:
    """They may have been renewed since they were written."""
    return {name: replace(mark, time=0) for name, mark in marks.items()}


def _renewed(mark: Mark) -> Mark:
    machine, pid = marker.this_machine(), os.getpid()
    return replace(mark, time=time.time(), machine=machine, pid=pid, is_stopped=False)
