"""Tasks, each with its question and its gold answer: from JevBench task files, or from a labelled table."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, cast

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator

from oneletter.errors import Message, UsageError, printable
from oneletter.files import expanded
from oneletter.jsonl import amend, in_bulk, read_lines
from oneletter.progress import Progress
from oneletter.schemas.levels import level_words
from oneletter.schemas.questions_file import read_questions
from oneletter.schemas.request import Probability, Question, Score, Text
from oneletter.schemas.tags import by_column
from oneletter.tables.labels import labelled_rows
from oneletter.tables.read import open_table
from oneletter.tables.table import Hints

QuestionType = Literal["noul", "choice", "score"]
Tags = dict[str, str | int]

TYPES: tuple[QuestionType, ...] = ("noul", "choice", "score")
PUBLIC_231 = "dc3995d8ae1e2fc8e81ce38431add509eb8bb39b85aadfd0c7c32079382dde51"
PUBLIC_FILES = {
    "231df3c2c8e88a1a8c137ebe85de96ba70fabd330849098ac7b3c52c70b7172b": "easy",
    "5c2414edb3006b8bfcb70fda433f0f9ca015759433849f8d3104328a1f7c4180": "standard",
    "89e9e6becb33ed88c1de7d42dcc87531b2fb64cfaef4e1986faf7c37b3f80ebb": "hard",
}
_TIERS = {"easy": "easy", "original": "standard", "standard": "standard", "judge": "judge", "hard": "hard"}
_ANSWER_KEYS = {"expected", "label", "ground_truth", "answer_key"}
_GOLD_PROBS = TypeAdapter(dict[str, Probability])
_TAGS = TypeAdapter(Tags)
_SORTED = json.JSONEncoder(sort_keys=True)


def check_labels(kind: QuestionType, labels: Sequence[str], expected: str | int | None) -> None:
    """Raise ValueError unless these are the labels of such a question, and the gold answer is one of them."""
    if not labels or len(set(labels)) < len(labels):
        raise ValueError("labels must be a list of different names")
    if kind == "noul" and sorted(labels) != ["no", "yes"]:
        raise ValueError('the labels of a noul question are "no" and "yes"')
    if kind == "score" and set(labels) != set(map(str, range(len(labels)))):
        raise ValueError('the labels of a score question are "0", "1" and so on')
    if expected is not None and str(expected) not in labels:
        raise ValueError("expected is not one of the labels")


class Task(BaseModel, frozen=True, strict=True):
    """The harness's nine fields. `question` and `provenance` stay as they were written: they are sent and hashed so."""

    id: str = Field(min_length=1)
    family: str
    state: Text
    question: dict[str, Any]
    labels: list[str]
    expected: str | int | None = None
    split: Literal["public", "private"]
    group: str | None = None
    provenance: dict[str, Any] | None = None
    tier: str | None = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.question.get("type") not in TYPES:
            raise ValueError("question.type must be noul, choice or score")
        check_labels(self.type, self.labels, self.expected)
        criteria = self.question.get("criteria")
        if self.type == "choice" and isinstance(criteria, dict) and set(criteria) != set(self.labels):
            raise ValueError("labels must be the names in question.criteria")
        if self.type == "score" and isinstance(criteria, list) and len(criteria) != len(self.labels):
            raise ValueError("there must be one label for each level in question.criteria")
        if self.gold_probs and not set(self.gold_probs) <= set(self.labels):
            raise ValueError("provenance.gold_probs names something that is not a label")
        return self

    @property
    def type(self) -> QuestionType:
        return cast(QuestionType, self.question["type"])

    @property
    def levels(self) -> dict[str, str] | None:
        """For a score, each label's words. A question that a server would refuse has none."""
        if self.type != "score":
            return None
        try:
            return level_words(Score(criteria=self.question.get("criteria", [])))
        except ValidationError:
            return None

    @property
    def excluded(self) -> bool:
        return bool((self.provenance or {}).get("exclude_reason"))

    @property
    def gold_probs(self) -> dict[str, float] | None:
        given = (self.provenance or {}).get("gold_probs")
        try:
            return _GOLD_PROBS.validate_python(given) if given else None
        except ValidationError:
            raise ValueError("provenance.gold_probs must map labels to probabilities") from None

    @property
    def tags(self) -> Tags:
        """What a report groups by. This field of the provenance is ours, so tags of another shape are ignored."""
        given = (self.provenance or {}).get("tags")
        try:
            return _TAGS.validate_python(given) if given else {}
        except ValidationError:
            return {}

    @property
    def state_hash(self) -> str:
        """Tells two items with one id apart, in files that hold none of their text."""
        return hashlib.sha256(_SORTED.encode(self.state).encode()).hexdigest()[:12]

    def to_line(self, *, sort_keys: bool = False) -> str:
        record = self.model_dump() | {"provenance": self.provenance or {}}
        return json.dumps(record, sort_keys=sort_keys, ensure_ascii=False)


