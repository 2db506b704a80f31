"""Reading labels as people type them, and naming outcomes so that they read back the same."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from oneletter.documents import normalize
from oneletter.errors import Message, UsageError
from oneletter.schemas.levels import leading_number, level_words
from oneletter.schemas.request import Choice, Question, Score, Text
from oneletter.schemas.tags import NO_TAG, NOT_LABELLED, TagSet, by_column
from oneletter.tables.cells import Cell, TagList, as_text, fold, is_empty, unguard
from oneletter.tables.jsonl import parse_list
from oneletter.tables.layouts import UNSURE, Suggestions, is_answered, is_review, is_sample
from oneletter.tables.state import Field, States, fields, find_fields, is_blank
from oneletter.tables.table import Row, Table, listed, some
from oneletter.tables.tags import TagParser

_YES_NO_SYNONYMS = {"yes": ("y", "true", "t", "1"), "no": ("n", "false", "f", "0")}
_MAX_LABELS_LISTED = 100
_MAX_OFFERED_LENGTH = 80
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0{1,2}")

LabelParser = Callable[[str], str | None]
"""Gives the outcome that a text names, or None."""

_Names = list[tuple[str, str]]
"""Pairs of a name and the outcome that it stands for."""


class LabelledRow(NamedTuple):
    row: Row
    state: Text
    labels: dict[str, str]
    """Each question's outcome, where its cell is not empty."""


def labelled_rows(
    table: Table,
    questions: Mapping[str, Question],
    columns: Sequence[str],
    *,
    partial: bool = False,
    unknown: "UnknownLabels | None" = None,
) -> Iterator[LabelledRow]:
    """Every row, with its state and its labels.

    A labelled row cannot be skipped without changing the score, so one that cannot be asked is refused.
    Bad labels are refused together after the last row, unless the caller gathers them in `unknown`.
    """
    _check_labels_not_in_state(table, questions, columns)
    states = States(table, columns, questions=questions)
    labels = Labels(table, questions, partial=partial)
    bad_labels = unknown or UnknownLabels(questions)
    for row in table.rows():
        labelled = LabelledRow(row, states.of(row), labels.of(row, bad_labels))
        if not is_blank(labelled.state):
            for name in labels.left_in_doubt(row):
                bad_labels.add_empty(name, table.where(row))
        if labelled.labels:
            _check_askable(labelled.state, table.where(row))
        yield labelled
    if unknown is None:
        bad_labels.check()


class Labels:
    """The labels of a table that has a column under each question's id. With `partial`, under at least one."""

    def __init__(self, table: Table, questions: Mapping[str, Question], *, partial: bool = False) -> None:
        self._table = table
        self._questions = questions
        self._suggestions = Suggestions(table)
        columns = by_column(questions)
        present = [name for name in columns if find_fields(table, name)]
        self.ids = tuple(present if partial and present else columns)
        """The names of the columns that are read."""
        self._columns: dict[str, tuple[Field, LabelParser]] = {}
        self._tag_columns: list[_TagColumn] = []
        for name in self.ids:
            question = columns[name]
            if isinstance(question, TagSet):
                self._tag_columns.append(_TagColumn(table, name, question, self._suggestions))
            else:
                self._columns[name] = (_label_field(table, name), label_parser(question))

    def left_in_doubt(self, row: Row) -> list[str]:
        """The columns of tags in which this row's cell is empty, and nothing says what that means."""
        return [column.name for column in self._tag_columns if column.is_in_doubt(row)]

    def of(self, row: Row, unknown: "UnknownLabels | None" = None) -> dict[str, str]:
        """Each question's outcome, where its cell is not empty. A bad label goes to `unknown`, or else is refused."""
        bad_labels = unknown or UnknownLabels(self._questions)
        labels = {}
        for name, (field, parse) in self._columns.items():
            texts = _label_texts(field.of(row), parse)
            if len(texts) > 1:
                bad_labels.add_several(name, self._table.where(row))
                continue
            text = texts[0] if texts else self._suggestions.typed_over(row, name)
            if text is None:
                continue
            outcome = parse(text)
            if outcome is not None:
                labels[name] = outcome
            elif bad_labels.tolerated:
                labels[name] = text
            else:
                bad_labels.add(name, text, self._table.where(row))
        for column in self._tag_columns:
            labels |= column.of(row, bad_labels)
        if unknown is None:
            bad_labels.check()
        return labels


