"""What GDAL's own tags say of a TIFF's bands."""

from dataclasses import replace
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import unescape

from fsmount.store.arrays import Channel
from fsmount.store.conventions.stated import Stated

GDAL_METADATA, GDAL_NODATA = 42112, 42113
_QUOTES = {"&quot;": '"', "&apos;": "'"}


def with_bands(stated: Stated, page: Any) -> Stated:
    if (nodata := page.tags.valueof(GDAL_NODATA)) is not None:
        text = str(nodata).strip()
        stated = replace(stated, nodata=int(text) if text.lstrip("-").isdigit() else float(text))
    items = ElementTree.fromstring(page.tags.valueof(GDAL_METADATA, "<none/>")).iterfind("Item")
    found = {
        (item.get("role"), item.get("sample")): unescape(item.text or "", _QUOTES) for item in items
    }

    def each(role: str, usual: str) -> list[str]:
        return [found.get((role, str(band)), usual) for band in range(page.samplesperpixel)]

    pairs = zip(map(float, each("scale", "1")), map(float, each("offset", "0")), strict=True)
    if set(packing := tuple(pairs)) != {(1, 0)}:
        stated = replace(stated, packing=packing)
    if len(units := set(each("unittype", ""))) == 1:
        stated = replace(stated, unit=units.pop() or None)
    if any(names := each("description", "")):
        channels = stated.channels or tuple(Channel(name or None) for name in names)
        stated = replace(stated, descriptions=tuple(names), channels=channels)
    return stated
