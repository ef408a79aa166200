import json

import click

from fsmount import mount_table
from fsmount.store.writing.history.text import render_log

_ANSWER_SECONDS = 60


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--json", "as_json", is_flag=True, help="For programs.")
def log(folder: str, as_json: bool) -> None:
    """List the commits to a mount's datasets and files, newest first."""
    point = mount_table.containing_mount(mount_table.resolve(folder))
    commits = mount_table.ask(point, "log", timeout=_ANSWER_SECONDS)["commits"]
    if as_json:
        click.echo(json.dumps(commits, indent=2))
    else:
        click.echo(render_log(commits) or "There are no commits in history.\n", nl=False)
