"""What a table's file format provides."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fsmount.store.tables.table import BLOCK_BYTES, Table


@dataclass(frozen=True, slots=True)
class Piece:
    """Some rows of one block, as they lie in a file."""

    block: int
    start: int
    """Within the block."""
    rows: int
    size: int
    opening: bytes = b""
    """Its first few bytes, unless it was measured without being rendered."""


class Renderer(abc.ABC):
    """The same rows must always give the same bytes: they are rendered again once evicted."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def header(self) -> bytes:
        return b""

    @abc.abstractmethod
    def render(self, rows: pa.Table, first_row: int) -> np.ndarray:
        """As uint8."""

    def footer(self, pieces: Sequence[Piece]) -> bytes:
        return b""

    def size_of(self, rows: pa.Table) -> int | None:
        """What `render` would give, where that is much cheaper to know than to do."""
        return None

    def rows_per_piece(self, rows: pa.Table) -> int:
        """Dictionary encoding can hide a great deal, so a block may still need cutting."""
        return max(1, len(rows) * 2 * BLOCK_BYTES // max(rows.nbytes, 1))
