"""Which files may be written, and what saving under a name means."""

import contextlib
import re

from fsmount import names
from fsmount.errors import ExistsError, ForbiddenError, NoSuchPathError, ReadOnlyError
from fsmount.formats.registry import FORMATS, formats_with
from fsmount.paths.base import ArrayPath, Source
from fsmount.paths.shelf import Shelf
from fsmount.paths.stored import GroupPath
from fsmount.saving.destinations.base import Destination
from fsmount.saving.destinations.netcdf.over import OverNetcdf, is_netcdf
from fsmount.saving.destinations.netcdf.steps import NewSteps
from fsmount.saving.destinations.ordinary import OrdinaryFile, OutputOrFile, require_free_name
from fsmount.saving.destinations.outputs import output_in
from fsmount.saving.destinations.over_files import OverFile
from fsmount.saving.destinations.over_hdf5 import OverHdf5
from fsmount.store.errors import ViewError
from fsmount.store.group import Group
from fsmount.store.location import OURS, join
from fsmount.store.writing import outputs
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.folders import DatasetFolder
from fsmount.tree.groups import DatasetFile
from fsmount.tree.nodes import AppendFolder, File, Folder, Inbox, Node
from fsmount.tree.shelves import child_of, shelf_of
from fsmount.tree.steps import StepsFolder

UNREAD_ALIAS = (
    "it is an alias of an array, which ls does not show, and this program has not opened it; "
    "choose another name, or save over the array's own data file"
)
_MARKED_TEMPORARY = re.compile(
    r"^[.~#]|~$|^tmp\w{8}(\.|$)|^sed\w{6}$|[._-]tmp([._-]|$)|\.(temp|part|partial)(\.|$)"
)
_MARKED_IN_AN_ARRAY = re.compile(r"(^|[._-])(tmp|temp)([^a-z]|$)")  # in a group, `temp` may be data
_AFTER_A_DATA_FILE = re.compile(r"\.(npy|tiff?|raw|csv|parquet|arrow|nc)\.\w{6,}$")
_UNFINISHED_ROWS = re.compile(  # of mktemp, downloaders and Hadoop; none has a suffix of rows
    r"^tmp\.\w{8,}$|\.(csv|tsv|jsonl|xlsx|parquet|arrow|nc)[._-]+(new|\d+|[\w-]{5,})$(?<!\.jsonl)"
    r"(?<!\.arrow)(?<!\.parquet)(?<!\.snappy)(?<!\.netcdf)",
    re.IGNORECASE,
)
_MAY_BE_RENAMED = re.compile(r"^te?mp|[._-]te?mp([^a-z]|$)|^_", re.IGNORECASE)


def why_read_only(node: Node) -> str | None:
    """For a process that has read it."""
    if not isinstance(node, File):
        return "it is a folder"
    key: str | None
    if node.shelf:
        source, key = node.shelf.source, node.shelf.key
    elif isinstance(node, ArrayFile):
        source, key = node.source, node.output_key
    elif isinstance(node, DatasetFile):
        source, key = node.source, None
    else:
        return "only ordinary files, and the data files of arrays, can be written"
    if not source.options.can_write:
        return "its dataset is not mounted writable"
    if key is not None:
        return source.catalog.store.why_read_only(key)
    if isinstance(node, DatasetFile):
        if source.options.spares_datasets:
            return "under writable=new, a group's dataset.nc is read-only"
        arrays = (node.variables.data or node.variables.arrays).values()
        return next(filter(None, (array.why_read_only() for array in arrays)), None)
    assert isinstance(node, ArrayFile)
    if node.suffix not in formats_with("parse") and len(node.layout.pixels()) != 1:
        return "its format cannot be written"
    if source.options.spares_datasets and not all(
        outputs.is_in_output(source.catalog, each.path) for each in node.array.origin.generations
    ):
        return "under writable=new, an array that no save made is read-only"
    return node.array.why_read_only()


def may_change(source: Source, key: str) -> bool:
    """For an undo, which under writable=new is held to what a save may change."""
    if not source.options.spares_datasets or outputs.is_in_output(source.catalog, key):
        return True
    steps = key.split("/")
    if any(step.startswith(OURS) for step in steps):
        return True
    folders = ("/".join(steps[:depth]) for depth in range(len(steps) + 1))
    return all(isinstance(source.catalog.node(each), Group | None) for each in folders)


def require_writable(folder: Folder, name: str, node: Node, *, was_read: bool) -> None:
    if isinstance(node, ArrayFile | DatasetFile):
        _require_writable_source(node.source)
    if reason := why_read_only(node):
        raise ForbiddenError(reason)
    if isinstance(node, ArrayFile) and node.is_alias:
        group, stem = group_shown_by(folder), names.split_suffix(name, FORMATS)[0]
        if group and (saved := outputs.saved_name(group.source.catalog, join(group.key, stem))):
            raise ExistsError(f"{stem} is the array of {saved}; choose another name")
        if not was_read:
            raise ForbiddenError(UNREAD_ALIAS)


