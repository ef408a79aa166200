"""From a path inside a running mount to the source, options and view behind it."""

import os
from dataclasses import replace
from pathlib import Path

from fsmount import mount_table, names
from fsmount.api import session
from fsmount.api.addresses import Address
from fsmount.errors import UsageError
from fsmount.formats.registry import FORMATS
from fsmount.store.drivers.files.inside import VIEWS

_OF_THEIR_FOLDER = ("data", "dataset")


def behind_the_mount(address: Address) -> Address | None:
    """None unless its source lies in one of our mounts. Its own options win over the mount's."""
    if "://" in address.source:
        return None
    path = mount_table.resolve(address.source)
    if not any(map(mount_table.is_ours, (path, *path.parents))):
        return None
    try:
        folder, rest = _deepest_folder(Path(os.path.realpath(path)))
        answer = mount_table.ask(folder, "origin")
        steps = _without_file(folder, [*names.split_view(answer.get("path", "")), *rest], rest)
    except FileNotFoundError:
        raise UsageError(f"{path} is in a mount by an earlier fsmount; mount it again") from None
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    if "error" in answer:
        raise UsageError(f"{path}: {answer['error']}")
    given = session.parse_keywords(answer["options"]) | dict(address.given)
    found = replace(Address.of(answer["source"], "", given), steps=(*steps, *address.steps))
    if answer["server"] is not None and not address.given:
        source = found.run(found.top).source
        if source and (there := source.catalog.store.location()).server != answer["server"]:
            raise UsageError(
                f"{path}: this environment leads to {there}, not to the mount's server"
            )
    return found


def _deepest_folder(path: Path) -> tuple[Path, list[str]]:
    """What does not exist is followed later, by code that can say why."""
    rest: list[str] = []
    while not mount_table.is_ours(path) and not path.is_dir():
        path, rest = path.parent, [path.name, *rest]
    return path, rest


def _without_file(folder: Path, steps: list[str], rest: list[str]) -> list[str]:
    """A file stands for the dataset that it shows or, if it is a stored one, that it holds."""
    if not steps:
        return steps
    *above, name = steps
    stem, suffix = names.split_suffix(name, [*FORMATS, "zarr"])
    if len(rest) == 1:
        kind = mount_table.ask(folder, f"explain/{name}").get("facts", {}).get("kind")
        if kind == "plain file":
            return [*above, name + VIEWS]
        if kind and suffix:
            return above if stem in _OF_THEIR_FOLDER else [*above, stem]
    elif not rest and suffix == "zarr" and stem in _OF_THEIR_FOLDER:
        kind = mount_table.ask(folder, "about").get("facts", {}).get("kind", "")
        return above if kind.endswith("nowhere stored") else steps
    return steps
