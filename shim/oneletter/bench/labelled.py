"""A labelled table as tasks: one for each label that a row has."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from oneletter.bench.tasks import Task, read_tasks
from oneletter.errors import UsageError
from oneletter.tables.labels import Labels
from oneletter.tables.read import open_table
from oneletter.tables.state import States, check_labelled, is_blank
from oneletter.tables.table import Hints
from oneletter.wire.questions import read_questions
from oneletter.wire.request import Question, Score


def labelled_tasks(
    path: Path, questions: Mapping[str, Question], columns: Sequence[str], hints: Hints
) -> tuple[list[Task], int]:
    """The tasks, whose ids name the row and the question, and how many label cells were empty."""
    table = open_table(path, hints, expect=[*columns, *questions])
    states, labels = States(table, columns, questions=questions), Labels(table, questions)
    if leak := {table.index(name) for name in columns} & {table.index(name) for name in questions}:
        raise UsageError(f"--column {table.columns[min(leak)]!r} holds the labels", "name the column with the text")
    asked = {name: question.model_dump(exclude_none=True) for name, question in questions.items()}
    tasks, empty = [], 0
    for row in table.rows():
        state, gold = states.of(row), labels.of(row)
        if gold and is_blank(state):
            raise UsageError(f"{table.where(row)}: the row has a label and no text", "fill it in, or delete the row")
        if gold:
            check_labelled(state, table.where(row))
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
            raise UsageError("a labelled table needs --questions, the file that says what to ask about each row")
        return read_tasks(files), 0
    if len(files) != 1:
        raise UsageError("with --questions, --tasks names one labelled table")
    return labelled_tasks(files[0], read_questions(questions), columns, hints)
