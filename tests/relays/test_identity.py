"""A relay answers from the model that it names, and from the whole state."""

from dataclasses import dataclass, field

import pytest

from tests.relays.peers import FakeSystemOne
from tests.support.asking import DAMAGED, decide, nouls, post, problem, request
from tests.support.fake_vllm import error

WINDOW = 1000


@dataclass
class FakeStrands(FakeSystemOne):
    """It fits a prompt to its window by strands-decider 0.2.0's rule, with a word for a token."""

    health: dict = field(
        default_factory=lambda: {"model": "final", "checkpoint": "a/final", "base_model": "b", "max_length": WINDOW}
    )
    shares_state: bool = True

    async def _route(self, path, body, headers, receive):
        status, reply = await super()._route(path, body, headers, receive)
        if path == "/v1/systemone":
            asked = [min(20 + len(each["instructions"].split()), 750) for each in body["questions"].values()]
            state = min(5 + len(body["state"].split()), WINDOW - max(asked))
            reply["usage"]["input_tokens"] = sum(asked) + state * (1 if self.shares_state else len(asked))
        return status, reply


def question(words):
    return {"type": "noul", "instructions": "so " * words}


@pytest.mark.parametrize("shares_state", [True, False])
@pytest.mark.parametrize("others", [0, 30])
def test_a_state_that_the_server_would_cut_is_refused_to_the_token(relay_to, others, shares_state):
    relay = relay_to(FakeStrands(shares_state=shares_state))
    questions, room = nouls(others) | {"longest": question(50)}, WINDOW - 1 - 70 - 5
    decide(relay, request("word " * room, **questions))
    for words in (room + 1, 20 * room):
        refused = problem(post(relay, request("word " * words, **questions)))
        assert (refused["type"], refused["loc"]) == ("max_tokens_exceeded", ["body", "state"])
    assert relay.get("/health").json()["limits"]["context_tokens"] == WINDOW


def test_a_question_that_the_server_would_cut_is_refused(relay_to):
    relay = relay_to(FakeStrands())
    decide(relay, request("word " * 100, q=question(700)))
    assert problem(post(relay, request(q=question(800), other=DAMAGED)))["loc"] == ["body", "questions"]


def test_a_request_that_plainly_fits_the_window_costs_one_call(relay_to):
    peer = FakeStrands()
    decide(relay_to(peer), request(**nouls(60)))
    assert len(peer.asked()) == 1


@pytest.mark.parametrize("change", [{"checkpoint": "b/final"}, {"base_model": "c"}, {"max_length": 2000}])
def test_an_answer_names_the_checkpoint_that_gave_it(relay_to, change):
    peer = FakeStrands()
    relay = relay_to(peer)
    before = decide(relay, request())
    peer.spoil(lambda reply: peer.health.update(change) or reply)
    after = decide(relay, request())
    assert len(peer.asked()) == 3  # the answer that the change overtook was asked again
    assert before["x_fingerprint"] == after["x_fingerprint"]  # as in profiles that are already stored
    assert before["x_traits"] != after["x_traits"] == relay.get("/health").json()["traits"]


def test_a_relay_that_keeps_changing_gives_no_answer(relay, peer):
    peer.spoil(lambda reply: peer.health.update(revision=len(peer.asked())) or reply)
    assert post(relay, request()).status_code == 503


@pytest.mark.parametrize("described", [True, False])
def test_a_back_end_that_serves_another_model_than_the_file_names(relay_to, peer, described):
    peer.health = peer.health if described else None
    response = post(relay_to(peer, model="clever"), request())
    assert response.status_code == 503 and "does not serve clever" in response.text
    for name in ("trained", "owner/trained", "jev-latest"):
        decide(relay_to(peer, model=name), request())


def test_another_oneletter_answers_to_any_name_but_is_not_taken_at_its_word(relay_to, shim_url):
    assert post(relay_to(shim_url, model="clever"), request()).status_code == 503


def test_the_harness_and_gateways_reach_the_default_model(relay):
    for name in ("oneletter", "typesafe/jev-latest", "typesafe:jev-1.14.0", "openrouter/typesafe/jev-1.13"):
        assert decide(relay, request() | {"model": name})["model"] == "relayed"
    assert problem(post(relay, request() | {"model": "autotrust/jev-35b"}))["type"] == "model_not_found"


def test_failures_around_the_model_are_not_the_callers(relay, peer):
    for fault, status in (
        ((413, b"<html>Request Entity Too Large</html>"), 502),
        (error(503, "The engine is currently busy"), 429),
        ((429, {}, {"retry-after": "☕"}), 502),
    ):
        peer.spoil(lambda _, fault=fault: fault)
        assert post(relay, request()).status_code == status
    peer.spoil(lambda reply: reply | {"usage": {"input_tokens": 10**400}})
    assert post(relay, request()).status_code == 502


def test_a_reply_out_of_all_proportion_is_not_read_to_its_end(relay_to, peer):
    async def endless(scope, receive, send):
        if scope["path"] != "/v1/systemone":
            return await peer(scope, receive, send)
        await send({"type": "http.response.start", "status": 200})
        for _ in range(64):
            await send({"type": "http.response.body", "body": b" " * (1 << 20), "more_body": True})
        await send({"type": "http.response.body"})
        return None

    response = post(relay_to(endless), request())
    assert response.status_code == 502 and "over 8 MiB" in response.text
