import json

import pytest

from tests.bench.kit import agreeable, read_lines, task, write_lines

CARD = {"limits": {"questions": 9, "options": 9, "levels": 9}, "engine": "vllm", "read": "exact", "traits": {}}


def run(command, peer, tmp_path, *flags):
    tasks = write_lines(tmp_path / "tasks.jsonl", [task(name) for name in "abc"])
    finished = command("bench", "--tasks", tasks, "--results", tmp_path / "run.jsonl", "--endpoint", peer.url, *flags)
    return finished, json.loads((tmp_path / "run.manifest.json").read_text())


def test_the_manifest_holds_the_card_of_the_model_that_was_asked(command, peer, tmp_path):
    peer.pages["/health"] = CARD | {"model": "default", "fingerprint": "d", "other_models": ["x"]}
    peer.pages["/health?model=x"] = CARD | {"model": "x", "fingerprint": "f"}
    _, manifest = run(command, peer, tmp_path, "--model", "x")
    assert (manifest["server"]["model"], manifest["fingerprint"]) == ("x", "f")


@pytest.mark.parametrize("then", ["two", None])
def test_a_run_stops_where_another_profile_answers_or_none(command, peer, tmp_path, then):
    peer.pages["/health"] = CARD | {"model": "peer", "fingerprint": "f", "settings": {"profile": "one"}}
    peer.answer = lambda request: agreeable(request, x_profile="one" if len(peer.requests) < 3 else then)
    _, manifest = run(command, peer, tmp_path)
    assert (manifest["stopped"], len(read_lines(tmp_path / "run.jsonl"))) == ("the server's profile changed", 2)


def test_a_raw_run_follows_no_profile_and_goes_on(command, peer, tmp_path):
    peer.pages["/health"] = CARD | {"model": "peer", "fingerprint": "f", "settings": {"profile": "one"}}
    peer.answer = agreeable
    _, manifest = run(command, peer, tmp_path, "--options", '{"raw": true}')
    assert (manifest["stopped"], manifest["n_attempted"]) == (None, 3)
