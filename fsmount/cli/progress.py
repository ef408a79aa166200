"""The bar that long commands draw on a terminal."""

from rich import progress
from rich.console import Console


def progress_bar() -> progress.Progress:
    console = Console(stderr=True)
    amounts = progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
    left = progress.TimeRemainingColumn(elapsed_when_finished=True)
    columns = "{task.description}", progress.BarColumn(), *amounts, left
    return progress.Progress(*columns, console=console, disable=not console.is_terminal)