class _TagColumn:
    """The labels of one question of tags."""

    def __init__(self, table: Table, name: str, tags: TagSet, suggestions: Suggestions) -> None:
        self.name = name
        self._table = table
        self._tags = tags
        self._suggestions = suggestions
        self._field = _label_field(table, name)
        self._parser = tag_parser(tags)
        self._is_users_own = not (is_review(table) or is_sample(table) or is_answered(table, name))
        self._unsure_column = None
        if is_review(table):
            if not table.find_all(name + UNSURE):
                cause = f"{table.path} has no column {name + UNSURE!r}, which says what each row's label is about"
                raise UsageError(cause, "put that column back")
            self._unsure_column = table.index(name + UNSURE)

    def is_in_doubt(self, row: Row) -> bool:
        """In the files that we write, an empty cell is always one that nobody has filled in."""
        return self._is_users_own and is_empty(self._field.of(row))

    def of(self, row: Row, bad_labels: "UnknownLabels") -> dict[str, str]:
        """Yes or no, by each labelled tag's question id. An unknown tag is never tolerated: it may be a misspelling."""
        cell = self._field.of(row)
        if is_empty(cell):
            cell = self._suggestions.typed_over(row, self.name)
        found = self._parser.parse(cell)
        for text in found.unknown:
            bad_labels.add(self.name, text, self._table.where(row))
        outcomes = found.outcomes(self._asked(row))
        if found.is_whole and not outcomes and not found.unknown:
            cause = f"{self._table.where(row)}: no tag of {self.name!r} is unsure here, so that label says nothing"
            raise UsageError(cause, "leave it empty, or take a tag away with TAG=no")
        return {self._tags.ids[name]: outcome for name, outcome in outcomes.items()}

    def _asked(self, row: Row) -> list[str]:
        """A review file asks only about a row's unsure tags."""
        if self._unsure_column is None:
            return list(self._tags.ids)
        return list(self._parser.parse(row.cells[self._unsure_column]).named)


class UnknownLabels:
    """Gathers bad labels, so that one error names them all. If they are `tolerated`, each stands as it was typed."""

    def __init__(self, questions: Mapping[str, Question], *, tolerated: bool = False) -> None:
        self._questions = by_column(questions)
        self.tolerated = tolerated
        self._empty: dict[str, list[str]] = {}
        self._unknown: dict[tuple[str, str], list[str]] = {}
        self._several: dict[str, list[str]] = {}

    def add(self, name: str, text: str, where: str) -> None:
        self._unknown.setdefault((name, text.strip()), []).append(where)

    def add_several(self, name: str, where: str) -> None:
        """A cell with several labels is never tolerated, since none of them is the one right answer."""
        self._several.setdefault(name, []).append(where)

    def add_empty(self, name: str, where: str) -> None:
        """An empty cell of tags, which may mean either that no tag applies or that nobody has looked."""
        self._empty.setdefault(name, []).append(where)

    def check(self) -> None:
        """Raise if any was added."""
        self._check_texts()
        lines = [f"{some(places)}: nothing under {name!r}" for name, places in self._empty.items()]
        if lines:
            fix = f"write {NO_TAG} where no tag applies, and {NOT_LABELLED} where the row is not labelled"
            raise UsageError("\n".join(lines), fix)

    def _check_texts(self) -> None:
        lines = [f"{some(places)}: several labels for {name!r}" for name, places in self._several.items()]
        if not self._unknown:
            if lines:
                raise UsageError("\n".join(lines), "keep one a row, or ask a yes-or-no question for each label")
            return
        for (name, text), places in islice(self._unknown.items(), _MAX_LABELS_LISTED):
            lines.append(f"{some(places)}: {listed([text])} is not a label for {name!r}")
        unlisted = len(self._unknown) - _MAX_LABELS_LISTED
        if unlisted > 0:
            lines.append(f"and {unlisted:,} other texts are not; is that the right column")
        allowed = {name: _describe_allowed(self._questions[name]) for name, _ in self._unknown}
        fixes = list(allowed.values())
        if len(allowed) > 1:
            fixes = [f"{labels} for {name!r}" for name, labels in allowed.items()]
        raise UsageError("\n".join(lines), f"use {', and '.join(fixes)}")


