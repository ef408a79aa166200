"""The tables of a mount file that derive an array. Reading them runs no code."""

import graphlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsmount.config.options import suggest
from fsmount.errors import UsageError
from fsmount.names import split_view

_SETTINGS = {
    "stack": ("axis", "position", "by_position"),
    "concat": ("axis", "by_position"),
    "overlay": ("offsets", "fill_value", "by_position"),
    "function": ("arguments", "input", "halo", "shape", "dtype", "axes", "chunks"),
}
KINDS = tuple(_SETTINGS)


@dataclass(frozen=True)
class Recipe:
    kind: str
    inputs: tuple[tuple[str, ...], ...]
    """Each is a dataset's name, then the steps of a view."""
    settings: Mapping[str, Any]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip("/ ."))


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and bool(value) and all(map(is_item, value))


def _is_extents(value: Any) -> bool:
    sizes = [*value.values()] if type(value) is dict else value
    return _is_size(value) or _list_of(_is_size)(sizes)


_FORMS: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(("stack", "concat", "overlay"), (_list_of(_is_text), '["a", "b/z_0-10"]')),
    "function": (_is_text, '"filters.py:smooth"'),
    "axis": (_is_text, '"z"'),
    "position": (lambda value: type(value) is int, "0"),
    "by_position": (lambda value: isinstance(value, bool), "true"),
    "offsets": (_list_of(_list_of(_is_size)), "[[0, 0], [0, 512]]"),
    "fill_value": (lambda value: isinstance(value, int | float), "0"),
    "arguments": (lambda value: isinstance(value, dict), "{ sigma = 2 }"),
    "input": (_is_text, '"brain/raw"'),
    "halo": (_is_extents, "8"),
    "shape": (_list_of(_is_size), "[512, 512]"),
    "dtype": (_is_text, '"float32"'),
    "axes": (_list_of(_is_text), '["y", "x"]'),
    "chunks": (_is_extents, "[64, 64]"),
}


def read_recipe(where: str, table: Mapping[str, Any], folder: Path) -> Recipe:
    """For a table with one of `KINDS` among its keys."""
    kind, *others = (key for key in (*KINDS, "source") if key in table)
    if others:
        raise UsageError(f"{where}: {kind} and {others[0]} cannot be in one dataset")
    known = (kind, *_SETTINGS[kind])
    for key, value in table.items():
        if key not in known:
            advice = suggest(key, known) or f"; it takes {', '.join(known[1:])}"
            raise UsageError(f"{where}: {kind} takes no key {key!r}{advice}")
        if not _FORMS[key][0](value):
            raise UsageError(f"{where} {key}: expected a value such as {key} = {_FORMS[key][1]}")
    needed, barred = ["axis"] * (kind in ("stack", "concat")), list[str]()
    if kind == "function":
        needed, barred = (
            ([], ["shape", "axes"]) if "input" in table else (["shape", "dtype"], ["halo"])
        )
    for key in needed:
        if key not in table:
            raise UsageError(f"{where}: {key} is missing, such as {key} = {_FORMS[key][1]}")
    for key in barred:
        if key in table:
            raise UsageError(f"{where}: {key} {'needs' if needed else 'comes from'} input")
    settings = {
        key: [v] if key in ("halo", "chunks") and _is_size(v) else v for key, v in table.items()
    }
    if kind != "function":
        return Recipe(kind, tuple(map(split_view, table[kind])), settings)
    settings["function"] = _locate_function(where, table["function"].strip(), folder)
    return Recipe(kind, (split_view(table["input"]),) if "input" in table else (), settings)


def check_inputs(recipes: Mapping[str, Recipe | None]) -> None:
    """Each must be a dataset of the file, and none may lead back to itself."""
    needs = {name: {i[0] for i in r.inputs} if r else set() for name, r in recipes.items()}
    for name, inputs in needs.items():
        for unknown in sorted(inputs - needs.keys()):
            advice = suggest(unknown, needs)
            raise UsageError(f"[datasets.{name}]: the file has no dataset {unknown!r}{advice}")
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1]
        names = ", ".join(circle)
        raise UsageError(f"[datasets.{circle[0]}] is made from itself: {names}") from None


def _locate_function(where: str, text: str, folder: Path) -> str:
    """With the file's absolute path, if it names one."""
    home, _, name = text.rpartition(":")
    is_file = home.endswith(".py") and "://" not in home
    if not name.isidentifier() or not (is_file or re.fullmatch(r"\w+(\.\w+)*", home)):
        raise UsageError(
            f'{where} function: expected a local file or a module, as in "filters.py:smooth" or '
            '"scipy.ndimage:median_filter"'
        )
    if is_file and not os.path.isfile(home := str(folder / os.path.expanduser(home))):
        raise UsageError(f"{where} function: {home} does not exist")
    return f"{home}:{name}"
