import csv
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.batch.stub import serving
from tests.support.commands import command

QUESTIONS = {
    "team": {"type": "choice", "criteria": {"billing": None, "sales": None}},
    "urgent": {"type": "noul", "instructions": "Is it urgent?"},
    "mood": {"type": "score", "criteria": ["calm", "cross", "angry"]},
}


class Desk:
    """A folder with a table and questions in it, and the command that puts them to the stub."""

    def __init__(self, stub, capsys):
        self.stub = stub
        self._capsys = capsys
        Path("q.json").write_text(json.dumps(QUESTIONS))

    def table(self, texts, header=("id", "text")):
        with Path("in.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *((f"{number:04}", text) for number, text in enumerate(texts))])

    def arguments(self, *extra, table="in.csv", out="out.csv", column="text", endpoint=True):
        server = ["--endpoint", self.stub.url] if endpoint else []
        state = ["--column", column] if column else []
        return ["batch", table, "--questions", "q.json", "--out", out, *state, *server, *extra]

    def run(self, *extra, **named):
        status = command(*self.arguments(*extra, **named))
        printed = self._capsys.readouterr()
        return SimpleNamespace(code=status, out=printed.out, err=printed.err)

    def rows(self, name="out.csv"):
        with Path(name).open(newline="") as file:
            return list(csv.DictReader(file))

    def files(self):
        return {path.name for path in Path().iterdir()} - {"in.csv", "q.json"} - self._lock()

    def _lock(self):
        """A journal's lock file may stay for as long as the journal does."""
        return {".out.csv.journal.lock"} if Path("out.csv.journal").exists() else set()


@pytest.fixture
def desk(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with serving() as stub:
        yield Desk(stub, capsys)


@pytest.fixture
def merge(capsys):
    def run(*arguments, out="merged.csv"):
        status = command("merge", *arguments, "--questions", "q.json", "--out", out)
        return status, "".join(capsys.readouterr())

    return run
