"""The HTTP client behind every call that we make."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit, urlunsplit

import aiohttp
from pydantic_core import from_json, to_json

from oneletter.errors import EngineError, EngineUnreachable, UsageError

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/systemone", "/v1/models", "/v1")
_CONNECT_TIMEOUT_S = 4
_KEEP_ALIVE_S = 4  # under uvicorn's 5, so that we never write to a connection that the server is closing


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


class Http:
    """Calls to one server. Proxy variables and redirects are ignored: private text goes to that server alone."""

    def __init__(self, url: str, *, key: str | None = None, timeout_s: float = 180) -> None:
        self.url = root_url(url)
        self._timeout_s = timeout_s
        self._headers = {"Content-Type": "application/json"}
        if key and key.strip():
            if not key.strip().isprintable():
                raise UsageError("a key must not hold line breaks or control characters")
            self._headers["Authorization"] = f"Bearer {key.strip()}"
        self._session: aiohttp.ClientSession | None = None

    async def get(self, path: str, *, timeout_s: float | None = None) -> Response:
        return await self._call("GET", path, None, None, timeout_s)

    async def post(
        self, path: str, body: object, *, headers: Mapping[str, str] | None = None, timeout_s: float | None = None
    ) -> Response:
        """Send `body` as JSON; bytes are taken to be JSON already."""
        return await self._call("POST", path, body if isinstance(body, bytes) else to_json(body), headers, timeout_s)

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def _call(
        self, method: str, path: str, data: bytes | None, headers: Mapping[str, str] | None, timeout_s: float | None
    ) -> Response:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=False,
        )
        seconds = timeout_s or self._timeout_s
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_TIMEOUT_S)
        try:
            async with self._session.request(
                method, self.url + path, data=data, headers=headers, timeout=timeout, allow_redirects=False
            ) as reply:
                return Response(reply.status, reply.headers, await reply.read())
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise EngineUnreachable(f"cannot connect to {self.url}", "start it, or check the address") from None
        except TimeoutError:
            raise EngineError(f"{self.url} did not answer within {seconds:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            raise EngineUnreachable(f"{self.url} broke off its reply ({type(error).__name__})") from None
