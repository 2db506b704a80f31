"""Knowing which model gave an answer. Behind a router, a model can be swapped with no failed connection."""

import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

from oneletter.concurrency import Afresh
from oneletter.errors import EngineError, EngineUnreachable, OneletterError, Unconfirmed

S = TypeVar("S")
T = TypeVar("T")

_TRUST_S = 1.0  # how long a look is good for, to start a request on


class Lookout(Generic[S]):
    """What a server says that it serves. That stays one object for as long as every look finds its equal."""

    def __init__(self, look: Callable[[], Coroutine[Any, Any, S]]) -> None:
        self._look = look
        self.afresh = Afresh(self._update)
        self._trusted_until = 0.0
        self.seen: S | None = None

    async def current(self) -> S:
        if self.seen is not None and time.monotonic() < self._trusted_until:
            return self.seen
        return await self.afresh()

    async def confirm(self, seen: S) -> bool:
        """Whether every look has found `seen`, up to one that begins after this call. Callers share that look."""
        return await self.afresh() is seen

    def distrust(self) -> None:
        self._trusted_until = 0

    async def aclose(self) -> None:
        await self.afresh.aclose()

    async def _update(self) -> S:
        try:
            found = await self._look()
        except OneletterError:
            self.distrust()
            raise
        if self.seen is None or found != self.seen:
            self.seen = found
        self._trusted_until = time.monotonic() + _TRUST_S
        return self.seen


async def confirmed(
    current: Callable[[], Awaitable[S]], work: Callable[[S], Awaitable[T]], confirm: Callable[[S], Awaitable[bool]]
) -> T:
    """The result of `work` on a model that is still the same afterwards. If it is not, its successor is asked, once."""
    for _ in range(2):
        model = await current()
        try:
            result = await work(model)
        except EngineUnreachable:
            raise
        except (EngineError, Unconfirmed) as error:  # another model's reads of this one's tokens are often broken
            with suppress(OneletterError):
                if not await confirm(model) or isinstance(error, Unconfirmed):
                    continue
            raise
        try:
            if await confirm(model):
                return result
        except EngineError as error:
            raise Unconfirmed(f"the model could not be confirmed after it had answered ({error.cause})") from None
    raise Unconfirmed("the model changed while it was answering, or its replicas serve different models")
