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

JsonEdit = tuple[Literal["put", "default", "drop", "include", "exclude", "revert"], list[str], Any]
"""Set the field at a path, set it if absent, or delete it; add to its list, or take from it; or
take back another edit. Skipped if the field has no parent."""


@dataclass(frozen=True)
class Amendment:
    key: str
    how: Literal["json", "row groups", "claim", "absent"]
    arguments: list[Any]
    """`JsonEdit`s; Petastorm's pairs of a part and its row groups; or the one text allowed."""
    old: bytes | None = None
    """What it was made on, once that is known."""
    found_ns: int = 0
    spelling: bytes | None = None
    """The bytes to write if they say the same as the result, so that an undo is exact."""

    @property
    def is_guard(self) -> bool:
        return self.how in ("claim", "absent")

    def made_on(self, old: bytes | None) -> bytes | None:
        """Doing it twice changes nothing. `ConflictError` if someone else has the key."""
        if self.is_guard:
            ours = self.arguments[0].encode()
            if old not in (None, ours):
                raise ConflictError(f"{self.key.rpartition('/')[0]} has been made by someone else")
            return ours if self.how == "claim" else old
        try:
            if self.how == "json":
                return self._edited(old)
            from fsmount.store.conventions.petastorm import with_row_groups

            return old and with_row_groups(old, dict(self.arguments))
        except (ValueError, LookupError, TypeError) as error:
            raise MetadataError(f"{self.key} cannot be updated: {error}") from None

    def inverse(self) -> "Amendment | None":
        """Takes back what this did to `old`, and leaves what others have done since.

        Petastorm ignores an entry whose part has gone, so its index needs none.
        """
        if self.how != "json":
            return None
        top, edits = _parsed(self.old), list[JsonEdit]()
        for verb, path, value in copy.deepcopy(self.arguments):
            found = _field(top, path)
            self._edit(top, (verb, path, value))
            if not _same(left := _field(top, path), found):
                kind = value["of"] if verb == "revert" else verb
                edits.insert(0, ("revert", path, {"of": kind, "left": left, "found": found}))
        return Amendment(self.key, "json", edits, spelling=self.old) if edits else None

    def _edited(self, old: bytes | None) -> bytes | None:
        top = _parsed(old)
        for edit in copy.deepcopy(self.arguments):
            self._edit(top, edit)
        if _same(top, _parsed(old)):
            return old
        if self.spelling and _same(top, _parsed(self.spelling)):
            return self.spelling
        if top and old and not old.isascii():  # netCDF, which writes such, cannot read \u escapes
            return json.dumps(top[""], indent=2, ensure_ascii=False).encode(
                errors="backslashreplace"
            )
        return encode_json(top[""]) if top else None

    def _edit(self, top: dict[str, Any], edit: JsonEdit) -> None:
        verb, path, value = edit
        holder, name = _holder(top, path)
        if holder is None:
            return
        if verb == "put" or (verb == "default" and name not in holder):
            holder[name] = value
        elif verb == "drop":
            holder.pop(name, None)
        elif verb == "include" and value not in holder.setdefault(name, []):
            holder[name] = [*holder[name], value]
        elif verb == "exclude" and name in holder:
            holder[name] = [each for each in holder[name] if each != value]
        elif verb == "revert" and not _revert(holder, name, **value):
            raise ConflictError(f"{'/'.join(path) or 'the content'} of {self.key} has been changed")


def encode_json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode()


def same_json(first: bytes | None, second: bytes | None) -> bool:
    try:
        return first == second or _same(_parsed(first), _parsed(second))
    except (ValueError, RecursionError):
        return False


def _revert(holder: dict[str, Any], name: str, of: str, left: list[Any], found: list[Any]) -> bool:
    """`left` and `found` hold the field's value, or nothing. False if later work is in the way."""
    now = [holder[name]] if name in holder else []
    if _same(now, left):
        if found:
            holder[name] = found[0]
        else:
            del holder[name]
    elif of in ("include", "exclude") and isinstance(items := holder.get(name, []), list):
        before, after = list[Any](*found), list[Any](*left)
        kept = [each for each in items if each in before or each not in after]
        kept += [each for each in before if each not in after and each not in kept]
        if kept != items:
            holder[name] = kept
    else:  # what was only a default stays for those who have built on it
        return of == "default" or _same(now, found)
    return True


def _parsed(document: bytes | None) -> dict[str, Any]:
    return {} if document is None else {"": json.loads(document)}


def _holder(top: dict[str, Any], path: list[str]) -> tuple[dict[str, Any] | None, str]:
    *parents, name = "", *path
    holder: Any = top
    for step in parents:
        holder = holder.get(step) if isinstance(holder, dict) else None
    return holder if isinstance(holder, dict) else None, name


def _field(top: dict[str, Any], path: list[str]) -> list[Any]:
    holder, name = _holder(top, path)
    return [copy.deepcopy(holder[name])] if holder and name in holder else []


def _same(first: Any, second: Any) -> bool:
    """As text, since NaN differs from itself."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)
