"""An array in one file format."""

from typing import Any

from fsmount.formats import preview
from fsmount.formats.layout import Layout, Literal
from fsmount.paths.base import Source
from fsmount.store.arrays.array import Array
from fsmount.store.keys import derive_key
from fsmount.tree.arrays.facts import fetch_cost, summary
from fsmount.tree.nodes import File


class ArrayFile(File):
    is_alias_of_stored = False
    """Reached as `NAME.tif` beside a stored array, where `ls` does not show it."""

    def __init__(self, source: Source, array: Array, suffix: str, layout: Layout) -> None:
        self.source = source
        self.array = array
        self.suffix = suffix
        self.layout = layout
        self.bypasses_page_cache = layout.bypasses_page_cache
        arrays = (array, *layout.also_reads)
        headers = [segment.data for segment in layout.segments if isinstance(segment, Literal)]
        keys = [each.key for each in arrays]
        self.identity = derive_key(keys, suffix, array.description.axes, layout.size, headers)
        self.modified_ns = array.origin.modified_ns
        self.sources = frozenset().union(*(each.origin.sources for each in arrays))

    def content(self) -> Layout:
        return self.layout

    def explain(self) -> dict[str, Any]:
        placed = self.layout.pixels()
        in_file_order = placed[0][1].array if len(placed) == 1 else self.array
        facts = {"kind": f".{self.suffix} file", **summary(self.array)}
        return facts | {"size": self.layout.size} | fetch_cost(in_file_order)


class PreviewFile(ArrayFile):
    def explain(self) -> dict[str, Any]:
        fetches = f"at most {preview.MOST_CHUNKS} chunks"
        return {"kind": "preview", "size": self.layout.size, "fetches": fetches}
