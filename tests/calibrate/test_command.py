"""`oneletter calibrate` from table to served profile, against an invented model."""

import asyncio
import json
import math
import shutil
from pathlib import Path

import pytest

from oneletter.calibrate import outputs
from oneletter.calibrate.dataset import read_datasets
from oneletter.calibrate.reader import open_reads
from oneletter.decide import factory as connect
from oneletter.errors import UsageError
from oneletter.policy.decider import PolicyDecider
from oneletter.policy.profile import load_profile
from oneletter.prompts.answers import top_outcome
from oneletter.schemas.request import Request
from oneletter.tables.read import open_table
from tests.calibrate.clerk import QUESTIONS, TEAM, URGENT, Clerk, step_of, ticket, truth, write_tickets
from tests.support.commands import command

SAMPLES = Path(__file__).parents[1] / "samples"


class Desk:
    """A folder in which to run the command."""

    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self.capsys, self.clerk = folder, capsys, Clerk()
        self.table, self.out = folder / "tickets.csv", folder / "profile.json"
        self.reads = folder / "tickets.reads.jsonl"
        monkeypatch.setattr(connect, "Remote", lambda *_, **__: self.clerk)
        self.report = outputs.write_report
        monkeypatch.setattr(outputs, "write_report", lambda *_: None)  # charts are slow: one test draws them
        self.ask(QUESTIONS)

    def ask(self, questions):
        text = json.dumps({name: question.model_dump() for name, question in questions.items()})
        (self.folder / "questions.json").write_text(text)

    def run(self, *more):
        arguments = ["calibrate", self.table, "--questions", self.folder / "questions.json", "--out", self.out]
        status = command(*arguments, "--column", "text", "--max-error", "10%", "--retry-for", "0", *more)
        return status, *self.capsys.readouterr()

    def found(self, *more):
        code, out, err = self.run("--json", *more)
        assert code == 0, err
        return json.loads(out)["questions"]

    def refusal(self, *more):
        code, out, err = self.run(*more)
        assert (code, out) == (2, "")
        return err

    def serve(self, numbers, questions):
        async def answers():
            gated = PolicyDecider(self.clerk, [load_profile(self.out)])
            return [await gated.decide(Request(state=ticket(number), questions=questions)) for number in numbers]

        return asyncio.run(answers())


@pytest.fixture
def desk(tmp_path, monkeypatch, capsys):
    return Desk(tmp_path, monkeypatch, capsys)


def test_a_table_becomes_a_summary_a_profile_and_a_report_without_its_text(desk, monkeypatch):
    monkeypatch.setattr(outputs, "write_report", desk.report)
    questions = {"<b>team</b>": TEAM}
    desk.ask(questions)
    write_tickets(desk.table, range(400), questions)
    code, out, _ = desk.run()
    assert code == 0
    assert "% of rows at no more than 10% error; 1." in out
    page = (desk.folder / "profile.html").read_text()
    assert "&lt;b&gt;team" in page
    assert "<b>team" not in page
    assert page.count("<img") == 2
    assert not any("confidential" in text for text in (out, page, desk.out.read_text(), desk.reads.read_text()))


@pytest.mark.parametrize("steps", ["options-first,read,reread", "options-first,reason"])
def test_the_server_does_exactly_what_was_certified(desk, steps):
    desk.clerk = Clerk(late=lambda number: number % 7 == 0)
    desk.ask({"team": TEAM})
    write_tickets(desk.table, range(600))
    found = desk.found("--steps", steps, "--max-error", "0.06", "--person-cost", "50")["team"]
    assert len(found["policy"]) > 1
    samples = read_datasets(open_table(desk.table), [], {"team": TEAM}, ["text"])
    held = [int(example.state.split()[-1]) for example in samples["team"].examples[:300]]
    replies = desk.serve(held, {"renamed": TEAM})
    acted = [
        (n, r.answers["renamed"]) for n, r in zip(held, replies, strict=True) if r.answers["renamed"].x_gate == "act"
    ]
    certificate = load_profile(desk.out).questions[0].certificate
    assert len(acted) == certificate.acted
    assert sum(answer.choice != truth(number, TEAM) for number, answer in acted) == certificate.wrong
    assert sum(reply.usage.x_computed_tokens for reply in replies) / 300 == pytest.approx(found["tokens_after"])


def test_the_bound_holds_on_new_rows_for_fewer_tokens(desk):
    write_tickets(desk.table, range(600))
    found = desk.found()
    replies = dict(zip(range(1000, 2000), desk.serve(range(1000, 2000), QUESTIONS), strict=True))
    for name, question in QUESTIONS.items():
        acted = {n: reply.answers[name] for n, reply in replies.items() if reply.answers[name].x_gate == "act"}
        assert len(acted) > 600
        assert sum(top_outcome(a.probabilities) != truth(n, question) for n, a in acted.items()) <= 0.1 * len(acted)
        assert found[name]["tokens_after"] < found[name]["tokens_before"]
    steps = {(name, step_of(r.x_options)) for r in desk.clerk.requests for name in r.questions}
    assert not steps & {("urgent", "reread"), ("urgent", "reason"), ("team", "reason")}


