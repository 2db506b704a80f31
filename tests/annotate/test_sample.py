"""Drawing a sample, keeping its labels, and taking it up again."""

import json
import shutil
from pathlib import Path

import openpyxl
import pytest

from oneletter.errors import UsageError
from oneletter.tables.layouts import DRAWN
from oneletter.tables.read import open_table
from oneletter.tables.state import States
from tests.annotate.kit import FILES, TEAM, label, labelling, read, rewrite, set_up, text, truth, write
from tests.support.servers import ROOT

MOOD = {"type": "score", "criteria": ["Calm", "Cross, a little", "=Furious"]}


def test_the_order_is_seeded_and_owes_nothing_to_the_tables():
    shown = label(labelling(), 20)
    rewrite("t.csv", read("t.csv")[::-1] * 2)
    assert label(labelling(out="again.csv"), 20) == shown
    assert label(labelling(out="other.csv", seed=1), 20) != shown
    assert [row[DRAWN] for row in read("out.csv")[:3]] == ['1 fit asked {"team": "c119982f"}', "2 certify", "3 fit"]


def test_every_move_is_on_disk_at_once_and_a_second_run_goes_on():
    set_up(questions={"team": TEAM, "mood": MOOD})
    whole = label(labelling(out="whole.csv"), 8, lambda _: None)
    work = labelling()
    for outcome in ("cards", "1", None, "2", "loans"):
        work.record(work.next_assignment(), outcome)
    assert [(row["team"], row["mood"], row[DRAWN]) for row in read("out.csv")] == [
        ("cards", "Cross, a little", '1 fit asked {"team": "c119982f", "mood": "5b7f22dc"}'),
        ("", "'=Furious", '2 certify skipped ["team"]'),
        ("loans", "", '3 fit waiting ["mood"]'),
    ]
    work = labelling()
    assert (work.next_assignment().item.state, work.next_assignment().question) == (whole[5], "mood")
    for _ in range(3):
        work.undo()
    assert [row[DRAWN] for row in read("out.csv")][1] == '2 certify waiting ["team", "mood"]'
    assert label(work, 6, lambda _: None) == whole[2:]


def test_undo_takes_the_row_off_the_disk_and_shows_it_again():
    work = labelling()
    shown = label(work, 3)
    work.next_assignment()
    work.undo()
    assert (len(read("out.csv")), work.next_assignment().item.state) == (2, shown[2])


@pytest.mark.parametrize("out", ["out.csv", "out.xlsx", "out.jsonl"])
@pytest.mark.parametrize("columns", [["text"], ["id", "text"], []])
def test_any_text_comes_back_as_the_same_state_and_no_answer_is_shown(out, columns):
    texts = ["=1+1", "مرحبا بالعالم", "二行\n目", '"<b>"', "007"]
    header = ("id", "text", "team", "ai_team", "ai_team_probability")
    write("t.csv", [header, *((n, each, "fraud", "fraud", 0.9) for n, each in enumerate([*texts, " "]))])
    count = 5 if columns == ["text"] else 6
    shown = label(labelling(out=out, columns=columns), count, lambda _: "cards")
    table = open_table(Path(out))
    assert table.columns == ("id", "text", "team", DRAWN)
    assert (
        list(
            map(States(table, columns, questions=labelling(out=out, columns=columns).sample.questions).of, table.rows())
        )
        == shown
    )
    assert labelling(out=out, columns=columns).next_assignment() is None


def test_nobodys_file_is_written_over():
    Path("mine.csv").write_text("text,team\na,cards\n")
    with pytest.raises(UsageError, match="not a sample"):
        labelling(out="mine.csv")
    work = labelling()
    label(work, 2)
    rewrite("out.csv", [row | {"note": "mine"} for row in read("out.csv")])
    with pytest.raises(UsageError, match="something else has changed"):
        work.record(work.next_assignment(), "cards")
    assert not work.next_assignment().item.labels
    label(labelling(), 1)
    assert [row["note"] for row in read("out.csv")] == ["mine", "mine", ""]


