"""How the commands talk to a running mount: through an unlisted `.fsmount` folder in each folder.

Whoever may read the mount may ask, and whoever may write in it may undo: the kernel checks the
modes. The names here are not a public interface.
"""

import contextlib
import json
from collections.abc import Callable
from typing import Any, Protocol

from fsmount.errors import ForbiddenError, NoSuchPathError
from fsmount.formats.layout import Literal
from fsmount.formats.registry import FORMATS
from fsmount.mount_table import CONTROL_FOLDER, LAST_COMMIT
from fsmount.names import split_suffix
from fsmount.saving.processes.writers import Caller
from fsmount.store.drivers.files.inside import VIEWS
from fsmount.store.errors import EngineError, ViewError
from fsmount.store.runtime.jobs import current_job
from fsmount.tree.nodes import File, Folder, Node
from fsmount.tree.plain_files import PlainFile
from fsmount.tree.zarr_stores import ZarrFolder

Report = dict[str, Any]


class Control(Protocol):
    def status(self, caller: Caller) -> Report: ...

    def log(self, caller: Caller) -> Report: ...

    def undo(self, commit: str | None, caller: Caller) -> Report: ...

    def finish(self, caller: Caller) -> Report: ...

    def origin(self, caller: Caller) -> Report: ...


class LiveFile(File):
    """Rendered at each open, so it has no size and bypasses the page cache."""

    identity = CONTROL_FOLDER
    modified_ns = 0
    bypasses_page_cache = True

    def __init__(self, report: Callable[[Caller], Report], *, is_command: bool = False) -> None:
        """A command runs when it is opened for writing."""
        self._report, self._is_command = report, is_command
        self.mode = 0o666 if is_command else 0o444

    def content(self) -> Literal:
        return Literal(b"")

    def answer(self, caller: Caller, *, may_change: bool) -> Literal:
        if may_change != self._is_command:
            raise ForbiddenError("commands are opened for writing, and reports for reading")
        current_job().before_waiting()
        return Literal(json.dumps(self._report(caller)).encode())

    def size_nowait(self) -> int:
        return 0


class ControlFolder(Folder):
    """`about` and `origin` are for the folder it is in; `explain` and `dataset`, for its names."""

    def __init__(
        self, control: Control, path: str, folder: Callable[[], Node], child: Callable[[str], Node]
    ) -> None:
        def explain(name: str) -> LiveFile:
            return LiveFile(lambda _: _explain(lambda: child(name)))

        def undo(name: str) -> LiveFile:
            commit = None if name == LAST_COMMIT else name
            return LiveFile(lambda caller: _undo(control, commit, caller), is_command=True)

        self._children = {
            "status": LiveFile(control.status),
            "log": LiveFile(control.log),
            "finish": LiveFile(control.finish, is_command=True),
            "about": LiveFile(lambda _: _explain(folder)),
            "origin": LiveFile(lambda caller: control.origin(caller) | {"path": path}),
            "explain": _AnyName(explain),
            "dataset": _AnyName(lambda name: LiveFile(lambda _: _dataset_meant_by(name, child))),
            "undo": _AnyName(undo),
        }

    def child(self, name: str) -> Node:
        return self._children.get(name) or super().child(name)


class _AnyName(Folder):
    def __init__(self, child: Callable[[str], Node]) -> None:
        self._child = child

    def child(self, name: str) -> Node:
        return self._child(name)


def _undo(control: Control, commit: str | None, caller: Caller) -> Report:
    try:
        return control.undo(commit, caller)
    except EngineError as error:
        return {"error": str(error)}


def _dataset_meant_by(name: str, child: Callable[[str], Node]) -> Report:
    """A file stands for the dataset that it shows or, if it is a stored one, that it holds."""
    stem, suffix = split_suffix(name, [*FORMATS, "zarr"])
    with contextlib.suppress(EngineError):
        if isinstance(node := child(name), PlainFile):
            return {"steps": [name + VIEWS]}
        if suffix and isinstance(node, File | ZarrFolder):
            return {"steps": [] if stem in ("data", "dataset") else [stem]}
    return {"steps": [name]}


def _explain(find: Callable[[], Node]) -> Report:
    try:
        return {"facts": find().explain()}
    except (NoSuchPathError, ViewError) as error:
        return {"error": f"does not exist: {error}"}
    except EngineError as error:
        return {"error": f"cannot be read: {error}"}
