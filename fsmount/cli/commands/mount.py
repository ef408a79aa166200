import click
from click.shell_completion import CompletionItem

from fsmount.cli import launch
from fsmount.config.mount_file import plan_mount
from fsmount.config.options import SPECS, describe_options, given_options, is_flag


class _ListingMountOptions(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("OPTS"):
            formatter.write_dl(describe_options())


def _complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    earlier, comma, start = typed.rpartition(",")
    spelt = (name if is_flag(name) else f"{name}=" for name in SPECS if name.startswith(start))
    return [CompletionItem(earlier + comma + option) for option in spelt]


@click.command(cls=_ListingMountOptions)
@click.argument("source")
@click.argument("folder", metavar="DIR")
@click.option(
    "-o",
    "options",
    multiple=True,
    metavar="OPTS",
    shell_complete=_complete,
    help="Mount options, such as memory=2G,writable.",
)
@click.option("--foreground", is_flag=True, help="Stay attached, and log to the terminal too.")
def mount(source: str, folder: str, options: tuple[str, ...], foreground: bool) -> None:
    """Show SOURCE as files in DIR.

    SOURCE is a path, a URL or a mount file (*.toml). The command returns once the mount answers.
    """
    launch.start(plan_mount(source, given_options(options)), folder, foreground=foreground)
