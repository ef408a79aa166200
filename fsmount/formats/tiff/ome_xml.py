"""The OME-XML that describes one image whose planes follow one another in TZC order."""

import re
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from fsmount.formats import attributes
from fsmount.formats.calibration import MICRONS, SECONDS, spacing_in
from fsmount.formats.hyperstack import Hyperstack
from fsmount.store.arrays import Channel
from fsmount.store.arrays.casts import INTEGER_TYPES

PIXEL_TYPES = {name: name for name in INTEGER_TYPES if "64" not in name}
PIXEL_TYPES |= {"float32": "float", "float64": "double"}
_SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_MOST_CHANNEL_ELEMENTS = 4096
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def document(stack: Hyperstack, dtype: np.dtype) -> bytes:
    """Lengths are in microns and times in seconds, OME's defaults."""
    root = Element("OME", xmlns=_SCHEMA, Creator="fsmount")
    root.set("xmlns:xsi", "http://www.w3.org/2001/XMLSchema-instance")
    root.set("xsi:schemaLocation", f"{_SCHEMA} {_SCHEMA}/ome.xsd")
    image = SubElement(root, "Image", ID="Image:0")
    space = {role: found for role in "XYZ" if (found := spacing_in(MICRONS, stack.axis(role)))}
    if any(found.origin for found in space.values()):
        stage = SubElement(image, "StageLabel", Name="origin")
        for role, found in space.items():
            stage.attrib |= {role: repr(found.origin), f"{role}Unit": "\N{MICRO SIGN}m"}

    pixels = SubElement(image, "Pixels", ID="Pixels:0", DimensionOrder="XYCZT", BigEndian="false")
    pixels.set("Type", PIXEL_TYPES[dtype.name])
    sizes = {role: stack.size(role) for role in "XYZTC"} | {"C": stack.size("C") * stack.size("S")}
    pixels.attrib |= {f"Size{role}": str(size) for role, size in sizes.items()}
    for role, found in space.items():
        pixels.set(f"PhysicalSize{role}", repr(found.step))
        pixels.set(f"PhysicalSize{role}Unit", "\N{MICRO SIGN}m")
    if time := spacing_in(SECONDS, stack.axis("T")):
        pixels.set("TimeIncrement", repr(time.step))
    if stack.axis("S"):
        pixels.set("Interleaved", "true")
    _add_channels(pixels, stack)
    SubElement(pixels, "TiffData", IFD="0", PlaneCount=str(stack.planes))

    if kept := attributes.for_header(stack.array.description.attributes):
        SubElement(image, "AnnotationRef", ID="Annotation:0")
        annotations = SubElement(root, "StructuredAnnotations")
        pairs = SubElement(SubElement(annotations, "MapAnnotation", ID="Annotation:0"), "Value")
        for name, value in kept.items():
            text = value if isinstance(value, str) else attributes.as_json(value)
            SubElement(pairs, "M", K=name).text = text
    # A parser would turn a literal carriage return into a newline.
    xml = _NOT_IN_XML.sub("\ufffd", tostring(root, "unicode")).replace("\r", "&#13;")
    # Not ASCII: Bio-Formats garbles character references, and with them the unit of length.
    return b'<?xml version="1.0" encoding="UTF-8"?>' + xml.encode()


def _add_channels(pixels: Element, stack: Hyperstack) -> None:
    if stack.size("C") > _MOST_CHANNEL_ELEMENTS:
        return
    channels = stack.channels or [Channel()] * stack.size("C")
    if (samples := stack.axis("S")) and samples.channels and not stack.channels:
        channels = [Channel(", ".join(filter(None, (each.name for each in samples.channels))))]
    for number, channel in enumerate(channels):
        element = SubElement(pixels, "Channel", ID=f"Channel:0:{number}")
        element.set("SamplesPerPixel", str(stack.size("S")))
        if channel.name:
            element.set("Name", channel.name)
        if channel.colour:
            rgba = bytes([*channel.colour, 255])
            element.set("Color", str(int.from_bytes(rgba, "big", signed=True)))
