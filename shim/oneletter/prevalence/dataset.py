"""Reading what a count is made from: the answered table's distinct texts, and the random labels among them."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from oneletter.calibrate.dataset import check_sample_questions, held_back_note, reached_rows
from oneletter.calibrate.groups import IdColumns, find_groups
from oneletter.calibrate.scaling import Ints
from oneletter.errors import Message, UsageError
from oneletter.policy.row_hashes import duplicate_key
from oneletter.prevalence.estimator import NO_ANSWER
from oneletter.progress import Progress
from oneletter.schemas.request import Question, Text
from oneletter.schemas.tags import Tag, TagSet, by_column
from oneletter.tables.cells import as_text, fold, unguard
from oneletter.tables.labels import LabelledRow, Labels, labelled_rows
from oneletter.tables.layouts import (
    GATE,
    OPTION,
    PROBABILITY,
    answer_columns,
    is_answered,
    is_review,
    is_sample,
    marks_of,
)
from oneletter.tables.state import States, fields, is_blank
from oneletter.tables.table import Row, Table, listed

MAX_PARTS = 200
_ROWS_AT_ONCE = 1000


class Answers:
    """One question's answer on each distinct text. `outcome_of` reads it from a row."""

    def __init__(self, table: Table, stem: str, question: Question, outcome_of: Callable[[Row], str | None]) -> None:
        self.chosen = array("q")
        self.confidence = array("d")
        self.rows: Counter[int] = Counter()
        """How many rows have each answer."""
        self.merged: set[int] = set()
        """The texts whose answer `merge` replaced with a person's."""
        self.is_gated = False
        self._table = table
        self._stem = stem
        self._outcome_of = outcome_of
        self._indexes = {outcome: index for index, outcome in enumerate(question.outcomes)}
        self._probability = table.indexes(stem + PROBABILITY)[-1]
        self._gates = table.find_all(stem + GATE)
        self._is_tag = isinstance(question, Tag)
        self._tag_probability = table.find_all(stem + OPTION + question.name) if isinstance(question, Tag) else []

    @property
    def has_confidence(self) -> bool:
        """A tag's own probability is in the table only after `batch --probabilities`."""
        return not self._is_tag or bool(self._tag_probability)

    def add(self, row: Row, text: int) -> None:
        answer = self._indexes.get(self._outcome_of(row) or "", NO_ANSWER)
        probability = row.text(self._probability).strip()
        self.rows[answer] += 1
        self.is_gated |= any(row.text(index).strip() for index in self._gates)
        if answer != NO_ANSWER and not probability:
            self.merged.add(text)
        if text == len(self.chosen):
            self.chosen.append(answer)
            self.confidence.append(self._confidence(probability, row))

    def _confidence(self, probability: str, row: Row) -> float:
        if not self._is_tag:
            return self._parse_probability(probability or "1", row)
        if not self._tag_probability:
            return 1
        yes = self._parse_probability(row.text(self._tag_probability[-1]).strip() or "1", row)
        return max(yes, 1 - yes)

    def _parse_probability(self, text: str, row: Row) -> float:
        """A spreadsheet may have saved it with a decimal comma, or as a percentage."""
        try:
            value = float(text.removesuffix("%").replace(",", "."))
        except ValueError:
            value = math.nan
        if text.endswith("%"):
            value /= 100
        if not 0 <= value <= 1:
            cause = f"{self._table.where(row)}: {listed([text])} under {self._stem + PROBABILITY!r} is no probability"
            raise UsageError(cause, "give the table as `batch` wrote it")
        return value


def _open_answers(table: Table, questions: Mapping[str, Question], prefix: str) -> dict[str, Answers]:
    answers = {}
    for column, question in by_column(questions).items():
        stem = prefix + column
        if not is_answered(table, stem) or not table.find_all(stem):
            cause = f"{table.path} has no answers from `oneletter batch` under {stem!r}"
            raise UsageError(cause, Message("name the answered table, and give the {prefix} that it was made with"))
        reader = _AnswerReader(table, stem, question)
        for name in reader.ids_in_table:
            question_id = column + name.removeprefix(stem)
            answers[question_id] = Answers(table, stem, questions[question_id], partial(reader.outcome, name))
    return answers