def destination(
    folder: Folder, name: str, *, was_read: bool = False, stated_ns: int | None = None
) -> Destination | None:
    """None for a temporary file that has no place in the store. Raises if nothing can be saved."""
    source = writable_source(folder)
    if isinstance(folder, AppendFolder):
        return _rows_for(folder, name, stated_ns)
    if isinstance(folder, StepsFolder):
        return None if looks_temporary(folder, name) else NewSteps(folder, name)
    node, group = existing(folder, name), group_shown_by(folder)
    if group and name == "info.json" and isinstance(node, File) and not node.shelf:
        node = None  # a stored one is shown in place of ours
    if isinstance(node, Folder):
        raise ExistsError(f"{name} is a folder")
    shelf, can_be_stored = shelf_of(folder), source.catalog.store.holds_any_object
    is_temporary = node is None and looks_temporary(folder, name)
    stored = node if isinstance(node, File) and node.shelf else None
    if stored and stored.size_nowait() == 0 and not looks_temporary(folder, name):
        if output := output_in(folder, name):
            assert shelf
            return OutputOrFile(output, OrdinaryFile(shelf, name), replaces_file=True)
    elif not (is_temporary or stored):
        if output := output_in(folder, name):
            if shelf and can_be_stored:
                return OutputOrFile(output, OrdinaryFile(shelf, name), replaces_file=False)
            return output
        if node:
            require_writable(folder, name, node, was_read=was_read)
            if is_netcdf(node):
                return OverNetcdf(node)
            assert isinstance(node, ArrayFile)
            return OverHdf5(node) if node.suffix == "h5" else OverFile(node)
        _refuse_names_of_data(folder, group, name)
    if shelf and can_be_stored:
        require_free_name(shelf, name)
        return OrdinaryFile(shelf, name)
    if is_temporary:
        return None
    raise ForbiddenError("this store holds only arrays; save NAME.tif or NAME.npy in a group")


def _rows_for(folder: AppendFolder, name: str, stated_ns: int | None) -> Destination | None:
    from fsmount.saving.destinations.new_rows import NewRows  # loads pyarrow

    if folder.source.options.spares_datasets:
        raise ForbiddenError("under writable=new, tables are read-only")
    if reason := folder.source.catalog.store.why_read_only(folder.table.path):
        raise ForbiddenError(reason)
    return None if looks_temporary(folder, name) else NewRows(folder, name, stated_ns)


def _refuse_names_of_data(folder: Folder, group: GroupPath | None, name: str) -> None:
    """These would pass for an array's values, though it cannot be shown in that format."""
    stem, suffix = names.split_suffix(name, FORMATS)
    own = folder.own.suffixes if isinstance(folder, DatasetFolder) else ()
    if stem == "data" and own and (suffix in own or FORMATS.get(suffix, FORMATS["raw"]).parse):
        raise ForbiddenError(f"this dataset cannot be saved as {name}; info.json says why")
    if group and suffix in formats_with("parse") and isinstance(group.member(stem), ArrayPath):
        raise ForbiddenError(UNREAD_ALIAS)


def existing(folder: Folder, name: str) -> Node | None:
    """What the name means without saving."""
    with contextlib.suppress(NoSuchPathError, ViewError):
        return child_of(folder, name)
    return None


def group_shown_by(folder: Folder) -> GroupPath | None:
    path = folder.path if isinstance(folder, DatasetFolder) else None
    return path if isinstance(path, GroupPath) else None


def writable_source(folder: Folder) -> Source:
    if source := folder.source or ((shelf := shelf_of(folder)) and shelf.source):
        return _require_writable_source(source)
    raise ForbiddenError("nothing can be saved in this folder")


def writable_shelf(folder: Folder) -> Shelf:
    writable_source(folder)
    if (shelf := shelf_of(folder)) is None:
        raise ForbiddenError("nothing can be stored in this folder")
    if reason := shelf.source.catalog.store.why_read_only(shelf.key):
        raise ForbiddenError(reason)
    return shelf


def _require_writable_source(source: Source) -> Source:
    if not source.options.can_write:
        raise ReadOnlyError("mount it with the writable option to allow writes")
    return source


def may_be_renamed(name: str) -> bool:
    """Of an appended file. `tmp.csv` is as likely a name for good, so its rows do not wait."""
    return bool(_MAY_BE_RENAMED.search(name))


def looks_temporary(folder: Folder, name: str) -> bool:
    """Whether a new name could be a rename-style save's, such as `.data.npy.Xq3f`."""
    if _MARKED_TEMPORARY.search(name) or _AFTER_A_DATA_FILE.search(name):
        return True
    if isinstance(folder, Inbox):
        return "." not in name or bool(_UNFINISHED_ROWS.search(name))
    return not group_shown_by(folder) and bool(_MARKED_IN_AN_ARRAY.search(name))
