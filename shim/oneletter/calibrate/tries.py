"""Counting how often a table has been tested, so that trying again and again cannot pass by luck.

A try is a test of the same question, on rows that include an earlier try's certifying rows. All the tries together
take the certificate's risk. They are recorded in a file of their own, because one that certifies nothing counts too,
and it may leave no profile.

A sample from `oneletter label` is tested in rounds, which have their own parts of the risk. So the first test of each
round is try 1, and only a round that is tested again, on other labels or settings, is a later try.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveInt

from oneletter.calibrate.risk_control import RISK, Round
from oneletter.jsonl import append_line, read_lines
from oneletter.policy.row_hashes import RowHashes

FILE_NAME = ".oneletter-tries.jsonl"

_FIRST_SHARE = 0.8
_LEAST_OVERLAP = 0.25  # fresh rows share a few common texts with earlier ones


class Try(BaseModel, frozen=True):
    """One line of the file."""

    format: Literal["oneletter-try"] = "oneletter-try"
    version: Literal[1] = 1
    question: str
    """Its digest."""
    inputs: str
    """A hash of all that decides the result. A rerun with the same one is the same try."""
    number: PositiveInt
    certifying: RowHashes
    round_rows: PositiveInt | None = None
    """The size of a sample's round. None for a test that leaves no risk for larger rounds."""


def risk_of_try(number: int) -> float:
    """4% for the first, and then 0.5%, 0.17%, 0.08% and so on, which add up to the other 1%."""
    if number == 1:
        return _FIRST_SHARE * RISK
    return (1 - _FIRST_SHARE) * RISK / (number * (number - 1))


def round_rows(test: Round | None) -> int | None:
    """What a `Try` records of a sample's round. A plain table has none."""
    if test is None or test.is_last:
        return None
    return test.rows


@dataclass(frozen=True)
class TryLog:
    """The tries of every profile in one folder."""

    folder: Path

    def number_of(self, question: str, inputs: str, row_keys: Collection[str], test: Round | None = None) -> int:
        """Which try a test on these rows would be, from 1. Each row is given by its `duplicate_key`.

        `test` is the round, if the rows are a sample's.
        """
        earlier = [recorded for recorded in self._read() if recorded.question == question]
        for recorded in earlier:
            if recorded.inputs == inputs:
                return recorded.number
        on_same_rows = [recorded for recorded in earlier if _includes(row_keys, recorded.certifying)]
        numbers = [recorded.number for recorded in on_same_rows]
        if test is None:
            return max([len(numbers), *numbers]) + 1
        is_spent = any(recorded.round_rows in (None, round_rows(test)) for recorded in on_same_rows)
        if is_spent:
            return max(numbers) + 1
        return 1

    def record(self, tries: Sequence[Try]) -> None:
        known = {(recorded.question, recorded.inputs) for recorded in self._read()}
        for new in tries:
            if (new.question, new.inputs) not in known:
                append_line(self.folder / FILE_NAME, new.model_dump_json().encode())

    def _read(self) -> list[Try]:
        path = self.folder / FILE_NAME
        if not path.exists():
            return []
        return [line.parse(Try, "a record of a calibration") for line in read_lines(path, written_by_us=True)]


def _includes(row_keys: Collection[str], certifying: RowHashes) -> bool:
    shared = sum(position is not None for position in certifying.positions(row_keys))
    return shared >= _LEAST_OVERLAP * min(certifying.size, len(row_keys))
