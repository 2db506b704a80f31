"""A question of tags through every command."""

import csv
import json
import random
import re
from pathlib import Path

import openpyxl
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import oneletter
from oneletter.annotate.queue import LabelQueue
from oneletter.annotate.sample import Sample
from oneletter.prompts.answers import build_answer
from oneletter.schemas.questions_file import read_questions
from oneletter.schemas.reply import Extras
from oneletter.tables.labels import Labels
from oneletter.tables.read import open_table
from tests.batch import stub
from tests.support.commands import command
from tests.support.tiny_encoder import TOPICS, WORDS, write_encoder

QUESTIONS = {"topics": {"type": "tags", "criteria": TOPICS}}
# A text has the model's probability of each tag that it names. The others get 0.01.
TEXTS = ["billing=0.99 cards=0.95", "nothing at all", "billing=0.99 loans=0.6 fraud=0.3", "x" * 2000]


def answer(question, text, gated):
    tag = question.instructions.split()[-1]
    found = re.search(rf"{tag}=([\d.]+)", text)
    yes = float(found[1]) if found else 0.01
    gate = None
    if gated:
        gate = "act" if tag != "cards" and max(yes, 1 - yes) > 0.9 else "confirm"
    return build_answer(question, [yes, 1 - yes], Extras(x_gate=gate))


