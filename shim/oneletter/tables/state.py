"""From a row to the state that the model reads: its columns, or fields nested in them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oneletter.documents import normalize
from oneletter.errors import Message, UsageError
from oneletter.schemas.request import Question, Text
from oneletter.schemas.tags import by_column
from oneletter.tables.cells import Cell, ErrorValue, Formatted, as_text, fold, is_empty, unguard
from oneletter.tables.jsonl import parse_nested
from oneletter.tables.layouts import is_review, is_sample, review_columns, sample_columns
from oneletter.tables.table import Row, Table, listed

_JSON_KINDS = ("jsonl", "json")
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")  # the name outlives the metadata, as in a CSV file


class States:
    """Builds each row's state from the columns that the user named.

    One column gives its text, and several give an object. With none, the object is the whole row but for its labels.
    """

    def __init__(
        self,
        table: Table,
        columns: Sequence[str] = (),
        *,
        questions: Mapping[str, Question] | None = None,
        is_part: bool = False,
    ) -> None:
        labels = by_column(questions or {})
        self.columns = columns
        self._is_json = table.kind in _JSON_KINDS
        self._formats_shown = table.formats_shown
        is_ours = is_review(table) or is_sample(table)
        self._is_guarded = is_ours and table.kind in ("csv", "tsv")
        if columns:
            self._fields = {name.strip(): fields(table, name, is_part=is_part) for name in columns}
        elif is_review(table):
            self._fields = _whole_row_fields(table, left_out=review_columns(table, labels))
        else:
            self._fields = _whole_row_fields(table, left_out={*sample_columns(table), *map(fold, labels)})
        self._has_header = {key for key, found in self._fields.items() if table.columns[found[0].index].strip()}

    def of(self, row: Row) -> Text:
        cells = {key: _gather(row, found) for key, found in self._fields.items()}
        if len(self.columns) == 1:
            (cell,) = cells.values()
            if isinstance(cell, dict | list):
                return cell
            return self._value(cell)
        if self._is_json:
            return self._json_state(row, cells)
        return {key: self._value(cell) for key, cell in cells.items() if key in self._has_header or not is_empty(cell)}

    def _json_state(self, row: Row, cells: Mapping[str, Cell | tuple[Cell, ...]]) -> dict[str, Any]:
        """Has only the keys of this row, so that a state never depends on the other rows. Values keep their types."""
        present = set(json.loads(row.source or "{}"))
        present.update(key for key, found in self._fields.items() if found[0].path and found[0].matches(row))
        state: dict[str, Any] = {}
        for key, cell in cells.items():
            if isinstance(cell, str | tuple):
                state[key] = self._value(cell)
            elif cell is not None or key in present:
                state[key] = cell
        return state

    def _value(self, cell: Cell | tuple[Cell, ...]) -> str | list[str]:
        if isinstance(cell, tuple):
            return [self._text(repeat) for repeat in cell]
        return self._text(cell)

    def _text(self, cell: Cell) -> str:
        """Without the differences that nobody can see in a spreadsheet, and that would still change the tokens."""
        if self._formats_shown and isinstance(cell, Formatted):
            return cell.shown()
        text = as_text(cell)
        if self._is_guarded:
            text = unguard(text)
        return normalize("NFC", text.strip().replace("\r\n", "\n").replace("\r", "\n"))


def is_blank(state: Text) -> bool:
    """Whether a state has nothing to decide on."""
    if isinstance(state, dict):
        return all(map(is_empty, state.values()))
    if isinstance(state, list):
        return all(map(is_empty, state))
    return is_empty(state)


@dataclass(frozen=True)
class Field:
    """A column, or a value that is nested in a column's cells."""

    index: int
    """The column's index."""
    path: str = ""
    """Keys and list positions inside the cell, with dots between them. Without any, the field is the whole cell."""

    def of(self, row: Row) -> Cell:
        """The field's value in this row. A workbook's error, such as #N/A, is empty. So is a missing field."""
        if self.path:
            return next(iter(self.matches(row)), None)
        cell = row.cells[self.index]
        if isinstance(cell, ErrorValue):
            return None
        return cell

    def matches(self, row: Row) -> list[Cell]:
        """The field's value in a list, or an empty list where the row lacks the field."""
        return _look_up(_contents(row.cells[self.index]), self.path)

    def contains(self, other: "Field") -> bool:
        """Whether `other` is this field, or is nested in it."""
        if self.index != other.index:
            return False
        return not self.path or f"{other.path}.".startswith(f"{self.path}.")


