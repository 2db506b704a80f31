"""Relays to real servers: vLLM's own /v1/systemone, llm2jev, and another oneletter."""

import contextlib
import os
import subprocess

import httpx
import pytest

from tests.support.asking import DAMAGED, MOOD, QUEUE, choice, decide, numbered, post, problem, request
from tests.support.servers import client, eventually, free_port

ASKED = request(damaged=DAMAGED, queue=QUEUE, mood=MOOD)


@pytest.fixture(scope="module")
def listed(live_url):
    with client(live_url) as vllm:
        return vllm.get("/v1/models").json()["data"][0]


@pytest.fixture
def llm2jev(live_url, listed, tmp_path):
    program = os.environ.get("ONELETTER_TEST_LLM2JEV") or pytest.skip("set ONELETTER_TEST_LLM2JEV to its executable")
    port, log = free_port(), tmp_path / "llm2jev.log"
    command = [program, "--backend", "vllm", "--url", live_url, "--port", str(port)]
    command += ["--model", listed["root"], "--served-model-name", listed["id"]]

    def is_up():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(httpx.TransportError), client(f"http://127.0.0.1:{port}") as server:
            return server.get("/health").is_success

    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            eventually(is_up, 300)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def check_against_a_direct_call(relay, url):
    with client(url) as server:
        direct = decide(server, ASKED)["answers"]
    relayed = decide(relay, ASKED)["answers"]
    close = {"abs": 0.03}  # the second call finds the prompt cached, which moves the engine's rounding
    assert relayed["damaged"]["noul"] == pytest.approx(direct["damaged"]["noul"], **close)
    for name in ("queue", "mood"):
        assert relayed[name]["probabilities"] == pytest.approx(direct[name]["probabilities"], **close)
    assert relayed["queue"]["confidence"] == pytest.approx(
        (3 * max(relayed["queue"]["probabilities"].values()) - 1) / 2
    )
    return relayed


def check_what_the_server_alone_would_get_wrong(relay, context):
    structured = MOOD | {"criteria": [{"level": "calm"}, {"level": "livid"}]}
    reply = decide(relay, request({"n": 1}, mood=structured, one=choice(["only"])) | {"model": "jev-latest", "seed": 1})
    assert reply["answers"]["mood"]["legend"] == {"0": {"level": "calm"}, "1": {"level": "livid"}}
    assert reply["answers"]["one"]["choice"] == "only"
    assert problem(post(relay, request(" word" * context)))["type"] == "max_tokens_exceeded"


@pytest.mark.live
def test_vllms_own_route(relay_to, live_url, listed):
    relay = relay_to(live_url)
    assert 0 < check_against_a_direct_call(relay, live_url)["queue"]["x_label_mass"] <= 1
    check_what_the_server_alone_would_get_wrong(relay, listed["max_model_len"])
    assert "at most 26 options" in problem(post(relay, request(q=numbered(27))))["msg"]


@pytest.mark.live
def test_a_state_too_long_for_clef_is_counted_by_a_real_vllm(relay_to, live_url, listed):
    context = min(listed["max_model_len"], 16384)
    refusal = problem(post(relay_to(live_url, "clef"), request(" word" * context)))
    assert refusal["ctx"] == {"tokens": context, "limit": context - 1}


@pytest.mark.live
def test_llm2jev(relay_to, llm2jev, listed):
    relay = relay_to(llm2jev)
    check_against_a_direct_call(relay, llm2jev)
    check_what_the_server_alone_would_get_wrong(relay, listed["max_model_len"])


def test_another_oneletter(relay_to, shim_url, fake):
    relay = relay_to(shim_url)
    assert check_against_a_direct_call(relay, shim_url)["queue"]["choice"] == "refund"
    check_what_the_server_alone_would_get_wrong(relay, fake.context)
