"""The text of README.txt: what is in a mount, with paths that work on this very dataset."""

import concurrent.futures
import contextlib
import functools
import itertools
import shlex
from collections import deque
from collections.abc import Sequence

from fsmount.config.mount_file import DatasetEntry
from fsmount.names import escape
from fsmount.paths.base import ArrayPath, DatasetPath
from fsmount.paths.stored import GroupPath
from fsmount.store.arrays import Axis
from fsmount.store.conventions.space_axes import space_axes
from fsmount.store.errors import EngineError
from fsmount.store.runtime.jobs import current_job
from fsmount.store.runtime.workers import Workers
from fsmount.tree.arrays.contents import ArrayContents

README = "README.txt"
_MOST_FOLDERS_OPENED = 8
_MOST_SECONDS_EXPLORING = 3.0
_MOST_SECONDS_EXPLORING_AGAIN = 0.05
_CROP_EDGE = 256

_INTRODUCTION = """\
{title}, served by fsmount.

Each array is a folder. Its data.* files hold the same values in different formats, made as you
read them, and info.json describes it. Views are folders that `ls` does not show: type their
names, and chain as many as you like. They go by index (z_0-10), by name (c_DAPI) or by coordinate
(at_x_10to20um, at_lon_-10to30, at_time_2020-02, bin_time_month). In a group that has dataset.nc,
a view applies to every variable, and vars_a+b chooses some.

An array of one or two axes, such as a point's time series, also has data.csv with its coordinates.
`ls` does not show that either.
"""
_AFTER_DATASETS = """

Each array or table is a folder. Its data.* files hold the same values in different formats, and
info.json describes it. Views are folders that `ls` does not show: type their names, such as
z_0-10/bin_2/data.tif or rows_0-100/data.csv. An array of one or two axes also has an unlisted
data.csv, with its coordinates.

`fsmount explain PATH` says what a path holds and costs, or why it cannot be read.
"""
_ENDING = """
`fsmount explain PATH` says what a path holds and costs, or why it does not exist.
"""


class Readme:
    """Listing the root needs this file's size, so a stalled child is not waited for."""

    def __init__(self, title: str, workers: Workers) -> None:
        self._title, self._workers = title, workers
        self._last: str | None = None

    def text(self, top: DatasetPath) -> str:
        first_wait = min(_MOST_SECONDS_EXPLORING, current_job().patience / 6)
        seconds = _MOST_SECONDS_EXPLORING_AGAIN if self._last else first_wait
        arrays, is_complete = _explore(top, self._workers, seconds)
        if is_complete or not self._last:
            self._last = _introduce(self._title, arrays)
        return self._last


def _introduce(title: str, arrays: list[tuple[str, ArrayPath]]) -> str:
    text = _INTRODUCTION.format(title=title)
    if arrays:
        ranks = [(len(path.array.shape), not path.array.description.is_label) for _, path in arrays]
        prefix, folder = arrays[ranks.index(max(ranks))]
        description = folder.array.description
        shape = ", ".join(f"{axis.name} {axis.size}" for axis in description.axes)
        text += f"\n{prefix or 'This folder'} is {description.dtype} ({shape}). Try:\n\n"
        examples = [(shlex.quote(prefix + path), what) for path, what in _examples(folder)]
        width = max((len(path) for path, _ in examples), default=0)
        text += "".join(f"    {path:{width}}   {what}\n" for path, what in examples)
    return text + _ENDING


def _explore(
    top: DatasetPath, workers: Workers, seconds: float
) -> tuple[list[tuple[str, ArrayPath]], bool]:
    """The arrays among the first few datasets, and whether there was time to open them all."""
    if isinstance(top, ArrayPath):
        return [("", top)], True
    arrays: list[tuple[str, ArrayPath]] = []
    waiting = deque(_datasets_in("", top))

    def explore() -> None:
        for _ in range(_MOST_FOLDERS_OPENED):
            if not waiting:
                return
            prefix, parent, name = waiting.popleft()
            with contextlib.suppress(EngineError):
                child = parent.member(name)
                if isinstance(child, ArrayPath):
                    arrays.append((f"{prefix}{name}/", child))
                elif isinstance(child, DatasetPath):
                    waiting.extendleft(reversed(_datasets_in(f"{prefix}{name}/", child)))

    if not current_job().may_wait:
        explore()
        return arrays, True
    is_complete = bool(concurrent.futures.wait([workers.spawn(README, explore)], seconds).done)
    current_job().note_progress()
    return list(arrays), is_complete


def _datasets_in(prefix: str, path: DatasetPath) -> list[tuple[str, DatasetPath, str]]:
    members = path.members() if isinstance(path, GroupPath) else {}
    names = (name for name, plain_object in members.items() if not plain_object)
    return [(prefix, path, name) for name in itertools.islice(names, _MOST_FOLDERS_OPENED)]


def _examples(folder: ArrayPath) -> list[tuple[str, str]]:
    """Only those that resolve."""
    candidates = [("data.npy", "all of it, for NumPy"), ("data.tif", "all of it, for ImageJ")]
    axes = folder.array.description.axes
    if space := space_axes(axes) or axes[:1]:
        first, name = space[0], escape(space[0].name)
        crop = "/".join(_middle(axis) for axis in space if axis is first or axis.size > _CROP_EDGE)
        candidates += [
            (f"{name}_{first.size // 2}/data.npy", f"one position of {first.name}"),
            (f"{crop}/bin_2/data.npy", "a crop, at half the resolution"),
            (f"{crop}/project_{name}_max/as_float32.tif", "its maximum projection, as float32"),
        ]
    return [(path, what) for path, what in candidates if _resolves(folder, path)]


def _middle(axis: Axis) -> str:
    """Small enough to read at once, however large the array."""
    length = min(-(-axis.size // 2), _CROP_EDGE)
    start = (axis.size - length) // 2
    return f"{escape(axis.name)}_{start}-{start + length}"


def _resolves(array: ArrayPath, path: str) -> bool:
    *steps, name = path.split("/")
    stem, suffix = name.split(".")
    try:
        viewed = functools.reduce(ArrayPath.view, steps + [stem] * (stem != "data"), array)
        return bool(ArrayContents(viewed.source, viewed.array).find(f"data.{suffix}"))
    except EngineError:
        return False


def introduce_datasets(datasets: Sequence[DatasetEntry]) -> str:
    """Those of a mount file."""
    width = max(len(dataset.name) for dataset in datasets) + 1
    lines = ["Datasets served by fsmount:", ""]
    for dataset in datasets:
        address = "/".join([dataset.origin.rstrip("/"), *dataset.view])
        note = "  (writable)" if dataset.options.can_write else ""
        lines.append(f"    {dataset.name + '/':{width}}   {address}{note}")
    return "\n".join(lines) + _AFTER_DATASETS
