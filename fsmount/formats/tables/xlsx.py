"""An Excel workbook: a zip archive whose last member, the one sheet, is deflated piece by piece."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32_combine

from fsmount.formats.layout import Content, Literal
from fsmount.formats.tables import xlsx_cells
from fsmount.formats.tables.base import Piece, Renderer
from fsmount.formats.tables.xlsx_cells import Style
from fsmount.store.errors import CorruptDataError
from fsmount.store.tables.table import Table, whole
from fsmount.store.tables.text import TEXT, concatenated, join

_SCHEMAS = "http://schemas.openxmlformats.org"
_MAIN = f'xmlns="{_SCHEMAS}/spreadsheetml/2006/main"'
_RELATIONS = f"{_SCHEMAS}/officeDocument/2006/relationships"
_DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_SHEET = "xl/worksheets/sheet1.xml"
_FIRST_OWN_FORMAT = 164
_BUILT_IN_FORMATS = {Style.GENERAL: 0, Style.INTEGER: 1, Style.TEXT: 49}
_MARKUP_BYTES = 60
_WIDEST = 40


class _Inflated(NamedTuple):
    crc: int
    size: int


class Workbook(Renderer):
    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._letters = [_letters(number) for number in range(len(table.names))]

    def rows_per_piece(self, rows: pa.Table) -> int:
        row_bytes = rows.nbytes // len(rows) + _MARKUP_BYTES * rows.num_columns
        return max(1, self.piece_bytes // row_bytes)

    def render(self, rows: pa.Table, first_row: int) -> np.ndarray:
        return self.measure(rows, first_row)[0]

    def measure(self, rows: pa.Table, first_row: int) -> tuple[np.ndarray, _Inflated]:
        try:
            rows.validate(full=True)
        except pa.ArrowInvalid as error:  # one byte that is not UTF-8 spoils a whole workbook
            raise CorruptDataError(f"{min(self.table.origin.sources)}: {error}") from None
        columns = [xlsx_cells.cells(whole(column)) for column in rows.columns]
        data, inflated = _deflated(self._rows(columns, first_row + 2), zlib.Z_SYNC_FLUSH)
        return np.frombuffer(data, np.uint8), inflated

    def frame(self, pieces: Sequence[Piece]) -> tuple[Content, Content]:
        opening, first = _deflated(self._opening(sum(p.rows for p in pieces)), zlib.Z_SYNC_FLUSH)
        closing, last = _deflated(b"</sheetData></worksheet>", zlib.Z_FINISH)
        sheet = _member(_SHEET)
        sheet.CRC = sheet.file_size = 0
        for part in (first, *(piece.note for piece in pieces), last):
            sheet.CRC = crc32_combine(sheet.CRC, part.crc, part.size)
            sheet.file_size += part.size
        body_size = sum(piece.size for piece in pieces)
        sheet.compress_size = len(opening) + body_size + len(closing)

        with zipfile.ZipFile(sink := _WithGap(), "w") as archive:
            for name, text in _small_members().items():
                archive.writestr(_member(name), _DECLARATION + text)
            sheet.header_offset = sink.tell()
            sink.write(sheet.FileHeader() + opening)
            edge, sink.gap = sink.tell(), body_size
            sink.write(closing)
            archive.filelist.append(sheet)
            archive.start_dir = sink.tell()
        return Literal(sink.getvalue()[:edge]), Literal(sink.getvalue()[edge:])

    def _rows(self, columns: Sequence[pa.Array], first_number: int) -> memoryview:
        numbers = pa.array(np.arange(len(columns[0])) + first_number).cast(TEXT)
        cells = (
            join(f'<c r="{letters}', numbers, '"', column).fill_null("")
            for letters, column in zip(self._letters, columns, strict=True)
        )
        return concatenated(join('<row r="', numbers, '">', *cells, "</row>")).data

    def _opening(self, row_count: int) -> bytes:
        """Up to the end of the row of names, which stays in view."""
        widths = (max(xlsx_cells.width(f.type), len(f.name) + 2) for f in self.table.schema)
        columns = "".join(
            f'<col min="{n}" max="{n}" width="{min(width, _WIDEST)}" customWidth="1"/>'
            for n, width in enumerate(widths, 1)
        )
        text = (
            f"{_DECLARATION}<worksheet {_MAIN}>"
            f'<dimension ref="A1:{self._letters[-1]}{row_count + 1}"/>'
            '<sheetViews><sheetView workbookViewId="0">'
            '<pane ySplit="1" topLeftCell="A2" activePane="bottomLeft" state="frozen"/>'
            f"</sheetView></sheetViews><cols>{columns}</cols><sheetData>"
        )
        names = xlsx_cells.cells(pa.array(self.table.names, TEXT))
        return text.encode() + self._rows([names[n : n + 1] for n in range(len(names))], 1)


class _WithGap(io.BytesIO):
    """Lets zipfile write a directory, in Zip64 if need be, for bytes that it never sees."""

    gap = 0

    def tell(self) -> int:
        return super().tell() + self.gap

    def seek(self, position: int, whence: int = io.SEEK_SET, /) -> int:
        return super().seek(position - self.gap, whence) + self.gap


def _deflated(text: bytes | memoryview, ending: int) -> tuple[bytes, _Inflated]:
    """Flushed streams end on a byte and have no last block, so they can be joined."""
    deflater = zlib.compressobj(1, wbits=-zlib.MAX_WBITS)
    return deflater.compress(text) + deflater.flush(ending), _Inflated(zlib.crc32(text), len(text))


def _member(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)
    member.compress_type = zipfile.ZIP_DEFLATED
    return member


def _letters(number: int) -> str:
    more, last = divmod(number, 26)
    return (_letters(more - 1) if more else "") + chr(ord("A") + last)


def _small_members() -> dict[str, str]:
    parts = {"xl/workbook.xml": "sheet.main", _SHEET: "worksheet", "xl/styles.xml": "styles"}
    prefix = "application/vnd.openxmlformats"
    overrides = "".join(
        f'<Override PartName="/{name}" '
        f'ContentType="{prefix}-officedocument.spreadsheetml.{kind}+xml"/>'
        for name, kind in parts.items()
    )
    return {
        "[Content_Types].xml": (
            f'<Types xmlns="{_SCHEMAS}/package/2006/content-types">'
            f'<Default Extension="rels" ContentType="{prefix}-package.relationships+xml"/>'
            f'<Default Extension="xml" ContentType="application/xml"/>{overrides}</Types>'
        ),
        "_rels/.rels": _relationships(officeDocument="xl/workbook.xml"),
        "xl/workbook.xml": (
            f'<workbook {_MAIN} xmlns:r="{_RELATIONS}"><bookViews><workbookView/></bookViews>'
            '<sheets><sheet name="data" sheetId="1" r:id="rId1"/></sheets></workbook>'
        ),
        "xl/_rels/workbook.xml.rels": _relationships(
            worksheet=_SHEET.removeprefix("xl/"), styles="styles.xml"
        ),
        "xl/styles.xml": _styles(),
    }


def _relationships(**targets: str) -> str:
    listed = "".join(
        f'<Relationship Id="rId{number}" Type="{_RELATIONS}/{kind}" Target="{target}"/>'
        for number, (kind, target) in enumerate(targets.items(), 1)
    )
    return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{listed}</Relationships>'


def _styles() -> str:
    """Excel expects a font, a border, and the two fills that it reserves."""
    others = (style for style in Style if style not in _BUILT_IN_FORMATS)
    own = {style: number for number, style in enumerate(others, _FIRST_OWN_FORMAT)}
    numbers = _BUILT_IN_FORMATS | own
    plain = 'fontId="0" fillId="0" borderId="0"'
    lists = {
        "numFmts": [f'<numFmt numFmtId="{n}" formatCode="{s.value}"/>' for s, n in own.items()],
        "fonts": ['<font><sz val="11"/><name val="Calibri"/></font>'],
        "fills": [f'<fill><patternFill patternType="{p}"/></fill>' for p in ("none", "gray125")],
        "borders": ["<border><left/><right/><top/><bottom/><diagonal/></border>"],
        "cellStyleXfs": [f'<xf numFmtId="0" {plain}/>'],
        "cellXfs": [
            f'<xf numFmtId="{numbers[s]}" {plain} xfId="0" applyNumberFormat="1"/>' for s in Style
        ],
        "cellStyles": ['<cellStyle name="Normal" xfId="0" builtinId="0"/>'],
    }
    body = "".join(
        f'<{t} count="{len(items)}">{"".join(items)}</{t}>' for t, items in lists.items()
    )
    return f"<styleSheet {_MAIN}>{body}</styleSheet>"