def test_a_broken_run_resumes_and_another_bound_needs_no_model(desk):
    write_tickets(desk.table, range(100))
    desk.clerk = Clerk(answers_left=120)
    assert desk.run()[0] == 1
    assert desk.run()[0] == 1
    assert not desk.out.exists()
    with desk.reads.open("a") as file:
        file.write('{"row": "cut sho')
    desk.clerk = Clerk()
    desk.found()
    assert len(desk.clerk.requests) == 5 * 100 - 120
    desk.clerk = Clerk(answers_left=0)
    desk.found("--max-error", "0.2")
    assert load_profile(desk.out).questions[0].certificate.bound.max_error == 0.2


def test_the_reads_are_raw_logprobs_and_are_never_used_for_another_model_or_wording(desk):
    desk.ask({"urgent": URGENT})
    write_tickets(desk.table, range(20))
    desk.found("--steps", "read")
    assert sum(map(math.exp, json.loads(desk.reads.read_text().splitlines()[-1])["logprobs"])) == pytest.approx(0.5)
    desk.clerk = Clerk(fingerprint="f2")
    desk.found("--steps", "read")
    assert (len(desk.clerk.requests), load_profile(desk.out).fingerprint) == (20, "f2")
    desk.ask({"urgent": URGENT.model_copy(update={"instructions": "Can it wait?"})})
    desk.found("--steps", "read")
    assert len(desk.clerk.requests) == 40


def test_too_few_rows_certify_nothing_and_still_correct(desk):
    write_tickets(desk.table, range(100))
    found = desk.found("--max-error", "0.05", "--steps", "options-first")["team"]
    assert "there are 100 independent rows" in found["shortfall"]
    assert "at least 126" in found["shortfall"]
    team = load_profile(desk.out).questions[0]
    assert (team.certificate, found["fitted_rows"]) == (None, 100)
    assert team.stages[0].correction.kind != "none"


def test_one_class_certifies_nothing_and_teaches_no_bias(desk):
    desk.ask({"urgent": URGENT})
    write_tickets(desk.table, [number for number in range(400) if truth(number, URGENT) == "yes"])
    found = desk.found()["urgent"]
    assert "every row has the label 'yes'" in found["shortfall"]
    assert "at least 62" in found["shortfall"]
    assert all(stage.correction.bias is None for stage in load_profile(desk.out).questions[0].stages)


def test_copies_count_once_in_the_test_however_the_table_is_sorted(desk):
    write_tickets(desk.table, [*range(200), *range(200)])
    found = desk.found("--holdout", "0.5")["team"]
    assert (found["certified"], found["fitted_rows"], found["measured_rows"]) == (True, 200, 100)
    clean = desk.out.read_text()
    write_tickets(desk.table, [*reversed(range(200)), *range(200)])
    desk.found("--holdout", "0.5")
    assert desk.out.read_text() == clean
    with desk.table.open("a") as file:
        file.write(f" CONFIDENTIAL  ticket 3,{next(t for t in TEAM.outcomes if t != truth(3, TEAM))},\n")
    notes = desk.found()["team"]["notes"]
    assert "401 rows form 200 groups" in notes[0]
    assert "largest has 3 rows" in notes[0]
    assert "tickets.csv:402" in notes[1]


def test_review_rows_feed_the_correction_and_never_the_certificate(desk):
    write_tickets(desk.table, range(200))
    review = write_tickets(desk.folder / "review.csv", range(150, 400), oneletter_review_v1="unsure")
    found = desk.found("--review", review)["team"]
    # 24 of the 50 review rows that copy a table's row are in a fitting row's group, and the rest in a held-out row's.
    assert (found["certified"], found["fitted_rows"], found["measured_rows"]) == (True, 324, 100)
    desk.table = review
    assert "not a fair sample" in desk.found()["team"]["shortfall"]


def test_labels_are_taken_as_typed_and_an_unknown_one_is_named_before_any_read(desk):
    rows = "text,Team,urgent\nticket 1, Cards ,TRUE\nticket 2,FRAUD,0\nticket 3,,y\n"
    desk.table.write_text(rows + "ticket 4,sales,no\n")
    message = desk.refusal()
    assert "tickets.csv:5" in message
    assert "sales" in message
    assert not desk.clerk.requests
    desk.table.write_text(rows)
    assert [each["fitted_rows"] for each in desk.found().values()] == [2, 3]


