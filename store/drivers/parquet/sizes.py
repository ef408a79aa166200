"""How large each column chunk is once decoded, as far as the footer tells."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from fsmount.store.drivers.parquet import thrift
from fsmount.store.tables.table import BLOCK_BYTES

# The least that a value takes once decoded, however well it was encoded.
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8}
_OTHER_VALUE_BYTES = 16
_MOST_BYTES = 1 << 48
_MOST_FOOTER_BYTES_PARSED = 256 << 10


def decoded_sizes(footer: pq.FileMetaData, serialized: Callable[[], bytes]) -> np.ndarray:
    """By leaf and row group."""
    sizes = np.zeros((footer.num_columns, footer.num_row_groups), np.int64)
    parsed: thrift.Struct | None = None
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        for leaf in range(footer.num_columns):
            chunk = group.column(leaf)
            kind, count, stored = (
                chunk.physical_type,
                chunk.num_values,
                chunk.total_uncompressed_size,
            )
            size = max(0, stored, count * _VALUE_BYTES.get(kind, _OTHER_VALUE_BYTES))
            if kind == "FIXED_LEN_BYTE_ARRAY":
                size = max(size, count * footer.schema.column(leaf).length)
            # A dictionary stores a large value once, however many rows repeat it.
            elif (
                kind == "BYTE_ARRAY" and count * stored > BLOCK_BYTES and chunk.has_dictionary_page
            ):
                if parsed is None:
                    is_quick = footer.serialized_size <= _MOST_FOOTER_BYTES_PARSED
                    parsed = thrift.Reader(serialized()).struct(last=4) if is_quick else {}
                size = max(size, _stated_size(parsed, number, leaf) or _size_by_statistics(chunk))
            sizes[leaf, number] = min(size, _MOST_BYTES)
    return sizes


def _stated_size(footer: dict[int, Any], group: int, leaf: int) -> int | None:
    """parquet.thrift's `unencoded_byte_array_data_bytes`, which pyarrow writes but never shows."""
    with contextlib.suppress(KeyError):
        return footer[4][group][1][leaf][3][16][1]
    return None


def _size_by_statistics(chunk: pq.ColumnChunkMetaData) -> int:
    """DuckDB counts the entries of its dictionaries."""
    if (statistics := chunk.statistics) is None:
        return 0
    count = chunk.num_values - (statistics.null_count or 0)
    if statistics.has_distinct_count and statistics.distinct_count > 0:
        stored, compressed = chunk.total_uncompressed_size, chunk.total_compressed_size
        indices = min(compressed - (chunk.data_page_offset - chunk.dictionary_page_offset), stored)
        return count * ((stored - indices) // statistics.distinct_count)
    if statistics.has_min_max:
        return count * min(len(statistics.min_raw), len(statistics.max_raw))
    return 0
