"""Engines that come and go, callers who leave, and a server that is told to stop."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.asking import decide, nouls, on_reads, post, request
from tests.support.fake_vllm import FakeVllm
from tests.support.servers import ROOT, client, eventually, free_port, listens, running, shim_process


def test_the_shim_follows_a_vllm_that_loads_stops_and_returns_as_another(start_shim):
    port = free_port()
    shim = start_shim(vllm=f"http://127.0.0.1:{port}")
    fingerprints = set()
    for model, context in (("first", 8192), ("second", 4096)):
        eventually(lambda: shim.get("/health").status_code == 503)
        assert post(shim, request()).status_code == 502
        with running(FakeVllm(model=model, context=context), port):
            reply = decide(shim, request())
            assert (reply["model"], shim.get("/health").json()["limits"]["context_tokens"]) == (model, context)
            fingerprints.add(reply["x_fingerprint"])
    assert len(fingerprints) == 2


def test_a_caller_who_hangs_up_cancels_the_remaining_reads(start_shim, fake):
    shim = start_shim(max_reads=4)
    body = json.dumps(request(**nouls(20))).encode()
    fake.paused = True
    with socket.create_connection(("127.0.0.1", shim.base_url.port)) as caller:
        caller.sendall(b"POST /v1/systemone HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        eventually(lambda: fake.running == 4)
    eventually(lambda: fake.aborted == 4)
    fake.paused = False
    decide(shim, request())
    assert len(fake.reads()) == 5


def test_one_failed_read_cancels_the_rest(start_shim, fake):
    fake.tamper = on_reads(lambda *_: (500, {}))
    assert post(start_shim(max_reads=4), request(**nouls(100))).status_code == 502
    assert len(fake.reads()) <= 8


@pytest.mark.parametrize("workers", ["1", "2"])
def test_sigterm_finishes_the_requests_in_flight(fake, fake_url, workers):
    with shim_process("--vllm", fake_url, "--workers", workers) as server, client(server.url) as shim:
        for _ in range(6):
            decide(shim, request())
        assert 'decisions_total{route="/v1/systemone",status="200"} 6.0' in shim.get("/metrics").text
        fake.paused = True
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(decide, shim, request(**nouls(40)))
            eventually(lambda: fake.running)
            server.process.terminate()
            try:
                eventually(lambda: not listens(shim.base_url.port))
            finally:
                fake.paused = False
        assert len(reply.result()["answers"]) == 40
        assert server.process.wait() == 0


def test_the_script_that_swanones_users_type(fake, fake_url):
    fake.model = "qwen3.8-flash-next"
    command = (sys.executable, str(ROOT / "shim/typesafe_native_shim.py"))
    with shim_process(command=command, env={"SHIM_VLLM": f"{fake_url}/v1/chat/completions"}) as server:
        curl = next(line for line in server.output().splitlines() if line.startswith("curl "))
        printed = subprocess.run(f"{curl} --noproxy '*'", shell=True, capture_output=True, check=True).stdout
        assert json.loads(printed)["model"] == "qwen3.8-flash-next"
        with client(server.url) as shim:
            assert shim.get("/health").json()["limits"]["options"] == 255


def test_a_restart_behind_a_router_is_noticed_though_the_name_is_the_same(shim, fake):
    decide(shim, request())
    fake.tamper = lambda *_: (502, b"Bad Gateway")
    eventually(lambda: shim.get("/health").status_code == 503)
    fake.id_cap, fake.tamper = None, None
    assert decide(shim, request())["answers"]["q"]["x_read"] == "top-k"


def test_health_fails_where_vllm_lists_its_model_but_cannot_run_it(shim, fake):
    decide(shim, request())
    fake.tamper = lambda path, body, *reply: (500, {}) if "completions" in path else reply
    assert (post(shim, request()).status_code, shim.get("/health").status_code) == (502, 503)


def test_a_passing_failure_is_not_taken_for_a_text_only_model(start_shim, fake):
    fake.vision, fake.tamper = True, lambda path, body, *reply: (503, {}) if "image_url" in str(body) else reply
    shim = start_shim()
    assert shim.get("/health").status_code == 503
    fake.tamper = None
    assert eventually(lambda: shim.get("/health").json().get("limits"))["images"] == 8