class _AnswerReader:
    """Reads the answers under one column. The tags of a row are parsed once, for all their questions."""

    def __init__(self, table: Table, stem: str, question: Question | TagSet) -> None:
        if isinstance(question, TagSet):
            questions: dict[str, Question] = {f"{stem}.{name}": Tag(column=stem, name=name) for name in question.ids}
        else:
            questions = {stem: question}
        self.ids_in_table = list(questions)
        self._labels = Labels(table, questions)
        self._row: Row | None = None
        self._outcomes: dict[str, str] = {}

    def outcome(self, name: str, row: Row) -> str | None:
        if row is not self._row:
            self._row = row
            self._outcomes = self._labels.of(row)
        return self._outcomes.get(name)


class AnsweredTexts:
    """An answered table, without its text. A text is known by its index, in the order of first appearance."""

    def __init__(
        self,
        table: Table,
        questions: Mapping[str, Question],
        columns: Sequence[str],
        prefix: str,
        by: str | None,
        progress: Progress,
    ) -> None:
        self.table = table
        self.columns = columns
        self.answers = _open_answers(table, questions, prefix)
        self.indexes: dict[str, int] = {}
        """Each text's index, by its key."""
        self.first_rows = array("q")
        """The number of each text's first row."""
        self.empty_rows = 0
        self._states = States(table, columns)
        self._by = by
        self._by_field = fields(table, by)[0] if by else None
        self._part_indexes: dict[str, int] = {}
        self._row_texts = array("q")
        self._row_parts = array("q")

        for row in _rows_with_progress(table, "Reading", None, progress):
            self._add(row)
        if not self.indexes:
            raise UsageError(f"{table.path} has no row with any text", Message("check {column}"))
        self.copies: Ints = np.bincount(self._row_texts)

    def parts(self) -> Iterator[tuple[str, Ints]]:
        """Each value of the column `by`, and the copies of each text in its rows."""
        names = list(self._part_indexes)
        if all(name.isdecimal() for name in names if name):
            names.sort(key=lambda name: (len(name), name))
        elif all(name[:4].isdecimal() for name in names if name):  # these start with a year
            names.sort()
        texts, parts = np.asarray(self._row_texts), np.asarray(self._row_parts)
        for name in names:
            yield name, np.bincount(texts[parts == self._part_indexes[name]], minlength=len(self.copies))

    def group_rows(self, group: str | None, progress: Progress) -> Ints:
        """For each text, the rows in its group of near-copies or in its thread. `label` draws one row from each."""
        ids = IdColumns(self.table, group)
        rows = _rows_with_progress(self.table, "Grouping", len(self._row_texts) + self.empty_rows, progress)
        states = ((self._states.of(row), row) for row in rows)
        groups = find_groups((_unguarded(state), ids.of(row)) for state, row in states if not is_blank(state))
        sizes = Counter(groups)
        largest = self.copies.copy()
        np.maximum.at(largest, np.asarray(self._row_texts), [sizes[name] for name in groups])
        return largest

    def _add(self, row: Row) -> None:
        state = self._states.of(row)
        if is_blank(state):
            self.empty_rows += 1
            return
        text = self.indexes.setdefault(_key(state), len(self.indexes))
        if text == len(self.first_rows):
            self.first_rows.append(row.number)
        self._row_texts.append(text)
        for answers in self.answers.values():
            answers.add(row, text)

        if self._by_field:
            value = unguard(as_text(self._by_field.of(row))).strip()
            self._row_parts.append(self._part_indexes.setdefault(value, len(self._part_indexes)))
            if len(self._part_indexes) > MAX_PARTS:
                cause = Message("{by} takes {most} values, and {name!r} has more", most=MAX_PARTS, name=self._by)
                raise UsageError(cause, "add a coarser column, such as the month of a date")


def _rows_with_progress(table: Table, what: str, total: int | None, progress: Progress) -> Iterator[Row]:
    """The first rows go by with no bar, so a small table has none."""
    rows = iter(table.rows())
    yield from islice(rows, _ROWS_AT_ONCE)
    chunk = list(islice(rows, _ROWS_AT_ONCE))
    if not chunk:
        return
    with progress.counting(what, total, done=_ROWS_AT_ONCE) as advance:
        while chunk:
            yield from chunk
            advance(len(chunk))
            chunk = list(islice(rows, _ROWS_AT_ONCE))


