"""`--match`, in `batch` and in `calibrate`, with a tiny encoder and an invented model."""

import csv
import json
import random
from pathlib import Path

import pytest

import oneletter
from oneletter.decide import factory as connect
from oneletter.policy.decider import PolicyDecider
from oneletter.policy.profile import Profile, load_profile, save_profile
from oneletter.schemas.request import Request
from tests.calibrate.clerk import TEAM, URGENT, Clerk, step_of, ticket, truth
from tests.support.commands import command
from tests.support.tiny_encoder import about, write_encoder

ROWS = 1000


def text(number):
    return f"{ticket(number)} {about(truth(number, TEAM), number, clear=0.7)}"


class Bureau:
    def __init__(self, monkeypatch, capsys):
        self.capsys, self.clerk = capsys, Clerk()
        monkeypatch.setattr(connect, "Remote", lambda *_, **__: self.clerk)
        self.fill(range(ROWS))

    def fill(self, numbers, more=(), **questions):
        Path("in.csv").write_text("\n".join(["text", *map(text, numbers), *more]))
        Path("q.json").write_text(json.dumps({n: q.model_dump() for n, q in (questions or {"team": TEAM}).items()}))

    def run(self, name, *more, match=("--match", "85%")):
        out = ["--out", "out.csv" if name == "batch" else "p.json", "--endpoint", "http://127.0.0.1:1"]
        status = command(
            name, "in.csv", "--questions", "q.json", "--column", "text", "--retry-for", "0", *out, *match, *more
        )
        return status, "".join(self.capsys.readouterr())

    def answered(self, *more, **named):
        code, said = self.run("batch", *more, **named)
        assert code == 0, said
        with Path("out.csv").open() as file:
            return list(csv.DictReader(file))


@pytest.fixture
def bureau(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHIM_ENCODER", str(write_encoder(tmp_path / "tiny")))
    return Bureau(monkeypatch, capsys)


def test_the_encoder_takes_what_it_can_and_each_answer_says_who_gave_it(bureau):
    bureau.fill(range(ROWS), ["9" * 2000, "0 weather football recipe cards"], team=TEAM, urgent=URGENT)
    *rows, too_long, strange = bureau.answered()
    assert list(strange)[1:] == [name + end for name in ("team", "urgent") for end in ("", "_probability", "_by")] + [
        "error"
    ]
    assert (bool(too_long["error"]), strange["team_by"]) == (True, "model")
    asked = [request.state for request in bureau.clerk.requests if "team" in request.questions]
    assert sorted(asked) == sorted(row["text"] for row in (*rows, strange) if row["team_by"] == "model")
    assert {row["urgent_by"] for row in rows} == {"model"}  # the text says nothing of it
    plain = bureau.answered(match=())
    pairs = {
        by: [(a["team"], b["team"]) for a, b in zip(rows, plain, strict=False) if a["team_by"] == by]
        for by in ("encoder", "model")
    }
    assert len(pairs["encoder"]) > 0.4 * ROWS
    assert sum(a == b for a, b in pairs["encoder"]) >= 0.85 * len(pairs["encoder"])
    assert all(a == b for a, b in pairs["model"])
    assert "team_by" not in plain[0]


def test_a_run_resumes_from_any_point_to_the_same_table_and_asks_nothing_twice(bureau):
    whole, reads = bureau.answered(), len(bureau.clerk.requests)
    asked = 0
    for answers in (100, 150, reads - 260):
        bureau.clerk = Clerk(answers_left=answers)
        assert bureau.run("batch")[0] == 1
        asked += len(bureau.clerk.requests)
    assert "--match has changed" in bureau.run("batch", "--match", "90%")[1]
    bureau.clerk = Clerk()
    assert (bureau.answered(), asked + len(bureau.clerk.requests)) == (whole, reads)


def test_a_sorted_table_gets_the_same_answers_as_a_shuffled_one(bureau):
    bureau.fill(sorted(range(ROWS), key=lambda number: truth(number, TEAM)))
    first = bureau.answered()
    bureau.fill(random.Random(0).sample(range(ROWS), ROWS))
    assert sorted(tuple(row.values()) for row in bureau.answered()) == sorted(tuple(row.values()) for row in first)


def test_a_small_table_goes_to_the_model_whole(bureau):
    bureau.fill(range(50))
    assert [row["team_by"] for row in bureau.answered()] == ["model"] * 50
    assert "at least 100 independent rows" in bureau.run("calibrate")[1]


def test_a_plain_run_is_not_resumed_with_match(bureau):
    bureau.clerk = Clerk(answers_left=20)
    bureau.run("batch", match=())
    bureau.clerk = Clerk()
    assert "from a run without --match" in bureau.run("batch")[1]


@pytest.mark.parametrize("name", ["batch", "calibrate"])
def test_nothing_is_learned_from_what_may_be_hosted_jev(bureau, name):
    bureau.clerk = Clerk(engine="systemone", read="relayed")
    code, said = bureau.run(name)
    assert (code, "hosted Jev" in said, bureau.clerk.requests) == (2, True, [])


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("batch", ["--match", "95"], "--match must be a share"),
        ("batch", ["--match", "5%"], "such as 95%"),
        ("calibrate", ["--max-error", "5%"], "for labelled rows"),
        ("calibrate", ["--steps", "encoder"], "learns from a model"),
    ],
)
def test_what_cannot_work_is_refused_before_any_read(bureau, name, more, message):
    code, said = bureau.run(name, *more)
    assert (code, message in said, bureau.clerk.requests) == (2, True, [])


