"""The Python API, as its users call it."""

import asyncio
import csv
import json
import subprocess
import sys
import threading
from datetime import date
from decimal import Decimal

import pandas as pd
import polars as pl
import pytest

import oneletter
from tests.support import commands
from tests.support.asking import DAMAGED, MOOD, QUEUE, STATE, decide, on_reads, request
from tests.support.servers import ROOT, eventually, free_port

QUESTIONS = {"queue": QUEUE, "damaged": DAMAGED, "mood": MOOD}
ROWS = [{"id": 7, "text": STATE}, {"id": 8, "text": None}, {"id": 9, "text": "About billing."}]
TEAMS = ["billing", "cards", "loans"]
TEAM = {"team": oneletter.Choice(instructions="Which team?", criteria=dict.fromkeys(TEAMS))}
LABELLED = [{"text": f"{number} about {TEAMS[number % 3]}", "team": TEAMS[number % 3]} for number in range(80)]


@pytest.fixture
def decider(shim_url):
    with oneletter.connect(endpoint=shim_url) as connected:
        yield connected


def command(*arguments):
    assert commands.command(*arguments) == 0


@pytest.mark.parametrize("way", ["endpoint", "vllm"])
def test_a_decision_is_the_servers(shim, shim_url, fake_url, way):
    with oneletter.connect(**{way: shim_url if way == "endpoint" else fake_url}) as decider:
        reply = decider.decide(STATE, QUESTIONS)
    assert json.loads(reply.to_json())["answers"] == decide(shim, request(**QUESTIONS))["answers"]
    with pytest.raises(oneletter.UsageError, match="closed"):
        decider.decide(STATE, QUESTIONS)


def test_questions_may_be_models_dicts_or_a_file(decider, tmp_path):
    (path := tmp_path / "q.json").write_text(json.dumps({"q": DAMAGED}))
    ways = [{"q": DAMAGED}, {"q": oneletter.Noul(instructions=DAMAGED["instructions"])}, path, str(path)]
    assert len({decider.decide(STATE, way).answers["q"].noul for way in ways}) == 1
    assert decider.decide(STATE, path, options={"gates": {"act": 0.5}}).answers["q"].x_gate == "act"


async def test_both_twins_work_inside_a_running_loop(shim_url):
    with oneletter.connect(shim_url) as decider:
        labelled = decider.label(ROWS, QUESTIONS, columns=["text"])
    async with oneletter.connect_async(shim_url) as twin:
        reply, *again = await asyncio.gather(
            twin.decide(STATE, QUESTIONS), *(twin.label(ROWS, QUESTIONS, columns="text") for _ in range(2))
        )
        learned = await twin.calibrate(LABELLED, TEAM, columns=["text"], max_error="10%", steps=["read"])
    assert again == [labelled, labelled]
    assert reply.answers["queue"].choice == labelled[0]["queue"] == "refund"
    assert learned.questions["team"].certified


async def test_a_cancelled_call_stops_its_reads(fake, fake_url):
    async with oneletter.connect_async(vllm=fake_url) as twin:
        await twin.decide(STATE, QUESTIONS)
        fake.paused = True
        call = asyncio.create_task(twin.decide(STATE, {"q": DAMAGED}))
        await asyncio.to_thread(eventually, lambda: fake.running)
        call.cancel()
        await asyncio.to_thread(eventually, lambda: fake.aborted)


@pytest.mark.parametrize("columns", [["text"], ["id", "text"], []])
def test_a_frame_gets_what_batch_gives_its_csv_file(decider, fake, shim_url, tmp_path, columns):
    (questions := tmp_path / "q.json").write_text(json.dumps(QUESTIONS))
    (table := tmp_path / "in.csv").write_text(f'ID,text,day\n7,"{STATE}",2026-01-02\n,About billing.,\n')
    flags = [part for name in columns for part in ("--column", name)]
    command("batch", table, "--questions", questions, "--out", tmp_path / "out.csv", "--endpoint", shim_url, *flags)
    prompts = set(fake.prompts())
    with (tmp_path / "out.csv").open(newline="") as file:
        expected = [list(row.items())[3:] for row in csv.DictReader(file)]

    from_pandas = decider.label(pd.read_csv(table, parse_dates=["day"]), QUESTIONS, columns=columns)
    from_polars = decider.label(pl.read_csv(table, try_parse_dates=True), QUESTIONS, columns=columns)
    assert set(fake.prompts()) == prompts
    for text in (from_pandas.to_csv(index=False), from_polars.write_csv()):
        assert [list(row.items())[3:] for row in csv.DictReader(text.splitlines())] == expected


