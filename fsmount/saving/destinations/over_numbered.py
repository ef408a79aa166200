"""Saving over a file of `relabel`, whose labels go back through the numbering that was read."""

import contextlib
from collections.abc import Mapping

from fsmount.errors import RefusedSaveError
from fsmount.formats.layout import Content
from fsmount.formats.registry import stated_by
from fsmount.formats.spool import Spool
from fsmount.saving.commit_log import CommitLog
from fsmount.saving.destinations.base import Destination, Staged
from fsmount.saving.destinations.label_evidence import Evidence, Labels, weigh
from fsmount.saving.destinations.over_files import OverFile
from fsmount.saving.processes.numberings import Seen, numbering_of, reading_path
from fsmount.saving.processes.writers import Writer
from fsmount.store.arrays.numbering import Numbering
from fsmount.store.errors import ConflictError, InexactValueError
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.arrays.files import ArrayFile

_MOST_READINGS_COMPARED = 8
_CURE = "open it again, and repeat the change"


class OverNumberedFile(Destination):
    """Call `choose` before `stage`."""

    def __init__(self, file: ArrayFile, commits: CommitLog, writer: Writer) -> None:
        self.source, self.changes = file.source, file.array.origin.sources
        self._now, self._commits, self._chosen = file, commits, OverFile(file)
        self._has_chosen = False
        # Until the numbering is known, only a label that none of them has is surely wrong.
        versions = [file, *commits.numberings.of(writer).versions_of(file).values()]
        self._widest = OverFile(max(versions, key=lambda each: _numbering(each).count))

    @property
    def reading_path(self) -> str:
        return reading_path(self._chosen.file)

    def check(self, spool: Spool, written: range) -> None:
        if self._widest.has_header:  # or its length would depend on the numbering too
            self._widest.check(spool, written)

    def choose(self, writer: Writer, spool: Spool, *, is_continued: bool) -> None:
        """Raises `RefusedSaveError` unless it is sure. A continued file keeps its numbering."""
        if is_continued and not self._has_chosen:
            self._commits.numberings.require_no_other(writer, self._now, can_read=False)
        elif not is_continued:
            seen = self._commits.numberings.of(writer)
            versions = seen.versions_of(self._now)
            key = self._key_of(spool, writer, seen, versions)
            file = self._now if key == _numbering(self._now).key else versions.get(key)
            if file is None:
                raise RefusedSaveError(
                    "its labels are numbered as another view's are, or as this one's were before "
                    f"its ids changed; {_CURE}"
                )
            self._chosen = OverFile(file)
        self._has_chosen = True

    def stage(self, spool: Spool, transaction: Transaction, as_read: Content | None) -> Staged:
        """The name goes on to show what is stored, as the save may have changed the numbering."""
        assert self._has_chosen
        self._chosen.stage(spool, transaction, as_read)
        return Staged()

    def _key_of(
        self, spool: Spool, writer: Writer, seen: Seen, versions: dict[str, ArrayFile]
    ) -> str:
        self._last_read(versions).parsed(spool)[1].require_values()  # it may be unfinished
        if stated := stated_by(spool).numbering:
            # A program may have put pixels that it read later under the header that it had.
            latest = next(reversed(versions), stated)
            if latest != stated and stated in versions:
                both = {key: seen.numberings[key] for key in (stated, latest)}
                if self._weigh(spool, writer, both, versions).speaks_for(latest, stated):
                    raise RefusedSaveError(
                        f"its header and its labels disagree on the ids; {_CURE}"
                    )
            return stated
        if not seen.is_complete:
            raise RefusedSaveError(
                "its program has read more numberings of relabel than can be kept, and the file "
                "does not say which it has; start the program again, or use fsmount.open"
            )
        if not seen.numberings:
            raise RefusedSaveError(
                "its program has not read relabel, and the file does not say which ids its labels "
                "stand for; read and save it in one program"
            )
        if len(seen.numberings) == 1:
            return next(iter(seen.numberings))
        evidence = self._weigh(spool, writer, seen.numberings, versions)
        for key in reversed(versions or seen.numberings):
            others = seen.numberings.keys() - {key}
            if all(evidence.rules_out(other, in_favour_of=key) for other in others):
                return key
        raise RefusedSaveError(
            "its program has read relabel in several numberings, and the file does not show "
            "which it has; start the program again and repeat the change, or use fsmount.open"
        )

    def _last_read(self, versions: dict[str, ArrayFile]) -> OverFile:
        """A file with no header has the type of the numbering that was read."""
        return OverFile(next(reversed(versions.values()), self._now))

    def _weigh(
        self,
        spool: Spool,
        writer: Writer,
        numberings: Mapping[str, Numbering],
        versions: dict[str, ArrayFile],
    ) -> Evidence:
        as_read = {}
        for key in [key for key in versions if key in numberings][-_MOST_READINGS_COMPARED:]:
            if reading := self._commits.readings.of(writer, reading_path(versions[key])):
                with contextlib.suppress(RefusedSaveError, ConflictError, InexactValueError):
                    file = reading.in_force.as_file(self._commits.room)
                    file.holes_are_zeros = True
                    as_read[key] = Labels(*OverFile(versions[key]).parsed(file)[1:])
        return weigh(Labels(*self._last_read(versions).parsed(spool)[1:]), numberings, as_read)


def _numbering(file: ArrayFile) -> Numbering:
    numbering = numbering_of(file)
    assert numbering
    return numbering