@pytest.mark.parametrize(("fingerprint", "kept"), [("f1", {"noul": 2}), ("other", {})])
def test_a_match_keeps_the_temperatures_of_its_model_or_says_why_not(bureau, fingerprint, kept):
    bureau.fill(range(120))
    save_profile(Profile(model="clerk", fingerprint=fingerprint, temperatures={"noul": 2}), Path("p.json"))
    code, said = bureau.run("calibrate")
    assert (code, load_profile(Path("p.json")).temperatures, "are left out" in said) == (0, kept, not kept)


def test_a_match_keeps_the_graph_that_the_profiles_other_questions_need(bureau):
    write_encoder(Path("tiny"), quantized=True)
    Path("tiny/onnx").mkdir()
    Path("tiny/model.onnx").rename("tiny/onnx/model_quantized.onnx")
    assert bureau.run("calibrate")[0] == 0
    before = load_profile(Path("p.json"))

    write_encoder(Path("tiny"))  # the folder now has the graph that a new profile would prefer
    bureau.fill(range(ROWS), desk=TEAM.model_copy(update={"instructions": "Which desk?"}))
    assert bureau.run("calibrate")[0] == 0
    after = load_profile(Path("p.json"))
    assert (after.encoder, [policy.id for policy in after.questions]) == (before.encoder, ["desk", "team"])


@pytest.fixture
def matched(bureau):
    code, said = bureau.run("calibrate")
    assert (code, "agree with the model" in said, "certif" in said) == (0, True, False)
    return load_profile(Path("p.json"))


async def test_a_server_keeps_agreement_apart_from_a_certificate(bureau, matched):
    assert {step_of(request.x_options) for request in bureau.clerk.requests} == {"read"}
    assert "confidential" not in Path("p.json").read_text() + Path("in.reads.jsonl").read_text()
    gated, agreed = PolicyDecider(Clerk(), [matched]), []
    for number in range(5000, 5600):
        request = Request(state=text(number), questions={"q": TEAM})
        ours, theirs = [(await each.decide(request)).answers["q"] for each in (gated, Clerk())]
        assert (ours.x_certified, ours.x_gate, ours.x_bound) == (False, None, None)
        if ours.x_steps == ["encoder"]:
            agreed.append(ours.choice == theirs.choice)
            assert ours.x_agreement.min_agreement == 0.85
        else:
            assert (ours.probabilities, ours.x_agreement) == (theirs.probabilities, None)
    assert (len(agreed) > 300, sum(agreed) >= 0.85 * len(agreed)) == (True, True)


def test_a_batch_through_a_matched_server_says_who_answered(bureau, matched):
    bureau.clerk = PolicyDecider(Clerk(), [matched])
    bureau.fill(range(5000, 5100))
    assert {row["team_by"] for row in bureau.answered(match=())} == {"encoder", "model"}
    assert "a profile stands before it" in bureau.run("batch")[1]


def test_the_encoders_answer_is_not_called_the_models_where_the_agreement_does_not_apply(bureau, matched):
    bureau.clerk = PolicyDecider(Clerk(), [matched])
    Path("in.csv").write_text("\n".join(["text,body", *(f"{text(n)},{text(n)}" for n in range(5000, 5030))]))
    policy = matched.questions[0]
    elsewhere = policy.model_copy(update={"state": policy.state.model_copy(update={"column": "body"})})
    before = [row["team_by"] for row in bureau.answered(match=())]
    bureau.clerk = PolicyDecider(Clerk(), [matched.model_copy(update={"questions": (elsewhere,)})])
    assert [row["team_by"] for row in bureau.answered(match=())] == before and "encoder" in before


def test_the_library_labels_as_the_command_does(bureau):
    with oneletter.connect(endpoint="http://127.0.0.1:1", progress=False) as decider:
        rows = decider.label([{"text": text(n)} for n in range(ROWS)], {"team": TEAM}, columns="text", match=0.85)
    assert [(row["team"], row["team_by"]) for row in rows] == [(r["team"], r["team_by"]) for r in bureau.answered()]


def test_the_library_calibrates_to_match_as_the_command_does(bureau):
    code, said = bureau.run("calibrate")
    assert code == 0, said
    with oneletter.connect(endpoint="http://127.0.0.1:1", progress=False) as decider:
        learned = decider.calibrate([text(number) for number in range(ROWS)], {"team": TEAM}, match="85%")
        with pytest.raises(oneletter.UsageError, match="leave out match="):
            decider.calibrate(["a"], {"team": TEAM}, match="85%", max_error="5%")
    assert learned.questions["team"]["match"]
    assert str(learned) in said
    learned.save("library.json")
    assert load_profile(Path("library.json")) == load_profile(Path("p.json"))
