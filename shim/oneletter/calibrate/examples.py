"""Labelled rows from the user's tables, with duplicates counted once."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from oneletter.errors import UsageError
from oneletter.files import digest
from oneletter.tables.labelled import labelled_rows
from oneletter.tables.review import is_review
from oneletter.tables.table import Table
from oneletter.unicode import normalize
from oneletter.wire.request import Question, Text


@dataclass(frozen=True)
class Example:
    """One row's label for one question."""

    state: Text
    label: str
    fair: bool
    where: str

    @property
    def key(self) -> str:
        return digest(self.state)

    @property
    def likeness(self) -> str:
        """The same for states that differ only in case, spacing or Unicode form."""
        return digest(_folded(self.state))


def _folded(value: object) -> object:
    if isinstance(value, dict):
        return sorted(json.dumps([key, _folded(each)]) for key, each in value.items())
    if isinstance(value, list):
        return [_folded(each) for each in value]
    return " ".join(normalize("NFKC", str(value)).casefold().split())


@dataclass
class Sample:
    """The examples for one question. The first of several alike stands for them all."""

    duplicates: int = 0
    conflicts: list[str] = field(default_factory=list)
    _distinct: dict[str, Example] = field(default_factory=dict)

    def add(self, example: Example) -> None:
        first = self._distinct.setdefault(example.likeness, example)
        if first is not example:
            self.duplicates += 1
            if first.label != example.label:
                self.conflicts.append(f"{example.where} against {first.where}")

    @property
    def examples(self) -> list[Example]:
        """In the order of a hash: as good as shuffled, and the same however the table is sorted."""
        return [self._distinct[likeness] for likeness in sorted(self._distinct)]


def read_samples(
    labelled: Table, reviews: Sequence[Table], questions: Mapping[str, Question], columns: Sequence[str]
) -> dict[str, Sample]:
    samples = {name: Sample() for name in questions}
    for table in (labelled, *reviews):
        picked = table is not labelled
        fair = not picked and not is_review(table)
        for row, state, labels in labelled_rows(table, questions, columns, partial=picked):
            for name, label in labels.items():
                samples[name].add(Example(state, label, fair, table.where(row)))
    for name, sample in samples.items():
        if not sample.examples:
            cause = f"{labelled.path} has no labels for the question {name!r}"
            raise UsageError(cause, "fill in its column, or drop it")
    return samples
