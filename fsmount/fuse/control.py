"""How the commands talk to a running mount: through an unlisted `.fsmount` folder in each folder.

Whoever may read the mount may ask, and nobody else. The names here are not a public interface.
"""

import json
from collections.abc import Callable
from typing import Any

from fsmount.errors import NoSuchPathError
from fsmount.formats.layout import Literal
from fsmount.mount_table import CONTROL_FOLDER
from fsmount.store.errors import EngineError, ViewError
from fsmount.store.runtime.jobs import current_job
from fsmount.tree.nodes import File, Folder, Node

Report = dict[str, Any]


class LiveFile(File):
    """Rendered at each open, so it has no size and bypasses the page cache."""

    identity = CONTROL_FOLDER
    modified_ns = 0
    bypasses_page_cache = True

    def __init__(self, report: Callable[[], Report]) -> None:
        self._report = report

    def content(self) -> Literal:
        current_job().before_waiting()
        return Literal(json.dumps(self._report()).encode())

    def size_nowait(self) -> int:
        return 0


class ControlFolder(Folder):
    """`status`; `about`, for the folder it is in; and `explain/NAME`, for a name in that folder."""

    def __init__(
        self,
        status: Callable[[], Report],
        folder: Callable[[], Node],
        child: Callable[[str], Node],
    ) -> None:
        self._children = {
            "status": LiveFile(status),
            "about": LiveFile(lambda: _explain(folder)),
            "explain": _Explanations(child),
        }

    def child(self, name: str) -> Node:
        return self._children.get(name) or super().child(name)


class _Explanations(Folder):
    def __init__(self, child: Callable[[str], Node]) -> None:
        self._child = child

    def child(self, name: str) -> Node:
        return LiveFile(lambda: _explain(lambda: self._child(name)))


def _explain(find: Callable[[], Node]) -> Report:
    try:
        return {"facts": find().explain()}
    except (NoSuchPathError, ViewError) as error:
        return {"error": f"does not exist: {error}"}
    except EngineError as error:
        return {"error": f"cannot be read: {error}"}