def test_an_audit_draws_none_of_the_rows_that_were_calibrated_on():
    used = label(labelling(), 50)
    assert set(used).isdisjoint(label(labelling(out="audit.csv", excluded=[open_table(Path("out.csv"))]), 50))


def test_a_picked_row_is_never_one_that_could_certify():
    whole = labelling(out="whole.csv")
    label(whole, 1000)
    certifying = {row["text"] for row in read("whole.csv") if "certify" in row[DRAWN]}
    work = labelling()
    wanted = work.sample.candidates()
    assert len(wanted) > 200 and certifying.isdisjoint(each.state for each in wanted)
    work.record(work.next_assignment(wanted), "cards")
    assert [(row["text"], row[DRAWN]) for row in read("out.csv")] == [
        (wanted[0].state, '1 picked asked {"team": "c119982f"}')
    ]
    write("review.csv", [("text", "team"), *((text(n), truth(text(n))) for n in range(100))])
    taken, spared = work.sample.add_reviewed(open_table(Path("review.csv")))
    assert taken > 30 and spared == len(certifying & set(map(text, range(100))))
    label(work, 999 - taken)
    assert {row["text"] for row in read("out.csv") if "certify" in row[DRAWN]} == certifying


def test_the_workbook_is_the_same_sample_with_drop_downs(run):
    set_up(questions={"team": TEAM, "mood": MOOD})
    assert run(f"label t.csv {FILES} --out s.xlsx --workbook --rows 30").code == 0
    book = openpyxl.load_workbook("s.xlsx")
    sheet = book.active
    assert [row[1].value for row in sheet.iter_rows(min_row=2)] == label(labelling(), 60, lambda _: None)[::2]
    offered = {}
    for rule in sheet.data_validations.dataValidation:
        name, cells = rule.formula1.split("!")
        offered[str(rule.sqref)] = [cell.value for cell in book[name.strip("'")][cells.replace("$", "")][0]]
    assert offered == {"C2:C31": list(TEAM["criteria"]), "D2:D31": MOOD["criteria"]}
    assert sheet["B2"].alignment.wrap_text and sheet.column_dimensions["B"].width > 30
    sheet["C2"] = "Cards"
    book.save("s.xlsx")
    run(f"label t.csv {FILES} --out s.xlsx --workbook --rows 40")
    sheet = openpyxl.load_workbook("s.xlsx").active
    assert (sheet.max_row, sheet["C2"].value) == (41, "cards")
    assert openpyxl.load_workbook("s.kept-1.xlsx").active["C2"].value == "Cards"


def test_a_sample_of_version_1_is_taken_up():
    shutil.copy(ROOT / "tests/samples/sample-v1.csv", "out.csv")
    work = labelling()
    assert [(each.mark.purpose, each.labels.get("team")) for each in work.sample.items] == [
        ("fit", "cards"),
        ("certify", None),
        ("picked", "loans"),
    ]
    assert str(work.next_assignment().item.mark) == '4 fit waiting ["team"]'


def test_a_teams_sample_of_version_1_is_taken_up():
    shutil.copy(ROOT / "tests/samples/sample-v1-team.csv", "out.csv")
    work = labelling()
    assert [(item.labels.get("team"), item.labellers.get("team")) for item in work.sample.items] == [
        ("cards", "Ana"),
        (None, None),
        (None, "=Bo"),
        ("loans", "Ana"),
    ]
    assert work.next_assignment().item.state == "Hello?"
    work.sample.save()
    assert read("out.csv") == read(ROOT / "tests/samples/sample-v1-team.csv")


