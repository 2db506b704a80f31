"""Once the models are cached, no command tries an address that it was not given.

Nothing can get out of these tests. An audit hook notes and stops whatever Python itself tries. Compiled libraries are
sent by the proxy variables to a server on loopback, which notes and refuses.
"""

import asyncio
import os
import re
import socket
import socketserver
import subprocess
import sys
import threading
from dataclasses import dataclass, field

import pytest

from oneletter.decide.factory import find_running_server
from oneletter.settings import Settings
from tests.support.asking import decide, request
from tests.support.llama import SMALL
from tests.support.servers import ROOT, client, eventually, shim_process

pytestmark = pytest.mark.model

HOOK = """
import os, sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        address = arguments[1]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        address = None if arguments[0] == "127.0.0.1" else arguments[0]
    else:
        return
    if address is not None:
        with open(os.environ["TRIED"], "a") as log:
            print(event, address, file=log)
        raise PermissionError("this test allows no connection")

sys.addaudithook(refuse)
"""
ONELETTER = (sys.executable, "-m", "oneletter")
QUESTIONS = "late: {type: noul, instructions: 'Is a parcel late?'}"
SWITCHES = re.compile(r"OFFLINE|TELEMETRY|DO_NOT_TRACK|_PROXY$|^CI$", re.IGNORECASE)


@dataclass
class Watch:
    log: object
    refused: list = field(default_factory=list)

    def tried(self):
        return self.refused + self.log.read_text().splitlines()


@pytest.fixture(scope="module", autouse=True)
def cached():
    transformers = pytest.importorskip("transformers")
    from huggingface_hub import hf_hub_download

    from oneletter.policy.encoder import DEFAULT_ENCODER

    transformers.AutoTokenizer.from_pretrained(SMALL)
    for file in ("config.json", "model.safetensors"):
        hf_hub_download(SMALL, file)
    for file in ("tokenizer.json", "onnx/model_quantized.onnx"):
        hf_hub_download(DEFAULT_ENCODER, file)


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Commands run in a folder of small inputs, with none of the switches that a user would have to know of."""
    watch = Watch(tmp_path / "tried.log")

    class Refusing(socketserver.StreamRequestHandler):
        def handle(self):
            watch.refused.append(self.rfile.readline().decode())
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")

    watch.log.touch()
    (tmp_path / "sitecustomize.py").write_text(HOOK)
    (tmp_path / "questions.yaml").write_text(QUESTIONS)
    rows = [f"Parcel {n} is a week overdue,yes" if n % 2 else f"Please resend invoice {n},no" for n in range(200)]
    (tmp_path / "labelled.csv").write_text("\n".join(["text,late", *rows]))
    (tmp_path / "new.csv").write_text("text\nMy parcel is overdue\nI need an invoice\n")
    monkeypatch.chdir(tmp_path)
    for name in filter(SWITCHES.search, list(os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.setenv("TRIED", str(watch.log))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT / "shim")]))
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refusing) as server:
        for name in ("HF_ENDPOINT", "http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_address[1]}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield watch
        server.shutdown()


def run(*arguments):
    ran = subprocess.run([*ONELETTER, *arguments], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_the_watch_sees_a_command_that_has_to_download(watch):
    command = [*ONELETTER, "vocab", "new.csv", "--tokenizer", "nobody/not-cached", "--out", "ids.txt"]
    assert subprocess.run(command, capture_output=True).returncode != 0
    assert watch.tried()


def test_the_embedded_engine(watch, monkeypatch):
    with shim_process("--model", SMALL) as server, client(server.url) as shim:
        decide(shim, request())
    monkeypatch.setenv("SHIM_DTYPE", "float")  # the other way of loading it
    run("ask", "My parcel is overdue", "Is a parcel late?", "--model", SMALL)
    run("batch", "new.csv", "--questions", "questions.yaml", "--out", "out.csv", "--model", SMALL)
    assert watch.tried() == []


def test_the_default_encoder(watch, tmp_path):
    asked = ("--questions", "questions.yaml", "--column", "text")
    run("calibrate", "labelled.csv", *asked, "--steps", "encoder", "--max-error", "10%", "--out", "profile.json")
    run("batch", "new.csv", *asked, "--no-model", "--profile", "profile.json", "--out", "out.csv")
    with shim_process("--no-model", "--profile", "profile.json") as server, client(server.url) as shim:
        decide(shim, request("My parcel is overdue", late={"type": "noul", "instructions": "Is a parcel late?"}))
        pages = [shim.get("/", follow_redirects=True).raise_for_status().text]
    output = tmp_path / "label.log"
    with output.open("w") as log:
        command = [*ONELETTER, "label", "labelled.csv", *asked, "--out", "labels.csv"]
        with subprocess.Popen(command, stdout=log, stderr=log) as labelling:
            try:
                address = eventually(lambda: re.search(r"http://127\.0\.0\.1:\d+", output.read_text()))
                with client(address[0]) as page:
                    pages.append(page.get("/").raise_for_status().text)
            finally:
                labelling.terminate()
    assert watch.tried() == []
    for page in [*pages, (tmp_path / "profile.html").read_text()]:
        assert not re.search(r"""(src=|<link[^>]*href=|url\(|@import\s)["']?(https?:)?//""", page)


def test_a_running_server_is_noticed_without_a_connection():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        settings = Settings(port=listener.getsockname()[1])
        assert asyncio.run(find_running_server(settings)) == f"http://127.0.0.1:{settings.port}"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert asyncio.run(find_running_server(settings)) is None


def test_a_draft_vocabulary(watch):
    corpus = ("labelled.csv", "--column", "text", "--held-out", "new.csv")
    run("vocab", *corpus, "--tokenizer", SMALL, "--size", "1000", "--out", "ids.txt")
    assert watch.tried() == []
