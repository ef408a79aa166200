"""What reading an array has revealed of other programs' writes to it."""

import math
import time
from dataclasses import dataclass, field

MOST_SKEW_SECONDS = 900.0
"""How far a server's clock may be from ours. S3 refuses requests beyond this."""
USUAL_SKEW_SECONDS = 2.0
# A file's time comes from the kernel's coarse clock, and a server's is cut to whole seconds.
_LOCAL_TICK_SECONDS, _REMOTE_TICK_SECONDS = 0.01, 1.0


def as_monotonic(wall_ns: int) -> float:
    return time.monotonic() + (wall_ns - time.time_ns()) / 1e9


def surely_after(modified_ns: int, *, is_remote: bool) -> float:
    """A monotonic time that came before that write. A write in the future tells nothing."""
    moment = as_monotonic(modified_ns)
    return moment - USUAL_SKEW_SECONDS * is_remote if moment <= time.monotonic() else -math.inf


@dataclass(frozen=True)
class Redescription:
    """The metadata has changed, in a way that leaves the chunks readable."""

    old_was_true_at: float
    modified_ns: int
    found_at: float = field(default_factory=time.monotonic)


class News:
    """Meeting an object that is newer than what is cached is the cue that the cache is stale.

    Times are monotonic, and only rise.
    """

    def __init__(self) -> None:
        self.written_at = -math.inf
        """The latest that anything which we have met may have been written."""
        self.surely_written_at = -math.inf
        self.fetched_at = -math.inf
        self.is_undated = False
        """Its server says of no object when it was written, so none can be the cue."""
        self.absent_at = -math.inf
        """When a chunk was last found absent. It may have been deleted, which leaves no time."""
        self.absence_checked_at = -math.inf
        self.changed_at = -math.inf
        """When we last found it changed, or committed to it."""
        self.committed_at = -math.inf
        self.redescribed: Redescription | None = None
        self.beats: dict[str, tuple[float, float]] = {}
        """For commits in its marker: the time that each last gave, and since when it has."""
        self.waited_at = -math.inf
        """When a read last waited for a commit to end."""
        self.waited_for_others_at = -math.inf
        """The same, of another process's. Our own may be that of the reader itself."""
        self.modified: tuple[int, float] | None = None
        """The time to show for its files, and when that was worked out."""

    def note_fetched(self, modified_ns: int, *, is_remote: bool) -> None:
        self.fetched_at = now = time.monotonic()
        tick = _REMOTE_TICK_SECONDS if is_remote else _LOCAL_TICK_SECONDS
        self._note_written(min(as_monotonic(modified_ns) + tick, now))
        if (surely := surely_after(modified_ns, is_remote=is_remote)) > self.surely_written_at:
            self.surely_written_at = surely

    def note_kept(self, modified_ns: int) -> None:
        """Of an object that we only remember, so that nobody sends for a server without cause."""
        if (moment := as_monotonic(modified_ns)) <= time.monotonic():
            self._note_written(moment)

    def note_absence(self) -> None:
        self.absent_at = time.monotonic()

    def note_rewritten(self) -> None:
        self._note_written(time.monotonic())

    def note_redescribed(self, change: Redescription) -> None:
        self.redescribed = change

    def share_doubts_of(self, other: "News") -> None:
        """For an array that is read together with that one. A needless doubt costs one check."""
        self._note_written(other.written_at)
        self.fetched_at = max(self.fetched_at, other.fetched_at)
        self.absent_at = max(self.absent_at, other.absent_at)

    def _note_written(self, moment: float) -> None:
        if moment > self.written_at:  # not `max`: another thread can run after any call
            self.written_at = moment
