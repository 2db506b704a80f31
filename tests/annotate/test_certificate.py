"""A sample's certificate stays valid however its labeller behaves."""

import json
import os
from itertools import islice
from pathlib import Path

import pytest

from oneletter.annotate.forecast import Forecaster, LabelSnapshot
from oneletter.calibrate import fitting
from oneletter.calibrate.dataset import NO_LABEL, read_datasets
from oneletter.calibrate.risk_control import alpha_spending
from oneletter.policy.encoder import load_encoder
from oneletter.policy.profile import load_profile
from oneletter.tables.layouts import DRAWN
from oneletter.tables.read import open_table
from tests.annotate.kit import FILES, label, labelling, read, rewrite, set_up, text, truth, write


@pytest.fixture
def calibrate(run):
    def found(more=""):
        ended = run(f"calibrate out.csv {FILES} --max-error 15% --steps encoder --out p.json --json {more}")
        assert ended.code == 0, ended.err
        return json.loads(ended.out)["questions"]["team"]

    return found


@pytest.fixture
def risk(calibrate, monkeypatch):
    """Calibrates, and gives the chance of a false certificate that the test was allowed."""
    risks = []
    fit_and_certify = fitting.fit_and_certify

    def spy(data, config, *more):
        risks.append(config.risk)
        return fit_and_certify(data, config, *more)

    def found(more=""):
        calibrate(more)
        return pytest.approx(risks[-1])

    monkeypatch.setattr(fitting, "fit_and_certify", spy)
    return found


def test_a_round_is_not_tested_again_for_free_on_other_labels_or_settings(risk, calibrate):
    work = labelling()
    label(work, 200)
    assert risk() == 0.01
    assert risk("--holdout 0.2 --no-suspend") == 0.01
    work.undo()
    label(work, 1, lambda state: "cards" if truth(state) != "cards" else "loans")
    assert risk() == 0.005
    assert "tested before" in " ".join(calibrate()["notes"])
    label(work, 200)
    assert risk() == 0.0125
    assert risk("--max-error 20%") == 0.01 / 6


def test_undoing_a_tables_last_row_and_adding_rows_buys_no_new_risk(risk):
    set_up(rows=150)
    work = labelling()
    label(work, 150)
    assert risk() == 0.05
    work.undo()
    set_up(rows=155)
    label(labelling(), 6)
    assert read("out.csv")[-1][DRAWN] == "155 certify last"
    assert risk() == 0.005


@pytest.mark.parametrize("most", [None, 1, 100, 101, 5000])
def test_all_the_tests_together_take_no_more_than_the_five_percent(most):
    total = sum(each.risk for each in islice(alpha_spending(most), 30))
    assert total == pytest.approx(0.05) and total <= 0.05 + 1e-12


def test_between_two_sizes_every_calibration_is_the_same_one(calibrate):
    work = labelling()
    label(work, 150)
    assert "first test is after about 50 more" in calibrate()["shortfall"]
    label(work, 50)
    assert (calibrate()["measured_rows"], calibrate()["certified"]) == (100, True)
    first = Path("p.json").read_text()
    label(work, 190)
    work.record(work.next_assignment(work.sample.candidates()), "cards")
    rewrite("out.csv", read("out.csv")[::-1])
    write("review.csv", [("text", "team"), *((text(number), "cards") for number in range(2000, 2050))])
    notes = " ".join(calibrate("--review review.csv --holdout 0.2")["notes"])
    assert Path("p.json").read_text() == first
    assert "wait for the next test: 191" in notes and "second try" in notes
    label(labelling(), 10)
    assert (calibrate()["measured_rows"], calibrate()["fitted_rows"]) == (200, 201)


@pytest.mark.parametrize(
    ("marker", "why"),
    [(DRAWN, "first test is after"), ("team_probability", "--match"), ("oneletter_review_v1", "not a fair sample")],
)
def test_a_header_that_was_turned_into_words_still_tells(calibrate, marker, why):
    label(labelling(), 150)
    write("out.csv", [("Id", "Text", "Team", marker.replace("_", " ").title()), *map(dict.values, read("out.csv"))])
    assert why in calibrate()["shortfall"]


