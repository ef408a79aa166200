"""The first few datasets of a source. Only metadata is read, and no plain file is opened."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from fsmount.paths.base import ArrayPath, DatasetPath
from fsmount.paths.stored import GroupPath
from fsmount.store.conventions.ome.members import LABELS
from fsmount.store.conventions.ome.plates import is_plate
from fsmount.store.drivers.files import formats
from fsmount.store.drivers.files.inside import VIEWS
from fsmount.store.drivers.files.stacks.series import STACK
from fsmount.store.errors import EngineError

_MOST_OPENED = 16
_MOST_AT_THE_TOP, _MOST_FURTHER_DOWN = 8, 3
_MOST_VARIABLES = 100
"""Telling whether a group is xarray's takes the metadata of every member."""


class Sight(NamedTuple):
    prefix: str
    """Its folder with a final slash, or nothing for the top."""
    path: DatasetPath
    of_files: tuple[str, ...] = ()
    """Folders that we make of the plain files in it, known by their names alone."""


def explore(top: DatasetPath) -> Iterator[Sight]:
    """Depth first until there is an array to show, and then broadly, for other kinds of data."""
    waiting: deque[tuple[Sight, str]] = deque()
    asked: set[str] = set()
    has_array = False

    def visit(prefix: str, path: DatasetPath) -> Sight:
        names, of_files = _inside(path, _MOST_FURTHER_DOWN if prefix else _MOST_AT_THE_TOP)
        sight = Sight(prefix, path, of_files)
        if has_array or isinstance(path, ArrayPath):
            waiting.extend((sight, name) for name in names)
        else:
            waiting.extendleft((sight, name) for name in reversed(names))
        return sight

    if isinstance(top, ArrayPath):
        yield Sight("", top)  # before any request, which might stall
        has_array = True
    with contextlib.suppress(EngineError):
        yield visit("", top)
    for _ in range(_MOST_OPENED):
        if not waiting:
            return
        parent, name = waiting.popleft()
        with contextlib.suppress(EngineError):
            if isinstance(child := parent.path.member(name), DatasetPath):
                has_array |= isinstance(child, ArrayPath)
                yield visit(f"{parent.prefix}{name}/", child)
            if _names_its_axes(child) and parent.prefix not in asked:
                asked.add(parent.prefix)
                yield from _as_variables(parent)


def _inside(path: DatasetPath, most: int) -> tuple[list[str], tuple[str, ...]]:
    """The members that are worth opening, and the folders that we make of its files."""
    if isinstance(path, ArrayPath):
        return [LABELS] * (path.key is not None and LABELS in path.members()), ()
    if not isinstance(path, GroupPath):
        return [], ()
    members = {name: blob for name, blob in path.members().items() if name.isprintable()}
    stored = (name for name, blob in members.items() if not (blob or path.lists_ours(name)))
    suffixes = formats.listed_suffixes()
    files = (name for name, blob in members.items() if blob and name.lower().endswith(suffixes))
    fit = (name + VIEWS for name in files if name[0] != "." and len(name.encode()) < 240)
    ours = [STACK] * (STACK in members and path.lists_ours(STACK)) + [*itertools.islice(fit, 1)]
    return [*itertools.islice(stored, 1 if is_plate(path.group) else most)], tuple(ours)


def _names_its_axes(path: object) -> bool:
    return isinstance(path, ArrayPath) and path.array.description.names_are_stated


def _as_variables(group: Sight) -> Iterator[Sight]:
    path = group.path
    if not isinstance(path, GroupPath) or len(path.members()) > _MOST_VARIABLES:
        return
    if found := path.as_variables():
        yield Sight(group.prefix, found)
        for name, array in found.variables.data.items():
            if name.isprintable():
                yield Sight(f"{group.prefix}{name}/", ArrayPath(found.source, array))
