"""The folder that shows a dataset, and what a name means in it."""

import concurrent.futures
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from fsmount import names
from fsmount.errors import NoSuchPathError, UsageError
from fsmount.formats.registry import FORMATS
from fsmount.paths import plates
from fsmount.paths.base import ArrayPath, DatasetPath, RelabelPath, UnreadablePath, ViewLabelsPath
from fsmount.paths.mount_file import MountFilePath
from fsmount.paths.stored import GroupPath
from fsmount.paths.variables import VariablesPath
from fsmount.store.drivers.blob import Blob
from fsmount.store.errors import EngineError, ViewError
from fsmount.store.runtime.jobs import current_job
from fsmount.store.runtime.workers import Workers
from fsmount.tree import outputs
from fsmount.tree.arrays.contents import ArrayContents
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.arrays.relabelled import RelabelContents
from fsmount.tree.arrays.sheet import SHEETS
from fsmount.tree.arrays.views_folder import VIEWS, views_of
from fsmount.tree.groups import GroupContents, VariablesContents
from fsmount.tree.nodes import (
    Contents,
    FixedContents,
    Folder,
    ListedFile,
    Node,
    json_file,
    text_file,
)
from fsmount.tree.plain_files import PlainFile
from fsmount.tree.plates import ImagesFolder
from fsmount.tree.readme import README, introduce_datasets

log = logging.getLogger(__name__)


class DatasetFolder(Folder):
    """A name can be a stored member, a file of ours, an output, an alias or a view, in that order.

    The alias `X.tif` means `X/data.tif`, for programs that take a window's title from the name.
    """

    def __init__(self, path: DatasetPath) -> None:
        self.path, self.own = path, _contents_of(path)
        self.source, self.modified_ns = path.source, path.modified_ns
        self.views = views_of(path)

    def entries(self) -> Iterator[tuple[str, Node]]:
        members = self.path.members()
        yield from (entry for entry in self.own.entries() if entry[0] not in members)
        if self.views and VIEWS not in members and not self._is_behind_a_link():
            yield VIEWS, Folder()
        yield from ((name, Folder()) for name in self._of_a_plate())
        yield from ((n, ListedFile()) for n in outputs.listed_in(self.path) if n not in members)
        for name, blob in members.items():
            yield name, PlainFile(blob) if blob else Folder()

    def child(self, name: str) -> Node:
        finders = [self.member, self.own.find][:: -1 if self.own.hides_members else 1]
        for find in (*finders, self._views, self._sheet, self._output, self._alias):
            if node := find(name):
                return node
        return DatasetFolder(self.path.view(name))

    def member(self, name: str) -> Node | None:
        if (found := self.path.find(name)) is None:
            return None
        if isinstance(found, plates.PlateImagesPath):
            return ImagesFolder(found)
        return PlainFile(found) if isinstance(found, Blob) else DatasetFolder(found)

    def lists_folder(self, name: str) -> bool:
        if self.views and self.views.vouches_for(name):
            return True
        if name in plates.LISTED and name in self._of_a_plate():
            return True
        return self.path.lists_dataset(name) or self.own.lists_folder(name)

    def explain(self) -> dict[str, Any]:
        made = self._of_a_plate()
        return self.own.explain() | ({"computed": made} if made else {})

    def _of_a_plate(self) -> list[str]:
        ours = (name for name in plates.LISTED if name in self.path.unlisted)
        return [name for name in ours if name not in self.path.members()]

    def _views(self, name: str) -> Node | None:
        return self.views if name == VIEWS else None

    def _is_behind_a_link(self) -> bool:
        """There views/ is unlisted, or a walk that follows links would never end."""
        folder, steps = self, list[str]()
        while folder.path.key is None and folder.above:
            above, name = folder.above
            if not isinstance(above, DatasetFolder):
                break
            folder, steps = above, [name, *steps]
            if folder.views and folder.views.leads_into(steps):
                return True
        return False

    def _sheet(self, name: str) -> Node | None:
        """Our own contents have refused it already, if the array has none."""
        if name not in SHEETS or not isinstance(self.path, ArrayPath):
            return None
        current_job().before_waiting()
        from fsmount.tree.sheets import sheet_file

        return sheet_file(self.path.source, self.path.array, name)

    def _output(self, name: str) -> Node | None:
        return outputs.find(self.path, name)

    def _alias(self, name: str) -> Node | None:
        stem, suffix = names.split_suffix(name, FORMATS)
        beside = self.member(stem) if suffix and not FORMATS[suffix].is_often_stored else None
        if isinstance(beside, DatasetFolder) and suffix in beside.own.suffixes:
            return _as_alias(beside.own.find(f"data.{suffix}"))
        if suffix in self.own.suffixes:
            try:
                return _as_alias(_contents_of(self.path.view(stem)).find(f"data.{suffix}"))
            except ViewError:
                with contextlib.suppress(ViewError):  # an axis's name may end in a suffix
                    return DatasetFolder(self.path.view(name))
                raise
        # Every save asks for its name first, and trying a view would read each member's metadata.
        if isinstance(self.path, GroupPath) and suffix and not FORMATS[suffix].render:
            raise NoSuchPathError(f"{self.path.describe(name)} does not exist")
        return None


