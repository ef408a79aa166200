import click

from fsmount import mount_table
from fsmount.names import printable


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("commit", metavar="[ID]", required=False)
def undo(folder: str, commit: str | None) -> None:
    """Revert a mount's last commit, or that one, as a new commit.

    It is refused if it would overwrite later work.
    """
    entry = mount_table.undo(mount_table.containing_mount(mount_table.resolve(folder)), commit)
    path = f" ({entry['path']})" if entry["path"] else ""
    click.echo(printable(f"Undid {entry['undoes']}{path}, as commit {entry['id']}."))
