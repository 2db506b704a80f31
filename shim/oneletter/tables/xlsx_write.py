"""Writing an Excel workbook of one sheet.

openpyxl makes the package and its styles. The rows are streamed here, because openpyxl's own writer rounds numbers to
16 digits, refuses control characters, loses carriage returns and stages a copy of the text in the temporary folder.
"""

import io
import math
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from xml.sax.saxutils import escape
from zipfile import ZIP_DEFLATED, ZipFile

from openpyxl import Workbook
from openpyxl.utils import get_column_letter
from openpyxl.utils.datetime import to_excel

from oneletter.tables.cells import Cell, Formatted, as_text

_SHEET = "xl/worksheets/sheet1.xml"
_OPENING = (
    '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
    '<worksheet xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"><sheetViews>'
    '<sheetView workbookViewId="0"><pane ySplit="1" topLeftCell="A2" activePane="bottomLeft" state="frozen"/>'
    '</sheetView></sheetViews><sheetFormatPr defaultColWidth="20" defaultRowHeight="15"/><sheetData>'
)
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_EXACT_DIGITS = 15  # Excel shows zeros after these


class _Styles:
    """The workbook around the sheet, which learns each number format as a cell first needs it."""

    def __init__(self, title: str | None) -> None:
        self.book = Workbook()
        self._sheet = self.book.worksheets[0]
        self._sheet.title = title or "Answers"
        self._ids: dict[str, int] = {}

    def id(self, number_format: str) -> int:
        if number_format not in self._ids:
            cell = self._sheet.cell(len(self._ids) + 1, 1)
            cell.number_format = number_format
            self._ids[number_format] = cell.style_id
        return self._ids[number_format]


def write_xlsx(path: Path, title: str | None, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    styles = _Styles(title)
    letters = [get_column_letter(position) for position in range(1, len(header) + 1)]
    with path.open("wb") as file, ZipFile(file, "w", ZIP_DEFLATED) as archive:
        with archive.open(_SHEET, "w") as sheet:
            sheet.write(_OPENING.encode())
            for number, row in enumerate(chain([header], rows), 1):
                cells = (_cell(f"{letter}{number}", cell, styles) for letter, cell in zip(letters, row, strict=True))
                sheet.write(f'<row r="{number}">{"".join(cells)}</row>'.encode(errors="backslashreplace"))
            sheet.write(b"</sheetData></worksheet>")
        styles.book.save(package := io.BytesIO())
        with ZipFile(package) as parts:
            for name in parts.namelist():
                if name != _SHEET:
                    archive.writestr(name, parts.read(name))


def _cell(place: str, cell: Cell, styles: _Styles) -> str:
    if cell is None or cell == "":
        return ""
    if isinstance(cell, bool):
        return f'<c r="{place}" t="b"><v>{int(cell)}</v></c>'
    if isinstance(cell, Formatted):
        value = cell.value if isinstance(cell.value, int | float) else to_excel(cell.value)  # type: ignore[no-untyped-call]
        return f'<c r="{place}" s="{styles.id(cell.number_format)}"><v>{value!r}</v></c>'
    if (isinstance(cell, int) and abs(cell) < 10**_EXACT_DIGITS) or (isinstance(cell, float) and math.isfinite(cell)):
        return f'<c r="{place}"><v>{cell!r}</v></c>'
    # An inline string is never a formula, and the text format keeps it so when someone edits the cell.
    text = escape(_NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", as_text(cell)), {"\r": "&#13;"})
    return f'<c r="{place}" s="{styles.id("@")}" t="inlineStr"><is><t xml:space="preserve">{text}</t></is></c>'
