"""Bounds on misses: which are chosen, what they certify, and how they are served, reported and audited."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import oneletter
from benchmarks.calibration import simulate
from oneletter.annotate.forecast import Forecaster, LabelSnapshot
from oneletter.calibrate import outputs, student
from oneletter.calibrate.by_option import OptionFigures, worst_and_commonest
from oneletter.calibrate.cascade_search import CalibrationConfig
from oneletter.calibrate.certification import fit_and_certify
from oneletter.calibrate.misses import MissTarget, miss_targets
from oneletter.calibrate.options import parse_max_miss
from oneletter.calibrate.risk_control import LabelProgress, Round
from oneletter.calibrate.thresholds import plan_steps
from oneletter.errors import UsageError
from oneletter.policy.drift import DriftDetector
from oneletter.policy.encoder import load_encoder
from oneletter.policy.encoding import EncodedBlock, Encoding
from oneletter.policy.gate import gate, withdraw
from oneletter.policy.profile import Match, load_profile, save_profile
from oneletter.policy.question_run import QuestionRun
from oneletter.policy.random_features import Embeddings
from oneletter.prompts.answers import build_answer
from oneletter.schemas.reply import Agreement, MissBound
from oneletter.schemas.request import Gates
from tests.calibrate.clerk import TEAM, URGENT
from tests.policy.test_decider import CERTIFICATE, policy, profile
from tests.support import commands
from tests.support.tiny_encoder import about, write_encoder

SHAPES = {shape.name: shape for shape in simulate.SHAPES}


def population(world):
    return simulate.population(world(np.random.default_rng(0)))


# Choosing the bounds


@pytest.mark.parametrize(
    ("counts", "max_error", "asked", "expected"),
    [
        ((94, 6, 0), 0.1, {}, [((1, 2), 0.2)]),
        ((3, 94, 3), 0.05, {}, [((0, 2), 0.2)]),
        ((90, 5, 5), 0.05, {}, []),
        ((81, 10, 9), 0.3, {}, [((1, 2), 0.2)]),
        ((80, 10, 10), 0.3, {}, []),
        ((50, 25, 25), 0.1, {"b": 0.05}, [((1,), 0.05)]),
        ((94, 3, 3), 0.1, {"b": 0.05}, [((1,), 0.05), ((1, 2), 0.2)]),
        ((94, 3, 3), 0.1, {"b": 0.05, "c": 0.1}, [((1,), 0.05), ((2,), 0.1)]),
        ((94, 3, 3), 0.1, {"b": 0.4}, [((1,), 0.4), ((2,), 0.2)]),
        ((94, 3, 3), 0.1, {"b": 1, "c": 1}, []),
    ],
)
def test_rare_answers_are_bounded_where_the_error_says_little(counts, max_error, asked, expected):
    labels = np.repeat([0, 1, 2], counts)
    assert miss_targets(labels, "abc", max_error, asked) == [MissTarget(*target) for target in expected]


@pytest.mark.parametrize("given", ["yes=5%", ["urgent.Yes=0.05"], {"true": "5%"}, {"urgent.yes": 0.05}])
def test_an_option_is_named_as_a_label_may_be(given):
    assert parse_max_miss(given, {"team": TEAM, "urgent": URGENT}) == {"team": {}, "urgent": {"yes": 0.05}}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("5%", "takes an option and a share"),
        (0.05, "takes an option and a share"),
        ("a.yes=5", "must be a share"),
        ("a.yes=0", "must be a share"),
        ("maybe=5%", "not an option"),
        ("yes=5%", "several questions"),
        (["a.yes=5%", "a.y=6%"], "two shares"),
    ],
)
def test_a_bad_bound_is_refused(given, cause):
    with pytest.raises(UsageError, match=cause):
        parse_max_miss(given, {"a": URGENT, "b": URGENT})


# Certifying


def test_the_default_keeps_the_rare_answer_that_the_error_bound_alone_loses():
    everyone = population(simulate.needle)
    truths = [
        simulate.certified(replace(SHAPES["needle"], max_miss=asked), everyone, everyone[np.arange(2000)])
        for asked in ({}, {"a": 1})
    ]
    bounded, unbounded = ((truth.acted & truth.predictions.wrong)[everyone.labels == 0].mean() for truth in truths)
    assert bounded < 0.2 < 0.5 < unbounded
    assert truths[0].acted.mean() > 0.4


def test_too_few_rare_rows_certify_nothing_and_say_how_many_more():
    everyone = population(simulate.needle)
    rare, common = np.flatnonzero(everyone.labels == 0), np.flatnonzero(everyone.labels == 1)
    rows = np.concatenate([rare[:10], common[:190], rare[10:20], common[190:380]])
    fit = fit_and_certify(everyone[rows], CalibrationConfig(0.1))
    assert fit.certificate is None
    assert "14 of them must be held out, not 10; label at least 8 more of them, which is about 160" in fit.shortfall


def test_a_lost_option_raises_only_the_threshold_of_the_answer_that_takes_it():
    fit = fit_and_certify(population(simulate.lost_option)[np.arange(1000)], CalibrationConfig(0.15))
    certificate = fit.certificate
    assert [bound.options for bound in certificate.miss_bounds] == [("d",)]
    acted = fit.acts_on(fit.after)
    assert acted[fit.after.labels == 0].mean() < 0.3
    assert acted[np.isin(fit.after.labels, [1, 2])].mean() > 0.8


def test_a_lost_option_with_too_few_rows_is_named():
    fit = fit_and_certify(population(simulate.lost_option)[np.arange(300)], CalibrationConfig(0.2))
    assert (fit.certificate.miss_bounds, fit.unbounded) == ((), ["d"])


def test_few_rare_rows_among_the_fitting_ones_do_not_waste_the_test():
    labels = np.ones(200, dtype=np.int64)
    labels[:20] = labels[100:106] = 0
    logits = simulate.honest(np.random.default_rng(0), labels, 2, 3)
    fit = fit_and_certify(simulate.population((labels, {"read": logits})), CalibrationConfig(0.1))
    assert fit.certificate.miss_bounds and fit.certificate.acted > 50


def test_the_held_out_rows_have_no_say_in_the_bounds_or_the_sequence():
    data = population(simulate.needle)[np.arange(2000)]
    config = CalibrationConfig(0.1, holdout=0.5)
    relabelled = replace(data, labels=np.concatenate([np.roll(data.labels[:1000], 1), data.labels[1000:]]))
    relabelled.labels[:300] = 0
    certifying = np.arange(2000) < 1000
    plans = []
    for rows in (data, relabelled):
        fit = fit_and_certify(replace(rows, certifying=certifying), config)
        goal, _ = config.final_goal(rows.outcomes, fit.cascade.cross_validated, 1000)
        plans.append((goal.misses, np.array(plan_steps(fit.cascade.cross_validated, goal)).tolist()))
    assert plans[0] == plans[1]


def test_the_drift_test_is_quiet_on_usual_traffic_and_sees_unsure_traffic():
    """Most of the usual answers are below the common answer's threshold here, and that is no sign of drift."""
    everyone = population(simulate.needle)
    fit = fit_and_certify(everyone[np.arange(2000)], CalibrationConfig(0.1, max_miss={"a": 0.1}))
    assert fit.certificate.threshold("b") > fit.certificate.usual.unsure_below
    tops = fit.predict(everyone).top
    detector = DriftDetector(fit.certificate.usual)
    assert not any(detector.observe(row, top, unfamiliar=False) for row, top in enumerate(tops))
    assert any(detector.observe(-row, top, unfamiliar=False) for row, top in enumerate(np.sort(tops)[:100]))


