"""Classic NetCDF: CDF-2, which every reader knows, or CDF-5 for what that cannot hold.

The largest variable comes last, since in CDF-2 only the last may pass 4 GiB. Those along the
record dimension follow the others, and take turns.
"""

import itertools
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fsmount.formats import limits
from fsmount.formats.layout import Content, Layout, Pixels, Records, padding, read_only, round_up
from fsmount.formats.netcdf import model as netcdf_model
from fsmount.formats.netcdf.model import Model, Variable
from fsmount.formats.netcdf.transforms import header_segments
from fsmount.formats.runs import Runs
from fsmount.store.arrays import Array, everything
from fsmount.store.arrays.variables import Variables

_TYPE_CODES = {"i1": 1, "S1": 2, "i2": 3, "i4": 4, "f4": 5, "f8": 6, "i8": 10, "u8": 11}
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_LARGEST_IN_CDF2 = 2**32 - 4
# The NetCDF library reads up to a few hundred kilobytes at a time, and the kernel reads ahead.
_WIDEST_GAP = 2 << 20
_READ_AROUND_A_TIME = 256 << 10
MOST_FETCHED_TO_OPEN = 1 << 30


def layout(array: Array, *, at_any_cost: bool = False) -> Layout:
    """`at_any_cost`: time is the record dimension, however much opening the file then fetches."""
    model = netcdf_model.of_array(array)
    return _layout(model, at_any_cost, writable=model.variables[-1])


def records_layout(array: Array) -> Layout:
    return layout(array, at_any_cost=True)


def dataset_layout(dataset: Variables, *, at_any_cost: bool = False) -> Layout:
    return _layout(netcdf_model.of_dataset(dataset), at_any_cost, writable=None)


def _layout(model: Model, at_any_cost: bool, *, writable: Variable | None) -> Layout:
    if model.records and not at_any_cost and _fetched_to_open(model) > MOST_FETCHED_TO_OPEN:
        model = replace(model, records=None)
    fixed = [variable for variable in model.variables if not model.has_records(variable)]
    in_records = [variable for variable in model.variables if model.has_records(variable)]
    model = replace(model, variables=fixed + in_records)
    needs_cdf5 = (
        any(each.dtype.kind in "iu" and each.dtype.itemsize == 8 for each in model.variables)
        or any(model.room_for(each) > _LARGEST_IN_CDF2 for each in model.variables[:-1])
        or any(size > limits.INT32_MAX for size in model.dimensions.values())
    )
    packer = _Packer(version=5 if needs_cdf5 else 2)
    end = len(packer.header(model, [0] * len(model.variables)))
    starts: list[int] = []
    segments: list[Content] = []
    for variable in fixed:
        starts.append(_start_of([variable], end))
        values = Pixels(variable.array, big_endian=True)
        segments += [
            padding(starts[-1] - end),
            values if variable is writable else read_only(values),
        ]
        end = starts[-1] + variable.nbytes
    if in_records:
        start, records = _start_of(in_records, end), _records(model, in_records, writable)
        starts += [start + runs.start for runs, _ in records.members]
        segments += [padding(start - end), records]
    else:
        segments.append(padding(-end % 4))
    others = [variable.array for variable in model.variables if variable is not writable]
    late = [variable.transform for variable in model.variables if variable.transform]
    others += [array for each in late for array in each.grid.reads]
    header = header_segments(packer.header(model, starts), late)
    return Layout(*header, *segments, also_reads=others)


def _start_of(variables: Sequence[Variable], end: int) -> int:
    """Opening a file reads its header and coordinates, which should fetch no large variable."""
    gap = min(sum(each.nbytes for each in variables if each.is_data) // 4, _WIDEST_GAP)
    return round_up(end + gap, 8)


def _records(model: Model, variables: Sequence[Variable], writable: Variable | None) -> Records:
    count = variables[0].array.shape[0]
    *offsets, stride = 0, *itertools.accumulate(map(model.room_for, variables))
    members = [
        (Runs(offset, each.nbytes // count, stride, count), Pixels(each.array, big_endian=True))
        for offset, each in zip(offsets, variables, strict=True)
    ]
    return Records(count * stride, members, has_writable_last=variables[-1] is writable)


def _fetched_to_open(model: Model) -> int:
    """A reader starts with the times. They lie between the records, whose ends come with them."""
    variables = [variable for variable in model.variables if model.has_records(variable)]
    data = [variable.array for variable in variables if variable.is_data]
    if not data or all(variable.name != model.records for variable in variables):
        return 0
    near = min(sum(map(model.room_for, variables)), _READ_AROUND_A_TIME) * data[0].shape[0]
    fetched = 0
    for array, end in ((data[0], slice(1)), (data[-1], slice(-1, None))):
        times, *others = everything(array.shape)
        cost = array.cost((times, *(other[end] for other in others)))
        fetched = max(fetched, cost.chunks * cost.chunk_bytes)
    return max(near, fetched)


@dataclass(frozen=True)
class _Packer:
    version: int

    def header(self, model: Model, starts: Sequence[int]) -> bytes:
        numbers = {name: number for number, name in enumerate(model.dimensions)}
        dimensions = [
            self._name(name) + self._count(0 if name == model.records else size)
            for name, size in model.dimensions.items()
        ]
        placed = zip(model.variables, starts, strict=True)
        variables = [
            self._variable(each, numbers, model.room_for(each), start) for each, start in placed
        ]
        return (
            b"CDF"
            + bytes([self.version])
            + self._count(model.dimensions[model.records] if model.records else 0)
            + self._list(_DIMENSIONS, dimensions)
            + self._attributes(model.attributes)
            + self._list(_VARIABLES, variables)
        )

    def _variable(
        self, variable: Variable, numbers: Mapping[str, int], size: int, start: int
    ) -> bytes:
        return (
            self._name(variable.name)
            + self._count(len(variable.dimensions))
            + b"".join(self._count(numbers[name]) for name in variable.dimensions)
            + self._attributes(variable.attributes)
            + _type_code(variable.dtype)
            + self._count(size if self.version == 5 else min(size, 2**32 - 1))
            + struct.pack(">Q", start)
        )

    def _attributes(self, attributes: Mapping[str, np.ndarray]) -> bytes:
        packed = [
            self._name(name)
            + _type_code(values.dtype)
            + self._count(values.size)
            + _padded(values.astype(values.dtype.newbyteorder(">")).tobytes())
            for name, values in attributes.items()
        ]
        return self._list(_ATTRIBUTES, packed)

    def _list(self, tag: int, items: Sequence[bytes]) -> bytes:
        return struct.pack(">I", tag if items else 0) + self._count(len(items)) + b"".join(items)

    def _name(self, name: str) -> bytes:
        encoded = name.encode()
        return self._count(len(encoded)) + _padded(encoded)

    def _count(self, number: int) -> bytes:
        return number.to_bytes(8 if self.version == 5 else 4, "big")


def _type_code(dtype: np.dtype) -> bytes:
    return struct.pack(">I", _TYPE_CODES[dtype.str[1:]])


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
