"""`up` through to a decision, with the dry vLLM as the container: one start for each recipe."""

import asyncio
import json
import os
from pathlib import Path

import pytest

from benchmarks.rig import fresh_state
from benchmarks.states import Workload
from oneletter.deploy import overlay, smoke_test
from oneletter.deploy.machine import port_is_free
from oneletter.deploy.plan import Site
from oneletter.deploy.recipe import Selection, load
from oneletter.prompts.format import SYSTEM
from tests.support.dry import dry_checkpoint, dry_serve, stock_package
from tests.support.servers import client
from tests.vocabularies import gemma4
from tests.vocabularies.conftest import published  # noqa: F401

pytestmark = pytest.mark.slow

# The dry vLLM's logprobs are the same for every prompt, so these checks of meaning cannot pass.
WAIVED = ["--ignore", "thinking-off", "--ignore", "opposites"]
QUESTIONS = {"team": {"type": "choice", "instructions": "Which team?", "criteria": {"billing": None, "sales": None}}}


def up(world, recipe, checkpoint, *words, card, kv_gib):
    world.become(card)
    world.hub.files |= {file.name: file.read_bytes() for file in checkpoint.iterdir()}
    script = 'unset PYTHONPATH; exec "$0" "$MODEL" "$@"'
    if load(Selection(recipe)).overlay:
        script = f"export OVERLAY=$PWD/mounted; {script}"
    env = {name: os.environ[name] for name in ("HOME", "XDG_CACHE_HOME") if name in os.environ}
    env |= {"GPU": "spark" if card == "spark" else "h100", "KV_GIB": str(kv_gib), "TOKEN_US": "2"}
    world.docker(site=str(stock_package().parent), server=["sh", "-c", script, str(dry_serve())], env=env)
    result = world.up(recipe, *WAIVED, *words)
    assert (result.status, result.out) == (0, f"http://127.0.0.1:{world.shim_port}\n"), result.err
    for check in ("image-files", "exact-reads", "control-tokens", "raw-logprobs", "prefix-cache", "cached-reads"):
        assert f"ok    {check} " in result.err
    assert f"states are tokenised here, with {Site(recipe).tokenizer}" in (Site(recipe).folder / "shim.log").read_text()
    return result


def start(world, recipe, *words):
    result = up(world, recipe, dry_checkpoint(), *words, card="spark" if recipe == "spark" else "nvl", kv_gib=7.96)
    patched = sorted(file.target for file in overlay.load("current").files)
    with client(f"http://127.0.0.1:{world.vllm_port}") as vllm:
        imported = vllm.get("/dry").json()["overlay"]
    assert imported == [name for name in patched if recipe == "spark" or "flashinfer" not in name]  # h100 has Marlin
    return result


def decide(port, state):
    with client(f"http://127.0.0.1:{port}") as server:
        body = {"model": "qwen3.8-flash-next", "state": state, "questions": QUESTIONS}
        return server.post("/v1/systemone", json=body)


def test_up_spark_gives_a_decision_and_a_report_that_can_be_sent(offline_world, monkeypatch):
    world = offline_world
    monkeypatch.chdir(world.folder)
    monkeypatch.setattr(smoke_test, "_WORKLOADS", [smoke_test.Workload(750, 16, 2), smoke_test.Workload(20_000, 1, 1)])
    result = start(world, "spark", "--check", "--set", "env.OURS=a private word")

    for port in (world.shim_port, world.vllm_port):  # vLLM's own route takes this model only under the overlay
        reply = decide(port, "Charged twice.")
        assert reply.status_code == 200, reply.text
        assert sum(reply.json()["answers"]["team"]["probabilities"].values()) == pytest.approx(1, abs=1e-3)
    assert decide(world.shim_port, "word " * 17_000).status_code == 422

    text = Path("oneletter-check-spark.json").read_text()
    report = json.loads(text)
    assert "private" not in text and "Retrieval: " in result.err
    assert (report["ok"], report["vllm"], report["ignored"]) == (True, "0.35.0", ["opposites", "thinking-off"])
    assert {each["check"] for each in report["findings"] if each["status"] == "fail"} == set(report["ignored"])
    # Letter A always wins here, so the accuracy is the share of the items that fit whose answer is listed first.
    fitting = list(smoke_test.retrieval.generate([256, 1024, 4096, 16_384]))
    first = sum(task.expected == task.labels[0] for task in fitting)
    assert first > 0 and report["retrieval"]["accuracy"] == first / len(fitting)
    assert [each["refused"] for each in report["retrieval"]["sizes"]] == [0, 0, 0, 0, 8, 8]
    (speed,) = report["speed"]
    assert speed["input_tokens"] <= speed["computed_tokens"] < 2 * speed["input_tokens"]

    assert world.oneletter("down").last == "Stopped spark"
    assert world.containers() == {} and port_is_free("127.0.0.1", world.vllm_port)


def test_up_h100_with_long_decides_on_80000_tokens_and_keeps_them_cached(offline_world):
    start(offline_world, "h100", "--with", "long")
    first, again = [decide(offline_world.shim_port, "word " * 80_000).json()["usage"] for _ in range(2)]
    assert first["x_computed_tokens"] > 80_000 and again["x_cached_tokens"] >= 80_000


def test_up_gemma_on_an_80_gb_card_has_the_right_prompt_and_pays_for_a_state_once(offline_world, published):  # noqa: F811
    world = offline_world
    checkpoint = gemma4.write_checkpoint(published, world.folder / "gemma")
    up(world, "gemma-4-31b", checkpoint, card="h100-80", kv_gib=34)
    url = f"http://127.0.0.1:{world.shim_port}"
    with client(url) as shim, client(f"http://127.0.0.1:{world.vllm_port}") as vllm:
        body = {"state": "Charged twice.", "questions": QUESTIONS}
        prompt = shim.post("/inspect", json=body).json()["questions"]["team"]["prompt"]
        assert prompt.startswith(f"<bos><|turn>system\n{SYSTEM}<turn|>\n<|turn>user\n")
        assert prompt.endswith("<turn|>\n<|turn>model\n<|channel>thought\n<channel|>")
        tokens = vllm.post("/tokenize", json={"prompt": prompt, "add_special_tokens": False}).json()["tokens"]
        assert tokens.count(2) == 1  # BOS
        assert shim.post("/v1/systemone", json=body).json()["usage"]["input_tokens"] == len(tokens)

        # Longer than the sliding window, and asked about in two requests.
        state = fresh_state(3000)
        for question in Workload("", 1, 0, 2).questions.values():
            usage = shim.post("/v1/systemone", json={"state": state, "questions": {"q": question}}).json()["usage"]
        assert usage["x_cached_tokens"] > 2900

        # Together, these rows are more than the cache holds.
        before = vllm.get("/dry").json()["tokens_computed"]
        asyncio.run(Workload("gemma-4-31b-fp8", 64, 700, 4).send(url, 64))
        assert (vllm.get("/dry").json()["tokens_computed"] - before) / 64 <= 1250
