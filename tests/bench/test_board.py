import json
import os
from pathlib import Path

import pytest
from pytest import approx

from tests.bench.kit import row, write_lines


def answered(name, tier, right, top=0.9, **changes):
    probs = {"a": top} | dict.fromkeys("bcde", (1 - top) / 4)
    return row(name, probs, "a" if right else "b", tier=tier, **changes)


@pytest.fixture
def rescore(command, tmp_path):
    return lambda rows, *more: command("rescore", write_lines(tmp_path / "run.jsonl", rows), *more)


def rows_with(inputs):
    """A run that has exactly the published counts, bins, distances, latencies and tokens."""
    rows = [
        answered(f"{tier}{i}", tier, i < right, latency_s=inputs["p50_s" if i < 60 else "p95_s"])
        for tier, (right, n) in inputs["tiers_correct_of"].items()
        for i in range(n if tier != "hard" else 0)
    ]
    for n, right, top in inputs["hard_ece_bins_n_correct_meanconf"]:
        rows += [answered(f"hard{top}-{i}", "hard", i < right, top, latency_s=99) for i in range(n)]
    for each, tvd in zip(reversed(rows), inputs["tvd"], strict=False):
        each["gold_probs"] = each["probs"] | {"a": each["probs"]["a"] - tvd, "b": each["probs"]["b"] + tvd}
    share, spare = divmod(round(inputs["mean_input_tokens"] * len(rows)), len(rows))
    return [each | {"usage": {"prompt_tokens": share + (i < spare)}} for i, each in enumerate(rows)]


def test_swanones_published_score_is_reproduced(rescore):
    if not (data := os.environ.get("ONELETTER_TEST_DATA")):
        pytest.skip("ONELETTER_TEST_DATA does not name the folder of public data")
    vectors = json.loads(Path(data, "jevbench/scorer-check-vectors.json").read_text())
    inputs = vectors["inputs"]
    assumed = ["--price-in-per-m", inputs["usd_per_m_input"], "--cost-axis", inputs["assumed_cost_axis"]]
    board = rescore(rows_with(inputs), "--json", "--endpoint-kind", inputs["endpoint_kind"], *assumed).json["board"]
    assert {name: board[name] for name in vectors["expected"]} == approx(vectors["expected"], abs=1e-9, rel=0)


def small_run(**changes):
    changes = {"latency_s": 0.425, "usage": {"input_tokens": 100, "output_tokens": 0}} | changes
    hard = [answered(f"h{i}", "hard", i < 2, 0.75, **changes) for i in range(4)]
    return [*hard, answered("s0", "standard", True, **changes), answered("s1", "standard", False, **changes)]


def test_axes_worked_out_on_paper(rescore):
    board = rescore(small_run(), "--json", "--price-in-per-m", 0.1).json["board"]
    assert [board[axis] for axis in ("intelligence_v12", "calibration", "speed", "cost")] == approx([50, 50, 80, 70])
    assert board["score_v12"] == approx((50 * 50 * 80 * 70) ** 0.25)
    standard, hard = (100 * (0.5 - chance) / (1 - chance) for chance in (0.3166667, 0.3364394))
    intelligence = (0.28 * standard + 0.3 * hard) / 0.58
    assert board["score_v13"] == approx((intelligence * 50 * 80 * 70) ** 0.25 * (intelligence / 50) ** 2, rel=1e-5)


@pytest.mark.parametrize(("kind", "latency", "speed"), [("api", 1, 80), ("demo", 5, 60), ("api", 0, 100)])
def test_latency_is_adjusted_by_the_kind_of_endpoint(rescore, kind, latency, speed):
    assert rescore(small_run(latency_s=latency), "--json", "--endpoint-kind", kind).json["board"]["speed"] == speed


def test_assumptions_are_printed(rescore):
    said = rescore(small_run(concurrency=8)).out
    for assumption in ("$0.15 per million", "placeholder", "doubled", "not a board row", "board sends one at a time"):
        assert assumption in said
    assert "a Cost axis of 39.29" in rescore(small_run(), "--cost-axis", 39.29).out


def test_a_recorded_cost_beats_the_placeholder(rescore):
    assert rescore(small_run(cost_usd=1e-4), "--json").json["board"]["cost"] == approx(40)


@pytest.mark.parametrize(("changes", "more"), [({"usage": {}}, []), ({}, ["--price-in-per-m", 0])])
def test_no_cost_means_no_composite(rescore, changes, more):
    board = rescore(small_run(**changes), "--json", *more).json["board"]
    assert (board["cost"], board["score_v13"]) == (None, None)


def test_competence_worked_out_on_paper(rescore):
    sure = [(0.8, "yes"), (0.2, "no"), (0.79, "yes"), (0.95, "yes")]
    rows = [row(f"n{p}", {"yes": p, "no": 1 - p}, gold, "noul", tier="hard") for p, gold in sure]
    rows[-1]["latency_s"] = 11
    rows += [answered("c0", "easy", True), answered("c1", "hard", False)]
    rows += [row("s", {"0": 0, "1": 0.25, "2": 0.75}, 2, "score", tier="hard")]
    rows += [row("refused", None, 1, "score", tier="hard", status_code=422)]
    competence = rescore(rows, "--json").json["competence"]
    assert competence["estimate"] and "estimate from public items" in rescore(rows).out
    assert competence["by_type"] == {
        "noul": approx({"n": 4, "v15": 50, "v16": 50, "v17": 0}),
        "choice": approx({"n": 2, "v15": (0.1 * 100 + 0.4 * -25) / 0.5, "v16": 0, "v17": 0}),
        "score": approx({"n": 2, "v15": 100 * (1 - 1.125 / (1 / 2 + 1 / 3)), "v16": 0, "v17": 0}),
    }
