import json

import pytest

from tests.support.asking import DAMAGED, MOOD, QUEUE, decide, on_reads, post, request
from tests.support.commands import command
from tests.support.fake_vllm import FakeVllm
from tests.support.servers import ROOT, free_port, running

SAMPLE = ROOT / "tests/samples/decisions-v1.jsonl"


@pytest.fixture
def replay(capsys):
    def run(log, shim, *flags):
        capsys.readouterr()
        status = command("replay", log, "--endpoint", getattr(shim, "base_url", shim), "--retry-for", "1", *flags)
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def other(start_shim):
    """A model with a shorter context, and a liking for the first option."""
    with running(FakeVllm(model="other-model", position_bias=4, context=4096)) as url:
        yield start_shim(vllm=url)


def test_the_same_server_changes_nothing_though_it_records_into_that_log(recording, log, replay):
    for _ in range(3):
        decide(recording, request(x_options={"reread": True}, damaged=DAMAGED, queue=QUEUE, mood=MOOD))
    code, out, _ = replay(log, recording, "--check")
    assert code == 0 and "Answers changed: 0 of 9\nGates changed: 0 of 9" in out and "most 0.000" in out
    assert len(log.read_bytes().splitlines()) == 6


def test_it_shows_answers_gates_movement_and_refusals(recording, other, log, replay):
    asked = request(x_options={"gates": {"act": 0.9}}, damaged=DAMAGED, queue=QUEUE)
    first = post(recording, asked)
    decide(recording, request(" word" * 5000))
    code, out, _ = replay(log, other, "--json")
    report, old, new = json.loads(out), first.json()["answers"]["queue"], decide(other, asked)["answers"]["queue"]
    assert (code, report["requests"], report["answers"]) == (0, 2, 2)
    assert (report["answers_changed"], report["gates_changed"]) == (1, 2)
    assert [report[side][0]["model"] for side in ("before", "after")] == ["fake-model", "other-model"]
    change, regated = report["changes"]
    assert [regated[side]["gate"] for side in ("before", "after")] == ["escalate", "act"]
    assert (change["id"], change["line"], change["question"]) == (first.headers["x-request-id"], 1, "queue")
    gained = new["probabilities"]["billing"] - old["probabilities"]["billing"]  # the one option that gained
    assert change["moved"] == report["moved"]["most"] == pytest.approx(gained)
    assert [(each["line"], each["status"]) for each in report["refusals"]] == [(2, 422)]

    code, out, _ = replay(log, other, "--check")
    # The toy's logits are 0, 3, 0, and then 4, 3, 0.
    assert code == 1 and "queue: refund at 0.91 (act) -> billing at 0.72 (escalate), moved 0.676" in out
    assert "parcel" not in out
    assert json.loads(replay(log, other, "--json", "--id", change["id"])[1])["requests"] == 1


def test_the_tolerance_decides_whether_a_mere_move_is_listed(recording, other, log, replay):
    decide(recording, request())
    assert replay(log, other, "--check", "--tolerance", "0.1")[0] == 1
    assert replay(log, other, "--check", "--tolerance", "0.2")[0] == 0


def test_it_can_ask_another_model_of_the_same_server(start_shim, fake_url, log, tmp_path, replay):
    entry = {"kind": "readout", "url": fake_url}
    (backends := tmp_path / "b.json").write_text(json.dumps({"version": 1, "models": {"old": entry, "new": entry}}))
    shim = start_shim(vllm=None, backends=backends, record=log)
    decide(shim, request() | {"model": "old"})
    assert "After: new," in replay(log, shim, "--model", "new")[1]
    code, _, err = replay(log, shim, "--model", "nwe")
    assert code == 1 and "refused every request" in err


def test_users_text_cannot_drive_the_terminal(recording, other, log, replay):
    decide(recording, request(**{"\x1b[2J[bold]\nq": QUEUE}))
    assert "\\x1b[2J[bold]\\nq: refund" in replay(log, other)[1]


def test_a_passing_failure_is_retried_and_a_lasting_one_keeps_what_was_learned(recording, shim, fake, log, replay):
    for _ in range(3):
        decide(recording, request())
    statuses = iter([500, 200])
    fake.tamper = on_reads(lambda _, reply: (next(statuses, 500), reply))
    code, out, err = replay(log, shim, "--concurrency", "1")
    assert code == 1 and "Requests asked again: 1" in out and "stopped with 2 not asked" in err
    code, out, err = replay(log, f"http://127.0.0.1:{free_port()}")
    assert (code, out) == (1, "") and "cannot connect" in err


def test_the_sample_of_version_1_opens(shim, replay):
    assert json.loads(replay(SAMPLE, shim, "--json")[1])["answers"] == 4


def test_a_bad_log_is_refused_before_anything_is_asked(shim, fake, log, replay):
    good = SAMPLE.read_text(encoding="utf-8")
    for text, flags, said in (
        ("", (), "holds no decisions"),
        (good + "a,b\n", (), ":3: not valid JSON"),
        (good + '{"state": "x"}\n', (), ":3: not a recorded decision"),
        (good.replace('"version":1', '"version":3'), (), "upgrade oneletter"),
        (good.replace('"billing":null', '"bills":null'), (), ":1: the reply does not answer the request"),
        (good, ("--id", "req_0"), "has no request req_0"),
        (good, ("--tolerance", "nan"), "from 0 to 1"),
    ):
        log.write_text(text, encoding="utf-8")
        code, _, err = replay(log, shim, *flags)
        assert code == 2 and said in err
    assert not fake.reads()
