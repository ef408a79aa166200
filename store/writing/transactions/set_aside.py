"""Work that could not be committed, kept for its owner: a folder each, with a note beside it."""

import contextlib
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fsmount.store.writing.transactions.journal import SEALED, Journal

log = logging.getLogger(__name__)

VERSION = 1
NOTE = "note.json"


def set_aside(
    state_dir: Path, name: str, save: Callable[[Path], object], **facts: Any
) -> Path | None:
    """`save` puts the work at the path it is given. None if the disk would not take it."""
    try:
        parent = state_dir / "set-aside"
        parent.mkdir(exist_ok=True, mode=0o700)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%dT%H%M%S-"), dir=parent))
        path = folder / (f"saved-{name}" if name == NOTE else name)
        save(path)
    except OSError as error:
        log.error("cannot set %s aside: %s", name, error.strerror)
        return None
    note = {"version": VERSION, "time": time.time(), "file": path.name, **facts}
    with contextlib.suppress(OSError):  # on a full disk the work matters more than its note
        (folder / NOTE).write_text(json.dumps(note, indent=2))
    return path


def set_aside_journal(
    state_dir: Path, journal: Journal, facts: dict[str, Any], *, as_copy: bool = False
) -> Path | None:
    """With the files that it names. On a full disk it only stops being a commit.

    Unless it is set aside `as_copy`, that is the end of it.
    """
    name = journal.path.with_suffix(SEALED).name

    def link(path: Path) -> None:
        os.link(journal.path, path)
        if journal.kept.folder.exists():
            shutil.copytree(journal.kept.folder, path.with_name("kept"), copy_function=os.link)

    if as_copy:
        return set_aside(state_dir, name, link, **facts)

    def save(path: Path) -> None:
        journal.move_to(path)
        if journal.kept.folder.exists():
            journal.kept.folder.rename(path.with_name("kept"))

    kept = set_aside(state_dir, name, save, **facts)
    if kept is None and journal.path.parent.name == "journal":
        with contextlib.suppress(OSError):
            journal.move_to(kept := journal.path.with_suffix(".set-aside"))
    journal.close()
    return kept


def list_set_aside(state_dir: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each saved file, oldest first, with what is known about it."""
    for folder in sorted((state_dir / "set-aside").glob("*/")):
        note = {}
        with contextlib.suppress(OSError, ValueError):
            note = json.loads((folder / NOTE).read_text())
        for path in sorted(folder.iterdir()):
            if path.name == note.get("file") or (not note and path.name != NOTE):
                yield path, note
