import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from oneletter.bench.retrieval import ABSENT, generate
from tests.bench.kit import reply


def solve(state, question):
    """By reading the text alone."""
    records = re.findall(r"^\w+ (\w+) is in (?:locker )?(\w+)\.$", state, re.MULTILINE)
    where = dict(records)
    assert len(where) == len(records), "nothing may be in two places"
    locker = where.get(question.split()[4])
    return where.get(locker, ABSENT) if "city" in question else f"locker {locker}" if locker else ABSENT


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(), st.integers(256, 3000))
@example(0, 256)
@example(0, 131_072)
def test_every_answer_follows_from_the_text(seed, size):
    tasks = list(generate([size], 1, seed))
    for task in tasks:
        assert len(task.state) == size
        assert solve(task.state, task.question["instructions"]) == task.expected
        assert (task.expected == ABSENT) == (task.tags["evidence"] == "missing")
        assert all(label in task.state for label in task.labels if label != ABSENT), "each option must be tempting"
    for present, missing in (tasks[:2], tasks[2:]):
        assert sum(a != b for a, b in zip(present.state, missing.state, strict=True)) == 1


def test_no_position_is_the_right_one():
    assert {task.labels.index(task.expected) for task in generate([256], 20)} == {0, 1, 2, 3, 4}


def test_an_item_depends_on_its_id_alone(command):
    few, many = (command("suite", "--sizes", *more).out.splitlines() for more in ([512], ["256,512", "--count", 3]))
    assert len(few) == 8 and set(few) < set(many)
    assert {task.state for task in generate([512], seed=1)}.isdisjoint(task.state for task in generate([512]))


@pytest.fixture
def report(command, peer, tmp_path):
    def run(*more):
        tasks, results = tmp_path / "suite.jsonl", tmp_path / "run.jsonl"
        command("suite", "--sizes", "256,1024", "--out", tasks, *more)
        command("bench", "--tasks", tasks, "--endpoint", peer.url, "--results", results)
        assert "Absences noticed" in command("rescore", results).out
        return command("rescore", results, "--json").json["retrieval"]

    return run


def finds_facts_and_guesses_otherwise(request, *, flags=False):
    question = request["questions"]["decision"]
    if len(request["state"]) > 256:
        return 422, {"detail": "max_tokens_exceeded"}
    found = solve(request["state"], question["instructions"])
    picked = next(iter(question["criteria"])) if found == ABSENT else found
    probabilities = {name: float(name == picked) for name in question["criteria"]}
    extras = {"x_none": 0.75 if found == ABSENT else 0.25} if flags else {}
    return reply({"type": "choice", "choice": picked, "probabilities": probabilities, **extras})


def test_found_missing_and_refused_are_reported_apart(report, peer):
    peer.answer = finds_facts_and_guesses_otherwise
    names = ("size", "found", "present", "noticed", "missing", "refused")
    assert [[each[name] for name in names] for each in report()["by_size"]] == [
        [256, 4, 4, 0, 4, 0],
        [1024, 0, 0, 0, 0, 8],
    ]


def test_without_the_option_x_none_notices_an_absence(report, peer):
    peer.answer = lambda request: finds_facts_and_guesses_otherwise(request, flags=True)
    found = report("--no-abstain")
    assert all(ABSENT not in request["questions"]["decision"]["criteria"] for request in peer.requests)
    assert (found["by_size"][0]["noticed"], found["by_size"][0]["none_present"], found["none_auroc"]) == (4, 0.25, 1)


@pytest.mark.parametrize("sizes", ["255", "131073", "1k", ""])
def test_sizes_out_of_range_are_refused(command, tmp_path, sizes):
    assert command("suite", "--sizes", sizes, "--out", tmp_path / "suite.jsonl").status == 2
    assert not list(tmp_path.iterdir())


def test_only_a_suite_is_replaced(command, tmp_path):
    (mine := tmp_path / "run.jsonl").write_text("mine")
    statuses = [command("suite", "--sizes", 256, "--out", out).status for out in (mine, tmp_path / "s", tmp_path / "s")]
    assert (statuses, mine.read_text()) == ([2, 0, 0], "mine")
