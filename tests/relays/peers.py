"""Stand-ins for the servers that we relay to. Each gives an outcome the weight of its place: 1, 2, 3...

On /v1/systemone, the word "reversed" in the state turns the weights round.
"""

import json
from dataclasses import dataclass, field

from tests.support.fake_vllm import FakeVllm, error


def rising(count):
    return [(index + 1) / (count * (count + 1) / 2) for index in range(count)]


def _answers(body):
    step = -1 if "reversed" in body["state"] else 1
    return {name: _answer(question, step) for name, question in body["questions"].items()}


def _answer(question, step):
    if question["type"] == "noul":
        return {"type": "noul", "noul": 0.5 + step / 4}
    criteria = question["criteria"]
    names = list(criteria) if question["type"] == "choice" else list(map(str, range(len(criteria))))
    names = names[::step]
    answer = {"type": question["type"], "probabilities": dict(zip(names, rising(len(names)), strict=True))}
    # Figures by other formulas, and a gate, none of which may reach our caller.
    answer |= {"confidence": 0.123, "x_gate": "act", "x_certified": True}
    return answer | ({"choice": names[-1]} if question["type"] == "choice" else {"score": 99.0, "legend": None})


class _Peer(FakeVllm):
    def asked(self):
        return [body for path, body, _ in list(self.calls) if path in ("/v1/systemone", "/v1/decide")]

    def spoil(self, change):
        """Pass each decision's reply through `change`, which gives a new body, or (status, body[, headers])."""

        def tamper(path, body, status, reply):
            if path not in ("/v1/systemone", "/v1/decide"):
                return status, reply
            changed = change(reply)
            return changed if isinstance(changed, tuple) else (status, changed)

        self.tamper = tamper


@dataclass
class FakeSystemOne(_Peer):
    """It describes itself as local-jev-api does: by /health alone."""

    health: dict = field(default_factory=lambda: {"ready": True, "model": "trained", "revision": "r1"})

    async def _route(self, path, body, headers, receive):
        if path == "/health":
            return (200, self.health) if self.health else (404, {})
        if path != "/v1/systemone":
            return 404, {"detail": "Not Found"}
        if self.key and headers.get("authorization") != f"Bearer {self.key}":
            return 401, {"error": "Unauthorized"}
        await self._work(receive)
        return 200, {"model": "trained", "answers": _answers(body), "usage": {"input_tokens": 7, "output_tokens": 1}}


@dataclass
class FakeClef(_Peer):
    """As vLLM does, it cuts a state that does not fit, and answers."""

    model: str = "clef-flash"
    context: int = 2000

    def length(self, state, questions):
        return 50 + len(self.encode(json.dumps(questions))) + len(self.encode(state))

    async def _route(self, path, body, headers, receive):
        if path != "/v1/systemone":
            return await super()._route(path, body, headers, receive)
        limit = min(self.context, 16384)
        if (fixed := self.length("", body["questions"])) > limit:
            return error(400, f"the questions take {fixed} tokens, more than the {limit} this model reads")
        return 200, {
            "answers": _answers(body),
            "usage": {"input_tokens": min(limit, self.length(body["state"], body["questions"])), "output_tokens": 0},
            "diagnostics": {name: {"label_mass": 1.0} for name in body["questions"]},
        }


@dataclass
class FakeJev(_Peer):
    """/v1/decide, with the fields that JEV-35B's model card lists."""

    temperatures: dict = field(default_factory=lambda: {"noul": 1.0, "choice": 1.0, "score": 1.0})

    async def _route(self, path, body, headers, receive):
        if path == "/v1/decide/info":
            return 200, {"model": self.model, "max_options": 256, "temperatures": self.temperatures}
        if path != "/v1/decide":
            return await super()._route(path, body, headers, receive)
        options = {"noul": ["false", "true"], "score": list("012345"), "choice": body.get("options")}[body["kind"]]
        if not 2 <= len(options) <= 256:
            return error(400, "choice needs 2-256 options")
        return 200, {
            "options": options,
            "probabilities": rising(len(options)),
            "choice": options[-1],
            "choice_index": len(options) - 1,
            "usage": {"prompt_tokens": 11, "completion_tokens": 1, "total_tokens": 12},
        }
