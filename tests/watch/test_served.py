"""A served profile over its life: replaced, watched, suspended, audited."""

import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from oneletter.cli import main
from oneletter.decide.gates.gated import Gated
from oneletter.decide.gates.profile import load_profile, save_profile
from oneletter.decide.gates.watched import Watched
from oneletter.wire.request import Request
from tests.calibrate.clerk import QUESTIONS as CLERKS
from tests.calibrate.clerk import Clerk, ticket
from tests.support.asking import decide
from tests.support.servers import ROOT, eventually
from tests.support.tiny_encoder import STRANGE, TOPICS, about, write_encoder

QUESTIONS = {"team": {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(TOPICS)}}
CLEAR = "billing billinga billingb"


def write_rows(path, numbers, relabel=lambda number, topic: topic):
    with Path(path).open("w", newline="") as file:
        rows = ((about(TOPICS[n % 4], n, clear=0.9, words=7), relabel(n, TOPICS[n % 4])) for n in numbers)
        csv.writer(file).writerows([("text", "team"), *rows])


def command(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """An encoder, questions, and a profile for each of three wishes."""
    folder = tmp_path_factory.mktemp("made")
    (folder / "q.json").write_text(json.dumps(QUESTIONS))
    write_rows(folder / "t.csv", range(400))
    common = [folder / "t.csv", "--column", "text", "--questions", folder / "q.json", "--steps", "encoder"]
    common += ["--encoder", write_encoder(folder / "encoder")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("oneletter.calibrate.outputs.write_report", lambda *_: None)
        for name, *wishes in (("p", "5%"), ("loose", "20%")):
            assert command("calibrate", *common, "--out", folder / f"{name}.json", "--max-error", *wishes) == 0
    return folder


@pytest.fixture
def serve(made, start_shim, tmp_path, monkeypatch):
    monkeypatch.setattr("oneletter.decide.keeper._LOOK_EVERY_S", 0.02)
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


async def test_a_version_1_certificate_is_watched_and_never_suspended(tmp_path):
    profile = load_profile(ROOT / "tests/samples/profile-v1.json")
    plain = Gated(Clerk(), profile)
    watched = Watched(plain, profile, tmp_path / "p.json")
    requests = [Request(state=ticket(number), questions=CLERKS) for number in range(1500)]
    unsure = [each for each in requests if (await plain.decide(each)).answers["team"].x_gate != "act"]
    for each in [*unsure, *requests[:20]]:
        assert await watched.decide(each) == await plain.decide(each)
    assert ("team", "unsure", False) in [(each.question, each.cause, each.suspended) for each in watched.alarms]