def test_the_callers_rows_are_left_as_they_were(decider):
    frame = pd.DataFrame(ROWS, index=["c", "c", "a"])
    before = frame.copy()
    answered = decider.label(frame, QUESTIONS, columns=["text"], prefix="ai_")
    assert frame.equals(before) and answered[frame.columns].equals(before)
    assert answered["ai_queue"].tolist() == ["refund", pd.NA, "billing"]
    assert answered["ai_mood"].dtype == "Int64"
    assert "the state is empty" in answered["ai_error"].iloc[1]


def test_dicts_may_hold_anything_and_come_from_a_generator(decider, fake):
    rows = [{"text": "a", "when": date(2026, 1, 2), "price": Decimal("1.10"), "n": float("nan")}, {"text": "b"}]
    answered = decider.label((row for row in rows), {"q": DAMAGED})
    assert [list(row)[-3:] for row in answered] == [["q", "q_probability", "error"]] * 2
    assert answered[0]["when"] is rows[0]["when"] and "q" not in rows[0]
    prompts = "".join(fake.prompts())
    assert '{"text": "a", "when": "2026-01-02", "price": "1.10", "n": null}' in prompts and '{"text": "b"}' in prompts


def test_no_rows_give_no_rows(decider):
    assert decider.label([], QUESTIONS, columns=["text"]) == []
    assert "queue" in decider.label(pl.DataFrame({"text": []}), QUESTIONS, columns=["text"]).columns


def test_label_resumes_after_an_outage(decider, fake):
    rows = [{"text": f"row {number}"} for number in range(6)]
    statuses = iter([200] * 4)
    fake.tamper = on_reads(lambda _, reply: (next(statuses, 500), reply))
    with pytest.raises(oneletter.EngineError, match="run it again to resume"):
        decider.label(rows, {"q": DAMAGED}, concurrency=1, retry_for=0)
    fake.tamper, before = None, len(fake.reads())
    assert [row["q"] for row in decider.label(rows, {"q": DAMAGED})] == ["no"] * 6
    assert len([prompt for prompt in fake.prompts()[before:] if '"row ' in prompt]) == 2


def test_calibrate_makes_the_commands_profile(decider, fake, fake_url, shim_url, tmp_path):
    fake.position_bias = 4
    learned = decider.calibrate(pd.DataFrame(LABELLED), TEAM, columns=["text"], max_error=0.1, steps="read")
    assert (learned.questions["team"].accuracy_after, "10%" in str(learned)) == (1, True)
    learned.save(tmp_path / "ours.json")
    reads = len(fake.reads())
    assert decider.calibrate(LABELLED, TEAM, columns=["text"], max_error=0.2, steps="read").questions["team"].certified
    assert len(fake.reads()) == reads

    pd.DataFrame(LABELLED).to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "q.json").write_text(json.dumps({"team": TEAM["team"].model_dump()}))
    files = [tmp_path / "t.csv", "--questions", tmp_path / "q.json", "--out", tmp_path / "theirs.json"]
    command("calibrate", *files, "--column", "text", "--max-error", "10%", "--steps", "read", "--endpoint", shim_url)
    assert (tmp_path / "ours.json").read_text() == (tmp_path / "theirs.json").read_text()

    for way in ({"vllm": fake_url}, {"endpoint": shim_url}):
        with oneletter.connect(**way, profile=tmp_path / "ours.json") as gated:
            answer = gated.decide("on loans", TEAM).answers["team"]
            assert (answer.choice, answer.x_gate, answer.x_certified) == ("loans", "act", True)
            assert gated.label([{"text": "on cards"}], TEAM, columns=["text"])[0]["team_gate"] == "act"


def test_two_profiles_never_correct_one_answer(decider, start_shim, tmp_path):
    decider.calibrate(LABELLED[:9], TEAM, columns=["text"], max_error=0.1, steps="read", out=tmp_path / "p.json")
    assert {"p.json", "p.html", "p.reads.jsonl"} <= {path.name for path in tmp_path.iterdir()}
    url = str(start_shim(profile=tmp_path / "p.json").base_url)
    with oneletter.connect(url, profile=tmp_path / "p.json") as twice, pytest.raises(oneletter.UsageError) as raised:
        twice.decide("x", TEAM)
    assert raised.value.fix == "leave out profile="


