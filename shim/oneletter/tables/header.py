"""Finding the header of a grid of cells, which may have a title and empty rows above it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from oneletter.tables.cells import as_text, fold, is_empty
from oneletter.tables.table import Row
from oneletter.wire.errors import UsageError

SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 30


def filled(row: Row) -> int:
    return sum(not is_empty(cell) for cell in row.cells)


def extent(row: Row) -> int:
    """How far the row reaches, not counting empty cells at its end."""
    return next((index for index in range(len(row.cells), 0, -1) if not is_empty(row.cells[index - 1])), 0)


def matches(row: Row, expect: Sequence[str]) -> int:
    return len({fold(as_text(cell)) for cell in row.cells} & set(map(fold, expect)))


def not_empty(rows: Iterable[Row]) -> Iterator[Row]:
    return (row for row in rows if not all(map(is_empty, row.cells)))


def find_header(path: Path, sample: Sequence[Row], expect: Sequence[str], given: int | None) -> Row:
    """The header among the first rows that are not empty: by its number, by the names in it, or by its shape."""
    if not sample:
        raise UsageError(f"{path} is empty" if given is None else f"{path} has no row {given}; check --header-row")
    if given is not None:
        if sample[0].number != given:
            raise UsageError(f"{path}:{given}: that row is empty; check --header-row")
        return sample[0]
    named = max(sample[:_MAX_TITLE_ROWS], key=lambda row: matches(row, expect))
    if matches(named, expect) and named is sample[0] and filled(named) > 1:
        return named
    try:
        shaped = _by_shape(path, sample)
    except UsageError:
        if matches(named, expect):
            return named
        raise
    return named if matches(named, expect) > matches(shaped, expect) else shaped


def _by_shape(path: Path, sample: Sequence[Row]) -> Row:
    usual = Counter(extent(row) for row in reversed(sample)).most_common(1)[0][0]
    for row, below in pairwise(sample[:_MAX_TITLE_ROWS]):
        set_apart = below.number > row.number + 1
        if usual == 1 and filled(row) == 1:
            if set_apart or extent(below) > 1:
                raise _unclear(path, row, below)
            return row
        if extent(row) >= usual and (filled(row) > 1 or usual == 2):  # pandas leaves its index column unnamed
            return row
        if filled(row) > 1 and not set_apart and extent(below) >= usual:
            raise _unclear(path, row, below)
    return max(sample[:_MAX_TITLE_ROWS], key=filled)


def _unclear(path: Path, row: Row, below: Row) -> UsageError:
    return UsageError(
        f"{path}: row {row.number} could be the header or a title above it; "
        f"give --header-row {row.number} or --header-row {below.number}"
    )


def below_header(path: Path, rows: Iterable[Row], header_row: int, width: int, advice: str) -> Iterator[Row]:
    """The rows of data, each made as wide as the header. A cell with no column would be lost, so it is refused."""
    for row in not_empty(rows):
        if row.number <= header_row:
            continue
        if len(row.cells) == width:
            yield row
        elif extent(row) > width:
            raise UsageError(f"{path}:{row.number}: {extent(row)} cells under a header of {width}; {advice}")
        else:
            yield Row(row.number, [*row.cells[:width], *[None] * (width - len(row.cells))])
