"""Labelled rows from the user's tables: which of them may certify, and which belong together."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter

from oneletter.calibrate.groups import GroupFinder, IdColumns, Ids
from oneletter.calibrate.risk_control import LabelProgress
from oneletter.errors import Message, UsageError
from oneletter.files import digest
from oneletter.policy.profile import StateSchema, question_digest
from oneletter.policy.row_hashes import duplicate_key
from oneletter.schemas.levels import outcome_names
from oneletter.schemas.request import Question, Text
from oneletter.schemas.tags import by_column, tag_of, tag_sets
from oneletter.tables.labels import LabelledRow, UnknownLabels, labelled_rows
from oneletter.tables.layouts import (
    PROBABILITY,
    Mark,
    Suggestions,
    aligned,
    first_waiting,
    is_answered,
    is_review,
    is_sample,
    marks_of,
    reached_marks,
)
from oneletter.tables.table import Table, listed

NO_LABEL = "(skipped)"

_STAMP_CHARACTERS = 8


@dataclass(slots=True)
class Example:
    """One row's label for one question. A large table has millions, so they are kept small and quick to make."""

    state: Text
    label: str
    is_random: bool
    """Whether the row was drawn at random, and labelled by a person."""
    where: str
    """The file and the row, for messages."""
    certifying: bool = False
    """Whether `oneletter label` drew the row for the certificate's test."""
    ids: Ids = ()
    group: str = ""
    """A hash that is the same for rows that are not independent."""
    stands_for_group: bool = True
    key: str = ""
    """The state's digest. This and `duplicate_key` are worked out unless they are given."""
    duplicate_key: str = ""

    def __post_init__(self) -> None:
        if not self.key:
            self.key = digest(self.state)
            self.duplicate_key = duplicate_key(self.state)


@dataclass
class Dataset:
    """The examples for one question: one for every labelled row, with each group's together."""

    state_schema: StateSchema | None = None
    examples: list[Example] = field(default_factory=list)
    label_progress: LabelProgress | None = None
    """Set for a sample from `oneletter label`, which has fixed the certifying rows."""
    uncertifiable_reason: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def representatives(self) -> list[Example]:
        """One example for each group. These are independent, so a test counts them alone."""
        return [example for example in self.examples if example.stands_for_group]

    @property
    def largest_group(self) -> list[Example]:
        sizes = Counter(example.group for example in self.examples)
        largest = max(sizes, key=sizes.__getitem__)
        return [example for example in self.examples if example.group == largest]

    @property
    def conflicts(self) -> list[str]:
        """Where the same state has two labels."""
        first_by_state: dict[str, Example] = {}
        conflicts = []
        for example in self.examples:
            first = first_by_state.setdefault(example.duplicate_key, example)
            if example.label != first.label:
                conflicts.append(f"{example.where} against {first.where}")
        return conflicts


class _ExampleMaker:
    """Makes one table's examples. Those of one row share all that does not depend on the question."""

    def __init__(self, table: Table, ids: IdColumns) -> None:
        self._table = table
        self._ids = ids
        self._firsts: dict[int, Example] = {}  # by the identity of the row, which outlives this

    def make(self, labelled: LabelledRow, label: str, *, is_random: bool, certifying: bool = False) -> Example:
        row, state, _ = labelled
        first = self._firsts.get(id(row))
        if first is None:
            first = Example(state, label, is_random, self._table.where(row), ids=self._ids.of(row))
            self._firsts[id(row)] = first
        return Example(
            state,
            label,
            is_random,
            first.where,
            certifying,
            first.ids,
            key=first.key,
            duplicate_key=first.duplicate_key,
        )


