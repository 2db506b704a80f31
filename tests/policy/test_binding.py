"""What a profile is bound to beside the fingerprint, and what it must not change about a request."""

import json

import pytest

from oneletter.policy.cascade import ReadStage
from oneletter.policy.profile import Profile, QuestionPolicy, load_profile, question_digest, save_profile
from oneletter.schemas.request import Noul, Options
from tests.support.asking import DAMAGED, QUEUE, decide, post, problem, request
from tests.support.commands import command
from tests.support.profiles import make_certificate

READ = ReadStage(step="read", options=Options(raw=True), stop=1)
REASON = ReadStage(step="reason", options=Options(raw=True, reason=True))


@pytest.fixture
def gated(shim, start_shim, tmp_path):
    def start(*stages, question=DAMAGED, certificate=None, **fields):
        card, digest = shim.get("/health").json(), question_digest(Noul(**question))
        policy = QuestionPolicy(
            id="q", digest=digest, outcomes=("yes", "no"), confirm=0.5, stages=stages, certificate=certificate
        )
        profile = Profile(model=card["model"], fingerprint=card["fingerprint"], questions=(policy,), **fields)
        path = tmp_path / f"{profile.hash}.json"  # a server follows its file, so each has its own
        save_profile(profile, path)
        return start_shim(profile=path)

    return start


def test_every_reply_names_the_profile_that_it_followed(gated, shim):
    server = gated(READ)
    named = server.get("/health").json()["settings"]["profile"]
    for path, body in {
        "/v1/systemone": request(),
        "/v1/decisions": {"input": "a", "questions": [{"type": "predicate", "instructions": "b"}]},
        "/v1/score": {"text": "a", "answers": ["b", "c"]},
        "/v1/evaluate": {"evidence": "a", "answer": "b"},
    }.items():
        assert post(server, body, path).json()["x_profile"] == named
        assert "x_profile" not in post(server, body | {"x_options": {"raw": True}}, path).json()
        assert "x_profile" not in post(shim, body, path).json()


def test_a_new_profile_is_bound_to_exact_reads_and_an_older_one_is_not(gated, fake):
    new, old = gated(READ, traits={}), gated(READ)
    for server in (new, old):
        decide(server, request())
    fake.id_cap, fake.context = None, 4096  # restarted as an older vLLM
    for server in (new, old):
        post(server, request())
    refused = post(new, request())
    assert refused.status_code == 503 and "exact reads, and this server runs it with read top-k" in refused.text
    assert decide(old, request())["x_traits"] == {"read": "top-k"}


def test_calibrate_records_how_the_model_was_read_and_never_mixes_two_ways(fake, start_shim, tmp_path):
    (tmp_path / "q.json").write_text(json.dumps({"q": DAMAGED}))
    (tmp_path / "rows.csv").write_text("text,q\n" + "".join(f"damaged {n},yes\nfine {n},no\n" for n in range(20)))
    flags = ["--column", "text", "--questions", tmp_path / "q.json", "--steps", "read"]
    flags += ["--max-error", 0.4, "--out", tmp_path / "p.json"]
    for fake.id_cap, traits in ((256, {}), (None, {"read": "top-k"})):
        fake.calls.clear()
        assert command("calibrate", tmp_path / "rows.csv", *flags, "--endpoint", start_shim().base_url) == 0
        assert load_profile(tmp_path / "p.json").traits == traits and len(fake.reads()) >= 40


def test_a_calibrated_question_that_is_too_long_costs_the_others_no_read(gated, fake):
    long = DAMAGED | {"instructions": "Was it? " * 3000}
    refused = problem(post(gated(READ, question=long), request(usual=QUEUE, long=long)))
    assert (refused["type"], refused["loc"], fake.reads()) == ("max_tokens_exceeded", ["body", "questions", "long"], [])


def test_a_later_step_that_has_no_room_is_no_cause_for_a_refusal(gated, shim, fake):
    room = 8191 - post(shim, request("word"), "/inspect").json()["questions"]["q"]["tokens"]
    body = request("word" + " word" * room)
    certificate = make_certificate(act=0)
    sure, unsure = (gated(READ.model_copy(update={"stop": stop}), REASON, certificate=certificate) for stop in (0, 1))
    assert problem(post(unsure, request(body["state"] + " word")))["type"] == "max_tokens_exceeded"
    assert not fake.reads()
    settled, halted = (decide(server, body)["answers"]["q"] for server in (sure, unsure))
    assert (settled["x_gate"], settled["x_certified"]) == ("act", True)
    assert (halted["noul"], halted["x_steps"], halted["x_certified"]) == (settled["noul"], ["read"], False)
    assert halted["x_gate"] != "act" and halted["x_uncertified"] == "the state leaves no room for the step reason"


def test_the_state_counts_once_however_many_requests_a_profile_makes(gated, shim):
    body = request("word " * 500, calibrated=DAMAGED, usual=QUEUE)
    plain, usage = decide(shim, body)["usage"], decide(gated(READ), body)["usage"]
    assert [usage[name] for name in ("input_tokens", "prompt_tokens", "total_tokens", "x_reads")] == [
        plain[name] for name in ("input_tokens", "prompt_tokens", "total_tokens", "x_reads")
    ]