class MountFileFolder(DatasetFolder):
    """Here a dataset's view can also be a folder of files, such as `raw/planes`."""

    path: MountFilePath

    def member(self, name: str) -> Folder | None:
        show: Callable[[DatasetPath], Folder] = DatasetFolder
        return self.path.open(name, show) if name in self.path.entries else None

    def open_all(self, workers: Workers, patience: float) -> list[str]:
        """Gives what is wrong after `patience` seconds. Raises if every dataset has failed."""
        opening = {
            name: workers.spawn(f"opening {name}", functools.partial(self._try_to_open, name))
            for name in self.path.entries
        }
        concurrent.futures.wait(opening.values(), patience)
        failures = [error for name in opening if (error := self.path.errors.get(name))]
        if len(failures) == len(opening):
            raise UsageError(f"no dataset can be opened: {failures[0]}")
        slow = [name for name, attempt in opening.items() if not attempt.done()]
        return failures + [f"[datasets.{name}] source: no answer yet" for name in slow]

    def _try_to_open(self, name: str) -> None:
        try:
            self.member(name)
        except EngineError as error:
            log.warning("%s", error)

    def _alias(self, name: str) -> Node | None:
        """Programs probe for names such as these, which must not wait for a store that is down."""
        stem, _ = names.split_suffix(name, FORMATS)
        return super()._alias(name) if self.path.is_connected(stem) else None


def _as_alias(file: Node | None) -> Node | None:
    if isinstance(file, ArrayFile):
        file.is_alias = True
    return file


def _contents_of(path: DatasetPath) -> Contents:
    if isinstance(path, ViewLabelsPath):
        return FixedContents({}, {"kind": "this view of the image's labels"})
    if isinstance(path, plates.PlateImagesPath):  # as a mount file's dataset, so with no links
        return FixedContents({}, {"kind": "the plate's fields"})
    if isinstance(path, GroupPath):
        return GroupContents(path)
    if isinstance(path, VariablesPath):
        return VariablesContents(path)
    if isinstance(path, UnreadablePath):
        info = json_file({"error": path.reason}, path.modified_ns)
        facts = {"kind": "unreadable dataset", "reason": path.reason}
        return FixedContents({"info.json": info}, facts)
    if isinstance(path, MountFilePath):
        readme = text_file(introduce_datasets([*path.entries.values()]), path.modified_ns)
        return FixedContents({README: readme}, {"kind": "mount file", "datasets": [*path.entries]})
    if isinstance(path, RelabelPath):
        return RelabelContents(path)
    if isinstance(path, ArrayPath) and not path.is_column:
        return ArrayContents(path.source, path.array)
    from fsmount.tree.tables.contents import contents_in_table  # loads pyarrow

    return contents_in_table(path)