class Label(NamedTuple):
    text: int
    outcome: int
    """NO_ANSWER if the person skipped the row."""
    state: Text
    """As a calibration on the same file would have read it."""


class RandomLabels:
    """The labels that were drawn at random, for each question."""

    def __init__(self, answered: AnsweredTexts, questions: Mapping[str, Question], columns: Sequence[str]) -> None:
        self.labels: dict[str, list[Label]] = {name: [] for name in questions}
        self.not_random: Counter[str] = Counter()
        self.not_in_table: Counter[str] = Counter()
        self.held_back: dict[str, list[str]] = {name: [] for name in questions}
        """A note for each sample whose labels go on after a row that still waits."""
        self._answered = answered
        self._questions = questions
        self._columns = columns

    def read(self, table: Table) -> None:
        for name in by_column(self._questions):
            if is_answered(table, name):
                cause = f"{table.path} holds a model's answers, as its column {name + PROBABILITY!r} shows"
                raise UsageError(cause, "give people's labels, such as a sample from `oneletter label`")
        rows = list(labelled_rows(table, self._questions, self._columns, partial=True))
        if is_sample(table):
            check_sample_questions(table, marks_of(table, [labelled.row for labelled in rows]), self._questions)

        states = States(table, self._answered.columns)
        for name, question in self._questions.items():
            indexes = {outcome: index for index, outcome in enumerate(question.outcomes)}
            for row, state, labels in self._random_rows(name, table, rows):
                text = self._answered.indexes.get(_key(states.of(row)))
                if text is None:
                    self.not_in_table[name] += 1
                else:
                    self.labels[name].append(Label(text, indexes.get(labels.get(name, ""), NO_ANSWER), state))

    def check_any(self, name: str) -> None:
        if any(label.outcome != NO_ANSWER for label in self.labels[name]):
            return
        if self.held_back[name]:
            raise UsageError(self.held_back[name][0].removesuffix("."))
        path = self._answered.table.path
        if self.not_in_table[name]:
            cause = f"no row that has a label for {name!r} is in {path}"
            raise UsageError(cause, Message("name the text with {column}, and give a sample of that table"))
        cause = f"there are no labels for {name!r}"
        if self.not_random[name]:
            cause = f"the labels for {name!r} are all on review or least-sure rows, which are no random sample"
        raise UsageError(cause, f"label a random sample of {path}, with `oneletter label`")

    def _random_rows(self, name: str, table: Table, rows: Sequence[LabelledRow]) -> list[LabelledRow]:
        """Only a sample from `label` knows of rows that were drawn and then skipped."""
        with_labels = [row for row in rows if name in row.labels]
        if is_review(table):
            random = []
        elif is_sample(table):
            reached = reached_rows(name, table, rows)
            random = [row for mark, row in reached if mark.purpose != "picked"]
            with_labels = [row for _, row in reached if name in row.labels]
            note = held_back_note(name, table, rows)
            if note:
                self.held_back[name].append(note)
        else:
            random = with_labels
        self.not_random[name] += len(with_labels) - sum(name in row.labels for row in random)
        return random


def shared_columns(answered: Table, samples: Sequence[Table], questions: Mapping[str, Question]) -> list[str]:
    """The columns by which a labelled row is found when the user names none: all that the tables have in common."""
    ours = answer_columns(answered, by_column(questions))
    names = []
    for index, name in enumerate(answered.columns):
        is_ours = fold(name) in ours or fold(name).endswith(("error", "omitted_tokens"))
        is_visible = name.strip() and index not in answered.hidden
        if is_visible and not is_ours and all(sample.find_all(name) for sample in samples):
            names.append(name)
    if not names:
        cause = f"{answered.path} and the labels have no column in common"
        raise UsageError(cause, "give the text's column the same name in both")
    return names


def _key(state: Text) -> str:
    return duplicate_key(_unguarded(state))


def _unguarded(state: Text) -> Text:
    """The same in any format. In a CSV file, `batch` puts an apostrophe before text that looks like a formula."""
    if isinstance(state, dict):
        return {name: unguard(as_text(value)) for name, value in state.items()}
    return unguard(as_text(state))
