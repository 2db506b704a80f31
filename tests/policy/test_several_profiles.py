"""Several profiles on one server."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest

import oneletter
from oneletter.policy.cascade import ReadStage
from oneletter.policy.profile import Profile, load_profile, save_profile
from oneletter.schemas.request import Choice, Options
from oneletter.settings import load_settings
from tests.policy.test_decider import policy
from tests.policy.test_drift_served import CLEAR, QUESTIONS, alarms, command, drift, eventually, write_rows
from tests.support.asking import decide, numbered, post
from tests.support.tiny_encoder import write_encoder

OURS = QUESTIONS["team"]
THEIRS = OURS | {"instructions": "Which desk?"}
BOTH = {"ours": OURS, "theirs": THEIRS}
NO_MODEL = {"vllm": None, "no_model": True}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two teams, each with its own encoder, and its own question under the id `team`."""
    folder = tmp_path_factory.mktemp("made")
    write_rows(folder / "t.csv", range(400))
    settings = {"ours": (OURS, 0, "5%"), "theirs": (THEIRS, 1, "10%"), "loose": (THEIRS, 1, "20%")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("oneletter.calibrate.outputs.write_report", lambda *_: None)
        for name, (question, seed, bound) in settings.items():
            (folder / f"{name}.yaml").write_text(json.dumps({"team": question}))
            flags = ["--column", "text", "--questions", folder / f"{name}.yaml", "--out", folder / f"{name}.json"]
            flags += ["--steps", "encoder", "--encoder", write_encoder(folder / f"encoder-{seed}", seed=seed)]
            assert command("calibrate", folder / "t.csv", *flags, "--max-error", bound) == 0
    return folder


@pytest.fixture
def paths(made, tmp_path, monkeypatch):
    monkeypatch.setattr("oneletter.decide.factory._WATCH_EVERY_S", 0.02)
    monkeypatch.chdir(tmp_path)
    return [Path(shutil.copy(made / name, tmp_path)) for name in ("ours.json", "theirs.json")]


def answers(shim, questions=BOTH):
    return decide(shim, {"state": CLEAR, "questions": questions})["answers"]


def bounds(shim):
    return [answer["x_bound"]["max_error"] for answer in answers(shim).values()]


def problem(shim):
    return shim.get("/health").json().get("profile_problem", "")


def model_profile(card, question, wording, path):
    stages = [ReadStage(step="read", options=Options(raw=True, layout="state-first"))]
    policies = [policy(Choice(**question), stages)]
    save_profile(Profile(model=card["model"], fingerprint=card["wordings"][wording], questions=policies), path)
    return path


def test_the_variable_takes_one_path_or_several(monkeypatch):
    assert load_settings().profile == ()
    for names in (["a b.json"], ["a.json", "b.json"]):
        monkeypatch.setenv("SHIM_PROFILE", os.pathsep.join(names))
        assert load_settings().profile == tuple(map(Path, names))


@pytest.mark.parametrize("settings", [{}, NO_MODEL])
def test_each_question_is_answered_as_by_its_own_profile_alone(paths, made, start_shim, settings):
    shim = start_shim(profile=paths, encoder=str(made / "encoder-1"), **settings)
    reply, card = decide(shim, {"state": CLEAR, "questions": BOTH}), shim.get("/health").json()
    for path, (name, question) in zip(paths, BOTH.items(), strict=True):
        assert reply["answers"][name] == answers(start_shim(profile=path, **settings), {name: question})[name]
    assert bounds(shim) == [0.05, 0.1]
    assert card["profiles"] == [load_profile(path).hash for path in paths]
    assert reply["x_profile"] == card["settings"]["profile"] not in card["profiles"]


def test_a_folder_with_one_profiles_graph_leaves_another_kind_of_graph_where_it_is(paths, made, start_shim, tmp_path):
    folder = shutil.copytree(made / "encoder-0", tmp_path / "eight-bit")
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model_quantized.onnx")
    ours = load_profile(paths[0])
    pin = ours.encoder.model_copy(update={"name": str(folder), "runtime": "onnx-int8"})
    save_profile(ours.model_copy(update={"encoder": pin}), paths[0])
    assert bounds(start_shim(profile=paths, encoder=str(made / "encoder-1"), **NO_MODEL)) == [0.05, 0.1]


def test_profiles_in_two_wordings_stand_beside_one_that_needs_no_model(paths, shim, start_shim, tmp_path):
    card = shim.get("/health").json()
    questions = {"v1": numbered(30), "pages": numbered(31)}
    more = [model_profile(card, asked, wording, tmp_path / f"{wording}.json") for wording, asked in questions.items()]
    served = start_shim(profile=[paths[0], *more])
    together = answers(served, questions | {"ours": OURS})
    assert all(answer["x_certified"] for answer in together.values())
    for path, (name, question) in zip(more, questions.items(), strict=True):
        assert together[name] == answers(start_shim(profile=path), {name: question})[name]
    with pytest.raises(oneletter.UsageError, match=r"v1\.json: this profile needs a model"):
        oneletter.connect(profile=[paths[0], *more], no_model=True).decide(CLEAR, BOTH)


def test_a_back_end_takes_profiles_from_its_file_and_from_the_flag(paths, fake_url, start_shim):
    entry = {"kind": "readout", "url": fake_url, "profile": ["ours.json"]}
    Path("backends.json").write_text(json.dumps({"version": 2, "models": {"small": entry}}))
    assert bounds(start_shim(vllm=None, backends=Path("backends.json"), profile=paths[1])) == [0.05, 0.1]


def test_a_reworded_question_is_compared_with_its_nearest_namesake(paths, start_shim):
    wider = THEIRS | {"criteria": THEIRS["criteria"] | {"other": None}}
    refusal = post(start_shim(profile=paths, **NO_MODEL), {"state": CLEAR, "questions": {"team": wider}})
    assert "questions (team)" in refusal.text and "adds 'other'" in refusal.text
    assert "other instructions" not in refusal.text


def test_a_conflict_is_refused_at_the_start_unless_both_sides_are_the_same(paths, made, start_shim, capsys):
    assert command("serve", "--port", 0, "--no-model", "--profile", paths[1], "--profile", made / "loose.json") == 2
    assert f"{paths[1]} and {made / 'loose.json'} hold different calibrations" in capsys.readouterr().err
    twice = start_shim(profile=[paths[1], made / "theirs.json"]).get("/health").json()
    assert twice["settings"]["profile"] == load_profile(paths[1]).hash

    for path, temperature in zip(paths, (2, 3), strict=True):
        save_profile(Profile(model="m", fingerprint="f", temperatures={"noul": temperature}), path)
    with pytest.raises(oneletter.UsageError, match=r"ours\.json and .*theirs\.json hold different temperatures"):
        oneletter.connect(profile=paths).decide(CLEAR, BOTH)


def test_each_file_is_followed_and_a_bad_one_holds_up_no_other(paths, made, start_shim):
    shim = start_shim(profile=paths, **NO_MODEL)
    save_profile(load_profile(made / "loose.json"), paths[0])
    eventually(lambda: "hold different calibrations" in problem(shim))
    assert bounds(shim) == [0.05, 0.1]
    paths[0].write_text("{")
    save_profile(load_profile(made / "loose.json"), paths[1])
    eventually(lambda: bounds(shim) == [0.05, 0.2] and "ours.json cannot be used" in problem(shim))
    save_profile(load_profile(made / "ours.json"), paths[0])
    eventually(lambda: not problem(shim))


@pytest.mark.slow
def test_an_alarm_stays_with_its_own_profile_until_an_audit_ends_it(paths, made, start_shim):
    shim = start_shim(profile=paths, **NO_MODEL)
    drift(shim)
    assert [alarm["digest"] for alarm in alarms(shim)] == [load_profile(paths[0]).questions[0].digest]
    assert [answer["x_gate"] for answer in answers(shim).values()] == ["confirm", "act"]
    assert (Path("ours.json.alarms").exists(), Path("theirs.json.alarms").exists()) == (True, False)

    write_rows("fresh.csv", range(1000, 1400))
    for name, left in (("theirs", 1), ("ours", 0)):
        flags = ["--column", "text", "--questions", made / f"{name}.yaml", "--endpoint", shim.base_url]
        assert (command("audit", "fresh.csv", *flags), len(alarms(shim))) == (0, left)


def test_batch_follows_every_profile(paths):
    Path("texts.csv").write_text(f"text\n{CLEAR}\n")
    Path("q.json").write_text(json.dumps(BOTH))
    flags = ["--column", "text", "--questions", "q.json", "--out", "out.csv", "--no-model"]
    assert command("batch", "texts.csv", *flags, "--profile", paths[0], "--profile", paths[1]) == 0
    (row,) = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert (row["ours_gate"], row["theirs_gate"]) == ("act", "act")
