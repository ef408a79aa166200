"""Changes to documents that other writers change too, such as a group's consolidated metadata.

Writing back a copy that was read earlier would undo the others, or have to be refused. So an
amendment is data: it goes into the journal, and is made on whichever version is there by then.
"""

import copy
import json
from dataclasses import dataclass
from typing import Any, Literal

from fsmount.store.errors import ConflictError, MetadataError

CLAIM = ".fsmount-claim"
"""Holds a new dataset's folder for one commit, which deletes it at its end."""

JsonEdit = tuple[Literal["put", "default", "drop", "include", "exclude"], list[str], Any]
"""Set the field at a path, set it if absent, delete it, add to its list, or take from its list.

Skipped if the field has no parent.
"""


@dataclass(frozen=True)
class Amendment:
    key: str
    how: Literal["json", "row groups", "claim", "absent"]
    arguments: list[Any]
    """`JsonEdit`s; Petastorm's pairs of a part and its row groups; or the one text allowed."""

    def made_on(self, old: bytes | None) -> bytes | None:
        """Doing it twice changes nothing. `ConflictError` if someone else has the key."""
        if self.how in ("claim", "absent"):
            ours = self.arguments[0].encode()
            if old not in (None, ours):
                raise ConflictError(f"{self.key.rpartition('/')[0]} has been made by someone else")
            return ours if self.how == "claim" else old
        try:
            if self.how == "json":
                return _edited(old, self.arguments)
            from fsmount.store.conventions.petastorm import with_row_groups

            return old and with_row_groups(old, dict(self.arguments))
        except (ValueError, LookupError, TypeError) as error:
            raise MetadataError(f"{self.key} cannot be updated: {error}") from None


def encode_json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode()


def _edited(old: bytes | None, edits: list[JsonEdit]) -> bytes | None:
    top: dict[str, Any] = {} if old is None else {"": json.loads(old)}
    for verb, path, value in copy.deepcopy(edits):
        *parents, name = "", *path
        holder: Any = top
        for step in parents:
            holder = holder.get(step) if isinstance(holder, dict) else None
        if not isinstance(holder, dict):
            continue
        if verb == "put" or (verb == "default" and name not in holder):
            holder[name] = value
        elif verb == "include" and value not in holder.setdefault(name, []):
            holder[name] = [*holder[name], value]
        elif verb == "exclude" and value in holder.get(name, ()):
            holder[name] = [item for item in holder[name] if item != value]
        elif verb == "drop":
            holder.pop(name, None)
    return old if not top or (old and top[""] == json.loads(old)) else encode_json(top[""])
