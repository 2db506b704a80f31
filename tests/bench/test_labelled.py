import json

import pytest

from tests.bench.kit import QUESTIONS, read_lines

CSV = "Text;Team;Urgent;Mood\r\nCafé shut;A; TRUE ;high\r\nAll well;b;;0\r\n".encode("utf-16")
JSONL = (
    b'{"text": "Caf\\u00e9 shut", "team": "a", "urgent": true, "mood": 2}\n'
    b'{"text": "All well", "team": "b", "mood": 0}\n'
)


@pytest.fixture
def bench(command, peer, tmp_path):
    def run(name, data, *more):
        kinds = {"team": "choice", "urgent": "noul", "mood": "score"}
        (questions := tmp_path / "q.json").write_text(json.dumps({k: QUESTIONS[v][0] for k, v in kinds.items()}))
        (table := tmp_path / name).write_bytes(data)
        where = ["--endpoint", peer.url, "--results", tmp_path / "run.jsonl"]
        return command("bench", "--tasks", table, "--questions", questions, *where, *more)

    return run


@pytest.mark.parametrize(("name", "data"), [("t.csv", CSV), ("t.jsonl", JSONL)], ids=["csv", "jsonl"])
def test_each_label_is_an_item(bench, peer, tmp_path, name, data):
    assert "1 empty label" in bench(name, data, "--column", "text").err
    assert [(row["family"], row["expected"], row["correct"]) for row in read_lines(tmp_path / "run.jsonl")] == [
        ("team", "a", True),
        ("urgent", "yes", True),
        ("mood", 2, True),
        ("team", "b", False),
        ("mood", 0, False),
    ]
    assert peer.requests[0]["state"] == "Café shut"
    assert peer.requests[0]["questions"]["decision"] == QUESTIONS["choice"][0]


def test_the_model_never_sees_the_labels(bench, peer):
    assert "holds the labels" in bench("t.csv", CSV, "--column", "team").err
    bench("t.csv", CSV)
    assert peer.requests[0]["state"] == {"text": "Café shut"}


@pytest.mark.parametrize(("line", "said"), [("Hello,c,yes,0", "is not a label"), (",a,yes,0", "a label and no text")])
def test_a_bad_row_is_named_before_anything_is_asked(bench, peer, line, said):
    ended = bench("t.csv", f"text,team,urgent,mood\nHi,a,no,1\n{line}\n".encode())
    assert (ended.status, peer.requests) == (2, [])
    assert "t.csv:3" in ended.err and said in ended.err


def test_a_table_without_questions_says_what_is_missing(command, peer, tmp_path):
    ended = command("bench", "--tasks", tmp_path / "t.csv", "--endpoint", peer.url, "--results", tmp_path / "r.jsonl")
    assert "needs --questions" in ended.err


def test_the_report_can_show_the_tables_text(bench, command, tmp_path):
    bench("t.csv", CSV, "--column", "text")
    table = ["--tasks", tmp_path / "t.csv", "--questions", tmp_path / "q.json", "--column", "text"]
    assert command("rescore", tmp_path / "run.jsonl", *table, "--html", tmp_path / "r.html").status == 0
    assert ">All well<" in (html := (tmp_path / "r.html").read_text()) and ">How much?<" in html