@pytest.mark.parametrize(
    ("call", "kind", "said"),
    [
        (lambda d: d.label(ROWS, {"text": DAMAGED}, columns=["id"]), "UsageError", "a prefix="),
        (lambda d: d.label(ROWS, QUESTIONS, columns=["--model"]), "UsageError", "no column '--model'"),
        (lambda d: d.label([{"text": "a"}, "b"], QUESTIONS), "UsageError", "rows:1 is a str"),
        (lambda d: d.label({"text": ["a"]}, QUESTIONS), "UsageError", "list of dicts"),
        (lambda d: d.calibrate(LABELLED, TEAM, max_error=5), "UsageError", "max_error= must be"),
        (lambda d: d.calibrate(LABELLED, TEAM, max_error=0.1, steps=["x"]), "UsageError", "steps= takes"),
        (lambda d: d.calibrate(LABELLED, TEAM, columns=["team"], max_error=0.1), "UsageError", "columns= names"),
        (lambda d: d.calibrate([{"text": "a", "team": "?"}], TEAM, max_error=0.1), "UsageError", "rows:0: '?'"),
        (lambda d: d.decide(STATE, {"q": {"type": "essay"}}), "InvalidRequest", "questions.q.type"),
        (lambda d: d.decide({"x": object()}, QUESTIONS), "UsageError", "not JSON data"),
        (lambda d: d.decide("word " * 9000, QUESTIONS), "ContextOverflow", "the limit is 8191"),
        (lambda d: oneletter.connect(vlm="x"), "UsageError", "no argument vlm"),
        (lambda d: oneletter.connect("http://127.0.0.1:1", vllm="x"), "UsageError", "vllm= is for"),
        (lambda d: oneletter.connect(vllm="x", timeout=-1), "UsageError", "timeout=: "),
    ],
)
def test_an_error_is_of_our_tree_and_names_arguments(decider, call, kind, said):
    with pytest.raises(getattr(oneletter, kind)) as raised:
        call(decider)
    assert said in str(raised.value) and " --" not in str(raised.value) and "SHIM_" not in str(raised.value)


def test_a_summary_names_arguments_and_leaves_the_users_text_alone(decider):
    questions = {"team": oneletter.Choice(criteria=[*TEAMS, "--column"])}
    summary = str(decider.calibrate(LABELLED, questions, columns="text", max_error=0.1, steps="read"))
    assert "no row is labelled '--column'" in summary
    assert "or give random_sample= if" in summary


def test_a_setting_is_named_as_its_argument_and_vllms_flags_as_they_are(fake_url):
    with oneletter.connect(vllm=fake_url, model="other") as decider, pytest.raises(oneletter.SetupError) as raised:
        decider.decide(STATE, QUESTIONS)
    assert "set model= to" in raised.value.fix and "--served-model-name" in raised.value.fix


@pytest.mark.parametrize("method", ["decide", "label", "calibrate"])
def test_a_setting_is_named_as_its_argument_within_another_message(fake_url, method):
    calls = {
        "decide": lambda: decider.decide(STATE, TEAM),
        "label": lambda: decider.label(ROWS, TEAM, columns="text"),
        "calibrate": lambda: decider.calibrate(LABELLED, TEAM, max_error=0.1, steps="read"),
    }
    with oneletter.connect(vllm=fake_url, max_options=2) as decider, pytest.raises(oneletter.OneletterError) as raised:
        calls[method]()
    assert "the limit is 2 (max_options=)" in str(raised.value)


def test_the_key_is_sent_and_a_wrong_address_is_named_at_once(start_shim):
    url = str(start_shim(api_key="k").base_url)
    with oneletter.connect(url, api_key="k") as decider:
        assert decider.decide(STATE, QUESTIONS).answers
    with oneletter.connect(f"127.0.0.1:{free_port()}") as lost, pytest.raises(oneletter.EngineError, match="connect"):
        lost.label(ROWS, QUESTIONS)


@pytest.mark.parametrize("shown", [True, False])
def test_progress_can_be_switched_off(shim_url, capsys, monkeypatch, shown):
    monkeypatch.setattr("oneletter.progress._LOG_EVERY_S", 0)
    with oneletter.connect(shim_url, progress=shown) as decider:
        decider.label(ROWS, QUESTIONS, columns=["text"])
    assert ("Deciding: 3 of 3" in capsys.readouterr().err) == shown


def test_a_forgotten_connection_leaves_no_thread(shim_url):
    oneletter.connect(shim_url).decide(STATE, QUESTIONS)
    eventually(lambda: "oneletter" not in [thread.name for thread in threading.enumerate()])


def test_importing_loads_nothing_and_connecting_nothing_heavy():
    script = "import sys, oneletter; print(*sys.modules); oneletter.connect; print(*sys.modules)"
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    imported, connected = (set(line.split()) for line in lines.splitlines())
    assert imported.isdisjoint({"pydantic", "httpx", "asyncio"})
    assert connected.isdisjoint({"numpy", "scipy", "torch", "pandas", "polars", "matplotlib"})


def test_every_exported_name_exists():
    assert all(hasattr(oneletter, name) for name in oneletter.__all__) and not hasattr(oneletter, "Remote")


def test_the_manuals_example_runs(shim_url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    example = (ROOT / "docs/python.md").read_text().split("```python")[1].split("```")[0]
    exec(example.replace("http://127.0.0.1:8009", shim_url).replace("out=", "steps='read', out="))
    assert "'ai_team': 'shipping'" in capsys.readouterr().out and (tmp_path / "profile.json").exists()
