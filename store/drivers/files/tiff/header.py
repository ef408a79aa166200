"""What a TIFF states about an image: calibration, channels, overlay and place on the map."""

import contextlib
import math
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import numpy as np

from fsmount.store.arrays import Channel, picture
from fsmount.store.arrays.units import microns_per
from fsmount.store.conventions.stated import NO_UNITS, USUAL_SLACK, Annotations, Measure, Stated
from fsmount.store.drivers.files.tiff import gdal_bands, geo_keys, imagej_tags

_ORIENTATION = 274
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
# Drawing programs state a density whether they know one or not: libvips a pixel a millimetre.
_CUSTOMARY_DOTS_PER_INCH = (2.54, 25.4, 72, 96, 150, 300, 600)
_TIFFFILE_AS_IMAGEJ = "1.11a"
_IMAGEJ_DENOMINATOR = 1_000_000
_SINGLE_PRECISION = 2**-23
_IMAGEJ_COLOURS = [
    *((255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)),
    *((0, 255, 255), (255, 0, 255), (255, 255, 0)),
]
_SIGNED_CALIBRATION = {"cf": 0, "c0": -32768, "c1": 1}
_KEPT_KINDS = ("info", "roi ", "over")
_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, struct.error)


def stated_of(tiff: Any, page: Any, ome_image: ElementTree.Element | None) -> Stated:
    """All of this is an extra, which stays in the header if we cannot make sense of it."""
    fields = tiff.imagej_metadata or {}
    if ome_image is None:
        stated = _of_axes(_tag_measures(page, fields), lambda: _imagej_channels(page, fields))
    else:
        stated = stated_in_ome(ome_image)
    if is_transposed(page):
        stated = transposed(stated)
    with contextlib.suppress(*_MALFORMED):
        annotations = _annotations(tiff)
        is_known = annotations or is_by_imagej(fields)
        stated = replace(stated, annotations=annotations if is_known else None)
    with contextlib.suppress(*_MALFORMED):
        stated = replace(stated, numbering=fields["Properties"][imagej_tags.NUMBERING])
    with contextlib.suppress(*_MALFORMED):
        stated = replace(stated, georeference=geo_keys.georeference_of(page))
    with contextlib.suppress(*_MALFORMED, ElementTree.ParseError):
        stated = gdal_bands.with_bands(stated, page)
    return stated


def stated_in_ome(image: ElementTree.Element) -> Stated:
    return _of_axes(_ome_measures(image), lambda: _ome_channels(image))


def _of_axes(
    measures: Iterator[tuple[str, Measure]], find_channels: Callable[[], tuple[Channel, ...]]
) -> Stated:
    stated = Stated()
    with contextlib.suppress(*_MALFORMED):
        stated = Stated({role: measure for role, measure in measures if _is_usable(measure)})
    with contextlib.suppress(*_MALFORMED):
        channels = find_channels()
        stated = replace(stated, channels=channels if any(c != Channel() for c in channels) else ())
    return stated


def transposed(stated: Stated) -> Stated:
    return replace(stated, calibration={swapped(role): m for role, m in stated.calibration.items()})


def colour_channels(dtype: np.dtype, samples: int) -> tuple[Channel, ...]:
    shown = (0.0, 255.0) if dtype == np.uint8 else None
    primaries = [replace(channel, display_range=shown) for channel in picture.RGB]
    return (*primaries, *[Channel()] * (samples - len(primaries)))


def is_shifted(fields: dict[str, Any], dtype: np.dtype) -> bool:
    """ImageJ saves int16 as uint16, with a calibration that takes 32768 off again."""
    return dtype == np.uint16 and all(fields.get(n) == v for n, v in _SIGNED_CALIBRATION.items())


def orientation(page: Any) -> int:
    """A transform says where each stored pixel lies, so GDAL ignores the tag."""
    found = 1 if geo_keys.is_placed(page) else page.tags.valueof(_ORIENTATION, 1)
    return int(found) if isinstance(found, int) else 1


def is_transposed(page: Any) -> bool:
    """Whether its rows are the picture's columns."""
    return 5 <= orientation(page) <= 8


def swapped(letters: str) -> str:
    return letters.translate(str.maketrans("YX", "XY"))


