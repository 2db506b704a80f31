"""Telling whether two models are the same, and making sure that a reply comes from the model that it names.

A server's model can be replaced at any time, and behind a router no connection fails when that happens. So after
scoring, we check that the engine still serves the same model, and only then reply. That check needs no call of its own
where each of the engine's replies has identified the model.
"""

import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from oneletter.concurrency import FreshSingleFlight
from oneletter.errors import EngineError, EngineUnreachable, Message, OneletterError, SetupError, Unconfirmed
from oneletter.http import Response
from oneletter.schemas.reply import ModelStatus, Reply, Traits

Served = TypeVar("Served")
Result = TypeVar("Result")

IDENTITY_TIMEOUT_S = 10  # for a call that asks a server what it serves
_CACHE_S = 1.0
_ATTEMPTS = 2

VLLM = "vLLM"
LLAMA = "llama-server"

# The `owned_by` that each program writes in its list of models.
_PROGRAM_BY_OWNER = {
    "vllm": VLLM,
    "llamacpp": LLAMA,
    "library": "Ollama",
    "sglang": "SGLang",
    "organization_owner": "LM Studio",
}
_HOW_TO_NAME = {
    VLLM: Message("name it with {vllm}, or as the kind readout"),
    LLAMA: Message("name it with {llama}, or as the kind llama"),
}


@dataclass(frozen=True)
class ModelIdentity:
    """Which model answers, and with which prompt. Profiles, stored predictions and benchmark runs are bound to one."""

    name: str
    fingerprint: str | None
    """A hash of the model and the prompt. None for a server that states none."""
    traits: Traits | None
    """How the model is read, such as its number format. None where a file did not record them."""

    @classmethod
    def of(cls, source: ModelStatus | Reply) -> Self:
        if isinstance(source, Reply):
            return cls(source.model, source.x_fingerprint, source.x_traits or {})
        return cls(source.model, source.fingerprint, source.traits)

    def matches(self, other: "ModelIdentity") -> bool:
        """What one side did not record rules nothing out. Names count only where a fingerprint is missing."""
        if self.traits is not None and other.traits is not None and self.traits != other.traits:
            return False
        if self.fingerprint is None or other.fingerprint is None:
            return self.name == other.name
        return self.fingerprint == other.fingerprint

    def difference(self, current: "ModelIdentity") -> str | None:
        """How the current model differs from this one, in words that follow "was made for". None if they match."""
        if self.matches(current):
            return None
        if self.name != current.name:
            return f"the model {self.name}, and this server runs {current.name}"
        if self.fingerprint == current.fingerprint or self.dtype != current.dtype:
            then, now = self._describe_traits(), current._describe_traits()
            return f"{self.name} with {then}, and this server runs it with {now}"
        return f"another prompt or build of {self.name} (fingerprint {self.fingerprint}, now {current.fingerprint})"

    def way_back(self, current: "ModelIdentity") -> str | None:
        """How to get this model again, where the current one differs from it in its number format."""
        if self.name != current.name or bool(self.dtype) == bool(current.dtype):
            return None
        if self.dtype:  # the model may be on another machine, so the advice has to hold on any
            return Message("run the model on an x86 CPU with {device} cpu {dtype} int8, as it was then")
        return Message("run the model with {dtype} float, as it was then")

    @property
    def dtype(self) -> str | None:
        """The format that the engine has quantised the weights to. None for floating point."""
        dtype = (self.traits or {}).get("dtype")
        return str(dtype) if dtype else None

    def _describe_traits(self) -> str:
        traits = [f"{name} {value}" for name, value in (self.traits or {}).items()]
        return ", ".join(traits) or "plain, exact reads"


class IdentityCache(Generic[Served]):
    """Caches the served model's identity for one second.

    The cached object is replaced only when the server reports something different. So a model that was swapped out
    and back in again is a new object, and `confirm` notices.
    """

    def __init__(self, fetch: Callable[[], Coroutine[Any, Any, Served]]) -> None:
        self.latest: Served | None = None
        self._fetch = fetch
        self._shared_update = FreshSingleFlight(self._update)
        self._expires_at = 0.0
        self._fetched_at = -math.inf  # when the last successful fetch started

    async def current(self) -> Served:
        """Return the identity, from the cache if that has not expired."""
        if self.latest is not None and time.monotonic() < self._expires_at:
            return self.latest
        return await self.refresh()

    async def refresh(self) -> Served:
        """Fetch the identity with a call that starts after this one. Concurrent callers share that call."""
        return await self._shared_update()

    async def confirm(self, served: Served, after: float = math.inf) -> bool:
        """Check with the server that `served` is still its model, and that no other has been seen since.

        The cache may answer if it was fetched `after` this time on the monotonic clock. By default it may not.
        """
        if self._fetched_at > after:
            return await self.current() is served
        return await self.refresh() is served

    def expire(self) -> None:
        self._expires_at = 0

    async def aclose(self) -> None:
        await self._shared_update.aclose()

    async def _update(self) -> Served:
        started_at = time.monotonic()
        try:
            served = await self._fetch()
        except OneletterError:
            self.expire()
            raise
        if self.latest is None or served != self.latest:
            self.latest = served
        self._fetched_at = started_at
        self._expires_at = time.monotonic() + _CACHE_S
        return self.latest


async def run_on_same_model(
    current: Callable[[], Awaitable[Served]],
    work: Callable[[Served], Awaitable[Result]],
    confirm: Callable[[Served], Awaitable[bool]],
) -> Result:
    """Run `work` on the current model, and return its result once `confirm` finds that model still being served.

    If the model has changed meanwhile, the work is tried once more, on the new one.
    """
    for _ in range(_ATTEMPTS):
        model = await current()
        try:
            result = await work(model)
        except EngineUnreachable:
            raise
        except (EngineError, Unconfirmed) as error:
            if await _should_retry(error, confirm(model)):
                continue
            raise
        try:
            if await confirm(model):
                return result
        except EngineError as error:
            cause = Message("the model could not be confirmed after it had answered ({cause})", cause=error.cause)
            raise Unconfirmed(cause) from None
    raise Unconfirmed("the model changed while it was answering, or its replicas serve different models")


async def _should_retry(error: OneletterError, confirmation: Awaitable[bool]) -> bool:
    """Tell whether a change of model may explain an error. A read of another model's token ids is often broken."""
    try:
        is_same_model = await confirmation
    except OneletterError:
        return False
    return not is_same_model or isinstance(error, Unconfirmed)


def server_program(listing: Response) -> str | None:
    """Tell which program a server is from its reply to GET /v1/models. Return None if that does not show it."""
    if listing.headers.get("Server") == "llama.cpp":  # it says this even while it loads
        return LLAMA
    match listing.json():
        case {"data": [{"owned_by": str(owner)}, *_]}:
            return _PROGRAM_BY_OWNER.get(owner)
    return None


def wrong_server(url: str, found: str | None, wanted: str) -> SetupError:
    """Return the error for an address that another program answers at."""
    fix = f"start {wanted}, and give its address"
    if found is None:
        return SetupError(f"the server at {url} is not {wanted}", fix)
    return SetupError(f"the server at {url} is {found}, not {wanted}", _HOW_TO_NAME.get(found, fix))