def write(name, rows):
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def read(name):
    with Path(name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("q.json").write_text(json.dumps(QUESTIONS))

    def run(line, code=0):
        status = command(*line.split())
        said = "".join(capsys.readouterr())
        assert status == code, said
        return said

    return run


@pytest.fixture
def server(run, monkeypatch):
    monkeypatch.setattr(stub, "answer", answer)
    write("in.csv", [{"text": text} for text in TEXTS])
    with stub.serving() as serving:
        serving.batch = f"batch in.csv --questions q.json --column text --endpoint {serving.url}"
        yield serving


def test_the_answers_are_one_column_and_the_summary_has_a_line_a_tag(run, server):
    said = run(f"{server.batch} --out out.csv --probabilities --runner-up")
    rows = read("out.csv")
    assert [row["topics"] for row in rows] == ["billing;cards", "none", "billing;loans", ""]
    assert [row["topics_unsure"] for row in rows] == ["none", "none", "loans;fraud", ""]
    assert [rows[2][f"topics_{name}"] for name in ("probability", "runner_up", "p_fraud")] == ["0.6", "fraud", "0.3"]
    assert "topics:\n  billing: 2 (67%).\n  cards: 1 (33%).\n  loans: 1 (33%).\n  fraud: 0 (0%)." in said
    assert list(server.requests[0].questions) == [f"topics.{tag}" for tag in TOPICS]


def test_a_tag_with_no_certificate_withholds_act_and_sends_no_sure_row_to_review(run, server):
    server.settings = {"profile": "p"}
    said = run(f"{server.batch} --out out.csv --review review.csv")
    assert "cards: 1 (33%); no certificate." in said
    assert [row["topics_gate"] for row in read("out.csv")] == ["confirm", "confirm", "confirm", ""]
    assert [row["text"] for row in read("review.csv")] == [TEXTS[3], TEXTS[2]]


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl", "out.parquet", "out.xlsx"])
def test_review_asks_about_the_unsure_tags_and_merge_keeps_the_others(run, server, out):
    run(f"{server.batch} --out {out} --review review.csv --probabilities")
    failed, unsure = read("review.csv")
    assert list(unsure)[:5] == ["text", "topics", "topics_unsure", "topics_suggested", "topics_probability"]
    assert (unsure["topics_unsure"], unsure["topics_suggested"]) == ("loans;fraud", "loans")
    assert failed["topics_unsure"] == ";".join(TOPICS)

    write("review.csv", [failed | {"topics": "none"}, unsure | {"topics_suggested": "fraud"}])
    review = open_table(Path("review.csv"))
    labels = Labels(review, read_questions(Path("q.json"))).of(list(review.rows())[1])
    assert labels == {"topics.loans": "no", "topics.fraud": "yes"}

    run(f"merge {out} review.csv --questions q.json --out merged.parquet")
    merged = pq.read_table("merged.parquet").to_pydict()
    assert merged["topics"] == [["billing", "cards"], [], ["billing", "fraud"], []]
    assert merged["topics_by"] == ["model", "model", "both", "person"]
    assert merged["topics_unsure"][2] == []
    assert [float(merged[f"topics_p_{tag}"][2]) for tag in TOPICS] == [0.99, 0.01, 0, 1]

    write("review.csv", [unsure | {"topics": "loans;cards;billing=no"}])
    run(f"merge {out} review.csv --questions q.json --out merged.csv")
    assert read("merged.csv")[2]["topics"] == "cards;loans"

    del unsure["topics_unsure"]
    write("review.csv", [unsure | {"topics": "fraud"}])
    assert "topics_unsure" in run(f"merge {out} review.csv --questions q.json --out other.csv", code=2)


def test_ask_and_the_library_give_a_list(run, server):
    said = run(f"ask cards=0.9,fraud=0.7 --questions q.json --endpoint {server.url}")
    assert said.startswith("topics: cards;fraud\n")

    questions = {"topics": oneletter.Tags(criteria=TOPICS)}
    expected = [["billing", "cards"], [], ["billing", "loans"], None]
    with oneletter.connect(server.url) as decider:
        assert decider.decide(TEXTS[0], questions).tags("topics") == expected[0]
        assert [row["topics"] for row in decider.label(TEXTS, "q.json")] == expected
        assert decider.label(pd.Series(TEXTS), questions)["topics"].tolist() == expected
        assert decider.label(pl.Series(TEXTS), QUESTIONS)["topics"].to_list() == expected


def labelled(numbers):
    """Rows whose words give their tags away. No row has the tag fraud."""
    rows = []
    for number in numbers:
        draw = random.Random(number)
        tags = [tag for tag in TOPICS[:3] if draw.random() < 0.4]
        words = [draw.choice(WORDS[tag]) for tag in tags for _ in range(3)]
        rows.append({"text": " ".join([str(number), "weather", *words]), "topics": ";".join(tags) or "none"})
    return rows


def test_calibrate_then_batch_audit_and_count_with_the_profiles_own_questions(run):
    write_encoder(Path("encoder"))
    table = labelled(range(1000))
    write("labelled.csv", table[::2])
    write("fresh.csv", labelled(range(2000, 2200)))
    write("in.csv", [{"text": row["text"]} for row in table])

    said = run(
        "calibrate labelled.csv --questions q.json --column text --steps encoder --encoder encoder "
        "--max-error 10% --max-miss cards=15% --out p.json"
    )
    assert "3 of 4 tags are certified" in said
    assert re.search(r"\n  cards +yes .* 15%\n", said)
    assert re.search(r"\n  fraud +no ", said)

    run("batch in.csv --column text --profile p.json --no-model --out out.csv")
    right = [row["topics"] == truth["topics"] for row, truth in zip(read("out.csv"), table, strict=True)]
    assert sum(right) > 950

    assert re.search(r"\n  loans +holds ", run("audit fresh.csv --column text --profile p.json --no-model"))

    said = run("count out.csv --labels labelled.csv --column text --profile p.json --json")
    counted = json.loads(said)["questions"]["topics"]
    assert (list(counted["options"]), counted["method"]) == (TOPICS, "out_of_fold")
    for tag, count in counted["options"].items():
        assert count["low"] <= sum(tag in row["topics"] for row in table) <= count["high"] < count["low"] + 60


@pytest.mark.parametrize("out", ["sample.csv", "sample.jsonl", "sample.xlsx"])
def test_a_sample_takes_a_rows_tags_at_once(run, out):
    write("in.csv", labelled(range(20)))

    def open_queue():
        table = open_table(Path("in.csv")).select([0])
        return LabelQueue(Sample(table, ["text"], read_questions(Path("q.json")), Path(out)))

    queue = open_queue()
    for outcome in [[], None, ["cards", "fraud"], ["loans"]]:
        queue.record(queue.next_assignment(), outcome)
    open_queue().undo()
    queue = open_queue()
    assert [[tag for tag, label in item.labels.items() if label == "yes"] for item in queue.sample.items] == [
        [],
        [],
        ["topics.cards", "topics.fraud"],
        [],
    ]
    assert [len(item.labels) for item in queue.sample.items] == [4, 0, 4, 0]
    assert queue.next_assignment() == (queue.sample.items[3], "topics")
    assert open_table(Path(out)).columns[:-1] == ("text", "topics")

    Path("q.json").write_text(json.dumps({"topics": {"type": "tags", "criteria": [*TOPICS, "new"]}}))
    with pytest.raises(oneletter.UsageError, match="before 'topics' had 'new'"):
        open_queue()


def test_a_workbook_has_one_empty_column_that_takes_several_tags(run):
    write("in.csv", labelled(range(20)))
    run("label in.csv --questions q.json --column text --workbook --rows 5 --out sample.xlsx")
    sheet = openpyxl.load_workbook("sample.xlsx").worksheets[0]
    assert [cell.value for cell in sheet["B"]] == ["topics", *[None] * 5]
    (rule,) = sheet.data_validations.dataValidation
    assert not rule.showErrorMessage
    assert "none" in rule.prompt
