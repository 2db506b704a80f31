"""A Decider that waits out an outage, for jobs of many requests."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import tenacity

from oneletter.decide.decider import Decider, Wrapping
from oneletter.errors import EngineError, EngineUnreachable, OneletterError, Outage, Unanswerable
from oneletter.progress import Progress
from oneletter.wire.reply import Card, Inspection, Reply
from oneletter.wire.request import Request

T = TypeVar("T")

RETRY_FOR_S = 60
PROBE = "Hello."
"""A state that any working server can take. It tells a row that fails from a server that does."""
_STRIKES = 3
_WARN_AFTER_S = 1
# The jitter keeps the waiting rows from all coming back at the same moment.
_BACK_OFF = tenacity.wait_random_exponential(multiplier=0.1, min=0.05, max=5)


class Retrying(Wrapping):
    """All requests share one clock, which any answer resets. `Outage` says that it ran out.

    A server that comes back may be another one, so `recheck` runs before each new try, and raises if it is.
    """

    def __init__(self, inner: Decider, retry_for_s: float, progress: Progress, *, resumes: bool = False) -> None:
        super().__init__(inner)
        self.recheck: Callable[[], Awaitable[object]] | None = None
        self._retry_for_s = retry_for_s
        self.progress = progress
        self._afterwards = "once that is mended, " + ("the same command resumes" if resumes else "run it again")
        self._reached = False
        self._failing_since: float | None = None
        self._warned_of: float | None = None

    async def decide(self, request: Request) -> Reply:
        return await self._persist(self._inner.decide, request)

    async def inspect(self, request: Request) -> Inspection:
        return await self._persist(self._inner.inspect, request)

    async def describe(self, model: str | None = None) -> Card:
        """Not retried: a job starts with this, and a wrong address should be named at once."""
        card = await self._inner.describe(model)
        self._reached = True
        return card

    async def _persist(self, call: Callable[[Request], Awaitable[T]], request: Request) -> T:
        tries = strikes = 0

        async def ask(asked: Request) -> T:
            answer = await call(asked)
            self._reached, self._failing_since = True, None
            return answer

        async def attempt() -> T:
            nonlocal tries, strikes
            tries += 1
            if tries > 1 and self.recheck:
                await self.recheck()
            try:
                return await ask(request)
            except OneletterError as error:
                if tries > 1 and error.status >= 500:
                    with suppress(OneletterError):
                        await ask(request.model_copy(update={"state": PROBE}))
                        strikes += 1
                if strikes == _STRIKES:
                    raise Unanswerable(error.cause, error.fix) from None
                raise

        return await tenacity.AsyncRetrying(retry=tenacity.retry_if_exception(self._may_pass), wait=self._pause)(
            attempt
        )

    def _may_pass(self, error: BaseException) -> bool:
        if not isinstance(error, OneletterError) or isinstance(error, Unanswerable):
            return False
        if not self._reached:  # then the address is more likely wrong than the server down
            return error.status == 429 or (isinstance(error, EngineError) and not isinstance(error, EngineUnreachable))
        return error.status == 429 or error.status >= 500

    def _pause(self, state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, OneletterError)
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        left = self._failing_since + self._retry_for_s - now
        if left <= 0:
            cause = f"stopped after {self._retry_for_s:g} s without an answer: {error.message}"
            raise Outage(cause, self._afterwards)
        if now - self._failing_since > _WARN_AFTER_S and self._warned_of != self._failing_since:
            self._warned_of = self._failing_since
            self.progress.say(f"{error.message} (trying again for {left:.0f} s more)")
        asked = float(error.retry_after) if error.retry_after and error.retry_after.isdecimal() else 0
        return min(max(_BACK_OFF(state), asked), left)
