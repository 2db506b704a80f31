"""Writing an Excel workbook of one sheet."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from xlsxwriter import Workbook
from xlsxwriter.exceptions import FileCreateError

from oneletter.tables.cells import Cell, Formatted, as_text


def write_xlsx(path: Path, title: str | None, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    # The rows are staged on disk: beside the output, so that users' text goes nowhere else.
    with TemporaryDirectory(prefix=".", dir=path.parent) as staging:
        book = Workbook(path, {"constant_memory": True, "tmpdir": staging, "use_zip64": True})
        style = cache(lambda number_format: book.add_format({"num_format": number_format}))
        sheet = book.add_worksheet((title or "")[:31].strip("'") or "Answers")
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(header) - 1, 20)
        for number, row in enumerate(chain([header], rows)):
            for column, cell in enumerate(row):
                if isinstance(cell, Formatted):
                    sheet.write(number, column, cell.value, style(cell.number_format))
                elif isinstance(cell, int | float) and abs(cell) < (1e15 if isinstance(cell, int) else 1e308):
                    sheet.write(number, column, cell)  # Excel would end a longer whole number in zeros
                elif text := as_text(cell).encode(errors="backslashreplace").decode():
                    sheet.write_string(number, column, text, style("@"))  # it stays text when someone edits it
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None
