"""A oneletter server as a Decider, and the retries with which a long job waits out an outage."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlencode

from pydantic import BaseModel, ValidationError

from oneletter.decide.protocol import Decider, Wrapping
from oneletter.errors import (
    ContextOverflow,
    EngineError,
    EngineRefused,
    EngineUnreachable,
    InvalidRequest,
    Message,
    OneletterError,
    Outage,
    Problem,
    SetupError,
    TooLarge,
    Unanswerable,
)
from oneletter.http import Http, Response
from oneletter.progress import Progress
from oneletter.schemas.reply import (
    Alarm,
    ClearAlarmsReply,
    ClearAlarmsRequest,
    Inspection,
    KnownRowsReply,
    KnownRowsRequest,
    ModelStatus,
    RaiseAlarmsReply,
    RaiseAlarmsRequest,
    Reply,
)
from oneletter.schemas.request import Request

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

RETRY_FOR_S = 60
PROBE = "Hello."
"""A state that any working server can take. It tells a row that fails from a server that does."""

_INSPECTION_BYTES = 64 << 20  # /inspect repeats the state for each question
_MAX_QUOTED_CHARACTERS = 500
_MAX_STRIKES = 3
_WARN_AFTER_S = 1
_FIRST_WAIT_S = 0.1
_SHORTEST_WAIT_S = 0.05
_LONGEST_WAIT_S = 5.0


class Remote:
    """A running oneletter server, asked over HTTP."""

    def __init__(self, url: str, *, key: str | None = None, timeout_s: float = 600) -> None:
        self._http = Http(url, key=key, timeout_s=timeout_s, spare_bytes=_INSPECTION_BYTES)

    async def decide(self, request: Request) -> Reply:
        reply = self._parse(Reply, await self._http.post("/v1/systemone", request.to_json()))
        for name, question in request.questions.items():
            answer = reply.answers.get(name)
            if answer is None or answer.type != question.type or set(answer.probabilities) != set(question.outcomes):
                raise EngineError(f"{self._http.url} did not answer question {name!r} as it was asked")
        return reply

    async def inspect(self, request: Request) -> Inspection:
        return self._parse(Inspection, await self._http.post("/inspect", request.to_json()))

    async def describe(self, model: str | None = None) -> ModelStatus:
        path = "/health"
        if model:
            path += f"?{urlencode({'model': model})}"
        response = await self._http.get(path)
        if response.json() in ({"ready": True}, {"ready": False}):  # all that a caller without the key is told
            fix = Message("set {api_key:variable}")
            raise EngineRefused(401, f"{self._http.url} needs its key, and got none or another", fix)
        return self._parse(ModelStatus, response)

    async def clear_alarms(self, request: ClearAlarmsRequest) -> list[Alarm]:
        return self._parse(ClearAlarmsReply, await self._http.post("/alarms/clear", request)).cleared

    async def raise_alarms(self, request: RaiseAlarmsRequest) -> list[Alarm]:
        return self._parse(RaiseAlarmsReply, await self._http.post("/alarms/raise", request)).raised

    async def known_rows(self, request: KnownRowsRequest) -> list[str] | None:
        return self._parse(KnownRowsReply, await self._http.post("/known-rows", request)).known

    async def aclose(self) -> None:
        await self._http.aclose()

    def _parse(self, model_class: type[M], response: Response) -> M:
        if response.status != 200:
            raise error_from(self._http.url, response)
        try:
            return model_class.model_validate_json(response.body)
        except ValidationError:
            raise EngineError(f"{self._http.url} did not answer as a oneletter server does") from None


def error_from(url: str, response: Response) -> OneletterError:
    """The error that a /v1/systemone server reported, in TypeSafe's shapes or OpenAI's."""
    body = response.json()
    detail = None
    if isinstance(body, dict):
        detail = body.get("detail") or body.get("error")
    if response.status == 422 and isinstance(detail, list) and all(isinstance(item, dict) for item in detail):
        return _invalid_request(detail)

    kind = None
    explanation = detail
    if isinstance(detail, dict):
        kind = detail.get("error_type")
        explanation = detail.get("message") or kind
    message = f"{url} answered {response.status}"
    if explanation:
        message += f": {str(explanation)[:_MAX_QUOTED_CHARACTERS]}"

    match response.status:
        case 400 | 422:
            return InvalidRequest.at((), message, str(kind or "value_error"))
        case 401 | 403 | 429:
            return EngineRefused(response.status, message, retry_after=response.retry_after())
        case 413:
            return TooLarge(message)
        case 404 | 405 | 503:
            return SetupError(message)
    return EngineError(message)


def _invalid_request(details: list[dict[str, Any]]) -> InvalidRequest:
    """On the wire each `loc` starts with `body`, which is left out here."""
    match details:
        case [{"loc": [_, *path], "msg": str(message), "ctx": {"tokens": int(count), "limit": int(limit)}}]:
            return ContextOverflow(path, count, limit, exact="at least" not in message)
    problems = []
    for detail in details:
        loc = tuple(detail.get("loc") or ())[1:]
        problems.append(Problem(loc, str(detail.get("msg")), str(detail.get("type"))))
    return InvalidRequest(problems)


class Retrying(Wrapping):
    """Retries failed requests, and raises `Outage` once none has been answered for `retry_for_s` seconds.

    A request that keeps failing while the server answers others is given up with `Unanswerable`.
    A server that comes back may be another one, so `recheck` runs before each retry, and raises if it is.
    """

    def __init__(self, inner: Decider, retry_for_s: float, progress: Progress, *, resumes: bool = False) -> None:
        super().__init__(inner)
        self.recheck: Callable[[], Awaitable[object]] | None = None
        self.progress = progress
        self._retry_for_s = retry_for_s
        self._resumes = resumes
        self._has_answered = False
        self._outage_start: float | None = None
        self._warned_of_outage = False

    async def decide(self, request: Request) -> Reply:
        return await self._with_retries(self._inner.decide, request)

    async def inspect(self, request: Request) -> Inspection:
        return await self._with_retries(self._inner.inspect, request)

    async def describe(self, model: str | None = None) -> ModelStatus:
        """Not retried: a job starts with this, and a wrong address should be named at once."""
        status = await self._inner.describe(model)
        self._has_answered = True
        return status

    async def describe_again(self, model: str | None = None) -> ModelStatus:
        """For a server that has answered an earlier part of the job. Its address is right, so this waits for it."""
        self._has_answered = True
        return await self._until_answered(lambda: self._inner.describe(model))

    async def _with_retries(self, call: Callable[[Request], Awaitable[T]], request: Request) -> T:
        attempts = 0
        strikes = 0  # the times that this request failed and a probe was then answered

        async def attempt() -> T:
            nonlocal attempts, strikes
            attempts += 1
            is_retry = attempts > 1
            if is_retry and self.recheck:
                await self.recheck()
            try:
                return await self._call_once(call, request)
            except OneletterError as error:
                if is_retry and error.status >= 500:
                    with suppress(OneletterError):
                        await self._call_once(call, request.model_copy(update={"state": PROBE}))
                        strikes += 1
                if strikes == _MAX_STRIKES:
                    raise Unanswerable(error.cause, error.fix) from None
                raise

        return await self._until_answered(attempt)

    async def _until_answered(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Back off exponentially. The jitter keeps the waiting rows from all coming back at the same moment."""
        most_s = _FIRST_WAIT_S
        while True:
            try:
                return await attempt()
            except OneletterError as error:
                if not self._is_transient(error):
                    raise
                wait_s = self._next_wait(error, random.uniform(_SHORTEST_WAIT_S, most_s))
            await asyncio.sleep(wait_s)
            most_s = min(2 * most_s, _LONGEST_WAIT_S)

    async def _call_once(self, call: Callable[[Request], Awaitable[T]], request: Request) -> T:
        """All requests share one outage, which any answer ends."""
        answer = await call(request)
        self._has_answered = True
        self._outage_start = None
        return answer

    def _is_transient(self, error: OneletterError) -> bool:
        if isinstance(error, Unanswerable):
            return False
        if error.status == 429:
            return True
        if self._has_answered:
            return error.status >= 500
        # If a server has never answered, its address is more likely wrong than it is down.
        return isinstance(error, EngineError) and not isinstance(error, EngineUnreachable)

    def _next_wait(self, error: OneletterError, wait_s: float) -> float:
        """The seconds until the next attempt. Raises `Outage` if the time is up."""
        now = time.monotonic()
        if self._outage_start is None:
            self._outage_start = now
            self._warned_of_outage = False
        elapsed_s = now - self._outage_start
        left_s = self._retry_for_s - elapsed_s
        if left_s <= 0:
            raise self._outage(error)
        if elapsed_s > _WARN_AFTER_S and not self._warned_of_outage:
            self._warned_of_outage = True
            warning = Message("{error} (trying again for {left:.0f} s more)", error=error.message, left=left_s)
            self.progress.say(warning)

        if error.retry_after and error.retry_after.isdecimal():
            wait_s = max(wait_s, float(error.retry_after))
        return min(wait_s, left_s)

    def _outage(self, error: OneletterError) -> Outage:
        cause = Message(
            "stopped after {seconds:g} s without an answer: {error}", seconds=self._retry_for_s, error=error.message
        )
        if self._resumes:
            return Outage(cause, "once that is mended, run it again to resume")
        return Outage(cause, "once that is mended, run it again")
