"""`x_options.trace` shows the very prompts that the engine received."""

import json
import re

import pytest

from oneletter.readout import trace
from oneletter.readout.prompt_builder import PromptBuilder
from tests.support.asking import QUEUE, STATE, answer, decide, nouls, numbered, post, request


def prompts_read(fake):
    """The prompts so far, less those that only warm the prefix cache."""
    return [prompt for prompt in fake.prompts() if re.search("^A\\. ", prompt, re.MULTILINE)]


@pytest.mark.parametrize(
    ("question", "options", "parts"),
    [
        (QUEUE, {}, [None]),
        (QUEUE, {"layout": "options-first", "none_of_these": True}, [None]),
        (QUEUE, {"reread": 2}, ["order 1 of 2", "order 2 of 2"]),
        (numbered(77), {"wording": "pairs"}, [None]),
        (numbered(77), {}, [*(f"page {number} of 6" for number in range(1, 7)), "final"]),
        (numbered(27), {"reread": 2}, [*(f"page {n} of 3" for n in "123"), *(f"final, order {n} of 2" for n in "12")]),
    ],
)
def test_every_read_is_traced_with_its_own_letters(shim, fake, question, options, parts):
    reads = answer(shim, question, trace=True, **options)["x_trace"]
    assert [read.get("part") for read in reads] == parts
    assert sorted(read["text"] for read in reads) == sorted(prompts_read(fake))
    for read in reads:
        assert dict(re.findall(r"^([A-Z]{1,2})\. ([^\n<]+)", read["text"], re.MULTILINE)) == read["options"]
    assert {name for read in reads for name in read["options"].values()} >= set(question["criteria"])

    fake.calls.clear()
    ahead = post(shim, request(x_options=options | {"trace": True}, q=question), "/inspect").json()["questions"]["q"]
    texts = [read["text"] for read in ahead["trace"]]
    assert texts == [read["text"] for read in reads[: ahead.get("pages", 1)]] and not fake.reads()


def test_reasoning_is_traced_with_the_models_own_words(shim, fake):
    plain, reasoned = answer(shim, QUEUE, trace=True, reason=True)["x_trace"]
    first, reasoned_on, last = prompts_read(fake)
    assert (plain["text"], reasoned["text"]) == (first, last)
    assert reasoned["step"] == "reason" and reasoned["text"].startswith(reasoned_on + fake.thought)


def test_a_cut_state_is_traced_as_it_was_cut(shim, fake):
    (read,) = answer(shim, QUEUE, "word " * 9000, trace=True, truncate=True)["x_trace"]
    assert [read["text"]] == prompts_read(fake) and "[...]" in read["text"]


def test_texts_past_the_limit_are_left_out(shim, monkeypatch):
    monkeypatch.setattr(trace, "MAX_TRACED_CHARACTERS", 2000)
    answers = decide(shim, request(x_options={"trace": True}, **nouls(20)))["answers"]
    texts = [found["x_trace"][0].get("text", "") for found in answers.values()]
    assert 1000 < sum(map(len, texts)) <= 2000


@pytest.mark.parametrize(
    ("path", "answers", "field"), [("/v1/systemone", "answers", "x_trace"), ("/inspect", "questions", "trace")]
)
def test_the_cuts_of_a_state_share_the_limit(shim, monkeypatch, path, answers, field):
    monkeypatch.setattr(trace, "MAX_TRACED_CHARACTERS", 50_000)
    questions = {f"q{number}": {"type": "noul", "instructions": "Is it? " * 100 * number} for number in (1, 2, 3)}
    reply = post(shim, request("word " * 9000, x_options={"trace": True, "truncate": True}, **questions), path).json()
    reads = [found[field][0] for found in reply[answers].values()]
    assert len(reads) == 3 and sum(len(read.get("text", "")) for read in reads) <= 50_000


def test_a_text_that_is_left_out_is_never_made(shim, monkeypatch):
    made = []
    text = PromptBuilder.text
    monkeypatch.setattr(PromptBuilder, "text", lambda *given: made.append(given) or text(*given))
    monkeypatch.setattr(trace, "MAX_TRACED_CHARACTERS", 10)
    decide(shim, request(x_options={"trace": True}, **nouls(20)))
    assert len(made) == 1


def test_a_trace_changes_no_answer_and_stays_out_of_the_log(start_shim, tmp_path):
    shim = start_shim(record=tmp_path / "log.jsonl")
    traced = answer(shim, QUEUE, trace=True)
    assert STATE in traced.pop("x_trace")[0]["text"]
    assert json.loads((tmp_path / "log.jsonl").read_text())["reply"]["answers"]["q"] == traced == answer(shim, QUEUE)