def test_a_row_too_long_for_the_model_is_named_and_left_out(desk):
    write_tickets(desk.table, range(30))
    with desk.table.open("a") as file:
        file.write("9" * 2000 + ",cards,yes\n")
    found = desk.found()["team"]
    assert found["fitted_rows"] == 30
    assert "tickets.csv:32" in found["notes"][0]


@pytest.mark.parametrize(("card", "requests"), [({"joint": True}, 100), ({}, 200)])
def test_a_relayed_model_gets_only_the_plain_read(desk, card, requests):
    desk.clerk = Clerk(read="relayed", **card)
    write_tickets(desk.table, range(100))
    desk.found("--max-error", "0.2")
    assert len(desk.clerk.requests) == requests
    assert {(request.x_options.layout, request.x_options.reread) for request in desk.clerk.requests} == {(None, None)}
    assert desk.serve([1], QUESTIONS)[0].answers["team"].x_certified
    assert desk.serve([1], {"team": TEAM})[0].answers["team"].x_certified is not bool(card)


def test_a_routed_model_is_calibrated_under_its_name(desk):
    desk.clerk = Clerk(other_models=["clef"])
    write_tickets(desk.table, range(5))
    desk.found("--model", "clef")
    assert (load_profile(desk.out).model, load_profile(desk.out).fingerprint) == ("clef", "of-clef")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-error", "5"], "such as 0.2 or 20%"),
        (["--max-error", "nan"], "--max-error"),
        (["--holdout", "1"], "--holdout"),
        (["--steps", "guess"], "options-first, read"),
        (["--person-cost", "inf"], "--person-cost"),
        (["--reason-deadline", "nan"], "--reason-deadline"),
        (["--column", "team"], "holds the labels"),
        (["--out", "tickets.csv"], "would overwrite"),
        (["--out", "notes.txt"], "not a profile"),
        (["--out", "missing/profile.json"], "cannot write"),
        (["--reads", "notes.txt"], "not a file of oneletter's predictions"),
    ],
)
def test_bad_arguments_are_refused_before_any_read_and_cost_no_file(desk, monkeypatch, arguments, message):
    monkeypatch.chdir(desk.folder)
    table = write_tickets(desk.table, range(5)).read_text()
    Path("notes.txt").write_text("mine")
    assert message in desk.refusal(*arguments)
    assert (desk.clerk.requests, desk.table.read_text(), Path("notes.txt").read_text()) == ([], table, "mine")


def test_twin_questions_are_refused(desk):
    desk.ask({"team": TEAM, "again": TEAM})
    write_tickets(desk.table, range(5), {"team": TEAM, "again": TEAM})
    assert "the same but for their ids" in desk.refusal()


def test_two_runs_cannot_share_a_reads_file(desk):
    write_tickets(desk.table, range(5))
    with open_reads(desk.reads):
        assert "another run" in desk.refusal()


def test_version_1_reads_still_spare_the_model(desk):
    shutil.copy(SAMPLES / "reads-v1.jsonl", desk.reads)
    write_tickets(desk.table, range(3))
    desk.clerk = Clerk(answers_left=0)
    assert desk.found()["team"]["fitted_rows"] == 3
    desk.reads.write_text(desk.reads.read_text().replace('"version": 3', '"version": 4'))
    with pytest.raises(UsageError, match="upgrade"), open_reads(desk.reads):
        pass


def test_a_row_that_was_too_long_is_asked_again_once_the_server_is_up(desk, monkeypatch):
    write_tickets(desk.table, range(30))
    with desk.table.open("a") as file:
        file.write(ticket(30) + "x" * 2000 + ",cards,yes\n")
    desk.found()
    before = desk.reads.read_bytes()
    assert (desk.found()["team"]["fitted_rows"], desk.reads.read_bytes()) == (30, before)
    desk.clerk = Clerk(answers_left=0)
    assert desk.found()["team"]["fitted_rows"] == 30
    desk.clerk = Clerk()
    decide = desk.clerk.decide
    monkeypatch.setattr(desk.clerk, "decide", lambda request: decide(request.model_copy(update={"state": ticket(30)})))
    assert desk.found()["team"]["fitted_rows"] == 31


@pytest.mark.parametrize("flag", ["--report", "--out", "--reads"])
def test_a_recorded_run_is_never_replaced(desk, flag):
    write_tickets(desk.table, range(3))
    (run := desk.folder / "run.jsonl").write_text('{"task_id": "a"}\n')
    assert flag in desk.refusal(flag, run)
    assert run.read_text() == '{"task_id": "a"}\n'


def test_half_a_surrogate_pair_is_named_with_its_row(desk):
    desk.table = desk.folder / "t.jsonl"
    desk.table.write_text(json.dumps({"text": "cut \ud83d", "team": "cards", "urgent": "no"}))
    assert "t.jsonl:1: half of a surrogate pair" in desk.refusal()
