import random

import pytest

from oneletter.report.trust import trust, verdict


def calls(count, chance, seed=0):
    """Answers whose true chance of being right is `chance` of the probability that they state."""
    draw = random.Random(seed)
    tops = [draw.uniform(0.5, 1) for _ in range(count)]
    return [(top, draw.random() < chance(top)) for top in tops]


@pytest.mark.parametrize(
    ("count", "chance", "said"),
    [
        (2000, lambda top: top, "Yes"),
        (2000, lambda top: top - 0.2, "No: they are too high"),
        (2000, lambda top: top + 0.2, "No: they are too low"),
        (2000, lambda top: 1.5 - top, "No: some are too high, and others too low"),
        (10, lambda top: 0, "Too few"),
    ],
)
def test_the_verdict_follows_the_truth(count, chance, said):
    assert trust(calls(count, chance)).startswith(said)


def test_honest_probabilities_are_seldom_blamed_for_a_small_sample():
    assert sum(trust(calls(60, lambda top: top, seed)).startswith("No") for seed in range(200)) <= 12


def test_the_words_have_the_figures():
    said = trust([(0.9, True)] * 30 + [(0.9, False)] * 20 + [(0.6, False)] * 50)
    assert "averaged 75.0%, and 30.0% were right" in said and "45.0 points apart" in said


def test_a_common_answer_does_not_vouch_for_the_rare_ones():
    common, answers = calls(4000, lambda top: top), ["no"] * 4000 + ["yes"] * 200
    too_sure = common + [(0.9, True), (0.9, False)] * 100
    assert verdict(too_sure) == "Yes"
    assert verdict(too_sure, answers) == "Yes, where it answers “no”"
    assert "anything else? No: they are too high. Over 200 answers" in trust(too_sure, answers)
    assert verdict(common + [(0.9, True)] * 180 + [(0.9, False)] * 20, answers) == "Yes"
