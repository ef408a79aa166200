"""An Excel workbook of new rows, as columns of text."""

import datetime
import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from fsmount.store.errors import CorruptDataError, EngineError
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.jobs import current_job
from fsmount.store.tables.values import bare_type, can_be_empty
from fsmount.store.writing.tables.fitting import EMPTY, MisfitError
from fsmount.store.writing.tables.header import Header, is_blank, rows_to_search
from fsmount.store.writing.tables.spellings import Cells, respelt
from fsmount.store.writing.tables.target import Target

MOST_CELLS = 20_000_000
_MOST_EXACT = 10**15  # Excel keeps 15 digits
_MOST_DAYS_IN_MICROSECONDS = 10_000  # beyond these, a cell's 16 digits do not reach them
_BATCH_CELLS = 1 << 16
_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|005F)_")
_MERGED_ROWS = re.compile(rb'mergeCell ref="([A-Z]+(\d+):[A-Z]+(\d+))"')
_IS_UNCOMPUTED = re.compile(rb'fullCalcOnLoad="(1|true)"')


def read_xlsx(path: Path, target: Target) -> Iterator[pa.Table]:
    try:
        with path.open("rb") as file:
            batches = list(_Workbook(file, target).batches())
    except EngineError:
        raise
    except Exception as error:  # openpyxl raises every kind for a damaged file
        raise CorruptDataError(f"it cannot be read as a .xlsx file: {error!s:.300}") from None
    return respelt(lambda: batches, target)


class _Workbook:
    def __init__(self, file: IO[bytes], target: Target) -> None:
        self._file, self._target, self._cells_seen = file, target, 0
        self._archive = zipfile.ZipFile(file)
        limit = target.engine.working_memory // 2  # its shared text is held as Python's strings
        if sum(member.file_size for member in self._archive.infolist()) > limit:
            raise MisfitError(
                f"unzipped, it is over the limit of {limit // MIB} MiB, an eighth of `memory`; "
                "save it as CSV"
            )
        # Libraries cannot compute. They store nothing or 0, and ask for this.
        self._has_results = not _IS_UNCOMPUTED.search(self._archive.read("xl/workbook.xml"))

    def batches(self) -> Iterator[Cells]:
        sheet, header, header_row = self._find_rows()
        self._refuse_merged_rows(sheet, header_row)
        fields = {field.name: field for field in self._target.schema}
        kinds = [fields[name].type if name in fields else pa.string() for name in header.names]
        rows = self._computed_rows(sheet, header_row)
        while batch := list(itertools.islice(rows, 1 + _BATCH_CELLS // len(kinds))):
            for cell in (cell for row in batch for cell in row[len(kinds) :]):
                if str(cell.value).strip() and cell.value is not None:
                    raise MisfitError(f"cell {cell.coordinate} has a value, but no name above it")
            spelt, exact = [], []
            for position, kind in enumerate(kinds):
                cells = [row[position] if position < len(row) else None for row in batch]
                spelt.append(pa.array(map(_text, cells), pa.string()))
                exact.append(pa.array([self._exact(c, kind) for c in cells], pa.string()))
            has_values = pc.invert(is_blank([*spelt, *exact]))
            yield Cells(
                *(header.select([c.filter(has_values) for c in both]) for both in (spelt, exact))
            )

    def _exact(self, cell: Any, kind: pa.DataType) -> str | None:
        """pandas writes a timedelta as a number of days, in the format `0`."""
        may_be_days = cell is not None and types.is_duration(kind) and not self._has_results
        if may_be_days and type(cell.value) in (int, float) and cell.number_format == "0":
            digits = 0 if abs(cell.value) < _MOST_DAYS_IN_MICROSECONDS else -3
            return f"{round(cell.value * 86_400e6, digits):.0f} us"
        return _exact(cell, kind)

    def _sheets(self, *, with_results: bool) -> list[Any]:
        import openpyxl

        book = openpyxl.load_workbook(self._file, True, data_only=with_results, keep_links=False)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some writers misstate them
        return book.worksheets

    def _rows(self, sheet: Any) -> Iterator[Sequence[Any]]:
        for row in sheet.iter_rows():
            self._cells_seen += len(row) + 1
            if self._cells_seen > MOST_CELLS:
                raise MisfitError(f"it is over the limit of {MOST_CELLS:,} cells; save it as CSV")
            current_job().note_progress()
            yield row

    def _find_rows(self) -> tuple[Any, Header, int]:
        """The one sheet with the table's columns, its header, and the number of that row."""
        target, found = self._target, []
        for sheet in self._sheets(with_results=False):
            texts = (
                ["" if c.value is None else str(c.value) for c in r] for r in self._rows(sheet)
            )
            filled = ((n, row) for n, row in enumerate(texts, 1) if "".join(row).strip())
            first_rows = itertools.islice(filled, rows_to_search(target))
            if headers := [(sheet, Header(row, target), number) for number, row in first_rows]:
                found.append(max(headers, key=lambda each: each[1].score))
        if not found:
            raise MisfitError(EMPTY)
        best = max(found, key=lambda each: each[1].score)
        best[1].check()
        # One with a misspelt name or two holds rows as well, which must not be dropped in silence.
        alike = [sheet.title for sheet, header, _ in found if 3 * header.score >= 2 * best[1].score]
        if len(alike) > 1:
            raise MisfitError(
                f"the sheets {alike[0]!r} and {alike[1]!r} both have the table's columns; "
                "save each as a workbook of its own"
            )
        return best

    def _refuse_merged_rows(self, sheet: Any, header_row: int) -> None:
        """Only the first of them has the value. openpyxl reports merges only if it loads all."""
        for cells, top, bottom in _MERGED_ROWS.findall(self._archive.read(sheet._worksheet_path)):
            if header_row < int(top) < int(bottom):
                raise MisfitError(f"the cells {cells.decode()} are merged; give each its own value")

    def _computed_rows(self, sheet: Any, header_row: int) -> Iterator[Sequence[Any]]:
        """openpyxl gives formulas or results, and the result of an uncomputed one is empty."""
        results: Iterator[Sequence[Any]] | None = None
        for number, row in itertools.islice(enumerate(self._rows(sheet)), header_row, None):
            formulas = [position for position, cell in enumerate(row) if cell.data_type == "f"]
            if formulas and results is None:
                twin = next(s for s in self._sheets(with_results=True) if s.title == sheet.title)
                results = itertools.islice(twin.iter_rows(), number, None)
            computed = next(results) if results else row
            for cell in (computed[position] for position in formulas):
                if not self._has_results or (cell.value is None and cell.data_type == "n"):
                    raise MisfitError(
                        f"the formula in cell {cell.coordinate} has not been computed; "
                        "open the workbook in a spreadsheet program and save it"
                    )
            if any(cell.value is not None for cell in computed):
                yield computed


def _text(cell: Any) -> str | None:
    if cell is None or not isinstance(cell.value, str):
        return None
    if cell.data_type == "e":
        raise MisfitError(f"cell {cell.coordinate} has the error {cell.value}")
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), cell.value)