def dataset_hash(tasks: Iterable[Task]) -> str:
    """The harness's hash, which is blind to the order of items and of options."""
    digest = hashlib.sha256()
    for line in sorted(task.to_line(sort_keys=True) for task in tasks):
        digest.update(f"{line}\n".encode())
    return digest.hexdigest()


def recognise(data_hash: str, file_hashes: Sequence[str] = ()) -> str | None:
    """The name of JevBench's public items, if these are all of them or whole files of them."""
    if data_hash == PUBLIC_231:
        return "JevBench public 231"
    tiers = [PUBLIC_FILES.get(file_hash, "") for file_hash in file_hashes]
    if tiers and all(tiers):
        return f"JevBench public, {' and '.join(tiers)} only"
    return None


def tier_of(task_id: str) -> str | None:
    prefix, dash, _ = task_id.partition("-")
    return _TIERS.get(prefix) if dash else None


def task_paths(values: Iterable[str]) -> list[Path]:
    """What `--tasks` names: files, lists of them with commas between, or folders of .jsonl files."""
    names = []
    for value in values:
        if Path(value).exists():
            names.append(value)
        else:
            names += value.split(",")
    files = []
    for name in names:
        if not name.strip():
            continue
        path = expanded(name.strip())
        if path.is_dir():
            files += sorted(path.glob("*.jsonl")) or [path]  # an empty folder is refused when it is read
        else:
            files.append(path)
    return files


@in_bulk()
def read_tasks(paths: Sequence[Path]) -> list[Task]:
    """Every item of the files, in order. A task has no tier of its own: its file's name, or else its id, gives one."""
    tasks: list[Task] = []
    seen: dict[str, str] = {}
    for path in paths:
        before, named_tier = len(tasks), _TIERS.get(path.stem.lower())
        for line in read_lines(path):
            task = line.parse(Task, "a JevBench task")
            if task.id in seen:
                raise line.error(f"duplicate id {printable(task.id)}, first seen at {seen[task.id]}")
            if isinstance(task.state, dict) and not _ANSWER_KEYS.isdisjoint(task.state):
                key = min(_ANSWER_KEYS.intersection(task.state))
                raise line.error(f"the state has the key {key!r}, which could give the answer away; rename it")
            seen[task.id] = f"{path}:{line.number}"
            tasks.append(amend(task, tier=task.tier or named_tier or tier_of(task.id)))
        if len(tasks) == before:
            raise UsageError(f"{path}:1: the file is empty; it should hold one task a line")
    if not tasks:
        raise UsageError(Message("{tasks} names no file"))
    return tasks


def tasks_by_id(values: Sequence[str]) -> dict[str, Task] | None:
    """The items that an optional `--tasks` names."""
    if not values:
        return None
    return {task.id: task for task in read_tasks(task_paths(values))}


def labelled_tasks(
    path: Path, questions: Mapping[str, Question], columns: Sequence[str], hints: Hints
) -> tuple[list[Task], int]:
    """The tasks, whose ids name the row and the question, and how many label cells were empty."""
    table = open_table(path, hints, expect=[*columns, *by_column(questions)], progress=Progress())
    asked = {name: question.model_dump(exclude_none=True) for name, question in questions.items()}
    tasks, empty = [], 0
    for row, state, gold in labelled_rows(table, questions, columns):
        empty += len(questions) - len(gold)
        tasks += [
            Task(
                id=f"row-{row.number}:{name}",
                family=name,
                state=state,
                question=asked[name],
                labels=list(questions[name].outcomes),
                expected=int(label) if isinstance(questions[name], Score) else label,
                split="private",
            )
            for name, label in gold.items()
        ]
    if not tasks:
        raise UsageError(f"{path} has no labelled rows", "put the right answers in a column named after each question")
    return tasks, empty


def open_tasks(
    files: Sequence[Path], questions: Path | None, columns: Sequence[str], hints: Hints
) -> tuple[list[Task], int]:
    """What `--tasks` names: task files, or with `--questions` a labelled table. Also counts its empty label cells."""
    if questions is None:
        if columns or any(file.suffix.lower() in (".csv", ".tsv", ".xlsx") for file in files):
            raise UsageError(
                Message("a labelled table needs {questions}, the file that says what to ask about each row")
            )
        return read_tasks(files), 0
    if len(files) != 1:
        raise UsageError(Message("with {questions}, {tasks} names one labelled table"))
    return labelled_tasks(files[0], read_questions(questions), columns, hints)
