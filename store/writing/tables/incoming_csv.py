"""A CSV file of new rows, as columns of text. The table's names show where its header is."""

import contextlib
import csv
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fsmount.store.errors import CorruptDataError
from fsmount.store.runtime.engine import MIB
from fsmount.store.tables.table import Table
from fsmount.store.tables.values import bare_type, can_be_empty, is_number, is_text
from fsmount.store.writing.tables import fitting
from fsmount.store.writing.tables.fitting import MisfitError

_DELIMITERS = ",;\t|"
_BLOCK_BYTES = 16 * MIB
_MOST_TITLE_ROWS = 20
_MAY_BE_THOUSANDS = r"^\s*[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}\s*$"


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    lines_above: int
    is_padded: bool = False
    """A space follows each delimiter, as people type it."""


def open_csv(path: Path, table: Table) -> tuple[Iterator[pa.Table], fitting.Convert]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        if sum(text.count('"') for text in iter(lambda: file.read(MIB), "")) % 2:
            raise CorruptDataError('a quote (") is never closed; inside text, write it as ""')
        known = set(table.names)
        header = max(
            _possible_headers(file, table),
            key=lambda header: len(known.intersection(header.names)),
            default=_Header([], ",", 0),
        )
    fitting.check_names([name for name in header.names if name or name in known], table.names)
    return _batches(path, header, table), functools.partial(_from_text, header)


def _possible_headers(file: TextIO, table: Table) -> Iterator[_Header]:
    """With the table's spelling of the names that differ only in case or in spaces around them."""
    spellings = {name.strip().casefold(): name for name in table.names}
    # With one column, a row that happens to hold its name would pass for the header.
    most_rows = _MOST_TITLE_ROWS if len(table.names) > 1 else 1
    for delimiter in _DELIMITERS:
        file.seek(0)
        lines, above = csv.reader(file, delimiter=delimiter), 0
        with contextlib.suppress(csv.Error):  # a cell too long to be a name
            for cells in itertools.islice(lines, most_rows):
                names = [
                    cell if cell in table.names else spellings.get(cell.strip().casefold(), cell)
                    for cell in cells
                ]
                later = [cell for cell in cells[1:] if cell]
                is_padded = all(cell[0] == " " and cell not in table.names for cell in later)
                yield _Header(names, delimiter, above, is_padded and bool(later))
                above = lines.line_num


def _batches(path: Path, header: _Header, table: Table) -> Iterator[pa.Table]:
    positions = [str(position) for position in range(len(header.names))]
    may_blank_be_null = len(positions) == 1 and can_be_empty(table.schema.types[0])
    reader = pyarrow.csv.open_csv(
        pa.OSFile(str(path)),
        pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=_BLOCK_BYTES,
            skip_rows=header.lines_above,
            column_names=positions,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=header.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=not may_blank_be_null,
            invalid_row_handler=lambda row: "error" if row.text.strip(" ") else "skip",
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(positions, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    first_row = 0
    for number, batch in enumerate(reader):
        rows = pa.table(batch.columns, header.names).slice(0 if number else 1)
        for name, column in zip(header.names, rows.columns, strict=True):
            if name not in table.names and pc.any(pc.not_equal(column, "")).as_py():
                raise MisfitError("a column without a name has values")
        is_blank = functools.reduce(pc.and_, (column.is_null() for column in rows.columns))
        if (blank := pc.index(is_blank, True).as_py()) >= 0:
            raise MisfitError(
                f"data row {first_row + blank + 1} has only empty cells; delete it, "
                "or append a row of nulls from a .parquet or .arrow file"
            )
        yield rows
        first_row += len(rows)


def _from_text(header: _Header, texts: pa.Array, field: pa.Field, first_row: int) -> pa.Array:
    is_in_doubt = header.is_padded and is_text(bare_type(field.type))
    if is_in_doubt and len(padded := texts.filter(pc.starts_with(texts, " "))):
        raise MisfitError(
            f"column {field.name!r}: the space in {padded[0].as_py()!r:.60} may be part of the "
            "text or, as in the header, padding; remove the spaces that follow the separators"
        )
    if is_number(bare_type(field.type)):
        commas, dots = (texts.filter(pc.match_substring(texts, mark)) for mark in ",.")
        if len(commas) and not len(dots) and not _may_all_be_thousands(commas):
            texts = pc.replace_substring(texts, ",", ".")
        elif header.delimiter == ";" and len(dots) and _may_all_be_thousands(dots):
            raise MisfitError(
                f"column {field.name!r}: between semicolons, the dot in {dots[0]} may mark "
                "decimals or thousands; separate the cells with commas"
            )
    return fitting.from_text(texts, field, first_row)


def _may_all_be_thousands(texts: pa.Array) -> bool:
    return not pc.match_substring_regex(texts, _MAY_BE_THOUSANDS).false_count
