"""Following a path of links, from one file into another."""

import posixpath
from collections.abc import Collection
from typing import NamedTuple

from fsmount.store.drivers.files.hdf5 import questions
from fsmount.store.drivers.files.hdf5.facts import DatasetFacts, Elsewhere, Facts, GroupFacts
from fsmount.store.drivers.files.source_file import SourceFile

_MOST_EXTERNAL_LINKS = 16
_MOST_WATCHED = 100


class Found(NamedTuple):
    file: SourceFile
    facts: Facts


def find(file: SourceFile, path: bytes) -> Found | None:
    for _ in range(_MOST_EXTERNAL_LINKS):
        facts = file.parse(questions.look, path)
        if not isinstance(facts, Elsewhere):
            return Found(file, facts) if facts else None
        file, path = linked_file(file, facts.file), facts.path
    raise file.refusal("its links to other files go round in a circle")


def members_of(file: SourceFile, path: str) -> Collection[str]:
    found = find(file, path.encode())
    return found.facts.children if found and isinstance(found.facts, GroupFacts) else ()


def dataset_at(file: SourceFile, path: str) -> tuple[SourceFile, DatasetFacts]:
    if not ((found := find(file, path.encode())) and isinstance(found.facts, DatasetFacts)):
        raise file.refusal(f"it has no dataset {path}")
    return found.file, found.facts


def linked_file(file: SourceFile, name: str) -> SourceFile:
    """As in libhdf5, a file that is not at its absolute path is looked for beside this one."""
    if name.startswith("/"):
        is_on_a_disk = file.url.startswith("/")
        catalog, key = file.reach.resolve(name, file.url) if is_on_a_disk else (None, "")
        if not (catalog and catalog.stat(key)):
            name = posixpath.basename(name)
    return watched(file, name)


def watched(file: SourceFile, name: str) -> SourceFile:
    """The file that it names. An open checks the first few of these, as it does the source."""
    other, known = file.named(name), file.other_halves
    other.other_halves = known
    is_worth_it = len(known) < _MOST_WATCHED and not other.store.waits
    if is_worth_it and all(each.identity != other.identity for each in known):
        known.append(other)
    return other
