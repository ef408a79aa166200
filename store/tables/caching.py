"""Looking in the cache for a value that can be made only under a reservation or a lock."""

from collections.abc import Hashable
from typing import Any

from fsmount.store.runtime.cache import Cache


class _NotCachedError(Exception):
    pass


def find_cached(cache: Cache, key: Hashable) -> Any | None:
    """The value if it is in memory, on disk or on its way."""

    def absent() -> Any:
        raise _NotCachedError

    try:
        return cache.get(key, absent) if cache.has(key, not_before=0) else None
    except _NotCachedError:
        return None
