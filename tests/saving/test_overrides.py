"""The sweep that ends names' temporary meanings."""

import math
from types import SimpleNamespace

import pytest

from fsmount.fuse.inodes import InodeTable
from fsmount.saving.drafts import overrides
from fsmount.saving.drafts.overrides import Override, Overrides, Saved
from fsmount.tree.nodes import Folder

FOLDER = InodeTable(Folder()).root
PAST = -math.inf


class Names(Overrides):
    """The test calls `sweep`, in place of the workers' thread."""

    def __init__(self):
        super().__init__(SimpleNamespace(repeat=lambda _, __, task: setattr(self, "sweep", task)))
        self.failing = set()

    def expire(self, override):
        if override.name in self.failing:
            raise TypeError("the cause")
        self.remove(override)

    def add(self, name, kind=Override, *more, **settings):
        self.put(override := kind(FOLDER, name, *more, **settings))
        return override

    def left(self):
        return [override.name for override in self.all()]


@pytest.fixture
def names():
    return Names()


def test_an_expiry_that_raises_stops_no_other_and_is_tried_again(names, caplog):
    for name in ("before", "broken", "after"):
        names.add(name, expires_at=PAST)
    names.add("lasting")
    names.failing.add("broken")
    names.sweep()
    assert names.left() == ["broken", "lasting"]
    assert "expiring /broken failed" in caplog.text
    assert "TypeError: the cause" in caplog.text
    names.failing.clear()
    names.sweep()
    assert names.left() == ["lasting"]


def test_only_the_latest_saved_files_are_kept(names, monkeypatch):
    monkeypatch.setattr(overrides, "_MOST_SAVED_FILES", 2)
    names.add("draft")
    for name in "abca":
        names.add(name, Saved, None, "key")
    names.sweep()
    assert names.left() == ["draft", "c", "a"]


def test_a_superseded_override_cannot_touch_its_successor(names):
    old, new = names.add("a"), names.add("a")
    names.remove(old)
    names.put(Override(FOLDER, "a"), instead_of=old)
    assert names.get(FOLDER, "a") is new