def read_datasets(
    table: Table,
    reviews: Sequence[Table],
    questions: Mapping[str, Question],
    columns: Sequence[str],
    *,
    for_audit: bool = False,
    group: str | None = None,
    random_sample: bool = False,
) -> dict[str, Dataset]:
    """Each question's dataset, from a labelled table and any review files.

    An audit tests on every random row, and keeps a label that the question lacks. `group` names a column whose
    values link rows. `random_sample` is the user's word that a table which lacks an option was drawn at random.
    """
    unknown = UnknownLabels(questions, tolerated=for_audit)
    reviews = [aligned(review, table, columns, by_column(questions)) for review in reviews]
    rows = list(labelled_rows(table, questions, columns, unknown=unknown))
    reviewed = [list(labelled_rows(review, questions, columns, partial=True, unknown=unknown)) for review in reviews]
    if is_sample(table):
        check_sample_questions(table, marks_of(table, [labelled.row for labelled in rows]), questions)
    unknown.check()

    states = [row.state for row in rows if row.labels]
    schema = StateSchema.of(states, columns)
    maker = _ExampleMaker(table, IdColumns(table, group))
    review_makers = [_ExampleMaker(review, IdColumns(review, group, required=False)) for review in reviews]
    group_finder = GroupFinder()

    datasets = {}
    for name in questions:
        dataset = Dataset(schema)
        column = tag_of(questions[name]) or name
        labels_are_answers = is_answered(table, column)
        if not is_sample(table):
            is_random = not is_review(table) and not labels_are_answers
            _add_rows(dataset, name, rows, maker, is_random=is_random)
            if is_random and not for_audit and not random_sample:
                labels = [example.label for example in dataset.examples]
                dataset.uncertifiable_reason = _sign_of_partial_table(labels, outcome_names(questions[name]))
        elif for_audit:
            _add_sample_for_audit(dataset, name, table, rows, maker)
        else:
            _add_sample(dataset, name, table, rows, maker)
        for review, review_rows, review_maker in zip(reviews, reviewed, review_makers, strict=True):
            _add_review(dataset, name, review, review_rows, review_maker)

        for source, source_rows in [(table, rows), *zip(reviews, reviewed, strict=True)]:
            if not dataset.label_progress:
                dataset.notes += Suggestions(source).remarks(column, [labelled.row for labelled in source_rows])

        dataset.examples = _in_groups(dataset.examples, group_finder)

        held_back = held_back_note(name, table, rows)
        if held_back:
            dataset.notes.append(held_back)
        if all(example.certifying for example in dataset.examples):
            if held_back:
                raise UsageError(held_back.removesuffix("."))
            cause = f"{table.path} has no labels for the question {name!r}"
            raise UsageError(cause, "fill in its column, or drop it")
        if labels_are_answers:
            dataset.uncertifiable_reason = Message(
                "these labels are a model's own answers (the column {name} is beside them), "
                "which cannot show how often it is wrong; have people label a sample with `oneletter label`, "
                "or use {match} for agreement with the model",
                name=listed([column + PROBABILITY]),
            )
        datasets[name] = dataset
    return datasets


def sample_stamp(questions: Mapping[str, Question]) -> dict[str, str]:
    """What a sample records of its questions: a short digest under each id."""
    return {name: question_digest(question)[:_STAMP_CHARACTERS] for name, question in questions.items()}


def check_sample_questions(sample: Table, marks: Sequence[Mark], questions: Mapping[str, Question]) -> None:
    """Refuse labels that were given under other wording or options. A sample from 0.1 does not know its questions."""
    current = sample_stamp(questions)
    for mark in marks:
        for name, stamp in mark.asked:
            if current.get(name, stamp) != stamp:
                cause = f"{sample.path} was labelled under another wording or other options of the question {name!r}"
                raise UsageError(cause, "give the question as it was, or draw a new sample for this one")

    # A cell says no to every tag that it leaves out, which would include one that the person was never shown.
    asked = {name for mark in marks for name, _ in mark.asked}
    for column, tags in tag_sets(questions).items():
        added = [name for name, question_id in tags.ids.items() if question_id not in asked]
        if added and any(name.startswith(f"{column}.") for name in asked):
            cause = f"{sample.path} was labelled before {column!r} had {listed(added)}"
            raise UsageError(cause, "put new tags in a question of their own, or draw a new sample")


def _add_rows(
    dataset: Dataset, name: str, rows: Sequence[LabelledRow], maker: _ExampleMaker, *, is_random: bool
) -> None:
    for labelled in rows:
        if name in labelled.labels:
            dataset.examples.append(maker.make(labelled, labelled.labels[name], is_random=is_random))


def _add_review(dataset: Dataset, name: str, review: Table, rows: Sequence[LabelledRow], maker: _ExampleMaker) -> None:
    if dataset.label_progress:
        dataset.notes.append(
            f"{review.path} is not used: with it, this would be a second try at the same test. "
            "Add it to the sample with `oneletter label --review`, and it counts from the next test."
        )
    else:
        _add_rows(dataset, name, rows, maker, is_random=False)


def _add_sample(dataset: Dataset, name: str, table: Table, rows: Sequence[LabelledRow], maker: _ExampleMaker) -> None:
    """Add the rows of a sample from `oneletter label` that its largest complete test may use."""
    reached = reached_rows(name, table, rows)
    progress = LabelProgress.of([mark for mark, _ in reached])
    used = [(mark, labelled) for mark, labelled in reached if progress.uses(mark)]

    skipped = 0
    for mark, labelled in used:
        certifying = progress.certifies(mark)
        if name not in labelled.labels:
            if not certifying:
                continue
            skipped += 1
        is_random = mark.purpose != "picked"
        label = labelled.labels.get(name, NO_LABEL)
        dataset.examples.append(maker.make(labelled, label, is_random=is_random, certifying=certifying))
    _note_skipped(dataset, skipped)

    dataset.label_progress = progress
    if not progress.ahead:
        return
    labels_needed = progress.labels_to(progress.ahead)
    if not progress.until:
        dataset.uncertifiable_reason = f"the first test is after about {labels_needed:,} more labels"
        if held_back_note(name, table, rows):
            dataset.uncertifiable_reason = "no test runs past a row that still waits for its label"
    elif len(used) < len(reached):
        dataset.notes.append(
            f"Rows that wait for the next test: {len(reached) - len(used):,}. It is after about "
            f"{labels_needed:,} more labels, and until then the result stays the same."
        )