def is_by_imagej(fields: dict[str, Any]) -> bool:
    """tifffile and Bio-Formats write its description too, with a fixed version or with none."""
    return fields.get("ImageJ") not in (None, "", _TIFFFILE_AS_IMAGEJ)


def ome_root(tiff: Any) -> ElementTree.Element | None:
    with contextlib.suppress(ElementTree.ParseError, ValueError):
        return ElementTree.fromstring(tiff.ome_metadata) if tiff.is_ome else None
    return None


def ome_images(tiff: Any) -> list[ElementTree.Element]:
    root = ome_root(tiff)
    return [] if root is None else root.findall("{*}Image")


def _is_usable(measure: Measure) -> bool:
    is_finite = math.isfinite(measure.origin or 0) and 0 < (measure.step or 1) < math.inf
    return is_finite and measure.step != 0 and (measure.step, measure.origin) != (None, None)


def _unit(text: object) -> str | None:
    unit = re.sub(r"\\u([0-9A-Fa-f]{4})", lambda match: chr(int(match[1], 16)), str(text))
    return None if unit in NO_UNITS else "micrometer" if microns_per(unit) == 1 else unit


def _ome_measures(image: ElementTree.Element) -> Iterator[tuple[str, Measure]]:
    if (pixels := image.find("{*}Pixels")) is None:
        return
    stage = image.find("{*}StageLabel")
    planes = pixels.iterfind("{*}Plane")
    corner = next((p for p in planes if all(p.get(f"The{r}") == "0" for r in "ZCT")), None)
    for role in "XYZ":
        name = f"PhysicalSize{role}"
        if name in pixels.attrib and (unit := _unit(pixels.get(f"{name}Unit", "um"))):
            origin = None
            for element, field in ((corner, f"Position{role}"), (stage, role)):
                if element is not None and field in element.attrib:
                    place = Measure(None, _unit(element.get(f"{field}Unit", "")), 1.0)
                    if (place := place.converted(unit)).unit == unit and place.origin:
                        origin = float(f"{float(element.attrib[field]) * place.origin:.15g}")
            yield role, Measure(float(pixels.attrib[name]), unit, origin)
    if "TimeIncrement" in pixels.attrib:
        unit = _unit(pixels.get("TimeIncrementUnit", "s"))
        yield "T", Measure(float(pixels.attrib["TimeIncrement"]), unit)


def _ome_channels(image: ElementTree.Element) -> tuple[Channel, ...]:
    def colour(stated: str) -> tuple[int, int, int]:
        red, green, blue, _ = (int(stated) % 2**32).to_bytes(4, "big")
        return red, green, blue

    return tuple(
        Channel(each.get("Name") or None, colour(rgba) if (rgba := each.get("Color")) else None)
        for each in image.iterfind("{*}Pixels/{*}Channel")
    )


def _tag_measures(page: Any, fields: dict[str, Any]) -> Iterator[tuple[str, Measure]]:
    tag_unit = _RESOLUTION_UNITS.get(page.resolutionunit)
    for role, code in (("X", 282), ("Y", 283)):
        measure = _from_rational(*page.tags.valueof(code, (0, 0)))
        if "unit" in fields:
            measure = replace(measure, unit=_imagej_unit(fields, role))
            # libvips copies ImageJ's description, but turns the resolution into another unit.
            if 296 in page.tags and tag_unit and microns_per(tag_unit) != microns_per(measure.unit):
                continue
        elif tag_unit in (None, "inch") or _is_customary(measure, tag_unit):
            measure = Measure()
        else:
            measure = replace(measure, unit=tag_unit).converted(_unit("um"))
        yield role, _placed(measure, fields.get(f"{role.lower()}origin"))
    # ImageJ leaves out a spacing of 1. Other writers leave out one that they do not know.
    implied = 1 if is_by_imagej(fields) and fields.get("images", 1) > 1 else None
    step = fields.get("spacing", implied) if "unit" in fields else None
    measure = Measure(step and abs(float(step)), _imagej_unit(fields, "Z"))
    yield "Z", _placed(measure, fields.get("zorigin"))
    if "finterval" in fields:
        yield "T", Measure(float(fields["finterval"]), _unit(fields.get("tunit", "s")))


