"""A served profile over its life: replaced, watched, suspended, audited."""

import csv
import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import oneletter
from oneletter.policy.decider import PolicyDecider
from oneletter.policy.drift import DriftMonitor, alarm_path
from oneletter.policy.profile import load_profile, save_profile
from oneletter.policy.reload import ProfileFiles, ProfileReloader
from oneletter.schemas.request import Request
from tests.calibrate.clerk import QUESTIONS as CLERKS
from tests.calibrate.clerk import Clerk, ticket
from tests.support.asking import decide
from tests.support.commands import command
from tests.support.servers import ROOT, client, eventually, shim_process
from tests.support.tiny_encoder import STRANGE, TOPICS, about, write_encoder

QUESTIONS = {"team": {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(TOPICS)}}
CLEAR = "billing billinga billingb"


def write_rows(path, numbers, relabel=lambda number, topic: topic):
    with Path(path).open("w", newline="") as file:
        rows = ((about(TOPICS[n % 4], n, clear=0.9, words=7), relabel(n, TOPICS[n % 4])) for n in numbers)
        csv.writer(file).writerows([("text", "team"), *rows])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """An encoder, questions, and a profile for each of three settings."""
    folder = tmp_path_factory.mktemp("made")
    (folder / "q.json").write_text(json.dumps(QUESTIONS))
    write_rows(folder / "t.csv", range(400))
    common = [folder / "t.csv", "--column", "text", "--questions", folder / "q.json", "--steps", "encoder"]
    common += ["--encoder", write_encoder(folder / "encoder")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("oneletter.calibrate.outputs.write_report", lambda *_: None)
        for name, *wishes in (("p", "5%"), ("loose", "20%"), ("mild", "5%", "--no-suspend")):
            assert command("calibrate", *common, "--out", folder / f"{name}.json", "--max-error", *wishes) == 0
    return folder


@pytest.fixture
def serve(made, start_shim, tmp_path, monkeypatch):
    monkeypatch.setattr("oneletter.decide.factory._WATCH_EVERY_S", 0.02)
    monkeypatch.chdir(tmp_path)
    shutil.copy(made / "p.json", "p.json")
    return lambda **settings: start_shim(**{"profile": tmp_path / "p.json"} | settings)


@pytest.fixture
def audit(made, capsys):
    def run(shim, *more):
        capsys.readouterr()
        table = ["fresh.csv", "--column", "text", "--questions", made / "q.json"]
        code = command("audit", *([] if "--clear" in more else table), "--endpoint", shim.base_url, *more)
        return code, *capsys.readouterr()

    return run


def ask(shim, state=CLEAR, **options):
    return decide(shim, {"state": state, "questions": QUESTIONS, "x_options": options})["answers"]["team"]


def drift(shim, count=40, **options):
    for number in range(count):
        ask(shim, " ".join(STRANGE[number >> shift & 3] for shift in (0, 2, 4, 6)), **options)


def alarms(shim):
    return shim.get("/health").json().get("alarms", [])


@pytest.mark.parametrize("settings", [{}, {"vllm": None, "no_model": True}])
def test_a_replaced_profile_is_taken_up_and_no_request_is_dropped(serve, made, settings):
    shim, bounds = serve(**settings), []

    def keep_asking():
        while bounds.count(0.2) < 20:
            bounds.append(ask(shim)["x_bound"]["max_error"])

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(keep_asking) for _ in range(3)]
        eventually(lambda: bounds)
        save_profile(load_profile(made / "loose.json"), Path("p.json"))
        assert [caller.result(60) for caller in callers] == [None] * 3
    assert bounds[0] == 0.05
    assert shim.get("/health").json()["settings"]["profile"] == load_profile(made / "loose.json").hash


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda path: path.write_text("{"), "not a whole JSON file"),
        (lambda path: path.unlink(), "cannot read"),
        (lambda path: shutil.copy(ROOT / "tests/samples/profile-v1.json", path), "made for the model clerk"),
    ],
)
def test_a_bad_file_leaves_the_old_profile_and_says_so(serve, made, caplog, spoil, said):
    shim = serve()
    spoil(Path("p.json"))
    eventually(lambda: said in shim.get("/health").json().get("profile_problem", ""))
    assert said in caplog.text and ask(shim)["x_gate"] == "act"
    shutil.copy(made / "p.json", "p.json")
    eventually(lambda: "profile_problem" not in shim.get("/health").json())


