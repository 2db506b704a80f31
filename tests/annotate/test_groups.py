"""Groups in a sample and in a calibration with the encoder, and the questions that samples and profiles remember."""

import json
import random
from pathlib import Path

import pytest

import oneletter
from oneletter.errors import UsageError
from oneletter.policy.profile import load_profile
from oneletter.tables.read import open_table
from tests.annotate.kit import FILES, TEAM, label, labelling, read, rewrite, set_up, text, truth, write
from tests.support.tiny_encoder import TOPICS

CALIBRATE = f"calibrate l.csv {FILES} --steps encoder --max-error 10% --out p.json --json"
BATCH = "batch t.csv --column text --no-model --profile p.json --out answered.csv"


def write_labelled(rows=200):
    write("l.csv", [("text", "team"), *((text(number), truth(text(number))) for number in range(rows))])


@pytest.mark.parametrize(("column", "group"), [("thread_id", None), ("customer", "customer")])
def test_a_sample_has_one_row_of_each_group_even_when_resumed(column, group):
    write("t.csv", [(column, "text"), *((f"c{number // 5}", text(number)) for number in range(200))])
    label(labelling(group=group), 15)
    work = labelling(group=group)
    work.sample.draw_up_to(200)
    assert sorted(row[column] for row in read("out.csv")) == sorted(f"c{number}" for number in range(40))


def test_an_excluded_row_excludes_its_group():
    write("t.csv", [("ticket_id", "text"), *((f"T{number // 5}", text(number)) for number in range(50))])
    write("old.csv", [("ticket_id", "text"), ("T3", "an earlier message")])
    labelling(excluded=[open_table(Path("old.csv"))]).sample.draw_up_to(50)
    assert sorted(row["ticket_id"] for row in read("out.csv")) == [f"T{number}" for number in range(10) if number != 3]


def test_a_sample_is_refused_under_another_question(run):
    label(labelling(out="l.csv"), 3)
    rewrite("l.csv", read("l.csv")[::-1])
    before = Path("l.csv").read_bytes()
    set_up(questions={"team": TEAM | {"criteria": dict.fromkeys([*TOPICS, "returns"])}})
    assert "other options of the question 'team'" in run(CALIBRATE).err
    with pytest.raises(UsageError, match="other options"):
        labelling(out="l.csv")
    assert Path("l.csv").read_bytes() == before


def test_a_sample_with_no_label_yet_takes_the_new_question():
    labelling().sample.draw_up_to(5)
    set_up(questions={"team": TEAM | {"instructions": "Who?"}})
    label(labelling(), 2)
    set_up()
    with pytest.raises(UsageError, match="another wording"):
        labelling()


def test_copies_with_labels_that_only_memory_could_give_certify_nothing(run):
    draw = random.Random(0)
    tickets = [(text(number), draw.choice(TOPICS)) for number in range(90)]
    rows = [
        (f"c{number}", f"{state} {copy}", team) for number, (state, team) in enumerate(tickets) for copy in range(6)
    ]
    write("l.csv", [("customer", "text", "team"), *rows])
    found = json.loads(run(f"{CALIBRATE} --group customer").out)["questions"]["team"]
    assert (found["certified"], found["fitted_rows"], found["measured_rows"]) == (False, 540, 90)
    assert "540 rows form 90 groups" in found["notes"][0]
    assert load_profile(Path("p.json")).questions[0].labelled_rows.size == 540


def test_a_profile_supplies_its_questions(run):
    write_labelled()
    run(CALIBRATE)
    assert run(BATCH).code == 0
    assert {row["team"] for row in read("answered.csv")} == set(TOPICS)

    write("fresh.csv", [("text", "team"), *((text(number), truth(text(number))) for number in range(500, 600))])
    audited = run("audit fresh.csv --column text --no-model --profile p.json --json")
    assert list(json.loads(audited.out)["questions"]) == ["team"]
    with oneletter.connect(profile="p.json", no_model=True, progress=False) as connection:
        assert connection.label([{"text": text(1)}], columns="text")[0]["team"] == truth(text(1))
        assert list(connection.audit(read("fresh.csv"), columns="text").questions) == ["team"]


def test_questions_must_be_given_where_the_profile_cannot_say(run):
    assert "no profile that holds them" in run("batch t.csv --column text --out answered.csv").err
    write_labelled()
    run(CALIBRATE)
    set_up(questions={"team": TEAM | {"instructions": "Who?"}})
    run(CALIBRATE)
    assert "two calibrated questions have the id 'team'; give --questions" in run(BATCH).err

    profile = json.loads(Path("p.json").read_text())
    profile["questions"][0]["question"]["instructions"] = "Edited by hand"
    Path("p.json").write_text(json.dumps(profile))
    assert "not the one that it was calibrated with" in run(BATCH).err
    del profile["questions"][0]["question"]
    Path("p.json").write_text(json.dumps(profile))
    assert "did not keep the wording of 'team'" in run(BATCH).err
