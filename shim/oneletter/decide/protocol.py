"""The seam between whatever asks and whatever answers."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from oneletter.schemas.reply import Inspection, ModelStatus, Reply
from oneletter.schemas.request import Request


class Decider(Protocol):
    """A request in, answers out. Every method raises a `OneletterError` where it cannot answer."""

    async def decide(self, request: Request) -> Reply: ...

    async def inspect(self, request: Request) -> Inspection:
        """Return token counts and prompts, without running the model."""

    async def describe(self, model: str | None = None) -> ModelStatus:
        """Say what would answer a request that names `model`."""

    async def aclose(self) -> None: ...


@runtime_checkable
class Preparing(Protocol):
    """A Decider that can do part of its work on many requests at once, which is quicker."""

    async def prepare(self, requests: Sequence[Request]) -> Sequence[Request]:
        """Return requests to pass to `decide` in place of these, which must differ only in their states.

        Each gets the reply or the error that it would have got anyway.
        """


async def prepare(decider: Decider, requests: Sequence[Request]) -> Sequence[Request]:
    """Prepare a block of requests, if this Decider can."""
    if requests and isinstance(decider, Preparing):
        return await decider.prepare(requests)
    return requests


class Wrapping:
    """The base of a Decider that adds something to another's decisions, and passes on the rest."""

    def __init__(self, inner: Decider) -> None:
        self._inner = inner

    async def prepare(self, requests: Sequence[Request]) -> Sequence[Request]:
        return await prepare(self._inner, requests)

    async def inspect(self, request: Request) -> Inspection:
        return await self._inner.inspect(request)

    async def describe(self, model: str | None = None) -> ModelStatus:
        return await self._inner.describe(model)

    async def aclose(self) -> None:
        await self._inner.aclose()
