"""The rows to sample from, and the order in which they are drawn.

A group's hash decides whether its row is for fitting or for certifying. A hash of the seed and the group decides its
place in the draw. So the order of the table's rows has no effect on either.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path

from oneletter.batch.results import result_without_asking
from oneletter.calibrate.groups import IdColumns, Ids, find_groups
from oneletter.errors import UsageError
from oneletter.files import digest
from oneletter.policy.profile import question_digest
from oneletter.policy.row_hashes import duplicate_key
from oneletter.progress import Progress
from oneletter.replay import Log
from oneletter.schemas.log import OPENING
from oneletter.schemas.request import Question, Text
from oneletter.schemas.tags import by_column
from oneletter.tables.cells import Cell, as_json, as_text, fold, is_empty, unguard
from oneletter.tables.layouts import Purpose, answer_columns, is_review, is_sample
from oneletter.tables.read import open_table
from oneletter.tables.state import States
from oneletter.tables.table import Hints, Row, Table, listed

MAX_ROWS = 12_800
"""The most rows in one draw. They are held in memory, and a later run draws as many again."""
_MAX_ROWS_PER_PURPOSE = MAX_ROWS // 2
_RANDOM_PURPOSES: tuple[Purpose, ...] = ("fit", "certify")
_TEXT_COLUMN = "text"


@dataclass(frozen=True)
class SampledRow:
    row: Row
    state: Text
    purpose: Purpose
    last: bool = False
    """Whether the table has no more rows to draw after this one."""


class Population:
    """A table's groups of rows. One row of each, chosen by hash, can be drawn."""

    def __init__(self, table: Table, states: States, group: str | None = None) -> None:
        self.table = table
        self._states = states
        self._ids = IdColumns(table, group)
        self._groups: dict[str, str] = {}
        """By a state's `match_key`."""

    def purpose_of(self, state: Text) -> Purpose:
        """This follows from the row's group, so a test never misses a row because it was picked to learn from."""
        return _purpose(self.group_of(state))

    def group_of(self, state: Text) -> str:
        return self._groups.get(match_key(state)) or duplicate_key(state)

    def draw(
        self, seed: int, taken: Iterable[Text], excluded: Iterable[tuple[Text, Ids]] = (), first: Purpose = "fit"
    ) -> list[SampledRow]:
        """Fitting rows and certifying rows in turn, from the groups that have no `taken` or `excluded` row."""
        positions = self._find_groups(excluded)
        for state in taken:
            positions.pop(self.group_of(state), None)

        rows: dict[Purpose, list[SampledRow]] = {}
        is_whole_table = True
        drawn = {}
        for purpose in _RANDOM_PURPOSES:
            groups = [group for group in positions if _purpose(group) == purpose]
            is_whole_table &= len(groups) <= _MAX_ROWS_PER_PURPOSE
            groups.sort(key=lambda group: digest([seed, group]))
            drawn[purpose] = [positions[group] for group in groups[:_MAX_ROWS_PER_PURPOSE]]
        wanted = set(chain.from_iterable(drawn.values()))
        found = {position: pair for position, pair in enumerate(self._askable_rows()) if position in wanted}
        for purpose, in_order in drawn.items():
            rows[purpose] = [SampledRow(*found[position], purpose) for position in in_order]

        ending = []
        if is_whole_table and rows["certify"]:
            ending.append(replace(rows["certify"].pop(), last=True))
        pairs = zip_longest(rows.pop(first), *rows.values())
        alternating = [row for row in chain.from_iterable(pairs) if row]
        return [*alternating, *ending]

    def _find_groups(self, excluded: Iterable[tuple[Text, Ids]]) -> dict[str, int]:
        """Group the table. For each group with no excluded row, give the position of the row that stands for it."""
        keys: list[str] = []
        match_keys: list[str] = []
        excluded_keys: set[str] = set()

        def all_rows() -> Iterator[tuple[Text, Ids]]:
            for row, state in self._askable_rows():
                keys.append(duplicate_key(state))
                match_keys.append(match_key(state))
                yield state, self._ids.of(row)
            for state, ids in excluded:
                excluded_keys.add(match_key(state))
                yield state, ids

        groups = find_groups(all_rows())
        excluded_groups = set(groups[len(keys) :])
        excluded_groups.update(group for group, key in zip(groups, match_keys, strict=False) if key in excluded_keys)
        by_lot = sorted(range(len(keys)), key=lambda position: digest([groups[position], keys[position]]))
        positions: dict[str, int] = {}
        for position in by_lot:
            group, key = groups[position], match_keys[position]
            # Several threads can have one short text. It is drawn for one of them at most.
            if group not in positions and group not in excluded_groups and key not in self._groups:
                positions[group] = position
                self._groups[key] = group
        for position in by_lot:
            self._groups.setdefault(match_keys[position], groups[position])
        return positions

    def _askable_rows(self) -> Iterator[tuple[Row, Text]]:
        for row in self.table.rows():
            state = self._states.of(row)
            if not result_without_asking(state):
                yield row, state


def match_key(state: Text) -> str:
    """A hash that is the same for a row in its table and for that row as it is read back from a sample.

    A CSV file loses the apostrophe of `'@name`, the case of a JSON key, and the type of a value.
    """
    if not isinstance(state, dict):
        return duplicate_key(unguard(as_text(state)))
    filled = {fold(name): unguard(as_text(value)) for name, value in state.items() if not is_empty(value)}
    return duplicate_key(filled)


