"""Three ways to get an item's probabilities: a decision server's readout, or a chat model writing them out."""

import re
from dataclasses import dataclass
from typing import Any

from oneletter.bench import harness
from oneletter.bench.harness import Returned
from oneletter.bench.tasks import Task
from oneletter.letters.wording import as_text

_FLAT_OBJECT = re.compile(r'\{(?:[^{}"]|"(?:[^"\\]|\\.)*+")*+\}')
_THOUGHT_START, _THOUGHT_END = "<think>", "</think>"
_WRITE = (
    "Reply with one JSON object and nothing else. Its keys are exactly {keys}. "
    "Each value is the probability, from 0 to 1, that this option is the right answer. The values sum to 1."
)


@dataclass(frozen=True)
class Native:
    model: str
    options: dict[str, Any]
    path: str = "/v1/systemone"

    def body(self, task: Task) -> dict[str, Any]:
        return harness.request_body(task, self.model) | ({"x_options": self.options} if self.options else {})

    def read(self, task: Task, body: dict[str, Any]) -> Returned:
        return harness.read_reply(task, body)


def _descriptions(task: Task) -> dict[str, Any]:
    criteria = task.question.get("criteria") or {}
    if isinstance(criteria, list):
        return {str(level): text for level, text in enumerate(criteria)}
    if task.type == "noul":
        return {"yes": criteria.get("true"), "no": criteria.get("false")}
    return dict(criteria or dict.fromkeys(task.labels))


def written_prompt(task: Task) -> str:
    described = _descriptions(task)
    options = "\n".join(
        as_text([name])[1:-1] + (f": {as_text(text)}" if text else "") for name, text in described.items()
    )
    instructions = as_text(task.question.get("instructions") or "Which option fits best?")
    keys = as_text(list(described))[1:-1]
    return f"{as_text(task.state)}\n\n{instructions}\n\nOptions:\n{options}\n\n{_WRITE.format(keys=keys)}"


def _last_object(text: str) -> dict[str, Any] | None:
    """The last JSON object after the thought. One inside an unfinished thought is a draft, not an answer."""
    answer = text.rpartition(_THOUGHT_END)[2]
    for candidate in reversed([] if _THOUGHT_START in answer else _FLAT_OBJECT.findall(answer)):
        if isinstance(found := harness.strict_json(candidate), dict):
            return found
    return None


@dataclass(frozen=True)
class Written:
    """A baseline: an OpenAI-style chat server writes the probabilities as JSON, at once or after thinking."""

    model: str
    thinking: bool
    max_tokens: int
    path: str = "/v1/chat/completions"

    def body(self, task: Task) -> dict[str, Any]:
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": written_prompt(task)}],
            "max_tokens": self.max_tokens,
            "temperature": 0,
            "chat_template_kwargs": {"enable_thinking": self.thinking},
        }
        if self.thinking:  # a grammar would forbid the thought, unless the server was started with a reasoning parser
            return body
        names = list(_descriptions(task))
        numbers = {name: {"type": "number"} for name in names}
        schema = {"type": "object", "properties": numbers, "required": names, "additionalProperties": False}
        return body | {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}

    def read(self, task: Task, body: dict[str, Any]) -> Returned:
        match body:
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                if choice.get("finish_reason") == "length":
                    return Returned(error=f"cut off at {self.max_tokens} tokens", hit_cap=True)
                found = _last_object(str(message.get("content") or ""))
                return Returned(found, "the reply holds no JSON object" if found is None else None, hit_cap=False)
        return Returned(error="the reply is not a chat completion")
