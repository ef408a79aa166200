"""The states of a save, whether of a whole file or in place. docs/saving.md has this table."""

import enum


class State(enum.Enum):
    WRITING = "writing"
    """Some of what was written is not in the store."""
    WAITING = "waiting"
    """Closed, and its program may yet reopen, rename or sync it."""
    SAVED = "saved"
    """All that was written is in the store, or in the journal."""
    REFUSED = "refused"
    """Set aside, as it does not fit. Later writes may mend it."""
    SPOILED = "spoiled"
    """Set aside for good: it may look whole without being so."""
    DROPPED = "dropped"
    """Its program removed it, so it goes nowhere."""


class Event(enum.Enum):
    WRITE = "write"
    CLOSE = "last close"
    COMMIT = "commit"
    MISFIT = "misfit"
    FAILURE = "failure"
    UNLINK = "unlink"


_WRITING, _WAITING, _SAVED, _REFUSED, _SPOILED, _DROPPED = State
_ROWS = {
    # write, last close, commit, misfit, failure, unlink
    _WRITING: (_WRITING, _WAITING, _SAVED, _REFUSED, _SPOILED, _DROPPED),
    _WAITING: (_WRITING, _WAITING, _SAVED, _REFUSED, _SPOILED, _DROPPED),
    _SAVED: (_WRITING, _SAVED, None, None, _SPOILED, _DROPPED),
    _REFUSED: (_WRITING, _REFUSED, None, None, _SPOILED, _DROPPED),
    _SPOILED: (_SPOILED, _SPOILED, None, None, _SPOILED, _DROPPED),
    _DROPPED: (_DROPPED, _DROPPED, None, None, _DROPPED, _DROPPED),
}
TRANSITIONS = {
    (state, event): after
    for state, row in _ROWS.items()
    for event, after in zip(Event, row, strict=True)
    if after
}
"""What is absent cannot happen: only a save with something uncommitted is ever staged."""
