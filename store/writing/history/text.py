"""The log as people read it."""

import time
from collections.abc import Mapping, Sequence
from typing import Any


def render_log(commits: Sequence[Mapping[str, Any]]) -> str:
    """A line for each of `History.log`'s commits, and one more for a writer that then failed."""
    lines = []
    for commit in commits:
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(commit["time"]))
        user = commit["user"] or ("?" if commit["uid"] is None else f"uid {commit['uid']}")
        program = commit["program"] or "?"
        program += f" (pid {commit['pid']})" if commit["pid"] else ""
        changed = commit["changed"]
        changed += f" (undone by {commit['undone_by']})" if commit.get("undone_by") else ""
        lines.append("  ".join([commit["id"], when, user, program, commit["path"] or "-", changed]))
        if commit["failed"]:
            lines.append(f"    its writer then failed: {commit['failed']}")
    return "".join(f"{printable(line)}\n" for line in lines)


def printable(text: str) -> str:
    """A file's name may hold a line break or a terminal's commands."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
