"""Parquet files and folders, and nested exports, through the commands."""

import csv
import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oneletter.tables.read import open_table
from oneletter.tables.state import States
from tests.batch.conftest import QUESTIONS
from tests.support import commands
from tests.tables.test_parquet import AWKWARD

CASES = Path(__file__).parents[1] / "cases"


def command(*arguments):
    return commands.command(*arguments, "--questions", "q.json")


def states(path, *columns):
    table = open_table(Path(path))
    return list(map(States(table, columns, questions=QUESTIONS).of, table.rows()))


def label_first_row(review):
    with Path(review).open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    rows[0]["team"] = "sales"
    with Path(review).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def frame(desk):
    frame = pd.DataFrame({"text": ["sure", "p=0.6", "p=0.7"]}, index=pd.RangeIndex(5, 8, name="ticket"))
    frame.to_parquet("in.parquet")
    return frame


def test_a_run_on_a_folder_resumes(desk):
    shutil.copytree(CASES / "folder.parquet", "export")
    named = {"table": "export/", "out": "out.parquet"}
    desk.stub.fault = lambda state: bool(desk.stub.answered) and 502
    assert desk.run("--concurrency", "1", "--retry-for", "0.1", **named).code == 1
    desk.stub.fault = lambda state: None
    assert desk.run(**named).code == 0
    texts = list(pd.read_parquet("export")["text"])
    assert list(pd.read_parquet("out.parquet")["text"]) == texts
    assert sorted(desk.stub.answered) == sorted(set(texts))


def test_no_command_writes_into_the_folder_that_it_reads(desk, capsys):
    shutil.copytree(CASES / "folder.parquet", "export")
    before = set(Path("export").iterdir())
    for arguments in (
        ["batch", "export", "--out", "export/out.parquet"],
        ["batch", "export", "--out", "out.csv", "--review", "export/review.csv"],
        ["calibrate", "export", "--max-error", "5%", "--out", "export/profile.json"],
        ["bench", "--tasks", "export", "--results", "export/results.jsonl"],
    ):
        assert command(*arguments, "--endpoint", desk.stub.url) == 2
        assert "is inside export" in capsys.readouterr().err
    assert command("label", "export", "--out", "export/sample.xlsx", "--workbook") == 2
    assert set(Path("export").iterdir()) == before


def test_merge_carries_columns_untouched(desk):
    pq.write_table(pa.table({"text": ["sure", "p=0.6", "last"], **AWKWARD}, metadata={"a": "b"}), "in.parquet")
    assert desk.run("--review", "review.csv", table="in.parquet", out="out.parquet").code == 0
    label_first_row("review.csv")
    assert command("merge", "out.parquet", "review.csv", "--out", "merged.parquet") == 0
    before, after = pq.read_table("in.parquet"), pq.read_table("merged.parquet")
    assert after.select(before.column_names).equals(before, check_metadata=True)
    assert after["team"].to_pylist() == ["billing", "sales", "sales"]
    assert after["team_probability"].to_pylist() == [0.9, None, 0.9]


@pytest.mark.parametrize("review", ["review.csv", "review.parquet"])
def test_a_review_file_gives_the_states_that_the_model_read(desk, frame, review):
    assert desk.run("--review", review, table="in.parquet", out="out.parquet", column=None).code == 0
    assert sorted(state["text"] for state in desk.stub.answered) == sorted(frame["text"])
    assert all(list(state) == ["text"] for state in desk.stub.answered)
    assert states(review) == [{"text": "p=0.6"}, {"text": "p=0.7"}]


def test_merge_keeps_the_index(desk, frame):
    desk.run("--review", "review.csv", table="in.parquet", out="out.parquet", column=None)
    label_first_row("review.csv")
    assert command("merge", "out.parquet", "review.csv", "--out", "merged.parquet") == 0
    merged = pd.read_parquet("merged.parquet")
    pd.testing.assert_frame_equal(merged[["text"]], frame)
    assert merged.loc[6, "team"] == "sales"


def test_a_sample_gives_states_without_the_index(desk, frame):
    for rows in ("2", "3"):
        assert command("label", "in.parquet", "--out", "sample.xlsx", "--workbook", "--rows", rows) == 0
    assert sorted(states("sample.xlsx"), key=json.dumps) == [{"text": text} for text in sorted(frame["text"])]


def test_a_nested_field_is_followed_from_batch_to_merge(desk):
    Path("in.json").write_text(json.dumps([{"data": {"text": text}} for text in ("sure", "p=0.6")]))
    assert desk.run("--review", "review.csv", table="in.json", out="out.json", column="data.text").code == 0
    assert sorted(desk.stub.answered) == ["p=0.6", "sure"]
    assert states("review.csv", "data.text") == ["p=0.6"]
    label_first_row("review.csv")
    assert command("merge", "out.json", "review.csv", "--out", "merged.json", "--column", "data.text") == 0
    assert [row["team"] for row in json.loads(Path("merged.json").read_text())] == ["billing", "sales"]
    assert command("label", "in.json", "--out", "sample.xlsx", "--workbook", "--column", "data.text") == 0
    assert sorted(states("sample.xlsx", "data.text")) == ["p=0.6", "sure"]
