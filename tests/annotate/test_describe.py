"""The options' names and keys, and what the estimate says of a rare answer."""

import json
import os
from pathlib import Path

import pytest

from oneletter.annotate.describe import describe_questions, merge_lines
from oneletter.annotate.forecast import Forecaster, LabelSnapshot
from oneletter.policy.encoder import load_encoder
from oneletter.schemas.questions_file import read_questions
from tests.annotate.kit import label, labelling, read, rewrite, set_up

TAGS = {"type": "tags", "instructions": "Topics?", "criteria": {"card": "Lost: or stolen", "fees": None, "atm": None}}


def describe(question):
    Path("q.json").write_text(json.dumps({"it": question}))
    return describe_questions(read_questions(Path("q.json")))["it"]


@pytest.mark.parametrize(
    ("kind", "criteria", "keys"),
    [
        ("score", ["0 calm", "1 tense", "2 cross", "3 angry", "4 furious"], "01234"),
        ("score", ["1 star", "2 stars", "3 stars"], "123"),
        ("score", ["3 high", "2 middling", "1 low"], "321"),
        ("score", ["Calm", "Cross"], "01"),
        ("score", ["1 star", "so-so", "5 stars"], "abc"),
        ("score", ["-1 against", "0 neither", "1 for"], ""),
        ("score", ["8 good", "9 fine", "10 perfect"], ""),
        ("choice", ["0", "1"], "01"),
        ("choice", ["2fa", "cards"], "12"),
    ],
)
def test_keys_follow_a_scales_own_numbers(kind, criteria, keys):
    options = describe({"type": kind, "criteria": criteria})["options"]
    assert "".join(option["key"] for option in options) == keys
    assert [option["name"] for option in options] == criteria


def test_tags_are_one_question_in_the_users_words():
    described = describe(TAGS)
    assert described["text"] == "Topics?"
    assert [(option["key"], option["outcome"], option["meaning"]) for option in described["options"]] == [
        ("1", "card", "Lost: or stolen"),
        ("2", "fees", ""),
        ("3", "atm", ""),
        ("0", [], ""),
    ]


def test_questions_with_the_same_estimate_share_a_line():
    texts = dict.fromkeys("abcde", "too few") | {"f": "enough"}
    assert merge_lines(texts) == [["a, b, c and 2 more", "too few"], ["f", "enough"]]


def test_tags_that_a_spreadsheet_gave_outlast_a_skip_and_an_undo():
    set_up(questions={"topics": TAGS})
    labelling().sample.draw_up_to(1)
    rewrite("out.csv", [row | {"topics": "card;fees=no;?"} for row in read("out.csv")])
    work = labelling()
    assignment = work.next_assignment()
    assert work.outcome_of(assignment, assignment.item.labels) == ["card"]
    work.record(assignment, ["atm"])
    assert read("out.csv")[0]["topics"] == "atm"
    work.undo()
    work.record(work.next_assignment(), None)
    assert read("out.csv")[0]["topics"] == "card;fees=no;?"


@pytest.mark.parametrize(
    ("rows", "every", "said"),
    [
        (1000, 1000, "This half has 0 in 50, so the test will have about 0."),
        (600, 25, "This half has 2 in 50, so the test will have about 4. At that rate, this table has too few."),
        (
            3000,
            25,
            "This half has 2 in 50, so the test will have about 4. At that rate, it takes about 1,500 more labels.",
        ),
    ],
)
def test_the_estimate_says_how_many_rare_rows_it_has_and_needs(rows, every, said):
    set_up(rows, {"mood": {"type": "score", "criteria": ["Calm", "Furious"]}})
    work = labelling()
    label(work, 100, lambda _: "1" if len(work.sample.items) % every == 0 else "0")
    forecaster = Forecaster(load_encoder(os.environ["SHIM_ENCODER"]), 0.15)
    forecast = forecaster.forecast({"mood": LabelSnapshot.of(work.sample, "mood")})["mood"]
    assert forecast.describe(0.15).endswith(f"To miss at most 20%, a test needs 21 of the 'Furious' rows. {said}")
