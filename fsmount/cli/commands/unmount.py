import click

from fsmount import mount_table
from fsmount.fuse import unmounting


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--stale", is_flag=True, help="Only if its daemon has died; otherwise do nothing.")
def unmount(folder: str, stale: bool) -> None:
    """Wait for commits, unmount DIR, and wait for its daemon to exit.

    Commits that the store has not taken after `timeout` seconds stay in the journal, and the
    command fails.
    """
    point = mount_table.resolve(folder)
    if stale:
        unmounting.clear_if_stale(point)
    else:
        unmounting.unmount(point, lambda message: click.echo(f"fsmount: {message}", err=True))
