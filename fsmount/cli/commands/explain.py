import os
from pathlib import Path
from typing import Any

import click

from fsmount import mount_table
from fsmount.errors import UsageError
from fsmount.names import spell_size


@click.command()
@click.argument("path")
def explain(path: str) -> None:
    """Say what PATH holds and costs, or why it does not exist."""
    _explain(mount_table.resolve(path))


def _explain(target: Path) -> None:
    folder = mount_table.containing_mount(target)
    answer = mount_table.ask(folder, "about")
    for name in target.relative_to(folder).parts:
        if not folder.is_dir():
            raise UsageError(f"{folder} is a file, so nothing is inside it")
        answer = mount_table.ask(folder, f"explain/{name}")
        folder /= name
        if "error" in answer:
            break
    if "error" in answer:
        click.echo(f"{click.format_filename(folder)} {answer['error']}")
        raise click.exceptions.Exit(1)
    click.echo(click.format_filename(target))
    for name, value in answer["facts"].items():
        click.echo(f"  {name + ':':9} {_spell(name, value)}")
    if answer["facts"].get("kind") == "link":
        _explain(Path(os.path.normpath(target.parent.resolve() / answer["facts"]["target"])))


def _spell(name: str, value: Any) -> str:
    if name == "size":
        return spell_size(value) + f" ({value} bytes)" * (value >= 1024)
    if isinstance(value, list):
        return (" x " if name == "shape" else ", ").join(map(str, value)) or "none"
    return str(value)
