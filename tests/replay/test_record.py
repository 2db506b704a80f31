import contextlib
import json
import stat
from concurrent.futures import ThreadPoolExecutor

import httpx

from oneletter.replay import Log
from oneletter.schemas.log import VERSION, LogEntry
from tests.support.asking import QUEUE, STATE, decide, post, request
from tests.support.commands import command
from tests.support.servers import client, eventually, shim_process


def lines(log):
    return [json.loads(line) for line in log.read_bytes().splitlines()]


def test_it_keeps_the_request_the_reply_and_the_fingerprint_but_no_key(start_shim, log):
    shim = start_shim(record=log, api_key="sesame")
    asked = request({"note": None, "text": "line\nbreak \u2028 é"}, queue=QUEUE)
    headers = {"Authorization": "Bearer sesame"}
    response = shim.post("/v1/systemone", json=asked, headers=headers)
    (line,) = lines(log)
    assert (line["id"], line["route"]) == (response.headers["x-request-id"], "/v1/systemone")
    assert {name: line["request"][name] for name in asked} == asked
    assert line["reply"] == response.json()
    assert line["reply"]["x_fingerprint"] == shim.get("/health", headers=headers).json()["fingerprint"]
    assert "sesame" not in log.read_text(encoding="utf-8")


def test_every_dialect_is_recorded_and_no_refusal(recording, log):
    bodies = {
        "/v1/score": {"text": STATE, "answers": ["a", "b"]},
        "/v1/evaluate": {"evidence": STATE, "answer": "Yes."},
        "/v1/decisions": {"input": STATE, "questions": [{"type": "predicate", "instructions": "Late?"}]},
    }
    for route, body in bodies.items():
        assert post(recording, body, route).status_code == 200
    assert post(recording, request(" word" * 9000)).status_code == 422
    assert [record.route for _, record in Log(log)] == list(bodies)


def test_only_its_owner_can_read_it_even_after_a_chmod_or_a_move(recording, log):
    for meddle in (lambda: None, lambda: log.chmod(0o644), lambda: log.rename(log.with_suffix(".1"))):
        meddle()
        decide(recording, request())
        assert stat.S_IMODE(log.stat().st_mode) == 0o600
    assert (len(lines(log.with_suffix(".1"))), len(lines(log))) == (2, 1)


def test_a_line_cut_anywhere_costs_no_other(recording, log):
    decide(recording, request("é語 \\ 1.5e-3"))
    whole = log.read_bytes()
    log.write_bytes(b"".join(whole[:end] + b"\n" for end in range(1, len(whole) - 1)) + whole[:40])
    decide(recording, request())
    found = Log(log)
    assert (found.count, len(found.cut_lines)) == (1, len(whole) - 1)


def test_a_decision_that_cannot_be_recorded_is_not_given_out(recording, log):
    log.mkdir()
    response = post(recording, request())
    assert response.status_code == 503 and "decision log" in response.text


def test_a_file_that_is_not_a_log_is_left_alone_and_stops_the_start(log, fake_url, capsys):
    log.write_text("notes\n")
    log.chmod(0o644)
    for path, cause in ((log, "holds something else"), (log.parent / "no" / "log", "No such file")):
        status = command("serve", "--vllm", fake_url, "--port", "0", "--record", path)
        assert status and cause in capsys.readouterr().err
    assert (log.read_text(), stat.S_IMODE(log.stat().st_mode)) == ("notes\n", 0o644)


def test_every_reply_that_was_sent_survives_a_kill(fake_url, log):
    """Two servers share the log, as workers do."""
    sent = []

    def ask_until_it_dies(url):
        with client(url) as shim, contextlib.suppress(httpx.TransportError):
            while True:
                response = post(shim, request("long" * 3000))
                assert response.status_code == 200
                sent.append((url, response.headers["x-request-id"]))

    arguments = ("--vllm", fake_url, "--record", str(log))
    with ThreadPoolExecutor(4) as pool, shim_process(*arguments) as one, shim_process(*arguments) as other:
        callers = [pool.submit(ask_until_it_dies, server.url) for server in (one, other) * 2]
        eventually(lambda: len(sent) > 30 and len(dict(sent)) == 2)
        for server in (one, other):
            server.process.kill()
    for caller in callers:
        caller.result()
    assert {record.id for _, record in Log(log)} >= {request_id for _, request_id in sent}


def test_a_line_is_written_in_the_current_version_and_an_old_one_is_read_as_that(recording, log):
    decide(recording, request())
    (line,) = lines(log)
    assert line["version"] == VERSION
    old_line = json.dumps(line | {"version": 1})
    assert LogEntry.model_validate_json(old_line) == LogEntry.model_validate_json(log.read_bytes())