def _purpose(key: str) -> Purpose:
    return "certify" if int(key, 16) % 2 else "fit"


def open_source(
    path: Path, hints: Hints, columns: Sequence[str], questions: Mapping[str, Question], progress: Progress
) -> tuple[Table, Sequence[str]]:
    """The rows of a table or a decision log, and the columns that make each row's state.

    Columns that hold answers to the questions are left out, so that they cannot sway whoever labels.
    """
    if _is_log(path):
        return _open_log(path, columns, questions, progress)
    table = open_table(path, hints, expect=columns, progress=progress)
    if is_review(table):
        raise UsageError(f"{path} holds rows that were picked for review", "draw from the whole table")
    if is_sample(table):
        raise UsageError(f"{path} is a sample", "name the table that it came from, and give the sample as --out")

    answers = answer_columns(table, by_column(questions))
    named_answers = [column for column in columns if fold(column) in answers]
    if named_answers:
        raise UsageError(f"--column {listed(named_answers)} holds answers", "name the column with the text")
    kept = [column for column in table.columns if fold(column) not in answers]
    return _with_columns(table, kept), columns


def column_keys(columns: Sequence[str]) -> list[tuple[str, int]]:
    """Each column's folded name and which occurrence of that name it is, since a header can have a name twice."""
    seen: Counter[str] = Counter()
    keys = []
    for column in columns:
        name = fold(column)
        seen[name] += 1
        keys.append((name, seen[name]))
    return keys


def rearrange_rows(table: Table, rows: Iterable[Row], columns: Sequence[str]) -> Iterator[Row]:
    """Rows of `table` with their cells under other columns. A column that the table lacks is empty."""
    positions = {key: index for index, key in enumerate(column_keys(table.columns))}
    indexes = [positions.get(key) for key in column_keys(columns)]
    for row in rows:
        cells = [None if index is None else row.cells[index] for index in indexes]
        source = None
        if row.source:  # a line of JSON keeps only the keys that it had
            original = json.loads(row.source)
            source = as_json({name: cell for name, cell in zip(columns, cells, strict=True) if name in original})
        yield Row(row.number, cells, source)


def _with_columns(table: Table, columns: Sequence[str]) -> Table:
    if tuple(columns) == table.columns:
        return table
    old_keys = column_keys(table.columns)
    hidden_keys = {old_keys[index] for index in table.hidden}
    hidden = frozenset(index for index, key in enumerate(column_keys(columns)) if key in hidden_keys)
    return replace(
        table, columns=tuple(columns), hidden=hidden, rows=lambda: rearrange_rows(table, table.rows(), columns)
    )


def _is_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(OPENING)) == OPENING


def _open_log(
    path: Path, columns: Sequence[str], questions: Mapping[str, Question], progress: Progress
) -> tuple[Table, Sequence[str]]:
    """A table of the logged states that have the fields which `columns` names, or else the commonest fields."""
    log = Log(path)
    field_counts = Counter(_fields(state) for _, state in _live_states(log, questions))
    if not field_counts:
        raise UsageError(f"{path} has no live request with one of these questions", "give the ones that were asked")

    commonest = field_counts.most_common(1)[0][0]
    if not columns:
        fields = commonest
    elif len(columns) == 1:  # one column makes a state that is a plain text
        fields = ()
    else:
        fields = tuple(columns)
    if fields not in field_counts:
        found = listed(commonest) or "one text each"
        raise UsageError(f"the states in {path} are not what --column names: most have {found}", "leave it out")

    header = fields or tuple(columns) or (_TEXT_COLUMN,)
    if not columns:
        if len(fields) != 1:  # an object with one field is read as the whole row
            columns = header
        flags = " ".join(f"--column {name!r}" for name in columns) or "no --column"
        progress.say(f"To read the labelled file as these states, give {flags}.")
    left_out = field_counts.total() - field_counts[fields]
    if left_out:
        progress.say(f"Requests whose states have another form, and are left out: {left_out:,}.")

    def rows() -> Iterator[Row]:
        for number, state in _live_states(log, questions):
            if _fields(state) != fields:
                continue
            cells: list[Cell] = [state]
            if fields and isinstance(state, dict):
                cells = list(state.values())
            yield Row(number, cells)

    return Table(path, "csv", header, rows), columns


def _live_states(log: Log, questions: Mapping[str, Question]) -> Iterator[tuple[int, Text]]:
    """The line number and state of each request that asked one of the questions and had no image.

    Bulk requests are left out, because they hold the very rows that were calibrated or audited on.
    """
    wanted = {question_digest(question) for question in questions.values()}
    for number, record in log:
        request = record.request
        if request.x_options.priority == "bulk" or request.images or request.assets:
            continue
        if any(question_digest(question) in wanted for question in request.questions.values()):
            yield number, request.state


def _fields(state: Text) -> tuple[str, ...]:
    """The keys of a state that is an object of texts. Any other state has none, and goes whole into one column."""
    if isinstance(state, dict) and all(isinstance(value, str) for value in state.values()):
        return tuple(state)
    return ()
