"""Calls to a relayed server, and what its failures mean for our caller. Its own words can quote the state, so they
are never passed on."""

import re
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from oneletter.decide.backends import Backend
from oneletter.engines.vllm.replies import is_busy
from oneletter.errors import ContextOverflow, EngineError, EngineRefused, InvalidRequest, OneletterError, SetupError
from oneletter.http import Http, Response

M = TypeVar("M", bound=BaseModel)

_LOOK_TIMEOUT_S = 10
_OVERFLOW = re.compile(
    r"max_tokens_exceeded|context[ _](length|limit|size|window)|maximum model length|max_model_len"
    r"|must be at least 1, got|more than the \d+ this model reads",
    re.IGNORECASE,
)
_STATED_LIMIT = re.compile(r"at most (\d{1,4}) (options|for this model)")


class Link:
    def __init__(self, backend: Backend, timeout_s: float) -> None:
        self.http = Http(backend.url, key=backend.key(), timeout_s=timeout_s, repeat=True)
        self._look_timeout_s = min(_LOOK_TIMEOUT_S, timeout_s)

    async def look(self, path: str) -> dict[str, object] | None:
        """What a route that describes the server says, or None where it has no such route."""
        response = await self.http.get(path, timeout_s=self._look_timeout_s)
        if response.status in (400, 404, 405, 422, 501):
            return None
        if response.status != 200:
            raise self._failure(response, path)
        body = response.json()
        return body if isinstance(body, dict) else None

    async def ask(self, path: str, body: object, shape: type[M]) -> M:
        response = await self.http.post(path, body)
        if response.status != 200:
            raise self._failure(response, path)
        try:
            return shape.model_validate_json(response.body)
        except ValidationError:
            raise broken(f"it is not what {path} sends") from None

    def _failure(self, response: Response, path: str) -> OneletterError:
        status, url = response.status, self.http.url
        if is_busy(response):
            wait = response.retry_after()
            return EngineRefused(429, f"{url} has a full queue", "try again shortly", retry_after=wait or "1")
        match status:
            case 413 if response.json() is None:  # a model's server explains itself in JSON
                return EngineError(f"a proxy before {url} refused the request as too large", "raise its limit")
            case 400 | 413 | 422:
                return _refusal(status, response.body[:4000].decode(errors="replace"))
            case 401 | 403 | 429 | 529:
                busy = status in (429, 529)
                fix = "try again later" if busy else "check its key_env; your own key is not at fault"
                cause, wait = f"{url} refused the request with {status}", response.retry_after()
                return EngineRefused(429 if busy else status, cause, fix, retry_after=wait)
            case 404 | 405 | 501:
                return SetupError(f"{url} answered {status} to {path}", "check its url, kind and model")
            case 503:
                return SetupError(f"{url} is not ready", "wait for it to load")
        return EngineError(f"{url} answered {status}; its log has the cause")


def broken(why: str) -> EngineError:
    return EngineError(f"its reply cannot be used: {why}")


def _refusal(status: int, said: str) -> InvalidRequest:
    if status == 413 or _OVERFLOW.search(said):
        kind = ContextOverflow.kind
        return InvalidRequest.at(("state",), f"{kind}: the input is over this model's limit; shorten or split it", kind)
    if stated := _STATED_LIMIT.search(said):
        what = "options in this type of question" if stated[2] == "options" else "questions"
        return InvalidRequest.at(("questions",), f"This model takes at most {stated[1]} {what}", "too_long")
    return InvalidRequest.at((), f"This model's server refused the request with {status}; its log has the cause")
