"""Calibrating a plain table again, and tables that look cut short."""

import csv
import json
import shutil

import pytest

from oneletter.calibrate import fitting
from oneletter.calibrate.tries import FILE_NAME, TryLog, risk_of_try
from oneletter.policy.row_hashes import RowHashes, duplicate_key
from tests.calibrate.clerk import TEAM, Clerk, ticket, truth, write_tickets
from tests.calibrate.test_command import SAMPLES, desk  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def risk(desk, monkeypatch):
    """Calibrates on these tickets, and gives the risk that the test was allowed."""
    desk.ask({"team": TEAM})
    risks = []
    fit_and_certify = fitting.fit_and_certify

    def spy(data, config, *more):
        risks.append(config.risk)
        return fit_and_certify(data, config, *more)

    def calibrate(numbers, *flags, wide=("--no-wide",)):
        write_tickets(desk.table, numbers)
        desk.last = desk.found("--steps", "options-first", *wide, *flags)["team"]
        return pytest.approx(risks[-1])

    monkeypatch.setattr(fitting, "fit_and_certify", spy)
    return calibrate


def test_all_the_tries_together_take_five_percent():
    assert risk_of_try(1) == pytest.approx(0.04)
    assert 0.0499 < sum(risk_of_try(number) for number in range(1, 10_000)) < 0.05


def test_a_growing_table_spends_its_risk_and_a_rerun_or_fresh_rows_do_not(desk, risk):
    assert risk(range(150)) == 0.04
    assert risk(reversed(range(150)), "--no-suspend") == 0.04
    assert risk(range(200)) == 0.005
    assert any("try 2" in note for note in desk.last["notes"])
    assert risk(range(200)) == 0.005
    assert risk(range(200), "--max-error", "20%") == 0.01 / 6
    assert risk(range(195, 350)) == 0.04
    assert "confidential" not in (desk.folder / FILE_NAME).read_text()


def test_a_try_that_certifies_nothing_counts_under_any_name(desk, risk):
    assert risk(range(330), "--max-error", "2%", "--holdout", "0.5") == 0.04
    assert not desk.last["certified"]
    desk.out.unlink()
    desk.table, desk.out = desk.folder / "renamed.csv", desk.folder / "other.json"
    assert risk(range(340)) == 0.005


def test_too_few_rows_to_test_spend_nothing(risk):
    risk(range(25))
    assert risk(range(150)) == 0.04


class WideClerk(Clerk):
    def __init__(self):
        super().__init__()
        limits = self.card.limits.model_copy(update={"read_tokens": 56, "max_token_id": 1000})
        self.card = self.card.model_copy(update={"limits": limits})

    async def decide(self, request):
        reply = await super().decide(request)
        wide = [-9.0 - (len(request.state) * token) % 7 for token in request.x_options.wide or ()] or None
        answers = {name: answer.model_copy(update={"x_wide": wide}) for name, answer in reply.answers.items()}
        return reply.with_answers(answers)


def test_the_same_command_on_wider_reads_is_another_try(desk, risk):
    desk.clerk = WideClerk()
    risk(range(25))  # stores letters alone, which keeps the default from fitting on wide reads
    assert risk(range(150), wide=()) == 0.04
    assert risk(range(150), wide=["--wide"]) == 0.005
    assert risk(range(150), wide=()) == 0.01 / 6


def test_the_stored_sample_of_tries_opens(tmp_path):
    shutil.copy(SAMPLES / "tries-v1.jsonl", tmp_path / FILE_NAME)
    question = json.loads((tmp_path / FILE_NAME).read_text())["question"]
    rows = {duplicate_key(ticket(number)) for number in range(6)}
    assert TryLog(tmp_path).number_of(question, "other inputs", rows) == 2
    assert TryLog(tmp_path).number_of("another question", "other inputs", rows) == 1


def test_row_hashes_know_their_rows_alone_and_cannot_be_joined():
    rows = [ticket(number) for number in range(500)]
    hashes = RowHashes.of(rows[:250], "question")
    assert [hashes.has(f" {row.upper()}") for row in rows] == [True] * 250 + [False] * 250
    assert RowHashes.of(rows[249::-1], "question") == hashes
    assert hashes.hashes[:8] not in RowHashes.of(rows, "question").hashes


@pytest.mark.parametrize(
    ("loans", "is_sorted", "sign"),
    [(2, True, "come in runs"), (5, False, "five rows or more"), (4, False, None)],
)
def test_a_table_that_lacks_an_option_may_need_the_users_word(desk, loans, is_sorted, sign):
    desk.ask({"team": TEAM})
    rows = [(ticket(number), truth(number, TEAM)) for number in range(400)]
    rare = [row for row in rows if row[1] == "loans"][:loans]
    rows = [row for row in rows if row[1] in ("billing", "cards") or row in rare]
    if is_sorted:
        rows.sort(key=lambda row: row[1])
    with desk.table.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "team"), *rows])

    found = desk.found("--steps", "read")["team"]
    if sign:
        assert not found["certified"]
        assert all(part in found["shortfall"] for part in (sign, "'fraud'", "--random-sample"))
        found = desk.found("--steps", "read", "--random-sample")["team"]
    assert found["certified"]
