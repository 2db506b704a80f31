"""Work that the first release left unfinished on SmolLM2-135M goes on in its wording, though the default has moved.

One question has options named by a letter and the other has 28, so today's wording would read both differently.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest

from tests.support import commands
from tests.support.servers import ROOT, client, running_shim

pytestmark = pytest.mark.model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RELEASED = "28c9011f918b34b9"
TABLE = ["rows.csv", "--questions", "questions.json", "--column", "text"]


@pytest.fixture(scope="module")
def url():
    with running_shim(model=MODEL, dtype="float32") as url, client(url) as shim:
        card = shim.get("/health").json()
        assert card["fingerprint"] != card["wordings"]["v1"] == RELEASED
        yield url


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "tests/samples/af535a3/smollm2/unfinished", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def command(*arguments, code=0):
        status = commands.command(*arguments)
        printed = capsys.readouterr()
        assert status == code, printed.err
        return printed.err

    return command


@pytest.fixture
def run(url, command):
    return lambda *arguments: command(*arguments, "--endpoint", url)


def lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_a_cut_off_batch_ends_with_the_table_that_the_release_wrote(run):
    whole = Path("answered.csv").rename("whole.csv")
    assert "3 of 6" in run("batch", *TABLE, "--prefix", "ai_", "--out", "answered.csv")
    then, now = (csv.DictReader(path.read_text().splitlines()) for path in (whole, Path("answered.csv")))
    for old, new in zip(then, now, strict=True):
        for column in ("ai_lettered", "ai_long"):
            assert new[column] == old[column]
            assert float(new[f"{column}_probability"]) == pytest.approx(float(old[f"{column}_probability"]), abs=0.002)


def test_a_reads_file_gets_only_its_missing_reads_and_they_are_the_releases(run):
    whole = lines("reads.jsonl")
    Path("reads.jsonl").write_text("".join(json.dumps(line) + "\n" for line in whole[:-4]))
    run("calibrate", *TABLE, "--steps", "read", "--max-error", "0.2", "--out", "p.json", "--reads", "reads.jsonl")
    then, now = ([line for line in each if line.get("logprobs")] for each in (whole, lines("reads.jsonl")))
    made = {(read["row"], read["asked"]): read["logprobs"] for read in now}
    assert len(now) == len(then) == 12
    for read in then:
        assert made[read["row"], read["asked"]] == pytest.approx(read["logprobs"], abs=0.01)
    assert json.loads(Path("p.json").read_text())["fingerprint"] == RELEASED


def test_a_bench_run_resumes_under_its_fingerprint_and_a_new_one_does_not(run):
    for results in ("bench.jsonl", "new.jsonl"):
        run("bench", "--tasks", "tasks.jsonl", "--results", results)
    assert [(row["fingerprint"], row["usage"]["x_reads"]) for row in lines("bench.jsonl")] == [(RELEASED, 1)] * 2
    assert [(row["fingerprint"] == RELEASED, row["usage"]["x_reads"]) for row in lines("new.jsonl")] == [(False, 4)] * 2


def test_a_batch_that_loads_its_own_model_resumes_in_floating_point(command, monkeypatch):
    monkeypatch.setenv("SHIM_MODEL", MODEL)
    Path("answered.csv").unlink()
    assert "3 of 6" in command("batch", *TABLE, "--prefix", "ai_", "--out", "answered.csv")


def test_a_server_in_eight_bits_continues_none_of_it_and_each_job_says_how_to(command):
    with running_shim(model=MODEL, device="cpu") as url, client(url) as shim:
        if not shim.get("/health").json()["traits"]:
            pytest.skip("x86 only")
        calibrate = ["calibrate", *TABLE, "--steps", "read", "--max-error", "0.2", "--out", "p.json"]
        for arguments, code in [
            (["batch", *TABLE, "--prefix", "ai_", "--out", "answered.csv"], 2),
            (["bench", "--tasks", "tasks.jsonl", "--results", "bench.jsonl"], 2),
            ([*calibrate, "--reads", "reads.jsonl"], 0),
        ]:
            assert "--dtype float" in command(*arguments, "--endpoint", url, code=code)
