"""The encoder's step, from a table to a served profile, with a tiny encoder and an invented model."""

import asyncio
import csv
import json
import subprocess
import sys

import pytest

from oneletter.calibrate import outputs
from oneletter.calibrate.dataset import read_datasets
from oneletter.decide.factory import open_decider
from oneletter.errors import UsageError
from oneletter.policy.decider import PolicyDecider
from oneletter.policy.encoder import MAX_CHARACTERS, SentenceEncoder
from oneletter.policy.profile import load_profile
from oneletter.schemas.request import Noul, Request
from oneletter.settings import Settings
from oneletter.tables.read import open_table
from tests.calibrate.clerk import TEAM, URGENT, Clerk, step_of, ticket, truth
from tests.calibrate.test_command import Desk
from tests.support.servers import client, running_shim
from tests.support.tiny_encoder import about, write_encoder

FRAUD = Noul(instructions="Is it fraud?")


def text(number, clear=0.8):
    return f"{ticket(number)} {about(truth(number, TEAM), number, clear=clear)}"


def labels(number):
    team = truth(number, TEAM)
    return {"team": team, "urgent": truth(number, URGENT), "fraud": "yes" if team == "fraud" else "no"}


class Office(Desk):
    def fill(self, questions, count=600, clear=0.8):
        self.ask(questions)
        with self.table.open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["text", *questions])
            table.writerows([text(n, clear), *(labels(n)[name] for name in questions)] for n in range(count))

    def replies(self, states, questions):
        async def ask():
            gated = PolicyDecider(self.clerk, [load_profile(self.out)])
            return [await gated.decide(Request(state=state, questions=questions)) for state in states]

        return asyncio.run(ask())


