"""The order in which a table's rows are shown, and what each is for. Hashes decide both, so no label or model can."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from oneletter.batch.asker import unaskable
from oneletter.calibrate.likeness import incidental_fields, likeness
from oneletter.files import digest
from oneletter.tables.sample import Purpose
from oneletter.tables.state import States
from oneletter.tables.table import Row, Table
from oneletter.wire.request import Text

MOST_ROWS = 12_800
"""Of one draw. They are held in memory, and a later run draws as many again."""
_ROWS_SURVEYED = 2000


@dataclass(frozen=True)
class Drawn:
    row: Row
    state: Text
    purpose: Purpose
    last: bool = False


class Population:
    """A table's distinct texts."""

    def __init__(self, table: Table, states: States) -> None:
        self.table = table
        self._states = states
        first = [states.of(row) for row in islice(table.rows(), _ROWS_SURVEYED)]
        self._ignored = incidental_fields(first, chosen=bool(states.columns))

    def text_of(self, state: Text) -> str:
        return likeness(state, self._ignored)

    def purpose_of(self, state: Text) -> Purpose:
        """It follows from the text alone, so that a row which was picked to learn from is never missed by a test."""
        return _purpose(self.text_of(state))

    def draw(self, seed: int, taken: Iterable[Text], first: Purpose = "fit") -> list[Drawn]:
        """Rows to learn from and rows to certify on, in turn, without the texts that are `taken`."""
        piles: dict[Purpose, dict[str, tuple[Row, Text]]] = {"fit": {}, "certify": {}}
        whole = True
        for row, state, text in self._rows(set(map(self.text_of, taken))):
            pile = piles[_purpose(text)]
            pile.setdefault(digest([seed, text]), (row, state))
            if len(pile) > MOST_ROWS:
                whole = False
                for lot in sorted(pile)[MOST_ROWS // 2 :]:
                    del pile[lot]
        whole = whole and all(len(pile) <= MOST_ROWS // 2 for pile in piles.values())
        lines = {
            purpose: [Drawn(*pile[lot], purpose) for lot in sorted(pile)[: MOST_ROWS // 2]]
            for purpose, pile in piles.items()
        }
        end = lines["certify"].pop() if whole and lines["certify"] else None
        turns = zip_longest(lines.pop(first), *lines.values())
        drawn = [each for each in chain.from_iterable(turns) if each]
        return [*drawn, Drawn(end.row, end.state, "certify", last=True)] if end else drawn

    def _rows(self, taken: Collection[str]) -> Iterator[tuple[Row, Text, str]]:
        for row in self.table.rows():
            state = self._states.of(row)
            if not unaskable(state) and (text := self.text_of(state)) not in taken:
                yield row, state, text


def _purpose(text: str) -> Purpose:
    return "certify" if int(text, 16) % 2 else "fit"
