"""Both official SDKs with their defaults, given nothing but the address and a key, and what they put on the wire."""

import base64
import json
import random
from dataclasses import dataclass

import pytest
from PIL import Image

from oneletter.policy.profile import Profile, save_profile
from oneletter.schemas.request import Noul
from tests.clients.kit import output
from tests.support import servers
from tests.support.profiles import make_policy

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
STATE = " ".join(f"Day {day}: the parcel had still not reached the café, so I rang the depot." for day in range(29))
QUESTIONS = {
    "late": {"type": "noul", "instructions": "Is the parcel late?"},
    "team": {"type": "choice", "instructions": "Which team?", "criteria": {"billing": None, "shipping": "Parcels"}},
    "mood": {"type": "score", "instructions": "How upset are they?", "criteria": ["calm", "cross", "livid"]},
}
PROGRAMS = {
    "python": """
import json, sys
from pathlib import Path
from typesafe_sdk import Image, TypeSafeClient

given = json.loads(sys.argv[1])
photos = {name: Image(Path(name)) for name in given["photos"]}
with TypeSafeClient() as client:
    reply = client.system_one(state={"note": given["state"], **photos} if photos else given["state"],
                              questions=given["questions"])
    models = [each.name for each in client.models.list().models]
print(json.dumps({**reply.model_dump(mode="json"), "models": models}))
""",
    "node": """
import { readFileSync } from "node:fs";
import { image, TypeSafeClient } from "@typesafe-ai/sdk";

const { state, questions, photos } = JSON.parse(process.argv[2]);
const images = Object.fromEntries(photos.map((name) => [name, image(readFileSync(name))]));
const client = new TypeSafeClient();
const reply = await client.systemOne({ state: photos.length ? { note: state, ...images } : state, questions });
console.log(JSON.stringify({ ...reply, models: (await client.models.list()).map((each) => each.name) }));
""",
}


@dataclass
class Sent:
    headers: dict
    body: bytes = b""


@pytest.fixture
def sent(monkeypatch):
    """Each POST that a shim started after this receives, as it came off the socket."""
    seen, create_app = [], servers.create_app

    def tapped(*arguments):
        app = create_app(*arguments)

        async def tap(scope, receive, send):
            if scope.get("method") != "POST":
                return await app(scope, receive, send)
            seen.append(one := Sent({name.decode(): value.decode() for name, value in scope["headers"]}))

            async def listen():
                message = await receive()
                one.body += message.get("body", b"")
                return message

            return await app(scope, listen, send)

        return tap

    monkeypatch.setattr(servers, "create_app", tapped)
    return seen


@pytest.fixture(params=PROGRAMS)
def ask(request, tmp_path):
    if request.param == "node":
        request.getfixturevalue("node_project")
    script = tmp_path / ("ask.mjs" if request.param == "node" else "ask.py")
    script.write_text(PROGRAMS[request.param])

    def ask(url, state, questions, photos=()):
        given = json.dumps({"state": state, "questions": questions, "photos": photos})
        command = [request.param, script, given]
        return json.loads(output(command, cwd=tmp_path, TYPESAFE_BASE_URL=url, TYPESAFE_API_KEY="any"))

    return ask


@pytest.mark.live
def test_a_2_kb_state_is_sent_compressed_and_answered_by_a_real_vllm(ask, sent, live_url):
    assert len(STATE.encode()) >= 2048
    with servers.running_shim(vllm=live_url) as url, servers.client(url) as http:
        # This also fills vLLM's prefix cache, so that a busy machine stays within the SDKs' 10 s.
        plain = http.post("/v1/systemone", json={"state": STATE, "questions": QUESTIONS}).raise_for_status().json()
        reply = ask(url, STATE, QUESTIONS)
    assert "content-encoding" not in sent[0].headers
    assert sent[-1].headers["content-encoding"] == "zstd"
    assert sent[-1].body.startswith(ZSTD_MAGIC) and len(sent[-1].body) < len(STATE) / 2
    assert reply["model"] == plain["model"] and plain["model"] in reply["models"]
    assert reply["usage"]["input_tokens"] == plain["usage"]["input_tokens"] > 400
    for name, field in (("late", "noul"), ("team", "probabilities"), ("mood", "probabilities")):
        assert reply["answers"][name][field] == pytest.approx(plain["answers"][name][field], abs=0.02)


def test_images_reach_the_engine_byte_for_byte_and_in_order(ask, sent, fake, fake_url, tmp_path):
    fake.vision = True
    photos = {"first.png": "image/png", "second.jpg": "image/jpeg"}
    for name in photos:
        Image.frombytes("RGB", (48, 32), random.Random(name).randbytes(48 * 32 * 3)).save(tmp_path / name)
    with servers.running_shim(vllm=fake_url) as url:
        reply = ask(url, "The shipping box was crushed.", {"team": QUESTIONS["team"]}, list(photos))
    assert sent[-1].headers["content-type"].startswith("multipart/form-data")
    assert reply["answers"]["team"]["choice"] == "shipping"
    parts = fake.reads()[-1]["messages"][-1]["content"]
    assert [part["image_url"]["url"] for part in parts if part["type"] == "image_url"] == [
        f"data:{kind};base64,{base64.b64encode((tmp_path / name).read_bytes()).decode()}"
        for name, kind in photos.items()
    ]
    assert "<image:" not in "".join(part.get("text", "") for part in parts)


def test_a_gated_reply_is_parsed(ask, shim, start_shim, tmp_path):
    policy = make_policy("late", Noul(**QUESTIONS["late"]))
    fingerprint = shim.get("/health").json()["fingerprint"]
    save_profile(Profile(model="fake-model", fingerprint=fingerprint, questions=[policy]), tmp_path / "p.json")
    gated = start_shim(profile=tmp_path / "p.json")
    expected = gated.post("/v1/systemone", json={"state": STATE, "questions": QUESTIONS}).json()["answers"]
    assert expected["late"]["x_gate_threshold"] and expected["team"]["x_gate_reason"] == "not_calibrated"
    answers = ask(str(gated.base_url), STATE, QUESTIONS)["answers"]
    assert (answers["late"]["noul"], answers["team"]["choice"]) == (
        expected["late"]["noul"],
        expected["team"]["choice"],
    )
