"""The seam between the relay and each kind of server, and what they have in common."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from oneletter.decide.relays.link import Link, broken
from oneletter.errors import SetupError
from oneletter.letters.control import break_up
from oneletter.letters.wording import as_text
from oneletter.wire.reply import Limits, Usage
from oneletter.wire.request import Probability, Question, Text

# Some servers round to two decimals, and some compute in bfloat16.
ROUNDING = 0.01
_MOST_DRIFT = 0.05
# Such a server tokenises whatever it is sent, and need not offer its tokenizer, so these go by the families' spellings.
CONTROL = re.compile(
    r"<[|｜][^\s<>]{1,60}>|<[^\s<>|]{1,60}\|>|</?(?:think|tool_call|tool_response|s|bos|eos)>|<(?:start|end)_of_\w{1,20}>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]"
)


@dataclass(frozen=True)
class Served:
    """The model that a server has now."""

    name: str | None
    engine: str
    identity: Mapping[str, object]
    """Everything that the server tells of what decides its answers."""
    limits: Limits
    """Those of one call."""
    joint: bool = False


@dataclass(frozen=True)
class Relayed:
    probabilities: list[float]
    """In the order of the question's outcomes."""
    label_mass: float | None = None


class Peer(Protocol):
    link: Link

    async def identify(self) -> Served: ...

    def objection(self, question: Question) -> str | None:
        """Why the server cannot express a question that is within its limits."""

    async def ask(self, served: Served, state: Text, questions: Sequence[Question]) -> tuple[list[Relayed], Usage]:
        """One call. Each question has two outcomes or more."""


class Shape(BaseModel):
    model_config = ConfigDict(strict=True)


class Counts(Shape):
    input_tokens: NonNegativeInt | None = None
    output_tokens: NonNegativeInt | None = None
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None

    def usage(self) -> Usage:
        return Usage.of(self.input_tokens or self.prompt_tokens or 0, self.output_tokens or self.completion_tokens or 0)


def distribution(probabilities: Sequence[Probability]) -> list[float]:
    """Rounding is evened out. A larger gap means that something was left out, and that is not ours to fill in."""
    total = math.fsum(probabilities)
    if abs(total - 1) > min(_MOST_DRIFT, ROUNDING * (1 + len(probabilities) / 2)):
        raise broken(f"a question's probabilities sum to {total:.3f}")
    return [p / total for p in probabilities]


@dataclass(frozen=True)
class Listed:
    name: str | None = None
    root: object = None
    context: int | None = None
    """Only vLLM and its like state one."""


async def find_listed(link: Link, wanted: str | None) -> Listed:
    """The wanted model in GET /v1/models, in OpenAI's shape or TypeSafe's, or else the first."""
    body = await link.look("/v1/models") or {}
    entries = body.get("data") or body.get("models")
    listed = [
        Listed(name, each.get("root"), context if isinstance(context := each.get("max_model_len"), int) else None)
        for each in (entries if isinstance(entries, list) else ())
        if isinstance(each, dict) and isinstance(name := each.get("id") or each.get("name"), str)
    ]
    for each in listed:
        if wanted in (None, each.name):
            return each
    if any(each.context for each in listed):  # other servers answer to names that they do not list
        names = ", ".join(str(each.name) for each in listed)
        raise SetupError(f"{link.http.url} does not serve {wanted}", f"set its model to one that it does ({names})")
    return Listed(wanted)


def plain(value: Text, marks: re.Pattern[str] = CONTROL) -> str:
    """Always a string. Given JSON, some servers print Python's repr of it, some turn chat messages into real turns,
    and some open the paths and URLs in it."""
    return marks.sub(lambda found: break_up(found[0], {found[0]}), as_text(value))
