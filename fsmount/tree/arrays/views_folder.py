"""`views/`: links to a few views of an array, since a file dialog shows only what is listed."""

import functools
from collections.abc import Iterator
from typing import Any

from fsmount import names
from fsmount.paths.base import ArrayPath, DatasetPath
from fsmount.tree.arrays.suggestions import Suggestion, spell_axis, suggestions_for
from fsmount.tree.links import Link, ListedLink
from fsmount.tree.nodes import Folder, ListedFile, Node, text_file

VIEWS, README = "views", "README.txt"
_SLOW_TO_OPEN = ("bin_",)
"""Opening one of these may read values: a time coordinate."""

_INTRODUCTION = """\
A view is a folder inside an array's folder, with data.* files of its own. Nothing is computed
until it is read.
"""
_OTHERS = """
There are many more, which no listing shows. Type their names after the array's folder, not after
views/, and chain as many as you like:

{examples}
`fsmount explain PATH` says what a path holds and costs, or why it does not exist.
"""


class ViewsFolder(Folder):
    def __init__(self, path: ArrayPath) -> None:
        self._path, self.source = path, path.source

    @functools.cached_property
    def suggestions(self) -> dict[str, Suggestion]:
        """A stored member hides a view of its name."""
        found, members = suggestions_for(self._path.array), self._path.members()
        return {each.name: each for each in found if each.view.partition("/")[0] not in members}

    def leads_into(self, steps: list[str]) -> bool:
        """Whether that path below the array is a link's target, or within one."""
        path = "".join(f"{step}/" for step in steps)
        return any(path.startswith(f"{each.view}/") for each in self.suggestions.values())

    def vouches_for(self, name: str) -> bool:
        """That this view exists, so that a `stat` through its link need fetch nothing."""
        return name.startswith(_SLOW_TO_OPEN) and self.leads_into([name])

    def entries(self) -> Iterator[tuple[str, Node]]:
        yield README, ListedFile()
        yield from ((name, ListedLink()) for name in self.suggestions)

    def child(self, name: str) -> Node:
        if name == README:
            return text_file(self._readme(), self._path.modified_ns)
        if name in self.suggestions:
            return Link(f"../{self.suggestions[name].view}", self._path.modified_ns)
        return super().child(name)

    def explain(self) -> dict[str, Any]:
        return {"kind": "folder of links to views", "links": list(self.suggestions)}

    def _readme(self) -> str:
        links = [(names.printable(s.name), s.purpose) for s in self.suggestions.values()]
        listed = f"\nThe links here lead to some that suit this array:\n\n{in_columns(links)}"
        others = _OTHERS.format(examples=in_columns(self._examples()))
        return _INTRODUCTION + listed * bool(links) + others * bool(self._examples())

    def _examples(self) -> list[tuple[str, str]]:
        description = self._path.array.description
        if not description.axes or 0 in description.shape:
            return []
        axis = max(description.axes, key=lambda each: each.size)
        word = spell_axis(description, axis)
        return [
            (f"{word}_0-{-(-axis.size // 2)}", "a range of indices, without its end"),
            (f"{word}_{axis.size - 1}", "one index, which drops the axis"),
            (f"flip_{word}", "the axis reversed"),
        ]


def views_of(path: DatasetPath) -> ViewsFolder | None:
    return ViewsFolder(path) if isinstance(path, ArrayPath) and not path.is_column else None


def in_columns(rows: list[tuple[str, str]]) -> str:
    width = max((len(first) for first, _ in rows), default=0)
    return "".join(f"    {first:{width}}   {second}\n" for first, second in rows)
