"""Rows under the header that are still header, as survey tools export them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from oneletter.errors import UsageError
from oneletter.progress import Progress
from oneletter.tables.cells import is_empty
from oneletter.tables.header import is_value
from oneletter.tables.table import Row, Table

_IMPORT_ID = re.compile(r"""\s*\{\s*["']ImportId["']\s*:""")  # in each cell of Qualtrics' last header row
_MOST_ROWS = 3
_ROWS_COMPARED = 30


def from_first_data(table: Table, given: int | None, progress: Progress) -> Table:
    """The table from its first row of data: the one given, or the one after rows that are plainly header."""
    if table.header_row is None:
        return table
    if given is not None:
        if given <= table.header_row:
            raise UsageError(f"--data-row {given} is not below the header of {table.path}, row {table.header_row}")
        return _from_row(table, given)
    top = list(islice(table.rows(), _ROWS_COMPARED))
    for row in top[:_MOST_ROWS]:
        if all(_IMPORT_ID.match(row.text(index)) for index, cell in enumerate(row.cells) if not is_empty(cell)):
            fix = f"To decide them too: --data-row {top[0].number}"
            progress.say(f"{table.path}: taking the rows down to {row.number} as a survey's header. {fix}")
            return replace(_from_row(table, row.number + 1), as_before=table.as_before or (lambda: table))
    for count in range(1, _MOST_ROWS + 1):
        if len(top) >= count + 2 and _unlike(top[:count], top[count:]):
            fix = f"If the data starts at row {top[count].number}, give --data-row {top[count].number}"
            progress.say(f"{table.path}: row {top[0].number} looks like more header, and is taken as data. {fix}")
            break
    return table


def _from_row(table: Table, number: int) -> Table:
    before = table.as_before
    return replace(
        table,
        rows=lambda: (row for row in table.rows() if row.number >= number),
        as_before=(lambda: _from_row(before(), number)) if before else None,
    )


def _unlike(first: Sequence[Row], later: Sequence[Row]) -> bool:
    """Whether the first rows have words or gaps wherever all the later ones have numbers or dates."""
    columns = [index for index in range(len(later[0].cells)) if all(is_value(row.cells[index]) for row in later)]
    if not columns or any(is_value(cell) for row in first for cell in row.cells):
        return False
    return len(columns) > 1 or not is_empty(first[0].cells[columns[0]])
