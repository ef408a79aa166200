"""What a table's file format provides."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from fsmount.formats.layout import Content, Literal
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
    note: Any = None
    """What `measure` kept of it for the header or the footer."""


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

    def measure(self, rows: pa.Table, first_row: int) -> tuple[np.ndarray, Any]:
        """Renders a piece for the first time. Also gives its note, which is kept in memory."""
        return self.render(rows, first_row), None

    def frame(self, pieces: Sequence[Piece]) -> tuple[Content, Content]:
        """What comes before the pieces, and what after."""
        return Literal(self.header()), Literal(self.footer(pieces))

    def row_sizes(self, rows: pa.Table) -> np.ndarray | None:
        """What `render` would give for each, where that is much cheaper to know than to do."""
        return None

    def rows_per_piece(self, rows: pa.Table) -> int:
        pieces = -(-max(rows.nbytes, 1) // self.piece_bytes)
        return -(-len(rows) // pieces)
