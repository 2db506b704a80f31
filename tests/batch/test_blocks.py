"""A table's rows go through the encoder in blocks, and each gets what a server would give it alone."""

import asyncio
import csv
import json
import random
from pathlib import Path

import pytest

from oneletter.errors import InvalidRequest, SetupError
from oneletter.policy.cascade import ReadStage
from oneletter.policy.decider import PolicyDecider
from oneletter.policy.encoder import MAX_CHARACTERS, SentenceEncoder
from oneletter.policy.profile import load_profile
from oneletter.schemas.request import Options, parse_request
from tests.batch.test_certificates import write
from tests.calibrate.clerk import Clerk
from tests.support.commands import command
from tests.support.profiles import make_certificate
from tests.support.tiny_encoder import STRANGE, TOPICS, about, write_encoder

QUESTIONS = {
    "team": {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(TOPICS)},
    "fraud": {"type": "noul", "instructions": "Is it fraud?"},
}
FOOTER = "\nloans cards billing"


def text(number):
    """Some are unclear, and a third have a footer, so their content is embedded too."""
    words = about(TOPICS[number % 4], number, clear=0.65, words=7)
    return f"{words} {number}{FOOTER * (number % 3 == 0)}"


TEXTS = [*map(text, range(1000, 1150)), " ".join(STRANGE) + " 1", "zq xv 2", "cards " * 60 + "3"]


@pytest.fixture(scope="module")
def profile_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    (folder / "q.json").write_text(json.dumps(QUESTIONS))
    labels = [{"team": TOPICS[number % 4], "fraud": number % 4 == 3} for number in range(400)]
    write(folder / "t.csv", [{"text": text(number)} | row for number, row in enumerate(labels)])
    flags = ["--column", "text", "--questions", folder / "q.json", "--max-error", "8%", "--no-suspend"]
    flags += ["--steps", "encoder", "--encoder", write_encoder(folder / "encoder"), "--out", folder / "p.json"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("oneletter.calibrate.outputs.write_report", lambda *_: None)
        assert command("calibrate", folder / "t.csv", *flags) == 0
    return folder / "p.json"


@pytest.fixture
def batch(profile_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("oneletter.batch.blocks._MOST_ROWS", 40)

    def run(texts):
        write("in.csv", [{"id": number, "text": text} for number, text in enumerate(texts)])
        flags = ["--column", "text", "--questions", profile_path.with_name("q.json"), "--probabilities"]
        assert command("batch", "in.csv", *flags, "--profile", profile_path, "--no-model", "--out", "out.csv") == 0
        with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    return run


@pytest.fixture
def embedded(monkeypatch):
    """The texts of each call that embeds a block."""
    calls = []
    embed = SentenceEncoder.embed

    def spy(self, states):
        calls.append(list(states))
        return embed(self, states)

    monkeypatch.setattr(SentenceEncoder, "embed", spy)
    return calls


def request(state):
    return parse_request({"state": state, "questions": QUESTIONS})


def with_model_behind(profile):
    """The same profile, with a read for the rows that the encoder is unsure of."""
    read = ReadStage(step="read", options=Options(raw=True))
    policies = []
    for policy in profile.questions:
        stages = (policy.stages[0].model_copy(update={"stop": 0.9}), read)
        changes = {"stages": stages, "refit": (policy.refit[0], read), "certificate": make_certificate(act=0.99)}
        policies.append(policy.model_copy(update=changes))
    return profile.model_copy(update={"model": "clerk", "fingerprint": "f1", "questions": tuple(policies)})


async def test_a_prepared_request_gets_the_very_reply_that_it_gets_alone(profile_path):
    decider = PolicyDecider(Clerk(), [with_model_behind(load_profile(profile_path))])
    alone = {state: await decider.decide(request(state)) for state in TEXTS}
    answers = [reply.answers["team"] for reply in alone.values()]
    assert {tuple(answer.x_steps) for answer in answers} == {("encoder",), ("encoder", "read")}
    assert any(answer.x_refit for answer in answers) and any(answer.x_unfamiliar for answer in answers)

    for size in (2, 33, len(TEXTS)):
        block = random.Random(size).sample(TEXTS, size)
        for state, prepared in zip(block, await decider.prepare([request(state) for state in block]), strict=True):
            assert await decider.decide(prepared) == alone[state]
            assert await decider.decide(prepared) == alone[state], "as when it is tried again after an outage"


async def test_a_changed_copy_of_a_prepared_request_is_answered_for_what_it_holds(profile_path):
    decider = PolicyDecider(None, [load_profile(profile_path)])
    prepared, _ = await decider.prepare([request(TEXTS[0]), request(TEXTS[2])])
    changed = prepared.model_copy(update={"state": TEXTS[1]})
    assert await decider.decide(changed) == await decider.decide(request(TEXTS[1])) != await decider.decide(prepared)
    with pytest.raises(InvalidRequest, match="runs no language model"):
        await decider.decide(prepared.with_options(reread=True))


def test_each_row_of_a_table_has_the_servers_answer_or_an_error_of_its_own(batch, profile_path):
    rows = batch([*TEXTS[:50], "", "c" * (MAX_CHARACTERS + 1), *TEXTS[::-1]])
    empty, long = rows.pop(50), rows.pop(50)
    assert "empty" in empty["error"] and "32,000 characters" in long["error"]

    server = PolicyDecider(None, [load_profile(profile_path)])
    for row in rows:
        answer = asyncio.run(server.decide(request(row["text"]))).answers["team"]
        assert (row["team"], row["team_gate"], row["error"]) == (answer.choice, answer.x_gate, "")
        written = [float(row[f"team_p_{topic}"]) for topic in TOPICS]
        assert written == pytest.approx(list(answer.probabilities.values()), abs=1e-10)
    assert {row["team_gate"] for row in rows} >= {"act", "escalate"}


def test_a_table_is_embedded_in_blocks_and_no_text_twice(batch, embedded):
    batch([*TEXTS, *TEXTS])
    texts = [text for call in embedded for text in call]
    with_footer = [text for text in TEXTS if text.endswith(FOOTER)]
    assert sorted(texts) == sorted(TEXTS + [text.removesuffix(FOOTER) for text in with_footer])
    assert len(embedded) == 4


def test_long_rows_make_small_blocks_and_are_embedded_a_few_at_a_time(batch, embedded, monkeypatch):
    blocks = []
    prepare = PolicyDecider.prepare

    async def spy(self, requests):
        blocks.append(len(requests))
        return await prepare(self, requests)

    monkeypatch.setattr(PolicyDecider, "prepare", spy)
    batch([f"{'cards ' * 1500}{number}" for number in range(10)])
    assert blocks == [8, 2]
    assert [len(call) for call in embedded] == [2] * 5


def test_the_rows_of_a_block_that_fails_are_decided_one_by_one(batch, monkeypatch):
    expected = batch(TEXTS)

    def fail(self, states):
        raise SetupError("the encoder gave a number that is not finite")

    monkeypatch.setattr(SentenceEncoder, "embed", fail)
    assert batch(TEXTS) == expected
