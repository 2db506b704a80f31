"""Rows over the context, against the real readout on the fake vLLM."""

import csv
import json
from pathlib import Path

import pytest

import oneletter
from oneletter.batch.checkpoint import Checkpoint
from tests.support.asking import QUEUE
from tests.support.commands import command

TEXTS = ["billing", "word " * 9000 + "refund", "None of these, or the state does not say refund"]


@pytest.fixture
def batch(tmp_path, monkeypatch, capsys, fake_url):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text("\n".join(["text", *(f'"{text}"' for text in TEXTS)]))
    Path("q.json").write_text(json.dumps({"queue": QUEUE}))

    def run(*flags):
        command("batch", "in.csv", "--questions", "q.json", "--out", "out.csv", "--vllm", fake_url, *flags)
        return "".join(capsys.readouterr())

    return run


def written():
    return list(csv.DictReader(Path("out.csv").read_text().splitlines()))


def test_a_long_row_is_an_error_unless_truncating_is_asked_for(batch, fake_url):
    batch()
    assert "max_tokens_exceeded" in written()[1]["error"] and "omitted_tokens" not in written()[1]
    assert json.loads(batch("--truncate", "--dry-run", "--json"))["misfits"] == []
    assert "on their start and end: 1." in batch("--truncate")
    short, long, _ = written()
    assert (short["omitted_tokens"], long["queue"], long["error"]) == ("0", "refund", "")
    assert 800 < int(long["omitted_tokens"]) < 1200
    with oneletter.connect(vllm=fake_url, progress=False) as decider:
        whole, cut = (decider.label([{"text": TEXTS[1]}], "q.json", truncate=wish)[0] for wish in (False, True))
    assert "max_tokens_exceeded" in whole["error"]
    assert (cut["queue"], cut["omitted_tokens"]) == ("refund", int(long["omitted_tokens"]))


@pytest.mark.parametrize(("first", "then"), [([], ["--truncate"]), (["--truncate"], [])])
def test_one_table_does_not_mix_the_two(batch, monkeypatch, first, then):
    monkeypatch.setattr(Checkpoint, "finish", lambda _: None)  # as if it were killed
    batch(*first)
    assert "--restart" in batch(*then)
    assert "Resuming: 3 of 3" in batch(*first)


def test_a_row_that_is_none_of_these_goes_to_review(batch, monkeypatch):
    monkeypatch.setenv("SHIM_NONE_OF_THESE", "true")
    assert json.loads(batch("--review", "review.csv", "--json"))["for_review"] == 2  # with the one that is too long
    assert float(written()[2]["queue_probability"]) < 0.001
