"""The HTTP client behind every call that we make."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit, urlunsplit

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport
from pydantic_core import from_json, to_json

from oneletter.errors import EngineError, EngineUnreachable, UsageError

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/systemone", "/v1/models", "/v1")
_CONNECTING = {"timeout": {"connect": 4}}
_KEEP_ALIVE_S = 4  # under uvicorn's 5, so that we never write to a connection that the server is closing
# A reply may be this much, and so many times its request (token ids with their spellings are the most), up to a cap.
_SPARE_BYTES, _REPLY_FACTOR, _MOST_REPLY_BYTES = 8 << 20, 32, 128 << 20
_SECONDS_OR_DATE = re.compile(r"(\d{1,9}(\.\d{1,9})?|\w{3}, \d\d \w{3} \d{4} \d\d:\d\d:\d\d GMT)?", re.ASCII)

_parsed = lru_cache(maxsize=256)(httpx.URL)


def root_url(url: str) -> str:
    """The root of a server, given that, its /v1 or one of its routes."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise UsageError("a server's address must look like http://127.0.0.1:8009")
    if parts.username or parts.password:
        raise UsageError("a server's address must not hold a password", "give the key as its own setting")
    path = parts.path.rstrip("/")
    path = next((path.removesuffix(route) for route in _ROUTES if path.endswith(route)), path)
    return urlunsplit((parts.scheme, parts.netloc, path, "", ""))


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    body: bytes

    def json(self) -> Any:
        """The body, or None where it is not JSON."""
        try:
            return from_json(self.body)
        except ValueError:
            return None

    def retry_after(self) -> str | None:
        """The header, fit to be passed on."""
        wait = self.headers.get("Retry-After", "").strip()
        if not _SECONDS_OR_DATE.fullmatch(wait):
            raise EngineError(f"a server answered {self.status} with a Retry-After that is neither seconds nor a date")
        return wait or None


def new_transport() -> httpx.AsyncBaseTransport:
    """httpx's own pool slows as concurrency rises; `benchmarks.transports` compares them. Tests put respx here."""

    def session() -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S)
        return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())

    # The session checks certificates, against the system's store. `verify` would only load a second one, unused.
    return AiohttpTransport(client=session, verify=False, trust_env=False)


class Http:
    """Calls to one server. Proxy variables, redirects and cookies are ignored: private text goes to that server alone.

    httpx's client adds only those, at a cost on every call, so requests go straight to its transport.
    With `repeat`, a call whose connection fails is made once more: often a kept-alive one had just been closed.
    A reply may hold `spare_bytes` more than its request accounts for.
    """

    def __init__(
        self,
        url: str,
        *,
        key: str | None = None,
        timeout_s: float = 180,
        repeat: bool = False,
        spare_bytes: int = _SPARE_BYTES,
    ) -> None:
        self._spare_bytes = spare_bytes
        self.url = root_url(url)
        self._timeout_s = timeout_s
        self._repeat = repeat
        self._headers = {"Content-Type": "application/json"}
        if key and key.strip():
            if not key.strip().isprintable():
                raise UsageError("a key must not hold line breaks or control characters")
            self._headers["Authorization"] = f"Bearer {key.strip()}"
        self._transport: httpx.AsyncBaseTransport | None = None

    async def get(
        self, path: str, *, headers: Mapping[str, str] | None = None, timeout_s: float | None = None
    ) -> Response:
        return await self._call("GET", path, None, headers, timeout_s)

    async def post(
        self, path: str, body: object, *, headers: Mapping[str, str] | None = None, timeout_s: float | None = None
    ) -> Response:
        """Send `body` as JSON; bytes are taken to be JSON already."""
        return await self._call("POST", path, body if isinstance(body, bytes) else to_json(body), headers, timeout_s)

    async def aclose(self) -> None:
        if self._transport:
            await self._transport.aclose()
            self._transport = None

    async def _call(
        self, method: str, path: str, data: bytes | None, headers: Mapping[str, str] | None, timeout_s: float | None
    ) -> Response:
        fields = {**self._headers, **(headers or {})}
        request = httpx.Request(method, _parsed(self.url + path), content=data, headers=fields, extensions=_CONNECTING)
        try:
            return await self._send(request, timeout_s or self._timeout_s)
        except EngineUnreachable:
            if not self._repeat:
                raise
        return await self._send(request, timeout_s or self._timeout_s)

    async def _send(self, request: httpx.Request, seconds: float) -> Response:
        self._transport = self._transport or new_transport()
        try:
            async with asyncio.timeout(seconds):
                async with aclosing(await self._transport.handle_async_request(request)) as reply:
                    return Response(reply.status_code, reply.headers, await self._read(reply, len(request.content)))
        except TimeoutError:
            raise EngineError(f"{self.url} did not answer within {seconds:g} s") from None
        except (httpx.RequestError, aiohttp.ClientError, OSError) as error:
            cause = error.__cause__ or error
            if isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                raise EngineUnreachable(f"cannot connect to {self.url}", "start it, or check the address") from None
            raise EngineUnreachable(f"{self.url} broke off its reply ({type(cause).__name__})") from None

    async def _read(self, reply: httpx.Response, sent: int) -> bytes:
        """We ask for no compression, so nothing is decompressed: the limit is on what we hold."""
        assert isinstance(reply.stream, httpx.AsyncByteStream)
        limit = min(self._spare_bytes + _REPLY_FACTOR * sent, _MOST_REPLY_BYTES)
        chunks, size = [], 0
        async for chunk in reply.stream:
            size += len(chunk)
            if size > limit:
                raise EngineError(f"{self.url} sent a reply of over {limit >> 20} MiB, far more than was asked for")
            chunks.append(chunk)
        return b"".join(chunks)
