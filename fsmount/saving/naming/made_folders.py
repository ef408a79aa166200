"""`rm -r` of a folder that lists `FILE.views/` or `stack/`.

Those go with their files. But a remover has listed them, and fails unless it can empty and
remove each, whether it comes to them before their files or after.
"""

from fsmount.saving import rules
from fsmount.saving.processes.writers import Writer
from fsmount.store.drivers.files.inside import VIEWS
from fsmount.store.drivers.files.stacks.series import STACK
from fsmount.tree.held import Inode
from fsmount.tree.nodes import Folder


def is_made_of_files(folder: Folder) -> bool:
    """Whether it lies in such a folder, of files that could be removed."""
    if folder.above is None:
        return False
    above, name = folder.above
    path = rules.group_shown_by(above)
    is_one = path and path.source.options.can_write and path.lists_ours(name)
    return bool(is_one) or is_made_of_files(above)


class MadeFolders:
    """One whose files a process has unlinked stays, empty and unlisted, while that one runs."""

    def __init__(self) -> None:
        self._removers: dict[str, Writer] = {}

    def note_unlinking(self, parent: Inode, folder: Folder, name: str, writer: Writer) -> None:
        self._removers = {path: by for path, by in self._removers.items() if by.is_running()}
        group = rules.group_shown_by(folder)
        for made in (name + VIEWS, STACK):
            path = parent.path_of(made)
            if group and path not in self._removers and group.lists_ours(made):
                self._removers[path] = writer

    def lingers(self, path: str) -> bool:
        return (remover := self._removers.get(path)) is not None and remover.is_running()

    def remove(self, path: str) -> bool:
        return self._removers.pop(path, None) is not None
