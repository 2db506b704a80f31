"""The HTTP contract: the answers and every status, against a stand-in vLLM. It needs no GPU.

python3 shim/test_shim.py
"""

import gzip
import json
import math
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    try:
        for module in ("pytest_asyncio", "httpx", "PIL", "oneletter.cli.serve"):
            __import__(module)
    except ImportError:
        runpy.run_path(str(root / "scripts/environment.py"))["enter"]("test")
    sys.exit(subprocess.call([sys.executable, "-m", "pytest", "-q", __file__, *sys.argv[1:]]))

import pytest

from oneletter.server.body import zstd
from tests.support.asking import (
    DAMAGED,
    MOOD,
    QUEUE,
    answer,
    choice,
    data_url,
    decide,
    nouls,
    numbered,
    on_reads,
    picture,
    post,
    problem,
    request,
)
from tests.support.fake_vllm import LABEL_MASS
from tests.support.fixtures import fake, fake_url, shim, start_shim  # noqa: F401
from tests.support.servers import eventually, free_port

# ruff: noqa: F811 - fixtures are imported, then named as arguments


def test_the_three_types_are_answered(shim):
    response = post(shim, request(late=DAMAGED, queue=QUEUE, mood=MOOD) | {"model": "swanone", "seed": 3})
    reply = response.json()
    late, queue, mood = reply["answers"].values()
    assert reply["model"] == "fake-model"
    assert reply["x_fingerprint"] == shim.get("/health").json()["fingerprint"]
    assert response.headers["x-typesafe-request-id"]

    # The stand-in gives "Yes" a logit of 2 here, and an option 3 for each word that it shares with the state.
    assert late["noul"] == pytest.approx(1 / (1 + math.exp(-2)), abs=1e-12)
    assert "confidence" not in late
    top = math.exp(3) / (math.exp(3) + 2)
    assert queue["choice"] == "refund"
    assert queue["probabilities"] == pytest.approx({"billing": (1 - top) / 2, "refund": top, "other": (1 - top) / 2})
    assert queue["confidence"] == pytest.approx((3 * top - 1) / 2)
    assert mood["score"] == pytest.approx(1)
    assert mood["legend"] == {"0": "calm", "1": "wants a refund", "2": "livid"}
    assert [each["x_label_mass"] for each in (late, queue, mood)] == pytest.approx([LABEL_MASS] * 3)


def test_a_question_costs_one_read_of_one_token_and_the_state_counts_once(shim, fake):
    usage = decide(shim, request(**nouls(5)))["usage"]
    assert [read["max_tokens"] for read in fake.reads()] == [1] * 5
    assert sum("parcel" in str(body) for path, body, _ in fake.calls if path == "/tokenize") == 1
    lengths = [len(read["prompt"]) for read in fake.reads()]
    shared = len(fake.encode(fake.prompts()[0].partition(" Is it")[0]))
    assert usage["input_tokens"] == usage["prompt_tokens"] == sum(lengths) - 4 * shared
    assert usage["output_tokens"] == usage["completion_tokens"] == 5


@pytest.mark.parametrize(("encoding", "compress"), [("zstd", zstd.compress), ("gzip", gzip.compress)])
def test_a_compressed_body_gives_the_same_answer(shim, encoding, compress):
    body = compress(json.dumps(request()).encode())
    response = shim.post("/v1/systemone", content=body, headers={"Content-Encoding": encoding})
    assert response.json()["answers"] == decide(shim, request())["answers"]


def test_models_are_listed_in_both_shapes(shim):
    listing = shim.get("/v1/models").json()
    assert {"fake-model", "jev-latest"} <= {model["name"] for model in listing["models"]}
    assert "fake-model" in [model["id"] for model in listing["data"]]


def test_401_without_our_key(start_shim):
    shim = start_shim(api_key="secret")
    assert post(shim, request()).status_code == 401
    assert shim.post("/v1/systemone", json=request(), headers={"Authorization": "Bearer secret"}).status_code == 200


def test_404_names_the_base_url(shim):
    response = post(shim, request(), "/v1/v1/systemone")
    assert response.status_code == 404
    assert f"The base URL is {str(shim.base_url).rstrip('/')} " in response.json()["detail"]["message"]
    assert response.headers["x-typesafe-request-id"]


def test_422_names_the_question_and_the_field_and_costs_no_read(shim, fake):
    for question, field, says in [
        (choice([]), "criteria", "at least 1"),
        ({"type": "bool"}, "type", "noul, choice or score"),
        ({"type": "box"}, "type", "coordinates"),
        (numbered(256), "criteria", "255"),
        ({"type": "score", "criteria": list("x" * 27)}, "criteria", "26"),
        ({"type": "score", "criteria": {"0": "low"}}, "criteria", "list"),
    ]:
        found = problem(post(shim, request(good=DAMAGED, bad=question)))
        assert found["loc"][:3] == ["body", "questions", "bad"]
        assert found["loc"][-1] == field
        assert says in found["msg"]
    assert "text only" in problem(post(shim, request() | {"images": [data_url(picture())]}))["msg"]
    assert problem(post(shim, request(state=7)))["loc"] == ["body", "state"]
    assert problem(post(shim, request(**nouls(1001))))["loc"] == ["body", "questions"]
    assert "not JSON" in problem(shim.post("/v1/systemone", content=b"{"))["msg"]
    assert not fake.reads()


