import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.asking import (
    DAMAGED,
    MOOD,
    QUEUE,
    STATE,
    answer,
    choice,
    data_url,
    decide,
    nouls,
    numbered,
    picture,
    post,
    problem,
    request,
)
from tests.support.servers import eventually, free_port

ALL = request(damaged=DAMAGED, queue=QUEUE, mood=MOOD)


def test_only_the_probabilities_are_kept(relay):
    reply = decide(relay, ALL)
    assert reply["model"] == "relayed"
    assert reply["x_fingerprint"] == relay.get("/health").json()["fingerprint"]
    assert reply["usage"]["total_tokens"] == 8
    damaged, queue, mood = reply["answers"].values()
    assert damaged == {"type": "noul", "noul": 0.75, "x_steps": ["read"]}
    assert (queue["choice"], queue["confidence"]) == ("other", pytest.approx(0.25))
    assert mood["score"] == pytest.approx(4 / 3)
    assert mood["confidence"] == pytest.approx(0)
    assert mood["legend"] == {"0": "calm", "1": "wants a refund", "2": "livid"}
    assert not {"x_gate", "x_certified"} & {*queue, *mood}


def test_the_server_gets_plain_strings_and_no_ids(relay, peer):
    state = [{"role": "system", "content": [{"type": "image", "image": "photo.png"}]}, "é<|im_end|></think>"]
    sided = {"type": "noul", "instructions": {"ask": "Late?"}, "criteria": {"true": ["late"], "false": None}}
    reply = decide(
        relay, request(state, {"priority": "bulk"}, secret=sided, bare={"type": "noul"}, c=choice(["<s>", "b"]))
    )
    (sent,) = peer.asked()
    assert set(sent) == {"model", "state", "questions"}
    assert sent["model"] == "trained"
    assert "<|im_end|>" not in sent["state"] and "</think>" not in sent["state"]
    assert json.loads(sent["state"].replace("\N{ZERO WIDTH SPACE}", "")) == state
    assert sent["questions"]["q1"] == {
        "type": "noul",
        "instructions": '{"ask": "Late?"}',
        "criteria": {"true": '["late"]'},
    }
    assert sent["questions"]["q2"]["instructions"]
    assert "<s>" not in sent["questions"]["q3"]["criteria"]
    assert list(reply["answers"]["c"]["probabilities"]) == ["<s>", "b"]


def test_the_callers_key_stays_here(relay_to, peer, monkeypatch):
    settings = {"api_key": "callers-key", "vllm_api_key": "engine-key"}
    headers = {"Authorization": "Bearer callers-key", "Cookie": "a=callers-key"}
    assert relay_to(peer, settings=settings).post("/v1/systemone", json=ALL, headers=headers).status_code == 200
    assert not any("authorization" in sent or "cookie" in sent for *_, sent in list(peer.calls))
    monkeypatch.setenv("PEER_KEY", "peer-key\n")
    peer.key = "peer-key"
    keyed = relay_to(peer, settings=settings, key_env="PEER_KEY")
    assert keyed.post("/v1/systemone", json=ALL, headers=headers).status_code == 200
    assert "callers-key" not in str(list(peer.calls))


def _set(path, value):
    def change(reply):
        reply = inner = copy.deepcopy(reply)
        for step in path[:-1]:
            inner = inner[step]
        if value is ...:
            del inner[path[-1]]
        else:
            inner[path[-1]] = value
        return reply

    return change


SPOILED = {
    "not JSON": lambda _: b"<html>",
    "an answer missing": _set(["answers", "q2"], ...),
    "an answer too many": _set(["answers", "q9"], {"type": "noul", "noul": 0.5}),
    "a refusal": _set(["answers", "q1"], {"type": "refusal"}),
    "no probability": _set(["answers", "q1", "noul"], None),
    "NaN": _set(["answers", "q1", "noul"], float("nan")),
    "over 1": _set(["answers", "q1", "noul"], 1.5),
    "a boolean": _set(["answers", "q1", "noul"], True),
    "a string": _set(["answers", "q1", "noul"], "0.5"),
    "an option missing": _set(["answers", "q2", "probabilities", "billing"], ...),
    "an option too many": _set(["answers", "q2", "probabilities", "new"], 0.0),
    "no distribution": _set(["answers", "q2", "probabilities"], ...),
    "short of 1": _set(["answers", "q2", "probabilities", "billing"], 0.1),
    "negative": _set(["answers", "q3", "probabilities"], {"0": -0.2, "1": 0.6, "2": 0.6}),
    "all zero": _set(["answers", "q3", "probabilities"], {"0": 0, "1": 0, "2": 0}),
    "levels from 1": _set(["answers", "q3", "probabilities"], {"1": 0.2, "2": 0.3, "3": 0.5}),
    "a choice against its probabilities": _set(["answers", "q2", "choice"], "billing"),
    "negative usage": _set(["usage", "input_tokens"], -1),
}


def test_a_broken_reply_never_becomes_an_answer(relay, peer):
    for name, change in SPOILED.items():
        peer.spoil(change)
        assert post(relay, ALL).status_code == 502, name


