"""vLLM's HTTP API: the schemas of its replies, and what its failures mean."""

import re
from collections.abc import Sequence

from pydantic import Field

from oneletter.engines.base import TokenUsage
from oneletter.engines.identity import VLLM
from oneletter.errors import EngineError, EngineRefused, Message, OneletterError
from oneletter.http import ReplyParser, ReplySchema, Response, TokenCount

_MASKED_LOGPROB = -9999.0  # how vLLM writes minus infinity
_OVERFLOW_PARAMETERS = ("input_tokens", "input_text", "max_tokens")
_OVERFLOW_PHRASES = ("maximum context length", "maximum model length", "max_model_len", "must be at least 1, got")
_BUSY_PHRASES = (b"currently busy", b"token backlog limit")  # the status is not enough: a faulted engine is a 503 too
_CONFIG_HASH = re.compile(r"vllm-.+-[0-9a-f]{8}")


class ListedModel(ReplySchema):
    id: str
    root: str | None = None
    parent: str | None = None
    """The base model, where this is a LoRA adapter."""
    max_model_len: object = None


class ModelList(ReplySchema):
    data: list[ListedModel]


class Tokenized(ReplySchema):
    tokens: list[TokenCount]
    token_strs: list[str] | None = None


class Detokenized(ReplySchema):
    prompt: str


class _PromptDetails(ReplySchema):
    cached_tokens: TokenCount | None = None


class _Usage(ReplySchema):
    prompt_tokens: TokenCount
    completion_tokens: TokenCount = 1
    prompt_tokens_details: _PromptDetails | None = None


class _Candidate(ReplySchema):
    token: str
    logprob: float


class _Position(ReplySchema):
    top_logprobs: list[_Candidate]


class _Logprobs(ReplySchema):
    top_logprobs: tuple[dict[str, float], ...] = ()  # from /v1/completions
    content: tuple[_Position, ...] = ()  # from /v1/chat/completions


class _Choice(ReplySchema):
    text: str = ""
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class Completion(ReplySchema):
    choices: list[_Choice] = Field(min_length=1, max_length=1)
    usage: _Usage
    system_fingerprint: str | None = None

    @property
    def cost(self) -> TokenUsage:
        details = self.usage.prompt_tokens_details
        cached = details.cached_tokens if details else None
        if cached and cached > self.usage.prompt_tokens:
            raise EngineError("the engine says that it found more tokens cached than the prompt has")
        return TokenUsage(self.usage.prompt_tokens, cached, self.usage.completion_tokens)

    @property
    def top_logprobs(self) -> dict[str, float]:
        """The logprobs at the first position of the reply, by vLLM's name for each token."""
        logprobs = self.choices[0].logprobs or _Logprobs()
        if logprobs.content:
            return {candidate.token: candidate.logprob for candidate in logprobs.content[0].top_logprobs}
        if logprobs.top_logprobs:
            return logprobs.top_logprobs[0]
        return {}

    def logprobs(self, tokens: Sequence[int]) -> list[float]:
        """Return the logprobs of `tokens`, leaving out any that is missing or masked."""
        by_name = self.top_logprobs
        values = (by_name.get(f"token_id:{token}", _MASKED_LOGPROB) for token in tokens)
        return [value for value in values if value > _MASKED_LOGPROB]


def hashes_config(system_fingerprint: str | None) -> bool:
    """Tell whether a fingerprint is of vLLM's default kind, which hashes the model's path, revision and config.

    With --fingerprint-mode it may be absent, or any text.
    """
    return bool(_CONFIG_HASH.fullmatch(system_fingerprint or ""))


def is_overflow(response: Response) -> bool:
    """Tell whether vLLM refused a prompt as longer than its context."""
    if response.status != 400:
        return False
    body = response.json()
    if not isinstance(body, dict):
        return False
    error = body.get("error", body)
    if not isinstance(error, dict):
        return False
    message = str(error.get("message")).lower()
    return error.get("param") in _OVERFLOW_PARAMETERS or any(phrase in message for phrase in _OVERFLOW_PHRASES)


def is_busy(response: Response) -> bool:
    """Tell whether vLLM's queue is full, under --max-num-queued-reqs or --max-num-queued-tokens."""
    return response.status == 503 and any(phrase in response.body for phrase in _BUSY_PHRASES)


def _own_failure(response: Response) -> OneletterError | None:
    if is_busy(response):
        wait = response.retry_after() or "1"
        return EngineRefused(429, "the engine (vLLM) has a full queue", "try again shortly", retry_after=wait)
    if response.status == 413:  # vLLM itself has no limit on a body
        return EngineError("a proxy before the engine refused the request as too large", "raise its limit on a body")
    return None


PARSER = ReplyParser(
    program=VLLM,
    key_setting=Message("{vllm_api_key:variable}"),
    malformed_fix=Message("check that {vllm:variable} names a vLLM"),
    own_failure=_own_failure,
)
parse = PARSER.parse