def _exact(cell: Any, kind: pa.DataType) -> str | None:
    """A cell that is not text, as text that a column of `kind` reads."""
    value = None if cell is None else cell.value
    if value is None or isinstance(value, str):
        return None
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(cell, bare_type(kind))
    if isinstance(value, datetime.timedelta) and not can_be_empty(kind):
        return f"{value // datetime.timedelta(microseconds=1)} us"
    if can_be_empty(kind):  # Excel makes dates of the likes of 1-2 and SEPT2
        if not re.fullmatch(r"yyyy\\?-mm\\?-dd", cell.number_format.lower()):
            raise _altered(cell, "a date or a time")
        return f"{value:%Y-%m-%d}"
    return str(value)


def _number(cell: Any, kind: pa.DataType) -> str:
    value, is_for_text = cell.value, can_be_empty(kind)
    if types.is_duration(kind):
        raise MisfitError(
            f"cell {cell.coordinate} has the number {value}; format it as [h]:mm:ss, "
            "or type its unit too, as in 90 min"
        )
    if types.is_temporal(kind):
        raise MisfitError(
            f"cell {cell.coordinate} has the number {value}; format it as a date or time"
        )
    if types.is_floating(kind):
        return repr(value)
    if abs(value) >= _MOST_EXACT:
        raise _altered(cell, "a number that may have lost digits")
    if is_for_text and re.fullmatch("0+", cell.number_format) and value == int(value):
        return f"{int(value):0{len(cell.number_format)}}"
    if is_for_text and cell.number_format not in ("General", "@"):
        raise _altered(cell, f"a number in the format {cell.number_format}")
    return f"{value:.15g}"


def _altered(cell: Any, what: str) -> MisfitError:
    return MisfitError(f"cell {cell.coordinate} has {what}; format it as text and type it again")
