"""A score's levels, as a person is shown them."""

import random

import pytest

from oneletter.schemas.levels import outcome_names, scale_numbers
from oneletter.schemas.request import Choice, Noul, Score
from oneletter.tables.labels import label_parser


@pytest.mark.parametrize(
    ("criteria", "numbers"),
    [
        (["0 calm", "1 uneasy", "2 furious"], ["0", "1", "2"]),
        (["1 - poor", "2 - fair", "3 - great"], ["1", "2", "3"]),
        (["(3) poor", " 2.0", "\N{FULLWIDTH DIGIT ONE} great"], ["3", "2", "1"]),
        (["-1 bad", "0", "+1 good"], ["-1", "0", "1"]),
        (["10 low", "20 high"], ["10", "20"]),
        (["calm", "uneasy", "furious"], ["0", "1", "2"]),
        (["none", "1 item", "many"], ["0", "1", "2"]),
        (["30 minutes", "8 hours", "14 days"], ["0", "1", "2"]),
        (["1 star", "so-so", "5 stars"], None),
        (["1 day", "1 week", "1 month"], None),
    ],
)
def test_a_scale_keeps_its_own_numbers_and_has_none_that_mislead(criteria, numbers):
    assert scale_numbers(Score(criteria=criteria)) == numbers


def test_a_level_goes_by_its_words_on_one_line():
    scale = Score(criteria=["0 calm", "very\n angry", {"mood": "é"}, " ", "same", "same", "long " * 40])
    *names, long = outcome_names(scale).values()
    assert names == ["0 calm", "very angry", '{"mood": "é"}', "level 3", "same (level 4)", "same (level 5)"]
    assert long == "long " * 11 + "long…"


def test_other_outcomes_keep_their_names():
    assert outcome_names(Noul()) == {"yes": "yes", "no": "no"}
    assert outcome_names(Choice(criteria={"0": "calm", "b": None})) == {"0": "0", "b": "b"}


def test_names_differ_and_no_number_is_read_as_another_level():
    rng = random.Random(0)
    words = ["", "a", "a (level 1)", "level 0", "0 a", "1 b", "1", "2 c", "3", "-1", "10 d"]
    for _ in range(500):
        scale = Score(criteria=rng.choices(words, k=rng.randint(1, 4)))
        assert len(set(outcome_names(scale).values())) == len(scale.outcomes)
        parse = label_parser(scale)
        for outcome, number in zip(scale.outcomes, scale_numbers(scale) or (), strict=False):
            assert parse(number) in (outcome, None), scale
