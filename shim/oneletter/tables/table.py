"""A table, whatever kind of file holds it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from oneletter.errors import UsageError
from oneletter.tables.cells import Cell, as_text, fold

Kind = Literal["csv", "tsv", "xlsx", "jsonl"]
KINDS: dict[str, Kind] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".xlsx": "xlsx",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}


@dataclass(frozen=True)
class Hints:
    """What the user has said about a file. Whatever is left out is worked out from the file."""

    encoding: str | None = None
    delimiter: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    no_quotes: bool = False


@dataclass(frozen=True, slots=True)
class Row:
    number: int
    """The line on which the row starts, or its row in a workbook."""
    cells: Sequence[Cell]
    source: str | None = None
    """In JSON Lines, the object as it was written."""

    def text(self, index: int) -> str:
        return as_text(self.cells[index])


@dataclass(frozen=True)
class Table:
    path: Path
    kind: Kind
    columns: tuple[str, ...]
    rows: Callable[[], Iterator[Row]]
    """Starts a pass over the rows that are not empty. Each has one cell for each column."""
    header_row: int | None = None
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    def find(self, name: str) -> int | None:
        """The column of that name; failing that, the one that differs only in case or spacing."""
        found = [index for index, column in enumerate(self.columns) if column == name]
        found = found or [index for index, column in enumerate(self.columns) if fold(column) == fold(name)]
        if len(found) > 1:
            raise UsageError(
                f"{self.path}: columns {found[0] + 1} and {found[1] + 1} are both named {name!r}", "rename one"
            )
        return found[0] if found else None

    def index(self, name: str) -> int:
        found = self.find(name)
        if found is None:
            advice = "; if that is not its header, give --header-row or --delimiter" if self.header_row else ""
            raise UsageError(f"{self.path} has no column {name!r}; it has {listed(self.columns)}{advice}")
        return found

    def where(self, row: Row) -> str:
        return f"{self.path}:{row.number}"


def listed(names: Sequence[str], most: int = 12) -> str:
    """Names from a user's file, short and safe enough for a one-line message."""
    shown = ", ".join(repr(name if len(name) <= 40 else f"{name[:40]}...") for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
