import json
from pathlib import Path

import numpy as np
import pytest

from oneletter.errors import UsageError
from oneletter.policy.decider import PolicyDecider
from oneletter.policy.drift import DriftMonitor, alarm_path
from oneletter.policy.estimators import Correction
from oneletter.policy.profile import Profile, load_profile, save_profile
from oneletter.schemas.request import Request
from oneletter.settings import Settings
from tests.calibrate.clerk import QUESTIONS, Clerk, ticket
from tests.support.tiny_encoder import write_encoder

SAMPLE = Path(__file__).parents[1] / "samples/profile-v1.json"


async def test_a_version_1_profile_still_knows_its_questions():
    reply = await PolicyDecider(Clerk(), [load_profile(SAMPLE)]).decide(Request(state=ticket(1), questions=QUESTIONS))
    assert [answer.x_certified for answer in reply.answers.values()] == [True, True]


def test_a_version_1_profile_keeps_the_hash_that_journals_hold():
    assert load_profile(SAMPLE).hash == "c1102f4db8f80743"


async def test_a_version_3_profile_keeps_its_hashes_and_its_answers():
    profile = load_profile(SAMPLE.with_name("profile-v3.json"))
    assert (profile.wording, profile.hash) == ("pages", "a4446394546bbabd")
    assert [policy.hash for policy in profile.questions] == [
        "f6dbe7bea40f37389e075a2b29f229c7",
        "addeaf660d24185b904f7d185198b0ea",
    ]
    reply = await PolicyDecider(Clerk(), [profile]).decide(Request(state=ticket(1), questions=QUESTIONS))
    assert [answer.x_certified for answer in reply.answers.values()] == [True, True]


@pytest.mark.parametrize("name", ["profile-v1.json", "profile-v2.json", "5fea372/cascade.json", "5fea372/match.json"])
def test_an_old_profile_keeps_its_hashes_when_a_tool_reformats_it(name):
    def as_jq_writes(number):
        return int(float(number)) if float(number).is_integer() else float(number)

    text = (SAMPLE.parent / name).read_text()
    reformatted = json.dumps(json.loads(text, parse_float=as_jq_writes), sort_keys=True)
    before, after = Profile.model_validate_json(text), Profile.model_validate_json(reformatted)
    assert after.hash == before.hash
    assert [policy.hash for policy in after.questions] == [policy.hash for policy in before.questions]


def test_an_old_alarm_suspends_a_version_1_certificate_even_after_the_profile_is_saved_anew(tmp_path):
    path, old = tmp_path / "p.json", load_profile(SAMPLE)
    alarm_file = tmp_path / "p.json.alarms/50880313af9abbbc5966648a8555122a.json"  # the name that 5fea372 gives it
    alarm_file.parent.mkdir()
    alarm_file.write_text('{"alarm": {"question": "team", "cause": "unsure", "since": "2026", "suspended": false}}')
    save_profile(old, path)
    new = load_profile(path)
    assert json.loads(path.read_text())["version"] == 3
    assert alarm_path(new.questions[0], path) == alarm_file
    monitor = DriftMonitor({path: new})
    assert [monitor.is_suspended(policy) for policy in new.questions] == [True, False]


def test_table_rules_are_dropped_and_still_count_in_the_hash():
    data = json.loads(SAMPLE.with_name("profile-v2.json").read_text())
    data["questions"][0]["table_rules"] = 1
    profile = Profile.model_validate(data)
    assert "table_rules" not in profile.model_dump_json()
    assert profile.hash == "872e54ee71843e01"  # from 5fea372


async def test_a_version_2_profile_starts_at_its_encoder(tmp_path):
    profile = load_profile(SAMPLE.with_name("profile-v2.json"))
    gated = PolicyDecider(Clerk(), [profile], settings=Settings(encoder=str(write_encoder(tmp_path))))
    for state, steps in [("1 loans loansa loansb", ["encoder"]), ("1 weather", ["encoder", "options-first"])]:
        answer = (await gated.decide(Request(state=state, questions=QUESTIONS))).answers["team"]
        assert (answer.x_steps, answer.x_certified) == (steps, True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.pop("encoder"), "names no encoder"),
        (lambda data: data["questions"][0]["stages"].pop(0), "needs the encoder's stage"),
        (lambda data: stage(data)["head"].update(bias=[0]), "one entry for each outcome"),
        *(
            (lambda data, bad=bad: stage(data)["head"].update(weights=bad), "weights")
            for bad in ("4:AA", "0:", "1:AHw=", 3)
        ),
    ],
)
def test_a_damaged_head_is_refused(tmp_path, damage, message):
    data = json.loads(SAMPLE.with_name("profile-v2.json").read_text())
    damage(data)
    (tmp_path / "profile.json").write_text(json.dumps(data))
    with pytest.raises(UsageError, match=message):
        load_profile(tmp_path / "profile.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_survives_saving_and_an_editor(tmp_path, encoding):
    profile, path = load_profile(SAMPLE).model_copy(update={"model": "odd [\n1 ] é"}), tmp_path / "profile"
    save_profile(profile, path)
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert load_profile(path) == profile
    assert load_profile(path).hash == profile.hash != load_profile(SAMPLE).hash


def stage(data):
    return data["questions"][0]["stages"][0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.update(version=4, novelty=1), "upgrade oneletter"),
        (lambda data: data.update(questions=[3, {"certificate": {"act": 10**400}}]), "damaged"),
        (lambda data: data["questions"][0]["certificate"].pop("bound"), "certificate.bound"),
        (lambda data: data.pop("format"), "not a profile"),
        (lambda data: data.update(temperatures={"choice": 0}), "temperatures.choice"),
        (lambda data: stage(data)["correction"].update(bias=[1]), "one entry for each outcome"),
        (lambda data: stage(data)["correction"].update(bias=[float("nan")] * 4), "bias"),
        (lambda data: data["questions"][0]["stages"].reverse(), "in the order"),
        (lambda data: data["questions"].append(data["questions"][0]), "listed twice"),
    ],
)
def test_a_newer_or_damaged_profile_is_refused(tmp_path, damage, message):
    data = json.loads(SAMPLE.read_text())
    damage(data)
    (tmp_path / "profile.json").write_text(json.dumps(data))
    with pytest.raises(UsageError, match=message):
        load_profile(tmp_path / "profile.json")


def test_a_cut_profile_is_refused(tmp_path):
    (tmp_path / "profile.json").write_text(SAMPLE.read_text()[:200])
    with pytest.raises(UsageError, match="not a whole JSON file"):
        load_profile(tmp_path / "profile.json")


def test_a_correction_is_the_formula_in_the_docs():
    correction = Correction(temperature=2, bias=(0, 1), matrix=((0, 3), (0, 0)))
    x = np.log(4) / 2 * np.array([1, -1])
    odds = np.exp([x[0] / 2, x[1] / 2 + 1 + 3 * x[0]])
    assert correction.predict_proba([0.8, 0.2]) == pytest.approx(odds / odds.sum())
    assert np.isfinite(correction.predict_proba([1.0, 0.0])).all()
