"""Labelled rows from the user's tables, with duplicates counted once."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from oneletter.decide.gates.profile import digest
from oneletter.errors import UsageError
from oneletter.tables.labels import Labels
from oneletter.tables.read import open_table
from oneletter.tables.review import is_review
from oneletter.tables.state import States, check_labelled, is_blank
from oneletter.tables.table import Hints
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
    return " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())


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
    labelled: Path, reviews: Sequence[Path], questions: Mapping[str, Question], columns: Sequence[str], hints: Hints
) -> dict[str, Sample]:
    """`hints` describe `labelled`; review files were written by `batch`, and need none."""
    samples = {name: Sample() for name in questions}
    tables: Iterable[tuple[Path, Hints, bool]] = [(labelled, hints, False), *((p, Hints(), True) for p in reviews)]
    for path, its_hints, picked in tables:
        for name, example in _examples(path, its_hints, questions, columns, picked=picked):
            samples[name].add(example)
    for name, sample in samples.items():
        if not sample.examples:
            raise UsageError(f"{labelled} has no labels for the question {name!r}", "fill in its column, or drop it")
    return samples


def _examples(
    path: Path, hints: Hints, questions: Mapping[str, Question], columns: Sequence[str], *, picked: bool
) -> Iterator[tuple[str, Example]]:
    table = open_table(path, hints, expect=[*columns, *questions])
    for column in columns:
        if table.find(column) in {table.find(name) for name in questions} - {None}:
            raise UsageError(f"--column {column} holds labels, which would show the model its answers")
    states, labels = States(table, columns, questions=questions), Labels(table, questions, partial=picked)
    fair = not picked and not is_review(table)
    for row in table.rows():
        state, gold = states.of(row), labels.of(row)
        if gold and is_blank(state):
            raise UsageError(f"{table.where(row)}: a label with no text to judge", "fill the row in, or delete it")
        if gold:
            check_labelled(state, table.where(row))
        for name, label in gold.items():
            yield name, Example(state, label, fair, table.where(row))
