"""The Engine protocol: token ids in, logprobs out. Callers ask what an engine can do, never which one it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from oneletter.errors import Message, SetupError
from oneletter.http import Http
from oneletter.schemas.reply import Traits

Tokens = tuple[int, ...]

# How many token ids vLLM 0.35 scores in one read. Every engine keeps to it, so that all sum the same spellings.
MAX_IDS = 256
# Reasoning has a deadline of its own, after which the first answer stands. So its calls need no real timeout.
REASONING_TIMEOUT_S = 86400


@dataclass(frozen=True)
class ModelInfo:
    """What a model is, and what its engine can do with it."""

    name: str
    source: str
    """Where the weights came from, which a served name can hide."""
    engine: str
    context: int
    max_ids: int
    """The most tokens whose logprobs one read returns."""
    exact: bool = True
    """False where reads are constrained to the labels and renormalised, so that label mass is unknown."""
    vision: bool = False
    caches_prefixes: bool = False
    """Whether the engine computes a shared prefix only once, with no help from us."""
    quantised: str | None = None
    """The format that the engine itself has rounded the weights to.

    Floating-point formats are not named here: they differ no more than any two engines do.
    """
    tokenizer_source: str | None = None
    """A folder or a Hub name that may hold a copy of the tokenizer. None where a copy would save nothing."""

    @property
    def max_prompt_tokens(self) -> int:
        """The longest prompt that leaves room for the answer's one token."""
        return self.context - 1

    @property
    def traits(self) -> Traits:
        traits: Traits = {}
        if not self.exact:
            traits["read"] = "top-k"
        if self.quantised:
            traits["dtype"] = self.quantised
        return traits


@dataclass(frozen=True)
class Prompt:
    """Token ids. Other reads are likely to start with `prefix`, so an engine should compute it once."""

    prefix: Tokens
    suffix: Tokens
    prefix_is_state: bool = True
    """A request's state is best kept on one replica. A recurring question belongs on all of them."""
    full_prefix: Tokens = ()
    """For a warm-up whose `prefix` is only the start of a state: that state, since both must reach one replica."""

    @property
    def tokens(self) -> Tokens:
        return self.prefix + self.suffix

    def __len__(self) -> int:
        return len(self.prefix) + len(self.suffix)


@dataclass(frozen=True)
class PromptImage:
    media_type: str
    data: bytes


@dataclass(frozen=True)
class Chat:
    """A prompt with images. Engines turn those into tokens themselves, so it has to travel as a conversation."""

    system: str | None
    user: tuple[str | PromptImage, ...]

    @property
    def images(self) -> list[PromptImage]:
        return [part for part in self.user if isinstance(part, PromptImage)]


@dataclass(frozen=True)
class TokenUsage:
    prompt: int
    cached: int | None
    """None where the engine does not say."""
    generated: int = 1


@dataclass(frozen=True)
class Logprobs:
    logprobs: list[float]
    """One for each token asked for, in that order."""
    cost: TokenUsage


@dataclass(frozen=True)
class Generation:
    text: str
    finished: bool
    cost: TokenUsage


class Model(Protocol):
    """One loaded model. Nothing here is ever cut short or filled in: a method raises instead."""

    @property
    def info(self) -> ModelInfo: ...

    async def render(self, system: str | None, user: str, *, thinking: bool, effort: str | None = None) -> str | None:
        """Return the chat template's text up to the reply, or None if the template refuses this conversation."""

    async def tokenize(self, text: str) -> tuple[list[int], list[str]]:
        """Return token ids and their spellings. Text that spells a control token becomes that token."""

    async def count(self, chat: Chat) -> int:
        """Return the length in tokens of a prompt with images."""

    async def read(self, prompt: Prompt | Chat, tokens: Sequence[int]) -> Logprobs:
        """Return the logprob of each of `tokens` at the first position of the reply."""

    async def generate(self, prompt: Prompt, max_tokens: int, stop: str) -> Generation:
        """Continue the prompt greedily."""


class Engine(Protocol):
    """Whatever runs a model. A server's model can be replaced at any time."""

    async def model(self) -> Model:
        """Return the model being served. It is a new object whenever it may have changed."""

    async def confirm(self, model: Model) -> bool:
        """Check that every read of `model` so far came from that model. Every reply waits for this."""

    async def aclose(self) -> None: ...


@dataclass(frozen=True)
class DecisionModel:
    """A model trained for decisions. It has a head or a prompt of its own, which reading letters would bypass."""

    name: str
    source: str
    engine: str
    context: int
    joint: bool
    """Whether it reads several questions in one prompt."""


@runtime_checkable
class DecisionServer(Engine, Protocol):
    """An engine whose server can also load a decision model, which then answers on the server's own /v1/systemone."""

    http: Http

    async def decision_model(self, *, refresh: bool = False) -> DecisionModel | None:
        """Return the decision model being served, or None for a language model. `refresh` bypasses the cache."""


def chat_messages(system: str | None, user: object) -> list[dict[str, object]]:
    """Return a conversation in the form that chat templates take. An empty turn is left out."""
    turns = (("system", system), ("user", user))
    return [{"role": role, "content": content} for role, content in turns if content]


def template_switches(thinking: bool, effort: str | None) -> dict[str, bool | str]:
    """Return the variables that tell a chat template whether to think, and how hard. It ignores those it lacks."""
    switches: dict[str, bool | str] = {"enable_thinking": thinking, "thinking": thinking}
    if effort:
        switches["reasoning_effort"] = effort
    return switches


def require_context(name: str, context: object, minimum: int, fix: str) -> int:
    """Return a model's context length, and refuse one that is unknown or too short."""
    if not isinstance(context, int) or isinstance(context, bool):
        raise SetupError(f"{name} reports no context limit", fix)
    if context < minimum:
        cause = "{name} has a context of {context} tokens, under {min_context:variable} ({minimum})"
        raise SetupError(
            Message(cause, name=name, context=context, minimum=minimum),
            Message("{fix}, or lower {min_context:variable}", fix=fix),
        )
    return context
