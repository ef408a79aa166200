"""Drafts that were waiting when their daemon died."""

import functools
import logging
import os
import posixpath
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fsmount.errors import RefusedSaveError
from fsmount.formats.spool import PIECE_BYTES, Spool
from fsmount.saving.commit_log import CommitLog
from fsmount.saving.drafts.opening import Drafts
from fsmount.saving.processes.writers import Writer
from fsmount.saving.states import Event
from fsmount.store.errors import EngineError
from fsmount.tree.held import Inode

log = logging.getLogger(__name__)


def adopt_orphans(drafts: Drafts, commits: CommitLog, inode_at: Callable[[str], Inode]) -> None:
    """A temporary file is stored, as no rename will come. Anything else is too late to commit."""
    for path, note in drafts.names.parking.orphans():
        writer = Writer(uid=note["uid"], program=note["program"])
        folder, name = posixpath.split(note["path"])
        cause: Exception = RefusedSaveError("it was unfinished when its mount ended")
        if note["temporary"]:
            try:
                draft = drafts.new(inode_at(folder), name, writer, _spool_of(path, commits))
                if draft.awaits_rename and draft.is_ordinary:  # else the name has been taken since
                    draft.save.note(Event.CLOSE)
                    _commit(draft.commit_finally)
                    continue
            except (EngineError, OSError) as error:
                cause = error
        commits.refuse(note["path"], writer, cause, name, functools.partial(os.link, path))


def _commit(commit: Callable[[], Any]) -> None:
    try:
        commit()
    except EngineError as error:  # it has been set aside, or is in the journal
        log.info("%s", error)


def _spool_of(path: Path, commits: CommitLog) -> Spool:
    spool = Spool(commits.room.folder, commits.room)
    with path.open("rb") as file:
        while data := file.read(PIECE_BYTES):
            spool.write(spool.size, data)
    return spool
