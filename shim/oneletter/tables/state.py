"""From a row to the state that the model reads."""

import json
import unicodedata
from collections.abc import Iterable, Sequence

from oneletter.errors import UsageError
from oneletter.tables.cells import Cell, as_text, fold, is_empty, unguard
from oneletter.tables.review import is_review, review_columns
from oneletter.tables.table import Row, Table
from oneletter.wire.request import Text


class States:
    """One column gives its text. Several give an object, and so does none: the whole row, less its labels."""

    def __init__(self, table: Table, columns: Sequence[str] = (), *, questions: Iterable[str] = ()) -> None:
        review = is_review(table)
        self._typed = table.kind == "jsonl"
        self._guarded = review and table.kind in ("csv", "tsv")
        self._single = table.index(columns[0]) if len(columns) == 1 else None
        if columns:
            self._fields = {name.strip(): table.index(name) for name in columns}
        else:
            self._fields = _whole_row(table, review_columns(table, questions) if review else set(map(fold, questions)))
        self._named = {key for key, index in self._fields.items() if table.columns[index].strip()}

    def of(self, row: Row) -> Text:
        if self._single is not None:
            cell = row.cells[self._single]
            return cell if isinstance(cell, dict | list) else self._text(cell)
        cells = ((key, row.cells[index]) for key, index in self._fields.items())
        if self._typed:  # only the keys that this line has, so that a state never depends on the other lines
            present = json.loads(row.source or "{}")
            kept = ((key, cell) for key, cell in cells if cell is not None or key in present)
            return {key: self._text(cell) if isinstance(cell, str) else cell for key, cell in kept}
        return {key: self._text(cell) for key, cell in cells if key in self._named or not is_empty(cell)}

    def _text(self, cell: Cell) -> str:
        """Without the differences that nobody can see in a spreadsheet, and that would still change the tokens."""
        text = unguard(as_text(cell)) if self._guarded else as_text(cell)
        return unicodedata.normalize("NFC", text.strip().replace("\r\n", "\n").replace("\r", "\n"))


def is_blank(state: Text) -> bool:
    return all(
        map(is_empty, state.values() if isinstance(state, dict) else state if isinstance(state, list) else [state])
    )


def _whole_row(table: Table, left_out: set[str]) -> dict[str, int]:
    """A header's case and spacing must not change an answer, so its names are folded. JSON keys stay as they are."""
    fields: dict[str, int] = {}
    for index, column in enumerate(table.columns):
        if fold(column) not in left_out:
            key = column if table.kind == "jsonl" else fold(column) or f"column {index + 1}"
            while key in fields:
                key = f"{key} (column {index + 1})"
            fields[key] = index
    if not fields:
        raise UsageError(f"{table.path} has only labels", "add a column with the text to decide on")
    return fields
