"""Handles that the kernel has released, and that may still have something to commit.

close(2) does not wait for the release, so whatever comes next has to.
"""

import functools
import math
import threading
import time
from collections.abc import Callable

from fsmount.store.runtime.jobs import Job, current_job
from fsmount.tree.held import Handle


class Closing:
    def __init__(self) -> None:
        self._jobs: dict[Handle, Job | None] = {}
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._jobs)

    def begin(self, handle: Handle) -> Callable[[], None]:
        """Call before any later request is taken. Run the result in a thread."""

        def release() -> None:
            self._jobs[handle] = current_job()
            try:
                handle.release()
            finally:
                with self._changed:
                    del self._jobs[handle]
                    self._changed.notify_all()

        self._jobs[handle] = None
        return release

    def wait(
        self, matters: Callable[[Handle], bool] = lambda _: True, *, at_most: float = math.inf
    ) -> None:
        """For the handles that are closing now, not for later ones."""
        deadline = time.monotonic() + at_most
        awaited = list(filter(matters, list(self._jobs)))

        def is_over() -> bool:
            return self._jobs.keys().isdisjoint(awaited) or time.monotonic() >= deadline

        wait = functools.partial(self._changed.wait_for, is_over)
        with self._changed:
            current_job().wait_on(wait, lambda: filter(None, map(self._jobs.get, awaited)))
