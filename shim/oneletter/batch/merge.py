"""People's corrections, put into the table that `batch` answered."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from oneletter.errors import UsageError
from oneletter.progress import Progress
from oneletter.tables.cells import Cell, as_text, fold, unguard
from oneletter.tables.edits import keeping_edits
from oneletter.tables.labels import Labels, UnknownLabels, label_parser, level_names
from oneletter.tables.review import BY, GATE, PROBABILITY, RUNNER_UP, Suggestions, answer_columns, is_answered
from oneletter.tables.table import Row, Table, listed, some
from oneletter.tables.write import Extended, Extension
from oneletter.wire.request import Question, Score

PERSON = "person"

Content = tuple[str, ...]


@dataclass
class Merged:
    rows: int = 0
    labels: int = 0
    """How many answers are now a person's."""
    changed: int = 0
    """How many of those differ from what was there."""


class Merger:
    """Rows are matched by what they hold, so either file may have been sorted or filtered."""

    def __init__(self, answered: Table, questions: Mapping[str, Question], prefix: str = "") -> None:
        self._table = answered
        self._questions = questions
        self._prefix = prefix
        for name in questions:
            if not is_answered(answered, prefix + name):
                cause = f"{answered.path} has no answers from `oneletter batch` under {prefix + name!r}"
                raise UsageError(cause, "name the answered table first, and give the --prefix that it was made with")
        self._keys: list[int] = []
        self._said: dict[Content, dict[str, tuple[str, str]]] = {}

    def read(self, corrections: Sequence[Table], columns: Sequence[str], progress: Progress) -> None:
        names = list(columns) or self._shared(corrections)
        self._keys = [index for name in names for index in self._table.indexes(name)]
        unknown, clashes = UnknownLabels(self._questions), []
        for table in corrections:
            labels, keys = (
                Labels(table, self._questions, partial=True),
                [i for name in names for i in table.indexes(name)],
            )
            if any(is_answered(table, name) for name in labels.ids):
                raise UsageError(f"{table.path} holds a model's answers", "give a review file or a labelled sample")
            rows = list(table.rows())
            for row in rows:
                for name, label in labels.of(row, unknown).items():
                    first = self._said.setdefault(_content(row, keys), {}).setdefault(name, (label, table.where(row)))
                    if first[0] != label:
                        clashes.append(f"{table.where(row)} against {first[1]}")
            for remark in (each for name in labels.ids for each in Suggestions(table).remarks(name, rows)):
                progress.say(remark)
        unknown.check()
        if clashes:
            raise UsageError(f"the corrections disagree: {some(clashes)}", "settle those, and merge again")
        unmatched = set(self._said) - {
            key for row in self._table.rows() if (key := _content(row, self._keys)) in self._said
        }
        if lost := [next(iter(said.values()))[1] for key, said in self._said.items() if key in unmatched]:
            cause = f"no row of {self._table.path} has the same {listed(names)} as {some(lost)}"
            raise UsageError(cause, "if a spreadsheet has changed some cells, name one that it has not with --column")

    def write(self, out: Path, progress: Progress) -> Merged:
        merged, table = Merged(), self._table
        stems = {name: self._prefix + name for name in self._questions}
        added = [stem + BY for stem in stems.values() if not table.find_all(stem + BY)]
        places = {fold(column): index for index, column in reversed(list(enumerate([*table.columns, *added])))}
        errors = (places.get(fold(self._prefix + name)) for name in ("oneletter_error", "error"))
        error = next((index for index in errors if index is not None), None)
        parsers = {name: label_parser(question) for name, question in self._questions.items()}

        def rows() -> Iterator[Extended]:
            for row in table.rows():
                said, cells = self._said.get(_content(row, self._keys), {}), [*row.cells, *[None] * len(added)]
                for name, stem in stems.items():
                    before = as_text(cells[places[fold(stem)]])
                    new: dict[str, Cell] = {BY: "model"} if before and stem + BY in added else {}
                    if name in said:
                        label = said[name][0]
                        merged.labels += 1
                        merged.changed += parsers[name](before) != label
                        new = {"": _spelt(self._questions[name], label), BY: PERSON}
                        new |= dict.fromkeys((PROBABILITY, GATE, RUNNER_UP))  # they were the model's
                    for suffix, cell in new.items():
                        if fold(stem + suffix) in places:
                            cells[places[fold(stem + suffix)]] = cell
                if error is not None and len(said) == len(stems):
                    cells[error] = None
                merged.rows += 1
                own = len(row.cells)
                yield Row(row.number, cells[:own], None if said else row.source), cells[own:]

        source = replace(table, kind="json") if table.kind == "parquet" else table  # its cells no longer have types
        with keeping_edits(out, progress, remakeable=False):
            Extension(source, table.columns, added).write(out, rows())
        return merged

    def _shared(self, corrections: Sequence[Table]) -> list[str]:
        answers = answer_columns(self._table, self._questions)
        own = dict.fromkeys(name for name in self._table.columns if name.strip() and fold(name) not in answers)
        if shared := [name for name in own if all(table.find_all(name) for table in corrections)]:
            return shared
        raise UsageError(f"the corrections have no column of {self._table.path} by which to find their rows")


def _content(row: Row, indexes: Sequence[int]) -> Content:
    return tuple(" ".join(unguard(row.text(index)).split()) for index in indexes)


def _spelt(question: Question, outcome: str) -> Cell:
    return level_names(question).get(int(outcome), int(outcome)) if isinstance(question, Score) else outcome
