"""Several people on one sample."""

import json
import os
import random
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pytest

from oneletter.annotate.api import AnnotationApi, Config, LabelAction
from oneletter.annotate.forecast import Forecaster, LabelSnapshot
from oneletter.annotate.leases import LEASE_S, Labeller, Leases
from oneletter.calibrate.dataset import reached_rows, read_datasets
from oneletter.errors import UsageError
from oneletter.policy.encoder import load_encoder
from oneletter.progress import SILENT
from oneletter.tables.labels import labelled_rows
from oneletter.tables.layouts import LABELLER
from oneletter.tables.read import open_table
from tests.annotate.kit import FILES, TEAM, label, labelling, read, rewrite, set_up, truth

ANA, BO = Labeller("Ana", "tab 1"), Labeller("Bo", "tab 2")
BY = LABELLER + "team"
URGENT = {"type": "noul", "instructions": "Is it urgent?"}


@pytest.fixture
def clock():
    return SimpleNamespace(now=0)


def on_clock(work, clock):
    work.leases = Leases(lambda: clock.now)
    return work


def give(work, who, outcome="cards"):
    assignment = work.next_assignment(labeller=who)
    work.record(assignment, outcome, who)
    return assignment


def open_page():
    return AnnotationApi(labelling().sample, Config(0.15, Path("p.json"), None), SILENT)


def act(who, **details):
    return LabelAction(name=who.name, tab=who.tab, **details)


def test_each_person_has_rows_of_their_own_and_undoes_only_their_own():
    work = labelling()
    assert work.next_assignment(labeller=ANA) != work.next_assignment(labeller=BO)
    first = give(work, ANA)
    give(work, BO, None)
    give(work, BO, "loans")
    assert [(row["team"], row[BY]) for row in read("out.csv")] == [("cards", "Ana"), ("", "Bo"), ("loans", "Bo")]

    work = labelling()
    for _ in range(2):
        work.undo(Labeller("ana", "a new tab"))
    assert [(row["team"], row[BY]) for row in read("out.csv")] == [("", ""), ("", "Bo"), ("loans", "Bo")]
    assert work.next_assignment(labeller=Labeller("ana", "a new tab")).id == first.id


def test_namesakes_do_not_undo_each_other():
    work, namesake = labelling(), Labeller("Ana", "tab 2")
    give(work, ANA)
    give(work, namesake, "loans")
    for _ in range(2):
        work.undo(ANA)
    assert [row["team"] for row in read("out.csv")] == ["", "loans"]


def test_undo_takes_ones_own_label_before_that_of_a_namesake_who_has_left():
    work, namesake = labelling(), Labeller("Ana", "tab 2")
    give(work, ANA)
    give(work, namesake, "loans")
    work.release(namesake)
    work.undo(ANA)
    assert [row["team"] for row in read("out.csv")] == ["", "loans"]


async def test_a_label_for_a_question_that_has_since_changed_is_refused():
    set_up(questions={"mood": {"type": "score", "criteria": ["calm", "furious"]}})
    old = await open_page().start(act(ANA))
    set_up(questions={"mood": {"type": "score", "criteria": ["furious", "calm"]}})
    new = await open_page().label(act(ANA, turn=old["turn"], outcome="0", wording=old["wording"]))
    assert "nothing was saved" in new["notice"] and not Path("out.csv").exists()
    assert new["questions"]["mood"]["options"][0]["name"] == "furious"


async def test_a_workbooks_row_that_was_out_before_a_restart_is_not_taken_for_skipped():
    labelling().sample.draw_up_to(10)
    api = open_page()
    await api.start(act(ANA))
    turn = (await api.start(act(BO)))["turn"]
    await open_page().label(act(BO, turn=turn, outcome="cards"))
    with pytest.raises(UsageError, match="still waits"):
        read_datasets(open_table(Path("out.csv")), [], labelling().sample.questions, ["text"], for_audit=True)


def test_the_labels_to_go_count_down_while_an_early_row_is_out(clock):
    work = on_clock(labelling(), clock)
    work.next_assignment(labeller=ANA)
    label(work, 150)
    forecaster = Forecaster(load_encoder(os.environ["SHIM_ENCODER"]), 0.15)
    assert forecaster.forecast({"team": LabelSnapshot.of(work.sample, "team")})["team"].more_labels == 50


def test_an_abandoned_row_goes_to_the_next_person(clock):
    set_up(questions={"team": TEAM, "urgent": URGENT})
    work = on_clock(labelling(), clock)
    row = give(work, ANA).item
    shown = work.next_assignment(labeller=ANA)
    clock.now += LEASE_S - 1
    work.renew(shown.id, ANA)
    clock.now += LEASE_S - 1
    assert work.next_assignment(labeller=BO).item is not row
    clock.now += 2
    give(work, BO)
    give(work, BO, "no")
    assert give(work, BO, "yes") == (row, "urgent")
    assert [(row[BY], row[LABELLER + "urgent"]) for row in read("out.csv")] == [("Ana", "Bo"), ("Bo", "Bo")]


async def test_the_first_label_for_a_row_stands():
    api = open_page()
    turn = (await api.start(act(ANA)))["turn"]
    await api.leave(act(ANA))
    assert (await api.start(act(BO)))["turn"] == turn
    await api.label(act(BO, turn=turn, outcome="loans"))
    assert "Bo had labelled" in (await api.label(act(ANA, turn=turn, outcome="cards")))["notice"]
    assert "nothing was saved" in (await api.label(act(ANA, turn="another", outcome="cards")))["notice"]
    assert [row["team"] for row in read("out.csv")] == ["loans"]


