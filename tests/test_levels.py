"""A score's levels, as a person is shown them."""

import json
import random
import re
from pathlib import Path

import pytest

from oneletter.prompts.answers import build_answer
from oneletter.replay import TopAnswer
from oneletter.schemas.levels import outcome_names, scale_numbers
from oneletter.schemas.reply import Extras
from oneletter.schemas.request import Choice, Noul, Score
from oneletter.tables.labels import label_parser
from tests.support.commands import command
from tests.support.tiny_encoder import about, write_encoder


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


def test_summaries_name_levels_by_their_words_and_files_keep_their_numbers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHIM_ENCODER", str(write_encoder(tmp_path / "tiny")))
    monkeypatch.setattr("oneletter.calibrate.outputs.write_report", lambda *_: None)
    topics = ["billing", "cards", "fraud"]
    Path("q.json").write_text(json.dumps({"mood": {"type": "score", "criteria": ["calm", "cross", "furious"]}}))
    rows = [f"{about(topics[number % 3], number, words=7)},{number % 3}" for number in range(600)]
    Path("old.csv").write_text("\n".join(["text,mood", *rows[:400]]))
    Path("new.csv").write_text("\n".join(["text,mood", *rows[400:]]))

    def said(*arguments):
        assert command(*arguments, "--column", "text") == 0
        return capsys.readouterr().out

    bounds = ("--max-error", "20%", "--max-miss", "furious=30%")
    summary = said("calibrate", "old.csv", "--questions", "q.json", *bounds, "--steps", "encoder", "--out", "p.json")
    assert "of the 'furious' rows" in summary

    audit = ("audit", "new.csv", "--profile", "p.json", "--no-model")
    assert re.search(r"of the 'furious' rows.*Always answering [a-z]+ would", said(*audit), flags=re.DOTALL)
    assert json.loads(said(*audit, "--json"))["questions"]["mood"]["miss_bounds"][0]["options"] == ["2"]

    summary = said("batch", "new.csv", "--profile", "p.json", "--no-model", "--prefix", "a_", "--out", "out.csv")
    assert re.search(r"mood: .*furious \d+ \(", summary)
    assert {line.split(",")[2] for line in Path("out.csv").read_text().splitlines()[1:]} == {"0", "1", "2"}

    count = ("count", "out.csv", "--labels", "new.csv", "--profile", "p.json", "--prefix", "a_")
    assert re.search(r"\n  furious +67 ", said(*count, "--report", "counts.html"))
    assert ">furious</td>" in Path("counts.html").read_text()
    assert list(json.loads(said(*count, "--json"))["questions"]["mood"]["options"]) == ["0", "1", "2"]


def test_a_replay_names_a_level_by_its_words():
    top = TopAnswer.of(build_answer(Score(criteria=["calm", "furious"]), [0.1, 0.9], Extras()))
    assert top.name == "furious"
    assert top.model_dump() == {"answer": "1", "probability": 0.9, "gate": None, "certified": False}
