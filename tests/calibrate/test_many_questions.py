"""A table's questions share the work that needs no label, and a long calibration says where it is."""

import asyncio
import csv
import gc
import random
import threading
import weakref

import numpy as np
import pytest

from oneletter.calibrate import fitting, groups, ridge
from oneletter.calibrate.cascade_search import CalibrationConfig
from oneletter.calibrate.certification import choose_holdout, expect_fits, fit_and_certify
from oneletter.calibrate.dataset import read_datasets
from oneletter.calibrate.embeddings import TableEmbeddings
from oneletter.calibrate.options import CalibrationOptions
from oneletter.calibrate.outputs import Outputs
from oneletter.calibrate.predictions import CalibrationData
from oneletter.calibrate.workflow import Calibration
from oneletter.errors import Stopped
from oneletter.policy.encoder import load_encoder
from oneletter.policy.familiarity import TextCheck
from oneletter.policy.profile import load_profile
from oneletter.progress import Progress
from oneletter.schemas.request import Noul
from oneletter.tables.frames import InMemoryTable
from oneletter.tables.read import open_table
from tests.calibrate.clerk import TEAM, truth
from tests.calibrate.test_encoder import office, text  # noqa: F401
from tests.support.tiny_encoder import TOPICS

# ruff: noqa: F811

NOULS = {topic: Noul(instructions=f"Is it about {topic}?") for topic in TOPICS}


def fill(office, questions, rows=400, blank=0):
    """Every tenth text comes twice, so each question has its own order of those rows."""
    draw = random.Random(0)
    office.ask(questions)
    with office.table.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["text", "team", *TOPICS])
        for number in range(rows):
            team = truth(number, TEAM)
            labels = [team, *("yes" if team == topic else "no" for topic in TOPICS)]
            labels = ["" if draw.random() < blank else label for label in labels]
            table.writerow([text(number, clear=0.9), *labels])
            if number % 10 == 0:
                table.writerow([text(number, clear=0.9).upper(), *labels])


