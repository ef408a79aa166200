"""In a parser's process: an OME-TIFF of several files, which tifffile would open by itself."""

import math
from dataclasses import dataclass
from xml.etree.ElementTree import Element

import numpy as np

from fsmount.store.conventions.stated import Stated
from fsmount.store.drivers.files.tiff import header
from fsmount.store.errors import MetadataError

_MOST_PLANES = 1 << 20


@dataclass(frozen=True)
class SharedImage:
    name: str
    letters: str
    """Of the axes along which its planes lie."""
    shape: tuple[int, ...]
    plane: tuple[int, int]
    planes: tuple[tuple[str, int] | None, ...]
    """In C order, each one's file and page. The file with the XML has no name."""
    stated: Stated


def shared_images(root: Element, own_name: str) -> list[SharedImage]:
    """Empty if all is in this file."""
    stated = root.iterfind(".//{*}TiffData/{*}UUID")
    names = {each.text: each.get("FileName", "") for each in stated}
    if (own := root.get("UUID")) is None:
        own = next((key for key, name in names.items() if len(names) == 1 or name == own_name), "")
    if names.keys() <= {own}:
        return []
    names[own] = ""
    images = (_image(each, names, own) for each in root.iterfind("{*}Image[{*}Pixels]"))
    return [image for image in images if any(image.planes)]


def _image(image: Element, names: dict[str | None, str], own: str | None) -> SharedImage:
    pixels = image.findall("{*}Pixels")[0]
    channel = pixels.find("{*}Channel")
    sizes = {letter: int(pixels.attrib[f"Size{letter}"]) for letter in "XYZCT"}
    sizes["C"] //= 1 if channel is None else int(channel.get("SamplesPerPixel", 1))
    letters = pixels.attrib["DimensionOrder"][:1:-1]
    shape = [sizes[letter] for letter in letters]
    if not 0 < (count := math.prod(shape)) <= _MOST_PLANES:
        raise MetadataError(f"it states {count} planes, and the limit is {_MOST_PLANES}")
    runs = []
    for data in pixels.iterfind("{*}TiffData"):
        position = [int(data.get(f"First{letter}", 0)) for letter in letters]
        first = int(np.ravel_multi_index(position, shape))
        length = int(data.get("PlaneCount", data.get("NumPlanes", int("IFD" in data.attrib))))
        uuid = data.find("{*}UUID")
        name = "" if uuid is None else names[uuid.text]
        if not name and uuid is not None and uuid.text != own:
            raise MetadataError("its OME-XML needs another file, and gives only that one's UUID")
        runs.append((first, length, name, int(data.get("IFD", 0))))
    runs.sort()
    planes: list[tuple[str, int] | None] = [None] * count
    # One that states no length has all its file's pages, and so lasts until the next.
    stops = [*(run[0] for run in runs), count][1:]
    for (first, length, name, page), stop in zip(runs, stops, strict=True):
        for at in range(first, min(first + length, count) if length else stop):
            planes[at] = name, page + at - first
    long = [letter for letter in letters if sizes[letter] > 1]
    return SharedImage(
        image.get("Name", ""),
        "".join(long),
        tuple(sizes[letter] for letter in long),
        (sizes["Y"], sizes["X"]),
        (*planes,),
        header.stated_in_ome(image),
    )
