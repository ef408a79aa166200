import multiprocessing
import re
import shlex
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from fsmount import mount_table
from fsmount.cli import launch
from fsmount.cli.demo.tour import TOUR
from fsmount.config.mount_file import MountPlan
from fsmount.config.options import Options
from fsmount.fuse import unmounting


@click.command()
@click.argument("folder", metavar="[DIR]", default="~/fsmount-demo")
def demo(folder: str) -> None:
    """Make sample data in DIR (~/fsmount-demo), mount it, and print things to try."""
    home = mount_table.resolve(Path(folder).expanduser())
    source, point = home / "samples", home / "mount"
    unmounting.clear_if_stale(point)
    if not mount_table.is_ours(point):
        point.mkdir(parents=True, exist_ok=True)
        if not source.exists():
            click.echo(f"Making sample data in {click.format_filename(source)}")
            # In a process of its own: this one must have no threads when it forks the daemon.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as helper:
                helper.submit(_create_samples, source).result()
        launch.start(MountPlan(str(source), Options(writable=True)), point)
    quoted = shlex.quote(click.format_filename(point))
    click.echo("A simulated organoid (Zarr) and a table of shapes (Parquet) are mounted.")
    click.echo(f"Go there:\n\n    cd {quoted}\n")
    click.echo(re.sub(r"(?m)^    .*\n", r"\g<0>\n", TOUR), nl=False)
    click.echo(f"When you have finished:\n    cd && fsmount unmount {quoted}")


def _create_samples(source: Path) -> None:
    from fsmount.cli.demo import samples

    samples.create(source)
