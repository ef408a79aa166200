"""NetCDF's classic formats, CDF-1, CDF-2 and CDF-5, as an xarray group.

No library tells where a variable's values lie in all three, so the header is parsed here, by
https://docs.unidata.ucar.edu/netcdf-c/current/file_format_specifications.html.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fsmount.store.arrays import cf
from fsmount.store.conventions.netcdf import with_default_fill
from fsmount.store.drivers.files.arrays import (
    StridedArray,
    cut_short,
    describe,
    run_chunks,
    strides_of,
)
from fsmount.store.drivers.files.inside import Inside
from fsmount.store.drivers.files.parser_process import OpenFile
from fsmount.store.errors import MetadataError
from fsmount.store.group import Group

T = TypeVar("T")

FORMAT = "netcdf3"
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_TYPES = dict(enumerate(("i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"), 1))


class _Variable(NamedTuple):
    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    attributes: dict[str, Any]
    offset: int
    strides: tuple[int, ...]

    @property
    def end(self) -> int:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else self.offset + last + self.dtype.itemsize


class Netcdf3(Inside):
    def node(self, path: str) -> StridedArray | Group:
        attributes, variables = self.file.parse(_parse)
        if not path:
            end = max((each.end for each in variables.values()), default=0)
            if end > self.file.stat.size:
                raise MetadataError(cut_short(self.file, end))
            return self.group(FORMAT, _plain(attributes), variables)
        names, shape, dtype, attributes, offset, strides = variables[path]
        chunks = run_chunks(shape, strides, dtype.itemsize)
        types = {type(attributes[n]) for n in attributes.keys() & {"scale_factor", "add_offset"}}
        storage = {cf.PACKING_TYPE: "float32"} if types == {np.float32} else {}
        description = describe(FORMAT, shape, chunks, dtype, names, _plain(attributes), **storage)
        description = with_default_fill(description, path)
        return StridedArray(description, self, path, offset, dtype, strides)


class _Header:
    def __init__(self, file: OpenFile) -> None:
        self._file = file
        if (magic := file.read(4)) not in (b"CDF\1", b"CDF\2", b"CDF\5"):
            raise MetadataError("it is no NetCDF file")
        self.count_bytes = 8 if magic[3] == 5 else 4
        self._offset_bytes = 4 if magic[3] == 1 else 8

    def count(self) -> int:
        return int.from_bytes(self._take(self.count_bytes))

    def named(self, tag: int, item: Callable[[], T]) -> list[tuple[str, T]]:
        found, count = int.from_bytes(self._take(4)), self.count()
        if found != tag and (found or count):
            raise MetadataError("its header is damaged")
        return [(_text(self._take(self.count())), item()) for _ in range(count)]

    def attribute(self) -> Any:
        dtype = self._type()
        data = self._take(self.count() * dtype.itemsize)
        if dtype.kind == "S":
            return _text(data)
        values = np.frombuffer(data, dtype)
        return values[0] if len(values) == 1 else values

    def variable(self) -> tuple[list[int], dict[str, Any], np.dtype, int]:
        dimensions = [self.count() for _ in range(self.count())]
        attributes, dtype = dict(self.named(_ATTRIBUTES, self.attribute)), self._type()
        self.count()  # its size, which overflows in a large file
        return dimensions, attributes, dtype, int.from_bytes(self._take(self._offset_bytes))

    def _type(self) -> np.dtype:
        return np.dtype(">" + _TYPES[int.from_bytes(self._take(4))])

    def _take(self, length: int) -> bytes:
        if self._file.tell() + length > self._file.size:
            raise MetadataError("it is cut short within its header")
        return self._file.read(_padded(length))[:length]


def _parse(file: OpenFile) -> tuple[dict[str, Any], dict[str, _Variable]]:
    header = _Header(file)
    records = header.count()
    dimensions = header.named(_DIMENSIONS, header.count)
    attributes = dict(header.named(_ATTRIBUTES, header.attribute))
    variables = {}
    for name, (numbers, own, dtype, offset) in header.named(_VARIABLES, header.variable):
        names = tuple(dimensions[number][0] for number in numbers)
        shape = tuple(dimensions[number][1] for number in numbers)
        if 0 in shape[1:]:
            raise MetadataError(f"{name} has the record dimension elsewhere than first")
        strides = strides_of(shape, dtype.itemsize)
        variables[name] = _Variable(names, shape, dtype, own, offset, strides)
    in_records = {name: each for name, each in variables.items() if each.shape[:1] == (0,)}
    sizes = [each.strides[0] for each in in_records.values()]
    step = sum(sizes if len(sizes) == 1 else map(_padded, sizes))  # a lone one is not padded
    if records == 256**header.count_bytes - 1:  # it was streamed, so its length tells
        start = min((each.offset for each in in_records.values()), default=file.size)
        records = math.ceil((file.size - start) / max(step, 1))
    for name, each in in_records.items():
        shape, strides = (records, *each.shape[1:]), (step, *each.strides[1:])
        variables[name] = each._replace(shape=shape, strides=strides)
    _require_apart(variables, in_records)
    return attributes, _with_strings(variables)


def _require_apart(variables: dict[str, _Variable], in_records: Collection[str]) -> None:
    """SciPy puts scalars after the first record, and so writes them over the second."""
    start = min((variables[name].offset for name in in_records), default=0)
    end = max((variables[name].end for name in in_records), default=0)
    for name, each in variables.items():
        if name not in in_records and start <= each.offset < end:
            raise MetadataError(
                f"{name} has been written over some of its records, as SciPy does with a scalar; "
                "write it with netCDF4, or with no unlimited dimension"
            )


def _with_strings(variables: dict[str, _Variable]) -> dict[str, _Variable]:
    """As in xarray, a dimension that only ever ends an array of characters is their length."""
    others = set(variables)
    for each in variables.values():
        others.update(each.names[:-1] if each.dtype.kind == "S" else each.names)

    def joined(each: _Variable) -> _Variable:
        if (
            not each.names
            or each.names[-1] in others
            or each.strides[-1] != 1
            or not each.shape[-1]
        ):
            return each
        names, shape, strides = each.names[:-1], each.shape[:-1], each.strides[:-1]
        dtype = np.dtype(f"S{each.shape[-1]}")
        return each._replace(names=names, shape=shape, strides=strides, dtype=dtype)

    return {name: joined(each) for name, each in variables.items()}


def _plain(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: x if isinstance(x, str) else x.tolist() for name, x in attributes.items()}


def _padded(length: int) -> int:
    return length + -length % 4


def _text(data: bytes) -> str:
    return data.decode(errors="replace").replace("\0", "")
