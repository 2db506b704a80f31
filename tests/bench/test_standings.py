import json

import pytest

from oneletter.errors import UsageError
from rescore.standings import line_up
from tests.bench.kit import script, write_lines

LISTED = {"e1": ("easy", "intent"), "h1": ("hard", "dates"), "h2": ("hard", "dates"), "h3": ("hard", "intent")}
SYSTEMS = {"strong": "cccc", "level": "ccwf", "weak": "wwwc", "gave up": "cccn", "partial": "cc"}


@pytest.fixture
def board(tmp_path):
    tasks = [{"id": name, "tier": tier, "topic": topic} for name, (tier, topic) in LISTED.items()]
    systems = {
        name: {"display": name, "public_tasks": {each: [code, 0.1] for each, code in zip(LISTED, codes, strict=False)}}
        for name, codes in SYSTEMS.items()
    }
    document = {"revision": "r1", "tasks": [*tasks, {"id": "private", "tier": "judge"}], "systems": systems}
    (path := tmp_path / "board.json").write_text(json.dumps(document))
    return path


@pytest.fixture
def run(tmp_path):
    def write(**right):
        rows = [{"task_id": name, "ok": True, "correct": correct} for name, correct in right.items()]
        return write_lines(tmp_path / "results.jsonl", rows)

    return write


def test_the_script_counts_by_tier_and_topic_and_names_who_is_left_out(board, run):
    ended = script("rescore/category_split.py", board, run(e1=True, h1=True, h2=False, h3=False))
    lines = [" ".join(line.split()) for line in ended.stdout.splitlines()]
    assert lines[:10] == [
        "Against 3 systems, board revision r1",
        "Tier Topic Items Ours Systems ahead Tied Best",
        "easy intent 1 1 0 2 1",
        "easy (all) 1 1 0 2 1",
        "hard dates 2 1 1 1 2",
        "hard intent 1 0 2 1 1",
        "hard (all) 3 1 1 2 3",
        "(all) dates 2 1 1 1 2",
        "(all) intent 2 1 1 2 2",
        "(all) (all) 4 2 1 1 4",
    ]
    assert lines[-2:] == ["gave up: no result for 1 of these 4 items", "partial: no result for 2 of these 4 items"]


def test_a_part_of_the_items_is_compared_with_the_same_part(board, run):
    standings = line_up(board, run(e1=True, h1=False), exclude=["weak"])
    assert (standings.left_out, standings.not_run) == ({"weak": "excluded as asked"}, 2)
    assert (standings.rows[-1].items, standings.rows[-1].ahead) == (2, 4)


def test_a_run_from_other_tasks_fails_with_one_line(board, run):
    ended = script("rescore/category_split.py", board, run(e1=True, other=True))
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (1, "", 1)
    assert "results.jsonl:2: unknown id other" in ended.stderr


@pytest.mark.parametrize(("text", "said"), [("", "board.json:1: not valid JSON"), ("{}", "not the board's per-task")])
def test_a_bad_board_is_named(board, run, text, said):
    board.write_text(text)
    with pytest.raises(UsageError, match=said):
        line_up(board, run(e1=True))


def test_a_mistyped_system_is_not_silently_kept(board, run):
    with pytest.raises(UsageError, match="has no system week"):
        line_up(board, run(e1=True), exclude=["week"])


def test_an_answer_that_was_never_judged_does_not_pass_for_wrong(board, tmp_path):
    results = write_lines(tmp_path / "results.jsonl", [{"task_id": "e1", "ok": True, "probs": {"a": 1}}])
    with pytest.raises(UsageError, match="whether the answer is `correct`"):
        line_up(board, results)
