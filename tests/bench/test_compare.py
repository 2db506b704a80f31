import pytest
from pytest import approx

from tests.bench.kit import row, write_lines

ANSWERS = {"+": {"a": 0.9, "b": 0.1}, "-": {"a": 0.1, "b": 0.9}, "!": None}


@pytest.fixture
def compare(command, tmp_path):
    """Each run is a string: + for right, - for wrong and ! for failed. B is written backwards."""

    def run(a, b, *more, **changes):
        first = [row(f"t{i}", ANSWERS[mark], state_hash="same") for i, mark in enumerate(a)]
        second = [row(f"t{i}", ANSWERS[mark], state_hash="same") | changes for i, mark in enumerate(b)]
        files = write_lines(tmp_path / "a.jsonl", first), write_lines(tmp_path / "b.jsonl", second[::-1])
        return command("compare", *files, *more)

    return run


def test_items_are_paired_by_id(compare):
    result = compare("--!++-+", "+++!+-", "--json").json
    assert (result["n"], result["fixed_ids"], result["broken_ids"]) == (6, ["t0", "t1", "t2"], ["t3"])
    assert (result["difference"], result["p_value"]) == approx((1 / 3, 0.625))
    assert result["interval"][0] < 0 < result["difference"] < result["interval"][1]
    assert (result["a"]["unpaired"], result["a"]["scores"]["correct"], result["b"]["unpaired"]) == (1, 2, 0)


@pytest.mark.parametrize(
    ("a", "b", "said"),
    [
        ("-" * 6, "+" * 6, "B is better than A, and the gap is more than noise (p = 0.031)."),
        ("+" * 6, "-" * 6, "B is worse than A"),
        ("-" * 5, "+" * 5, "could be noise"),
        ("+-", "+-", "No difference"),
        ("+-+", "+-", "1 items left out"),
    ],
)
def test_the_verdict_is_a_plain_sentence(compare, a, b, said):
    assert said in compare(a, b).out


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"expected": "b"}, "b.jsonl:1: item t0 has another gold answer"),
        ({"state_hash": "other"}, "b.jsonl:1: item t0 has another state"),
        ({"task_id": "other"}, "no scored item in common"),
    ],
)
def test_runs_from_other_tasks_are_refused(compare, changes, said):
    ended = compare("+", "+", **changes)
    assert ended.status == 2 and said in ended.err
