"""`mount.fsmount`, which mount(8) runs with neither PATH nor HOME."""

from typing import NoReturn

import click

from fsmount import mount_table
from fsmount.cli import group, launch
from fsmount.config.mount_file import plan_mount
from fsmount.config.options import given_options, split_options
from fsmount.errors import UsageError
from fsmount.fuse import unmounting

MOUNT_FAILURE, INCORRECT_INVOCATION = 32, 1


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("source")
@click.argument("folder", metavar="DIR")
@click.option("-o", "options", multiple=True, metavar="OPTS", help="As for fsmount mount.")
@click.option("-s", "sloppy", is_flag=True, help="Skip unknown options.")
@click.option("-f", "fake", is_flag=True, help="Check the arguments, and mount nothing.")
@click.option("-v", "verbose", is_flag=True, help="Say what was done.")
@click.option("-n", is_flag=True, expose_value=False, help="No effect.")
@click.option("-t", metavar="TYPE", expose_value=False, help="No effect.")
@click.option("-N", "namespace", hidden=True)
def helper(
    source: str,
    folder: str,
    options: tuple[str, ...],
    sloppy: bool,
    fake: bool,
    verbose: bool,
    namespace: str | None,
) -> None:
    """Mount SOURCE at DIR, for mount(8)."""
    if namespace:
        raise UsageError("-N is not supported; run mount under nsenter --mount")
    if "remount" in dict(split_options(options)):
        raise UsageError("a running mount's options cannot change; unmount it and mount it again")
    plan = plan_mount(source, given_options(options, sloppy=sloppy))
    point = mount_table.resolve(folder)
    if not fake:
        unmounting.clear_if_stale(point)
    name, entry = mount_table.source_name(plan.source), mount_table.mount_at(point)
    if entry and (entry.kind, entry.source) == (mount_table.FILESYSTEM_TYPE, name):
        # `mount -a` skips what it finds in the mount table, but there a source has no secrets.
        if name == source and not fake:
            raise UsageError(f"{name} is already mounted on {point}")
        outcome = "is already mounted on"
    elif fake:
        launch.check_mount_point(point, plan)
        outcome = "would be mounted on"
    else:
        launch.start(plan, point)
        outcome = "mounted on"
    if verbose:
        click.echo(f"{name} {outcome} {click.format_filename(point)}")


def main() -> NoReturn:
    group.run(helper, "mount.fsmount", failure=MOUNT_FAILURE, misuse=INCORRECT_INVOCATION)


if __name__ == "__main__":
    main()
