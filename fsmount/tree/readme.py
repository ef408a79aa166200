"""The text of README.txt: what is in a mount, with paths that work on this very data."""

import concurrent.futures
import contextlib
import shlex
from collections.abc import Iterable, Iterator, Sequence

from fsmount.config.mount_file import DatasetEntry
from fsmount.names import printable
from fsmount.paths.base import ArrayPath, DatasetPath
from fsmount.paths.plates import IMAGES
from fsmount.paths.variables import VariablesPath
from fsmount.store.drivers.files.stacks.series import STACK
from fsmount.store.errors import EngineError
from fsmount.store.runtime.jobs import current_job
from fsmount.store.runtime.workers import Workers
from fsmount.tree.arrays.views_folder import in_columns
from fsmount.tree.tour.arrays import Example, for_array, for_variables
from fsmount.tree.tour.exploring import Sight, explore

README = "README.txt"
_MOST_SECONDS_EXPLORING = 3.0
_MOST_SECONDS_EXPLORING_AGAIN = 0.05

_INTRODUCTION = """\
{title}, served by fsmount.

Each array or table is a folder. Its data.* files hold the same values in different formats, made
as you read them, and info.json describes it. Views are folders that `ls` does not show: type their
names, and chain as many as you like.
"""
_AFTER_DATASETS = """

Each array or table is a folder. Its data.* files hold the same values in different formats, and
info.json describes it. Views are folders that `ls` does not show: type their names, and chain as
many as you like. In each array's folder, views/ has links to some and says how to name others.

`fsmount explain PATH` says what a path holds and costs, or why it cannot be read.
"""
_ENDING = """
`fsmount explain PATH` says what a path holds and costs, or why it does not exist.
"""
_KINDS = {
    "plate": "",
    "variables": "A view of it applies to every variable. Dates go like at_time_2020-02.",
    "map": "Views also go by coordinate, like at_lon_-10to30.",
    "array": "Views also go by position in units, like at_x_10to20um, where an axis has one.",
    "labels": "",
    "table": "Other tests go like where_age_gt_30, and shuffle_, split_ and shard_ are views too.",
    "files": "",
}
"""In the order of their sections, each with the line that ends it."""


class Readme:
    """Listing the root needs this file's size, so a stalled child is not waited for."""

    def __init__(self, title: str, workers: Workers) -> None:
        self._title, self._workers = title, workers
        self._last: tuple[object, str] | None = None
        """With what it was made from. Checking its paths again would slow every listing."""

    def text(self, top: DatasetPath) -> str:
        first_wait = min(_MOST_SECONDS_EXPLORING, current_job().patience / 6)
        seconds = _MOST_SECONDS_EXPLORING_AGAIN if self._last else first_wait
        sights, is_complete = _explore_for(top, self._workers, seconds)
        chosen = _one_of_each_kind(sights)
        basis = [(kind, s.prefix, s.of_files, _version(s.path)) for kind, s in chosen.items()]
        if not self._last or (is_complete and basis != self._last[0]):
            current_job().before_waiting()
            sections = "".join(_section(kind, sight) for kind, sight in chosen.items())
            self._last = basis, _INTRODUCTION.format(title=self._title) + sections + _ENDING
        return self._last[1]


def _explore_for(top: DatasetPath, workers: Workers, seconds: float) -> tuple[list[Sight], bool]:
    """What was found, and whether there was time to finish."""
    if not current_job().may_wait:
        return list(explore(top)), True
    sights: list[Sight] = []

    def collect() -> None:
        for sight in explore(top):
            sights.append(sight)  # one by one, as the caller takes what there is so far

    is_complete = bool(concurrent.futures.wait([workers.spawn(README, collect)], seconds).done)
    current_job().note_progress()
    return sights[:], is_complete


def _one_of_each_kind(sights: Iterable[Sight]) -> dict[str, Sight]:
    """The first, or of arrays the first with the most axes."""
    chosen: dict[str, Sight] = {}
    for sight in sorted(sights, key=lambda each: -_rank(each.path)):
        for kind in _kinds_of(sight):
            chosen.setdefault(kind, sight)
    if "array" in chosen and len(chosen) > 1 and _rank(chosen["array"].path) < 2:
        del chosen["array"]  # most likely a coordinate
    return {kind: chosen[kind] for kind in _KINDS if kind in chosen}


def _rank(path: DatasetPath) -> int:
    return len(path.array.shape) if isinstance(path, ArrayPath) else 0


def _kinds_of(sight: Sight) -> Iterator[str]:
    if isinstance(path := sight.path, ArrayPath):
        described = path.array.description
        yield "labels" if described.is_label else "map" if described.horizontal else "array"
    elif isinstance(path, VariablesPath):
        yield "variables"
    elif path.is_table:
        yield "table"
    elif IMAGES in path.unlisted:
        yield "plate"
    if sight.of_files:
        yield "files"


def _version(path: DatasetPath) -> object:
    if isinstance(path, VariablesPath):
        return [(name, array.key) for name, array in path.variables.arrays.items()]
    if path.is_table:
        return path.table.key  # type: ignore[attr-defined]
    return (path.array.key, path.array.description.axes) if isinstance(path, ArrayPath) else None


def _section(kind: str, sight: Sight) -> str:
    what, examples = _describe(kind, sight)
    rows = []
    with contextlib.suppress(EngineError):  # a broken dataset must not fail the root's listing
        for path, purpose in examples:
            rows.append((shlex.quote(sight.prefix + path), purpose))
    heading = printable(f"{sight.prefix or 'This folder'} {what}.")
    ending = f"\n{_KINDS[kind]}\n" if _KINDS[kind] else ""
    return f"\n{heading} Try:\n\n{in_columns(rows)}{ending}" if rows else ""


def _describe(kind: str, sight: Sight) -> tuple[str, Iterable[Example]]:
    if kind == "files":
        purposes = {STACK: "the numbered files as one dataset"}
        other = "that file as a dataset, with every view; so for each such file"
        return "has files", [(f"{n}/", purposes.get(n, other)) for n in sight.of_files]
    if kind == "plate":
        fields = f"{IMAGES}/", "a link to each field, named after its well"
        return "is a plate", [fields, ("overview/", "the whole plate as one image")]
    if isinstance(path := sight.path, ArrayPath):
        described = path.array.description
        shape = ", ".join(f"{axis.name} {axis.size}" for axis in described.axes)
        noun = {"labels": "labels of ", "map": "a map of "}.get(kind, "")
        return f"is {noun}{described.dtype} ({shape})", for_array(path.array)
    if isinstance(path, VariablesPath):
        return "is an xarray group", for_variables(path.variables)
    from fsmount.tree.tour.tables import for_table  # loads pyarrow

    return "is a table", for_table(path.table)  # type: ignore[attr-defined]


def introduce_datasets(datasets: Sequence[DatasetEntry]) -> str:
    """Those of a mount file."""
    width = max(len(dataset.name) for dataset in datasets) + 1
    lines = ["Datasets served by fsmount:", ""]
    for dataset in datasets:
        address = "/".join([dataset.origin.rstrip("/"), *dataset.view])
        note = "  (writable)" if dataset.options.can_write else ""
        lines.append(f"    {dataset.name + '/':{width}}   {address}{note}")
    return "\n".join(lines) + _AFTER_DATASETS
