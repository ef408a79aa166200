"""Following a path of links, from one file into another."""

from typing import NamedTuple

from fsmount.store.drivers.files.hdf5 import questions
from fsmount.store.drivers.files.hdf5.facts import Elsewhere, Facts
from fsmount.store.drivers.files.source_file import SourceFile

_MOST_EXTERNAL_LINKS = 16


class Found(NamedTuple):
    file: SourceFile
    facts: Facts


def find(file: SourceFile, path: bytes) -> Found | None:
    for _ in range(_MOST_EXTERNAL_LINKS):
        facts = file.parse(questions.look, path)
        if not isinstance(facts, Elsewhere):
            return facts and Found(file, facts)
        file, path = file.named(facts.file), facts.path
    raise file.refusal("its links to other files go round in a circle")
