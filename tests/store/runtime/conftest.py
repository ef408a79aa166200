import contextlib

import pytest

from fsmount.store.runtime import cache, evidence, jobs
from fsmount.store.runtime.spill import SpillArea
from fsmount.store.runtime.workers import Workers


class Clock:
    """Moves only when it is told to."""

    now = 0.0

    def monotonic(self):
        return self.now

    time = monotonic

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    made = Clock()
    for module in (cache, evidence, jobs):
        monkeypatch.setattr(module, "time", made)
    return made


@pytest.fixture
def workers():
    with contextlib.closing(Workers(patience=600)) as made:
        yield made


@pytest.fixture
def new_spill(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda size: stack.enter_context(
            contextlib.closing(SpillArea(tmp_path / "spill", size))
        )
