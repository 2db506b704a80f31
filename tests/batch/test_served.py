"""The command against the real readout, behind a server and in its own process, with the fake vLLM as the engine."""

import csv
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from oneletter.schemas.questions_file import read_questions
from tests.support import commands
from tests.support.servers import ROOT, free_port


@pytest.fixture
def batch(tmp_path, monkeypatch, capsys):
    """Runs the first command of docs/batch.md, with these flags in place of its --endpoint."""
    shutil.copytree(ROOT / "assets" / "examples", tmp_path / "assets" / "examples")
    monkeypatch.chdir(tmp_path)
    command = re.search(r"```sh\noneletter (.*?)```", (ROOT / "docs" / "batch.md").read_text("utf-8"), re.DOTALL)[1]
    *arguments, flag, _ = shlex.split(command.replace("\\\n", ""))
    assert flag == "--endpoint"

    def run(*flags):
        status = commands.command(*arguments, *flags, "--json")
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    return run


def answered():
    with Path("answered.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_table_gets_the_answers_and_token_counts_of_single_requests(batch, shim, shim_url, fake_url):
    batch("--vllm", fake_url)
    in_process = answered()
    batch("--endpoint", shim_url)
    assert answered() == in_process and [row["id"] for row in in_process] == ["00417", "00418", "00419", "00420"]
    questions = {name: each.model_dump() for name, each in read_questions(Path("assets/examples/tickets.yaml")).items()}
    tokens = 0
    for row in in_process:
        reply = shim.post("/v1/systemone", json={"state": row["text"], "questions": questions}).json()
        team = reply["answers"]["team"]
        assert row["team"] == team["choice"]
        assert float(row["team_probability"]) == pytest.approx(team["probabilities"][team["choice"]], abs=1e-6)
        tokens += reply["usage"]["input_tokens"]
    assert batch("--endpoint", shim_url, "--dry-run")["input_tokens"] == tokens


def test_a_relayed_model_answers_a_table_but_has_no_dry_run(desk, monkeypatch):
    models = {"far": {"kind": "systemone", "url": desk.stub.url}}
    Path("backends.json").write_text(json.dumps({"version": 1, "models": models}))
    monkeypatch.setenv("SHIM_BACKENDS", "backends.json")
    desk.table(["last"])
    refused = desk.run("--dry-run", endpoint=False)
    assert refused.code == 2 and "cannot count" in refused.err
    assert desk.run("--model", "far", endpoint=False).code == 0
    assert desk.rows()[0]["team"] == "sales"


def test_the_rows_that_a_dry_run_names_are_those_that_fail(batch, shim_url, fake):
    with Path("assets/examples/tickets.csv").open("a") as file:
        file.write(f"00421,2026-03-04,{'word ' * 9000}\n")
    assert [misfit["row"] for misfit in batch("--endpoint", shim_url, "--dry-run")["misfits"]] == [7]
    assert not fake.reads()
    batch("--endpoint", shim_url)
    assert ["max_tokens_exceeded" in row["error"] for row in answered()] == [False] * 4 + [True]


def test_it_says_so_before_loading_a_model_beside_a_running_server(desk, shim, monkeypatch):
    desk.table(["hello"])
    for port, told in ((shim.base_url.port, True), (free_port(), False)):
        monkeypatch.setenv("SHIM_PORT", str(port))
        monkeypatch.setitem(sys.modules, "oneletter.engines.embedded.model", None)  # as if torch were missing
        assert (f"--endpoint http://127.0.0.1:{port}" in desk.run(endpoint=False).err) == told
