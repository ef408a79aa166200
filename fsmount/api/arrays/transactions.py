"""`fsmount.transaction`: which commit a write belongs to, in whichever thread it is made."""

import contextlib
import contextvars
import os
import threading
from collections.abc import Iterator

from fsmount.api.arrays.writing import Writes
from fsmount.api.errors import UsageError

_joined: contextvars.ContextVar["Transaction | None"] = contextvars.ContextVar(
    "joined", default=None
)
_open: dict["Transaction", int] = {}
"""Each with the thread that opened it."""


class Transaction:
    """What `fsmount.transaction()` yields, so that other threads can take part."""

    def __init__(self) -> None:
        self._writes = Writes()
        self._process = os.getpid()
        self._blocks: list[None] = []
        """An entry for each `join` under way."""

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Make this block's writes part of the transaction. If it raises, nothing is committed."""
        if self._process != os.getpid():
            raise UsageError("a transaction cannot be joined from another process")
        token = _joined.set(self)
        self._blocks.append(None)
        try:
            yield
        except BaseException as error:
            self._writes.spoil(error)
            raise
        finally:
            self._blocks.pop()
            _joined.reset(token)


@contextlib.contextmanager
def transaction() -> Iterator[Transaction]:
    """Commit the block's writes together at its end, or none of them if it raises.

    Until then nobody sees them, not even reads in the block. An inner block joins the outer one.
    Another thread takes part with `join`.
    """
    if outer := _own():
        with outer.join():
            yield outer
        return
    _open[new := Transaction()] = threading.get_ident()
    try:
        with new.join():
            yield new
        if new._blocks:
            new._writes.spoil(UsageError("its block ended while another thread was still in it"))
        new._writes.commit()
    finally:
        del _open[new]
        new._writes.discard()


def joined_writes(name: str) -> Writes | None:
    """Of the caller's transaction. None if its write is to be a commit of its own.

    Nothing says whom a thread works for. So while a transaction is open, a worker that has joined
    none may be doing part of it, and neither its write nor the rest can be committed.
    """
    if own := _own():
        return own._writes
    me = threading.current_thread()
    others = [each for each, opener in list(_open.items()) if opener != me.ident and each._blocks]
    others = [each for each in others if each._process == os.getpid()]
    if not others or me is threading.main_thread():
        return None
    refusal = UsageError(
        f"{name}: thread {me.name} wrote outside a transaction that another thread has open; "
        "put the write in `with transaction.join():`, or in a `fsmount.transaction()` of its own"
    )
    for each in others:
        each._writes.spoil(refusal)
    raise refusal


def _own() -> Transaction | None:
    joined = _joined.get()
    return joined if joined and joined._process == os.getpid() else None
