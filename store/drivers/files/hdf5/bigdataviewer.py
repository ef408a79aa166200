"""BigDataViewer's files. Each setup, which is a channel, an angle or a tile, is an image."""

import math
import posixpath
import re
from dataclasses import replace
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from fsmount.store.arrays import Array, Axis, everything
from fsmount.store.arrays.description import make_axes
from fsmount.store.drivers.files.hdf5.facts import DatasetFacts, GroupFacts
from fsmount.store.drivers.files.hdf5.other_files import array_of
from fsmount.store.drivers.files.hdf5.places import dataset_at, find, members_of, watched
from fsmount.store.drivers.files.hdf5.volumes import Pyramid
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.parser_process import OpenFile
from fsmount.store.errors import AccessDeniedError, MetadataError

_SETUP, _TIME_POINT = re.compile(r"s[0-9]{2,9}"), re.compile(r"t[0-9]{5,9}")
_MOST_LEVELS = 64


class _Stated(NamedTuple):
    """What the XML file says of a setup."""

    voxel: tuple[float, ...] = (1.0, 1.0, 1.0)
    unit: str | None = None
    name: str | None = None


def is_setup(path: str, group: GroupFacts) -> bool:
    return bool(_SETUP.fullmatch(path)) and {"resolutions", "subdivisions"} <= group.children.keys()


class Setup(Pyramid):
    format = "bigdataviewer"

    def __init__(self, inside: Inside, name: str, own: GroupFacts) -> None:
        self._inside, self._file, self._name = inside, inside.file, name
        names = members_of(self._file, "/")
        self._times = sorted(filter(_TIME_POINT.fullmatch, names), key=lambda t: int(t[1:]))
        # The first releases had only uint16, which Java made them store as int16.
        self._is_unsigned = own.attributes.get("dataType", "uint16") == "uint16"
        present = (n for n in range(len(self._times)) if find(self._file, self._at(n, 0).encode()))
        if (first := next(present, None)) is None:
            raise self._file.refusal(f"no time point has {name}")
        self.first = (first,)
        stated = self._stated()
        self.omero = [{"label": stated.name}] if stated.name else []
        self.levels = [self._axes(*pair, stated) for pair in enumerate(self._factors())]

    def volume(self, level: int, position: tuple[int, ...], path: str) -> Array:
        file, facts = dataset_at(self._file, self._at(position[0], level))
        return array_of(self._inside, path, file, _unsigned(facts) if self._is_unsigned else facts)

    def _at(self, time: int, level: int) -> str:
        return f"{self._times[time]}/{self._name}/{level}/cells"

    def _factors(self) -> list[list[float]]:
        """Of each level, along z, y and x."""
        path = f"{self._name}/resolutions"
        table = array_of(self._inside, path, *dataset_at(self._file, path))
        if table.shape[1:] == (3,) and 0 < table.shape[0] <= _MOST_LEVELS:
            factors = table.read(everything(table.shape))[:, ::-1]
            if table.dtype.kind in "iuf" and (np.isfinite(factors) & (factors > 0)).all():
                return factors.astype(float).tolist()
        raise self._file.refusal(f"{path} does not have three factors for each level")

    def _axes(self, level: int, factors: list[float], stated: _Stated) -> list[Axis]:
        path = self._at(self.first[0], level)
        if len(shape := dataset_at(self._file, path)[1].shape) != 3:
            raise self._file.refusal(f"{path} does not have three axes")
        time, *space = make_axes((len(self._times), *shape), [1] * 4, "tzyx")
        return [time] + [
            replace(axis, scale=size * factor, origin=size * (factor - 1) / 2, unit=stated.unit)
            for axis, size, factor in zip(space, stated.voxel, factors, strict=True)
        ]

    def _stated(self) -> _Stated:
        try:
            xml = watched(self._file, posixpath.splitext(self._file.name)[0] + ".xml")
            return xml.parse(_setups, self._file.name).get(int(self._name[1:]), _Stated())
        except (MetadataError, AccessDeniedError) as error:
            self.notes = (f"its voxel size is not known: {error}",)
            return _Stated()


def _unsigned(facts: DatasetFacts) -> DatasetFacts:
    if facts.stored.str[1:] != "i2":
        return facts
    stored = np.dtype(facts.stored.str.replace("i", "u"))
    return replace(facts, stored=stored, fill=facts.fill.astype(stored))


def _setups(file: OpenFile, described: str) -> dict[int, _Stated]:
    sequence = ElementTree.parse(file).find("SequenceDescription")
    loaded = "" if sequence is None else sequence.findtext("ImageLoader/hdf5", "").strip()
    if sequence is None or re.split(r"[/\\]", loaded)[-1] != described:
        raise MetadataError(f"it does not describe {described}")
    channels = sequence.iterfind("ViewSetups/Attributes[@name='channel']/Channel")
    names = {each.findtext("id"): each.findtext("name") for each in channels}
    found = {}
    for setup in sequence.iterfind("ViewSetups/ViewSetup"):
        voxel = tuple(map(float, setup.findtext("voxelSize/size", "").split()))[::-1]
        unit = setup.findtext("voxelSize/unit", "").strip()
        name = names.get(channel := setup.findtext("attributes/channel"))
        stated = _Stated(name=None if name == channel else name)  # by default it is the number
        if len(voxel) == 3 and all(0 < size < math.inf for size in voxel):
            is_length = unit not in ("", "px", "pixel", "pixels")
            stated = stated._replace(voxel=voxel, unit=unit if is_length else None)
        found[int(setup.findtext("id", ""))] = stated
    return found
