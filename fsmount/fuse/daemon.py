"""The life of one mount: open the source, attach to the kernel, serve, and wind down."""

import contextlib
import enum
import logging
import mmap
import os
import queue
import signal
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from fsmount import mount_table
from fsmount.config.mount_file import MountPlan
from fsmount.config.options import Options
from fsmount.errors import UsageError
from fsmount.fuse import kernel, logs, tuning, unmounting
from fsmount.fuse.connection import Connection
from fsmount.fuse.filesystem import Filesystem
from fsmount.fuse.protocol import Feature
from fsmount.paths.base import Source
from fsmount.paths.history import top_with_history
from fsmount.paths.mount_file import MountFilePath
from fsmount.paths.opening import open_source
from fsmount.saving.operations import Saving
from fsmount.saving.processes.writers import Caller, Writer
from fsmount.store.errors import PendingCommitError
from fsmount.store.kv.opening import url_of
from fsmount.store.location import derive_key, public_url
from fsmount.store.runtime.jobs import Job
from fsmount.store.runtime.spill import Room
from fsmount.store.runtime.workers import start_thread
from fsmount.tree.folders import DatasetFolder, MountFileFolder
from fsmount.tree.held import Inode
from fsmount.tree.nodes import Folder
from fsmount.tree.root import Root

log = logging.getLogger(__name__)

STATUS_VERSION = 1
_OPENING_SECONDS = 3.0


class _Event(enum.Enum):
    READY = enum.auto()
    SIGNAL = enum.auto()
    STOP = enum.auto()