def count_calls(monkeypatch, owner, name):
    calls = []
    original = getattr(owner, name)

    def counted(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize(("questions", "rows"), [(NOULS, 400), ({"team": TEAM, **NOULS}, 2000)])
def test_more_questions_take_no_more_decompositions_and_no_more_inspections(office, monkeypatch, questions, rows):
    fill(office, questions, rows)
    decompositions = count_calls(monkeypatch, ridge, "eigh")
    inspections = count_calls(monkeypatch, TextCheck, "inspect")
    found = office.found("--steps", "encoder", "--holdout", "0.5")
    assert all(figures["certified"] for figures in found.values())
    assert len(decompositions) == 2  # the fitting rows, and all the rows
    assert len(inspections) <= 1.1 * rows


def test_empty_cells_do_not_have_a_text_parsed_again_for_each_question(office, monkeypatch):
    fill(office, NOULS, rows=100, blank=0.05)
    parsed = count_calls(monkeypatch, groups, "_parse")
    datasets = read_datasets(open_table(office.table), [], NOULS, ["text"])
    assert len(parsed) == 110
    for dataset in datasets.values():
        rows = [(example.state, example.ids) for example in dataset.examples]
        assert [example.group for example in dataset.examples] == groups.find_groups(rows)


def test_reviews_with_one_name_do_not_get_each_others_groups():
    """Frames in memory have no names of their own. A copy that lost its group could be fitted on and tested on."""
    table = InMemoryTable([{"text": "kettle", "a": "yes", "b": "yes"}]).table
    reviews = [InMemoryTable([row]).table for row in ({"text": "toaster", "a": "no"}, {"text": "Kettle", "b": "yes"})]
    questions = {"a": Noul(instructions="Is it hot?"), "b": Noul(instructions="Is it wet?")}
    datasets = read_datasets(table, reviews, questions, ["text"])
    assert [len(dataset.representatives) for dataset in datasets.values()] == [2, 1]


def test_held_out_rows_and_other_questions_labels_do_not_shape_the_certified_stage(office):
    encoder = load_encoder(str(office.folder / "tiny"))
    config = CalibrationConfig(max_error=0.2, holdout=0.5)

    def fit(held_out, footer, other_topic):
        numbers = [*held_out, *range(150)]
        states = [text(number, clear=0.9) + footer * (number in held_out) for number in numbers]
        table = TableEmbeddings.of(encoder, states, encoder.embed(states))
        for topic in (other_topic, "fraud"):
            labels = np.array([int(truth(number, TEAM) == topic) for number in numbers])
            embedded = table.for_question(NOULS[topic])
            data = CalibrationData(NOULS[topic].outcomes, labels, np.ones(300, dtype=bool), {}, embedded)
            expect_fits(data, choose_holdout(data, config))
        return fit_and_certify(data, config)

    first, second = sorted(set(TOPICS) - {"fraud"})[:2]
    one = fit(range(200, 350), "", first)
    other = fit(range(400, 550), "\nFraud.", second)
    assert one.cascade.stages == other.cascade.stages
    assert one.refit[0].head != other.refit[0].head


def test_the_shared_work_is_freed_with_the_calibration(office, monkeypatch):
    shared = []
    original = TableEmbeddings.for_question

    def for_question(table, question):
        shared.extend(map(weakref.ref, [table.vectors, table.probes, table.texts.inspector]))
        return original(table, question)

    monkeypatch.setattr(TableEmbeddings, "for_question", for_question)
    written = asyncio.run(start(office, Progress(shown=False)))
    gc.collect()
    assert written
    assert {reference() is None for reference in shared} == {True}


@pytest.mark.parametrize("blank", [0, 0.02])
def test_a_question_gets_the_policy_that_it_would_get_alone(office, blank):
    fill(office, NOULS, blank=blank)
    office.found("--steps", "encoder")
    together = load_profile(office.out).questions[-1]
    office.out.unlink()
    office.ask({"fraud": NOULS["fraud"]})
    office.found("--steps", "encoder")
    (alone,) = load_profile(office.out).questions

    assert together.out_of_fold.answers == alone.out_of_fold.answers
    assert together.out_of_fold.probabilities == pytest.approx(alone.out_of_fold.probabilities, abs=1e-3)
    assert (together.certificate.acted, together.certificate.wrong) == (
        alone.certificate.acted,
        alone.certificate.wrong,
    )
    for ours, theirs in [(together.stages[0], alone.stages[0]), (together.refit[0], alone.refit[0])]:
        assert ours.head.weights.array == pytest.approx(theirs.head.weights.array, abs=0.01)
        assert (ours.head.mean, ours.familiar, ours.text_check) == (
            theirs.head.mean,
            theirs.familiar,
            theirs.text_check,
        )


def test_a_profile_holds_the_checks_for_unfamiliar_text_once(office):
    fill(office, {"team": TEAM})
    office.found("--steps", "encoder")
    (policy,) = load_profile(office.out).questions
    stage, refit = policy.stages[0], policy.refit[0]
    assert (refit.familiar, refit.text_check) == (stage.familiar, stage.text_check)
    assert refit.head != stage.head
    stored = office.out.read_text()
    assert (stored.count(stage.familiar.centres.text), stored.count('"text_check"')) == (1, 1)


def test_a_log_names_each_question_and_its_steps(office, monkeypatch):
    monkeypatch.setattr("oneletter.progress._LOG_EVERY_S", 0)
    fill(office, NOULS)
    _, _, said = office.run("--steps", "encoder")
    for done, name in enumerate(NOULS):
        for step in ("choosing a cascade", "testing it on the held-out rows", "fitting it on all the rows"):
            assert f"Calibrating: {done} of 4, {name}: {step}\n" in said


def start(office, progress):
    fill(office, NOULS)
    options = CalibrationOptions(
        columns=["text"], max_error=0.1, steps=["encoder"], encoder=str(office.folder / "tiny")
    )
    calibration = Calibration(open_table(office.table), NOULS, options, progress=progress)
    return calibration.run(office.clerk, Outputs.checked(office.out), progress)


def before_each_fit(monkeypatch, action):
    """Gives the list of the fits that were finished."""
    finished = []
    original = fitting.fit_and_certify

    def fit(*arguments):
        action(len(finished))
        finished.append(original(*arguments))
        return finished[-1]

    monkeypatch.setattr(fitting, "fit_and_certify", fit)
    return finished


def test_a_stopped_calibration_writes_nothing_and_spends_no_try(office, monkeypatch):
    progress = Progress(shown=False)
    finished = before_each_fit(monkeypatch, lambda done: done == 2 and progress.stop())
    with pytest.raises(Stopped):
        asyncio.run(start(office, progress))
    assert len(finished) == 2
    assert {path.name for path in office.folder.iterdir()} == {"tiny", "tickets.csv", "questions.json"}


def test_ctrl_c_does_not_wait_for_the_other_questions(office, monkeypatch):
    fitting_began, cancelled = threading.Event(), threading.Event()
    finished = before_each_fit(monkeypatch, lambda _: fitting_began.set() or cancelled.wait(30))

    async def interrupt():
        task = asyncio.create_task(start(office, Progress(shown=False)))
        await asyncio.to_thread(fitting_began.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    asyncio.run(interrupt())  # this waits for the thread, as the command does
    assert fitting_began.is_set()
    assert finished == []
