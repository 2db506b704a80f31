"""Reading one sheet of an Excel workbook."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import openpyxl

from oneletter.errors import UsageError
from oneletter.tables.cells import Cell, Formatted, as_text, fold
from oneletter.tables.header import SAMPLE_ROWS, below_header, extent, find_header, matches, not_empty
from oneletter.tables.table import Hints, Row, Table, listed

_MAX_UNPACKED_BYTES = 2 << 30
# How Excel spells the characters that XML cannot carry, and the underscore. openpyxl leaves them as they are.
_ESCAPED = re.compile(r"_x(00[01][0-9A-F]|005F|FFF[EF])_")


def open_xlsx(path: Path, hints: Hints, expect: Sequence[str]) -> Table:
    with _workbook(path, formulas=True) as book:
        sheets = [sheet for sheet in book.worksheets if hints.sheet or sheet.sheet_state == "visible"]
        samples = {sheet.title: _sample(sheet, hints.header_row or 1) for sheet in sheets}
    name = _choose_sheet(path, samples, hints.sheet, expect)
    header = find_header(path, samples[name], expect, hints.header_row)
    width = max(extent(row) for row in samples[name] if row.number >= header.number)
    return Table(
        path,
        "xlsx",
        tuple(as_text(cell) for cell in [*header.cells, *[None] * width][:width]),
        lambda: below_header(path, _rows(path, name), header.number, width, "name that column, or give --header-row"),
        header_row=header.number,
        sheet=name,
    )


def _choose_sheet(path: Path, samples: dict[str, list[Row]], given: str | None, expect: Sequence[str]) -> str:
    if given is not None:
        for name in samples:
            if fold(name) == fold(given):
                return name
        raise UsageError(f"{path} has no sheet {given!r}", f"give --sheet one of {listed(list(samples))}")
    named = {name: max(matches(row, expect) for row in sample) for name, sample in samples.items() if sample}
    if not named:
        raise UsageError(f"{path} is empty")
    likeliest = [name for name in named if named[name] == max(named.values())]
    if len(likeliest) > 1:
        raise UsageError(f"{path} has a table on several sheets", f"give --sheet one of {listed(likeliest)}")
    return likeliest[0]


@contextmanager
def _workbook(path: Path, *, formulas: bool) -> Iterator[Any]:
    # openpyxl warns about parts that it would drop on saving, which we never do.
    warnings.filterwarnings("ignore", module=r"openpyxl\.")
    with path.open("rb") as file:
        try:
            if sum(part.file_size for part in ZipFile(file).infolist()) > _MAX_UNPACKED_BYTES:
                raise UsageError(f"{path} unpacks to over {_MAX_UNPACKED_BYTES >> 30} GiB", "save it as CSV")
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=not formulas)) as book:
                yield book
        except UsageError:
            raise
        except Exception as error:  # damage surfaces as whatever the zip or XML parser happens to raise
            raise UsageError(
                f"{path} is damaged or not an Excel workbook ({type(error).__name__})", "save it again as .xlsx or CSV"
            ) from None


def _grid(sheet: Any) -> Iterator[tuple[int, Sequence[Any]]]:
    sheet.reset_dimensions()  # some programs state too small a size, and rows beyond it would be dropped
    return enumerate(sheet.iter_rows(), 1)


def _sample(sheet: Any, first_row: int) -> list[Row]:
    rows = (Row(number, [_cell(cell) for cell in cells]) for number, cells in _grid(sheet) if number >= first_row)
    return list(islice(not_empty(rows), SAMPLE_ROWS))


def _results(path: Path, name: str) -> Iterator[tuple[int, Sequence[Any]]]:
    with _workbook(path, formulas=False) as book:
        yield from _grid(book[name])


def _rows(path: Path, name: str) -> Iterator[Row]:
    """A formula gives its saved result, or its own text where the workbook was saved without one."""
    results = _results(path, name)  # a second pass, which starts only if there is a formula
    with _workbook(path, formulas=True) as book:
        for number, cells in _grid(book[name]):
            if any(cell.data_type == "f" for cell in cells):
                saved = next(found for at, found in results if at == number)
                cells = [
                    b if b.value is not None or b.data_type == "str" else a for a, b in zip(cells, saved, strict=True)
                ]
            yield Row(number, [_cell(cell) for cell in cells])


def _cell(cell: Any) -> Cell:
    value = cell.value
    if cell.data_type == "f" and not isinstance(value, str):
        return getattr(value, "text", None)
    if isinstance(value, str):
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float) and cell.number_format == "General" and abs(value) < 1e15:
        return value  # a longer number keeps its format, or it would be written back as a long id is: as text
    return Formatted(value, cell.number_format)