class Daemon:
    """A mount must not appear before it can answer, nor go while it still owes a commit."""

    _files: Filesystem
    _connection: Connection

    def __init__(self, plan: MountPlan, point: Path, *, foreground: bool) -> None:
        """Raises, with nothing mounted, unless something can be served."""
        tuning.recycle_buffers()
        tuning.allow_many_descriptors()
        tuning.freeze_loaded_objects()
        self.warnings: list[str] = []
        self._plan = plan
        self._point = point
        self._options = options = plan.options
        self._title = public_url(plan.source)
        self._started = time.time()
        self._sources: list[Source] = []
        self._mount_file: MountFilePath | None = None
        self._device: str | None = None
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()  # safe in a signal handler
        self._engine = options.new_engine()
        mount = derive_key(url_of(plan.source), options.endpoint and public_url(options.endpoint))
        room = Room(self._engine.spill.folder, options.spill_size)
        self._saving = Saving(self._engine, mount, room, self)
        try:
            scratch = self._engine.sharing.scratch
            self.log_path = path = scratch and logs.log_path(scratch, point)
            self._recent = logs.start_logging(path, to_terminal=foreground, debug=options.debug)
            root = Root(self._title, self._open_top(), self._engine.workers)
            self._files = Filesystem(root, options, self._engine, self, self._saving)
            if options.can_write:
                for warning in Job(options.timeout).run(self._saving.resume):
                    log.warning("%s", warning)
                    self.warnings.append(warning)
            self._attach()
        except BaseException:
            self._engine.close()
            raise

    def run(self, on_ready: Callable[[], None]) -> None:
        """Raises `PendingCommitError`, once unmounted, if a store has not taken every commit."""
        log.info("serving %s at %s", self._title, self._point)
        try:
            self._serve(on_ready)
        finally:
            self._connection.unmount()
            self._saving.drain()
            self._engine.close()
            log.info("unmounted")
        if unfinished := unmounting.describe_unfinished(self.status()):
            raise PendingCommitError(unfinished)

    def folder(self, inode: Inode) -> Folder:
        return self._files.folder(inode)

    def inode_at(self, path: str) -> Inode:
        return self._files.inode_at(path)

    def drop_pages(self, inode: Inode) -> None:
        self._connection.drop_pages(inode.number)

    def drop_name(self, folder: Inode, name: str) -> None:
        self._connection.drop_name(folder.number, name)

    def writer_of(self, caller: Caller) -> Writer:
        return Writer.of(caller, self._device)

    def log(self, caller: Caller) -> dict[str, Any]:
        stores = [each.catalog.store for each in (*self._sources, *self._saving.commits.sources)]
        return {"commits": self._saving.log(stores)}

    def undo(self, commit: str | None, caller: Caller) -> dict[str, Any]:
        return self._saving.undo(commit, caller)

    def finish(self, caller: Caller) -> dict[str, Any]:
        """Before an unmount, so that it can say what became of the saves that were waiting."""
        if self._is_an_owner(caller):
            self._saving.finish_waiting()
        return {}

    def status(self, caller: Caller | None = None) -> dict[str, Any]:
        """Other users are shown only their own saves and errors."""
        report = self._whole_status()
        if caller and not self._is_an_owner(caller):
            commits = report["commits"]
            for part, name in ((report, "errors"), (report, "denied"), (commits, "refused")):
                part[name] = [each for each in part[name] if each.get("uid") == caller.uid]
            commits["pending"] = [e for e in commits["pending"] if e.get("uid") == caller.uid]
        return report

    def origin(self, caller: Caller) -> dict[str, Any]:
        """What another process needs to read what we show. A URL may hold a password."""
        if caller.uid not in (0, os.getuid()):
            return {"error": "only whoever mounted it may ask for its source; name that instead"}
        plan, options = self._plan, self._options.for_another_reader()
        server = None
        if self._mount_file is None:
            server = (store := self._sources[0].catalog.store).location().server
            # Our own environment may have chosen these.
            options = {
                k: v for k, v in store.settings.items() if k in ("endpoint", "region")
            } | options
        elif not os.path.exists(plan.source) or (
            os.stat(plan.source).st_mtime_ns != self._mount_file.modified_ns
        ):
            return {"error": f"{plan.source} has changed since it was mounted; mount it again"}
        return {"source": plan.source, "options": options, "server": server}

    def _is_an_owner(self, caller: Caller) -> bool:
        return caller.uid in (0, os.getuid(), self._options.uid)

    def _whole_status(self) -> dict[str, Any]:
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
        saves = self._saving.commits.room.used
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
            "host": self._options.host,
            "log": str(self.log_path or os.devnull),
            "memory": {"budget": engine.memory, "cached": cache.used, "resident": resident},
            "spill": {"size": engine.spill.capacity, "used": engine.spill.used + saves},
            "cache": {"hits": cache.hits, "misses": cache.misses, "hit_rate": hit_rate},
            "traffic": {**traffic, "bytes_served": served, "fetched_per_served": cost},
            "commits": self._saving.status(),
            "waiting": self._operations.requests.waiting(),
            "errors": list(self._recent.records),
            "denied": list(self._recent.denials),
        }

    def _open_top(self) -> Callable[[], DatasetFolder]:
        plan = self._plan
        if not plan.datasets:
            tuning.keep_pandas_out()  # only a mount file can name functions, which might want it
            source = Job().run(lambda: self._open_source(plan.source, plan.options))
            return lambda: DatasetFolder(top_with_history(source))
        self._mount_file = MountFilePath(plan.datasets, self._open_source)
        self._mount_file.modified_ns = os.stat(plan.source).st_mtime_ns
        top = MountFileFolder(self._mount_file)
        self.warnings += top.open_all(self._engine.workers, _OPENING_SECONDS)
        return lambda: top

    def _open_source(self, path_or_url: str, options: Options) -> Source:
        _check_apart(path_or_url, self._point)
        source = open_source(path_or_url, options, self._engine)
        if options.can_write:
            self.warnings += self._saving.recover(source)
            source.family.on_open = self._saving.commits.sources.append
        self._sources.append(source)
        return source

    def _serve(self, on_ready: Callable[[], None]) -> None:
        """This thread watches over the requests, which another takes from the kernel."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._events.put(_Event.SIGNAL))
        listening = self._stop_after("listening", self._listen)
        self._engine.workers.repeat("shedding inodes", kernel.SHEDDING_SECONDS, self._shed_inodes)
        tuning.prefer_huge_pages(self._engine.memory)
        trim = tuning.HeapTrimmer(self._engine.memory)
        self._engine.workers.repeat("trimming the heap", tuning.TRIMMING_SECONDS, trim)
        requests, is_signalled = self._operations.requests, False
        while (event := self._next_event(requests.watch())) is not _Event.STOP:
            if event is _Event.READY:
                if self._connection.mount:
                    tuning.widen_read_ahead(self._connection.mount)
                on_ready()
            elif event is _Event.SIGNAL:
                # The first signal waits for commits, as an unmount does. A second ends that wait.
                if is_signalled:
                    break
                is_signalled = True
                self._stop_after("stopping", self._wait_for_commits)
        self._operations.is_stopping = True
        while requests:
            requests.cancel_reads()
            time.sleep(min(requests.watch(), 0.01))
        if listening.done():
            listening.result()

    def _listen(self) -> None:
        messages, take = self._connection.messages(), self._operations.take
        for message in messages:
            take(message)
            if self._operations.is_initialised:
                self._events.put(_Event.READY)
                break
        for message in messages:
            take(message)

    def _next_event(self, seconds: float) -> _Event | None:
        with contextlib.suppress(queue.Empty):
            return self._events.get(timeout=seconds)
        return None

    def _stop_after(self, name: str, work: Callable[[], None]) -> Future[None]:
        outcome = start_thread(name, work)
        outcome.add_done_callback(lambda _: self._events.put(_Event.STOP))
        return outcome

    def _wait_for_commits(self) -> None:
        try:
            unmounting.wait_for_commits(self.status, log.info)
        except Exception:
            log.exception("cannot wait for commits")

    def _shed_inodes(self) -> None:
        for inode in self._files.inodes.surplus():
            assert inode.parent
            self._connection.drop_name(inode.parent.number, inode.name)

    def _attach(self) -> None:
        options, features = self._options, kernel.FEATURES
        if options.can_write:
            features |= Feature.FLOCK_LOCKS  # a save takes a new inode, and the kernel locks those
            unmounting.send_umount_to_our_helper(self._point)
        # Not always: libtiff would map the files that bypass the page cache to avoid read-ahead.
        if options.direct_io or any(each.options.direct_io for each in self._plan.datasets):
            features |= Feature.DIRECT_IO_ALLOW_MMAP
        self._connection = Connection(
            self._point,
            mount_table.source_name(self._plan.source),
            read_only=not options.can_write,
            allow_other=options.allow_other,
        )
        self._operations = kernel.Operations(self._files, self._connection.send, features)
        self._device = getattr(self._connection.mount, "device", None)


def _check_apart(path_or_url: str, point: Path) -> None:
    """A daemon that touches its own mount can deadlock."""
    local = url_of(path_or_url) if "://" in path_or_url else path_or_url
    if "://" not in local:
        path = mount_table.resolve(local)
        if point.is_relative_to(path):
            raise UsageError(f"mount point {point} is inside the source")
        if path.is_relative_to(point):
            raise UsageError(f"the source is inside the mount point {point}")