def test_a_small_table_is_tested_when_it_ends(calibrate):
    set_up(rows=150)
    work = labelling()
    label(work, 149)
    assert not calibrate()["certified"]
    label(work, 1)
    assert calibrate()["certified"]


def test_a_table_that_has_grown_is_tested_again_on_its_new_rows_alone(calibrate):
    set_up(rows=300)
    old = label(labelling(), 300)
    tested = calibrate()["measured_rows"]
    first = Path("p.json").read_text()
    assert tested > 100

    set_up(rows=303)
    assert set(label(labelling(), 3)) == set(map(text, range(300, 303)))
    assert "wait for the next test: 3" in " ".join(calibrate()["notes"])
    assert Path("p.json").read_text() == first

    set_up(rows=1000)
    work = labelling()
    assert not set(old) & set(label(work, 2 * tested + 4))
    dataset = read_datasets(open_table(Path("out.csv")), [], work.sample.questions, ["text"])["team"]
    certifying = {example.state for example in dataset.examples if example.certifying}
    assert len(certifying) == tested and certifying.isdisjoint(old)
    assert set(old) <= {example.state for example in dataset.examples}
    assert dataset.label_progress.filled.risk == pytest.approx(0.01)
    assert LabelSnapshot.of(work.sample, "team").progress == dataset.label_progress
    assert calibrate()["certified"] and Path("p.json").read_text() != first
    assert "tested before" not in " ".join(calibrate()["notes"])


def test_a_skipped_certifying_row_counts_as_wrong_and_a_dropped_one_is_missed(calibrate, run):
    label(labelling(), 200)
    calibrate()
    before, rows = load_profile(Path("p.json")).questions[0].certificate, read("out.csv")
    rewrite("out.csv", [row | {"team": ""} if row[DRAWN] in ("2 certify", "4 certify") else row for row in rows])
    assert "counts as wrong: 2" in " ".join(calibrate()["notes"])
    after = load_profile(Path("p.json")).questions[0].certificate
    assert (after.bound.rows, after.acted, after.wrong) == (100, before.acted, before.wrong + 2)
    audited = read_datasets(open_table(Path("out.csv")), [], labelling().sample.questions, ["text"], for_audit=True)[
        "team"
    ]
    assert (len(audited.examples), [each.label for each in audited.examples].count(NO_LABEL)) == (200, 2)
    rewrite("out.csv", rows[:1] + rows[2:])
    assert "lost row 2" in run(f"calibrate out.csv {FILES} --max-error 15% --steps encoder --out p.json").err


def test_the_estimate_comes_from_random_fitting_rows_alone_and_is_near_the_certificate(calibrate):
    def forecast():
        forecaster = Forecaster(load_encoder(os.environ["SHIM_ENCODER"]), 0.15)
        return forecaster.forecast({"team": LabelSnapshot.of(labelling().sample, "team")})["team"]

    work = labelling()
    label(work, 10)
    assert forecast().describe(0.15) == "too few labels for an estimate; the next test is after 190 more"
    label(work, 90)
    assert "automated at 15% error with 100 more" in forecast().describe(0.15)
    label(work, 100)
    honest = forecast()
    assert honest.now == pytest.approx(calibrate()["automated"], abs=0.1)
    for _ in range(10):
        turn = work.next_assignment(work.sample.candidates())
        work.record(turn, "cards" if truth(turn.item.state) != "cards" else "loans")
    rewrite("out.csv", [row | {"team": "fraud"} if "certify" in row[DRAWN] else row for row in read("out.csv")])
    assert forecast() == honest
    assert not calibrate()["certified"]
    label(labelling(), 150, lambda _: None)
    assert forecast().now < honest.now
