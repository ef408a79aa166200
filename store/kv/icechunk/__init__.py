"""Icechunk repositories. Recognising one must not import the library."""

import abc
import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote, unquote

from fsmount.store.kv.layer import Layer
from fsmount.store.kv.targets import Resolve
from fsmount.store.location import join
from fsmount.store.runtime.cache import Cache

ICECHUNK_BRANCH = "refs/branch.main/ref.json"
"""Format 1 has such a file for each branch."""
ICECHUNK_REPO = "repo"
"""Format 2 has all of its branches and tags in this one."""

HISTORY, BRANCHES, TAGS = ".history", ".branches", ".tags"
NOUNS = {HISTORY: "snapshot", BRANCHES: "branch", TAGS: "tag"}


class Revision(NamedTuple):
    """A branch, a tag or a snapshot."""

    kind: str
    """The folder that shows those of its kind."""
    name: str

    @classmethod
    def split(cls, path: str) -> "tuple[Revision, str]":
        """What a path within a repository begins with, and the rest."""
        kind, _, rest = path.partition("/")
        name, _, rest = rest.partition("/")
        return (cls(kind, unquote(name)), rest) if kind in NOUNS and name else (MAIN, path)

    @property
    def path(self) -> str:
        name = re.sub(r"^\.", "%2E", quote(self.name, safe=""))  # format 2 allows even `..`
        return "" if self == MAIN else join(self.kind, name)

    def __str__(self) -> str:
        return f"{NOUNS[self.kind]} {self.name}"


MAIN = Revision(BRANCHES, "main")


class RevisionStore(Layer):
    """One revision of a repository, or of a folder in it, which leads to the others."""

    folder: str
    """Its keys are those within this one."""

    @abc.abstractmethod
    def names_of(self, kind: str, not_before: float) -> set[str]:
        """Of the branches or the tags."""

    @abc.abstractmethod
    def at(self, revision: Revision) -> "RevisionStore":
        """The same folder there. It may be written if this may."""

    @abc.abstractmethod
    def follow_virtual_chunks(self, reach: Callable[[], Resolve], cache: Cache) -> None:
        """In every revision, as far as `reach` allows. Only the first call counts."""

    @abc.abstractmethod
    def share_writes(self, *, single_writer: bool) -> None:
        """As `allow_writes`, where the store around the repository has had that call.

        A refusal is not raised, but left to `why_read_only`.
        """
