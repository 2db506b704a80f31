"""Asking about one row: whose fault a failure is, and what to do about it."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Mapping

from oneletter.batch.job import Job
from oneletter.batch.verdict import BLANK, NOT_TEXT, Verdict
from oneletter.decide.decider import Decider
from oneletter.errors import EngineError, InvalidRequest, OneletterError, TooLarge, UsageError
from oneletter.tables.cells import as_text
from oneletter.tables.state import is_blank
from oneletter.wire.request import Text

PROFILE = "the server's profile"
PROBE = "Hello."
"""A state that any working server can take. It tells a row that fails from a server that does."""
_STRIKES = 3
_WARN_AFTER_S = 1
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 5


def unaskable(state: Text) -> Verdict | None:
    """The verdict on a state that cannot be sent at all."""
    if is_blank(state):
        return BLANK
    try:
        (state if isinstance(state, str) else as_text(state)).encode()
    except UnicodeEncodeError:
        return NOT_TEXT
    return None


class Asker:
    """`bind` is told what answers, and raises if that is not what answered before."""

    def __init__(
        self,
        job: Job,
        decider: Decider,
        bind: Callable[[Mapping[str, str]], None],
        warn: Callable[[str], None],
        retry_for_s: float,
    ) -> None:
        self._job = job
        self._decider = decider
        self._bind = bind
        self._warn = warn
        self._retry_for_s = retry_for_s
        self._failing_since: float | None = None
        self._warned_of: float | None = None
        self._questions_work = False

    async def identify(self) -> None:
        card = await self._decider.describe(self._job.model)
        self._bind(
            {
                "the model or its prompt": f"{card.model} {card.fingerprint}",
                PROFILE: str(card.settings.get("profile") or ""),
                "a setting of the server": json.dumps(card.settings, sort_keys=True),
            }
        )

    async def verdict(self, state: Text) -> Verdict:
        """Raises where the fault is not this row's, and waiting has not helped or cannot."""
        if verdict := unaskable(state):
            return verdict
        attempt = strikes = 0
        while True:
            try:
                if attempt:
                    await self.identify()  # a server that comes back may be another one
                return await self._ask(state)
            except OneletterError as error:
                if isinstance(error, UsageError | InvalidRequest) or error.status in (401, 403):
                    raise
                strikes += bool(attempt) and error.status != 429 and await self._probe_is_answered()
                if strikes == _STRIKES:
                    return Verdict(error=error.message, retry=True)
                await self._pause(error, attempt)
                attempt += 1

    async def _ask(self, state: Text) -> Verdict:
        try:
            return await self._decide(state)
        except (InvalidRequest, TooLarge) as error:
            if not self._questions_work:
                await self._check_questions()
            return Verdict(error=error.message)

    async def _decide(self, state: Text) -> Verdict:
        reply = await self._decider.decide(self._job.request(state))
        self._bind({"the model that replies": reply.x_fingerprint or reply.model})
        self._failing_since, self._questions_work = None, True
        return Verdict.of(reply, self._job.questions)

    async def _check_questions(self) -> None:
        try:
            await self._decide(PROBE)
        except (InvalidRequest, TooLarge) as error:
            raise UsageError(f"these questions are refused, whatever the row: {error.message}") from None

    async def _probe_is_answered(self) -> bool:
        try:
            await self._decide(PROBE)
        except UsageError:
            raise
        except OneletterError:
            return False
        return True

    async def _pause(self, error: OneletterError, attempt: int) -> None:
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        left = self._failing_since + self._retry_for_s - now
        if left <= 0:
            raise EngineError(
                f"stopped after {self._retry_for_s:g} s without an answer (the same command resumes): {error.message}"
            )
        if now - self._failing_since > _WARN_AFTER_S and self._warned_of != self._failing_since:
            self._warned_of = self._failing_since
            self._warn(f"{error.message} (trying again for {left:.0f} s more)")
        # The jitter keeps the waiting rows from all coming back at the same moment.
        pause = min(_FIRST_PAUSE_S * 2 ** min(attempt, 10), _LONGEST_PAUSE_S) * random.uniform(0.5, 1)
        asked = float(error.retry_after) if error.retry_after and error.retry_after.isdecimal() else 0
        await asyncio.sleep(min(max(pause, asked), left))
