"""Engine objects hold threads, locks and connections, so what travels is how to make them."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T", covariant=True)

_inherited: list[object] = []
"""A parent process's objects. Their finalizers would delete the parent's files, or hang."""


class PerProcess(Generic[T]):
    """`make(*arguments)`, made once in each process. Arguments that are handles are opened first.

    It pickles if `make` and the arguments do.
    """

    def __init__(self, make: Callable[..., T], *arguments: Any) -> None:
        self.make = make
        self.arguments = arguments
        self._made: dict[int, T] = {}
        self._locks: dict[int, threading.Lock] = {}

    @property
    def is_made(self) -> bool:
        return os.getpid() in self._made

    def get(self) -> T:
        process = os.getpid()
        if process not in self._made:
            with self._locks.setdefault(process, threading.Lock()):
                if process not in self._made:
                    _inherited.extend(self._made.values())
                    opened = [a.get() if isinstance(a, PerProcess) else a for a in self.arguments]
                    self._made = {process: self.make(*opened)}
        return self._made[process]

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self.make, *self.arguments)
