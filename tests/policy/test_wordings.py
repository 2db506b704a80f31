"""A profile and the decision log beside the choice of wording and `truncate`, through a server on the fake vLLM."""

import csv
import json

import pytest

from oneletter.errors import ProfileMismatch
from oneletter.policy.cascade import ReadStage
from oneletter.policy.decider import PolicyDecider
from oneletter.policy.profile import Profile, QuestionPolicy, load_profile, question_digest, save_profile
from oneletter.schemas.request import Choice, Options, Request
from tests.calibrate.clerk import QUESTIONS, Clerk, ticket
from tests.support import commands
from tests.support.asking import answer, decide, numbered, post, problem, request
from tests.support.profiles import make_certificate
from tests.support.servers import ROOT

LONG = numbered(30)
NAMES = list(LONG["criteria"])
CERTIFICATE = make_certificate(act=0.2)


def command(capsys, shim, *arguments):
    status = commands.command(*arguments, "--endpoint", shim.base_url)
    printed = capsys.readouterr()
    assert status == 0, printed.err
    return printed.out


@pytest.fixture
def profiled(start_shim, tmp_path):
    def start(made, **settings):
        card = start_shim().get("/health").json()
        steps = {"options-first": "options-first", "read": "state-first"}
        stages = [ReadStage(step=step, options=Options(raw=True, layout=layout)) for step, layout in steps.items()]
        known = {"id": "q", "digest": question_digest(Choice(**LONG)), "outcomes": NAMES, "confirm": 0.1}
        policy = QuestionPolicy(**known, certificate=CERTIFICATE, stages=stages)
        fingerprint = card["wordings"][made]
        save_profile(Profile(model=card["model"], fingerprint=fingerprint, questions=[policy]), tmp_path / "p.json")
        return start_shim(profile=tmp_path / "p.json", **settings), fingerprint

    return start


@pytest.mark.parametrize(("made", "served"), [("v1", "pages"), ("v1", "pairs"), ("pairs", "pages"), ("pages", "pairs")])
def test_a_profile_keeps_its_wording_whatever_the_servers(profiled, made, served):
    shim, fingerprint = profiled(made, wording=served)
    assert shim.get("/health").json()["fingerprint"] == fingerprint
    for options in ({}, {"wording": made}, {"raw": True}):
        reply = decide(shim, request(NAMES[-1], options, q=LONG))
        found = reply["answers"]["q"]
        assert (reply["x_fingerprint"], "x_pages" in found) == (fingerprint, made == "pages")
        assert found.get("x_gate") == (None if "raw" in options else "act")
    other = decide(shim, request(NAMES[-1], {"wording": served}, q=LONG))
    assert other["x_fingerprint"] != fingerprint and not other["answers"]["q"].get("x_certified")


@pytest.mark.parametrize("stored_name", ["v1", None])
async def test_the_wording_outlasts_a_spell_of_another_model(stored_name):
    clerk = Clerk(wordings={"v1": "old"})
    own = clerk.card
    decider = PolicyDecider(clerk, [Profile(model="clerk", fingerprint="old", wording=stored_name)])
    assert (await decider.describe()).fingerprint == "old"
    clerk.card = Clerk(fingerprint="other").card
    with pytest.raises(ProfileMismatch):
        await decider.describe()
    clerk.card = own
    await decider.decide(Request(state=ticket(1), questions=QUESTIONS, x_options=Options(raw=True)))
    assert clerk.requests[-1].x_options.wording == "v1"


def test_calibrate_keeps_temperatures_that_were_fitted_in_the_first_wording(shim, tmp_path, capsys):
    card, path = shim.get("/health").json(), tmp_path / "p.json"
    earlier = Profile(model=card["model"], fingerprint=card["wordings"]["v1"], temperatures={"noul": 2})
    assert earlier.fingerprint != card["fingerprint"]
    save_profile(earlier, path)
    (tmp_path / "q.json").write_text(json.dumps({"q": numbered(2)}))
    (tmp_path / "rows.csv").write_text("text,q\n" + "".join(f"{name},{name}\n" for name in numbered(2)["criteria"]))
    table = [tmp_path / "rows.csv", "--questions", tmp_path / "q.json", "--column", "text"]
    command(capsys, shim, "calibrate", *table, "--steps", "read", "--max-error", "0.3", "--out", path)
    assert (load_profile(path).fingerprint, load_profile(path).temperatures) == (earlier.fingerprint, {"noul": 2})


def test_a_truncated_state_is_never_certified_or_gated_act(profiled):
    shim, _ = profiled("pages")
    state = NAMES[3] + " word" * 9000
    assert problem(post(shim, request(state, q=LONG)))["type"] == "max_tokens_exceeded"
    cut, whole = (answer(shim, LONG, each, truncate=True) for each in (state, NAMES[3]))
    assert (cut["choice"], cut["x_gate"], cut["x_certified"], "x_bound" in cut) == (NAMES[3], "confirm", False, False)
    assert (whole["x_gate"], whole["x_certified"]) == ("act", True) and cut["x_omitted_tokens"] > 800


def test_a_long_list_is_calibrated_in_pages(shim, start_shim, tmp_path, capsys):
    (tmp_path / "q.json").write_text(json.dumps({"q": LONG}))
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "q"), *((f"{NAMES[n % 30]} {n}", NAMES[n % 30]) for n in range(90))])
    table = [tmp_path / "rows.csv", "--questions", tmp_path / "q.json", "--column", "text"]
    command(capsys, shim, "calibrate", *table, "--steps", "read", "--max-error", "0.3", "--out", tmp_path / "p.json")
    assert load_profile(tmp_path / "p.json").wording == "pages"
    found = answer(start_shim(profile=tmp_path / "p.json"), LONG, NAMES[-1])
    assert (found["choice"], found["x_pages"], found["x_gate"], found["x_certified"]) == (NAMES[-1], 3, "act", True)


def test_replay_shows_what_a_new_wording_changes_and_keeps_one_that_was_asked_for(start_shim, fake, tmp_path, capsys):
    fake.position_bias, log = 2, tmp_path / "log.jsonl"
    old = start_shim(wording="v1", record=log)
    for options in ({}, {"wording": "v1"}):
        decide(old, request(NAMES[-1], options, q=LONG))
    assert [json.loads(line)["version"] for line in log.read_text().splitlines()] == [2, 2]
    same, moved = (
        json.loads(command(capsys, start_shim(wording=each), "replay", log, "--json")) for each in ("v1", "pages")
    )
    assert (same["changes"], same["after"]) == ([], same["before"])
    assert [change["line"] for change in moved["changes"]] == [1] and len(moved["after"]) == 2


def test_a_version_2_log_replays(shim, capsys):
    report = json.loads(command(capsys, shim, "replay", ROOT / "tests/samples/decisions-v2.jsonl", "--json"))
    assert (report["requests"], report["changes"], report["refusals"]) == (1, [], [])
