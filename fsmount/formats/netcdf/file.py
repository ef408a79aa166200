"""Classic NetCDF: CDF-2, which every reader knows, or CDF-5 for what that cannot hold.

Every variable has a fixed size, and the largest comes last, since in CDF-2 only the last may
pass 4 GiB.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fsmount.formats import limits
from fsmount.formats.layout import Content, Layout, Literal, Pixels, padding, read_only, round_up
from fsmount.formats.netcdf import model as netcdf_model
from fsmount.formats.netcdf.model import Model, Variable
from fsmount.store.arrays import Array
from fsmount.store.arrays.variables import Variables

_TYPE_CODES = {"i1": 1, "S1": 2, "i2": 3, "i4": 4, "f4": 5, "f8": 6, "i8": 10, "u8": 11}
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_LARGEST_IN_CDF2 = 2**32 - 4
# The NetCDF library reads up to a few hundred kilobytes at a time, and the kernel reads ahead.
_WIDEST_GAP = 2 << 20


def layout(array: Array) -> Layout:
    model = netcdf_model.of_array(array)
    return _layout(model, writable=model.variables[-1])


def dataset_layout(dataset: Variables) -> Layout:
    return _layout(netcdf_model.of_dataset(dataset), writable=None)


def _layout(model: Model, *, writable: Variable | None) -> Layout:
    variables = model.variables
    needs_cdf5 = (
        any(variable.dtype.kind in "iu" and variable.dtype.itemsize == 8 for variable in variables)
        or any(variable.nbytes > _LARGEST_IN_CDF2 for variable in variables[:-1])
        or any(size > limits.INT32_MAX for size in model.dimensions.values())
    )
    packer = _Packer(version=5 if needs_cdf5 else 2)
    end = len(packer.header(model, [0] * len(variables)))
    starts: list[int] = []
    segments: list[Content] = []
    for variable in variables:
        # Opening a file reads its header and coordinates, which should fetch no large variable.
        gap = min(variable.nbytes // 4, _WIDEST_GAP) if variable.is_data else 0
        starts.append(round_up(end + gap, 8))
        values = Pixels(variable.array, big_endian=True)
        body = values if variable is writable else read_only(values)
        segments += [padding(starts[-1] - end), body]
        end = starts[-1] + variable.nbytes
    others = [variable.array for variable in variables if variable is not writable]
    return Layout(
        Literal(packer.header(model, starts)), *segments, padding(-end % 4), also_reads=others
    )


@dataclass(frozen=True)
class _Packer:
    version: int

    def header(self, model: Model, starts: Sequence[int]) -> bytes:
        numbers = {name: number for number, name in enumerate(model.dimensions)}
        dimensions = [self._name(name) + self._count(n) for name, n in model.dimensions.items()]
        placed = zip(model.variables, starts, strict=True)
        variables = [self._variable(variable, numbers, start) for variable, start in placed]
        return (
            b"CDF"
            + bytes([self.version])
            + self._count(0)  # records
            + self._list(_DIMENSIONS, dimensions)
            + self._attributes(model.attributes)
            + self._list(_VARIABLES, variables)
        )

    def _variable(self, variable: Variable, numbers: Mapping[str, int], start: int) -> bytes:
        size = round_up(variable.nbytes, 4)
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
