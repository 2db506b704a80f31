"""The parts of vLLM's replies that we rely on, and what its failures mean for our caller."""

from collections.abc import Sequence
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from oneletter.engines.engine import Cost
from oneletter.errors import EngineError, EngineRefused, OneletterError
from oneletter.http import Response

M = TypeVar("M", bound=BaseModel)

_MASKED = -9999.0  # how vLLM writes a logprob of minus infinity
_OVERFLOW_PARAMETERS = ("input_tokens", "input_text", "max_tokens")
_OVERFLOW_PHRASES = ("maximum context length", "maximum model length", "max_model_len", "must be at least 1, got")
_BUSY_PHRASES = (b"currently busy", b"token backlog limit")  # a faulted engine is a 503 too

TokenCount = Annotated[int, Field(ge=0, lt=1 << 31)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class ServedModel(_Strict):
    id: str
    root: str | None = None
    max_model_len: object = None


class ServedModels(_Strict):
    data: list[ServedModel]


class Tokenized(_Strict):
    tokens: list[TokenCount]
    token_strs: list[str] | None = None


class Detokenized(_Strict):
    prompt: str


class _Details(_Strict):
    cached_tokens: TokenCount | None = None


class _TokenCounts(_Strict):
    prompt_tokens: TokenCount
    completion_tokens: TokenCount = 1
    prompt_tokens_details: _Details | None = None


class _Candidate(_Strict):
    token: str
    logprob: float


class _Position(_Strict):
    top_logprobs: list[_Candidate]


class _Logprobs(_Strict):
    top_logprobs: list[dict[str, float]] = []  # from /v1/completions
    content: list[_Position] = []  # from /v1/chat/completions


class _Generated(_Strict):
    text: str = ""
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class Completion(_Strict):
    choices: list[_Generated] = Field(min_length=1, max_length=1)
    usage: _TokenCounts
    system_fingerprint: str | None = None

    @property
    def cost(self) -> Cost:
        details = self.usage.prompt_tokens_details
        cached = details.cached_tokens if details else None
        if (cached or 0) > self.usage.prompt_tokens:
            raise EngineError("the engine says that it found more tokens cached than the prompt has")
        return Cost(self.usage.prompt_tokens, cached, self.usage.completion_tokens)

    @property
    def candidates(self) -> dict[str, float]:
        """For the first position of the reply."""
        found = self.choices[0].logprobs or _Logprobs()
        if found.content:
            return {each.token: each.logprob for each in found.content[0].top_logprobs}
        return found.top_logprobs[0] if found.top_logprobs else {}

    def logprobs(self, tokens: Sequence[int]) -> list[float]:
        """The logprobs of those of `tokens` that came back with a real one."""
        by_id = self.candidates
        values = (by_id.get(f"token_id:{token}", _MASKED) for token in tokens)
        return [value for value in values if value > _MASKED]


def is_overflow(response: Response) -> bool:
    if response.status != 400:
        return False
    body = response.json()
    error = body.get("error", body) if isinstance(body, dict) else None
    if not isinstance(error, dict):
        return False
    message = str(error.get("message")).lower()
    return error.get("param") in _OVERFLOW_PARAMETERS or any(phrase in message for phrase in _OVERFLOW_PHRASES)


def is_busy(response: Response) -> bool:
    """A full queue, under --max-num-queued-reqs or --max-num-queued-tokens."""
    return response.status == 503 and any(phrase in response.body for phrase in _BUSY_PHRASES)


def failure(response: Response) -> OneletterError:
    """vLLM's own message is left out, since it can quote the prompt."""
    if is_busy(response):
        wait = response.retry_after() or "1"
        return EngineRefused(429, "the engine (vLLM) has a full queue", "try again shortly", retry_after=wait)
    if response.status == 413:  # vLLM itself has no limit on a body
        return EngineError("a proxy before the engine refused the request as too large", "raise its limit on a body")
    if response.status in (401, 403, 429):
        fix = "try again later" if response.status == 429 else "check SHIM_VLLM_API_KEY; your own key is not at fault"
        cause = f"the engine (vLLM) refused the request with {response.status}"
        return EngineRefused(response.status, cause, fix, retry_after=response.retry_after())
    return EngineError(f"the engine (vLLM) answered {response.status}; its log has the cause")


def parse(shape: type[M], response: Response) -> M:
    if response.status != 200:
        raise failure(response)
    try:
        return shape.model_validate_json(response.body)
    except ValidationError:
        raise EngineError("the engine's reply is not what vLLM sends", "check that SHIM_VLLM names a vLLM") from None