def _add_sample_for_audit(
    dataset: Dataset, name: str, table: Table, rows: Sequence[LabelledRow], maker: _ExampleMaker
) -> None:
    skipped = 0
    for mark, labelled in reached_rows(name, table, rows):
        if mark.purpose == "picked":
            continue
        if name not in labelled.labels:
            skipped += 1
        label = labelled.labels.get(name, NO_LABEL)
        dataset.examples.append(maker.make(labelled, label, is_random=True))
    _note_skipped(dataset, skipped)


def reached_rows(name: str, table: Table, rows: Sequence[LabelledRow]) -> list[tuple[Mark, LabelledRow]]:
    """The rows of a sample that labelling has come to, as `reached_marks` finds them."""
    by_mark, labelled = _marked_rows(name, table, rows)
    return [(mark, by_mark[mark]) for mark in reached_marks(name, list(by_mark), labelled)]


def held_back_note(name: str, table: Table, rows: Sequence[LabelledRow]) -> str | None:
    """What to tell the user, if a sample has labels that come after a row that still waits for its own."""
    if not is_sample(table):
        return None
    by_mark, labelled = _marked_rows(name, table, rows)
    waiting = first_waiting(name, by_mark, labelled)
    if waiting is None or waiting > max(labelled, default=0):
        return None
    row = next(found.row for mark, found in by_mark.items() if mark.place == waiting)
    later = sum(place > waiting for place in labelled)
    return (
        f"{table.where(row)} still waits for its label, so the labels after it are not used yet: {later:,}. "
        "Label or skip that row with `oneletter label`."
    )


def _marked_rows(name: str, table: Table, rows: Sequence[LabelledRow]) -> tuple[dict[Mark, LabelledRow], set[int]]:
    """A sample's rows by their marks, and the places at which the question has a label."""
    by_mark = dict(zip(marks_of(table, [labelled.row for labelled in rows]), rows, strict=True))
    return by_mark, {mark.place for mark, labelled in by_mark.items() if name in labelled.labels}


def _note_skipped(dataset: Dataset, count: int) -> None:
    if count:
        dataset.notes.append(f"Skipped rows in the test, on which any answer counts as wrong: {count}.")


# Groups


def _in_groups(examples: Sequence[Example], finder: GroupFinder) -> list[Example]:
    """The examples in the order of their groups' hashes, which is as good as shuffled, however the table is sorted.

    A hash chooses the row that stands for a group, among its most trusted rows. To take the commonest label instead
    would hide the hard rows.
    """
    groups = finder.find(
        [example.key for example in examples],
        [example.state for example in examples],
        [example.ids for example in examples],
    )
    members = defaultdict(list)
    for example, group in zip(examples, groups, strict=True):
        example.group = group
        members[group].append(example)

    ordered = []
    for group in sorted(members):
        first, *others = _most_trusted_first(members[group])
        for example in others:
            example.stands_for_group = False
        ordered += [first, *others]
    return ordered


def _most_trusted_first(members: list[Example]) -> list[Example]:
    if len(members) == 1:
        return members
    ranked = []
    copies: Counter[tuple[str, str, str]] = Counter()
    for example in members:
        row = (example.group, example.key, example.label)
        copies[row] += 1
        lot = digest([row, copies[row]])
        ranked.append(((not example.certifying, not example.is_random, lot), example))
    ranked.sort(key=itemgetter(0))
    return [example for _, example in ranked]


# Tables that are no random sample

_ROWS_OF_A_COMMON_OPTION = 5
_LEAST_EXPECTED_CHANGES = 10


def _sign_of_partial_table(labels: Sequence[str], names: Mapping[str, str]) -> str | None:
    """Why a table that lacks an option may not be a random sample. `labels` are in the order of its rows."""
    counts = Counter(labels)
    missing = [name for outcome, name in names.items() if outcome not in counts]
    if not missing or len(counts) < 2:  # one label certifies nothing in any case
        return None
    if _come_in_runs(labels):
        sign = "the labels come in runs, so this may be the top of a sorted file"
    elif min(counts.values()) >= _ROWS_OF_A_COMMON_OPTION:
        sign = "every other option has five rows or more, so the table may be cut short, or older than the question"
    else:
        return None
    return Message(
        "no row is labelled {missing}, and {sign}; label rows drawn at random from all of today's traffic, "
        "or give {random_sample} if these are such rows",
        missing=listed(missing),
        sign=sign,
    )


def _come_in_runs(labels: Sequence[str]) -> bool:
    """Whether the label changes from one row to the next under half as often as it would in a shuffled table."""
    changes = sum(label != following for label, following in pairwise(labels))
    expected = len(labels) - sum(count**2 for count in Counter(labels).values()) / len(labels)
    return expected >= _LEAST_EXPECTED_CHANGES and changes < expected / 2
