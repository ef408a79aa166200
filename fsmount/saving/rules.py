"""Which files may be written, and what saving under a name means."""

import contextlib
import re

from fsmount import names
from fsmount.errors import ForbiddenError, NoSuchPathError, ReadOnlyError
from fsmount.formats.layout import Layout
from fsmount.formats.registry import FORMATS, formats_with
from fsmount.paths.base import ArrayPath, Source
from fsmount.paths.stored import GroupPath
from fsmount.saving.destinations.base import Destination
from fsmount.saving.destinations.outputs import output_in
from fsmount.saving.destinations.over_files import OverFile
from fsmount.store.arrays.placement import placement_of
from fsmount.store.errors import ViewError
from fsmount.store.location import Location
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.folders import DatasetFolder
from fsmount.tree.nodes import AppendFolder, Folder, Node

# A name like these is somebody's finished file, unless it is also marked as temporary.
_FINAL_SUFFIXES = (
    *("txt", "md", "tsv", "json", "xml", "pdf", "png", "jpg", "jpeg", "npz"),
    *("h5", "hdf5", "parquet", "zip", "gz", "roi"),
)
_MARKED_TEMPORARY = re.compile(r"^[.~#]|^tmp\w{8}\.|[._-]tmp[._-]|\.(temp|part|partial)\.")
_MARKED_IN_AN_ARRAY = re.compile(r"(^|[._-])(tmp|temp)")  # in a group, `temp` may be data


class Rules:
    def __init__(self) -> None:
        self.created: set[Location] = set()
        """The datasets that this mount made, whose aliases may be saved over."""

    def why_read_only(self, node: Node) -> str | None:
        if not isinstance(node, ArrayFile):
            return "only the data files of arrays can be written"
        if not node.source.options.can_write:
            return "its dataset is not mounted writable"
        if node.is_alias and (at := placement_of(node.array)) and at.is_whole:
            return "it is an alias that ls does not show; save over the array's own data file"
        if node.suffix not in formats_with("parse") and len(node.layout.pixels()) != 1:
            return "its format cannot be written"
        return node.array.why_read_only()

    def require_writable(self, node: Node) -> ArrayFile:
        if isinstance(node, ArrayFile):
            require_writable_source(node.source)
        if reason := self.why_read_only(node):
            raise ForbiddenError(reason)
        assert isinstance(node, ArrayFile)
        return node

    def destination(self, folder: Folder, name: str) -> Destination | None:
        """None for a temporary file. Raises if nothing can be saved under the name."""
        source, group = writable_source(folder), group_shown_by(folder)
        if isinstance(folder, AppendFolder):
            from fsmount.saving.destinations.new_rows import NewRows  # loads pyarrow

            require_writable_key(source, folder.table.path)
            if is_temporary(name, in_group=True):  # `temperatures.csv` is data
                return None
            return NewRows(source, folder.table, name.rpartition(".")[2].lower())
        if not is_temporary(name, in_group=True) and (output := output_in(folder, name)):
            return output
        if node := self.existing(folder, name):
            return OverFile(self.require_writable(node))
        if is_temporary(name, in_group=bool(group)):
            return None
        raise ForbiddenError("new files are taken only in a group, as NAME.tif or NAME.npy")

    @staticmethod
    def existing(folder: Folder, name: str) -> Node | None:
        """What the name means without saving. A stored array has every alias that we can parse."""
        with contextlib.suppress(NoSuchPathError, ViewError):
            return folder.child(name)
        (stem, suffix), group = split_parsed_suffix(name), group_shown_by(folder)
        if not (suffix and group and isinstance(stored := group.member(stem), ArrayPath)):
            return None
        alias = ArrayFile(stored.source, stored.array, suffix, Layout())
        alias.is_alias = True
        return alias


def group_shown_by(folder: Folder) -> GroupPath | None:
    path = folder.path if isinstance(folder, DatasetFolder) else None
    return path if isinstance(path, GroupPath) else None


def require_writable_key(source: Source, key: str) -> None:
    if reason := source.catalog.store.why_read_only(key):
        raise ForbiddenError(reason)


def writable_source(folder: Folder) -> Source:
    if folder.source is None:
        raise ForbiddenError("nothing can be saved in this folder")
    return require_writable_source(folder.source)


def require_writable_source(source: Source) -> Source:
    if not source.options.can_write:
        raise ReadOnlyError("mount it with the writable option to allow writes")
    return source


def is_temporary(name: str, *, in_group: bool = False) -> bool:
    """Whether a new name could be a rename-style save's, such as `.data.npy.Xq3f` or `sedXq3f`."""
    if _MARKED_TEMPORARY.search(name) or (not in_group and _MARKED_IN_AN_ARRAY.search(name)):
        return True
    return not name.lower().endswith(tuple(f".{s}" for s in (*_FINAL_SUFFIXES, *FORMATS)))


def split_parsed_suffix(name: str) -> tuple[str, str]:
    """A name and, in lower case, its suffix if that is of a format that we parse."""
    _, suffix = names.split_suffix(name.lower(), formats_with("parse"))
    return name[: -len(suffix) - 1] if suffix else name, suffix
