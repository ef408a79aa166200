"""Which of a table's files exist and are listed, and why the others are not."""

from collections.abc import Collection, Sequence

from fsmount.formats.layout import NotOfferedError
from fsmount.formats.registry import FORMATS
from fsmount.store.tables.cells import holds_files
from fsmount.store.tables.table import Table
from fsmount.tree.tables.listing import listed_suffixes

_EVERY_ROW = "shard_0of1"
"""A view of any table, even of one with no rows, that has no stored files."""


def require_fit(table: Table, suffix: str) -> None:
    """Raises `NotOfferedError`. It reads rows if it must."""
    FORMATS[suffix].check_table(table, True)


class Offers:
    """A file is listed only if it surely opens, or `ls -l` and `cp -r` would fail on it."""

    def __init__(
        self, table: Table, wanted: Sequence[str], stored: Collection[str], *, is_repeated: bool
    ) -> None:
        """`stored` are the suffixes of the `data.*` files that the table's folder really has.

        `is_repeated`: another listed folder has the same rows.
        """
        self.listed: list[str] = []
        self.notes: list[str] = []
        self.refused = {
            suffix: NotOfferedError("a stored file has this name", _EVERY_ROW) for suffix in stored
        }
        wanted = [suffix for suffix in wanted if suffix not in stored]
        if is_repeated and "parquet" in wanted:
            wanted.remove("parquet")
            self.notes.append(
                "data.parquet opens by name, but is unlisted, "
                "or `**/*.parquet` would find these rows both here and in their parts"
            )
        quick = listed_suffixes(table, wanted)
        # A walk must not fetch rows from a server, nor images from anywhere.
        is_near = not (table.origin.is_remote or any(holds_files(f.type) for f in table.schema))
        for suffix in wanted:
            try:
                if _fits(table, suffix, may_read=is_near and suffix in quick) and suffix in quick:
                    self.listed.append(suffix)
            except NotOfferedError as refusal:
                self.refused[suffix] = refusal
        others = (s for s in wanted if s not in self.listed and s not in self.refused)
        if slow := ", ".join(f"data.{suffix}" for suffix in others):
            self.notes.append(
                f"these take long to measure, so are unlisted, but open by name: {slow}"
            )


def _fits(table: Table, suffix: str, *, may_read: bool) -> bool:
    check = FORMATS[suffix].check_table
    return check(table, False) or (may_read and check(table, True))