async def test_rows_that_were_out_can_be_labelled_after_a_restart():
    api = open_page()
    people = [Labeller(f"person {number}", str(number)) for number in range(5)]
    views = [await api.start(act(person)) for person in people]
    await api.label(act(people[1], turn=views[1]["turn"], outcome="cards"))

    api = open_page()
    await api.poll(act(people[0], turn=views[0]["turn"]))
    await api.poll(act(people[3], turn=views[3]["turn"]))
    after = await api.label(act(people[4], turn=views[4]["turn"], outcome="loans"))
    assert "notice" not in after and after["turn"] == views[2]["turn"]
    assert [row["text"] for row in read("out.csv")] == [view["fields"][0][1] for view in views]
    assert [row["team"] for row in read("out.csv")] == ["", "cards", "", "", "loans"]


@pytest.mark.parametrize("outcome", ["nobody", ["cards"]])
def test_an_outcome_of_another_question_is_refused(outcome):
    with pytest.raises(UsageError, match="not one of the options"):
        give(labelling(), ANA, outcome)


@pytest.mark.parametrize("seed", range(5))
def test_whatever_people_do_the_file_is_read_as_a_prefix_of_the_draw(clock, seed):
    set_up(rows=60)
    order = label(labelling(out="whole.csv"), 60)
    draw = random.Random(seed)
    work = on_clock(labelling(), clock)
    give(work, ANA)
    for _ in range(80):
        who = draw.choice([ANA, BO, Labeller("Cy", "tab 3")])
        move = draw.choices(["look", "label", "skip", "undo", "leave", "wait", "restart"], [6, 8, 1, 2, 1, 1, 0.5])[0]
        if move == "look":
            work.next_assignment(labeller=who)
        elif move in ("label", "skip"):
            give(work, who, "cards" if move == "label" else None)
        elif move == "undo":
            work.undo(who)
        elif move == "leave":
            work.release(who)
        elif move == "wait":
            clock.now += LEASE_S
        else:
            work = on_clock(labelling(), clock)

        table = open_table(Path("out.csv"))
        reached = reached_rows("team", table, list(labelled_rows(table, work.sample.questions, ["text"])))
        assert [row.state for _, row in reached] == order[: len(reached)]
        assert all(row.labels or mark.skipped for mark, row in reached)
        done = [item.is_done("team") for item in work.sample.items]
        assert len(reached) == [*done, False].index(False)


def test_no_test_runs_past_a_row_that_is_out(run, clock):
    work = on_clock(labelling(), clock)
    label(work, 149)
    out = work.next_assignment(labeller=ANA)
    label(work, 100)
    calibrate = f"calibrate out.csv {FILES} --max-error 15% --steps encoder --out p.json --json"
    waits = "out.csv:151 still waits for its label, so the labels after it are not used yet: 100."

    found = json.loads(run(calibrate).out)["questions"]["team"]
    assert not found["certified"] and "still waits" in found["shortfall"] and waits in " ".join(found["notes"])
    audited = read_datasets(open_table(Path("out.csv")), [], work.sample.questions, ["text"], for_audit=True)["team"]
    assert len(audited.examples) == 149 and waits in audited.notes[0]
    forecaster = Forecaster(load_encoder(os.environ["SHIM_ENCODER"]), 0.15)
    forecast = forecaster.forecast({"team": LabelSnapshot.of(work.sample, "team")})["team"]
    assert forecast.now is None and "waits for an earlier row" in forecast.describe(0.15)
    run("batch t.csv --column text --no-model --profile p.json --out answered.csv")
    counted = run(f"count answered.csv --labels out.csv {FILES}")
    assert waits in " ".join((counted.out + counted.err).split())

    work.record(out, None, ANA)
    assert json.loads(run(calibrate).out)["questions"]["team"]["certified"]
    assert "Answers from people: 249." in run("merge answered.csv out.csv --questions q.json --out merged.csv").out


def test_a_waiting_row_that_is_filled_in_by_hand_holds_nothing_back():
    work = labelling()
    work.next_assignment(labeller=ANA)
    label(work, 9)
    with pytest.raises(UsageError, match="still waits"):
        read_datasets(open_table(Path("out.csv")), [], work.sample.questions, ["text"], for_audit=True)
    rewrite("out.csv", [row | {"team": truth(row["text"])} for row in read("out.csv")])
    audited = read_datasets(open_table(Path("out.csv")), [], work.sample.questions, ["text"], for_audit=True)["team"]
    assert (len(audited.examples), audited.notes) == (10, [])


@pytest.mark.parametrize("out", ["out.csv", "out.xlsx", "out.jsonl"])
@pytest.mark.parametrize("name", ["=cmd|' /C calc'!A0", "'@ana", "<b>李</b>", "007"])
def test_a_name_stays_text_and_is_no_part_of_a_state(out, name):
    set_up(rows=10)
    who = LabelAction(name=name).labeller
    shown = give(labelling(out=out, columns=[]), who).item.state
    work = labelling(out=out, columns=[])
    assert work.last_move(who).assignment.item.state == shown
    assert not any(row[BY].startswith(("=", "@")) for row in (read(out) if out == "out.csv" else []))
    if out == "out.xlsx":
        assert openpyxl.load_workbook(out).active["D2"].data_type == "s"
    give(work, BO)
    assert open_table(Path(out)).columns[:-1] == ("id", "text", "team", BY)
