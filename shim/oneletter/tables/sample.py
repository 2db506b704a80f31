"""The layout of a sample that `label` drew: each row's place in the draw, and what it is for."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, cast

from oneletter.errors import UsageError
from oneletter.files import check_version
from oneletter.tables.cells import fold
from oneletter.tables.table import Row, Table, listed

VERSION = 1
DRAWN = f"oneletter_sample_v{VERSION}"
_ANY_VERSION = re.compile(r"oneletter[ _]sample[ _]v(\d{1,9})")
_NAME = r'"(?:[^"\\]|\\.)*"'
_MARK = re.compile(rf"(\d{{1,9}}) (fit|certify|picked)( last)?(?: skipped (\[{_NAME}(?:, {_NAME})*\]))?")
_PUT_BACK = "put it back from an earlier copy, with its labels empty if need be"

Purpose = Literal["fit", "certify", "picked"]
"""A row is drawn at random to learn from or to test on, or else it was picked for being hard."""


@dataclass(frozen=True)
class Mark:
    place: int
    purpose: Purpose
    last: bool = False
    """The table had no more rows to draw."""
    skipped: tuple[str, ...] = ()

    def __str__(self) -> str:
        skipped = f" skipped {json.dumps(self.skipped, ensure_ascii=False)}" if self.skipped else ""
        return f"{self.place} {self.purpose}{' last' if self.last else ''}{skipped}"


def is_sample(table: Table) -> bool:
    versions = [int(found[1]) for column in table.columns if (found := _ANY_VERSION.fullmatch(fold(column)))]
    check_version(table.path, max(versions, default=0), VERSION)
    return bool(versions)


def marks_of(table: Table, rows: Iterable[Row]) -> list[Mark]:
    """One for each row. The rows may have been sorted, but to drop the hard ones would flatter a certificate."""
    index = next(place for place, column in enumerate(table.columns) if _ANY_VERSION.fullmatch(fold(column)))
    marks = [_parsed(row.text(index), table.where(row)) for row in rows]
    _check_places([mark.place for mark in marks], table)
    return marks


def _parsed(text: str, where: str) -> Mark:
    found = _MARK.fullmatch(text.strip())
    try:
        skipped = json.loads(found[4] or "[]") if found else None
    except ValueError:
        skipped = None
    if not found or skipped is None:
        cause = f"{where}: {listed([text])} under {DRAWN} is not what `oneletter label` wrote"
        raise UsageError(cause, "put that cell back, or remove a row that was not drawn")
    return Mark(int(found[1]), cast(Purpose, found[2]), bool(found[3]), tuple(skipped))


def _check_places(places: Sequence[int], table: Table) -> None:
    for expected, place in enumerate(sorted(places), 1):
        if place < expected:
            raise UsageError(f"{table.path} has row {place} of the sample twice", "keep one, and do not join samples")
        if place > expected:
            raise UsageError(f"{table.path} has lost row {expected} of the sample", _PUT_BACK)
