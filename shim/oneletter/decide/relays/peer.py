"""The seam between the relay and each kind of server, and what they have in common."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pydantic import BaseModel, ConfigDict

from oneletter.decide.relays.link import Link, broken
from oneletter.engines.vllm.replies import TokenCount
from oneletter.errors import SetupError, printable
from oneletter.letters.control import break_up
from oneletter.letters.wording import Wording, as_text
from oneletter.wire.reply import Limits, Traits, Usage
from oneletter.wire.request import Probability, Question, Text

# Some servers round to two decimals, and some compute in bfloat16.
ROUNDING = 0.01
_MOST_DRIFT = 0.05
# Such a server tokenises whatever it is sent, and need not offer its tokenizer, so these go by the families' spellings.
CONTROL = re.compile(
    r"<[|｜][^\s<>]{1,60}>|<[^\s<>|]{1,60}\|>|</?(?:think|tool_call|tool_response|s|bos|eos)>|<(?:start|end)_of_\w{1,20}>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]"
)

Spelled = dict[str, dict[str, object]]
"""The `questions` of a request to a /v1/systemone server."""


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
    traits: Traits = field(default_factory=dict)
    described: bool = True
    """False where the server has no route that names its model, so that only its replies can."""
    wording: Wording | None = None
    """Set where the server puts letters to option texts of our making."""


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
    input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None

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
    is_listed: bool = True
    instead: tuple[str, ...] = ()
    """The names that are listed, where the wanted one is not among them."""


def positive(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 1 << 31 else None


async def find_listed(link: Link, wanted: str | None) -> Listed:
    """The wanted model in GET /v1/models, in OpenAI's shape or TypeSafe's, or else the first."""
    body = await link.look("/v1/models") or {}
    entries = body.get("data") or body.get("models")
    listed = [
        Listed(name, each.get("root"), positive(each.get("max_model_len")))
        for each in (entries if isinstance(entries, list) else ())
        if isinstance(each, dict) and isinstance(name := each.get("id") or each.get("name"), str)
    ]
    for each in listed:
        if wanted in (None, each.name):
            return each
    names = tuple(str(each.name) for each in listed)
    if any(each.context for each in listed):  # other servers may answer to names that they do not list
        raise not_served(link, wanted, names)
    return Listed(wanted, is_listed=False, instead=names)


def not_served(link: Link, wanted: str | None, names: Sequence[str]) -> SetupError:
    shown = printable(", ".join(names))
    return SetupError(f"{link.http.url} does not serve {wanted}", f"set its model to one that it does ({shown})")


def plain(value: Text, marks: re.Pattern[str] = CONTROL) -> str:
    """Always a string. Given JSON, some servers print Python's repr of it, some turn chat messages into real turns,
    and some open the paths and URLs in it."""
    return marks.sub(lambda found: break_up(found[0], {found[0]}), as_text(value))
