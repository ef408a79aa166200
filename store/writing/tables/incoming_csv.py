"""A CSV or TSV file of new rows, as columns of text."""

import codecs
import contextlib
import csv
import mmap
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fsmount.store.errors import CorruptDataError
from fsmount.store.runtime.engine import MIB
from fsmount.store.writing.tables.fitting import EMPTY, MisfitError
from fsmount.store.writing.tables.header import Header, is_blank, rows_to_search
from fsmount.store.writing.tables.spellings import Cells, respelt
from fsmount.store.writing.tables.target import Target

_DELIMITERS = ",;\t|"
_BLOCK_BYTES = 16 * MIB


@dataclass(frozen=True)
class _Dialect:
    header: Header
    delimiter: str
    lines_above: int
    padding: bytes
    """A pattern for a delimiter with the spaces around it, if the header has such."""


def read_csv(path: Path, target: Target, usual_delimiter: str = ",") -> Iterator[pa.Table]:
    """With one column, only `usual_delimiter` says what separates cells."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        dialects = _possible_dialects(file, target, usual_delimiter + _DELIMITERS)
        dialect = max(dialects, key=lambda dialect: dialect.header.score, default=None)
        if dialect is None:
            raise MisfitError(EMPTY)
        dialect.header.check()
    with contextlib.ExitStack() as stack:
        if dialect.padding:
            copy = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
            _copy_without_padding(path, copy, dialect)
            path = Path(f"/proc/self/fd/{copy.fileno()}")
        has_quoting = _has_quoting(path, dialect.delimiter)
        usual_mark = "," if dialect.delimiter == ";" else "."
        yield from respelt(lambda: _batches(path, dialect, has_quoting), target, usual_mark)


def _possible_dialects(file: TextIO, target: Target, delimiters: str) -> Iterator[_Dialect]:
    for delimiter in dict.fromkeys(delimiters):
        file.seek(0)
        lines, above, left = csv.reader(file, delimiter=delimiter), 0, rows_to_search(target)
        with contextlib.suppress(csv.Error):  # a cell too long to be a name
            for cells in lines:
                if "".join(cells).strip():
                    yield _dialect(cells, target, delimiter, above)
                    if not (left := left - 1):
                        break
                above = lines.line_num


def _dialect(cells: list[str], target: Target, delimiter: str, above: int) -> _Dialect:
    names = target.names
    later, earlier = ([c for c in part if c.strip()] for part in (cells[1:], cells[:-1]))
    pads_after = bool(later) and all(c[0] == " " and c not in names for c in later)
    pads_before = any(c[-1] == " " and c not in names for c in earlier)
    mark = re.escape(delimiter.encode())
    padding = (
        rb"(?<! ) +(?=%s|\r|\n)|(?<=%s) +" % (mark, mark) if pads_before else rb"(?<=%s) +" % mark
    )
    if pads_after:  # which hid the quotes from the reader
        cells = [re.sub(r'^ +"(.*)" *$', r"\1", cell) for cell in cells]
    return _Dialect(Header(cells, target), delimiter, above, padding if pads_after else b"")


def _has_quoting(path: Path, delimiter: str) -> bool:
    """Arrow would take all after an open quote for one cell, and make `"a" b` into `a b`."""
    ends = re.escape(delimiter.encode()) + rb"\r\n"
    quoted = re.compile(rb'"(?<![^%s]")[^"]*(?:""[^"]*)*("|\Z) *([^ %s])?' % (ends, ends))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
        start = len(codecs.BOM_UTF8) * (text[:3] == codecs.BOM_UTF8)
        with memoryview(text)[start:] as body:
            endings = {(bool(cell[1]), bool(cell[2])) for cell in quoted.finditer(body)}
    is_stray = (True, True) in endings
    if is_stray and delimiter == "\t":  # many programs write it with no quoting at all
        return False
    if is_stray or (False, False) in endings:
        fault = "is closed in the middle of a cell" if is_stray else "is never closed"
        raise CorruptDataError(f'a quote (") {fault}; inside text, write it as ""')
    return bool(endings)


def _copy_without_padding(path: Path, copy: IO[bytes], dialect: _Dialect) -> None:
    padding, quotes = re.compile(dialect.padding), 0
    with path.open("rb") as file:
        while lines := file.readlines(MIB):
            pieces = b"".join(lines).split(b'"')
            outside = slice(quotes % 2, None, 2)
            pieces[outside] = [padding.sub(b"", piece) for piece in pieces[outside]]
            quotes += len(pieces) - 1
            copy.write(b'"'.join(pieces))
    copy.flush()


def _batches(path: Path, dialect: _Dialect, has_quoting: bool) -> Iterator[Cells]:
    positions = [str(position) for position in range(len(dialect.header.names))]
    blanks = f" \t{dialect.delimiter}"
    reader = pyarrow.csv.open_csv(
        pa.OSFile(str(path)),
        pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=_BLOCK_BYTES,
            skip_rows=dialect.lines_above,
            column_names=positions,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char='"' if has_quoting else False,
            newlines_in_values=has_quoting,
            invalid_row_handler=lambda row: "error" if row.text.strip(blanks) else "skip",
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(positions, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    for number, batch in enumerate(reader):
        rows = batch.slice(0 if number else 1)
        yield Cells(dialect.header.select(rows.filter(pc.invert(is_blank(rows.columns))).columns))
