"""The one write that makes a commit, and what becomes of its files if that fails."""

import contextlib
from collections.abc import Iterable

from fsmount.store.errors import ConflictError, EngineError, PermanentError, StoreError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.runtime.jobs import Job, current_job


class InDoubtError(StoreError):
    """The commit may have been made, so its files must stay."""


def claim(store: KeyValueStore, key: str, data: bytes) -> bool:
    """False if another writer's commit has that name."""
    current_job().check()  # a caller that gave up has been told that nothing changed
    try:
        store.create(key, data)
    except StoreError as error:  # the write may have landed, and then collided with its own retry
        found = None
        with contextlib.suppress(EngineError):
            found = Job(current_job().patience).run(lambda: store.read(key))
        if found:
            return bytes(found.data) == data
        if isinstance(error, PermanentError):
            raise
        if isinstance(error, ConflictError):
            return False
        raise in_doubt(error) from None
    return True


def in_doubt(cause: object) -> InDoubtError:
    return InDoubtError(
        f"{cause}; the commit may have been made, so look at the table before trying again"
    )


def discard(store: KeyValueStore, keys: Iterable[str]) -> None:
    """Files that no commit names. Any that stay do no harm."""
    with contextlib.suppress(EngineError):
        for key in keys:
            store.delete(key)
