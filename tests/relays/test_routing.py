import csv
import json

import pytest

from oneletter.decide.factory import open_decider
from oneletter.errors import ProfileMismatch, UsageError
from oneletter.schemas.backends import load_backends
from oneletter.settings import Settings
from tests.relays.peers import FakeClef
from tests.support.asking import DAMAGED, QUEUE, decide, post, problem, request
from tests.support.commands import command
from tests.support.servers import ROOT, free_port


@pytest.fixture
def models(serve, fake_url, peer):
    return {
        "general": {"kind": "readout", "url": fake_url},
        "trained": {"kind": "systemone", "url": serve(peer)},
        "clef": {"kind": "clef", "url": serve(FakeClef())},
    }


def answered_by(shim, model):
    return decide(shim, request() | {"model": model})["model"]


def run(*arguments):
    assert command(*arguments) == 0


def test_the_requests_model_picks_the_back_end(models, backends, start_shim, peer):
    shim = start_shim(vllm=None, backends=backends(models))
    for default in (None, "general", "jev-latest", "jev-1.14.0", "gpt-6-luna"):
        assert answered_by(shim, default) == "general"
    assert not peer.asked()
    assert answered_by(shim, "trained") == "trained" and len(peer.asked()) == 1
    for unknown in ("trianed", "jev-35b"):
        assert problem(post(shim, request() | {"model": unknown}))["msg"].endswith("general, trained, clef")
    assert [each["id"] for each in shim.get("/v1/models").json()["data"]][:3] == list(models)
    card = shim.get("/health?model=clef").json()
    assert (card["model"], card["read"], card["other_models"]) == ("clef", "relayed", ["general", "trained"])
    assert post(shim, request(), "/inspect").json()["model"] == "general"


def test_the_default_can_be_named_or_be_the_model_of_vllm(models, backends, start_shim):
    assert answered_by(start_shim(vllm=None, backends=backends(models), model="clef"), None) == "clef"
    shim = start_shim(backends=backends(models))
    assert [answered_by(shim, name) for name in (None, "fake-model", "clef")] == ["fake-model", "fake-model", "clef"]
    assert "fake-model, general" in problem(post(shim, request() | {"model": "other"}))["msg"]


def test_a_back_end_that_is_down_takes_no_other_with_it(models, backends, start_shim):
    models["general"]["url"] = f"http://127.0.0.1:{free_port()}"
    shim = start_shim(vllm=None, backends=backends(models))
    failed = post(shim, request())
    assert failed.status_code == 502 and "back end general" in failed.text and "SHIM_VLLM" not in failed.text
    assert answered_by(shim, "trained") == "trained"
    assert shim.get("/health?model=trained").status_code == 200


def test_one_vllms_key_never_goes_to_another(models, backends, start_shim, fake):
    decide(start_shim(vllm=None, backends=backends(models), vllm_api_key="for-another"), request())
    assert not any("authorization" in headers for *_, headers in list(fake.calls))


def test_calibration_gates_and_batch_work_on_a_joint_relayed_model(models, backends, start_shim, tmp_path):
    questions = {"damaged": DAMAGED, "queue": QUEUE}
    (tmp_path / "q.json").write_text(json.dumps(questions))
    labelled = [f"row {n},yes,other\n" if n % 2 else f"reversed {n},no,billing\n" for n in range(40)]
    (tmp_path / "rows.csv").write_text("text,damaged,queue\n" + "".join(labelled))
    shim = start_shim(vllm=None, backends=backends(models))
    common = [tmp_path / "rows.csv", "--column", "text", "--questions", tmp_path / "q.json", "--model", "clef"]
    goal = ["--max-error", 0.4, "--random-sample"]
    run("calibrate", *common, "--endpoint", shim.base_url, *goal, "--out", tmp_path / "p.json")

    by_flag = start_shim(vllm=None, backends=backends(models), profile=tmp_path / "p.json")
    models["clef"]["profile"] = "p.json"
    for gated in (by_flag, start_shim(vllm=None, backends=backends(models))):

        def certified(model, gated=gated, **asked):
            answers = decide(gated, request(**asked) | {"model": model})["answers"]
            return {each.get("x_certified") for each in answers.values()}

        assert certified("clef", **questions) == {True}
        assert certified("clef", damaged=DAMAGED) == {False}
        assert certified("clef", **questions, more=DAMAGED | {"instructions": "Late?"}) == {False}
        assert certified("trained", **questions) == {None}

    (tmp_path / "rows.csv").write_text("text\none\ntwo\n")
    run("batch", *common, "--endpoint", by_flag.base_url, "--out", tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [row["queue"] for row in rows] == ["other", "other"] and "act" in rows[0].values()


def test_the_callers_own_gates_work_on_a_relay(relay, peer):
    reply = decide(relay, request(x_options={"gates": {"act": 0.9, "confirm": 0.7}}))
    assert reply["answers"]["q"]["x_gate"] == "confirm"


async def test_a_profile_of_another_model_stops_the_start(models, backends):
    models["trained"]["profile"] = str(ROOT / "tests/samples/profile-v1.json")
    with pytest.raises(ProfileMismatch):
        async with open_decider(Settings(backends=backends(models))):
            pass


async def test_settings_that_clash_with_the_file(models, backends, fake_url):
    for given, said in (({"model": "nope"}, "has no model nope"), ({"model": "clef", "vllm": fake_url}, "names both")):
        with pytest.raises(UsageError, match=said):
            async with open_decider(Settings(backends=backends(models), **given)):
                pass


def test_the_sample_of_version_1_opens(monkeypatch):
    monkeypatch.setenv("STRANDS_KEY", "k")
    found = load_backends(ROOT / "tests/samples/backends-v1.yaml")
    assert [each.url for each in found.values()] == [f"http://127.0.0.1:{port}" for port in range(8000, 8004)]
    assert found["clef-flash"].profile == (ROOT / "tests/samples/tickets.profile.json",)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "not a back ends file"),
        ("version: 3", "upgrade oneletter"),
        ("version: 1\nmodels: {}", "models: Dictionary should have at least 1"),
        ("version: 1\nmodels: {a: {kind: clef, url: h}, a: {kind: clef, url: h}}", "appears twice"),
        ("version: 1\nmodels: {a: {kind: cleff, url: h}}", "models.a.kind"),
        ("version: 1\nmodels: {a: {kind: clef, url: 'http://u:sesame@h'}}", "must not hold a password"),
        ("version: 1\nmodels: {a: {kind: clef, url: h, key: sesame}}", "models.a.key"),
        ("version: 1\nmodels: {a: {kind: clef, url: h, key_env: sesame}}", "must name a variable"),
        ("version: 1\nmodels: {a: {kind: clef, url: h, joint: false}}", "joint does not apply"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, said):
    (path := tmp_path / "backends.yaml").write_text(text)
    with pytest.raises(UsageError, match=said) as refused:
        load_backends(path)
    assert "sesame" not in refused.value.message.replace(str(path), "")
