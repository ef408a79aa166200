"""Store clients in a forked child.

obstore, Icechunk and deltalake each keep one Tokio runtime in a static variable. Its threads do not
survive a fork, so in the child every request hangs or fails, even that of a new client. None can be
reset, but a second copy of the library has statics of its own: the child imports that.
"""

import ctypes
import importlib.abc
import importlib.machinery
import importlib.util
import shutil
import sys
from types import ModuleType
from typing import Any

_USERS = {
    "obstore": "fsmount.store.kv.cloud.",
    "icechunk": "fsmount.store.kv.icechunk.",
    "deltalake": "fsmount.store.writing.tables.lakes.delta",
}
"""Each library, and how the names of our modules over it begin."""
_MFD_CLOEXEC = 1  # conda-forge's Python is built without `os.memfd_create` and its flags
_retired: list[ModuleType] = []


class _CopyFinder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.libraries: dict[str, str] = {}

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in self.libraries:
            return None
        # Never closed: the dynamic loader would take a reused number for the same library.
        descriptor = ctypes.CDLL(None).memfd_create(name.encode(), _MFD_CLOEXEC)
        with open(self.libraries[name], "rb") as old, open(descriptor, "wb", closefd=False) as new:
            shutil.copyfileobj(old, new)
        path = f"/proc/self/fd/{descriptor}"
        loader = importlib.machinery.ExtensionFileLoader(name, path)
        return importlib.util.spec_from_file_location(name, path, loader=loader)


_finder = _CopyFinder()


def loaded_clients() -> list[str]:
    return [package for package in _USERS if package in sys.modules]


def retire_clients(packages: list[str]) -> None:
    """The next import of these packages, or of our modules over them, starts afresh."""
    if packages and _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    for package in packages:
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == package or name.startswith(_USERS[package]):
                _retired.append(sys.modules.pop(name))
                loader = getattr(module, "__loader__", None)
                if isinstance(loader, importlib.machinery.ExtensionFileLoader):
                    _finder.libraries.setdefault(name, loader.path)
