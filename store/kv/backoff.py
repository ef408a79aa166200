"""Trying a compare-and-swap again after losing to another writer."""

import random
import time
from collections.abc import Iterator

from fsmount.store.errors import StoreError

_MOST_ATTEMPTS = 200
_LONGEST_PAUSE_SECONDS = 0.25


def attempts(address: str, *, first_pause: float = 0.002) -> Iterator[int]:
    """Pauses between them, and raises after the last."""
    for attempt in range(_MOST_ATTEMPTS):
        yield attempt
        time.sleep(random.uniform(0, min(first_pause * attempt**2, _LONGEST_PAUSE_SECONDS)))
    raise StoreError(f"{address} changes too often to be written")
