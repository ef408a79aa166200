import os
import sys

import click

from fsmount.cli.installing import installation
from fsmount.errors import UsageError


@click.command()
@click.option("--user", is_flag=True, help="Only a user service, man page and completion, for you.")
@click.option("--undo", is_flag=True, help="Remove what was installed.")
def setup(user: bool, undo: bool) -> None:
    """Install the mount helpers, systemd units, man page and shell completion.

    Afterwards mount -t fuse.fsmount and /etc/fstab work, and umount waits for commits. Run it
    again after moving or upgrading fsmount.
    """
    if not user and os.geteuid() != 0:
        command = f"sudo {sys.executable} -m fsmount setup"
        raise UsageError(f"this needs root: run {command}, or add --user")
    files = list(installation.user_files() if user else installation.system_files())
    if undo:
        for file in files:
            if file.is_ours:
                file.remove()
                click.echo(f"removed {file.path}")
    else:
        if foreign := [file.path for file in files if file.is_foreign]:
            raise UsageError(f"{foreign[0]} was not installed by fsmount setup; move it away first")
        os.umask(0o022)
        for file in files:
            file.write()
            click.echo(f"installed {file.path}")
        if not user and os.stat(sys.prefix).st_uid != 0:
            warning = f"root will run the code in {sys.prefix}, which another user can change"
            click.echo(f"fsmount: warning: {warning}", err=True)
    installation.reload_systemd(user=user)