# The simulation, in small


def test_a_match_keeps_the_rare_answer(monkeypatch):
    shape = SHAPES["match_needle, server"]
    everyone = population(shape.world)

    def share_missed():
        (truth,) = simulate.draw_once(shape, everyone, np.random.default_rng(0))
        assert truth.acted.mean() > 0.4
        return (truth.acted & truth.predictions.wrong)[everyone.labels == 0].mean()

    assert share_missed() < 0.2
    monkeypatch.setattr(student, "miss_targets", lambda *_: [])
    assert share_missed() > 0.25


@pytest.mark.slow
def test_copies_do_not_count_as_evidence(monkeypatch):
    shape = replace(SHAPES["barely_over, 6 copies"], rows=600)
    assert simulate.simulate(shape, 40).broken <= 5
    monkeypatch.setattr(simulate, "with_copies", lambda everyone, drawn, copies: everyone[np.repeat(drawn, copies)])
    assert simulate.simulate(shape, 40).broken > 5


@pytest.mark.slow
def test_repeated_tries_share_one_risk(monkeypatch):
    shape = SHAPES["barely_over, 8 tries"]
    assert simulate.simulate(shape, 60).broken <= 6
    monkeypatch.setattr(simulate, "risk_of_try", lambda _: 0.1)
    assert simulate.simulate(shape, 60).broken > 6


# Serving

BY_ANSWER = CERTIFICATE.model_copy(
    update={
        "act": 0.7,
        "act_by_answer": {"billing": 0.95, "cards": None},
        "miss_bounds": (MissBound(options=("fraud",), max_miss=0.2, rows=30),),
    }
)


def answer_of(outcome, top):
    return build_answer(TEAM, [top if option == outcome else (1 - top) / 3 for option in TEAM.outcomes])


@pytest.mark.parametrize(
    ("outcome", "top", "level"),
    [("fraud", 0.7, "act"), ("billing", 0.94, "confirm"), ("billing", 0.95, "act"), ("cards", 1.0, "confirm")],
)
def test_each_answer_has_its_own_threshold(outcome, top, level):
    answer = gate(answer_of(outcome, top), policy(certificate=BY_ANSWER))
    assert (answer.x_gate, answer.x_miss_bounds) == (level, BY_ANSWER.miss_bounds)