def test_drift_suspends_the_certificate_until_someone_clears_it(serve, audit, caplog):
    shim, sibling = serve(), serve()
    before = ask(shim)
    drift(shim, priority="bulk")
    assert not alarms(shim)

    drift(shim)
    (alarm,) = alarms(shim)
    cause = alarm["cause"]  # these texts show both signs
    assert (alarm["question"], alarm["suspended"]) == ("team", True)
    assert f'oneletter_alarm{{cause="{cause}",question="team",suspended="true"}} 1.0' in shim.get("/metrics").text
    assert "alarm on team" in caplog.text
    held = before | {"x_gate": "confirm", "x_certified": False, "x_suspended": True, "x_gate_reason": "suspended"}
    assert ask(shim) == ask(shim, priority="bulk") == held
    assert "x_suspended" not in ask(shim, gates={"act": 0.5})
    eventually(lambda: ask(sibling) == held)
    assert ask(serve()) == held  # as after a restart

    assert audit(shim, "--clear")[:2] == (0, "The alarm on team has ended.\n")
    assert ask(shim) == before and "oneletter_alarm{" not in shim.get("/metrics").text
    eventually(lambda: ask(sibling) == before)


def test_a_job_keeps_to_a_suspension_and_raises_no_alarm(serve, made, capsys):
    def gate(state=CLEAR):
        return decider.decide(state, QUESTIONS).answers["team"].x_gate

    with oneletter.connect(profile="p.json", no_model=True) as decider:
        for number in range(40):
            gate(" ".join(STRANGE[number >> shift & 3] for shift in (0, 2, 4, 6)))
        assert gate() == "act" and not Path("p.json.alarms").exists()
    drift(serve())
    with oneletter.connect(profile="p.json", no_model=True) as decider:
        assert gate() == "confirm"
    Path("texts.csv").write_text(f"text\n{CLEAR}\n")
    table = ["texts.csv", "--column", "text", "--questions", made / "q.json", "--out", "out.csv"]
    assert command("batch", *table, "--profile", "p.json", "--no-model") == 0
    assert next(csv.DictReader(Path("out.csv").read_text().splitlines()))["team_gate"] == "confirm"
    assert "suspended the certificate of team" in capsys.readouterr().err


async def test_a_profile_that_waits_for_other_traits_is_taken_up_when_they_come(tmp_path):
    old, clerk, path = load_profile(ROOT / "tests/samples/profile-v1.json"), Clerk(), tmp_path / "p.json"
    new = old.model_copy(update={"traits": {"read": "top-k"}})
    save_profile(old, path)
    files = ProfileFiles([path])
    decider = PolicyDecider(clerk, [files.primary])
    reloader, first_hash = ProfileReloader(decider, files), decider.profile_hash
    save_profile(new, path)
    await reloader.refresh()
    assert decider.profile_hash == first_hash
    clerk.card = clerk.card.model_copy(update={"traits": new.traits})
    await reloader.refresh()
    assert decider.profile_hash == new.hash != first_hash


def test_a_new_profile_whose_encoder_is_gone_leaves_the_old_one(serve, made):
    shim, stored = serve(), json.loads((made / "loose.json").read_text())
    stored["encoder"]["name"] = str(made / "gone")
    Path("p.json").write_text(json.dumps(stored))
    eventually(lambda: "cannot get the encoder" in shim.get("/health").json().get("profile_problem", ""))
    assert ask(shim)["x_bound"]["max_error"] == 0.05


def test_a_new_calibration_ends_the_alarm(serve, made):
    drift(shim := serve())
    assert alarms(shim)
    shutil.copy(made / "loose.json", "p.json")
    eventually(lambda: ask(shim)["x_gate"] == "act")


def test_a_profile_that_does_not_ask_for_it_is_not_suspended(serve, made):
    shutil.copy(made / "mild.json", "p.json")
    drift(shim := serve())
    assert [alarm["suspended"] for alarm in alarms(shim)] == [False]
    assert ask(shim)["x_gate"] == "act"


async def test_only_a_version_1_profile_is_said_to_be_made_on_raw_cells(made):
    early = load_profile(ROOT / "tests/samples/profile-v1.json")
    status = await PolicyDecider(Clerk(), [early]).describe()
    assert status.raw_cells == [policy.digest for policy in early.questions]
    assert not any(policy.raw_cells for policy in load_profile(made / "p.json").questions)


async def test_a_version_1_certificate_is_suspended_like_any_other(tmp_path):
    profile = load_profile(ROOT / "tests/samples/profile-v1.json")
    unwatched = PolicyDecider(Clerk(), [profile])
    watched = PolicyDecider(Clerk(), [profile], monitor=DriftMonitor({tmp_path / "p.json": profile}))
    sure = []
    for number in range(1500):
        request = Request(state=ticket(number), questions={"team": CLERKS["team"]})
        if (await unwatched.decide(request)).answers["team"].x_gate == "act":
            sure.append(request)
        else:
            await watched.decide(request)
    assert [(alarm.question, alarm.cause, alarm.suspended) for alarm in watched.monitor.alarms] == [
        ("team", "unsure", True)
    ]
    answer = (await watched.decide(sure[0])).answers["team"]
    assert (answer.x_gate, answer.x_certified, answer.x_suspended) == ("confirm", False, True)


