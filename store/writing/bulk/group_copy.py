"""Copying a group: all its arrays and files under one claim, with its own metadata last."""

import bisect
import functools
import itertools
import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fsmount.store.arrays import Array, Origin
from fsmount.store.drivers.blueprint import Blueprint
from fsmount.store.errors import ConflictError, NotWritableError
from fsmount.store.kv.base import KeyValueStore
from fsmount.store.kv.values import Stat
from fsmount.store.location import derive_key
from fsmount.store.writing.bulk.array_copy import ArrayCopy, most_block_bytes
from fsmount.store.writing.bulk.group_metadata import consolidated
from fsmount.store.writing.bulk.site import METADATA, Site

Division = list[tuple[int, str]]
"""For each stage: the most bytes in a block, and a digest of the pieces that follow from that.

The claim is read for every piece, so it must not grow with the group.
"""


class Member(NamedTuple):
    array: Array
    blueprint: Blueprint
    labels: Mapping[str, Blueprint]


class PlainObject(NamedTuple):
    store: KeyValueStore
    key: str
    stat: Stat


@dataclass
class GroupDesign:
    """Everything is by its path in the copy."""

    origin: Origin
    """Of the group itself."""
    documents: dict[str, bytes] = field(default_factory=dict)
    """Those of the groups. The one that makes the top a group comes last."""
    members: dict[str, Member] = field(default_factory=dict)
    objects: dict[str, PlainObject] = field(default_factory=dict)
    has_variables: bool = False
    """Of xarray's, which expects the metadata to be consolidated."""

    @property
    def whole_origin(self) -> Origin:
        origins = [self.origin, *(each.array.origin for each in self.members.values())]
        return replace(
            self.origin,
            sources=frozenset().union(*(each.sources for each in origins)),
            is_remote=any(each.is_remote for each in origins),
            modified_ns=max(each.modified_ns for each in origins),
        )


class _Stage(NamedTuple):
    parts: list[tuple[ArrayCopy, Any]]
    """Each array that has this stage, with its own division."""
    starts: list[int]
    """The number of each one's first piece, and then that of the first plain object."""
    digest: str


class GroupCopy:
    """Stage n is stage n of every member, so that small arrays are copied side by side."""

    def __init__(self, design: GroupDesign, store: KeyValueStore) -> None:
        self.origin, self._store, self._design = design.whole_origin, store, design
        self._arrays = [
            ArrayCopy(member.array, store, member.blueprint, member.labels, path)
            for path, member in sorted(design.members.items())
        ]
        self._objects = sorted(design.objects.items())
        inner = {key: v for each in self._arrays for key, v in each.documents.items()}
        self.documents = inner | design.documents
        versions = [(path, each.stat.fingerprint) for path, each in self._objects]
        keys = [each.fingerprint for each in self._arrays]
        self.fingerprint = derive_key(keys, versions, design.documents)
        self.locations = [store.location(), *(at for each in self._arrays for at in each.locations)]
        self._stages = functools.cache(self._divided)

    def divide(self) -> Division:
        most = most_block_bytes(self.origin.engine)
        return [(most, stage.digest) for stage in self._stages(most)]

    def pieces(self, division: Division, stage: int) -> Iterator[int]:
        for work, own in self._stage(division, stage).parts:
            yield from work.pieces(own, stage)
        yield from (each.stat.size for _, each in self._objects if stage == 0)

    def begin(self, site: Site) -> None:
        site.clear()

    def copy(
        self, division: Division, stage: int, number: int, *, before_writing: Callable[[], None]
    ) -> None:
        parts, starts, _ = self._stage(division, stage)
        if (at := bisect.bisect_right(starts, number) - 1) < len(parts):
            work, own = parts[at]
            work.copy(own, stage, number - starts[at], before_writing=before_writing)
        else:
            path, source = self._objects[number - starts[-1]]
            before_writing()
            self._store.write(path, source.store.stream(source.key, source.stat))

    def publish(self) -> None:
        """Only once every value is there, as a member can be opened by itself."""
        documents = consolidated(self.documents) if self._design.has_variables else self.documents
        *others, last = documents

        def write(key: str) -> None:
            self._store.write(key, documents[key])

        self.origin.engine.workers.run_all(write, others, waits=True)
        write(last)

    def require_only_arrays(self) -> None:
        """For a destination in an Icechunk repository."""
        if self._objects:
            raise NotWritableError(
                f"{self._store.url} holds only arrays, not {self._objects[0][0]}"
            )

    def replaces(self, key: str) -> bool:
        """Whether an object of an earlier dataset has its successor in this copy."""
        folder, name = posixpath.split(key)
        folders = itertools.accumulate(key.split("/"), posixpath.join)
        is_a_group = name in METADATA and folder in self._groups
        return (
            is_a_group
            or key in self._design.objects
            or any(f in self._design.members for f in folders)
        )

    @functools.cached_property
    def _groups(self) -> set[str]:
        return set(map(posixpath.dirname, self._design.documents))

    def _stage(self, division: Division, stage: int) -> _Stage:
        """Each worker plans the copy for itself."""
        most, digest = division[stage]
        if len(stages := self._stages(most)) != len(division) or stages[stage].digest != digest:
            raise ConflictError(
                "the group has changed since its copy began; overwrite starts again"
            )
        return stages[stage]

    def _divided(self, most_bytes: int) -> list[_Stage]:
        divided = [(work, work.divide(most_bytes)) for work in self._arrays]
        stages = []
        for stage in range(max((len(own) for _, own in divided), default=1)):
            parts = [(work, own) for work, own in divided if stage < len(own)]
            counts = (sum(1 for _ in work.pieces(own, stage)) for work, own in parts)
            digest = derive_key(self.fingerprint, [own[stage] for _, own in parts])
            stages.append(_Stage(parts, [0, *itertools.accumulate(counts)], digest))
        return stages