@pytest.mark.parametrize("out", ["out.csv", "out.xlsx"])
@pytest.mark.parametrize("columns", [["text"], []])
def test_a_text_that_starts_like_a_guarded_formula_is_asked_once(out, columns):
    write("t.csv", [["text"], ["'@ana hi"], ["@bo hi"], ["'=1+1"], ["=1+1"], ["''@cy hi"], ["'tis so"]])
    label(labelling(out=out, columns=columns), 5, lambda _: "cards")
    assert labelling(out=out, columns=columns).next_assignment() is None
    with pytest.raises(UsageError, match="not excluded"):
        labelling(out="audit.csv", columns=columns, excluded=[open_table(Path(out))])


def test_json_rows_are_known_again_in_a_csv_file():
    rows = [{"Subject": f"Hi {number}", "paid": number > 1, "note": None} for number in range(3)]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    label(labelling("t.jsonl", columns=[]), 3, lambda _: "cards")
    assert labelling("t.jsonl", columns=[]).next_assignment() is None


def log_line(state, question=TEAM, **options):
    answer = {"type": "choice", "choice": "cards", "confidence": 1}
    answer["probabilities"] = {name: int(name == "cards") for name in question["criteria"]}
    record = {"format": "oneletter-decisions", "version": 1, "id": "r", "time": "2026-01-01T00:00:00Z", "route": "/"}
    record["request"] = {"state": state, "questions": {"any": question}, "x_options": options}
    return json.dumps(record | {"reply": {"model": "m", "answers": {"any": answer}}}, separators=(",", ":")) + "\n"


@pytest.mark.parametrize("form", [str, lambda each: {"Subject": "hi", "body": each}])
def test_a_decision_log_gives_its_live_states_for_these_questions(form):
    live = [form(text(number)) for number in range(6)]
    others = log_line(form("calibrated on"), priority="bulk"), log_line(form("other"), TEAM | {"instructions": "?"})
    Path("log.jsonl").write_text("".join([*map(log_line, live * 2), *others]))
    work = labelling("log.jsonl", columns=[])
    shown = label(work, 6, lambda _: "loans")
    assert (sorted(map(str, shown)), work.next_assignment()) == (sorted(map(str, live)), None)
    table = open_table(Path("out.csv"))
    assert list(map(States(table, work.sample.columns).of, table.rows())) == shown


def test_states_that_a_csv_file_would_change_are_refused():
    Path("log.jsonl").write_text(log_line({"turns": ["a", "b"]}))
    with pytest.raises(UsageError, match=r"end it in \.jsonl"):
        labelling("log.jsonl")
    assert label(labelling("log.jsonl", out="out.jsonl"), 1, lambda _: "cards") == [{"turns": ["a", "b"]}]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--out t.csv", "would overwrite"),
        ("--out s.csv --workbook", "must end in .xlsx"),
        ("--out s.csv --rows 5", "is for --workbook"),
        ("--out s.txt", "what kind of table"),
        ("--out s.csv --column team", "holds answers"),
        ("--out s.csv --profile q.json", "would overwrite"),
        ("--out s.csv --max-error 5", "--max-error"),
    ],
)
def test_bad_arguments_are_refused_before_a_page_opens(run, more, message):
    ended = run(f"label t.csv {FILES} {more}")
    assert ended.code == 2 and message in ended.err


@pytest.mark.parametrize(("first", "columns"), [("comment", []), ("comment", ["comment"]), ("", [])])
def test_json_is_refused_for_a_state_whose_columns_it_would_rename(first, columns):
    write("t.csv", [(first, "title", "comment"), ("0", "Help", "The parcel is lost.")])
    with pytest.raises(UsageError, match="repeated or missing"):
        labelling(out="out.jsonl", columns=columns)
    shown = label(labelling(columns=columns), 1, lambda _: "cards")
    assert [item.state for item in labelling(columns=columns).sample.items] == shown
    label(labelling(out="out.jsonl", columns=["title"]), 1, lambda _: "cards")
    assert labelling(out="out.jsonl", columns=["title"]).next_assignment() is None
