import contextlib
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from fsmount import mount_table
from fsmount.cli.progress import progress_bar
from fsmount.errors import UsageError
from fsmount.names import spell_size

_READ_BYTES = 4 << 20
_ROW_BY_ROW = ("planes", "cells")


@click.command()
@click.argument("path")
def warm(path: str) -> None:
    """Fill the disk cache with what PATH needs: a file, a view, or a whole folder."""
    target = mount_table.resolve(path)
    point = mount_table.containing_mount(target)
    before = _traffic(point)
    if "disk_cache_size" not in before:
        _warn("this mount has no disk cache (-o cache_dir=DIR, for a remote source)")
    failures: list[str] = []
    with progress_bar() as bar:
        task = bar.add_task("measuring", total=None)
        _list_the_way(point, target)
        sizes = {file: file.stat().st_size for file in _files_for(target, failures)}
        bar.update(task, description="reading", total=sum(sizes.values()))
        for file in sizes:
            try:
                _read(file, lambda nbytes: bar.advance(task, nbytes))
            except OSError as error:
                failures.append(f"{file}: {error.strerror}")
    after = _traffic(point)
    used = after - before
    if failures:
        others = f" (and {len(failures) - 1} more)" if failures[1:] else ""
        raise UsageError(f"{failures[0]}{others}; see fsmount status {point}")
    click.echo(
        f"{click.format_filename(target)}: read {spell_size(sum(sizes.values()))}, "
        f"fetched {spell_size(used['bytes_read'])}"
    )
    needed, room = used["bytes_read"] + used["disk_cache_bytes_read"], after["disk_cache_size"]
    if "disk_cache_size" in after and needed > room:
        limit = f"cache_size={spell_size(room)}"
        _warn(f"that took {spell_size(needed)}, so not all of it fits {limit}")
    elif used["disk_cache_failures"]:
        _warn(f"some entries were damaged or could not be kept; see fsmount status {point}")


def _list_the_way(point: Path, target: Path) -> None:
    """So that `ls` and file dialogs can reach `target` with the server down."""
    for folder in target.parents:
        if folder.is_relative_to(point):
            with contextlib.suppress(OSError):
                kind = mount_table.ask(folder, "about").get("facts", {}).get("kind", "")
                if folder == point or kind.endswith("group"):
                    os.listdir(folder)


def _files_for(path: Path, failures: list[str], parent_shape: Any = None) -> Iterator[Path]:
    """The fewest files that need every stored byte under `path`."""
    if not _is_folder(path):
        yield path
        return
    answer = mount_table.ask(path, "about")
    facts = answer.get("facts", {})
    if "error" in answer or facts.get("kind") == "unreadable dataset":
        failures.append(f"{path}: {answer.get('error') or facts['reason']}")
        return
    if facts.get("kind") == "table":
        yield path / "data.arrow"
        return
    if "links" in facts:  # views/ holds nothing that is stored
        return
    shape = facts.get("shape")
    if shape is not None:
        if shape == parent_shape:  # the finest level, or a listed view
            return
        if os.path.exists(path / "data.raw"):
            yield path / "data.raw"
        else:  # an array of text, for one
            yield from sorted(path.glob("data.*"))[:1]
    for name in sorted(os.listdir(path)):
        child = path / name
        if shape is None:
            is_wanted = name != "dataset.nc" or _is_plain_file(child)
        else:
            is_wanted = name == "info.json" or (name not in _ROW_BY_ROW and _is_folder(child))
        is_repeat = child.is_symlink() or name in facts.get("computed", ())
        if is_wanted and not is_repeat:
            yield from _files_for(child, failures, shape)


def _is_plain_file(path: Path) -> bool:
    answer = mount_table.ask(path.parent, f"explain/{path.name}")
    return answer.get("facts", {}).get("kind") == "plain file"


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(path.stat().st_mode)


def _read(file: Path, advance: Callable[[int], None]) -> None:
    buffer = bytearray(_READ_BYTES)
    with file.open("rb", buffering=0) as source:
        # The daemon never hears of reads that the kernel can answer.
        os.posix_fadvise(source.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while nbytes := source.readinto(buffer):
            advance(nbytes)


def _traffic(point: Path) -> Counter[str]:
    counts = mount_table.ask(point, "status")["traffic"]
    return Counter({name: count for name, count in counts.items() if isinstance(count, int)})


def _warn(message: str) -> None:
    click.echo(f"fsmount: {message}", err=True)
