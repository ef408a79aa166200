"""GeoTransform attributes, which are known only once the coordinates have been read."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from fsmount.formats.layout import Content, Generated, Literal
from fsmount.store.conventions.geo.grid import Grid
from fsmount.store.conventions.geo.variables import GEO_TRANSFORM, geo_transform
from fsmount.store.location import derive_key

_ROOM = 6 * 25
_NAME, _NAME_IF_UNEVEN = GEO_TRANSFORM.encode(), b"no_transform"
_UNEVEN = "the coordinates are not evenly spaced"


@dataclass(frozen=True)
class LateTransform:
    grid: Grid

    @functools.cached_property
    def stand_in(self) -> bytes:
        """Keeps its room in a header."""
        return derive_key(self.grid.stated, self.grid.x, self.grid.y).encode().ljust(_ROOM, b"\0")

    def render(self, attribute: bytes, start: int, stop: int) -> bytes:
        """`attribute` runs from the name to the end of the stand-in. Readers drop final NULs."""
        text = geo_transform(self.grid)
        between = attribute[len(_NAME) : -_ROOM]
        whole = (_NAME if text else _NAME_IF_UNEVEN) + between + (text or _UNEVEN).encode()
        return whole.ljust(len(attribute), b"\0")[start:stop]


def header_segments(header: bytes, transforms: Iterable[LateTransform]) -> list[Content]:
    """`transforms` are in the header's order."""
    segments: list[Content] = []
    for late in transforms:
        stop = header.index(late.stand_in) + _ROOM
        start = header.rindex(_NAME, 0, stop)
        render = functools.partial(late.render, header[start:stop])
        segments += [Literal(header[:start]), Generated(stop - start, render)]
        header = header[stop:]
    return [*segments, Literal(header)]
