"""An array, or a view of one, in each format that can hold it."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fsmount.errors import NoSuchPathError
from fsmount.formats import limits, preview
from fsmount.formats.layout import NotOfferedError
from fsmount.formats.registry import FORMATS, formats_with, is_listed
from fsmount.formats.zarr import arrays as zarr
from fsmount.paths import relabel
from fsmount.paths.base import Source
from fsmount.store.arrays import Array
from fsmount.store.errors import CancelledError, EngineError, ViewError
from fsmount.tree.arrays import sheet
from fsmount.tree.arrays.advice import EXACT_FLOAT32, IF_EXACT, advice_on, in_words
from fsmount.tree.arrays.facts import fetch_cost, info, summary
from fsmount.tree.arrays.files import ArrayFile, PreviewFile
from fsmount.tree.arrays.map_info import info_file
from fsmount.tree.arrays.overlays import Overlay, overlay_of
from fsmount.tree.arrays.planes import Planes
from fsmount.tree.links import Link, ListedLink
from fsmount.tree.nodes import Contents, File, Folder, ListedFile, Node
from fsmount.tree.numbered import NumberedFolder
from fsmount.tree.zarr_stores import ARRAY_STORE, ZarrFolder

log = logging.getLogger(__name__)

PREVIEW, PLANES = "preview.png", "planes"
# Past this, `find` and `ls -lR` would spend minutes in one array.
MOST_LISTED_PLANES = 1_000_000
# No format's padding makes a smaller array's file larger than Linux allows.
_BYTES_THAT_MAY_OVERFLOW = 1 << 50


class ArrayContents(Contents):
    source: Source

    def __init__(self, source: Source, array: Array) -> None:
        self.source = source
        self.array = array
        self.modified_ns = array.origin.modified_ns
        self.suffixes = self._layouts = formats_with("layout")

    def entries(self) -> Iterator[tuple[str, Node]]:
        """Names only, as a walk over thousands of arrays wants no more."""
        yield "info.json", ListedFile()
        listed_views: dict[str, Node] = {}
        for name, offer in self._offers(
            filter(self._is_listed, self._names()), self._check
        ).items():
            if isinstance(offer, NotOfferedError):
                if offer.listed == relabel.RELABEL:
                    if self._may_be_measurements():
                        listed_views[IF_EXACT] = ListedLink()
                    with contextlib.suppress(ViewError):
                        relabel.check(self.array)
                        listed_views[offer.listed] = ListedLink()
                elif offer.listed and name != PLANES:
                    listed_views[offer.listed] = Folder()
            elif not isinstance(offer, NumberedFolder) or offer.files.count <= MOST_LISTED_PLANES:
                yield name, offer
        yield from listed_views.items()

    def find(self, name: str) -> Node | None:
        if name == "info.json":
            sheets = sheet.SHEETS[:1] if len(self.array.shape) in (1, 2) else ()
            return self._info(self._offers([*self._names(), *sheets, ARRAY_STORE], self._make))
        if name == IF_EXACT and self._may_be_measurements():
            return Link(EXACT_FLOAT32, self.modified_ns)
        if name == ARRAY_STORE:
            with self._saying_why_not(name):
                return ZarrFolder(zarr.store_of(self.array))
        if name in sheet.SHEETS:
            with self._saying_why_not(name):
                sheet.check(self.array)
            return None  # the folder makes it
        stem, _, suffix = name.partition(".")
        if name in (PREVIEW, PLANES) or (stem == "data" and suffix in self.suffixes):
            with self._saying_why_not(name):
                return self._make(name, self.array)
        return None

    def explain(self) -> dict[str, Any]:
        facts = {"kind": "array", **summary(self.array)}
        return facts | {"size": self.array.description.nbytes} | fetch_cost(self.array)

    def _may_be_measurements(self) -> bool:
        """Of integers that are too wide for ImageJ."""
        dtype = self.array.dtype
        return dtype.kind in "iu" and dtype.itemsize > 2 and not self.array.description.is_label

    def _make(self, name: str, array: Array) -> Node:
        """A sheet or a store is only checked, as making one reads values or other levels."""
        if name in sheet.SHEETS:
            sheet.check(array)
            return ListedFile()
        if name == ARRAY_STORE:
            zarr.check(array)
            return Folder()
        if name == PREVIEW:
            return PreviewFile(self.source, array, "png", preview.layout(array))
        if name == PLANES:
            return NumberedFolder(Planes(self.source, array))
        suffix = name.removeprefix("data.")
        annotated = FORMATS[suffix].annotated
        overlay = overlay_of(self.source, array) if annotated else Overlay()
        layout = (
            annotated(array, overlay.annotations) if annotated else self._layouts[suffix](array)
        )
        limits.require_file_size(layout, array)
        file = ArrayFile(self.source, array, suffix, layout)
        file.modified_ns = max(file.modified_ns, overlay.modified_ns)
        return file

    def _check(self, name: str, array: Array) -> Node:
        """Refuses what `_make` would, with less work."""
        if name == PLANES or array.description.nbytes >= _BYTES_THAT_MAY_OVERFLOW:
            return self._make(name, array)
        if name == PREVIEW:
            preview.layout(array)
        else:
            suffix = name.removeprefix("data.")
            (FORMATS[suffix].check or self._layouts[suffix])(array)
        return ListedFile()

    def _names(self) -> list[str]:
        listed = (suffix for suffix in self.suffixes if FORMATS[suffix].is_listed)
        suited = (suffix for suffix in listed if FORMATS[suffix].is_for(self.array))
        return [*(f"data.{suffix}" for suffix in suited), PREVIEW, PLANES]

    def _offers(
        self, names: Iterable[str], make: Callable[[str, Array], Node]
    ) -> dict[str, Node | NotOfferedError]:
        """Whatever goes wrong with one format, the others are still listed."""
        offers: dict[str, Node | NotOfferedError] = {}
        for name in names:
            try:
                offers[name] = make(name, self.array)
            except NotOfferedError as refusal:
                offers[name] = refusal
            except CancelledError:
                raise
            except Exception as failure:
                is_a_bug = not isinstance(failure, EngineError)
                where = min(self.array.origin.sources)
                log.warning("cannot make %s of %s: %s", name, where, failure, exc_info=is_a_bug)
                offers[name] = NotOfferedError(f"it could not be made: {failure}")
        return offers

    def _is_listed(self, name: str) -> bool:
        suffix = "tif" if name == PLANES else name.removeprefix("data.")
        return name == PREVIEW or is_listed(suffix, self.source.options.formats)

    def _advice(self, name: str, refusal: NotOfferedError) -> dict[str, str | None]:
        try:
            return advice_on(self.array, functools.partial(self._make, name), refusal)
        except CancelledError:
            raise
        except Exception:
            log.exception("cannot find a view that has %s", name)
            return {"view": None}

    @contextlib.contextmanager
    def _saying_why_not(self, name: str) -> Iterator[None]:
        try:
            yield
        except NotOfferedError as refusal:
            advice = in_words(self._advice(name, refusal), name)
            raise NoSuchPathError(f"{refusal}{advice}") from None

    def _info(self, offers: dict[str, Node | NotOfferedError]) -> File:
        refused = {
            name: {"reason": str(offer), **self._advice(name, offer)}
            for name, offer in offers.items()
            if isinstance(offer, NotOfferedError) and (name.startswith("data.") or offer.view)
        }
        offered = [name for name in offers if name.startswith("data.") and name not in refused]
        document: dict[str, Any] = info(self.array)
        document |= {"formats": offered, "not_offered": refused}
        if unlisted := [name for name in offered if name in sheet.SHEETS]:
            document["unlisted"] = dict.fromkeys(unlisted, "open it by name: its size takes a read")
        if ARRAY_STORE in offered:
            offered.remove(ARRAY_STORE)  # each of the others is one file
            kind = "OME-Zarr 0.4, at full size in 0/" if zarr.is_image(self.array) else "an array"
            document.setdefault("unlisted", {})[ARRAY_STORE] = f"a Zarr v2 store: {kind}"
        return info_file(self.array, document, self.modified_ns)
