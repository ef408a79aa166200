"""`_spark_metadata`, in which a Spark streaming sink lists the files that it has committed."""

import json
import re
from collections.abc import Collection, Iterable
from urllib.parse import unquote

from fsmount.store.errors import MetadataError

FOLDER = "_spark_metadata"
_BATCH = re.compile(r"([0-9]{1,19})(\.compact)?")


def current_batches(names: Iterable[str]) -> list[str]:
    """The last compacted batch, which holds all before it, and those that follow."""
    batches = {int(found[1]): found for found in map(_BATCH.fullmatch, sorted(names)) if found}
    first = max((number for number, found in batches.items() if found[2]), default=0)
    numbers = sorted(number for number in batches if number >= first)
    for expected, number in enumerate(numbers, first):
        if number != expected:
            raise MetadataError(f"batch {expected} is missing")
    return [batches[number][0] for number in numbers]


def committed_paths(batches: Iterable[bytes]) -> list[str]:
    """In the order written. They are absolute, and say where the folder was then."""
    paths: dict[str, None] = {}
    deleted = set()
    for batch in batches:
        version, *lines = batch.splitlines() or [b""]
        if version != b"v1":
            raise MetadataError(f"a batch starts with {version[:20]!r}, and only v1 is known")
        for entry in map(json.loads, filter(bytes.strip, lines)):
            path, action = unquote(entry["path"]), entry["action"]
            if action == "delete":
                deleted.add(path)
            elif action != "add":
                raise MetadataError(f"the action {action!r} is unknown")
            elif not entry.get("isDir"):
                paths[path] = None
    return [path for path in paths if path not in deleted]


def relative_key(path: str, first_columns: Collection[str]) -> str:
    """Below the sink's folder, whose own name may look like a partition's too."""
    *folders, name = path.split("/")
    start = len(folders)
    while start and folders[start - 1].find("=") > 0:
        start -= 1
        if folders[start].partition("=")[0] in first_columns:
            return "/".join([*folders[start:], name])
    return name
