"""Under a profile, traces and /inspect show what the encoder and the engine are really given."""

import json
import subprocess

import pytest

from oneletter.policy.cascade import ReadStage
from oneletter.policy.encoder import SentenceEncoder
from oneletter.policy.familiarity import TextCheck
from oneletter.policy.profile import Profile, StateSchema, load_profile, save_profile
from oneletter.schemas.request import Choice, Options
from tests.readout.test_trace import prompts_read
from tests.release.kit import SAMPLES
from tests.support.asking import DAMAGED, answer, decide, numbered, post, problem, request
from tests.support.profiles import make_policy
from tests.support.servers import shim_process

ENCODER = str(SAMPLES / "inputs/encoder")
TEAM = json.loads((SAMPLES / "inputs/team.json").read_text())["team"]
FAMILIAR = "billing billinga billingb billingc billingd"
STRANGE = "weather football recipe holiday"
OPTIONS_FIRST = ReadStage(step="options-first", options=Options(raw=True, layout="options-first"), stop=1)
REREAD = ReadStage(step="reread", options=Options(raw=True, layout="state-first", reread=2))


def encoder_profile(*reads, fingerprint="", **fields):
    """The stored profile of the tiny encoder, with its question's wording, and with these reads behind it."""
    stored = load_profile(SAMPLES / "5fea372/encoder.json")
    stage = stored.questions[0].stages[0].model_copy(update={"stop": 0.5, "text_check": TextCheck(scripts=["LATIN"])})
    policy = make_policy("team", Choice(**TEAM), stage, *reads, **fields)
    return Profile(model="fake-model", fingerprint=fingerprint, encoder=stored.encoder, questions=[policy])


@pytest.fixture
def serve(start_shim, tmp_path):
    def serve(profile, **settings):
        save_profile(profile, tmp_path / "p.json")
        return start_shim(profile=tmp_path / "p.json", encoder=ENCODER, **settings)

    return serve


@pytest.fixture
def embedded(monkeypatch):
    """Every text that an encoder has been given."""
    texts = []
    split = SentenceEncoder.split

    def recording(self, text):
        texts.append(text)
        return split(self, text)

    monkeypatch.setattr(SentenceEncoder, "split", recording)
    return texts


def texts_of(reads):
    return [read["text"] for read in reads]


def test_a_trace_has_each_reader_that_ran_and_no_other(serve, shim, fake, embedded):
    server = serve(encoder_profile(OPTIONS_FIRST, REREAD, fingerprint=shim.get("/health").json()["fingerprint"]))
    quick = answer(server, TEAM, {"billing": FAMILIAR}, trace=True)
    assert quick["x_steps"] == ["encoder"] and not fake.reads()
    assert texts_of(quick["x_trace"]) == embedded[-1:] == [f"billing: {FAMILIAR}"]

    embedded.clear()
    html = f"<p>{STRANGE}</p>"
    slow = answer(server, TEAM, html, trace=True)["x_trace"]
    assert [read["step"] for read in slow] == ["encoder", "encoder", "options-first", "reread", "reread"]
    assert texts_of(slow) == [*embedded, *prompts_read(fake)]
    assert "x_trace" not in answer(server, TEAM, STRANGE)

    ahead = post(server, request(html, {"trace": True}, q=TEAM), "/inspect").json()["questions"]["q"]
    assert ahead["trace"] == slow[:3] and ahead["prompt"] == slow[2]["text"]


@pytest.mark.parametrize("wording", ["pages", "v1"])
def test_inspect_follows_the_profiles_wording_and_layout(serve, shim, fake, wording):
    fingerprint = shim.get("/health").json()["wordings"][wording]
    policy = make_policy("long", Choice(**numbered(77)), OPTIONS_FIRST)
    server = serve(Profile(model="fake-model", fingerprint=fingerprint, wording=wording, questions=[policy]))
    body = request(x_options={"trace": True}, long=numbered(77), other=DAMAGED)
    ahead = post(server, body, "/inspect").json()
    reply = decide(server, body)
    read = [text for found in reply["answers"].values() for text in texts_of(found["x_trace"])]
    assert sorted(read) == sorted(prompts_read(fake))
    assert list(ahead["questions"]) == ["long", "other"]
    for name, question in ahead["questions"].items():
        assert question["trace"] == reply["answers"][name]["x_trace"][: question.get("pages", 1)]
    if wording == "v1":  # the length of a final is not known ahead
        assert ahead["input_tokens"] == reply["usage"]["input_tokens"]


def test_with_no_model_inspect_accepts_and_refuses_what_a_decision_does(serve):
    server = serve(encoder_profile(), vllm=None, no_model=True)
    ahead = post(server, request(FAMILIAR, {"trace": True}, q=TEAM), "/inspect").json()
    assert (ahead["input_tokens"], texts_of(ahead["questions"]["q"]["trace"])) == (0, [FAMILIAR])
    for body in (request(q=DAMAGED), request("word " * 9000, q=TEAM), request(x_options={"reread": True}, q=TEAM)):
        assert problem(post(server, body, "/inspect")) == problem(post(server, body))


@pytest.mark.parametrize("state", [None, StateSchema(fields=("subject", "it's body"))], ids=["text", "fields"])
def test_with_no_model_the_printed_curl_is_answered_under_the_certificate(tmp_path, state):
    save_profile(encoder_profile(state=state), tmp_path / "p.json")
    arguments = ["--no-model", "--profile", tmp_path / "p.json", "--encoder", ENCODER]
    with shim_process(*arguments, env={"SHIM_API_KEY": "sesame"}) as server:
        curl = next(line for line in server.output().splitlines() if line.startswith("curl "))
        line = f"SHIM_API_KEY=sesame; {curl} --noproxy '*'"
        printed = subprocess.run(line, shell=True, capture_output=True, check=True).stdout
    assert json.loads(printed)["answers"]["team"]["x_certified"]
