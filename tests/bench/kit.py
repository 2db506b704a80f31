"""Tasks, rows and a scripted server for the tests of measuring."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ROOT = Path(__file__).parents[2]
QUESTIONS = {
    "noul": ({"type": "noul", "instructions": "Is it?"}, ["no", "yes"], "yes"),
    "choice": ({"type": "choice", "instructions": "Which?", "criteria": {"b": None, "a": "first"}}, ["a", "b"], "a"),
    "score": ({"type": "score", "instructions": "How much?", "criteria": ["low", "mid", "high"]}, ["0", "1", "2"], 2),
}


def task(name, kind="choice", **changes):
    question, labels, expected = QUESTIONS[kind]
    fields = {"question": question, "labels": labels, "expected": expected, "split": "public"}
    return {"id": name, "family": "made", "state": f"state of {name}", **fields, **changes}


def row(name, probs, expected="a", kind="choice", **changes):
    """A row that can be rescored alone. Without `probs`, a failure."""
    labels = list(probs or QUESTIONS[kind][1])
    gold = {"question_type": kind, "labels": labels, "expected": expected}
    return {"task_id": name, "family": "made", "ok": probs is not None, "probs": probs, **gold, **changes}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def reply(answer, **fields):
    usage = {"input_tokens": 10, "output_tokens": 1, "x_reads": 1}
    return 200, {"model": "peer", "answers": {"decision": answer}, "usage": usage, **fields}


def agreeable(request, **fields):
    """Yes, the option whose name sorts first, or the top level: each at 0.75."""
    question = request["questions"]["decision"]
    if question["type"] == "noul":
        return reply({"type": "noul", "noul": 0.75, "x_label_mass": 0.9}, **fields)
    names = question["criteria"]
    first, *rest = sorted(names) if question["type"] == "choice" else map(str, reversed(range(len(names))))
    probabilities = {first: 0.75} | {name: 0.25 / len(rest) for name in rest}
    answer = {"type": question["type"], "choice": first, "probabilities": probabilities, "x_label_mass": 0.9}
    return reply(answer, **fields)


@dataclass
class Peer:
    """`answer` maps a request's body to a status and a body."""

    url: str = ""
    answer: object = agreeable
    pages: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)
    keys: list = field(default_factory=list)


@contextmanager
def serving():
    peer = Peer()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = peer.pages.get(self.path, peer.pages.get(self.path.partition("?")[0]))
            self.send(*((404, {}) if page is None else (200, page)))

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            peer.requests.append(request)
            peer.keys.append(self.headers["Authorization"])
            self.send(*peer.answer(request))

        def send(self, status, body):
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *_):
            """A client that was killed, or gave up, is part of some tests."""

    with Server(("127.0.0.1", 0), Handler) as server:
        peer.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield peer
        finally:
            server.shutdown()


def script(name, *arguments):
    """Run one of the checkout's scripts as a user would."""
    return subprocess.run([sys.executable, ROOT / name, *map(str, arguments)], capture_output=True, text=True)
