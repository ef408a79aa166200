"""When cached facts stop counting."""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable

_MOST_NAMES = 10_000


class Expiries:
    """For each name, the monotonic time since which a cached fact must have been true.

    A mount can meet millions of names. Expiring too much only costs a check, so the oldest names
    are forgotten, and their times then apply to all.
    """

    def __init__(self) -> None:
        self._moments: OrderedDict[Hashable, float] = OrderedDict()
        self._for_all = -math.inf
        self._lock = threading.Lock()

    def not_before(self, names: Iterable[Hashable]) -> float:
        # `_for_all` is read last, as it rises before a name is forgotten.
        return max([*(self._moments.get(name, -math.inf) for name in names), self._for_all])

    def expire(self, names: Iterable[Hashable], moment: float) -> None:
        with self._lock:
            for name in names:
                self._moments[name] = max(moment, self._moments.get(name, -math.inf))
                self._moments.move_to_end(name)
            while len(self._moments) > _MOST_NAMES:
                self._for_all = max(self._for_all, next(iter(self._moments.values())))
                self._moments.popitem(last=False)

    def expire_all(self, moment: float) -> None:
        with self._lock:
            self._for_all = max(self._for_all, moment)
