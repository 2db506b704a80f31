"""The layouts of what `batch` writes: an answered table, and a review file of rows that it picked for a person."""

import re
from collections.abc import Iterable, Mapping, Sequence

from oneletter.files import check_version, digest
from oneletter.tables.cells import Cell, as_text, fold, unguard
from oneletter.tables.table import Row, Table

VERSION = 1
MARKER = f"oneletter_review_v{VERSION}"
SUGGESTED, PROBABILITY, GATE, ORIGINAL = "_suggested", "_probability", "_gate", "_original"
RUNNER_UP, BY = "_runner_up", "_by"
_ANY_MARKER = re.compile(r"oneletter[ _]review[ _]v(\d{1,9})")  # some tools turn a header into words
_SEALS = re.compile(r"\[([0-9a-f]{4}(?: [0-9a-f]{4})*)\]\s*$")


def is_review(table: Table) -> bool:
    """Whether the rows were picked for being unsure. They are no fair sample, so they must never feed a certificate."""
    versions = [int(found[1]) for column in table.columns if (found := _ANY_MARKER.fullmatch(fold(column)))]
    check_version(table.path, max(versions, default=0), VERSION)
    return bool(versions)


def review_columns(table: Table, ids: Iterable[str]) -> set[str]:
    """The folded names of the columns that `batch` added to a review file, whichever questions it was asked."""
    suffixes = ("", SUGGESTED, PROBABILITY, GATE, ORIGINAL)
    return {MARKER} | {name + suffix for name in _suggesting(table) | set(map(fold, ids)) for suffix in suffixes}


def _suggesting(table: Table) -> set[str]:
    names = {fold(column) for column in table.columns}
    return {name.removesuffix(SUGGESTED) for name in names if name.endswith(SUGGESTED)} & names


def is_answered(table: Table, name: str) -> bool:
    """Whether the column of that name holds a model's answers, as `batch` wrote them."""
    names = {fold(column.replace("_", " ")) for column in table.columns}
    scored, suggested = (fold((name + suffix).replace("_", " ")) in names for suffix in (PROBABILITY, SUGGESTED))
    return scored and not suggested


def answer_columns(table: Table, ids: Iterable[str]) -> set[str]:
    """The folded names of the columns that hold anyone's answers to these questions, under any prefix."""
    names, asked = {fold(column) for column in table.columns}, tuple(map(fold, ids))
    stems = {*asked, *(name for name in names if name.endswith(asked) and name + PROBABILITY in names)}
    return {stem + suffix for stem in stems for suffix in ("", PROBABILITY, GATE, RUNNER_UP, BY)}


def sealed(note: str, suggestions: Mapping[str, Cell]) -> str:
    """A marker's text. It ends in a short hash of each suggestion, by which one that was typed over is known."""
    return f"{note} [{' '.join(_seal(name, as_text(cell)) for name, cell in suggestions.items())}]"


def _seal(name: str, text: str) -> str:
    return digest([fold(name), fold(unguard(text))])[:4]


class Suggestions:
    """People type over the suggestion as often as they fill in the empty column beside it."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._marker = table.find_all(MARKER)[:1]
        names = _suggesting(table) if self._marker else ()
        self._columns = {name: (table.find_all(name)[0], table.find_all(name + SUGGESTED)[0]) for name in names}

    def typed_over(self, row: Row, name: str) -> str | None:
        """What a person put in place of the suggestion."""
        if fold(name) not in self._columns or not (seals := self._seals(row)):
            return None
        text = row.text(self._columns[fold(name)][1])
        return text if text.strip() and _seal(name, text) not in seals else None

    def remarks(self, name: str, rows: Sequence[Row]) -> list[str]:
        if fold(name) not in self._columns:
            return []
        path, column = self._table.path, repr(name + SUGGESTED)
        empty = [row for row in rows if not row.text(self._columns[fold(name)][0]).strip()]
        typed = sum(self.typed_over(row, name) is not None for row in empty)
        unsealed = sum(not self._seals(row) for row in empty)
        notes = {
            f"Rows of {path} where {column} was typed over, which is taken as the label: {typed}.": typed,
            f"Rows of {path} with nothing under {name!r}: {unsealed}. This file cannot show whether {column} was "
            f"typed over, so move any such label to {name!r}.": unsealed,
            f"{path} has no label under {name!r}; a suggestion that is left as it is counts for nothing.": (
                len(empty) == len(rows) and not typed and not unsealed
            ),
        }
        return [note for note, applies in notes.items() if applies]

    def _seals(self, row: Row) -> list[str]:
        found = _SEALS.search(row.text(self._marker[0])[-6000:])
        return found[1].split() if found else []
