"""From a path inside a running mount to the source, options and view behind it."""

import os
from dataclasses import replace
from pathlib import Path

from fsmount import mount_table, names
from fsmount.api import session
from fsmount.api.addresses import Address
from fsmount.errors import UsageError


def behind_the_mount(address: Address) -> Address | None:
    """None unless its source lies in one of our mounts. Its own options win over the mount's."""
    if "://" in address.source:
        return None
    path = mount_table.resolve(address.source)
    if not any(map(mount_table.is_ours, (path, *path.parents))):
        return None
    try:
        folder, rest = _folder_above(Path(os.path.realpath(path)))
        answer = mount_table.ask(folder, "origin")
        if len(rest) == 1:
            rest = mount_table.ask(folder, f"dataset/{rest[0]}")["steps"]
    except FileNotFoundError:
        raise UsageError(f"{path} is in a mount by an earlier fsmount; mount it again") from None
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    if "error" in answer:
        raise UsageError(f"{path}: {answer['error']}")
    steps = names.split_view(answer["path"])
    given = session.parse_keywords(answer["options"]) | dict(address.given)
    found = replace(Address.of(answer["source"], "", given), steps=(*steps, *rest, *address.steps))
    if answer["server"] is not None and not address.given:
        source = found.run(found.top).source
        if source and (there := source.catalog.store.location()).server != answer["server"]:
            raise UsageError(
                f"{path}: this environment leads to {there}, not to the mount's server"
            )
    return found


def _folder_above(path: Path) -> tuple[Path, list[str]]:
    """The nearest that exists. The rest is followed later, by code that can say what is wrong."""
    rest: list[str] = []
    while not mount_table.is_ours(path) and not (rest and path.is_dir()):
        path, rest = path.parent, [path.name, *rest]
    return path, rest
