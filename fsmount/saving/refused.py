"""Refused saves, shown in the folders that they were meant for, where their authors will look."""

import contextlib
import itertools
import json
import os
import posixpath
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsmount import names
from fsmount.formats.layout import Content, Generated, Literal
from fsmount.formats.registry import FORMATS
from fsmount.store.location import derive_key
from fsmount.store.runtime.jobs import current_job
from fsmount.store.writing.transactions.set_aside import NOTE, list_set_aside, set_aside
from fsmount.tree.nodes import File

_LONGEST_STEM_BYTES = 200


@dataclass(eq=False)
class _Kept:
    path: Path
    note: dict[str, Any]

    @property
    def size(self) -> int:
        """A program that does not see the error goes on writing."""
        with contextlib.suppress(OSError):
            return self.path.stat().st_size
        return 0

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.note["path"])

    def read(self, start: int, stop: int) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), stop - start, start)

    def reason(self) -> str:
        note, when = self.note, time.strftime("%F %T", time.localtime(self.note["time"]))
        return (
            f"{posixpath.basename(note['path'])} was not saved: {note['reason']}.\n"
            f"What {note['program']} wrote at {when} is in {note['shown'][0]}.\n"
        )


class RefusedFile(File):
    """The work, or the text beside it. Only its author may read either."""

    mode = 0o600

    def __init__(self, content: Content, newest: _Kept, name: str) -> None:
        self._content = content
        self.identity = derive_key(str(newest.path), name, content.size)
        self.modified_ns, self.uid = int(newest.note["time"] * 1e9), newest.note["uid"]

    def content(self) -> Content:
        return self._content

    def explain(self) -> dict[str, Any]:
        return {"kind": "refused save, which is not in the store", "size": self._content.size}


class RefusedFiles:
    def __init__(self, state_dir: Path, mount: str) -> None:
        self._state_dir, self._mount = state_dir, mount
        self._by_folder: dict[str, list[_Kept]] = {}
        self._lock = threading.Lock()

    def load(self) -> None:
        """Those of earlier mounts."""
        for path, note in list_set_aside(self._state_dir):
            if note.get("mount") == self._mount:
                self._show(path, note)

    def add(self, name: str, keep: Callable[[Path], object], report: dict[str, Any]) -> Path | None:
        with self._lock:
            shown = self._free_names(posixpath.dirname(report["path"]), name)
            facts = report | {"mount": self._mount, "shown": shown, "removed": []}
            kept_as = "".join(_split(name))
            if path := set_aside(self._state_dir, kept_as, keep, **facts):
                self._show(path, {"version": 1, "time": time.time(), "file": path.name, **facts})
        return path

    def withdraw(self, path: Path) -> None:
        with self._lock:
            for folder, entries in self._by_folder.items():
                self._by_folder[folder] = [each for each in entries if each.path != path]
        shutil.rmtree(path.parent, ignore_errors=True)

    def find(self, folder: str, name: str) -> RefusedFile | None:
        return self.in_folder(folder).get(name) if ".refused" in name else None

    def in_folder(self, folder: str) -> dict[str, RefusedFile]:
        files, reasons = {}, dict[str, str]()
        for each in self._by_folder.get(folder, ()):
            current_job().before_waiting()
            work, text = each.note["shown"]
            if work not in each.note["removed"]:
                files[work] = RefusedFile(Generated(each.size, each.read), each, work)
            if text not in each.note["removed"]:
                reasons[text] = reasons.get(text, "") + each.reason()
                content = Literal(reasons[text].encode(errors="backslashreplace"))
                files[text] = RefusedFile(content, each, text)
        return files

    def remove(self, folder: str, name: str) -> None:
        """Only from sight: `rm -rf` must destroy nothing, so the work stays in `state_dir`."""
        with self._lock:
            for each in self._by_folder.get(folder, ()):
                if name in each.note["shown"] and name not in each.note["removed"]:
                    each.note["removed"].append(name)
                    with contextlib.suppress(OSError):
                        (note := each.path.with_name(f".{NOTE}")).write_text(json.dumps(each.note))
                        note.replace(each.path.with_name(NOTE))

    def _show(self, path: Path, note: dict[str, Any]) -> None:
        if (each := _Kept(path, note)).size and {*note["removed"]} != {*note["shown"]}:
            self._by_folder[each.folder] = [*self._by_folder.get(each.folder, ()), each]

    def _free_names(self, folder: str, name: str) -> list[str]:
        """For the work and for its reason."""
        (stem, suffix), taken = _split(name), self.in_folder(folder)
        stems = (f"{stem}-{n}.refused" if n > 1 else f"{stem}.refused" for n in itertools.count(1))
        free = next(each for each in stems if each + suffix not in taken)
        return [free + suffix, free + ".txt" * (2 if suffix == ".txt" else 1)]


def _split(name: str) -> tuple[str, str]:
    """A stem that is short enough to add to, and a suffix with its dot."""
    stem, known = names.split_suffix(name, FORMATS)
    stem, suffix = (stem, f".{known}") if known else posixpath.splitext(name)
    return os.fsdecode(os.fsencode(stem)[:_LONGEST_STEM_BYTES]), suffix[:16]
