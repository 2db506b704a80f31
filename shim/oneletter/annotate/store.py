"""The label store. It is the labelled table itself, which is written again after every label."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from oneletter.annotate.sampling import SampledRow, column_keys, rearrange_rows
from oneletter.calibrate.dataset import check_sample_questions, sample_stamp
from oneletter.errors import UsageError
from oneletter.files import file_hash
from oneletter.progress import Progress
from oneletter.schemas.request import Question, Text
from oneletter.schemas.tags import TagSet, by_column
from oneletter.tables.cells import Cell, Formatted, fold, unguard
from oneletter.tables.labels import label_choices, label_names, labelled_rows
from oneletter.tables.layouts import DRAWN, LABELLER, Mark, is_sample, marks_of
from oneletter.tables.read import open_table
from oneletter.tables.table import Row, Table
from oneletter.tables.tags import tags_cell
from oneletter.tables.write import Extension, check_fits_workbook, keeping_edits, kind_to_write

_JSON_KINDS = ("jsonl", "json")


@dataclass(eq=False)
class Item:
    """A row of the sample, with its labels by question id."""

    row: Row
    state: Text
    mark: Mark
    labels: dict[str, str] = field(default_factory=dict)
    labellers: dict[str, str] = field(default_factory=dict)
    """Who labelled or skipped, by the question's column."""

    def is_done(self, question: str) -> bool:
        """Whether the question was labelled or skipped."""
        return question in self.labels or question in self.mark.skipped

    @property
    def is_blank(self) -> bool:
        return not self.labels and not self.mark.skipped