def find_fields(table: Table, name: str) -> list[Field]:
    """The columns of that name; failing that, the nested field that it names, if any row has one."""
    columns = table.find_all(name)
    if columns:
        return [Field(index) for index in columns]
    for candidate in _nested_candidates(table, name):
        if any(candidate.matches(row) for row in table.rows()):
            return [candidate]
    return []


def fields(table: Table, name: str, *, is_part: bool = False) -> list[Field]:
    """As `find_fields`, but a name that points to nothing is an error.

    If the table is a part of a larger one, a nested field that none of its rows has may be in the other parts.
    """
    found = find_fields(table, name)
    if found:
        return found
    candidates = _nested_candidates(table, name)
    if candidates and is_part:
        return candidates[:1]
    for candidate in candidates:
        keys = _keys(_contents(row.cells[candidate.index]) for row in table.rows())
        if keys:
            column = table.columns[candidate.index]
            raise UsageError(f"no row of {table.path} has the field {name!r}; {column!r} has {listed(keys)}")
    return [Field(index) for index in table.indexes(name)]


def _nested_candidates(table: Table, name: str) -> list[Field]:
    """A column's own name may have dots in it, so each dot is tried, from the last to the first."""
    name = name.strip()
    dots = [position for position, sign in enumerate(name[:-1]) if sign == "."]
    return [Field(index, name[dot + 1 :]) for dot in reversed(dots) for index in table.find_all(name[:dot])]


def _contents(cell: Cell) -> Cell:
    """In CSV or a workbook, such as a review file, a nested cell is JSON text."""
    if isinstance(cell, str):
        return parse_nested(cell)
    return cell


def _look_up(value: Cell, path: str) -> list[Cell]:
    """The value at that path, in a list that is empty if there is none. A key may have dots in it."""
    if isinstance(value, list):
        value = {str(position): item for position, item in enumerate(value)}
    if not isinstance(value, dict):
        return []
    if path in value:
        return [value[path]]
    for key, inner in value.items():
        if path.startswith(f"{key}."):
            found = _look_up(inner, path.removeprefix(f"{key}."))
            if found:
                return found
    return []


def _keys(values: Iterable[Cell]) -> list[str]:
    """The keys, or list positions, of the first value that has any."""
    for value in values:
        if isinstance(value, dict) and value:
            return list(value)
        if isinstance(value, list) and value:
            return [str(position) for position in range(len(value))]
    return []


def _gather(row: Row, found: Sequence[Field]) -> Cell | tuple[Cell, ...]:
    """A column that is repeated, as a tracker does for each comment, gives those of its cells that are filled."""
    if len(found) == 1:
        return found[0].of(row)
    cells = (field.of(row) for field in found)
    return tuple(cell for cell in cells if not is_empty(cell)) or None


def _whole_row_fields(table: Table, left_out: set[str]) -> dict[str, list[Field]]:
    """A header's case and spacing must not change an answer, so its names are folded. JSON keys stay as they are."""
    found: dict[str, list[Field]] = {}
    visible = [(index, column) for index, column in enumerate(table.columns) if index not in table.hidden]
    for number, (index, column) in enumerate(visible, 1):
        if fold(column) in left_out or _PANDAS_INDEX.fullmatch(column):
            continue
        key = column
        if table.kind not in _JSON_KINDS:
            key = fold(column) or f"column {number}"
        while key in found:
            key = f"{key} (column {number})"
        found[key] = [Field(index)]
    if not found and table.hidden:
        fix = Message("name the text's column with {column}")
        raise UsageError(f"{table.path} has only labels and hidden columns", fix)
    if not found:
        raise UsageError(f"{table.path} has only labels", "add a column with the text to decide on")
    return found