def test_the_bounds_on_misses_go_wherever_the_error_bound_goes():
    answer, certified = answer_of("fraud", 0.9), policy(certificate=BY_ANSWER)
    assert gate(answer, certified, thresholds=Gates(act=0.5)).x_miss_bounds is None
    assert withdraw(gate(answer, certified), "another column").x_miss_bounds is None
    assert gate(answer, certified, suspended=True).x_miss_bounds == BY_ANSWER.miss_bounds


def test_an_answer_that_never_acts_is_saved_as_such(tmp_path):
    save_profile(profile(policy(certificate=BY_ANSWER)), tmp_path / "p.json")
    assert load_profile(tmp_path / "p.json").questions[0].certificate == BY_ANSWER


def test_the_commonest_answer_is_wrong_on_labels_that_are_no_option():
    options = [OptionFigures("yes", rows=20, right=20, automated=20, wrong=0)]
    assert worst_and_commonest(options, rows=100) == ["Always answering yes would be right on 20% of rows."]


# Through the commands


def posts(numbers, *, disguised=False):
    """One in sixteen is urgent, and has words about fraud unless it is disguised."""
    for number in numbers:
        is_urgent = number % 16 == 0
        topic = "fraud" if is_urgent and not disguised else ["billing", "cards", "loans"][number % 3]
        yield {"text": about(topic, number, clear=0.6, words=7), "urgent": "yes" if is_urgent else "no"}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHIM_ENCODER", str(write_encoder(tmp_path / "tiny")))
    monkeypatch.setattr(outputs, "write_report", lambda *_: None)
    Path("q.json").write_text(json.dumps({"urgent": URGENT.model_dump()}))

    def run_command(command, rows, *more):
        with Path("rows.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "urgent"), *(row.values() for row in rows)])
        status = commands.command(command, "rows.csv", "--column", "text", "--questions", "q.json", *more)
        return status, capsys.readouterr().out

    return run_command


CALIBRATE = ("--max-error", "10%", "--steps", "encoder", "--out", "p.json")
AUDIT = ("--profile", "p.json", "--no-model")


def test_a_bound_on_misses_leads_the_summary_is_served_and_is_audited(run):
    _, summary = run("calibrate", posts(range(1200)), *CALIBRATE, "--max-miss", "yes=15%")
    lead = summary.splitlines()[2:5]
    assert "At most 15% of the 'yes' rows are automated as something else" in lead[0]
    assert "The worst option is yes" in lead[1]
    assert "Always answering no would be right on 9" in lead[2]

    with oneletter.connect(profile="p.json", no_model=True) as decider:
        answer = decider.decide(about("loans", 0), {"urgent": URGENT}).answers["urgent"]
    assert [(bound.options, bound.max_miss) for bound in answer.x_miss_bounds] == [(("yes",), 0.15)]

    status, printed = run("audit", posts(range(2000, 2320)), *AUDIT)
    assert status == 0 and "urgent: undecided" in printed and "of the 'yes' rows" in printed
    assert "Always answering no" in printed and "more labelled rows" in printed

    status, printed = run("audit", posts(range(3000, 3640), disguised=True), *AUDIT, "--json")
    audit = json.loads(printed)["questions"]["urgent"]
    assert audit["error"] < audit["max_error"]
    assert (status, audit["verdict"], audit["miss_bounds"][0]["verdict"]) == (1, "broken", "broken")


def test_the_forecast_promises_nothing_that_too_few_rare_rows_would_refuse(tmp_path):
    encoder = load_encoder(str(write_encoder(tmp_path / "tiny")))
    fitting = [tuple(row.values()) for row in posts(range(100))]
    progress = LabelProgress(certifying=100, filled=Round(100, 0.05), until=200, ahead=None)
    snapshots = {"urgent": LabelSnapshot(URGENT, fitting, 100, [], [], progress, total_certifying=100)}
    by_default = Forecaster(encoder, 0.15).forecast(snapshots)["urgent"]
    assert by_default.now == 0
    assert "needs 14 of the 'yes' rows" in by_default.describe(0.15)
    assert Forecaster(encoder, 0.15, {"urgent": {"yes": 1}}).forecast(snapshots)["urgent"].now > 0.5


def test_a_student_passes_on_the_answers_that_need_a_higher_stop():
    data = population(simulate.encoder_first)[np.arange(200)]
    stage = fit_and_certify(data.only(["encoder"]), CalibrationConfig(0.3)).cascade.stages[0]
    agreement = Agreement(min_agreement=0.9, confidence=0.95, rows=100)
    match = Match(agreement=agreement, answered=90, differed=1, stop_by_answer={"billing": None})
    stages = (stage, policy().reads[-1])
    distilled = policy(certificate=None, stages=stages).model_copy(update={"match": match})

    def goes_on(label):
        embedding = Embeddings(np.eye(simulate.WIDTH, dtype=np.float32)[[label]])
        encoding = Encoding(EncodedBlock(distilled, embedding), row=0)
        return QuestionRun(TEAM, distilled, encoding).next_stage is not None

    assert (goes_on(0), goes_on(1)) == (True, False)