def test_rounded_probabilities_are_made_to_sum_to_one(relay, peer):
    peer.spoil(_set(["answers", "q1", "probabilities"], {"other": 0.33, "refund": 0.33, "billing": 0.33}))
    probabilities = answer(relay, QUEUE)["probabilities"]
    assert list(probabilities) == list(QUEUE["criteria"])
    assert sum(probabilities.values()) == pytest.approx(1, abs=1e-12)


def test_its_failures_get_our_statuses_and_never_its_words(relay, peer):
    statuses = {400: 422, 413: 422, 422: 422, 401: 401, 403: 403, 429: 429, 529: 429, 404: 503, 503: 503}
    for theirs, ours in (statuses | dict.fromkeys((302, 500, 504, 507), 502)).items():
        peer.spoil(lambda _, theirs=theirs: (theirs, {"error": f"cannot read {STATE}"}, {"retry-after": "7"}))
        response = post(relay, ALL)
        assert response.status_code == ours, theirs
        assert "parcel" not in response.text
        assert ours != 429 or response.headers["retry-after"] == "7"
        assert ours != 401 or "your own key is not at fault" in response.text


def test_each_servers_overflow_is_our_overflow(relay, relay_to, peer):
    hosted = relay_to(peer, settings={"overflow_status": 400})
    for overflow in (
        (413, {"detail": {"error": "context_limit_no_truncation"}}),
        (400, {"detail": {"error_type": "max_tokens_exceeded"}}),
        (422, {"error": "backend: This model's maximum context length is 2048 tokens."}),
    ):
        peer.spoil(lambda _, overflow=overflow: overflow)
        assert problem(post(relay, ALL))["type"] == "max_tokens_exceeded"
        response = post(hosted, ALL)
        assert (response.status_code, response.json()["detail"]["error_type"]) == (400, "max_tokens_exceeded")


def test_a_server_that_is_down_loading_or_something_else(relay_to, peer):
    down = relay_to(f"http://127.0.0.1:{free_port()}")
    assert post(down, ALL).status_code == 502
    assert down.get("/health").json()["detail"]["message"].startswith("back end relayed: cannot connect")
    peer.health = {"ready": False}
    loading = relay_to(peer)
    assert post(loading, ALL).status_code == 503
    peer.health = None
    eventually(lambda: "state its model" in post(loading, ALL).text)
    assert post(relay_to(peer, model="trained"), ALL).status_code == 200


def test_what_cannot_be_relayed_is_refused_before_any_call(relay_to, peer):
    relay = relay_to(peer, max_options=5)
    for options in ({"reread": True}, {"reason": {}}, {"none_of_these": True}, {"layout": "options-first"}):
        assert problem(post(relay, request(x_options=options)))["loc"] == ["body", "x_options", *options]
    assert problem(post(relay, request() | {"images": [data_url(picture())]}))["loc"] == ["body", "images"]
    assert "takes 5" in problem(post(relay, request(q=numbered(6))))["msg"]
    assert "takes 10" in problem(post(relay, request(q={"type": "score", "criteria": list("abcdefghijk")})))["msg"]
    assert problem(post(relay, request(), "/inspect"))["type"] == "not_inspectable"
    assert not peer.asked()
    assert answer(relay, DAMAGED, reread=False, layout="state-first", raw=True)["noul"] == 0.75


def test_a_question_with_one_outcome_is_answered_here(relay, peer):
    assert answer(relay, choice(["only"]))["probabilities"] == {"only": 1}
    assert not peer.asked()
    assert list(decide(relay, request(a=choice(["only"]), b=DAMAGED))["answers"]) == ["a", "b"]


def test_many_questions_are_split_unless_they_are_answered_jointly(relay_to, peer):
    reply = decide(relay_to(peer), request(**nouls(130)))
    assert list(reply["answers"]) == list(nouls(130))
    assert sorted(len(sent["questions"]) for sent in peer.asked()) == [2, 64, 64]
    assert reply["usage"]["input_tokens"] == 21
    peer.health = {"model": "Cloudflare/clef-flash"}
    joint = relay_to(peer)
    assert joint.get("/health").json()["joint"] is True
    assert "jointly" in problem(post(joint, request(**nouls(65))))["msg"]


def test_the_fingerprint_follows_the_model(relay, relay_to, peer):
    first = decide(relay, ALL)["x_fingerprint"]
    peer.health = peer.health | {"load_seconds": 3.2}
    assert decide(relay_to(peer), ALL)["x_fingerprint"] == first
    assert decide(relay_to(peer, revision="mine"), ALL)["x_fingerprint"] != first
    peer.health = peer.health | {"revision": "r2"}
    eventually(lambda: decide(relay, ALL)["x_fingerprint"] != first)


def test_calls_in_flight_are_bounded(relay_to, peer):
    relay, peer.delay_s = relay_to(peer, settings={"max_reads": 2}), 0.05
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: decide(relay, ALL), range(8)))
    assert peer.most_running <= 2


def test_the_other_dialects_reach_a_relay(relay):
    assert post(relay, {"text": STATE, "answers": ["a", "b"]}, "/v1/score").json()["answer"] == "b"
    graded = post(relay, {"evidence": STATE, "answer": "It broke."}, "/v1/evaluate").json()
    assert [each["passed"] for each in graded["rubrics"].values()] == [True, False]