def _imagej_unit(fields: dict[str, Any], role: str) -> str | None:
    return _unit(fields.get(f"{role.lower()}unit", fields.get("unit", "")))


def _placed(measure: Measure, pixels_to_zero: Any) -> Measure:
    if measure.step is None or (measure.step == 1 and not measure.unit):
        if measure.unit:  # the size that an origin would be counted in is not known
            return Measure()
        measure = Measure()
    if pixels_to_zero is None:
        return measure
    return replace(measure, origin=float(f"{0.0 - pixels_to_zero * (measure.step or 1):.12g}"))


def _from_rational(pixels: int, length: int) -> Measure:
    """The plainest size that fits: ImageJ cuts the numerator down, and libtiff holds a float."""
    if not (pixels and length):
        return Measure()
    is_cut = length == _IMAGEJ_DENOMINATOR or pixels > 2**30
    step = length / pixels
    least = (length / (pixels + 1) if is_cut else step) * (1 - _SINGLE_PRECISION)
    roundings = (float(f"{step:.{digits}g}") for digits in range(1, 10))
    plain = next(each for each in roundings if least < each <= step * (1 + _SINGLE_PRECISION))
    return Measure(plain, slack=USUAL_SLACK + (1 / pixels if is_cut else 0))


def _is_customary(measure: Measure, unit: str | None) -> bool:
    inches = (measure.step or 0) * (microns_per(unit) or 0) / 25400
    dots = (math.isclose(inches * each, 1, rel_tol=1e-3) for each in _CUSTOMARY_DOTS_PER_INCH)
    return not measure.step or (unit == "cm" and any(dots))


def _imagej_channels(page: Any, fields: dict[str, Any]) -> tuple[Channel, ...]:
    count = int(fields.get("channels", 1))
    if not fields or count > len(fields.get("Labels", ())) + 4096:
        return ()
    labels, tables = (_as_list(fields.get(name)) for name in ("Labels", "LUTs"))
    # A label names a channel only if every plane of that channel has it.
    is_named = len(labels) >= max(count, 2) and labels == labels[:count] * (len(labels) // count)
    names = labels[:count] if is_named else [None] * count
    colours: list[Any] = [None] * count
    if len(tables) == count:
        colours = [
            tuple(table[:, -1].tolist()) if not table[:, 0].any() else None for table in tables
        ]
    elif fields.get("mode") in ("composite", "color") and 1 < count <= len(_IMAGEJ_COLOURS):
        colours = _IMAGEJ_COLOURS[:count]
    ends = fields.get("Ranges", (fields["min"], fields["max"]) if "max" in fields else ())
    is_signed = page.dtype.name == "int16" or is_shifted(fields, page.dtype)
    ends = [float(end) - imagej_tags.SIGNED_SHIFT * is_signed for end in ends]
    ranges: list[Any] = [None] * count
    if len(ends) == 2 * count and all(map(math.isfinite, ends)):
        ranges = list(zip(ends[::2], ends[1::2], strict=True))
    return tuple(map(Channel, [name or None for name in names], colours, ranges))


def _as_list(value: Any) -> list[Any]:
    """tifffile gives a lone block by itself."""
    return value if isinstance(value, list) else [] if value is None else [value]


def _annotations(tiff: Any) -> Annotations:
    """As a little-endian file has them. A ROI's own bytes are the same in either."""
    tags, order = tiff.pages.first.tags, tiff.byteorder
    if imagej_tags.BLOCKS not in tags:
        return {}
    tiff.filehandle.seek(tags[imagej_tags.BLOCKS].valueoffset)
    index, *blocks = map(tiff.filehandle.read, tags[imagej_tags.BLOCK_LENGTHS].value)
    kinds = {}
    for number, count in struct.iter_unpack(f"{order}II", index[4:]):
        code, own, blocks = number.to_bytes(4, "big").decode(), blocks[:count], blocks[count:]
        if code == "info" and order == ">":
            own = [
                struct.pack(f"<{len(b) // 2}H", *struct.unpack(f">{len(b) // 2}H", b)) for b in own
            ]
        if code in _KEPT_KINDS and own:
            kinds[code] = tuple(own)
    return kinds