def tag_parser(tags: TagSet) -> TagParser:
    """A tag may be spelled as loosely as an option may."""
    return TagParser(label_parser(Choice(criteria=dict.fromkeys(tags.ids))))


def label_choices(question: Question | TagSet) -> Sequence[str]:
    """A workbook's drop-down list for the question's column."""
    if isinstance(question, TagSet):
        return TagList([*question.ids, NO_TAG])
    return list(label_names(question).values())


def label_parser(question: Question) -> LabelParser:
    """The parser tries ever looser spellings. A spelling that fits two outcomes is no match."""
    names = [(outcome, outcome) for outcome in question.outcomes]
    synonyms = _synonyms(question)
    own_numbers = _own_numbers(question)
    if own_numbers:  # on a scale of 1 to 5, a bare number never counts from 0
        names = synonyms
        synonyms = own_numbers + [(f"level {level}", level) for level in question.outcomes]
    spellings: list[Callable[[str], str]] = [str, str.strip, _plain, _loose]
    lookups = [(spell, _outcomes_by_spelling(names, spell)) for spell in spellings]
    lookups.append((_loose, _outcomes_by_spelling(synonyms, _loose)))

    def parse(text: str) -> str | None:
        for spell, lookup in lookups:
            outcomes = lookup.get(spell(text))
            if outcomes:
                return min(outcomes) if len(outcomes) == 1 else None
        return None

    return parse


def level_names(question: Question) -> dict[int, str]:
    """What to write for each level of a score whose numbers from 0 would be read back as other levels."""
    if not isinstance(question, Score) or not _own_numbers(question):
        return {}
    parse = label_parser(question)
    names = {}
    for description, level in _descriptions(question):
        reads_back = description.strip() and parse(description) == level
        names[int(level)] = description if reads_back else f"level {level}"
    return names


def level_numbers(question: Score) -> list[float]:
    """Each level as a number: the scale's own, if all its levels have one, or else counted from 0."""
    own_numbers = _own_numbers(question)
    if len(own_numbers) == len(question.outcomes):
        return [float(number.replace(",", ".")) for number, _ in own_numbers]
    return [float(level) for level in question.outcomes]


def answer_names(question: Question) -> dict[str, str]:
    """Each outcome as an answered table spells it."""
    names = {outcome: outcome for outcome in question.outcomes}
    return names | {str(level): name for level, name in level_names(question).items()}


def answer_words(question: Question) -> dict[str, str]:
    """For a score, the words of each level that an answered table spells in this way."""
    spelled = answer_names(question)
    return {spelled[level]: words for level, words in level_words(question).items()}


def label_names(question: Question) -> dict[str, str]:
    """What to offer a person for each outcome. A level goes by its description, where that reads back as it."""
    names = {outcome: outcome for outcome in question.outcomes}
    if isinstance(question, Score):
        parse = label_parser(question)
        for description, level in _descriptions(question):
            if 0 < len(description) <= _MAX_OFFERED_LENGTH and parse(description) == level:
                names[level] = description
    return names | {str(level): name for level, name in level_names(question).items()}


