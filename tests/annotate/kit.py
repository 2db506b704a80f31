"""Tickets on four topics that the tiny encoder can tell apart, and a person who labels them."""

import csv
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from oneletter import cli
from oneletter.annotate.queue import LabelQueue
from oneletter.annotate.sample import Sample
from oneletter.annotate.sampling import open_source
from oneletter.progress import SILENT
from oneletter.schemas.questions_file import read_questions
from oneletter.tables.table import Hints
from tests.support.tiny_encoder import TOPICS, about

TEAM = {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(TOPICS)}
FILES = "--column text --questions q.json"


def text(number):
    return f"{about(TOPICS[number % 4], number, clear=0.9)} #{number}"


def truth(state):
    return TOPICS[int(state.rpartition("#")[2]) % 4]


def write(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def read(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def rewrite(path, rows):
    write(path, [list(rows[0]), *(row.values() for row in rows)])


def set_up(rows=1000, questions=None):
    write("t.csv", [("id", "text"), *((number, text(number)) for number in range(rows))])
    Path("q.json").write_text(json.dumps(questions or {"team": TEAM}))


def labelling(table="t.csv", out="out.csv", columns=("text",), **more):
    questions = read_questions(Path("q.json"))
    source, columns = open_source(Path(table), Hints(), columns, questions, SILENT)
    return LabelQueue(Sample(source, columns, questions, Path(out), **more))


def label(work, rows, label=truth):
    """Gives the states that were shown. The file is written once, since each label would rewrite it."""
    states = []
    with mock.patch.object(work.sample, "save"):
        for _ in range(rows):
            turn = work.next_assignment()
            states.append(turn.item.state)
            work.record(turn, label(states[-1]))
    work.sample.save()
    return states


def command(capsys, line):
    with pytest.raises(SystemExit) as ended:
        cli.main(line.split())
    out, err = capsys.readouterr()
    return SimpleNamespace(code=ended.value.code, out=out, err=err)
