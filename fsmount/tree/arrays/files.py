"""An array in one file format."""

from typing import Any

from fsmount.formats import preview
from fsmount.formats.layout import Layout
from fsmount.paths.base import Source
from fsmount.store.arrays import Array
from fsmount.store.location import derive_key
from fsmount.tree.arrays.facts import fetch_cost, summary
from fsmount.tree.nodes import File


class ArrayFile(File):
    is_alias = False
    """Reached as `NAME.tif` beside the array or view `NAME`, where `ls` does not show it."""

    def __init__(self, source: Source, array: Array, suffix: str, layout: Layout) -> None:
        self.source, self.array, self.suffix, self.layout = source, array, suffix, layout
        self.bypasses_page_cache = layout.bypasses_page_cache
        arrays = (array, *layout.also_reads)
        keys = [each.key for each in arrays]
        order = array.description.axes, array.description.is_resliced
        self.identity = derive_key(keys, suffix, *order, layout.size, layout.headers)
        self.modified_ns = array.origin.modified_ns
        self.sources = frozenset().union(*(each.origin.sources for each in arrays))
        self.generations = frozenset().union(*(each.origin.generations for each in arrays))

    @property
    def as_stated(self) -> Array:
        """The array as the file's header describes it."""
        return self.array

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