def _plain(text: str) -> str:
    """Without differences of case, spacing or character width, and with 2.0 as 2."""
    text = fold(normalize("NFKC", unguard(text)))
    whole_number = _WHOLE_NUMBER.fullmatch(text)
    if whole_number:
        return whole_number[1]
    return text


def _loose(text: str) -> str:
    """As `_plain`, and with a space for a hyphen or an underscore between words."""
    return re.sub(r"(?<=\w)[ _-]+(?=\w)", " ", _plain(text))


def _outcomes_by_spelling(names: _Names, spell: Callable[[str], str]) -> dict[str, set[str]]:
    outcomes: dict[str, set[str]] = {}
    for name, outcome in names:
        outcomes.setdefault(spell(name), set()).add(outcome)
    return outcomes


def _descriptions(question: Score) -> _Names:
    return [(as_text(description), str(level)) for level, description in enumerate(question.criteria)]


def _synonyms(question: Question) -> _Names:
    """What else people call each outcome."""
    if isinstance(question, Score):
        return _descriptions(question)
    if set(map(fold, question.outcomes)) == set(_YES_NO_SYNONYMS):  # a noul, or a choice between yes and no
        return [(name, outcome) for outcome in question.outcomes for name in _YES_NO_SYNONYMS[fold(outcome)]]
    return []


def _own_numbers(question: Question) -> _Names:
    """The numbers that a score's descriptions start with, if one of them is also another level's number from 0."""
    if not isinstance(question, Score):
        return []
    numbers = []
    for description, level in _descriptions(question):
        number = leading_number(_plain(description))
        if number is not None:
            numbers.append((number, level))
    if any(number != level and number in question.outcomes for number, level in numbers):
        return numbers
    return []


def _describe_allowed(question: Question | TagSet) -> str:
    if isinstance(question, TagSet):
        return f"any of {listed(list(question.ids))} with ; between them, or else {NO_TAG}"
    names = level_names(question)
    if names:
        return f"one of {listed(list(names.values()))}, since this scale has numbers of its own"
    if isinstance(question, Score):
        return f"a level from 0 to {len(question.criteria) - 1}, or its description"
    return f"one of {listed(question.outcomes)}"


def _label_field(table: Table, name: str) -> Field:
    """The column or the nested field of that name. Two columns of that name are an error."""
    if table.find_all(name):
        return Field(table.index(name))
    return fields(table, name)[0]


def _label_texts(cell: Cell, parse: LabelParser) -> list[str]:
    """The different labels in a cell. Labelling tools export a list of them, which in CSV is that list's text."""
    items: list[Cell] = [cell]
    if isinstance(cell, list):
        items = cell
    elif isinstance(cell, str) and cell.lstrip().startswith("[") and parse(cell) is None:
        items = parse_list(cell.strip())
    return list(dict.fromkeys(as_text(item) for item in items if not is_empty(item)))


def _check_labels_not_in_state(table: Table, questions: Mapping[str, Question], columns: Sequence[str]) -> None:
    """The model must never read the right answer in its state."""
    labels = [field for name in by_column(questions) for field in find_fields(table, name)]
    for column in columns:
        for field in find_fields(table, column):
            if any(field.contains(label) or label.contains(field) for label in labels):
                cause = Message("{column} names {name!r}, which holds the labels", name=column)
                raise UsageError(cause, "name the column with the text")
    for label in labels:
        if label.path and not columns:
            cause = Message(
                "{path} has its labels inside {name!r}, which is part of the whole row",
                path=table.path,
                name=table.columns[label.index],
            )
            raise UsageError(cause, Message("name the text with {column}"))


def _check_askable(state: Text, where: str) -> None:
    if is_blank(state):
        raise UsageError(f"{where}: the row has a label and no text", "fill it in, or delete the row")
    try:
        as_text(state).encode()
    except UnicodeError:
        raise UsageError(f"{where}: half of a surrogate pair, which is not text", "repair or delete the row") from None
