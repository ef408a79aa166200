"""How names and numbers are spelled in a mount: escapes, suffixes, ranges and sizes."""

import hashlib
import re
from collections.abc import Collection, Iterable
from urllib.parse import quote, unquote

from fsmount.store.errors import ViewError

_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")

NUMBER = r"-?[0-9]+(?:\.[0-9]+)?"
_INDEX_RANGE = re.compile(r"([0-9]+)(?:-([0-9]*)|to([0-9]+))(?:_step([0-9]+))?")
_UNFIT_FOR_A_NAME = re.compile(r"[/\\%\x00-\x1f\x7f\udc80-\udcff]|^\.")
_EMPTY_NAME = "%empty"
_LONGEST_NAME_BYTES = 240
_CUT_MARK = "%~"


def escape(text: str) -> str:
    """`text` as part of a view name. `+` is escaped too, as it separates the items of a list."""
    return quote(text, safe="", errors="surrogatepass").replace("~", "%7E")


def unescape(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def as_file_name(text: str) -> str:
    """Stored text as one visible name, changed as little as possible. No two texts share one."""
    name = _UNFIT_FOR_A_NAME.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", text)
    if len(encoded := name.encode()) > _LONGEST_NAME_BYTES:
        digest = hashlib.blake2b(encoded, digest_size=16).hexdigest()
        return encoded[:200].decode(errors="ignore") + _CUT_MARK + digest
    return name or _EMPTY_NAME


def from_file_name(name: str, known: Collection[str]) -> str | None:
    """The text behind a name from `as_file_name`, or behind any other spelling of it."""
    if _CUT_MARK in name:
        return next((text for text in known if name in (text, as_file_name(text))), None)
    spellings = ("" if name == _EMPTY_NAME else unescape(name), name)
    return next((text for text in spellings if text in known), None)


def split_name(text: str, known: Iterable[str]) -> tuple[str, str] | None:
    """The longest known name that `text` starts with, and what follows its underscore."""
    names = set(known)
    for end in reversed([at for at, character in enumerate(text) if character == "_"]):
        if (name := unescape(text[:end])) in names:
            return name, text[end + 1 :]
    return None


def split_suffix(name: str, suffixes: Iterable[str]) -> tuple[str, str]:
    """`X.csv` as (`X`, `csv`), and any other name with no suffix. The longest suffix wins."""
    suffix = max((s for s in suffixes if name[1:].endswith(f".{s}")), key=len, default=None)
    return (name.removesuffix(f".{suffix}"), suffix) if suffix else (name, "")


def printable(text: str) -> str:
    """For a terminal. Other users choose the names of files and programs."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def parse_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) >= 2**63:
        raise ViewError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def parse_number(text: str) -> int | float:
    if not re.fullmatch(NUMBER, text):
        raise ViewError(f"{text!r} is not a decimal number")
    return float(text) if "." in text else int(text)


def parse_index_range(text: str, size: int, what: str) -> range | None:
    """`A-B`, `A-` or `AtoB`, with an optional `_stepN`. None if `text` has another form."""
    if not (match := _INDEX_RANGE.fullmatch(text)):
        return None
    start, step = parse_count(match[1]), parse_count(match[4] or "1")
    stop = parse_count(match[3]) + 1 if match[3] else parse_count(match[2] or str(size))
    if stop > size or start >= size:
        raise ViewError(f"{what} has {size} positions, so {text} is out of range")
    if start >= stop or step == 0:
        raise ViewError(f"{text} selects nothing of {what}")
    return range(start, stop, step)


def pad(number: int, count: int) -> str:
    """`number` as it is listed among `count` others: all equally wide, so that they sort."""
    return str(number).zfill(max(4, len(str(count - 1))))


def split_view(view: str) -> tuple[str, ...]:
    return tuple(step for step in view.strip().split("/") if step not in ("", "."))


def spell_size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{nbytes / 1024**power:.1f} {_UNITS[power]}" if power else f"{nbytes} bytes"
