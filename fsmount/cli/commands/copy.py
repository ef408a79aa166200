import functools
import re
from typing import Any

import click

from fsmount.cli.progress import progress_bar
from fsmount.config.options import given_options
from fsmount.errors import UsageError

_SIZES = "such as 64, 32x256x256 or z=32,y=256"


def _sizes(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> list[int] | dict[str, int] | None:
    if text is None:
        return None
    if re.fullmatch(r"\s*[0-9]{1,18}(\s*[xX,]\s*[0-9]{1,18})*\s*", text):
        return [*map(int, re.findall("[0-9]+", text))]
    named = [re.fullmatch(r"\s*(.+?)\s*=\s*([0-9]{1,18})\s*", item) for item in text.split(",")]
    if not all(named):
        raise click.BadParameter(f"expected sizes {_SIZES}")
    return {match[1]: int(match[2]) for match in named if match}


@click.command()
@click.argument("source")
@click.argument("destination", metavar="DEST")
@click.option("--view", default="", help="A folder of SOURCE's mount, such as raw/z_0-100/bin_2.")
@click.option(
    "--format",
    metavar="FORMAT",
    help="zarr, zarr2, ome-zarr, n5, precomputed or parquet (by DEST's name, else zarr).",
)
@click.option("--chunks", metavar="SIZES", callback=_sizes, help=f"The chunks' shape, {_SIZES}.")
@click.option("--shards", metavar="SIZES", callback=_sizes, help="The shape of Zarr v3 shards.")
@click.option("--codec", metavar="NAME[:LEVEL]", help="Such as zstd:9, blosc-lz4, gzip or none.")
@click.option("--levels", type=int, help="How many levels an OME-Zarr pyramid gets.")
@click.option(
    "--coordinates", is_flag=True, help="Make an array an xarray group, with its coordinates."
)
@click.option("--overwrite", is_flag=True, help="Delete the dataset at DEST first.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this dask.distributed cluster.")
@click.option("-o", "for_source", multiple=True, metavar="OPTS", help="Mount options.")
@click.option(
    "-O", "for_destination", multiple=True, metavar="OPTS", help="Those for DEST, if they differ."
)
def copy(
    source: str, destination: str, view: str, for_source: Any, for_destination: Any, **how: Any
) -> None:
    """Store an array, a table or a group, or a view of one, as a new dataset at DEST.

    SOURCE may be a path inside a running mount, which is then read from that mount's source.

    DEST appears once it is complete. After an interruption, the same command resumes.
    """
    from fsmount.api import copying, errors, mounted, opening
    from fsmount.api.addresses import Address

    try:
        origin = Address.of(source, view, given_options(for_source))
        target = Address.of(destination, "", given_options(for_destination or for_source))
        behind = mounted.behind_the_mount(origin)
        opened = opening.open_at(behind or origin)
        if not behind and (whole := origin.run(origin.top).source):
            copying.refuse_overlap([whole.catalog.store.location()], target)
        with progress_bar() as bar:
            update = functools.partial(bar.update, bar.add_task("copying", total=None))
            copying.copy(
                opened, target, progress=lambda done, n: update(completed=done, total=n), **how
            )
    except (errors.Error, ImportError) as error:
        raise UsageError(str(error).replace("; overwrite ", "; --overwrite ")) from None
    except KeyboardInterrupt:
        advice = " without --overwrite" * how["overwrite"]
        click.echo(f"fsmount: run the same command{advice} to resume", err=True)
        raise
