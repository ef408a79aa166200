"""What a path leads to, and how to go on from there."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Protocol, Self, TypeVar

from fsmount.config.options import Options
from fsmount.errors import NoSuchPathError
from fsmount.paths import relabel
from fsmount.paths.array_views import apply_view
from fsmount.store.arrays import Array
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.placement import Placement, lies_over, placement_of
from fsmount.store.catalog import Catalog
from fsmount.store.conventions.ome.members import LABELS, takes_labels
from fsmount.store.drivers.blob import Blob
from fsmount.store.drivers.files.source_file import Reach
from fsmount.store.errors import ViewError
from fsmount.store.location import OURS, is_plain_name, join
from fsmount.store.runtime.jobs import JobLock

_LONGEST_NAME = 4096  # no path is longer, and `int` refuses more than 4300 digits


class Family:
    """A source, and those that are found within it: repositories, branches and tags."""

    def __init__(self) -> None:
        self.members: dict[str, Source] = {}
        """By URL."""
        self.on_open: Callable[[Source], None] = lambda source: None
        """Called for each that is found, before it is used."""
        self.lock = JobLock()
        self.reaches: dict[Catalog, Reach] = {}


@dataclass(frozen=True)
class Source:
    """One opened store, and the options that apply to it."""

    catalog: Catalog
    options: Options
    family: Family = field(default_factory=Family, compare=False)
    is_file: bool = False
    """The store's top is a file, and the dataset is inside that."""
    recheck: Callable[[], None] | None = field(default=None, compare=False)
    """Of what is inside a file: sees, before an open, whether the file is still that version."""


class DatasetPath:
    """`raw/z_0-10/bin_2` must mean the same in a mount, a mount file and Python, so all use this.

    A name leads to a member, which is stored there, or else to a view. These are cheap snapshots.
    """

    source: Source | None = None
    key: str | None = None
    """Its folder in the source's store. A view has none."""
    modified_ns = 0
    is_table = is_column = False
    """Asking by class would import pyarrow, which a source without tables should be spared."""

    unlisted: "Mapping[str, Callable[[], DatasetPath]]" = MappingProxyType({})
    """Folders of ours, which a stored member of that name hides."""

    def members(self) -> Mapping[str, Blob | None]:
        """Those to list, in order: plain objects, and None for datasets, which stay unopened."""
        return {}

    def member(self, name: str) -> "DatasetPath | Blob | None":
        """Listed or not."""
        return None

    def lists_dataset(self, name: str) -> bool:
        """Whether `member` surely gives one, without reading anything about that member."""
        return False

    def view(self, name: str) -> "DatasetPath":
        """Raises `NoSuchPathError` or `ViewError`, saying why."""
        raise NoSuchPathError("there is no such dataset")

    def find(self, name: str) -> "DatasetPath | Blob | None":
        """A member, or one of the `unlisted`."""
        return self.member(name) or (self.unlisted[name]() if name in self.unlisted else None)

    def enter(self, name: str) -> "DatasetPath | None":
        found = self.find(name) or self.view(name)
        return found if isinstance(found, DatasetPath) else None


TopOf = Callable[[Source], DatasetPath]


class ArrayPath(DatasetPath):
    source: Source

    def __init__(self, source: Source, array: Array) -> None:
        self.source, self._array, self.modified_ns = source, array, array.origin.modified_ns

    @property
    def array(self) -> Array:
        return self._array

    def members(self) -> Mapping[str, Blob | None]:
        """labels/ is listed wherever labels can be saved, for a file dialog to reach."""
        labels = self._labels() if self.source.options.can_write else None
        return {LABELS: None} if labels and not labels.placement.repeats else {}

    def member(self, name: str) -> "DatasetPath | Blob | None":
        return self._labels() if name == LABELS else None

    def view(self, name: str) -> "ArrayPath":
        if name in relabel.NAMES:
            return RelabelPath(self.source, self.array)
        return ArrayPath(self.source, apply_view(self.array, name))

    def _labels(self) -> "ViewLabelsPath | None":
        placement = None if self.is_column else placement_of(self.array)
        if (
            placement
            and isinstance(placement.base, MultiscaleImage)
            and takes_labels(placement.base)
        ):
            return ViewLabelsPath(self.source, self.array, placement)
        return None


class RelabelPath(ArrayPath):
    """Its `array` has the ids that are stored at that moment, so asking for it reads."""

    def __init__(self, source: Source, base: Array) -> None:
        relabel.check(base)
        super().__init__(source, base)
        self.base, ttl = base, base.engine.ttl
        is_cheap = not base.origin.is_remote and ttl < math.inf
        self.max_age = 0 if source.options.can_write or is_cheap else ttl
        """As for an open of the base's files."""

    @property
    def array(self) -> Array:
        return relabel.relabel(self.base, self.max_age)

    def _labels(self) -> None:
        return None


class ViewLabelsPath(DatasetPath):
    """`labels/` in a view of an image: that view of each of the image's label images."""

    source: Source

    def __init__(self, source: Source, of: Array, placement: Placement) -> None:
        self.source, self.of, self.placement = source, of, placement
        self.stored_key = join(placement.base.path, LABELS)

    def members(self) -> Mapping[str, Blob | None]:
        listing = self.source.catalog.list(self.stored_key)
        return {
            name: None for name in sorted(listing.folders if listing else ()) if self.member(name)
        }

    def member(self, name: str) -> ArrayPath | None:
        catalog, key = self.source.catalog, join(self.stored_key, name)
        if not is_plain_name(name) or name.startswith(OURS):
            return None
        listing = catalog.list(self.stored_key)
        is_there = (listing is None or name in listing.folders) and catalog.neighbour(key)
        labels = catalog.open(key) if is_there else None
        if not isinstance(labels, Array) or not lies_over(labels, self.placement.base):
            return None
        return ArrayPath(self.source, self.placement.applied_to(labels, self.of))

    def view(self, name: str) -> DatasetPath:
        raise NoSuchPathError("the image has no labels of that name that cover its finest level")


class UnreadablePath(DatasetPath):
    """A dataset whose metadata we cannot use. It says why, and spares its neighbours."""

    def __init__(self, reason: str, parts: DatasetPath, modified_ns: int) -> None:
        """A broken table's `parts` can still be entered, each as a table of its own."""
        self.reason, self._parts, self.modified_ns = reason, parts, modified_ns

    def member(self, name: str) -> DatasetPath | Blob | None:
        return self._parts.member(name)

    def view(self, name: str) -> DatasetPath:
        raise NoSuchPathError(self.reason)


class _Enterable(Protocol):
    def enter(self, name: str) -> Self | None:
        """None if the name is a file's."""


E = TypeVar("E", bound=_Enterable)


def follow(start: E, steps: Sequence[str]) -> E:
    for step in steps:
        if len(step) > _LONGEST_NAME:
            raise ViewError(f"{step[:40]}...: a name has at most {_LONGEST_NAME} characters")
        try:
            below = start.enter(step)
        except (NoSuchPathError, ViewError) as error:
            raise type(error)(f"{step}: {error}") from None
        if below is None:
            raise ViewError(f"{step} is a file; name the folder that holds it")
        start = below
    return start
