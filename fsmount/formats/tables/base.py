"""What a table's file format provides."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fsmount.store.tables.table import BLOCK_BYTES, Table

_PIECE_BYTES = BLOCK_BYTES // 4
# With less of a column than this, starting on it takes longer than rendering it.
_COLUMN_BYTES = 32 << 10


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
        self.piece_bytes = min(max(_PIECE_BYTES, _COLUMN_BYTES * len(table.names)), 2 * BLOCK_BYTES)
        """Small, as rendering takes several times as much, and each reader holds a piece."""

    def header(self) -> bytes:
        return b""

    @abc.abstractmethod
    def render(self, rows: pa.Table, first_row: int) -> np.ndarray:
        """As uint8."""

    def footer(self, pieces: Sequence[Piece]) -> bytes:
        return b""

    def row_sizes(self, rows: pa.Table) -> np.ndarray | None:
        """What `render` would give for each, where that is much cheaper to know than to do."""
        return None

    def rows_per_piece(self, rows: pa.Table) -> int:
        pieces = -(-max(rows.nbytes, 1) // self.piece_bytes)
        return -(-len(rows) // pieces)
