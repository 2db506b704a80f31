"""When a sample that is still growing may be tested.

Only at sizes that are fixed here, each with its own part of the 5% chance of a false certificate. A test uses nothing
that was labelled after its last certifying row, so between two sizes every calibration is the same one, and however
often a user calibrates, the chance that any of the certificates is false stays within the sum of the parts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from oneletter.calibrate.certificate import RISK
from oneletter.tables.sample import Mark

_FIRST_ROWS = 100
_FIRST_PARTS = (0.2, 0.25, 0.25)  # each later test gets half of what is left


@dataclass(frozen=True)
class Round:
    rows: int
    """How many certifying rows it tests on."""
    risk: float


def rounds(most: int | None = None) -> Iterator[Round]:
    """Where the table ends after `most` certifying rows, the last test is on those, and takes all that is left."""
    left = RISK
    for number in count():
        rows = _FIRST_ROWS << number
        if most is not None and rows >= most:
            yield Round(most, left)
            return
        risk = RISK * _FIRST_PARTS[number] if number < len(_FIRST_PARTS) else left / 2
        left -= risk
        yield Round(rows, risk)


@dataclass(frozen=True)
class Headway:
    """How far the labelling of one question has come."""

    certifying: int
    filled: Round | None
    """The largest test that has all its rows."""
    until: int | None
    """The place of that test's last row."""
    ahead: Round | None

    @classmethod
    def of(cls, reached: Sequence[Mark]) -> "Headway":
        places = sorted(mark.place for mark in reached if mark.purpose == "certify")
        filled = ahead = None
        for each in rounds(len(places) if any(mark.last for mark in reached) else None):
            if each.rows > len(places):
                ahead = each
                break
            filled = each
        return cls(len(places), filled, places[filled.rows - 1] if filled and filled.rows else None, ahead)

    def labels_to(self, test: Round) -> int:
        """Every other row that is drawn is a certifying one."""
        return 2 * (test.rows - self.certifying)

    def uses(self, mark: Mark) -> bool:
        """Before the first test no certifying row is looked at."""
        return mark.place <= self.until if self.until else mark.purpose != "certify"
