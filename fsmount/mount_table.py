"""Finding mounts and asking them questions, from outside the daemon."""

import concurrent.futures
import contextlib
import errno
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fsmount.errors import UsageError
from fsmount.store.location import public_url
from fsmount.store.runtime.workers import start_thread

FILESYSTEM_TYPE = "fuse.fsmount"
CONTROL_FOLDER = ".fsmount"
LAST_COMMIT = "last"


@dataclass(frozen=True)
class MountEntry:
    point: Path
    kind: str
    device: str
    """`major:minor`, which names the mount under /sys."""
    source: str
    id: str


def mounts(process: str = "self") -> Iterator[MountEntry]:
    for line in Path("/proc", process, "mountinfo").read_bytes().splitlines():
        fields = [_unescape(field) for field in line.split(b" ")]
        kind, source = fields[fields.index("-", 6) + 1 :][:2]
        yield MountEntry(Path(fields[4]), kind, fields[2], source, fields[0])


def userspace_points() -> set[Path]:
    """Those with a line in the table that mount(8) keeps for itself."""
    try:
        table = Path("/run/mount/utab").read_bytes()
    except FileNotFoundError:
        return set()
    return {Path(_unescape(field)) for field in re.findall(rb" TARGET=(\S+)", table)}


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))


def mount_at(point: Path) -> MountEntry | None:
    """The topmost mount exactly there. Never touches the mount itself."""
    return {entry.point: entry for entry in mounts()}.get(point)


def source_name(source: str) -> str:
    """What the mount table shows for a source: no secrets, and printable ASCII only."""
    return quote(os.fsencode(public_url(source)), safe=bytes(range(32, 127)))


def is_ours(point: Path) -> bool:
    entry = mount_at(point)
    return entry is not None and entry.kind == FILESYSTEM_TYPE


def resolve(path: str | Path) -> Path:
    """Like `Path.resolve`, but stops looking once inside one of our mounts, which may be dead."""
    resolved = Path("/")
    parts = list(Path(path).absolute().parts[1:])
    while parts and not (is_ours(resolved) and parts[0] != ".."):
        step = resolved / parts.pop(0)
        resolved = step if is_ours(step) else Path(os.path.realpath(step))
    return Path(os.path.normpath(resolved.joinpath(*parts)))


def containing_mount(path: Path) -> Path:
    for folder in (path, *path.parents):
        if is_ours(folder):
            return folder
    raise UsageError(f"{path} is not in a folder mounted by fsmount")


def refuse_as_destination(path: str) -> None:
    """A mount takes files, and not a dataset's objects. Names the place behind it, if it can."""
    target = resolve(path)
    if (point := next(filter(is_ours, (target, *target.parents)), None)) is None:
        return
    instead = "a place outside it"
    with contextlib.suppress(OSError):
        folder = next(each for each in (*target.parents, point) if _is_folder_in(point, each))
        if stored := ask(folder, "about").get("facts", {}).get("source"):
            instead = "/".join([stored.rstrip("/"), *target.relative_to(folder).parts])
    raise UsageError(f"{target} is inside the mount {point}; write the dataset to {instead}")


def _is_folder_in(point: Path, path: Path) -> bool:
    return path == point or (path.is_relative_to(point) and path.is_dir())


def ask(
    folder: Path, question: str, *, timeout: float | None = None, is_command: bool = False
) -> dict[str, Any]:
    """Read a control file. Raises `OSError`, or `TimeoutError` if the daemon is frozen."""

    def read() -> bytes:
        with (folder / CONTROL_FOLDER / question).open("r+b" if is_command else "rb") as file:
            return file.read()

    answer = start_thread("asking", read)
    if not concurrent.futures.wait([answer], timeout).done:
        raise TimeoutError(0, "the daemon does not answer", str(folder))
    return json.loads(answer.result())


def undo(point: Path, commit: str | None) -> dict[str, Any]:
    """Has the daemon do it, as it has the credentials. Gives the new commit's entry in the log."""
    if commit is not None and not re.fullmatch(r"[\w-]{1,64}", commit):
        raise UsageError(f"{commit!r} is not the id of a commit; fsmount log lists them")
    try:
        answer = ask(point, f"undo/{commit or LAST_COMMIT}", is_command=True)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS):
            raise
        cause = (
            "it is mounted read-only" if error.errno == errno.EROFS else "you may not write in it"
        )
        raise UsageError(f"nothing can be undone in {point}: {cause}") from None
    if "error" in answer:
        raise UsageError(answer["error"])
    return answer
