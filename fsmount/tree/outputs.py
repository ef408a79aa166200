"""`NAME.tif` beside `NAME/`: the file that made an output, with the values that it has now."""

import logging
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fsmount.errors import NoSuchPathError
from fsmount.formats import npy
from fsmount.formats.layout import Layout, NotOfferedError
from fsmount.formats.registry import formats_with
from fsmount.formats.skeleton import Skeleton
from fsmount.formats.tiff import geotiff, imagej, ome_tiff
from fsmount.formats.tiff.restating import restated
from fsmount.formats.volumes import restating
from fsmount.formats.volumes.gzipped import Gzipped
from fsmount.formats.volumes.reading import SUFFIXES as VOLUMES
from fsmount.paths.base import DatasetPath, Source, ViewLabelsPath
from fsmount.paths.stored import GroupPath
from fsmount.store.arrays import Array
from fsmount.store.arrays.placement import placement_of
from fsmount.store.errors import MetadataError, ViewError
from fsmount.store.location import join
from fsmount.store.writing.kept import read_kept
from fsmount.store.writing.new_outputs import series_of
from fsmount.store.writing.outputs import listed_outputs, saved_name, split_name
from fsmount.store.writing.recalibration import is_calibrated_alike
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.arrays.overlays import Overlay, overlay_of

log = logging.getLogger(__name__)

HEADER = "header"
"""The name under which the saved file's skeleton is kept."""
MISSTATES = "misstates"
"""A note on a header that did not have its array's calibration even when it was saved."""


def listed_in(path: DatasetPath) -> list[str]:
    if isinstance(path, GroupPath):
        return list(listed_outputs(path.source.catalog, path.key).values())
    if isinstance(path, ViewLabelsPath):
        named = listed_outputs(path.source.catalog, path.stored_key)
        return [name for stem, name in named.items() if path.member(stem)]
    return []


def find(path: DatasetPath, name: str) -> ArrayFile | None:
    if not (parts := split_name(name)):
        return None
    stem, suffix = parts
    if isinstance(path, GroupPath):
        catalog, key = path.source.catalog, join(path.key, stem)
        listing = catalog.list(path.key)
        is_output = (listing is None or stem in listing.folders) and saved_name(
            catalog, key
        ) == name
        return _saved_file(path.source, key, suffix) if is_output else None
    # A part of a label image has no `output_key`: removing or moving it would take the whole.
    if isinstance(path, ViewLabelsPath) and (part := path.member(stem)):
        source, array = path.source, part.array
        if saved_name(source.catalog, join(path.stored_key, stem)) == name:
            return ArrayFile(source, array, suffix, _made(array, suffix, overlay_of(source, array)))
    return None


def notes_on(arrays: Sequence[Array], overlay: Overlay) -> dict[str, Any]:
    """What a kept header takes for granted."""
    described = [
        {
            "dtype": str(array.dtype),
            "axes": [[a.size, a.unit, a.scale, a.origin] for a in array.description.axes],
        }
        for array in arrays
    ]
    return {"arrays": described, "overlay": overlay.digest}


def _saved_file(source: Source, key: str, suffix: str) -> ArrayFile:
    if not (arrays := [array for _, array in series_of(source.catalog, key)]):
        raise NoSuchPathError(f"{source.catalog.store.describe(key)} has lost its images")
    first, placement = arrays[0], placement_of(arrays[0])
    overlay, layout, marks = overlay_of(source, first), None, first.description.marks
    kept = placement and read_kept(source.catalog, placement.array_path, marks, HEADER)
    try:
        layout = kept and _as_saved(*Skeleton.decode(kept.data), arrays, overlay, suffix)
    except (MetadataError, ViewError, LookupError, TypeError, ValueError, struct.error) as error:
        log.warning("%s: its kept header is ignored: %s", source.catalog.store.describe(key), error)
    if layout is None and len(arrays) > 1:
        raise NoSuchPathError("its images have changed too much to be shown as the saved file")
    file = ArrayFile(source, first, suffix, layout or _made(first, suffix, overlay))
    file.output_key = key
    file.modified_ns = max(file.modified_ns, overlay.modified_ns, kept.modified_ns if kept else 0)
    return file


def _as_saved(
    skeleton: Skeleton, notes: Any, arrays: Sequence[Array], overlay: Overlay, suffix: str
) -> Layout | None:
    """None once the header no longer tells the truth, and a new one could."""
    if any(part.form.dtype == "|b1" for part in skeleton.parts):
        return None  # a mask has become labels, to which other numbers can be added
    is_alike = not notes.get(MISSTATES)
    for then, array in zip(notes["arrays"], arrays, strict=True):
        sizes = tuple(size for size, *_ in then["axes"])
        if (then["dtype"], sizes) != (str(array.dtype), array.shape):
            return None
        for (_, unit, scale, origin), now in zip(then["axes"], array.description.axes, strict=True):
            is_alike &= is_calibrated_alike(
                replace(now, unit=unit, scale=scale, origin=origin), now
            )
    if suffix in VOLUMES:
        kept = skeleton if is_alike else restating.restated(skeleton, arrays[0], suffix)
        layout = kept.layout(arrays) if kept else None
        return Gzipped(layout) if layout and suffix.endswith(".gz") else layout
    if suffix == "npy" or (is_alike and notes["overlay"] == overlay.digest):
        return skeleton.layout(arrays)
    # OME-XML has much that a new header would lack, and no overlay of ImageJ's to keep up with.
    if current := restated(skeleton, arrays):
        return (skeleton if is_alike else current).layout(arrays)
    return skeleton.layout(arrays) if len(arrays) > 1 else None


def _made(array: Array, suffix: str, overlay: Overlay) -> Layout:
    try:
        if suffix == "npy":
            return npy.npy_layout(array)
        if suffix in VOLUMES:
            return formats_with("layout")[suffix](array)
        if geotiff.is_map(array):
            return geotiff.layout(array)
        if suffix.startswith("ome.") and array.dtype.name not in ("int64", "uint64"):
            return ome_tiff.layout(array, overlay.annotations)
        return imagej.layout_in_any_type(array, overlay.annotations)
    except NotOfferedError as refusal:
        raise NoSuchPathError(str(refusal)) from None
