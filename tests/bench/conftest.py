import json
from dataclasses import dataclass

import pytest

from tests.bench.kit import serving
from tests.support import commands


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `oneletter` in this process."""
    monkeypatch.delenv("SHIM_API_KEY", raising=False)

    def run(*arguments):
        status = commands.command(*arguments)
        return Finished(status, *capsys.readouterr())

    return run


@pytest.fixture
def peer():
    with serving() as peer:
        yield peer
