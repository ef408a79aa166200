"""`umount.fuse.fsmount`, through which umount(8) and systemd wait for commits."""

import click

from fsmount import mount_table
from fsmount.cli import group
from fsmount.errors import UsageError
from fsmount.fuse import unmounting
from fsmount.system.mount_helper import INCORRECT_INVOCATION, MOUNT_FAILURE

_NAME = "umount.fuse.fsmount"


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("folder", metavar="DIR")
@click.option("-l", "lazy", is_flag=True, help="Detach now; the daemon ends with its last user.")
@click.option("-f", "force", is_flag=True, help="Cut the daemon off, and wait for nothing.")
@click.option("-n", "-r", "-v", "ignored", is_flag=True, expose_value=False, help="No effect.")
@click.option("-t", metavar="TYPE", expose_value=False, help="No effect.")
@click.option("-N", "namespace", hidden=True)
def helper(folder: str, lazy: bool, force: bool, namespace: str | None) -> None:
    """Unmount DIR, for umount(8)."""
    if namespace:
        raise UsageError("-N is not supported; run umount under nsenter --mount")
    point = mount_table.resolve(folder)
    if lazy or force:
        unmounting.detach(point, lazy=lazy, force=force)
    else:
        unmounting.unmount(point, lambda message: click.echo(f"{_NAME}: {message}", err=True))


if __name__ == "__main__":
    group.run(helper, _NAME, failure=MOUNT_FAILURE, misuse=INCORRECT_INVOCATION)