@pytest.fixture
def office(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SHIM_ENCODER", str(write_encoder(tmp_path / "tiny")))
    return Office(tmp_path, monkeypatch, capsys)


def steps(found):
    return [rung["step"] for rung in found["policy"]]


@pytest.mark.parametrize("allowed", ["encoder", "encoder,options-first,read", "encoder,reason"])
def test_the_server_does_exactly_what_was_certified(office, allowed):
    office.clerk = Clerk(late=lambda number: number % 7 == 0)
    office.fill({"team": TEAM}, clear=0.65)
    found = office.found("--steps", allowed, "--person-cost", "20", "--budget", "0.7")["team"]
    assert (steps(found)[0], len(steps(found)) > 1) == ("encoder", allowed != "encoder")
    samples = read_datasets(open_table(office.table), [], {"team": TEAM}, ["text"])
    held = samples["team"].examples[:300]
    replies = office.replies([each.state for each in held], {"q": TEAM})
    answers = [reply.answers["q"] for reply in replies]
    wrong = [a.choice != each.label for a, each in zip(answers, held, strict=True) if a.x_gate == "act"]
    certificate = load_profile(office.out).questions[0].certificate
    assert (len(wrong), sum(wrong)) == (certificate.acted, certificate.wrong)
    assert sum(reply.usage.x_computed_tokens for reply in replies) / 300 == pytest.approx(found["tokens_after"])
    assert sum(each["automated"] for each in found["options"]) == certificate.acted


def test_each_question_gets_the_source_that_knows_it(office):
    office.fill({"team": TEAM, "urgent": URGENT}, clear=0.9)
    found = office.found()
    assert (steps(found["team"])[0], found["team"]["reads_per_row"] < 0.1) == ("encoder", True)
    assert len(steps(found["team"])) > 1  # so that an unfamiliar text has somewhere to go
    assert found["urgent"]["reads_per_row"] >= 0.95
    assert min(each["accuracy_after"] for each in found.values()) > 0.9


def test_a_useless_encoder_is_not_chosen_for_being_free_where_nothing_is_certified(office):
    office.fill({"urgent": URGENT}, count=50)
    assert office.found("--person-cost", "0")["urgent"]["accuracy_after"] > 0.85


def test_two_weak_opinions_are_blended_into_a_better_one(office):
    office.fill({"team": TEAM}, count=1000, clear=0.5)
    one, other, both = (
        office.found("--steps", allowed)["team"] for allowed in ("encoder", "options-first", "encoder,options-first")
    )
    assert both["policy"][-1]["correction"] == "blend"
    assert both["accuracy_after"] > max(one["accuracy_after"], other["accuracy_after"]) + 0.03


def test_an_unfamiliar_or_endless_text_climbs_and_gets_the_letters_alone(office, monkeypatch):
    office.fill({"team": TEAM}, clear=0.55)
    office.found("--steps", "encoder,options-first")
    decide = office.clerk.decide
    monkeypatch.setattr(office.clerk, "decide", lambda request: decide(request.model_copy(update={"state": "7"})))
    states = ["weather football cards", "recipe holiday loans", "cards " * MAX_CHARACTERS]
    first, *others = (reply.answers["q"] for reply in office.replies(states, {"q": TEAM}))
    assert (first.x_steps, first.x_unfamiliar) == (["encoder", "options-first"], True)
    assert others == [first, first]


def test_a_joint_model_is_still_sent_every_question(office):
    office.clerk = Clerk(read="relayed", joint=True)
    questions = {"team": TEAM, "urgent": URGENT}
    office.fill(questions, count=200, clear=1)
    office.found()
    (reply,) = office.replies([text(900, 1)], questions)
    assert (reply.answers["team"].x_steps, list(office.clerk.requests[-1].questions)) == (["encoder"], list(questions))


def test_an_option_with_no_rows_is_learned_from_its_name(office):
    office.ask({"team": TEAM})
    rows = [f"{text(n, 1)},{truth(n, TEAM)}" for n in range(40) if truth(n, TEAM) != "loans"]
    office.table.write_text("\n".join(["text,team", *rows]))
    office.found("--steps", "encoder")
    assert office.replies(["loansa loansb"], {"q": TEAM})[0].answers["q"].choice == "loans"


@pytest.mark.parametrize("count", [1, 2, 7])
def test_a_handful_of_rows_still_gives_a_profile(office, count):
    office.fill({"team": TEAM, "fraud": FRAUD}, count)
    assert not any(each["certified"] for each in office.found("--steps", "encoder").values())
    assert office.replies(["cards"], {"q": FRAUD})[0].answers["q"].x_gate != "act"


def test_the_encoder_alone_needs_no_server_and_is_served_with_no_model(office, monkeypatch):
    monkeypatch.setattr(outputs, "write_report", office.report)
    office.clerk = Clerk(answers_left=0)
    office.fill({"team": TEAM, "fraud": FRAUD}, count=300)
    code, out, err = office.run("--steps", "encoder")
    assert (code, office.reads.exists(), "--no-model" in err) == (0, False, True)
    assert "the encoder, with no model" in out
    assert "confidential" not in office.out.read_text() + (office.folder / "profile.html").read_text()
    embedded, split = [], SentenceEncoder.split
    monkeypatch.setattr(SentenceEncoder, "split", lambda self, text: embedded.append(text) or split(self, text))
    questions = {"team": TEAM.model_dump(), "fraud": FRAUD.model_dump()}
    with running_shim(profile=office.out, no_model=True) as url, client(url) as shim:

        def ask(state, **more):
            return shim.post("/v1/systemone", json={"state": state, "questions": questions} | more)

        team, fraud = ask(about("fraud", 0, clear=1)).json()["answers"].values()
        assert (team["choice"], fraud["noul"] > 0.9, len(embedded)) == ("fraud", True, 1)
        assert (team["x_steps"], team["x_gate"], team["x_certified"]) == (["encoder"], "act", True)
        strange = ask("weather football recipe fraud fraud").json()["answers"]["team"]
        assert (strange["x_gate"], strange["x_unfamiliar"], strange["confidence"] > 0.8) == ("escalate", True, True)
        refusals = {
            "only its profile's questions (team, fraud)": ask("cards", questions={"q": URGENT.model_dump()}),
            "cannot take steps": ask("cards", x_options={"reason": True}),
            "max_tokens_exceeded": ask("cards " * MAX_CHARACTERS),
        }
        assert all(reply.status_code == 422 and why in reply.text for why, reply in refusals.items())
        assert shim.get("/health").json()["engine"] == "encoder"


def test_a_profile_of_the_encoder_alone_stands_in_front_of_any_model(office):
    office.fill({"team": TEAM}, count=200)
    office.found("--steps", "encoder")
    (reply,) = office.replies([text(900)], {"team": TEAM, "urgent": URGENT})
    assert [answer.x_certified for answer in reply.answers.values()] == [True, False]


def test_a_ladder_that_needs_the_model_is_not_served_without_it(office):
    office.fill({"urgent": URGENT}, count=100)
    office.found()
    with pytest.raises(UsageError, match="needs a model for urgent"):
        asyncio.run(open_decider(Settings(profile=office.out, no_model=True)).__aenter__())


def test_offline_the_step_is_left_out_unless_it_was_asked_for(office, monkeypatch):
    monkeypatch.delenv("SHIM_ENCODER")
    office.fill({"team": TEAM}, count=20)
    code, _, err = office.run()
    assert (code, "without the encoder step" in err, load_profile(office.out).encoder) == (0, True, None)
    for asked in (["--steps", "encoder"], ["--encoder", "some/typo"]):
        code, _, err = office.run(*asked)
        assert (code, "cannot get the encoder" in err) == (1, True)


@pytest.mark.parametrize(
    ("budget", "read"), [("0", set()), ("0.1", {"options-first"}), ("0.33", {"options-first", "read"})]
)
def test_steps_that_the_budget_rules_out_are_never_read(office, budget, read):
    office.fill({"team": TEAM}, count=60)
    found = office.found("--budget", budget)["team"]
    assert {step_of(request.x_options) for request in office.clerk.requests} == read
    assert found["notes"][-1].endswith("reread.")
    office.clerk = Clerk(answers_left=0)
    assert office.found("--budget", budget)["team"] == found


def test_a_rare_option_that_is_mostly_missed_stands_out(office):
    office.ask({"team": TEAM})
    common = [n for n in range(900) if truth(n, TEAM) != "fraud"]
    rows = [f"{text(n, 1)},{'fraud' if n % 30 == 0 else truth(n, TEAM)}" for n in common]
    office.table.write_text("\n".join(["text,team", *rows]))
    out = office.run("--steps", "encoder")[1]
    assert (out.count("Look out for"), "Look out for fraud" in out, "at no more than 10%" in out) == (1, True, True)


def test_serving_with_no_model_loads_no_heavy_library(office):
    office.fill({"team": TEAM}, count=20)
    office.found("--steps", "encoder")
    script = (
        "import json, sys, oneletter, oneletter.cli.serve\n"
        f"with oneletter.connect(profile={str(office.out)!r}, no_model=True) as decider:\n"
        f"    decider.decide('cards', {{'q': {TEAM.model_dump()!r}}})\n"
        "print(json.dumps(list(sys.modules)))"
    )
    loaded = set(json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout))
    assert loaded & {"onnxruntime", "torch", "transformers", "scipy", "matplotlib"} == {"onnxruntime"}
