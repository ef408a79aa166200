"""Reading the fields of one of HDF5's structures in turn."""

import numpy as np

from fsmount.store.drivers.files.hdf5.facts import Addressing
from fsmount.store.kv.values import Bytes

NOWHERE = -1
"""The undefined address, in a column."""


class Fields:
    """Raises `ValueError` past the end."""

    def __init__(self, data: Bytes, addressing: Addressing) -> None:
        self.data, self.position, self._addressing = bytes(data), 0, addressing

    @property
    def left(self) -> int:
        return len(self.data) - self.position

    def take(self, size: int) -> bytes:
        if not 0 <= size <= self.left:
            raise ValueError("a structure is cut short")
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def length(self) -> int:
        return self.number(self._addressing.length_bytes)

    def address(self) -> int | None:
        size = self._addressing.address_bytes
        return None if (found := self.number(size)) == (1 << 8 * size) - 1 else found

    def rows(self, count: int, size: int) -> np.ndarray:
        return np.frombuffer(self.take(count * size), np.uint8).reshape(count, size)


def numbers_in(rows: np.ndarray) -> np.ndarray:
    """The number that the bytes of each row are."""
    wide = np.zeros((len(rows), 8), np.uint8)
    wide[:, : rows.shape[1]] = rows[:, :8]
    return wide.view("<i8")[:, 0]


def addresses_in(rows: np.ndarray) -> np.ndarray:
    return np.where((rows == 255).all(axis=1), NOWHERE, numbers_in(rows))
