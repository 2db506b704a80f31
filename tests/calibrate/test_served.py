"""`calibrate`, then `serve --profile`, over HTTP and through the real readout."""

import json
import random

import pytest

from oneletter.calibrate import outputs
from oneletter.policy.profile import load_profile, save_profile
from tests.support.commands import command

TEAMS = ["billing", "cards", "loans"]
QUESTIONS = {"team": {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(TEAMS)}}


@pytest.fixture
def calibrate(tmp_path, shim_url, monkeypatch, capsys):
    monkeypatch.setattr(outputs, "write_report", lambda *_: None)

    def run(rows, questions, *more):  # a later --endpoint wins
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (tmp_path / "questions.json").write_text(json.dumps(questions))
        files = [tmp_path / "rows.jsonl", "--questions", tmp_path / "questions.json", "--out", tmp_path / "p.json"]
        status = command("calibrate", *files, "--column", "text", "--endpoint", shim_url, "--json", *more)
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(out)["questions"]

    return run


def tickets(count):
    return [{"text": f"{number} about {TEAMS[number % 3]}", "team": TEAMS[number % 3]} for number in range(count)]


def test_a_biased_model_is_corrected_gated_and_counted(calibrate, fake, start_shim, tmp_path):
    fake.position_bias = 4
    found = calibrate(tickets(80), QUESTIONS, "--max-error", "0.1", "--steps", "read")["team"]
    assert (found["accuracy_before"] < 0.5, found["accuracy_after"]) == (True, 1)
    shim = start_shim(profile=tmp_path / "p.json", reread=True)
    questions = {"renamed": QUESTIONS["team"], "reworded": QUESTIONS["team"] | {"instructions": "Who?"}}
    answers = shim.post("/v1/systemone", json={"state": "on loans", "questions": questions}).json()["answers"]
    known, unknown = answers.values()
    assert (known["choice"], known["x_gate"], known["x_certified"], known["x_steps"]) == (
        "loans",
        "act",
        True,
        ["read"],
    )
    assert known["x_bound"] == {"max_error": 0.1, "confidence": 0.95, "rows": 40}
    assert (unknown["x_certified"], "x_gate" in unknown) == (False, False)
    assert 'answers_total{certified="true",gate="act",type="choice"} 1.0' in shim.get("/metrics").text

    fake.model = "another-model"
    refusal = start_shim(profile=tmp_path / "p.json").post("/v1/systemone", json={"state": "x", "questions": questions})
    assert refusal.status_code == 503
    assert "made for the model fake-model" in refusal.text


@pytest.mark.parametrize("joint", [False, True])
def test_a_relayed_model_is_calibrated_and_gated_under_its_name(calibrate, start_shim, shim_url, tmp_path, joint):
    backends, questions = tmp_path / "backends.json", QUESTIONS | {"cards": {"type": "noul", "instructions": "Cards?"}}
    models = {"other": {"kind": "systemone", "url": shim_url, "joint": joint}}
    backends.write_text(json.dumps({"version": 1, "models": models}))
    rows = [row | {"cards": row["team"] == "cards"} for row in tickets(30)]
    endpoint = str(start_shim(backends=backends).base_url)
    calibrate(rows, questions, "--max-error", "0.3", "--endpoint", endpoint, "--model", "other")
    shim = start_shim(backends=backends, profile=tmp_path / "p.json")

    def gate(model, **asked):
        reply = shim.post("/v1/systemone", json={"state": "on loans", "model": model, "questions": asked})
        return reply.json()["answers"]["q"].get("x_gate")

    assert gate("other", r=questions["cards"], q=questions["team"]) == "act"
    assert gate("other", q=questions["team"]) == (None if joint else "act")
    assert gate("jev-latest", r=questions["cards"], q=questions["team"]) is None


def test_questions_on_one_state_share_its_cost(calibrate):
    questions = {name: {"type": "noul", "instructions": f"Is it {name}?"} for name in ("red", "big")}
    rows = [{"text": f"{n} " + "word " * 200, "red": n % 2, "big": n % 3 == 0} for n in range(12)]
    found = calibrate(rows, questions, "--max-error", "0.1", "--steps", "read")
    assert found["red"]["tokens_before"] == pytest.approx(found["big"]["tokens_before"], abs=2)
    assert 100 < found["red"]["tokens_before"] < 150


def test_a_price_is_the_same_cold_and_warm(calibrate, tmp_path):
    prices = []
    for _ in ("cold", "warm"):
        found = calibrate(tickets(12), QUESTIONS, "--max-error", "0.1", "--steps", "options-first,read")["team"]
        prices.append((found["tokens_before"], found["tokens_after"]))
        (tmp_path / "rows.reads.jsonl").unlink()
    assert prices[0] == prices[1]
    assert prices[0][0] > prices[0][1] > 0


def test_a_reread_does_not_look_cheap_for_finding_the_state_in_the_cache(calibrate):
    filler = " ".join(random.Random(0).choices(["so", "and", "well"], k=300))
    rows = [row | {"text": f"{row['text']} {filler}"} for row in tickets(12)]
    found = calibrate(rows, QUESTIONS, "--max-error", "0.1", "--steps", "read,reread")["team"]
    assert [rung["step"] for rung in found["policy"]] == ["read"]


def test_calibrating_again_keeps_the_profiles_temperatures(calibrate, tmp_path):
    path = tmp_path / "p.json"
    calibrate(tickets(3), QUESTIONS, "--max-error", "0.1")
    for change, kept in [({}, {"noul": 2}), ({"fingerprint": "another"}, {})]:
        save_profile(load_profile(path).model_copy(update={"temperatures": {"noul": 2}} | change), path)
        calibrate(tickets(3), QUESTIONS, "--max-error", "0.2")
        assert load_profile(path).temperatures == kept
