"""A PNG file, as one chunk with the values that Pillow gives."""

import io
import struct
from collections.abc import Sequence

import numpy as np
from PIL import Image

from fsmount.store.arrays import ChunkIndex
from fsmount.store.codecs import png
from fsmount.store.drivers.files.arrays import FileArray, describe
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.kv.values import Bytes

_HEADER = struct.Struct(">8s4x4sIIBB")
_SAMPLES_BY_COLOUR_TYPE = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_GREY = 0


class Png(Inside):
    def node(self, path: str) -> FileArray:
        header = bytes(self.file.read(0, _HEADER.size)).ljust(_HEADER.size, b"\0")
        signature, kind, width, height, depth, colours = _HEADER.unpack(header)
        samples = _SAMPLES_BY_COLOUR_TYPE.get(colours)
        if (signature, kind) != (png.SIGNATURE, b"IHDR") or not (samples and width * height):
            raise self.file.refusal("it is no PNG file, or is cut short")
        if width * height > png.MOST_PIXELS:
            raise self.file.refusal(f"a PNG may have at most {png.MOST_PIXELS} pixels")
        shape = (height, width, samples)[: 2 + (samples > 1)]
        dtype = np.dtype("?" if (depth, colours) == (1, _GREY) else "u2" if depth == 16 else "u1")
        return _Pixels(describe("png", shape, shape, dtype, "yxc"[: len(shape)]), self, path)


class _Pixels(FileArray):
    """Of an image with a palette, the positions in that."""

    def spans(self, indices: Sequence[ChunkIndex]) -> list[slice]:
        return [slice(0, self.file.stat.size)] * len(indices)

    def decode_chunk(self, index: ChunkIndex, data: Bytes) -> np.ndarray:
        if plain := png.decode_plain([whole := bytes(data)]):
            return plain[0]
        if self.dtype == np.uint16 and len(self.shape) == 3:
            return png.decode_deep_colour(whole)[..., : self.shape[2]]
        png.verify(whole)
        return np.asarray(Image.open(io.BytesIO(whole), formats=["PNG"])).astype(self.dtype)
