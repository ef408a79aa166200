"""The life of one mount: open the source, attach to the kernel, serve, and wind down."""

import contextlib
import logging
import mmap
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import trio

from fsmount import mount_table
from fsmount.config.mount_file import MountPlan
from fsmount.config.options import Options
from fsmount.errors import UsageError
from fsmount.fuse import kernel, logs, tuning, unmounting
from fsmount.fuse.filesystem import Filesystem
from fsmount.paths.base import Source
from fsmount.paths.mount_file import MountFilePath
from fsmount.paths.stored import open_source, top_of
from fsmount.saving.operations import Saving
from fsmount.saving.writers import Writer
from fsmount.store.errors import PendingCommitError
from fsmount.store.kv.opening import url_of
from fsmount.store.location import public_url
from fsmount.store.runtime.jobs import Job
from fsmount.tree.folders import DatasetFolder, MountFileFolder
from fsmount.tree.root import Root

log = logging.getLogger(__name__)

STATUS_VERSION = 1
_OPENING_SECONDS = 3.0


class Daemon:
    """A mount must not appear before it can answer, nor go while it still owes a commit."""

    _files: Filesystem

    def __init__(self, plan: MountPlan, point: Path, *, foreground: bool) -> None:
        """Raises, with nothing mounted, unless something can be served."""
        tuning.recycle_buffers()
        self.warnings: list[str] = []
        self._plan = plan
        self._point = point
        self._options = options = plan.options
        self._title = public_url(plan.source)
        self._started = time.time()
        self._sources: list[Source] = []
        self._mount_file: MountFilePath | None = None
        self._device: str | None = None
        self._engine = options.new_engine()
        self._saving = Saving(
            self._engine,
            lambda inode: self._files.folder(inode),
            kernel.drop_pages,
            lambda thread: Writer.of_thread(thread, self._device),
        )
        try:
            self.log_path = path = logs.log_path(options.state_dir, point)
            self._recent = logs.start_logging(path, to_terminal=foreground, debug=options.debug)
            root = Root(self._title, self._open_top(), self._engine.workers)
            self._files = Filesystem(root, options, self._engine, self.status, self._saving)
            self._operations = kernel.Operations(self._files)
            self._attach()
        except BaseException:
            self._engine.close()
            raise

    def run(self, on_ready: Callable[[], None]) -> None:
        """Raises `PendingCommitError`, once unmounted, if a store has not taken every commit."""
        log.info("serving %s at %s", self._title, self._point)
        try:
            trio.run(self._serve, on_ready)
        finally:
            kernel.detach()
            self._saving.drain()
            self._engine.close()
            log.info("unmounted")
        if unfinished := unmounting.describe_unfinished(self.status()):
            raise PendingCommitError(unfinished)

    def status(self) -> dict[str, Any]:
        engine, cache = self._engine, self._engine.cache
        traffic = Counter(dict.fromkeys(("requests", "bytes_read", "bytes_written"), 0))
        for source in list(self._sources):
            counts = dict(source.catalog.store.traffic)
            if (size := counts.pop("disk_cache_size", None)) is not None:  # a limit, not a count
                traffic["disk_cache_size"] = max(size, traffic["disk_cache_size"])
            traffic.update(counts)
        served, lookups = self._operations.bytes_served, cache.hits + cache.misses
        hit_rate = cache.hits / lookups if lookups else None
        cost = traffic["bytes_read"] / served if served else None
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        return {
            "version": STATUS_VERSION,
            "source": self._title,
            "datasets": self._mount_file.status() if self._mount_file else {},
            "writable": self._options.can_write,
            "pid": os.getpid(),
            "pid_namespace": unmounting.pid_namespace(),
            "started": self._started,
            "timeout": self._options.timeout,
            "state_dir": str(self._options.state_dir),
            "log": str(self.log_path),
            "memory": {"budget": engine.memory, "cached": cache.used, "resident": resident},
            "spill": {"size": engine.spill.capacity, "used": engine.spill.used},
            "cache": {"hits": cache.hits, "misses": cache.misses, "hit_rate": hit_rate},
            "traffic": {**traffic, "bytes_served": served, "fetched_per_served": cost},
            "commits": self._saving.status(),
            "waiting": self._operations.waiting(),
            "errors": list(self._recent.records),
        }

    def _open_top(self) -> Callable[[], DatasetFolder]:
        plan = self._plan
        if not plan.datasets:
            tuning.keep_pandas_out()  # only a mount file can name functions, which might want it
            source = Job().run(lambda: self._open_source(plan.source, plan.options))
            return lambda: DatasetFolder(top_of(source))
        self._mount_file = MountFilePath(plan.datasets, self._open_source)
        self._mount_file.modified_ns = os.stat(plan.source).st_mtime_ns
        top = MountFileFolder(self._mount_file)
        self.warnings = top.open_all(self._engine.workers, _OPENING_SECONDS)
        return lambda: top

    def _open_source(self, path_or_url: str, options: Options) -> Source:
        _check_apart(path_or_url, self._point)
        source = open_source(path_or_url, options, self._engine)
        if options.can_write:
            self._saving.recover(source)
        self._sources.append(source)
        return source

    async def _serve(self, on_ready: Callable[[], None]) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(self._stop_on_signal)
            nursery.start_soon(self._announce, on_ready)
            await kernel.serve()
            nursery.cancel_scope.cancel()

    async def _announce(self, on_ready: Callable[[], None]) -> None:
        await self._operations.initialised.wait()
        await trio.sleep(0.01)  # the kernel sets its own limits as it takes our first reply
        if mount := mount_table.mount_at(self._point):
            tuning.widen_requests(mount)
        on_ready()

    async def _stop_on_signal(self, task_status: trio.TaskStatus[None]) -> None:
        """The first signal waits for commits, as an unmount does. A second ends that wait."""
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            task_status.started()
            await anext(signals)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._stop_after_commits)
                async for _ in signals:
                    kernel.stop()

    async def _stop_after_commits(self) -> None:
        wait = unmounting.wait_for_commits
        await trio.to_thread.run_sync(wait, self.status, log.info, abandon_on_cancel=True)
        kernel.stop()

    def _attach(self) -> None:
        name = mount_table.source_name(self._plan.source)
        name = name.replace("\\", "\\\\").replace(",", "\\,")  # libfuse splits at commas
        mount_options = {f"fsname={name}", "subtype=fsmount"}
        if self._options.can_write:
            unmounting.send_umount_to_our_helper(self._point)
        else:
            mount_options.add("ro")
        if self._options.allow_other:
            mount_options |= {"allow_other", "default_permissions"}
        with _captured_stderr() as complaint:
            try:
                kernel.attach(self._operations, str(self._point), mount_options)
            except RuntimeError as error:
                raise UsageError(f"cannot mount {self._point}: {complaint() or error}") from None
        self._device = getattr(mount_table.mount_at(self._point), "device", None)


def _check_apart(path_or_url: str, point: Path) -> None:
    """A daemon that touches its own mount can deadlock."""
    local = url_of(path_or_url) if "://" in path_or_url else path_or_url
    if "://" not in local:
        path = mount_table.resolve(local)
        if point.is_relative_to(path):
            raise UsageError(f"mount point {point} is inside the source")
        if path.is_relative_to(point):
            raise UsageError(f"the source is inside the mount point {point}")


@contextlib.contextmanager
def _captured_stderr() -> Iterator[Callable[[], str]]:
    """libfuse and fusermount3 give their reasons only there."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lambda: os.fsdecode(b" ".join(os.pread(file.fileno(), 4096, 0).split()))
        finally:
            os.dup2(original, 2)
            os.close(original)
