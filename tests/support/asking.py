"""Short ways to write requests in tests."""

import base64
import io

from PIL import Image

from tests.support.fake_vllm import is_probe

STATE = "The parcel arrived damaged, and I want a refund."
DAMAGED = {"type": "noul", "instructions": "Was it damaged?"}
QUEUE = {"type": "choice", "instructions": "Which queue?", "criteria": {"billing": None, "refund": None, "other": None}}
MOOD = {"type": "score", "instructions": "How cross?", "criteria": ["calm", "wants a refund", "livid"]}


def request(state=STATE, x_options=None, **questions):
    body = {"state": state, "questions": questions or {"q": DAMAGED}}
    return body | {"x_options": x_options} if x_options else body


def choice(names):
    return {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys(names)}


def numbered(count):
    """A choice whose options have one word each, and no word in common."""
    return choice(f"{chr(97 + index // 26)}{chr(97 + index % 26)}word" for index in range(count))


def nouls(count):
    return {f"q{index}": {"type": "noul", "instructions": f"Is it number {index}?"} for index in range(count)}


def post(shim, body, path="/v1/systemone"):
    return shim.post(path, json=body)


def decide(shim, body):
    response = post(shim, body)
    assert response.status_code == 200, response.text
    return response.json()


def answer(shim, question, state=STATE, **x_options):
    return decide(shim, request(state, x_options, q=question))["answers"]["q"]


def problem(response):
    """The first problem of a 422."""
    assert response.status_code == 422, response.text
    return response.json()["detail"][0]


def on_reads(change):
    """A fault for the fake vLLM that leaves its start-up calls alone. `change` takes and gives (status, reply)."""

    def tamper(path, body, status, reply):
        return change(status, reply) if "completions" in path and not is_probe(body.get("prompt")) else (status, reply)

    return tamper


def picture(colour="red", size=(64, 64), kind="PNG"):
    data = io.BytesIO()
    Image.new("RGB", size, colour).save(data, kind)
    return data.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{encoded(data)}"