class LabelStore:
    """The file has the source's columns, any that someone has added, a column for each question, and the marks.

    Once a label has a name to it, each question also has a column of labellers.
    """

    def __init__(self, path: Path, source: Table, columns: Sequence[str], questions: Mapping[str, Question]) -> None:
        self.path = path
        self._kind = kind_to_write(path)
        if self._kind == "parquet":
            raise UsageError(f"{path} would be rewritten at every label", "end it in .csv, .xlsx or .jsonl")
        self._columns = columns
        self._questions = questions
        self._by_column = by_column(questions)
        self._label_names = {name: label_names(question) for name, question in questions.items()}
        self._saved_hash = self._hash_on_disk()

        sample = None
        if self._saved_hash:
            sample = open_table(path, expect=[DRAWN])
        if not columns:
            source = _without_hidden_columns(source, sample)
        self.source = source
        self._layout = source
        self._asked = sample_stamp(questions)
        self.items: list[Item] = []
        if sample:
            self._load(sample)

    def make_item(self, table: Table, row: Row, state: Text, mark: Mark) -> Item:
        """An item for a row of any table, with its cells under this store's columns."""
        (row,) = rearrange_rows(table, [row], self._layout.columns)
        if table.formats_shown and self._kind != "xlsx":  # a text file has no formats to show a number with
            row = replace(row, cells=[_as_shown(cell) for cell in row.cells])
        return Item(row, state, mark)

    def check_can_hold(self, rows: Sequence[SampledRow]) -> None:
        """Refuse rows that would come back from the file as other states, or not at all."""
        if self._kind in _JSON_KINDS:
            self._check_names_can_be_keys()
            return
        if self._kind == "xlsx":
            for sampled in rows:
                check_fits_workbook(self.source, sampled.row, 1, added=2 * len(self._by_column) + 1)

        objects = [sampled.state for sampled in rows if not isinstance(sampled.state, str)]
        key_lists = {tuple(state) for state in objects}
        has_nested_cell = any(isinstance(cell, dict | list) for sampled in rows for cell in sampled.row.cells)
        would_gain_keys = self.source.kind in _JSON_KINDS and len(key_lists) > 1 and not self._columns
        would_lose_nesting = has_nested_cell and objects and len(self._columns) < 2
        if would_gain_keys or would_lose_nesting:
            raise UsageError(f"{self.path} cannot hold these states, which are JSON objects", "end it in .jsonl")

    def save(self, items: Sequence[Item]) -> None:
        if self._hash_on_disk() != self._saved_hash:
            raise UsageError(f"something else has changed {self.path}", "run the command again to go on from that")
        choices = {name: label_choices(question) for name, question in self._by_column.items()}
        signed = list(self._by_column) if any(item.labellers for item in items) else []
        added = [*self._by_column, *(LABELLER + name for name in signed), DRAWN]
        extension = Extension(self._layout, self._layout.columns, added, choices=choices)
        with ExitStack() as stack:
            if self._kind == "xlsx":  # after a spreadsheet has saved it, it may hold comments and sheets of its own
                stack.enter_context(keeping_edits(self.path, Progress()))
            extension.write(self.path, [(item.row, self._added_cells(item, signed)) for item in items])
        self._saved_hash = self._hash_on_disk()

    def _check_names_can_be_keys(self) -> None:
        """JSON renames a column whose name is repeated or missing, and a state that has one could not be read back."""
        if self.source.kind in _JSON_KINDS:
            return
        wanted = set(map(fold, self._columns))
        for column, (name, occurrence) in zip(self.source.columns, column_keys(self.source.columns), strict=True):
            is_in_state = name in wanted or not wanted
            if is_in_state and (occurrence > 1 or not name):
                cause = f"{self.path} cannot hold the column {column!r}, whose name is repeated or missing"
                raise UsageError(cause, "end it in .csv or .xlsx")

    def _added_cells(self, item: Item, signed: Sequence[str]) -> list[Cell]:
        labels: list[Cell] = []
        for name, question in self._by_column.items():
            if isinstance(question, TagSet):
                labels.append(tags_cell(question, item.labels))
            else:
                labels.append(self._label_names[name].get(item.labels.get(name, "")))
        mark = item.mark
        if mark.place == 1:
            mark = replace(mark, asked=tuple(self._asked.items()))
        return [*labels, *(item.labellers.get(name) for name in signed), str(mark)]

    def _hash_on_disk(self) -> str | None:
        if self.path.exists() and self.path.stat().st_size:
            return file_hash(self.path)
        return None

    def _load(self, sample: Table) -> None:
        if not is_sample(sample):
            raise UsageError(f"{self.path} exists and is not a sample from `oneletter label`", "choose another name")
        added = self._columns_added_to(sample)
        if not self._columns and any(column.strip() for column in added):
            cause = f"{self.path} has the column {added[0]!r}, which would be read as part of the text"
            raise UsageError(cause, "name the text's columns with --column")
        self._layout = replace(self.source, columns=(*self.source.columns, *added))

        rows = list(labelled_rows(sample, self._questions, self._columns, partial=True))
        marks = marks_of(sample, [labelled.row for labelled in rows])
        labelled_ids = {name for labelled in rows for name in labelled.labels}
        check_sample_questions(sample, marks, {name: self._questions[name] for name in labelled_ids})
        recorded = dict(pair for mark in marks for pair in mark.asked)
        if recorded:
            self._asked = recorded | self._asked
        elif labelled_ids:  # nobody knows under which wording those labels were given
            self._asked = {}
        for mark, (row, state, labels) in zip(marks, rows, strict=True):
            item = self.make_item(sample, row, state, mark)
            item.labels = labels
            item.labellers = self._labellers_in(sample, row)
            self.items.append(item)
        self.items.sort(key=lambda item: item.mark.place)

    def _labellers_in(self, sample: Table, row: Row) -> dict[str, str]:
        labellers = {}
        for name in self._by_column:
            for index in sample.find_all(LABELLER + name):
                if row.text(index).strip():
                    labellers[name] = unguard(row.text(index).strip())
        return labellers

    def _columns_added_to(self, sample: Table) -> list[str]:
        """The columns that a person has put in the file, such as notes."""
        source_keys = set(column_keys(self.source.columns))
        our_names = {DRAWN} | {fold(prefix + name) for name in self._by_column for prefix in ("", LABELLER)}
        added = []
        for column, key in zip(sample.columns, column_keys(sample.columns), strict=True):
            if key not in source_keys and fold(column) not in our_names:
                added.append(column)
        return added


def _without_hidden_columns(source: Table, sample: Table | None) -> Table:
    """For states that are whole rows. A sample cannot mark a column as hidden, so it must not have one.

    If a sample that is under way has the hidden columns already, they stay in its states.
    """
    if not source.hidden:
        return source
    indexes = range(len(source.columns))
    if sample and set(column_keys(sample.columns)).issuperset(column_keys(source.columns)):
        return source.select(list(indexes))
    return source.select([index for index in indexes if index not in source.hidden])


def _as_shown(cell: Cell) -> Cell:
    return cell.shown() if isinstance(cell, Formatted) else cell