@pytest.mark.parametrize("contents", ["", '{"version":1,"alarm":{"ques', '{"version":2,"alarm":null}'])
def test_an_alarm_file_that_cannot_be_read_suspends_until_it_is_cleared(made, tmp_path, caplog, contents):
    profiles = {tmp_path / "p.json": load_profile(made / "p.json")}
    (policy,) = profiles[tmp_path / "p.json"].questions
    path = alarm_path(policy, tmp_path / "p.json")
    path.parent.mkdir()
    path.write_text(contents)

    monitor = DriftMonitor(profiles)
    monitor.refresh()
    assert monitor.is_suspended(policy)
    assert [alarm.cause for alarm in monitor.alarms] == ["unreadable"]
    assert caplog.text.count(f"cannot read {path}") == 1
    assert path.read_text() == contents

    monitor.clear(None)
    assert not monitor.is_suspended(policy)
    assert not DriftMonitor(profiles).is_suspended(policy)


def test_where_nothing_can_be_written_the_worker_still_suspends(serve, caplog):
    Path("p.json.alarms").touch()
    drift(shim := serve())
    assert ask(shim)["x_gate"] == "confirm" and "only this worker" in caplog.text


@pytest.mark.slow
def test_every_worker_follows_the_file_and_the_alarm(made, tmp_path):
    path = Path(shutil.copy(made / "p.json", tmp_path))
    with shim_process("--no-model", "--profile", path, "--workers", "2") as server, client(server.url) as shim:
        eventually(lambda: server.output().count("ready:") == 2)
        drift(shim)
        eventually(lambda: server.output().count("alarm on team") == 2)
        shutil.copy(made / "loose.json", path)
        eventually(lambda: server.output().count("took up the profile") == 2)


def test_an_audit_that_holds_uses_the_certified_threshold_and_ends_the_alarm(serve, audit, caplog):
    caplog.set_level(logging.INFO)
    shim = serve()
    write_rows("fresh.csv", range(1000, 1030))
    unalarmed = json.loads(audit(shim, "--json")[1])["questions"]["team"]
    drift(shim)
    code, out, _ = audit(shim, "--json")
    assert (code, json.loads(out)["questions"]["team"]) == (0, unalarmed)
    assert unalarmed["verdict"] == "undecided" and unalarmed["automated"] > 0.8 and alarms(shim)

    write_rows("fresh.csv", range(1000, 1030 + unalarmed["labels_needed"] + 10))
    code, out, err = audit(shim)
    assert (code, out.splitlines()[0]) == (0, "team: holds") and "alarm on team has ended" in err
    assert ask(shim)["x_gate"] == "act"


def test_a_change_in_what_is_right_is_seen_only_by_an_audit(serve, audit):
    shim = serve()
    write_rows("fresh.csv", range(1000, 1100), lambda _, topic: "security" if topic == "fraud" else topic)
    code, out, _ = audit(shim, "--json")
    found = json.loads(out)["questions"]["team"]
    assert (code, found["verdict"], found["unknown_labels"]) == (1, "broken", ["security"])
    assert 0.05 < found["interval"][0] < found["error"] == pytest.approx(0.25, abs=0.05)
    assert "count as wrong: 'security'" in audit(shim)[1]
    assert [(alarm["cause"], alarm["suspended"]) for alarm in alarms(shim)] == [("audit", True)]


def test_a_models_own_answers_cannot_audit_it(serve, audit, made):
    shim = serve()
    Path("texts.csv").write_text("text\n" + "".join(f"{about('cards', n)}\n" for n in range(5)))
    command("batch", "texts.csv", "--questions", made / "q.json", "--out", "fresh.csv", "--endpoint", shim.base_url)
    code, _, err = audit(shim)
    assert code == 2 and "a model's own answers" in err


def test_an_audit_with_no_certificate_to_check_says_so(serve, shim, audit, tmp_path):
    write_rows("fresh.csv", range(1000, 1010))
    assert "has no profile" in audit(shim)[2]
    (other := tmp_path / "other.json").write_text(json.dumps({"team": QUESTIONS["team"] | {"instructions": "Who?"}}))
    code, _, err = audit(serve(), "--questions", other)
    assert code == 2 and "certifies none of these questions" in err
