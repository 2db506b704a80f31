"""The cells of an .xlsx file, streamed from its XML.

Only values and number formats are looked at, so a fault in a colour or a font costs nothing. The libraries each lack
something: calamine has no number formats, and openpyxl refuses such faults, garbles escapes and drops unsorted rows.
"""

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple
from xml.etree.ElementTree import Element
from zipfile import ZipFile

from defusedxml.ElementTree import iterparse
from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils import column_index_from_string
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel, from_ISO8601

from oneletter.tables.cells import Cell, Formatted
from oneletter.tables.table import Row

Unescape = Callable[[str, bool], str]
"""Takes a cell's text as it is stored, and whether it is a shared string."""

_ROW_NUMBER = re.compile(rb"""<(?:\w+:)?row\s(?:[^>]*?\s)?r=["'](\d+)""")


class Sheet(NamedTuple):
    name: str
    part: str
    visible: bool


@cache
def _local(tag: str) -> str:
    """Without its namespace, which differs in Excel's strict format."""
    return tag.rpartition("}")[2]


def _text(holder: Element) -> str:
    """A string, plain or in runs, without its phonetic guide."""
    runs = [holder, *(child for child in holder if _local(child.tag) == "r")]
    return "".join(child.text or "" for run in runs for child in run if _local(child.tag) == "t")


class Book:
    def __init__(self, archive: ZipFile, unescape: Unescape) -> None:
        self._archive, self._unescape = archive, unescape
        self._names = {name.lower(): name for name in archive.namelist()}
        main = next(part for kind, part in self._links("").values() if kind == "officeDocument")
        links = self._links(main)
        self._parts = dict(links.values())
        self.sheets = []
        for sheet in self._elements(main, "sheet"):
            kind, part = links.get(next((v for k, v in sheet.items() if _local(k) == "id"), ""), ("", ""))
            if kind == "worksheet":
                self.sheets.append(Sheet(sheet.attrib["name"], part, sheet.get("state", "visible") == "visible"))
        from_1904 = any(each.get("date1904") in ("1", "true") for each in self._elements(main, "workbookPr"))
        self._epoch = MAC_EPOCH if from_1904 else WINDOWS_EPOCH

    def rows(self, sheet: Sheet) -> Iterator[Row]:
        """In order, and each only as wide as its last value."""
        stored = self._stored_rows(sheet)
        if not self._in_order(sheet):
            merged: dict[int, dict[int, Cell]] = {}
            for number, cells in stored:
                merged.setdefault(number, {}).update(cells)
            stored = ((number, merged[number]) for number in sorted(merged))
        for number, cells in stored:
            yield Row(number, [cells.get(column) for column in range(1, max(cells, default=0) + 1)])

    def _elements(self, part: str, name: str) -> Iterator[Element]:
        """Each is dropped from the tree once it has been seen, so that memory stays flat."""
        with self._archive.open(self._names[part.lower()]) as file:
            above: list[Element] = []
            for event, element in iterparse(file, ("start", "end")):
                if event == "start":
                    above.append(element)
                    continue
                above.pop()
                if _local(element.tag) == name:
                    yield element
                    above[-1].remove(element)

    def _links(self, part: str) -> dict[str, tuple[str, str]]:
        """By its id, the kind and the name of each part that this one refers to."""
        folder, name = posixpath.split(part)
        links = {}
        for link in self._elements(posixpath.join(folder, "_rels", f"{name}.rels"), "Relationship"):
            target = posixpath.normpath(posixpath.join("/", folder, link.attrib["Target"])).lstrip("/")
            links[link.attrib["Id"]] = (link.attrib["Type"].rpartition("/")[2], target)
        return links

    def _optional(self, kind: str, name: str) -> Iterator[Element]:
        part = self._parts.get(kind, f"xl/{kind}.xml")
        return self._elements(part, name) if part.lower() in self._names else iter(())

    @cached_property
    def _strings(self) -> list[str]:
        return [self._unescape(_text(each), True) for each in self._optional("sharedStrings", "si")]

    @cached_property
    def _formats(self) -> dict[str, str]:
        """By a cell's style number."""
        codes = {str(number): code for number, code in BUILTIN_FORMATS.items()}
        codes |= {each.get("numFmtId", ""): each.get("formatCode", "") for each in self._optional("styles", "numFmt")}
        styles = next(self._optional("styles", "cellXfs"), ())
        return {str(at): codes.get(style.get("numFmtId", "0")) or "General" for at, style in enumerate(styles)}

    def _in_order(self, sheet: Sheet) -> bool:
        """Found from the bytes, at a small part of the cost of parsing them."""
        last, rest = 0, b""
        with self._archive.open(self._names[sheet.part.lower()]) as file:
            while chunk := file.read(1 << 20):
                whole, _, rest = (rest[-4096:] + chunk).rpartition(b">")
                for number in map(int, _ROW_NUMBER.findall(whole)):
                    if number <= last:
                        return False
                    last = number
        return True

    def _stored_rows(self, sheet: Sheet) -> Iterator[tuple[int, dict[int, Cell]]]:
        number = 0
        for row in self._elements(sheet.part, "row"):
            number = int(float(row.get("r", number + 1)))
            cells: dict[int, Cell] = {}
            column = 0
            for element in row:
                place = element.get("r")
                column = column_index_from_string(place.rstrip("0123456789")) if place else column + 1
                if len(element) and (cell := self._cell(element)) is not None:
                    cells[column] = cell
            yield number, cells

    def _cell(self, element: Element) -> Cell:
        """A formula gives its saved result, or its own text where the workbook was saved without one."""
        inner = {_local(child.tag): child for child in element}
        kind, value = element.get("t", "n"), inner["v"].text if "v" in inner else None
        if "is" in inner:
            return self._unescape(_text(inner["is"]), False)
        if not value:
            return f"={inner['f'].text}" if "f" in inner and inner["f"].text and kind != "str" else None
        if kind == "s":
            return self._strings[int(value)]
        if kind == "b":
            return value in ("1", "true")
        code = self._formats.get(element.get("s", "0"), "General")
        if kind == "d":
            return Formatted(moment, code) if (moment := from_ISO8601(value)) is not None else None
        return self._number(value, code) if kind == "n" else self._unescape(value, False)

    def _number(self, spelled: str, code: str) -> Cell:
        number = int(spelled) if spelled.lstrip("-").isdigit() else float(spelled)
        if code == "General" and abs(number) < 1e15:
            return number  # a longer number keeps its format, or it would be written back as a long id is: as text
        if _is_date(code):
            with suppress(OverflowError, ValueError):
                return Formatted(from_excel(number, self._epoch, is_timedelta_format(code)), code)
            code = "General"
        return Formatted(number, code)


_is_date = cache(is_date_format)