def test_422_past_26_options_under_swanones_rule(start_shim):
    shim = start_shim(max_options=26)
    assert len(answer(shim, numbered(26))["probabilities"]) == 26
    assert "SHIM_MAX_OPTIONS" in problem(post(shim, request(q=numbered(27))))["msg"]


def test_422_over_the_context_to_the_token(start_shim, fake):
    fake.context = 4096
    shim = start_shim()
    spare = 4095 - post(shim, request("a"), "/inspect").json()["questions"]["q"]["tokens"]
    decide(shim, request("a" + " a" * spare))
    assert len(fake.reads()[-1]["prompt"]) == 4095

    exactly_the_context = request("a" + " a" * (spare + 1))
    found = problem(post(shim, exactly_the_context))
    assert (found["type"], found["ctx"]) == ("max_tokens_exceeded", {"tokens": 4096, "limit": 4095})
    assert "max_tokens_exceeded" in found["msg"]
    assert found["loc"] == ["body", "questions", "q"]
    assert post(shim, exactly_the_context, "/inspect").json()["fits"] is False

    hosted = post(start_shim(overflow_status=400), exactly_the_context)
    assert (hosted.status_code, hosted.json()["detail"]["error_type"]) == (400, "max_tokens_exceeded")


def test_413_or_422_past_the_bodys_limits(shim):
    bomb = zstd.compress(b'{"state": "' + b"a" * (33 << 20) + b'"}')
    assert shim.post("/v1/systemone", content=bomb, headers={"Content-Encoding": "zstd"}).status_code == 413
    assert problem(shim.post("/v1/systemone", content=b"[" * 100_000))["type"] == "too_deep"


@pytest.mark.parametrize("status", [401, 403, 429])
def test_the_engines_refusals_are_passed_on(shim, fake, status):
    fake.tamper = on_reads(lambda *_: (status, {"error": "no"}, {"retry-after": "7"}))
    response = post(shim, request())
    assert (response.status_code, response.headers["retry-after"]) == (status, "7")
    assert "the engine (vLLM) refused" in response.json()["detail"]["message"]


def test_429_when_our_queue_is_full(start_shim, fake):
    shim = start_shim(max_reads=1, max_queue=0)
    fake.paused = True
    with ThreadPoolExecutor() as pool:
        first = pool.submit(post, shim, request())
        eventually(lambda: fake.running)
        second = post(shim, request())
        fake.paused = False
    assert (first.result().status_code, second.status_code, second.headers["retry-after"]) == (200, 429, "1")


def test_502_for_any_other_failure_of_the_engine(shim, fake):
    def with_logprobs(change):
        def fault(status, reply):
            found = reply["choices"][0]["logprobs"]["top_logprobs"]
            found[0] = change(found[0])
            return status, reply

        return fault

    for fault in [
        lambda _, reply: (500, reply),
        lambda _, reply: (400, {"error": {"message": "bad"}}),
        lambda _, reply: (200, b"<html>"),
        lambda _, reply: (200, reply | {"choices": []}),
        lambda _, reply: (200, reply | {"usage": {"prompt_tokens": 3}}),  # it cut the prompt
        with_logprobs(lambda found: dict([next(iter(found.items()))])),  # one label of three
        with_logprobs(lambda found: dict.fromkeys(found, math.nan)),
        with_logprobs(lambda found: dict.fromkeys(found, -9999.0)),
        with_logprobs(lambda found: dict.fromkeys(found, 12.5)),  # logits
    ]:
        fake.tamper = on_reads(fault)
        response = post(shim, request(q=QUEUE))
        assert (response.status_code, response.json()["detail"]["error_type"]) == (502, "engine_error")


def test_502_for_an_engine_that_is_unreachable_or_hung(start_shim, fake):
    absent = start_shim(vllm=f"http://127.0.0.1:{free_port()}")
    assert (post(absent, request()).status_code, absent.get("/health").status_code) == (502, 503)
    fake.paused = True
    response = post(start_shim(timeout=1), request())
    assert response.status_code == 502
    assert "within 1 s" in response.text


@pytest.mark.parametrize(
    ("fault", "fix"),
    [({"model": "other"}, "--served-model-name"), ({"context": None}, "--max-model-len"), ({"context": 2048}, "4096")],
)
def test_503_names_the_fix_and_ends_once_it_is_made(start_shim, fake, fault, fix):
    vars(fake).update(fault)
    shim = start_shim(model="fake-model")
    for response in (post(shim, request()), shim.get("/health")):
        assert response.status_code == 503
        assert fix in response.json()["detail"]["message"]
    fake.model, fake.context = "fake-model", 4096
    assert eventually(lambda: shim.get("/health").json().get("limits"))["context_tokens"] == 4096
    decide(shim, request())
