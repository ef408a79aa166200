"""A draft's life under its name: from the first open to a saved file, or to being set aside."""

import time

from fsmount.errors import RefusedSaveError
from fsmount.saving.drafts.draft import Draft
from fsmount.saving.drafts.overrides import Override, Overrides
from fsmount.saving.rules import split_parsed_suffix
from fsmount.store.writing.transactions.committer import CommitEvent
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.held import Inode

REOPEN_SECONDS = 5.0
"""How long a name waits for its program: after an unlink, or a close with no pixels written."""
RENAME_SECONDS = 60.0


class DraftNames(Overrides):
    def show(self, folder: Inode, name: str, draft: Draft) -> None:
        draft.path = folder.path_of(name)
        self.put(Override(folder, name, draft))

    def hide(self, folder: Inode, name: str) -> None:
        self.put(Override(folder, name, None, expires_at=time.monotonic() + REOPEN_SECONDS))

    def closed(self, draft: Draft) -> None:
        """No writer is left. Hold the draft's lock."""
        override, destination = self.of(draft), draft.destination
        if not (draft.is_committed or draft.refusal or draft.may_be_reopened()):
            draft.refuse(RefusedSaveError("it was closed without fsync, under commit=fsync"))
        if override is None:
            return
        if not draft.is_committed and not draft.refusal:
            seconds = REOPEN_SECONDS if destination else RENAME_SECONDS
            override.expires_at = time.monotonic() + seconds
        elif draft.refusal or destination is None or draft.staged.array is None:
            self.retire(draft)
        elif draft.staged.layout:
            suffix = split_parsed_suffix(override.name)[1] or override.name.rpartition(".")[2]
            file = ArrayFile(draft.source, draft.staged.array, suffix, draft.staged.layout)
            file.identity = draft.identity
            draft.is_retired = True
            saved = Override(override.folder, override.name, file, file.array)
            self.put(saved, instead_of=override)
        else:  # compressed, or of a narrower type: only the spool has these bytes, and it ages
            seconds = min(max(draft.source.options.ttl, REOPEN_SECONDS), RENAME_SECONDS)
            override.array, override.expires_at = draft.staged.array, time.monotonic() + seconds

    def reopened(self, draft: Draft) -> None:
        if override := self.of(draft):
            self.put(Override(override.folder, override.name, draft), instead_of=override)

    def retire(self, draft: Draft) -> None:
        draft.is_retired = True
        if override := self.of(draft):
            self.remove(override)

    def expire(self, override: Override) -> None:
        """Set aside what was never finished. A draft that is in use again stays."""
        draft = override.file
        if not isinstance(draft, Draft):
            self.remove(override)
        elif draft.lock.acquire_nowait():
            try:
                if not draft.writers:
                    if not draft.is_committed and (draft.spool.size or draft.destination):
                        draft.refuse(RefusedSaveError(_why_unfinished(draft)))
                    self.retire(draft)
            finally:
                draft.lock.release()

    def changed(self, event: CommitEvent) -> None:
        for override in self.all():
            shown = override.array.origin.sources if override.array else ()
            if not event.changed.isdisjoint(shown) and override.path != event.path:
                self.expire(override)


def _why_unfinished(draft: Draft) -> str:
    if draft.destination is None:
        return "it looked like a temporary file, but was never renamed"
    return "its pixels were never written"
